"""Where one rank's pools lie in the store, under the weights that are loaded now."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ucm.cache import tickets
from ucm.identity import Namespace
from ucm.store import Need, PageFormat, Shelf, Store, Tier
from ucm.store.labels import NO_LABEL, Label


@dataclass(slots=True)
class Prefix:
    """The pages of a prompt that the device lacks. Each key also stands for all pages before it.

    A sliding window or a recurrent state is needed only for the last few pages of a hit. `windows`
    gives that number of pages for each such pool, by the pool's name. `label` is the request's.
    """

    keys: Sequence[str]
    windows: Mapping[str, int] = field(default_factory=dict)
    label: Label = NO_LABEL
    device_tokens: int = 0  # the tokens before the first of these pages


class Query(NamedTuple):
    """A prefix in the store's terms."""

    keys: Sequence[str]
    needs: list[Need]
    label: Label


def unbroken_pages(shelf: Shelf, keys: Sequence[str]) -> int:
    """How many pages come before the first that neither RAM nor the SSD has."""
    return leading_pages(shelf.locate(keys) != Tier.ABSENT)


def leading_pages(is_present: NDArray[np.bool_]) -> int:
    missing = (~is_present).nonzero()[0]
    return int(missing[0]) if len(missing) else len(is_present)


class Shelves:
    """`parts` says which parts of each pool's pages this rank holds.

    `namespace` returns None while caching is suspended, and otherwise one object until the weights
    change.
    """

    def __init__(
        self,
        store: Store,
        parts: Mapping[PageFormat, range],
        namespace: Callable[[], Namespace | None],
    ) -> None:
        self.store = store
        self.namespace = namespace
        self.is_closed = False
        self._parts = parts
        # Few pages have a window or a state, so only the other pools count towards a page's size.
        chained = [fmt for fmt in parts if fmt.chained]
        self.has_windows = len(chained) < len(parts)
        self.page_bytes = sum(fmt.slot_bytes for fmt in chained or parts)
        self.host_pages = store.capacity_pages(chained or list(parts))
        self._bound_to: Namespace | None = None
        self._shelves: dict[str, Shelf] = {}

    def by_pool(self) -> Mapping[str, Shelf]:
        """Each pool's shelf by the pool's name. It is empty while caching is suspended."""
        namespace = self.namespace()
        if namespace is None:
            return {}
        if namespace is not self._bound_to:
            self._shelves = {
                fmt.pool: self.store.shelf(namespace.id, fmt, parts)
                for fmt, parts in self._parts.items()
            }
            self._bound_to = namespace
        return self._shelves

    def plain_pages(self, keys: Sequence[str]) -> int:
        """For how many pages the local tiers hold full-attention KV, whatever else they lack."""
        chained = (shelf for shelf in self.by_pool().values() if shelf.format.chained)
        return min((unbroken_pages(shelf, keys) for shelf in chained), default=0)

    def needs(self, prefix: tickets.Prefix) -> list[Need]:
        """What the prefix needs of each pool. It is empty while caching is suspended."""
        return [
            Need(shelf, None if shelf.format.chained else prefix.windows[pool])
            for pool, shelf in self.by_pool().items()
        ]

    def query(self, prefix: Prefix) -> Query | None:
        """None while caching is suspended."""
        needs = [
            Need(shelf, None if shelf.format.chained else prefix.windows[pool])
            for pool, shelf in self.by_pool().items()
        ]
        return Query(prefix.keys, needs, prefix.label) if needs else None
