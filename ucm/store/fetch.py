"""Finds where the pages of a prefix are, and brings them from the lower tiers into RAM.

A `Query` says which pages a request wants, and a `Plan` says which tier has each of them. A
`Staging` gives every lower tier that can add pages one `Transfer`, and pins what arrives.
"""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np

from ucm.store import _core
from ucm.store.labels import Label
from ucm.store.pages import Hit, Key, Need, boundaries
from ucm.store.tiers import Outcome, Tier, reason_of

_MAX_ROUNDS = 4
_LONGEST_SLEEP_S = 0.5
_PEER_POLL_S = 0.0002


class Query:
    """The pages that one request wants. Whatever is brought into RAM for it gets its `label`.

    `start` is the number of pages that come before the first of `keys` in the request's prefix.
    `earlier` may give their keys, by which a remote finds a pack that begins among them.
    """

    __slots__ = ("earlier", "hashes", "keys", "label", "needs", "start")

    def __init__(
        self,
        keys: Sequence[Key],
        needs: Sequence[Need],
        label: Label,
        start: int = 0,
        earlier: Sequence[Key] = (),
    ) -> None:
        self.keys = keys
        self.hashes = _core.Keys(keys)
        self.needs = needs
        self.label = label
        self.start = start
        self.earlier = earlier

    def with_needs(self, needs: Sequence[Need]) -> Query:
        return Query(self.keys, needs, self.label, self.start, self.earlier)


class Reach(NamedTuple):
    """How far each tier reaches into a query of `total` pages, which follow `start` others.

    RAM has the pages up to `ram`, the SSD from there to `local`, and the remote from there to
    `remote`. Windows are left out, since they are few pages. `is_in_ram` does count them: it says
    that no read could make the hit longer.
    """

    start: int
    ram: int
    local: int
    remote: int
    total: int
    is_in_ram: bool = False


class Plan:
    """The nearest local tier of each of a query's first `upto` pages. It costs no I/O.

    `pages` is the longest prefix that those tiers can restore between them. Nothing is pinned, so
    any page may have gone by the time it is read.
    """

    def __init__(self, local: _core.LocalTiers, query: Query, upto: int) -> None:
        self._query = query
        self._upto = upto
        # Windows come first and are read first, because room spent on the other pools is wasted if
        # a window finds none.
        self._found: list[tuple[Need, bytearray]] = []
        for need in sorted(query.needs, key=lambda need: need.window is None):
            pages = need.shelf.core.pages(query.hashes, 0, upto, None)
            self._found.append((need, bytearray(local.locate(pages))))
        self.pages = self._longest(upto)

    def needed(self) -> list[tuple[Need, int, bytearray]]:
        """In reading order: each need, its first page, and the tiers of its pages from there."""
        starts = ((need, need.start(self.pages), tiers) for need, tiers in self._found)
        return [(need, start, tiers[start : self.pages]) for need, start, tiers in starts]

    def reach(self, has_remote: bool) -> Reach:
        """A remote is assumed to have every page that this host lacks."""
        total, host, absent = self._upto, bytes([Tier.HOST]), bytes([Tier.ABSENT])
        in_full = [each for each in self._found if each[0].window is None] or self._found
        ram = min((total - len(tiers.lstrip(host)) for _, tiers in in_full), default=0)
        local = min((len(tiers.partition(absent)[0]) for _, tiers in in_full), default=0)
        is_in_ram = not any(tiers.lstrip(host) for _, _, tiers in self.needed())
        is_in_ram &= self.pages == total or not has_remote
        remote = total if has_remote else local
        return Reach(self._query.start, ram, local, remote, total, is_in_ram)

    def _unbroken(self) -> int:
        """The number of pages before the first gap in a pool that is needed in full."""
        end = self._upto
        for need, tiers in self._found:
            if need.window is None and (gap := tiers.find(Tier.ABSENT, 0, end)) >= 0:
                end = gap
        return end

    def _longest(self, end: int) -> int:
        end = min(end, self._unbroken())
        present = [
            (need, np.frombuffer(tiers, np.uint8) != Tier.ABSENT)
            for need, tiers in self._found
            if need.window is not None
        ]
        return int(boundaries(end, present).max(initial=0)) if present else end


