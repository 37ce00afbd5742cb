"""What ucm costs when nothing hits: throughput against the same server without the plugin."""

from __future__ import annotations

import math
import os
import statistics
import time

from benchmarks.measure import PAGE_SIZE, Row, row
from benchmarks.server_setup import generate, servers, wait_on_ssd
from tests.support import models
from tests.support.server import Server

# Short requests give many pairs, and the largest share to ucm's cost per request. The prompt is
# stored and written behind during the decode step, so that work falls inside the measured time.
PROMPT_TOKENS, NEW_TOKENS = 2 * PAGE_SIZE, 2
POOL_TOKENS = 2048
MOST_PAIRS = 200  # for each start; the SSD tier holds them all


def rate(server: Server, ids: list[int]) -> float:
    result = generate(server, ids, NEW_TOKENS)
    assert result.reply.cached_tokens == 0
    return (PROMPT_TOKENS + NEW_TOKENS) / result.total_s


def paired_rates(duration_s: float, ucm_starts_first: bool) -> list[tuple[float, float]]:
    """Tokens a second with and without ucm on new servers, for the same prompts, back to back."""
    switches = ("variable", "absent") if ucm_starts_first else ("absent", "variable")
    with servers(POOL_TOKENS, *switches) as started:
        ours, plain = started if ucm_starts_first else reversed(started)
        for server in started:
            rate(server, models.prompt(PROMPT_TOKENS))
            # Virtual cores differ in speed, so both compute on the same one. This moves only the
            # main thread, and comes after ucm has started the workers that would inherit it.
            os.sched_setaffinity(server.schedulers()[0].pid, {max(os.sched_getaffinity(0))})
        samples: list[tuple[float, float]] = []
        end_s = time.monotonic() + duration_s
        while time.monotonic() < end_s and len(samples) < MOST_PAIRS:
            for order in (ours, plain), (plain, ours):
                ids = models.prompt(PROMPT_TOKENS)
                rates = {server: rate(server, ids) for server in order}
                samples.append((rates[ours], rates[plain]))
        wait_on_ssd(ours, (len(samples) + 1) * PROMPT_TOKENS // PAGE_SIZE)
    return samples


def median_interval(samples: list[float]) -> tuple[float, float]:
    """The 95% confidence interval of the median, from order statistics."""
    outside = max(0, math.floor(len(samples) / 2 - 0.98 * math.sqrt(len(samples))) - 1)
    ordered = sorted(samples)
    return ordered[outside], ordered[-1 - outside]


def rows(quick: bool) -> list[Row]:
    """Two processes of one program differ a little in speed, hence several starts."""
    starts, each_s = (1, 12) if quick else (4, 30)
    samples = [pair for start in range(starts) for pair in paired_rates(each_s, start % 2 == 0)]
    ours, plain = (list(each) for each in zip(*samples, strict=True))
    ratios = [with_ucm / without for with_ucm, without in samples]
    low, high = median_interval(ratios)
    reference_name = f"no plugin, {len(ratios)} pairs (95% interval {low:.3f} to {high:.3f})"
    result = row("Throughput, all misses", "tokens/s", ours, reference_name, plain, 0.97)
    # The machine's speed drifts by more than the target. Within a pair that cancels.
    return [result | {"ratio": statistics.median(ratios)}]
