"""Works out what a cache-aware router must be told about the pages in RAM and on the SSD.

A router knows a page by the engine's 64-bit block hash, and learns a new one from its tokens. ucm
stores neither. So a server announces the pages that it stores or loads itself, while it has their
tokens at hand, and afterwards reports their removal by any process of the host.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from ucm.cache.context import Shelves
from ucm.store.watch import Arrived as Arrived
from ucm.store.watch import Left as Left
from ucm.store.watch import Watch

N = TypeVar("N")


class Announcer(Generic[N]):
    """Follows the pages of the first full-attention pool. Use it on the scheduler thread.

    It may outlive a cache and follow the next. Its calls may raise, as may the engine's events that
    surround them, so the integration contains both together.
    """

    def __init__(self) -> None:
        self._shelves: Shelves | None = None
        self._watch: Watch[N] | None = None
        self._namespace_id: str | None = None
        self._withdrawn: list[Left] = []
        self._on_device: defaultdict[Any, set[int]] = defaultdict(set)

    def follow(self, shelves: Shelves | None) -> None:
        if shelves is not self._shelves:
            self._withdraw()
            self._shelves, self._watch = shelves, Watch(shelves.store) if shelves else None

    def expect(self, keys: Sequence[Any], block_hashes: Sequence[int], note: N) -> None:
        """The engine is storing or has loaded these pages. `note` comes back in `Arrived`."""
        self._follow_namespace()
        if self._shelves is None or self._watch is None:
            return
        for shelf in self._shelves.by_pool().values():
            if shelf.format.chained:
                names = np.array([block % 2**64 for block in block_hashes], np.uint64)
                self._watch.expect(shelf, keys, names, note)
                return

    def changes(self) -> list[Arrived[N] | Left]:
        """The changes since the last call, in the order in which a router must apply them."""
        self._follow_namespace()
        withdrawn, self._withdrawn = self._withdrawn, []
        return [*withdrawn, *(() if self._watch is None else self._watch.changes())]

    def device_stored(self, block_hashes: Iterable[int], group: Hashable = None) -> None:
        self._on_device[group].update(block_hashes)

    def device_removed(self, block_hashes: Iterable[int], group: Hashable = None) -> None:
        self._on_device[group].difference_update(block_hashes)

    def device_flushed(self) -> dict[Any, list[int]] | None:
        """By group, the blocks whose removal replaces the engine's event. None lets that pass.

        A flush empties only the device, but its event makes routers forget every tier, and the
        others could not be announced again without their tokens.
        """
        flushed, self._on_device = self._on_device, defaultdict(set)
        if self._watch is None or len(self._watch) == 0:
            return None
        return {group: list(block_hashes) for group, block_hashes in flushed.items()}

    def _follow_namespace(self) -> None:
        """Pages of earlier weights stay in the store, but this server can no longer hit them."""
        if self._shelves is not None and self._shelves.is_closed:
            self.follow(None)
        namespace = self._shelves.namespace() if self._shelves else None
        if namespace is not None and namespace.id != self._namespace_id:
            self._namespace_id = namespace.id
            self._withdraw()

    def _withdraw(self) -> None:
        if self._watch is not None:
            self._withdrawn += self._watch.drop_all()
