"""Copies between RAM and a pool in CPU memory, against memcpy on as many threads.

ucm copies 512 MiB through the store, with the pool's pages in random order, and memcpy copies one
contiguous block. Storing a page also computes its checksum, which reads it a second time on the
same cores. On a GPU, the CPU only computes the checksum.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

import numpy as np
import torch

from benchmarks.support.measure import (
    HEAD_DIM,
    HEADS,
    LAYERS,
    PAGE_SIZE,
    PART_BYTES,
    folders,
    interleave,
    new_keys,
    rates,
    timed,
)
from benchmarks.support.results import Row, row
from ucm.store import Need, PageFormat, Store, StoreOptions, admin
from ucm.transfer import Buffer, MappedTier, Move, PoolLayout, open_copier
from ucm.transfer.native import default_workers
from ucm.transfer.selfcheck import private_host

OFFLOAD_BATCH_BYTES = 32 << 20  # as a server offloads them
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

        folder, _ = stack.enter_context(folders())
        fmt = PageFormat("kv", PART_BYTES, heads)
        store = stack.enter_context(closing(Store(StoreOptions(folder, size_bytes * 2), [fmt])))
        store.prefault()
        self.store, self.shelf = store, store.shelf("benchmark", fmt)
        host = MappedTier(store.address, store.size, store.chunks, True, store.scratch_offsets)
        self.copier = stack.enter_context(closing(open_copier([self.layout], host, LAYERS)))
        self.committer = stack.enter_context(ThreadPoolExecutor(1))
        self.keys: list[str] = []

    def offload(self) -> None:
        """As in a server, each batch is checksummed and committed while the next is copied."""
        self.keys = new_keys(self.pages)
        step = OFFLOAD_BATCH_BYTES // (self.layout.parts * PART_BYTES)
        commit = self.committer.submit(lambda: None)
        for first in range(0, self.pages, step):
            parent = self.keys[first - 1] if first else None
            write = self.shelf.reserve(self.keys[first : first + step], parent)
            assert (write.offsets >= 0).all()
            indices = self.indices[first * PAGE_SIZE : (first + step) * PAGE_SIZE]
            move = Move(self.layout, indices, write.offsets)
            self.copier.offload([move], self.copier.fence())
            previous, commit = commit, self.committer.submit(write.commit)
            previous.result()
        commit.result()

    def assert_checksums_hold(self) -> None:
        assert admin.check(self.store.options)["host"].bad_pages == 0

    def offload_uncommitted(self) -> None:
        copier = self.copier
        with self.shelf.reserve(new_keys(self.pages)) as write:
            assert (write.offsets >= 0).all()
            copier.offload([Move(self.layout, self.indices, write.offsets)], copier.fence())

    def load(self) -> None:
        copier = self.copier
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


def copies(tp: int, size_bytes: int, runs: int) -> Iterator[Row]:
    count = default_workers() + 1
    with ExitStack() as stack:
        rank = Rank(stack, tp, size_bytes)
        threads = stack.enter_context(ThreadPoolExecutor(count))
        # Both ends aligned to pages: at some relative offsets memcpy is several times slower.
        source, target = (stack.enter_context(private_host(size_bytes)).address for _ in range(2))
        ctypes.memmove(source, rank.memory.data_ptr(), size_bytes)
        name, limit = f"memcpy, {count} threads", partial(memcpy, threads, count, target, source)
        rank.offload()
        rank.assert_checksums_hold()
        # Loads come first, because each offload evicts what the one before it stored.
        for measure, copy, goal in (
            ("RAM to pool", rank.load, TARGET),
            ("Pool to RAM with checksums", rank.offload, TARGET),
            ("Pool to RAM without checksums", rank.offload_uncommitted, None),
        ):
            both = {"ucm": partial(timed, copy), name: partial(timed, partial(limit, size_bytes))}
            ours, reference = (rates(size_bytes, each) for each in interleave(both, runs).values())
            yield row(f"{measure}, TP {tp}", "GB/s", ours, name, reference, goal)


def run(long: bool) -> list[Row]:
    # glibc uses its faster non-temporal stores only for copies about as large as the CPU's cache.
    size_bytes, runs = (1 << 30, 25) if long else (512 << 20, 13)
    return [result for tp in (1, 8) for result in copies(tp, size_bytes, runs)]
