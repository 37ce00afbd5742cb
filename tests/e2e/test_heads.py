"""A server computes the head of a prompt while the SSD reads its tail, and answers as ever."""

import http.client
import json
from pathlib import Path

import pytest

from tests.support import faults
from tests.support.hits import metric, pinned_pages, stored_on_ssd
from tests.support.logs import wait_until
from tests.support.shared_servers import on
from tests.support.vllm_server import VllmServer

PROMPT, HEAD = 520, 192
# No speed decides here. The SSD stalls until three chunks are computed, and then does as THEN says.
THREE_CHUNKS = """
from pathlib import Path
from ucm.cache.payoff import Payoff

def head_end(payoff, wait, is_first):
    if wait.start * payoff.page_size < HEAD:
        return wait.start + max(HEAD // 3 // payoff.page_size, 1)
    if not Path(MET).exists():
        Path(FAULT).write_text(THEN)
        Path(MET).touch()
    return 0

patch(Payoff, "head_end", head_end)
patch(Payoff, "is_overdue", lambda *_: False)
patch(Payoff, "is_worth_a_step", lambda *_: True)
patch(Payoff, "copy_pays", lambda *_: True)
"""


@pytest.fixture
def stalled(server, tmp_path):
    """Call it with what the SSD does after the head. Returns a stored prompt and its cold reply."""
    server.reopen(UCM_STAGE_TIMEOUT_MS="auto", UCM_STALL_TIMEOUT_MS=600_000)
    [(ids, on_device)] = stored_on_ssd(server, tokens=PROMPT)
    files = {"FAULT": f"{server.folders.disk}.fault", "MET": str(tmp_path / "met")}

    def stall(then):
        server.inject(THREE_CHUNKS, HEAD=HEAD, THEN=then, **files)
        return ids, on_device

    with faults.injected(server.folders.disk, "stalled"):
        yield stall


def assert_same(reply, expected):
    assert reply.output_ids == expected.output_ids
    assert reply.logprobs == pytest.approx(expected.logprobs, abs=1e-3)


def preemptions(server):
    is_vllm = isinstance(server, VllmServer)
    return metric(server, "vllm:num_preemptions_total") if is_vllm else 0


OTHERS = ["mla", "tp2", "vllm_tp2", "vllm_mla"]


@on(
    "sliding_window",
    "tp1",
    "vllm_tp1",
    "vllm_window",
    long=[*OTHERS, "self_draft", "mamba", "vllm_sync", "vllm_mamba"],
)
def test_the_tail_is_a_hit_and_the_head_is_not(server, stalled):
    (ids, on_device), before = stalled(then="sound 0"), preemptions(server)
    reply = server.generate(ids)
    assert_same(reply, on_device)
    tail = on_device.device_tokens - HEAD
    assert (reply.cached_tokens, reply.device_tokens, reply.external_tokens) == (tail, 0, tail)
    [match] = server.log.wait("CacheMatch", request_id=reply.rid)
    names = "hit_hbm_tokens", "hit_external_tokens", "head_tokens", "miss"
    assert [match[name] for name in names] == [0, tail, HEAD, "complete"]
    loads = server.log.wait("CacheLoad", request_id=reply.rid, count=server.tp)
    assert [load["disk_tokens"] for load in loads] == [tail] * server.tp
    assert preemptions(server) == before and not reply.meta.get("num_retractions")


@on("tp1", "vllm_tp1", long=[*OTHERS, "sliding_window", "vllm_window"])
def test_a_read_that_fails_is_only_more_computing(server, stalled):
    ids, on_device = stalled(then="failing 0")
    reply = server.generate(ids)
    assert_same(reply, on_device)
    [match] = server.log.wait("CacheMatch", request_id=reply.rid)
    assert (reply.cached_tokens, match["head_tokens"], match["miss"]) == (0, HEAD, "tier_error")


@on("tp1", "vllm_tp1", long=[*OTHERS, "sliding_window", "vllm_window"])
def test_an_abort_in_mid_read_leaves_nothing_behind(server, stalled, tmp_path):
    ids, on_device = stalled(then="stalled 0")
    is_vllm = isinstance(server, VllmServer)
    path, field = ("/v1/completions", "prompt") if is_vllm else ("/generate", "input_ids")
    client = http.client.HTTPConnection("127.0.0.1", server.port)
    client.request("POST", path, json.dumps({field: ids}), {"Content-Type": "application/json"})
    wait_until((tmp_path / "met").exists, "the head")
    if not is_vllm:
        server.post("/abort_request", {"abort_all": True})
    client.close()
    server.flush()
    Path(f"{server.folders.disk}.fault").write_text("sound 0")
    wait_until(lambda: pinned_pages(server) == 0, "the pins to go")
    assert_same(server.generate(ids), on_device)
