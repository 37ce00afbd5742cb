"""The checks that keep every copy inside the host tier and the pool."""

from __future__ import annotations

import numpy as np
import torch

from ucm.transfer.base import HostMemory, Move, TransferError
from ucm.transfer.layout import Int64Array, PoolLayout


class Chunks:
    """Finds the chunk that holds each part of a move."""

    def __init__(self, host: HostMemory) -> None:
        chunks = np.array(sorted(host.chunks), dtype=np.int64).reshape(-1, 2)
        self.starts: Int64Array = chunks[:, 0].copy()
        self.ends: Int64Array = chunks.sum(axis=1)
        if (
            not len(chunks)
            or self.starts[0] < 0
            or self.ends[-1] > host.size
            or (self.starts[1:] < self.ends[:-1]).any()
        ):
            raise ValueError(f"Chunks must be disjoint ranges within {host.size} bytes")

    def locate(self, move: Move) -> Int64Array:
        """Check a move without reading its indices. Returns each part's chunk, -1 if skipped."""
        check_shapes(move)
        offsets = move.offsets
        chunk = np.searchsorted(self.starts, offsets, side="right") - 1
        good = (offsets <= self.ends[chunk] - move.layout.part_bytes) & (chunk >= 0)
        good |= offsets == -1
        if not good.all():
            raise TransferError(
                f"Pool {move.layout.name}: the part of {move.layout.part_bytes} bytes at offset "
                f"{offsets[~good][0]} is not within one chunk of the host tier",
                "bad_offset",
            )
        return chunk


def check_shapes(move: Move) -> None:
    layout, indices, offsets = move.layout, move.indices, move.offsets
    if (
        offsets.dtype != np.int64
        or offsets.shape[1:] != (layout.parts,)
        or indices.dtype not in (torch.int32, torch.int64)
        or indices.shape != (len(offsets) * layout.page_size,)
        or indices.device != layout.device
    ):
        raise TransferError(
            f"Pool {layout.name} needs int64 offsets [pages, {layout.parts}] and integer indices "
            f"[pages * {layout.page_size}] on {layout.device}, not {offsets.dtype} {offsets.shape} "
            f"and {indices.dtype} {tuple(indices.shape)} on {indices.device}",
            "bad_shape",
        )


def bad_indices(name: str) -> TransferError:
    return TransferError(f"Pool {name}: the indices are not whole pages of the pool", "bad_index")


def page_numbers(layout: PoolLayout, indices: torch.Tensor) -> Int64Array:
    """The checked page of each run of indices. On a GPU this waits for the current stream."""
    slots = indices.cpu().numpy().astype(np.int64, copy=False)
    if slots.size % layout.page_size:
        raise bad_indices(layout.name)
    slots = slots.reshape(-1, layout.page_size)
    pages = slots[:, 0] // layout.page_size
    # A rising run from a page's first slot to its last is that page.
    first = pages * layout.page_size
    ends_match = (slots[:, 0] == first) & (slots[:, -1] == first + layout.page_size - 1)
    in_pool = (pages >= 0) & (pages < layout.pages)
    if not ((ends_match & in_pool).all() and (slots[:, 1:] > slots[:, :-1]).all()):
        raise bad_indices(layout.name)
    return pages
