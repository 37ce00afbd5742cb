"""Cold reads from SSD into RAM, against fio and the peers' file stores on the same disk.

One rank reads 256 MiB with O_DIRECT. At TP 8, ucm reads one head out of each stored page, and the
original UCM reads whole files of 1 MiB. Only ucm verifies checksums, and each peer runs at the best
of several settings. All sides read into huge pages, whereas a server takes them only as far as the
kernel supplies them quickly. Reads into small pages are slower.

The CPU time is that of ucm's whole process. It is compared with the sum of what fio reports for
itself and what one thread needs to checksum as many bytes. ucm uses one reading thread for every
four cores, up to four, and each further one adds CPU time.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.peers import fio, original
from benchmarks.support.measure import (
    HEADS,
    PART_BYTES,
    Actions,
    best_of,
    folders,
    interleave,
    new_keys,
    rates,
    timed,
)
from benchmarks.support.pages import FORMAT, open_store, stage_s, write_s
from benchmarks.support.results import Row, row
from ucm.store import Shelf

TARGET = 0.97


def hicache_reader(disk: Path, page_bytes: int, pages: int) -> Actions:
    from benchmarks.peers import hicache

    store = hicache.HiCache(disk / "fast_file", True, page_bytes, pages)
    name = "HiCacheFastFile ({} threads)".format
    return best_of({name(n): partial(store.read_s, read_workers=n) for n in (4, 16)}, 1)


def original_reader(stack: ExitStack, disk: Path, page_bytes: int, pages: int) -> Actions:
    if not original.installed():
        return {}
    posix = stack.enter_context(closing(original.Original(disk / "posix", page_bytes, pages)))
    return best_of({original.name(s): partial(posix.read_s, s) for s in original.READ_SETTINGS})


def checksum_cpu_s(shelf: Shelf, keys: list[str]) -> float:
    """The CPU time in which one thread checksums as many bytes, from the start of the RAM tier."""
    with shelf.pin(keys) as pins:
        payloads = np.frombuffer(shelf.store.memory, np.uint8)[: pins.offsets.size * PART_BYTES]
        return timed(partial(shelf.checksums_match, pins.offsets, payloads), time.thread_time)


def reads(
    tp: int, size_bytes: int, long: bool, limit: Actions, limit_cpu: Actions
) -> Iterator[Row]:
    """One rank reads `size_bytes`: at TP 8, one head out of every page that all ranks stored."""
    page_bytes = HEADS // tp * PART_BYTES
    keys = new_keys(size_bytes // page_bytes)
    with folders() as (ram, disk), ExitStack() as stack:
        store = stack.enter_context(open_store(ram, disk, size_bytes * tp * 5 // 4))
        write_s(store.shelf("read", FORMAT), keys)
        shelf = store.shelf("read", FORMAT, range(HEADS // tp))
        ours = partial(stage_s, "disk", shelf, keys)
        judged = limit | original_reader(stack, disk, page_bytes, len(keys))
        others = judged | (hicache_reader(disk, page_bytes, len(keys)) if long else {})
        seconds = interleave({"ucm": ours} | others, 21 if long else 11)
        own_cpu = {
            "ucm": partial(ours, time.process_time),
            "checksum": partial(checksum_cpu_s, shelf, keys),
        }
        cpu_s = interleave(own_cpu | limit_cpu, 21 if long else 5)
    for name in others:
        yield row(
            f"Cold SSD to RAM, TP {tp}",
            "GB/s",
            rates(size_bytes, seconds["ucm"]),
            name,
            rates(size_bytes, seconds[name]),
            TARGET if name in judged else None,
        )
    ms_a_gb = {name: np.array(each) * 1e12 / size_bytes for name, each in cpu_s.items()}
    for name in limit_cpu:
        allowed = list(ms_a_gb[name] + ms_a_gb["checksum"])
        measure, against = f"CPU time for a GB from SSD, TP {tp}", "fio's plus the checksum's"
        yield row(measure, "ms", list(ms_a_gb["ucm"]), against, allowed, 1, at_most=True)
    yield row(f"Within it: the checksum, TP {tp}", "ms", list(ms_a_gb["checksum"]))


def run(long: bool) -> list[Row]:
    size_bytes = (512 if long else 256) << 20
    limit: Actions = {}
    limit_cpu: Actions = {}
    with folders() as (_, disk):
        if fio.installed():
            setting = fio.fastest_setting(path := disk / "fio", size_bytes, "read")
            limit[fio.name(setting)] = partial(fio.transfer_s, path, size_bytes, "read", setting)
            limit_cpu[fio.name(setting)] = partial(fio.read_cpu_s, path, size_bytes, setting)
        return [each for tp in (1, 8) for each in reads(tp, size_bytes, long, limit, limit_cpu)]
