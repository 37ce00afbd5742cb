"""One process sends for the host, and what it sends can be hit, whatever the backlog."""

import threading

import pytest

from tests.support.remotes import open_remote
from tests.support.remotes.hosts import KEYS, held_pages, object_names, publish, record_calls
from tests.support.stores import FORMAT, MIB, bytes_under, chain, eventually, put, restore
from ucm.store import PageFormat, TierCounts, admin
from ucm.store.remote import uploader

TINY = PageFormat("kv", 64)


def put_in_chunks(shelf, keys, step, after_each=lambda: None):
    for at in range(0, len(keys), step):
        with shelf.reserve(keys[at : at + step], keys[at - 1] if at else None) as unfilled:
            unfilled.commit()
        after_each()


def test_one_rank_sends_whole_pages_for_all_and_another_takes_over(folder, new_host):
    first = new_host(folder)
    eventually(lambda: first.remote.keeper.uploader)
    second = new_host(folder, beside=first)
    calls = record_calls(second)
    put(first.shelf("ns", FORMAT, range(1)), KEYS)
    assert first.flush(60) and not folder.names()
    shelf = publish(second, parts=range(1, 2)).whole
    assert (held_pages(shelf, KEYS), calls) == (60, [])
    eventually(lambda: second.stats()["remote"].capacity_bytes)

    folder.stop()
    put(shelf, chain("unsent", 5))
    eventually(lambda: first.remote.keeper.uploader.is_sending)
    first.close()
    folder.start()
    eventually(lambda: second.flush(1))
    assert folder.names() == set(object_names(shelf, chain("unsent", 5)))


def test_servers_with_different_remotes_send_only_their_own_pages(folder, new_host):
    with open_remote("file") as other:
        one = new_host(folder)
        two = new_host(other, beside=one)
        ours, theirs = publish(one, chain("a", 5)), publish(two, chain("b", 5))
        assert folder.names() == set(object_names(ours, chain("a", 5)))
        assert other.names() == set(object_names(theirs, chain("b", 5)))
        two.close()


@pytest.mark.parametrize("ram_bytes", [32 * MIB, 2 * MIB], ids=["queue", "RAM"])
def test_what_crosses_a_link_that_carries_half_can_be_hit(folder, new_host, monkeypatch, ram_bytes):
    monkeypatch.setattr(uploader, "MAX_QUEUED_PAGES", 600)
    monkeypatch.setattr(uploader, "_BATCH_OBJECTS", 16)
    store, turns = new_host(folder, [TINY], host_size=ram_bytes), threading.Semaphore(0)
    shelf, supervisor = store.shelf("ns", TINY), store.remote.supervisor
    call, prompts = supervisor.call, [chain(number, 128) for number in range(20)]

    def paced(method, *arguments):
        try:
            return call(method, *arguments)
        finally:
            turns.acquire() if method.__name__ == "write" else None

    def let_half_cross():
        sent = store.stats()["remote"].written_bytes
        turns.release()
        eventually(lambda: store.stats()["remote"].written_bytes > sent)

    supervisor.call = paced
    for keys in prompts:
        put_in_chunks(shelf, keys, 32, let_half_cross)
    turns.release(10_000)
    assert store.flush(60)
    assert store.stats()["remote"].dropped_writes > 500
    hittable = 0
    for keys in prompts:
        names = folder.names()
        hittable += [*(name in names for name in object_names(shelf, keys)), False].index(False)
    assert hittable >= 0.95 * len(folder.names())


def test_a_prompt_longer_than_the_queue_keeps_its_head(folder, new_host, monkeypatch):
    monkeypatch.setattr(uploader, "MAX_QUEUED_PAGES", 100)
    folder.stop()
    store, keys = new_host(folder, [TINY]), chain("a", 1000)
    put_in_chunks(shelf := store.shelf("ns", TINY), keys, 32)
    eventually(lambda: store.stats()["remote"].dropped_writes == 900)
    assert not store.flush(30) and store.stats()["host"].pinned_pages == 0
    folder.start()
    eventually(lambda: store.flush(1))
    assert folder.names() == set(object_names(shelf, keys[:100]))


def test_an_outage_keeps_the_newest_prompts_and_the_ram_tiers_cap(folder, new_host, monkeypatch):
    monkeypatch.setattr(uploader, "MAX_QUEUED_PAGES", 200)
    monkeypatch.setattr(uploader, "_MAX_MARKS", 400)
    folder.stop()
    store = new_host(folder, [TINY])
    shelf = store.shelf("ns", TINY)
    for number in range(200):
        put_in_chunks(shelf, chain(number, 100), 100)
        assert bytes_under(store.options.host_path) <= store.options.host_size
    eventually(lambda: store.stats()["remote"].dropped_writes == 19_800)
    assert len(store.remote.keeper.uploader._marks) <= 400
    folder.start()
    eventually(lambda: store.flush(1))
    assert folder.names() == set(object_names(shelf, chain(198, 100) + chain(199, 100)))


def test_a_turn_costs_in_proportion_to_its_new_pages(new_host, clock):
    fmt, keys = PageFormat("kv", 64, parts=2), chain("a", 2048 + 3 * 32)
    with open_remote("redis") as redis, new_host(redis, [fmt], host_size=32 * MIB) as store:
        shelf = publish(store, keys[:2048], fmt)
        calls = record_calls(store)
        for at in range(2048, len(keys), 32):
            clock.advance(10)
            assert restore(shelf, keys[:at])[0] == TierCounts(host=at)
            put(shelf, keys[at : at + 32], keys[at - 1])
            assert store.flush(60)
        assert sum(len(given[0].ids) for _, given, _ in calls) == 3 * 32


def test_a_refresh_reaches_the_head_of_a_long_prefix(folder, new_host, clock, monkeypatch):
    monkeypatch.setattr(uploader, "_WALK_PAGES", 7)
    store = new_host(folder)
    shelf = publish(store)
    folder.lose(object_names(shelf, KEYS[:2]))
    clock.advance(3600)
    put(shelf, chain("next", 1), KEYS[-1])
    assert store.flush(60)
    admin.clear(store.options, ["host"], "ns")
    assert restore(shelf, KEYS + chain("next", 1))[0] == TierCounts(remote=61)
