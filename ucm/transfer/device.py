"""What every copy path does alike: checking moves, fences, side streams and reading back."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ucm.transfer.base import Copier, Fence, MappedTier, Move, TransferError
from ucm.transfer.layout import ByteArray, Int64Array, PoolLayout

# Bounds the temporary device memory of a copy made with torch operations.
BATCH_BYTES = 32 << 20
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


def is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip


class Device:
    """The pools' device. `api` is its torch module, such as `torch.cuda`; None for the CPU."""

    def __init__(
        self, device: torch.device, forward_stream: Any = None, api: Any = None, driver: Any = None
    ) -> None:
        self.device = device
        self.forward_stream = forward_stream
        self.api = api
        if api is None and device.type != "cpu":
            self.api = torch.get_device_module(device)
        self.driver = _cuda_driver() if is_nvidia(device) else driver

    @contextmanager
    def beside_capture(self) -> Iterator[None]:
        """Wrap every device call that a worker thread makes in this.

        While one thread captures a graph in CUDA's default mode, a wait or an allocation in any
        other thread fails and spoils the capture, unless that other thread is in relaxed mode.
        Neither torch nor CuPy offers the call that sets the mode, so it goes to the driver.
        """
        driver, mode = self.driver, ctypes.pointer(ctypes.c_int(_RELAXED))
        exchanged = driver is not None and driver.cuThreadExchangeStreamCaptureMode(mode) == 0
        try:
            yield
        finally:
            if exchanged:
                driver.cuThreadExchangeStreamCaptureMode(mode)

    def fence(self, indices: Sequence[torch.Tensor]) -> Fence:
        copies = tuple(tensor.clone() for tensor in indices)
        if self.api is None:
            return Fence(copies)
        # The current stream produces the indices. The forward stream may still be writing the
        # pages to offload, or reading the slots to load on behalf of their previous owner.
        streams = (self.current_stream(), self.forward_stream)
        return Fence(copies, tuple(s.record_event() for s in streams if s is not None))

    def holds(self, tensor: torch.Tensor) -> bool:
        return bool(tensor.device == self.device)

    def current_stream(self) -> Any:
        return self.api.current_stream(self.device)

    def stream(self, role: str) -> Any:
        """A stream of torch's pool. Callers block on it, so sharing it would only cost time."""
        return None if self.api is None else self.api.Stream(self.device, priority=-1)

    @contextmanager
    def running_on(self, stream: Any) -> Iterator[None]:
        """Queue this thread's torch operations on `stream`, and wait for them on leaving."""
        if stream is None:
            yield
            return
        # A new thread starts on device 0. Going back there would create a context on that GPU.
        self.api.set_device(self.device)
        with self.beside_capture(), self.api.stream(stream):
            try:
                yield
            finally:
                stream.synchronize()


class DeviceCopier(Copier):
    """What every copy path does alike."""

    def __init__(
        self, layouts: Sequence[PoolLayout], host: MappedTier, num_layers: int, device: Device
    ) -> None:
        self._layouts = frozenset(layouts)
        self._chunks = Chunks(host)
        self._num_layers = num_layers
        self._device = device
        self._audit_stream = device.stream("audit")
        self._closed = False

    def _check_usable(self, moves: Sequence[Move]) -> None:
        if self._closed:
            raise TransferError("The copier is closed", "closed")
        for move in moves:
            if move.layout not in self._layouts:
                raise TransferError(f"The copier was not opened with {move.layout}", "bad_pool")

    def fence(self, indices: Sequence[torch.Tensor] = ()) -> Fence:
        return self._device.fence(indices)

    def read_back(self, move: Move) -> ByteArray:
        layout = move.layout
        with as_transfer_error(), self._device.running_on(self._audit_stream):
            pages = torch.from_numpy(page_numbers(layout, move.indices)).to(layout.device)
            stored = np.empty((len(pages), layout.parts, layout.part_bytes), np.uint8)
            for buffer, start in zip(layout.buffers, layout.starts, strict=False):
                share = stored[:, :, start : start + buffer.part_bytes]
                for batch in batches(len(pages), layout.parts * buffer.part_bytes):
                    share[batch] = buffer.view[pages[batch]].flatten(2).cpu().numpy()
        return stored


def batches(count: int, item_bytes: int, batch_bytes: int | None = None) -> Iterator[slice]:
    step = max(1, (batch_bytes or BATCH_BYTES) // item_bytes)
    return (slice(first, first + step) for first in range(0, count, step))


@contextmanager
def as_transfer_error() -> Iterator[None]:
    """torch and CuPy raise many types, and callers must handle them all in one way."""
    try:
        yield
    except TransferError:
        raise
    except Exception as error:
        raise TransferError(f"{type(error).__name__}: {error}") from error


class Chunks:
    """Finds the chunk that holds each part of a move."""

    def __init__(self, host: MappedTier) -> None:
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
        or not (indices.is_cpu or indices.device == layout.device)
    ):
        raise TransferError(
            f"Pool {layout.name} needs int64 offsets [pages, {layout.parts}] and integer indices "
            f"[pages * {layout.page_size}] on {layout.device} or the CPU, not {offsets.dtype} "
            f"{offsets.shape} and {indices.dtype} {tuple(indices.shape)} on {indices.device}",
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


@functools.cache
def _cuda_driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")
