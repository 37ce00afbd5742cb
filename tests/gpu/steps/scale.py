"""A real host tier of production size, registered with the GPU by two processes at once."""

import multiprocessing
import os
import random
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import numpy as np

from tests.gpu.machine import open_machine
from tests.gpu.steps.bandwidth import measure
from tests.gpu.traffic import Traffic
from ucm.config.machine import memory_limit_bytes
from ucm.store import Need, Store, StoreOptions
from ucm.transfer import MappedTier, device_cost_bytes

TIER_BYTES, REHEARSAL_TIER_BYTES = 32 << 30, 64 << 20
NAMESPACE = "gpu-check"


def cases(run):
    return {"tier": partial(check_tier, run)}


def check_tier(run, case):
    traffic = Traffic(open_machine(run.is_rehearsal), run.is_rehearsal)
    options, expected = StoreOptions(run.ram, tier_bytes(run)), traffic.digest()
    case.save("tier_bytes", options.host_size)
    case.save("reserved_device_bytes", device_cost_bytes(options.host_size))
    with attached(traffic, options) as (store, copier, costs):
        case.assert_path(copier.name)
        case.save("first_process", costs)
        with scattered_pages(store, traffic) as (keys, offsets):
            ways = {"ucm": traffic.by_ucm(copier, offsets)}
            ways["contiguous"] = traffic.by_copy_engine()["contiguous"]
            for direction in ("offload", "load"):
                case.save(direction, measure(run.is_rehearsal, ways, direction))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as second:
            loading = second.submit(load_elsewhere, run.is_rehearsal, options, keys)
            path, costs, digest = loading.result()
        case.assert_path(path)
        case.save("second_process", costs)
        assert digest == expected, "the second process loaded other bytes"
    return f"{options.host_size / 2**30:.3g} GiB; a second process loaded what the first stored"


def tier_bytes(run):
    """At most half of the memory that the cgroup allows, and most of the room in /dev/shm."""
    wanted = REHEARSAL_TIER_BYTES if run.is_rehearsal else TIER_BYTES
    return min(wanted, memory_limit_bytes() // 2, shutil.disk_usage(run.ram).free * 3 // 4)


@contextmanager
def attached(traffic, options):
    """The store, a copier on it, and what it cost to create or join the tier and to register it."""
    started_s = time.perf_counter()
    with Store(options, [traffic.format]) as store:
        costs = {"open_s": time.perf_counter() - started_s}
        host = MappedTier(
            store.address, store.size, store.chunks, store.is_tmpfs, store.scratch_offsets
        )
        with closing(traffic.open(host)) as copier:
            if cost := copier.registration_cost:
                costs |= {"register_s": cost.seconds, "device_bytes": cost.device_bytes}
            yield store, copier, costs


@contextmanager
def scattered_pages(store, traffic):
    """Keys and offsets of slots from all over the tier, which are committed on leaving."""
    shelf = store.shelf(NAMESPACE, traffic.format)
    keys = [os.urandom(16).hex() for _ in range(store.capacity_pages([traffic.format]))]
    with ExitStack() as stack:
        reserved = {key: stack.enter_context(shelf.reserve([key])) for key in keys}
        chosen = random.sample([key for key in keys if reserved[key].complete], traffic.pages)
        offsets = np.concatenate([reserved[key].offsets for key in chosen])
        yield chosen, offsets
        for key in chosen:
            reserved[key].commit()


def load_elsewhere(is_rehearsal, options, keys):
    traffic = Traffic(open_machine(is_rehearsal), is_rehearsal)
    traffic.pool.zero_()
    with attached(traffic, options) as (store, copier, costs):
        shelf = store.shelf(NAMESPACE, traffic.format)
        with store.lookup(keys, [Need(shelf)]) as hit:
            assert hit.pages == len(keys), f"the second process found only {hit.pages} pages"
            traffic.by_ucm(copier, hit.offsets(shelf))("load")
        return copier.name, costs, traffic.digest()
