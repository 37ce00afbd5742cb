"""Token KV: MHA and GQA in every layout, MLA, DSA, and the pools that are made of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ucm.cache.base import WHOLE, Topology
from ucm.identity.namespace import digest
from ucm.integration.sglang.pools.base import FIRST_LAYER, KV, WINDOW, UnsupportedPool, sglang_class
from ucm.integration.sglang.pools.region import Region, check_covered, dtype_name

_ROWS_ARE_PAGES = {"nhd": False, "hnd": True, "vectorized_5d": True}
_FP4_METHODS = ("nvfp4", "fp4_mx_block16", "fp4_e4m3_block16")
_DEALT_POOLS = ("MLATokenToKVPool", "DSATokenToKVPool", "HybridLinearKVPool")
_INDEX_ENCODINGS = ("use_fp4_indexer", "uses_aiter_fp4_layout", "index_k_page8")


@dataclass(frozen=True)
class Place:
    """`source` says whose slots a pool uses; `layers` maps its own layers to the model's."""

    topology: Topology
    page_size: int
    source: str = KV
    model_heads: int = 0
    layers: Mapping[int, int] | None = None

    def layer(self, index: int) -> int:
        return index if self.layers is None else self.layers[index]


def attention_regions(pool: Any, place: Place) -> list[Region]:
    """Every tensor of `pool` that a restored prefix needs.

    The type must match exactly: SGLang's layer-split, sparse and no-op pools derive from the
    plain ones, and keep their data in other or additional tensors.
    """
    reader = _READERS.get(sglang_class(pool))
    if reader is None:
        raise UnsupportedPool(f"SGLang's KV pool {type(pool).__name__}")
    check_dealt(pool, place.topology)
    is_wrapper = reader is _beside_recurrent_layers  # The pool within it is checked.
    if not is_wrapper and pool.page_size * _ways(pool, place) != place.page_size:
        raise UnsupportedPool(
            f"a {type(pool).__name__} with pages of {pool.page_size} tokens under a prefix tree "
            f"with pages of {place.page_size}",
            f"Try --page-size {pool.page_size}",
        )
    regions = list(reader(pool, place))
    check_covered(pool, regions)
    return regions


def check_dealt(pool: Any, topology: Topology) -> None:
    """In other pools, the attention backend decides which rank holds a token, and in which row."""
    if topology.token_ranks > 1 and sglang_class(pool) not in _DEALT_POOLS:
        raise UnsupportedPool(
            f"decode context parallelism with a {type(pool).__name__}", "Drop --dcp-size"
        )


def _ways(pool: Any, place: Place) -> int:
    """To how many ranks the pool's tokens are dealt. Each has slot s in row s // that number."""
    ways = place.topology.token_ranks
    return ways if ways > 1 and pool.rows_are_dcp_collapsed else 1


def _keys_and_values(pool: Any, place: Place, dtype: Any = None) -> Iterator[Region]:
    layout = pool.kv_cache_layout
    if layout not in _ROWS_ARE_PAGES:
        raise UnsupportedPool(f"the KV layout {layout!r} of {type(pool).__name__}")
    for index, pair in enumerate(zip(pool.k_buffer, pool.v_buffer, strict=True)):
        split = place.topology.by_head(pool.head_num, place.model_heads)
        for name, tensor in zip("KV", pair, strict=True):
            label = f"{name} {dtype_name(pool.dtype)} {layout}"
            layer = place.layer(index)
            yield Region(label, tensor, layer, place.source, split, _ROWS_ARE_PAGES[layout], dtype)


def _plain_dtype(pool: Any) -> Any:
    is_packed = hasattr(pool, "kv_scale_buffer") or getattr(pool, "dsa_kv_cache_store_fp8", False)
    is_plain = pool.dtype.is_floating_point and "float4" not in str(pool.dtype)
    return pool.dtype if is_plain and not is_packed else None


def _mha(pool: Any, place: Place) -> Iterator[Region]:
    if any(getattr(pool, f"{kind}k_scale_buffer", None) is not None for kind in ("", "native_")):
        return _fp4(pool, place)
    return _keys_and_values(pool, place, _plain_dtype(pool))


