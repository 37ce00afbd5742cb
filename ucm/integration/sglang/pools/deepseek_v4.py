"""DeepSeek-V4: window KV, compressed KV, index keys and compressor states, all in page rows.

Which of these exist, and how they are cut into pages, changes with the kernels and from release to
release. So the list is SGLang's own, the one that its built-in linkers use.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ucm.integration.sglang.pools.base import UnsupportedPool
from ucm.integration.sglang.pools.region import Region, dtype_name


def is_deepseek_v4(pool: Any) -> bool:
    # By name, since importing the class loads kernels that other models have no use for.
    kind = type(pool)
    return (kind.__module__, kind.__name__) == (
        "sglang.srt.mem_cache.deepseek_v4_memory_pool",
        "DeepSeekV4TokenToKVPool",
    )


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
    encoding = f"{dtype_name(pool.dtype)} {pool.kv_layout.value}"
    regions = [region for entry in group.entries for region in _regions(entry, encoding)]
    return regions, group.num_layers


def _regions(entry: Any, encoding: str) -> Iterator[Region]:
    label = f"{entry.name.value} {encoding}"
    source = entry.indices_from_pool.value
    for layer, mapped in entry.layer_mapping.items():
        for index in (mapped,) if isinstance(mapped, int) else mapped:
            for tensors in entry.components:
                yield Region(label, tensors[index], layer, source, rows_are_pages=True)
