"""Writes, stages and reads until it is killed. A wrong byte ends it with status 1.

Usage: python -m tests.store.crash_worker HOST DISK SEED
"""

import itertools
import random
import sys
from pathlib import Path

from tests.support.stores import MIB, chain, in_ram, options, put, restore
from ucm.store import Need, PageFormat, Store

FORMATS = [PageFormat("kv", 3000, 2), PageFormat("kv", 9000, 4)]


def open_store(host, disk, disk_size=6 * MIB):
    return Store(options(host, disk, host_size=4 * MIB, disk_size=disk_size), FORMATS)


def step(store, rng):
    fmt = rng.choice(FORMATS)
    parts = rng.choice([None, range(1), range(1, fmt.parts)])
    shelf = store.shelf(f"model-{fmt.parts}", fmt, parts)
    keys = chain(rng.randrange(40), rng.randrange(1, 12))
    action = rng.random()
    if action < 0.35:
        put(shelf, keys, wait_s=0)
    elif action < 0.6:
        restore(shelf, keys, timeout_s=0.05)
    elif action < 0.7:
        in_ram(shelf, keys)
    elif action < 0.9:
        # Mostly time inside the index's lock, so that many kills land there.
        shelf.reserve(chain(rng.random(), 60)).abort()
    else:
        store.stage(keys, [Need(shelf)], 1).release()


def work(host, disk, seed, disk_size=6 * MIB):
    store, rng = open_store(host, disk, disk_size), random.Random(seed)
    for _ in itertools.count():
        step(store, rng)


if __name__ == "__main__":
    work(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
