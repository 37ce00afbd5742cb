"""The entry point that vLLM calls in each of its processes, with ucm switched on or not.

While ucm is off, this module only waits for a configuration that names ucm's connector.
"""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable
from typing import Any

from ucm.integration.patching import when_imported, wrap
from ucm.integration.plugin import SWITCH, Refusal, is_selected, refuse_original_ucm
from ucm.integration.vllm import siblings
from ucm.integration.vllm.siblings import CONNECTOR_MODULE

_ARGUMENTS = "vllm.engine.arg_utils"
_FRONT_END = "vllm.v1.engine.input_processor"
_WORKER = "vllm.v1.worker.gpu_worker"
_VLLM_EXIT_S = 5  # what vLLM allows its workers for their own exit


def register() -> None:
    if is_selected(CONNECTOR_MODULE):
        _patch_vllm()
    when_imported(_ARGUMENTS, _patch_arguments, lambda: True)


def _patch_arguments() -> None:
    from vllm.engine.arg_utils import EngineArgs

    wrap(EngineArgs, "create_engine_config", _select_connector)


@functools.cache
def _patch_vllm() -> None:
    from ucm.integration.vllm import media, refusals

    refuse_original_ucm()
    refusals.check_version()
    from vllm.config import VllmConfig

    # vLLM takes any connector that loads KV for that of a decode server, and lets clients send it
    # embeddings, with which they can stop the engine.
    wrap(VllmConfig, "_resolve_mm_embedding_inputs", _as_without_ucm)
    # It refuses `expandable_segments` for connectors that register GPU memory with a network
    # card. Ours copies through the tensors' addresses, like any kernel.
    wrap(VllmConfig, "_verify_kv_transfer_compat", _as_without_ucm)
    when_imported(_FRONT_END, media.install, lambda: True)
    when_imported(_WORKER, _patch_worker, lambda: True)
    when_imported("vllm.v1.engine.output_processor", _patch_requests, lambda: True)


def _patch_requests() -> None:
    from ucm.integration.vllm import wishes

    wishes.install()


def _as_without_ucm(original: Callable[[Any], None], config: Any) -> None:
    transfer = config.kv_transfer_config
    config.kv_transfer_config = siblings.without_ucm(transfer)
    try:
        original(config)
    finally:
        config.kv_transfer_config = transfer


def _select_connector(original: Callable[..., Any], args: Any, *more: Any, **named: Any) -> Any:
    """Refuses here what it can, before any process has loaded the weights."""
    # A script or vLLM's --config file can name the connector too.
    if not (siblings.names_ucm(args.kv_transfer_config) or is_selected(CONNECTOR_MODULE)):
        return original(args, *more, **named)
    _patch_vllm()
    from ucm.integration.vllm import refusals

    if args.kv_offloading_size is not None:
        raise Refusal(
            f"--kv-offloading-size replaces every KV connector. Drop it, or unset {SWITCH}."
        )
    refusals.check_untested_version()
    args.kv_transfer_config = siblings.with_ucm(args.kv_transfer_config)
    config = original(args, *more, **named)
    settings = refusals.checked_settings(siblings.own_config(config))
    # Without this variable, vLLM follows SIGTERM with SIGKILL at once, and queued writes are lost.
    grace_s = math.ceil(settings.drain_timeout_ms / 1000) + _VLLM_EXIT_S
    os.environ.setdefault("VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS", str(grace_s))
    # vLLM tells each replica of a dense model that it is the only one.
    config.device_config.ucm_replicas = config.parallel_config.data_parallel_size_local
    return config


def _patch_worker() -> None:
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader
    from vllm.v1.worker.gpu_worker import Worker

    wrap(BaseModelLoader, "create_model", _create_model)
    wrap(Worker, "load_model", _load_weights)


def _load_weights(original: Callable[..., None], worker: Any, *more: Any, **named: Any) -> None:
    """The RAM tier is created and the checkpoint is hashed meanwhile. Then vLLM sizes its pool."""
    from ucm.cache.base import create_tier_in_background, set_device_memory_aside
    from ucm.integration.vllm import identity, pools, refusals

    if (config := siblings.own_config(worker.vllm_config)) is None:
        return original(worker, *more, **named)
    settings = refusals.checked_settings(config)
    create_tier_in_background(settings)
    identity.prepare(worker.vllm_config, settings)
    original(worker, *more, **named)
    pools.note_heads_of_loaded(worker.get_model())
    set_device_memory_aside(settings, worker.device)


def _create_model(
    original: Callable[..., Any], loader: Any, vllm_config: Any, *more: Any, **named: Any
) -> Any:
    """vLLM builds the model and any draft here, with neither weights nor LoRA's wrappers yet."""
    from ucm.integration.vllm import pools, refusals

    model = original(loader, vllm_config, *more, **named)
    if (config := siblings.own_config(vllm_config)) is None:
        return model
    settings = refusals.checked_settings(config)
    if not settings.only_traces:
        try:
            pools.check_model(vllm_config)
        except pools.UnsupportedCache as error:
            raise Refusal(error) from None
    pools.note_heads(model)
    return model
