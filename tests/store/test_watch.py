"""Following pages through the local tiers while another store writes and removes them."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.stores import FORMAT, MIB, chain, eventually, options, put
from ucm.store import PageFormat, Store, Tier, admin
from ucm.store.watch import Left, Watch

SMALL = PageFormat("kv", 100)


class Follower:
    """Replays the changes, and fails on one that contradicts the ones before it."""

    def __init__(self, store, fmt):
        self.shelf, self.watch = store.shelf("model", fmt), Watch(store)
        self.names, self.held = {}, {Tier.HOST: set(), Tier.DISK: set()}

    def expect(self, keys):
        names = [self.names.setdefault(key, len(self.names) + 1) for key in keys]
        self.watch.expect(self.shelf, keys, np.array(names, np.uint64), names)

    def catch_up(self):
        for change in self.watch.changes():
            held = self.held[change.tier]
            if isinstance(change, Left):
                assert held.issuperset(change.names.tolist())
                held.difference_update(change.names.tolist())
            else:
                assert held.isdisjoint(change.note[change.start : change.end])
                held.update(change.note[change.start : change.end])

    def is_right(self):
        self.catch_up()
        ram, ssd = self.held[Tier.HOST], self.held[Tier.DISK]
        believed = [1 if name in ram else 2 if name in ssd else 0 for name in self.names.values()]
        return believed == self.shelf.locate(list(self.names)).tolist()


@pytest.fixture
def stores(host, disk):
    made = options(host, disk, host_size=2 * MIB, disk_size=6 * MIB)
    with Store(made, [FORMAT]) as mine, Store(made, [FORMAT]) as other:
        yield mine, other


def test_arrivals_and_evictions_by_another_store_are_followed(stores):
    mine, other = stores
    follower, shelf = Follower(mine, FORMAT), other.shelf("model", FORMAT)
    for number in [*range(40), *range(10)]:
        keys = chain(number, 10)
        follower.expect(keys)
        put(shelf, keys)
        assert other.flush(30)
        eventually(follower.is_right)
    assert 0 < len(follower.held[Tier.HOST]) < len(follower.held[Tier.DISK]) < 400
    admin.clear(mine.options)
    assert follower.is_right() and len(follower.watch) == 0


def test_a_page_arrives_only_when_all_its_parts_have(stores):
    mine, other = stores
    follower, keys = Follower(mine, FORMAT), chain("a", 3)
    follower.expect(keys)
    put(other.shelf("model", FORMAT, range(1)), keys)
    follower.catch_up()
    assert follower.held[Tier.HOST] == set()
    put(other.shelf("model", FORMAT, range(1, 2)), keys)
    eventually(lambda: follower.catch_up() or follower.held[Tier.HOST] == {1, 2, 3})


def test_no_removal_is_missed_by_a_follower_that_falls_far_behind(host):
    with Store(options(host, host_size=MIB), [SMALL]) as store:
        follower = Follower(store, SMALL)
        follower.expect(chain("first", 10))
        put(follower.shelf, chain("first", 10))
        assert follower.is_right() and len(follower.watch) == 10
        admin.clear(store.options)
        with follower.shelf.reserve(chain("blocker", 10)):  # keeps those entries out of the list
            for number in range(100):
                put(follower.shelf, chain(number, 50))
            assert store.stats()["host"].evictions > 4096
            assert follower.is_right() and len(follower.watch) == 0


def test_pages_that_are_not_due_for_a_look_cost_nothing(host, monkeypatch):
    """With the SSD off or its budget spent, thousands of offloads stay expected for minutes."""
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr("ucm.store.watch.time", clock)

    def lines_run_with(runs):
        nonlocal now
        follower, lines = Follower(store, SMALL), []
        for number in range(runs):
            follower.expect(chain(number, 1))
        now += 60
        follower.catch_up()
        now += 1
        sys.settrace(trace := lambda *_: lines.append(1) or trace)
        try:
            follower.catch_up()
        finally:
            sys.settrace(None)
        put(follower.shelf, chain(0, 1))
        now += 15
        assert follower.is_right() and follower.held[Tier.HOST] == {1}
        admin.clear(store.options)
        return len(lines)

    now = 0.0
    with Store(options(host, host_size=MIB), [SMALL]) as store:
        assert lines_run_with(2000) == lines_run_with(1)
