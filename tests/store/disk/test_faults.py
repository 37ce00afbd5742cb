"""A damaged or sick SSD costs hits, never a wrong byte, and the tier recovers."""

import errno
import fcntl

import pytest

from tests.support import faults
from tests.support.stores import FORMAT, MIB, chain, eventually, in_ram, on_ssd_only, put, restore
from ucm.store import PageFormat, Tier, admin


def healthy(store):
    return store.stats()["disk"].healthy


@pytest.mark.parametrize("damage", faults.DAMAGE)
def test_damage_is_a_miss_and_heals(open_store, disk, damage, capsys):
    store, keys = open_store(), chain("a", 12)
    shelf = store.shelf("model", FORMAT)
    on_ssd_only(shelf, keys)
    damage(disk)
    assert sum(restore(shelf, keys)[0]) == 0
    assert store.stats()["host"].pages == 0
    output = []
    expected = "on again" if damage is faults.delete_folder else "missing or damaged data"
    eventually(lambda: output.append(capsys.readouterr().out) or expected in "".join(output))
    on_ssd_only(shelf, keys)
    assert restore(shelf, keys)[0] == (0, 12, 0)


def test_a_locked_index_is_a_miss_with_a_warning_and_loses_nothing(open_store, host, capsys):
    shelf, keys = open_store().shelf("model", FORMAT), chain("a", 12)
    on_ssd_only(shelf, keys)
    output = []
    with next(host.rglob("disk-*.index")).open("r+b") as index:
        fcntl.lockf(index, fcntl.LOCK_EX, 1)  # as a process does that is then starved of CPU
        assert sum(restore(shelf, keys)[0]) == 0
        eventually(lambda: output.append(capsys.readouterr().out) or "locked" in "".join(output))
    eventually(lambda: restore(shelf, keys)[0] == (0, 12, 0))


def test_check_finds_and_repair_drops_bad_pages(open_store, disk):
    store, keys = open_store(), chain("a", 6)
    shelf = store.shelf("model", FORMAT)
    put(shelf, keys)
    assert store.flush(20)
    assert [(r.pages, r.bad_pages) for r in admin.check(store.options).values()] == [(6, 0)] * 2
    with shelf.pin(keys[4:5]) as pins:
        store.memory[pins.offsets[0, 1]] ^= 1
    faults.flip_bits(disk)
    found = admin.check(store.options, repair=True)
    assert (found["host"].bad_pages, found["disk"].bad_pages) == (1, 6)
    after = admin.check(store.options)
    assert [(r.pages, r.bad_pages) for r in after.values()] == [(5, 0), (0, 0)]
    assert in_ram(shelf, keys) == 4


def test_buffered_io_takes_over_where_o_direct_is_refused(preloaded, open_store, disk):
    if not preloaded:
        return
    formats = [PageFormat(str(size), size) for size in (1, 4095, 4097, 3_098_112)]
    with faults.injected(disk, "no-direct"):
        store = open_store(formats, host_size=64 * MIB)
        for fmt in formats:
            shelf, keys = store.shelf("model", fmt), chain("a", 2)
            on_ssd_only(shelf, keys)
            assert restore(shelf, keys)[0] == (0, 2, 0)
    assert store.stats()["disk"].errors == 0


@pytest.mark.parametrize("mode", ["full", "read-only"])
def test_failed_writes_are_counted_and_resume(preloaded, open_store, disk, mode, capsys):
    if not preloaded:
        return
    store, old, new = open_store(), chain("old", 5), chain("new", 50)
    shelf = store.shelf("model", FORMAT)
    on_ssd_only(shelf, old)
    with faults.injected(disk, mode):
        assert put(shelf, new)
        assert store.flush(20)
        eventually(lambda: not admin.status(store.options).disk.healthy)
        assert store.stats()["disk"].dropped_writes == 50
        assert store.stats()["disk"].errors > 0
        assert restore(shelf, old)[0] == (0, 5, 0), "reads go on"
    eventually(lambda: healthy(store))
    eventually(lambda: on_ssd_only(shelf, new) or restore(shelf, new)[0] == (0, 50, 0))
    output = capsys.readouterr().out
    assert (output.count("SSD tier is off"), output.count("on again")) == (1, 1)


