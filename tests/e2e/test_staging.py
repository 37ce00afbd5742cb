"""Requests that wait for the SSD: who waits, for how long, and what is left behind."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import models
from tests.support.hits import (
    HIT,
    PROMPT,
    assert_restored,
    pinned_pages,
    store,
    stored_on_ssd,
)
from tests.support.logs import wait_until
from tests.support.server import OLD_SGLANG
from tests.support.shared_servers import on

# The last rank's reads do not end while the file named by STALL exists.
STALL_LAST_RANK = """
import os
from sglang.srt.runtime_context import get_parallel
from ucm.store import Store

class Stalled:
    def __init__(self, staging):
        self._staging = staging

    def done(self):
        return not os.path.exists(STALL) and self._staging.done()

    def __getattr__(self, name):
        return getattr(self._staging, name)

def stall(store, query, *args, fetch=Store.fetch, **options):
    staging = fetch(store, query, *args, **options)
    parallel = get_parallel()
    if parallel.tp_rank < parallel.tp_size - 1 or len(query.keys) < 12:
        return staging
    print("STALLED", flush=True)
    return Stalled(staging)

patch(Store, "fetch", stall)
"""


@pytest.fixture
def stall(tmp_path):
    (tmp_path / "stall").touch()
    return tmp_path / "stall"


@on("tp1", "tp2")
def test_a_held_request_blocks_nobody_and_an_abort_leaves_no_pin(server, stall):
    (held_ids, on_device), (aborted_ids, _) = stored_on_ssd(server, count=2)
    server.inject(STALL_LAST_RANK, STALL=stall)
    server.log = server.log.from_now()
    with ThreadPoolExecutor() as pool:
        held = pool.submit(server.generate, held_ids)
        aborted = pool.submit(server.post, "/generate", {"input_ids": aborted_ids, "rid": "gone"})
        wait_until(lambda: server.log.text.count("STALLED") == 2, "two stagings")
        assert len(server.generate(models.prompt(100), 20).output_ids) == 20
        assert pinned_pages(server) > 0
        server.post("/abort_request", {"rid": "gone"})
        aborted.result()
        assert not held.done() and len(server.log.events("CacheMatch")) == 1
        stall.unlink()  # nothing else wakes the idle scheduler
        assert_restored(server, held.result(), on_device, "disk")
    assert server.log.events(request_id="gone") == []
    wait_until(lambda: pinned_pages(server) == 0, "the last pin to go", timeout_s=20)


@on("lpm")
def test_lpm_ranks_a_request_by_what_was_staged(server):
    ((ids, on_device),) = stored_on_ssd(server, tokens=400)
    short, _ = store(server, 100)
    with ThreadPoolExecutor() as pool:
        blocker = {"input_ids": [5], "rid": "blocker"}
        blocker["sampling_params"] = {"max_new_tokens": 7000, "ignore_eos": True}
        pool.submit(server.post, "/generate", blocker)
        server.log.wait("CacheMatch", request_id="blocker")
        from_ram = pool.submit(server.generate, short)
        wait_until(lambda: waiting(server) == 1, "the shorter hit to queue")
        from_ssd = pool.submit(server.generate, ids)
        wait_until(lambda: waiting(server) == 2 and pinned_pages(server) >= 24, "staging")
        server.post("/abort_request", {"rid": "blocker"})
        assert_restored(server, from_ssd.result(), on_device, "disk", 384)
    order = [event["request_id"] for event in server.log.events("CacheMatch")]
    assert order[-2:] == [from_ssd.result().rid, from_ram.result().rid]


def waiting(server):
    return server.get("/v1/loads").json()["loads"][0]["num_waiting_reqs"]


def test_past_the_deadline_the_prefix_is_recomputed(tp2):
    tp2.reopen(UCM_STAGE_TIMEOUT_MS=0)
    assert_recomputed_past_the_deadline(tp2)


@pytest.mark.long
def test_the_old_version_waits_no_longer_than_the_deadline(new_server):
    server = new_server(tp=2, version=OLD_SGLANG, env={"UCM_STAGE_TIMEOUT_MS": 0})
    assert_recomputed_past_the_deadline(server)


def assert_recomputed_past_the_deadline(server):
    ((ids, on_device),) = stored_on_ssd(server, tokens=2000)
    server.log = server.log.from_now()
    reply = server.generate(ids)
    assert reply.output_ids == on_device.output_ids
    assert reply.external_tokens < 1984
    assert server.log.wait("CacheMatch")[0]["hit_external_tokens"] == reply.external_tokens
    shortened = server.log.wait("CacheStage", request_id=reply.rid, level="W")[0]
    assert shortened["reason"] == "timeout"
    assert shortened["staged_tokens"] < shortened["wanted_tokens"] == 1984


@on("priority")
def test_a_queue_larger_than_the_host_tier_hits_in_full(server):
    """The waiting requests want four times the host tier, and each gets its whole prefix."""
    prompts = [models.prompt(PROMPT * 4) for _ in range(16)]
    expected = server.generate_many(prompts, 2)
    host_size = 4 * 50 * server.whole_log.events("CacheConfig")[0]["page_bytes"]
    server.reopen(lose_host_tier=True, UCM_HOST_SIZE=host_size, UCM_STAGE_TIMEOUT_MS=60_000)
    for reply, cold in zip(server.generate_many(prompts, 2), expected, strict=True):
        assert (reply.external_tokens, reply.output_ids) == (784, cold.output_ids)
        assert reply.logprobs == pytest.approx(cold.logprobs, abs=1e-3)
        # A prefix that first found too little room is staged again, and its start is then in RAM.
        (load,) = server.log.wait("CacheLoad", request_id=reply.rid)
        assert load["disk_tokens"] > 0 and load["host_tokens"] + load["disk_tokens"] == 784


@on("tp2")
def test_ranks_with_different_hits_agree_on_the_shorter(server):
    forgetful_rank = """
    from sglang.srt.runtime_context import get_parallel
    from ucm.store import Store

    def forget(store, keys, needs, lookup=Store.lookup):
        return lookup(store, keys[:5] if get_parallel().tp_rank else keys, needs)

    patch(Store, "lookup", forget)
    """
    server.inject(forgetful_rank)
    ids, on_device = store(server)
    reply = server.generate(ids)
    assert_restored(server, reply, on_device, "host", 80)
    own_views = server.log.events("LookUp", request_id=reply.rid)
    first_views = {event["tp_rank"]: event["hit_external_pages"] for event in reversed(own_views)}
    assert first_views == {0: HIT // 16, 1: 5}
    wait_until(lambda: pinned_pages(server) == 0, "the last pin to go", timeout_s=20)
