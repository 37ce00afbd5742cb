"""Reads one prefix from the remote into RAM, on worker threads."""

from __future__ import annotations

import re
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ucm.logger import init_logger
from ucm.store import _core
from ucm.store.fetch import Plan, Query
from ucm.store.pages import Need, Reservation
from ucm.store.remote.agent import LONG_CALL_S
from ucm.store.remote.backends.base import Read, RemoteError
from ucm.store.remote.link import Link, stretch_of
from ucm.store.remote.names import Stretch
from ucm.store.remote.objects import Objects
from ucm.store.remote.plan import RemotePlan
from ucm.store.tiers import Outcome, Tier
from ucm.workers import Workers

logger = init_logger(__name__)

_PEER_POLL_S = 0.002
_PEER_PATIENCE_S = 0.05
_POLLS_A_WAIT = 32
_EARLIER_PAGES = 4096  # within which the pack that holds a page is looked for
_LEAST_RANGE_BYTES = 8 << 20
_RANGES_A_READ = 16
_LEAST_WAVES = 3  # Batches that are read at the same time also end at the same time.
_REMOTE_RUN = re.compile(bytes([Tier.REMOTE]) + b"+")


class _Batch(NamedTuple):
    need: Need
    start: int
    end: int


class RemoteTransfer:
    """`start` asks the remote what it has. Several `readers` then read that in batches, in turn.

    Each rank reads its own parts. Where requests are billed, the ranks of a host share the batches
    instead, and read whole pages.

    `release` abandons the request at any time. A batch being read keeps its slots until its
    thread is back from the agent, and what it brought then stays in RAM for the next request.
    """

    tier = Tier.REMOTE

    def __init__(self, link: Link, readers: Workers, query: Query, deadline: float) -> None:
        self.plan: Plan | None = None
        self.wanted_pages = self._skipped = 0
        self.is_coarse = False
        self.answered_at = self.ended_at = 0.0
        self._link = link
        self._supervisor = link.supervisor
        self._readers = readers
        if link.url.is_metered:
            query = query.with_needs([n._replace(shelf=n.shelf.whole) for n in query.needs])
        self._query = query
        self._deadline = deadline
        self._keys = query.keys
        self._finished = threading.Event()
        self._failure: Outcome | None = None
        self._batches: deque[_Batch] = deque()
        self._shared: deque[_Batch] = deque()  # waiting for parts that someone else is filling
        self._active_readers = 0
        self._turn = threading.Lock()  # makes pages enter the index in the order of their batches
        self._stopped = False
        self._holds: list[Callable[[], None]] | None = []  # None once released
        self._lock = threading.Lock()  # never held across a wait, since the caller takes it too

    @property
    def outcome(self) -> Outcome:
        return self._failure or (Outcome.TIMEOUT if self._abandoned else Outcome.WHOLE)

    def done(self) -> bool:
        return self._finished.is_set()

    def wait(self, timeout_s: float) -> None:
        self._finished.wait(timeout_s)

    def skip(self, pages: int) -> None:
        self._skipped = pages

    def expire(self) -> None:
        self._stopped = True

    def release(self) -> None:
        with self._lock:
            holds, self._holds, self._stopped = self._holds, None, True
        for release in holds or ():
            release()

    @property
    def _abandoned(self) -> bool:
        return self._stopped or time.monotonic() >= self._deadline

    def start(self, local: _core.LocalTiers, limit: int) -> None:
        left_s = min(self._deadline - time.monotonic(), LONG_CALL_S)
        try:
            if not self._abandoned and self._supervisor.wait_connected(left_s):
                self._plan(RemotePlan(local, self._query, limit))
        except RemoteError:
            pass
        finally:
            self._active_readers = readers = min(len(self._batches), self._readers.count)
            if not self._abandoned:
                self.answered_at = time.monotonic()
            if not readers:
                self._finish()
        for _ in range(readers):
            self._readers.run(self._read_next)

    def _plan(self, plan: RemotePlan) -> None:
        self.wanted_pages = plan.pages
        plan.extend(self._ask, self._link.url)
        for need, start, tiers in plan.needed():
            step = self._batch_pages(need, tiers.count(Tier.REMOTE))
            for run in _REMOTE_RUN.finditer(tiers):
                first, end = start + run.start(), start + run.end()
                starts = range(first, end, step)
                self._batches += [_Batch(need, at, min(at + step, end)) for at in starts]
        if self._query.from_back:  # Windows still come first.
            self._batches = deque(sorted(self._batches, key=lambda b: (not b.need.window, -b.end)))
        if self._batches:  # keep the pages that RAM has already from being evicted for the others
            for need, start, _ in plan.needed():
                self._hold(need.shelf.pin(self._keys[start : plan.pages]).release)
        self.is_coarse = len(self._batches) < _LEAST_WAVES * self._readers.count
        self.wanted_pages, self.plan = plan.pages, plan

    def _batch_pages(self, need: Need, pages: int) -> int:
        url, parts, size_bytes = self._link.url, len(need.shelf.parts), self._link.read_bytes
        page_bytes = need.shelf.format.part_bytes * parts
        if not url.object_bytes:
            return max(min(size_bytes // page_bytes, url.objects_per_read // parts), 1)
        # Each range has a connection of its own, and one connection is slow.
        even_bytes = max(pages * page_bytes // _RANGES_A_READ, _LEAST_RANGE_BYTES)
        return max(min(size_bytes, even_bytes) // page_bytes, 1)

    def _ask(self, need: Need, pages: Sequence[int]) -> list[bool]:
        if self._abandoned:
            return [False]
        before = []
        if self._link.url.object_bytes and need.shelf.format.chained:
            earlier = [*self._query.earlier[-_EARLIER_PAGES:], *self._keys[: pages[0]]]
            before = need.shelf.ids(earlier[-_EARLIER_PAGES:])
        return self._supervisor.call(Objects.has, self._stretch(need, pages), before)

    def _read_next(self) -> None:
        """Reads one batch and then queues again, so that requests take turns."""
        try:
            self._read_one()
        finally:
            with self._lock:
                # One reader is enough to wait for other ranks. More would only take the CPU.
                must_wait = bool(self._shared) and self._active_readers == 1
                has_fresh = bool(self._batches) and not self._failure
                again = (has_fresh or must_wait) and not self._abandoned
                self._active_readers -= not again
                if not self._active_readers:
                    self._finish()
            if again:
                self._readers.run(self._read_next)

    def _read_one(self) -> None:
        with self._turn:
            is_fresh = bool(self._batches) and not self._failure
            if self._abandoned or not (is_fresh or self._shared):
                return
            batch = (self._batches if is_fresh else self._shared).popleft()
            if batch.end <= self._skipped:
                return
            batch = batch._replace(start=max(batch.start, self._skipped))
            parent = self._keys[batch.start - 1] if batch.start else None
            keys, label = self._keys[batch.start : batch.end], self._query.label
            reservation = batch.need.shelf.reserve(keys, parent, origin=Tier.REMOTE, label=label)
        try:
            self._read(batch, reservation, is_fresh)
        except RemoteError:
            self._fail(Outcome.IO_ERROR)

    def _read(self, batch: _Batch, reservation: Reservation, is_fresh: bool) -> None:
        try:
            reason = self._fill(batch, reservation)
        except BaseException:
            reservation.abort()
            raise
        if reason or not reservation.complete:
            self._fail(reason or Outcome.NO_ROOM)
        elif _lacking(reservation):
            # Another rank or request is filling the rest. We read the next batch meanwhile, so
            # that ranks share the work, and come back in case the other one gives up.
            if not is_fresh and (reservation.offsets < 0).all():
                self._await_others(batch, reservation)
                return
            self._shared.append(batch)
        self._hold(reservation.abort)

    def _await_others(self, batch: _Batch, reservation: Reservation) -> None:
        """Watches for the parts to arrive, which costs far less CPU time than reserving again.

        Only a new visit shows that a page was given up. So the wait is short, and shorter still if
        another request needs this thread.
        """
        now, before = time.monotonic(), _lacking(reservation)
        until = now + _PEER_PATIENCE_S
        waited_s = now - (self.answered_at or now)
        pause_s = min(max(waited_s / _POLLS_A_WAIT, _PEER_POLL_S), _PEER_PATIENCE_S / 4)
        while True:
            time.sleep(pause_s)
            lacking = _lacking(reservation)
            is_needed = self._abandoned or self._readers.backlog
            if not lacking or lacking < before or is_needed or time.monotonic() >= until:
                break
        reservation.abort()  # the first visit's pins are still held
        if lacking:
            self._shared.append(batch)

    def _fill(self, batch: _Batch, reservation: Reservation) -> Outcome | None:
        """Reads and verifies the parts that are ours to fill. Returns why some are missing."""
        offsets, link = reservation.offsets.reshape(-1), self._link
        if (offsets < 0).all():
            return None
        stretch = self._stretch(batch.need, range(batch.start, batch.end))
        cleared_until = link.journal.cleared_until(*stretch.owner)
        outcomes = self._supervisor.call(Objects.read, stretch, offsets.tolist(), cleared_until)
        sound = reservation.commit_verified().reshape(-1)
        lacking = {number: outcome for number, outcome in outcomes.items() if not sound[number]}
        link.count(
            "read_bytes", (len(outcomes) - len(lacking)) * batch.need.shelf.format.part_bytes
        )
        link.count("errors", sum(each not in (Read.MISSING, None) for each in lacking.values()))
        # Only a wrong seal, checksum or size shows that an object is bad for every host.
        spoiled = [number for number, each in lacking.items() if each in (Read.DONE, Read.SPOILED)]
        if unwanted := spoiled + [number for number, each in lacking.items() if each is None]:
            self._fail(Outcome.CORRUPT if spoiled else Outcome.EVICTED)
            self._delete_from(batch.need, batch.start + min(unwanted) // len(stretch.parts))
        if spoiled:
            logger.warning_limit("Deleted spoiled or forged objects from the remote tier")
        elif Read.FAILED in lacking.values():
            logger.warning_limit("This host could not read some objects from the remote tier")
            return Outcome.IO_ERROR
        return Outcome.EVICTED if lacking else None

    def _delete_from(self, need: Need, start: int) -> None:
        """The later pages go too. The request computes them anew, so one heals the whole prefix."""
        for at in range(start, self.wanted_pages, _EARLIER_PAGES):
            pages = range(at, min(at + _EARLIER_PAGES, self.wanted_pages))
            self._supervisor.call(Objects.delete, self._stretch(need, pages))

    def _stretch(self, need: Need, pages: Sequence[int]) -> Stretch:
        ids = need.shelf.ids([self._keys[page] for page in pages])
        return stretch_of(need.shelf, ids, self._query.label.tenant)

    def _fail(self, reason: Outcome) -> None:
        with self._lock:
            self._failure = self._failure or reason

    def _finish(self) -> None:
        self.ended_at = time.monotonic()
        self._finished.set()

    def _hold(self, release: Callable[[], None]) -> None:
        with self._lock:
            if self._holds is not None:
                self._holds.append(release)
                return
        release()


def _lacking(reservation: Reservation) -> int:
    ready = reservation.ready()
    return ready.size - int(np.count_nonzero(ready))
