"""The cap and the TTL that hold for all hosts, kept in a record in the remote.

It is not sealed. It can shorten a host's own TTL but never lengthen it, and whoever can write it
can also delete objects, fill the remote, or change the times of use.
"""

from __future__ import annotations

import contextlib
import json
import math
from abc import abstractmethod
from typing import NamedTuple

from ucm.store import _core
from ucm.store.remote.backends.base import Backend, BackendOptions, RemoteError

REREAD_S = 30.0
CAP_HOLDS_S = 3600.0
_VERSION = 1


class _Record(NamedTuple):
    """Stored as a JSON object that has a `version` too. 0 stands for none."""

    cap_bytes: float = 0
    cap_given_at: float = 0  # when a server last ran with that cap as its UCM_REMOTE_SIZE
    ttl_s: float = 0
    expired_before: float = 0  # what was last used before then has expired under an earlier TTL

    @classmethod
    def parse(cls, text: bytes) -> _Record:
        with contextlib.suppress(ValueError, TypeError, KeyError):
            found = json.loads(text)
            record = cls(*(float(found[name]) for name in cls._fields))
            # No host's clock is so far ahead, and such a time would outlast every later setting.
            is_past = max(record.cap_given_at, record.expired_before) < _core.now() + CAP_HOLDS_S
            if found["version"] == _VERSION and is_past and all(0 <= n < math.inf for n in record):
                return record
        return cls()


class Terms:
    """The largest cap that a server gave in the last hour holds, and a default replaces none."""

    def __init__(self, backend: RecordingBackend, options: BackendOptions) -> None:
        self.ceiling_bytes = math.inf  # a cap of this size or more would limit nothing
        self.is_enrolled = False  # Until then, nothing is recorded.
        self._backend = backend
        self._options = options
        self._record = _Record()
        self._read_at = -math.inf

    @property
    def has_cap(self) -> bool:
        return 0 < self._record.cap_bytes < self.ceiling_bytes

    @property
    def capacity_bytes(self) -> int:
        return int(self._record.cap_bytes) or self._options.capacity_bytes

    @property
    def ttl_s(self) -> float:
        """An object that has been unused for this long has expired, and stays so."""
        before = self._record.expired_before
        return min(self._options.ttl_s, _core.now() - before if before else math.inf)

    def settle(self) -> None:
        """Reads the record, and adds this host's settings to it."""
        now, options = _core.now(), self._options
        self._read_at = now
        record = found = _Record.parse(self._backend.load_record("terms"))
        if found.ttl_s != (ttl_s := options.ttl_s if options.ttl_s < math.inf else 0):
            before = max(found.expired_before, now - (found.ttl_s or math.inf))
            record = record._replace(ttl_s=ttl_s, expired_before=before)
        if not options.capacity_is_default and options.capacity_bytes < self.ceiling_bytes:
            rest_s = CAP_HOLDS_S if options.capacity_bytes < found.cap_bytes else CAP_HOLDS_S / 4
            if options.capacity_bytes > found.cap_bytes or now - found.cap_given_at > rest_s:
                record = record._replace(cap_bytes=options.capacity_bytes, cap_given_at=now)
        self._record = record
        if record != found:
            self._save()

    def refresh(self) -> None:
        if _core.now() - self._read_at >= REREAD_S:
            with contextlib.suppress(RemoteError):
                self.settle()

    def adopt(self, cap_bytes: int) -> None:
        """Records a cap that nobody gave, so that any given one replaces it."""
        self._record = self._record._replace(cap_bytes=cap_bytes)
        self._save()

    def _save(self) -> None:
        if self.is_enrolled:
            text = json.dumps({"version": _VERSION, **self._record._asdict()})
            with contextlib.suppress(RemoteError):  # this host may only be allowed to read
                self._backend.save_record("terms", text.encode())


class RecordingBackend(Backend):
    """A backend that keeps the note and each record under a key of its own."""

    def __init__(self, memory: memoryview, options: BackendOptions) -> None:
        self._memory = memory
        self._options = options
        self._terms = Terms(self, options)

    @abstractmethod
    def _load(self, key: str) -> bytes:
        """Returns nothing if it is absent."""

    @abstractmethod
    def _save(self, key: str, data: bytes) -> None: ...

    def enrol(self) -> None:
        self._terms.is_enrolled = True
        self._terms.settle()

    def load_record(self, name: str) -> bytes:
        return self._load(f"records/{name}")

    def save_record(self, name: str, data: bytes) -> None:
        self._save(f"records/{name}", data)

    def load_note(self) -> bytes:
        return self._load("cleared")

    def save_note(self, note: bytes) -> None:
        self._save("cleared", note)
