"""`kv_hints`: how they are read, and what retains, releases and fetches do to a real store."""

import json
import queue
import threading

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.cache.rig import PAGE_SIZE, new_keys
from tests.support.clock import settable_clock
from tests.support.hints import envelope, fetch, release, retain
from tests.support.logs import wait_until
from ucm.cache import directory, errands, leases
from ucm.cache.base import Announcer, Prefix, Ticket, read_wishes
from ucm.cache.directory import Directory
from ucm.cache.hints import MOST_FETCHED_PAGES, Hints, read_hints
from ucm.store import admin

RETAIN = envelope(retain("a"))["actions"][0]


@pytest.mark.parametrize(
    ("actions", "expected"),
    [
        ([retain("a"), retain("b", 1e9)], Hints({"a": 300, "b": 3600})),
        ([retain("a", 9), retain("a", 5)], Hints({"a": 9})),
        ([retain(None), release("b")], Hints({"session": 300}, ["b"])),
        ([retain("a"), release("a"), release(None)], Hints({}, ["a", "session"])),
        ([release("a"), retain("a", 5)], Hints({"a": 5}, ["a"])),
        ([("cpu.invalidate", {"lease_id": "a"}), ("cpu.invalidate", {})], Hints({}, ["a"])),
        ([("cpu.invalidate", {"scope": "request"})], Hints(store=False)),
        ([fetch([1, -1]), fetch([]), fetch(["1"]), fetch([True])], Hints(fetches=[[1, 2**64 - 1]])),
        ([("kv.fetch", {"block_hashes": [1], "mode": "move"})], Hints()),
        ([("kv.fetch", {"block_hashes": [1], "no_retain": True})], Hints()),
        ([retain("a", ttl) for ttl in (0, -1, True, "9", [])], Hints()),
        ([retain(name) for name in ("", "x" * 257, 7)], Hints()),
        ([("kv.later", {}), retain("a", 1)], Hints({"a": 1})),
        ([retain(name, 1) for name in "abcde"], Hints(dict.fromkeys("abcd", 1))),
        ([retain("a")] * 65, None),
    ],
)
def test_actions_mean_what_the_engines_define(actions, expected):
    sent = envelope(*actions)
    assert read_hints(sent, "session") == read_hints(json.dumps(sent), "session") == expected


def test_other_versions_and_repeated_actions_are_passed_over():
    assert read_hints(envelope(retain("a")) | {"protocol_version": "0.2"}) is None
    other = RETAIN | {"payload": {"lease_id": "b"}}
    actions = [7, other | {"action_version": "2.0"}, RETAIN, other]
    assert read_hints(envelope() | {"actions": actions}) == Hints({"a": 300})


def test_one_request_fetches_a_bounded_number_of_pages():
    hints = read_hints(envelope(*[fetch(range(MOST_FETCHED_PAGES - 1))] * 3))
    assert list(map(len, hints.fetches)) == [MOST_FETCHED_PAGES - 1, 1]


ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)
FIELDS = st.sampled_from(["lease_id", "ttl_s", "scope", "block_hashes", "mode", "no_retain"])
KINDS = st.sampled_from(["cpu.retain", "cpu.release", "cpu.invalidate", "kv.fetch"])


@settings(deadline=None, max_examples=60)
@given(ANYTHING | st.builds(envelope, st.tuples(KINDS, st.dictionaries(FIELDS, ANYTHING))))
def test_nothing_that_is_sent_raises_or_keeps_for_longer_than_an_hour(sent):
    for form in (sent, json.dumps(sent)):
        assert 0 <= read_wishes(None, None, form, "session").label.keep_s <= 3600


@pytest.mark.parametrize("sent", ["{", envelope(("cpu.retain", {"ttl_s": "soon"}))])
def test_nor_where_the_errors_of_msgspec_are_no_value_errors(sent, monkeypatch):
    """So it is up to its release 0.20, and neither engine asks for a later one."""

    def as_in_0_20(function):
        def call(*args, **named):
            try:
                return function(*args, **named)
            except msgspec.DecodeError as error:
                raise msgspec.MsgspecError(str(error)) from None

        return call

    monkeypatch.setattr(msgspec, "convert", as_in_0_20(msgspec.convert))
    monkeypatch.setattr(msgspec.json, "decode", as_in_0_20(msgspec.json.decode))
    assert read_wishes(None, None, sent, "session").label.keep_s == 0