def _fp4(pool: Any, place: Place) -> Iterator[Region]:
    """Packed values with block scales. Some kernels take these without waiting for their layer."""
    method = pool.quant_method
    if method.name not in _FP4_METHODS:
        what = f"a {type(pool).__name__} quantized by {type(method).__name__}"
        raise UnsupportedPool(what, "Choose another --kv-cache-dtype")
    encoding = method.name
    if method.needs_global_scale():
        # The same checkpoint gives other scales on another kind of GPU.
        encoding += f" scaled by {digest([method.k_scales_float, method.v_scales_float])}"
    split = place.topology.by_head(pool.head_num, place.model_heads)
    for name in ("k", "v", "k_scale", "v_scale", "native_k_scale", "native_v_scale"):
        label, paged = f"{name} {encoding}", name.startswith("native")
        for tensor in getattr(pool, f"{name}_buffer", None) or ():
            yield Region(label, tensor, FIRST_LAYER, place.source, split, paged)


def _mxfp8(pool: Any, place: Place) -> Iterator[Region]:
    yield from _keys_and_values(pool, place)
    paged = pool.mxfp8_sf_interleaved
    for pair in zip(pool.k_scale_buffer, pool.v_scale_buffer, strict=True):
        split = place.topology.by_head(pool.head_num, place.model_heads)
        for name, tensor in zip("KV", pair, strict=True):
            # get_kv_scale_buffer does not wait on the layer counter.
            yield Region(f"{name} scales", tensor, FIRST_LAYER, place.source, split, paged)


def _mla(pool: Any, place: Place) -> Iterator[Region]:
    label = f"latent {dtype_name(pool.dtype)}"
    if getattr(pool, "kv_scale_ue8m0", False):
        label += " ue8m0"
    split = place.topology.by_token(WHOLE) if _ways(pool, place) > 1 else WHOLE
    for index, tensor in enumerate(pool.kv_buffer):
        region = Region(label, tensor, place.layer(index), place.source, dtype=_plain_dtype(pool))
        yield replace(region, split=split, page_rows=pool.page_size)


def _mla_fp4(pool: Any, place: Place) -> Iterator[Region]:
    yield from _mla(pool, place)
    for tensor in pool.kv_scale_buffer:
        yield Region("latent scales", tensor, FIRST_LAYER, place.source)


def _dsa(pool: Any, place: Place) -> Iterator[Region]:
    from sglang.srt.layers.attention.dsa.utils import aiter_can_use_preshuffle_paged_mqa
    from sglang.srt.mem_cache import memory_pool

    if sglang_class(pool.index_key_cache) != "IndexKeyCache":
        raise UnsupportedPool(f"the DSA index keys of {type(pool.index_key_cache).__name__}")
    yield from _mla(pool, place)
    # AMD's kernels may shuffle the bytes within a page.
    label = "shuffled index keys" if aiter_can_use_preshuffle_paged_mqa() else "index keys"
    # Although its KV is dealt, each rank may keep the index keys of all tokens, in more rows.
    split, rows = WHOLE, _ways(pool, place)
    if rows > 1 and memory_pool.dsa_shards_index_k():
        split, rows = place.topology.by_token(WHOLE), 1
    for index, tensor in enumerate(pool.index_k_with_scale_buffer):
        yield Region(label, tensor, place.layer(index), place.source, split, page_rows=rows)


def _full_and_window(pool: Any, place: Place) -> Iterator[Region]:
    full: dict[int, int] = {}
    window: dict[int, int] = {}
    for layer_id, (index, is_window) in pool.layers_mapping.items():
        (window if is_window else full)[index] = layer_id - pool.start_layer
    yield from attention_regions(pool.full_kv_pool, replace(place, layers=full))
    # A draft may keep its window layers at the slots of the target's full attention.
    source = KV if getattr(pool, "swa_uses_full_indices", False) else WINDOW
    heads = place.topology.window_kv_heads if place.model_heads else 0
    window_place = replace(place, source=source, model_heads=heads, layers=window)
    yield from attention_regions(pool.swa_kv_pool, window_place)


def _beside_recurrent_layers(pool: Any, place: Place) -> Iterator[Region]:
    mapping = pool.full_attention_layer_id_mapping
    layers = {index: layer_id - pool.start_layer for layer_id, index in mapping.items()}
    yield from attention_regions(pool.full_kv_pool, replace(place, layers=layers))


