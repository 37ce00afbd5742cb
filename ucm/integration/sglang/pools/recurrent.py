"""Recurrent state (Mamba, gated delta nets, short convolutions): one slot per cached prefix."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from ucm.cache.base import Topology
from ucm.integration.sglang.pools.base import FIRST_LAYER, STATE, UnsupportedPool, sglang_class
from ucm.integration.sglang.pools.region import Region, dtype_name

# Replay rings and speculative snapshots are empty whenever SGLang caches a state.
_SCRATCH_PREFIXES = ("replayssm_", "intermediate_")


def target_state(params: Any) -> tuple[Any, list[int]]:
    """The target model's state pool, and the ids of its layers."""
    storage = getattr(params.token_to_kv_pool_allocator, "state", None)
    if storage is not None:
        pool, layers, checkpoints = storage.pool, storage.layer_map, storage.ckpt_pool
    else:
        table = params.req_to_token_pool  # Before SGLang 1.0 the request table owns the state.
        pool, layers, checkpoints = table.mamba_pool, table.mamba_map, table.mamba_ckpt_pool
    if checkpoints is not None:
        raise UnsupportedPool(
            f"int8 recurrent state ({type(checkpoints).__name__})",
            "Drop --enable-int8-mamba-checkpoint",
        )
    if (own := getattr(storage, "own_state", None)) is not None:
        raise UnsupportedPool(f"recurrent state that {type(own).__name__} keeps by itself")
    return pool, list(layers)


def state_regions(pool: Any, topology: Topology) -> Iterator[Region]:
    """Every tensor of one state pool.

    All go in the first layer: a recurrent layer overwrites its state in place, and SGLang's
    accessors for writing do not wait on the layer counter.
    """
    if sglang_class(pool) != "MambaPool":
        raise UnsupportedPool(f"SGLang's state pool {type(pool).__name__}")
    split = topology.by_rank()
    for name, tensor in _tensors(pool):
        # Kernels may keep a state transposed. It is stored as it lies, and the label says how.
        order = sorted(range(1, tensor.dim()), key=lambda dim: -tensor.stride(dim))
        label = f"{name} {dtype_name(tensor.dtype)}"
        if order != sorted(order):
            label += f" in order {order}"
        yield Region(label, tensor.permute(0, *order), FIRST_LAYER, STATE, split, True)


def _tensors(pool: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Named tensors of one layer each, with a row per slot."""
    cache = pool.mamba_cache
    for field in dataclasses.fields(cache):
        known = field.name in ("conv", "temporal") or field.name.startswith(_SCRATCH_PREFIXES)
        if not known and getattr(cache, field.name) is not None:
            raise UnsupportedPool(
                f"the buffer MambaPool.{field.name}, which it would not restore", "Upgrade ucm"
            )
    yield from (("temporal state", layer) for layer in cache.temporal)
    yield from (("conv state", layer) for conv in cache.conv for layer in conv)
    for sibling in pool._slot_siblings:
        if sglang_class(sibling) == "ShortConvPool":
            yield from (("short conv state", layer) for layer in sibling.conv_state)
        elif sglang_class(sibling) == "NGramPool":
            yield "n-gram context", sibling.context
        else:
            raise UnsupportedPool(f"the recurrent side state {type(sibling).__name__}")
