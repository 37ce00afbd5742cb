"""State that ucm would restore only in part stops start-up, by name."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

from tests.integration.sglang.pools import families
from tests.integration.sglang.pools.families import FAMILIES, Model, build, mha, mla, place
from ucm.integration.sglang.pools.base import UnsupportedPool


def refusal(model):
    with pytest.raises(UnsupportedPool) as caught:
        model.describe()
    assert str(caught.value).endswith("this model without ucm.")
    return str(caught.value)


def disguise(pool):
    """Make `pool` an instance of a subclass that ucm has never seen."""
    pool.__class__ = type("NextYearsPool", (type(pool),), {"__module__": type(pool).__module__})


@pytest.mark.parametrize(
    ("family", "find"),
    [
        ("gqa", lambda model: model.kv.pool),
        ("dsa", lambda model: model.kv.pool),
        ("dsa", lambda model: model.kv.pool.index_key_cache),
        ("window", lambda model: model.kv.pool.swa_kv_pool),
        ("minimax", lambda model: model.kv.pool.main_pool),
        ("minimax", lambda model: model.kv.pool.index_k_pool),
        ("mamba mla", lambda model: model.kv.pool.full_kv_pool),
        ("mamba gqa", lambda model: model.state.pool.mamba_pool),
        ("mamba side states", lambda model: model.state.pool.ngram_pool),
        ("deepseek v4", lambda model: model.kv.pool),
        ("deepseek v4 mtp", lambda model: model.mtp[0].pool),
        ("mla mtp", lambda model: model.mtp[1].pool),
        ("gqa eagle", lambda model: model.sidecars[0].pool),
        ("mamba mtp", lambda model: model.draft_states[0].pool.mamba_pool),
    ],
)
def test_an_unknown_pool_is_named_wherever_it_sits(family, find):
    model = build(family)
    disguise(find(model))
    assert "NextYearsPool" in refusal(model)


def test_an_unknown_quantization_is_refused_with_the_flag_to_change():
    model = build("fp4 mx")
    model.kv.pool.quant_method.name = "fp3"
    assert "FP4MXBlock16KVCacheMethod. Choose another --kv-cache-dtype" in refusal(model)


@pytest.mark.parametrize("family", ["gqa", "dsa", "window", "mamba gqa"])
@pytest.mark.parametrize("per", ["token", "page", "layer and token"])
def test_a_buffer_that_a_known_pool_has_gained_is_refused(family, per):
    model = build(family)
    pages = families.PAGES + 1
    model.kv.pool.gate_buffer = {
        "token": [torch.zeros(pages * model.page_size, 2)],
        "page": {0: torch.zeros(pages)},
        "layer and token": torch.zeros(3, pages * model.page_size, dtype=torch.uint8),
    }[per]
    assert f"{type(model.kv.pool).__name__}.gate_buffer" in refusal(model)


def test_a_deepseek_v4_buffer_that_sglang_s_list_misses_is_refused():
    model = build("deepseek v4")
    inner = model.kv.pool.c128_kv_pool
    inner.gate_buffer = [torch.zeros_like(inner.kv_buffer[0])]
    assert "DeepSeekV4SingleKVPool.gate_buffer" in refusal(model)


def test_a_field_that_recurrent_state_has_gained_is_refused():
    model = build("mamba gqa")
    pool = model.state.pool.mamba_pool
    old = pool.mamba_cache
    gained = [("momentum", torch.Tensor)]
    wider = dataclasses.make_dataclass(
        "State", gained, bases=(type(old),), frozen=True, kw_only=True
    )
    pool.mamba_cache = wider(conv=old.conv, temporal=old.temporal, momentum=old.temporal.clone())
    assert "MambaPool.momentum" in refusal(model)


def test_int8_checkpoints_are_refused():
    model = build("mamba gqa")
    model.state.pool.mamba_ckpt_pool = SimpleNamespace()
    assert "--enable-int8-mamba-checkpoint" in refusal(model)


def test_a_draft_with_another_page_size_is_refused():
    at = place()
    assert "pages of 8 tokens" in refusal(Model(at, mla(), sidecars=[mha(at, page=8)]))


def test_a_deepseek_v4_draft_that_sglang_cannot_place_is_refused():
    at = place()
    model = Model(at, families.deepseek_v4([4]), sidecars=[mha(at, page=256)])
    assert "draft" in refusal(model)


def test_a_window_that_the_tree_does_not_track_is_refused():
    model = build("window")
    model.components.remove(ComponentType.SWA)
    assert "'swa' state is not in the prefix tree" in refusal(model)


def test_an_unknown_tree_component_is_refused():
    model = build("gqa")
    model.components.add(ComponentType.C128)
    assert "C128" in refusal(model)


def test_families_whose_bytes_differ_never_share_a_namespace():
    at = place()
    models = {name: build(name) for name in FAMILIES}
    del models["mamba envelope"]  # Only its strides differ from the plain state's.
    models["e5m2"] = Model(at, mha(at, dtype=torch.float8_e5m2))
    models["calibrated"] = Model(at, families.fp4(at, "nvfp4", global_scale=0.5))
    models["float16"] = Model(at, mha(at, dtype=torch.float16))
    assert len({repr(model.describe().ingredients) for model in models.values()}) == len(models)
