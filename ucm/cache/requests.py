"""A request's way from the engine's queue to its claim. `base.Requests` says what each call does.

These are the entry points of the scheduler's side, and the only places that contain its faults.
"""

from __future__ import annotations

import functools
import operator
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec, TypeVar

from ucm.cache.comparison import Comparison, Recheck
from ucm.cache.context import Context, unbroken_pages
from ucm.cache.errands import Errands
from ucm.cache.fetch import Fetches
from ucm.cache.leases import Leases
from ucm.cache.misses import Misses, report_match
from ucm.cache.pins import Budget, Claim, Pins
from ucm.cache.receipts import Receipt, receipt_of
from ucm.cache.rechecks import Alarm, Rechecks
from ucm.cache.tickets import Prefix, Ticket
from ucm.store import Hit, Outcome, Tier, TierCounts
from ucm.telemetry.faults import contained, report_fault

P = ParamSpec("P")
R = TypeVar("R")
_Call = Callable[Concatenate["CachedRequests", Ticket, P], R]


def _entry(what: str, fallback: Any = None) -> Callable[[_Call[P, R]], _Call[P, R]]:
    """A fault is logged, and drops all that is held for the request, which then misses."""

    def decorate(method: _Call[P, R]) -> _Call[P, R]:
        @functools.wraps(method)
        def call(self: CachedRequests, ticket: Ticket, /, *args: P.args, **named: P.kwargs) -> R:
            try:
                return method(self, ticket, *args, **named)
            except Exception as error:
                report_fault(what, error, site=method)
                ticket.outcome = Outcome.IO_ERROR
                self._drop(ticket)
                return fallback

        return call

    return decorate


