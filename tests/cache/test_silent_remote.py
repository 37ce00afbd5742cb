"""A hit in RAM asks the remote for the rest of its prompt, and a frozen Redis never answers."""

import pytest

from tests.cache.rig import PAGE_SIZE, PREFILL_S, new_keys
from tests.cache.test_fetch import hurried
from tests.support.logs import wait_until
from tests.support.remotes import Redis
from tests.support.stores import SECRET
from ucm.cache.base import Outcome, Prefix
from ucm.config.settings import RECEIPT


@pytest.fixture
def redis(monkeypatch):
    monkeypatch.setenv("UCM_SECRET", SECRET)
    with Redis() as server:
        yield server


def connected(make_rig, redis, **settings):
    """With a prompt of which RAM has the first half. `rig.lines` has each `[CacheStage]`."""
    rig, keys = make_rig(remote_url=redis.url, stall_timeout_ms=600_000, **settings), new_keys(12)
    rig.store(keys[:6])
    rig.lines = []
    rig.log.staged = lambda *line: line[3] and rig.lines.append(line[1:4])
    return rig, keys


def test_a_deadline_that_passes_without_an_answer_is_logged(make_rig, redis):
    rig, keys = connected(make_rig, redis, stage_timeout_ms=50)
    with redis.stalled():
        assert rig.admit(hurried(rig, rig.arrive(keys)), keys) == (6, "timeout")
    assert rig.lines == [(12, 6, "timeout")]


def test_so_is_a_head_that_makes_the_answer_needless(make_rig, redis):
    rig, keys = connected(make_rig, redis)
    rig.requests.prefilled([(12 * PAGE_SIZE, 0)], 0.5)
    with redis.stalled():
        ticket = rig.arrive(keys, may_mix=True)
        wait_until(lambda: rig.requests.head_end(ticket, 0), "the answer to be overdue")
        rig.requests.took_head(ticket, 0, 6 * PAGE_SIZE, 12 * PAGE_SIZE)
        rig.requests.finish(ticket)
    assert rig.lines == [(12, 6, "slower")]


def test_only_a_request_that_asks_the_remote_has_a_stage_time(make_rig, redis):
    rig, keys = connected(make_rig, redis)
    with redis.stalled():
        whole = rig.arrive(keys[:6])
        assert (rig.requests.poll(whole), whole.stage_ms) == (Outcome.WHOLE, 0)
    assert rig.wait_for(rig.arrive(keys)).stage_ms > 0 and not rig.lines


def test_a_request_for_a_receipt_waits_for_what_only_a_slow_remote_has(make_rig, redis):
    rig, keys = connected(make_rig, redis, disk_size=0)
    rig.empty_ram()
    rig.seem_slow("remote")
    rig.requests.payoff.remote.answer_s = 100 * PREFILL_S
    with redis.stalled():
        ticket = rig.arrive(keys[:6], rid=RECEIPT, may_mix=True)
        assert rig.requests.head_end(ticket, 0) == 0
        assert rig.requests.hurry(ticket) is Outcome.PENDING
    assert rig.requests.receipt(hurried(rig, ticket), Prefix(keys[:6]))["is_whole"]
