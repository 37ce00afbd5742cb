"""Describes one tensor of an SGLang pool as a `Region`, and groups regions into pools."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import xxhash

from ucm.cache.base import WHOLE, Numbers, Pool, Split
from ucm.integration import coverage
from ucm.integration.sglang.pools.base import KV, STATE, UnsupportedPool
from ucm.integration.versions import SGLANG
from ucm.store.options import PageFormat
from ucm.transfer.layout import Buffer, PoolLayout

# Dequantisation workspaces are filled before each use. Compression tails belong to a request, and
# are empty at a page boundary.
_SCRATCH = frozenset({"dq_k_buffer", "dq_v_buffer", "_compress_tail_k", "_compress_tail_score"})


@dataclass(frozen=True, eq=False)
class Region:
    """One layer's tensor. Its rows are tokens or whole pages, and `split` cuts dimension 1.

    Under decode context parallelism a page can be any other number of rows, `page_rows`.

    `label` says what it holds and in which encoding. It enters the namespace, so rewording one
    makes every stored page of that family miss.
    """

    label: str
    tensor: torch.Tensor
    layer: int
    source: str
    split: Split = WHOLE
    rows_are_pages: bool = False
    dtype: torch.dtype | None = None  # if it is plain KV, which a recheck can read
    page_rows: int = 0

    def buffer(self, page_size: int) -> Buffer:
        parts, page_size = len(self.split.mine), self.page_rows or page_size
        if self.rows_are_pages:
            return Buffer.from_page_rows(self.tensor, self.layer, parts=parts)
        return Buffer.from_token_rows(self.tensor, self.layer, page_size, parts=parts)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check_covered(pool: Any, regions: Sequence[Region]) -> None:
    """Refuse `pool` if it holds a tensor with a row per token or page that no region aliases.

    A newer SGLang may add one. Without this check, the model would read another request's data.
    """
    covered: dict[int, list[torch.Tensor]] = {}
    for region in regions:
        covered.setdefault(region.tensor.untyped_storage().data_ptr(), []).append(region.tensor)
    row_counts = {region.tensor.shape[0] for region in regions}
    tokens, is_tested = pool.size + pool.page_size, SGLANG.is_tested()
    row_counts |= {tokens, tokens // pool.page_size}
    for name, tensor in _tensors(pool):
        # One-dimensional tensors are tables of pointers or slots, unless they hold floats.
        holds_data = tensor.dim() > 1 or tensor.is_floating_point()
        if not (holds_data and tensor.numel() and row_counts.intersection(tensor.shape[:2])):
            continue
        if not (aliases := covered.get(tensor.untyped_storage().data_ptr())):
            raise UnsupportedPool(
                f"the buffer {type(pool).__name__}.{name}, which it would not restore",
                "Upgrade ucm",
            )
        if not is_tested:
            if tensor.is_contiguous():  # No slot names the rows after its last whole page.
                spare = tensor.nbytes % aliases[0][0].nbytes // tensor.element_size()
                tensor = tensor.flatten()[: tensor.numel() - spare]
            _self_check({f"{type(pool).__name__}.{name}": tensor}, aliases)


def _self_check(tensors: dict[str, torch.Tensor], views: Iterable[torch.Tensor]) -> None:
    if problem := coverage.problem(tensors, views):
        raise UnsupportedPool(f"the layout of this SGLang's pool, as {problem}", "Upgrade ucm")


def _tensors(pool: Any) -> Iterator[tuple[str, torch.Tensor]]:
    for name, value in vars(pool).items():
        if name in _SCRATCH:
            continue
        if isinstance(value, dict):
            value = list(value.values())
        for item in value if isinstance(value, list | tuple) else (value,):
            if isinstance(item, torch.Tensor):
                yield name, item


def assemble(regions: Iterable[Region], page_size: int) -> tuple[list[Pool], dict[str, str]]:
    """Group regions into as few pools as they allow, and describe each pool's stored bytes."""
    groups: dict[tuple[str, int], list[Region]] = {}
    for region in regions:
        # Layers that share another's KV or index keys keep a placeholder without rows.
        if region.tensor.numel():
            groups.setdefault((region.source, region.split.total), []).append(region)
    pools: list[Pool] = []
    ingredients = {}
    for (source, _), members in groups.items():
        earlier = sum(pool.source == source for pool in pools)
        name = f"{source}{earlier + 1}" if earlier else source
        members.sort(key=lambda region: region.layer)
        pools.append(_pool(name, members, 1 if source == STATE else page_size))
        ingredients[f"{name}_layout"] = _describe(pools[-1].layout, members)
    for source in () if SGLANG.is_tested() else {pool.source for pool in pools}:
        layouts = [pool.layout for pool in pools if pool.source == source]
        _self_check({}, [buffer.view for layout in layouts for buffer in layout.buffers])
    return pools, ingredients


def _pool(name: str, regions: Sequence[Region], page_size: int) -> Pool:
    source, split = regions[0].source, regions[0].split
    layout = PoolLayout(name, [region.buffer(page_size) for region in regions], page_size)
    page_format = PageFormat(
        pool=name,
        part_bytes=layout.part_bytes,
        parts=len(split.hosted),
        first_part=split.hosted.start,
        chained=source == KV,
    )
    numbers = [each.dtype and Numbers(each.dtype, each.tensor.shape[-1]) for each in regions]
    return Pool(layout, page_format, split.mine, source, numbers)


def _describe(layout: PoolLayout, regions: Sequence[Region]) -> str:
    """A summary for people, and a digest of the order and shape of every buffer in a part."""
    exact = "\n".join(
        f"{region.label} {region.layer} {buffer.part_bytes} {list(region.tensor.shape[2:])}"
        for region, buffer in zip(regions, layout.buffers, strict=True)
    )
    labels = ", ".join(sorted({region.label for region in regions}))
    splits = ", ".join(sorted({region.split.meaning for region in regions}))
    digest = xxhash.xxh3_64_hexdigest(exact.encode())
    return f"{labels}; {splits}; {layout.part_bytes} bytes a part; order {digest}"
