"""Describes a worker's KV tensors as pools, whatever their layout. The bytes stay opaque.

vLLM sorts layers into cache groups, each with its own block size and table of blocks. A page of
ucm is as long as the least common multiple of those sizes, which is where vLLM lets a hit end. A
group is stored as one pool for each of its blocks in a page. Those pools share a layout, so that
they are copied together.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from vllm.v1.kv_cache_interface import KVQuantMode, MambaSpec

from ucm.cache.parts import Split, Topology
from ucm.cache.pools import Pool
from ucm.identity.namespace import digest
from ucm.integration.vllm.layers import UnsupportedCache, check_caches, kind_of
from ucm.integration.vllm.messages import Kind, Table
from ucm.store import PageFormat
from ucm.transfer import Buffer, PoolLayout

# The other modes put scales or codes at places in a block that need not follow its heads.
_PLAIN_MODES = (KVQuantMode.NONE, KVQuantMode.FP8_PER_TENSOR)


@dataclass(frozen=True)
class PoolSet:
    """`shapes` is a digest of what each pool holds. It names the TP size only where it must."""

    pools: list[Pool]
    tables: list[Table]
    shapes: str


def page_size(cache_config: Any) -> int:
    return math.lcm(*(group.block_size for group in cache_config.kv_cache_groups))


def describe_pools(
    cache_config: Any,
    tensors: Mapping[str, torch.Tensor],
    topology: Topology,
    model_heads: Mapping[str, int],
    stage: str = "",
) -> PoolSet:
    """Raises UnsupportedCache.

    `model_heads` is a layer's number of KV heads over all ranks, where that is known. `stage` ends
    the name of each pool of a pipeline stage.
    """
    groups = cache_config.kv_cache_groups
    check_caches(
        (name, group.manager_config, spec)
        for group in groups
        for name, spec in group.kv_cache_specs.items()
    )
    pools: list[Pool] = []
    tables: list[Table] = []
    shapes: list[object] = []
    for number, group in enumerate(groups):
        if not group.prefix_cacheable:
            continue
        kind, stride = kind_of(group.manager_config), page_size(cache_config) // group.block_size
        shapes.append([(name, *_shape(spec)) for name, spec in group.kv_cache_specs.items()])
        by_split = _buffers(group, tensors, topology, model_heads)
        for split, buffers in by_split.items():
            shapes.append(split.meaning)
            stem = kind + (str(number) if len(groups) > 1 else "")
            stem += f"x{split.total}-{len(pools)}" if len(by_split) > 1 else ""
            layout = PoolLayout(stem + stage, buffers, page_size=1)
            for offset in range(stride):
                if (window := _window(kind, group, stride, offset)) == 0:
                    continue
                name = stem + (f".{offset}" if stride > 1 else "") + stage
                fmt = PageFormat(name, layout.part_bytes, split.total, chained=window is None)
                pools.append(Pool(layout, fmt, split.mine, source=name))
                tables.append(Table(fmt, number, kind, stride, offset, window))
    return PoolSet(pools, tables, digest(shapes))


def _window(kind: Kind, group: Any, stride: int, offset: int) -> int | None:
    """In how many of a hit's last pages the block at `offset` may be needed (None: all)."""
    if kind == "kv":
        return None
    if kind == "chunk":
        tokens = group.manager_config.params.attention_chunk_size
    else:
        tokens = 1 if kind == "state" else group.sliding_window_reach
    return (math.ceil(tokens / group.block_size) + offset) // stride


def _buffers(
    group: Any,
    tensors: Mapping[str, torch.Tensor],
    topology: Topology,
    model_heads: Mapping[str, int],
) -> dict[Split, list[Buffer]]:
    by_split, seen = defaultdict(list), set()
    for name, spec in group.kv_cache_specs.items():
        tensor = tensors.get(name)
        if group.host_resident or tensor is None or tensor.dim() != 4:
            raise UnsupportedCache(f"it does not know the {type(spec).__name__} of {name}.")
        if tensor.data_ptr() in seen:
            continue  # This layer reads the KV of an earlier one.
        seen.add(tensor.data_ptr())
        # [blocks, heads, tokens, content], where a kernel may have cut each block into several.
        blocks = tensor.unflatten(0, (-1, spec.num_states // tensor.shape[2]))
        is_token_major = blocks.stride(3) > blocks.stride(2)
        blocks = blocks.transpose(2, 3) if is_token_major else blocks
        split = _split(spec, topology, model_heads.get(name, 0))
        try:
            buffer = Buffer.from_page_rows(
                blocks, 0, parts=len(split.mine), part_dim=3 if is_token_major else 2
            )
        except ValueError as error:
            raise UnsupportedCache(f"it cannot copy the layout of {name}: {error}") from error
        by_split[split].append(buffer)
    return by_split


def _split(spec: Any, topology: Topology, model_heads: int) -> Split:
    if isinstance(spec, MambaSpec):
        return topology.by_head(1, 1) if spec.tp_replicated else topology.by_rank()
    if spec.max_tp_shards == 1:
        return topology.by_head(1, 1)
    if spec.num_heads != spec.num_kv_heads or spec.kv_quant_mode not in _PLAIN_MODES:
        return topology.by_rank()
    return topology.by_head(spec.num_kv_heads, spec.max_tp_shards or model_heads)


def _shape(spec: Any) -> tuple[object, ...]:
    if isinstance(spec, MambaSpec):
        return (spec.block_size, *map(str, spec.dtypes))
    return spec.block_size, str(spec.dtype), spec.num_states, spec.state_content_size_bytes
