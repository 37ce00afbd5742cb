"""Fetches from real tiers, some of which the cache has measured as slow."""

import pytest

from tests.cache.rig import PAGE_SIZE, PREFILL_S, new_keys, new_ticket
from tests.support.logs import wait_until
from ucm.cache.base import Outcome, Prefix
from ucm.cache.fetch import TTL_S
from ucm.store import Staging, admin
from ucm.store.labels import tenant_of

PAGES = 12


def hurried(rig, ticket):
    wait_until(lambda: rig.requests.hurry(ticket) is not Outcome.PENDING, "the verdict")
    return ticket


def test_a_slow_ssd_is_not_waited_for(rig):
    keys = rig.stored_below_ram(PAGES)
    rig.seem_slow("disk")
    with rig.stuck(keys):
        ticket = rig.arrive(keys)
        assert rig.requests.hurry(ticket) is Outcome.GIVEN_UP
        assert rig.admit(ticket, keys) == (0, "slower")


def test_a_read_that_is_given_up_goes_on_to_tell_that_its_tier_has_recovered(rig):
    keys, requests = rig.stored_below_ram(PAGES), rig.requests
    rig.seem_slow("disk")
    with rig.stuck(keys[:1]):
        ticket = rig.arrive(keys)
        assert requests.hurry(ticket) is Outcome.GIVEN_UP
        requests.finish(ticket)
        assert requests.needs_steps()
    wait_until(lambda: requests.step() or not requests.needs_steps(), "the probe")
    assert requests.payoff.disk.page_s < PREFILL_S
    wait_until(lambda: requests.step() or rig.pinned_pages == 0, "its pins to go")
    rig.empty_ram()
    assert rig.admit(hurried(rig, rig.arrive(keys)), keys) == (PAGES, "complete")


def test_a_deadline_in_milliseconds_loads_whatever_the_rates(make_rig):
    rig = make_rig(stage_timeout_ms=60_000)
    keys = rig.stored_below_ram(PAGES)
    rig.seem_slow("disk")
    ticket = rig.arrive(keys, may_mix=True)
    assert rig.requests.head_end(ticket, 0) == 0
    assert rig.admit(hurried(rig, ticket), keys) == (PAGES, "complete")


def test_a_slow_read_runs_while_its_request_is_queued_anyway(rig):
    keys, requests = rig.stored_below_ram(PAGES), rig.requests
    rig.seem_slow("disk")
    ticket = rig.arrive(keys)
    wait_until(lambda: requests.step() or requests.poll(ticket) is Outcome.WHOLE, "the read")
    assert rig.admit(ticket, keys) == (PAGES, "complete")


def test_a_slow_read_is_waited_for_when_many_requests_want_the_gpu(rig):
    keys = rig.stored_below_ram(PAGES)
    rig.seem_slow("disk")
    rig.requests.watch_queue(lambda: (20, 0))
    ticket = rig.arrive(keys, may_mix=True)
    assert rig.requests.head_end(ticket, 0) == 0
    assert rig.admit(hurried(rig, ticket), keys) == (PAGES, "complete")


def test_the_ssds_part_is_read_when_only_the_remote_is_slow(make_rig, remote_url):
    rig, keys = make_rig(remote_url=remote_url), new_keys(PAGES)
    rig.store(keys)
    admin.clear(rig.cache.store.options)
    rig.store(keys[:4])
    rig.empty_ram()
    rig.seem_slow("remote")
    with rig.stuck(keys[4:]):
        assert rig.admit(hurried(rig, rig.arrive(keys)), keys) == (4, "slower")


def test_a_new_prompt_is_not_blamed_on_a_slow_remote(make_rig, remote_url):
    rig = make_rig(remote_url=remote_url)
    rig.seem_slow("remote")
    keys = new_keys(PAGES)
    assert rig.admit(hurried(rig, rig.arrive(keys)), keys) == (0, "new")


def test_a_scheduler_that_cannot_hold_a_request_waits_only_for_what_pays(make_rig):
    rig = make_rig()
    rig.time_prefill()
    keys = rig.stored_below_ram(PAGES)
    assert rig.requests.fetch_now(new_ticket(keys), Prefix(keys)) == PAGES
    rig = make_rig()
    keys = rig.stored_below_ram(PAGES)
    rig.seem_slow("disk")
    with rig.stuck(keys):
        assert rig.requests.fetch_now(new_ticket(keys), Prefix(keys)) == 0


def after(keys, pages):
    return Prefix(keys[pages:], device_tokens=pages * PAGE_SIZE)


