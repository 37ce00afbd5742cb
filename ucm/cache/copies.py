"""The entry points of a worker's side. `base.Copies` says what each call does."""

from __future__ import annotations

import atexit
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ucm.cache.comparison import Comparer, Comparison, Recheck
from ucm.cache.context import Context
from ucm.cache.loads import BatchLoad, Loads, RequestLoad
from ucm.cache.offloads import Offload, Offloads
from ucm.cache.pins import Claim
from ucm.cache.pools import PageRun, Pool
from ucm.store import Hit, Label, Shelf
from ucm.telemetry.faults import contained, report_fault
from ucm.transfer import Copier, MappedTier, Move


class CopyPath(NamedTuple):
    """How a rank copies: its speed at start-up, and the time that it now takes to load a page."""

    name: str = ""
    bytes_per_s: float = 0.0
    page_s: float = 0.0


class CachedCopies:
    """Opens a copy path. If that fails, it closes the store and raises."""

    def __init__(
        self,
        context: Context,
        pools: Sequence[Pool],
        num_layers: int,
        forward_stream: object,
        open_copier: Callable[..., Copier],
        quantization: Sequence[object],
    ) -> None:
        store, settings = context.store, context.settings
        try:
            self.copier = copier = open_copier(
                [pool.layout for pool in pools],
                MappedTier(
                    store.address, store.size, store.chunks, store.is_tmpfs, store.scratch_offsets
                ),
                num_layers,
                forward_stream,
                copy_path=settings.copy_path,
                copy_blocks=settings.copy_blocks,
            )
            if copier.name != "cuda":
                store.prefault()
        except BaseException:
            store.close()
            raise
        self.payoff = context.payoff
        self._shelves, self._events = context.shelves, context.events
        context.copy_path, context.load_bytes_per_s = copier.name, copier.load_bytes_per_s
        page_bytes = sum(p.format.part_bytes * len(p.parts) for p in pools if p.format.chained)
        if page_bytes:  # Until a real load has been timed, the copier's start-up speed counts.
            self.payoff.copied(int(copier.load_bytes_per_s / page_bytes), 1.0)
        self._loads = Loads(copier, context.events, settings.audit_rate, self.payoff.copied)
        self.comparer = Comparer(copier, store, context.events, quantization)
        self._offloads = Offloads(context.shelves, copier, context.events, self.comparer)
        self.after_offloads = self._offloads.run_after
        # Registered after the store's own, so that it runs while the store is still open.
        atexit.register(self._offloads.close)

    @property
    def path(self) -> CopyPath:
        return CopyPath(self.copier.name, self.copier.load_bytes_per_s, self.payoff.copy_page_s)

    def prepare(self, claim: Claim, runs: Sequence[PageRun]) -> RequestLoad | None:
        hit, claim.hit = claim.hit, None
        tiers, stage_ms = claim.tiers, claim.stage_ms
        request = RequestLoad(claim.rid, hit, (), tiers, stage_ms, saved_ms=claim.saved_ms)
        try:
            keys = claim.prefix.keys
            if hit is None and (needs := self._shelves.needs(claim.prefix)):
                request.hit = hit = self._shelves.store.lookup(keys, needs)
            if hit is not None and runs and hit.pages >= claim.first_page + len(keys):
                request.moves = [self._move(hit, claim.first_page, run) for run in runs]
                self._events.load_queued(claim.rid, (run.pool.source for run in runs))
                return request
        except Exception as error:
            report_fault("preparing a load", error)
        request.release()
        return None

    def load(self, requests: Sequence[RequestLoad]) -> BatchLoad:
        return self._loads.start(requests)

    def verdict(self, batch: BatchLoad) -> bool:
        return self._loads.verdict(batch)

    def offload(self, runs: Sequence[PageRun], label: Label) -> Offload | None:
        return self._offloads.submit(runs, label)

    def compare(self, rechecks: Sequence[Recheck]) -> None:
        self.comparer.asked.extend(rechecks)

    def take_comparisons(self) -> list[Comparison]:
        answered = self.comparer.answered
        return [answered.popleft() for _ in range(len(answered))]

    @contained("ending a copy", None)
    def poll(self) -> None:
        self._loads.poll()
        self._offloads.poll()

    def drain(self) -> None:
        self._loads.poll(wait=True)
        self._offloads.drain()

    def close(self) -> bool:
        atexit.unregister(self._offloads.close)
        if has_stopped := self._offloads.close():
            self.copier.close()
        return has_stopped

    def _move(self, hit: Hit, first: int, run: PageRun) -> tuple[Shelf, Move]:
        shelf = self._shelves.by_pool()[run.pool.name]
        offsets = hit.offsets(shelf)
        if first and not shelf.format.chained:  # A window keeps its end, and may shrink.
            first = len(offsets) - len(run.keys)
        return shelf, Move(run.pool.layout, run.slots, offsets[first : first + len(run.keys)])
