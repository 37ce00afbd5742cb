"""Watches the calls of vLLM's engine that change weights or reset blocks.

vLLM tells a connector of none of them. All pass through `EngineCore`, on the scheduler's thread.
Weights that another process overwrites in GPU memory without such a call cannot be seen.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vllm.distributed.kv_transfer import has_kv_transfer_group

from ucm.identity.checkpoint import Checkpoint
from ucm.identity.fingerprint import Evidence
from ucm.integration.patching import wrap
from ucm.integration.plugin import Refusal
from ucm.integration.vllm import resets, siblings
from ucm.integration.vllm.adapters import NO_KEY, HeldAdapters
from ucm.integration.vllm.identity import Identity
from ucm.integration.vllm.pulse import PULSE
from ucm.logger import escape

# Trainers add methods of their own to the workers, so every other call counts as an update.
_KEEPS_WEIGHTS = re.compile(
    r"(get|list|is|has|check|report|save|compute)_.*|(init|shutdown)_weight_transfer_engine"
    r"|init_weight_update_group|checkpoint_(prepare|restore)|synchronize_device|profile"
    r"|release_late_interaction_query_cache|reset_(mm|encoder)_cache|(remove|pin)_lora"
)
# An update of several calls begins and ends with these. The tracker knows them by other names.
_ROUTES = {
    "start_weight_update": "begin_weight_update",
    "start_draft_weight_update": "begin_weight_update",
    "finish_weight_update": "end_weight_update",
}


def install() -> None:
    from vllm.v1.engine.core import DPEngineCoreProc, EngineCore, EngineCoreProc

    wrap(EngineCore, "__init__", _start_another)
    wrap(EngineCore, "collective_rpc", _call_workers)
    wrap(EngineCore, "set_weight_version", _set_weight_version)
    wrap(EngineCore, "sleep", _sleep)
    wrap(EngineCore, "add_lora", _add_lora)
    wrap(EngineCore, "reset_prefix_cache", _reset_prefix_cache)
    wrap(EngineCoreProc, "run_busy_loop", PULSE.run_loop)
    wrap(DPEngineCoreProc, "run_busy_loop", PULSE.run_loop)


def _ours(engine: Any) -> Identity | None:
    """None for another engine in this process, and while ours starts or has no cache."""
    connector = getattr(getattr(engine, "scheduler", None), "connector", None)
    identity = getattr(siblings.own_scheduler(connector), "identity", None)
    return identity if isinstance(identity, Identity) else None


def _start_another(original: Callable[..., None], engine: Any, *more: Any, **named: Any) -> None:
    """vLLM would give the first engine's connector the second engine's tensors."""
    if has_kv_transfer_group():
        raise Refusal(
            "another engine has its worker in this process, and vLLM allows one KV connector "
            "there. Delete the first LLM, or unset VLLM_ENABLE_V1_MULTIPROCESSING."
        )
    original(engine, *more, **named)


def _call_workers(
    original: Callable[..., Any],
    engine: Any,
    method: Any,
    timeout: float | None = None,
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
) -> Any:
    name = method if isinstance(method, str) else "collective_rpc"
    identity = _ours(engine)
    if identity is None or _KEEPS_WEIGHTS.fullmatch(name):
        return original(engine, method, timeout, args, kwargs)
    resets.finish_copies(engine)
    route = _ROUTES.get(name, escape(name))
    identity.tracker.begin_update(route)
    identity.on_other_weights()
    path = (kwargs or {}).get("weights_path") if name == "reload_weights" else None
    is_from_disk = isinstance(path, str) and os.path.isdir(path) and len(kwargs or ()) == 1
    # Other hosts would read files of their own.
    is_from_disk &= not siblings.own_scheduler(engine.scheduler.connector).hosts.deputies
    files = [Checkpoint(Path(str(path))).weights(identity.memo_folder)] if is_from_disk else []
    succeeded = False
    try:
        result = original(engine, method, timeout, args, kwargs)
        succeeded = True
        identity.drop_old_features(engine.reset_encoder_cache)
        return result
    finally:
        Evidence(files).confirm()
        identity.tracker.end_update(route, succeeded, None, files)


def _set_weight_version(original: Callable[..., None], engine: Any, weight_version: str) -> None:
    original(engine, weight_version)
    if identity := _ours(engine):
        identity.tracker.announce_version(weight_version)


def _sleep(
    original: Callable[..., Any], engine: Any, level: int = 1, *more: Any, **named: Any
) -> Any:
    if level >= 2 and (identity := _ours(engine)):
        resets.finish_copies(engine)
        identity.tracker.drop_weights("sleep")
    return original(engine, level, *more, **named)


def _add_lora(original: Callable[..., bool], engine: Any, lora_request: Any) -> bool:
    result = original(engine, lora_request)
    if identity := _ours(engine):
        keys = engine.model_executor.collective_rpc(_key_in_worker, args=(lora_request,))
        if identity.adapters.on_load(lora_request, keys):
            identity.on_other_weights()
            identity.drop_old_features(engine.reset_encoder_cache)
    return result


def _key_in_worker(worker: Any, lora_request: Any) -> bytes:
    return HeldAdapters(worker.vllm_config.lora_config).key_of(lora_request) or NO_KEY


def _reset_prefix_cache(
    original: Callable[..., bool],
    engine: Any,
    reset_running_requests: bool = False,
    *more: Any,
    **named: Any,
) -> bool:
    if not (identity := _ours(engine)):
        return original(engine, reset_running_requests, *more, **named)
    with resets.blocks_given_back(engine, preempts=reset_running_requests):
        succeeded = original(engine, reset_running_requests, *more, **named)
        identity.drop_old_features(engine.reset_encoder_cache)
    return succeeded
