"""How a prefix is read and sent, which is the same with any backend."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.remotes.hosts import object_names, publish, record_calls, stage_all
from tests.support.stores import FORMAT, MIB, chain, eventually, restore
from ucm.store import Need, PageFormat, StoreError, TierCounts

STATE = PageFormat("state", 3000, chained=False)


def test_ranks_with_replicated_pages_send_and_read_them_once(folder, new_host):
    def two_ranks():
        first = new_host(folder)
        return first, new_host(folder, beside=first)

    keys, writers, readers = chain("a", 100), two_ranks(), two_ranks()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda rank: publish(rank, keys), writers))
        found = pool.map(lambda rank: restore(rank.shelf("ns", FORMAT), keys)[1], readers)
        assert [staging.staged_pages for staging in found] == [100, 100]
    once = 100 * 2 * FORMAT.part_bytes
    assert sum(rank.stats()["remote"].written_bytes for rank in writers) == once
    assert sum(rank.stats()["remote"].read_bytes for rank in readers) == once


def test_pages_that_another_writer_gives_up_are_read(folder, new_host):
    keys, store = chain("a", 6), new_host(folder)
    publish(new_host(folder), keys)
    shelf = store.shelf("ns", FORMAT)
    with (
        shelf.reserve(keys[2:4], keys[1]) as other,
        store.stage(keys, [Need(shelf)], 30) as staging,
    ):
        eventually(lambda: store.stats()["remote"].read_bytes == 4 * 2 * FORMAT.part_bytes)
        assert not staging.done()
        other.abort()
        staging.wait()
        assert staging.staged_pages == 6


def test_one_prefix_from_ram_ssd_and_remote_and_then_from_ssd(folder, new_host, tmp_path):
    keys, ssd = chain("a", 40), [tmp_path / "kept"]
    publish(new_host(folder), keys[10:30])
    with new_host(None, ssd=ssd) as before_reboot:
        publish(before_reboot, keys[:10])
        publish(before_reboot, keys[30:35])
    with new_host(folder, ssd=ssd) as store:
        shelf = store.shelf("ns", FORMAT)
        restore(shelf, keys[:4])
        assert restore(shelf, keys)[0] == TierCounts(host=4, disk=11, remote=20)
        assert store.flush(30)
    assert restore(new_host(None, ssd=ssd).shelf("ns", FORMAT), keys)[0] == TierCounts(disk=35)


def test_a_prefix_larger_than_ram_gives_a_shorter_hit(folder, new_host):
    keys = chain("a", 400)
    publish(new_host(folder, host_size=32 * MIB), keys)
    tiers, staging = restore(new_host(folder, host_size=4 * MIB).shelf("ns", FORMAT), keys)
    assert (staging.wanted_pages, staging.reason) == (400, "no_room")
    assert 50 < tiers.remote == staging.staged_pages < 400


@pytest.mark.parametrize(
    ("window", "with_state", "boundary"),
    [(1, [3, 11, 25], 12), (3, [2, 3, 4, 10, 11], 5), (4, [0, 1], 2), (2, [7], 0)],
)
def test_only_the_last_whole_window_is_read(folder, new_host, window, with_state, boundary):
    keys = chain("a", 30)
    writer, store = (new_host(folder, [FORMAT, STATE]) for _ in range(2))
    publish(writer, keys[:20])
    publish(writer, [keys[page] for page in with_state], STATE)
    needs = [Need(store.shelf("ns", FORMAT)), Need(store.shelf("ns", STATE), window)]
    assert stage_all(store, keys, needs) == (boundary, boundary, "")
    expected = boundary * 2 * FORMAT.part_bytes + min(window, boundary) * STATE.part_bytes
    assert store.stats()["remote"].read_bytes == expected


def test_remote_state_completes_local_pages(folder, new_host):
    keys = chain("a", 30)
    store = new_host(folder, [FORMAT, STATE])
    publish(store, keys)
    publish(new_host(folder, [STATE]), [keys[17]], STATE)
    needs = [Need(store.shelf("ns", FORMAT)), Need(store.shelf("ns", STATE), 1)]
    calls = record_calls(store)
    assert stage_all(store, keys, needs) == (18, 18, "")
    assert [method for method, *_ in calls] == ["has", "read"]


@pytest.mark.parametrize("spoiled", ["kv", "state"])
def test_a_spoiled_page_falls_back_to_an_earlier_window(folder, new_host, spoiled):
    keys = chain("a", 20)
    writer, store = (new_host(folder, [FORMAT, STATE]) for _ in range(2))
    kv, state = publish(writer, keys), publish(writer, [keys[7], keys[19]], STATE)
    folder.spoil(
        object_names(kv, [keys[12]]) if spoiled == "kv" else object_names(state, [keys[19]])
    )
    needs = [Need(store.shelf("ns", FORMAT)), Need(store.shelf("ns", STATE), 1)]
    assert stage_all(store, keys, needs) == (20, 8, "corrupt")


def test_a_bad_url_stops_the_start(new_host):
    with pytest.raises(StoreError, match="mooncake://HOST:PORT"):
        new_host(None, remote_url="ftp://bucket")
