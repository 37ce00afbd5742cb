"""DeepSeek-V4: window KV, compressed KV, index keys and compressor states, all in page rows.

Which of these exist, and how they are cut into pages, changes with the kernels and from release to
release. So the list is SGLang's own, the one that its built-in linkers use.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ucm.integration.sglang.pools.base import UnsupportedPool, sglang_class
from ucm.integration.sglang.pools.coverage import check_covered
from ucm.integration.sglang.pools.region import Region, dtype_name

_INDEX_ENCODINGS = ("use_fp4_indexer", "uses_aiter_fp4_layout", "index_k_page8")


def is_deepseek_v4(pool: Any) -> bool:
    return sglang_class(pool) == "DeepSeekV4TokenToKVPool"


def deepseek_v4_regions(pool: Any, params: Any, components: set[Any]) -> tuple[list[Region], int]:
    """The regions of the target and its MTP layers, and the number of transfer layers."""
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
    regions = [region for entry in group.entries for region in _regions(entry)]
    # A window that is a ring per request is rebuilt after a restore, and has no pages.
    window = pool.swa_kv_pool if pool.swa_req_ring_size is None else None
    for inner in (window, *pool.kv_pools.values(), *pool.index_pools.values()):
        if inner is not None:
            check_covered(inner, regions)
    return regions, group.num_layers


def _regions(entry: Any) -> Iterator[Region]:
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
