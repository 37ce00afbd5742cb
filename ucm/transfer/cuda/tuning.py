"""Picks the launch shape: the fewest blocks that fill the link, leaving other SMs to compute."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack

import numpy as np
import torch

from ucm.transfer.base import Fence
from ucm.transfer.cuda.gpu import Gpu, Pinned
from ucm.transfer.cuda.launcher import Blocks, Job, Launcher, Role
from ucm.transfer.layout import Buffer, PoolLayout

CANDIDATES = (2, 4, 8, 16, 32)
_TOLERANCE = 1.05
_REPEATS = 3
# 16 MiB, as 8 heads with rows of 256 bytes.
_PAGES, _PAGE_SIZE, _PARTS, _ROW_BYTES = 128, 64, 8, 256


def fewest_blocks(times_ms: Mapping[int, float]) -> int:
    best_ms = min(times_ms.values())
    return min(blocks for blocks, ms in times_ms.items() if ms <= best_ms * _TOLERANCE)


def measure_blocks(gpu: Gpu) -> Blocks:
    """Time each candidate on private memory, which takes some tens of milliseconds."""
    with gpu.running_on(gpu.stream("tables")):
        shape = (_PAGES * _PAGE_SIZE, _PARTS, _ROW_BYTES)
        pool = torch.zeros(shape, dtype=torch.uint8, device=gpu.device)
        indices = torch.arange(len(pool), device=gpu.device)
    buffer = Buffer.from_token_rows(pool, 0, _PAGE_SIZE, parts=_PARTS)
    layout = PoolLayout("tuning", [buffer], _PAGE_SIZE)
    with ExitStack() as undo:
        pinned = Pinned(gpu, pool.numel())
        undo.callback(pinned.free)
        launcher = Launcher(gpu, [layout], Blocks(1, 1))
        undo.callback(launcher.close)
        addresses = pinned.device_address + np.arange(_PAGES * _PARTS) * layout.part_bytes
        job = Job(layout, indices, addresses.reshape(_PAGES, _PARTS))
        return Blocks(offload=_best(launcher, "offload", job), load=_best(launcher, "load", job))


def _best(launcher: Launcher, role: Role, job: Job) -> int:
    # Taking turns spreads the disturbance from other ranks, which measure at the same moment.
    times_ms = dict.fromkeys(CANDIDATES, float("inf"))
    for blocks in CANDIDATES * _REPEATS:
        launcher.blocks = Blocks(blocks, blocks)
        launch = launcher.start(role, [job], Fence(), [range(1)])
        launch.finish_or_raise()
        times_ms[blocks] = min(times_ms[blocks], launch.elapsed_ms)
    return fewest_blocks(times_ms)
