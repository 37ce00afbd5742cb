"""Tells one process when pages that it names arrive in a local tier, and when they leave it.

It does not matter which process of the host writes or removes them.
"""

from __future__ import annotations

import heapq
import itertools
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ucm.store import _core
from ucm.store.pages import Key, Shelf
from ucm.store.store import Store
from ucm.store.tiers import Tier

N = TypeVar("N")

# Expected pages are looked for at every call at first, and then less and less often.
EAGER_S = 0.25
PATIENCE_S = 120.0


class Arrived(NamedTuple, Generic[N]):
    """The pages from `start` to `end` of those that were expected with `note`."""

    tier: Tier
    note: N
    start: int
    end: int


class Left(NamedTuple):
    tier: Tier
    names: NDArray[np.uint64]


@dataclass(slots=True)
class _Expected(Generic[N]):
    pages: _core.Pages
    names: NDArray[np.uint64]
    note: N
    arrived: dict[Tier, int]  # how many pages have reached each tier that still lacks some
    since: float


class Watch(Generic[N]):
    """One thread uses it. It takes 16 bytes for each page of a tier."""

    def __init__(self, store: Store) -> None:
        self._store = store
        tiers = [Tier.HOST, Tier.DISK] if "disk" in store.stats() else [Tier.HOST]
        self._watches = {tier: _core.Watch(tier) for tier in tiers}
        # A heap by the time of the next look. The numbers keep the order of the calls.
        self._expected: list[tuple[float, int, _Expected[N]]] = []
        self._numbers = itertools.count()

    def __len__(self) -> int:
        """How many pages have arrived and not left, counted once for each tier."""
        return sum(map(len, self._watches.values()))

    def expect(self, shelf: Shelf, keys: Sequence[Key], names: NDArray[np.uint64], note: N) -> None:
        """These consecutive pages are stored, or soon will be. `names` stand for them in `Left`."""
        pages = shelf.core.pages(_core.Keys(keys), 0, len(keys), None)
        arrived = dict.fromkeys(self._watches, 0)
        run = _Expected(pages, names, note, arrived, time.monotonic())
        heapq.heappush(self._expected, (run.since, next(self._numbers), run))

    def changes(self) -> list[Arrived[N] | Left]:
        """What has happened since the last call. A page arrives only after those before it."""
        local, now = self._store.local, time.monotonic()
        changes: list[Arrived[N] | Left] = []
        for tier, watch in self._watches.items():
            watch.poll(local)
            changes += self._left(tier)
        due = []
        while self._expected and self._expected[0][0] <= now:
            due.append(heapq.heappop(self._expected)[1:])
        for number, run in sorted(due):
            changes += self._look_for(run, local)
            age_s = now - run.since
            if run.arrived and age_s < PATIENCE_S:
                next_look = now if age_s < EAGER_S else now + age_s / 4
                heapq.heappush(self._expected, (next_look, number, run))
        return changes

    def drop_all(self) -> list[Left]:
        """Reports every page as having left. It may be called after the store has been closed."""
        self._expected.clear()
        for watch in self._watches.values():
            watch.drop_all()
        return [left for tier in self._watches for left in self._left(tier)]

    def _look_for(self, run: _Expected[N], local: _core.LocalTiers) -> Iterator[Arrived[N] | Left]:
        for tier, start in list(run.arrived.items()):
            is_new = self._watches[tier].add(local, run.pages, run.names, start)
            yield from self._left(tier)
            for stretch in re.finditer(b"\x01+", is_new):
                yield Arrived(tier, run.note, start + stretch.start(), start + stretch.end())
            run.arrived[tier] += len(is_new)
            if run.arrived[tier] == len(run.names):
                del run.arrived[tier]

    def _left(self, tier: Tier) -> Iterator[Left]:
        if gone := self._watches[tier].take_gone():
            yield Left(tier, np.frombuffer(gone, np.uint64))
