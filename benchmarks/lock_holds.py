"""How long commands and upkeep keep the index of a million pages locked.

A preloaded library measures the CPU time of every hold, and a row gives the longest during one
piece of work. The published rows were made with --long, without which the SSD tier is left out.
"""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

from benchmarks.support.index import FORMAT, PREFIX_PAGES, Filled, store_options
from benchmarks.support.measure import BUILD, folders
from benchmarks.support.results import Row, row
from ucm.store import PageFormat, Store, StoreOptions, admin

ENTRIES, LIMIT_MS = 1_000_000, 5
METER = BUILD / "lock_meter.so"
SPAWNER = multiprocessing.get_context("spawn")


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


def longest_holds_ms(with_ssd: bool) -> dict[str, float]:
    """Runs in a process that has the meter preloaded."""
    take_longest_ns = ctypes.CDLL(str(METER)).take_longest_hold_ns
    take_longest_ns.restype = ctypes.c_int64
    with folders() as (ram, disk):
        options = store_options(ram, ENTRIES, *[disk] * with_ssd)
        with Store(options, [FORMAT]) as store:
            filled = Filled(store, ENTRIES)
            work: dict[str, Callable[[], object]] = {
                "`ucm status`": lambda: admin.status(options),
                "`ucm check`": lambda: admin.check(options),
                "Evicting 500,000 pages": lambda: [filled.add_prefix() for _ in range(1000)],
                "Handing a slab to another model": lambda: start_another_model(store),
                "Cleaning up after a killed process": lambda: kill_a_process(store),
                **({"`ucm resize`": lambda: halve_the_ssd_cap(options)} if with_ssd else {}),
                "`ucm clear`": lambda: admin.clear(options),
                "Expiring 1,000,000 pages": lambda: let_all_expire(store),
            }
            holds_ms = {}
            for name, action in work.items():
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
