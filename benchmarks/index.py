"""The index: lookups with pinning, at 10,000 and 1,000,000 entries, and reopening the SSD tier."""

from __future__ import annotations

import os
import random
import shutil
import statistics
import threading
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
        ram, int(size_bytes * 1.1) + (4 << 20), disks, int(size_bytes * 1.04), io_direct=False
    )


class Filled:
    """A store of `entries` pages, in prefixes of 512."""

    def __init__(self, store: Store, entries: int) -> None:
        self.store, self.shelf = store, store.shelf("benchmark", FORMAT)
        self.prefixes = []
        for _ in range(-(-entries // PAGES)):
            self.prefixes.append("".join(keys := new_keys(PAGES)))
            with self.shelf.reserve(keys, wait_s=60) as reservation:
                reservation.commit()
            assert store.flush(600)

    def lookup_s(self) -> float:
        """The mean over prefixes picked at random, with keys just made, as SGLang's are."""
        total_s = 0.0
        for joined in random.choices(self.prefixes, k=REPEATS):
            keys = [joined[at : at + 64] for at in range(0, len(joined), 64)]
            total_s += timed(partial(self._lookup, keys))
        return total_s / REPEATS

    def _lookup(self, keys: list[str]) -> None:
        with self.store.lookup(keys, [Need(self.shelf)]) as hit:
            assert hit.pages == PAGES


def beside_a_busy_thread(action: Callable[[], float]) -> float:
    stop = threading.Event()

    def spin() -> None:
        while not stop.is_set():
            pass

    spinner = threading.Thread(target=spin)
    spinner.start()
    try:
        return statistics.median(action() for _ in range(5))
    finally:
        stop.set()
        spinner.join()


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


def lookups(large: Filled, entries: int, runs: int) -> Iterator[Row]:
    with folders() as (ram, disk), ExitStack() as stack:
        small = Filled(stack.enter_context(Store(store_options(ram, 10_240), [FORMAT])), 10_000)
        peers = peer_lookups(stack, disk)
        ours = {
            "small": small.lookup_s,
            "large": large.lookup_s,
            "busy": partial(beside_a_busy_thread, large.lookup_s),
        }
        seconds = interleave(ours | peers, runs)
    micros = {name: [s / PAGES * 1e6 for s in taken] for name, taken in seconds.items()}
    best, unit = fastest({name: seconds[name] for name in peers}), "µs a page"
    for name in sorted(peers, key=lambda name: name != best):
        target = 0.2 if name == best else None
        measure = "Lookup with pinning, 512 pages"
        yield row(measure, unit, micros["small"], name, micros[name], target, at_most=True)
    measure = f"Lookup at {entries:,} entries"
    yield row(measure, unit, micros["large"], "at 10,000", micros["small"], 2, at_most=True)
    measure += ", beside a busy Python thread"
    yield row(measure, unit, micros["busy"], "alone", micros["large"], at_most=True)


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
        open_capped = partial(hicache.open_store, disk / "fast_file", True, max_size=1 << 40)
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
    with folders() as (ram, disk):
        options = store_options(ram, entries + PAGES, disk)
        with Store(options, [FORMAT]) as store:
            rows = list(lookups(Filled(store, entries), entries, runs))
        return [*rows, *reopening(options, entries, 3)]
