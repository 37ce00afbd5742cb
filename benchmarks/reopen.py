"""Reopening a full SSD tier, against the file store that also keeps an index.

Both rebuild their index from a warm page cache. HiCacheFastFile is given a size cap, because it
keeps no index without one.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks.peers import hicache
from benchmarks.support.index import FORMAT, PREFIX_PAGES, Filled, store_options
from benchmarks.support.measure import folders, interleave, new_keys, timed
from benchmarks.support.results import Row, row
from ucm.store import Store, StoreOptions


def fill_fast_file(folder: Path, entries: int) -> None:
    """Makes empty files named like one real page. The peer's start-up reads no content."""
    [key] = new_keys(1)
    assert hicache.open_store(folder, True).set(key, torch.zeros(8))
    [model] = folder.rglob("*.bin")
    for other in new_keys(entries - 1):
        os.mknod(str(model).replace(key, other))


def reopening(options: StoreOptions, entries: int, runs: int) -> Iterator[Row]:
    disk = options.disk_paths[0]
    fill_fast_file(disk / "fast_file", entries)
    os.sync()

    def ours() -> float:
        # The host tier is open already, so this times the SSD tier alone.
        stores = []
        elapsed_s = timed(lambda: stores.append(Store(options, [FORMAT])))
        with stores[0] as store:
            assert store.stats()["disk"].pages >= entries
        return elapsed_s

    def theirs() -> float:
        stores = []
        open_capped = partial(hicache.open_store, disk / "fast_file", True, max_size=1 << 33)
        elapsed_s = timed(lambda: stores.append(open_capped()))
        stores[0].close()
        return elapsed_s

    with Store(StoreOptions(options.host_path, options.host_size), [FORMAT]):
        mine, peer = interleave({"ucm": ours, "fast_file": theirs}, runs).values()
    measure = f"Reopening an SSD tier of {entries:,} pages"
    yield row(measure, "s", mine, "HiCacheFastFile with a cap", peer, 0.1, at_most=True)


def run(long: bool) -> Iterator[Row]:
    entries = 1_000_000 if long else 100_000
    with folders() as (ram, disk):
        options = store_options(ram, entries + PREFIX_PAGES, disk)
        with Store(options, [FORMAT]) as store:
            Filled(store, entries)
        yield from reopening(options, entries, 3)
