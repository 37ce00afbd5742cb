"""Works out what a cache-aware router must be told about the pages in RAM and on the SSD.

A router knows a page by the engine's 64-bit block hash, and learns a new one from its tokens. ucm
stores neither. So a server announces the pages that it stores or loads itself, while it has their
tokens at hand, and afterwards reports their removal by any process of the host.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from ucm.cache.context import Context
from ucm.store.watch import Arrived as Arrived
from ucm.store.watch import Left as Left
from ucm.store.watch import Watch

N = TypeVar("N")

MOST_HASHES = 65_536  # SGLang's router drops a whole batch in which one event has more.


def _in_pieces(hashes: Any) -> Iterator[Any]:
    return (hashes[at : at + MOST_HASHES] for at in range(0, len(hashes), MOST_HASHES))


class Announcer(Generic[N]):
    """Follows the pages of the first full-attention pool. Use it on the scheduler thread.

    It may outlive a cache and follow the next. Its calls may raise, as may the engine's events that
    surround them, so the integration contains both together.
    """

    def __init__(self) -> None:
        self._context: Context | None = None
        self._watch: Watch[N] | None = None
        self._namespace_id: str | None = None
        self._withdrawn: list[Left] = []
        # An engine announces each copy of a block, and routers count them.
        self._on_device: defaultdict[Any, Counter[int]] = defaultdict(Counter)

    def follow(self, context: Context | None) -> None:
        if context is not self._context:
            self._withdraw()
            is_on = context is not None and context.settings.kv_events
            self._context, self._watch = (
                context,
                Watch(context.store) if context and is_on else None,
            )

    def expect(
        self, keys: Sequence[Any], block_hashes: Sequence[int], note: N, parent: int | None = None
    ) -> None:
        """The engine is storing or has loaded these pages, which follow the block hash `parent`.

        `note` comes back in `Arrived`.
        """
        self._follow_namespace()
        if self._context is None or self._watch is None:
            return
        for shelf in self._context.shelves.by_pool().values():
            if shelf.format.chained:
                names = np.array([block % 2**64 for block in block_hashes], np.uint64)
                self._watch.expect(shelf, keys, names, note)
                self._context.directory.add(parent and parent % 2**64, names, keys)
                return

    def changes(self) -> list[Arrived[N] | Left]:
        """The changes since the last call, in the order in which a router must apply them."""
        self._follow_namespace()
        withdrawn, self._withdrawn = self._withdrawn, []
        changes: list[Arrived[N] | Left] = []
        for change in [*withdrawn, *(() if self._watch is None else self._watch.changes())]:
            if isinstance(change, Left):
                changes += (Left(change.tier, names) for names in _in_pieces(change.names))
            else:
                changes.append(change)
        return changes

    def device_stored(self, block_hashes: Iterable[int], group: Hashable = None) -> None:
        self._on_device[group].update(block_hashes)

    def device_removed(self, block_hashes: Iterable[int], group: Hashable = None) -> None:
        copies = self._on_device[group]
        for block_hash in block_hashes:
            copies[block_hash] -= 1
            if copies[block_hash] <= 0:
                del copies[block_hash]

    def device_flushed(self) -> list[tuple[Any, list[int]]] | None:
        """The removals, each of a group's blocks, that replace the engine's event. None keeps it.

        A flush empties only the device, but its event makes routers forget every tier, and the
        others could not be announced again without their tokens.
        """
        flushed, self._on_device = self._on_device, defaultdict(Counter)
        if self._watch is None or len(self._watch) == 0:
            return None
        return [
            (group, block_hashes)
            for group, copies in flushed.items()
            for block_hashes in _in_pieces(list(copies.elements()))
        ]

    def _follow_namespace(self) -> None:
        """Pages of earlier weights stay in the store, but this server can no longer hit them."""
        if self._context is not None and self._context.shelves.is_closed:
            self.follow(None)
        namespace = self._context.shelves.namespace() if self._context else None
        if namespace is not None and namespace.id != self._namespace_id:
            self._namespace_id = namespace.id
            self._withdraw()

    def _withdraw(self) -> None:
        if self._watch is not None:
            self._withdrawn += self._watch.drop_all()
