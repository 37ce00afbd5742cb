"""vLLM on two nodes, which stand for two hosts: each has cache folders of its own."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.test_vllm_traps import GATE_METHOD, SPOIL_LOADS, aborted_at_exit
from tests.e2e.test_vllm_traps import gate as gate
from tests.support import models
from tests.support.hits import (
    HIT,
    PROMPT,
    assert_restored,
    leave_on_ssd_only,
    metric,
    pinned_pages,
    store,
)
from tests.support.logs import wait_until
from tests.support.restores import assert_same_answer, displace, hits_twice
from tests.support.stores import options_of
from tests.support.vllm_deployments import Nodes
from ucm.store import admin

PIPELINE = {"flags": ["--pipeline-parallel-size", "2"]}
FAIL_LOOKUPS = """
from ucm.cache.pins import Pins

def fail(*_):
    raise OSError("an injected fault")

patch(Pins, "lookup", fail)
"""
LAYOUTS = [
    pytest.param((models.llama, {"tp": 2}), id="tp2"),
    pytest.param((models.llama, PIPELINE), id="pp2", marks=pytest.mark.long),
    pytest.param((models.mla, {"tp": 2}), id="mla", marks=pytest.mark.long),
    pytest.param((models.mamba, {"tp": 2}), id="mamba", marks=pytest.mark.long),
    pytest.param((models.sliding_window, PIPELINE), id="windows", marks=pytest.mark.long),
]


@pytest.fixture(scope="class", params=LAYOUTS)
def started(request):
    model, options = request.param
    with Nodes(model(), **options) as nodes:
        assert len(nodes.head.log.events("CacheConfig")) == 2
        yield nodes


@pytest.fixture
def nodes(started):
    with started.lent():
        yield started


def assert_missed(server, ids, expected, why):
    reply = server.generate(ids)
    assert (reply.cached_tokens, reply.output_ids) == (0, expected.output_ids)
    assert server.log.wait("CacheMatch", request_id=reply.rid)[0]["miss"] == why
    server.flush()


class TestOneReplica:
    def test_each_host_restores_its_own_parts_from_its_own_tiers(self, nodes):
        head = nodes.head
        ids, on_device = store(head)
        displace(head)
        assert_same_answer(head, head.generate(ids), on_device, ranks=2, host_tokens=HIT)
        displace(head)
        leave_on_ssd_only(nodes.follower)
        loads = assert_same_answer(head, head.generate(ids), on_device, ranks=2, tokens=HIT)
        assert {load["tp_rank"]: load["disk_tokens"] for load in loads} == {0: 0, 1: HIT}

    @pytest.mark.parametrize(("loser", "why"), [("follower", "evicted"), ("head", "new")])
    def test_pages_that_one_host_has_lost_miss_once(self, nodes, loser, why):
        ids, on_device = store(nodes.head)
        admin.clear(options_of(getattr(nodes, loser).folders))
        assert_missed(nodes.head, ids, on_device, why)
        assert_same_answer(nodes.head, nodes.generate(ids), on_device, ranks=2, host_tokens=HIT)

    def test_a_fault_on_the_other_host_is_a_miss(self, nodes):
        head = nodes.head
        ids, on_device = store(head)
        head.inject_in_workers(FAIL_LOOKUPS)
        assert_missed(head, ids, on_device, "tier_error")
        head.reset()
        head.inject_in_workers(SPOIL_LOADS, FAILS=True)
        reply = head.generate(ids)
        head.log.wait("CacheLoad", kind="load_failed", request_id=reply.rid)
        assert (reply.cached_tokens, reply.output_ids) == (0, on_device.output_ids)

    def test_a_slow_host_blocks_nobody_and_an_abort_leaves_no_pin(self, nodes, gate):
        head = nodes.head
        (held_ids, on_device), (aborted_ids, _) = store(head), store(head)
        leave_on_ssd_only(nodes.follower)
        never_ends = {"OWNER": "ucm.store:Staging", "METHOD": "done"}
        head.inject_in_workers(GATE_METHOD, GATE=gate, BLOCKED=False, **never_ends)
        with ThreadPoolExecutor() as pool:
            held = pool.submit(head.generate, held_ids)
            with aborted_at_exit(head, aborted_ids, "gone", still_waiting=1):
                wait_until(lambda: metric(head, "vllm:num_requests_waiting") == 2, "both to wait")
                assert len(head.generate(models.prompt(10)).output_ids) == 8
                assert not held.done() and pinned_pages(nodes.follower)
            gate.unlink()
            assert_same_answer(head, held.result(), on_device, ranks=2, tokens=HIT)


@pytest.mark.long
def test_other_weights_on_the_second_host_get_another_namespace():
    ids = models.prompt(PROMPT)
    with Nodes(tp=2) as nodes:
        assert hits_twice(nodes.head, ids) == (0, HIT)
        nodes.restart()
        assert hits_twice(nodes.head, ids) == (HIT, HIT)
        nodes.follower.model = models.llama(seed=1)
        nodes.restart()
        assert hits_twice(nodes.head, ids) == (0, HIT)


@pytest.mark.long
def test_replicas_on_two_hosts_each_have_their_own_tiers():
    with Nodes(dp=2) as nodes:
        head = nodes.head
        head.headers["X-data-parallel-rank"] = "1"
        ids, on_device = store(head)
        assert_restored(head, head.generate(ids), on_device, "host", dp_rank=1)
        head.headers["X-data-parallel-rank"] = "0"
        assert hits_twice(head, ids) == (0, HIT)
        assert len(head.log.events("CacheConfig")) == 2
