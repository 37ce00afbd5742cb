"""`kv_hints` through the routes of real servers."""

import pytest
import requests

from tests.support import models
from tests.support.hints import envelope, fetch, listening, publishing, release, retain, send
from tests.support.hits import HIT, PROMPT, assert_restored, leave_on_ssd_only, store
from tests.support.logs import wait_until
from tests.support.shared_servers import on
from tests.support.steering import SteeredServer
from tests.support.stores import options_of
from tests.support.vllm_server import VllmServer
from ucm.store import admin

GOOD = envelope(retain("a"))
MALFORMED = [
    *(7, "text", True, [], [7], [GOOD] * 3, {}, {"actions": 7}, GOOD | {"actions": [7, {}]}),
    GOOD | {"message_id": None, "protocol_version": 1},
    envelope(("kv.fetch", None), ("cpu.retain", {"lease_id": {"\0": []}})),
    envelope(fetch([2**70, -(2**70)])),
    envelope(retain("a", 10**400)),
    envelope(fetch(range(10**9, 10**9 + 100_000))),
]


def await_kept(server, pages):
    """In RAM and on the SSD, of the only tenant that has stored any."""

    def kept():
        [usage] = admin.status(options_of(server.folders)).tenants
        page_bytes = usage.host_bytes // usage.host_pages
        return [usage.host_kept_bytes // page_bytes, usage.disk_kept_bytes // page_bytes]

    wait_until(lambda: kept() == [pages, pages], lambda: f"{pages} kept pages, not {kept()}")


@on("tp1", "vllm_tp1", long=["old_tp1", "tp2", "vllm_tp2"])
def test_a_lease_keeps_its_prompts_until_its_tenant_releases_it(server):
    ids = models.prompt(PROMPT)
    server.generate(ids[:100], 1, cache_salt="ann")
    reply = server.generate(ids, 20, cache_salt="ann", kv_hints=envelope(retain("task", 600)))
    [line] = server.log.wait("CacheHint", request_id=reply.rid)
    assert (line.kind, line["tokens"]) == ("retain", HIT)
    await_kept(server, HIT // 16)
    assert send(server, release("task"), cache_salt="bob")["tokens"] == 0
    assert send(server, release("task"), cache_salt="ann")["tokens"] == HIT
    await_kept(server, 0)


@on("tp1", "vllm_tp1")
def test_a_chat_s_session_names_its_lease(server):
    def chat(action):
        body = {"messages": [{"role": "user", "content": "a b " * 40}], "max_tokens": 1}
        body |= {"model": "tiny", "session_id": "s", "kv_hints": envelope(action)}
        server.post("/v1/chat/completions", body).raise_for_status()

    chat(retain(None))
    [retained] = server.log.wait("CacheHint", kind="retain")
    chat(release(None))
    [released] = server.log.wait("CacheHint", kind="release")
    assert retained["tokens"] == released["tokens"] > 0


@on("tp1", "vllm_tp1")
def test_no_hint_fails_a_request_or_costs_it_its_hit(server):
    ids, expected = store(server)
    assert_restored(server, server.generate(ids, kv_hints=MALFORMED[0]), expected, "host")
    for kv_hints in MALFORMED:
        reply = server.generate(ids, 1, kv_hints=kv_hints)
        assert reply.output_ids == expected.output_ids[:1]
        assert server.log.wait("CacheMatch", request_id=reply.rid)[0]["store"] == "true"
    deep = '{"prompt": [5], "model": "tiny", "max_tokens": 1, "kv_hints": %s}' % (
        "[" * 300 + "]" * 300
    )
    headers = server.headers | {"Content-Type": "application/json"}
    with requests.Session() as session:
        session.trust_env = False
        assert session.post(f"{server.url}/v1/completions", deep, headers=headers).ok


def test_each_prompt_of_sglang_s_batch_has_its_own_hints(tp1):
    prompts = [models.prompt(40), models.prompt(70)]
    body = {"input_ids": prompts, "rid": ["a", "b"], "sampling_params": {"max_new_tokens": 1}}
    tp1.post("/generate", body | {"kv_hints": [None, GOOD]}).raise_for_status()
    [line] = tp1.log.wait("CacheHint")
    assert (line["request_id"], line["tokens"]) == ("b", 64)


@pytest.mark.long
@pytest.mark.parametrize("make_server", [SteeredServer, VllmServer])
@pytest.mark.parametrize(
    ("model", "tp"), [(models.llama, 2), (models.sliding_window, 1), (models.mamba, 1)]
)
def test_a_fetch_brings_every_rank_s_part_of_every_pool(make_server, model, tp):
    with publishing(make_server(model(), tp=tp)) as server, listening(server) as hashes_of:
        ids = models.prompt(max(server.log.wait("CacheConfig")[0]["page_size"], HIT) + 8)
        server.generate(ids, 1)
        hashes = hashes_of(ids)
        server.flush()
        expected = server.generate(ids, 1).external_tokens
        server.flush()
        leave_on_ssd_only(server)
        assert send(server, fetch(hashes))["tokens"] == expected > 0
        reply = server.generate(ids, 1)
        for load in server.log.wait("CacheLoad", count=tp, request_id=reply.rid):
            assert (load["host_tokens"], load["stage_ms"]) == (expected, 0)
