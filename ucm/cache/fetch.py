"""Brings the pages of waiting requests from the SSD and the remote into RAM, one `Fetch` for each.

    QUEUED ─▶ READING ─▶ ENDED

A fetch keeps what it has brought pinned until it is released, or expires. How it stands is its
ticket's `outcome`, which is PENDING in the first two states. It also ends when it meets the head
that its request has computed meanwhile.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from enum import Enum, auto

from ucm.cache.context import Context
from ucm.cache.payoff import Crowd, Payoff, Wait
from ucm.cache.pins import Budget
from ucm.cache.tickets import Prefix, Ticket
from ucm.config.settings import RECEIPT
from ucm.store import Leg, Outcome, Query, Staging, Store, Tier, now
from ucm.store.tiers import reason_of

# A fetch expires this long after its engine last showed that it waits for it, because an engine
# drops some requests and tells nobody.
TTL_S = 60.0
_SWEEP_INTERVAL_S = 1.0
# Under `auto` a read may go on for as long as its request is queued anyway, up to this.
_LONGEST_READ_S = 600.0
# A read that is given up goes on as a probe, which tells when its tier has recovered. It takes
# _PROBE_S, or more if nothing arrives, and the next one begins _PROBE_INTERVAL_S after it.
_PROBE_S, _LONGEST_PROBE_S, _PROBE_INTERVAL_S = 0.25, 5.0, 1.0
_POLL_S = 0.001


class State(Enum):
    QUEUED = auto()  # It waits for room in the budget, and pins nothing.
    READING = auto()
    ENDED = auto()


class Fetch:
    """One request's read. It tells `payoff` when its tiers are busy, and how fast they were."""

    staging: Staging  # once it has started

    def __init__(self, ticket: Ticket, prefix: Prefix, query: Query, payoff: Payoff) -> None:
        self.ticket = ticket
        self.prefix = prefix
        self.query = query
        self.state = State.QUEUED
        self.expires_at = now() + TTL_S
        self.pages = len(query.keys)
        self.hurried_at: float | None = None  # since when the scheduler has had room for it
        self.started_at = 0.0
        self._payoff = payoff
        self._legs: list[Leg] = []  # those that `payoff` counts as running
        self._known_legs = 0

    def start(self, store: Store, timeout_s: float) -> None:
        self.staging = store.fetch(self.query, self.pages, timeout_s)
        self.started_at = time.monotonic()
        self._track()

    def done(self) -> bool:
        is_done = self.staging.done()
        self._track(is_late=is_done and self.staging.outcome is Outcome.TIMEOUT)
        return is_done

    def stop(self, is_late: bool) -> None:
        self.staging.stop()
        self._track(is_late)

    def look(self) -> None:
        """Tells `payoff` how far its reads have come, and what is left to compute after them."""
        self.staging.look()
        if self._legs and (found := self.staging.found_pages) is not None:
            leg, tokens = self._legs[-1], (self.query.start + found) * self._payoff.page_size
            rest_s = self._payoff.prefill.seconds(
                max(self.ticket.prompt_tokens - tokens, 0), tokens
            )
            self._payoff.tiers[leg.tier].reads[leg] = rest_s

    def wait(self, crowd: Crowd, at: float) -> Wait:
        first = self.query.start
        if self.state is State.QUEUED:
            return Wait((), first, first + self.pages, crowd, at)
        staging = self.staging
        reads = sorted((leg for leg in self._legs if leg.gap), key=lambda leg: leg.gap.start)
        start, found = first + max(staging.staged_pages, staging.skipped), staging.found_pages
        if reads and all(need.window is None for need in self.query.needs):
            start = max(start, reads[0].gap.start)  # Without windows a hit can end anywhere.
        return Wait(reads, start, first + (self.pages if found is None else found), crowd, at)

    @property
    def is_unanswered(self) -> bool:
        """Whether the remote has not said what it has, and is overdue with that."""
        waited_s = time.monotonic() - self.started_at
        return self.staging.found_pages is None and self._payoff.remote.overdue_s(waited_s) > 0

    def covers(self, prefix: Prefix) -> bool:
        """Whether fetching `prefix` anew would gain nothing."""
        ours = self.prefix
        return (
            self.state is not State.QUEUED
            and self.staging.outcome is not Outcome.NO_ROOM
            and prefix.keys[-1] == ours.keys[-1]
            and len(prefix.keys) <= len(ours.keys) - self.staging.skipped
            and all(pages <= ours.windows[pool] for pool, pages in prefix.windows.items())
        )

    def release(self) -> None:
        while self._legs:
            leg = self._legs.pop()
            del self._payoff.tiers[leg.tier].reads[leg]
        if self.started_at:
            self.staging.release()

    def _track(self, is_late: bool = False) -> None:
        for leg in self.staging.legs[self._known_legs :]:
            self._known_legs += 1
            self._legs.append(leg)
            self._payoff.tiers[leg.tier].reads[leg] = 0.0
        for leg in [leg for leg in self._legs if leg.ended_at]:
            tier, transfer = self._payoff.tiers[leg.tier], leg.transfer
            self._legs.remove(leg)
            del tier.reads[leg]
            if leg.tier is Tier.REMOTE and (transfer.answered_at or is_late):
                tier.answered((transfer.answered_at or leg.ended_at) - leg.started_at)
            # Of the reads that share their pages, the last one is measured.
            is_shared = any(other.key == leg.key for other in tier.reads)
            if transfer.outcome in (Outcome.WHOLE, Outcome.TIMEOUT) and not is_shared:
                tier.delivered(leg.arrived, leg.started_at, leg.ended_at, is_late and leg.left > 0)


