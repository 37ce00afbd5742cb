"""Real stores in temporary folders, filled with bytes that follow from their keys."""

import hashlib
import time

import numpy as np

from ucm.store import Need, PageFormat, StoreOptions, admin
from ucm.store.labels import NO_LABEL

MIB = 1 << 20
SECRET = "the secret of the fleet under test"
FORMAT = PageFormat("kv", 10_000, parts=2)


def options(host, *disks, **changes):
    defaults = {"host_size": 8 * MIB, "disk_size": 32 * MIB, "probe_interval_s": 0.05}
    defaults["secret"] = SECRET
    return StoreOptions(host_path=host, disk_paths=disks, **defaults | changes)


def chain(name, pages):
    """Keys as SGLang makes them. Chains of one name are prefixes of one another."""
    return [hashlib.sha256(f"{name}/{page}".encode()).hexdigest() for page in range(pages)]


def content(shelf, key, part):
    seed = f"{shelf.namespace}/{shelf.format.pool}/{key}/{part}".encode()
    return hashlib.shake_128(seed).digest(shelf.format.part_bytes)


def fill(shelf, keys, offsets):
    for (page, column), offset in np.ndenumerate(offsets):
        if offset >= 0:
            data = content(shelf, keys[page], shelf.parts[column])
            shelf.store.memory[offset : offset + len(data)] = data


def put(shelf, keys, parent=None, wait_s=5.0, label=NO_LABEL):
    """Stores the pages and says whether all found room."""
    with shelf.reserve(keys, parent, wait_s, label=label) as reservation:
        fill(shelf, keys, reservation.offsets)
        reservation.commit()
        return reservation.complete


def on_ssd_only(shelf, keys):
    put(shelf, keys)
    assert shelf.store.flush(20)
    admin.clear(shelf.store.options, ["host"])


def assert_content(shelf, keys, offsets):
    for (page, column), offset in np.ndenumerate(offsets):
        expected = content(shelf, keys[page], shelf.parts[column])
        assert offset >= 0
        assert shelf.store.memory[offset : offset + len(expected)] == expected, "wrong bytes"


def in_ram(shelf, keys):
    """The leading pages in RAM, after comparing their bytes."""
    with shelf.store.lookup(keys, [Need(shelf)]) as hit:
        assert_content(shelf, keys, hit.offsets(shelf))
        return hit.pages


def restore(shelf, keys, timeout_s=20.0, label=NO_LABEL):
    """Stages as a request would and compares the bytes. Returns tier counts and the staging."""
    with shelf.store.stage(keys, [Need(shelf)], timeout_s, label=label) as staging:
        staging.wait()
        with shelf.store.lookup(keys, [Need(shelf)]) as hit:
            assert_content(shelf, keys, hit.offsets(shelf))
            hit.mark_used(label)
            return hit.tiers(), staging


def bytes_under(*folders):
    files = [path for folder in folders for path in folder.rglob("*")]
    total = 0
    for path in files:
        try:
            total += path.stat().st_size if path.is_file() else 0
        except FileNotFoundError:
            continue
    return total


def eventually(condition, timeout_s=20.0):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "the condition never came to hold"
        time.sleep(0.01)


def options_of(folders):
    """For looking into the store of a test server."""
    return options(folders.host, folders.disk)
