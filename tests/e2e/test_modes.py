"""SGLang's other ways of serving: prefetch, detach, DP attention, PD prefill and embeddings."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import models
from tests.support.hits import HIT, PROMPT, assert_restored, pinned_pages, store, stored_on_ssd
from tests.support.logs import wait_until
from tests.support.shared_servers import on
from tests.support.steering import LINKER


def switch_to_prefetch(server, policy, async_lookup):
    options = {"prefetch_policy": policy, "prefetch_async_lookup": async_lookup}
    server.reopen(load_options={"load_mode": "prefetch", **options})
    server.inject("assert scheduler.tree_cache.linker.load_mode == 'prefetch'")
    server.log = server.log.from_now()


@pytest.mark.parametrize(
    ("policy", "async_lookup", "server"),
    [
        ("timeout", False, "tp2"),
        ("timeout", True, "tp1"),
        ("wait_complete", True, "tp2"),
    ],
    indirect=["server"],
)
def test_prefetch_from_ssd_then_ram(server, policy, async_lookup):
    ((ids, on_device),) = stored_on_ssd(server)
    switch_to_prefetch(server, policy, async_lookup)
    assert_restored(server, server.generate(ids), on_device, "disk")
    server.flush()
    assert_restored(server, server.generate(ids), on_device, "host")
    store(server)  # a miss and a device hit
    assert [e["hit_hbm_tokens"] for e in server.log.events("CacheMatch")] == [0, 0, 0, HIT]
    wait_until(lambda: pinned_pages(server) == 0, "the last pin to go", timeout_s=20)


@pytest.mark.parametrize("async_lookup", [False, pytest.param(True, marks=pytest.mark.long)])
@on("lpm")
def test_best_effort_prefetch_uses_what_has_arrived(server, async_lookup):
    (hurried, expected), (queued, on_device) = stored_on_ssd(server, count=2)
    switch_to_prefetch(server, "best_effort", async_lookup)
    reply = server.generate(hurried)
    assert reply.output_ids == expected.output_ids
    assert server.log.wait("CacheMatch")[0]["hit_external_tokens"] == reply.external_tokens

    with ThreadPoolExecutor() as pool:
        blocker = {"input_ids": [5], "rid": "blocker"}
        blocker["sampling_params"] = {"max_new_tokens": 7000, "ignore_eos": True}
        pool.submit(server.post, "/generate", blocker)
        server.log.wait("CacheMatch", request_id="blocker")
        waiting = pool.submit(server.generate, queued, rid="queued")
        server.log.wait("CacheLoad", request_id="queued", count=2)
        server.post("/abort_request", {"rid": "blocker"})
        assert_restored(server, waiting.result(), on_device, "disk")
    wait_until(lambda: pinned_pages(server) == 0, "the last pin to go", timeout_s=20)


@on("tp2")
def test_detach_and_attach_leak_nothing(server):
    def resources():
        folders = (str(server.folders.host), str(server.folders.disk))
        return [
            (
                rank.num_fds(),
                rank.num_threads(),
                [m.path for m in rank.memory_maps() if m.path.startswith(folders)],
            )
            for rank in server.schedulers()
        ]

    ids, on_device = store(server)
    after_detach = []
    for _ in range(3):
        server.detach()
        reply = server.generate(ids)
        assert reply.cached_tokens == 0 and server.log.events(request_id=reply.rid) == []
        after_detach.append(resources())
        server.flush()
        server.attach()
        assert_restored(server, server.generate(ids), on_device, "host")
    assert after_detach[0] == after_detach[1] == after_detach[2]
    assert [mapped for _, _, mapped in after_detach[0]] == [[], []]


def test_failed_attach_is_an_error_response(tp2, folders):
    tp2.reopen(folders=folders)
    ids, on_device = store(tp2)
    tp2.detach()
    folders.remove()
    folders.host.touch()
    try:
        response = tp2.request("PUT", LINKER)
    finally:
        folders.host.unlink()
    assert response.status_code != 200 and str(folders.host) in response.text
    assert tp2.generate(ids).output_ids == on_device.output_ids


@pytest.mark.long
def test_each_dp_attention_replica_logs_for_itself(new_server):
    flags = ["--attn-dp-size", "2", "--chunked-prefill-size", "192"]
    server = new_server(models.mla(), flags, tp=2, page_size=None)
    (config,) = server.log.events("CacheConfig")
    assert config["page_size"] == 32  # The default divides each replica's chunk of 96 tokens.
    for writer, reader in ((0, 1), (1, 0)):
        ids = models.prompt(PROMPT)
        cold = server.generate(ids, dp_rank=writer)
        server.flush()
        reply = server.generate(ids, dp_rank=reader)
        assert (reply.external_tokens, reply.output_ids) == (HIT, cold.output_ids)
        (match,) = server.log.wait("CacheMatch", request_id=reply.rid)
        (load,) = server.log.wait("CacheLoad", request_id=reply.rid)
        assert match["hit_external_tokens"] == load["tokens"] == HIT
        for event in (match, load):
            assert (event["dp_rank"], event["attn_dp_rank"], event["tp_rank"]) == (
                0,
                reader,
                reader,
            )


def test_embedding_model_waits_for_its_load(new_server):
    """Its worker never asks the layer counter, so a late copy would be read too early."""
    late_loads = """
    import threading, time
    from ucm.integration.sglang import startup

    class Late:
        elapsed_ms, error = 0.0, None

        def __init__(self, start):
            self._thread = threading.Thread(target=lambda: time.sleep(0.5) or start().finish())
            self._thread.start()

        def wait_layer(self, layer):
            self._thread.join()

        def finish(self):
            return self._thread.join() or True

        verdict = done = finish

    def register():
        open_all = startup.open_all

        def delay(*args):
            opened = open_all(*args)
            load = opened.cache.copies.copier.load
            opened.cache.copies.copier.load = lambda *given: Late(lambda: load(*given))
            return opened

        startup.open_all = delay
    """
    server = new_server(flags=["--is-embedding"], plugins=[late_loads])

    def embed(ids, rid):
        response = server.post("/encode", {"input_ids": ids, "rid": rid})
        assert response.status_code == 200, response.text
        server.flush()
        return response.json()["embedding"]

    ids = models.prompt(PROMPT)
    cold, other = embed(ids, "cold"), embed(models.prompt(PROMPT), "overwrites-the-pool")
    restored = embed(ids, "restored")
    assert server.log.wait("CacheLoad", request_id="restored")[0]["tokens"] == HIT
    assert restored == pytest.approx(cold, abs=1e-3) and restored != pytest.approx(other, abs=1e-3)
