"""Reading a prefix from the tiers that have it, from either end."""

import pytest

from tests.support.stores import FORMAT, chain, eventually, in_ram, on_ssd_only, put, restore
from ucm.store import Label, Need, Outcome, PageFormat, Query, Tier, admin, fetch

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


def test_a_plan_says_how_far_the_tiers_reach_and_pins_nothing(spread):
    store, needs = spread.store, [Need(spread)]
    assert store.plan(Query(KEYS, needs, LABEL)) == (3, 12, False)
    assert store.plan(Query(KEYS[:3], needs, LABEL)) == (3, 3, True)
    assert store.stats()["host"].pinned_pages == 0


def test_a_plan_counts_a_window_only_for_whether_a_read_would_help(open_store):
    store = open_store([FORMAT, STATE])
    kv, state = store.shelf("model", FORMAT), store.shelf("model", STATE)
    on_ssd_only(state, KEYS[7:8])
    put(kv, KEYS[:10])
    query = Query(KEYS, [Need(kv), Need(state, 1)], LABEL)
    assert store.plan(query) == (10, 10, False)
    restore(state, KEYS[7:8])
    assert store.plan(query).is_in_ram


@pytest.mark.parametrize("from_back", [False, True])
@pytest.mark.parametrize(
    ("upto", "reads"),
    [
        (12, {Tier.DISK: 3, Tier.REMOTE: 3}),
        (7, {Tier.DISK: 3, Tier.REMOTE: 1}),
        (4, {Tier.DISK: 1}),
        (3, {}),
    ],
)
def test_each_tier_reads_its_part_and_the_pages_keep_their_tenant(spread, upto, reads, from_back):
    store = spread.store
    with store.fetch(Query(KEYS, [Need(spread)], LABEL, from_back=from_back), upto, 60) as staging:
        staging.wait()
        assert {leg.tier: leg.arrived for leg in staging.legs} == reads
        assert staging.outcome is Outcome.WHOLE
        assert in_ram(spread, KEYS) == staging.staged_pages == 3 + sum(reads.values())
    # The eviction policy knows each page's parent, in whichever order they came.
    with store.lookup(KEYS, [Need(spread)]) as hit:
        hit.mark_used(LABEL)
        ids = spread.ids(KEYS[: hit.pages])
    assert spread.ancestor_ids(ids[-1], 100) == ids[:-1]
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


def test_a_read_that_ends_at_once_still_takes_time(spread, monkeypatch):
    start = fetch.DiskTransfer.__init__

    def start_and_wait(transfer, *arguments):
        start(transfer, *arguments)
        eventually(transfer.done)

    monkeypatch.setattr(fetch.DiskTransfer, "__init__", start_and_wait)
    with spread.store.fetch(Query(KEYS[:6], [Need(spread)], LABEL), 6, 60) as staging:
        staging.wait()
        [leg] = staging.legs
        assert leg.ended_at > leg.started_at
