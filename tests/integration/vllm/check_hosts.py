"""A replica on several hosts, under vLLM's real scheduler. See simulation.py."""

import contextlib
import os
import random
from unittest import mock

import pytest
from vllm.v1.request import RequestStatus

from tests.integration.vllm.check_layouts import WINDOW, group, heads
from tests.integration.vllm.check_scheduling import CHUNKED, FULL, LENGTHS, drafted, simulated
from tests.integration.vllm.check_scheduling import folders as folders
from tests.integration.vllm.simulation import Turn, compare_with_own_cache
from tests.support.logs import wait_until
from tests.support.server import Folders
from tests.support.stores import options_of
from ucm.cache import tickets
from ucm.cache.pins import Pins
from ucm.integration.vllm.hosts import Hosts, Place, place_in
from ucm.integration.vllm.scheduler import Scheduler
from ucm.store import admin, now
from ucm.store.labels import DEFAULT_TENANT

WINDOWS = [FULL, group("window", heads(2), WINDOW, sliding_window=40)]
KINDS = pytest.mark.parametrize(
    "groups", [[FULL], WINDOWS, CHUNKED, drafted()], ids=["plain", "windows", "chunks", "draft"]
)


@pytest.fixture
def hosts(folders):
    """The folders of three hosts. The first is the scheduler's."""
    with contextlib.ExitStack() as stack:
        yield [folders, *(stack.enter_context(Folders()) for _ in range(2))]


def across(hosts, groups, **options):
    with mock.patch.dict(os.environ, hosts[0].env):
        return simulated(groups, hosts=[host.env for host in hosts], **options)


def ram_of(host):
    return admin.status(options_of(host)).host


def wait_for_no_pins(hosts):
    """The SSD's writers pin pages too."""
    wait_until(lambda: not any(ram_of(host).pinned_pages for host in hosts), "the last pin", 20)


def test_each_stage_has_a_deputy_on_each_host_but_the_schedulers():
    stages = ["aabb", "bbcc"]
    places = [place_in(stages, stage, rank) for stage in range(2) for rank in range(4)]
    assert [n for n, place in enumerate(places) if place.is_deputy] == [2, 4, 6]
    assert [n for n, place in enumerate(places) if place.is_first_on_host] == [0, 2, 6]
    assert places[5] == Place(True, range(2), is_away=True)
    assert not place_in(["aa", "aa"], 1, 1).spans_hosts


@KINDS
def test_hits_are_as_long_as_on_one_host(groups, hosts):
    first, second, _ = hosts
    with across([first, first, second, second], groups) as simulation:
        compare_with_own_cache(simulation, LENGTHS[3:6])
        assert ram_of(first).used_bytes == ram_of(second).used_bytes > 0
        wait_for_no_pins(hosts)


@KINDS
@pytest.mark.parametrize("short", range(3))
def test_the_hit_is_the_shortest_that_any_host_has(groups, short, hosts):
    """One host has only what a shorter prompt has left, and has it only on its SSD."""
    with across(hosts, groups) as simulation:
        text = simulation.text(800)
        simulation.run(Turn(text, 300))
        simulation.flush()
        (expected,) = simulation.run(Turn(text, 700, may_store=False))
    with Folders() as stand_in:
        others = [stand_in if number == short else host for number, host in enumerate(hosts)]
        with across(others, groups) as simulation:
            assert simulation.run(Turn(text, 700)) == [0]
    hosts[short].lose_host_tier()
    with across(hosts, groups) as simulation:
        (hit,) = simulation.run(Turn(text, 700))
        assert expected <= hit <= 288 and expected
        simulation.flush()
        assert simulation.run(Turn(text, 700)) == [688]


def test_hosts_that_swap_their_ranks_miss(hosts):
    first, second, third = hosts
    with across([first, second, third], [FULL]) as simulation:
        text = simulation.text(300)
        simulation.run(Turn(text, 200))
    with across([first, third, second], [FULL]) as simulation:
        assert simulation.run(Turn(text, 200)) == [0]


def test_a_miss_asks_no_other_host(hosts, monkeypatch):
    monkeypatch.setattr(Hosts, "_send", lambda *_: pytest.fail("a host was asked"))
    with across(hosts, [FULL]) as simulation:
        assert simulation.run(Turn(simulation.text(300), 200)) == [0]


@pytest.mark.parametrize("is_async", [True, False])
@pytest.mark.parametrize("groups", [[FULL], WINDOWS], ids=["plain", "windows"])
def test_aborts_preemptions_and_faults_leave_no_pin(groups, is_async, hosts, monkeypatch):
    def lookup_or_fail(*args, lookup=Pins.lookup):
        if rng.random() < 0.05:
            raise OSError("an injected fault")
        return lookup(*args)

    def abort_one():
        asked = list(scheduler.connector.ucm_scheduler.hosts._known)
        if asked and rng.random() < 0.1:
            rid = rng.choice(asked)
            scheduler.finish_requests(rid, RequestStatus.FINISHED_ABORTED)

    rng, hits = random.Random(1), []
    monkeypatch.setattr(Pins, "lookup", lookup_or_fail)
    with across(hosts, groups, blocks=70, async_scheduling=is_async) as simulation:
        scheduler, texts = simulation.scheduler, [simulation.text(600) for _ in range(4)]
        for _ in range(5):
            turns = [Turn(rng.choice(texts), rng.choice([100, 200, 400]), 100) for _ in range(8)]
            hits += simulation.run(*turns, between_steps=abort_one)
            wait_for_no_pins(hosts)
            simulation.flush()
            admin.clear(options_of(rng.choice(hosts)), rng.choice([["host"], ["host", "disk"]]))
        assert None in hits and any(hits) and simulation.counts["preemptions"]


@pytest.mark.parametrize("lead_s", [-60, 0, 60])
def test_a_request_that_ran_at_a_deletion_stores_nothing_on_another_host(
    lead_s, hosts, monkeypatch
):
    def plan_by_that_clock(*args, plan=Scheduler.plan):
        made = plan(*args)
        made.made_at = now() + lead_s
        return made

    def delete_once():
        if not admin.journal(away):
            admin.apply(away, admin.journal(away).with_deletion(None, DEFAULT_TENANT))

    monkeypatch.setattr(tickets, "now", lambda: now() + lead_s)
    monkeypatch.setattr(Scheduler, "plan", plan_by_that_clock)
    away = options_of(hosts[1])
    with across(hosts[:2], [FULL]) as simulation:
        simulation.run(Turn(simulation.text(400), 100, 200), between_steps=delete_once)
        wait_until(lambda: not ram_of(hosts[1]).used_bytes, "an empty RAM tier", 5)
        if lead_s >= 0:  # A clock that is behind bars new requests for as long as it lags.
            simulation.run(Turn(simulation.text(400), 300))
            assert ram_of(hosts[1]).used_bytes
