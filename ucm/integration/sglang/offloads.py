"""Write-through: pages go from the device to host RAM on a worker, and are acknowledged in order.

SGLang keeps a node locked on the device until its ack, and has no backpressure. So a job that
cannot be done soon is shed with a False ack, which makes SGLang offer the node again later.
"""

from __future__ import annotations

import atexit
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from ucm.integration.sglang.backend import Backend
from ucm.integration.sglang.events import Events
from ucm.integration.sglang.guard import report_fault
from ucm.store import Reservation, Shelf
from ucm.transfer import Fence, Move
from ucm.workers import Workers

if TYPE_CHECKING:
    from ucm.integration.sglang.pools import Pool

MAX_QUEUED_JOBS = 4096
BATCH_BYTES = 32 << 20
ROOM_WAIT_S = 0.2  # for write-behind to free a slot, per batch
PATIENCE_S = 2.0  # an older job no longer waits for room


@dataclass(slots=True)
class _Run:
    """Consecutive pages of one pool."""

    pool: Pool
    shelf: Shelf
    keys: Sequence[str]
    indices: Any
    parent: str | None


@dataclass(slots=True)
class _Ack:
    """Cheaper than a future, which the scheduler thread would pay for with every job."""

    is_stored: bool | None = None


def _commit(write: Reservation, hashes: Any) -> None:
    with write:
        write.commit(hashes)


class Offloads:
    def __init__(self, backend: Backend, events: Events) -> None:
        self._backend = backend
        self._events = events
        self._acks: deque[_Ack] = deque()
        self._copying = Workers("ucm-offload", 1)
        self._committing = ThreadPoolExecutor(1, "ucm-commit")
        atexit.register(self._copying.close)

    def submit(self, transfers: Sequence[Any], parent: str | None) -> None:
        """Owes exactly one ack, whatever happens. The namespace is bound here."""
        try:
            ack = self._start(transfers, parent)
        except Exception as error:
            report_fault("an offload", error)
            ack = self._shed("error")
        self._acks.append(ack)

    def num_completed(self) -> int:
        count = 0
        for ack in self._acks:
            if ack.is_stored is None:
                break
            count += 1
        return count

    def pop_completed(self) -> bool:
        if self._acks[0].is_stored is None:
            self.drain()
        return bool(self._acks.popleft().is_stored)

    def drain(self) -> None:
        """Return when no job reads the device any more. The acks stay to be popped."""
        if self.num_completed() < len(self._acks):
            reached = threading.Event()
            self._copying.run(reached.set)
            reached.wait()

    def reset(self) -> None:
        self.drain()
        self._acks.clear()

    def close(self) -> None:
        self.reset()
        atexit.unregister(self._copying.close)
        self._copying.close()
        self._committing.shutdown()

    def _start(self, transfers: Sequence[Any], parent: str | None) -> _Ack:
        shelves = self._backend.shelves()
        if shelves is None:
            return self._shed("suspended")
        if len(self._acks) >= MAX_QUEUED_JOBS:
            return self._shed("queue_full")
        moves = self._backend.pools.moves(transfers)
        fence = self._backend.copier.fence([indices for _, _, indices in moves])
        runs = [
            _Run(pool, shelves[pool.format.pool], keys, indices, parent)
            for (pool, keys, _), indices in zip(moves, fence.indices, strict=True)
        ]
        ack = _Ack()
        self._copying.run(partial(self._run_job, ack, runs, fence, time.monotonic() + PATIENCE_S))
        return ack

    def _shed(self, reason: str) -> _Ack:
        self._events.offload_dropped(reason)
        return _Ack(False)

    def _run_job(self, ack: _Ack, runs: list[_Run], fence: Fence, patience_end: float) -> None:
        is_stored = False
        try:
            is_stored = all(self._write(run, fence, patience_end) for run in runs)
            if not is_stored:
                self._events.offload_dropped("no_room")
        except Exception as error:
            report_fault("an offload", error)
            self._events.offload_dropped("error")
        finally:
            ack.is_stored = is_stored

    def _write(self, run: _Run, fence: Fence, patience_end: float) -> bool:
        """Copy in batches, each checksummed and published while the next one is copied."""
        layout = run.pool.layout
        batch_pages = max(1, BATCH_BYTES // (layout.part_bytes * len(run.pool.parts)))
        commit: Future[None] | None = None
        complete = True
        try:
            for start in range(0, len(run.keys), batch_pages):
                end = start + batch_pages
                write, hashes = self._copy_batch(run, start, end, fence, patience_end)
                previous, commit = commit, self._committing.submit(_commit, write, hashes)
                if previous is not None:
                    previous.result()
                # Going on is cheap, and tells the store to refuse the rest of this prefix too.
                complete &= write.complete
        finally:
            if commit is not None:
                commit.result()
        return complete

    def _copy_batch(
        self, run: _Run, start: int, end: int, fence: Fence, patience_end: float
    ) -> tuple[Reservation, Any]:
        layout = run.pool.layout
        parent = run.keys[start - 1] if start else run.parent
        write = run.shelf.reserve(
            run.keys[start:end],
            parent=parent if run.pool.format.chained else None,
            wait_s=ROOM_WAIT_S if time.monotonic() < patience_end else 0.0,
        )
        try:
            indices = run.indices[start * layout.page_size : end * layout.page_size]
            move = Move(layout, indices, write.offsets)
            hashes = None
            if size_bytes := move.size_bytes:
                hashes = self._backend.copier.offload_hashed(move, fence)
                self._events.offloaded(size_bytes)
        except BaseException:
            write.abort()
            raise
        return write, hashes
