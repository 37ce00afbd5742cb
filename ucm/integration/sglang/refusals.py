"""SGLang options that ucm cannot work with, each with a message that says what to do."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from ucm.integration.plugin import LINKER_CLASS, LINKER_MODULE, SWITCH
from ucm.integration.sglang import compat

WITHOUT_UCM = f"serve without ucm (unset {SWITCH})"


def _is_set(value: Any) -> bool:
    return bool(value)


def _is_parallel(size: Any) -> bool:
    return (size or 1) > 1


_SECOND_CACHE = "turns on another KV offload cache, which cannot run beside ucm"
_CONTEXT = "splits a sequence's KV over ranks, and ucm stores whole pages"

# field: (flag, when it is on, why ucm cannot work with it)
_OPTIONS: dict[str, tuple[str, Callable[[Any], bool], str]] = {
    "attn_cp_size": ("--attn-cp-size", _is_parallel, _CONTEXT),
    "enable_prefill_cp": ("--enable-prefill-cp", _is_set, _CONTEXT),
    "enable_kv_cache_sharding": ("--enable-kv-cache-sharding", _is_set, _CONTEXT),
    "elastic_ep_backend": (
        "--elastic-ep-backend",
        _is_set,
        "lets ranks leave and join, but ucm needs a fixed group of ranks to agree on a hit",
    ),
    "enable_hierarchical_cache": ("--enable-hierarchical-cache", _is_set, _SECOND_CACHE),
    "hicache_storage_backend": ("--hicache-storage-backend", _is_set, _SECOND_CACHE),
    "enable_lmcache": ("--enable-lmcache", _is_set, _SECOND_CACHE),
    "enable_flexkv": ("--enable-flexkv", _is_set, _SECOND_CACHE),
    "radix_cache_backend": (
        "--radix-cache-backend",
        _is_set,
        "replaces the radix tree that ucm is linked to",
    ),
    "disable_radix_cache": (
        "--disable-radix-cache",
        _is_set,
        "turns off the prefix cache that ucm extends",
    ),
    "enable_linker_mla_dedup": (
        "--enable-linker-mla-dedup",
        _is_set,
        "belongs to SGLang's Mooncake linker; ucm stores replicated KV once without it",
    ),
    "enable_unified_memory": (
        "--enable-unified-memory",
        _is_set,
        "moves pages within the device pool while ucm copies them",
    ),
    "enable_pdmux": (
        "--enable-pdmux",
        _is_set,
        "runs prefill on GPU streams that ucm's copies do not wait for",
    ),
    "kv_canary": (
        "--kv-canary",
        lambda mode: mode not in (None, "none"),
        "keeps a check value for each KV slot, which a restored page would lack",
    ),
    "enable_prefill_weight_versions": (
        "--enable-prefill-weight-versions",
        _is_set,
        "keeps a version for each KV slot, and SGLang allows no external cache beside it",
    ),
    "dllm_algorithm": (
        "--dllm-algorithm",
        _is_set,
        "schedules requests in a way that never loads KV from an external cache",
    ),
}


def option_problem(options: Any, given: Any = None) -> str | None:
    """Why ucm cannot serve with `options`, or None if it can.

    If SGLang has filled in `options` itself, pass the user's own arguments as `given`.
    """
    if (why_not := next(_pipeline_problems(options), None)) is not None:
        return f"--pp-size {why_not}. Drop the flag, or {WITHOUT_UCM}."
    if (what := next(_undealt(options), None)) is not None:
        return f"--dcp-size does not work with ucm {what}. Drop the flag, or {WITHOUT_UCM}."
    if (pair := next(_uncaptured_rows(options), None)) is not None:
        return f"it cannot restore {pair}. Drop one of the two, or {WITHOUT_UCM}."
    is_decoding = getattr(options, "disaggregation_mode", None) == "decode"
    if is_decoding and not options.disaggregation_decode_enable_radix_cache:
        return (
            "a decode server keeps no prefix cache, and gets its KV from the prefill server. "
            f"Use ucm there, and here {WITHOUT_UCM}. To store the KV of generated tokens too, add "
            "--disaggregation-decode-enable-radix-cache."
        )
    for field, (flag, is_on, why) in _OPTIONS.items():
        if not is_on(getattr(options, field, None)):
            continue
        if given is None or is_on(getattr(given, field, None)):
            return f"{flag} {why}. Drop the flag, or {WITHOUT_UCM}."
        return (
            f"SGLang chose {flag} for this model and these flags, and that {why}. "
            f"Change the flags that its log names, or {WITHOUT_UCM}."
        )
    return None


def _pipeline_problems(options: Any) -> Iterator[str]:
    if not _is_parallel(getattr(options, "pp_size", None)):
        return
    if not compat.can_hold_requests():
        yield "works with ucm only on SGLang 1.0, as older ones do not keep the stages in step"
    if (options.unified_cache_external_linker_config or {}).get("load_mode") == "prefetch":
        yield "does not work with load_mode=prefetch, which SGLang has for one stage only"
    if getattr(options, "enable_dp_attention", False) or (options.attn_dp_size or 1) > 1:
        yield "cannot be used with both ucm and DP attention, whose stages would fall out of step"
    if options.speculative_algorithm:
        yield "cannot be used with both ucm and speculative decoding"
    if options.disaggregation_mode == "decode":
        yield "cannot be used with ucm on a decode server"


def _undealt(options: Any) -> Iterator[str]:
    """With these, ucm cannot tell which rank holds a token under decode context parallelism."""
    if not _is_parallel(getattr(options, "dcp_size", None)):
        return
    if not compat.can_hold_requests():
        yield "before SGLang 1.0"
    if "fp4" in str(options.kv_cache_dtype):
        yield "and FP4 KV"
    is_own_draft = options.speculative_draft_model_path in (None, options.model_path)
    algorithm = str(options.speculative_algorithm).upper()
    if algorithm != "NONE" and not (is_own_draft and algorithm in ("EAGLE", "NEXTN", "NGRAM")):
        yield "and a draft other than the model's own MTP layers"
    if options.enable_return_routed_experts or options.enable_return_indexer_topk:
        yield "and --enable-return-routed-experts or --enable-return-indexer-topk"


def _uncaptured_rows(options: Any) -> Iterator[str]:
    """With these pairs of flags, the captured rows of a prompt are not all in one table."""
    for rows in ("routed_experts", "indexer_topk"):
        if not getattr(options, f"enable_return_{rows}", False):
            continue
        flag = f"--enable-return-{rows.replace('_', '-')}"
        if _is_parallel(options.pp_size):
            yield f"{flag} together with --pp-size"
        if options.disaggregation_mode == "decode":
            yield f"{flag} together with --disaggregation-mode decode"
        if rows == "indexer_topk" and options.speculative_algorithm:
            yield f"{flag} together with --speculative-algorithm"  # Drafts are captured too.


def names_ucm(options: Any) -> bool:
    config = options.unified_cache_external_linker_config
    return (
        options.enable_unified_cache_external_linker
        and options.unified_cache_external_linker_backend == "dynamic"
        and isinstance(config, dict)
        and config.get("linker_module_path") == LINKER_MODULE
        and config.get("linker") == LINKER_CLASS
    )
