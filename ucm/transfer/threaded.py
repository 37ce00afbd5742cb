"""The slower copy paths, whose loads a Python thread drives: their base, and plain torch."""

from __future__ import annotations

import threading
import time
from abc import abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from ucm.transfer.base import Copy, FailedLoad, Fence, MappedTier, Move, TransferError
from ucm.transfer.device import Device, DeviceCopier, as_transfer_error, batches, page_numbers
from ucm.transfer.layout import ByteArray, Int64Array, PoolLayout


@dataclass(frozen=True)
class Parts:
    """The parts that a move does not skip: the page, part number and host offset of each."""

    move: Move
    pages: Int64Array
    numbers: Int64Array
    offsets: Int64Array

    @classmethod
    def of(cls, move: Move) -> Parts:
        rows, numbers = np.nonzero(move.offsets >= 0)
        pages = page_numbers(move.layout, move.indices)
        return cls(move, pages[rows], numbers.copy(), move.offsets[rows, numbers])


class ThreadedLoad(Copy):
    def __init__(self) -> None:
        self._started_s = time.perf_counter()
        self._changed = threading.Condition()
        self._layers_done = 0
        self._ended = False

    def advance(self, layers_done: int) -> None:
        with self._changed:
            self._layers_done = layers_done
            self._changed.notify_all()

    def end(self, error: TransferError | None) -> None:
        with self._changed:
            self.error = error
            self.elapsed_ms = (time.perf_counter() - self._started_s) * 1e3
            self._ended = True
            self._changed.notify_all()

    def wait_layer(self, layer: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._ended or self._layers_done > layer)

    def done(self) -> bool:
        return self._ended

    def finish(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._ended)
        return self.error is None


class ThreadedCopier(DeviceCopier):
    """Waits for the fence on the CPU, then makes blocking copies."""

    def __init__(
        self, layouts: Sequence[PoolLayout], host: MappedTier, num_layers: int, device: Device
    ) -> None:
        super().__init__(layouts, host, num_layers, device)
        self._host = host.array()
        self._load_stream = device.stream("load")
        self._offload_stream = device.stream("offload")
        self._loader = ThreadPoolExecutor(1, "ucm-load")
        self._offloading = threading.Lock()

    @abstractmethod
    def _to_pool(self, parts: Parts, layers: range) -> None:
        """Copy these layers' share of the parts. The load stream is current."""

    @abstractmethod
    def _to_host(self, parts: Parts) -> None:
        """Copy the parts. The offload stream is current."""

    def _windows(self, size_bytes: int) -> ByteArray:
        """The host tier as [offset, size_bytes], so that one indexing moves many runs of bytes."""
        return np.lib.stride_tricks.sliding_window_view(self._host, size_bytes, writeable=True)

    def load(self, moves: Sequence[Move], fence: Fence) -> Copy:
        load = ThreadedLoad()
        try:
            with as_transfer_error():
                self._check_usable(moves)
                self._loader.submit(self._run_load, load, tuple(moves), fence)
        except TransferError as error:
            return FailedLoad(error)
        return load

    def _run_load(self, load: ThreadedLoad, moves: Sequence[Move], fence: Fence) -> None:
        try:
            with as_transfer_error():
                with self._device.running_on(self._load_stream):
                    all_parts = self._await_parts(moves, fence)
                for layer in range(self._num_layers):
                    self._load_layer(all_parts, layer)
                    load.advance(layer + 1)
        except TransferError as error:
            load.end(error)
        else:
            load.end(None)

    def _load_layer(self, all_parts: Sequence[Parts], layer: int) -> None:
        layers = range(layer, layer + 1)
        with self._device.running_on(self._load_stream):
            for parts in all_parts:
                if parts.move.layout.buffers_in(layers):
                    self._to_pool(parts, layers)

    def offload(self, moves: Sequence[Move], fence: Fence) -> None:
        with self._offloading, as_transfer_error():
            self._check_usable(moves)
            with self._device.running_on(self._offload_stream):
                for parts in self._await_parts(moves, fence):
                    self._to_host(parts)

    def _await_parts(self, moves: Sequence[Move], fence: Fence) -> list[Parts]:
        for move in moves:
            self._chunks.locate(move)
        for event in fence.events:
            event.synchronize()
        return [Parts.of(move) for move in moves]

    def close(self) -> None:
        with self._offloading:
            self._closed = True
        self._loader.shutdown()


class TorchCopier(ThreadedCopier):
    """The last resort: it works on any device and needs no pinned memory."""

    name = "torch"

    @torch.inference_mode()  # the pool may have been described in that mode
    def _to_pool(self, parts: Parts, layers: range) -> None:
        layout = parts.move.layout
        pages, numbers = _on_device(parts)
        for position in layout.buffers_in(layers):
            buffer, offsets = layout.buffers[position], parts.offsets + layout.starts[position]
            for batch in batches(len(offsets), buffer.part_bytes):
                data = torch.from_numpy(self._windows(buffer.part_bytes)[offsets[batch]])
                rows = data.to(layout.device).view(-1, buffer.rows, buffer.row_bytes)
                buffer.view[pages[batch], numbers[batch]] = rows

    def _to_host(self, parts: Parts) -> None:
        layout = parts.move.layout
        pages, numbers = _on_device(parts)
        for buffer, start in zip(layout.buffers, layout.starts, strict=False):
            offsets = parts.offsets + start
            for batch in batches(len(offsets), buffer.part_bytes):
                rows = buffer.view[pages[batch], numbers[batch]]
                self._windows(buffer.part_bytes)[offsets[batch]] = rows.flatten(1).cpu().numpy()


def _on_device(parts: Parts) -> tuple[torch.Tensor, torch.Tensor]:
    device = parts.move.layout.device
    return torch.from_numpy(parts.pages).to(device), torch.from_numpy(parts.numbers).to(device)
