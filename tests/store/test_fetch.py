"""Planning a read, and reading only the pages and the tiers that the caller has chosen."""

import pytest

from tests.support.stores import FORMAT, chain, eventually, in_ram, on_ssd_only, put, restore
from ucm.store import Label, Need, Outcome, PageFormat, Query, Reach, Tier, admin

KEYS, LABEL = chain("a", 12), Label(7)
STATE = PageFormat("state", 5000, chained=False)


@pytest.fixture
def spread(open_store, tmp_path):
    """RAM has the first 3 pages, the SSD the first 6, and the remote the first 9."""
    (tmp_path / "remote").mkdir()
    store = open_store(remote_url=(tmp_path / "remote").as_uri(), stall_timeout_s=60)
    shelf = store.shelf("model", FORMAT)
    for pages, lost in ((9, ["host", "disk"]), (6, ["host"]), (3, [])):
        assert put(shelf, KEYS[:pages], label=LABEL) and store.flush(60)
        if lost:
            admin.clear(store.options, lost)
    return shelf


def test_a_plan_says_how_far_each_tier_reaches_and_pins_nothing(spread):
    store, needs = spread.store, [Need(spread)]
    assert store.plan(Query(KEYS, needs, LABEL, start=5)) == Reach(5, 3, 6, 12, 12, False)
    assert store.plan(Query(KEYS[:3], needs, LABEL)) == Reach(0, 3, 3, 3, 3, True)
    assert store.stats()["host"].pinned_pages == 0


def test_a_plan_counts_a_window_only_for_whether_a_read_would_help(open_store):
    store = open_store([FORMAT, STATE])
    kv, state = store.shelf("model", FORMAT), store.shelf("model", STATE)
    on_ssd_only(state, KEYS[7:8])
    put(kv, KEYS[:10])
    query = Query(KEYS, [Need(kv), Need(state, 1)], LABEL)
    assert store.plan(query) == Reach(0, 10, 10, 10, 12, is_in_ram=False)
    restore(state, KEYS[7:8])
    assert store.plan(query).is_in_ram


@pytest.mark.parametrize(
    ("upto", "tiers", "reads"),
    [
        (12, (Tier.DISK, Tier.REMOTE), {Tier.DISK: 3, Tier.REMOTE: 3}),
        (7, (Tier.DISK, Tier.REMOTE), {Tier.DISK: 3, Tier.REMOTE: 1}),
        (12, (Tier.DISK,), {Tier.DISK: 3}),
        (4, (Tier.DISK, Tier.REMOTE), {Tier.DISK: 1}),
        (3, (Tier.DISK, Tier.REMOTE), {}),
    ],
)
def test_a_fetch_reads_what_it_is_told_and_the_pages_keep_their_tenant(spread, upto, tiers, reads):
    store = spread.store
    with store.fetch(Query(KEYS, [Need(spread)], LABEL), upto, 60, tiers) as staging:
        assert staging.has_reads == bool(reads)
        staging.wait()
        assert {read.tier: read.pages for read in staging.reads} == reads
        assert staging.outcome is Outcome.WHOLE
        assert in_ram(spread, KEYS) == staging.staged_pages == 3 + sum(reads.values())
    assert admin.clear(store.options, tenant=LABEL.tenant).host_pages == staging.staged_pages


def test_a_staging_pins_no_more_than_it_reports(open_store):
    """The host's budget of pins is charged with `staged_pages`."""
    shelf = open_store().shelf("model", FORMAT)
    on_ssd_only(shelf, KEYS[:4])
    with shelf.store.fetch(Query(KEYS, [Need(shelf)], LABEL), len(KEYS), 60) as staging:
        assert put(shelf, KEYS[4:], KEYS[3]) and shelf.store.flush(60)
        staging.wait()
        assert staging.staged_pages == 4
        eventually(lambda: shelf.store.stats()["host"].pinned_pages == 4)
