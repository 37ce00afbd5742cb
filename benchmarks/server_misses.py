"""What ucm costs when nothing hits: throughput against the same server without the plugin.

The same new prompt of 128 tokens goes to both servers, in alternating order. ucm stores it in RAM
and on SSD during the request. Both servers are started twice, because two processes of one program
differ a little in speed.
"""

from __future__ import annotations

import os
import time

from benchmarks.support.measure import PAGE_SIZE
from benchmarks.support.results import Row, row
from benchmarks.support.servers import generate, servers, wait_on_ssd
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


def run(long: bool) -> list[Row]:
    """Two processes of one program differ a little in speed, so the servers start anew."""
    starts, each_s = (4, 30) if long else (2, 12)
    samples = [pair for start in range(starts) for pair in paired_rates(each_s, start % 2 == 0)]
    ours, plain = zip(*samples, strict=True)
    measure = "Throughput when nothing hits"
    return [row(measure, "tokens/s", ours, "SGLang without ucm", plain, 0.97)]
