"""Times SGLang's prefill steps and counts its requests, so that ucm knows what a hit is worth."""

from __future__ import annotations

import functools
from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

import torch
from sglang.srt.runtime_context import get_parallel, get_schedule

from ucm.cache.finder import Finder
from ucm.cache.payoff import MOST_DECODING
from ucm.integration.step_timer import StepTimer
from ucm.telemetry.faults import contained


class _Prefill(NamedTuple):
    chunks: list[tuple[int, int]]  # each request's new tokens, and the tokens before them
    loaded_tokens: int


class Steps:
    def __init__(self, finder: Finder) -> None:
        self._finder = finder
        self._timer: StepTimer[_Prefill] | None = None

    def run(self, scheduler: Any, batch: Any, run_batch: Callable[[], Any]) -> Any:
        prefill = self._describe(scheduler, batch) if batch.forward_mode.is_extend() else None
        if prefill is None or self._timer is None:
            return run_batch()
        self._timer.begin()
        result = run_batch()
        self._timer.end(prefill)
        return result

    @contained("timing a prefill step", None)
    def report(self) -> None:
        for prefill, seconds in (self._timer and self._timer.take()) or ():
            self._finder.payoff.prefilled(prefill.chunks, seconds, prefill.loaded_tokens)

    @contained("timing a prefill step", None)
    def _describe(self, scheduler: Any, batch: Any) -> _Prefill:
        if self._timer is None:
            # Without overlap, a forward pass runs on the stream that is current in `run_batch`.
            stream = None if get_schedule().disable_overlap_schedule else scheduler.forward_stream
            self._timer = StepTimer(torch.device(batch.device), get_parallel().pp_size, stream)
            self._finder.stagings.count_requests = functools.partial(_count_requests, scheduler)
        chunks = list(zip(batch.extend_lens, batch.prefix_lens, strict=True))
        has_load = batch.hicache_consumer_index >= 0
        return _Prefill(chunks, sum(batch.prefix_lens) if has_load else 0)


def _count_requests(scheduler: Any) -> tuple[int, int]:
    running = islice(scheduler.running_batch.reqs, 2 * MOST_DECODING)
    queued = len(scheduler.waiting_queue) + (scheduler.chunked_req is not None)
    return queued, sum(not req.finished() for req in running)
