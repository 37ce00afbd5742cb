"""When a request counts as having left a stored conversation."""

import pytest

from tests.cache.rig import PAGE_SIZE, PREFILL_S, new_keys, new_ticket
from tests.support.clock import settable_clock
from ucm.cache.base import Prefix
from ucm.store import admin
from ucm.store.labels import tenant_of


def ending(rig, keys, on_device=0):
    """The reason, and the abandoned pages, for a prompt whose first pages are on the device."""
    ticket, prefix = new_ticket(keys), Prefix(keys[on_device:], {}, on_device * PAGE_SIZE)
    rig.requests.arrive(ticket, prefix)
    pages = max(rig.requests.lookup(rig.wait_for(ticket), prefix), default=0)
    tokens = prefix.device_tokens, pages * PAGE_SIZE, ticket.prompt_tokens
    rig.requests.report(ticket, *tokens, *keys[:on_device][-1:])
    rig.requests.finish(ticket)
    return rig.log.match.miss, rig.log.match.abandoned_tokens // PAGE_SIZE


@pytest.mark.parametrize("on_device", [0, 2, 4])
@pytest.mark.parametrize("where", ["ram", "ssd", "another server", "restart", "reboot"])
def test_an_edit_abandons_the_rest_wherever_the_start_is_found(make_rig, where, on_device):
    rig, turn = make_rig(), new_keys(11)
    rig.store(turn)
    options = rig.cache.store.options
    if where == "ssd":
        rig.empty_ram()
    if where in ("restart", "reboot"):
        rig.cache.close()
    if where == "reboot":
        for file in [path for path in options.host_path.rglob("*") if path.is_file()]:
            file.unlink()
    if where not in ("ram", "ssd"):
        rig = make_rig()
    assert ending(rig, turn[:4] + new_keys(3), on_device) == ("diverged", 7)
    assert ending(rig, turn + new_keys(3), on_device) == ("new", 0)


def test_a_conversation_is_followed_past_its_earlier_breaks(rig):
    start = new_keys(5)
    rig.store(start + new_keys(2))
    rig.store(start + new_keys(6))
    assert ending(rig, start[:2] + new_keys(1)) == ("diverged", 9)


def test_a_system_prompt_is_no_conversation_once_two_have_branched_from_it(rig):
    system, endings = new_keys(4), []
    for _ in range(4):
        keys = system + new_keys(3)
        endings.append(ending(rig, keys))
        rig.store(keys)
    assert endings == [("new", 0), ("diverged", 3), ("new", 0), ("new", 0)]


def test_a_loose_last_page_is_no_break(rig):
    rig.store(turn := new_keys(6))
    assert ending(rig, turn[:5] + new_keys(3)) == ("new", 0)
    assert ending(rig, turn[:4] + new_keys(3)) == ("diverged", 2)


def test_only_what_is_computed_again_costs_time(rig):
    rig.time_prefill()
    rig.store(turn := new_keys(12))
    for new_pages, lost_pages in ((3, 3), (20, 10)):
        assert ending(rig, turn[:2] + new_keys(new_pages)) == ("diverged", 10)
        assert rig.log.match.lost_ms == pytest.approx(lost_pages * PREFILL_S * 1000, rel=0.2)


def test_a_deleted_conversation_is_forgotten(rig):
    rig.store(turn := new_keys(8), "ann")
    edit = turn[:3] + new_keys(2)
    assert ending(rig, edit, on_device=3) == ("diverged", 5)
    admin.clear(rig.cache.store.options, tenant=tenant_of("ann"))
    assert ending(rig, edit, on_device=3) == ("new", 0)
    rig.store(turn[:3], "ann")
    assert ending(rig, edit) == ("new", 0)


def test_expired_pages_are_not_abandoned(make_rig):
    with settable_clock() as clock:
        rig, turn = make_rig(ttl="1h"), new_keys(8)
        rig.store(turn)
        clock.advance(3000)
        rig.load(turn[:5])
        assert rig.cache.store.flush(60)
        clock.advance(3000)
        assert ending(rig, turn[:2] + new_keys(2)) == ("diverged", 3)
