"""The decision to load, in simulated time and at a GPU's rates."""

import math
import random

import pytest

from tests.cache import simulation
from tests.cache.simulation import PAGE_SIZE, Simulation, prefill_s
from ucm.cache.payoff import COPY_PROBE_INTERVAL_S, Crowd, Payoff
from ucm.cache.rates import PrefillRate, QueuedRead, TierRate
from ucm.store import Outcome, Reach

SPEEDS = [1 / 8, 1 / 2, 1, 2, 8]
PAGES = 128
PAGE_S = prefill_s(PAGES * PAGE_SIZE) / PAGES
ON_SSD = Reach(0, 0, PAGES, PAGES, PAGES)


def measured(disk=0.0, remote=0.0, **options):
    """A `Payoff` that has seen tiers take these multiples of the time of a prefill."""
    payoff = Payoff(PAGE_SIZE, **options)
    for before in (0, 8192, 65536):
        for tokens in (16, 8192):
            payoff.prefilled([(tokens, before)], simulation.STEP_S + prefill_s(tokens, before))
    for tier, ratio in ((payoff.disk, disk), (payoff.remote, remote)):
        for at in (-200, -100) if ratio else ():
            tier.delivered(PAGES, at, at + ratio * PAGE_S * PAGES, False)
    return payoff


def verdict(payoff, now, reach=ON_SSD, crowd=(0, 0), waited_s=0.0):
    """For a request whose read from the SSD began at time 0."""
    payoff.disk.queue("r", QueuedRead("key", reach.local - reach.ram, 0.0, 0.0))
    return payoff.verdict("r", reach, Crowd(*crowd), waited_s, 3.0, now)


@pytest.mark.parametrize("ratio", SPEEDS)
@pytest.mark.parametrize("pages", [16, 128])
def test_an_idle_server_is_as_quick_as_the_better_fixed_policy(pages, ratio):
    slowest_s = {
        policy: max(each.first_token_s for each in Simulation(policy, ratio, pages).serve(9, 1)[5:])
        for policy in ("auto", "never", "always")
    }
    assert slowest_s["auto"] <= 1.1 * min(slowest_s["never"], slowest_s["always"])


@pytest.mark.parametrize("ratio", SPEEDS)
@pytest.mark.parametrize(
    ("new_pages", "decode_steps", "clients"), [(1, 0, 8), (64, 0, 32), (384, 0, 16), (1, 100, 16)]
)
def test_a_saturated_server_loses_no_throughput(ratio, new_pages, decode_steps, clients):
    seconds = {}
    for policy in ("auto", "never", "always"):
        server = Simulation(policy, ratio, PAGES, new_pages, decode_steps)
        server.serve(3, 1)
        started_at = server.now
        server.serve(32, clients)
        seconds[policy] = server.now - started_at
    assert 0.97 * seconds["auto"] <= min(seconds["never"], seconds["always"])
    if ratio in (1, 2) and new_pages == 1:  # The GPU and the SSD then share the work.
        assert 1.2 * seconds["auto"] <= min(seconds["never"], seconds["always"])


def test_a_tier_that_turns_fast_is_used_again():
    server = Simulation("auto", 8)
    assert not any(each.staged for each in server.serve(9, 1)[5:])
    server.ratio, turned_at = 1 / 8, server.now
    while server.serve(1, 1)[0].staged < PAGES:
        assert server.now - turned_at < 3


def test_the_prefill_rate_survives_noise_pauses_and_a_flood_of_small_steps():
    rate, noise = PrefillRate(), random.Random(0)

    def step(tokens, before, pause_s=0.0):
        seconds = (simulation.STEP_S + prefill_s(tokens, before)) * noise.uniform(0.95, 1.05)
        rate.add([(tokens, before)], seconds + pause_s)

    step(8192, 0, pause_s=30)  # It compiles kernels.
    for _ in range(40):
        step(noise.choice([300, 2000, 8192]), noise.randrange(60_000), noise.random() < 0.1)
    for _ in range(2000):
        step(noise.randrange(1, 20), noise.randrange(60_000))
    for before in (0, 100_000):
        assert rate.seconds(4096, before) == pytest.approx(prefill_s(4096, before), rel=0.15)


def rate_after(steps):
    """Each step is its tokens, the tokens before them, and a factor on its true time."""
    rate = PrefillRate()
    for tokens, before, factor in steps:
        rate.add([(tokens, before)], factor * (simulation.STEP_S + prefill_s(tokens, before)))
    return rate.seconds(16384, 0) / prefill_s(16384)


USUAL_STEPS = [(tokens, before, 1) for tokens in (256, 1024, 8192) for before in (0, 8192)]


@pytest.mark.parametrize("factor", [0.001, 0.01, 0.1, 30])
@pytest.mark.parametrize("size", [(8192, 70_000), (8192, 8192), (60, 0)])
def test_one_wrongly_timed_step_cannot_pull_the_prefill_rate_far(size, factor):
    for rounds_later in (0, 6, 200):
        steps = [*USUAL_STEPS * 8, (*size, factor), *USUAL_STEPS * rounds_later]
        assert rate_after(steps) == pytest.approx(1, rel=0.2)


