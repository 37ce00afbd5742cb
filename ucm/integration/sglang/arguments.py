"""The hooks of SGLang's argument handling: select the linker, choose a page size, refuse early.

They run in the launching process, so that a refusal is one message and comes before the model
loads.
"""

from __future__ import annotations

import functools
import importlib.util
import math
from collections.abc import Callable
from typing import Any

from ucm.config import SettingsError, load_settings
from ucm.integration.plugin import LINKER_CLASS, LINKER_MODULE, SWITCH, Refusal, is_switched_on
from ucm.integration.sglang import compat, hooks
from ucm.integration.sglang.refusals import WITHOUT_UCM, names_ucm, option_problem

DEFAULT_PAGE_SIZE = 64
_PAGED_TREE_BACKENDS = ("flashinfer", "fa3", "triton")


def resolve_once(original: Callable[[Any], None], args: Any) -> None:
    if getattr(args, "_resolution_finished", False) or getattr(args, "_input_frozen", False):
        return original(args)
    if is_switched_on():
        for field, value in _linker_fields(args).items():
            setattr(args, field, value)
    if not names_ucm(args):
        return original(args)
    _refuse(option_problem(args))
    _check_settings(args)
    hooks.install(hooks.RESOLUTION)
    original(args)
    _check_resolved(args)


def allow_stages(original: Callable[[Any], None], args: Any) -> None:
    """SGLang allows a pipeline only on a prefill server with the Mooncake linker.

    That linker's first stage looks up the pages of all stages. ucm's stages agree on a hit in a way
    of their own. SGLang's later checks are skipped with it, and `option_problem` repeats them.
    """
    try:
        original(args)
    except ValueError as error:
        if not (names_ucm(args) and "with --pp-size > 1" in str(error)):
            raise


def check_server_args(original: Callable[[Any], None], args: Any) -> None:
    """Selects ucm in a script that resolved its arguments before SGLang loaded the plugins."""
    if is_switched_on() and not names_ucm(_resolved(args)):
        from sglang.srt.arg_groups.overrides import declare_resolution

        declare_resolution(args, "ucm", **_linker_fields(args))
        _check_settings(_resolved(args))
        _check_resolved(args)
    original(args)


def _linker_fields(args: Any) -> dict[str, Any]:
    """The three fields that select ucm, keeping any load options and settings the user gave."""
    config = args.unified_cache_external_linker_config or {}
    if not isinstance(config, dict):
        raise Refusal("--unified-cache-external-linker-config must be a JSON object.")
    backend = args.unified_cache_external_linker_backend
    other = config.get("linker_module_path", LINKER_MODULE)
    if args.enable_unified_cache_external_linker and backend != "dynamic":
        other = backend
    if other != LINKER_MODULE:
        raise Refusal(
            f"{SWITCH} selects ucm, but the flags select another linker ({other}), and SGLang "
            f"takes only one. Drop the --*-external-linker flags, or unset {SWITCH}."
        )
    return {
        "enable_unified_cache_external_linker": True,
        "unified_cache_external_linker_backend": "dynamic",
        "unified_cache_external_linker_config": {
            **config,
            "linker": LINKER_CLASS,
            "linker_module_path": LINKER_MODULE,
        },
    }


def _check_settings(options: Any) -> None:
    config = options.unified_cache_external_linker_config
    if config.get("load_mode") == "prefetch" and not compat.can_hold_requests():
        raise Refusal("load_mode=prefetch needs SGLang 1.0. Drop it, or upgrade SGLang.")
    extra = config.get("linker_extra_config", {})
    if not isinstance(extra, dict):
        raise Refusal("linker_extra_config must be a JSON object.")
    try:
        load_settings(extra)
    except SettingsError as error:
        raise Refusal(error) from None


def _check_resolved(args: Any) -> None:
    _refuse(option_problem(_resolved(args), given=args) or _pool_problem(_resolved(args)))
    # If patching fails in the launcher, the user sees one message instead of one from each rank.
    hooks.install()


def _resolved(args: Any) -> Any:
    from sglang.srt.arg_groups.overrides import resolved_view

    return resolved_view(args)


def _refuse(problem: str | None) -> None:
    if problem is not None:
        raise Refusal(problem)


def _pool_problem(view: Any) -> str | None:
    """Foresees a KV pool that ucm cannot restore. SGLang builds it only after the weights load."""
    if _option(view, "enable_int8_mamba_checkpoint") and _option(view, "uses_mamba_radix_cache"):
        what, way_out = "--enable-int8-mamba-checkpoint keeps state aside", "Drop the flag"
    elif _has_only_window_layers(view):
        what = "this model, or a stage of it, keeps KV for sliding windows alone"
        way_out = "Add --disable-hybrid-swa-memory"
    elif (_option(view, "dcp_size") or 1) > 1 and (kind := _undealt_kv(view)):
        what, way_out = f"--dcp-size comes with {kind}", "Drop the flag"
    elif kind := _unknown_sparse_attention(view):
        what, way_out = f"this model keeps index keys for {kind}", "Upgrade ucm"
    else:
        return None
    return f"{what}, which ucm cannot restore. {way_out}, or {WITHOUT_UCM}."


