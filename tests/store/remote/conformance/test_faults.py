"""A remote that is down, dies, stalls, fills up or lies. `restore` compares every byte."""

import psutil
import pytest

from tests.support.remotes import long_but, open_remote, with_remotes
from tests.support.remotes.hosts import (
    KEYS,
    before_first,
    held_pages,
    is_healthy,
    publish,
    publish_in_steps,
    stall,
)
from tests.support.stores import FORMAT, MIB, chain, eventually, put, restore
from ucm.store import Need, PageFormat, TierCounts
from ucm.store.remote import probe


def assert_one_outage_and_recovery(remote, new_host, store, capsys):
    eventually(lambda: is_healthy(store))
    assert capsys.readouterr().out.count(" is off: ") == 1
    publish(new_host(remote), chain("later", 5))
    assert restore(store.shelf("ns", FORMAT), chain("later", 5))[0] == TierCounts(remote=5)


def test_down_at_start(remote, new_host, capsys):
    remote.stop()
    store = new_host(remote)
    shelf = store.shelf("ns", FORMAT)
    assert restore(shelf, KEYS)[0] == TierCounts()
    assert not is_healthy(store)
    status = probe(remote.url, timeout_s=30)
    assert not status.reachable and status.error
    with store.stage(KEYS, [Need(shelf)], 60) as staging:
        assert staging.done()
    put(shelf, KEYS)
    assert restore(shelf, KEYS)[0] == TierCounts(host=60)
    remote.start()
    assert_one_outage_and_recovery(remote, new_host, store, capsys)
    eventually(lambda: held_pages(shelf, KEYS) == 60)


@with_remotes("file", "mooncake", "redis")
def test_killed_in_the_middle_of_a_read(remote, new_host, capsys):
    with new_host(remote) as writer:
        publish(writer)
    store, stalled = new_host(remote, stall_timeout_s=60), []
    before_first("read", store, lambda: stalled.append(stall(remote, store)))
    with store.stage(KEYS, [Need(store.shelf("ns", FORMAT))], 60) as staging:
        eventually(lambda: stalled)
        assert not staging.done()
        remote.stop()
        if not remote.port:
            stalled[0].kill()
        staging.wait()
        assert (staging.staged_pages, staging.reason) == (0, "io_error")
    eventually(lambda: not is_healthy(store))
    remote.start()
    assert_one_outage_and_recovery(remote, new_host, store, capsys)


@with_remotes("file", "redis")
def test_a_deadline_abandons_the_request_but_not_the_slots(remote, new_host):
    publish(new_host(remote))
    store, stalled = new_host(remote, stall_timeout_s=60), []
    shelf = store.shelf("ns", FORMAT)
    restore(shelf, KEYS[:5])
    before_first("read", store, lambda: stalled.append(stall(remote, store)))
    tiers, staging = restore(shelf, KEYS, timeout_s=1.0)
    assert (tiers.host, staging.staged_pages) == (5, 5)
    assert staging.reason == "timeout"
    # Every other slot changes hands before the late bytes arrive.
    others = [chain(number, 50) for number in range(20)]
    for keys in others:
        put(shelf, keys)
    assert store.stats()["host"].pinned_pages > 0
    stalled[0].resume()
    eventually(lambda: store.stats()["remote"].read_bytes > 5 * 2 * FORMAT.part_bytes)
    assert [sum(restore(shelf, keys)[0]) for keys in [others[-1], KEYS]] == [50, 60]


@with_remotes("file", "s3", "redis")
def test_a_stall_ends_the_agent_and_frees_the_slots(remote, new_host, capsys):
    publish(new_host(remote))
    store, stalled = new_host(remote, stall_timeout_s=1.5), []
    assert store.remote.supervisor.wait_connected(60)
    agent = psutil.Process(store.remote.supervisor.agent_pid)
    before_first("read", store, lambda: stalled.append(stall(remote, store)))
    tiers, staging = restore(store.shelf("ns", FORMAT), KEYS, timeout_s=60)
    assert (tiers, staging.reason) == (TierCounts(), "io_error")
    assert not agent.is_running()
    assert store.stats()["host"].pinned_pages == 0
    if remote.port:
        stalled[0].resume()
    assert_one_outage_and_recovery(remote, new_host, store, capsys)


def test_spoiled_objects_are_not_used_and_one_recomputation_heals_them(remote, new_host):
    ids = publish_in_steps(new_host(remote), KEYS, 20).ids(KEYS)
    remote.spoil(remote.names_of(ids[20:]))
    store = new_host(remote, host_size=4 * MIB)
    tiers, staging = restore(store.shelf("ns", FORMAT), KEYS)
    # The bit is flipped in the middle of an object, and the pages before it in a pack are sound.
    assert 20 <= tiers.remote < (31 if store.remote.url.object_bytes else 21)
    assert (staging.wanted_pages, staging.reason) == (60, "corrupt")
    assert not remote.names_of(ids[20:21])
    assert is_healthy(store)
    assert store.stats()["remote"].errors > 0
    publish(store)
    assert restore(new_host(remote).shelf("ns", FORMAT), KEYS)[0] == TierCounts(remote=60)


@pytest.mark.parametrize("kind", long_but("file", "redis"))
def test_a_full_remote_stays_on_and_takes_new_pages_in_the_end(kind, new_host):
    fmt, cap = PageFormat("kv", 256 << 10), 16 * MIB
    with open_remote(kind, cap) as remote:
        store, reader = (new_host(remote, [fmt], remote_size=cap) for _ in range(2))
        shelf = store.shelf("ns", fmt)
        for number in range(20):
            put(shelf, chain(number, 10))
            assert store.flush(30)
        assert 0 < len(remote.pages()) <= cap // fmt.part_bytes

        def gets_through():
            put(shelf, KEYS[:2])
            return (
                store.flush(30) and restore(reader.shelf("ns", fmt), KEYS[:2])[1].staged_pages == 2
            )

        eventually(gets_through)
        assert store.stats()["remote"].errors == 0
        store.close(), reader.close()


def test_a_server_stalled_from_the_start_holds_up_nothing(remote, new_host):
    if not remote.port:
        pytest.skip("it has no server")
    with remote.stalled():
        assert not probe(remote.url, timeout_s=0.5).reachable
        store = new_host(remote, stall_timeout_s=600)
        shelf = store.shelf("ns", FORMAT)
        assert restore(shelf, KEYS, timeout_s=0.3)[0] == TierCounts()
        put(shelf, KEYS)
        store.close()
