"""RAM to pool and pool to RAM on the native path, through the store with checksums on.

    python -m benchmarks.pool_copy [--quick]

The target is memcpy on one thread. ucm copies on several and checksums beside them, so rows without
a target compare equal numbers of threads too.
"""

from __future__ import annotations

import argparse
import ctypes
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ucm.store import Need, PageFormat, Store, StoreOptions
from ucm.transfer import Buffer, Copier, HostMemory, Move, PoolLayout, open_copier
from ucm.transfer.device import Device
from ucm.transfer.native import NativeCopier, default_workers
from ucm.transfer.selfcheck import private_host

LAYERS, HEADS, HEAD_DIM, PAGE_SIZE = 32, 8, 128, 64
PART_BYTES = LAYERS * 2 * PAGE_SIZE * HEAD_DIM * 2
OFFLOAD_BATCH_BYTES = 32 << 20  # as in ucm/integration/sglang/offloads.py
TARGET = 0.9


class Rank:
    """One rank's pool of random bytes, with its pages in random order, and a store for it."""

    def __init__(self, stack: ExitStack, tp: int, size_bytes: int) -> None:
        heads, rng = HEADS // tp, np.random.default_rng(0)
        self.pages = size_bytes // (heads * PART_BYTES)
        self.memory = torch.empty(size_bytes // 8, dtype=torch.int64).random_(-(1 << 63), None)
        tensors = self.memory.view(torch.bfloat16).view(LAYERS * 2, -1, heads, HEAD_DIM)
        buffers = (
            Buffer.from_token_rows(tensor, i // 2, PAGE_SIZE, parts=heads)
            for i, tensor in enumerate(tensors)
        )
        self.layout = PoolLayout("kv", buffers, PAGE_SIZE)
        slots = rng.permutation(self.pages)[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE)
        self.indices = torch.from_numpy(slots.reshape(-1))

        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        fmt = PageFormat("kv", PART_BYTES, heads)
        store = stack.enter_context(closing(Store(StoreOptions(folder, size_bytes * 2), [fmt])))
        store.prefault()
        self.store, self.shelf = store, store.shelf("benchmark", fmt)
        host = HostMemory(store.address, store.size, store.chunks, True, store.scratch_offsets)
        self.copier = stack.enter_context(closing(open_copier([self.layout], host, LAYERS)))
        alone = NativeCopier([self.layout], host, LAYERS, Device(self.layout.device), workers=0)
        self.one_thread = stack.enter_context(closing(alone))
        self.committer = stack.enter_context(ThreadPoolExecutor(1))
        self.keys: list[str] = []

    def offload(self) -> None:
        """As the linker does it: each batch is checksummed while the next is copied."""
        self.keys = [os.urandom(32).hex() for _ in range(self.pages)]
        step = OFFLOAD_BATCH_BYTES // (self.layout.parts * PART_BYTES)
        commit = self.committer.submit(lambda: None)
        for first in range(0, self.pages, step):
            parent = self.keys[first - 1] if first else None
            write = self.shelf.reserve(self.keys[first : first + step], parent)
            assert (write.offsets >= 0).all()
            indices = self.indices[first * PAGE_SIZE : (first + step) * PAGE_SIZE]
            self.copier.offload([Move(self.layout, indices, write.offsets)], self.copier.fence())
            previous, commit = commit, self.committer.submit(write.commit)
            previous.result()
        commit.result()

    def offload_uncommitted(self, copier: Copier) -> None:
        with self.shelf.reserve([os.urandom(32).hex() for _ in range(self.pages)]) as write:
            assert (write.offsets >= 0).all()
            copier.offload([Move(self.layout, self.indices, write.offsets)], copier.fence())

    def load(self, copier: Copier) -> None:
        hit = self.store.lookup(self.keys, [Need(self.shelf)])
        assert hit.pages == self.pages
        fence = copier.fence([self.indices])
        load = copier.load([Move(self.layout, fence.indices[0], hit.offsets(self.shelf))], fence)
        for layer in range(LAYERS):
            load.wait_layer(layer)
        load.finish_or_raise()
        hit.release()


def memcpy(threads: ThreadPoolExecutor, count: int, target: int, source: int, size: int) -> None:
    step = size // count
    starts = range(step, step * count, step)
    others = [threads.submit(ctypes.memmove, target + at, source + at, step) for at in starts]
    ctypes.memmove(target, source, step)
    for other in others:
        other.result()


def interleave(actions: list[Callable[[], None]], size_bytes: int, runs: int) -> list[list[float]]:
    """GB/s of each action in each run, after one run to warm up."""
    samples: list[list[float]] = [[] for _ in actions]
    for _ in range(runs + 1):
        for action, taken in zip(actions, samples, strict=True):
            started_s = time.perf_counter()
            action()
            taken.append(size_bytes / (time.perf_counter() - started_s) / 1e9)
    return [taken[1:] for taken in samples]


def row(
    measure: str, ours: list[float], reference: list[float], threads: int, target: float | None
) -> dict[str, Any]:
    return {
        "measure": measure,
        "unit": "GB/s",
        "ours": ours,
        "reference": reference,
        "reference_name": "memcpy, 1 thread" if threads == 1 else f"memcpy, {threads} threads",
        "ratio": statistics.median(ours) / statistics.median(reference),
        "target": target,
    }


def measure(tp: int, size_bytes: int, runs: int) -> Iterator[dict[str, Any]]:
    count = default_workers() + 1
    with ExitStack() as stack:
        rank = Rank(stack, tp, size_bytes)
        threads = stack.enter_context(ThreadPoolExecutor(count))
        # Both ends aligned to pages: at some relative offsets memcpy is several times slower.
        source, target = (stack.enter_context(private_host(size_bytes)).address for _ in range(2))
        ctypes.memmove(source, rank.memory.data_ptr(), size_bytes)

        def on(thread_count: int) -> Callable[[], None]:
            return lambda: memcpy(threads, thread_count, target, source, size_bytes)

        def compare(
            name: str, ours: Callable[[], None], alone: Callable[[], None]
        ) -> Iterator[dict[str, Any]]:
            taken = interleave([ours, on(1), alone, on(count)], size_bytes, runs)
            yield row(f"{name}, TP {tp}", taken[0], taken[1], 1, TARGET)
            yield row(f"{name}, TP {tp}, against as many threads", taken[0], taken[3], count, None)
            yield row(f"{name}, TP {tp}, copy alone on 1 thread", taken[2], taken[1], 1, None)

        rank.offload()
        loads = (lambda: rank.load(rank.copier), lambda: rank.load(rank.one_thread))
        yield from compare("RAM to pool", *loads)
        offloads = (rank.offload, lambda: rank.offload_uncommitted(rank.one_thread))
        yield from compare("Pool to RAM", *offloads)


def run(quick: bool) -> list[dict[str, Any]]:
    size_bytes, runs = (256 << 20, 3) if quick else (512 << 20, 11)
    return [result for tp in (1, 8) for result in measure(tp, size_bytes, runs)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    for result in run(parser.parse_args().quick):
        ours, reference = (statistics.median(result[key]) for key in ("ours", "reference"))
        print(
            f"{result['measure']:<46}{ours:6.1f} GB/s {result['ratio']:5.2f} times "
            f"{result['reference_name']} ({reference:.1f})"
        )
