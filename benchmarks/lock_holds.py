"""How long commands, upkeep and long requests keep an index locked.

A preloaded library measures the CPU time of every hold, and a row gives the longest during one
piece of work. Commands and upkeep run on a million pages. Only --long gives them an SSD tier, and
measures `ucm resize`. A long request has 65,536 pages, or a million tokens in blocks of 16, and
meets a full RAM tier.
"""

from __future__ import annotations

import ctypes
import itertools
import multiprocessing
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.support.index import FORMAT, PREFIX_PAGES, Filled, store_options
from benchmarks.support.measure import BUILD, folders, new_keys
from benchmarks.support.results import Row, row
from ucm.store import Label, Need, PageFormat, Store, StoreOptions, admin
from ucm.store.watch import Watch

ENTRIES, REQUEST_PAGES, LIMIT_MS = 1_000_000, 65_536, 5
METER = BUILD / "lock_meter.so"
SPAWNER = multiprocessing.get_context("spawn")

Work = Iterator[tuple[str, Callable[[], object]]]


def die_with_pins(options: StoreOptions) -> None:
    shelf = Store(options, [FORMAT]).shelf("killed", FORMAT)
    unfinished = [shelf.reserve([f"{n}-{k}" for k in range(PREFIX_PAGES)]) for n in range(100)]
    os._exit(not all(each.complete for each in unfinished))


def kill_a_process(store: Store) -> None:
    (process := SPAWNER.Process(target=die_with_pins, args=(store.options,))).start()
    process.join()
    assert process.exitcode == 0
    while store.stats()["host"].pinned_pages:
        time.sleep(0.1)
    time.sleep(2.5)  # its half-filled slots rest, and are then freed


def start_another_model(store: Store) -> None:
    shelf = store.shelf("other", PageFormat("kv", 1 << 20))
    before = store.stats()["host"].pages
    with shelf.reserve(["page"]) as reservation:
        assert reservation.complete and store.stats()["host"].pages < before - 1000


def halve_the_ssd_cap(options: StoreOptions) -> None:
    assert admin.resize(options, options.disk_size // 2).dropped_pages > ENTRIES // 3


def let_all_expire(store: Store) -> None:
    Filled(store, ENTRIES)
    with Store(replace(store.options, ttl_s=1), [FORMAT]):
        while any(tier.pages for tier in store.stats().values()):
            time.sleep(0.1)
        time.sleep(5)  # they are being erased


def commands_and_upkeep(with_ssd: bool) -> Work:
    with folders() as (ram, disk):
        options = store_options(ram, ENTRIES, *[disk] * with_ssd)
        with Store(options, [FORMAT]) as store:
            filled = Filled(store, ENTRIES)
            yield "`ucm status`", lambda: admin.status(options)
            yield "`ucm check`", lambda: admin.check(options)
            yield "Evicting 500,000 pages", lambda: [filled.add_prefix() for _ in range(1000)]
            yield "Handing a slab to another model", lambda: start_another_model(store)
            yield "Cleaning up after a killed process", lambda: kill_a_process(store)
            if with_ssd:
                yield "`ucm resize`", lambda: halve_the_ssd_cap(options)
            yield "`ucm clear`", lambda: admin.clear(options)
            yield "Expiring 1,000,000 pages", lambda: let_all_expire(store)


def long_requests() -> Work:
    keys = new_keys(REQUEST_PAGES)
    with folders() as (ram, disk):
        options = store_options(ram, REQUEST_PAGES * 5 // 4, disk)
        with Store(options, [FORMAT]) as store:
            shelf = store.shelf("benchmark", FORMAT)

            def put(keys: list[str], parent: str | None = None) -> None:
                with shelf.reserve(keys, parent, wait_s=60) as reservation:
                    assert reservation.complete
                    reservation.commit()
                assert store.flush(600)

            def hit() -> None:
                watch: Watch[None] = Watch(store)
                watch.expect(shelf, keys, np.arange(1, len(keys) + 1, dtype=np.uint64), None)
                with store.lookup(keys, [Need(shelf)]) as found:
                    assert found.pages == len(keys) and shelf.locate(keys).all()
                    found.mark_used()
                assert watch.changes()
                shelf.keep(keys, Label(keep_s=1))
                shelf.kept_until(keys)
                assert store.flush(600)

            def fill_ram() -> None:
                admin.clear(options, ["host"])
                with Store(replace(options, disk_paths=()), [FORMAT]) as without_ssd:
                    Filled(without_ssd, REQUEST_PAGES * 3 // 2)

            def read() -> None:
                with store.stage(keys, [Need(shelf)], 600) as staging:
                    staging.wait()
                    assert shelf.locate(keys).all() and not staging.reason

            fill_ram()
            yield "Storing a long request", lambda: put(keys)
            yield "Adding a page to it", lambda: put(new_keys(1), keys[-1])
            yield "Hitting it", hit
            yield "Giving up room for another", lambda: shelf.reserve(new_keys(len(keys))).abort()
            fill_ram()
            yield "Reading it from the SSD", read


def longest_holds_ms(with_ssd: bool) -> dict[str, float]:
    """Runs in a process that has the meter preloaded."""
    take_longest_ns = ctypes.CDLL(str(METER)).take_longest_hold_ns
    take_longest_ns.restype = ctypes.c_int64
    holds_ms = {}
    for name, action in itertools.chain(commands_and_upkeep(with_ssd), long_requests()):
        take_longest_ns()
        action()
        holds_ms[name] = take_longest_ns() / 1e6
    return holds_ms


def run(long: bool) -> list[Row]:
    BUILD.mkdir(exist_ok=True)
    source = Path(__file__).with_name("support") / "lock_meter.cpp"
    flags = ["-std=c++20", "-O2", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"]
    subprocess.run(["c++", *flags, source, "-o", METER], check=True)
    with (
        mock.patch.dict(os.environ, LD_PRELOAD=str(METER)),
        ProcessPoolExecutor(1, SPAWNER) as metered,
    ):
        holds_ms = metered.submit(longest_holds_ms, long).result()
    return [
        row(f"{name}: longest hold", "ms", [held_ms], "a fixed limit", [LIMIT_MS], 1, at_most=True)
        for name, held_ms in holds_ms.items()
    ]
