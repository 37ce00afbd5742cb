"""Queues the kernels of one copy on a stream, behind its fence, with an event per layer group.

An illegal address would kill the CUDA context, and reading slot indices on the CPU would wait for
the GPU. So the kernel `resolve` checks them first, and its result is a load's verdict. Then
`scatter` loads or `gather` offloads, once the forward passes that may use the slots have ended.

Starting a copy neither waits nor allocates, because CUDA stalls the device for an allocation.
"""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from ucm.transfer.base import Copy, Fence, TransferError
from ucm.transfer.cuda.gpu import ENTRY_BYTES, THREADS, TILE_BYTES, Gpu, Pinned
from ucm.transfer.device import as_transfer_error, bad_indices, page_numbers
from ucm.transfer.layout import BUFFER_ROW_BYTES, Int64Array, PoolLayout

Role = Literal["load", "offload"]
# The stream that checks a copy's indices. A load has one apart from its copies, so that its verdict
# does not queue behind an earlier load or the forward pass.
_CHECKED_ON: dict[Role, str] = {"load": "verdict", "offload": "offload"}

# A copy takes a cell for each part of each page. With eight KV heads and pages of 64 tokens, this
# is room for four million tokens in flight.
_ARENA_CELLS = 1 << 19


@dataclass(frozen=True)
class Blocks:
    """How many thread blocks, and so at most how many SMs, a copy takes."""

    load: int
    offload: int


@dataclass(frozen=True, eq=False)
class Job:
    """A move whose offsets have been checked and turned into device addresses (0: skip)."""

    layout: PoolLayout
    indices: torch.Tensor
    addresses: Int64Array


class _Arena:
    """The memory that workspaces are cut from. A cell is ENTRY_BYTES on the device and pinned."""

    def __init__(self, gpu: Gpu, cells: int) -> None:
        # Memory of a stream that never computes: torch may hand out a block that kernels queued
        # on its own stream are still using.
        with gpu.running_on(gpu.stream("tables")):
            self.entries = torch.empty(cells * ENTRY_BYTES, dtype=torch.uint8, device=gpu.device)
        self.pinned = Pinned(gpu, cells * ENTRY_BYTES)
        self._taken = [(cells, cells)]  # (start, stop) in order, and the end as a last one

    def take(self, cells: int) -> range | None:
        """The first gap that is large enough."""
        start = 0
        for position, (taken_start, taken_stop) in enumerate(self._taken):
            if taken_start - start >= cells:
                self._taken.insert(position, (start, start + cells))
                return range(start, start + cells)
            start = taken_stop
        return None

    def give_back(self, cells: range) -> None:
        self._taken.remove((cells.start, cells.stop))


class _Workspace:
    """One copy's cells: entries on the device, and pinned `words` that end with a fault flag."""

    def __init__(self, arena: _Arena, cells: range) -> None:
        self.arena, self.cells = arena, cells
        start, stop = cells.start * ENTRY_BYTES, cells.stop * ENTRY_BYTES
        self.entries_address = arena.entries.data_ptr() + start
        self.fault_address = arena.pinned.device_address + stop - 8
        self.words = arena.pinned.array[start:stop].view(np.int64)
        self.words[-1] = 0
        self._words_address = arena.pinned.device_address + start
        self._used = 0

    def put(self, words: Int64Array) -> int:
        """Returns the address at which kernels find them."""
        first, self._used = self._used, self._used + words.size
        self.words[first : self._used] = words.reshape(-1)
        return self._words_address + first * 8


class Launch(Copy):
    """A queued copy. It holds its index tensors and its workspace until it has been finished."""

    def __init__(
        self, gpu: Gpu, jobs: Sequence[Job], space: _Workspace, release: Callable[[Launch], None]
    ) -> None:
        self.jobs = jobs
        self.space = space
        self.resolved: Any = None
        self.started: Any = None
        self.group_ends: list[int] = []
        self.events: list[Any] = []
        self._gpu = gpu
        self._release = release
        self._finishing = threading.Lock()
        self._finished = False
        self._reader: Any = None
        self._waiter: Any = None  # the stream that was last told to wait
        self._awaited_group = -1

    def wait_layer(self, layer: int) -> None:
        if not self._finished:
            group = min(bisect_right(self.group_ends, layer), len(self.events) - 1)
            stream = self._gpu.current_stream()
            if group <= self._awaited_group and stream == self._waiter:
                return  # An engine asks twice for each layer, and a group has several.
            stream.wait_event(self.events[group])
            self._waiter, self._awaited_group = stream, group
            if self._reader is None:
                self._reader = stream

    def verdict(self) -> bool:
        with self._finishing, suppress(RuntimeError):  # a broken context, which `finish` reports
            if not self._finished:
                self.resolved.synchronize()
                if not self.space.words[-1]:
                    reader = self._gpu.current_stream() if self._reader is None else self._reader
                    reader.wait_event(self.events[-1])
                    return True
        return self.finish()

    def done(self) -> bool:
        try:
            return self._finished or bool(self.events[-1].query())
        except RuntimeError:  # a broken context, which `finish` reports
            return True

    def finish(self) -> bool:
        with self._finishing:
            if not self._finished:
                try:
                    with as_transfer_error():
                        self._await_end()
                except TransferError as error:
                    self.error = error
                self._finished = True
                self.jobs = ()
                self._release(self)
        return self.error is None

    def _await_end(self) -> None:
        self.events[-1].synchronize()
        self.elapsed_ms = self.started.elapsed_time(self.events[-1])
        if self.space.words[-1]:
            raise bad_indices(" or ".join(sorted({job.layout.name for job in self.jobs})))


