"""Says why a request's hit ended where it did. docs/observing.md defines the reasons."""

from __future__ import annotations

from ucm.cache.shelves import Prefix, Shelves
from ucm.store import Tier
from ucm.telemetry.events import Match

# The store remembers only some of the pages that it has dropped, so it is asked about several.
_DEPARTURE_PAGES = 8


def miss_reason(
    match: Match, prefix: Prefix | None, known: str, shelves: Shelves, page_size: int
) -> str:
    """`prefix` is what was looked up, if anything. `known` is the reason if staging gave one."""
    hit_tokens = match.hbm_tokens + match.external_tokens
    first = 0 if prefix is None else max(hit_tokens - prefix.device_tokens, 0) // page_size
    if prefix is None or first >= len(prefix.keys):
        # An engine computes the last token itself, and with a draft model the last two.
        has_pages_left = match.prompt_tokens - 2 - hit_tokens >= page_size
        return "uncacheable" if has_pages_left else "complete"
    by_pool = shelves.by_pool()
    if not by_pool:
        return "uncacheable"
    if known:
        return known
    shelf = min(by_pool.values(), key=lambda shelf: not shelf.format.chained)
    rest = prefix.keys[first:]
    tier = shelf.locate(rest[:1])[0]
    if tier == Tier.ABSENT:
        remote = shelves.store.remote
        return shelf.departure(rest[:_DEPARTURE_PAGES]) or (
            "tier_error" if remote and not remote.healthy else "new"
        )
    if tier == Tier.DISK:  # It left RAM after the request was staged.
        return "evicted"
    # The page is here, so a window or a state is missing, or the engine does not take the hit.
    windows = (shelf for shelf in by_pool.values() if not shelf.format.chained)
    reasons = (shelf.departure(rest[::-1]) for shelf in windows)
    return next(filter(None, reasons), "new" if shelves.has_windows else "uncacheable")
