"""The first token of a request whose prefix a `kv.fetch` hint has brought from the SSD.

The prefix has 1,024 tokens and 16 MiB, and the prompt 16 tokens more. The model is the one of
peers/vllm_connectors.py, whose short forward pass hides little. The hint comes in a request of one
token, 0.1 s ahead, and such a request without a hint precedes the other hits too. The tier of every
hit is checked against the log. Rechecks, which shorten one hit in a hundred, are off.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from functools import partial

from benchmarks.peers.vllm_connectors import BLOCK_TOKENS, model
from benchmarks.support.measure import interleave
from benchmarks.support.results import Row, row
from benchmarks.support.servers import CPU_FLAGS
from tests.support import models
from tests.support.hints import envelope, fetch, listening, publishing
from tests.support.hits import leave_on_ssd_only
from tests.support.steering import SteeredServer
from tests.support.vllm_server import VllmServer

PREFIX_TOKENS, PROMPT_TOKENS = 1024, 1040
AHEAD_S = 0.1


def first_token_ms(
    server: SteeredServer, ids: list[int], is_on_ssd: bool, kv_hints: dict | None = None
) -> float:
    server.flush()
    if is_on_ssd:
        leave_on_ssd_only(server)
    server.generate([5], 1, kv_hints=kv_hints)
    log = server.log.from_now()
    time.sleep(AHEAD_S)
    started_s = time.perf_counter()
    reply = server.generate(ids, 1)
    elapsed_s = time.perf_counter() - started_s
    [load] = log.wait("CacheLoad", request_id=reply.rid)
    tier = "disk" if is_on_ssd and not kv_hints else "host"
    assert load[f"{tier}_tokens"] == PREFIX_TOKENS, load.message
    return 1000 * elapsed_s


def compare(engine: str, server: SteeredServer, runs: int) -> Iterator[Row]:
    with publishing(server), listening(server) as hashes_of:
        ids = models.prompt(PROMPT_TOKENS)
        server.generate(ids, 1)
        hit = partial(first_token_ms, server, ids)
        hinted = partial(hit, True, envelope(fetch(hashes_of(ids))))
        ms = interleave(
            {"hint": hinted, "RAM": partial(hit, False), "SSD": partial(hit, True)}, runs
        )
    measure = f"First token after a fetch hint, {engine}", "ms", ms["hint"]
    yield row(*measure, "Another RAM hit", ms["RAM"], 1.1, at_most=True)
    yield row(*measure, "An SSD hit without the hint", ms["SSD"], at_most=True)


def run(long: bool) -> Iterator[Row]:
    env = {"UCM_STAGE_TIMEOUT_MS": None, "UCM_RECHECK_RATE": 0}
    for engine, make, flags in (("SGLang", SteeredServer, CPU_FLAGS), ("vLLM", VllmServer, ())):
        server = make(model(), flags, env=env, page_size=BLOCK_TOKENS)
        yield from compare(engine, server, 100 if long else 50)
