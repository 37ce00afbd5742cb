"""Reads what the log, the metrics and the trace say of a request off SGLang's objects."""

from __future__ import annotations

from typing import Any

from ucm.cache.base import Cache
from ucm.integration.sglang.ticket import ticket_of
from ucm.logger import init_logger
from ucm.telemetry.events import Events
from ucm.telemetry.faults import contained
from ucm.telemetry.trace import Prompt, TraceWriter

logger = init_logger(__name__)

# The ids of SGLang's own probing requests begin with this.
HEALTH_CHECK = "HEALTH_CHECK"


class Reports:
    """It reads nothing of a request unless a line, a metric or the trace needs it."""

    def __init__(self, cache: Cache, events: Events, trace: TraceWriter | None = None) -> None:
        self._cache = cache
        self._events = events
        self._trace = trace

    def matched(self, wrapper: Any, req: Any) -> None:
        """Call it after each match for admission."""
        if not self._events.reports_matches:
            return
        try:
            ticket = ticket_of(req)
            if not ticket.is_reported or self._events.logs_lookups:
                all_tokens = len(req.origin_input_ids) + len(req.output_ids)
                hits, node = _split_hit(wrapper, req), req.last_node
                # A streaming session has a stand-in for a node.
                key = wrapper.cache.get_last_hash_value(node) if isinstance(node, int) else None
                self._cache.requests.report(ticket, *hits, all_tokens, key)
        except Exception as error:
            logger.warning_once(
                "[CacheMatch] lines are missing: this SGLang's requests are not as ucm expects "
                "(%s). Requests are not affected.",
                getattr(error, "name", None) or type(error).__name__,
            )

    def trace_prompt(self, req: Any) -> None:
        """Only the first call for a request counts."""
        if self._trace is not None:
            _trace(self._trace, req, 0)

    def trace_output(self, req: Any, up_to: int) -> None:
        """Call it whenever the request's first `up_to` tokens have entered the tree."""
        if self._trace is not None:
            _trace(self._trace, req, up_to)


def _split_hit(wrapper: Any, req: Any) -> tuple[int, int]:
    """The device's tokens and ucm's, as SGLang's `cached_tokens_details` splits them."""
    if wrapper.has_hit(req.rid):
        return req.prefix_len, req.host_hit_length
    if getattr(wrapper, "load_mode", None) != "prefetch" or not req.storage_hit_length:
        return req.prefix_len, 0
    # Prefetched pages are on the device by now, unless they have been evicted again.
    start = req.storage_hit_start
    external = max(0, min(req.prefix_len, start + req.storage_hit_length) - start)
    return req.prefix_len - external, external


@contained("tracing a request", None)
def _trace(trace: TraceWriter, req: Any, up_to: int) -> None:
    ticket = ticket_of(req)
    if not ticket.is_traced and not req.rid.startswith(HEALTH_CHECK):
        ticket.is_traced = True
        scope = req.cache_salt, req.extra_key  # SGLang puts the adapter into the second.
        ticket.traced_prompt = Prompt(req.origin_input_ids, scope, ticket.wishes.store)
        trace.requested(ticket.traced_prompt)
    prompt = ticket.traced_prompt
    if prompt is not None and up_to >= len(prompt.token_ids) and req.finished():
        ticket.traced_prompt = None
        trace.finished(prompt, req.output_ids[: up_to - len(prompt.token_ids)])
