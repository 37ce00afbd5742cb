"""Times SGLang's prefill steps and counts its requests, so that ucm knows what a hit is worth."""

from __future__ import annotations

import functools
from itertools import islice
from typing import Any, NamedTuple

import torch
from sglang.srt.runtime_context import get_parallel, get_schedule

from ucm.cache.base import MOST_DECODING, Cache
from ucm.integration.patching import Original
from ucm.integration.sglang.length_limit import LengthLimit
from ucm.integration.step_timer import StepTimer
from ucm.telemetry.faults import contained


class _Prefill(NamedTuple):
    chunks: list[tuple[int, int]]  # each request's new tokens, and the tokens before them
    loaded_tokens: int


class Steps:
    def __init__(self, cache: Cache, limit: LengthLimit | None) -> None:
        self._cache = cache
        self._limit = limit
        self._timer: StepTimer[_Prefill] | None = None

    def run_batch(
        self, original: Original, scheduler: Any, batch: Any, *args: Any, **kw: Any
    ) -> Any:
        if self._limit is not None:
            self._limit.before_batch(batch)
        is_timed = batch.forward_mode.is_extend() and self._cache.is_open
        prefill = self._describe(scheduler, batch) if is_timed else None
        if prefill is None or self._timer is None:
            return original(scheduler, batch, *args, **kw)
        self._timer.begin()
        result = original(scheduler, batch, *args, **kw)
        self._timer.end(prefill)
        return result

    def report(self) -> None:
        for prefill, seconds in (self._timer and self._timer.take()) or ():
            self._cache.requests.prefilled(prefill.chunks, seconds, prefill.loaded_tokens)

    @contained("timing a prefill step", None)
    def _describe(self, scheduler: Any, batch: Any) -> _Prefill:
        if self._timer is None:
            # Without overlap, a forward pass runs on the stream that is current in `run_batch`.
            stream = None if get_schedule().disable_overlap_schedule else scheduler.forward_stream
            self._timer = StepTimer(torch.device(batch.device), get_parallel().pp_size, stream)
            self._cache.requests.watch_queue(functools.partial(_count_requests, scheduler))
        chunks = list(zip(batch.extend_lens, batch.prefix_lens, strict=True))
        has_load = batch.hicache_consumer_index >= 0
        return _Prefill(chunks, sum(batch.prefix_lens) if has_load else 0)


def _count_requests(scheduler: Any) -> tuple[int, int]:
    running = islice(scheduler.running_batch.reqs, 2 * MOST_DECODING)
    queued = len(scheduler.waiting_queue) + (scheduler.chunked_req is not None)
    return queued, sum(not req.finished() for req in running)
