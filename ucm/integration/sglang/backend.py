"""The store, the copier and the pools of one rank, opened and closed together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ucm.config import Settings
from ucm.store import Need, Shelf, Store
from ucm.transfer import HostMemory, open_copier

if TYPE_CHECKING:
    from ucm.integration.sglang.identity import Identity, Namespace
    from ucm.integration.sglang.pools import PoolSet


@dataclass(slots=True)
class Query:
    """What SGLang asks for, in the store's terms."""

    keys: Sequence[str]
    needs: list[Need]


class Backend:
    def __init__(
        self, settings: Settings, pools: PoolSet, identity: Identity, forward_stream: Any
    ) -> None:
        self.pools = pools
        self.identity = identity
        self.store = Store(settings.store_options(), [pool.format for pool in pools.pools])
        try:
            store = self.store
            self.copier = open_copier(
                [pool.layout for pool in pools.pools],
                HostMemory(
                    store.address, store.size, store.chunks, store.is_tmpfs, store.scratch_offsets
                ),
                pools.num_layers,
                forward_stream,
                copy_path=settings.copy_path,
                copy_blocks=settings.copy_blocks,
            )
            if self.copier.name != "cuda":
                store.prefault()
        except BaseException:
            self.store.close()
            raise
        # Trailing state is kept at a few boundaries only, so chained pools set the cost of a page.
        formats = [pool.format for pool in pools.pools]
        self.has_windows = not all(fmt.chained for fmt in formats)
        formats = [fmt for fmt in formats if fmt.chained] or formats
        self.page_bytes = sum(fmt.slot_bytes for fmt in formats)
        self.host_pages = self.store.capacity_pages(formats)
        self._namespace: Namespace | None = None
        self._shelves: dict[str, Shelf] | None = None
        self._whole_needs: list[Need] = []

    def shelves(self) -> dict[str, Shelf] | None:
        """The shelves of the current weights by pool name, or None while caching is suspended."""
        namespace = self.identity.namespace
        if namespace is not self._namespace:
            self._shelves = None
            if namespace is not None:
                self._shelves = {
                    pool.format.pool: self.store.shelf(namespace.id, pool.format, pool.parts)
                    for pool in self.pools.pools
                }
                self._whole_needs = [Need(shelf) for shelf in self._shelves.values()]
            self._namespace = namespace
        return self._shelves

    def query(self, keys: Sequence[str], transfers: Sequence[Any]) -> Query | None:
        """`transfers` give the length of each window, and are not read unless `has_windows`."""
        shelves = self.shelves()
        if shelves is None:
            return None
        if not self.has_windows:
            return Query(keys, self._whole_needs)
        needs = [
            Need(shelves[pool.format.pool], window=window)
            for pool, window in self.pools.windows(transfers)
        ]
        return Query(keys, needs)

    def has_lower_tiers(self) -> bool:
        return len(self.store.stats()) > 1

    def close(self) -> None:
        try:
            self.copier.close()
        finally:
            self.store.close()


def kv_keys(transfers: Sequence[Any]) -> list[str]:
    """The hash of every page that `transfers` span."""
    for transfer in transfers:
        if transfer.name == "kv":
            return transfer.keys
    return []
