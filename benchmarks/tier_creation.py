"""Creating a RAM tier, against one thread that touches as many pages of shared memory.

Most of ucm's lead comes from huge pages, so a host that has none to spare gains only from the
threads. A server does all but the last step while its weights load.

Before each run, as much memory is used and freed. Without that, a virtual machine that has handed
its free memory back waits about a second for each GiB, and ucm is then no faster.
"""

from __future__ import annotations

import mmap
import tempfile
import time

import numpy as np

from benchmarks.support.measure import HEADS, PART_BYTES, folders, interleave, rates, timed
from benchmarks.support.results import Row, row
from ucm.store import PageFormat, Store, StoreOptions
from ucm.store.geometry import plan_host
from ucm.store.host import prepare_host

SIZE_BYTES = 8 << 30
FORMAT = PageFormat("kv", PART_BYTES, HEADS)
# The rest of the cap is for the indexes.
PAGES_BYTES = plan_host(SIZE_BYTES, [FORMAT]).pages_bytes


def _warm_free_memory() -> None:
    """A virtual machine hands free memory back to its host, and waits when it needs it again.

    That wait would swamp both sides, so each run gets memory that was in use a moment before.
    """
    with mmap.mmap(-1, SIZE_BYTES, mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        _touch(memory)


def _touch(memory: mmap.mmap) -> None:
    np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE] = 1


def _create_s(after_weights_s: list[float]) -> float:
    """The two steps of a server's start. The time of the second is also kept on its own."""
    _warm_free_memory()
    with folders() as (ram, _):
        options = StoreOptions(host_path=ram, host_size=SIZE_BYTES)
        started_s = time.perf_counter()
        prepare_host(options)
        prepared_s = time.perf_counter()
        with Store(options, [FORMAT]):
            opened_s = time.perf_counter()
    after_weights_s.append(opened_s - prepared_s)
    return opened_s - started_s


def _touch_s() -> float:
    _warm_free_memory()
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        file.truncate(PAGES_BYTES)
        with mmap.mmap(file.fileno(), PAGES_BYTES) as memory:
            return timed(lambda: _touch(memory))


def run(long: bool) -> list[Row]:
    after_weights_s: list[float] = []
    actions = {"ucm": lambda: _create_s(after_weights_s), "touch": _touch_s}
    taken = interleave(actions, 7 if long else 3)
    ours, touch = (rates(PAGES_BYTES, taken[name]) for name in actions)
    waited_ms = [seconds * 1e3 for seconds in after_weights_s[1:]]
    reference = "one thread touching as many pages"
    return [
        row("Creating a RAM tier of 8 GiB", "GB/s", ours, reference, touch, target=1.6),
        row("The step of it that follows the loading of weights", "ms", waited_ms),
    ]