def _undealt_kv(view: Any) -> str | None:
    from sglang.srt.arg_groups.overrides import model_config_of
    from sglang.srt.configs.model_config import is_deepseek_dsa

    config = model_config_of(view)
    if config.attention_arch.name != "MLA" or config.is_hybrid_swa:
        return "KV other than MLA's"
    # SGLang gives no linker such a draft, and says so only after the weights have loaded.
    has_draft = _option(view, "speculative_algorithm") not in (None, "NGRAM")
    is_sparse = is_deepseek_dsa(config.hf_config)
    return "a draft for sparse attention" if has_draft and is_sparse else None


def _unknown_sparse_attention(view: Any) -> str | None:
    from sglang.srt.arg_groups.overrides import model_config_of
    from sglang.srt.layers.attention.qsa.config import parse_qsa_profile

    config = model_config_of(view).hf_config
    if parse_qsa_profile(config) is not None:
        return "QSA"
    if importlib.util.find_spec("sglang.srt.configs.nemotron_shortcut"):  # since SGLang 1.0
        from sglang.srt.configs.nemotron_shortcut import sdsa_index_head_dim

        return None if sdsa_index_head_dim(config) is None else "SDSA"
    return None


def choose_page_size(original: Callable[[Any], dict[str, Any]], view: Any) -> dict[str, Any]:
    chosen = original(view)
    if names_ucm(view) and (chosen == {"page_size": 1} or _fell_back_to_triton(view)):
        # A page of the prefix tree is one page on each of these ranks.
        default = DEFAULT_PAGE_SIZE // math.gcd(DEFAULT_PAGE_SIZE, _option(view, "dcp_size") or 1)
        wanted = view._server_args.page_size or default
        return {"page_size": _allowed_page_size(view, wanted)}
    return chosen


def _fell_back_to_triton(view: Any) -> bool:
    """On Blackwell, SGLang gives some recurrent models Triton attention and pages of one token.

    It does so whatever --page-size says, before it has chosen how to cache their state. Only one
    of those ways needs such pages.
    """
    is_recurrent = _option(view, "uses_mamba_radix_cache")
    return bool(is_recurrent and view.attention_backend == "triton" and view.page_size == 1)


def _allowed_page_size(view: Any, wanted: int) -> int:
    """The largest divisor of `wanted` that SGLang's other choices allow."""
    option = functools.partial(_option, view)
    if option("uses_mamba_radix_cache") and option("mamba_radix_cache_strategy") == "no_buffer":
        return 1
    if option("speculative_algorithm") and not _drafts_allow_pages(view):
        return 1
    # Prefill and decode servers must agree, and the other side may not have ucm.
    if option("disaggregation_mode") not in (None, "null"):
        return 1
    # SGLang divides the chunk among attention replicas only after choosing the page size.
    legacy_replicas = option("dp_size") if option("enable_dp_attention") else 1
    replicas = max(option("attn_dp_size") or 1, legacy_replicas or 1)
    multiples = [(option("chunked_prefill_size") or 0) // replicas]
    if option("uses_mamba_radix_cache"):
        multiples.append(option("mamba_track_interval"))
    return math.gcd(wanted, *(max(multiple or 0, 0) for multiple in multiples))


def _has_only_window_layers(view: Any) -> bool:
    from sglang.srt.arg_groups.overrides import model_config_of
    from sglang.srt.distributed.utils import get_pp_indices

    config, stages = model_config_of(view), _option(view, "pp_size") or 1
    if not config.swa_attention_layer_ids:  # SGLang lists them if they have a pool of their own.
        return False
    full = set(config.full_attention_layer_ids or ())
    if stages == 1:
        return not full
    spans = (get_pp_indices(config.num_hidden_layers, stage, stages) for stage in range(stages))
    return any(full.isdisjoint(range(*span)) for span in spans)


def _drafts_allow_pages(view: Any) -> bool:
    """Only some backends allow pages with a tree of drafts. An unset top-k may become a tree."""
    if _option(view, "speculative_eagle_topk") == 1:
        return True
    from sglang.srt.arg_groups.overrides import model_config_of

    if view.attention_backend == "fa3" and model_config_of(view).sliding_window_size:
        return False
    is_ngram = str(view.speculative_algorithm).upper() == "NGRAM"
    return view.attention_backend in (("flashinfer",) if is_ngram else _PAGED_TREE_BACKENDS)


def _option(view: Any, name: str) -> Any:
    return getattr(view, name, None)
