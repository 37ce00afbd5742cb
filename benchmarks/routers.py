"""vllm-router's `kv_aware` policy against its round robin, in front of two hosts with ucm.

The hosts are two vLLM servers with tiers of their own, no remote, and the model of
peers/vllm_connectors.py. In each run, each host computes two new documents of 1,024 tokens, which
then leave vLLM's own cache. A question of 16 tokens about each comes through the router, in an
order that lets round robin find half of them, as it would on average. The times are a run's means.
"""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from contextlib import ExitStack
from functools import partial

from benchmarks.peers.vllm_connectors import BLOCK_TOKENS, model
from benchmarks.support.measure import interleave
from benchmarks.support.results import Row, row
from tests.support import models
from tests.support.client import Client
from tests.support.routers import await_subscription, two_hosts, vllm_router
from tests.support.vllm_server import VllmServer

DOCUMENT_TOKENS, QUESTION_TOKENS = 1024, 16
HOMES = (0, 0, 1, 1)
SETTLE_S = 0.1
SETTINGS = {"UCM_STAGE_TIMEOUT_MS": None}


def first_token_ms(hosts: list[VllmServer], router: Client, hit_rates: list[float]) -> float:
    documents = [models.prompt(DOCUMENT_TOKENS) for _ in HOMES]
    for home, document in zip(HOMES, documents, strict=True):
        hosts[home].generate(document, 1)
    for host in hosts:
        host.flush()
        host.generate([5], 1)  # vLLM publishes events only at the end of a step.
    times_ms, hit_tokens = [], 0
    for document in documents:
        prompt = document + models.prompt(QUESTION_TOKENS)
        body = {"model": "tiny", "prompt": prompt, "max_tokens": 1}
        time.sleep(SETTLE_S)
        started_s = time.perf_counter()
        usage = router.post("/v1/completions", body).json()["usage"]
        times_ms.append(1000 * (time.perf_counter() - started_s))
        hit_tokens += usage["prompt_tokens_details"]["cached_tokens"]
    hit_rates.append(100 * hit_tokens / (len(HOMES) * (DOCUMENT_TOKENS + QUESTION_TOKENS)))
    return statistics.mean(times_ms)


def run(long: bool) -> list[Row]:
    hit_rates: dict[str, list[float]] = defaultdict(list)
    with ExitStack() as stack:
        hosts = stack.enter_context(two_hosts(model(), page_size=BLOCK_TOKENS, env=SETTINGS))
        policies = "kv_aware", "round_robin"
        routers = {policy: stack.enter_context(vllm_router(hosts, policy)) for policy in policies}
        await_subscription(hosts, routers["kv_aware"])
        actions = {
            policy: partial(first_token_ms, hosts, router, hit_rates[policy])
            for policy, router in routers.items()
        }
        ms = interleave(actions, 15 if long else 5)
    ours, theirs = (hit_rates[policy][1:] for policy in policies)
    first_token = "First token behind vllm-router's kv_aware", "ms", ms["kv_aware"]
    return [
        row("Hit rate behind vllm-router's kv_aware", "%", ours, "Round robin", theirs, 1),
        row(*first_token, "Round robin", ms["round_robin"], 1, at_most=True),
    ]
