"""What is cleared is in no file and stays away, and the SSD cap changes beside running stores."""

import random
import subprocess
import sys
import threading
import time

import pytest

from tests.support import faults
from tests.support.remains import files_holding
from tests.support.stores import (
    FORMAT,
    MIB,
    assert_content,
    bytes_under,
    chain,
    eventually,
    fill,
    put,
    restore,
)
from ucm.store import Label, Need, PageFormat, admin
from ucm.store.labels import tenant_of

ALICE, BOB = Label(tenant_of("alice")), Label(tenant_of("bob"))
SECRET, OTHER = chain("secret", 12), chain("other", 12)


@pytest.mark.parametrize("running", [True, False])
def test_a_tenant_is_erased_and_another_keeps_its_pages(open_store, host, disk, running):
    store = open_store()
    shelf = store.shelf("model", FORMAT)
    for page in range(12):  # side by side in every slab
        put(shelf, SECRET[: page + 1], label=ALICE), put(shelf, OTHER[: page + 1], label=BOB)
    assert store.flush(20)
    assert {path.suffix for path in files_holding(shelf, SECRET, host, disk)} == {"", ".slab"}
    if not running:
        store.close()
    assert admin.clear(store.options, tenant=ALICE.tenant) == admin.Cleared(12, 12, False)
    assert files_holding(shelf, SECRET, host, disk) == []
    store.close()
    for tier in ("host", "disk"):
        with open_store() as store:
            shelf = store.shelf("model", FORMAT)
            assert sum(restore(shelf, SECRET)[0]) == 0
            assert getattr(restore(shelf, OTHER)[0], tier) == 12
        admin.clear(store.options, ["host"])


@pytest.mark.parametrize(("seed", "running"), [(0, True), (1, True), (2, True), (3, False)])
def test_the_remains_of_evicted_and_abandoned_pages_go_too(open_store, host, disk, seed, running):
    rng, large = random.Random(seed), PageFormat("kv", 70_000, parts=2)
    store = open_store([FORMAT, large], host_size=6 * MIB, disk_size=6 * MIB)
    shelf, others = store.shelf("model", FORMAT), store.shelf("other", large)
    secrets = [chain(f"secret {number}", 10) for number in range(25)]
    for keys in secrets:
        put(shelf, keys, label=ALICE)
    assert store.flush(20)
    for number in range(rng.randrange(1, 12)):  # these take whole slabs, and fill them in part
        put(others, chain(number, rng.randrange(1, 4)), label=BOB)
    with shelf.reserve(SECRET, label=ALICE) as abandoned:
        fill(shelf, SECRET, abandoned.offsets)
    assert store.flush(20)
    if not running:
        store.close()
    admin.clear(store.options, tenant=ALICE.tenant)
    assert (
        files_holding(shelf, [key for keys in (*secrets, SECRET) for key in keys], host, disk) == []
    )


def test_a_write_under_way_does_not_bring_pages_back(open_store, host, disk):
    store = open_store()
    shelf, earlier = store.shelf("model", FORMAT), Label(ALICE.tenant, asked_at=time.time())
    with shelf.reserve(SECRET[:6], label=earlier) as writing:
        assert admin.clear(store.options, tenant=ALICE.tenant, wait_s=0).in_use_pages == 6
        fill(shelf, SECRET, writing.offsets)
        writing.commit()
    assert not put(shelf, SECRET, label=earlier)
    assert store.stats()["host"].dropped == {"cleared": 12}
    assert put(shelf, OTHER, label=Label(BOB.tenant, asked_at=earlier.asked_at))
    assert store.flush(20) and sum(restore(shelf, SECRET)[0]) == 0
    eventually(lambda: not files_holding(shelf, SECRET, host, disk))
    assert put(shelf, SECRET, label=Label(ALICE.tenant, asked_at=time.time()))


def test_a_page_that_is_being_read_stays_whole_until_it_is_released(open_store, host, disk):
    shelf = open_store().shelf("model", FORMAT)
    put(shelf, SECRET, label=ALICE)
    with shelf.store.lookup(SECRET, [Need(shelf)]) as hit:
        admin.clear(shelf.store.options, wait_s=0)
        assert sum(restore(shelf, SECRET)[0]) == 0
        assert_content(shelf, SECRET, hit.offsets(shelf))
        hit.mark_used(ALICE)
    eventually(lambda: not files_holding(shelf, SECRET, host, disk))


