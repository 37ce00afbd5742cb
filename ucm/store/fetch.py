"""Finds where the pages of a prefix are, and brings them from the lower tiers into RAM.

A `Query` says which pages a request wants, and a `Plan` says which tier has each of them. A
`Staging` gives every lower tier that can add pages one `Transfer`, and pins what arrives. A `Leg`
says how far one of those has come.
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
_LOOKED_AT_PAGES = 32
_HOST = bytes([Tier.HOST])


class Query:
    """The pages that one request wants. Whatever is brought into RAM for it gets its `label`.

    `start` is the number of pages that come before the first of `keys` in the request's prefix.
    `earlier` may give their keys, by which a remote finds a pack that begins among them.
    With `from_back` the last page is read first, because the engine may compute the first ones.
    """

    __slots__ = ("earlier", "from_back", "hashes", "keys", "label", "needs", "start")

    def __init__(
        self,
        keys: Sequence[Key],
        needs: Sequence[Need],
        label: Label,
        start: int = 0,
        earlier: Sequence[Key] = (),
        from_back: bool = False,
    ) -> None:
        self.keys = keys
        self.hashes = _core.Keys(keys)
        self.needs = needs
        self.label = label
        self.start = start
        self.earlier = earlier
        self.from_back = from_back

    def with_needs(self, needs: Sequence[Need]) -> Query:
        return Query(self.keys, needs, self.label, self.start, self.earlier, self.from_back)


class Reach(NamedTuple):
    """RAM has a query's pages up to `ram`, and all tiers between them may have those to `remote`.

    Windows are left out, since they are few pages. `is_in_ram` does count them: it says that no
    read could make the hit longer.
    """

    ram: int
    remote: int
    is_in_ram: bool


class Plan:
    """The nearest local tier of each of a query's first `upto` pages. It costs no I/O.

    `pages` is the longest prefix that those tiers can restore between them. Nothing is pinned, so
    any page may have gone by the time it is read. The `skipped` first pages count as being in RAM.
    """

    def __init__(self, local: _core.LocalTiers, query: Query, upto: int, skipped: int = 0) -> None:
        self._query = query
        self._upto = upto
        # Windows come first and are read first, because room spent on the other pools is wasted if
        # a window finds none.
        self._found: list[tuple[Need, bytearray]] = []
        for need in sorted(query.needs, key=lambda need: need.window is None):
            pages = need.shelf.core.pages(query.hashes, skipped, upto, None)
            self._found.append((need, bytearray(_HOST * skipped + local.locate(pages))))
        self.pages = self._longest(upto)

    def needed(self) -> list[tuple[Need, int, bytearray]]:
        """In reading order: each need, its first page, and the tiers of its pages from there."""
        starts = ((need, need.start(self.pages), tiers) for need, tiers in self._found)
        return [(need, start, tiers[start : self.pages]) for need, start, tiers in starts]

    def reach(self, has_remote: bool) -> Reach:
        """A remote is assumed to have every page that this host lacks."""
        total = self._upto
        in_full = [each for each in self._found if each[0].window is None] or self._found
        ram = min((total - len(tiers.lstrip(_HOST)) for _, tiers in in_full), default=0)
        is_in_ram = not any(tiers.lstrip(_HOST) for _, _, tiers in self.needed())
        is_in_ram &= self.pages == total or not has_remote
        return Reach(ram, total if has_remote else self._unbroken(), is_in_ram)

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
    plan: Plan | None  # once the tier has said which pages it has
    is_coarse: bool  # whether it reads so much at once that `skip` would hardly shorten it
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

    def skip(self, pages: int) -> None:
        """Leaves out the first `pages`, but for those that are being read."""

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
    is_coarse = False

    def __init__(self, local: _core.LocalTiers, query: Query, plan: Plan, skipped: int) -> None:
        self.plan: Plan | None = plan
        self.wanted_pages = plan.pages
        self.answered_at = self._running_at = time.monotonic()
        self.ended_at = 0.0
        self._is_expired = False
        self._jobs, self._starts = [], []
        for need, needed_from, _ in plan.needed():
            start = max(needed_from, skipped)
            pages = need.shelf.core.pages(query.hashes, start, plan.pages, None)
            pages.set_label(*query.label.native())
            self._jobs.append(local.stage(pages, query.from_back))
            self._starts.append(start)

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

    def skip(self, pages: int) -> None:
        for job, start in zip(self._jobs, self._starts, strict=True):
            job.cancel(False, max(pages - start, 0))

    def expire(self) -> None:
        self._is_expired = True
        for job in self._jobs:
            job.cancel(True, self.wanted_pages)

    def release(self) -> None:
        for job in self._jobs:
            job.release()


class Leg:
    """How far one transfer had come at the last `look`. Windows are few pages, and are left out.

    The pages that it has yet to bring lie within `gap`, which counts from the start of the request.
    Until its tier has answered, that is all that the tier was asked about, and `key` is None.
    """

    def __init__(self, transfer: Transfer, query: Query, asked: range, started_at: float) -> None:
        self.transfer, self.tier = transfer, transfer.tier
        self.started_at, self.ended_at = started_at, 0.0
        self.gap = range(query.start + asked.start, query.start + asked.stop)
        self.key: object = None  # Legs with the same key read the same pages.
        self.is_coarse = False
        self.left = self.arrived = 0.0  # pages, as the mean over the pools
        self._query = query
        # For each pool: the tiers of its pages, and the run of them that has not arrived.
        self._pools: list[tuple[Need, bytearray]] = []
        self._runs: list[range] = []

    def look(self, local: _core.LocalTiers, skipped: int) -> None:
        if self.ended_at or not (self._pools or self._read_plan()):
            return
        is_done = self.transfer.done()
        is_whole = is_done and self.transfer.outcome is Outcome.WHOLE
        self.left, share = 0.0, 1 / len(self._pools)
        for number, (need, tiers) in enumerate(self._pools):
            run = self._runs[number]
            run = self._trimmed(tiers, max(run.start, skipped), run.stop)
            rest = range(0) if is_whole else self._rest(local, need, tiers, run)
            self._runs[number], left = rest, tiers.count(self.tier, rest.start, rest.stop)
            self.left += left * share
            self.arrived += (tiers.count(self.tier, run.start, run.stop) - left) * share
        runs, start = [run for run in self._runs if run] or [range(0)], self._query.start
        self.gap = range(start + min(r.start for r in runs), start + max(r.stop for r in runs))
        self.ended_at = self.transfer.ended_at if is_done else 0.0

    def _read_plan(self) -> bool:
        if (plan := self.transfer.plan) is None:
            return False
        pools = [(need, bytearray(start) + tiers) for need, start, tiers in plan.needed()]
        self._pools = [each for each in pools if each[0].window is None] or pools
        self.is_coarse = self.transfer.is_coarse
        self._runs = [range(plan.pages)] * len(self._pools)
        self.key = self._query.keys[self._pools[0][1].find(self.tier)]
        return True

    def _rest(self, local: _core.LocalTiers, need: Need, tiers: bytearray, run: range) -> range:
        """Takes the pages that have arrived off the end of the run at which the tier reads."""
        query = self._query
        while run:
            near = run[-_LOOKED_AT_PAGES:] if query.from_back else run[:_LOOKED_AT_PAGES]
            found = local.locate(need.shelf.core.pages(query.hashes, near.start, near.stop, None))
            if query.from_back:
                rest = self._trimmed(tiers, run.start, near.start + len(found.rstrip(_HOST)))
            else:
                rest = self._trimmed(tiers, near.stop - len(found.lstrip(_HOST)), run.stop)
            if rest == run:
                break
            run = rest
        return run

    def _trimmed(self, tiers: bytearray, start: int, end: int) -> range:
        first = tiers.find(self.tier, start, end)
        return range(0) if first < 0 else range(first, tiers.rfind(self.tier, start, end) + 1)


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
        self.skipped = 0  # The engine has these first pages, so they count as staged.
        self.wanted_pages = self.staged_pages = self.ram_pages = self._hit.pages
        self.outcome = Outcome.WHOLE  # why fewer pages were staged than wanted
        self.elapsed_ms = 0.0
        self.legs: list[Leg] = []  # of all rounds
        if query.needs:
            self._start_round(local, upto, remote)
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
        unfinished = [transfer for transfer in self._running if not transfer.done()]
        if unfinished and not (is_late or self._has_met(self._local)):
            return False
        self.look()
        for transfer in unfinished if is_late else ():
            transfer.expire()
        self._end_round(self._local, is_late)
        return not self._running

    def look(self) -> None:
        """Brings `legs` up to date."""
        if self._local is not None:
            for leg in self.legs:
                leg.look(self._local, self.skipped)

    def skip(self, pages: int) -> None:
        """The engine has the first `pages`. The staging is done once the others have arrived."""
        if pages > self.skipped:
            self.look()
            self.skipped = min(pages, self._upto)
            for transfer in self._running:
                transfer.skip(self.skipped)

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

    def _has_met(self, local: _core.LocalTiers) -> bool:
        """Whether only skipped pages are still being read."""
        if not self.skipped or (found_pages := self.found_pages) is None:
            return False
        self.look()
        if any(leg.left and not leg.ended_at for leg in self.legs):
            return False
        with self._pin(local, self._query.needs, found_pages) as hit:
            return self.skipped + hit.pages >= found_pages

    def _pin(self, local: _core.LocalTiers, needs: Sequence[Need], upto: int) -> Hit:
        query, first = self._query, self.skipped
        hashes = _core.Keys(query.keys[first:]) if first else query.hashes
        return Hit(local, hashes, needs, max(upto - first, 0))

    def _start_round(self, local: _core.LocalTiers, upto: int, remote: Remote | None) -> None:
        pages, at = self.staged_pages, time.monotonic()  # A read can end before this returns.
        if self._has_disk and pages < upto:
            plan = Plan(local, self._query, upto, self.skipped)
            if plan.pages > pages:
                transfer = DiskTransfer(local, self._query, plan, self.skipped)
                self._run(transfer, range(pages, plan.pages), at)
                pages = plan.pages
        if remote and pages < upto and (read := remote.read(self._query, upto, self._deadline)):
            read.skip(self.skipped)
            self._run(read, range(pages, upto), at)
        self._round_local_pages = pages
        self.wanted_pages = max(self.wanted_pages, pages)

    def _run(self, transfer: Transfer, asked: range, started_at: float) -> None:
        self._running.append(transfer)
        self.legs.append(Leg(transfer, self._query, asked, started_at))

    def _end_round(self, local: _core.LocalTiers, is_late: bool) -> None:
        ended, self._running = self._running, []
        self._ended += ended
        self._rounds += 1
        found_pages = max(transfer.wanted_pages for transfer in ended)
        self.wanted_pages = max(self.wanted_pages, found_pages, self.skipped)
        if found_pages > self.staged_pages or self.skipped:
            earlier, self._hit = self._hit, self._pin(local, self._query.needs, self.wanted_pages)
            earlier.release()
        self.staged_pages = self.skipped + self._hit.pages
        now = time.monotonic()
        for leg in self.legs:
            leg.ended_at = leg.ended_at or leg.transfer.ended_at or now
        self.elapsed_ms = (max(leg.ended_at for leg in self.legs) - self._started_at) * 1e3
        remote_added = found_pages > self._round_local_pages
        if self._rounds == 1 and not remote_added:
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
            arrived = self._pin(local, in_full, self._upto)
            self._release_ended()  # the later window makes room for the earlier one
            self._ended.append(arrived)
            unbroken_pages = self.skipped + self._hit.unbroken_pages
            self._start_round(local, min(unbroken_pages, self.wanted_pages), self._remote)

    def _release_ended(self) -> None:
        while self._ended:
            self._ended.pop().release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
