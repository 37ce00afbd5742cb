"""Every layout that vLLM uses on a GPU is restored byte for byte.

It needs vLLM's environment, in which test_checks.py runs it.
"""

import dataclasses
import re

import pytest
import torch
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheLayout,
    KVQuantMode,
    MambaSpec,
    MLAAttentionSpec,
)

from tests.integration.vllm.rig import Engine
from tests.support.server import Folders
from ucm.config import read_settings
from ucm.store import admin

FP8 = KVQuantMode.FP8_PER_TENSOR
TOKENS = list(range(3, 203))
LAYOUTS = [layout.name for layout in KVCacheLayout]
FULL, WINDOW = managers.FullAttentionManager, managers.SlidingWindowManager


@pytest.fixture
def settings():
    with Folders(disk_size=0) as folders:
        yield read_settings(environ=folders.env)


def heads(count=4, block_size=16, **more):
    shape = {"head_size": 16, "dtype": torch.bfloat16} | more
    return AttentionSpec(block_size=block_size, num_kv_heads=count, **shape)


def latent(width, **more):
    shape = {"block_size": 64, "dtype": torch.uint8, "max_tp_shards": 1} | more
    return MLAAttentionSpec(num_kv_heads=1, head_size=width, **shape)


def group(prefix, spec, manager=FULL, **params):
    return {f"{prefix}.{layer}": manager.layer_config(spec, **params) for layer in range(2)}


