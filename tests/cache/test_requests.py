"""The second look, the reasons for a miss, and what a fault costs."""

import pytest

from tests.cache.rig import PAGE_SIZE, PREFILL_S, new_keys, new_ticket
from tests.support import faults
from ucm.cache.base import Announcer, Arrived, Left, Outcome, Prefix
from ucm.store import Staging

PAGES = 12


def test_a_request_gets_one_second_look_if_batches_ran_while_it_waited(rig):
    requests = rig.requests
    overtaken = rig.arrive([])
    requests.count_batch()
    assert not requests.wants_second_look(rig.arrive([]))
    assert requests.wants_second_look(overtaken)
    requests.fetch(overtaken, Prefix(new_keys(1)))
    requests.count_batch()
    assert not requests.wants_second_look(overtaken)


def test_a_request_gets_another_look_whenever_the_device_has_lost_pages(rig):
    requests, ticket = rig.requests, new_ticket(new_keys(4))
    requests.arrive(ticket, Prefix(new_keys(2), device_tokens=2 * PAGE_SIZE))
    looks = [requests.wants_second_look(ticket, pages * PAGE_SIZE) for pages in (3, 2, 1)]
    assert looks == [False, False, True]
    requests.finish(ticket)  # It is admitted, and then preempted.
    assert requests.wants_second_look(ticket, 3 * PAGE_SIZE)


def test_keep_s_holds_only_for_the_prompt():
    ticket = new_ticket(new_keys(2), wishes={"keep_s": 60})
    assert [ticket.label(pages * PAGE_SIZE).keep_s for pages in (2, 3)] == [60, 0]


def test_a_load_is_credited_with_the_prefill_that_it_avoids(rig):
    keys = new_keys(PAGES)
    rig.store(keys)
    rig.time_prefill()
    claim = rig.requests.claim(new_ticket(keys), Prefix(keys[:6]))
    claim.release()
    assert claim.saved_ms == pytest.approx(6 * PREFILL_S * 1000, rel=0.01)


def test_a_miss_is_new_evicted_or_uncacheable(make_rig):
    rig, keys = make_rig(host_size="4MiB", disk_size="0"), new_keys(PAGES)
    assert rig.serve(keys) == (0, "new")
    rig.store(keys[:4])
    assert rig.serve(keys) == (4, "new")
    assert rig.serve(keys[:4]) == (4, "complete")
    flood = [new_keys(PAGES) for _ in range(rig.host_pages // PAGES + 4)]
    for other in flood:
        rig.store(other)
    assert {rig.serve(other)[1] for other in flood} == {"complete", "evicted"}
    assert rig.miss(new_ticket([])) == "complete"
    assert rig.miss(new_ticket(keys)) == "uncacheable"
    rig.namespace = None
    assert rig.serve(keys) == (0, "uncacheable")


def test_a_miss_is_expired(clock, make_rig):
    rig = make_rig(ttl="1h")
    keys = rig.stored_below_ram(PAGES)
    clock.advance(7200)
    assert rig.serve(keys) == (0, "expired")


def test_a_miss_is_a_tiers_error(rig, tiers):
    keys = rig.stored_below_ram(PAGES)
    faults.flip_bits(tiers[1])
    assert rig.serve(keys) == (0, "tier_error")


def test_a_fault_drops_all_that_its_request_holds_and_nothing_else(rig, monkeypatch):
    keys, requests = rig.stored_below_ram(PAGES), rig.requests
    unlucky, other = rig.arrive(keys), rig.arrive(keys[:4])
    with monkeypatch.context() as broken:
        broken.setattr(Staging, "done", lambda _: 1 / 0)
        assert requests.hurry(unlucky) is Outcome.IO_ERROR
    assert rig.charged_pages == 4 and rig.miss(unlucky) == "tier_error"
    assert rig.admit(rig.wait_for(other), keys[:4]) == (4, "complete")


def test_a_fault_in_a_step_leaves_no_request_waiting(rig, monkeypatch):
    ticket = rig.arrive(rig.stored_below_ram(PAGES))
    monkeypatch.setattr(Staging, "done", lambda _: 1 / 0)
    rig.requests.step()
    assert rig.requests.poll(ticket) is Outcome.IO_ERROR and rig.charged_pages == 0


def test_a_flush_spares_what_was_announced_and_closing_takes_it_back(rig):
    keys, announcer = new_keys(2), Announcer()
    rig.cache.announce_to(announcer)
    announcer.device_stored([1])
    assert announcer.device_flushed() is None
    rig.store(keys)
    announcer.expect(keys, [5, 6], "note")
    assert {change[1:] for change in announcer.changes()} == {Arrived(0, "note", 0, 2)[1:]}
    announcer.device_stored([5, 6])
    announcer.device_removed([5])
    assert announcer.device_flushed() == [(None, [6])]
    rig.cache.close()
    gone = announcer.changes()
    assert [sorted(each.names) for each in gone if isinstance(each, Left)] == [[5, 6], [5, 6]]


def test_removals_count_each_copy_and_fit_a_router_s_limit(rig, monkeypatch):
    monkeypatch.setattr("ucm.cache.announce.MOST_HASHES", 2)
    keys, announcer = new_keys(3), Announcer()
    rig.cache.announce_to(announcer)
    rig.store(keys)
    announcer.expect(keys, [5, 6, 7], "note")
    announcer.changes()
    announcer.device_stored([5, 5, 5, 6])
    announcer.device_removed([5, 9])
    assert announcer.device_flushed() == [(None, [5, 5]), (None, [6])]
    rig.cache.close()
    assert [len(each.names) for each in announcer.changes() if isinstance(each, Left)] == [2, 1] * 2
