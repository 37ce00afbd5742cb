"""What ucm reads from a model's layers once vLLM has built them, before their weights load."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.attention import Attention
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec

from ucm.integration.vllm.messages import Kind

# A subclass of one of these keeps other blocks, so only the very class is known.
_KINDS: dict[type, Kind] = {
    managers.FullAttentionManager: "kv",
    managers.SlidingWindowManager: "window",
    managers.MambaManager: "state",
    managers.ChunkedLocalAttentionManager: "chunk",
    managers.DFlashSlidingWindowManager: "draft",
}


class UnsupportedCache(Exception):
    """vLLM keeps something that ucm could not restore in full."""


def kind_of(manager_config: Any) -> Kind:
    return _KINDS[manager_config.manager_cls]


def check_caches(caches: Iterable[tuple[str, Any, Any]]) -> None:
    """Takes each layer's name, `ManagerConfig` and `KVCacheSpec`. Raises UnsupportedCache."""
    # After any hit, vLLM rebuilds what its prefix cache does not keep.
    kept = [cache for cache in caches if cache[1].manager_cls.prefix_cacheable(cache[1])]
    if not kept:
        raise UnsupportedCache("this model has no KV that a prefix cache can keep.")
    for name, policy, spec in kept:
        if policy.manager_cls not in _KINDS or not isinstance(spec, AttentionSpec | MambaSpec):
            raise UnsupportedCache(
                f"it cannot restore {name}, which vLLM keeps as {type(spec).__name__} under "
                f"{policy.manager_cls.__name__}. Serve this model without ucm."
            )
        if kind_of(policy) == "state" and not policy.params.enable_prefix_caching:
            raise UnsupportedCache(
                "vLLM keeps a recurrent state at the end of a block only while it caches prefixes. "
                "Pass --enable-prefix-caching."
            )


def check_model(config: Any) -> None:
    """`check_caches` for the layers that have been built with this `VllmConfig` so far."""
    from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

    try:
        found = get_kv_cache_layer_configs(config)
    except Exception:
        return  # A layer may insist on its final block size. `describe_pools` checks it then.
    check_caches((name, layer.manager_config, layer.spec) for name, layer in found.items())


def note_heads(model: torch.nn.Module) -> None:
    """With more ranks than KV heads, neighbours repeat a head. Only the projections know that."""
    for layer, heads in _attention_heads(model):
        layer.ucm_heads = heads
    for module in model.modules():  # MiniMax-M3's sparse layers hold their own KV.
        projection: Any = getattr(module, "qkv_proj", None)
        is_sparse = type(projection) is linear.MinimaxM3QKVParallelLinearWithIndexer
        if is_sparse and not projection.replicate_index_q:
            module.ucm_heads = projection.total_num_kv_heads
            module.indexer.index_cache.ucm_heads = 1  # Every rank has the same index keys.


def note_heads_of_loaded(model: torch.nn.Module) -> None:
    """This is all that ucm 0.2 knew: no draft, no sparse layer, and nothing that LoRA wraps."""
    for layer, heads in _attention_heads(model):
        layer.ucm_heads = layer.ucm_heads_in_0_2 = heads


def model_heads(layers: Mapping[str, Any], as_in_0_2: bool = False) -> dict[str, int]:
    """Each layer's number of KV heads over all ranks, or 0 if that is not known."""
    note = "ucm_heads_in_0_2" if as_in_0_2 else "ucm_heads"
    return {name: getattr(layer, note, 0) for name, layer in layers.items()}


def _attention_heads(model: torch.nn.Module) -> Iterator[tuple[Any, int]]:
    for module in model.modules():
        layers = [child for child in module.children() if isinstance(child, Attention)]
        projections = [each for each in module.children() if type(each) is linear.QKVParallelLinear]
        if len(layers) == len(projections) == 1:
            yield layers[0], projections[0].total_num_kv_heads
