"""Tries the copy path of this machine on private memory, for `ucm doctor`."""

from __future__ import annotations

import mmap
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from ucm.transfer.base import SCRATCH_BYTES, Copier, HostMemory, Move, TransferError
from ucm.transfer.layout import Buffer, PoolLayout
from ucm.transfer.paths import open_copier

_LAYERS, _PAGES, _PAGE_SIZE, _PARTS, _ROW_BYTES = 8, 32, 64, 8, 256


@dataclass(frozen=True)
class SelfCheck:
    """`problem` is empty, or why the device's fast path does not work and how to mend it."""

    device: str
    path: str
    load_bytes_per_s: float
    offload_bytes_per_s: float
    problem: str


def selfcheck(copy_path: str = "auto", copy_blocks: int | None = None) -> SelfCheck:
    """Move 64 MiB each way on the current GPU, or on the CPU if there is none.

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
def private_host(size_bytes: int) -> Iterator[HostMemory]:
    """Shared memory like a host tier's: one chunk, with scratch in its first SCRATCH_BYTES."""
    flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
    with mmap.mmap(-1, size_bytes, flags) as memory:
        address = np.frombuffer(memory, np.uint8).ctypes.data
        yield HostMemory(address, size_bytes, [(0, size_bytes)], True, [0])


def _try(device: torch.device, path: str, blocks: int | None, problem: str = "") -> SelfCheck:
    shape = (_LAYERS * 2, _PAGES * _PAGE_SIZE, _PARTS, _ROW_BYTES)
    pool = torch.randint(0, 256, shape, dtype=torch.uint8, device=device)
    buffers = (
        Buffer.from_token_rows(tensor, i // 2, _PAGE_SIZE, parts=_PARTS)
        for i, tensor in enumerate(pool)
    )
    layout = PoolLayout("selfcheck", buffers, _PAGE_SIZE)
    with (
        private_host(SCRATCH_BYTES + pool.numel()) as host,
        closing(open_copier([layout], host, _LAYERS, copy_path=path, copy_blocks=blocks)) as copier,
    ):
        load_s, offload_s = _there_and_back(copier, layout, pool)
    if copier.name == "cuda-bounce":
        problem = "CUDA cannot register shared memory: raise the limit on locked memory (ulimit -l)"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    return SelfCheck(name, copier.name, pool.numel() / load_s, pool.numel() / offload_s, problem)


def _there_and_back(copier: Copier, layout: PoolLayout, pool: torch.Tensor) -> tuple[float, float]:
    offsets = SCRATCH_BYTES + np.arange(_PAGES * _PARTS).reshape(_PAGES, -1) * layout.part_bytes
    moves = [Move(layout, torch.arange(_PAGES * _PAGE_SIZE, device=pool.device), offsets)]
    expected = pool.clone()
    offload_s = _median_s(lambda: copier.offload(moves, copier.fence()))
    pool.zero_()
    load_s = _median_s(lambda: copier.load(moves, copier.fence()).finish_or_raise())
    if not torch.equal(pool, expected):
        raise TransferError(f"the {copier.name} path restored wrong bytes", "mismatch")
    return load_s, offload_s


def _median_s(action: Callable[[], None]) -> float:
    times_s = []
    for _ in range(3):
        started_s = time.perf_counter()
        action()
        times_s.append(time.perf_counter() - started_s)
    return statistics.median(times_s)
