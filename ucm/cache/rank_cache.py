"""The cache as one rank of an engine uses it, and its stand-in for serving without a cache."""

from __future__ import annotations

import atexit
from collections import deque
from collections.abc import Callable, Sequence
from itertools import takewhile

from ucm.cache.finder import Finder
from ucm.cache.loads import Loads, RequestLoad
from ucm.cache.offloads import Offload, Offloads
from ucm.cache.pools import PageRun, Pool
from ucm.cache.shelves import Prefix
from ucm.config import Settings
from ucm.identity import Namespace
from ucm.store import Label
from ucm.telemetry.events import Events, Match
from ucm.telemetry.faults import contained
from ucm.transfer import Copier, MappedTier, Move, open_copier


class RankCache(Finder):
    """Opens the store and a copy path, or raises StoreError or TransferError.

    Every call must come from one thread, the engine's scheduler thread.
    """

    def __init__(
        self,
        settings: Settings,
        pools: Sequence[Pool],
        num_layers: int,
        namespace: Callable[[], Namespace | None],
        events: Events,
        forward_stream: object = None,
        open_copier: Callable[..., Copier] = open_copier,
    ) -> None:
        super().__init__(settings, {pool.format: pool.parts for pool in pools}, namespace, events)
        store = self.store
        try:
            self.copier = open_copier(
                [pool.layout for pool in pools],
                MappedTier(
                    store.address, store.size, store.chunks, store.is_tmpfs, store.scratch_offsets
                ),
                num_layers,
                forward_stream,
                copy_path=settings.copy_path,
                copy_blocks=settings.copy_blocks,
            )
            if self.copier.name != "cuda":
                store.prefault()
        except BaseException:
            store.close()
            raise
        self.copy_path, self.load_bytes_per_s = self.copier.name, self.copier.load_bytes_per_s
        page_bytes = sum(p.format.part_bytes * len(p.parts) for p in pools if p.format.chained)
        if page_bytes:  # Until a real load has been timed, the copier's start-up speed counts.
            self.payoff.copied(int(self.load_bytes_per_s / page_bytes), 1.0)
        self.loads = Loads(self.copier, events, settings.audit_rate, self.payoff.copied)
        self.offloads = Offloads(self.shelves, self.copier, events)
        self._offloaded: deque[Offload] = deque()
        # Registered after the store's own, so that it runs while the store is still open.
        atexit.register(self.offloads.close)

    def step(self) -> None:
        """Call it once a scheduler step, before admission."""
        self.loads.poll()
        super().step()

    @contained("preparing a load", None)
    def prepare_load(self, rid: str, prefix: Prefix, runs: Sequence[PageRun]) -> RequestLoad | None:
        """What `loads.start` needs to fill `runs` with the pages. None if they are gone."""
        claim = self.claim(rid, prefix)
        if claim is None:
            return None
        hit = claim.hit
        try:
            shelves, moves = self.shelves.by_pool(), []
            for run in runs:
                shelf = shelves[run.pool.name]
                offsets, first = hit.offsets(shelf), claim.first_page
                if first and not shelf.format.chained:  # A window keeps its end, and may shrink.
                    first = len(offsets) - len(run.keys)
                offsets = offsets[first : first + len(run.keys)]
                moves.append((shelf, Move(run.pool.layout, run.slots, offsets)))
        except BaseException:
            hit.release()
            raise
        self._events.load_queued(rid, (run.pool.source for run in runs))
        return RequestLoad(rid, hit, moves, claim.tiers, claim.stage_ms, saved_ms=claim.saved_ms)

    def offload(self, runs: Sequence[PageRun]) -> bool:
        """True if the runs were accepted. Then `pop_offload` will later say how they ended."""
        self._offloaded.append(self.offloads.submit(runs, runs[0].label if runs else Label()))
        return True

    def _after_offloads(self, work: Callable[[], None]) -> None:
        self.offloads.run_after(work)

    def completed_offloads(self) -> int:
        return sum(1 for _ in takewhile(lambda job: job.is_stored is not None, self._offloaded))

    def pop_offload(self) -> bool:
        if self._offloaded[0].is_stored is None:
            self.offloads.drain()
        return bool(self._offloaded.popleft().is_stored)

    def drain_offloads(self) -> None:
        self.offloads.drain()

    def leave_namespace(self) -> None:
        """Before the weights change: finish the offloads, and drop every hit that was promised."""
        self.loads.poll(wait=True)
        self.offloads.drain()
        super().leave_namespace()

    def reset(self) -> None:
        """End all I/O on the device and drop the answers of offloads. Stored pages stay."""
        self.leave_namespace()
        self._offloaded.clear()

    def close(self) -> None:
        self.reset()
        atexit.unregister(self.offloads.close)
        self._stop_reports()
        if self.offloads.close():
            try:
                self.copier.close()
            finally:
                self.store.close()


class Bypass:
    """Stands in for a `RankCache` that is not open. Nothing hits and nothing is stored."""

    has_lower_tiers = False

    def __init__(self, miss: str = "tier_error") -> None:
        self._miss = miss

    def lookup(self, rid: str, prefix: Prefix) -> list[int]:
        return []

    def miss(self, match: Match, prefix: Prefix | None) -> str:
        return "complete" if prefix is None else self._miss

    def prepare_load(self, rid: str, prefix: Prefix, runs: Sequence[PageRun]) -> RequestLoad | None:
        return None

    def offload(self, runs: Sequence[PageRun]) -> bool:
        return False

    def completed_offloads(self) -> int:
        return 0

    def _do_nothing(self, *_: object) -> None:
        pass

    announce = step = forget = keep = _do_nothing
    drain_offloads = leave_namespace = reset = close = _do_nothing

    def pop_offload(self) -> bool:
        raise IndexError("no offload has been accepted")

    @property
    def loads(self) -> Loads:
        raise LookupError("nothing has been found that could be loaded")


Cache = RankCache | Bypass
