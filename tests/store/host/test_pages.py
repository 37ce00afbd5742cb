"""Writing, finding, pinning and staging pages."""

import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from tests.support.stores import (
    FORMAT,
    MIB,
    assert_content,
    chain,
    content,
    fill,
    in_ram,
    options,
    put,
    restore,
)
from ucm.store import Need, PageFormat, StoreError, Tier, admin


def test_a_lookup_finds_the_leading_run(open_store):
    shelf = open_store().shelf("model", FORMAT)
    keys = chain("a", 8)
    put(shelf, keys[:3])
    put(shelf, keys[4:])
    with shelf.store.lookup(keys, [Need(shelf)]) as hit:
        assert hit.boundaries == [1, 2, 3]
        assert hit.tiers() == (3, 0, 0)
    assert in_ram(shelf, keys) == 3
    assert in_ram(shelf, []) == 0


def test_namespaces_and_pools_do_not_share_pages(open_store):
    store = open_store()
    keys = chain("a", 2)
    put(store.shelf("model", FORMAT), keys)
    assert in_ram(store.shelf("other", FORMAT), keys) == 0
    assert in_ram(store.shelf("model", PageFormat("draft", 10_000, 2)), keys) == 0


def test_nothing_is_visible_before_its_commit(open_store):
    shelf = open_store().shelf("model", FORMAT)
    keys = chain("a", 2)
    with shelf.reserve(keys) as first:
        fill(shelf, keys, first.offsets)
        assert in_ram(shelf, keys) == 0
        with shelf.reserve(keys) as second:
            assert (second.offsets == -1).all()
    assert shelf.store.stats()["host"].pages == 0
    assert put(shelf, keys)
    assert in_ram(shelf, keys) == 2


@pytest.mark.parametrize("size", [1, 4095, 4097, 3_098_112])
@pytest.mark.parametrize("direct", [True, False])
def test_any_size_returns_from_ssd(open_store, size, direct):
    fmt = PageFormat("kv", size)
    store = open_store([fmt], host_size=32 * MIB, io_direct=direct)
    shelf, keys = store.shelf("model", fmt), chain("a", 3)
    put(shelf, keys)
    assert store.flush(20)
    assert admin.clear(store.options, ["host"]).host_pages == 3
    assert shelf.locate(keys).tolist() == [Tier.DISK] * 3
    assert restore(shelf, keys)[0] == (0, 3, 0)
    assert restore(shelf, keys)[0] == (3, 0, 0)


def test_ranks_write_parts_that_any_split_reads(open_store):
    fmt = PageFormat("kv", 5000, parts=8)
    first, second = open_store([fmt]), open_store([fmt])
    keys = chain("a", 5)
    put(first.shelf("model", fmt, range(4)), keys)
    whole = first.shelf("model", fmt)
    assert in_ram(whole, keys) == 0
    assert in_ram(second.shelf("model", fmt, range(2, 4)), keys) == 5
    put(second.shelf("model", fmt, range(4, 8)), keys)
    assert in_ram(whole, keys) == 5
    assert first.flush(20) and second.flush(20)
    admin.clear(first.options, ["host"])
    assert restore(second.shelf("model", fmt, range(7, 8)), keys)[0] == (0, 5, 0)
    assert second.stats()["disk"].read_bytes == 5 * 5000
    assert restore(whole, keys)[0] == (0, 5, 0)


def test_two_requests_read_a_page_from_ssd_once(open_store):
    stores, keys = [open_store(), open_store()], chain("a", 40)
    shelves = [store.shelf("model", FORMAT) for store in stores]
    put(shelves[0], keys)
    assert stores[0].flush(20)
    admin.clear(stores[0].options, ["host"])
    stagings = [shelf.store.stage(keys, [Need(shelf)], 20) for shelf in shelves]
    for staging, shelf in zip(stagings, shelves, strict=True):
        staging.wait()
        with shelf.store.lookup(keys, [Need(shelf)]) as hit:
            assert hit.tiers() == (0, 40, 0)
    assert sum(store.stats()["disk"].read_bytes for store in stores) == 40 * 2 * 10_000