@pytest.mark.parametrize("held_back", ["watch", "_probe"])
def test_an_outage_lasts_until_the_last_store_is_back(
    preloaded, open_store, disk, monkeypatch, capsys, held_back
):
    """As with vLLM's scheduler and worker, one of which notices or recovers after the other."""
    if not preloaded:
        return
    reader, writer, old = open_store(), open_store(), chain("old", 30)
    shelf = writer.shelf("model", FORMAT)
    on_ssd_only(shelf, old)
    with monkeypatch.context() as patch:
        patch.setattr(writer._disk, held_back, lambda: None)
        with faults.injected(disk, "failing"):
            assert restore(reader.shelf("model", FORMAT), old)[1].reason == "io_error"
            assert put(shelf, chain("lost", 5)) and writer.flush(20)
            eventually(lambda: not reader._disk.healthy)
        eventually(lambda: reader._disk.healthy)
        reader._disk.watch()
        output = [capsys.readouterr().out]
        assert "on again" not in output[0] and not healthy(reader)
    eventually(lambda: output.append(capsys.readouterr().out) or "on again" in "".join(output))
    on_ssd_only(shelf, chain("new", 5))
    assert restore(shelf, chain("new", 5))[0] == (0, 5, 0)
    output = "".join(output) + capsys.readouterr().out
    assert (output.count("SSD tier is off"), output.count("on again")) == (1, 1)


def test_a_probe_waits_for_a_write_that_may_still_fail(preloaded, open_store, disk):
    if not preloaded:
        return
    store = open_store(probe_interval_s=3600)
    tier = store._disk.core
    with faults.injected(disk, "stalled-writes"):
        assert put(store.shelf("model", FORMAT), chain("a", 1))
        eventually(lambda: tier.oldest_io_s > 0)
        tier.switch_off(errno.EIO)
        assert tier.probe() == errno.EBUSY
    assert store.flush(20) and tier.probe() == 0


def test_a_failing_disk_keeps_its_pages(preloaded, open_store, disk):
    if not preloaded:
        return
    store, keys = open_store(), chain("a", 30)
    shelf = store.shelf("model", FORMAT)
    on_ssd_only(shelf, keys)
    with faults.injected(disk, "failing"):
        tiers, staging = restore(shelf, keys)
        assert (sum(tiers), staging.reason, healthy(store)) == (0, "io_error", False)
    eventually(lambda: healthy(store))
    assert (shelf.locate(keys) == Tier.DISK).sum() >= 28


def test_a_stalled_read_keeps_its_slot_but_not_its_page(preloaded, open_store, disk):
    if not preloaded:
        return
    store, keys = open_store(host_size=2 * MIB, stall_timeout_s=0.3, io_threads=4), chain("a", 20)
    shelf = store.shelf("model", FORMAT)
    on_ssd_only(shelf, keys)
    with faults.injected(disk, "stalled"):
        tiers, staging = restore(shelf, keys, timeout_s=0.2)
        assert (sum(tiers), staging.reason) == (0, "timeout")
        assert store.stats()["host"].pinned_pages == 4
        eventually(lambda: not healthy(store))
        assert put(shelf, keys), "the recomputed pages are stored"
        assert in_ram(shelf, keys) == 20
        others = [chain(name, 10) for name in range(20)]
        for other in others:
            put(shelf, other)
    eventually(lambda: healthy(store) and store.stats()["host"].pinned_pages == 0)
    assert sum(in_ram(shelf, other) for other in others) > 0, "and the late reads harmed none"
    assert sum(restore(shelf, keys)[0]) == 20


def test_a_stop_gives_up_on_a_stalled_disk(preloaded, open_store, disk, capsys):
    if not preloaded:
        return
    store = open_store(drain_timeout_s=0.2)
    with faults.injected(disk, "stalled"):
        put(store.shelf("model", FORMAT), chain("a", 10))
        store.close()
        assert "not yet written" in capsys.readouterr().out
    assert in_ram(open_store().shelf("model", FORMAT), chain("a", 10)) == 10
