"""Copies new pages from the device to host RAM on a worker, one job after another.

An engine keeps the pages locked on the device until their job has ended, and cannot be told to
slow down. So a job that cannot be done soon ends as not stored, and the engine may offer its pages
again later.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from ucm.cache.comparison import Comparer
from ucm.cache.context import Shelves, unbroken_pages
from ucm.cache.pools import PageRun
from ucm.store import Label, Reservation, Shelf
from ucm.telemetry.events import Events
from ucm.telemetry.faults import contained, report_fault
from ucm.transfer import Copier, Fence, Move
from ucm.workers import Workers

MAX_QUEUED_JOBS = 4096
BATCH_BYTES = 32 << 20
ROOM_WAIT_S = 0.2  # How long a batch waits for the SSD writers to free a slot in RAM.
PATIENCE_S = 2.0  # A job that is older than this no longer waits for room.
STALL_S = 30.0  # The jobs are abandoned when no batch has been copied for this long.


@dataclass(slots=True)
class Offload:
    """One job. The engine's thread polls it, which is cheaper than making a future."""

    is_stored: bool | None = None  # None until it has ended
    is_abandoned: bool = False
    runs: Sequence[PageRun] = ()  # until it has ended


class _AbandonedError(Exception):
    """The engine has taken the job's device slots back, so what was copied may be anything."""


class _BarredError(Exception):
    """The job's request arrived before a clear of its pages. The RAM tier has counted them."""


def _stored_pages(run: PageRun, shelf: Shelf) -> int:
    """How many of the run's first pages need no copy."""
    return unbroken_pages(shelf, old) if (old := run.stored_before()) else 0


def _commit(writes: Sequence[Reservation]) -> None:
    with ExitStack() as stack:
        for write in [stack.enter_context(write) for write in writes]:
            write.commit()


