"""Prefixes come back from RAM and SSD with the same output, on every layout and engine."""

import pytest

from tests.support import models
from tests.support.hits import HIT, PROMPT, assert_restored, store
from tests.support.server import OLD_SGLANG
from tests.support.shared_servers import on
from tests.support.steering import HELD_OFFLOADS

LPM = ["--schedule-policy", "lpm"]

on_every_layout = on("tp1", "tp2", "old_tp1", "vllm_tp1", "vllm_tp2", "vllm_sync")


@on_every_layout
def test_hit_after_flush(server):
    ids, on_device = store(server)
    assert_restored(server, server.generate(ids), on_device, "host")


@on_every_layout
def test_partial_prefix(server):
    ids, _ = store(server)
    branch = ids[:100] + models.prompt(60)
    restored = server.generate(branch)
    on_device = server.generate(branch, cache_salt="recompute")
    assert on_device.cached_tokens == 0
    assert_restored(server, restored, on_device, "host", tokens=96)


@on_every_layout
def test_device_hit_continues_in_the_store(server):
    ids, on_device = store(server)
    server.generate(ids[:70], 1)
    assert_restored(server, server.generate(ids), on_device, "host", HIT - 64, device_tokens=64)


@on_every_layout
def test_chunked_prefill_is_stored_and_continued(server):
    ids, _ = store(server, 1300)
    longer = ids + models.prompt(1100)
    restored = server.generate(longer)
    assert_restored(server, restored, server.generate(longer, cache_salt="recompute"), "host", 1296)


@on_every_layout
def test_generated_tokens_are_stored(server):
    ids = models.prompt(PROMPT)
    turn = ids + server.generate(ids, 40).output_ids + models.prompt(5)
    server.flush()
    assert server.generate(turn).external_tokens == 224


@on_every_layout
def test_concurrent_requests_with_the_overlap_scheduler(server):
    if server.engine.name == "sglang":
        assert server.get("/server_info").json()["disable_overlap_schedule"] is False
    stored = [models.prompt(100 + 37 * n) for n in range(8)]
    expected = server.generate_many(stored)
    server.flush()
    replies = server.generate_many([*stored, *(models.prompt(90) for _ in range(4))])
    for ids, reply, cold in zip(stored, replies, expected, strict=False):
        assert_restored(server, reply, cold, "host", (len(ids) - 1) // 16 * 16)
    assert [reply.cached_tokens for reply in replies[8:]] == [0] * 4


def test_flush_right_after_a_request_is_not_refused_for_its_offload(new_server, tmp_path):
    env = {"_UCM_HOLD": tmp_path / "hold"}
    server = new_server(flags=["--disable-overlap-schedule"], plugins=[HELD_OFFLOADS], env=env)
    env["_UCM_HOLD"].touch()
    ids = models.prompt(PROMPT)
    server.generate(ids, 1)
    server.get("/server_info")  # In the step right after a batch, SGLang itself refuses a flush.
    assert server.post("/flush_cache").status_code == 200
    assert "A HELD OFFLOAD WAS DRAINED" in server.log.text
    assert server.generate(ids).external_tokens == HIT


def test_one_replica_hits_what_the_other_stored(dp2):
    for writer, reader in ((0, 1), (1, 0)):
        ids = models.prompt(PROMPT)
        cold = dp2.generate(ids, dp_rank=writer)
        dp2.flush()
        assert_restored(dp2, dp2.generate(ids, dp_rank=reader), cold, "host", dp_rank=reader)
        assert [e["dp_rank"] for e in dp2.log.events("CacheMatch", request_id=cold.rid)] == [writer]


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ({}, []),
        pytest.param({"tp": 2}, LPM, marks=pytest.mark.long),
        pytest.param({"tp": 2, "version": OLD_SGLANG}, LPM, marks=pytest.mark.long),
    ],
    ids=["tp1", "tp2-lpm", "old-tp2-lpm"],
)
def test_hit_after_restart_from_ram_then_from_ssd_alone(new_server, folders, options, flags):
    server = new_server(flags=flags, folders=folders, **options)
    stored = [store(server) for _ in range(3)]
    assert server.stop() == 0
    for tier in ("host", "disk"):
        if tier == "disk":
            folders.lose_host_tier()
        server.start()
        replies = server.generate_many([ids for ids, _ in stored])
        for reply, (_, on_device) in zip(replies, stored, strict=True):
            assert_restored(server, reply, on_device, tier)
        server.kill()


def test_spoiled_bytes_change_the_output(tp1):
    """The control for every comparison above."""
    spoil_restored_bytes = """
    from sglang.srt.mem_cache.unified_cache.unified_cache_linker import UnifiedCacheLinkerWrapper

    start = UnifiedCacheLinkerWrapper.start_layer_wise_loading

    def spoil(wrapper):
        index = start(wrapper)
        wrapper.layer_done_counter.set_consumer(index)
        pool = wrapper.cache.token_to_kv_pool_allocator.get_kvcache()
        for slots in wrapper.private_load_indices.values():
            for layer in range(pool.layer_num):
                pool.get_value_buffer(layer)[slots] *= -1
        return index

    patch(UnifiedCacheLinkerWrapper, "start_layer_wise_loading", spoil)
    """
    tp1.inject(spoil_restored_bytes)
    ids, on_device = store(tp1)
    spoiled = tp1.generate(ids)
    assert spoiled.external_tokens == HIT
    assert spoiled.output_ids != on_device.output_ids
