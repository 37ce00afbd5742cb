"""Single requests to vLLM with ucm and each rival: a RAM hit, and a hit after a kill.

A hit restores 1,024 of a prompt's 1,040 tokens. For the last row, the server is killed a second
after it has computed a prompt. peers/vllm_connectors.py describes the servers.

vLLM loads a hit in steps of their own, and sleeps for a millisecond after each. With the copy of 16
MiB, that is most of what a RAM hit adds to this model's short forward pass.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from functools import partial

from benchmarks.peers import vllm_connectors as connectors
from benchmarks.peers.vllm_connectors import PLAIN, UCM, flush
from benchmarks.support.measure import interleave
from benchmarks.support.results import Row, row
from tests.support import models
from tests.support.vllm_server import VllmServer

HIT_TOKENS, PROMPT_TOKENS = 1024, 1040
# The caches write to disk in the background, and have no common way to say that they are done.
WRITE_S = 1


def store(server: VllmServer) -> list[int]:
    ids = models.prompt(PROMPT_TOKENS)
    server.generate(ids, 1)
    for _ in range(2):
        flush(server)
        time.sleep(WRITE_S / 2)
    return ids


def first_token_ms(server: VllmServer, ids: list[int], is_local: bool = False) -> float:
    if is_local:
        server.generate(ids, 1)
    else:
        flush(server)
    started_s = time.perf_counter()
    reply = server.generate(ids, 1)
    elapsed_s = time.perf_counter() - started_s
    assert (reply.device_tokens if is_local else reply.external_tokens) == HIT_TOKENS, reply.meta
    return 1000 * elapsed_s


def compare_hits(ours: VllmServer, name: str, theirs: VllmServer, runs: int) -> Row:
    """Without a connector, the hit is in vLLM's own cache."""
    is_local = name == PLAIN
    actions = {
        UCM: partial(first_token_ms, ours, store(ours)),
        name: partial(first_token_ms, theirs, store(theirs), is_local),
    }
    times = interleave(actions, runs)
    against, target = ("A hit in vLLM's own cache", 1.15) if is_local else (name, 1)
    measure = "First token after a RAM hit"
    return row(measure, "ms", times[UCM], against, times[name], target, at_most=True)


def restored_after_kill(server: VllmServer) -> int:
    ids = store(server)
    server.kill()
    server.start()
    return server.generate(ids, 1).external_tokens


def run(long: bool) -> Iterator[Row]:
    with connectors.serving(UCM) as ours:
        for name in connectors.rivals():
            with connectors.serving(name) as theirs:
                yield compare_hits(ours, name, theirs, 100 if long else 40)
        kept = restored_after_kill(ours)
    yield row("Restored after a kill and a restart", "tokens", [kept], "All", [HIT_TOKENS], 1)