def hinted(rig, *actions, keys=(), salt=None, wishes=None):
    """A request whose prompt is stored already."""
    wishes = read_wishes({"ucm": wishes}, salt, envelope(*actions))
    ticket = Ticket(rid="r", prompt_tokens=len(keys) * PAGE_SIZE + 1, wishes=wishes)
    rig.requests.obey(ticket, {})
    rig.requests.keep(ticket, keys)
    done = threading.Event()
    rig.copies.after_offloads(done.set)
    assert done.wait(60)
    return ticket


def kept_pages(rig):
    """They must be the same in RAM and on the SSD."""
    assert rig.cache.store.flush(60)

    def counts():
        return {tier.kept_bytes for tier in rig.cache.store.stats().values()}

    wait_until(lambda: len(counts()) == 1, "the SSD's labels")
    return counts().pop() // rig.pool.format.slot_bytes


def test_a_release_spares_what_other_leases_and_longer_wishes_keep(rig):
    system, warmed = new_keys(2), new_keys(1)
    first, second = system + new_keys(3), system + new_keys(4)
    for keys in (first, second, warmed):
        rig.store(keys)
    hinted(rig, keys=warmed, wishes={"keep_s": 86400})
    hinted(rig, retain("first"), keys=first[:3])
    hinted(rig, retain("first"), keys=first)
    hinted(rig, retain("first"), keys=warmed)
    hinted(rig, retain("second"), keys=second)
    assert kept_pages(rig) == 10
    hinted(rig, release("first"), release("never made"))
    assert kept_pages(rig) == 7
    hinted(rig, release("second"), retain("second"), keys=second[:3])
    assert kept_pages(rig) == 4
    rig.cache.store.check_integrity()


def test_a_lease_belongs_to_its_tenant(rig):
    rig.store(keys := new_keys(3), salt="ann")
    hinted(rig, retain("a"), keys=keys, salt="ann")
    hinted(rig, release("a"), salt="bob")
    hinted(rig, release("a"))
    assert kept_pages(rig) == 3
    hinted(rig, release("a"), salt="ann")
    assert kept_pages(rig) == 0
    options = rig.cache.store.options
    wait_until(lambda: admin.status(options).tenants[0].disk_kept_bytes == 0, "the SSD's files")


def test_an_opt_out_retains_nothing_and_retains_stay_within_the_share(make_rig):
    rig = make_rig(keep_share="2%")
    rig.store(keys := new_keys(60))
    hinted(rig, retain("a"), keys=keys, wishes={"store": False})
    assert not hinted(rig, retain("a"), ("cpu.invalidate", {"scope": "request"})).wishes.store
    assert kept_pages(rig) == 0
    hinted(rig, retain("a"), keys=keys)
    ram = rig.cache.store.stats()["host"]
    assert 0 < ram.kept_bytes <= 0.02 * ram.capacity_bytes < 60 * rig.pool.format.slot_bytes


def test_leases_take_bounded_memory(monkeypatch):
    monkeypatch.setattr(leases, "MOST_PAGES", 5)
    held, label = leases.Leases(), read_wishes({"ucm": {"keep_s": 300}}, None).label
    for name in "abc":
        held.retain(name, label, ["shared", name])
    assert [sorted(held.release(name, label)[0]) for name in "abc"] == [[], ["b"], ["c", "shared"]]


def add(known, names, parent=None):
    known.add(parent, np.array(names, np.uint64), [f"{name:02}" for name in names])


def test_the_directory_knows_prefixes_and_nothing_else(monkeypatch):
    known = Directory()
    add(known, [1, 2, 3, 4])
    add(known, [1, 2])
    add(known, [1, 2, 7, 8])
    add(known, [4, 5, 6], parent=3)
    for names, pages in [([1, 2, 3, 4, 5, 6], 6), ([1, 2, 7, 8, 9], 4), ([1, 2, 3, 7], 3)]:
        assert known.keys(names) == [f"{name:02}" for name in names[:pages]]
    assert known.keys([4, 5]) == known.keys([7, 1]) == known.keys([]) == []
    monkeypatch.setattr(directory, "MOST_BYTES", 1000)
    for name in range(20, 30):
        add(known, [name])
    assert len(known) == 2 and known.keys([29]) == ["29"]


