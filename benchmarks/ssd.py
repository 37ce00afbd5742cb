"""Cold SSD to RAM, and RAM to SSD, against fio and the peers on the same file system."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.measure import (
    HEADS,
    PART_BYTES,
    Row,
    fastest,
    folders,
    interleave,
    new_keys,
    row,
    timed,
)
from benchmarks.pages import fill, stage_s
from benchmarks.peers import fio, hicache, original
from ucm.store import PageFormat, Shelf, Store, StoreOptions, admin

FORMAT = PageFormat("kv", PART_BYTES, HEADS)
BATCH_PAGES = 4  # 32 MiB, as the linker commits them
Actions = dict[str, Callable[[], float]]


def open_store(ram: Path, disk: Path, tier_bytes: int) -> Store:
    store = Store(StoreOptions(ram, tier_bytes, (disk,), tier_bytes), [FORMAT])
    store.prefault()
    return store


def write(shelf: Shelf, keys: list[str], refill: bool = True) -> float:
    """Seconds from the first commit, which checksums, until the pages are on SSD."""
    batches = [
        shelf.reserve(keys[at : at + BATCH_PAGES], keys[at - 1] if at else None, wait_s=60)
        for at in range(0, len(keys), BATCH_PAGES)
    ]
    offsets = np.concatenate([batch.offsets for batch in batches])
    assert (offsets >= 0).all()
    if refill:
        fill(shelf, offsets)
    before = shelf.store.stats()["disk"].written_bytes
    elapsed_s = timed(lambda: ([batch.commit() for batch in batches], shelf.store.flush(600)))
    assert shelf.store.stats()["disk"].written_bytes - before == offsets.size * PART_BYTES
    return elapsed_s


read = partial(stage_s, "disk")


def best_of(actions: Actions) -> Actions:
    """The fastest setting, by a few runs of each."""
    best = fastest(interleave(actions, 3))
    return {best: actions[best]}


def fio_actions(path: Path, size_bytes: int, mode: str) -> Actions:
    return {
        fio.name(setting): partial(fio.transfer_s, path, size_bytes, mode, setting)
        for setting in fio.SETTINGS
    }


def peer_readers(stack: ExitStack, disk: Path, page_bytes: int, pages: int) -> Actions:
    plain = hicache.HiCache(disk / "file", False, page_bytes, pages)
    fast = hicache.HiCache(disk / "fast_file", True, page_bytes, pages)
    readers: Actions = {"HiCacheFile": plain.read_s}
    readers |= best_of(
        {
            f"HiCacheFastFile read_workers={n}": partial(fast.read_s, read_workers=n)
            for n in hicache.READ_WORKERS
        }
    )
    if original.installed():
        posix = stack.enter_context(closing(original.Original(disk / "posix", page_bytes, pages)))
        settings = original.READ_SETTINGS
        readers |= best_of({original.name(s): partial(posix.read_s, s) for s in settings})
        small = original.Original(disk / "posix-small", page_bytes, pages, huge_pages=False)
        stack.callback(small.close)
        name = "{}, into 4 KiB pages".format
        readers |= best_of({name(original.name(s)): partial(small.read_s, s) for s in settings[:2]})
    return readers


def rates(size_bytes: int, seconds: list[float]) -> list[float]:
    return [size_bytes / each / 1e9 for each in seconds]


def reads(tp: int, size_bytes: int, runs: int) -> Iterator[Row]:
    """One rank reads `size_bytes`: at TP 8, one head out of every page that all ranks stored."""
    page_bytes = HEADS // tp * PART_BYTES
    keys = new_keys(size_bytes // page_bytes)
    with folders() as (ram, disk), ExitStack() as stack:
        store = stack.enter_context(open_store(ram, disk, size_bytes * tp * 3 // 2))
        write(store.shelf("read", FORMAT), keys)
        peers = peer_readers(stack, disk, page_bytes, len(keys))
        limit = {}
        if fio.installed():
            fio.transfer_s(disk / "fio", size_bytes, "write", fio.SETTINGS[2])
            limit = best_of(fio_actions(disk / "fio", size_bytes, "read"))
        ours = partial(read, store.shelf("read", FORMAT, range(HEADS // tp)), keys)
        seconds = interleave({"ucm": ours} | peers | limit, runs)
    rivals = [*peers, *limit] if tp == 1 else peers
    best = fastest({name: seconds[name] for name in rivals})
    ours_rates = rates(size_bytes, seconds.pop("ucm"))
    for name in sorted(seconds, key=lambda name: name != best):
        target = (0.9 if tp == 1 else 1.3) if name == best else None
        reference = rates(size_bytes, seconds[name])
        yield row(f"Cold SSD to RAM, TP {tp}", "GB/s", ours_rates, name, reference, target)


def writes(size_bytes: int, runs: int) -> Iterator[Row]:
    pages = size_bytes // (HEADS * PART_BYTES)
    with folders() as (ram, disk), open_store(ram, disk, 3 * size_bytes) as store:
        written, kept = store.shelf("write", FORMAT), store.shelf("read", FORMAT)
        for _ in range(4):  # until both tiers are full of random bytes, as in service
            write(written, new_keys(pages))
        if fio.installed():
            limit = best_of(fio_actions(disk / "fio", size_bytes, "write"))
            ours = {"ucm": lambda: write(written, new_keys(pages), refill=False)}
            seconds = interleave(ours | limit, runs)
            [name] = limit
            ours_rates, reference = (rates(size_bytes, seconds[each]) for each in ("ucm", name))
            yield row("RAM to SSD", "GB/s", ours_rates, name, reference, 0.9)

        keys = new_keys(pages)

        def read_when(busy: bool) -> float:
            admin.clear(store.options, namespace="read")
            admin.clear(store.options, namespace="write")
            write(kept, keys, refill=False)
            if not busy:
                return read(kept, keys)
            writer = threading.Thread(target=write, args=(written, new_keys(pages), False))
            before = store.stats()["disk"].written_bytes
            writer.start()
            while store.stats()["disk"].written_bytes == before:
                os.sched_yield()
            elapsed_s = read(kept, keys)
            assert writer.is_alive(), "write-behind was not busy throughout"
            writer.join()
            return elapsed_s

        both = {"busy": partial(read_when, True), "idle": partial(read_when, False)}
        busy, idle = (rates(size_bytes, each) for each in interleave(both, runs).values())
        yield row("SSD reads beside write-behind", "GB/s", busy, "reads alone", idle, 0.7)


def run(quick: bool) -> list[Row]:
    size_bytes, runs = (256 << 20, 5) if quick else (512 << 20, 15)
    return [*reads(1, size_bytes, runs), *reads(8, size_bytes, runs), *writes(size_bytes, runs)]
