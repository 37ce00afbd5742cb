"""vLLM's CPU platform without compiled code, and with the scheduling that a GPU would get."""

import importlib
import os
import sys
from typing import Any

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

from . import attention, batches, delta_net, recurrent, sampling

# vLLM's CPU platform turns these off, for the sake of kernels that are not used here.
_KEPT = (
    ("scheduler_config", "async_scheduling"),
    ("scheduler_config", "enable_chunked_prefill"),
    ("scheduler_config", "max_num_batched_tokens"),
    ("cache_config", "enable_prefix_caching"),
)
_START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"


class PlainTorchPlatform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls) -> Any:
        """On an architecture that it does not know, vLLM uses a model runner without Triton."""
        return CpuArchEnum.OTHER

    @classmethod
    def import_kernels(cls) -> None:
        for module in (attention, batches, delta_net, recurrent, sampling):
            for operator in module.OPERATORS:
                setattr(torch.ops._C, operator.__name__, operator)
        # vLLM compiles parts of its sampler even in eager mode, which holds the first request.
        torch.compile = _leave_uncompiled

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        # vLLM inspects a model's class in a new interpreter, only so as not to initialise CUDA.
        registry: Any = importlib.import_module("vllm.model_executor.models.registry")
        registry._run_in_subprocess = lambda inspect: inspect()
        # A process that spins for its next message would take a core from the one that computes.
        queues = importlib.import_module("vllm.distributed.device_communicators.shm_broadcast")
        queues.SpinCondition.__init__.__defaults__ = (0.0,)

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: Any) -> None:
        # Only a Triton kernel can keep a state from inside a step. vLLM then ends a step there.
        if mamba := sys.modules.get("vllm.model_executor.layers.mamba.mamba_mixer2"):
            mamba.MambaMixer2.get_cache_checkpoint_alignment = lambda _: None
            if "get_kv_cache_spec" in vars(mamba.MambaMixer2):  # vLLM 0.33 and 0.34 ask this one.
                del mamba.MambaMixer2.get_kv_cache_spec
        if gdn := sys.modules.get("vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn"):
            gdn.QwenGatedDeltaNetAttention.get_cache_checkpoint_alignment = lambda _: None
            torch.ops.vllm.cpu_gdn_attention_core = delta_net.attention_core
        super().update_block_size_for_backend(vllm_config)

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        owners = [(getattr(vllm_config, group), name) for group, name in _KEPT]
        values = [getattr(owner, name) for owner, name in owners]
        start_method = os.environ.get(_START_METHOD, "spawn")
        super().check_and_update_config(vllm_config)
        os.environ[_START_METHOD] = start_method
        for (owner, name), value in zip(owners, values, strict=True):
            setattr(owner, name, value)

    @classmethod
    def get_attn_backend_cls(cls, *args: Any, **kwargs: Any) -> str:
        attention.adapt_backends()
        return super().get_attn_backend_cls(*args, **kwargs)


def _leave_uncompiled(function: Any = None, **_: Any) -> Any:
    return _leave_uncompiled if function is None else function
