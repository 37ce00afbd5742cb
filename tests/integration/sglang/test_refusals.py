"""Options under which a hit could be wrong stop start-up, by name."""

from types import SimpleNamespace

import pytest
from sglang.srt.runtime_context import get_context

from tests.support import models
from ucm.integration.sglang import startup
from ucm.integration.sglang.length_limit import length_limit
from ucm.integration.sglang.pools.base import UnsupportedPool
from ucm.integration.sglang.refusals import option_problem


@pytest.mark.parametrize(
    ("field", "value"), [("kv_canary", "log"), ("enable_prefill_weight_versions", True)]
)
def test_state_by_slot_that_is_not_restored(field, value):
    assert option_problem(SimpleNamespace(kv_canary="none")) is None
    problem = option_problem(SimpleNamespace(**{field: value}))
    assert problem.startswith("--" + field.replace("_", "-"))


@pytest.mark.parametrize(
    ("rows", "options", "named"),
    [
        ("routed_experts", {"pp_size": 2}, "routed-experts together with --pp-size"),
        ("routed_experts", {"disaggregation_mode": "decode"}, "with --disaggregation-mode"),
        ("indexer_topk", {"speculative_algorithm": "EAGLE"}, "topk together with --specul"),
    ],
)
def test_captured_rows_that_this_process_lacks(rows, options, named):
    usual = {"pp_size": 1, "disaggregation_mode": "null", "speculative_algorithm": None}
    usual |= {"unified_cache_external_linker_config": None, "attn_dp_size": 1}
    usual |= {f"enable_return_{rows}": True}
    assert option_problem(SimpleNamespace(**usual)) is None
    assert named in option_problem(SimpleNamespace(**usual | options))


@pytest.mark.parametrize(
    ("components", "config", "named"),
    [
        (["FULL", "SWA"], None, "sliding windows or recurrent state. Set --context-length 512"),
        (["FULL"], {"load_mode": "prefetch"}, "with load_mode=prefetch"),
    ],
)
def test_long_rope_where_ucm_cannot_follow_the_tree(components, config, named):
    options = {"device": "cpu", "model_path": str(models.long_rope())}
    with (
        get_context().override_server_args(**options, unified_cache_external_linker_config=config),
        pytest.raises(UnsupportedPool, match=named),
    ):
        length_limit(get_context().server_args, components)


PREFETCH = {"unified_cache_external_linker_config": {"load_mode": "prefetch"}}


@pytest.mark.parametrize(
    ("model", "options", "named"),
    [
        (models.long_rope, PREFETCH, "with load_mode=prefetch"),
        (models.vision, {"model_impl": "transformers"}, "its Transformers backend"),
        (lambda: models.nemotron(pattern="M***"), {"pp_size": 2}, "of the kind 'mamba'"),
        (lambda: models.nemotron(pattern="MMM*"), {"pp_size": 2}, "of the kind 'kv'"),
        (models.long_rope, {}, None),
        (models.vision, {}, None),
        (models.nemotron, {"pp_size": 2}, None),
        (models.short_conv, {}, None),
        (models.gpt_oss, {"pp_size": 2}, None),
    ],
)
def test_a_model_is_refused_from_its_configuration_alone(model, options, named):
    with get_context().override_server_args(device="cpu", model_path=str(model()), **options):
        problem = startup._model_problem.__wrapped__(get_context().server_args)
    assert problem is None if named is None else named in problem
