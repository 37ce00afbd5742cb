"""ucm beside NIXL, on a vLLM prefill server and a decode server that share only a remote tier."""

import pytest

from tests.e2e.test_vllm_traps import GATE_METHOD, SPOIL_LOADS, aborted_at_exit
from tests.e2e.test_vllm_traps import gate as gate
from tests.support import models
from tests.support.hits import HIT, PROMPT, metric, pinned_pages
from tests.support.logs import wait_until
from tests.support.restores import TOLERANCE, assert_same_answer, displace
from tests.support.stores import SECRET, options_of
from tests.support.vllm_deployments import Pair
from ucm.store import admin

# NIXL reports each load as failed, once it has ended.
FAIL_NIXL = """
from vllm.distributed.kv_transfer import get_kv_transfer_group

nixl = get_kv_transfer_group().sub_connectors[0]

def fail(finished, results=nixl.get_transfer_results):
    found = results(finished)
    found.failed_recving |= found.finished_recving
    return found

patch(nixl, "get_transfer_results", fail)
"""
MODELS = [
    pytest.param(models.sliding_window, id="windows"),
    pytest.param(models.llama, id="llama", marks=pytest.mark.long),
    pytest.param(models.mamba, id="mamba", marks=pytest.mark.long),
]


@pytest.fixture(scope="module", params=MODELS)
def started(request, tmp_path_factory):
    remote = f"file://{tmp_path_factory.mktemp('remote')}"
    with Pair(request.param(), env={"UCM_REMOTE_URL": remote, "UCM_SECRET": SECRET}) as pair:
        yield pair


@pytest.fixture
def pair(started):
    with started.lent():
        yield started


def stored(pair):
    """A prompt that only ucm holds, and its answer."""
    ids = models.prompt(PROMPT)
    reply = pair.generate(ids)
    pair.flush()
    return ids, reply


def assert_equal(reply, expected):
    assert reply.output_ids == expected.output_ids
    assert reply.logprobs == pytest.approx(expected.logprobs, abs=TOLERANCE)


def test_the_prefill_server_hits_and_nixl_still_carries_the_prompt(pair):
    ids, cold = stored(pair)
    assert cold.external_tokens == 0
    assert_equal(cold, pair.computed(ids))
    displace(pair.prefill)
    displace(pair.decode)
    received, loaded = pair.received_bytes, metric(pair.prefill, "ucm:load_bytes_total")
    assert_same_answer(pair.prefill, pair.generate(ids), cold, host_tokens=HIT)
    assert pair.received_bytes > received
    assert metric(pair.prefill, "ucm:load_bytes_total") > loaded
    assert pair.decode.log.events("CacheLoad") == []


def test_what_the_decode_server_generated_hits_on_the_prefill_server(pair):
    first = models.prompt(PROMPT)
    second = first + pair.generate(first, 41).output_ids + models.prompt(28)
    expected = pair.computed(second)
    pair.decode.reopen()  # Closing waits for the uploads.
    displace(pair.prefill)
    reply = pair.generate(second)
    assert_same_answer(pair.prefill, reply, expected, tokens=PROMPT + 40)
    assert pair.prefill.log.events("CacheLoad", request_id=reply.rid)[0]["remote_tokens"] > 0


def test_a_wish_to_store_nothing_reaches_the_decode_server(pair):
    pair.generate(models.prompt(PROMPT), 41, wishes={"store": False})
    pair.flush()
    assert [admin.status(options_of(each.folders)).host.pages for each in pair.servers] == [0, 0]


def test_nothing_is_stored_that_the_decode_server_computed_without_a_whole_window(pair):
    """With this length, the last token's window begins at the end of a block that is not sent."""
    first = models.prompt(12 * 16 + models.SLIDING_WINDOW - 1)
    second = first + pair.generate(first, 41).output_ids + models.prompt(28)
    pair.decode.reopen()
    pair.flush()
    assert_equal(pair.generate(second), pair.computed(second))


def test_a_failed_load_is_recomputed_and_a_failed_transfer_keeps_its_own_policy(pair):
    ids, cold = stored(pair)
    pair.prefill.inject_in_workers(SPOIL_LOADS, FAILS=True)
    reply = pair.generate(ids)
    pair.prefill.log.wait("CacheLoad", kind="load_failed", request_id=reply.rid)
    assert_equal(reply, cold)

    for server in pair.servers:
        server.flush()
    admin.clear(options_of(pair.decode.folders))
    pair.decode.inject_in_workers(FAIL_NIXL)
    body = {"prompt": ids, "kv_transfer_params": pair.hand_over(ids).details}
    assert pair.decode.post("/v1/completions", body).status_code == 500
    pair.decode.flush()
    assert admin.status(options_of(pair.decode.folders)).host.pages == 0


def test_a_request_aborted_in_mid_load_frees_its_blocks_and_pins(pair, gate):
    ids, cold = stored(pair)
    never_ends = {"OWNER": "ucm.integration.vllm.worker:Worker", "METHOD": "ended_loads"}
    pair.prefill.inject_in_workers(GATE_METHOD, GATE=gate, BLOCKED={}, **never_ends)
    params = {"do_remote_decode": True}
    with aborted_at_exit(pair.prefill, ids, "gone", kv_transfer_params=params) as rid:
        pair.prefill.log.wait("CacheMatch", request_id=rid)
        assert len(pair.generate(models.prompt(40)).output_ids) == 8
    assert pinned_pages(pair.prefill) > 0
    gate.unlink()
    pair.flush()
    wait_until(lambda: pinned_pages(pair.prefill) == 0, "the last pin to go")
    assert_same_answer(pair.prefill, pair.generate(ids), cold, host_tokens=HIT)


def test_a_weight_update_is_seen(pair):
    """It leaves the servers with a namespace of their own, so it comes last."""
    ids, _ = stored(pair)
    for server in pair.servers:
        assert server.post("/collective_rpc", {"method": "execute_dummy_batch"}).ok
        server.log.wait("CacheIdentity", kind="suspended")
    pair.flush()
    assert pair.generate(ids).external_tokens == 0
    pair.flush()
    assert pair.generate(ids).external_tokens == HIT
