"""Pages are named by what they hold, so ranks, TP sizes and hosts can share them."""

import pytest
from sglang.srt import runtime_context
from sglang.srt.configs.model_config import ModelConfig

from tests.integration.sglang.pools.families import Model, build, mha, place
from tests.integration.sglang.pools.rig import page_keys
from tests.support import models
from ucm.cache.base import Topology
from ucm.integration.sglang.pools.base import UnsupportedPool
from ucm.integration.sglang.pools.describe import running_topology

KEYS = page_keys(3)


def start_group(host, family, size, ranks=None, **at):
    return [host.start(build(family, place(r, size, ranks, **at))) for r in ranks or range(size)]


@pytest.mark.parametrize(("writers", "readers"), [(1, 8), (8, 1), (4, 2), (2, 4), (8, 4)])
@pytest.mark.parametrize(
    "family", ["gqa", "hnd", "mxfp8", "nvfp4", "fp4 mx", "window", "dsa", "minimax", "mla eagle"]
)
def test_any_tp_size_reads_what_another_stored(host, family, writers, readers):
    for rank in start_group(host, family, writers):
        rank.offload(KEYS)
    for rank in start_group(host, family, readers):
        assert rank.restore(KEYS) == []


def test_a_page_is_a_hit_only_for_ranks_whose_heads_are_there(host):
    halves = start_group(host, "gqa", 2)
    halves[0].offload(KEYS)
    assert [bool(r.boundaries(KEYS)) for r in start_group(host, "gqa", 4)] == [1, 1, 0, 0]
    assert host.start(build("gqa")).boundaries(KEYS) == []


def test_more_heads_than_a_page_has_parts(host):
    for rank in start_group(host, "gqa", 2, heads=96):
        rank.offload(KEYS)
    for rank in start_group(host, "gqa", 8, heads=96):
        assert rank.restore(KEYS) == []


def test_ranks_that_share_a_head_store_it_once(host):
    copied = [rank.offload(KEYS) for rank in start_group(host, "gqa", 8)]
    assert [bool(size) for size in copied] == [1, 0, 1, 0, 1, 0, 1, 0]


def test_ranks_are_not_assumed_to_share_a_draft_s_head(host):
    """The target's two heads say nothing about the draft's eight, of which each rank has one."""
    ranks = start_group(host, "gqa eagle", 8, heads=2)
    assert all(rank.offload(KEYS) for rank in ranks)
    assert [rank.restore(KEYS) for rank in ranks] == [[]] * 8


def test_a_draft_s_shared_heads_are_not_taken_for_another_tp_size_s(host):
    def start(size):
        places = [place(rank, size) for rank in range(size)]
        return [host.start(Model(at, mha(at), sidecars=[mha(at, heads=2)])) for at in places]

    for rank in start(4):
        rank.offload(KEYS)
    assert [rank.boundaries(KEYS) for rank in start(2)] == [[], []]


@pytest.mark.parametrize("family", ["mamba gqa", "mamba mla", "minimax nvfp4"])
def test_state_in_a_part_for_each_rank_is_read_only_at_its_own_tp_size(host, family):
    ranks = start_group(host, family, 4)
    for rank in ranks:
        rank.offload(KEYS)
    assert [rank.restore(KEYS) for rank in ranks] == [[]] * 4
    assert [rank.boundaries(KEYS) for rank in start_group(host, family, 2)] == [[], []]


@pytest.mark.parametrize("family", ["mla", "dsa", "deepseek v4"])
def test_replicated_kv_is_stored_once_and_read_from_ssd_once(new_host, family):
    def totals(size):
        host = new_host()
        ranks = start_group(host, family, size)
        copied = sum(rank.offload(KEYS) for rank in ranks)
        in_ram = ranks[0].store.stats()["host"].used_bytes
        host.empty_ram()
        stagings = [rank.store.stage(KEYS, rank.needs(KEYS), 30) for rank in ranks]
        for rank, staging in zip(ranks, stagings, strict=True):
            staging.wait()
            assert rank.restore(KEYS) == []
            staging.release()
        disk = [rank.store.stats()["disk"] for rank in ranks]
        written, read = sum(d.written_bytes for d in disk), sum(d.read_bytes for d in disk)
        return copied, in_ram, disk[0].used_bytes, written, read

    one_rank = totals(1)
    assert all(one_rank)
    assert totals(4) == one_rank


