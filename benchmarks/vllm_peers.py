"""Two workloads that outgrow the RAM, replayed by `vllm bench serve` against each connector.

Two requests are open at a time. In the first workload, eight agents share a system prompt and take
four turns each. The second asks three questions about each of six documents of 1,024 tokens. The
restored tokens are those that vLLM counts as coming from a connector. peers/vllm_connectors.py
describes the servers.

LMCache evicts from RAM once a second, and drops new blocks while its RAM is full. That hurts it
more with 64 MiB than it would at a real size. So it also runs with earlier eviction, and with its
RAM as a mere buffer for the disk, and each row shows the best of the three.
"""

from __future__ import annotations

import json
import random
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain

from benchmarks.peers import vllm_connectors as connectors
from benchmarks.peers.vllm_connectors import BLOCK_TOKENS, LMCACHE, PLAIN, UCM
from benchmarks.support.results import Row, row
from tests.support import processes
from tests.support.logs import Log, wait_until
from tests.support.vllm_server import VARIABLES, VLLM, VllmServer
from ucm.cli.engines.vllm import MAIN_MODULE

CLIENTS, NEW_TOKENS = 2, 4

# A prompt is a list of ids, each of which stands for one block of tokens.
Prompt = list[int]


def agents(rng: random.Random) -> Iterator[Prompt]:
    """Eight agents share a system prompt. Each turn adds a tool's result to an agent's history."""
    system = _blocks(rng, 4)
    histories = [list(system) for _ in range(8)]
    for _turn in range(4):
        for history in rng.sample(histories, len(histories)):
            history += _blocks(rng, rng.randint(3, 9))
            yield list(history)


def documents(rng: random.Random) -> Iterator[Prompt]:
    """Three questions about each of six documents."""
    texts = [_blocks(rng, 32) for _ in range(6)]
    for _question in range(3):
        for text in rng.sample(texts, len(texts)):
            yield text + _blocks(rng, 1)


WORKLOADS = {"agents": agents, "long documents": documents}


def _blocks(rng: random.Random, count: int) -> Prompt:
    return [rng.getrandbits(48) for _ in range(count)]


def restored_tokens(server: VllmServer) -> float:
    pattern = r'^vllm:prompt_tokens_by_source_total{.*"external_kv_transfer".*} (\S+)$'
    return float(re.findall(pattern, server.get("/metrics").text, re.MULTILINE)[0])


def replay(server: VllmServer, prompts: list[Prompt]) -> dict[str, float]:
    blocks = {block for prompt in prompts for block in prompt}
    assert len(blocks) * BLOCK_TOKENS * connectors.TOKEN_BYTES > 1.25 * connectors.RAM_BYTES
    trace, result, log = (server.work / name for name in ("trace", "result.json", "bench.log"))
    entry = {"timestamp": 0, "output_length": NEW_TOKENS}
    lines = (entry | {"input_length": len(p) * BLOCK_TOKENS, "hash_ids": p} for p in prompts)
    trace.write_text("\n".join(map(json.dumps, lines)))
    options = {
        "base-url": server.url,
        "model": server.model,
        "served-model-name": "tiny",
        "dataset-name": "timed_trace",
        "dataset-path": trace,
        "timed-trace-chunk-hash-size": BLOCK_TOKENS,
        "num-prompts": len(prompts),
        "max-concurrency": CLIENTS,
        "temperature": 0,
        "result-filename": result,
    }
    argv = ["-m", MAIN_MODULE, "bench", "serve", "--no-self-timed", "--save-result"]
    argv += [f"--{name}={value}" for name, value in options.items()]
    env = processes.base_environment(None) | VARIABLES | {"no_proxy": "127.0.0.1"}
    log.write_text("")
    before = restored_tokens(server)
    load = processes.Forked(argv, env, log, None, VLLM)
    wait_until(lambda: load.poll() is not None, "the load generator", 600)
    assert load.poll() == 0, Log(log).tail()
    found = json.loads(result.read_text())
    assert found["completed"] == len(prompts), Log(log).tail()
    return {
        "tokens": restored_tokens(server) - before,
        "requests/min": 60 * found["request_throughput"],
    }


def run(long: bool) -> Iterator[Row]:
    rivals = [[name] for name in connectors.rivals()]
    if rivals[-1] == [LMCACHE]:
        rivals[-1] += connectors.LMCACHE_VARIANTS
    samples: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    for name in (UCM, *chain(*rivals)):
        with connectors.serving(name) as server:
            for seed in range(5 if long else 2):
                for workload, make in WORKLOADS.items():
                    prompts = list(make(random.Random(f"{workload} {seed}")))
                    for unit, figure in replay(server, prompts).items():
                        samples[workload, unit, name].append(figure)
    for workload in WORKLOADS:
        for measure, unit in (("Restored", "tokens"), ("Throughput", "requests/min")):
            figures = {name: samples[workload, unit, name] for name in (UCM, *chain(*rivals))}
            for settings in rivals:
                _, best = max((sum(figures[name]), name) for name in settings)
                if (best, unit) != (PLAIN, "tokens"):
                    what = f"{measure} under vLLM, {workload}"
                    yield row(what, unit, figures[UCM], best, figures[best], 1)
