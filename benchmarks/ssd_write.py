"""Writes from RAM to SSD against fio, and what writes and reads take from each other.

ucm writes 256 MiB into a full tier, and is timed from the first checksum to the last write. In the
second row, a page of 32 KiB is read every 10 ms meanwhile. The third row reads 256 MiB while such a
write is running.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from functools import partial

from benchmarks.peers import fio
from benchmarks.support.measure import HEADS, PART_BYTES, folders, interleave, new_keys, rates
from benchmarks.support.pages import FORMAT, open_store, stage_s, write_s
from benchmarks.support.results import Row, row
from ucm.store import Need, PageFormat, Store, admin

SMALL = PageFormat("small", 32 << 10)


def read_s(store: Store, pages: int, beside_writes: bool) -> float:
    written, kept, keys = store.shelf("write", FORMAT), store.shelf("read", FORMAT), new_keys(pages)
    admin.clear(store.options, namespace="read")
    admin.clear(store.options, namespace="write")
    write_s(kept, keys, refill=False)
    if not beside_writes:
        return stage_s("disk", kept, keys)
    writer = threading.Thread(target=write_s, args=(written, new_keys(pages), False))

    def start_writing() -> None:
        before = store.stats()["disk"].written_bytes
        writer.start()
        while store.stats()["disk"].written_bytes == before:
            os.sched_yield()

    elapsed_s = stage_s("disk", kept, keys, start_beside=start_writing)
    assert writer.is_alive(), "the writes ended before the reads did"
    writer.join()
    return elapsed_s


def trickled_write_s(store: Store, pages: int, beside_reads: bool) -> float:
    """The reads are one small page each 10 ms."""
    small, keys, stop = store.shelf("small", SMALL), new_keys(200), threading.Event()
    admin.clear(store.options, namespace="small")
    with small.reserve(keys, wait_s=60) as reservation:
        reservation.commit()
    assert store.flush(60)
    admin.clear(store.options, ["host"], "small")

    def trickle() -> None:
        for key in keys if beside_reads else ():
            with store.stage([key], [Need(small)], 60) as staging:
                staging.wait()
            if stop.wait(0.01):
                return

    before = store.stats()["disk"].read_bytes
    (reader := threading.Thread(target=trickle)).start()
    elapsed_s = write_s(store.shelf("write", FORMAT), new_keys(pages), refill=False)
    stop.set()
    reader.join()
    assert (store.stats()["disk"].read_bytes > before) == beside_reads
    return elapsed_s


def run(long: bool) -> Iterator[Row]:
    size_bytes, runs = (512 << 20, 21) if long else (256 << 20, 7)
    pages = size_bytes // (HEADS * PART_BYTES)
    with folders() as (ram, disk), open_store(ram, disk, 3 * size_bytes) as store:
        shelf = store.shelf("write", FORMAT)
        for _ in range(4):  # until both tiers are full of random bytes, as in service
            write_s(shelf, new_keys(pages))
        if fio.installed():
            setting = fio.fastest_setting(disk / "fio", size_bytes, "write")
            name = fio.name(setting)
            limit = partial(fio.transfer_s, disk / "fio", size_bytes, "write", setting)
            both = {"ucm": lambda: write_s(shelf, new_keys(pages), refill=False), name: limit}
            ours, reference = (rates(size_bytes, each) for each in interleave(both, runs).values())
            yield row("RAM to SSD", "GB/s", ours, name, reference, 0.9)
        both = {str(busy): partial(trickled_write_s, store, pages, busy) for busy in (True, False)}
        busy, idle = (rates(size_bytes, each) for each in interleave(both, runs).values())
        yield row("SSD writes beside a trickle of reads", "GB/s", busy, "writes alone", idle, 0.9)
        both = {str(busy): partial(read_s, store, pages, busy) for busy in (True, False)}
        busy, idle = (rates(size_bytes, each) for each in interleave(both, runs).values())
        yield row("SSD reads beside writes", "GB/s", busy, "reads alone", idle, 0.7)
