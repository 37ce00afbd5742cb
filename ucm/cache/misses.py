"""Works out why a request's hit ended where it did. docs/observing.md defines the words.

A request has `diverged` if the last stored page of its prompt is followed, in the store, by pages
that are not its own. The tiers' indexes know that of every stored page, whichever server stored it
and wherever the hit came from, so nothing is remembered of requests.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ucm.cache.context import Context, unbroken_pages
from ucm.cache.tickets import Ticket
from ucm.store import Outcome, Shelf, Tier
from ucm.store.pages import Gap
from ucm.telemetry.events import Events, Match, Miss
from ucm.telemetry.faults import contained

# The reason for a hit that its fetch has shortened.
_AFTER_FETCH = {
    Outcome.GIVEN_UP: Miss("slower"),
    Outcome.TIMEOUT: Miss("timeout"),
    Outcome.PENDING: Miss("slower"),  # The engine has run past the end of a head.
    Outcome.SLOWER: Miss("slower"),
    Outcome.IO_ERROR: Miss("tier_error"),
    Outcome.CORRUPT: Miss("tier_error"),
    Outcome.ABANDONED: Miss("evicted"),
    Outcome.EVICTED: Miss("evicted"),
    Outcome.NO_ROOM: Miss("evicted"),
}
# The store remembers only some of the pages that it has dropped, so it is asked about several.
_DEPARTURE_PAGES = 16
# A turn that only appends may still lack the last few tokens of the turn before, such as a stop
# string or the template's cue for the reply. So one page, or this many tokens, are no break.
_LOOSE_END_TOKENS = 16


class Misses:
    """`poll` gives the outcome of a request's fetch."""

    def __init__(self, context: Context, poll: Callable[[Ticket], Outcome]) -> None:
        self.too_slow_to_copy: Ticket | None = None  # its hit was just declined
        self._shelves, self._payoff = context.shelves, context.payoff
        self._page_size = context.events.page_size
        self._poll = poll

    @contained("explaining a miss", Miss("tier_error"))
    def explain(self, ticket: Ticket, device_key: Any, hit_tokens: int) -> Miss:
        """`hit_tokens` includes those of the device, whose last page has `device_key`."""
        prefix, size = ticket.sought, self._page_size
        first = 0 if prefix is None else max(hit_tokens - prefix.device_tokens, 0) // size
        if prefix is None or first >= len(prefix.keys):
            # An engine computes the last token itself, and with a draft model the last two.
            is_whole = ticket.prompt_tokens - 2 - hit_tokens < size
            return Miss("complete" if is_whole else "uncacheable")
        if not self._shelves.by_pool():
            return Miss("uncacheable")
        if ticket is self.too_slow_to_copy:
            return Miss("slower")
        if ticket.is_cut:
            return Miss("recheck")
        if miss := _AFTER_FETCH.get(self._poll(ticket)):
            return miss
        if hit_tokens // size < prefix.device_tokens // size:  # The device has lost pages since.
            device_key = None
        reason, pages = self._why_absent(prefix.keys, first, device_key)
        if pages * size <= max(size, _LOOSE_END_TOKENS):
            return Miss(reason)
        # What the request does not compute again, such as thinking that it left out, costs nothing.
        lost_s = self._payoff.saved_s(hit_tokens, min(pages, len(prefix.keys) - first))
        return Miss("diverged", pages * size, lost_s * 1000)

    def _why_absent(self, keys: Sequence[Any], first: int, device_key: Any) -> tuple[str, int]:
        """For a hit that ends before page `first`, although its fetch lacked nothing.

        Returns the reason unless the request has diverged, and the pages that it has abandoned.
        """
        shelves = self._shelves.by_pool().values()
        shelf = min(shelves, key=lambda shelf: not shelf.format.chained)
        gap = _gap(shelf, keys, first, device_key)
        tier = shelf.locate(keys[first : first + 1])[0] if gap.is_indexed else Tier.ABSENT
        if tier == Tier.ABSENT:
            remote = self._shelves.store.remote
            otherwise = "tier_error" if remote and not remote.healthy else "new"
            return gap.departure or otherwise, gap.abandoned_pages
        if tier == Tier.DISK:  # It left RAM after it was fetched.
            return "evicted", 0
        # The page is here, so a window or a state is missing, or the engine does not take the hit.
        if not self._shelves.has_windows:
            return "uncacheable", 0
        for window in (each for each in shelves if not each.format.chained):
            if reason := window.departure(keys[first:][::-1]):
                return reason, 0
        # No window or state is stored in the middle of a turn, so a break may lie further on.
        end = first + unbroken_pages(shelf, keys[first:])
        return "new", _gap(shelf, keys, end, device_key).abandoned_pages


def _gap(shelf: Shelf, keys: Sequence[Any], page: int, device_key: Any) -> Gap:
    parent = keys[page - 1] if page else device_key
    return shelf.gap(keys[page : page + _DEPARTURE_PAGES], parent)


def report_match(
    events: Events,
    ticket: Ticket,
    device_tokens: int,
    hit_tokens: int,
    all_tokens: int,
    explain: Callable[[int], Miss],
) -> None:
    """Only a request's first match counts. Later ones follow a retraction, or a full batch."""
    if events.reports_matches:
        tenant, store = ticket.wishes.label.tenant, ticket.wishes.store
        own, loaded, head = ticket.split(device_tokens)
        found = ticket.rid, ticket.prompt_tokens, own, loaded + hit_tokens, tenant, store
        if not ticket.is_reported:
            events.matched(Match(*found, *explain(device_tokens + hit_tokens), head))
        elif events.logs_lookups:
            events.rematched(Match(*found), all_tokens)
    ticket.is_reported, ticket.sought = True, None
