"""Pins that keep a promised hit in RAM between `lookup` and `load`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ucm.integration.sglang.backend import Backend, kv_keys
from ucm.integration.sglang.guard import contained
from ucm.store import Hit


class Lease:
    """The pins of the latest lookup.

    SGLang never says that it will not load a hit. But it loads only the hit of the lookup just
    made, in the same scheduler step. So one lease is enough, the next lookup or step ends it, and
    no number of lookups can leak a pin.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._hit: Hit | None = None
        self._keys: Sequence[str] = ()

    def lookup(self, transfers: Sequence[Any]) -> list[int]:
        # The old pins go last: a second lookup of the same pages must not lose them in between.
        previous, self._hit = self._hit, None
        try:
            query = self._backend.query(kv_keys(transfers), transfers)
            if query is None:
                return []
            self._hit = self._backend.store.lookup(query.keys, query.needs)
            self._keys = query.keys
            return self._hit.boundaries
        finally:
            if previous is not None:
                previous.release()

    def take(self, transfers: Sequence[Any]) -> Hit | None:
        """A hit that covers a load, for the caller to release. None if its pages are gone."""
        if not self._covers(transfers):
            self.lookup(transfers)
            if not self._covers(transfers):
                return None
        hit, self._hit = self._hit, None
        return hit

    @contained("releasing a hit", None)
    def release(self) -> None:
        if self._hit is not None:
            hit, self._hit = self._hit, None
            hit.release()

    def _covers(self, transfers: Sequence[Any]) -> bool:
        keys = kv_keys(transfers)
        pages = len(keys)
        if self._hit is None or not 0 < pages <= self._hit.pages:
            return False
        # Hashes are chained, so equal ends mean equal runs.
        if (self._keys[0], self._keys[pages - 1]) != (keys[0], keys[-1]):
            return False
        # Trailing pools are pinned at the longest boundary only.
        return pages == self._hit.pages or len(transfers) == 1