def round_trip(groups, settings, **options):
    with Engine(groups, settings, **options) as engine:
        engine.compute(TOKENS)
        return engine.restore(TOKENS)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_tp_size_reads_what_another_wrote(layout, settings):
    with Engine([group("kv", heads(2))], settings, layout, tp=2) as writer:
        writer.compute(TOKENS)
    for tp in (1, 4):
        with Engine([group("kv", heads(4 // tp))], settings, layout, tp=tp) as reader:
            assert reader.restore(TOKENS) == 192


def test_a_head_that_two_ranks_repeat_is_stored_once(settings):
    with Engine([group("kv", heads(1))], settings, tp=4, heads=2) as writer:
        writer.compute(TOKENS)
    with Engine([group("kv", heads(2))], settings, heads=2) as reader:
        assert reader.restore(TOKENS) == 192


@pytest.mark.parametrize("layout", ["LBNHC", "LBHNC"])
@pytest.mark.parametrize(
    ("spec", "options"),
    [
        (heads(block_size=64), {"kernel_block": 16}),
        (heads(page_size_padded=5120), {}),
        (heads(128, head_size=8), {"heads": 128}),
        (heads(head_size_v=8), {}),
        (heads(dtype=torch.uint8, kv_quant_mode=KVQuantMode.FP8_PER_TENSOR), {}),
        (heads(2, num_head_slots=4, state_content_bytes=18, dtype=torch.uint8), {"tp": 2}),
    ],
    ids=["split blocks", "padded", "128 heads", "narrow values", "fp8", "packed by rank"],
)
def test_shapes_of_attention(spec, options, layout, settings):
    assert round_trip([group("kv", spec)], settings, layout=layout, **options) == 192


@pytest.mark.parametrize(
    ("spec", "numbers"),
    [
        (heads(), (torch.bfloat16, 16, 2)),
        (heads(head_size_v=8), (torch.bfloat16, 24, 1)),
        (heads(dtype=torch.uint8, kv_quant_mode=FP8), (torch.float8_e4m3fn, 16, 2)),
        (latent(576, kv_quant_mode=FP8), (torch.float8_e4m3fn, 576, 1)),
        (latent(576, kv_quant_mode=FP8, state_content_bytes=656), None),
        (latent(584, kv_quant_mode=FP8), None),
        (latent(132), None),
    ],
)
def test_a_recheck_reads_as_numbers_only_what_is_not_packed(spec, numbers, settings):
    with Engine([group("kv", spec)], settings) as engine:
        [pool] = engine.ranks[0].worker._pools.values()
        assert pool.numbers == [numbers] * 2


@pytest.mark.parametrize("layout", ["LBNHC", "BLHNC", "BLNHC"])
def test_sparse_mla_with_its_indexer_at_any_tp_size(layout, settings):
    layers = group("mla", latent(576, state_content_bytes=656)) | group("indexer", latent(132))
    with Engine([layers], settings, layout, tp=2) as writer:
        writer.compute(TOKENS)
    with Engine([layers], settings, layout) as reader:
        assert reader.restore(TOKENS) == 192


@pytest.mark.parametrize("layout", ["LBNHC", "LBHNC", "BLHNC"])
@pytest.mark.parametrize("window", [17, 40, 65, 300])
def test_windows_overlaid_on_full_attention(window, layout, settings):
    groups = [group("full", heads(2)), group("window", heads(2), WINDOW, sliding_window=window)]
    assert round_trip(groups, settings, layout=layout, tp=2) == 192


@pytest.mark.parametrize("window", [9, 40, 100])
@pytest.mark.parametrize("small", ["full", "window"])
def test_groups_with_different_block_sizes(small, window, settings):
    full, sliding = heads(block_size=64), heads(block_size=16, head_size=64)
    full, sliding = (sliding, full) if small == "full" else (full, sliding)
    groups = [group("full", full), group("window", sliding, WINDOW, sliding_window=window)]
    assert round_trip(groups, settings) == 192


def test_compressed_mla_beside_a_window(settings):
    compressed = latent(584, tokens_per_state=4, alignment=576)
    window = dataclasses.replace(latent(584, block_size=16), alignment=576)
    groups = [group("mla", compressed), group("window", window, WINDOW, sliding_window=32)]
    assert round_trip(groups, settings, layout="BLHNC", tp=2) == 192


def small_blocks():
    """Like DeepSeek-V4: pages of 64 tokens, and windows in blocks of 4 and of 16."""
    tiny, small = heads(2, block_size=4, head_size=256), heads(2, head_size=64)
    return [
        group("full", heads(2, block_size=64)),
        group("tiny", tiny, WINDOW, sliding_window=32),
        group("small", small, WINDOW, sliding_window=96),
    ]


def pools_of(engine):
    return [table.format.pool for table in engine.ranks[0].worker.handshake.tables]


@pytest.mark.parametrize("layout", ["LBNHC", "BLHNC"])
def test_a_groups_small_blocks_are_copied_together_and_pass_the_audit(layout, settings):
    audited = settings.model_copy(update={"audit_rate": 1.0})
    with Engine(small_blocks(), audited, layout, tp=2) as engine:
        launches = engine.ranks[0].gpu.launches
        launches.clear()
        engine.compute(TOKENS)
        assert engine.restore(TOKENS) == 192
        kernels = [name for name, _ in launches]
        assert (len(pools_of(engine)), kernels.count("gather"), kernels.count("scatter")) == (
            13,
            3,
            3,
        )


@pytest.mark.parametrize(
    ("groups", "pools", "shapes"),
    [
        ([group("kv", heads())], ["kv"], "d184b8326f8863097187b21297407100"),
        (
            [
                group("full", heads(2, block_size=32)),
                group("window", heads(2, head_size=32), WINDOW, sliding_window=64),
            ],
            ["kv0", "window1.0", "window1.1"],
            "9568ad9a95800133ad5e17a7128d78dd",
        ),
        (
            small_blocks(),
            ["kv0", *(f"window1.{n}" for n in range(8, 16)), *(f"window2.{n}" for n in range(4))],
            "11bc61ea17d1749c2e9a66adfd794028",
        ),
    ],
    ids=["plain", "two blocks a page", "small blocks"],
)
def test_pages_have_the_names_that_release_0_2_gave(groups, pools, shapes, settings):
    with Engine(groups, settings) as engine:
        assert pools_of(engine) == pools
        assert engine.ranks[0].worker.handshake.ingredients["shapes"] == shapes
        engine.compute(TOKENS)
        assert engine.restore(TOKENS) == 192


@pytest.mark.parametrize("after_a_reboot", [False, True])
def test_heads_that_release_0_2_stored_for_each_rank_go_on_hitting(after_a_reboot):
    """It did not know that ranks repeat the heads of a draft, or of MiniMax-M3's sparse layers."""

    def engine(heads_known):
        return Engine([group("kv", heads(1))], settings, tp=4, heads=heads_known, heads_in_0_2=0)

    def parts(engine):
        return engine.ranks[0].worker.handshake.tables[0].format.parts

    with Folders() as folders:
        settings = read_settings(environ=folders.env | {"UCM_STAGE_TIMEOUT_MS": "60000"})
        with engine(2) as fresh:
            assert parts(fresh) == 2
        with engine(4) as released:
            released.compute(TOKENS)
        if after_a_reboot:
            folders.lose_host_tier()
        with engine(2) as upgraded:
            upgraded.heads = 4
            assert (parts(upgraded), upgraded.restore(TOKENS)) == (4, 192)
        admin.clear(settings.store_options(to_inspect=True))
        with engine(2) as cleared:
            assert parts(cleared) == 2


def state_groups(**params):
    shapes = {"shapes": ((3, 24), (2, 8, 16)), "dtypes": (torch.bfloat16, torch.float32)}
    state = MambaSpec(block_size=16, page_size_padded=heads(2).page_size_bytes, **shapes)
    return [group("full", heads(2)), group("state", state, managers.MambaManager, **params)]


@pytest.mark.parametrize("layout", ["LBNHC", "LBHNC", "BLHNC"])
def test_recurrent_state_hits_only_where_it_was_kept(layout, settings):
    with Engine(state_groups(enable_prefix_caching=True), settings, layout, tp=2) as engine:
        engine.compute(TOKENS)
        assert engine.restore(TOKENS) == 192
        assert engine.restore(TOKENS[:150]) == 0


@pytest.mark.parametrize(
    ("groups", "way_out"),
    [
        (state_groups(), "--enable-prefix-caching"),
        (
            [group("kv", heads(), managers.RSWAManager, rswa_window=64)],
            "RSWAManager. Serve this model without ucm",
        ),
    ],
    ids=["state without prefix caching", "unknown manager"],
)
def test_what_cannot_be_restored_stops_start_up(groups, way_out, settings):
    assert re.search(way_out, Engine(groups, settings).ranks[0].worker.handshake.refusal)
