"""A real SGLang server gives the same answer from restored pages, however late they arrive.

A prefix from SSD or RAM must give the output of a hit in the GPU cache. The load is then held back
on its stream for about a second. The output must still be right, and must be wrong once the forward
pass no longer waits for the load.
"""

import math
from dataclasses import dataclass
from functools import partial

import torch

from tests.gpu.plugins.copier import DELAYED, LATE, LATE_WITHOUT_WAIT
from tests.gpu.results import Skipped
from tests.gpu.servers import assert_decodes_in_graphs, assert_loaded, ran_in_graphs, serving
from tests.support import models

POOL_TOKENS, PROMPT_TOKENS, HIT_TOKENS = 1024, 200, 192
TIER_BYTES = 512 << 20
# A device hit and a restored one compute the same tokens in the same batch shape. A burst does not.
TOLERANCE, BURST_TOLERANCE = 1e-2, 0.1
# Streams that share a hardware queue can wait for each other, and that would hide a missing wait.
ENV = {"CUDA_DEVICE_MAX_CONNECTIONS": 32}


@dataclass(frozen=True)
class Variant:
    """`flags` are those that both engines spell alike."""

    family: object
    flags: tuple = ()
    tp: int = 1
    speculates: bool = False

    def model(self, run):
        if run.is_rehearsal:
            return self.family()
        if torch.cuda.device_count() < self.tp:
            raise Skipped(f"it needs {self.tp} GPUs")
        # SGLang keeps a convolution's state in bfloat16, and some MLA kernels take nothing else.
        return self.family() if self.speculates else self.family(dtype="bfloat16")


VARIANTS = {
    "gqa": Variant(models.llama),
    "mla": Variant(models.mla),
    "hybrid": Variant(models.mamba),
    "tp2": Variant(models.llama, tp=2),
    "window": Variant(models.sliding_window),
    "fp8": Variant(models.llama, ("--kv-cache-dtype", "fp8_e4m3")),
    "speculation": Variant(models.llama_drafting_for_itself, speculates=True),
}


def cases(run):
    checks = {name: partial(check_variant, run, variant) for name, variant in VARIANTS.items()}
    return checks | {"burst": partial(check_burst, run)}


def check_variant(run, variant, case):
    flags = ["--decode-log-interval", 1, *variant.flags]
    # On a GPU every server spawns its processes. A rehearsal tries that once, and forks the rest.
    options = {"tp": variant.tp, "start_by": "python" if variant is VARIANTS["gqa"] else "fork"}
    model = variant.model(run)
    with serving(run, case, model, POOL_TOKENS, flags, TIER_BYTES, ENV, **options) as server:
        ids = models.prompt(PROMPT_TOKENS, seed=1)
        assert server.generate(ids).cached_tokens == 0
        expected = server.generate(ids)
        assert expected.device_tokens == HIT_TOKENS, f"no device hit: {expected.details}"

        # The GPU must see what the SSD wrote into registered memory, also after a clear.
        server.clear("host")
        reply = server.generate(ids)
        assert_loaded(server.log, reply, "disk", HIT_TOKENS)
        assert is_same(reply, expected), "wrong output from the SSD"

        for mode in ("", LATE):
            reply, log = restore(server, ids, mode)
            assert is_same(reply, expected), f"wrong output from a {mode or 'plain'} load"
            assert_loaded(log, reply, "host", HIT_TOKENS)
            assert_decodes_in_graphs(run, log)
        prefill = "in a graph" if ran_in_graphs(log, "Prefill") else "without a graph"

        # The control comes last, because it leaves wrong KV behind.
        reply, _ = restore(server, ids, LATE_WITHOUT_WAIT)
        assert not is_same(reply, expected), "right output without the wait: nothing is proven"
    return f"a late load is right with the wait and wrong without it; prefill ran {prefill}"


def restore(server, ids, mode):
    """The reply to `ids` from RAM, and the log of that request."""
    server.displace()
    server.set_mode(mode)
    log = server.log.from_now()
    reply = server.generate(ids)
    server.set_mode("")
    assert (reply.device_tokens, reply.external_tokens) == (0, HIT_TOKENS), reply.details
    assert (DELAYED in log.text) == bool(mode), "the plugin did not delay the load as it was told"
    return reply, log


def is_same(reply, expected):
    return reply.output_ids == expected.output_ids and are_close(reply, expected, TOLERANCE)


def are_close(reply, expected, tolerance):
    """SGLang reports a NaN, which wrong KV can cause, as None."""
    return all(
        ours is not None and math.isclose(ours, theirs, abs_tol=tolerance)
        for ours, theirs in zip(reply.logprobs, expected.logprobs, strict=True)
    )


def burst_size(run):
    return 8 if run.is_rehearsal else 64


def check_burst(run, case):
    hits = burst_size(run)
    flags, pool_tokens = ["--max-running-requests", hits], 2 * hits * PROMPT_TOKENS
    with serving(run, case, models.llama(), pool_tokens, flags, TIER_BYTES, ENV) as server:
        return restore_at_once(server, hits)


def restore_at_once(server, hits):
    """Only the first token's probability is compared, since rounding may flip a close choice."""
    prompts = [models.prompt(PROMPT_TOKENS, seed) for seed in range(hits)]
    computed = server.generate_many(prompts, 1)
    server.flush()
    # In another order, so that few prompts get back the slots that still hold their KV.
    for reply, expected in zip(server.generate_many(prompts[::-1], 1), computed[::-1], strict=True):
        assert reply.external_tokens == HIT_TOKENS, f"a miss in the burst: {reply.details}"
        assert are_close(reply, expected, BURST_TOLERANCE), "wrong output in the burst"
    return f"{hits} hits at once"
