"""Copies hits from RAM to the device, a batch of requests at a time, and audits a sample."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ucm.store import Hit, Shelf, TierCounts
from ucm.telemetry.events import Events
from ucm.telemetry.faults import contained, report_fault
from ucm.transfer import Copier, Copy, Move, TransferError
from ucm.transfer.base import FailedLoad

# Reading back takes device memory outside the engine's budget, so it goes a little at a time.
READ_BACK_BYTES = 64 << 20


@dataclass
class RequestLoad:
    """One request's share of a batch. It keeps `hit` pinned until the copy has ended."""

    rid: str
    hit: Hit | None = None
    moves: Sequence[tuple[Shelf, Move]] = ()
    tiers: TierCounts | None = None
    stage_ms: float = 0.0
    failure: str = ""
    saved_ms: float = 0.0

    @contained("releasing a hit", None)
    def release(self) -> None:
        if self.hit is not None:
            self.hit.release()


@dataclass(slots=True, eq=False)
class BatchLoad:
    """The forward pass waits for `copy`, layer by layer."""

    requests: Sequence[RequestLoad]
    copy: Copy

    @property
    def size_bytes(self) -> int:
        return sum(move.size_bytes for request in self.requests for _, move in request.moves)


class Loads:
    """Calls `copied` with the pages and the seconds of each batch that has reached the device."""

    def __init__(
        self,
        copier: Copier,
        events: Events,
        audit_rate: float,
        copied: Callable[[int, float], None],
    ) -> None:
        self._copied = copied
        self._copier = copier
        self._events = events
        self._audit = Audit(audit_rate, copier, events)
        self._judged: list[BatchLoad] = []  # these were reported as good, and are still copying

    def start(self, requests: Sequence[RequestLoad]) -> BatchLoad:
        """Does not wait for the copy, unless a request is picked for an audit."""
        try:
            moves = [move for request in requests for _, move in request.moves]
            copy = self._copier.fence_and_load(moves)
        except Exception as error:
            report_fault("starting a load", error)
            return BatchLoad(requests, FailedLoad(TransferError(str(error))))
        for request in requests:
            # An audit must precede the forward pass, which updates recurrent state in place.
            is_audited = self._audit.samples() and copy.finish()
            if is_audited and not self._audit.check(request.rid, request.moves):
                request.failure = "audit_mismatch"
        return BatchLoad(requests, copy)

    def verdict(self, batch: BatchLoad) -> bool:
        """Whether every request of the batch gets its pages. Call it once for each batch.

        The answer is usually known long before the copy ends. `poll` then releases the pins.
        """
        is_good = batch.copy.verdict() and not any(request.failure for request in batch.requests)
        if is_good and not batch.copy.done():
            self._judged.append(batch)
            return True
        return self._end(batch)

    def poll(self, wait: bool = False) -> None:
        """Release and log the batches whose copy has ended since their verdict."""
        while self._judged and (wait or self._judged[0].copy.done()):
            self._end(self._judged.pop(0))

    def _end(self, batch: BatchLoad) -> bool:
        """An engine takes one verdict for a batch, so one failure fails all its requests."""
        copy = batch.copy
        failure = ""
        if not copy.finish():
            failure = "copy_error" if copy.error is None else copy.error.reason
            if copy.error is not None:
                report_fault("a load", copy.error)
        elif any(request.failure for request in batch.requests):
            failure = "batch_failed"
        for request in batch.requests:
            request.release()
            if failure or request.tiers is None:
                self._events.load_failed(request.rid, request.failure or failure)
                continue
            size_bytes = sum(
                move.offsets.size * move.layout.part_bytes for _, move in request.moves
            )
            self._events.load_completed(
                request.rid,
                request.tiers,
                size_bytes,
                request.stage_ms,
                copy.elapsed_ms,
                request.saved_ms,
            )
        if not failure:
            pages = sum(sum(request.tiers or ()) for request in batch.requests)
            self._copied(pages, copy.elapsed_ms / 1000)
        return not failure


class Audit:
    """Reads loads back from the device, and compares them with the store's checksums."""

    def __init__(self, rate: float, copier: Copier, events: Events) -> None:
        self._rate = rate
        self._copier = copier
        self._events = events
        self._random = random.Random()  # Engines seed the module's generator, and rely on it.

    def samples(self) -> bool:
        return self._rate > 0 and self._random.random() < self._rate

    def check(self, rid: str, moves: Sequence[tuple[Shelf, Move]]) -> bool:
        """False if the device holds other bytes than were stored. The load must have finished."""
        intact = True
        for shelf, move in moves:
            try:
                wrong_pages = self._wrong_pages(shelf, move)
            except Exception as error:
                report_fault("an audit", error)
                continue
            self._events.audited(rid, shelf.format.pool, len(move.offsets), wrong_pages)
            intact &= wrong_pages == 0
        return intact

    def _wrong_pages(self, shelf: Shelf, move: Move) -> int:
        layout = move.layout
        step = max(1, READ_BACK_BYTES // (layout.part_bytes * move.offsets.shape[1]))
        wrong = 0
        for start in range(0, len(move.offsets), step):
            offsets = move.offsets[start : start + step]
            indices = move.indices[start * layout.page_size : (start + step) * layout.page_size]
            payloads = self._copier.read_back(Move(layout, indices, offsets))
            matches = shelf.checksums_match(offsets, payloads).reshape(offsets.shape)
            wrong += int(np.count_nonzero(~matches.all(axis=1)))
        return wrong
