"""The decision to load, in simulated time and at a GPU's rates."""

import math
import random

import pytest

from tests.cache import simulation
from tests.cache.simulation import BLIND_S, PAGE_SIZE, Read, Simulation, prefill_s
from ucm.cache.payoff import COPY_PROBE_INTERVAL_S, Crowd, Payoff, Wait
from ucm.cache.rates import TELLING_TOKENS, PrefillRate, TierRate
from ucm.store import Tier

SPEEDS = [1 / 8, 1 / 2, 1, 2, 8]
PAGES = 128
PAGE_S = prefill_s(PAGES * PAGE_SIZE) / PAGES


def measured(disk=0.0, remote=0.0):
    """A `Payoff` that has seen tiers take these multiples of the time of a prefill."""
    payoff = Payoff(PAGE_SIZE)
    for before in (0, 8192, 65536):
        for tokens in (16, 8192):
            payoff.prefilled([(tokens, before)], simulation.STEP_S + prefill_s(tokens, before))
    for tier, ratio in ((payoff.disk, disk), (payoff.remote, remote)):
        for at in (-200, -100) if ratio else ():
            tier.delivered(PAGES, at, at + ratio * PAGE_S * PAGES, False)
    return payoff


def waiting(payoff, *reads, now=0.0, crowd=(0, 0), start=None):
    """By default for one read of `PAGES` from the SSD, which began at time 0."""
    reads = reads or [Read(0, PAGES)]
    for read in reads:
        payoff.tiers[read.tier].reads[read] = 0.0
        payoff.tiers[read.tier].survey(now)
    start = reads[0].gap.start if start is None else start
    return Wait(reads, start, reads[-1].gap.stop, Crowd(*crowd), now)


def waits(payoff, *reads, **more):
    return payoff.is_worth_waiting(waiting(payoff, *reads, **more))


def head(payoff, *reads, **more):
    return payoff.head_end(waiting(payoff, *reads, **more), is_first=True)


def against_the_better_fixed_policy(policy, ratio, pages, first_timed):
    slowest_s = {
        each: max(r.first_token_s for r in Simulation(each, ratio, pages).serve(7, 1)[first_timed:])
        for each in (policy, "never", "always")
    }
    return slowest_s[policy] / min(slowest_s["never"], slowest_s["always"])


@pytest.mark.parametrize(("ratio", "most"), [*zip(SPEEDS, [1, 0.7, 0.55, 0.7, 1], strict=True)])
@pytest.mark.parametrize("pages", [128, 512])
def test_an_idle_server_beats_both_loading_and_computing(pages, ratio, most):
    assert against_the_better_fixed_policy("mixed", ratio, pages, first_timed=2) <= most


@pytest.mark.parametrize(("ratio", "most"), [*zip(SPEEDS, [1, 0.75, 0.55, 0.75, 1], strict=True)])
def test_that_needs_no_forecast_of_the_tiers_speed(ratio, most):
    assert against_the_better_fixed_policy("mixed", ratio, 512, first_timed=0) <= most


@pytest.mark.parametrize("ratio", SPEEDS)
@pytest.mark.parametrize(("policy", "pages"), [("mixed", 16), ("unmixed", 16), ("unmixed", 128)])
def test_without_a_head_it_is_as_quick_as_the_better_fixed_policy(policy, pages, ratio):
    assert against_the_better_fixed_policy(policy, ratio, pages, first_timed=5) <= 1.05


@pytest.mark.parametrize("ratio", SPEEDS)
@pytest.mark.parametrize(
    ("new_pages", "decode_steps", "clients"),
    [(1, 0, 8), (64, 0, 32), pytest.param(384, 0, 16, marks=pytest.mark.long), (1, 100, 16)],
)
def test_a_saturated_server_loses_no_throughput(ratio, new_pages, decode_steps, clients):
    seconds = {}
    for policy in ("mixed", "unmixed", "never", "always"):
        server = Simulation(policy, ratio, PAGES, new_pages, decode_steps)
        server.serve(3, 1)
        started_at = server.now
        server.serve(32, clients)
        seconds[policy] = server.now - started_at
    gain = min(seconds["never"], seconds["always"]) / max(seconds["mixed"], seconds["unmixed"])
    # Where their speeds are alike, the GPU and the SSD share the work.
    assert gain >= (1.25 if ratio in (1, 2) and new_pages == 1 else 0.99)