@pytest.mark.parametrize("tier", ["disk", "remote"])
def test_a_fetch_ends_where_it_meets_the_head(make_rig, remote_url, tier):
    rig = make_rig(**{"remote_url": remote_url, "disk_size": 0} if tier == "remote" else {})
    keys, requests = rig.stored_below_ram(PAGES), rig.requests
    rig.seem_slow(tier)
    with rig.stuck(keys[:5]):
        ticket = rig.arrive(keys, may_mix=True)
        wait_until(lambda: requests.pages_in_ram("kv", keys[5:]) == PAGES - 5, "the tail")
        assert requests.hurry(ticket) is Outcome.PENDING
        assert (
            3 * PAGE_SIZE
            <= wait_until(lambda: requests.head_end(ticket, 0), "a head")
            <= 5 * PAGE_SIZE
        )
        [read] = getattr(requests.payoff, tier).reads
        assert read.is_coarse == (tier == "remote")  # These few pages are one batch there.
        requests.took_head(ticket, 0, 0, 3 * PAGE_SIZE)
        requests.fetch(ticket, after(keys, 3))
        assert requests.poll(ticket) is Outcome.PENDING
        requests.took_head(ticket, 3 * PAGE_SIZE, 0, 5 * PAGE_SIZE)
        assert requests.poll(ticket) is Outcome.WHOLE
        assert rig.charged_pages == PAGES - 5
    assert requests.lookup(ticket, after(keys, 5))[-1] == PAGES - 5
    requests.report(ticket, 5 * PAGE_SIZE, (PAGES - 5) * PAGE_SIZE, ticket.prompt_tokens)
    match = rig.log.match
    assert (match.hbm_tokens, match.head_tokens, match.miss) == (0, 5 * PAGE_SIZE, "complete")
    claim = requests.claim(ticket, after(keys, 5))
    assert claim.saved_ms == 1000 * requests.payoff.saved_s(5 * PAGE_SIZE, PAGES - 5)
    claim.release()
    requests.finish(ticket)
    wait_until(lambda: rig.pinned_pages == 0, "the pins to go")


def test_a_head_that_the_device_loses_is_read_after_all(rig):
    keys, requests = rig.stored_below_ram(PAGES), rig.requests
    rig.seem_slow("disk")
    with rig.stuck(keys[:5]):
        ticket = rig.arrive(keys, may_mix=True)
        requests.took_head(ticket, 0, 0, 3 * PAGE_SIZE)
    requests.fetch(ticket, Prefix(keys))
    assert not ticket.may_mix
    assert rig.admit(rig.wait_for(ticket), keys) == (PAGES, "complete")
    assert (rig.log.match.hbm_tokens, rig.log.match.head_tokens) == (0, 0)


def test_a_rank_stops_reading_when_another_has_given_up(rig):
    ticket = rig.arrive(rig.stored_below_ram(PAGES))
    rig.requests.settle(ticket, Outcome.GIVEN_UP)
    assert rig.requests.poll(ticket) is Outcome.GIVEN_UP
    rig.requests.finish(ticket)
    assert rig.miss(ticket) == "slower"


def test_a_second_fetch_reads_only_if_the_device_has_lost_pages(rig, monkeypatch):
    keys, requests, store = rig.stored_below_ram(PAGES), rig.requests, rig.cache.store
    ticket, reads, fetch = new_ticket(keys), [], store.fetch
    monkeypatch.setattr(
        store, "fetch", lambda query, *a: reads.append(query.start) or fetch(query, *a)
    )
    for first in (4, 4, 6, 2):
        requests.fetch(ticket, Prefix(keys[first:], device_tokens=first * PAGE_SIZE))
        rig.wait_for(ticket)
    assert reads == [4, 2]


def test_fetched_pages_go_with_their_tenant(rig):
    keys = [*rig.stored_below_ram(PAGES, salt="acme"), "new"]
    ticket = rig.wait_for(rig.arrive(keys, salt="acme"))
    assert rig.pinned_pages == PAGES
    rig.requests.finish(ticket)  # It is aborted before it loads.
    admin.clear(rig.cache.store.options, tenant=tenant_of("acme"))
    assert rig.lookup(keys) == []


def test_the_pins_of_a_request_that_its_engine_drops_expire(rig, clock):
    keys, requests = rig.stored_below_ram(PAGES), rig.requests
    requests.poll(rig.arrive(keys))
    wait_until(lambda: requests.step() or requests.pages_in_ram("kv", keys) == PAGES, "the read")
    clock.advance(TTL_S / 10)
    requests.step()
    assert rig.pinned_pages == rig.charged_pages == PAGES
    clock.advance(TTL_S)
    requests.step()
    assert rig.pinned_pages == rig.charged_pages == 0


def test_a_fetch_does_not_expire_while_its_engine_vouches_for_it(rig, clock, monkeypatch):
    keys, requests = rig.stored_below_ram(PAGES), rig.requests
    polled, _ = rig.arrive(keys[:4]), rig.arrive(keys, may_expire=False)
    monkeypatch.setattr(Staging, "done", lambda _: False)
    for _ in range(4):
        clock.advance(TTL_S / 2)
        assert requests.poll(polled) is Outcome.PENDING
        requests.step()
    assert rig.charged_pages == 4 + PAGES
