"""ucm's copies beside other ways to move the same bytes, idle and during matrix products.

Each way moves 1 GiB between shuffled pages and RAM, and each figure is the median of five samples.
`contiguous` is one pinned copy, which is the limit of the link. `fragments` is one copy for each
page of each layer's keys or values. `staged` gathers into a device buffer for the copy engine; ucm
does not do that, and it is measured to show whether it should.
"""

import statistics
from contextlib import closing
from dataclasses import asdict
from functools import partial

import numpy as np
import torch

from tests.gpu.machine import open_machine
from tests.gpu.traffic import Traffic, bytes_per_s
from tests.support.dma_offload import DmaOffload

BLOCKS = (1, 2, 4, 8, 16, 32)


def cases(run):
    return {
        "tp1": partial(compare_ways, run.is_rehearsal, 1),
        "tp8": partial(compare_ways, run.is_rehearsal, 8),
        "blocks": partial(compare_blocks, run.is_rehearsal),
    }


def compare_ways(is_rehearsal, tp, case):
    traffic = Traffic(open_machine(is_rehearsal), is_rehearsal, tp)
    with (
        traffic.private_tier() as host,
        closing(traffic.open(host)) as copier,
        closing(DmaOffload(copier, [traffic.layout], host)) as dma,
    ):
        case.assert_path(copier.name)
        case.save("blocks", asdict(copier.blocks))
        ways = {"ucm": traffic.by_ucm(copier, traffic.offsets), **traffic.by_copy_engine()}
        staged = traffic.by_ucm(copier, traffic.offsets, dma.offload)
        for offload in (ways["ucm"], staged):
            assert_round_trip(traffic, host, offload, ways["ucm"])
        case.save("offload", measure(is_rehearsal, ways | {"staged": staged}, "offload"))
        case.save("load", measure(is_rehearsal, ways, "load"))
    return f"{copier.blocks.load} blocks to load, {copier.blocks.offload} to offload"


def compare_blocks(is_rehearsal, case):
    """What each value of UCM_COPY_BLOCKS would give, to tune by when a target is missed."""
    traffic = Traffic(open_machine(is_rehearsal), is_rehearsal)
    with traffic.private_tier() as host:
        for blocks in BLOCKS:
            with closing(traffic.open(host, blocks)) as copier:
                case.assert_path(copier.name)
                ways = {"ucm": traffic.by_ucm(copier, traffic.offsets)}
                both = {to: measure(is_rehearsal, ways, to)["ucm"] for to in ("offload", "load")}
                case.save(blocks, both)


def assert_round_trip(traffic, host, offload, load):
    """A way that left bytes out would look fast."""
    expected = traffic.pool.clone()
    host.array()[np.min(traffic.offsets) :] = 0
    offload("offload")
    traffic.pool.zero_()
    traffic.machine.api.synchronize(traffic.machine.device)
    load("load")
    assert torch.equal(traffic.pool, expected), "wrong bytes after an offload and a load"


def measure(is_rehearsal, ways, direction):
    """The medians of each way, from samples that they take in turn."""
    matrix_size, window_s, repeats = (4, 0.001, 1) if is_rehearsal else (8192, 0.2, 5)
    product = Product(open_machine(is_rehearsal), matrix_size, window_s)
    samples = {name: [] for name in ways}
    for name in list(ways) * repeats:
        samples[name].append(sample(ways[name], direction, product))
    return {
        name: {key: statistics.median(each[key] for each in taken) for key in taken[0]}
        for name, taken in samples.items()
    }


def sample(way, direction, product):
    way(direction)
    idle = bytes_per_s(way, direction, product.window_s / 3)
    alone_ms = product.time_alone_ms()
    product.start()
    busy = bytes_per_s(way, direction, product.window_s * 4, product.ended.query)
    slowdown = product.wait_ms() / alone_ms - 1
    return {"bytes_per_s": idle, "busy_bytes_per_s": busy, "product_slowdown": slowdown}


class Product:
    """A run of matrix products on the forward stream, timed on the device."""

    def __init__(self, machine, matrix_size, window_s):
        self.machine, self.window_s, self.count = machine, window_s, 4
        size = (matrix_size, matrix_size)
        self.factor = torch.randn(size, dtype=torch.float16, device=machine.device)
        self.result = torch.empty_like(self.factor)
        machine.api.synchronize(machine.device)
        self.time_alone_ms()
        # Long enough to outlast the copies, and few enough to fit CUDA's launch queue.
        one_ms = max(self.time_alone_ms() / self.count, 1e-3)
        self.count = min(500, max(4, int(window_s * 1e3 / one_ms)))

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