def test_staging_goes_on_when_the_request_it_waited_for_leaves(open_store):
    shelf, keys = open_store().shelf("model", FORMAT), chain("a", 4)
    put(shelf, keys)
    assert shelf.store.flush(20)
    admin.clear(shelf.store.options, ["host"])
    other = shelf.reserve(keys[2:])
    with shelf.store.stage(keys, [Need(shelf)], 20) as staging:
        assert not staging.done()
        other.abort()
        staging.wait()
        assert (staging.staged_pages, staging.reason) == (4, "")


def test_staging_ends_at_its_deadline(open_store):
    shelf, keys = open_store().shelf("model", FORMAT), chain("a", 4)
    put(shelf, keys)
    assert shelf.store.flush(20)
    admin.clear(shelf.store.options, ["host"])
    restore(shelf, keys[:2])
    with shelf.reserve(keys[2:]):
        tiers, staging = restore(shelf, keys, timeout_s=0.05)
    assert (sum(tiers), staging.wanted_pages, staging.reason) == (2, 4, "timeout")


def test_a_prefix_larger_than_ram_gives_a_shorter_hit(open_store):
    keys = chain("a", 200)
    with open_store() as large:
        put(large.shelf("model", FORMAT), keys)
    small = open_store(host_size=2 * MIB)
    tiers, staging = restore(small.shelf("model", FORMAT), keys)
    assert sum(tiers) == staging.staged_pages == small.capacity_pages([FORMAT])
    assert (staging.wanted_pages, staging.reason) == (200, "no_room")


def test_a_window_gives_sparse_boundaries(open_store):
    state = PageFormat("state", 3000, chained=False)
    store, keys = open_store([FORMAT, state]), chain("a", 10)
    kv, window = store.shelf("model", FORMAT), store.shelf("model", state)
    needs = [Need(kv), Need(window, window=2)]
    put(kv, keys[:9])
    put(window, [keys[i] for i in (0, 3, 4, 5, 8, 9)])
    for tiers in ((6, 0, 0), (0, 6, 0)):
        with store.stage(keys, needs, 20) as staging:
            staging.wait()
            with store.lookup(keys, needs) as hit:
                assert hit.boundaries == ([1, 5, 6] if tiers[0] else [6])
                assert hit.tiers() == tiers
                assert_content(window, keys[4:6], hit.offsets(window))
                assert store.flush(20)
                assert store.stats()["host"].pinned_pages == 8
        admin.clear(store.options, ["host"])


def test_pinned_pages_survive_pressure_and_clearing(open_store):
    store, keys = open_store(disks=(), host_size=2 * MIB), chain("kept", 10)
    shelf = store.shelf("model", FORMAT)
    put(shelf, keys)
    with store.lookup(keys, [Need(shelf)]) as hit:
        for round_ in range(30):
            assert put(shelf, chain(round_, 10))
        admin.clear(store.options)
        assert_content(shelf, keys, hit.offsets(shelf))
    assert store.stats()["host"].evictions > 0
    assert store.stats()["host"].pinned_pages == 0


def test_a_tail_leaves_before_its_head_even_when_written_later(open_store):
    store, keys = open_store(disks=(), host_size=2 * MIB), chain("a", 30)
    shelf = store.shelf("model", FORMAT)
    for start in range(0, 30, 10):
        put(shelf, keys[start : start + 10], keys[start - 1] if start else None)
    seen = set()
    for round_ in range(200):
        put(shelf, chain(round_, 1))
        present = (shelf.locate(keys) == Tier.HOST).tolist()
        assert present == sorted(present, reverse=True)
        seen.add(sum(present))
    assert len(seen) > 2


def test_verified_commits_refuse_bytes_of_another_key(open_store):
    store = open_store()
    shelf, (key, other) = store.shelf("model", FORMAT), chain("a", 2)
    put(shelf, [key])
    with shelf.pin([key]) as pins:
        stored = [bytes(store.memory[at : at + FORMAT.stored_bytes]) for at in pins.offsets[0]]
    assert store.flush(20)
    admin.clear(store.options)
    with shelf.reserve([key, other], origin=Tier.REMOTE) as reservation:
        for (_, part), at in np.ndenumerate(reservation.offsets):
            store.memory[at : at + FORMAT.stored_bytes] = stored[part]
        assert reservation.commit_verified().tolist() == [[True, True], [False, False]]
        assert restore(shelf, [key, other])[0] == (0, 0, 1)


