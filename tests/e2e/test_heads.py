"""A server computes the head of a prompt while the SSD reads its tail, and answers as ever."""

import http.client
import json
from pathlib import Path

import pytest

from tests.support import faults, models
from tests.support.hits import leave_on_ssd_only, metric, pinned_pages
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
    ids = models.prompt(PROMPT)
    server.generate(ids)
    on_device = server.generate(ids)
    server.flush()
    leave_on_ssd_only(server)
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


SERVERS = {"tp1", "tp2", "mla", "sliding_window", "vllm_tp1", "vllm_tp2", "vllm_mla", "vllm_window"}
SERVERS |= {"mla_tp2", "window_tp1", "vllm_mla_tp1", "vllm_window_tp2"}


def usually_on(*kinds, more=()):
    return on(*kinds, long=sorted(SERVERS.union(more).difference(kinds)))


@usually_on("sliding_window", "vllm_tp1", more=["self_draft", "mamba", "vllm_sync", "vllm_mamba"])
def test_the_tail_is_a_hit_and_the_head_is_not(server, stalled):
    (ids, on_device), before = stalled(then="sound 0"), preemptions(server)
    reply = server.generate(ids, timeout_s=30)
    assert_same(reply, on_device)
    [match] = server.log.wait("CacheMatch", request_id=reply.rid)
    page_size = server.log.events("CacheConfig")[-1]["page_size"]
    tail = (PROMPT - 1) // page_size * page_size - HEAD
    assert (reply.cached_tokens, reply.device_tokens, reply.external_tokens) == (tail, 0, tail)
    names = "hit_hbm_tokens", "hit_external_tokens", "head_tokens", "miss"
    assert [match[name] for name in names] == [0, tail, HEAD, "complete"]
    loads = server.log.wait("CacheLoad", request_id=reply.rid, count=server.tp)
    assert [load["disk_tokens"] for load in loads] == [tail] * server.tp
    assert preemptions(server) == before and not reply.meta.get("num_retractions")


@usually_on("vllm_tp1")
def test_a_read_that_fails_is_only_more_computing(server, stalled):
    ids, on_device = stalled(then="failing 0")
    reply = server.generate(ids, timeout_s=30)
    assert_same(reply, on_device)
    [match] = server.log.wait("CacheMatch", request_id=reply.rid)
    assert (reply.cached_tokens, match["head_tokens"], match["miss"]) == (0, HEAD, "tier_error")


@usually_on("tp1")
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


EAGER = """
from ucm.cache.payoff import Payoff

patch(Payoff, "head_end", lambda _, wait, is_first: wait.start + 3 if wait.reads else 0)
patch(Payoff, "is_overdue", lambda *_: False)
patch(Payoff, "is_worth_a_step", lambda _, first, end: first < end)
"""


def check_a_crowd(server):
    """Heads meet decoding requests, each other, new prompts and prefixes that RAM has in part."""
    system = models.prompt(100)
    prompts = [system * (number % 2) + models.prompt(300 + 37 * number) for number in range(6)]
    prompts += prompts[:2]
    cold = [server.generate(ids, 24) for ids in prompts]
    server.flush()
    leave_on_ssd_only(server)
    server.generate(system)
    server.inject(EAGER)
    with faults.injected(server.folders.disk, "slow-reads"):
        replies = server.generate_many([*prompts, models.prompt(700)], 24, timeout_s=30)
    heads = 0
    for reply, expected in zip(replies, cold, strict=False):
        assert_same(reply, expected)
        [match] = server.log.wait("CacheMatch", request_id=reply.rid)
        hits = match["hit_hbm_tokens"], match["hit_external_tokens"]
        assert sum(hits) == reply.cached_tokens == reply.device_tokens + reply.external_tokens
        heads += match.fields.get("head_tokens", 0)
    assert heads


@on("tp1", "vllm_tp1", long=["tp2", "mla", "sliding_window", "mamba", "self_draft", "vllm_window"])
def test_a_crowd_answers_as_ever(server):
    server.reopen(UCM_STAGE_TIMEOUT_MS="auto", UCM_IO_THREADS=1)
    check_a_crowd(server)


@pytest.mark.long
def test_a_crowd_in_a_pipeline_of_vllm(new_vllm, folders):
    env = {"UCM_STAGE_TIMEOUT_MS": "auto", "UCM_IO_THREADS": 1} | faults.environment(folders.disk)
    check_a_crowd(
        new_vllm(models.llama(), ["--pipeline-parallel-size", "2"], folders=folders, env=env)
    )
