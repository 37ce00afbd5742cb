"""The `server` step under vLLM, with full CUDA graphs for decoding and async scheduling."""

import json
from functools import partial

from tests.gpu.plugins.copier import DELAYED, LATE, LATE_WITHOUT_WAIT
from tests.gpu.plugins.vllm_copier import FULL_GRAPH
from tests.gpu.servers import MAX_BATCH, assert_loaded, serving_vllm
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

# vLLM lengthens a hybrid's blocks until a recurrent state fits one. The prompt must exceed that.
PROMPT_TOKENS, NEW_TOKENS = 600, 8
HYBRID_MTP = Variant(partial(models.delta_net_with_mtp, dtype="bfloat16"), speculates=True)


def cases(run):
    checks = {
        name: partial(check_variant, run, variant)
        for name, variant in (VARIANTS | {"hybrid-mtp": HYBRID_MTP}).items()
        if not (variant.speculates and run.is_rehearsal)  # vLLM cannot speculate on a CPU.
    }
    return checks | {"burst": partial(check_burst, run)}


def check_burst(run, case):
    hits = burst_size(run)
    flags = ["--max-num-seqs", hits]
    with serving_vllm(run, case, models.llama(), flags, TIER_BYTES, ENV) as server:
        return restore_at_once(server, hits)


def check_variant(run, variant, case):
    model, flags = variant.model(run), ["--max-num-seqs", MAX_BATCH, *variant.flags]
    if variant.speculates:
        method = "mtp" if variant is HYBRID_MTP else "draft_model"
        draft = {"method": method, "model": str(model), "num_speculative_tokens": 2}
        flags += ["--speculative-config", json.dumps(draft)]
    # The first token comes from the prefill, and a step that speculates may give three.
    decode_steps = (NEW_TOKENS - 1) // (3 if variant.speculates else 1)
    with serving_vllm(run, case, model, flags, TIER_BYTES, ENV, tp=variant.tp) as server:
        check_restores(run, server, decode_steps * variant.tp)
    return "a late load is right with the wait and wrong without it"


def check_restores(run, server, graph_replays):
    ids = models.prompt(PROMPT_TOKENS, seed=1)
    assert server.generate(ids, NEW_TOKENS).cached_tokens == 0
    expected = server.generate(ids, NEW_TOKENS)
    assert expected.device_tokens, f"no device hit: {expected.details}"

    def restore(mode):
        server.flush()
        server.set_mode(mode)
        log = server.log.from_now()
        reply = server.generate(ids, NEW_TOKENS)
        assert reply.external_tokens == expected.device_tokens, reply.details
        assert (DELAYED in log.text) == bool(mode), "the plugin did not delay the load as told"
        return reply, log

    server.clear("host")
    for tier, mode in (("disk", ""), ("host", ""), ("host", LATE)):
        reply, log = restore(mode)
        assert is_same(reply, expected), f"wrong output from a {mode or 'plain'} {tier} load"
        assert_loaded(log, reply, tier, reply.external_tokens)
        in_graphs = log.text.count(FULL_GRAPH) >= graph_replays  # The CPU platform has none.
        assert in_graphs != run.is_rehearsal, "decoding ran without full CUDA graphs"

    # The control comes last, because it leaves wrong KV behind.
    reply, _ = restore(LATE_WITHOUT_WAIT)
    assert not is_same(reply, expected), "right output without the wait: nothing is proven"
