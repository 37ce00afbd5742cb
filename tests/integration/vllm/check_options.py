"""vLLM's real configuration against ucm's refusals and namespace. See check_layouts.py."""

import copy
import os

import pytest
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.request import Request

from tests.integration.vllm.check_layouts import settings as settings
from ucm.integration.plugin import Refusal
from ucm.integration.vllm import compat, identity, refusals, siblings


def configured(model="LONG_ROPE_MODEL", **options):
    """As a script would select ucm, without the switch."""
    transfer = KVTransferConfig(
        kv_connector=siblings.CONNECTOR,
        kv_connector_module_path=siblings.CONNECTOR_MODULE,
        kv_role="kv_both",
    )
    model = os.environ[model]
    arguments = EngineArgs(model, enforce_eager=True, kv_transfer_config=transfer, **options)
    return arguments.create_engine_config()


@pytest.fixture(scope="module")
def config():
    return configured(max_model_len=1024)  # which needs the long table


def test_no_page_is_shared_between_the_tables_of_longrope(config, settings):
    def rope(config):
        return identity.Identity(config, settings, None, {}).namespace.ingredients["rope"]

    short = config.model_config.hf_config.original_max_position_embeddings
    fitted = configured(max_model_len=-1)
    as_loaded = rope(fitted)
    fitted.model_config.max_model_len = short // 2  # as vLLM does if its pool is small
    assert rope(fitted) == as_loaded != rope(config) != rope(configured(max_model_len=short))


def test_dynamic_scaling_is_refused_only_where_it_changes_the_table():
    def checked(max_model_len):
        rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
        config = configured(
            hf_overrides={"max_position_embeddings": 512}, model_impl="transformers"
        )
        config.model_config.hf_text_config.rope_parameters = rope
        config.model_config.max_model_len = max_model_len
        return refusals.checked_settings(config)

    checked(511)
    with pytest.raises(Refusal, match="Pass --max-model-len 511"):
        checked(1024)


@pytest.mark.parametrize("is_allowed", [False, True])
def test_clients_may_send_embeddings_only_if_the_operator_says_so(is_allowed):
    config = configured("VISION_MODEL", enable_mm_embeds=is_allowed)
    derived = config.with_hf_config(config.model_config.hf_config)
    for each in (config, derived):
        media = each.model_config.multimodal_config
        assert (media.enable_mm_embeds, media.allow_missing_mm_embeddings) == (is_allowed, False)
        assert each.kv_transfer_config.is_kv_consumer


def test_expandable_segments_are_allowed_for_ucm_but_for_no_other_connector(monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    assert configured().kv_transfer_config.kv_connector == siblings.CONNECTOR
    other = KVTransferConfig(kv_connector="OffloadingConnector", kv_role="kv_both")
    with pytest.raises(ValueError, match="incompatible with PYTORCH_CUDA_ALLOC_CONF"):
        EngineArgs(os.environ["LONG_ROPE_MODEL"], kv_transfer_config=other).create_engine_config()


NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_producer", "kv_buffer_device": "cpu"}
UCM = {"kv_connector": "UCMConnector", "kv_connector_extra_config": {"namespace": "mine"}}


def beside(fields, model="LONG_ROPE_MODEL"):
    transfer = KVTransferConfig(**fields)
    arguments = EngineArgs(os.environ[model], enforce_eager=True, kv_transfer_config=transfer)
    return arguments.create_engine_config()


def several(*connectors):
    extra = {"connectors": list(connectors)}
    return {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": extra,
    }


@pytest.mark.parametrize("fields", [NIXL, several(NIXL), several(UCM, NIXL)])
def test_ucm_joins_another_connector_last_and_leaves_it_as_it_is(fields, monkeypatch):
    monkeypatch.setenv("ENABLE_UCM_PATCH", "1")
    if compat.BEFORE_0_35:
        with pytest.raises(Refusal, match=r"install vLLM 0\.35 or newer"):
            beside(fields)
        return
    config = beside(fields | {"engine_id": "first"}, "VISION_MODEL")
    outer = config.kv_transfer_config
    nixl, ucm = outer.kv_connector_extra_config["connectors"]
    assert NIXL.items() <= nixl.items() and ucm["kv_connector"] == siblings.CONNECTOR
    assert (outer.engine_id, outer.kv_role) == ("first", fields["kv_role"])
    assert siblings.with_ucm(outer) == outer
    # A prefill server takes no embeddings from clients, as without ucm.
    assert not config.model_config.multimodal_config.allow_missing_mm_embeddings
    settings = refusals.checked_settings(siblings.own_config(config))
    assert settings.namespace == ("mine" if fields == several(UCM, NIXL) else "")


def test_a_connector_that_makes_up_kv_is_refused():
    made_up = {"kv_connector": "DecodeBenchConnector", "kv_role": "kv_both"}
    with pytest.raises(Refusal, match="makes up KV"):
        beside(several(made_up, UCM))


def test_a_prompt_whose_image_only_the_prefill_server_saw_is_not_cached(config, settings):
    def is_cached(delta):
        params = SamplingParams(extra_args={"kv_transfer_params": {"mrope_position_delta": delta}})
        request = Request("r", [1] * 40, params, None)
        return identity.Identity(config, settings, None, {}).named_tokens(request) is None

    assert is_cached(0) and not is_cached(-12)


def test_every_option_in_the_namespace_is_one_that_vllm_has(config):
    """One that vLLM has renamed would count as unset, and so be left out without a word."""
    from vllm import config as parts

    classes = {"lora_config": parts.LoRAConfig, "speculative_config": parts.SpeculativeConfig}
    wanted = [(part, names.split()) for part, names in identity._OPTIONS.values()]
    fields = [(classes.get(part) or type(getattr(config, part)), names) for part, names in wanted]
    for owner, names in [*fields, (parts.MultiModalConfig, identity._MEDIA_OPTIONS)]:
        assert set(names) <= owner.__dataclass_fields__.keys(), owner


@pytest.mark.parametrize(
    ("part", "name", "value", "way_out"),
    [
        ("aux_output_config", "enable_return_routed_experts", True, "Drop --enable-return-routed"),
        ("parallel_config", "prefill_context_parallel_size", 2, "Drop --prefill-context"),
        ("parallel_config", "distributed_executor_backend", "external_launcher", "backend mp"),
        ("attention_config", "hisparse_config", object(), "HiSparse"),
    ],
)
def test_an_option_that_would_give_wrong_answers_is_refused(config, part, name, value, way_out):
    refusals.checked_settings(config)
    changed = copy.copy(config)
    setattr(changed, part, copy.copy(getattr(config, part)))
    assert hasattr(getattr(changed, part), name)
    setattr(getattr(changed, part), name, value)
    with pytest.raises(Refusal, match=way_out):
        refusals.checked_settings(changed)
