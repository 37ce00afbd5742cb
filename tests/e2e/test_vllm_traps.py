"""The ways in which a connector can hang vLLM, stop it, or change an answer."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from tests.support import faults, models
from tests.support.hits import (
    HIT,
    PROMPT,
    assert_restored,
    metric,
    pinned_pages,
    store,
    stored_on_ssd,
)
from tests.support.logs import wait_until
from tests.support.restores import assert_same_answer, displace
from tests.support.shared_servers import on
from tests.support.vllm_server import SLOW_OFFLOADS

# On the last rank, each load leaves wrong values in all its blocks. With FAILS, it says so.
SPOIL_LOADS = """
from ucm.cache.loads import Loads

def spoil(loads, requests, start=Loads.start):
    batch = start(loads, requests)
    batch.copy.finish()
    for _, move in requests[0].moves:
        for buffer in move.layout.buffers:
            buffer.view[move.indices] = 0x3F
    requests[0].failure = "copy_error" if FAILS else ""
    return batch

if worker.rank == worker.parallel_config.world_size - 1:
    patch(Loads, "start", spoil)
"""

# While the file named by GATE exists, calls of the method return BLOCKED.
GATE_METHOD = """
import os, pkgutil

owner = pkgutil.resolve_name(OWNER)

def gated(*args, original=getattr(owner, METHOD), **named):
    return BLOCKED if os.path.exists(GATE) else original(*args, **named)