@pytest.mark.parametrize("policy", ["mixed", "unmixed"])
def test_a_tier_that_turns_fast_is_used_again(policy):
    server = Simulation(policy, 8)
    assert all(each.loaded < PAGES / 4 for each in server.serve(9, 1)[5:])
    server.ratio, turned_at = 1 / 8, server.now
    while server.serve(1, 1)[0].loaded < PAGES:
        assert server.now - turned_at < 3


def test_a_head_ends_where_the_tier_will_be():
    assert head(measured(disk=1 / 8)) == 0
    assert head(measured(disk=1)) == pytest.approx(PAGES / 2, abs=3)
    assert head(measured(disk=3)) == pytest.approx(PAGES * 3 / 4, abs=3)


def test_a_chunk_that_is_still_running_shortens_the_next():
    payoff = measured(disk=1)
    payoff.computes(0, PAGES // 4, 0.0)
    assert head(payoff, Read(PAGES // 4, PAGES)) == pytest.approx(PAGES / 2, abs=3)


def test_a_busy_server_computes_no_head_in_place_of_a_read_that_pays():
    assert head(measured(disk=1), crowd=(1, 0)) == 0
    assert head(measured(disk=4), crowd=(0, 8)) == 0
    assert head(measured(disk=40), crowd=(1000, 1000)) == PAGES


def test_a_read_that_cannot_be_cut_short_is_waited_for_or_replaced_whole():
    assert head(measured(disk=1 / 2), Read(0, PAGES, is_coarse=True)) == 0
    assert head(measured(disk=2), Read(0, PAGES, is_coarse=True)) == PAGES


def test_a_hiccup_of_a_fast_tier_costs_only_a_short_head():
    assert head(measured(disk=1 / 8), now=0.01) == 0
    assert 0 < head(measured(disk=1 / 8), now=0.03) < PAGES / 3
    assert head(measured(disk=1 / 8), now=10.0) > PAGES - 4
    assert head(measured(disk=1 / 8), Read(0, 1), now=10.0) == 1


def test_a_new_prompt_has_a_head_only_while_the_remote_is_overdue():
    unanswered = {"key": None, "tier": Tier.REMOTE}
    assert head(measured(remote=2), Read(0, PAGES, **unanswered), now=0.005) == 0
    assert head(measured(remote=2), Read(0, PAGES, **unanswered), now=0.1) > 0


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


@pytest.mark.parametrize("seed", range(8))
def test_the_short_steps_after_hits_do_not_outvote_the_one_long_step(seed):
    noise, sizes = random.Random(seed), [(8192, 0), (3, 8192), (20, 8192), (60, 30_000), (6, 0)]
    steps = [(*size, noise.uniform(0.9, 1.1)) for size in sizes]
    for count in range(2, len(steps) + 1):
        assert 0.7 < rate_after(steps[:count]) < 1.8


def test_sizes_that_no_longer_occur_give_way_to_a_new_prefill_rate():
    earlier = [(4**power, before, 1) for power in range(2, 8) for before in (0, 8192, 40_000)]
    slower = [(tokens, before, 2) for tokens, before, _ in USUAL_STEPS[2:]]
    assert rate_after(earlier * 5 + slower * 600) == pytest.approx(2, rel=0.15)


def test_it_loads_until_both_rates_are_known():
    unknown_prefill, unknown_tier = Payoff(PAGE_SIZE), measured()
    unknown_prefill.prefilled([(8, 0)], 1e-6)  # says nothing about long prompts
    unknown_prefill.tiers[Tier.DISK] = measured(disk=8).disk
    unknown_tier.disk.delivered(1, -100, -50, True)  # One measurement may be a hiccup.
    assert head(unknown_prefill) == TELLING_TOKENS / PAGE_SIZE
    for payoff in (unknown_prefill, unknown_tier):
        assert waits(payoff)
        assert not payoff.is_overdue(waiting(payoff, now=2.9), 2.9, BLIND_S)
        assert payoff.is_overdue(waiting(payoff, now=3.1), 3.1, BLIND_S)
    assert unknown_prefill.saved_s(0, PAGES) == 0


def test_a_longer_context_makes_the_same_pages_worth_loading():
    first = 100_000 // PAGE_SIZE
    assert not waits(measured(disk=2))
    assert waits(measured(disk=2), Read(first, first + PAGES))


def test_it_waits_for_the_part_of_a_prefix_that_pays():
    local, remote = Read(10, 60), Read(60, PAGES, tier=Tier.REMOTE)
    assert waits(measured(disk=1 / 4, remote=4), local, remote)
    assert not waits(measured(disk=1 / 4, remote=4), remote)
    assert not waits(measured(disk=4, remote=4), local, remote)
    assert waits(measured(disk=2, remote=1 / 4), local, remote)


def test_a_tiers_queue_counts_but_not_twice_for_shared_pages():
    for keys, pays in (("abcdef", False), ("aaaaaa", True)):
        payoff = measured(disk=0.6)
        payoff.disk.reads = {Read(0, PAGES, key=key): 0.0 for key in keys}
        assert waits(payoff) == pays


def test_other_requests_make_a_slow_read_worth_its_wait_up_to_a_limit():
    assert not waits(measured(disk=4))
    assert waits(measured(disk=4), crowd=(4, 0))
    assert waits(measured(disk=4), crowd=(0, 8))
    assert not waits(measured(disk=10), crowd=(0, 1000))
    assert not waits(measured(disk=40), crowd=(1000, 1000))


def test_a_state_is_waited_for_when_most_of_its_read_was_free():
    assert not waits(measured(disk=4), Read(PAGES * 7 / 8, PAGES))
    assert waits(measured(disk=4), Read(PAGES * 7 / 8, PAGES), start=0)


def test_a_fast_tier_that_stalls_is_given_up():
    payoff, saved_s = measured(disk=1 / 8), PAGE_S * PAGES
    assert not payoff.is_overdue(waiting(payoff, now=saved_s), saved_s, BLIND_S)
    assert payoff.is_overdue(waiting(payoff, now=2 * saved_s), 2 * saved_s, BLIND_S)


def test_a_remote_that_has_only_ever_answered_is_not_waited_for_blindly():
    payoff, question = measured(), Read(0, 2, key=None, tier=Tier.REMOTE)
    assert not payoff.is_overdue(waiting(payoff, question, now=0.2), 0.2, BLIND_S)
    payoff.remote.answered(0.001)
    payoff.remote.answered(0.001)
    assert payoff.is_overdue(waiting(payoff, question, now=0.2), 0.2, BLIND_S)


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
    assert not waits(payoff, Read(0, 16, key=None, tier=Tier.REMOTE))
    assert waits(payoff, Read(0, PAGES, key=None, tier=Tier.REMOTE))


def test_a_copy_that_is_slower_than_a_prefill_is_only_tried_now_and_then():
    payoff = measured()
    payoff.copied(PAGES, 2 * PAGE_S * PAGES)
    assert payoff.copy_pays(0, PAGES, 0)
    payoff.begin_copy(0)
    assert not payoff.copy_pays(0, PAGES, 1)
    assert payoff.copy_pays(0, PAGES, math.nextafter(COPY_PROBE_INTERVAL_S, math.inf))
    payoff.copied(PAGES, PAGE_S * PAGES / 8)
    assert payoff.copy_pays(0, PAGES, 1)