class CachedRequests:
    """`after_offloads` runs its argument once the offloads submitted so far have been stored."""

    def __init__(
        self,
        context: Context,
        replica_id: int,
        after_offloads: Callable[[Callable[[], None]], None],
    ) -> None:
        self.has_lower_tiers = context.store.has_lower_tiers
        self.has_windows = context.shelves.has_windows
        self.epoch = 0
        self.payoff = context.payoff
        self._shelves, self._events = context.shelves, context.events
        self._after_offloads = after_offloads
        self._budget = Budget(context.shelves, replica_id)
        self._fetches = Fetches(context, self._budget)
        self._pins = Pins(context.shelves, self._budget)
        self._leases, self._errands = Leases(), Errands(context)
        self.rechecks = Rechecks(context)
        self._batches = 0
        self._misses = Misses(context, self.poll)

    def arrive(self, ticket: Ticket, prefix: Prefix) -> None:
        self.finish(ticket)
        ticket.outcome, ticket.batches_at_arrival = Outcome.WHOLE, self._batches
        self.fetch(ticket, prefix)

    @_entry("staging")
    def fetch(self, ticket: Ticket, prefix: Prefix) -> None:
        ticket.fetched_from = prefix.device_tokens // self._events.page_size
        if prefix.device_tokens < ticket.head_end:  # An engine that loses each chunk gets no more.
            ticket.may_mix &= prefix.device_tokens > ticket.head_start
        if prefix.keys:
            ticket.seek(prefix)
            self._pins.release(ticket)
            if self.has_lower_tiers:
                self._fetches.begin(ticket, prefix)

    @_entry("staging", Outcome.IO_ERROR)
    def poll(self, ticket: Ticket) -> Outcome:
        return self._fetches.poll(ticket)

    @_entry("staging", Outcome.IO_ERROR)
    def hurry(self, ticket: Ticket) -> Outcome:
        return self._fetches.hurry(ticket)

    @_entry("staging", 0)
    def head_end(self, ticket: Ticket, device_tokens: int) -> int:
        size = self._events.page_size
        return self._fetches.head_end(ticket, device_tokens // size) * size

    @_entry("staging")
    def took_head(self, ticket: Ticket, device_tokens: int, hit_tokens: int, end: int) -> None:
        start, size = device_tokens + hit_tokens, self._events.page_size
        _, loaded, head = ticket.split(device_tokens)
        ticket.loaded_tokens, ticket.head_tokens = loaded + hit_tokens, head + end - start
        ticket.head_start, ticket.head_end, ticket.is_cut = start, end, False
        self._fetches.computes(ticket, start // size, end // size)

    def wants_second_look(self, ticket: Ticket, device_tokens: int | None = None) -> bool:
        batches, ticket.batches_at_arrival = ticket.batches_at_arrival, None
        if batches not in (None, self._batches):
            return True
        if device_tokens is None:
            return False
        first = device_tokens // self._events.page_size
        return ticket.fetched_from is None or first < ticket.fetched_from

    @_entry("a lookup", [])
    def lookup(self, ticket: Ticket, prefix: Prefix) -> list[int]:
        start_s = time.monotonic() if self._events.logs_lookups else 0.0
        ticket.seek(prefix)
        hit = self._allowed_hit(ticket, prefix)
        lengths = [] if hit is None else hit.boundaries
        self._misses.too_slow_to_copy = None
        may_decline, pays = lengths and self._fetches.is_auto, self.payoff.copy_pays
        if may_decline and not pays(prefix.device_tokens, lengths[-1], time.monotonic()):
            self._misses.too_slow_to_copy, lengths = ticket, []
        if self._events.logs_lookups:
            elapsed_ms, pages = (time.monotonic() - start_s) * 1000, max(lengths, default=0)
            self._events.looked_up(ticket.rid, len(prefix.keys), pages, elapsed_ms)
        return lengths

    def report(
        self, ticket: Ticket, device_tokens: int, hit_tokens: int, all_tokens: int, key: Any = None
    ) -> None:
        explain = functools.partial(self._misses.explain, ticket, key)
        report_match(self._events, ticket, device_tokens, hit_tokens, all_tokens, explain)

    @_entry("preparing a load")
    def claim(self, ticket: Ticket, prefix: Prefix) -> Claim | None:
        if (found := self._pins.find(ticket, prefix)) is None:
            self._pins.lookup(ticket, prefix)
            if (found := self._pins.find(ticket, prefix)) is None:
                return None
        (hit, first), pages = found, len(prefix.keys)
        tiers = hit.tiers(first + pages)
        if first:
            tiers = TierCounts(*map(operator.sub, tiers, hit.tiers(first)))
        if self._events.ranks.is_first_in_replica_on_host:
            hit.mark_used(ticket.label(prefix.device_tokens + pages * self._events.page_size))
        self.payoff.begin_copy(time.monotonic())
        saved_ms = self.payoff.saved_s(prefix.device_tokens, pages) * 1000
        self._pins.take(ticket)
        self._errands.note_use(prefix.keys)
        return Claim(ticket.rid, prefix, tiers, ticket.stage_ms, saved_ms, hit, first)

    def finish(self, ticket: Ticket) -> None:
        ticket.fetched_from, ticket.stage_ms, ticket.unfit_pages = None, 0.0, 0
        self._drop(ticket)

    @_entry("staging")
    def settle(self, ticket: Ticket, agreed: Outcome) -> None:
        self._fetches.settle(ticket, Outcome(agreed))

    @contained("staging", None)
    def give_way(self, held: Sequence[Ticket], may_wait: bool) -> None:
        if pending := [ticket for ticket in held if self.poll(ticket) is Outcome.PENDING]:
            self._fetches.give_way(pending, may_wait)

    @_entry("a lookup", 0)
    def promise(self, ticket: Ticket, prefix: Prefix, is_urgent: bool) -> int | None:
        ticket.seek(prefix)
        if ticket.unfit_pages and not self._budget.hold(ticket, ticket.unfit_pages, is_urgent):
            return None
        hit = self._allowed_hit(ticket, prefix)
        ticket.unfit_pages = pages = 0 if hit is None else hit.pages
        if not self._budget.hold(ticket, pages, is_urgent):
            self._pins.release(ticket)
            return None
        ticket.unfit_pages = 0
        self._fetches.release(ticket)  # The promise takes its place in the budget.
        self._pins.promise_latest()
        return pages

    @_entry("staging", 0)
    def fetch_now(self, ticket: Ticket, prefix: Prefix) -> int:
        self._pins.release(ticket)
        return self._fetches.run(ticket, prefix)

    @contained("a lookup", True)
    def may_read(self, keys: Sequence[Any]) -> bool:
        return self._shelves.may_read(keys)

    @contained("a lookup", 0)
    def stored_pages(self, keys: Sequence[Any]) -> int:
        chained = (shelf for shelf in self._shelves.by_pool().values() if shelf.format.chained)
        return min((unbroken_pages(shelf, keys) for shelf in chained), default=0)

    @contained("a lookup", 0)
    def pages_in_ram(self, pool: str, keys: Sequence[Any]) -> int:
        shelf = self._shelves.by_pool().get(pool)
        rest = shelf.locate(keys).tobytes().lstrip(bytes([Tier.HOST])) if shelf else b""
        return len(keys) - len(rest)

    @contained("a receipt", None)
    def receipt(self, ticket: Ticket, prompt: Prefix) -> Receipt | None:
        return receipt_of(self._shelves, self._events.page_size, ticket, prompt)

    @contained("obeying a hint", None)
    def obey(self, ticket: Ticket, windows: Mapping[str, int]) -> None:
        hints, was_obeyed, ticket.is_obeyed = ticket.wishes.hints, ticket.is_obeyed, True
        if hints is None or was_obeyed or not self._events.ranks.is_first_in_replica_on_host:
            return
        for name in hints.releases:
            keys, label = self._leases.release(name, ticket.wishes.label)
            for shelf in self._shelves.by_pool().values() if keys else ():
                self._after_offloads(functools.partial(shelf.unkeep, keys, label))
            self._events.hinted("release", ticket.rid, len(keys))
        for names in hints.fetches:
            self._errands.submit(ticket, names, windows)

    @contained("keeping a prompt", None)
    def keep(self, ticket: Ticket, keys: Sequence[Any]) -> None:
        label = ticket.wishes.label
        if label.keep_s and self._events.ranks.is_first_in_replica_on_host:
            for shelf in self._shelves.by_pool().values():
                self._after_offloads(functools.partial(shelf.keep, keys, label))
            for name, seconds in ticket.wishes.hints.retains.items() if ticket.wishes.hints else ():
                self._leases.retain(name, replace(label, keep_s=seconds), keys)
                self._events.hinted("retain", ticket.rid, len(keys))

    def step(self) -> None:
        try:
            self._pins.release_latest()
            self._fetches.step()
            self.rechecks.judge()
        except Exception as error:
            report_fault("staging", error)
            self._drop_fetches()

    def needs_steps(self) -> bool:
        return self._fetches.is_probing

    def count_batch(self) -> None:
        self._batches += 1

    def watch_queue(self, count: Callable[[], tuple[int, int]]) -> None:
        self._fetches.count_requests = count

    @contained("timing a prefill step", None)
    def prefilled(
        self, chunks: Sequence[tuple[int, int]], seconds: float, loaded_tokens: int = 0
    ) -> None:
        self.payoff.prefilled(chunks, seconds, loaded_tokens)

    def copied(self, page_s: float) -> None:
        self.payoff.copy_page_s = page_s

    def recheck_first(self, hits: int) -> None:
        self.rechecks.first_hits = hits

    def take_rechecks(self) -> list[Recheck]:
        asked = self.rechecks.asked
        return [asked.popleft() for _ in range(len(asked))]

    def compared(self, comparisons: Sequence[Comparison]) -> None:
        self.rechecks.answered.extend(comparisons)

    @contained("a recheck", Alarm.NONE)
    def take_alarm(self) -> Alarm:
        return self.rechecks.take_alarm()

    @contained("releasing a hit", None)
    def release_all(self) -> None:
        self.epoch += 1
        self._errands.stop()
        self._pins.release_all()
        self._fetches.release_all()

    def _allowed_hit(self, ticket: Ticket, prefix: Prefix) -> Hit | None:
        hit = self._pins.lookup(ticket, prefix)
        if (
            hit is not None
            and (pages := self.rechecks.allowed_pages(ticket, prefix, hit)) < hit.pages
        ):
            ticket.is_cut = True
            return self._pins.lookup(ticket, replace(prefix, keys=prefix.keys[:pages]))
        return hit

    @contained("releasing a hit", None)
    def _drop(self, ticket: Ticket) -> None:
        try:
            self._fetches.release(ticket)
        finally:
            self._budget.release(ticket)
            self._pins.release(ticket)

    @contained("releasing a hit", None)
    def _drop_fetches(self) -> None:
        """A fault in a step could be any request's, and would come again at every step."""
        self._fetches.release_all(unfinished=Outcome.IO_ERROR)
