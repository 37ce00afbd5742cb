"""Tries the copy path of this machine on private memory, for `ucm doctor`."""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from ucm.transfer.base import SCRATCH_BYTES, Copier, MappedTier, Move, TransferError
from ucm.transfer.cuda.copier import CAUSES
from ucm.transfer.layout import Buffer, PoolLayout
from ucm.transfer.paths import open_copier
from ucm.transfer.trial import best_time_s

_LAYERS, _PAGE_SIZE, _PARTS, _ROW_BYTES = 8, 64, 8, 256
# Pages of 2 MiB. A GPU needs more of them before the time to launch counts for little.
_PAGES = {"cpu": 32, "cuda": 128}
_REPEATS = 3


@dataclass(frozen=True)
class SelfCheck:
    """`problem` is empty, or why the device's fast path does not work and how to mend it.

    The contiguous speeds are those of one plain copy of as many bytes, with pinned memory on a GPU.
    """

    device: str
    path: str
    load_bytes_per_s: float
    offload_bytes_per_s: float
    problem: str
    contiguous_load_bytes_per_s: float
    contiguous_offload_bytes_per_s: float


def selfcheck(copy_path: str = "auto", copy_blocks: int | None = None) -> SelfCheck:
    """Move 256 MiB each way on the current GPU, or 64 MiB on the CPU if there is none.

    Raises TransferError if a named path does not work, or under `auto` if no path does.
    """
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    if copy_path != "auto":
        return _try(device, copy_path, copy_blocks)
    try:
        return _try(device, "cuda" if on_gpu else "native", copy_blocks)
    except TransferError as error:
        return _try(device, "torch", copy_blocks, str(error.__cause__ or error))


@contextmanager
def private_host(size_bytes: int) -> Iterator[MappedTier]:
    """Shared memory like a host tier's: one chunk, with scratch in its first SCRATCH_BYTES."""
    flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
    with mmap.mmap(-1, size_bytes, flags) as memory:
        address = np.frombuffer(memory, np.uint8).ctypes.data
        yield MappedTier(address, size_bytes, [(0, size_bytes)], True, [0])


def _try(device: torch.device, path: str, blocks: int | None, problem: str = "") -> SelfCheck:
    shape = (_LAYERS * 2, _PAGES[device.type] * _PAGE_SIZE, _PARTS, _ROW_BYTES)
    pool = torch.randint(0, 256, shape, dtype=torch.uint8, device=device)
    buffers = (
        Buffer.from_token_rows(tensor, i // 2, _PAGE_SIZE, parts=_PARTS)
        for i, tensor in enumerate(pool)
    )
    layout = PoolLayout("selfcheck", buffers, _PAGE_SIZE)
    expected = torch.empty(shape, dtype=torch.uint8, pin_memory=pool.is_cuda)
    # These two return when the bytes have arrived.
    plain_offload_s = best_time_s(lambda: expected.copy_(pool), _REPEATS)
    plain_load_s = best_time_s(lambda: pool.copy_(expected), _REPEATS)
    with (
        private_host(SCRATCH_BYTES + pool.numel()) as host,
        closing(open_copier([layout], host, _LAYERS, copy_path=path, copy_blocks=blocks)) as copier,
    ):
        load_s, offload_s = _there_and_back(copier, layout, pool)
    if not torch.equal(pool.cpu(), expected):
        raise TransferError(f"the {copier.name} path restored wrong bytes", "mismatch")
    if copier.name == "cuda-bounce":
        problem = f"CUDA cannot register shared memory: {CAUSES}"
    return SelfCheck(
        device=torch.cuda.get_device_name(device) if pool.is_cuda else "cpu",
        path=copier.name,
        load_bytes_per_s=pool.numel() / load_s,
        offload_bytes_per_s=pool.numel() / offload_s,
        problem=problem,
        contiguous_load_bytes_per_s=pool.numel() / plain_load_s,
        contiguous_offload_bytes_per_s=pool.numel() / plain_offload_s,
    )


def _there_and_back(copier: Copier, layout: PoolLayout, pool: torch.Tensor) -> tuple[float, float]:
    slots = np.arange(layout.pages * _PARTS).reshape(-1, _PARTS)
    indices = torch.arange(layout.pages * _PAGE_SIZE, device=pool.device)
    moves = [Move(layout, indices, SCRATCH_BYTES + slots * layout.part_bytes)]
    offload_s = best_time_s(lambda: copier.offload(moves, copier.fence()), _REPEATS)
    pool.zero_()
    load_s = best_time_s(lambda: copier.load(moves, copier.fence()).finish_or_raise(), _REPEATS)
    return load_s, offload_s
