"""For a host tier that CUDA cannot register: the same kernels, through a private pinned buffer."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np

from ucm.transfer.base import Fence, HostMemory, Move
from ucm.transfer.cuda.gpu import Gpu, Pinned
from ucm.transfer.cuda.launcher import Blocks, Job, Launcher, Role
from ucm.transfer.device import BATCH_BYTES, batches
from ucm.transfer.layout import PoolLayout
from ucm.transfer.threaded import Parts, ThreadedCopier


class BounceCopier(ThreadedCopier):
    name = "cuda-bounce"

    def __init__(
        self,
        layouts: Sequence[PoolLayout],
        host: HostMemory,
        num_layers: int,
        gpu: Gpu,
        blocks: Blocks,
    ) -> None:
        super().__init__(layouts, host, num_layers, gpu)
        self.blocks = blocks
        self._gpu = gpu
        size_bytes = max(BATCH_BYTES, *(pool.parts * _padded(pool.part_bytes) for pool in layouts))
        self._pinned: dict[Role, Pinned] = {}
        with ExitStack() as undo:
            for role in ("load", "offload"):
                self._pinned[role] = Pinned(gpu, size_bytes)
                undo.callback(self._pinned[role].free)
            self._launcher = Launcher(gpu, layouts, blocks)
            undo.callback(self._launcher.close)
            self._undo = undo.pop_all()

    def _to_pool(self, parts: Parts, layers: range) -> None:
        self._relay("load", parts.move, layers)

    def _to_host(self, parts: Parts) -> None:
        self._relay("offload", parts.move, range(self._num_layers))

    def _relay(self, role: Role, move: Move, layers: range) -> None:
        """Pass these layers' share of each part through the buffer, a batch of pages at a time."""
        layout, pinned = move.layout, self._pinned[role]
        buffers = layout.buffers_in(layers)
        start = layout.starts[buffers.start]
        size = layout.starts[buffers.stop] - start
        stride = _padded(size)
        for batch in batches(len(move.offsets), layout.parts * stride, pinned.array.size):
            offsets = move.offsets[batch]
            wanted = offsets >= 0
            shares = offsets[wanted] + start
            rows = pinned.array[: len(shares) * stride].reshape(-1, stride)[:, :size]
            # The kernels add `start` to the address of a part.
            addresses = np.zeros(offsets.shape, np.int64)
            addresses[wanted] = pinned.device_address - start + np.arange(len(shares)) * stride
            indices = move.indices[batch.start * layout.page_size : batch.stop * layout.page_size]
            if role == "load":
                rows[:] = self._windows(size)[shares]
            job = Job(layout, indices, addresses)
            self._launcher.start(role, [job], Fence(), [layers]).finish_or_raise()
            if role == "offload":
                self._windows(size)[shares] = rows

    def close(self) -> None:
        super().close()
        self._gpu.select()
        self._undo.close()


def _padded(size_bytes: int) -> int:
    return -(-size_bytes // 16) * 16
