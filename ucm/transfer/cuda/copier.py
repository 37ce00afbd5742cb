"""The fast path on a GPU: kernels read and write the registered host tier directly."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import pairwise

import numpy as np

from ucm.logger import Progress, init_logger
from ucm.transfer.base import (
    Copy,
    FailedLoad,
    Fence,
    MappedTier,
    Move,
    RegistrationCost,
    TransferError,
)
from ucm.transfer.cuda.gpu import Gpu
from ucm.transfer.cuda.launcher import Blocks, Job, Launch, Launcher, Role
from ucm.transfer.device import Chunks, DeviceCopier, as_transfer_error
from ucm.transfer.layout import Int64Array, PoolLayout
from ucm.units import format_size

logger = init_logger(__name__)

# NVIDIA's driver pins the pages itself and does not count them against `ulimit -l`.
CAUSES = (
    "the GPU may have no memory left for its page tables, the host or the container may be short "
    "of memory, or a sandbox or hypervisor may forbid pinning shared memory (`dmesg` has the "
    "driver's reason, after NVRM)"
)
# Each group costs the scheduler thread a launch per pool and an event.
_MAX_GROUPS = 8


def layer_groups(num_layers: int) -> list[range]:
    """Layer 0 alone, so that the forward pass starts early; then the rest in even groups."""
    rest = min(_MAX_GROUPS, num_layers) - 1
    ends = [0, 1, *(1 + (num_layers - 1) * (i + 1) // rest for i in range(rest))]
    return [range(start, end) for start, end in pairwise(ends)]


class CudaCopier(DeviceCopier):
    name = "cuda"

    def __init__(
        self,
        layouts: Sequence[PoolLayout],
        host: MappedTier,
        num_layers: int,
        gpu: Gpu,
        blocks: Blocks,
    ) -> None:
        super().__init__(layouts, host, num_layers, gpu)
        self.blocks = blocks
        self.gpu = gpu
        self._groups = {"load": layer_groups(num_layers), "offload": [range(num_layers)]}
        self._registration = Registration(gpu, host)
        try:
            self._launcher = Launcher(gpu, layouts, blocks)
        except BaseException:
            self._registration.close()
            raise
        self.registration_cost = self._registration.cost

    def load(self, moves: Sequence[Move], fence: Fence) -> Copy:
        try:
            return self._start("load", moves, fence)
        except TransferError as error:
            return FailedLoad(error)

    def offload(self, moves: Sequence[Move], fence: Fence) -> None:
        with self.gpu.beside_capture():
            self._start("offload", moves, fence).finish_or_raise()

    def _start(self, role: Role, moves: Sequence[Move], fence: Fence) -> Launch:
        with as_transfer_error():
            self._check_usable(moves)
            jobs = [Job(m.layout, m.indices, self._registration.addresses(m)) for m in moves]
            return self._launcher.start(role, jobs, fence, self._groups[role])

    def close(self) -> None:
        self._closed = True
        self.gpu.select()
        try:
            self._launcher.close()
        finally:
            self._registration.close()


class Registration:
    """Registers every chunk or none. Each chunk has its own device address.

    Registering stalls the GPU, so it must not happen while serving.
    """

    def __init__(self, gpu: Gpu, host: MappedTier) -> None:
        self._chunks = Chunks(host)
        shifts: list[int] = []
        free_before_bytes = gpu.free_bytes()
        progress = Progress(logger, "Registering the RAM tier with the GPU", host.size)
        with ExitStack() as undo:
            for start, end in zip(self._chunks.starts, self._chunks.ends, strict=True):
                address = host.address + int(start)
                try:
                    gpu.register(address, int(end - start))
                    undo.callback(gpu.unregister, address)
                    shifts.append(gpu.device_address(address) - int(start))
                except RuntimeError as error:
                    raise TransferError(
                        f"CUDA cannot register chunk {len(shifts) + 1} of {len(host.chunks)} of "
                        f"the RAM tier ({error}): {CAUSES}. A lower UCM_HOST_SIZE may help",
                        "not_registered",
                    ) from error
                progress.update(int(end))
            self.cost = RegistrationCost(progress.elapsed_s, free_before_bytes, gpu.free_bytes())
            self._undo = undo.pop_all()
        self._shifts = np.array(shifts, dtype=np.int64)
        logger.info(
            "Registered the RAM tier of %s with the GPU in %.1f s. Free GPU memory went from "
            "%d MiB to %d MiB",
            format_size(host.size),
            self.cost.seconds,
            self.cost.free_before_bytes >> 20,
            self.cost.free_after_bytes >> 20,
        )

    def addresses(self, move: Move) -> Int64Array:
        """The checked device address of each part of a move, 0 where it is skipped."""
        chunk = self._chunks.locate(move)
        return np.where(chunk < 0, 0, move.offsets + self._shifts[chunk])

    def close(self) -> None:
        self._undo.close()
