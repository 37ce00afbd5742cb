"""Where a pool's pages lie in device memory, and the order of their bytes in the host tier.

A page has `parts` parts (KV heads, usually), which are stored apart so that any TP size can read
them. One stored part is its share of every buffer, in layer order, with no padding:

    | layer 0: K rows | layer 0: V rows | layer 1: K rows | layer 1: V rows | ...
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import numpy.typing as npt
import torch

Int64Array = npt.NDArray[np.int64]
ByteArray = npt.NDArray[np.uint8]

BUFFER_ROW_BYTES = 64  # one row of PoolLayout.table()


@dataclass(frozen=True, eq=False)
class Buffer:
    """One tensor of a pool, which is restored before the transfer layer `layer` may run.

    `view` aliases the tensor as bytes, shaped [pages, parts, rows, row_bytes]. The last dimension
    is contiguous and the other strides are free. The constructors keep the tensor's logical order
    of elements within a part, so the stored bytes do not depend on strides.
    """

    view: torch.Tensor
    layer: int

    def __post_init__(self) -> None:
        view = self.view
        if view.dtype != torch.uint8 or view.dim() != 4 or view.stride(3) != 1 or not view.numel():
            raise ValueError(
                "A buffer's view must be non-empty uint8 [pages, parts, rows, row_bytes] with "
                f"contiguous rows, not {view.dtype} {tuple(view.shape)}, strides {view.stride()}"
            )
        if self.layer < 0:
            raise ValueError(f"A buffer's layer cannot be negative: {self.layer}")

    @classmethod
    def from_page_rows(
        cls, tensor: torch.Tensor, layer: int, *, parts: int = 1, part_dim: int = 1
    ) -> Buffer:
        """Describe a tensor whose first dimension is pages (or slots of recurrent state).

        Dimension `part_dim` is cut into `parts` equal parts.
        """
        sizes, strides = _in_bytes(tensor)
        return cls(_byte_view(tensor, sizes, strides, parts, _checked(part_dim, tensor)), layer)

    @classmethod
    def from_token_rows(
        cls, tensor: torch.Tensor, layer: int, page_size: int, *, parts: int = 1, part_dim: int = 1
    ) -> Buffer:
        """Describe a tensor in which `page_size` consecutive rows make a page.

        Dimension `part_dim` is cut into `parts` equal parts. Rows after the last whole page are
        never touched.
        """
        if page_size < 1:
            raise ValueError(f"page_size must be positive, not {page_size}")
        sizes, strides = _in_bytes(tensor)
        sizes[:1] = [sizes[0] // page_size, page_size]
        strides[:1] = [strides[0] * page_size, strides[0]]
        return cls(_byte_view(tensor, sizes, strides, parts, _checked(part_dim, tensor) + 1), layer)

    @property
    def pages(self) -> int:
        return self.view.shape[0]

    @property
    def parts(self) -> int:
        return self.view.shape[1]

    @property
    def rows(self) -> int:
        return self.view.shape[2]

    @property
    def row_bytes(self) -> int:
        return self.view.shape[3]

    @property
    def part_bytes(self) -> int:
        """This buffer's share of one stored part."""
        return self.rows * self.row_bytes


class PoolLayout:
    """The buffers that one tensor of slot indices addresses, and that are stored together.

    A page is named by `page_size` consecutive indices, the first a multiple of `page_size`; it is
    row `first // page_size` of every buffer's view. Recurrent state has a `page_size` of 1. A layer
    may have any number of buffers, which keep the order they are given in.
    """

    def __init__(self, name: str, buffers: Iterable[Buffer], page_size: int) -> None:
        self.name = name
        self.buffers = tuple(sorted(buffers, key=lambda buffer: buffer.layer))
        self.page_size = page_size
        if not self.buffers or page_size < 1:
            raise ValueError(f"Pool {name} needs at least one buffer and a positive page size")
        if len({(buffer.parts, buffer.view.device) for buffer in self.buffers}) > 1:
            raise ValueError(f"The buffers of pool {name} differ in device or number of parts")
        self.device: torch.device = self.buffers[0].view.device
        self.parts = self.buffers[0].parts
        self.pages = min(buffer.pages for buffer in self.buffers)
        self._layers = [buffer.layer for buffer in self.buffers]
        # Buffer i fills bytes starts[i] to starts[i + 1] of a stored part.
        self.starts = tuple(accumulate((buffer.part_bytes for buffer in self.buffers), initial=0))
        self.part_bytes = self.starts[-1]
        if self.part_bytes >= 1 << 31:
            raise ValueError(f"One part of a page of pool {name} exceeds 2 GiB")

    def __repr__(self) -> str:
        return f"PoolLayout({self.name}: {self.pages} x {self.parts} x {self.part_bytes} bytes)"

    def buffers_in(self, layers: range) -> range:
        """The positions in `buffers` of those that belong to consecutive `layers`."""
        first = bisect_left(self._layers, layers.start)
        return range(first, bisect_left(self._layers, layers.stop))

    def table(self) -> Int64Array:
        """One row per buffer, laid out as `struct Buffer` in csrc/transfer/buffer.h."""
        return np.array(
            [
                (b.view.data_ptr(), *b.view.stride()[:3], b.rows, b.row_bytes, start, b.layer)
                for b, start in zip(self.buffers, self.starts[:-1], strict=True)
            ],
            dtype=np.int64,
        )


def _checked(part_dim: int, tensor: torch.Tensor) -> int:
    if not 1 <= part_dim < max(tensor.dim(), 2):
        raise ValueError(f"part_dim {part_dim} is not an inner dimension of {tuple(tensor.shape)}")
    return part_dim


def _in_bytes(tensor: torch.Tensor) -> tuple[list[int], list[int]]:
    """Sizes and byte strides, with the bytes of an element as one more dimension."""
    item = tensor.element_size()
    return [*tensor.shape, item], [*(stride * item for stride in tensor.stride()), 1]


def _byte_view(
    tensor: torch.Tensor, sizes: list[int], strides: list[int], parts: int, part_dim: int
) -> torch.Tensor:
    if parts < 1 or sizes[part_dim] % parts or not all(sizes):
        raise ValueError(f"A tensor of {tuple(tensor.shape)} has no page of {parts} equal parts")
    sizes[part_dim] //= parts
    part_stride = sizes[part_dim] * strides[part_dim] if parts > 1 else 0
    runs = _merge(sizes[1:], strides[1:])
    if len(runs) > 2:
        raise ValueError(
            f"A page of a tensor of {tuple(tensor.shape)} with strides {tensor.stride()} is not "
            "evenly spaced runs of bytes: permute it into memory order, or describe it in slices"
        )
    row_bytes = runs[0][0]
    rows, row_stride = runs[1] if len(runs) == 2 else (1, row_bytes)
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(
        tensor.untyped_storage(),
        tensor.storage_offset() * tensor.element_size(),
        (sizes[0], parts, rows, row_bytes),
        (strides[0], part_stride, row_stride, 1),
    )


def _merge(sizes: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """The fewest (size, stride) dimensions that visit the same bytes in order, innermost first."""
    runs = [(1, 1)]
    for size, stride in zip(reversed(sizes), reversed(strides), strict=True):
        inner_size, inner_stride = runs[-1]
        if stride == inner_size * inner_stride:
            runs[-1] = (inner_size * size, inner_stride)
        elif size > 1:
            runs.append((size, stride))
    return runs