def _is_patient(ticket: Ticket) -> bool:
    """A receipt is to show what the tiers hold, however slow they are."""
    return RECEIPT in ticket.rid


class Fetches:
    """Starts fetches in the order of arrival, while their pins stay within the budget."""

    def __init__(self, context: Context, budget: Budget) -> None:
        self.count_requests: Callable[[], tuple[int, int]] = lambda: (0, 0)
        self.is_auto = context.settings.stage_timeout_ms is None
        self._shelves, self._store, self._payoff = context.shelves, context.store, context.payoff
        self._events, self._settings = context.events, context.settings
        self._budget = budget
        self._fetches: dict[Ticket, Fetch] = {}
        # Only `_enter` and `release` change it.
        self._in_state: dict[State, dict[Fetch, None]] = {state: {} for state in State}
        self._swept_at = self._surveyed_at = self._next_probe_at = 0.0
        self._probe: Fetch | None = None

    @property
    def is_probing(self) -> bool:
        return self._probe is not None

    def begin(self, ticket: Ticket, prefix: Prefix) -> None:
        """A hit in RAM or a miss ends at once, and pins nothing."""
        if (fetch := self._fetches.get(ticket)) is not None and fetch.covers(prefix):
            return
        if fetch is None and not self._shelves.may_read(prefix.keys):
            ticket.outcome, ticket.stage_ms = Outcome.WHOLE, 0.0
            return
        if (fetch := self._create(ticket, prefix)) is None:
            return
        if len(self._in_state[State.QUEUED]) == 1 and self._budget.hold(ticket, fetch.pages):
            self._start(fetch)
        elif self._store.plan(fetch.query).is_in_ram:
            self.release(ticket)

    def run(self, ticket: Ticket, prefix: Prefix) -> int:
        if (fetch := self._create(ticket, prefix)) is None:
            return 0
        self._start(fetch)
        while self.poll(ticket) is Outcome.PENDING:
            fetch.staging.wait(_POLL_S)
            self._judge(fetch, Crowd)
        return fetch.staging.staged_pages if ticket in self._fetches else 0

    def poll(self, ticket: Ticket) -> Outcome:
        if ticket.outcome is Outcome.PENDING:
            fetch = self._fetches[ticket]
            fetch.expires_at = now() + TTL_S
            self._is_reading(fetch)
        return ticket.outcome

    def hurry(self, ticket: Ticket) -> Outcome:
        """The request is about to be admitted, so its read may start without room in the budget.

        Only one does at a time.
        """
        if self.poll(ticket) is Outcome.PENDING:
            fetch, reading = self._fetches[ticket], self._in_state[State.READING]
            if fetch.state is State.QUEUED and not any(map(self._is_reading, list(reading))):
                self._start(fetch)
            if ticket.outcome is Outcome.PENDING:
                self._judge(fetch, self._crowd)
        return ticket.outcome

    def head_end(self, ticket: Ticket, device_pages: int) -> int:
        """The page up to which the request should compute now, or 0."""
        fetch = self._fetches.get(ticket)
        if fetch is None or fetch.state is not State.READING or not fetch.query.from_back:
            return 0
        self.skip(ticket, device_pages)  # Another request may have computed some.
        at = self._survey()
        is_kept = device_pages >= fetch.query.start + fetch.staging.skipped
        if not (is_kept and self._is_reading(fetch)):
            return 0
        wait = fetch.wait(self._crowd(), at)
        end = self._payoff.head_end(wait, is_first=not ticket.head_end)
        if end and not self._payoff.is_worth_a_step(end, wait.end):
            self._decline(fetch, wait)
            return 0
        return end

    def computes(self, ticket: Ticket, first: int, end: int) -> None:
        at = time.monotonic()
        self._payoff.computes(first, end, at)
        if (fetch := self._fetches.get(ticket)) is not None:
            fetch.hurried_at = None  # It has not been waiting.
            self.skip(ticket, end)

    def skip(self, ticket: Ticket, device_pages: int) -> None:
        fetch = self._fetches[ticket]
        pages = device_pages - fetch.query.start
        if fetch.state is State.READING and pages > fetch.staging.skipped:
            fetch.staging.skip(pages)
            ticket.fetched_from, self._surveyed_at = device_pages, 0.0

    def settle(self, ticket: Ticket, agreed: Outcome) -> None:
        if agreed is Outcome.PENDING:
            return
        if ticket.outcome is Outcome.PENDING:
            cause = agreed if agreed is Outcome.TIMEOUT else Outcome.GIVEN_UP
            self._give_up(self._fetches[ticket], cause)
        ticket.outcome = agreed

    def give_way(self, pending: Sequence[Ticket], may_wait: bool) -> None:
        (queued, running), fetch = self.count_requests(), self._fetches[pending[0]]
        if may_wait and fetch.state is State.READING and not running and 0 < queued <= len(pending):
            fetch.staging.wait(_POLL_S)
        else:
            time.sleep(0)

    def step(self) -> None:
        if self._probe is not None:
            self._poll_probe()
        if not self._fetches:
            return
        if abs(now() - self._swept_at) >= _SWEEP_INTERVAL_S:
            self._sweep()
        while queued := self._in_state[State.QUEUED]:
            fetch = next(iter(queued))
            if not self._budget.hold(fetch.ticket, fetch.pages):
                return
            self._start(fetch)

    def release(self, ticket: Ticket) -> None:
        if ticket.outcome is Outcome.PENDING:
            ticket.outcome = Outcome.WHOLE
        if (fetch := self._fetches.pop(ticket, None)) is not None:
            del self._in_state[fetch.state][fetch]
            if fetch.state is State.READING and fetch.staging.skipped and fetch.is_unanswered:
                self._log_silence(fetch, Outcome.SLOWER)  # A head has taken the answer's place.
            self._budget.release(ticket)
            if fetch is not self._probe:
                fetch.release()

    def release_all(self, unfinished: Outcome = Outcome.WHOLE) -> None:
        for ticket in list(self._fetches):
            if ticket.outcome is Outcome.PENDING:
                ticket.outcome = unfinished
            self.release(ticket)
        self._release_probe()

    def _query(self, ticket: Ticket, prefix: Prefix) -> Query | None:
        if not (needs := self._shelves.needs(prefix)):
            return None
        size = self._events.page_size
        label = ticket.label(prefix.device_tokens + len(prefix.keys) * size)
        start, remote = prefix.device_tokens // size, self._store.remote
        earlier = ticket.earlier_keys(start) if remote and remote.url.object_bytes else ()
        # A tail is of no use unless RAM has room for all of it.
        from_back = ticket.may_mix and self.is_auto and len(prefix.keys) <= self._shelves.host_pages
        from_back &= not _is_patient(ticket)
        return Query(prefix.keys, needs, label, start, earlier, from_back)

    def _create(self, ticket: Ticket, prefix: Prefix) -> Fetch | None:
        """It replaces the request's last fetch. None while caching is suspended."""
        self.release(ticket)
        ticket.outcome, ticket.stage_ms = Outcome.WHOLE, 0.0
        if (query := self._query(ticket, prefix)) is None:
            return None
        self._fetches[ticket] = fetch = Fetch(ticket, prefix, query, self._payoff)
        self._enter(fetch, State.QUEUED, Outcome.PENDING)
        return fetch

    def _enter(self, fetch: Fetch, state: State, outcome: Outcome) -> None:
        self._in_state[fetch.state].pop(fetch, None)
        self._in_state[state][fetch] = None
        fetch.state, fetch.ticket.outcome = state, outcome

    def _start(self, fetch: Fetch) -> None:
        timeout_s = _LONGEST_READ_S if self.is_auto else self._timeout_s(fetch)
        if fetch.hurried_at is not None:
            timeout_s = max(timeout_s - (time.monotonic() - fetch.hurried_at), 0.0)
        fetch.start(self._store, timeout_s)
        if fetch.staging.legs:
            self._surveyed_at = 0.0
            self._budget.hold(fetch.ticket, fetch.pages, force=True)
            self._enter(fetch, State.READING, Outcome.PENDING)
        else:
            self.release(fetch.ticket)

    def _is_reading(self, fetch: Fetch) -> bool:
        if fetch.state is State.READING and fetch.done():
            self._end(fetch, fetch.staging.outcome, fetch.staging.staged_pages)
        return fetch.state is State.READING

    def _survey(self) -> float:
        """Looks how far all reads have come, unless it has just done so. Returns the time."""
        at = time.monotonic()
        if at - self._surveyed_at >= _POLL_S / 2:
            for fetch in list(self._in_state[State.READING]):
                fetch.look()
                self._is_reading(fetch)  # Its engine may never ask after it again.
            self._poll_probe()
            for tier in self._payoff.tiers.values():
                tier.survey(at)
            self._surveyed_at = time.monotonic()
        return at

    def _judge(self, fetch: Fetch, crowd: Callable[[], Crowd]) -> None:
        at = self._survey() if self.is_auto else time.monotonic()
        if fetch.hurried_at is None:
            fetch.hurried_at = at
        waited_s, timeout_s = at - fetch.hurried_at, self._timeout_s(fetch)
        if not self.is_auto:  # A read that has started keeps its own deadline.
            if fetch.state is State.QUEUED and waited_s >= timeout_s:
                self._give_up(fetch, Outcome.TIMEOUT)
        elif fetch.state is not State.ENDED:
            wait = fetch.wait(crowd(), at)
            if self._payoff.is_overdue(wait, waited_s, timeout_s):
                self._give_up(fetch, Outcome.TIMEOUT)
            elif not (
                fetch.query.from_back
                or _is_patient(fetch.ticket)
                or self._payoff.is_worth_waiting(wait)
            ):
                self._decline(fetch, wait)

    def _decline(self, fetch: Fetch, wait: Wait) -> None:
        """The request takes what has arrived, and computes the rest."""
        self._payoff.computes(wait.start, wait.end, wait.now)
        self._surveyed_at, first = 0.0, fetch.query.start
        is_alone = all(len(self._payoff.tiers[read.tier].reads) == 1 for read in wait.reads)
        if is_alone and self._probe is None and wait.now >= self._next_probe_at:
            self._probe, staged = fetch, wait.start - first
        else:
            fetch.stop(is_late=False)
            staged = fetch.staging.staged_pages
        # Other ranks go on reading only if this one has gained something.
        has_gained = staged > max(fetch.staging.ram_pages, fetch.staging.skipped)
        self._end(fetch, Outcome.SLOWER if has_gained else Outcome.GIVEN_UP, staged)

    def _give_up(self, fetch: Fetch, cause: Outcome) -> None:
        if fetch.state is State.READING:
            fetch.stop(is_late=cause is Outcome.TIMEOUT)
            self._end(fetch, cause, fetch.staging.staged_pages)
            return
        ticket, at = fetch.ticket, time.monotonic()
        self.release(ticket)
        ticket.outcome, waited_ms = cause, (at - (fetch.hurried_at or at)) * 1e3
        self._events.staged(ticket.rid, len(fetch.query.keys), 0, reason_of(cause), waited_ms)

    def _end(self, fetch: Fetch, cause: Outcome, staged: int) -> None:
        ticket, staging, outcome = fetch.ticket, fetch.staging, cause
        if (wanted := staging.found_pages) is None:  # The remote has not answered.
            wanted = staging.wanted_pages
            outcome = Outcome.TIMEOUT if cause is Outcome.WHOLE else cause
        elif staged >= wanted:
            outcome = Outcome.WHOLE
        wanted, staged = max(wanted - staging.skipped, 0), staged - staging.skipped
        self._enter(fetch, State.ENDED, outcome)
        self._budget.hold(ticket, staged, force=True)
        ticket.stage_ms = staging.elapsed_ms or (time.monotonic() - fetch.started_at) * 1e3
        if staging.found_pages is None and (outcome is Outcome.TIMEOUT or fetch.is_unanswered):
            self._log_silence(fetch, outcome)
        else:
            reason = reason_of(outcome) if staged < wanted else ""
            self._events.staged(ticket.rid, wanted, staged, reason, ticket.stage_ms)

    def _log_silence(self, fetch: Fetch, outcome: Outcome) -> None:
        """The remote may have every page that it was asked for."""
        staging, waited_ms = fetch.staging, (time.monotonic() - fetch.started_at) * 1e3
        staged = max(staging.staged_pages - staging.skipped, staging.ram_pages)
        self._events.staged(fetch.ticket.rid, fetch.pages, staged, reason_of(outcome), waited_ms)

    def _sweep(self) -> None:
        self._swept_at = at = now()
        for ticket, fetch in list(self._fetches.items()):
            self._is_reading(fetch)
            if ticket.may_expire and fetch.expires_at <= at:
                self.release(ticket)

    def _poll_probe(self) -> None:
        if (probe := self._probe) is None:
            return
        probe.staging.look()
        if not probe.done():
            is_silent = any(leg.gap and not leg.arrived for leg in probe.staging.legs)
            if time.monotonic() - probe.started_at < (_LONGEST_PROBE_S if is_silent else _PROBE_S):
                return
            probe.stop(is_late=True)
        self._next_probe_at = max(leg.ended_at for leg in probe.staging.legs) + _PROBE_INTERVAL_S
        self._release_probe()

    def _release_probe(self) -> None:
        probe, self._probe = self._probe, None
        if probe is not None and self._fetches.get(probe.ticket) is not probe:
            probe.release()

    def _crowd(self) -> Crowd:
        queued, running = self.count_requests()
        held = len(self._in_state[State.QUEUED]) + len(self._in_state[State.READING])
        return Crowd(max(queued - held, 0), running)

    def _timeout_s(self, fetch: Fetch) -> float:
        return self._settings.stage_timeout_s(len(fetch.query.keys) * self._events.page_size)
