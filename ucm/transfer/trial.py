"""What a copy path is put through before it serves: a round trip, and timed copies.

They use private pools and the tier's scratch ranges, so no page of the engine or the tier changes.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack

import numpy as np
import torch

from ucm.transfer.base import SCRATCH_BYTES, Copier, Fence, MappedTier, Move, TransferError
from ucm.transfer.cuda.gpu import Gpu, Pinned
from ucm.transfer.cuda.launcher import Blocks, Job, Launcher, Role
from ucm.transfer.layout import Buffer, Int64Array, PoolLayout

_PROBE_PAGE_SIZE, _PROBE_PARTS = 4, 2
# One buffer for each width of access that the kernels have.
_PROBE_ROW_BYTES = (256, 36, 7)
_PART_STRIDE = SCRATCH_BYTES // _PROBE_PARTS
# This takes some milliseconds on a fast link, so that launch times and noise count for little.
SAMPLE_BYTES = 128 << 20
_PAGES, _PAGE_SIZE, _PARTS, _ROW_BYTES = 8, 64, 8, 256
# All ranks measure at the same moment, so a result can be noise. The candidates are small, so
# that a bad pick takes few SMs from the forward pass. Offloads get fewer: no request waits for one.
CANDIDATES: dict[Role, tuple[int, ...]] = {"load": (2, 4, 8), "offload": (2, 4)}
_TOLERANCE = 1.05
_REPEATS = 3


class Probe:
    """Bytes made by the CPU must reach the device and come back, in every chunk of the tier."""

    def __init__(self, host: MappedTier, device: torch.device) -> None:
        self._memory = host.array()
        self._scratch = np.array(host.scratch_offsets, dtype=np.int64)
        for offset in host.scratch_offsets:
            if not any(0 <= offset - start <= size - SCRATCH_BYTES for start, size in host.chunks):
                raise ValueError(f"The scratch range at {offset} is not within a chunk")
        slots = max(1, len(self._scratch)) * _PROBE_PAGE_SIZE
        self._tensors = [
            torch.zeros((slots, _PROBE_PARTS, width), dtype=torch.uint8, device=device)
            for width in _PROBE_ROW_BYTES
        ]
        buffers = [
            Buffer.from_token_rows(t, 0, _PROBE_PAGE_SIZE, parts=_PROBE_PARTS)
            for t in self._tensors
        ]
        self.layout = PoolLayout("probe", buffers, _PROBE_PAGE_SIZE)

    def check(self, copier: Copier) -> None:
        """Raises TransferError. It launches every kernel, since a first launch beside a forward
        pass could hang.

        Each direction is compared with the CPU's bytes on its own: a mapping of the wrong memory
        would survive a plain there-and-back.
        """
        pages, size = len(self._scratch), self.layout.part_bytes
        offsets = self._scratch[:, None] + np.arange(_PROBE_PARTS) * _PART_STRIDE
        where = offsets[:, :, None] + np.arange(size)
        # Unseeded, so that bytes left by an earlier check cannot pass for this one's.
        expected = np.random.default_rng().integers(0, 256, where.shape, dtype=np.uint8)
        fence = copier.fence([torch.arange(pages * _PROBE_PAGE_SIZE, device=self.layout.device)])
        move = Move(self.layout, fence.indices[0], offsets)

        self._memory[where] = expected
        load = copier.load([move], fence)
        load.wait_layer(0)
        load.finish_or_raise()
        self._compare("to the device", copier.read_back(move) != expected)

        self._memory[where] = ~expected
        copier.offload([move], fence)
        self._compare("from the device", self._memory[where] != expected)

    def _compare(self, direction: str, wrong: np.ndarray) -> None:
        if wrong.any():
            offset = self._scratch[wrong.any(axis=(1, 2))][0]
            raise TransferError(
                f"a test copy {direction} gave wrong bytes at offset {offset} of the RAM tier",
                "mismatch",
            )


def warm_read_back(copier: Copier, layouts: Sequence[PoolLayout]) -> None:
    """Load the torch kernels of an audit now: loading one beside a forward pass can hang it."""
    for layout in layouts:
        indices = torch.arange(layout.page_size).to(layout.device)
        copier.read_back(Move(layout, indices, np.full((1, layout.parts), -1)))


class TimingPool:
    """A private pool of 2 MiB, shaped like one layer of a model with eight KV heads.

    A timed copy visits its pages many times over, and so needs no more device memory than that.
    The speed is set by the link to host memory, where each byte is visited once.
    """

    def __init__(self, device: torch.device) -> None:
        shape = (2, _PAGES * _PAGE_SIZE, _PARTS, _ROW_BYTES)
        keys_and_values = torch.zeros(shape, dtype=torch.uint8, device=device)
        buffers = (Buffer.from_token_rows(t, 0, _PAGE_SIZE, parts=_PARTS) for t in keys_and_values)
        self.layout = PoolLayout("timing", buffers, _PAGE_SIZE)

    def move(self, chunks: list[tuple[int, int]]) -> Move:
        """A move of up to SAMPLE_BYTES from the start of these (offset, size) ranges."""
        part_bytes = self.layout.part_bytes
        runs: list[Int64Array] = [
            start + np.arange(min(size, SAMPLE_BYTES) // part_bytes) * part_bytes
            for start, size in chunks
        ]
        offsets = np.concatenate(runs)[: SAMPLE_BYTES // part_bytes]
        offsets = np.append(offsets, np.full(-len(offsets) % _PARTS, -1)).reshape(-1, _PARTS)
        indices = torch.arange(len(offsets) * _PAGE_SIZE) % (_PAGES * _PAGE_SIZE)
        return Move(self.layout, indices.to(self.layout.device), offsets)

    def load_bytes_per_s(self, copier: Copier, host: MappedTier) -> float:
        move = self.move(list(host.chunks))
        return move.size_bytes / best_time_s(
            lambda: copier.fence_and_load([move]).finish_or_raise()
        )


def best_time_s(action: Callable[[], object], repeats: int = 2) -> float:
    """The shortest of a few runs. The first one also pays for page faults."""
    times_s = []
    for _ in range(repeats):
        started_s = time.perf_counter()
        action()
        times_s.append(time.perf_counter() - started_s)
    return min(times_s)


def fewest_blocks(times_ms: Mapping[int, float]) -> int:
    best_ms = min(times_ms.values())
    return min(blocks for blocks, ms in times_ms.items() if ms <= best_ms * _TOLERANCE)


def measure_blocks(gpu: Gpu, pool: TimingPool) -> Blocks:
    """The fewest blocks that fill the link from private pinned memory. Other SMs can compute."""
    with ExitStack() as undo:
        pinned = Pinned(gpu, SAMPLE_BYTES)
        undo.callback(pinned.free)
        launcher = Launcher(gpu, [pool.layout], Blocks(1, 1))
        undo.callback(launcher.close)
        move = pool.move([(0, SAMPLE_BYTES)])
        fence = gpu.fence([move.indices])
        job = Job(pool.layout, fence.indices[0], pinned.device_address + move.offsets)
        return Blocks(*(_best(launcher, role, job, fence) for role in ("load", "offload")))


def _best(launcher: Launcher, role: Role, job: Job, fence: Fence) -> int:
    # Taking turns spreads the disturbance from other ranks over all candidates.
    times_ms = dict.fromkeys(CANDIDATES[role], float("inf"))
    for blocks in CANDIDATES[role] * _REPEATS:
        launcher.blocks = Blocks(blocks, blocks)
        launch = launcher.start(role, [job], fence, [range(1)])
        launch.finish_or_raise()
        times_ms[blocks] = min(times_ms[blocks], launch.elapsed_ms)
    return fewest_blocks(times_ms)
