"""A smaller cap costs the ends of prefixes, however their pages are spread over the files."""

import random
import threading

import pytest

from tests.support.stores import MIB, bytes_under, chain, content, eventually, put, restore
from ucm.store import Label, PageFormat, admin, attachment, now

SMALL, LARGE = PageFormat("kv", 4064), PageFormat("state", 12_000)
SIZE = 8 * MIB
KEPT = [chain(f"kept{number}", 3) for number in range(20)]


def use_for_a_while(store, formats, kept=KEPT):
    """Four conversations at a time grow in turns, until the tier has been filled twice."""
    rng, prompts = random.Random(1), []
    for turn in range(40):
        shelf = store.shelf("model", formats[turn % len(formats)])
        group = [chain(f"{turn}/{each}", 4 * rng.randrange(3, 11)) for each in range(4)]
        for at in range(0, 40, 4):
            for keys in (keys for keys in group if at < len(keys)):
                put(shelf, keys[at : at + 4], keys[at - 1] if at else None)
        prompts += [(shelf.format, keys) for keys in group]
        if turn % 2 and turn // 2 < len(kept):
            put(store.shelf("model", SMALL), kept[turn // 2], label=Label(7, 3600, now()))
        assert store.flush(20)
    return prompts


def hits(store, prompts):
    """`restore` compares the bytes."""
    admin.clear(store.options, ["host"])
    return sum(restore(store.shelf("model", fmt), keys)[0].disk for fmt, keys in prompts)


WAYS = ("beside a server", "with no server", "at a start")
SHARES = (0.9, 0.5, 0.014)  # The last is less than one file.


@pytest.mark.parametrize(
    ("way", "share"),
    [
        pytest.param(way, share, marks=() if row == column else pytest.mark.long)
        for row, way in enumerate(WAYS)
        for column, share in enumerate(SHARES)
    ],
)
def test_what_remains_can_be_hit_and_kept_pages_remain(open_store, tmp_path, way, share):
    formats = (SMALL, LARGE) if share == 0.5 else (SMALL,)
    disks, size = (tmp_path / "a", tmp_path / "b"), int(SIZE * share)
    store = open_store(formats, disks, disk_size=SIZE)
    kept = KEPT if share > 0.1 else KEPT[:6]  # more than their share of the new cap
    prompts = use_for_a_while(store, formats, kept)
    assert bytes_under(*disks) > 0.9 * SIZE
    if way != "beside a server":
        store.close()
    if way != "at a start":
        assert admin.resize(store.options, size).in_use_pages == 0
    for _ in range(2):  # the second time from the records of the pages that have moved
        store, other = open_store(formats, disks, disk_size=size), store
        assert 0.85 * size < bytes_under(*disks) <= size
        assert hits(store, [(SMALL, keys) for keys in kept]) == 3 * len(kept)
        assert hits(store, prompts) == store.stats()["disk"].pages - 3 * len(kept)
        assert store.stats()["disk"].used_bytes > 0.8 * size
        store.check_integrity()
        store.close()
        other.close()


def test_a_server_finishes_shrinking_while_it_reads_and_a_tenant_is_cleared(
    open_store, disk, monkeypatch
):
    with open_store((SMALL,), disk_size=SIZE) as store:
        prompts = use_for_a_while(store, (SMALL,))
    monkeypatch.setattr(attachment, "_SHRINKING_AT_START_S", 0.0)
    store = open_store((SMALL,), disk_size=SIZE // 2)
    reader = threading.Thread(target=hits, args=(store, prompts))
    reader.start()
    admin.clear(store.options, tenant=7, wait_s=20)
    reader.join()
    eventually(lambda: bytes_under(disk) <= SIZE // 2)
    assert hits(store, prompts) == store.stats()["disk"].pages > 850
    assert store.stats()["disk"].errors == 0
    stored = b"".join(path.read_bytes() for path in disk.rglob("*.slab"))
    shelf = store.shelf("model", SMALL)
    assert not any(content(shelf, key, 0)[:64] in stored for keys in KEPT for key in keys)
