"""The index: lookups with pinning, at 10,000 and 1,000,000 entries, and reopening the SSD tier."""

from __future__ import annotations

import os
import random
import shutil
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from benchmarks.measure import Row, fastest, folders, interleave, new_keys, row, timed
from benchmarks.peers import hicache, original
from ucm.store import Need, PageFormat, Store, StoreOptions

PAGES = 512
REPEATS = 20
# The smallest slot, so that a million fit; what an entry costs does not depend on it.
FORMAT = PageFormat("kv", 4000)


def store_options(ram: Path, entries: int, *disks: Path) -> StoreOptions:
    size_bytes = entries * 4096
    return StoreOptions(
        ram, int(size_bytes * 1.1) + (1 << 20), disks, int(size_bytes * 1.04), io_direct=False
    )


class Filled:
    """A store of `entries` pages, in prefixes of 512."""

    def __init__(self, store: Store, entries: int) -> None:
        self.store, self.shelf = store, store.shelf("benchmark", FORMAT)
        self.prefixes: list[str] = []
        for _ in range(-(-entries // PAGES)):
            self.add_prefix()
            assert store.flush(600)

    def lookup_s(self) -> float:
        """The mean over prefixes picked at random, with keys just made, as SGLang's are."""
        seconds: list[float] = []
        while len(seconds) < REPEATS:
            joined = random.choice(self.prefixes)
            keys = [joined[at : at + 64] for at in range(0, len(joined), 64)]
            started_s = time.perf_counter()
            with self.store.lookup(keys, [Need(self.shelf)]) as hit:
                whole = hit.pages == PAGES
            seconds += [time.perf_counter() - started_s] if whole else []
        return statistics.mean(seconds)

    def add_prefix(self) -> None:
        with self.shelf.reserve(keys := new_keys(PAGES), wait_s=60) as reservation:
            reservation.commit()
        self.prefixes.append("".join(keys))

    def busy_lookup_s(self) -> float:
        """Beside a Python thread that spins and, in between, evicts."""
        stop = threading.Event()

        def churn() -> None:
            while not stop.is_set():
                self.add_prefix()
                del self.prefixes[0]
                sum(turn for turn in range(100_000))

        thread = threading.Thread(target=churn)
        thread.start()
        try:
            return statistics.median(self.lookup_s() for _ in range(15))
        finally:
            stop.set()
            thread.join()


def peer_lookups(stack: ExitStack, disk: Path) -> dict[str, Callable[[], float]]:
    lookups: dict[str, Callable[[], float]] = {}
    for name, fast in (("HiCacheFile", False), ("HiCacheFastFile", True)):
        store = hicache.HiCache(disk / name, fast, 4096, PAGES)
        lookups[name] = partial(store.lookup_s, REPEATS)
        cached = partial(store.lookup_s, REPEATS, enable_metadata_cache=True)
        lookups[f"{name} with its metadata cache"] = cached
    if original.installed():
        posix = stack.enter_context(closing(original.Original(disk / "posix", 4096, PAGES)))
        each = {
            original.name(s): partial(posix.lookup_s, s, REPEATS) for s in original.LOOKUP_SETTINGS
        }
        best = fastest(interleave(each, 3))
        lookups[best] = each[best]
    return lookups


def filled_ram(stack: ExitStack, entries: int) -> Filled:
    ram, _ = stack.enter_context(folders())
    full = Filled(stack.enter_context(Store(store_options(ram, entries), [FORMAT])), entries)
    while not full.store.stats()["host"].evictions:
        full.add_prefix()
    return full


def lookups(entries: int, runs: int) -> Iterator[Row]:
    with folders() as (_, disk), ExitStack() as stack:
        small, large = filled_ram(stack, 10_000), filled_ram(stack, entries)
        peers = peer_lookups(stack, disk)
        seconds = interleave({"small": small.lookup_s, "large": large.lookup_s} | peers, runs)
        busy = {"small, busy": small.busy_lookup_s, "large, busy": large.busy_lookup_s}
        seconds |= interleave(busy, runs)
    micros = {name: [s / PAGES * 1e6 for s in taken] for name, taken in seconds.items()}
    best, unit = fastest({name: seconds[name] for name in peers}), "µs a page"
    for name in sorted(peers, key=lambda name: name != best):
        target = 0.2 if name == best else None
        measure = "Lookup with pinning, 512 pages"
        yield row(measure, unit, micros["small"], name, micros[name], target, at_most=True)
    for case, words in (("", ""), (", busy", ", beside a thread that spins and evicts")):
        ours, reference = micros[f"large{case}"], micros[f"small{case}"]
        measure = f"Lookup at {entries:,} entries{words}"
        yield row(measure, unit, ours, "at 10,000", reference, 2, at_most=True)


def fill_fast_file(folder: Path, entries: int) -> None:
    """Copies of the name of one real page. Its start-up reads names and sizes, no content."""
    import torch

    [key] = new_keys(1)
    assert hicache.open_store(folder, True).set(key, torch.zeros(8))
    [model] = folder.rglob("*.bin")
    for other in new_keys(entries - 1):
        os.mknod(str(model).replace(key, other))


def reopening(options: StoreOptions, entries: int, runs: int) -> Iterator[Row]:
    disk = options.disk_paths[0]
    fill_fast_file(disk / "fast_file", entries)
    os.sync()
    index_bytes = []

    def ours() -> float:
        # The host tier is open already, so this times the SSD tier alone.
        stores = []
        elapsed_s = timed(lambda: stores.append(Store(options, [FORMAT])))
        with stores[0] as store:
            pages = store.stats()["disk"].pages
            assert pages >= entries
            [index] = options.host_path.rglob("disk-*.index")
            index_bytes.append(index.stat().st_size / pages)
        return elapsed_s

    def theirs() -> float:
        stores = []
        open_capped = partial(hicache.open_store, disk / "fast_file", True, max_size=1 << 33)
        elapsed_s = timed(lambda: stores.append(open_capped()))
        stores[0].close()
        return elapsed_s

    with Store(StoreOptions(options.host_path, options.host_size), [FORMAT]):
        mine, peer = interleave({"ucm": ours, "fast_file": theirs}, runs).values()
    measure = f"Reopening an SSD tier of {entries:,} entries"
    yield row(measure, "s", mine, "HiCacheFastFile with a cap", peer, 0.1, at_most=True)
    yield row("SSD index", "bytes an entry", index_bytes, "the limit", [128], 1, at_most=True)
    shutil.rmtree(disk / "fast_file")


def run(quick: bool) -> list[Row]:
    entries, runs = (100_000, 5) if quick else (1_000_000, 15)
    rows = list(lookups(entries, runs))
    with folders() as (ram, disk):
        options = store_options(ram, entries + PAGES, disk)
        with Store(options, [FORMAT]) as store:
            Filled(store, entries)
        return [*rows, *reopening(options, entries, 3)]
