"""Queues the kernels of one copy on a stream, behind its fence, with an event per layer group."""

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
from ucm.transfer.device import as_transfer_error, bad_indices
from ucm.transfer.layout import BUFFER_ROW_BYTES, Int64Array, PoolLayout

Role = Literal["load", "offload"]
# The stream that checks a copy's indices. A load has one apart from its copies, so that its verdict
# does not queue behind an earlier load or the forward pass.
_CHECKED_ON: dict[Role, str] = {"load": "verdict", "offload": "offload"}

# Two batches may be loading under the overlap scheduler, beside an offload. Larger or more copies
# than this allocate a workspace, which is kept.
_WORKSPACES = 4
_WORKSPACE_ENTRIES = 1 << 17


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


class _Workspace:
    """One copy's tables: pinned [address per part..., fault flag], and entries on the device."""

    def __init__(self, gpu: Gpu, capacity: int) -> None:
        self.capacity = capacity
        # Memory of a stream that never computes: torch may hand out a block that kernels queued
        # on its own stream are still using.
        with gpu.running_on(gpu.stream("tables")):
            self.entries = torch.empty(capacity * ENTRY_BYTES, dtype=torch.uint8, device=gpu.device)
        self.pinned = Pinned(gpu, (capacity + 1) * 8)
        self.words = self.pinned.array.view(np.int64)
        self.fault_address = self.pinned.device_address + capacity * 8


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

    def wait_layer(self, layer: int) -> None:
        if not self._finished:
            group = min(bisect_right(self.group_ends, layer), len(self.events) - 1)
            stream = self._gpu.current_stream()
            stream.wait_event(self.events[group])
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
        self._free: list[_Workspace] = []
        self._closed = False
        self._streams = {role: gpu.stream(role) for role in ("load", "offload", "verdict")}
        with gpu.running_on(gpu.stream("tables")):
            self._tables = {
                layout: torch.from_numpy(layout.table()).to(gpu.device) for layout in layouts
            }
        try:
            for _ in range(_WORKSPACES):
                self._free.append(_Workspace(gpu, _WORKSPACE_ENTRIES))
        except BaseException:
            self.close()
            raise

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
                self._free.append(space)
                self._streams[_CHECKED_ON[role]].synchronize()
                self._streams[role].synchronize()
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
        space.words[-1] = 0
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
            pools.append((layout, space.entries.data_ptr() + first * ENTRY_BYTES, used - first))
        return pools

    def _resolve_job(self, job: Job, space: _Workspace, first: int, stream: str) -> None:
        layout, indices, count = job.layout, job.indices, job.addresses.size
        space.words[first : first + count] = job.addresses.reshape(-1)
        arguments = (
            *(indices.data_ptr(), indices.element_size(), indices.stride(0)),
            *(layout.page_size, layout.pages, layout.parts),
            space.pinned.device_address + first * 8,
            *(space.entries.data_ptr() + first * ENTRY_BYTES, count, space.fault_address),
        )
        self._gpu.launch("resolve", -(-count // THREADS), arguments, stream)

    def _take_workspace(self, entries: int) -> _Workspace:
        fitting = [space for space in self._free if space.capacity >= entries]
        if not fitting:
            return _Workspace(self._gpu, max(_WORKSPACE_ENTRIES, 1 << entries.bit_length()))
        space = min(fitting, key=lambda space: space.capacity)
        self._free.remove(space)
        return space

    def _release(self, launch: Launch) -> None:
        with self._lock:
            self._active.remove(launch)
            self._free.append(launch.space)

    def close(self) -> None:
        """Wait for every copy, then free the pinned memory."""
        with self._lock:
            self._closed = True
            active = list(self._active)
        for launch in active:
            launch.finish()
        while self._free:
            self._free.pop().pinned.free()
