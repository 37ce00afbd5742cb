"""Heads under vLLM's real scheduler, for each kind of block table. See simulation.py.

Reads are real, but the first pages never arrive, because the test has claimed their slots in RAM.
"""

import contextlib

import pytest
from vllm.v1.request import RequestStatus

from tests.integration.vllm.check_layouts import WINDOW, group, heads, latent
from tests.integration.vllm.check_scheduling import CHUNKED, FULL, folders, simulated  # noqa: F401
from tests.integration.vllm.simulation import Turn
from ucm.cache.payoff import Payoff
from ucm.cache.requests import CachedRequests
from ucm.store import admin
from ucm.telemetry.events import Events

WINDOWED = [FULL, group("window", heads(2), WINDOW, sliding_window=100)]
PROMPT, HIT, STUCK, CHUNK = 1030, 1024, 576, 128


def head_end(payoff, wait, is_first):
    """Each head is one chunk long, and begins once all that is not stuck has arrived."""
    end = wait.reads[0].gap.stop if wait.reads else 0
    is_due = end * payoff.page_size <= STUCK
    return min(wait.start + CHUNK // payoff.page_size, end) if is_due else 0


@pytest.fixture
def matches(folders, monkeypatch):  # noqa: F811
    """No speed decides anything. Returns the list of the matches that are logged."""
    monkeypatch.setenv("UCM_STAGE_TIMEOUT_MS", "auto")
    monkeypatch.setattr(Payoff, "head_end", lambda *_, **__: 0)
    for name, answer in (
        ("is_worth_a_step", True),
        ("is_worth_waiting", True),
        ("copy_pays", True),
    ):
        monkeypatch.setattr(Payoff, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(Payoff, "is_overdue", lambda *_: False)
    monkeypatch.setattr(Events, "reports_matches", True)
    monkeypatch.setattr(Events, "matched", lambda _, match: logged.append(match))
    logged = []
    return logged


@contextlib.contextmanager
def stuck(simulation, monkeypatch, in_ram=0):
    """Stores a prompt on the SSD, and its first `in_ram` tokens in RAM too. Yields its text."""
    text, cache = simulation.text(PROMPT + 10), simulation.scheduler.connector.ucm_scheduler.cache
    simulation.run(Turn(text, PROMPT, 1))
    assert all(worker.ucm_worker.cache.store.flush(60) for worker in simulation._workers)
    admin.clear(cache.store.options, ["host"])
    if in_ram:
        simulation.flush()
        simulation.run(Turn(text[:in_ram] + simulation.text(10), in_ram + 1, 1, may_store=False))
    simulation.flush()

    def claim_slots(requests, ticket, prefix, arrive=CachedRequests.arrive):
        keys = prefix.keys[in_ram // simulation.page_size : STUCK // simulation.page_size]
        for shelf in requests._shelves.by_pool().values():
            if shelf.format.chained:
                claims.enter_context(shelf.reserve(keys))
        arrive(requests, ticket, prefix)

    with contextlib.ExitStack() as claims, monkeypatch.context() as patches:
        patches.setattr(CachedRequests, "arrive", claim_slots)
        patches.setattr(Payoff, "head_end", head_end)
        yield text, claims


def counts(match):
    return match.hbm_tokens, match.external_tokens, match.head_tokens, match.miss


@pytest.mark.parametrize("is_async", [True, False])
@pytest.mark.parametrize(
    "groups", [[FULL], [group("mla", latent(64))], WINDOWED], ids=["gqa", "mla", "window"]
)
def test_the_tail_is_loaded_after_the_head(groups, is_async, matches, monkeypatch):
    with (
        simulated(groups, async_scheduling=is_async) as simulation,
        stuck(simulation, monkeypatch) as (text, _),
    ):
        simulation.run(Turn(text, PROMPT))
    assert counts(matches[-1]) == (0, HIT - STUCK, STUCK, "complete")


def test_what_ram_has_before_the_head_is_loaded_first(matches, monkeypatch):
    with simulated([FULL]) as simulation, stuck(simulation, monkeypatch, in_ram=160) as (text, _):
        assert simulation.run(Turn(text, PROMPT)) == [160]
    assert counts(matches[-1]) == (0, 160 + HIT - STUCK, STUCK - 160, "complete")


def test_requests_with_one_prefix_share_its_head(matches, monkeypatch):
    with simulated([FULL]) as simulation, stuck(simulation, monkeypatch) as (text, _):
        simulation.run(*(Turn(text, PROMPT) for _ in range(3)))
    assert sum(match.head_tokens for match in matches[-3:]) == STUCK
    assert all(sum(counts(match)[:3]) == HIT for match in matches[-3:])


@pytest.mark.parametrize(
    ("groups", "options"),
    [([FULL], {"enable_prefix_caching": False}), (CHUNKED, {})],
    ids=["no prefix cache", "chunked attention"],
)
def test_where_a_head_cannot_be_kept_the_request_waits(groups, options, matches, monkeypatch):
    with (
        simulated(groups, **options) as simulation,
        stuck(simulation, monkeypatch) as (text, claims),
    ):
        steps = iter(range(10**9))
        simulation.run(Turn(text, PROMPT), between_steps=lambda: next(steps) < 30 or claims.close())
    assert counts(matches[-1]) == (0, HIT, 0, "complete")


@pytest.mark.parametrize("aborts", [False, True])
@pytest.mark.parametrize("groups", [[FULL], WINDOWED], ids=["plain", "window"])
def test_an_abort_or_a_reset_may_come_after_any_chunk(groups, aborts, matches, monkeypatch):
    def interrupt():
        if any(ticket.head_end == at for ticket in ours._tickets.values()) and not is_done:
            is_done.append(True)
            if aborts:
                scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
            else:
                simulation.flush(preempts=True)
                claims.close()

    with simulated(groups) as simulation:
        scheduler, ours = simulation.scheduler, simulation.scheduler.connector.ucm_scheduler
        for at in (CHUNK, 2 * CHUNK, STUCK):  # noqa: B007
            with stuck(simulation, monkeypatch) as (text, claims):
                is_done = []
                simulation.run(Turn(text, PROMPT), between_steps=interrupt)
            assert is_done and not scheduler.requests and not ours.heads._ends
            assert aborts or sum(counts(matches[-1])[:3]) == HIT
        assert ours.cache.store.pin_budget.used_bytes == 0
