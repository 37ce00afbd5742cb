"""Every buffer of every family comes back, and nothing else is touched."""

import pytest

from tests.integration.sglang.pools.families import FAMILIES, build, recording_counter
from tests.integration.sglang.pools.rig import page_keys
from ucm.integration.sglang.pools import describe


@pytest.mark.parametrize("copy_path", ["native", "kernel"])
@pytest.mark.parametrize("family", FAMILIES)
def test_pages_are_restored_into_other_slots(host, family, copy_path):
    rank, keys = host.start(build(family), copy_path), page_keys(3)
    rank.offload(keys)
    assert rank.restore(keys) == []


@pytest.mark.parametrize("family", ["mxfp8", "dsa", "mamba window", "deepseek v4", "mla eagle"])
def test_pages_are_restored_from_ssd_after_a_restart(host, family):
    keys = page_keys(3)
    host.start(build(family)).offload(keys)
    host.empty_ram()
    host.stop()

    rank = host.start(build(family), "torch")
    assert rank.boundaries(keys) == []
    rank.stage(keys)
    assert rank.restore(keys) == []


def test_the_comparison_notices_a_buffer_that_is_left_out(host, monkeypatch):
    monkeypatch.setattr(describe, "_draft_regions", lambda *_: [])
    rank, keys = host.start(build("dsa mtp")), page_keys(2)
    rank.offload(keys)
    assert rank.restore(keys) == [
        "draft 0 kv kv_buffer 0",
        "draft 0 kv index_k_with_scale_buffer 0",
    ]


def layers_by_address(pools):
    buffers = (buffer for pool in pools.pools for buffer in pool.layout.buffers)
    return {buffer.view.data_ptr(): buffer.layer for buffer in buffers}


KEYS, VALUES, INDEX = "get_key_buffer", "get_value_buffer", "get_index_k_with_scale_buffer"


@pytest.mark.parametrize(
    ("family", "accessors", "layer_ids"),
    [
        ("gqa", [KEYS, VALUES], [0, 1, 2]),
        ("mxfp8", [KEYS, VALUES], [0, 1, 2]),
        ("mla", [KEYS], [0, 1, 2]),
        ("dsa", [KEYS, INDEX], [0, 1, 2]),
        ("window", [KEYS, VALUES], [0, 1, 2, 3, 4]),
        ("mamba gqa", [KEYS, VALUES], [1, 3]),
        ("mamba dsa", [KEYS, INDEX], [1, 3]),
        ("minimax", [KEYS, VALUES], [0, 1, 2, 3]),
        ("minimax", ["get_index_k_buffer"], [1, 2, 3]),
        ("deepseek v4", ["get_extra_key_buffer", INDEX], [1, 3]),
    ],
)
def test_a_buffer_arrives_in_the_layer_that_sglang_waits_for(family, accessors, layer_ids):
    model = build(family)
    layers = layers_by_address(model.describe())
    for accessor in accessors:
        for layer_id in layer_ids:
            model.kv.pool.register_layer_transfer_counter(counter := recording_counter())
            tensor = getattr(model.kv.pool, accessor)(layer_id)
            assert set(counter.waits) == {layers[tensor.data_ptr()]}


@pytest.mark.parametrize("family", ["mxfp8", "mamba side states", "mamba mtp", "gqa eagle"])
def test_buffers_whose_readers_do_not_wait_arrive_first(family):
    model = build(family)
    layers = layers_by_address(model.describe())
    unguarded = [p for p in model.pieces if any(w in p.name for w in ("scale", "state", "draft"))]
    assert {layers[piece.tensor.data_ptr()] for piece in unguarded} == {0}


def test_a_trailing_recurrent_layer_counts_as_a_transfer_layer():
    assert build("mamba gqa").describe().num_layers == 5


def test_sglang_is_told_which_state_is_restored():
    assert set(build("mamba window").describe().linker_pools) == {"kv", "swa", "mamba"}
    assert set(build("mla eagle").describe().linker_pools) == {"kv"}
