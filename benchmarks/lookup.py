"""Lookups in RAM against the peers' RAM indexes, and on SSD against their file stores.

A lookup finds a random prefix of 32,768 tokens in a tier of 10,000 pages. Hashing the tokens is
left out for all sides. In RAM, ucm finds, pins and releases 512 pages. LMCache 0.5.6 does the same
in its LocalCPUBackend, with 128 chunks of its default size. SGLang's radix tree, which is also
HiCache's index of RAM, matches the tokens, then locks and unlocks one node. Both peers serve a
single process, whereas all processes on a host share ucm's index.

On SSD, each store says which of 512 pages it holds, and reads none. The peers are HiCache's two
file stores and the Posix store of the original UCM 0.9.0rc3, each at its fastest setting. They hold
only the pages that they are asked for, which favours them.
"""

from __future__ import annotations

import random
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.peers import hicache, lmcache_index, original, radix_tree
from benchmarks.support.index import FORMAT, PREFIX_PAGES, Filled, store_options
from benchmarks.support.measure import Actions, best_of, fastest, folders, interleave
from benchmarks.support.results import Row, row
from ucm.store import Need, Store, Tier, admin
from ucm.store.journal import ANY, Entries
from ucm.store.labels import tenant_of

ENTRIES = 10_000
DELETIONS = 100_000
REPEATS = 10


def mean_s(filled: Filled, is_found: Callable[[list[str]], bool]) -> float:
    """The mean over prefixes picked at random. The keys are new strings, as an engine's are."""
    seconds: list[float] = []
    while len(seconds) < REPEATS:
        joined = random.choice(filled.prefixes)
        keys = [joined[at : at + 64] for at in range(0, len(joined), 64)]
        started_s = time.perf_counter()
        found = is_found(keys)
        seconds += [time.perf_counter() - started_s] if found else []
    return statistics.mean(seconds)


def ram_lookup_s(filled: Filled) -> float:
    def pin_and_release(keys: list[str]) -> bool:
        with filled.store.lookup(keys, [Need(filled.shelf)]) as hit:
            return hit.pages == PREFIX_PAGES

    return mean_s(filled, pin_and_release)


def ssd_lookup_s(filled: Filled) -> float:
    return mean_s(filled, lambda keys: (filled.shelf.locate(keys) == Tier.DISK).all())


def busy_lookup_s(filled: Filled) -> float:
    """A RAM lookup beside a Python thread that alternates between evicting and computing."""
    stop = threading.Event()

    def churn() -> None:
        while not stop.is_set():
            filled.add_prefix()
            del filled.prefixes[0]
            sum(turn for turn in range(100_000))

    thread = threading.Thread(target=churn)
    thread.start()
    try:
        return statistics.median(ram_lookup_s(filled) for _ in range(9))
    finally:
        stop.set()
        thread.join()


def full_ram(stack: ExitStack, entries: int, ttl_s: float | None = None) -> Filled:
    ram, _ = stack.enter_context(folders())
    options = replace(store_options(ram, entries), ttl_s=ttl_s)
    filled = Filled(stack.enter_context(Store(options, [FORMAT])), entries)
    while not filled.store.stats()["host"].evictions:
        filled.add_prefix()
    return filled


def with_deletions(filled: Filled) -> Filled:
    rows = [[ANY, tenant_of(str(number)), number, 1] for number in range(DELETIONS)]
    filled.store.journal.merge(Entries(np.array(rows, np.uint64)))
    return filled


def only_on_ssd(stack: ExitStack) -> Filled:
    ram, disk = stack.enter_context(folders())
    options = store_options(ram, ENTRIES + PREFIX_PAGES, disk)
    filled = Filled(stack.enter_context(Store(options, [FORMAT])), ENTRIES)
    admin.clear(options, ["host"])
    return filled


def ram_peers(stack: ExitStack) -> Actions:
    prefixes = ENTRIES // PREFIX_PAGES
    stack.enter_context(radix_tree.sglang_context())
    tree = radix_tree.RadixIndex(prefixes, PREFIX_PAGES)
    peers = {"SGLang's radix tree": partial(tree.lookup_s, REPEATS)}
    if lmcache_index.installed():
        index = lmcache_index.LmcacheIndex(prefixes, PREFIX_PAGES)
        peers["LMCache's RAM backend"] = partial(index.lookup_s, REPEATS)
    return peers


def ssd_peers(stack: ExitStack, disk: Path) -> Actions:
    settings: Actions = {}
    for name, fast in (("HiCacheFile", False), ("HiCacheFastFile", True)):
        store = hicache.HiCache(disk / name, fast, 4096, PREFIX_PAGES)
        cached = partial(store.lookup_s, REPEATS, enable_metadata_cache=True)
        settings |= {name: partial(store.lookup_s, REPEATS), f"{name} (metadata cache)": cached}
    peers = best_of(settings)
    if original.installed():
        posix = stack.enter_context(closing(original.Original(disk / "posix", 4096, PREFIX_PAGES)))
        lookup_s = partial(posix.lookup_s, repeats=REPEATS)
        peers |= best_of({original.name(s): partial(lookup_s, s) for s in original.LOOKUP_SETTINGS})
    return peers


def compare(
    measure: str,
    ours: Callable[[], float],
    peers: Actions,
    target: float,
    runs: int,
) -> Iterator[Row]:
    """One row for each peer. The target goes to the fastest of them."""
    taken = interleave({"ucm": ours} | peers, runs)
    micros = {name: [1e6 * each for each in seconds] for name, seconds in taken.items()}
    mine = micros.pop("ucm")
    for name, theirs in micros.items():
        goal = target if name == fastest(micros) else None
        yield row(measure, "µs", mine, name, theirs, goal, at_most=True)


def run(long: bool) -> Iterator[Row]:
    many, runs = 1_000_000, 41 if long else 15
    with folders() as (_, disk), ExitStack() as stack:
        small, on_ssd = full_ram(stack, ENTRIES), only_on_ssd(stack)
        measure = f"Lookup of {PREFIX_PAGES} pages in RAM"
        yield from compare(measure, partial(ram_lookup_s, small), ram_peers(stack), 1, runs)
        measure, peers = f"Lookup of {PREFIX_PAGES} pages on SSD", ssd_peers(stack, disk)
        yield from compare(measure, partial(ssd_lookup_s, on_ssd), peers, 0.2, runs)
        with_ttl = partial(ram_lookup_s, full_ram(stack, ENTRIES, ttl_s=3600))
        without = {"the same without": partial(ram_lookup_s, small)}
        yield from compare("RAM lookup with `UCM_TTL`", with_ttl, without, 1.5, runs)
        deleted = {"the same with none": partial(ram_lookup_s, small)}
        after = partial(ram_lookup_s, with_deletions(full_ram(stack, ENTRIES)))
        yield from compare(f"RAM lookup after {DELETIONS:,} deletions", after, deleted, 1.1, runs)
        large = full_ram(stack, many)
        for lookup_s, words in ((ram_lookup_s, ""), (busy_lookup_s, ", beside evictions")):
            measure = f"RAM lookup among {many:,} pages{words}"
            fewer = {f"the same among {ENTRIES:,}": partial(lookup_s, small)}
            yield from compare(measure, partial(lookup_s, large), fewer, 2, runs)
