"""Lets vLLM compute the head of a request whose tail is still being read.

vLLM asks a connector for a hit only before a request's first token. So a held request is admitted
for one chunk, and then goes back to the queue in the way of a preempted one. vLLM's own prefix
cache keeps the chunk, and the next match begins after it. None of vLLM's statistics counts that as
a preemption, or the head as a hit.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from vllm.v1.request import RequestStatus

from ucm.integration.vllm import compat, siblings
from ucm.integration.vllm.tickets import VllmTicket


def schedule(original: Callable[..., Any], vllm: Any, *more: Any, **named: Any) -> Any:
    """Around vLLM's `Scheduler.schedule`."""
    if ours := siblings.own_scheduler(vllm.connector):
        ours.heads.begin_step(vllm)
    return original(vllm, *more, **named)


class Heads:
    """`are_possible` if vLLM can stop a prefill at any page, and find that page again."""

    def __init__(self, page_size: int, are_possible: bool) -> None:
        self.are_possible = are_possible
        self._page_size = page_size
        self._ends: dict[Any, int] = {}  # by request, until it is back in the queue
        self._vllm: Any = None

    def __contains__(self, request: Any) -> bool:
        return request in self._ends

    def suit(self, request: Any) -> bool:
        """The tokens of an image may look ahead, and so must be computed together."""
        return self.are_possible and not (request.mm_features or request.resumable)

    def allow(self, request: Any, end_tokens: int) -> None:
        """If vLLM admits the request now, its chunk ends there at the latest."""
        self._ends[request] = end_tokens
        # vLLM calls this for every request of every step, so it is replaced only while it must be.
        setattr(self._vllm, compat.CLIP_CHUNK, self._clip)

    def forget(self, request: Any) -> None:
        self._ends.pop(request, None)

    def begin_step(self, vllm: Any) -> None:
        self._vllm = vllm
        if not self._ends:
            vars(vllm).pop(compat.CLIP_CHUNK, None)
        for request, end in reversed(list(self._ends.items())):
            tokens = request.num_computed_tokens
            is_at_page = tokens >= end or tokens % self._page_size == 0
            if request.status == RequestStatus.RUNNING and is_at_page:
                self.forget(request)
                self._requeue(request)

    def count_hit(self, ticket: VllmTicket, tokens: int) -> None:
        """vLLM counts only a request's first admission, unless it is told of this later one."""
        vllm, request = self._vllm, ticket.request
        if request.prefill_stats is None:
            return  # It has had its first token.
        own, loaded, _ = ticket.split(ticket.device_tokens)
        request.prefill_stats.set(request.num_prompt_tokens, own, loaded + tokens)
        if tokens and vllm.connector_prefix_cache_stats is not None:
            sources = vllm.connector.get_external_cache_hit_sources(request, tokens)
            vllm.connector_prefix_cache_stats.record(0, tokens, False, sources)

    def _clip(self, request: Any, first: int, tokens: int) -> int:
        clip = partial(getattr(type(self._vllm), compat.CLIP_CHUNK), self._vllm, request, first)
        if (end := self._ends.get(request)) is None:
            return int(clip(tokens))
        size = self._page_size
        end = min(first + tokens, max(end, first + size)) // size * size
        tokens = (end > first and clip(end - first)) or clip(tokens)
        request.shared_prefix_boundary = first + tokens  # vLLM keeps a window or a state there.
        return int(tokens)

    def _requeue(self, request: Any) -> None:
        """A chunk that is still running has no output, so the request need not wait for it."""
        vllm = self._vllm
        vllm.running.remove(request)
        keeps_stats = getattr(vllm, flag := compat.stats_flag(vllm))
        setattr(vllm, flag, False)
        try:
            vllm._preempt_request(request, time.monotonic(), True)
        finally:
            setattr(vllm, flag, keeps_stats)
