"""A hit from a slow SSD, whose head is computed while its tail is read, under both engines.

`*-answer` compares the output of such a hit with that of a hit in the GPU cache. The other cases
time the first token of an idle server beside loading alone and computing alone. Their SSD is a
folder in RAM, which a preloaded library slows until a load takes a set multiple of a prefill.
"""

import mmap
import os
import statistics
import struct
import subprocess
import tempfile
import time
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from tests.e2e.test_heads import HEAD, PROMPT, THREE_CHUNKS
from tests.gpu.results import Skipped
from tests.gpu.servers import MAX_BATCH, serving, serving_vllm
from tests.gpu.steps import first_token, vllm_first_token
from tests.gpu.steps.first_token import SUFFIX_TOKENS, Size
from tests.gpu.steps.server import POOL_TOKENS, TIER_BYTES, VARIANTS, is_same
from tests.support import faults, models

# The time of a load over that of a prefill.
RATIOS = {"1/2": 0.5, "1": 1, "2": 2}
REAL_SIZE = Size(prefixes=(16384,), tier_gb=8)
REHEARSAL_SIZE = replace(first_token.REHEARSAL_SIZE, prefixes=(1024,), chunk_tokens=1024)
UNTIMED = 2  # reads, from which ucm learns the tier's speed
THROTTLE = models.ROOT / "benchmarks" / "support" / "throttle.cpp"


def cases(run):
    engines = {"sglang": first_token.serve_model, "vllm": vllm_first_token.serve_model}
    return {f"{name}-answer": partial(check_answer, run, name) for name in engines} | {
        name: partial(time_policies, run, name, serve) for name, serve in engines.items()
    }


def require(engine):
    if engine == "sglang" and not find_spec("sglang"):
        raise Skipped("sglang is not installed")


def check_answer(run, engine, case):
    require(engine)
    disk, model = Path(tempfile.mkdtemp(dir=run.ssd)), VARIANTS["gqa"].model(run)
    env = faults.environment(disk) | {"UCM_STAGE_TIMEOUT_MS": "auto"}
    options = {"tier_bytes": TIER_BYTES, "env": env, "ssd": disk}
    if engine == "sglang":
        started = serving(run, case, model, POOL_TOKENS, [], **options)
    else:
        started = serving_vllm(run, case, model, ["--max-num-seqs", MAX_BATCH], **options)
    with started as server:
        ids = models.prompt(PROMPT, seed=1)
        server.generate(ids)
        expected = server.generate(ids)
        server.clear("host")
        server.displace()  # The slots that the prompt gets must not hold its KV any more.
        files = {"FAULT": f"{disk}.fault", "MET": str(run.ssd / f"{engine}-met")}
        server.inject(THREE_CHUNKS, HEAD=HEAD, THEN="sound 0", **files)
        with faults.injected(disk, "stalled"):
            reply = server.generate(ids)
        assert reply.external_tokens == expected.device_tokens - HEAD, reply.details
        assert is_same(reply, expected), "wrong output from a computed head and a loaded tail"
    return f"{HEAD} tokens computed and {reply.external_tokens} loaded give the same output"


@contextmanager
def throttled(run):
    """A folder, the variables that slow reads from it, and the memory that holds their speed."""
    with tempfile.TemporaryDirectory(dir=run.ram) as top, Path(top, "speed").open("w+b") as file:
        library, folder = run.ssd / "throttle.so", Path(top, "ssd")
        compiler = [os.environ.get("CXX", "c++"), "-O2", "-shared", "-fPIC"]
        subprocess.run([*compiler, "-o", library, THROTTLE], check=True)
        folder.mkdir()
        file.truncate(16)
        with mmap.mmap(file.fileno(), 16) as speed:
            yield folder, {"LD_PRELOAD": library, "THROTTLED_DIR": top}, speed


def time_policies(run, engine, serve, case):
    require(engine)
    size = REHEARSAL_SIZE if run.is_rehearsal else REAL_SIZE
    [tokens] = size.prefixes
    with (
        throttled(run) as (folder, env, speed),
        serve(run, size, case, tier_bytes=size.tier_gb * 10**9, env=env, ssd=folder) as server,
    ):

        def first_token_ms(ids, *emptied):
            server.clear(*emptied)
            server.time_first_token(models.prompt(8))
            time.sleep(size.settle_s)
            reply, elapsed_s = server.time_first_token(ids)
            loaded_tokens.append(reply.external_tokens)
            return 1000 * elapsed_s

        def sample(untimed, ratio=0):
            bytes_per_s = ratio and stored_bytes / (ratio * statistics.median(computed_ms) / 1000)
            speed[:] = struct.pack("qq", int(bytes_per_s), 0)
            return [first_token_ms(ids, "host") for _ in range(untimed + size.repeats)][untimed:]

        ids, loaded_tokens = models.prompt(tokens + SUFFIX_TOKENS), []
        computed_ms = [first_token_ms(ids, "host", "disk") for _ in range(1 + size.repeats)][1:]
        first_token_ms(ids, "host")
        stored_bytes = server.log.wait("CacheLoad", tokens=tokens)[0]["bytes"]
        loaded_ms = {name: sample(0, ratio) for name, ratio in RATIOS.items()}
        assert set(loaded_tokens[1 + size.repeats :]) == {tokens}, "a load alone was not whole"

        server.reopen(UCM_STAGE_TIMEOUT_MS="auto")
        for _ in range(2):  # ucm has forgotten the speed of a prefill.
            first_token_ms(models.prompt(len(ids)), "host")
        for name, ratio in RATIOS.items():
            times_ms = {"computed": computed_ms, "loaded": loaded_ms[name]}
            times_ms["mixed"] = sample(UNTIMED, ratio)
            case.save(name, times_ms | {"loaded_tokens": loaded_tokens[-size.repeats :]})
    return f"{tokens:,} tokens"