def test_the_audit_notices_one_flipped_bit(open_store):
    shelf, keys = open_store().shelf("model", FORMAT), chain("a", 1)
    put(shelf, keys)
    payloads = np.array([[list(content(shelf, keys[0], part)) for part in (0, 1)]], np.uint8)
    payloads[0, 1, 9_999] ^= 1
    with shelf.pin(keys) as pins:
        assert shelf.checksums_match(pins.offsets, payloads).tolist() == [[True, False]]


def test_misuse_is_named(open_store, host):
    store = open_store()
    with pytest.raises(ValueError, match="parts"):
        store.shelf("model", FORMAT, range(1, 3))
    shelf = store.shelf("model", FORMAT)
    with pytest.raises(TypeError, match="not one key"):
        shelf.reserve("abc")
    with pytest.raises(TypeError, match="str or bytes"):
        shelf.reserve([1])
    with pytest.raises(StoreError, match="do not fit"):
        store.shelf("model", PageFormat("kv", 4 * MIB))
    store.close()
    with pytest.raises(StoreError, match="closed"):
        shelf.reserve(["a"])
    assert admin.status(options(host)).host.processes == 0


def test_a_lookup_never_waits_for_a_busy_python_thread(open_store):
    """It keeps the GIL, which another thread would hold on to for a whole switch interval."""
    shelf, keys = open_store().shelf("model", FORMAT), chain("a", 200)
    put(shelf, keys)
    go, ran = threading.Event(), []
    thread = threading.Thread(target=lambda: ran.append(go.wait()))
    interval_s = sys.getswitchinterval()
    sys.setswitchinterval(60)
    try:
        thread.start()
        go.set()
        for _ in range(1000):
            with shelf.store.lookup(keys, [Need(shelf)]) as hit:
                assert hit.pages == 200
        assert not ran
    finally:
        sys.setswitchinterval(interval_s)
        thread.join()


def test_the_host_tier_is_reserved_interleaved_and_in_chunks_that_no_slot_spans(open_store, mocker):
    mocker.patch("ucm.store.geometry._CHUNK_BYTES", 2 * MIB)
    store = open_store(disks=())
    assert store.pages_path.stat().st_blocks * 512 >= store.size
    assert len(store.chunks) > 2
    with store.shelf("model", FORMAT).reserve(chain("a", store.capacity_pages([FORMAT]))) as all_:
        assert all_.complete
        for first in all_.offsets[:, 0]:
            [(start, size)] = [(at, size) for at, size in store.chunks if at <= first < at + size]
            assert first + FORMAT.slot_bytes <= start + size
            assert not any(first <= at < first + FORMAT.slot_bytes for at in store.scratch_offsets)
    if not Path("/proc/self/numa_maps").exists():
        pytest.skip("the kernel has no NUMA support")
    assert f"{store.address:x} interleave" in Path("/proc/self/numa_maps").read_text()


@pytest.mark.parametrize("tier", [Tier.HOST, Tier.DISK])
def test_a_prefix_longer_than_a_tier_keeps_its_head(open_store, tier):
    sizes = {"host_size": 2 * MIB, "disks": ()} if tier == Tier.HOST else {"disk_size": MIB}
    shelf, keys = open_store(**sizes).shelf("model", FORMAT), chain("a", 200)
    for start in range(0, 200, 10):
        put(shelf, keys[start : start + 10], keys[start - 1] if start else None)
        assert shelf.store.flush(20)
    if tier == Tier.DISK:
        admin.clear(shelf.store.options, ["host"])
    assert sum(restore(shelf, keys)[0]) == (shelf.locate(keys) != Tier.ABSENT).sum() > 30


def test_a_burst_larger_than_ram_reaches_the_ssd(open_store):
    fmt = PageFormat("kv", 480_000, 3)
    store = open_store([fmt], host_size=16 * MIB, disk_size=128 * MIB)
    for name in range(10):
        with store.shelf("model", fmt).reserve(chain(name, 4), wait_s=20) as reservation:
            reservation.commit()
    assert store.flush(20)
    assert store.stats()["disk"].pages == 40
