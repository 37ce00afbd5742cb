"""What has been cleared, and when. No host serves or uploads a remote page from before that.

The record is JSON: {"version": 1, "cleared": [[TAG or null, TENANT or null, SECONDS SINCE 1970]]}.
"""

from __future__ import annotations

import contextlib
import json
import math
import time

from ucm.store.remote.backends.base import RemoteError
from ucm.store.remote.names import Owner
from ucm.store.remote.records import Records

_RECORD = "cleared"
_VERSION = 1
_MAX_ENTRIES = 1024
_ATTEMPTS = 5


class Deletions:
    """Only ever learns, so a remote that restarts empty does not make a running host forget."""

    def __init__(self) -> None:
        self._times: dict[Owner, float] = {}

    def cleared_until(self, tag: int | None, tenant: int | None) -> int:
        """Births up to this microsecond are deleted. It is -1 if nothing is."""
        times = (self._times.get(owner, -1e-6) for owner in Owner(tag, tenant).wider())
        return round(max(times) * 1e6)

    def birth(self, tag: int | None, tenant: int | None, asked_at: float) -> int | None:
        """None if a page that was asked for at that time must not be uploaded."""
        birth = round(asked_at * 1e6)
        return birth if birth > self.cleared_until(tag, tenant) else None

    def sync(self, records: Records) -> None:
        self._learn(found := records.load(_RECORD) or b"")
        if self._times and not found:  # the remote has restarted empty
            with contextlib.suppress(RemoteError):  # this host may only be allowed to read
                self._save(records)

    def announce(self, records: Records, owner: Owner, at: float) -> None:
        """Reads the record back, because another clear may have replaced it at the same moment."""
        for _ in range(_ATTEMPTS):
            self._times = {}
            self._learn(records.load(_RECORD) or b"")
            if self.birth(*owner, at) is None:
                return
            self._add(owner, at)
            self._save(records)
            time.sleep(0.05)
        raise RemoteError("it does not keep the record that tells other hosts of the clear")

    def _add(self, owner: Owner, at: float) -> None:
        times = self._times | {owner: at}
        if len(times) > _MAX_ENTRIES:  # the oldest is kept as a clearing of everything
            oldest = min((each for each in times if each != Owner()), key=times.__getitem__)
            times[Owner()] = max(times.pop(oldest), times.get(Owner(), 0.0))
        self._times = times

    def _learn(self, record: bytes) -> None:
        """A record that is absent, damaged or of a later version teaches nothing."""
        with contextlib.suppress(ValueError, TypeError, KeyError):
            content = json.loads(record)
            for tag, tenant, at in content["cleared"] if content["version"] == _VERSION else ():
                if math.isfinite(at) and self.birth(tag, tenant, at):
                    self._add(Owner(tag, tenant), at)

    def _save(self, records: Records) -> None:
        cleared = [[*owner, at] for owner, at in self._times.items()]
        records.save(_RECORD, json.dumps({"version": _VERSION, "cleared": cleared}).encode())
