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
from ucm.store.fetch import Query
from ucm.store.pages import Key, Need, Reservation, Shelf
from ucm.store.remote.backends.base import Read, RemoteError
from ucm.store.remote.ledger import Mark
from ucm.store.remote.plan import RemotePlan
from ucm.store.remote.supervisor import LONG_CALL_S
from ucm.store.remote.traffic import Traffic, batch_pages, owner_of
from ucm.store.tiers import Outcome, Tier
from ucm.workers import Workers

logger = init_logger(__name__)

_PEER_POLL_S = 0.002
_PEER_PATIENCE_S = 0.05
_POLLS_A_WAIT = 32
_REMOTE_RUN = re.compile(bytes([Tier.REMOTE]) + b"+")


class _Batch(NamedTuple):
    need: Need
    start: int
    end: int


class RemoteTransfer:
    """`plan` asks the remote what it has. Several `readers` then read that in batches, in order.

    A metered remote is not asked: the first page is read, and if it is there then all the others,
    up to the first that is missing. The ranks of a host share those reads, each taking whole pages.

    `release` abandons the request at any time. A batch being read keeps its slots until its
    thread is back from the agent, and what it brought then stays in RAM for the next request.
    """

    tier = Tier.REMOTE

    def __init__(self, traffic: Traffic, readers: Workers, query: Query, deadline: float) -> None:
        self.wanted_pages = 0
        self.answered_at = self.ended_at = 0.0
        self._traffic = traffic
        self._supervisor = traffic.supervisor
        self._readers = readers
        if traffic.url.is_metered:
            query = query.with_needs([n._replace(shelf=n.shelf.whole) for n in query.needs])
        self._query = query
        self._deadline = deadline
        self._began_at = _core.now()
        self._is_guessing = traffic.url.is_metered and all(n.window is None for n in query.needs)
        self._end = 0  # no page from here on is wanted
        self._keys = query.keys
        self._finished = threading.Event()
        self._failure: Outcome | None = None
        self._batches: deque[_Batch] = deque()
        self._shared: deque[_Batch] = deque()  # waiting for parts that someone else is filling
        self._active_readers = 0
        self._turn = threading.Lock()  # makes a page enter the index before the pages after it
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

    def plan(self, local: _core.LocalTiers, limit: int) -> None:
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
        url = self._traffic.url
        self.wanted_pages = plan.pages
        if self._is_guessing:
            plan.assume_remote()
        elif url.is_metered:
            plan.extend_to_window(self._ask)
        else:
            plan.extend(self._ask, url.objects_per_round_trip)
        self._end = plan.pages
        batches: deque[_Batch] = deque()
        for need, start, tiers in plan.needed():
            step = batch_pages(need.shelf, self._traffic.batch_bytes, url.objects_per_read)
            for run in _REMOTE_RUN.finditer(tiers):
                first, end = start + run.start(), start + run.end()
                batches += [_Batch(need, at, min(at + step, end)) for at in range(first, end, step)]
        if batches:  # keep the pages that RAM has already from being evicted for the others
            for need, start, _ in plan.needed():
                self._hold(need.shelf.pin(self._keys[start : plan.pages]).release)
        if batches and self._is_guessing:
            need, first, end = batches.popleft()
            batches.extendleft([_Batch(need, first + 1, end)] if end > first + 1 else [])
            self._batches.append(_Batch(need, first, first + 1))
            while self._read_one():
                pass
            if self._failure is Outcome.CORRUPT:
                self._suspect(batches)
            if self._failure or self._abandoned or self._end == first:
                self.wanted_pages = max(self.wanted_pages, first + bool(self._failure))
                return
        self._batches, self.wanted_pages = batches, self._end

    def _ask(self, questions: Sequence[tuple[Shelf, Sequence[Key]]]) -> list[bool]:
        groups = []
        for shelf, keys in questions:
            owner = owner_of(shelf, self._query.label)
            groups += [owner.names([page], shelf.parts) for page in shelf.ids(keys)]
        return [False] * len(groups) if self._abandoned else self._traffic.call("has", groups)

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

    def _read_one(self) -> bool:
        """Returns whether there may be more to read."""
        with self._turn:
            is_fresh = bool(self._batches) and not self._failure
            if self._abandoned or not (is_fresh or self._shared):
                return False
            batch = (self._batches if is_fresh else self._shared).popleft()
            if self._is_guessing and batch.start < self._end:
                self._heed_other_ranks(batch)
            batch = batch._replace(end=min(batch.end, self._end))
            if batch.start >= batch.end:
                return True
            parent = self._keys[batch.start - 1] if batch.start else None
            keys, label = self._keys[batch.start : batch.end], self._query.label
            reservation = batch.need.shelf.reserve(keys, parent, origin=Tier.REMOTE, label=label)
        try:
            self._read(batch, reservation, is_fresh)
        except RemoteError:
            self._fail(Outcome.IO_ERROR)
            return False
        return bool(self._batches or self._shared)

    def _heed_other_ranks(self, batch: _Batch) -> None:
        ids = self._ids(batch)
        if absent := self._traffic.ledger.marked(ids, Mark.ABSENT, self._began_at):
            self._end_at(batch.start + min(map(ids.index, absent)))

    def _end_at(self, page: int) -> None:
        with self._lock:
            self._end = min(self._end, page)
            self.wanted_pages = min(self.wanted_pages, self._end)

    def _read(self, batch: _Batch, reservation: Reservation, is_fresh: bool) -> None:
        try:
            reason = self._fill(batch, reservation)
        except BaseException:
            reservation.abort()
            raise
        if reason or not reservation.complete:
            self._fail(reason or Outcome.NO_ROOM)
        elif self._lacking(batch, reservation):
            # Another rank or request is filling the rest. We read the next batch meanwhile, so
            # that ranks share the work, and come back in case the other one gives up.
            if not is_fresh and (reservation.offsets < 0).all():
                self._await_others(batch, reservation)
                return
            self._shared.append(batch)
        self._hold(reservation.abort)

    def _lacking(self, batch: _Batch, reservation: Reservation) -> int:
        ready = reservation.ready()[: max(self._end - batch.start, 0)]
        return ready.size - int(np.count_nonzero(ready))

    def _await_others(self, batch: _Batch, reservation: Reservation) -> None:
        """Watches for the parts to arrive, which costs far less CPU time than reserving again.

        Only a new visit shows that a page was given up or is absent. So the wait is short if that
        page is the first, on which a miss depends, or if another request needs this thread.
        """
        now, before = time.monotonic(), self._lacking(batch, reservation)
        until = now + _PEER_PATIENCE_S if self.answered_at else now
        waited_s = now - (self.answered_at or now)
        pause_s = min(max(waited_s / _POLLS_A_WAIT, _PEER_POLL_S), _PEER_PATIENCE_S / 4)
        while True:
            time.sleep(pause_s)
            lacking = self._lacking(batch, reservation)
            is_needed = self._abandoned or self._readers.backlog
            if not lacking or lacking < before or is_needed or time.monotonic() >= until:
                break
        reservation.abort()  # the first visit's pins are still held
        if lacking:
            self._shared.append(batch)

    def _fill(self, batch: _Batch, reservation: Reservation) -> Outcome | None:
        """Reads and verifies the parts that are ours to fill. Returns why some are missing."""
        offsets = reservation.offsets.reshape(-1)
        ours = np.flatnonzero(offsets >= 0)
        if not len(ours):
            return None
        fmt, traffic = batch.need.shelf.format, self._traffic
        all_names = self._names(batch)
        names = [all_names[i] for i in ours.tolist()]
        outcomes = traffic.call("read", names, offsets[ours].tolist(), fmt.stored_bytes)
        if self._is_guessing and Read.MISSING in outcomes:
            # Other ranks must learn of it before they can see that the slots are free again.
            pages = ours[np.equal(outcomes, Read.MISSING)] // fmt.parts
            ids = self._ids(batch)
            traffic.ledger.stamp([ids[page] for page in set(pages.tolist())], Mark.ABSENT)
            self._end_at(batch.start + int(pages[0]))
        sound = reservation.commit_verified().reshape(-1)[ours]
        traffic.count("read_bytes", int(sound.sum()) * fmt.part_bytes)
        lacking = {names[i]: outcomes[i] for i in np.flatnonzero(~sound)}
        traffic.count("errors", sum(outcome != Read.MISSING for outcome in lacking.values()))
        # Only a wrong checksum or size shows that an object is bad for every host.
        spoiled = [name for name, each in lacking.items() if each in (Read.DONE, Read.SPOILED)]
        if spoiled:
            logger.warning_limit("Deleting %d spoiled objects from the remote tier", len(spoiled))
            traffic.call("delete", spoiled)
            with self._turn:
                self._fail(Outcome.CORRUPT)
                self._suspect(self._batches)
            return Outcome.CORRUPT
        if Read.FAILED in lacking.values():
            logger.warning_limit("This host could not read some objects from the remote tier")
            return Outcome.IO_ERROR
        return Outcome.EVICTED if lacking and not self._is_guessing else None

    def _suspect(self, unread: Sequence[_Batch]) -> None:
        self._traffic.suspect(name for batch in unread for name in self._names(batch))

    def _ids(self, batch: _Batch) -> list[str]:
        return batch.need.shelf.ids(self._keys[batch.start : batch.end])

    def _names(self, batch: _Batch) -> list[str]:
        shelf = batch.need.shelf
        return owner_of(shelf, self._query.label).names(self._ids(batch), shelf.parts)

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