class Offloads:
    def __init__(
        self, shelves: Shelves, copier: Copier, events: Events, comparer: Comparer
    ) -> None:
        self._comparer = comparer
        self._shelves = shelves
        self._copier = copier
        self._events = events
        self._jobs: deque[Offload] = deque()  # from the oldest that may not have ended
        self._moved_at = 0.0  # when a batch was last copied, or the worker was given work
        self._copying = Workers("ucm-offload", 1)
        self._committing = Workers("ucm-commit", 1)

    def submit(self, runs: Sequence[PageRun], label: Label) -> Offload:
        """Queues a job in the current namespace, and takes `runs` over. It may end at once."""
        try:
            return self._start(runs, label)
        except Exception as error:
            report_fault("an offload", error)
            return self._drop("error", runs)

    def run_after(self, work: Callable[[], None]) -> None:
        """Runs `work` on the worker, once the jobs submitted so far have been stored."""
        self._copying.run(work)

    def poll(self) -> None:
        """If the copies have stalled, their jobs end, and nothing more that they copy is stored."""
        jobs = self._jobs
        while jobs and jobs[0].is_stored is not None:
            jobs.popleft()
        if jobs and time.monotonic() - self._moved_at >= STALL_S:
            for job in jobs:
                job.is_abandoned, job.is_stored = True, False
                self._drop("stalled", job.runs)
            jobs.clear()

    def drain(self) -> None:
        """Returns when every job has ended, so that the engine may reuse its device slots."""
        self.poll()
        if self._jobs:
            reached = threading.Event()
            self._copying.run(reached.set)
            while self._jobs:
                reached.wait(self._moved_at + STALL_S - time.monotonic())
                self.poll()

    def close(self) -> bool:
        """False if a stalled copy may still write to host RAM, which must then stay mapped."""
        self.drain()
        deadline = time.monotonic() + STALL_S
        return self._copying.close(deadline) and self._committing.close(deadline)

    def _start(self, runs: Sequence[PageRun], label: Label) -> Offload:
        shelves = self._shelves.by_pool()
        if not shelves:
            return self._drop("suspended", runs)
        if not runs:
            return self._drop("error", runs)
        # Most offers after a hit end here, which costs less than waking the worker.
        if all(_stored_pages(run, shelves[run.pool.name]) == len(run.keys) for run in runs):
            return Offload(is_stored=True)
        self.poll()
        if len(self._jobs) >= MAX_QUEUED_JOBS:
            return self._drop("queue_full", runs)
        fence = self._copier.fence([run.slots for run in runs])
        for run, slots in zip(runs, fence.indices, strict=True):
            run.slots = slots
        job, now = Offload(runs=runs), time.monotonic()
        if not self._jobs:
            self._moved_at = now
        self._copying.run(
            partial(self._run_job, job, runs, label, shelves, fence, now + PATIENCE_S)
        )
        self._jobs.append(job)
        return job

    def _drop(self, reason: str, runs: Sequence[PageRun]) -> Offload:
        self._events.offload_dropped(reason, self._missing_pages(runs))
        return Offload(is_stored=False)

    @contained("counting dropped pages", 0)
    def _missing_pages(self, runs: Sequence[PageRun]) -> int:
        """A job may have been stored in part, and engines offer stored pages again."""
        shelves, missing = self._shelves.by_pool(), 0
        for run in runs:
            stored = unbroken_pages(shelves[run.pool.name], run.keys) if shelves else 0
            missing = max(missing, len(run.keys) - stored)
        return missing

    def _run_job(
        self,
        job: Offload,
        runs: Sequence[PageRun],
        label: Label,
        shelves: Mapping[str, Shelf],
        fence: Fence,
        patience_end: float,
    ) -> None:
        is_stored = False
        try:
            if not job.is_abandoned:
                self._comparer.compare(runs, shelves, fence, lambda: job.is_abandoned)
                is_stored = self._write(job, runs, label, shelves, fence, patience_end)
            if not is_stored and not job.is_abandoned:
                self._events.offload_dropped("no_room")
        except (_AbandonedError, _BarredError):
            pass
        except Exception as error:
            report_fault("an offload", error)
            self._drop("error", runs)
        finally:
            if not job.is_abandoned:
                self._moved_at, job.is_stored, job.runs = time.monotonic(), is_stored, ()

    def _write(
        self,
        job: Offload,
        runs: Sequence[PageRun],
        label: Label,
        shelves: Mapping[str, Shelf],
        fence: Fence,
        patience_end: float,
    ) -> bool:
        """Copies in batches, which may span pools. Each is published while the next is copied."""
        commit: Future[None] | None = None
        writes: list[Reservation] = []
        moves: list[Move] = []

        def end_batch() -> None:
            nonlocal commit, writes, moves
            self._copy(job, moves, fence)
            previous, commit = commit, self._committing.submit(partial(_commit, writes))
            writes, moves = [], []
            if previous is not None:
                previous.result()

        is_complete, room_bytes = True, BATCH_BYTES
        try:
            for run in runs:
                layout, shelf = run.pool.layout, shelves[run.pool.name]
                page_bytes = layout.part_bytes * len(run.pool.parts)
                step = max(1, BATCH_BYTES // page_bytes)
                for start in range(_stored_pages(run, shelf), len(run.keys), step):
                    keys = run.keys[start : start + step]
                    if writes and len(keys) * page_bytes > room_bytes:
                        end_batch()
                        room_bytes = BATCH_BYTES
                    room_bytes -= len(keys) * page_bytes
                    parent = run.keys[start - 1] if start else run.parent
                    write = shelf.reserve(
                        keys,
                        parent=parent if run.pool.format.chained else None,
                        wait_s=ROOM_WAIT_S if time.monotonic() < patience_end else 0.0,
                        label=label,
                    )
                    writes.append(write)
                    if write.is_barred:
                        raise _BarredError
                    slots = run.slots[start * layout.page_size : (start + step) * layout.page_size]
                    moves.append(Move(layout, slots, write.offsets))
                    # A run goes on after a refusal, so that the store refuses its later pages too.
                    # Declined pages count as stored, or they would be offered again.
                    is_complete &= write.complete or write.is_declined
                if not is_complete:
                    break
            if writes:
                self._copy(job, moves, fence)
                if commit is not None:
                    commit.result()
                _commit(writes)  # here, as each change of threads takes the GIL from the engine
        finally:
            for write in writes:
                write.abort()
            if commit is not None:
                commit.result()
        return is_complete

    def _copy(self, job: Offload, moves: Sequence[Move], fence: Fence) -> None:
        if moves := [move for move in moves if move.size_bytes]:
            self._copier.offload(moves, fence)
            self._events.offloaded(sum(move.size_bytes for move in moves))
        if job.is_abandoned:
            raise _AbandonedError
        self._moved_at = time.monotonic()
