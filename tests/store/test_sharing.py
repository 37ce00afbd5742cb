"""Restarts, size changes, and several models or servers on one host."""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import faults
from tests.support.stores import (
    FORMAT,
    MIB,
    bytes_under,
    chain,
    eventually,
    in_ram,
    options,
    put,
    restore,
)
from ucm.store import Need, PageFormat, StoreError, Tier, admin, folders, namespaces


def reboot(host):
    shutil.rmtree(folders.private_root(host))


def test_pages_outlive_the_process_and_then_the_host_tier(open_store, host):
    keys = chain("a", 20)
    with open_store() as store:
        put(store.shelf("model", FORMAT), keys)
    with open_store() as store:
        assert restore(store.shelf("model", FORMAT), keys)[0] == (20, 0, 0)
    reboot(host)
    assert restore(open_store().shelf("model", FORMAT), keys)[0] == (0, 20, 0)


def test_a_host_tier_from_another_boot_is_not_trusted(open_store, mocker):
    with open_store(disks=()) as store:
        put(store.shelf("model", FORMAT), chain("a", 2))
    for module in ("geometry", "host"):
        mocker.patch(f"ucm.store.{module}.boot_id", return_value=7)
    assert in_ram(open_store(disks=()).shelf("model", FORMAT), chain("a", 2)) == 0


def test_the_creators_caps_hold_until_everyone_has_left(open_store, capsys):
    with open_store(), open_store(host_size=16 * MIB, disk_size=64 * MIB) as second:
        assert [tier.capacity_bytes for tier in second.stats().values()] == [8 * MIB, 32 * MIB]
    assert capsys.readouterr().out.count("does not apply yet") == 2
    alone = open_store(host_size=16 * MIB, disk_size=64 * MIB)
    assert [tier.capacity_bytes for tier in alone.stats().values()] == [16 * MIB, 64 * MIB]


def test_a_default_size_does_not_shrink(open_store, host, disk):
    open_store().close()
    assert folders.remembered_host_size(host) == 8 * MIB
    assert folders.remembered_disk_size([disk]) == 32 * MIB
    store = open_store(
        host_size=4 * MIB, disk_size=MIB, host_size_is_default=True, disk_size_is_default=True
    )
    assert [tier.capacity_bytes for tier in store.stats().values()] == [8 * MIB, 32 * MIB]


@pytest.mark.parametrize("size", [2 * MIB, 32 * MIB])
def test_resizing_ram_keeps_what_fits(open_store, host, size):
    chains = [chain(name, 10) for name in range(25)]
    with open_store(disks=()) as store:
        for keys in chains:
            put(store.shelf("model", FORMAT), keys)
    store = open_store(disks=(), host_size=size)
    kept = [in_ram(store.shelf("model", FORMAT), keys) for keys in chains]
    assert sum(kept) == min(250, store.capacity_pages([FORMAT]))
    assert bytes_under(host) <= size


@pytest.mark.parametrize("size", [100_000, 2 * MIB, 64 * MIB])
def test_resizing_the_ssd_keeps_what_fits(open_store, host, disk, size):
    keys = chain("a", 200)
    with open_store() as store:
        put(store.shelf("model", FORMAT), keys)
    reboot(host)
    shelf = open_store(disk_size=size).shelf("model", FORMAT)
    kept = [key for key, tier in zip(keys, shelf.locate(keys), strict=True) if tier == Tier.DISK]
    assert min(200, int(0.85 * size / FORMAT.slot_bytes)) <= len(kept)
    assert restore(shelf, kept)[0] == (0, len(kept), 0)
    assert bytes_under(disk) <= size


def test_an_added_folder_loses_nothing_and_takes_its_share(open_store, host, disk, tmp_path):
    second, keys = tmp_path / "second ssd", chain("a", 150)
    with open_store(disk_size=4 * MIB) as store:
        put(store.shelf("model", FORMAT), keys)
    reboot(host)
    store = open_store(disks=(second, disk), disk_size=4 * MIB)
    shelf = store.shelf("model", FORMAT)
    assert restore(shelf, keys)[0] == (0, 150, 0)
    for name in range(30):
        put(shelf, chain(name, 10))
        assert store.flush(20)
    assert bytes_under(second) > 1.5 * MIB and bytes_under(disk, second) <= 4 * MIB