def test_clearing_races_with_writing_and_staging(open_store, host, disk):
    store = open_store(host_size=4 * MIB)
    shelf = store.shelf("model", FORMAT)
    chains = [chain(number, 10) for number in range(24)]
    for attempt in range(4):
        label, stop = Label(ALICE.tenant, asked_at=time.time()), threading.Event()

        def serve(rng, label=label, stop=stop):
            while not stop.is_set():
                put(shelf, rng.choice(chains), label=label, wait_s=0)
                with store.stage(rng.choice(chains), [Need(shelf)], 20, label=label) as staging:
                    staging.wait()

        threads = [
            threading.Thread(target=serve, args=[random.Random(attempt + n)]) for n in (0, 9)
        ]
        for thread in threads:
            thread.start()
        try:
            eventually(lambda: store.stats()["disk"].pages > 170)
            assert admin.clear(store.options, tenant=ALICE.tenant, wait_s=20).in_use_pages == 0
        finally:
            stop.set()
            for thread in threads:
                thread.join()
        assert store.flush(20)
        assert files_holding(shelf, [key for keys in chains for key in keys], host, disk) == []


def test_a_server_finishes_a_clear_that_died(open_store, host):
    store = open_store(disks=())
    shelf = store.shelf("model", FORMAT)
    put(shelf, SECRET, label=ALICE)
    program = f"""
import os, pathlib
from ucm.store import admin, erasing, folders, host, labels
tier = host.attach_host(folders.Folder.current(pathlib.Path({str(host)!r})))
with erasing.eraser_of(tier) as eraser:
    chosen = admin._native(labels.Selection(tenant={ALICE.tenant}))
    eraser.bar(chosen), eraser.hide(chosen), os._exit(0)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    eventually(lambda: not files_holding(shelf, SECRET, host))
    eventually(lambda: put(shelf, SECRET, label=ALICE))


def test_pages_of_no_known_tenant_are_counted_and_learn_it_from_a_hit(open_store):
    store = open_store()
    shelf = store.shelf("model", FORMAT)
    put(shelf, SECRET), put(shelf, OTHER)
    with store.lookup(SECRET, [Need(shelf)]) as hit:
        hit.mark_used(ALICE)
    store.close()
    cleared = admin.clear(store.options, tenant=ALICE.tenant)
    assert cleared == admin.Cleared(12, 12, False, unknown_pages=24)


def fill_disk(shelf, names):
    for name in names:
        put(shelf, chain(name, 10))
        assert shelf.store.flush(20)


def test_the_cap_shrinks_and_grows_beside_running_stores(open_store, disk):
    store, second = open_store(disk_size=12 * MIB), open_store(disk_size=12 * MIB)
    shelf = store.shelf("model", FORMAT)
    put(shelf, SECRET, label=Label(ALICE.tenant, keep_s=3600))
    fill_disk(shelf, range(45))
    assert bytes_under(disk) > 10 * MIB
    resized = admin.resize(store.options, 4 * MIB)
    assert (resized.previous_bytes, resized.in_use_pages) == (12 * MIB, 0)
    assert resized.dropped_pages == 462 - store.stats()["disk"].pages
    assert 3 * MIB < bytes_under(disk) <= 4 * MIB
    assert second.stats()["disk"].capacity_bytes == 4 * MIB
    admin.clear(store.options, ["host"])
    assert [restore(shelf, keys)[0].disk for keys in (SECRET, chain(44, 10))] == [12, 10]
    fill_disk(second.shelf("model", FORMAT), range(100, 120))
    assert bytes_under(disk) <= 4 * MIB
    admin.resize(store.options, 24 * MIB)
    fill_disk(shelf, range(200, 310))
    assert 20 * MIB < bytes_under(disk) <= 24 * MIB
    assert [tier.bad_pages for tier in admin.check(store.options).values()] == [0, 0]


def test_a_new_cap_outlasts_a_restart_unless_a_server_chooses_its_own(open_store, disk):
    with open_store() as store:
        fill_disk(store.shelf("model", FORMAT), range(20))
    admin.resize(store.options, 2 * MIB)
    assert MIB < bytes_under(disk) <= 2 * MIB and faults.slabs(disk)
    for is_default, cap in ((True, 2 * MIB), (True, 2 * MIB), (False, 32 * MIB), (True, 32 * MIB)):
        with open_store(disk_size_is_default=is_default) as store:
            assert store.stats()["disk"].capacity_bytes == cap
