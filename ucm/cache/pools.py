"""An engine's KV pools and their pages, and which parts of a page each rank holds.

Parts are numbered so that they do not depend on the TP size.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ucm.store import PageFormat
from ucm.store.options import MAX_PARTS
from ucm.transfer import PoolLayout


class Numbers(NamedTuple):
    """What a buffer holds for each token of a head: `vectors` of `width` numbers, as K and V."""

    dtype: torch.dtype
    width: int
    vectors: int = 1


@dataclass(frozen=True, eq=False)
class Pool:
    """Device buffers that share slots and keys, are split over ranks alike, and form one page.

    `parts` are the global numbers of this rank's parts, in the order of `layout`'s. `source` is the
    engine's name for the table that hands out the slots; several pools may share one. `numbers`
    lets a recheck read each of `layout`'s buffers, and has None for one that is not plain KV.
    """

    layout: PoolLayout
    format: PageFormat
    parts: range
    source: str
    numbers: Sequence[Numbers | None] = ()

    @property
    def name(self) -> str:
        return self.format.pool


@dataclass(slots=True)
class PageRun:
    """Consecutive pages of one pool. `slots` has one device slot for each of their tokens.

    `parent` is the key of the page before the first, if there is one. Only offloads need the last
    three fields.

    With `only_if_missing`, the pages were stored before, and are copied again only from the first
    one that neither RAM nor the SSD still has. The same holds for the pages up to `loaded`, the key
    at which the request's hit ended.
    """

    pool: Pool
    keys: Sequence[str]
    slots: torch.Tensor
    parent: str | None = None
    only_if_missing: bool = False
    loaded: str | None = None

    def stored_before(self) -> Sequence[str]:
        if self.loaded and self.loaded in self.keys:
            return self.keys[: self.keys.index(self.loaded) + 1]
        return self.keys if self.only_if_missing else ()


@dataclass(frozen=True)
class Split:
    """A page cut into `total` parts, of which this rank holds `mine` and this host `hosted`."""

    total: int
    mine: range
    hosted: range
    meaning: str


WHOLE = Split(1, range(1), range(1), "the same on every rank")


@dataclass(frozen=True)
class Topology:
    """This rank's place in its attention-TP group, the ranks that together hold one request's KV.

    `host_ranks` are those of the group on this host (None: all). `kv_heads` and `window_kv_heads`
    are the whole model's; 0 means that ranks must not be assumed to share a head.

    Decode context parallelism deals a sequence's tokens, `token_run` at a time, to each
    `token_ranks` neighbours.
    """

    rank: int = 0
    size: int = 1
    host_ranks: range | None = None
    kv_heads: int = 0
    window_kv_heads: int = 0
    token_ranks: int = 1
    token_run: int = 1

    def by_head(self, local_heads: int, model_heads: int = 0) -> Split:
        """Split by global KV head, or by groups of heads where there are too many.

        A rank with one head may share it with its neighbours, which only `model_heads` can tell.
        If in doubt, heads count as unshared: that only costs space, while the opposite mistake
        would restore wrong bytes.
        """
        shared = local_heads == 1 and model_heads > 0 and self.size % model_heads == 0
        heads = model_heads if shared else local_heads * self.size
        divisors = (n for n in range(1, local_heads + 1) if local_heads % n == 0)
        group = next((n for n in divisors if heads // n <= MAX_PARTS), local_heads)
        return self._split(heads // group, f"{heads} KV heads, {group} to a part")

    def by_rank(self) -> Split:
        """For state that each model shards in its own way, so only this TP size can read it."""
        return self._split(self.size, f"a part for each rank of TP {self.size}")

    def by_token(self, split: Split) -> Split:
        """Cuts each part of `split` again, for KV whose tokens are dealt to several ranks."""
        ways = self.token_ranks
        if ways == 1:
            return split
        dealt = f"tokens dealt to {ways} ranks, {self.token_run} at a time"
        # Those ranks may differ in their heads too, or a host's parts may not lie in a row.
        if self.size % (split.total * ways) or ways.bit_count() > 1:
            return self._split(self.size, f"{self.by_rank().meaning}, {dealt}")

        def held_by(ranks: Sequence[int]) -> range:
            parts = [rank * split.total // self.size * ways + rank % ways for rank in ranks]
            return range(min(parts), max(parts) + 1)

        mine, hosted = held_by([self.rank]), held_by(self.host_ranks or range(self.size))
        return Split(split.total * ways, mine, hosted, f"{split.meaning}, {dealt}")

    def _split(self, total: int, meaning: str) -> Split:
        def held_by(ranks: range) -> range:
            return range(ranks.start * total // self.size, -(-ranks.stop * total // self.size))

        mine = held_by(range(self.rank, self.rank + 1))
        return Split(total, mine, held_by(self.host_ranks or range(self.size)), meaning)
