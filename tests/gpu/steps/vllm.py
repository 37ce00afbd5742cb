"""The `server` step under vLLM, with full CUDA graphs for decoding and async scheduling."""

import json
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from tests.gpu.plugins.copier import DELAYED, LATE, LATE_WITHOUT_WAIT, MODE_VARIABLE
from tests.gpu.plugins.vllm_copier import FULL_GRAPH
from tests.gpu.results import Skipped
from tests.gpu.servers import (
    MAX_BATCH,
    PAGE_SIZE,
    assert_loaded,
    plugin_source,
    running,
    wait_until_written,
    write_mode,
)
from tests.gpu.steps.server import (
    ENV,
    TIER_BYTES,
    VARIANTS,
    Variant,
    burst_size,
    is_same,
    restore_at_once,
)
from tests.support import models
from tests.support.vllm_server import VLLM, VllmServer
from ucm.store import StoreOptions, admin

# vLLM lengthens a hybrid's blocks until a recurrent state fits one. The prompt must exceed that.
PROMPT_TOKENS, NEW_TOKENS = 600, 8
HYBRID_MTP = Variant(partial(models.delta_net_with_mtp, dtype="bfloat16"), speculates=True)
SAY_DEFAULTS = """
config = engine.vllm_config
print("async:", config.scheduler_config.async_scheduling, flush=True)
print("extensible:", config.cache_config.enable_extensible_kv_cache, flush=True)
"""


class DefaultStart(VllmServer):
    """Leaves the pool's size to vLLM, whose default on a GPU is then the extensible KV cache.

    That makes the connector after the graphs are captured, on remapped memory.
    """

    def _argv(self):
        argv = super()._argv()
        position = argv.index("--num-gpu-blocks-override")
        return argv[:position] + argv[position + 2 :]


def cases(run):
    checks = {
        name: partial(check_variant, run, variant)
        for name, variant in (VARIANTS | {"hybrid-mtp": HYBRID_MTP}).items()
        if not (variant.speculates and run.is_rehearsal)  # vLLM cannot speculate on a CPU.
    }
    return checks | {"burst": partial(check_burst, run)}


@contextmanager
def serving(run, case, model, flags, tp=1):
    """A started server, and the options of its store."""
    if not Path(VLLM.python).exists():
        raise Skipped("vLLM is not installed; `make setup` does that")
    ram, ssd = (Path(tempfile.mkdtemp(dir=parent)) for parent in (run.ram, run.ssd))
    write_mode(run.ssd / "mode", "")
    env = {"UCM_HOST_PATH": ram, "UCM_HOST_SIZE": TIER_BYTES, MODE_VARIABLE: run.ssd / "mode"}
    env |= {"UCM_DISK_PATH": ssd, "UCM_DISK_SIZE": TIER_BYTES, **ENV}
    options = {"tp": tp, "page_size": PAGE_SIZE, "plugins": [plugin_source("vllm_copier")]}
    flags = [*flags, *run.vllm_flags]
    server = (VllmServer if run.is_rehearsal else DefaultStart)(model, flags, env=env, **options)
    with running(case, server):
        server.inject(SAY_DEFAULTS)
        assert "async: True" in server.log.text, "vLLM turned async scheduling off"
        is_extensible = "extensible: True" in server.log.text
        assert is_extensible != run.is_rehearsal, "vLLM turned its extensible KV cache off"
        yield server, StoreOptions(ram, TIER_BYTES, (ssd,), TIER_BYTES)


def check_burst(run, case):
    hits = burst_size(run)
    with serving(run, case, models.llama(), ["--max-num-seqs", hits]) as (server, _):
        return restore_at_once(server, hits)


def check_variant(run, variant, case):
    model, flags = variant.model(run), ["--max-num-seqs", MAX_BATCH, *variant.flags]
    if variant.speculates:
        method = "mtp" if variant is HYBRID_MTP else "draft_model"
        draft = {"method": method, "model": str(model), "num_speculative_tokens": 2}
        flags += ["--speculative-config", json.dumps(draft)]
    # The first token comes from the prefill, and a step that speculates may give three.
    decode_steps = (NEW_TOKENS - 1) // (3 if variant.speculates else 1)
    with serving(run, case, model, flags, variant.tp) as (server, store):
        check_restores(run, server, store, decode_steps * variant.tp)
    return "a late load is right with the wait and wrong without it"


def check_restores(run, server, store, graph_replays):
    ids = models.prompt(PROMPT_TOKENS, seed=1)
    assert server.generate(ids, NEW_TOKENS).cached_tokens == 0
    expected = server.generate(ids, NEW_TOKENS)
    assert expected.device_tokens, f"no device hit: {expected.details}"

    def restore(mode):
        server.flush()
        write_mode(run.ssd / "mode", mode)
        log = server.log.from_now()
        reply = server.generate(ids, NEW_TOKENS)
        assert reply.external_tokens == expected.device_tokens, reply.details
        assert (DELAYED in log.text) == bool(mode), "the plugin did not delay the load as told"
        return reply, log

    server.flush()
    wait_until_written(store)
    admin.clear(store, ["host"])
    for tier, mode in (("disk", ""), ("host", ""), ("host", LATE)):
        reply, log = restore(mode)
        assert is_same(reply, expected), f"wrong output from a {mode or 'plain'} {tier} load"
        assert_loaded(log, reply, tier, reply.external_tokens)
        in_graphs = log.text.count(FULL_GRAPH) >= graph_replays  # The CPU platform has none.
        assert in_graphs != run.is_rehearsal, "decoding ran without full CUDA graphs"

    # The control comes last, because it leaves wrong KV behind.
    reply, _ = restore(LATE_WITHOUT_WAIT)
    assert not is_same(reply, expected), "right output without the wait: nothing is proven"
