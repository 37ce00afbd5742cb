"""Real servers share pages between TP sizes, and a TP group may span hosts."""

import pytest

from tests.support import models
from tests.support.hits import leave_on_ssd_only
from tests.support.restores import assert_same_answer, displace
from tests.support.server import free_port, start_all

TOKENS, RESTORED = 200, 192


# With more ranks than KV heads, SGLang repeats a head on GPUs and pads the model on a CPU.
AS_ON_A_GPU = """
def register():
    from sglang.srt.model_executor import model_runner
    from ucm.integration.sglang.pools import describe

    model_runner.adjust_config_with_unaligned_cpu_tp = lambda config, *_: config
    describe._spare_ranks_repeat_a_head = lambda: True
"""


def test_pages_stored_at_tp_1_hit_at_tp_2_and_the_reverse(tp1, tp2):
    tp2.reopen(folders=tp1.folders)
    assert_each_hits_the_other_s_pages(tp1, tp2)


@pytest.mark.long
def test_so_do_pages_of_a_latent_that_no_rank_splits(mla, new_server):
    assert_each_hits_the_other_s_pages(mla, new_server(mla.model, tp=2, folders=mla.folders))


@pytest.mark.long
@pytest.mark.parametrize("family", ["one_kv_head", "sliding_window"])
def test_so_do_pages_of_other_families(new_server, folders, family):
    if family == "one_kv_head":
        options = {"model": models.llama(num_key_value_heads=1), "plugins": [AS_ON_A_GPU]}
    else:
        options = {"model": getattr(models, family)()}
    one, two = (new_server(tp=tp, folders=folders, start=False, **options) for tp in (1, 2))
    start_all(one, two)
    assert_each_hits_the_other_s_pages(one, two)


def assert_each_hits_the_other_s_pages(one, two):
    for seed, (writer, reader) in enumerate([(one, two), (two, one)]):
        ids = models.prompt(TOKENS, seed)
        cold = writer.generate(ids)
        assert cold.cached_tokens == 0
        writer.flush()
        assert_same_answer(reader, reader.generate(ids), cold, host_tokens=RESTORED)


@pytest.mark.long
def test_recurrent_state_of_another_tp_size_is_recomputed(mamba, new_server):
    one, two = new_server(mamba.model, folders=mamba.folders), mamba
    ids = models.prompt(TOKENS, seed=1)
    cold = one.generate(ids)
    one.flush()
    other = two.generate(ids)
    assert (other.cached_tokens, other.output_ids) == (0, cold.output_ids)


def two_nodes(new_server, model):
    """One TP group of two ranks, each with a store of its own. The first node takes requests."""
    flags = ["--nnodes", 2, "--dist-init-addr", f"127.0.0.1:{free_port()}"]
    nodes = [new_server(model, [*flags, "--node-rank", n], tp=2, start=False) for n in range(2)]
    for node in nodes:
        node.launch()
    nodes[0].wait_ready()
    return nodes


@pytest.mark.parametrize("family", ["llama", pytest.param("mla_with_mtp", marks=pytest.mark.long)])
def test_a_tp_group_across_two_hosts_with_a_store_each(new_server, family):
    first, second = nodes = two_nodes(new_server, getattr(models, family)())
    ids = models.prompt(TOKENS, seed=1)
    cold = first.generate(ids)

    def restore(*tiers):
        reply = first.generate(ids)
        first.flush()
        return [
            assert_same_answer(node, reply, cold, ranks=1, **{f"{tier}_tokens": RESTORED})[0]
            for node, tier in zip(nodes, tiers, strict=True)
        ]

    displace(first)
    loads = restore("host", "host")
    assert [load["bytes"] for load in loads] == [RESTORED * token_bytes(first.model)] * 2

    leave_on_ssd_only(second)
    displace(first)
    restore("host", "disk")


def token_bytes(model):
    """Of one rank of two: half the heads, or the whole latent of the target and of its draft."""
    config = model.config
    layers = config["num_hidden_layers"] + config.get("num_nextn_predict_layers", 0)
    if "kv_lora_rank" in config:
        width = config["kv_lora_rank"] + config["qk_rope_head_dim"]
    else:
        width = config["num_key_value_heads"] * config["head_dim"]
    return layers * width * {"float32": 4, "float16": 2}[config["dtype"]]