def test_a_prefix_is_striped_over_the_folders(open_store, tmp_path):
    disks = [tmp_path / name for name in "abc"]
    store = open_store(disks=disks)
    put(store.shelf("model", FORMAT), chain("a", 9))
    assert store.flush(20)
    filled = [sum(any(faults.read(*slot)) for slot in faults.slots(disk)) for disk in disks]
    assert filled == [3, 3, 3]


def test_an_unused_model_gives_way_under_one_cap(open_store, host, disk):
    other = PageFormat("kv", 30_000)
    old, new = open_store(disk_size=8 * MIB), open_store([other], disk_size=8 * MIB)
    for name in range(40):
        put(old.shelf("old", FORMAT), chain(name, 10))
    assert old.flush(20)
    shelf, chains = new.shelf("new", other), [chain(name, 10) for name in range(16)]
    for keys in chains:
        put(shelf, keys)
        assert new.flush(20)
    assert [in_ram(shelf, keys) for keys in chains] == [10] * 16
    admin.clear(new.options, ["host"])
    assert [restore(shelf, keys)[0].disk for keys in chains] == [10] * 16
    assert bytes_under(host) <= 8 * MIB and bytes_under(disk) <= 8 * MIB


def test_four_processes_write_five_caps_and_stay_under_one(host, disk):
    program = f"""
import sys
from pathlib import Path
from tests.support.stores import *
from ucm.store import Store
fmt = PageFormat("kv", 20_000 + 9_000 * (int(sys.argv[1]) % 2))
with Store(options(Path({str(host)!r}), Path({str(disk)!r}), disk_size=8 * MIB), [fmt]) as store:
    for name in range(60):
        put(store.shelf(sys.argv[1], fmt), chain(name, 10))
        store.flush(20)
    assert store.stats()["disk"].written_bytes > 10 * MIB
"""
    root = Path(__file__).parents[2]
    writers = [
        subprocess.Popen([sys.executable, "-c", program, f"{n}"], cwd=root) for n in range(4)
    ]
    while any(writer.poll() is None for writer in writers):
        assert bytes_under(disk) <= 8 * MIB
    assert [writer.returncode for writer in writers] == [0] * 4
    assert 6 * MIB < bytes_under(disk) <= 8 * MIB and bytes_under(host) <= 8 * MIB


def test_folders_used_through_another_host_tier_are_taken_over_later(open_store, host, capsys):
    keys = chain("a", 5)
    with open_store() as first:
        put(first.shelf("model", FORMAT), keys)
        second = open_store(host=host / "another container")
        assert not second.stats()["disk"].healthy
        assert "another UCM_HOST_PATH" in capsys.readouterr().out
    eventually(lambda: second.stats()["disk"].healthy)
    assert restore(second.shelf("model", FORMAT), keys)[0] == (0, 5, 0)


def test_stores_in_a_newer_format_are_left_untouched(open_store, host, disk):
    theirs = {}
    for base in (host, disk):
        for name in ("v1", "v2", "v3"):
            folder = folders.private_root(base) / name
            folder.mkdir(parents=True)
            theirs[folder / "folder"] = json.dumps({"magic": "ucm-store", "version": 3})
            theirs[folder / "index"] = theirs[folder / "0000000000000001-1x1.slab"] = "newer"
    for path, text in theirs.items():
        path.write_text(text)
    with open_store() as store:
        put(store.shelf("model", FORMAT), chain("a", 3))
    assert admin.clear(store.options) == admin.Cleared(3, 3, True)
    assert len(admin.status(store.options).other_formats) == 6
    assert {path: path.read_text() for path in theirs} == theirs


def test_other_files_survive_eviction_and_clearing(open_store, host, disk):
    store = open_store(host_size=2 * MIB, disk_size=MIB)
    places = [host, disk, folders.private_root(host) / "v2", folders.private_root(disk) / "v1"]
    theirs = [place / name for place in places for name in ("notes.txt", "a.slab", "disk-x.index")]
    for path in theirs:
        path.write_text("mine")
    for name in range(20):
        put(store.shelf("model", FORMAT), chain(name, 10))
    store.close()
    assert admin.clear(store.options).memory_freed
    assert not faults.slabs(disk)[:-3] and all(path.read_text() == "mine" for path in theirs)


