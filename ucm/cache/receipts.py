"""Tells a client how much of its prompt was stored when its request was admitted.

A hit cannot show that, because the engine's own cache answers first. A receipt says nothing of the
pages that its own request adds, so `ucm warm` sends each prompt again to learn what became of them.
"""

from __future__ import annotations

from typing import TypedDict

from ucm.cache.context import Shelves
from ucm.cache.tickets import Prefix, Ticket
from ucm.store import now
from ucm.store.fetch import Plan, Query


class Receipt(TypedDict):
    store: bool  # as the request wished
    stored_tokens: int  # the longest hit that this host's RAM and SSD can give between them
    is_whole: bool  # whether no hit of this prompt could be longer
    kept_s: float  # for how long eviction still spares all pages of that hit


def receipt_of(shelves: Shelves, page_size: int, ticket: Ticket, prompt: Prefix) -> Receipt:
    needs, keys = shelves.needs(prompt), prompt.keys
    query = Query(keys, needs, ticket.wishes.label)
    pages = Plan(shelves.store.local, query, len(keys)).pages if needs else 0
    kept_until = [need.shelf.kept_until(keys[need.start(pages) : pages]) for need in needs]
    # An engine computes the last token itself, and with a draft model the last two.
    is_whole = pages >= max(len(keys), (ticket.prompt_tokens - 2) // page_size)
    return Receipt(
        store=ticket.wishes.store,
        stored_tokens=pages * page_size,
        is_whole=is_whole,
        kept_s=max(min(kept_until) - now(), 0.0) if pages else 0.0,
    )
