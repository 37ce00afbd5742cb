"""For a host tier that CUDA cannot register: the same kernels, through pinned buffers."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import cycle

import numpy as np

from ucm.transfer.base import Fence, MappedTier, Move
from ucm.transfer.cuda.gpu import Gpu, Pinned
from ucm.transfer.cuda.launcher import Blocks, Job, Launch, Launcher, Role
from ucm.transfer.device import BATCH_BYTES, batches
from ucm.transfer.layout import ByteArray, Int64Array, PoolLayout
from ucm.transfer.threaded import Parts, ThreadedCopier

# The CPU works on one buffer while a kernel works on the other.
_BUFFERS = 2


@dataclass(frozen=True)
class _Batch:
    """A kernel in flight, its rows in a pinned buffer, and their offsets in the host tier."""

    launch: Launch
    rows: ByteArray
    offsets: Int64Array


class BounceCopier(ThreadedCopier):
    name = "cuda-bounce"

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
        self._gpu = gpu
        page_bytes = max(pool.parts * _padded(pool.part_bytes) for pool in layouts)
        self._buffer_bytes = max(BATCH_BYTES // _BUFFERS, page_bytes)
        self._pinned: dict[Role, Pinned] = {}
        with ExitStack() as undo:
            for role in ("load", "offload"):
                self._pinned[role] = Pinned(gpu, _BUFFERS * self._buffer_bytes)
                undo.callback(self._pinned[role].free)
            self._launcher = Launcher(gpu, layouts, blocks)
            undo.callback(self._launcher.close)
            self._undo = undo.pop_all()

    def _to_pool(self, parts: Parts, layers: range) -> None:
        self._relay("load", parts.move, layers)

    def _to_host(self, parts: Parts) -> None:
        self._relay("offload", parts.move, range(self._num_layers))

    def _relay(self, role: Role, move: Move, layers: range) -> None:
        """Pass these layers' share of each part through the buffers, a batch of pages at a time."""
        layout = move.layout
        buffers = layout.buffers_in(layers)
        share = range(layout.starts[buffers.start], layout.starts[buffers.stop])
        cuts = batches(len(move.offsets), layout.parts * _padded(len(share)), self._buffer_bytes)
        in_flight: deque[_Batch] = deque()
        try:
            for cut, buffer in zip(cuts, cycle(range(_BUFFERS))):
                if len(in_flight) == _BUFFERS:
                    self._complete(role, in_flight.popleft())
                indices = move.indices[cut.start * layout.page_size : cut.stop * layout.page_size]
                pages = Move(layout, indices, move.offsets[cut])
                in_flight.append(self._start(role, pages, layers, share, buffer))
            while in_flight:
                self._complete(role, in_flight.popleft())
        finally:
            for batch in in_flight:
                batch.launch.finish()

    def _start(self, role: Role, move: Move, layers: range, share: range, buffer: int) -> _Batch:
        """`share` is the range of bytes that `layers` have in each part."""
        pinned, stride = self._pinned[role], _padded(len(share))
        wanted = move.offsets >= 0
        offsets = move.offsets[wanted] + share.start
        first = buffer * self._buffer_bytes
        rows = pinned.array[first : first + len(offsets) * stride].reshape(-1, stride)
        rows = rows[:, : len(share)]
        # The kernels add `share.start` to the address of a part.
        addresses = np.zeros(move.offsets.shape, np.int64)
        addresses[wanted] = pinned.device_address + first - share.start
        addresses[wanted] += np.arange(len(offsets)) * stride
        if role == "load":
            rows[:] = self._windows(len(share))[offsets]
        job = Job(move.layout, move.indices, addresses)
        return _Batch(self._launcher.start(role, [job], Fence(), [layers]), rows, offsets)

    def _complete(self, role: Role, batch: _Batch) -> None:
        batch.launch.finish_or_raise()
        if role == "offload":
            self._windows(batch.rows.shape[1])[batch.offsets] = batch.rows

    def close(self) -> None:
        super().close()
        self._gpu.select()
        self._undo.close()


def _padded(size_bytes: int) -> int:
    return -(-size_bytes // 16) * 16