class Transfer(Protocol):
    """One tier's attempt to read a prefix into RAM. Only `wait` may block."""

    tier: Tier
    wanted_pages: int  # the length that it aims for, which is final once it is done
    # On the monotonic clock, and 0 until then. A busy caller learns of both only much later.
    answered_at: float  # when the tier first said whether it has pages
    ended_at: float

    @property
    def outcome(self) -> Outcome:
        """Why pages are missing so far, or WHOLE."""

    def done(self) -> bool: ...

    def wait(self, timeout_s: float) -> None:
        """Sleeps until the transfer may be done."""

    def expire(self) -> None:
        """Stops at the deadline. The pages that have arrived stay pinned."""

    def release(self) -> None:
        """Stops, and unpins. A slot that is being filled stays reserved until its read returns."""


class Remote(Protocol):
    def read(self, query: Query, upto: int, deadline: float) -> Transfer | None:
        """Starts to read what this host lacks of the first `upto` pages. None if it cannot."""


class DiskTransfer:
    """Reads a plan's pages from the SSD, on the native threads of csrc/store."""

    tier = Tier.DISK

    def __init__(self, local: _core.LocalTiers, query: Query, plan: Plan) -> None:
        self.wanted_pages = plan.pages
        self.answered_at = self._running_at = time.monotonic()
        self.ended_at = 0.0
        self._is_expired = False
        self._jobs = []
        for need, start, _ in plan.needed():
            pages = need.shelf.core.pages(query.hashes, start, plan.pages, None)
            pages.set_label(*query.label.native())
            self._jobs.append(local.stage(pages, False))

    @property
    def outcome(self) -> Outcome:
        if self._is_expired:
            return Outcome.TIMEOUT
        return min(job.outcome for job in self._jobs)

    def done(self) -> bool:
        if not all(job.done() for job in self._jobs):
            self._running_at = time.monotonic()  # all that is known of pages that others read
            return False
        if not self.ended_at:
            self.ended_at = max(self._running_at, *(job.ended_ns / 1e9 for job in self._jobs))
        return True

    def wait(self, timeout_s: float) -> None:
        if not any(job.await_reads(timeout_s) for job in self._jobs):
            time.sleep(_PEER_POLL_S)  # another request is reading the pages that are left

    def expire(self) -> None:
        self._is_expired = True
        for job in self._jobs:
            job.cancel(True, self.wanted_pages)

    def release(self) -> None:
        for job in self._jobs:
            job.release()


class TierRead(NamedTuple):
    """What a lower tier brought for one request. `answered_at` is 0 if it never answered."""

    tier: Tier
    pages: int
    started_at: float
    answered_at: float
    ended_at: float


