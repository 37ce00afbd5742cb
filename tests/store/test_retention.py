"""Expiry, keeping and tenants' shares, in real tiers."""

import pytest

from tests.support.remains import files_holding
from tests.support.stores import (
    FORMAT,
    MIB,
    chain,
    eventually,
    in_ram,
    put,
    restore,
)
from ucm.store import Label, Need, PageFormat, Tier, admin
from ucm.store.labels import tenant_of

ALICE, BOB = Label(tenant_of("alice")), Label(tenant_of("bob"))
DOCUMENT = chain("document", 17)
SMALL = {"host_size": 4 * MIB, "disk_size": 6 * MIB}


def flood(shelf, label=lambda number: BOB, times=5):
    """Prompts that each hit once, which the eviction policy values above an unused document."""
    for number in range(times * SMALL["disk_size"] // (10 * shelf.format.slot_bytes)):
        keys = chain(f"flood {number}", 10)
        put(shelf, keys, label=label(number))
        with shelf.store.lookup(keys, [Need(shelf)]) as hit:
            hit.mark_used(label(number))
        assert shelf.store.flush(20)


def after_losing_ram(store, open_store, **options):
    store.close()
    admin.clear(store.options, ["host"])
    return open_store(**options).shelf("model", FORMAT)


@pytest.mark.parametrize(
    ("options", "label", "survives"),
    [
        ({}, ALICE, False),
        ({}, Label(ALICE.tenant, keep_s=3600), True),
        ({}, Label(ALICE.tenant, keep_s=1e300), True),
        ({"tenant_share": 0.25}, ALICE, True),
    ],
)
def test_a_document_in_a_flood_of_five_times_the_tier(open_store, options, label, survives):
    store = open_store(**SMALL, **options)
    shelf = store.shelf("model", FORMAT)
    put(shelf, DOCUMENT, label=label)
    flood(shelf)
    assert (in_ram(shelf, DOCUMENT) == len(DOCUMENT)) == survives
    assert all(tier.used_bytes > 0.6 * tier.capacity_bytes for tier in store.stats().values())
    shelf = after_losing_ram(store, open_store, **SMALL, **options)
    flood(shelf, times=2)
    assert (restore(shelf, DOCUMENT)[0].disk == len(DOCUMENT)) == survives


def test_a_tenant_over_its_share_gives_way_to_a_newcomer(open_store):
    shelf = open_store(**SMALL, tenant_share=0.25).shelf("model", FORMAT)
    put(shelf, DOCUMENT, label=ALICE)
    flood(shelf, times=1)
    assert put(shelf, chain("new", 25), label=Label(tenant_of("carol")))
    assert (in_ram(shelf, chain("new", 25)), in_ram(shelf, DOCUMENT)) == (25, len(DOCUMENT))


def test_tenants_within_their_shares_still_evict_each_other(open_store):
    shelf = open_store(**SMALL, tenant_share=0.25).shelf("model", FORMAT)
    flood(shelf, lambda number: Label(tenant_of(str(number))), times=2)
    assert put(shelf, DOCUMENT, label=ALICE)


def test_pages_that_were_stored_earlier_can_be_kept(open_store):
    store = open_store(**SMALL)
    put(store.shelf("model", FORMAT), DOCUMENT, label=ALICE)
    shelf = after_losing_ram(store, open_store, **SMALL)
    shelf.keep(DOCUMENT, Label(ALICE.tenant, keep_s=3600))
    shelf = after_losing_ram(shelf.store, open_store, **SMALL)
    flood(shelf, times=2)
    assert restore(shelf, DOCUMENT)[0].disk == len(DOCUMENT)


def test_wishes_beyond_the_share_are_ignored_and_counted(open_store):
    store = open_store(**SMALL)
    shelf = store.shelf("model", FORMAT)
    flood(shelf, lambda number: Label(BOB.tenant, keep_s=3600), times=1)
    for tier in store.stats().values():
        assert 0.15 * tier.capacity_bytes < tier.kept_bytes <= 0.25 * tier.capacity_bytes
        assert tier.ignored_keeps > 0
    assert put(shelf, DOCUMENT)


def test_keeping_ends_when_its_time_is_up(open_store, clock):
    store = open_store(**SMALL)
    shelf = store.shelf("model", FORMAT)
    put(shelf, DOCUMENT, label=Label(ALICE.tenant, keep_s=3600))
    assert store.flush(20)
    clock.advance(3601)
    eventually(lambda: not any(tier.kept_bytes for tier in store.stats().values()))
    flood(shelf, times=2)
    assert sum(restore(shelf, DOCUMENT)[0]) < len(DOCUMENT)


def test_another_model_takes_slabs_that_hold_no_kept_page(open_store):
    other = PageFormat("kv", 20_000, parts=2)
    store = open_store([FORMAT, other], **SMALL)
    shelf = store.shelf("model", FORMAT)
    put(shelf, DOCUMENT, label=Label(ALICE.tenant, keep_s=3600))
    flood(store.shelf("other", other), times=3)
    assert in_ram(shelf, DOCUMENT) == len(DOCUMENT)
    assert restore(after_losing_ram(store, open_store, **SMALL), DOCUMENT)[0].disk == len(DOCUMENT)


def test_an_expired_page_misses_and_is_erased_even_if_kept(open_store, host, disk, clock):
    store = open_store(ttl_s=1800)
    shelf = store.shelf("model", FORMAT)
    put(shelf, DOCUMENT, label=Label(ALICE.tenant, keep_s=3600))
    assert store.flush(20)
    clock.advance(1800)
    assert sum(restore(shelf, DOCUMENT)[0]) == 0
    assert shelf.departure(DOCUMENT[:1]) == "expired"
    eventually(lambda: not files_holding(shelf, DOCUMENT, host, disk))
    assert put(shelf, DOCUMENT) and store.flush(20) and shelf.departure(DOCUMENT) == ""


def test_pages_expire_without_anyone_asking_for_them(open_store, host, disk, clock):
    shelf = open_store(ttl_s=1800).shelf("model", FORMAT)
    put(shelf, DOCUMENT)
    assert shelf.store.flush(20) and files_holding(shelf, DOCUMENT, host, disk)
    clock.advance(1800)
    eventually(lambda: not files_holding(shelf, DOCUMENT, host, disk))


def test_a_hit_renews_a_page_in_both_tiers(open_store, clock):
    store = open_store(ttl_s=3600)
    shelf, idle = store.shelf("model", FORMAT), chain("idle", 5)
    put(shelf, DOCUMENT), put(shelf, idle)
    assert store.flush(20)
    clock.advance(1800)
    restore(shelf, DOCUMENT)
    store.close()
    assert admin.clear(store.options, older_than_s=900) == admin.Cleared(5, 5, False)


@pytest.mark.parametrize(("before", "after"), [(1800, None), (None, 1800)])
def test_a_restart_with_another_ttl_brings_nothing_back(
    open_store, host, disk, clock, before, after
):
    with open_store(ttl_s=before) as store:
        put(store.shelf("model", FORMAT), DOCUMENT)
    clock.advance(1800)
    shelf = open_store(ttl_s=after).shelf("model", FORMAT)
    assert shelf.locate(DOCUMENT).tolist() == [Tier.ABSENT] * len(DOCUMENT)
    eventually(lambda: not files_holding(shelf, DOCUMENT, host, disk))


def test_evicted_pages_are_told_from_new_ones(open_store):
    shelf = open_store(**SMALL).shelf("model", FORMAT)
    put(shelf, DOCUMENT)
    flood(shelf, times=3)
    missing = DOCUMENT[sum(restore(shelf, DOCUMENT)[0]) :]
    assert (shelf.departure(missing), shelf.departure(chain("new", 17))) == ("evicted", "")
    shelf.reserve(missing[:1], origin=Tier.REMOTE).abort()
    assert shelf.departure(missing[:1]) == "evicted"
