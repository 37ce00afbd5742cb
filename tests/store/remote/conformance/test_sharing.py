"""Stores with separate local tiers, in the place of hosts, and a healthy remote between them."""

import threading

import pytest

from tests.support.remotes import with_remotes
from tests.support.remotes.hosts import held_pages, publish, record_calls, stage_all
from tests.support.stores import FORMAT, MIB, assert_content, chain, put, restore
from ucm.store import Label, Need, PageFormat, Query, TierCounts


def test_hosts_at_different_tp_sizes_share_pages(remote, new_host):
    fmt = PageFormat("kv", 5000, parts=4)
    whole, split = new_host(remote, [fmt]), new_host(remote, [fmt])
    # The ranks of one replica that spans two hosts, each with a store for its own heads only.
    halves = [PageFormat("kv", 5000, parts=2, first_part=first) for first in (0, 2)]
    nodes = [(new_host(remote, [half]), half) for half in halves]
    ours, theirs = chain("a", 100), chain("b", 5)
    shelf = publish(whole, ours, fmt)
    for rank in range(4):
        tiers, _ = restore(split.shelf("ns", fmt, range(rank, rank + 1)), ours + theirs)
        assert sum(tiers) == 100
    for (node, half), pages_so_far in zip(nodes, (0, 5), strict=True):
        assert restore(node.shelf("ns", half), ours)[0] == TierCounts(remote=100)
        publish(node, theirs, half)
        assert restore(shelf, theirs)[0] == TierCounts(remote=pages_so_far)
    assert restore(split.shelf("other", fmt), ours)[0] == TierCounts()
    assert split.stats()["remote"].read_bytes == whole.stats()["remote"].written_bytes == 2_000_000


def test_a_tail_is_read_from_the_back_without_its_head(remote, new_host):
    keys, store = chain("a", 100), new_host(remote)
    publish(new_host(remote), keys)
    shelf = store.shelf("ns", FORMAT)
    with store.fetch(Query(keys, [Need(shelf)], Label(), from_back=True), 100, 60) as staging:
        staging.skip(37)
        staging.wait()
        assert (staging.staged_pages, staging.reason) == (100, "")
        with store.lookup(keys[37:], [Need(shelf)]) as hit:
            assert hit.tiers() == TierCounts(remote=63)
            assert_content(shelf, keys[37:], hit.offsets(shelf))


@pytest.mark.parametrize("part_bytes", [1, 20 * MIB + 1])
@with_remotes("file", "redis")
def test_extreme_sizes(remote, new_host, part_bytes):
    fmt = PageFormat("kv", part_bytes)
    one, other = (new_host(remote, [fmt], host_size=96 * MIB) for _ in range(2))
    keys = chain("a", 300 if part_bytes == 1 else 2)
    publish(one, keys, fmt)
    assert restore(other.shelf("ns", fmt), keys)[0] == TierCounts(remote=len(keys))


def test_a_miss_is_one_question_and_a_local_hit_none(remote, new_host):
    store = new_host(remote)
    shelf = publish(store, chain("a", 10))
    calls = record_calls(store)
    assert stage_all(store, chain("a", 10), [Need(shelf)]) == (10, 10, "")
    assert calls == []
    assert stage_all(store, chain("a", 2000), [Need(shelf)]) == (10, 10, "")
    [(_, (asked, _), thread)] = calls
    assert asked.ids[0] == shelf.ids(chain("a", 11))[10]
    assert len(asked.ids) <= 4 or store.remote.url.object_bytes
    assert thread is not threading.current_thread()


@with_remotes("file", "s3")
def test_what_is_there_is_not_sent_again(remote, new_host):
    one, other = new_host(remote), new_host(remote)
    publish(one, chain("a", 20))
    shelf = publish(other, chain("a", 30))
    assert other.stats()["remote"].written_bytes == 10 * 2 * FORMAT.part_bytes
    assert held_pages(shelf, chain("a", 30)) == 30


@with_remotes("file")
def test_closing_drains_the_uploads(remote, new_host):
    with new_host(remote, drain_timeout_s=30) as store:
        put(store.shelf("ns", FORMAT), chain("a", 50))
    assert restore(new_host(remote).shelf("ns", FORMAT), chain("a", 50))[0].remote == 50


@with_remotes("file", "s3")
def test_only_the_last_whole_window_is_read(remote, new_host):
    state = PageFormat("state", 3000, chained=False)
    writer, store = (new_host(remote, [FORMAT, state]) for _ in range(2))
    needs = [Need(store.shelf("ns", FORMAT)), Need(store.shelf("ns", state), 2)]
    for name, with_state, boundary in [("a", [2, 3, 10, 11, 15], 12), ("b", [7], 0), ("c", [0], 1)]:
        keys, before = chain(name, 40), store.stats()["remote"].read_bytes
        publish(writer, keys[:20])
        publish(writer, [keys[page] for page in with_state], state)
        assert stage_all(store, keys, needs) == (boundary, boundary, "")
        expected = boundary * 2 * FORMAT.part_bytes + min(2, boundary) * state.part_bytes
        assert store.stats()["remote"].read_bytes - before == expected
