"""Describes a worker's KV tensors as pools, whatever their layout.

The bytes stay opaque, which is why the layout and the attention backend are in the namespace.

vLLM sorts layers into cache groups, each with its own block size and table of blocks. A page of
ucm is as long as the least common multiple of those sizes, which is where vLLM lets a hit end. A
group is stored as one pool for each of its blocks in a page. Those pools share a layout, so that
they are copied together.

With decode context parallelism over N ranks, a block of a sharded group stands for N times its
tokens, and each rank holds its own share of them.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.attention import Attention
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode, MambaSpec

from ucm.cache.base import Numbers, Pool, Split, Topology
from ucm.identity.namespace import digest
from ucm.integration import coverage
from ucm.integration.versions import VLLM
from ucm.integration.vllm import compat
from ucm.integration.vllm.messages import Kind, Table
from ucm.store import PageFormat
from ucm.transfer import Buffer, PoolLayout

# A subclass of one of these keeps other blocks, so only the very class is known.
_KINDS: dict[type | None, Kind] = {
    managers.FullAttentionManager: "kv",
    managers.SlidingWindowManager: "window",
    managers.MambaManager: "state",
    managers.ChunkedLocalAttentionManager: "chunk",
    compat.DRAFT_MANAGER: "draft",
}
# The other modes put scales or codes at places in a block that need not follow its heads.
_PLAIN_MODES = (KVQuantMode.NONE, KVQuantMode.FP8_PER_TENSOR)


class UnsupportedCache(Exception):
    """vLLM keeps something that ucm could not restore in full."""


@dataclass(frozen=True)
class Description:
    """`shapes` is a digest of what each pool holds. It names the TP size only where it must."""

    pools: list[Pool]
    tables: list[Table]
    shapes: str


def page_size(config: Any, cache_config: Any) -> int:
    return math.lcm(*_spans(cache_config, config.parallel_config.decode_context_parallel_size))


def _spans(cache_config: Any, token_ranks: int) -> list[int]:
    """For each group, the tokens that one entry of its table stands for."""
    groups = cache_config.kv_cache_groups
    return [group.block_size * (token_ranks if group.dcp_sharded else 1) for group in groups]


def describe_pools(
    cache_config: Any,
    tensors: Mapping[str, torch.Tensor],
    topology: Topology,
    model_heads: Mapping[str, int],
    stage: str = "",
) -> Description:
    """Raises UnsupportedCache.

    `model_heads` is a layer's number of KV heads over all ranks, where that is known. `stage` ends
    the name of each pool of a pipeline stage.
    """
    groups, spans = cache_config.kv_cache_groups, _spans(cache_config, topology.token_ranks)
    _check_caches(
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
        kind, stride = _KINDS[group.manager_cls], math.lcm(*spans) // spans[number]
        shapes.append([(name, *_shape(spec)) for name, spec in group.kv_cache_specs.items()])
        by_split = _buffers(group, tensors, topology, model_heads)
        for split, buffers in by_split.items():
            numbers = [None if kind == "draft" else each for each in buffers.values()]
            shapes.append(split.meaning)
            stem = kind + (str(number) if len(groups) > 1 else "")
            stem += f"x{split.total}-{len(pools)}" if len(by_split) > 1 else ""
            layout = PoolLayout(stem + stage, buffers, page_size=1)
            for offset in range(stride):
                if (window := _window(kind, group, stride, offset)) == 0:
                    continue
                name = stem + (f".{offset}" if stride > 1 else "") + stage
                parts = len(split.hosted), split.hosted.start
                fmt = PageFormat(name, layout.part_bytes, *parts, chained=window is None)
                pools.append(Pool(layout, fmt, split.mine, name, numbers))
                tables.append(Table(fmt, number, kind, stride, offset, window))
    found = Description(pools, tables, digest(shapes))
    if not VLLM.is_tested() and (problem := layout_problem(cache_config, tensors, found)):
        raise UnsupportedCache(
            f"it misreads the cache of vLLM {VLLM.installed()}: {problem}. Upgrade ucm, or run "
            f"`pip install '{VLLM.requirement}'`."
        )
    return found


def layout_problem(
    cache_config: Any, tensors: Mapping[str, torch.Tensor], found: Description
) -> str | None:
    """The self-check. Groups overlay the same bytes, so each is checked by itself."""
    groups, blocks = cache_config.kv_cache_groups, cache_config.num_blocks
    views: dict[int, dict[Buffer, torch.Tensor]] = defaultdict(dict)
    for pool, table in zip(found.pools, found.tables, strict=True):
        views[table.group] |= {buffer: buffer.view for buffer in pool.layout.buffers}
    for number, held in views.items():
        specs = groups[number].kv_cache_specs
        for name, spec in specs.items():
            if (size := tensors[name].nbytes // blocks) != (planned := spec.real_page_size_bytes):
                return f"{name} has {size} bytes a block, and vLLM has planned {planned}"
        if problem := coverage.problem({name: tensors[name] for name in specs}, held.values()):
            return problem
    # A layer outside the groups must read the KV of one within them.
    places = {name: (each.data_ptr(), each.nbytes) for name, each in tensors.items()}
    grouped = {places.get(name) for group in groups for name in group.kv_cache_specs}
    return coverage.problem({n: tensors[n] for n in tensors if places[n] not in grouped}, ())


def _check_caches(caches: Iterable[tuple[str, Any, Any]]) -> None:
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
        if _KINDS[policy.manager_cls] == "state" and not policy.params.enable_prefix_caching:
            raise UnsupportedCache(
                "vLLM keeps a recurrent state at the end of a block only while it caches prefixes. "
                "Pass --enable-prefix-caching."
            )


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
) -> dict[Split, dict[Buffer, Numbers | None]]:
    by_split: dict[Split, dict[Buffer, Numbers | None]] = defaultdict(dict)
    seen = set()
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
        split = topology.by_token(split) if group.dcp_sharded else split
        try:
            buffer = Buffer.from_page_rows(
                blocks, 0, parts=len(split.mine), part_dim=3 if is_token_major else 2
            )
        except ValueError as error:
            raise UnsupportedCache(f"it cannot copy the layout of {name}: {error}") from error
        by_split[split][buffer] = _numbers(spec)
    return by_split


def _numbers(spec: Any) -> Numbers | None:
    """vLLM keeps fp8 as bytes. Read as e4m3, e5m2 only seems to differ by half as much."""
    if not isinstance(spec, AttentionSpec) or spec.kv_quant_mode not in _PLAIN_MODES:
        return None
    is_fp8 = spec.kv_quant_mode is KVQuantMode.FP8_PER_TENSOR and spec.dtype.itemsize == 1
    dtype, width = torch.float8_e4m3fn if is_fp8 else spec.dtype, spec.head_size + spec.head_size_v
    is_packed = spec.state_content_size_bytes != width * dtype.itemsize or (is_fp8 and width % 16)
    if is_packed or "ds_mla" in str(getattr(spec, "cache_dtype_str", "")):
        return None
    vectors = 2 if spec.head_size == spec.head_size_v else 1
    return Numbers(dtype, width // vectors, vectors) if dtype.is_floating_point else None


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


# What is read from a model's layers once vLLM has built them, before their weights load


def check_model(config: Any) -> None:
    """Raises UnsupportedCache for the layers that have been built with this `VllmConfig`."""
    try:
        found = compat.layer_caches(config)
    except Exception:
        return  # A layer may insist on its final block size. `describe_pools` checks it then.
    _check_caches(found)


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