def test_sizes_that_no_longer_occur_give_way_to_a_new_prefill_rate():
    earlier = [(4**power, before, 1) for power in range(2, 8) for before in (0, 8192, 40_000)]
    slower = [(tokens, before, 2) for tokens, before, _ in USUAL_STEPS[2:]]
    assert rate_after(earlier * 5 + slower * 600) == pytest.approx(2, rel=0.15)


def test_it_loads_until_both_rates_are_known():
    unknown_prefill, unknown_tier = Payoff(PAGE_SIZE), measured()
    unknown_prefill.prefilled([(8, 0)], 1e-6)  # says nothing about long prompts
    unknown_prefill.disk = measured(disk=8).disk
    unknown_tier.disk.delivered(1, -100, -50, True)  # One measurement may be a hiccup.
    for payoff in (unknown_prefill, unknown_tier):
        assert payoff.pages_to_read(ON_SSD, Crowd(), 0) == PAGES
        assert verdict(payoff, 2.9, waited_s=2.9) is Outcome.PENDING
        assert verdict(payoff, 3.1, waited_s=3.1) is Outcome.TIMEOUT
    assert unknown_prefill.saved_s(0, PAGES) == 0


def test_a_longer_context_makes_the_same_pages_worth_loading():
    payoff = measured(disk=2)
    assert payoff.pages_to_read(ON_SSD, Crowd(), 0) == 0
    assert payoff.pages_to_read(ON_SSD._replace(start=100_000 // PAGE_SIZE), Crowd(), 0) == PAGES


def test_it_takes_the_part_of_a_prefix_that_pays():
    reach = Reach(0, 10, 60, PAGES, PAGES)
    assert measured(disk=1 / 4, remote=1 / 4).pages_to_read(reach, Crowd(), 0) == PAGES
    assert measured(disk=1 / 4, remote=4).pages_to_read(reach, Crowd(), 0) == 60
    assert measured(disk=4, remote=4).pages_to_read(reach, Crowd(), 0) == 10


def test_a_tiers_queue_counts_but_not_twice_for_shared_pages():
    for keys, pages in (("abcdef", 0), ("aaaaaa", PAGES)):
        payoff = measured(disk=0.6)
        payoff.disk.queue("first", QueuedRead("a", PAGES * (1 if pages else 20), 0.0, 0.0))
        for index, key in enumerate(keys):
            payoff.disk.queue(str(index), QueuedRead(key, PAGES, 0.0, 0.0))
        assert payoff.pages_to_read(ON_SSD, Crowd(), 0) == pages


def test_other_requests_make_a_slow_read_worth_its_wait_up_to_a_limit():
    assert verdict(measured(disk=4), 0) is Outcome.SLOWER
    assert verdict(measured(disk=4), 0, crowd=(4, 0)) is Outcome.PENDING
    assert verdict(measured(disk=4), 0, crowd=(0, 8)) is Outcome.PENDING
    assert verdict(measured(disk=10), 0, crowd=(0, 1000)) is Outcome.SLOWER
    assert verdict(measured(disk=40), 0, crowd=(1000, 1000)) is Outcome.SLOWER


def test_a_state_is_waited_for_when_most_of_its_read_was_free():
    late = 3.5 * PAGE_S * PAGES
    assert verdict(measured(disk=4), late) is Outcome.SLOWER
    assert verdict(measured(disk=4, whole_only=True), late) is Outcome.PENDING


def test_a_fast_tier_that_stalls_is_given_up():
    saved_s = PAGE_S * PAGES
    assert verdict(measured(disk=1 / 8), saved_s, waited_s=saved_s) is Outcome.PENDING
    assert verdict(measured(disk=1 / 8), 2 * saved_s, waited_s=2 * saved_s) is Outcome.TIMEOUT


def test_short_reads_and_single_hiccups_do_not_make_a_tier_look_slow():
    tier = TierRate()
    for at in range(20):
        tier.delivered(1, at, at + (1.0 if at % 5 == 0 else 0.002), False)
        tier.delivered(1000, at + 0.5, at + 0.6, False) if at % 5 == 1 else None
        assert tier.page_s <= 0.002
    assert tier.page_s <= 1e-4 + 1e-9


def test_a_remote_that_answers_slowly_is_used_for_long_prefixes_only():
    payoff = measured(remote=1 / 8)
    payoff.remote.answered(0.1)
    payoff.remote.answered(0.1)
    assert payoff.pages_to_read(Reach(0, 0, 0, 16, 16), Crowd(), 0) == 0
    assert payoff.pages_to_read(Reach(0, 0, 0, PAGES, PAGES), Crowd(), 0) == PAGES


def test_a_copy_that_is_slower_than_a_prefill_is_only_tried_now_and_then():
    payoff = measured()
    payoff.copied(PAGES, 2 * PAGE_S * PAGES)
    assert payoff.copy_pays(0, PAGES, 0)
    payoff.begin_copy(0)
    assert not payoff.copy_pays(0, PAGES, 1)
    assert payoff.copy_pays(0, PAGES, math.nextafter(COPY_PROBE_INTERVAL_S, math.inf))
    payoff.copied(PAGES, PAGE_S * PAGES / 8)
    assert payoff.copy_pays(0, PAGES, 1)
