"""Brings the pages of waiting requests from the SSD and the remote into RAM, one `Fetch` for each.

    QUEUED ─▶ READING ─▶ ENDED
               │   ▲
               ▼   │ if its request turns out to wait in the engine's queue anyway
              DECLINED

A fetch keeps what it has brought pinned until it is released, or expires. How it stands is its
ticket's `outcome`, which is PENDING in the first two states.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Sequence
from enum import Enum, auto

from ucm.cache.context import Context
from ucm.cache.payoff import GRACE_S, PROBE_INTERVAL_S, Crowd, Payoff
from ucm.cache.pins import Budget
from ucm.cache.tickets import Prefix, Ticket
from ucm.store import Outcome, Query, Reach, Staging, Store, Tier, now
from ucm.store.tiers import reason_of

# A fetch expires this long after its engine last showed that it waits for it, because an engine
# drops some requests and tells nobody.
TTL_S = 60.0
_SWEEP_INTERVAL_S = 1.0
# Under `auto` a read may go on for as long as its request is queued anyway, up to this.
_LONGEST_READ_S = 600.0
# A read that does not pay starts only while fewer than this many others are running.
_FREE_READS = 2
_PROBE_TIMEOUT_S = 5.0
_POLL_S = 0.001


class State(Enum):
    QUEUED = auto()  # It waits for room in the budget, and pins nothing.
    READING = auto()
    DECLINED = auto()  # It has ended short, because reading the rest would not have paid.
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
        self.pages = total = len(query.keys)  # how many it asks the tiers for
        self.reach = Reach(query.start, 0, total, total, total)  # a guess, until it starts
        # Set if reading all its pages would not pay: where they are, and how many are worth it.
        self.limit: tuple[Reach, int] | None = None
        self.hurried_at: float | None = None  # when the scheduler first had room for it
        self._payoff = payoff
        self._tiers: Sequence[Tier] = (Tier.DISK, Tier.REMOTE)
        self._started_at = 0.0
        self._awaits_answer = True

    def restrict(self, reach: Reach, pages: int) -> None:
        """Before it starts: only the first `pages` are worth reading."""
        if pages >= reach.remote:
            return
        self.limit = reach, pages
        if pages < reach.local or not self._payoff.may_ask_remote(reach):
            self.pages, self._tiers = pages, (Tier.DISK,)
        elif all(need.window is None for need in self.query.needs):
            self.pages = pages + 1  # One more page shows whether `miss=` is slower or new.

    def start(self, store: Store, timeout_s: float) -> None:
        self.staging = staging = store.fetch(self.query, self.pages, timeout_s, self._tiers)
        self._started_at = started_at = time.monotonic()
        if not staging.has_reads and self.limit is None:
            return
        ram, local = staging.ram_pages, staging.local_pages
        self.reach = Reach(self.query.start, ram, local, self.pages, len(self.query.keys))
        self._note_answer()
        if local > ram:
            first_key = self.query.keys[ram]
            read = self._payoff.queued_read(self.reach, first_key, local - ram, started_at)
            self._payoff.disk.queue(self, read)

    def done(self) -> bool:
        """Once it has returned True, or `stop` has been called, call neither again."""
        if self.staging.done():
            self._measure(is_late=self.staging.outcome is Outcome.TIMEOUT)
            return True
        if self._awaits_answer:
            self._note_answer()
        return False

    def stop(self, is_late: bool) -> None:
        self.staging.stop()
        self._measure(is_late)

    def conclude(self, cause: Outcome) -> tuple[Outcome, int]:
        """Why the hit is short, now that the read has ended for `cause`, and the pages wanted."""
        staged, wanted = self.staging.staged_pages, self.staging.wanted_pages
        if self.staging.found_pages is None:  # The remote has not answered.
            return (Outcome.TIMEOUT if cause is Outcome.WHOLE else cause), wanted
        if self.limit is not None and cause in (Outcome.WHOLE, Outcome.SLOWER):
            reach, worthwhile = self.limit
            wanted = max(wanted, reach.local)
            may_have_more = wanted > worthwhile or self.pages == worthwhile
            cause = Outcome.SLOWER if staged < reach.total and may_have_more else Outcome.WHOLE
            return cause, wanted
        return (cause if staged < wanted else Outcome.WHOLE), wanted

    def covers(self, prefix: Prefix) -> bool:
        """Whether fetching `prefix` anew would gain nothing."""
        ours = self.prefix
        return (
            self.state is not State.QUEUED
            and self.staging.outcome is not Outcome.NO_ROOM
            and prefix.keys[-1] == ours.keys[-1]
            and len(prefix.keys) <= len(ours.keys)
            and all(pages <= ours.windows[pool] for pool, pages in prefix.windows.items())
        )

    def release(self) -> None:
        self._payoff.disk.drop(self)
        self._payoff.remote.drop(self)
        if self._started_at:
            self.staging.release()

    def _note_answer(self) -> None:
        """Queues the remote's read once it has said what it has.

        A miss is answered quickly. So a remote that stays silent is assumed to have every page.
        """
        remote, found = self._payoff.remote, self.staging.found_pages
        if found is None:
            waited_s = time.monotonic() - self._started_at
            if self in remote.reads or waited_s < 4 * remote.answer_s + GRACE_S:
                return
        else:
            self._awaits_answer = False
            self.reach = self.reach._replace(remote=found)
        local, pages = self.reach.local, self.reach.remote - self.reach.local
        if pages > 0:
            started_at = self._started_at + remote.answer_s
            read = self._payoff.queued_read(self.reach, self.query.keys[local], pages, started_at)
            remote.queue(self, read)
        else:
            remote.drop(self)

    def _measure(self, is_late: bool) -> None:
        disk, remote = self._payoff.disk, self._payoff.remote
        queued = {disk: disk.drop(self), remote: remote.drop(self)}
        for read in self.staging.reads:
            tier = disk if read.tier is Tier.DISK else remote
            if tier is remote:
                if read.answered_at or is_late:
                    tier.answered((read.answered_at or read.ended_at) - read.started_at)
                if not read.pages and (self.staging.found_pages or 0) <= self.reach.local:
                    continue  # The remote had no page or never answered, so there is no rate.
            if (ours := queued[tier]) is None or not ours.is_shared:
                tier.delivered(read.pages, read.started_at, read.ended_at, is_late)


class Fetches:
    """Starts fetches in the order of arrival, while their pins stay within the budget."""

    def __init__(self, context: Context, budget: Budget) -> None:
        self.count_requests: Callable[[], tuple[int, int]] = lambda: (0, 0)
        self.is_auto = context.settings.stage_timeout_ms is None
        self._shelves, self._store, self._payoff = context.shelves, context.store, context.payoff
        self._events, self._settings = context.events, context.settings
        self._budget = budget
        self._fetches: dict[Ticket, Fetch] = {}
        # Only `_enter` and `release` change it. It has the step at which each entered its state.
        self._in_state: dict[State, dict[Fetch, int]] = {state: {} for state in State}
        self._steps = 0
        self._swept_at = self._next_probe_at = 0.0
        self._probe: Fetch | None = None

    @property
    def has_doubts(self) -> bool:
        """Whether a read may be slower than recomputing even on an idle server."""
        return self.is_auto and self._payoff.has_doubts

    def begin(self, ticket: Ticket, prefix: Prefix) -> None:
        """A hit in RAM or a miss ends at once, and pins nothing."""
        if (fetch := self._fetches.get(ticket)) is not None and fetch.covers(prefix):
            return
        if (fetch := self._create(ticket, prefix)) is None:
            return
        if self.has_doubts:
            reach = self._store.plan(fetch.query)
            pages = self._payoff.pages_to_read(reach, self._crowd(), time.monotonic())
            fetch.restrict(reach, pages)
        is_next = fetch.limit is not None or len(self._in_state[State.QUEUED]) == 1
        if is_next and self._budget.hold(ticket, fetch.pages):
            self._start(fetch)
        elif self._store.plan(fetch.query).is_in_ram:
            self.release(ticket)

    def pages_that_pay(self, ticket: Ticket, prefix: Prefix) -> int:
        if (query := self._query(ticket, prefix)) is None:
            return len(prefix.keys)
        reach = self._store.plan(query)
        pages = self._payoff.pages_to_read(reach, Crowd(), time.monotonic())
        return pages if pages < reach.remote else reach.total

    def run(self, ticket: Ticket, prefix: Prefix, pages: int | None) -> int:
        if (fetch := self._create(ticket, prefix)) is None:
            return 0
        if pages is not None:
            fetch.restrict(self._store.plan(fetch.query), pages)
        self._start(fetch)
        while self.poll(ticket) is Outcome.PENDING:
            fetch.staging.wait(_POLL_S)
            self._judge(fetch, Crowd())
        return fetch.staging.staged_pages if ticket in self._fetches else 0

    def poll(self, ticket: Ticket) -> Outcome:
        if ticket.outcome is Outcome.PENDING:
            fetch = self._fetches[ticket]
            fetch.expires_at = now() + TTL_S
            self._is_reading(fetch)
        return ticket.outcome

    def hurry(self, ticket: Ticket) -> Outcome:
        """The request is about to be admitted, so its read may start without room in the budget.

        Only one does at a time, unless it reads just the few pages that pay.
        """
        if self.poll(ticket) is Outcome.PENDING:
            fetch = self._fetches[ticket]
            if fetch.state is State.QUEUED and (fetch.limit or not self._are_reading(1)):
                self._start(fetch)
            if ticket.outcome is Outcome.PENDING:
                self._judge(fetch, self._crowd())
        return ticket.outcome

    def settle(self, ticket: Ticket, agreed: Outcome) -> None:
        if agreed is Outcome.PENDING:
            return
        if ticket.outcome is Outcome.PENDING:
            cause = agreed if agreed is Outcome.TIMEOUT else Outcome.SLOWER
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
        self._steps += 1
        if abs(now() - self._swept_at) >= _SWEEP_INTERVAL_S:
            self._sweep()
        while queued := self._in_state[State.QUEUED]:
            fetch = next(iter(queued))
            if not self._budget.hold(fetch.ticket, fetch.pages):
                return
            self._start(fetch)
        if self._in_state[State.DECLINED]:
            self._read_for_free()

    def release(self, ticket: Ticket) -> None:
        if ticket.outcome is Outcome.PENDING:
            ticket.outcome = Outcome.WHOLE
        if (fetch := self._fetches.pop(ticket, None)) is not None:
            del self._in_state[fetch.state][fetch]
            self._budget.release(ticket)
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
        return Query(prefix.keys, needs, label, start, earlier)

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
        self._in_state[state][fetch] = self._steps
        fetch.state, fetch.ticket.outcome = state, outcome

    def _start(self, fetch: Fetch) -> None:
        timeout_s = _LONGEST_READ_S if self.is_auto else self._timeout_s(fetch)
        if fetch.hurried_at is not None:
            timeout_s = max(timeout_s - (time.monotonic() - fetch.hurried_at), 0.0)
        fetch.start(self._store, timeout_s)
        if fetch.staging.has_reads or fetch.limit is not None:
            self._budget.hold(fetch.ticket, fetch.pages, force=True)
            self._enter(fetch, State.READING, Outcome.PENDING)
        else:
            self.release(fetch.ticket)

    def _is_reading(self, fetch: Fetch) -> bool:
        if fetch.state is State.READING and fetch.done():
            self._end(fetch, fetch.staging.outcome)
        return fetch.state is State.READING

    def _are_reading(self, count: int) -> bool:
        """Whether at least this many still are. Their engine may never ask after them again."""
        reading = self._in_state[State.READING]
        while len(reading) >= count:
            if all(map(self._is_reading, list(itertools.islice(reading, count)))):
                return True
        return False

    def _judge(self, fetch: Fetch, crowd: Crowd) -> None:
        at = time.monotonic()
        if fetch.hurried_at is None:
            fetch.hurried_at = at
        waited_s, timeout_s = at - fetch.hurried_at, self._timeout_s(fetch)
        verdict = Outcome.PENDING
        if self.is_auto:
            if fetch.state is State.QUEUED or self._is_reading(fetch):
                verdict = self._payoff.verdict(fetch, fetch.reach, crowd, waited_s, timeout_s, at)
        elif fetch.state is State.QUEUED and waited_s >= timeout_s:
            verdict = Outcome.TIMEOUT  # A read that has started keeps its own deadline.
        if verdict is not Outcome.PENDING:
            self._give_up(fetch, verdict)

    def _give_up(self, fetch: Fetch, cause: Outcome) -> None:
        if fetch.state is State.READING:
            fetch.stop(is_late=cause is Outcome.TIMEOUT)
            self._end(fetch, cause)
            return
        ticket, at = fetch.ticket, time.monotonic()
        self.release(ticket)
        ticket.outcome, waited_ms = cause, (at - (fetch.hurried_at or at)) * 1e3
        self._events.staged(ticket.rid, len(fetch.query.keys), 0, reason_of(cause), waited_ms)

    def _end(self, fetch: Fetch, cause: Outcome) -> None:
        ticket, staging, state = fetch.ticket, fetch.staging, State.ENDED
        (outcome, wanted), staged = fetch.conclude(cause), staging.staged_pages
        if outcome is Outcome.SLOWER:
            if cause is Outcome.SLOWER or staged <= staging.ram_pages:
                outcome = Outcome.GIVEN_UP
            if fetch.limit is not None:
                state = State.DECLINED
            self._offer_probe(fetch)
        self._enter(fetch, state, outcome)
        self._budget.hold(ticket, staged, force=True)
        ticket.stage_ms = staging.elapsed_ms
        reason = reason_of(outcome) if staged < wanted else ""
        self._events.staged(ticket.rid, wanted, staged, reason, staging.elapsed_ms)

    def _sweep(self) -> None:
        self._swept_at = at = now()
        for ticket, fetch in list(self._fetches.items()):
            self._is_reading(fetch)
            if ticket.may_expire and fetch.expires_at <= at:
                self.release(ticket)

    def _read_for_free(self) -> None:
        declined, step = next(iter(self._in_state[State.DECLINED].items()))
        if self._steps < step + 2 or self._are_reading(_FREE_READS):
            return
        ticket, prefix = declined.ticket, declined.prefix
        if self._budget.hold(ticket, len(prefix.keys)) and (fetch := self._create(ticket, prefix)):
            fetch.expires_at = declined.expires_at
            self._start(fetch)

    def _offer_probe(self, slow: Fetch) -> None:
        """Reads a few of the pages that a request recomputes, to learn when their tier recovers."""
        self._poll_probe()
        reach, staged = slow.limit[0] if slow.limit else slow.reach, slow.staging.staged_pages
        tier = self._payoff.disk if reach.local > staged else self._payoff.remote
        if self._probe is not None or tier.reads or time.monotonic() < self._next_probe_at:
            return
        # A window is stored in few places, so a short prefix would find none.
        needs = [need for need in slow.query.needs if need.window is None]
        query = slow.query.with_needs(needs) if needs else slow.query
        self._probe = probe = Fetch(slow.ticket, slow.prefix, query, self._payoff)
        if needs:
            probe.pages = min(probe.pages, staged + self._payoff.probe_pages(tier))
        probe.start(self._store, _PROBE_TIMEOUT_S)

    def _poll_probe(self) -> None:
        if self._probe is not None and self._probe.done():
            staging = self._probe.staging
            if staging.wanted_pages > staging.ram_pages:
                ended_at = max((read.ended_at for read in staging.reads), default=time.monotonic())
                self._next_probe_at = ended_at + PROBE_INTERVAL_S
            self._release_probe()

    def _release_probe(self) -> None:
        probe, self._probe = self._probe, None
        if probe is not None:
            probe.release()

    def _crowd(self) -> Crowd:
        queued, running = self.count_requests()
        held = len(self._in_state[State.QUEUED]) + len(self._in_state[State.READING])
        return Crowd(max(queued - held, 0), running)

    def _timeout_s(self, fetch: Fetch) -> float:
        return self._settings.stage_timeout_s(len(fetch.query.keys) * self._events.page_size)
