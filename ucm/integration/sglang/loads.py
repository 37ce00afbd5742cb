"""Loads from host RAM to the device: queued per request, then started and finished per batch."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from ucm.integration.sglang.audit import Audit
from ucm.integration.sglang.backend import Backend, kv_keys
from ucm.integration.sglang.counter import LayerCounter
from ucm.integration.sglang.events import Events
from ucm.integration.sglang.guard import contained, report_fault
from ucm.store import Hit, Shelf, TierCounts
from ucm.transfer import Load, Move, TransferError
from ucm.transfer.base import FailedLoad


@dataclass
class RequestLoad:
    """One request's part of a batch. It owns the pins of `hit` until the batch has finished."""

    rid: str
    hit: Hit | None = None
    runs: Sequence[tuple[Shelf, Move]] = ()
    tiers: TierCounts | None = None
    stage_ms: float = 0.0
    size_bytes: int = 0
    failure: str = ""

    @contained("releasing a hit", None)
    def release(self) -> None:
        if self.hit is not None:
            self.hit.release()


@dataclass(slots=True)
class _Batch:
    requests: list[RequestLoad]
    load: Load


class Loads:
    def __init__(
        self, backend: Backend, counter: LayerCounter, events: Events, audit: Audit
    ) -> None:
        self._backend = backend
        self._counter = counter
        self._events = events
        self._audit = audit
        self._queued: list[RequestLoad] = []
        self._running: dict[int, _Batch] = {}
        self._prefetching: dict[Future[bool], _Batch] = {}

    def prepare(self, rid: str, transfers: Sequence[Any], hit: Hit, stage_ms: float) -> RequestLoad:
        shelves = self._backend.shelves()
        assert shelves is not None, "a hit outlived its namespace"
        runs, size_bytes = [], 0
        for pool, keys, indices in self._backend.pools.moves(transfers):
            shelf = shelves[pool.format.pool]
            offsets = hit.offsets(shelf)[: len(keys)]
            runs.append((shelf, Move(pool.layout, indices, offsets)))
            size_bytes += offsets.size * pool.layout.part_bytes
        return RequestLoad(rid, hit, runs, hit.tiers(len(kv_keys(transfers))), stage_ms, size_bytes)

    def queue(self, request: RequestLoad) -> None:
        self._queued.append(request)

    def cancel(self, rid: str) -> bool:
        cancelled = [request for request in self._queued if request.rid == rid]
        self._queued = [request for request in self._queued if request.rid != rid]
        for request in cancelled:
            request.release()
        return bool(cancelled)

    def start(self) -> int:
        if not self._queued:
            return -1
        requests, self._queued = self._queued, []
        batch = self._start(requests)
        if not self._counter.has_consumer:
            batch.load.finish()
        index = self._counter.add(batch.load)
        self._running[index] = batch
        return index

    def finish(self, index: int) -> bool:
        batch = self._running.pop(index, None)
        if batch is None:
            return True
        self._counter.remove(index)
        return self._finish(batch)

    def prefetch(self, request: RequestLoad) -> Future[bool]:
        """Load all layers outside any forward pass. `poll_prefetches` resolves the future."""
        future: Future[bool] = Future()
        future.set_running_or_notify_cancel()
        self._prefetching[future] = self._start([request])
        return future

    def poll_prefetches(self, wait: bool = False) -> None:
        if not self._prefetching:
            return
        for future, batch in list(self._prefetching.items()):
            if wait or batch.load.done():
                del self._prefetching[future]
                future.set_result(self._finish(batch))

    def reset(self) -> None:
        """Return when nothing writes to the device any more."""
        for request in self._queued:
            request.release()
        self._queued.clear()
        for index in list(self._running):
            self.finish(index)
        self.poll_prefetches(wait=True)

    def _start(self, requests: list[RequestLoad]) -> _Batch:
        try:
            moves = [move for request in requests for _, move in request.runs]
            load = self._backend.copier.fence_and_load(moves)
        except Exception as error:
            report_fault("starting a load", error)
            return _Batch(requests, FailedLoad(TransferError(str(error))))
        for request in requests:
            # Before the forward pass, which updates recurrent state in place.
            if self._audit.samples() and load.finish() and not self._is_intact(request):
                request.failure = "audit_mismatch"
        return _Batch(requests, load)

    def _is_intact(self, request: RequestLoad) -> bool:
        return self._audit.check(request.rid, request.runs)

    def _finish(self, batch: _Batch) -> bool:
        """SGLang takes one verdict for the batch, so one failure fails all its requests."""
        load = batch.load
        failure = ""
        if not load.finish():
            failure = "copy_error" if load.error is None else load.error.reason
            if load.error is not None:
                report_fault("a load", load.error)
        elif any(request.failure for request in batch.requests):
            failure = "batch_failed"
        for request in batch.requests:
            request.release()
            if failure or request.tiers is None:
                self._events.load_failed(request.rid, request.failure or failure)
            else:
                self._events.load_completed(
                    request.rid,
                    request.tiers,
                    request.size_bytes,
                    request.stage_ms,
                    load.elapsed_ms,
                )
        return not failure
