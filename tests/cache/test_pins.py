"""What waiting requests may pin, with several servers on one host."""

from tests.cache.rig import PAGE_SIZE, new_keys, new_ticket
from tests.support.logs import wait_until
from ucm.cache.base import Outcome, Prefix

PAGES = 12
SMALL = {"host_size": "4MiB"}


def prompts_below_ram(rig, pages):
    prompts = [new_keys(PAGES) for _ in range(pages // PAGES)]
    for keys in prompts:
        rig.store(keys)
    rig.empty_ram()
    return prompts


def finish_reads(rig, tickets):
    """Returns the requests whose pages are in RAM. The others have found no room."""
    rig.requests.step()
    started = [each for each in tickets if each in rig.requests._budget._charges]
    return [rig.wait_for(ticket) for ticket in started]


def test_several_servers_together_pin_at_most_half_of_ram(make_rig):
    rigs = [make_rig(**SMALL) for _ in range(3)]
    first, prompts = rigs[0], prompts_below_ram(rigs[0], 2 * rigs[0].host_pages)
    for number, rig in enumerate(rigs):
        finish_reads(rig, [rig.arrive(keys) for keys in prompts[number::3]])
    assert first.host_pages / 3 < first.pinned_pages <= first.host_pages / 2
    first.store(new_keys(PAGES))


def test_a_server_with_a_deep_queue_comes_to_share_the_budget(make_rig):
    early, late = make_rig(**SMALL), make_rig(**SMALL)
    prompts = prompts_below_ram(early, 3 * early.host_pages)
    queue = [early.arrive(keys) for keys in prompts[:-12]]
    others = [late.arrive(keys) for keys in prompts[-12:]]
    for _ in range(24):
        queue.remove(admitted := finish_reads(early, queue)[0])
        early.requests.finish(admitted)
        early.requests.step()  # It is the first to see the room that it has freed.
        late.requests.step()
    assert len(finish_reads(late, others)) >= len(finish_reads(early, queue)) / 2 > 0


def test_the_ranks_of_one_replica_count_once(make_rig):
    ranks = [make_rig(replica_id=7) for _ in range(2)]
    keys = ranks[0].stored_below_ram(PAGES)
    for rank in ranks:
        rank.arrive(keys)
    assert ranks[0].charged_pages == PAGES


def test_a_request_that_could_run_is_read_although_the_budget_is_spent(make_rig):
    full, rig = make_rig(), make_rig()
    keys = rig.stored_below_ram(PAGES)
    budget = full.cache.store.pin_budget
    spent = budget.charge(budget.limit_bytes)
    rig.time_prefill()
    ticket = rig.arrive(keys)
    rig.requests.step()
    assert rig.requests.poll(ticket) is Outcome.PENDING and rig.pinned_pages == 0
    rig.requests.hurry(ticket)
    assert rig.admit(rig.wait_for(ticket), keys) == (PAGES, "complete")
    spent.release()


def test_a_lookup_pins_until_the_next_lookup_or_step(rig):
    first, second = new_keys(4), new_keys(2)
    rig.store(first)
    rig.store(second)
    assert rig.lookup(first) and rig.pinned_pages == 4
    assert rig.lookup(second) and rig.pinned_pages == 2
    rig.requests.step()
    assert rig.pinned_pages == 0


def test_a_promise_outlasts_steps_and_may_be_claimed_from_a_later_page(rig):
    keys, requests = rig.stored_below_ram(PAGES), rig.requests
    ticket = rig.wait_for(rig.arrive(keys))
    assert requests.promise(ticket, Prefix(keys), is_urgent=False) == PAGES
    rig.lookup(new_keys(1))
    requests.step()
    assert rig.pinned_pages == rig.charged_pages == PAGES
    claim = requests.claim(ticket, Prefix(keys[4:], device_tokens=4 * PAGE_SIZE))
    assert (claim.first_page, claim.tiers, rig.charged_pages) == (4, (0, PAGES - 4, 0), 0)
    claim.release()
    wait_until(lambda: rig.pinned_pages == 0, "the SSD's writer to let go of the used pages")


def test_a_promise_waits_for_room_unless_it_is_urgent_and_ends_with_its_epoch(rig):
    keys, requests, budget = new_keys(PAGES), rig.requests, rig.cache.store.pin_budget
    rig.store(keys)
    ticket, spent = new_ticket(keys), budget.charge(budget.limit_bytes)
    for _ in range(2):
        assert requests.promise(ticket, Prefix(keys), is_urgent=False) is None
    assert rig.pinned_pages == 0
    assert requests.promise(ticket, Prefix(keys), is_urgent=True) == PAGES
    spent.release()
    rig.cache.leave_namespace()
    assert (requests.epoch, rig.pinned_pages, rig.charged_pages) == (1, 0, 0)
