"""The `first-token` step under vLLM, beside its OffloadingConnector."""

import json
import uuid
from functools import partial
from pathlib import Path

from tests.gpu.plugins.vllm_copier import TIMED_VARIABLE
from tests.gpu.servers import MAX_BATCH, serving_vllm
from tests.gpu.steps.first_token import REHEARSAL_SIZE, Size, time_peer, time_ucm, write_model
from tests.support import models

PEER = "OffloadingConnector"


def cases(run):
    size = REHEARSAL_SIZE if run.is_rehearsal else Size()
    measures = {"ucm": measure_ucm, "offloading": measure_offloading}
    return {name: partial(measure, run, size) for name, measure in measures.items()}


def serve_model(run, size, case, flags=(), env=None, **options):
    flags = ["--load-format", "dummy", "--tokenizer", models.llama(), *flags]
    flags += ["--max-model-len", size.pool_tokens, "--max-num-seqs", MAX_BATCH]
    flags += ["--max-num-batched-tokens", size.chunk_tokens]
    env = {TIMED_VARIABLE: 1, **(env or {})}
    return serving_vllm(run, case, write_model(run, size), flags, env=env, **options)


def measure_ucm(run, size, case):
    with serve_model(run, size, case, tier_bytes=size.tier_gb * 10**9) as server:
        time_ucm(server, size, case)


def measure_offloading(run, size, case):
    config = {"kv_connector": PEER, "kv_role": "kv_both", "engine_id": uuid.uuid4().hex}
    config["kv_connector_extra_config"] = {"cpu_bytes_to_use": size.tier_gb * 10**9}
    flags = ["--kv-transfer-config", json.dumps(config)]
    plugins = ["offloading_on_cpu"] if run.is_rehearsal else []
    try:
        with serve_model(run, size, case, flags, plugins=plugins) as server:
            case.assert_path(PEER, PEER)
            time_peer(server, size, case, PEER)
    finally:
        for left_by_a_kill in Path("/dev/shm").glob(f"vllm_offload_{config['engine_id']}*"):
            left_by_a_kill.unlink()
