"""What rechecks cost a server whose every request hits, at the default rate of one in a hundred.

A request has 2,048 stored tokens, 16 new ones and an answer of 8. It is timed with and without a
recheck, until the server is idle again, so that the comparison counts too. A run of some hundred
requests would drown 1% in noise, so the throughput is worked out from those two times.
"""

from __future__ import annotations

import time
import uuid
from functools import partial

from benchmarks.support.measure import PAGE_SIZE, interleave
from benchmarks.support.results import Row, row
from benchmarks.support.servers import servers
from tests.support import models
from ucm.cache.rechecks import AUTO_RATE, AUTO_TOKENS
from ucm.config.settings import RECHECK_ID


def run(long: bool) -> list[Row]:
    ids = models.prompt(AUTO_TOKENS + 16)
    with servers(2 * AUTO_TOKENS, "variable", UCM_RECHECK_RATE="1e-9") as [server]:

        def request_s(is_rechecked: bool) -> float:
            started_s = time.perf_counter()
            reply = server.generate(ids, 8, rid=RECHECK_ID * is_rechecked + uuid.uuid4().hex)
            server.flush()
            elapsed_s = time.perf_counter() - started_s
            assert reply.external_tokens == AUTO_TOKENS - PAGE_SIZE * is_rechecked, reply.meta
            return elapsed_s

        server.generate(ids, 1)
        server.flush()
        actions = {"with": partial(request_s, True), "without": partial(request_s, False)}
        rechecked, plain = interleave(actions, 25 if long else 7).values()
    mixed = [AUTO_RATE * a + (1 - AUTO_RATE) * b for a, b in zip(rechecked, plain, strict=True)]
    ours, without = ([1 / each for each in times] for times in (mixed, plain))
    return [
        row("Throughput when all hits", "requests/s", ours, "no rechecks", without, 0.99),
        row("A request with a recheck", "s", rechecked, "one without", plain, at_most=True),
    ]
