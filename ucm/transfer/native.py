"""The fast path for pools in CPU memory: C++ threads copy layer by layer, without the GIL."""

from __future__ import annotations

import importlib
import os
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from ucm.transfer.base import Copy, FailedLoad, Fence, MappedTier, Move, TransferError
from ucm.transfer.device import Device, DeviceCopier, as_transfer_error, check_shapes, page_numbers
from ucm.transfer.layout import PoolLayout

# Work on a CPU has ended by the time its fence is made, so there is nothing to wait for.
_NO_FENCE = Fence()


def default_workers() -> int:
    """A few threads fill a memory bus, and the forward pass needs the other cores."""
    return max(1, min(4, len(os.sched_getaffinity(0)) // 4))


class NativeLoad(Copy):
    def __init__(self, job: Any, last_layer: int) -> None:
        self._job = job
        self._last_layer = last_layer

    def wait_layer(self, layer: int) -> None:
        self._job.wait_layer(layer)

    def done(self) -> bool:
        return bool(self._job.done())

    def finish(self) -> bool:
        self._job.wait_layer(self._last_layer)
        self.elapsed_ms = self._job.elapsed_ms()
        return True


class NativeCopier(DeviceCopier):
    """A thread that waits for a copy joins in, so `workers + 1` threads may be copying."""

    name = "native"

    def __init__(
        self,
        layouts: Sequence[PoolLayout],
        host: MappedTier,
        num_layers: int,
        device: Device,
        workers: int | None = None,
    ) -> None:
        super().__init__(layouts, host, num_layers, device)
        try:
            extension = importlib.import_module("ucm.transfer._copy")
        except ImportError as error:
            raise TransferError(
                f"the C++ copy does not import ({error}): install ucm with `pip install .`"
            ) from error
        chunks = self._chunks.starts, self._chunks.ends
        self._pools = {
            each: extension.Pool(each.table(), each.page_size, each.pages, each.part_bytes, *chunks)
            for each in layouts
        }
        self._host_address = host.address
        self._threads = extension.CopyThreads(default_workers() if workers is None else workers)
        # Also at exit or collection, so that no thread copies after the tensors are gone.
        self._stop = weakref.finalize(self, self._threads.close)

    def load(self, moves: Sequence[Move], fence: Fence) -> Copy:
        try:
            return self._start(moves, to_pool=True)
        except TransferError as error:
            return FailedLoad(error)

    def fence_and_load(self, moves: Sequence[Move]) -> Copy:
        return self.load(moves, _NO_FENCE)  # which has read the indices when it returns

    def offload(self, moves: Sequence[Move], fence: Fence) -> None:
        self._start(moves, to_pool=False).finish()

    def _start(self, moves: Sequence[Move], to_pool: bool) -> NativeLoad:
        try:
            arguments = self._arguments(moves)
            job = self._threads.start(arguments, self._host_address, self._num_layers, to_pool)
        except Exception as error:
            self._raise_explained(error, moves)
        return NativeLoad(job, self._num_layers - 1)

    def _arguments(self, moves: Sequence[Move]) -> list[tuple[Any, ...]]:
        self._check_usable(moves)
        arguments = []
        for move in moves:
            check_shapes(move)
            slots, offsets = move.indices, np.ascontiguousarray(move.offsets)
            is_wide = slots.dtype is torch.int64
            pool = self._pools[move.layout]
            arguments.append((pool, slots.data_ptr(), slots.stride(0), is_wide, offsets))
        return arguments

    def _raise_explained(self, error: Exception, moves: Sequence[Move]) -> NoReturn:
        """The extension only says that a move is out of bounds. The slower checks say how."""
        with as_transfer_error():
            if isinstance(error, IndexError):
                for move in moves:
                    self._chunks.locate(move)
                    page_numbers(move.layout, move.indices)
            raise error

    def close(self) -> None:
        self._closed = True
        self._stop()