class Fetcher:
    """A rig that announces its pages, and tells how each errand has ended."""

    def __init__(self, rig):
        self.rig, self._announcer, self._ends = rig, Announcer(), queue.SimpleQueue()
        rig.cache.announce_to(self._announcer)
        rig.log.hinted = lambda _action, _rid, pages, reason="": self._ends.put((pages, reason))

    def stored(self, pages, salt=None):
        keys = self.rig.stored_below_ram(pages, salt)
        self._announcer.expect(keys, names_of(keys), None)
        return keys

    def next_end(self):
        return self._ends.get(timeout=60)

    def fetch(self, keys, salt=None):
        hinted(self.rig, fetch(names_of(keys)), salt=salt)
        return self.next_end()


def names_of(keys):
    return [int(key[:16], 16) for key in keys]


@pytest.mark.parametrize("tier", ["disk", "remote"])
def test_a_fetch_fills_ram_however_slow_the_tier_seems(make_rig, remote_url, tier, monkeypatch):
    monkeypatch.setattr(errands, "_SLICE_BYTES", 100_000)
    rig = make_rig(remote_url=remote_url)
    fetcher = Fetcher(rig)
    keys = fetcher.stored(20)
    if tier == "remote":
        admin.clear(rig.cache.store.options, ["host", "disk"], None)
    rig.seem_slow(tier)
    assert fetcher.fetch(keys + new_keys(1)) == (20, "unknown")
    wait_until(lambda: rig.pinned_pages == 0, "write-behind")
    assert rig.requests.pages_in_ram("kv", keys) == rig.charged_pages == 20
    assert fetcher.fetch(keys) == (20, "")
    rig.load(keys)
    assert rig.charged_pages == 0


def test_a_fetch_reaches_only_its_own_tenant(make_rig, remote_url):
    rig = make_rig(remote_url=remote_url)
    fetcher = Fetcher(rig)
    keys = fetcher.stored(4, salt="ann")
    for lost in (["host"], ["host", "disk"]):
        admin.clear(rig.cache.store.options, lost, None)
        assert fetcher.fetch(keys, "bob") == fetcher.fetch(keys) == (0, "unknown")
        assert rig.cache.store.stats()["host"].pages == 0
    assert fetcher.fetch(keys, "ann") == (4, "")


def test_the_servers_of_a_host_together_fetch_at_most_a_share_in_a_minute(make_rig):
    with settable_clock() as clock:
        one, other = (Fetcher(make_rig(keep_share="5%")) for _ in range(2))
        share = int(one.rig.host_pages * 0.05)
        first, second = one.stored(share - 5), other.stored(share - 5)
        assert one.fetch(first) == (share - 5, "")
        pages, reason = other.fetch(second)
        assert reason == "busy" and 4 <= pages <= 6
        assert other.fetch(second) == (pages, "busy")
        clock.advance(errands.UNUSED_S + 1)
        wait_until(lambda: one.rig.charged_pages == 0, "the charges to lapse")
        assert other.fetch(second) == (share - 5, "")
        other.rig.cache.close()
        assert one.rig.charged_pages == 0


def test_few_errands_wait_and_closing_ends_them(rig, monkeypatch):
    fetcher, reading = Fetcher(rig), threading.Event()
    keys = fetcher.stored(4)
    monkeypatch.setattr("ucm.store.fetch.DiskTransfer.done", lambda _: reading.set())
    hinted(rig, fetch(names_of(keys)))
    assert reading.wait(60)
    hinted(rig, *[fetch(names_of(keys))] * 17)
    assert fetcher.next_end() == (0, "busy")
    rig.cache.leave_namespace()
    assert rig.charged_pages == 0
    wait_until(lambda: rig.pinned_pages == 0, "the reads to end")


def test_the_switch_leaves_the_engine_s_events_as_they_are(make_rig):
    rig, announcer = make_rig(kv_events="off"), Announcer()
    rig.cache.announce_to(announcer)
    rig.store(keys := new_keys(2))
    announcer.expect(keys, [5, 6], "note")
    announcer.device_stored([5, 6])
    assert announcer.changes() == [] and announcer.device_flushed() is None


def test_a_request_without_hints_starts_no_thread(rig):
    ticket = rig.arrive(keys := rig.stored_below_ram(2))
    rig.requests.obey(rig.wait_for(ticket), {})
    rig.requests.claim(ticket, Prefix(keys)).release()
    assert "ucm-errands" not in [thread.name for thread in threading.enumerate()]