patch(owner, METHOD, gated)
"""


@pytest.fixture
def gate(tmp_path):
    (tmp_path / "gate").touch()
    return tmp_path / "gate"


@contextlib.contextmanager
def aborted_at_exit(server, ids, rid, still_waiting=0, **fields):
    """vLLM aborts a request whose client hangs up."""
    body = {"prompt": ids, "request_id": rid, "stream": True, "ignore_eos": True, **fields}
    with requests.Session() as session:
        session.trust_env = False
        with session.post(server.url + "/v1/completions", json=body, stream=True, timeout=60):
            yield f"cmpl-{rid}-0"
    wait_until(lambda: metric(server, "vllm:num_requests_waiting") == still_waiting, "abort")


@on("vllm_tp2", "vllm_sync", "vllm_window")
def test_a_failed_load_is_recomputed_once_and_spoils_nothing(server):
    ids, on_device = store(server)
    server.inject_in_workers(SPOIL_LOADS, FAILS=True)
    longer = ids + models.prompt(50)
    reply = server.generate(longer)
    assert (reply.cached_tokens, reply.external_tokens) == (0, 0)
    assert reply.output_ids == server.generate(longer, cache_salt="recompute").output_ids
    server.log.wait("CacheLoad", kind="load_failed", request_id=reply.rid)
    assert len(server.log.events("CacheLoad", request_id=reply.rid)) == server.tp
    assert server.generate(ids).output_ids == on_device.output_ids

    server.reset()
    assert_same_answer(server, server.generate(longer), reply, host_tokens=240)


@on("vllm_tp2", "vllm_window", "vllm_mamba", "vllm_mla")
def test_spoiled_bytes_change_the_output(server):
    """The control for every comparison of answers."""
    ids, on_device = store(server)
    server.inject_in_workers(SPOIL_LOADS, FAILS=False)
    spoiled = server.generate(ids)
    assert spoiled.external_tokens == HIT
    assert spoiled.logprobs != pytest.approx(on_device.logprobs, abs=1e-2)


@on("vllm_tp2")
def test_the_audit_turns_a_wrong_copy_into_a_recomputation(server):
    spoil_copy = """
    copier = connector.ucm_worker.cache.copies.copier

    def spoil(moves, fence, load=copier.load):
        started = load(moves, fence)
        started.finish()
        moves[0].layout.buffers[1].view[moves[0].indices[3], 0, 0, 0] ^= worker.rank
        return started

    patch(copier, "load", spoil)
    """
    server.reopen(UCM_AUDIT_RATE=1)
    ids, on_device = store(server)
    server.inject_in_workers(spoil_copy)
    reply = server.generate(ids)
    assert (reply.cached_tokens, reply.output_ids) == (0, on_device.output_ids)
    (mismatch,) = server.log.wait("CacheAudit")
    server.log.wait("CacheLoad", kind="load_failed", reason="audit_mismatch")
    assert (mismatch["tp_rank"], mismatch["wrong_pages"]) == (1, 1)


@on("vllm_tp1", "vllm_sync")
def test_a_prompt_of_whole_pages_keeps_one_to_compute(server):
    ids, on_device = store(server, HIT)
    assert_restored(server, server.generate(ids), on_device, "host", HIT - 16)


@on("vllm_tp2", long=["vllm_sync"])
def test_a_request_aborted_in_mid_load_frees_its_blocks_and_pins(server, gate):
    ids, on_device = store(server)
    never_ends = {"OWNER": "ucm.integration.vllm.worker:Worker", "METHOD": "ended_loads"}
    server.inject_in_workers(GATE_METHOD, GATE=gate, BLOCKED={}, **never_ends)
    with aborted_at_exit(server, ids, "gone") as rid:
        server.log.wait("CacheMatch", request_id=rid)
        assert len(server.generate(models.prompt(40)).output_ids) == 8
    assert pinned_pages(server) >= HIT // 16
    gate.unlink()
    server.flush()
    wait_until(lambda: pinned_pages(server) == 0, "the last pin to go")
    assert_restored(server, server.generate(ids), on_device, "host")


@on("vllm_tp1")
def test_a_held_request_blocks_nobody_and_an_abort_leaves_no_pin(server, gate):
    (held_ids, on_device), (aborted_ids, _) = stored_on_ssd(server, count=2)
    never_ends = {"OWNER": "ucm.store:Staging", "METHOD": "done"}
    server.inject(GATE_METHOD, GATE=gate, BLOCKED=False, **never_ends)
    with ThreadPoolExecutor() as pool:
        held = pool.submit(server.generate, held_ids)
        with aborted_at_exit(server, aborted_ids, "gone", still_waiting=1) as rid:
            wait_until(lambda: metric(server, "vllm:num_requests_waiting") == 2, "both to wait")
            assert len(server.generate(models.prompt(10)).output_ids) == 8
            assert not held.done()
        gate.unlink()  # Nothing else wakes the idle scheduler.
        assert_restored(server, held.result(), on_device, "disk")
    assert server.log.events(request_id=rid) == []


@on("vllm_tp1")
def test_nothing_is_staged_for_a_request_that_wants_prompt_logprobs(server):
    [(ids, on_device)] = stored_on_ssd(server)
    reply = server.generate(ids, prompt_logprobs=0, kv_transfer_params={"ucm": {"store": False}})
    assert (reply.cached_tokens, reply.output_ids) == (0, on_device.output_ids)
    server.flush()
    assert_restored(server, server.generate(ids), on_device, "disk")


@on("vllm_tp1", "vllm_sync", "vllm_window")
@pytest.mark.parametrize(("new_tokens", "restored"), [(8, 192), (9, 208), (10, 208)])
def test_a_page_is_stored_only_once_its_last_token_is_computed(server, new_tokens, restored):
    """The last token that a request samples is never fed to the model."""
    ids = models.prompt(PROMPT)
    turn = ids + server.generate(ids, new_tokens).output_ids + models.prompt(20)
    displace(server)
    reply = server.generate(turn)
    assert_same_answer(server, reply, server.generate(turn, cache_salt="x"), host_tokens=restored)


@on("vllm_tp1", long=["vllm_sync", "vllm_window"])
def test_preempted_requests_get_their_answers_while_offloads_lag(server):
    shrink_pool = """
    pool = engine.scheduler.kv_cache_manager.block_pool
    patch(pool, "get_num_free_blocks", lambda free=pool.get_num_free_blocks: free() - HIDDEN)
    patch(pool, "num_gpu_blocks", pool.num_gpu_blocks - HIDDEN)
    """
    prompts = [models.prompt(PROMPT) for _ in range(4)]
    expected = server.generate_many(prompts, 60, cache_salt="with room")
    server.inject_in_workers(SLOW_OFFLOADS)
    server.inject(shrink_pool, HIDDEN=512 - 58)
    before = metric(server, "vllm:num_preemptions_total")
    for _ in range(2):
        replies = server.generate_many(prompts, 60)
        assert [r.output_ids for r in replies] == [r.output_ids for r in expected]
        server.flush()
    assert metric(server, "vllm:num_preemptions_total") > before
    assert server.log.events("CacheRematch")
    assert len(server.log.events("CacheMatch")) == 12


@on("vllm_tp2")
def test_a_reset_is_not_refused_for_an_offload(server):
    server.inject_in_workers(SLOW_OFFLOADS)
    ids = models.prompt(PROMPT)
    server.generate(ids, 1)
    assert server.post("/reset_prefix_cache").json()["success"]
    assert server.generate(ids).external_tokens == HIT


@on("vllm_tp2", long=["vllm_sync", "vllm_mamba"])
@pytest.mark.parametrize(
    "calls",
    [
        ["/reset_prefix_cache?reset_running_requests=true"],
        ["/pause?mode=keep", "/resume"],
        ["/sleep?mode=keep", "/wake_up"],
    ],
    ids=["reset", "pause", "sleep"],
)
def test_a_control_call_works_while_one_request_loads_and_one_decodes(server, gate, calls):
    """The load is not reported until ucm waits for it, or until the pause has begun."""
    open_gate = """
    import pathlib

    def opening(original):
        return lambda *args: pathlib.Path(GATE).unlink(missing_ok=True) or original(*args)

    for name in ("reset_prefix_cache", "set_pause_state"):
        patch(engine.scheduler, name, opening(getattr(engine.scheduler, name)))
    """
    ids, on_device = store(server)
    never_ends = {"OWNER": "ucm.integration.vllm.worker:Worker", "METHOD": "ended_loads"}
    server.inject_in_workers(GATE_METHOD, GATE=gate, BLOCKED={}, **never_ends)
    server.inject(open_gate, GATE=gate)
    with ThreadPoolExecutor() as pool:
        loading = pool.submit(server.generate, ids, rid="loads")
        server.log.wait("CacheMatch", request_id="cmpl-loads-0")
        with aborted_at_exit(server, models.prompt(20), "decodes", max_tokens=4000) as rid:
            server.log.wait("CacheMatch", request_id=rid)
            assert [server.post(path).status_code for path in calls] == [200] * len(calls)
            assert_same_answer(server, loading.result(), on_device, host_tokens=HIT)


@on("vllm_tp1")
def test_pause_sleep_and_an_external_reset_leave_the_store_alone(server):
    ids, on_device = store(server)
    for calls in (
        ["/pause?clear_cache=true", "/resume"],
        ["/sleep?level=1", "/wake_up"],
        ["/reset_prefix_cache?reset_external=true"],
    ):
        assert all(server.post(path).ok for path in calls)
        assert_restored(server, server.generate(ids), on_device, "host")


@on("vllm_tp1", long=["vllm_tp2"])
def test_no_exception_of_the_store_reaches_a_request(server):
    raises = """
    import ucm.store
    from ucm.cache.context import Shelves

    def fail(*_, **__):
        raise RuntimeError("injected into " + PATH)

    owner, name = PATH.split(".")
    patch(getattr(ucm.store, owner), name, fail)
    if PATH == "Store.fetch":  # Otherwise none would begin.
        patch(Shelves, "may_read", lambda *_: True)
    """
    server.log.expect_errors("load_failed")
    in_scheduler = ["Store.fetch", "Store.lookup", "Shelf.locate", "Hit.mark_used"]
    in_workers = ["Store.lookup", "Shelf.reserve", "Reservation.commit"]
    for inject, paths in ((server.inject, in_scheduler), (server.inject_in_workers, in_workers)):
        for path in paths:
            server.log = server.log.from_now()
            inject(raises, PATH=path)
            ids, on_device = store(server)
            assert server.generate(ids).output_ids == on_device.output_ids
            server.log.wait_text(f"injected into {path}")
            server.reset()
    ids, on_device = store(server)
    assert_restored(server, server.generate(ids), on_device, "host")


@on("vllm_tp2")
def test_logs_metrics_and_replies_agree(server):
    """Cold, device, partial, RAM and SSD hits, as ucm and vLLM each count them."""
    counters = {
        "requests": ("ucm:requests_total", {}),
        "hbm": ("ucm:hit_hbm_tokens_total", {}),
        "external": ("ucm:hit_external_tokens_total", {}),
        "host": ("ucm:load_tokens_total", {"tier": "host"}),
        "disk": ("ucm:load_tokens_total", {"tier": "disk"}),
        "loads": ("ucm:load_seconds_count", {"tp_rank": 1}),
        "bytes": ("ucm:load_bytes_total", {}),
        "by vllm": ("vllm:external_prefix_cache_hits_total", {}),
    }

    def read():
        return {key: metric(server, name, **labels) for key, (name, labels) in counters.items()}

    [(ids, _)] = stored_on_ssd(server)
    before, server.log = read(), server.log.from_now()
    replies = [server.generate(each) for each in (models.prompt(PROMPT), ids, ids)]
    server.flush()
    replies += [server.generate(each) for each in (ids[:100], ids)]
    hits = [(0, 0), (0, HIT), (HIT, 0), (0, 96), (96, 96)]
    assert [(reply.device_tokens, reply.external_tokens) for reply in replies] == hits
    assert [reply.cached_tokens for reply in replies] == list(map(sum, hits))
    matches = server.log.wait("CacheMatch", count=5)
    assert [(e["hit_hbm_tokens"], e["hit_external_tokens"]) for e in matches] == hits
    loaded_bytes = sum(e["bytes"] for e in server.log.wait("CacheLoad", count=6))
    expected = [5, HIT + 96, 2 * HIT, HIT, HIT, 3, loaded_bytes, 2 * HIT]
    assert [value - before[key] for key, value in read().items()] == expected
    assert metric(server, "ucm:tier_capacity_bytes", tier="disk") == 256 << 20


@on("vllm_tp1")
def test_a_read_that_is_slower_than_recomputing_is_given_up(server):
    server.reopen(UCM_STAGE_TIMEOUT_MS="auto", UCM_STALL_TIMEOUT_MS=600_000)
    [(ids, on_device)] = stored_on_ssd(server)
    with faults.injected(server.folders.disk, "stalled"):
        reply = server.generate(ids)
    assert (reply.cached_tokens, reply.output_ids) == (0, on_device.output_ids)
    (match,) = server.log.wait("CacheMatch", request_id=reply.rid)
    assert match["miss"] in ("slower", "timeout")

    server.flush()
    (load,) = server.log.wait("CacheLoad", request_id=server.generate(ids).rid)
    assert load["saved_ms"] > 0
    misses = [event["miss"] for event in server.log.events("CacheMatch")]
    assert (misses[0], misses[-1]) == ("new", "complete")
