"""The contract of a copier, which moves pages between device pools and the host tier.

    fence = copier.fence([indices])                    # scheduler thread
    move = Move(layout, fence.indices[0], offsets)
    load = copier.load([move], fence)                  # returns at once
    load.wait_layer(0); ...; ok = load.verdict()       # the bytes may still be on their way
    load.finish()                                      # at a later step, once load.done()

    copier.offload([move], fence)                      # a worker thread; blocks

The caller keeps the host slots pinned or reserved, and the device slots allocated, until `finish`
or `offload` has returned. By then nothing is being copied any more, even after a failure.
"""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ucm.transfer.layout import ByteArray, Int64Array, PoolLayout

SCRATCH_BYTES = 4096
# A GPU maps registered host memory with an entry of 8 bytes for each 4 KiB.
_HOST_BYTES_PER_TABLE_BYTE = 512
# The kernels, their workspaces, the private pools, and one batch of an audit.
_FIXED_BYTES = 64 << 20


class TransferError(Exception):
    """A copy or a copy path failed. `reason` is one word for a log field. A load's is one of:

    bad_index                        The slots are not whole, aligned pages of the pool.
    bad_offset, bad_shape, bad_pool  The copy was described wrongly, which is a bug in ucm.
    closed                           The copier was closed.
    copy_error                       CUDA or torch raised an error.
    """

    def __init__(self, message: str, reason: str = "copy_error") -> None:
        super().__init__(message)
        self.reason = reason


@dataclass(frozen=True)
class MappedTier:
    """The mapped host tier, which must stay mapped until the copier is closed.

    `chunks` are (offset, size) ranges that no part spans; each is registered with CUDA on its own.
    `scratch_offsets` name one range of SCRATCH_BYTES in each chunk that nobody else uses. The
    start-up round trip writes to those and to nothing else, and leaves out a chunk that has none.
    """

    address: int
    size: int
    chunks: Sequence[tuple[int, int]]
    is_tmpfs: bool
    scratch_offsets: Sequence[int] = ()

    def array(self) -> ByteArray:
        return bytes_at(self.address, self.size)


def device_cost_bytes(host_size: int) -> int:
    """An estimate of what a host tier of `host_size` bytes costs on each GPU that uses it."""
    return host_size // _HOST_BYTES_PER_TABLE_BYTE + _FIXED_BYTES


@dataclass(frozen=True)
class RegistrationCost:
    """What registering the host tier took. Other processes on the GPU can disturb the bytes."""

    seconds: float
    free_before_bytes: int
    free_after_bytes: int

    @property
    def device_bytes(self) -> int:
        return max(0, self.free_before_bytes - self.free_after_bytes)


def bytes_at(address: int, size_bytes: int) -> ByteArray:
    return np.ctypeslib.as_array((ctypes.c_uint8 * size_bytes).from_address(address))


@dataclass(frozen=True, eq=False)
class Move:
    """Some pages of one pool, and where their parts lie in the host tier.

    `indices` is a one-dimensional int32 or int64 tensor with `layout.page_size` slots per page. It
    is on the pool's device or on the CPU: leave it where it is, since a copy to the device would
    allocate. It must not change until the copy ends, which the copies in `Fence.indices` guarantee.
    `offsets` is [pages, layout.parts]: bytes from the start of the host tier, or -1 for a part to
    leave out.
    """

    layout: PoolLayout
    indices: torch.Tensor
    offsets: Int64Array

    @property
    def size_bytes(self) -> int:
        return int(np.count_nonzero(self.offsets >= 0)) * self.layout.part_bytes


@dataclass(frozen=True, eq=False)
class Fence:
    """The device work that a copy must wait for, and private copies of its index tensors."""

    indices: tuple[torch.Tensor, ...] = ()
    events: tuple[Any, ...] = ()


class Copy(ABC):
    """A copy in flight. `elapsed_ms` and `error` are valid once `finish` has returned."""

    elapsed_ms: float = 0.0
    error: TransferError | None = None

    @abstractmethod
    def wait_layer(self, layer: int) -> None:
        """Order the caller's next device work after the layers up to `layer`.

        This is a wait of the current stream on the CUDA path, and blocks on the others. It also
        returns when the load has failed, which `verdict` then tells.
        """

    def verdict(self) -> bool:
        """Whether the load succeeds. It returns as soon as that is known, often before the end.

        Call it once the forward pass is queued. After True, later work on the stream that called
        `wait_layer` runs after the whole load, the host slots must stay pinned until `finish`,
        and only a broken device can still fail it. After False, nothing is being copied any more.
        """
        return self.finish()

    @abstractmethod
    def done(self) -> bool:
        """Whether `finish` would return without waiting."""

    @abstractmethod
    def finish(self) -> bool:
        """Block until all writes have stopped; True if every byte arrived. Idempotent."""

    def finish_or_raise(self) -> None:
        self.finish()
        if self.error is not None:
            raise self.error


class FailedLoad(Copy):
    """A load that was refused before it wrote anything."""

    def __init__(self, error: TransferError) -> None:
        self.error = error

    def wait_layer(self, layer: int) -> None:
        return

    def done(self) -> bool:
        return True

    def finish(self) -> bool:
        return False


class Copier(ABC):
    """One copy path. Its methods may be called from several threads at once."""

    name: str  # "cuda", "cuda-bounce", "native" or "torch"
    load_bytes_per_s = 0.0  # measured when it was opened
    registration_cost: RegistrationCost | None = None  # only the "cuda" path registers the tier

    @abstractmethod
    def fence(self, indices: Sequence[torch.Tensor] = ()) -> Fence:
        """Copy `indices`, then mark the work queued so far on the current and forward streams.

        Call it on the scheduler thread. It does not wait. One fence may serve several copies.
        """

    @abstractmethod
    def load(self, moves: Sequence[Move], fence: Fence) -> Copy:
        """Start copying host to device, layer by layer. Never blocks; failures come in `finish`."""

    def fence_and_load(self, moves: Sequence[Move]) -> Copy:
        """`fence` and `load`, for moves whose indices may change once this has returned."""
        fence = self.fence([move.indices for move in moves])
        pairs = zip(moves, fence.indices, strict=True)
        return self.load([Move(move.layout, kept, move.offsets) for move, kept in pairs], fence)

    @abstractmethod
    def offload(self, moves: Sequence[Move], fence: Fence) -> None:
        """Copy device to host, and return when the CPU can read the bytes. Raises TransferError."""

    @abstractmethod
    def read_back(self, move: Move) -> ByteArray:
        """What the device holds, as stored parts: [pages, parts, part_bytes]. Blocks.

        For auditing a finished load. It uses plain torch indexing, so that it shares no fault with
        the fast paths, and ignores `move.offsets`. Raises TransferError.
        """

    @abstractmethod
    def close(self) -> None:
        """Wait for the copies in flight and let go of the host tier. Idempotent."""