def _minimax(pool: Any, place: Place) -> Iterator[Region]:
    """The indexer of a sparse layer has one KV head, which every rank computes in full."""
    yield from attention_regions(pool.main_pool, place)
    for inner, mapping in (
        (pool.index_kv_pool, pool.index_kv_layer_id_mapping),
        (pool.index_k_pool, pool.index_k_layer_id_mapping),
    ):
        layers = {index: layer_id - pool.start_layer for layer_id, index in mapping.items()}
        for region in attention_regions(inner, replace(place, layers=layers)) if layers else ():
            yield replace(region, label=f"index {region.label}", split=WHOLE)


def _keys_alone(pool: Any, place: Place) -> Iterator[Region]:
    split = place.topology.by_head(pool.head_num, place.model_heads)
    for index, tensor in enumerate(pool.k_buffer):
        yield Region(f"K {dtype_name(pool.dtype)}", tensor, place.layer(index), place.source, split)


def _minimax_nvfp4(pool: Any, place: Place) -> Iterator[Region]:
    """A row packs one page's values and scales, for all the heads of a rank."""
    split = place.topology.by_rank()
    for layer, row in enumerate(pool.main_pool.rows):
        yield Region("KV nvfp4", row, layer, place.source, split, rows_are_pages=True)
    for layer_id, index in pool.index_k_layer_id_mapping.items():
        row, layer = pool.index_k_pool.rows[index], layer_id - pool.start_layer
        yield Region("index keys nvfp4", row, layer, place.source, split, rows_are_pages=True)


_READERS: dict[str | None, Callable[[Any, Place], Iterator[Region]]] = {
    "MHATokenToKVPool": _mha,
    "MHATokenToKVPoolMXFP8": _mxfp8,
    "MHATokenToKOnlyPool": _keys_alone,
    "MLATokenToKVPool": _mla,
    "MLATokenToKVPoolFP4": _mla_fp4,
    "DSATokenToKVPool": _dsa,
    "HybridLinearKVPool": _beside_recurrent_layers,
    "MiniMaxSparseKVPool": _minimax,
    "MiniMaxM3Nvfp4KVPool": _minimax_nvfp4,
    "SWAKVPool": _full_and_window,
}


def is_deepseek_v4(pool: Any) -> bool:
    return sglang_class(pool) == "DeepSeekV4TokenToKVPool"


def deepseek_v4_regions(pool: Any, params: Any, components: set[Any]) -> tuple[list[Region], int]:
    """The regions of the target and its MTP layers, and the number of transfer layers.

    Window KV, compressed KV, index keys and compressor states are all in page rows. Which of them
    exist, and how they are cut into pages, changes with the kernels and from release to release. So
    the list is SGLang's own, the one that its built-in linkers use.
    """
    from sglang.srt.mem_cache.hybrid_cache.linker_pool_assembler import (
        resolve_hybrid_device_pool_group,
    )

    for draft in params.mtp_draft_device_pools:
        if not is_deepseek_v4(draft):
            raise UnsupportedPool(f"a draft's {type(draft).__name__} beside DeepSeek-V4")
    try:
        group = resolve_hybrid_device_pool_group(
            kvcache=pool, page_size=params.page_size, params=params, components=components
        )
    except (ValueError, NotImplementedError, AssertionError) as error:
        reason = str(error).rstrip(".")
        raise UnsupportedPool(f"this form of {type(pool).__name__} ({reason})") from error
    regions = [region for entry in group.entries for region in _entry_regions(entry)]
    # A window that is a ring per request is rebuilt after a restore, and has no pages.
    window = pool.swa_kv_pool if pool.swa_req_ring_size is None else None
    for inner in (window, *pool.kv_pools.values(), *pool.index_pools.values()):
        if inner is not None:
            check_covered(inner, regions)
    return regions, group.num_layers


def _entry_regions(entry: Any) -> Iterator[Region]:
    label = " ".join([entry.name.value.removeprefix("deepseek_v4_"), *_encoding(entry)])
    source = entry.indices_from_pool.value
    for layer, mapped in entry.layer_mapping.items():
        for index in (mapped,) if isinstance(mapped, int) else mapped:
            for tensors in entry.components:
                yield Region(label, tensors[index], layer, source, rows_are_pages=True)


def _encoding(entry: Any) -> Iterator[str]:
    """Words for whatever can change a page's bytes without changing its size."""
    inner = entry.device_pool
    yield dtype_name(getattr(inner, "dtype", entry.components[0][0].dtype))
    if (layout := getattr(inner, "kv_layout", None)) is not None:
        yield layout.value
    yield from (flag for flag in _INDEX_ENCODINGS if getattr(inner, flag, False))
