"""Stores three pages, loses the host tier as in a reboot, and reads them back from SSD."""

import os
import tempfile
from pathlib import Path

from ucm.store import Need, PageFormat, Store, StoreOptions

FORMAT = PageFormat("kv", part_bytes=65536)
PAGES = {f"page-{number}": os.urandom(FORMAT.part_bytes) for number in range(3)}
KEYS = list(PAGES)


def open_store(ram: str, ssd: str) -> Store:
    options = StoreOptions(Path(ram), 16 << 20, disk_paths=(Path(ssd),), disk_size=64 << 20)
    return Store(options, [FORMAT])


def write(store: Store) -> None:
    with store.shelf("my-model", FORMAT).reserve(KEYS) as reservation:
        for key, (offset,) in zip(KEYS, reservation.offsets, strict=True):
            if offset >= 0:  # -1: stored already, or no room
                store.memory[offset : offset + FORMAT.part_bytes] = PAGES[key]
        reservation.commit()


def read(store: Store) -> None:
    shelf = store.shelf("my-model", FORMAT)
    with store.stage(KEYS, [Need(shelf)], timeout_s=5) as staging:
        staging.wait()
        with store.lookup(KEYS, [Need(shelf)]) as hit:
            found = [
                bytes(store.memory[at : at + FORMAT.part_bytes]) for (at,) in hit.offsets(shelf)
            ]
            hit.mark_used()
            print(hit.tiers(), "equal:", found == list(PAGES.values()))


with tempfile.TemporaryDirectory() as ssd:
    for step in (write, read):
        with tempfile.TemporaryDirectory(dir="/dev/shm") as ram, open_store(ram, ssd) as store:
            step(store)
