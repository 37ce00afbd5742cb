"""A few threads keep many reads under way, and plain reads take over where the kernel refuses."""

import errno
from pathlib import Path

import pytest

from tests.support import faults
from tests.support.stores import FORMAT, MIB, chain, eventually, on_ssd_only, restore
from ucm.store import Need, PageFormat


def reading_threads():
    names = [task.joinpath("comm").read_text() for task in Path("/proc/self/task").iterdir()]
    return names.count("ucm-read\n")


@pytest.mark.parametrize("refusal", [None, errno.EAGAIN], ids=["queued", "aio-max-nr reached"])
def test_as_many_reads_are_under_way_as_are_allowed(
    preloaded, open_store, disk, monkeypatch, refusal
):
    if not preloaded:
        return
    if refusal:
        monkeypatch.setenv("UCM_TEST_NO_AIO", str(refusal))
    store, first, second = open_store(io_threads=12), chain("a", 30), chain("b", 30)
    shelf = store.shelf("model", FORMAT)
    on_ssd_only(shelf, first), on_ssd_only(shelf, second)

    def being_read():
        return store.stats()["disk"].pinned_pages

    with faults.injected(disk, "stalled"), store.stage(first, [Need(shelf)], 600):
        eventually(lambda: being_read() == 12)
        assert reading_threads() == 12 if refusal else reading_threads() <= 4
        assert restore(shelf, second, timeout_s=0.1)[1].reason == "timeout"
        assert being_read() == 12
    eventually(lambda: store.stats()["host"].pinned_pages == 0)
    assert store.stats()["disk"].read_bytes == 12 * FORMAT.parts * FORMAT.part_bytes
    assert restore(shelf, second)[0] == (0, 30, 0)


def test_a_part_that_takes_several_reads_arrives_whole(open_store):
    huge, keys = PageFormat("kv", 19 * MIB), chain("a", 2)
    shelf = open_store([huge], host_size=128 * MIB, disk_size=128 * MIB).shelf("model", huge)
    on_ssd_only(shelf, keys)
    assert restore(shelf, keys)[0] == (0, 2, 0)
