"""The kernels beside one contiguous pinned copy and one copy per fragment, idle and under load."""

import statistics
import time
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch

from ucm.transfer import Buffer, Move, PoolLayout
from ucm.transfer.selfcheck import private_host

BANDWIDTH_TARGET = 0.9
SLOWDOWN_TARGET = 0.05
PAGE_SIZE, ROW_BYTES = 64, 256
OURS, CONTIGUOUS, FRAGMENTS = "ucm", "contiguous", "fragments"


@dataclass(frozen=True)
class Scale:
    layers: int = 32
    parts: int = 256  # of 1 MiB each at 32 layers
    matrix_size: int = 8192
    window_s: float = 0.3
    repeats: int = 3


class Copies:
    """Three ways to move the same number of bytes. Each blocks and returns how many it moved."""

    def __init__(self, machine, heads, scale):
        self.machine = machine
        pages = scale.parts // heads
        shape = (2 * scale.layers, pages * PAGE_SIZE, heads, ROW_BYTES)
        self.pool = torch.randint(0, 256, shape, dtype=torch.uint8, device=machine.device)
        buffers = (
            Buffer.from_token_rows(tensor, i // 2, PAGE_SIZE, parts=heads)
            for i, tensor in enumerate(self.pool)
        )
        self.layout = PoolLayout("kv", buffers, PAGE_SIZE)
        stride = self.layout.part_bytes + 4096
        self.host_bytes = 4096 + scale.parts * stride
        slots = torch.randperm(pages)[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE)
        offsets = 4096 + np.arange(scale.parts).reshape(pages, heads) * stride
        self.moves = [Move(self.layout, slots.flatten().to(machine.device), offsets)]
        flat = self.pool.view(-1)
        pinned = torch.empty(len(flat), dtype=torch.uint8, pin_memory=flat.is_cuda)
        # A fragment is one page of one buffer with all its heads: the best case for DMA.
        size = PAGE_SIZE * heads * ROW_BYTES
        fragments = list(zip(flat.split(size), pinned.split(size), strict=True))
        self.pairs = {CONTIGUOUS: [(flat, pinned)], FRAGMENTS: fragments[:2048]}
        self.stream = machine.api.Stream(machine.device)
        machine.api.synchronize(machine.device)

    def run(self, way, role, copier, fence):
        if way == OURS and role == "load":
            copier.load(self.moves, fence).finish_or_raise()
        elif way == OURS:
            copier.offload(self.moves, fence)
        else:
            return self.run_dma(self.pairs[way], role)
        return self.pool.numel()

    def run_dma(self, pairs, role):
        with self.machine.api.stream(self.stream):
            for device, host in pairs:
                target, source = (device, host) if role == "load" else (host, device)
                target.copy_(source, non_blocking=True)
        self.stream.synchronize()
        return len(pairs) * pairs[0][0].numel()


class Product:
    """A run of matrix products on the forward stream, timed on the device."""

    def __init__(self, machine, scale):
        self.machine, self.count = machine, 4
        size = (scale.matrix_size, scale.matrix_size)
        self.factor = torch.randn(size, dtype=torch.float16, device=machine.device)
        self.result = torch.empty_like(self.factor)
        machine.api.synchronize(machine.device)
        self.time_alone_ms()
        # Long enough to outlast the copies, and few enough to fit CUDA's launch queue.
        one_ms = max(self.time_alone_ms() / self.count, 1e-3)
        self.count = min(500, max(4, int(scale.window_s * 1e3 / one_ms)))

    def start(self):
        stream, new_event = self.machine.forward_stream, self.machine.api.Event
        self.started = stream.record_event(new_event(enable_timing=True))
        for _ in range(self.count):
            self.machine.queue(stream, lambda: torch.mm(self.factor, self.factor, out=self.result))
        self.ended = stream.record_event(new_event(enable_timing=True))

    def wait_ms(self):
        self.ended.synchronize()
        return max(self.started.elapsed_time(self.ended), 1e-6)

    def time_alone_ms(self):
        self.start()
        return self.wait_ms()


def rate(copy, done, limit_s):
    """Bytes a second of `copy`, repeated until `done()` or for `limit_s`."""
    started_s = time.perf_counter()
    moved = copy()
    while not done() and time.perf_counter() - started_s < limit_s:
        moved += copy()
    return moved / (time.perf_counter() - started_s)


def sample(copy, product, scale):
    copy()
    idle = rate(copy, lambda: False, scale.window_s / 3)
    alone_ms = product.time_alone_ms()
    product.start()
    busy = rate(copy, product.ended.query, scale.window_s * 4)
    return idle, busy, product.wait_ms() / alone_ms - 1


def measure(machine, scale):
    """Rows of medians, for one rank of TP 1 and of TP 8."""
    product, rows = Product(machine, scale), []
    for tp in (1, 8):
        copies = Copies(machine, 8 // tp, scale)
        with (
            private_host(copies.host_bytes) as host,
            closing(machine.open([copies.layout], host, scale.layers, copy_blocks=None)) as copier,
        ):
            for role in ("offload", "load"):
                label = {"tp": tp, "direction": role, "blocks": getattr(copier.blocks, role)}
                rows += [label | row for row in compare(copies, role, copier, product, scale)]
    return rows


def compare(copies, role, copier, product, scale):
    # One fence, made while all is idle: a later one would wait for the products.
    fence = copier.fence()
    samples = {way: [] for way in (OURS, CONTIGUOUS, FRAGMENTS)}
    for way in list(samples) * scale.repeats:
        copy = lambda way=way: copies.run(way, role, copier, fence)  # noqa: E731
        samples[way].append(sample(copy, product, scale))
    names = ("idle_bytes_per_s", "busy_bytes_per_s", "slowdown")
    return [
        {"way": way}
        | dict(zip(names, map(statistics.median, zip(*taken, strict=True)), strict=True))
        for way, taken in samples.items()
    ]


def report(rows):
    """The lines of a table, and the targets that were missed."""
    lines = ["TP  direction  way         idle GB/s  ratio  busy GB/s  product slowed  blocks"]
    missed = []
    limits = {(r["tp"], r["direction"]): r for r in rows if r["way"] == CONTIGUOUS}
    for row in rows:
        tp, direction, way = row["tp"], row["direction"], row["way"]
        ratio = row["idle_bytes_per_s"] / limits[tp, direction]["idle_bytes_per_s"]
        lines.append(
            f"{tp:<4}{direction:<11}{way:<12}{row['idle_bytes_per_s'] / 1e9:9.1f}{ratio:7.2f}"
            f"{row['busy_bytes_per_s'] / 1e9:11.1f}{row['slowdown']:16.1%}"
            + (f"{row['blocks']:8}" if way == OURS else "")
        )
        if way == OURS and ratio < BANDWIDTH_TARGET:
            missed.append(f"TP {tp} {direction}: {ratio:.2f} of a contiguous copy, target 0.9")
        if way == OURS and row["slowdown"] >= SLOWDOWN_TARGET:
            missed.append(f"TP {tp} {direction}: product {row['slowdown']:.1%} slower, target 5%")
    return lines, missed
