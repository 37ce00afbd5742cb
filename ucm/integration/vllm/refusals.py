"""The versions and options of vLLM under which ucm does not start, each with its way out."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ucm.config import Settings, SettingsError, load_settings
from ucm.identity.length_rule import length_rule
from ucm.integration.patching import missing
from ucm.integration.plugin import Refusal
from ucm.integration.versions import VLLM
from ucm.integration.vllm import probe
from ucm.logger import init_logger

logger = init_logger(__name__)


def installed_version() -> str:
    return str(VLLM.installed())


def check_version() -> None:
    """It probes only for what ucm wraps at once, as vLLM may still be importing itself."""
    if problem := VLLM.report().problem or VLLM.report(missing(probe.AT_ONCE)).problem:
        raise Refusal(problem)


def check_untested_version() -> None:
    if not VLLM.is_tested():
        report = VLLM.report(probe.missing())
        if report.problem:
            raise Refusal(report.problem)
        logger.warning_once(str(report.warning))


def checked_settings(config: Any) -> Settings:
    """ucm's settings, if it can serve with this `VllmConfig`. Raises Refusal."""
    check_version()
    for problem in _option_problems(config):
        raise Refusal(problem)
    try:
        return load_settings(config.kv_transfer_config.kv_connector_extra_config)
    except SettingsError as error:
        raise Refusal(error) from None


def _option_problems(config: Any) -> Iterator[str]:
    parallel, model = config.parallel_config, config.model_config
    if config.kv_transfer_config.kv_role != "kv_both":
        yield 'it both stores and restores KV. Set "kv_role": "kv_both" in --kv-transfer-config.'
    if parallel.distributed_executor_backend == "external_launcher":
        yield (
            "under external_launcher every rank schedules for itself, and they could disagree on "
            "a hit. Use --distributed-executor-backend mp."
        )
    if parallel.decode_context_parallel_size > 1:
        from ucm.integration.vllm import compat

        if compat.BEFORE_0_35:
            yield "it needs vLLM 0.35 or newer for --decode-context-parallel-size. Upgrade vLLM."
    if parallel.prefill_context_parallel_size > 1:
        yield (
            "prefill context parallelism adds ranks beside those of tensor parallelism. "
            "Drop --prefill-context-parallel-size."
        )
    if model.is_diffusion or model.attn_type not in ("decoder", "hybrid", "attention_free"):
        yield "this model's KV depends on more than the tokens before it. Serve it without ucm."
    elif model.pooler_config and not model.is_prefix_caching_supported:
        yield "this model pools over every token, so none can be skipped. Serve it without ucm."
    text = model.hf_text_config.to_dict()
    rule = length_rule(text, model.max_model_len, dynamic_is_fixed=False)
    # vLLM picks one table at start-up, except for dynamic scaling in its Transformers backend.
    if rule and rule.kind != "longrope" and model.using_transformers_backend():
        yield (
            f"this model's RoPE ({rule.kind}) gives every token another KV once a sequence exceeds "
            f"{rule.tokens} tokens. Pass --max-model-len {rule.tokens}."
        )
    if config.attention_config.hisparse_config is not None:
        yield "HiSparse keeps the KV in host memory of its own. Serve it without ucm."
    if config.aux_output_config.enabled:
        yield (
            "vLLM keeps routed experts beside the KV, and ucm does not restore them. "
            "Drop --enable-return-routed-experts."
        )