@pytest.mark.parametrize(
    ("family", "size"),
    [("gqa", 4), ("gqa", 8), ("mamba window", 4), ("mla mtp", 2), ("mla eagle", 2)],
)
def test_a_tp_group_across_two_hosts_with_a_store_each(new_host, family, size):
    hosts = [new_host(), new_host()]
    halves = [range(size // 2), range(size // 2, size)]
    groups = [start_group(h, family, size, half) for h, half in zip(hosts, halves, strict=True)]
    for rank in groups[0]:
        rank.offload(KEYS)
    assert groups[1][0].boundaries(KEYS) == []
    for rank in groups[1]:
        rank.offload(KEYS)

    for host, ranks in zip(hosts, groups, strict=True):
        assert [rank.restore(KEYS) for rank in ranks] == [[]] * len(ranks)
        host.empty_ram()
        for rank in ranks:
            rank.stage(KEYS)
            assert rank.restore(KEYS) == []


def test_a_host_keeps_room_for_its_own_heads_only(new_host):
    def used_bytes(ranks):
        group = start_group(new_host(), "gqa", 4, ranks)
        for rank in group:
            rank.offload(KEYS)
        return group[0].store.stats()["host"].used_bytes

    assert 2 * used_bytes(range(2, 4)) == used_bytes(range(4))


def test_both_halves_of_a_group_and_a_whole_model_can_use_one_store(host):
    """Two nodes may be containers on one machine, beside a server that has every head."""
    ranks = [*start_group(host, "gqa", 2, range(1)), *start_group(host, "gqa", 2, range(1, 2))]
    ranks.append(host.start(build("gqa")))
    for rank in ranks:
        rank.offload(KEYS)
    assert [rank.restore(KEYS) for rank in ranks] == [[]] * 3


def topology_of(tp_rank, attn_tp_size, **flags):
    config, flags = ModelConfig(str(models.llama())), {"device": "cuda", **flags}
    ranks = {"tp_rank": tp_rank, "attn_tp_rank": tp_rank % attn_tp_size}
    with (
        runtime_context.get_context().override_server_args(_model_config=config, **flags),
        runtime_context.get_parallel().override(**ranks),
    ):
        return running_topology()


@pytest.mark.parametrize(
    ("tp_rank", "flags", "expected"),
    [
        (5, {"tp_size": 8}, (5, 8, range(8))),
        (5, {"tp_size": 8, "nnodes": 2}, (5, 8, range(4, 8))),
        (5, {"tp_size": 8, "attn_dp_size": 4, "nnodes": 2}, (1, 2, range(2))),
        (6, {"tp_size": 8, "attn_dp_size": 2, "nnodes": 4}, (2, 4, range(2, 4))),
    ],
)
def test_a_rank_s_place_comes_from_sglang_s_attention_group(tp_rank, flags, expected):
    assert topology_of(tp_rank, expected[1], **flags) == Topology(*expected, 4, 4)


@pytest.mark.parametrize(
    ("flags", "part"),
    [({}, 0), ({"quantization_param_path": "scales.json"}, 1), ({"device": "cpu"}, 1)],
    ids=["repeated head", "scales for each rank", "padded heads"],
)
def test_neighbours_share_a_part_only_where_their_bytes_are_the_same(flags, part):
    at = topology_of(1, 8, tp_size=8, **flags)
    assert at.by_head(1, at.kv_heads).mine == range(part, part + 1)


def test_of_context_parallelism_only_that_for_decoding_is_allowed():
    assert topology_of(3, 4, tp_size=4, dcp_size=2) == Topology(3, 4, range(4), 4, 4, token_ranks=2)
    with pytest.raises(UnsupportedPool, match=r"context parallel.*--attn-cp-size"):
        topology_of(0, 1, tp_size=2, attn_cp_size=2)
