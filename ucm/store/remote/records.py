"""Small sealed records, through which the hosts of a fleet tell each other things.

One of them, `fleet`, is there only to be opened: a host that cannot has the wrong secret. Where
the remote has lost it, the names of the others still show whose the remote is.
"""

from __future__ import annotations

import contextlib

from ucm.logger import init_logger
from ucm.store.remote.agent import Call
from ucm.store.remote.backends.base import Backend, RemoteError
from ucm.store.remote.seal import HEAD_BYTES, TAG_BYTES, Seal
from ucm.store.secret import NO_SECRET

logger = init_logger(__name__)

_FLEET = "fleet"


class WrongSecretError(RemoteError):
    def __init__(self) -> None:
        super().__init__(
            "it is sealed with another secret than this UCM_SECRET. Give this host the fleet's "
            "secret or, to change the secret of the whole fleet, run `ucm migrate --new-secret`"
        )


class Records:
    """A name has up to 50 lower-case letters, digits and hyphens, and the remote can read it."""

    def __init__(self, call: Call, seal: Seal) -> None:
        self._call = call
        self._seal = seal
        self._prefix = f"r-{seal.fleet}-"  # so that no secret overwrites another's records

    def load(self, name: str) -> bytes | None:
        """None if it is absent or forged."""
        return self._opened(self._prefix + name, self._load(self._prefix + name))

    def save(self, name: str, data: bytes) -> None:
        self._save(self._prefix + name, data)

    def delete(self, name: str) -> None:
        self._call(Backend.delete_record, self._prefix + name)

    def names(self, prefix: str = "") -> list[str]:
        found = self._call(Backend.record_names)
        return [n[len(self._prefix) :] for n in found if n.startswith(self._prefix + prefix)]

    def require_secret(self) -> bool:
        """Raises WrongSecretError, or returns whether a fleet has sealed the remote."""
        found = self._load(_FLEET)
        if found and (self._seal.is_plain or self._opened(_FLEET, found) is None):
            raise WrongSecretError
        if not found and not self._seal.is_plain and self._has_only_other_fleets():
            raise WrongSecretError
        return bool(found)

    def join_fleet(self, may_claim: bool = True) -> None:
        """`require_secret` for a server. The first to come marks the remote as its fleet's."""
        try:
            if not self.require_secret():
                if not may_claim:
                    raise WrongSecretError
                with contextlib.suppress(RemoteError):  # this host may only be allowed to read
                    self.claim()
        except WrongSecretError:
            if not self._seal.is_plain:
                raise
            logger.warning_once(
                "Other hosts seal the remote tier with a secret. With UCM_SECRET=none, this host "
                "shares neither pages nor deletions with them, and stores its own pages plain"
            )

    def claim(self) -> None:
        if not self._seal.is_plain:
            self._save(_FLEET, b"ucm")

    def forget_other_fleets(self) -> None:
        for name in self._call(Backend.record_names):
            if name == _FLEET or (name.startswith("r-") and not name.startswith(self._prefix)):
                self._call(Backend.delete_record, name)

    def _has_only_other_fleets(self) -> bool:
        with contextlib.suppress(RemoteError):  # this host may not be allowed to list
            names = self._call(Backend.record_names)
            fleets = {name.split("-")[1] for name in names if name.startswith("r-")}
            return self._seal.fleet not in fleets and bool(fleets - {Seal(NO_SECRET).fleet})
        return False

    def _load(self, name: str) -> bytes:
        return self._call(Backend.load_record, name)

    def _save(self, name: str, data: bytes) -> None:
        whole = bytearray(HEAD_BYTES + len(data) + TAG_BYTES)
        self._seal.wrap(f"record {name}".replace("-", "_"), 0, data, memoryview(whole))
        self._call(Backend.save_record, name, bytes(whole))

    def _opened(self, name: str, whole: bytes) -> bytes | None:
        cipher = self._seal.resume(f"record {name}".replace("-", "_"), whole)
        data = bytearray(max(len(whole) - HEAD_BYTES - TAG_BYTES, 0))
        is_sound = cipher and cipher.open(0, memoryview(whole)[HEAD_BYTES:], memoryview(data))
        return bytes(data) if is_sound else None