class Staging:
    """Made by `Store.fetch`. The fields are final once `done()`, and the pins last until `release`.

    In the first round the SSD reads the prefix that this host holds, while the remote reads what it
    can add. If a round falls short, `done` starts another one where that can help.
    """

    def __init__(
        self,
        local: _core.LocalTiers,
        query: Query,
        upto: int,
        timeout_s: float,
        has_disk: bool,
        remote: Remote | None,
    ) -> None:
        self._local: _core.LocalTiers | None = local  # None once released
        self._query = query
        self._upto = upto
        self._has_disk = has_disk
        self._remote = remote
        self._started_at = time.monotonic()
        self._deadline = self._started_at + timeout_s
        self._hit = Hit(local, query.hashes, query.needs, upto)
        self._running: list[Transfer] = []
        self._ended: list[Transfer | Hit] = []  # these pin what earlier rounds have brought
        self._rounds = self._round_local_pages = 0
        self.wanted_pages = self.staged_pages = self.ram_pages = self._hit.pages
        self.outcome = Outcome.WHOLE  # why fewer pages were staged than wanted
        self.elapsed_ms = 0.0
        self.reads: list[TierRead] = []  # of the first round, but for those that failed
        if query.needs:
            self._start_round(local, upto, remote)
        self.local_pages = self.wanted_pages  # what RAM and the SSD had between them at the start
        self.has_reads = bool(self._running)
        self._asking = next((each for each in self._running if each.tier is Tier.REMOTE), None)

    @property
    def reason(self) -> str:
        return reason_of(self.outcome)

    @property
    def found_pages(self) -> int | None:
        """The length that all tiers have between them. None until the remote has said so."""
        remote = self._asking
        if remote is None:
            return self.wanted_pages
        if remote.answered_at and (remote.wanted_pages or remote.done()):
            return max(self.wanted_pages, remote.wanted_pages)
        return None

    def done(self) -> bool:
        """Never waits, and is True from the deadline on."""
        if not self._running or self._local is None:
            return True
        is_late = time.monotonic() >= self._deadline
        for transfer in self._running:
            if not transfer.done():
                if not is_late:
                    return False
                transfer.expire()
        self._end_round(self._local, is_late)
        return not self._running

    def stop(self) -> None:
        """Moves the deadline to now. The pages that have arrived stay pinned."""
        self._deadline = 0.0
        self.done()

    def wait(self, timeout_s: float = math.inf) -> None:
        until = time.monotonic() + timeout_s
        while not self.done() and (now := time.monotonic()) < until:
            left_s = min(max(min(self._deadline, until) - now, 0.0), _LONGEST_SLEEP_S)
            if transfer := next((each for each in self._running if not each.done()), None):
                transfer.wait(left_s)

    def release(self) -> None:
        """Unpins the pages, and abandons the reads that are unfinished."""
        self._ended += [*self._running, self._hit]
        self._running, self._local, self._remote, self._asking = [], None, None, None
        self._release_ended()

    def _start_round(self, local: _core.LocalTiers, upto: int, remote: Remote | None) -> None:
        pages = self._hit.pages
        if self._has_disk and pages < upto:
            plan = Plan(local, self._query, upto)
            if plan.pages > pages:
                self._running.append(DiskTransfer(local, self._query, plan))
                pages = plan.pages
        if remote and pages < upto and (read := remote.read(self._query, upto, self._deadline)):
            self._running.append(read)
        self._round_local_pages = pages
        self.wanted_pages = max(self.wanted_pages, pages)

    def _end_round(self, local: _core.LocalTiers, is_late: bool) -> None:
        ended, self._running = self._running, []
        self._ended += ended
        self._rounds += 1
        found_pages = max(transfer.wanted_pages for transfer in ended)
        self.wanted_pages = max(self.wanted_pages, found_pages)
        if found_pages > self._hit.pages:
            earlier = self._hit
            self._hit = Hit(local, self._query.hashes, self._query.needs, self.wanted_pages)
            earlier.release()
        self.staged_pages = self._hit.pages
        now = time.monotonic()
        self.elapsed_ms = (max(each.ended_at or now for each in ended) - self._started_at) * 1e3
        remote_added = found_pages > self._round_local_pages
        if self._rounds == 1:
            self._note_reads(ended, now)
            if not remote_added:
                self._remote = None
        cause = next((each.outcome for each in ended if each.outcome is not Outcome.WHOLE), None)
        if self.staged_pages == self.wanted_pages:
            self.outcome = Outcome.WHOLE
        else:
            if cause is not None or self.outcome is Outcome.WHOLE:
                self.outcome = Outcome.EVICTED if cause is None else cause
            if not is_late and self._rounds < _MAX_ROUNDS:
                self._try_again(local, may_find_more=remote_added or cause is Outcome.ABANDONED)
        if not self._running:
            self._release_ended()

    def _try_again(self, local: _core.LocalTiers, may_find_more: bool) -> None:
        # More pages may lie on the SSD behind a gap that the remote has filled. And pages that
        # another request was reading, and then abandoned, are now ours to read.
        if may_find_more:
            self._start_round(local, self.wanted_pages, None)
        in_full = [need for need in self._query.needs if need.window is None]
        if not self._running and len(in_full) < len(self._query.needs):
            # The pages that did arrive are of use only with a window that ends among them.
            arrived = Hit(local, self._query.hashes, in_full, self._upto)
            self._release_ended()  # the later window makes room for the earlier one
            self._ended.append(arrived)
            self._start_round(local, min(self._hit.unbroken_pages, self.wanted_pages), self._remote)

    def _note_reads(self, transfers: Sequence[Transfer], now: float) -> None:
        arrived = self._hit.unbroken_pages
        for transfer in transfers:
            first = self.ram_pages if transfer.tier is Tier.DISK else self.local_pages
            if transfer.ended_at and transfer.outcome is Outcome.WHOLE:
                end = transfer.wanted_pages
            elif transfer.outcome in (Outcome.WHOLE, Outcome.TIMEOUT) and arrived >= first:
                end = min(transfer.wanted_pages, arrived)  # It was stopped: count up to the gap.
            else:
                continue
            times = self._started_at, transfer.answered_at, transfer.ended_at or now
            self.reads.append(TierRead(transfer.tier, max(end - first, 0), *times))

    def _release_ended(self) -> None:
        while self._ended:
            self._ended.pop().release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
