"""Copies of the journal merge, stay small, and are applied to a tier before it serves."""

import functools
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.remains import files_holding
from tests.support.stores import FORMAT, chain, eventually, put, restore
from ucm.store import Label, Need, admin, journal, now
from ucm.store.journal import ANY, MAX_ENTRIES, NAME, Entries
from ucm.store.labels import tenant_of

ALICE, BOB = Label(tenant_of("alice")), Label(tenant_of("bob"))
HERS, HIS = chain("hers", 6), chain("his", 6)


def entries(*rows):
    return Entries().merged(Entries(np.array(rows, np.uint64).reshape(-1, 4)))


def many(first, count):
    """Tenant N was deleted at the time N."""
    rows = np.zeros((count, 4), np.uint64)
    rows[:, 0], rows[:, 1] = ANY, np.arange(first, first + count)
    rows[:, 2] = rows[:, 1]
    return Entries(rows)


def delete(options, label=ALICE):
    return admin.apply(options, admin.journal(options).with_deletion(None, label.tenant))


def fill(store):
    shelf = store.shelf("model", FORMAT)
    assert put(shelf, HERS, label=ALICE) and put(shelf, HIS, label=BOB) and store.flush(20)
    return shelf


def hits(store):
    shelf = store.shelf("model", FORMAT)
    return sum(restore(shelf, HERS, label=ALICE)[0]), sum(restore(shelf, HIS, label=BOB)[0])


def reboot(host):
    for folder in host.iterdir():
        shutil.rmtree(folder)


OWNER = st.sampled_from([2, 3, ANY])
ROWS = st.lists(st.tuples(OWNER, OWNER, st.integers(1, 9), st.just(0)), max_size=6)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(ROWS, min_size=1, max_size=4), st.randoms())
def test_copies_merge_in_any_order_and_forget_no_deletion(copies, rng):
    def merge_all():
        rng.shuffle(copies)
        return functools.reduce(Entries.merged, (entries(*rows) for rows in copies))

    merged = merge_all()
    assert merged.digests == merge_all().digests
    for tag, tenant in ((2, 2), (2, 3), (3, 4), (4, 4)):
        rows = (row for rows in copies for row in rows)
        times = [at for a, b, at, _ in rows if a in (tag, ANY) and b in (tenant, ANY)]
        assert merged.latest(tag, tenant, in_remote=True)[0] == max(times, default=-1)


def test_a_million_deletions_stay_bounded_and_cost_only_a_host_that_missed_them():
    ours = Entries()
    away = many(2, 10).applied_at(1)
    for first in range(2, 1_000_002, 50_000):
        ours = ours.merged(many(first, 50_000))
        assert len(ours) <= MAX_ENTRIES and (None, None) not in ours.pending.owners()
        ours = ours.applied_at(1)
    assert all(
        ours.latest(7, tenant, in_remote=True)[0] >= tenant for tenant in range(2, 1_000_002, 997)
    )
    assert (None, None) in away.merged(ours.applied_at(0)).pending.owners()


def test_a_host_that_is_up_to_date_keeps_its_pages_when_another_shortens_the_journal(monkeypatch):
    monkeypatch.setattr(journal, "MAX_ENTRIES", 8)
    ours = many(2, 8).applied_at(1)
    theirs = ours.merged(many(10, 1)).applied_at(0)
    assert len(theirs) == 5 and ours.merged(theirs).pending.owners() == [(None, 10)]


@pytest.mark.parametrize("skew_s", [-60, 0, 60])
def test_births_part_old_objects_from_new_ones_whatever_the_clocks_say(open_store, clock, skew_s):
    store = open_store()
    asked_at = now()
    old = store.journal.birth(7, ALICE.tenant, asked_at)
    for _ in range(2):
        clock.advance(skew_s)  # as on the host that runs the command
        learned = admin.journal(store.options).with_deletion(None, ALICE.tenant)
        clock.advance(-skew_s)
        admin.apply(store.options, learned)
        assert store.journal.birth(7, ALICE.tenant, asked_at) is None
        new = store.journal.birth(7, ALICE.tenant, now())
        assert old <= store.journal.cleared_until(7, ALICE.tenant) < new
        old = new
    assert store.journal.birth(7, BOB.tenant, asked_at) > store.journal.cleared_until(7, BOB.tenant)


