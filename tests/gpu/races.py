"""Stream ordering. Each race returns whether the bytes were right, on a fake GPU or a real one.

A machine has `device`, `api` (as `torch.cuda`), `forward_stream`, `open(layouts, host, layers)` and
`queue(stream, function, late=False)`, which runs a function's torch operations in stream order.
"""

from contextlib import closing
from dataclasses import replace

import numpy as np
import torch

from tests.gpu.cases import Tier, plain_pool
from ucm.transfer import Move

LAYERS = 12
PAGES = [4, 1]


class Race:
    """`without` names a wait to leave out, which must make the race that needs it go wrong."""

    def __init__(self, machine, without=None):
        self.machine, self.without = machine, without
        self.pool, self.tier = plain_pool(machine.device, layers=LAYERS), Tier()
        self.offsets = self.tier.take(self.pool.layout, len(PAGES))
        self.indices = self.pool.indices(PAGES)
        self.other_indices = self.pool.indices([0, 2])
        self.current = machine.api.current_stream(machine.device)
        self.copier = machine.open([self.pool.layout], self.tier.host, LAYERS)
        self.original = self.pool.snapshot()
        self.loaded = self.pool.snapshot()
        self.pool.expect_load(self.loaded, self.tier.bytes, PAGES, self.offsets)
        self.seen = [torch.zeros_like(tensor.allocation) for tensor in self.pool.tensors]
        machine.api.synchronize(machine.device)

    def close(self):
        self.copier.close()

    def fence(self, indices=()):
        fence = self.copier.fence(indices)
        events = dict(zip(("current", "forward"), fence.events, strict=True))
        events.pop(self.without, None)
        return replace(fence, events=tuple(events.values()))

    def moves(self, indices):
        return [Move(self.pool.layout, indices, self.offsets)]

    def read_layers(self, layers):
        for seen, tensor in zip(self.seen, self.pool.tensors, strict=True):
            if tensor.layer in layers:
                seen.copy_(tensor.allocation)

    def saw(self, snapshot):
        return all(map(torch.equal, (seen.cpu() for seen in self.seen), snapshot))

    def settle(self, load=None):
        if load:
            load.finish_or_raise()
        self.machine.api.synchronize(self.machine.device)

    def slow_writer_before_offload(self):
        self.machine.queue(self.machine.forward_stream, lambda: self.pool.fill(7), late=True)
        self.copier.offload(self.moves(self.indices), self.fence())
        stored = self.tier.bytes[self.offsets[..., None] + np.arange(self.pool.layout.part_bytes)]
        self.settle()
        return bool((stored == 7).all())

    def slow_reader_before_load(self):
        stream = self.machine.forward_stream
        self.machine.queue(stream, lambda: self.read_layers(range(LAYERS)), late=True)
        self.settle(self.copier.load(self.moves(self.indices), self.fence()))
        return self.saw(self.original) and self.pool.equals(self.loaded)

    def indices_written_late(self):
        indices = self.other_indices
        self.machine.queue(self.current, lambda: indices.copy_(self.indices), late=True)
        self.settle(self.copier.load(self.moves(indices), self.fence()))
        return self.pool.equals(self.loaded)

    def indices_overwritten_after_submit(self):
        self.machine.queue(self.machine.forward_stream, lambda: None, late=True)
        fence = self.fence([self.indices])
        indices = self.indices if self.without == "snapshot" else fence.indices[0]
        load = self.copier.load(self.moves(indices), fence)
        self.indices.copy_(self.other_indices)
        self.settle(load)
        return self.pool.equals(self.loaded)

    def forward_reads_each_layer(self):
        self.machine.queue(self.current, lambda: None, late=True)
        load = self.copier.load(self.moves(self.indices), self.fence())
        stream = self.machine.forward_stream
        for layer in range(LAYERS):
            with self.machine.api.stream(stream):
                if self.without != "layer":
                    load.wait_layer(layer)
            self.machine.queue(stream, lambda layer=layer: self.read_layers([layer]))
        stream.synchronize()
        self.settle(load)
        return self.saw(self.loaded)


# Each race, with the wait that it needs.
RACES = {
    "slow_writer_before_offload": "forward",
    "slow_reader_before_load": "forward",
    "indices_written_late": "current",
    "indices_overwritten_after_submit": "snapshot",
    "forward_reads_each_layer": "layer",
}


def run_race(machine, name, without=None):
    with closing(Race(machine, without)) as race:
        return getattr(race, name)()
