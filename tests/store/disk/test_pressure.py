"""A slow SSD or a stopped process loses only pages that there is no room for, and says so."""

import contextlib
import shutil
import time

import pytest

from tests.support import faults
from tests.support.stores import FORMAT, MIB, chain, eventually, on_ssd_only, put, restore
from ucm.store import Need, Tier, _core, admin


def pages_on_ssd(shelf, prefixes):
    """For each prefix, which of its pages are on the SSD. It empties the RAM tier to find out."""
    assert shelf.store.flush(60)
    admin.clear(shelf.store.options, ["host"])
    return [(shelf.locate(keys) == Tier.DISK).tolist() for keys in prefixes]


@contextlib.contextmanager
def locked_by_a_stopped_process(store, pattern):
    [index] = store.pages_path.parent.glob(pattern)
    lock = _core.LockFile(store._folder.fd, index.name, False)
    eventually(lambda: lock.try_lock(0, False))
    try:
        yield
    finally:
        lock.close()


def test_queued_writes_hold_half_of_ram_and_tails_are_dropped(preloaded, open_store, disk, capsys):
    if not preloaded:
        return
    store = open_store(disk_size=128 * MIB, stall_timeout_s=600)
    shelf, capacity = store.shelf("model", FORMAT), store.capacity_pages([FORMAT])
    wanted = chain("wanted", capacity * 2 // 5)
    on_ssd_only(shelf, wanted)
    # Conversations that are on the SSD fill the RAM tier, and then each gets one more page.
    prefixes = [chain(f"old-{name}", 20) for name in range(capacity // 20)]
    for keys in prefixes:
        assert put(shelf, keys[:-1]) and store.flush(60)
    with faults.injected(disk, "stalled-writes"):
        for keys in prefixes:
            assert put(shelf, keys[-1:], keys[-2], wait_s=0)
        for name in range(40):
            prefixes.append(keys := chain(name, 30))
            assert put(shelf, keys, wait_s=0), "every offload finds room"
        with store.stage(wanted, [Need(shelf)], 60) as staging:
            staging.wait()
            assert staging.staged_pages == len(wanted)
    found = pages_on_ssd(shelf, prefixes)
    assert all(here == sorted(here, reverse=True) for here in found), "no prefix has a gap"
    missing = sum(here.count(False) for here in found)
    assert admin.status(store.options).disk.dropped == {"too_slow": missing}
    store.close()
    assert "[CacheDrop] tier=disk reason=too_slow" in capsys.readouterr().out


@pytest.mark.parametrize("index", ["index", "disk-*.index"])
def test_queued_writes_wait_for_a_stopped_process(open_store, index):
    store, keys = open_store(), chain("a", 100)
    shelf = store.shelf("model", FORMAT)
    with shelf.reserve(keys) as reservation, locked_by_a_stopped_process(store, index):
        reservation.commit()
        assert not store.flush(0.5)
    assert pages_on_ssd(shelf, [keys]) == [[True] * 100]
    assert store.stats()["disk"].dropped_writes == 0


def test_a_stop_does_not_wait_for_a_stopped_process(open_store, capsys):
    store, other = open_store(drain_timeout_s=0.1), open_store()
    with locked_by_a_stopped_process(store, "disk-*.index"):
        put(store.shelf("model", FORMAT), chain("a", 10))
        store.close()
        assert "not yet written" in capsys.readouterr().out
    eventually(lambda: (ssd := other.stats()["disk"]).pages + sum(ssd.dropped.values()) == 10)


def test_an_offload_that_finds_the_index_locked_is_dropped_with_its_tail(open_store):
    store, keys = open_store(), chain("a", 10)
    shelf = store.shelf("model", FORMAT)
    with locked_by_a_stopped_process(store, "index"):
        assert not put(shelf, keys[:4], wait_s=0)
    eventually(lambda: put(shelf, ["the lock is free again"], wait_s=1))
    assert not put(shelf, keys[4:], keys[3], wait_s=0)
    assert (
        store.stats()["host"].dropped == admin.status(store.options).host.dropped == {"locked": 10}
    )
    assert put(shelf, keys)


def test_writes_yield_only_to_reads_that_need_the_bandwidth(preloaded, open_store, disk):
    if not preloaded:
        return
    store = open_store(disk_size=128 * MIB, io_threads=1)
    shelf, old, table = store.shelf("model", FORMAT), chain("old", 200), store._disk.core.table
    on_ssd_only(shelf, old)

    def write_while_reading(keys):
        with store.stage(keys, [Need(shelf)], 60) as staging:
            assert put(shelf, chain(time.monotonic(), 4)) and store.flush(60)
            staging.wait()
        admin.clear(store.options, ["host"])
        return table.yields

    with faults.injected(disk, "slow-reads"):
        assert [write_while_reading(old[:4]) for _ in range(10)] == [0] * 10
        eventually(lambda: write_while_reading(old), 60)


def test_losing_a_striped_folder_cuts_prefixes_until_they_are_stored_again(open_store, tmp_path):
    disks, keys = [tmp_path / "a", tmp_path / "b"], chain("a", 30)
    with open_store(disks=disks) as store:
        on_ssd_only(store.shelf("model", FORMAT), keys)
    shutil.rmtree(disks[1])
    store = open_store(disks=disks)
    shelf = store.shelf("model", FORMAT)
    assert store.stats()["disk"].pages == 15 and restore(shelf, keys)[0].disk <= 1
    on_ssd_only(shelf, keys)
    assert store.stats()["disk"].written_bytes == 15 * FORMAT.part_bytes * FORMAT.parts
    assert restore(shelf, keys)[0] == (0, 30, 0)
