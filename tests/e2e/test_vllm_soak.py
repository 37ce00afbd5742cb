"""A pair of vLLM servers, and two nodes, under aborts, faults, lost tiers and kills.

Each runs for UCM_TEST_SOAK_S seconds, by default 30 minutes.
"""

import contextlib
import os
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from tests.support import models
from tests.support.stores import options_of
from tests.support.vllm_deployments import Nodes, Pair
from ucm.store import admin

SOAK_S = float(os.environ.get("UCM_TEST_SOAK_S", 1800))
ROUND_S, ROUNDS_A_KILL, CLIENTS, NEW_TOKENS = 5, 3, 4, 24
# One lookup in twenty raises. One load in ten leaves wrong bytes, and says that it has failed.
FAULTS = """
import random
from ucm.cache.loads import Loads
from ucm.cache.pins import Pins

def lookup(*args, lookup=Pins.lookup, rng=random.Random()):
    if rng.random() < 0.05:
        raise OSError("an injected fault")
    return lookup(*args)

def start(loads, requests, start=Loads.start, rng=random.Random()):
    batch = start(loads, requests)
    if rng.random() < 0.1:
        batch.copy.finish()
        for _, move in requests[0].moves:
            for buffer in move.layout.buffers:
                buffer.view[move.indices] = 0x3F
        requests[0].failure = "copy_error"
    return batch

patch(Pins, "lookup", lookup)
patch(Loads, "start", start)
"""


def serve(deployment, answers, seed, until):
    rng, counts = random.Random(seed), Counter()
    while time.monotonic() < until:
        ids = list(rng.choice(list(answers)))
        if rng.random() < 0.15:
            with contextlib.suppress(requests.Timeout):  # vLLM aborts when its client hangs up.
                deployment.generate(ids, 500, timeout_s=rng.uniform(0.005, 0.1))
            counts["aborts"] += 1
        else:
            reply = deployment.generate(ids, NEW_TOKENS)
            assert reply.output_ids == answers[tuple(ids)]
            counts.update(requests=1, hits=reply.external_tokens > 0)
    return counts


@pytest.mark.long
@pytest.mark.parametrize(("kind", "options"), [(Pair, {}), (Nodes, {"tp": 2})])
def test_soak(kind, options):
    """The device holds 2,048 tokens, RAM about as many, and the prompts have 3,200."""
    env = {"UCM_HOST_SIZE": "4MiB", "UCM_DISK_SIZE": "10MiB"}
    flags = ["--num-gpu-blocks-override", "128", "--max-model-len", "1024"]
    with kind(flags=flags, env=env, **options) as deployment:
        texts, rng, counts = [models.prompt(320) for _ in range(10)], random.Random(0), Counter()
        prompts = [tuple(text[:tokens]) for text in texts for tokens in (100, 320)]
        answers = {ids: deployment.computed(list(ids), NEW_TOKENS).output_ids for ids in prompts}
        for server in deployment.engines:
            server.log.expect_errors("load_failed")
        while counts["rounds"] * ROUND_S < SOAK_S:
            counts["rounds"] += 1
            if counts["rounds"] % ROUNDS_A_KILL == 1:
                for server in deployment.engines:
                    server.inject_everywhere(FAULTS)
            is_killed = counts["rounds"] % ROUNDS_A_KILL == 0
            with ThreadPoolExecutor(CLIENTS) as pool:
                until = time.monotonic() + ROUND_S
                clients = [
                    pool.submit(serve, deployment, answers, rng.random(), until)
                    for _ in range(CLIENTS)
                ]
                if is_killed:  # Every request that is under way is cut off.
                    time.sleep(rng.uniform(1, ROUND_S - 1))
                    for server in rng.sample(deployment.servers, 2):
                        server.kill()
                    counts["kills"] += 1
            for client in clients:
                if not (is_killed and is_cut_off(client.exception())):
                    counts += client.result()
            for server in deployment.engines:
                counts["failed loads"] += len(server.log.events("CacheLoad", kind="load_failed"))
                server.log = server.log.from_now()
            if is_killed:
                deployment.start()
            deployment.flush()
            deployment.wait_for_no_pins()
            victim = options_of(rng.choice(deployment.servers).folders)
            admin.clear(victim, rng.choice([["host"], ["host", "disk"]]))
        print(f"SOAK {dict(counts)}")
        assert counts["hits"] and counts["aborts"] and counts["kills"]
        for server in deployment.servers:
            assert not any(t.bad_pages for t in admin.check(options_of(server.folders)).values())


def is_cut_off(error):
    return isinstance(error, requests.RequestException) or str(error).startswith("500")