def test_a_running_store_applies_what_reaches_its_journal(open_store, host, disk):
    store = open_store()
    shelf = fill(store)
    store.journal.merge(many(2, 100_000).with_deletion(None, ALICE.tenant))
    eventually(lambda: not files_holding(shelf, HERS, host, disk))
    assert hits(store) == (0, 6)


def test_an_ssd_that_was_away_applies_the_deletion_before_it_serves(open_store, disk):
    with open_store() as store:
        shelf = fill(store)
    with open_store(disks=()) as store:
        assert delete(store.options) == admin.Cleared(6, 0, False)
    assert hits(open_store()) == (0, 6) and not files_holding(shelf, HERS, disk)


def test_pages_whose_erasing_a_crash_cut_short_do_not_return(open_store, host, monkeypatch):
    with open_store() as store:
        fill(store)
    with monkeypatch.context() as patched:
        patched.setattr("ucm.store.erasing.erase_hidden", lambda *_: 1)
        delete(store.options)
    reboot(host)
    assert hits(open_store()) == (0, 6)


@pytest.mark.parametrize("change", ["reboot", "new folder", "damage"])
def test_an_entry_is_applied_once_so_a_tenant_may_return(open_store, host, disk, change):
    with open_store() as store:
        fill(store)
        delete(store.options)
        fill(store)
    disks = (disk, disk.with_name("second")) if change == "new folder" else (disk,)
    if change == "damage":
        next(host.rglob(NAME)).write_bytes(b"anything")
    else:
        reboot(host)
    store = open_store(disks=disks)
    assert hits(store) == (6, 6) and store.journal.entries.owners() == [(None, ALICE.tenant)]


def test_a_slot_that_is_given_up_does_not_keep_an_expired_page(open_store, host, clock):
    shelf = open_store(disks=(), host_size=2 << 20, ttl_s=3600).shelf("model", FORMAT)
    hers = [chain(number, 4) for number in range(40)]
    for keys in hers:
        put(shelf, keys, label=ALICE)
    clock.advance(3000)
    with shelf.reserve(HIS, label=BOB) as unfilled:
        assert unfilled.complete
    clock.advance(700)
    eventually(lambda: not files_holding(shelf, [key for keys in hers for key in keys], host))


def test_the_rest_of_a_slot_that_another_page_took_is_erased_too(open_store, host):
    store = open_store(disks=(), host_size=2 << 20)
    whole, half = store.shelf("model", FORMAT), store.shelf("model", FORMAT, range(1))
    hers = [chain(number, 4) for number in range(40)]
    for keys in hers:
        put(whole, keys, label=ALICE)
    assert put(half, HIS, label=BOB)
    with half.reserve(chain("given up", 6), label=BOB) as unfilled:
        assert unfilled.complete
        delete(store.options)
    eventually(lambda: not files_holding(whole, [key for keys in hers for key in keys], host))
    with store.lookup(HIS, [Need(half)]) as hit:
        assert hit.pages == 6


def test_a_deletion_that_is_heard_of_late_erases_pages_however_lately_they_were_used(
    open_store, clock
):
    """A tier knows only when a page was last used, so no clock may spare one."""
    store = open_store()
    fill(store)
    elsewhere = Entries().with_deletion(None, ALICE.tenant)
    clock.advance(30 * 86400)
    assert hits(store) == (6, 6)
    admin.apply(store.options, elsewhere)
    assert hits(store) == (0, 6)
    fill(store)
    admin.apply(store.options, elsewhere)
    assert hits(store) == (6, 6)