class Launcher:
    def __init__(self, gpu: Gpu, layouts: Sequence[PoolLayout], blocks: Blocks) -> None:
        self.blocks = blocks
        self._gpu = gpu
        self._lock = threading.RLock()
        self._active: set[Launch] = set()
        self._closed = False
        self._streams = {role: gpu.stream(role) for role in ("load", "offload", "verdict")}
        with gpu.running_on(gpu.stream("tables")):
            self._tables = {
                layout: torch.from_numpy(layout.table()).to(gpu.device) for layout in layouts
            }
        self._arenas = [_Arena(gpu, _ARENA_CELLS)]

    def start(
        self, role: Role, jobs: Sequence[Job], fence: Fence, groups: Sequence[range]
    ) -> Launch:
        """Queue a copy of `groups`, which are runs of layers. If it raises, nothing is running."""
        self._gpu.select()
        with self._lock:
            if self._closed:
                raise TransferError("The copier is closed", "closed")
            space = self._take_workspace(sum(job.addresses.size for job in jobs))
            launch = Launch(self._gpu, jobs, space, self._release)
            try:
                self._enqueue(launch, role, fence, groups)
            except BaseException:
                self._streams[_CHECKED_ON[role]].synchronize()
                self._streams[role].synchronize()
                space.arena.give_back(space.cells)
                raise
            self._active.add(launch)
        return launch

    def _enqueue(self, launch: Launch, role: Role, fence: Fence, groups: Sequence[range]) -> None:
        stream, new_event = self._streams[role], self._gpu.api.Event
        checking = self._streams[_CHECKED_ON[role]]
        for event in fence.events[:1]:
            checking.wait_event(event)
        pools = self._resolve(launch, _CHECKED_ON[role])
        launch.resolved = checking.record_event()
        for event in (launch.resolved, *fence.events[1:]):
            stream.wait_event(event)
        launch.started = stream.record_event(new_event(enable_timing=True))
        kernel = "scatter" if role == "load" else "gather"
        blocks = self.blocks.load if role == "load" else self.blocks.offload
        for layers in groups:
            for layout, entries, count in pools:
                if buffers := layout.buffers_in(layers):
                    table = self._tables[layout].data_ptr() + buffers.start * BUFFER_ROW_BYTES
                    self._gpu.launch(kernel, blocks, (table, len(buffers), entries, count), role)
            # A worker should sleep through an offload; the scheduler should not pay for waking.
            event = new_event(enable_timing=layers is groups[-1], blocking=role == "offload")
            launch.events.append(stream.record_event(event))
            launch.group_ends.append(layers.stop)

    def _resolve(self, launch: Launch, stream: str) -> list[tuple[PoolLayout, int, int]]:
        """Queues the `resolve` kernels. Returns each pool with its entries' address and count."""
        space, used, pools = launch.space, 0, []
        by_pool: dict[PoolLayout, list[Job]] = {}
        for job in launch.jobs:
            if job.addresses.size:
                by_pool.setdefault(job.layout, []).append(job)
        for layout, jobs in by_pool.items():
            first = used
            for job in jobs:
                self._resolve_job(job, space, used, stream)
                used += job.addresses.size
            if (used - first) * (layout.part_bytes // TILE_BYTES + 1) >= 1 << 31:
                raise TransferError(f"Pool {layout.name}: too many pages at once", "bad_shape")
            pools.append((layout, space.entries_address + first * ENTRY_BYTES, used - first))
        return pools

    def _resolve_job(self, job: Job, space: _Workspace, first: int, stream: str) -> None:
        layout, indices, count = job.layout, job.indices, job.addresses.size
        if self._gpu.holds(indices):
            slots = indices.data_ptr(), indices.element_size(), indices.stride(0), layout.page_size
        else:  # Page numbers are the slots of a pool with pages of 1.
            slots = space.put(page_numbers(layout, indices)), 8, 1, 1
        arguments = (
            *(*slots, layout.pages, layout.parts, space.put(job.addresses)),
            *(space.entries_address + first * ENTRY_BYTES, count, space.fault_address),
        )
        self._gpu.launch("resolve", -(-count // THREADS), arguments, stream)

    def _take_workspace(self, parts: int) -> _Workspace:
        """A part's two words are its address and at most one page number. The flag takes a cell."""
        while True:
            for arena in self._arenas:
                if cells := arena.take(parts + 1):
                    return _Workspace(arena, cells)
            # Only tiny pages fill an arena. One stall then costs less than recomputing the hit.
            self._arenas.append(_Arena(self._gpu, max(_ARENA_CELLS, 1 << parts.bit_length())))

    def _release(self, launch: Launch) -> None:
        with self._lock:
            self._active.remove(launch)
            launch.space.arena.give_back(launch.space.cells)

    def close(self) -> None:
        """Wait for every copy, then free the pinned memory."""
        with self._lock:
            self._closed = True
            active = list(self._active)
        for launch in active:
            launch.finish()
        while self._arenas:
            self._arenas.pop().pinned.free()