def test_clearing_one_namespace_lasts_and_spares_the_rest(open_store, host):
    keys = chain("a", 4)
    with open_store() as store:
        for name in ("one", "two"):
            put(store.shelf(name, FORMAT), keys)
        assert store.flush(20)
        assert admin.clear(store.options, namespace="one") == admin.Cleared(4, 4, False)
    reboot(host)
    store = open_store()
    assert [sum(restore(store.shelf(name, FORMAT), keys)[0]) for name in ("one", "two")] == [0, 4]


def test_a_miss_is_explained_by_what_the_ssd_remembers(open_store, host):
    with open_store() as store:
        store.describe("old", "llama", {"weights": "1", "dtype": "bf16"})
        store.describe("empty", "llama", {})
        put(store.shelf("old", FORMAT), chain("a", 4))
    reboot(host)
    ours = {"weights": "2", "dtype": "bf16"}
    [other] = open_store().describe("new", "llama", ours)
    assert (other.id, other.disk_pages) == ("old", 4)
    assert namespaces.differences(ours, other.ingredients) == ["weights"]


def test_the_write_budget_is_kept_for_pages_that_return(open_store, host, clock):
    clock.set(clock.now() // 3600 * 3600 + 3600)
    budget, keys = 120 * FORMAT.slot_bytes, chain("a", 30)

    def on_disk():
        assert store.flush(20)
        return store.stats()["disk"].pages

    with open_store(disk_write_budget=budget) as store:
        shelf = store.shelf("model", FORMAT)
        put(shelf, keys)
        assert on_disk() == 10
        restore(shelf, keys)
        assert on_disk() == 20
    reboot(host)
    store = open_store(disk_write_budget=budget)
    put(store.shelf("model", FORMAT), chain("b", 3))
    assert on_disk() == 20, "a restart does not renew the budget"


def test_a_forked_child_holds_no_lock_and_drops_no_pin(open_store):
    store, keys = open_store(disks=()), chain("a", 3)
    shelf = store.shelf("model", FORMAT)
    put(shelf, keys)
    with shelf.pin(keys) as pins:
        if (child := os.fork()) == 0:
            pins.release()
            os._exit(in_ram(shelf, keys))
        assert os.waitpid(child, 0)[1] == 0
        assert store.stats()["host"].pinned_pages == 3


def test_too_little_room_is_a_message(open_store, host):
    with pytest.raises(StoreError, match="too small for pages"):
        open_store(host_size=100_000)
    with pytest.raises(StoreError, match=r"--shm-size"):
        open_store(host_size=2 * shutil.disk_usage(host).total)
    assert bytes_under(host) == 0


def test_two_busy_models_hit_about_as_often_as_one(open_store, host):
    """Handing slabs back and forth would destroy the pages that the policy is keeping."""
    formats = [PageFormat("kv", 100), PageFormat("kv", 101)]

    def hits(classes):
        store = open_store(formats, disks=(), host=host / str(classes))
        shelves, rng, found = [store.shelf("model", fmt) for fmt in formats], random.Random(0), 0
        for _ in range(6000):
            name = rng.randrange(200) if rng.random() < 0.3 else rng.getrandbits(40)
            shelf, keys = shelves[name % classes], chain(name, 8)
            with store.lookup(keys, [Need(shelf)]) as hit, shelf.reserve(keys) as reservation:
                hit.mark_used()
                reservation.commit()
                found += hit.pages
        return found

    assert hits(2) > 0.9 * hits(1) > 0


def test_shrinking_the_ssd_keeps_a_shared_head(open_store, host):
    head, tails = chain("head", 10), [chain(name, 10) for name in range(40)]
    with open_store() as store:
        put(store.shelf("model", FORMAT), head)
        for tail in tails:
            put(store.shelf("model", FORMAT), tail, head[-1])
    reboot(host)
    shelf = open_store(disk_size=4 * MIB).shelf("model", FORMAT)
    assert restore(shelf, head + tails[-1])[0] == (0, 20, 0)


def test_a_server_that_starts_during_a_command_gets_its_own_cap(open_store, host, disk):
    open_store().close()
    with admin._tiers(options(host, disk)):
        store = open_store()
        assert not store.stats()["disk"].healthy
    eventually(lambda: store.stats()["disk"].healthy)
    assert store.stats()["disk"].capacity_bytes == 32 * MIB


def test_a_joiner_sizes_the_ssd_index_by_the_cap_in_force(open_store, host, capsys):
    open_store(disks=())
    open_store(host_size=8192 * MIB, disk_size=4096 * MIB)
    assert bytes_under(host) <= 8 * MIB
    assert "its index must fit" in capsys.readouterr().out
