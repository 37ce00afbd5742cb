"""Works out what a cache-aware router must be told about the pages in RAM and on the SSD.

A router knows a page by the engine's 64-bit block hash, and learns a new one from its tokens. ucm
stores neither. So a server announces the pages that it stores or loads itself, while it has their
tokens at hand, and afterwards reports their removal by any process of the host.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np

from ucm.cache.shelves import Shelves
from ucm.store.pages import Key
from ucm.store.watch import Arrived, Left, Watch

N = TypeVar("N")


class Placements(Generic[N]):
    """Follows the pages of the first full-attention pool. Use it on the scheduler thread."""

    def __init__(self, shelves: Shelves) -> None:
        self.shelves = shelves
        self._watch: Watch[N] = Watch(shelves.store)
        self._namespace_id: str | None = None
        self._outdated: list[Left] = []

    @property
    def has_announced(self) -> bool:
        return len(self._watch) > 0

    def expect(self, keys: Sequence[Key], block_hashes: Sequence[int], note: N) -> None:
        """The engine is storing or has loaded these pages. `note` comes back in `Arrived`."""
        self._follow_namespace()
        for shelf in self.shelves.by_pool().values():
            if shelf.format.chained:
                names = np.array([block % 2**64 for block in block_hashes], np.uint64)
                self._watch.expect(shelf, keys, names, note)
                return

    def changes(self) -> list[Arrived[N] | Left]:
        """The changes since the last call, in the order in which a router must apply them."""
        self._follow_namespace()
        outdated, self._outdated = self._outdated, []
        return [*outdated, *self._watch.changes()]

    def withdraw(self) -> list[Left]:
        """Takes back all that was announced, for a cache that has been closed."""
        return self._outdated + self._watch.drop_all()

    def _follow_namespace(self) -> None:
        """Pages of earlier weights stay in the store, but this server can no longer hit them."""
        namespace = self.shelves.namespace()
        if namespace is not None and namespace.id != self._namespace_id:
            self._namespace_id = namespace.id
            self._outdated = self.withdraw()
