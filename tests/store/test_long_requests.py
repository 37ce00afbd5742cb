"""Work on a long request lets others take the index's lock in between, and stays right."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tests.support.stores import MIB, chain, eventually, in_ram, put
from ucm.store import Label, Need, PageFormat, Tier, admin, now
from ucm.store.labels import tenant_of
from ucm.store.watch import Arrived, Watch

SMALL = PageFormat("kv", 16)
ALICE, KEYS = tenant_of("alice"), chain("long", 16_384)


def test_a_clear_in_mid_request_leaves_none_of_its_pages(open_store):
    store = open_store([SMALL], disks=(), host_size=96 * MIB)
    shelf = store.shelf("model", SMALL)
    with ThreadPoolExecutor(1) as pool:
        for _ in range(3):
            label = Label(ALICE, asked_at=now())
            reserving = pool.submit(shelf.reserve, KEYS, label=label)
            while not store.stats()["host"].pages and not reserving.done():
                pass
            admin.clear(store.options, tenant=ALICE, wait_s=0)
            reserving.result().commit()
            assert store.stats()["host"].pages == 0 and not shelf.locate(KEYS).any()
            eventually(lambda: not admin.clear(store.options, tenant=ALICE).in_use_pages)


def test_ranks_that_store_at_once_make_whole_pages(open_store):
    halves = PageFormat("kv", 16, parts=2)
    stores = [open_store([halves], disks=(), host_size=160 * MIB) for _ in range(2)]
    shelves = [store.shelf("model", halves, range(n, n + 1)) for n, store in enumerate(stores)]
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(lambda shelf: put(shelf, KEYS), shelves))
    assert in_ram(shelves[0].whole, KEYS) == stores[0].stats()["host"].pages == len(KEYS)


def test_a_read_that_is_given_up_while_it_makes_room_leaves_nothing_pinned(open_store):
    store = open_store([SMALL], host_size=96 * MIB, disk_size=96 * MIB, io_direct=False)
    shelf, keys = store.shelf("model", SMALL), KEYS[:4096]
    assert put(shelf, keys) and store.flush(60)
    for _ in range(3):
        admin.clear(store.options, ["host"], wait_s=20)
        with store.stage(keys, [Need(shelf)], 60):
            while not store.stats()["host"].pages:
                pass
        eventually(lambda: store.stats()["host"].pinned_pages == 0)


def test_a_new_watch_on_a_large_tier_reports_pages_at_its_first_look(open_store):
    store = open_store([SMALL], disks=(), host_size=96 * MIB)
    shelf, watch = store.shelf("model", SMALL), Watch(store)
    last = chain("last", 3)
    assert put(shelf, KEYS) and put(shelf, last)
    watch.expect(shelf, last, np.arange(1, 4, dtype=np.uint64), None)
    assert watch.changes() == [Arrived(Tier.HOST, None, 0, 3)]
