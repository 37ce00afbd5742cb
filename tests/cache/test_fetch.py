"""Fetches from real tiers, some of which the cache has measured as slow."""

import pytest

from tests.cache.rig import PAGE_SIZE, new_keys, new_ticket
from tests.support.logs import wait_until
from ucm.cache.base import Outcome, Prefix
from ucm.cache.fetch import TTL_S
from ucm.store import Staging, admin
from ucm.store.labels import tenant_of

PAGES = 12


def test_a_slow_ssd_is_not_waited_for(rig, no_probes):
    keys = rig.stored_below_ram(PAGES)
    rig.seem_slow("disk")
    ticket = rig.arrive(keys)
    assert rig.requests.poll(ticket) is Outcome.GIVEN_UP
    assert rig.admit(ticket, keys) == (0, "slower")


def test_a_slow_ssd_is_probed_and_used_again(rig):
    keys, requests = rig.stored_below_ram(PAGES), rig.requests
    rig.seem_slow("disk")
    ticket = rig.arrive(keys)
    assert requests.poll(ticket) is Outcome.GIVEN_UP
    requests.finish(ticket)
    wait_until(lambda: requests.step() or not requests.payoff.has_doubts, "the probe")
    assert rig.serve(keys) == (PAGES, "complete")
    requests.step()
    assert rig.pinned_pages == 0


def test_a_deadline_in_milliseconds_loads_whatever_the_rates(make_rig):
    rig = make_rig(stage_timeout_ms=60_000)
    keys = rig.stored_below_ram(PAGES)
    rig.seem_slow("disk")
    assert rig.serve(keys) == (PAGES, "complete")


def test_a_slow_read_runs_while_its_request_is_queued_anyway(rig, no_probes):
    keys, requests = rig.stored_below_ram(PAGES), rig.requests
    rig.seem_slow("disk")
    ticket = rig.arrive(keys)
    wait_until(lambda: requests.step() or requests.poll(ticket) is Outcome.WHOLE, "the read")
    assert rig.admit(ticket, keys) == (PAGES, "complete")


def test_a_slow_read_is_waited_for_when_many_requests_want_the_gpu(rig):
    keys = rig.stored_below_ram(PAGES)
    rig.seem_slow("disk")
    rig.requests.watch_queue(lambda: (20, 0))
    assert rig.serve(keys) == (PAGES, "complete")


def test_the_ssds_part_is_read_when_only_the_remote_is_slow(make_rig, remote_url, no_probes):
    rig, keys = make_rig(remote_url=remote_url), new_keys(PAGES)
    rig.store(keys)
    admin.clear(rig.cache.store.options)
    rig.store(keys[:4])
    rig.empty_ram()
    rig.seem_slow("remote")
    assert rig.serve(keys) == (5, "slower")  # One page shows that the remote has them.


def test_a_new_prompt_is_not_blamed_on_a_slow_remote(make_rig, remote_url):
    rig = make_rig(remote_url=remote_url)
    rig.seem_slow("remote")
    assert rig.serve(new_keys(PAGES)) == (0, "new")


def test_a_scheduler_that_cannot_hold_a_request_waits_only_for_what_pays(rig, no_probes):
    keys, requests = rig.stored_below_ram(PAGES), rig.requests
    ticket, prefix = new_ticket(keys), Prefix(keys)
    assert requests.pages_that_pay(ticket, prefix) is None
    rig.time_prefill()
    assert requests.fetch_now(ticket, prefix, 4) == 4
    assert rig.admit(ticket, keys) == (4, "slower")
    assert requests.fetch_now(ticket, prefix) == PAGES


def test_nothing_on_a_slow_ssd_is_worth_a_schedulers_wait(rig):
    keys = rig.stored_below_ram(PAGES)
    rig.seem_slow("disk")
    assert rig.requests.pages_that_pay(new_ticket(keys), Prefix(keys)) == 0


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


def test_pages_fetched_without_asking_the_remote_go_with_their_tenant(
    make_rig, remote_url, no_probes
):
    rig = make_rig(remote_url=remote_url)
    keys = [*rig.stored_below_ram(PAGES, salt="acme"), "new"]
    rig.seem_slow("remote")
    for _ in range(2):
        rig.requests.payoff.remote.answered(1e9)
    ticket = rig.wait_for(rig.arrive(keys, salt="acme"))
    assert rig.pinned_pages == PAGES
    rig.requests.finish(ticket)  # It is aborted before it loads.
    admin.clear(rig.cache.store.options, tenant=tenant_of("acme"))
    assert rig.lookup(keys) == []


@pytest.mark.parametrize("is_slow", [False, True])
def test_the_pins_of_a_request_that_its_engine_drops_expire(rig, clock, no_probes, is_slow):
    keys, requests = rig.stored_below_ram(PAGES), rig.requests
    if is_slow:  # Its read is declined, and then runs for free with nobody asking after it.
        rig.seem_slow("disk")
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
