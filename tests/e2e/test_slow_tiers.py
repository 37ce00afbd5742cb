"""With `UCM_STAGE_TIMEOUT_MS=auto`, a server waits for a tier only while that beats recomputing."""

import pytest

from tests.support import faults
from tests.support.commands import Host
from tests.support.hits import HIT, leave_on_ssd_only, metric, stored_on_ssd
from tests.support.logs import wait_until
from tests.support.server import OLD_SGLANG
from tests.support.shared_servers import on

AUTO = {"UCM_STAGE_TIMEOUT_MS": "auto", "UCM_STALL_TIMEOUT_MS": 600_000}
# A tiny model's prefill takes no longer than a busy machine's hiccups, so it is made to.
TOKEN_S = 0.001
SLOW_PREFILL = """
import time

def forward(batch, *args, time=time, forward=scheduler.tp_worker.forward_batch_generation,
            token_s=TOKEN_S, **kwargs):
    if batch is not None and batch.forward_mode.is_extend():
        time.sleep(batch.extend_num_tokens * token_s)
    return forward(batch, *args, **kwargs)

patch(scheduler.tp_worker, "forward_batch_generation", forward)
"""


def miss_of(server, reply):
    return server.log.wait("CacheMatch", request_id=reply.rid)[0]["miss"]


def check_that_a_stalled_ssd_is_left_and_used_again(server, requests, miss):
    """Only the last rank's SSD stalls, so the others must take its word."""
    server.inject(SLOW_PREFILL, TOKEN_S=TOKEN_S)
    stored = stored_on_ssd(server, requests)
    misses = []
    with faults.injected(server.folders.disk, "stalled", server.schedulers()[-1].pid):
        for ids, on_device in stored:
            reply = server.generate(ids)
            assert (reply.output_ids, reply.external_tokens) == (on_device.output_ids, 0)
            misses.append(miss_of(server, reply))
    assert misses == [miss] * requests
    assert server.log.events("CacheStage", reason="slower")

    ids, on_device = stored[-1]

    def hit():
        server.flush()
        leave_on_ssd_only(server)
        reply = server.generate(ids)
        assert reply.output_ids == on_device.output_ids
        return reply.external_tokens == HIT and reply

    reply = wait_until(hit, "a hit from the SSD")
    assert miss_of(server, reply) == "complete"
    return server.log.wait("CacheLoad", request_id=reply.rid, tp_rank=0)[0]


@on("tp2", long=["tp1"])
def test_a_stalled_ssd_is_left_and_used_again(server):
    server.reopen(**AUTO)
    saved_s = metric(server, "ucm:saved_seconds_total")
    slower = metric(server, "ucm:misses_total", reason="slower")
    load = check_that_a_stalled_ssd_is_left_and_used_again(server, 3, "slower")
    assert load["saved_ms"] >= HIT * TOKEN_S * 1000 / 2
    assert metric(server, "ucm:misses_total", reason="slower") >= slower + 2
    wait_until(lambda: metric(server, "ucm:saved_seconds_total") > saved_s, "the saved time")
    wait_until(lambda: metric(server, "ucm:load_tokens_per_second", tier="disk"), "the SSD's rate")
    assert 0 < metric(server, "ucm:prefill_tokens_per_second", tp_rank=0) <= 2 / TOKEN_S

    host = Host(server.folders.host, server.folders.disk)
    assert "Prefill" in host.run("status").stdout
    wait_until(lambda: len(host.json("status")["speeds"]) == 1, "killed servers' notes to lapse")
    wait_until(lambda: host.json("status")["speeds"][0]["load_tokens_per_s"]["disk"], "the note")
    [speeds] = host.json("status")["speeds"]
    assert 0 < speeds["prefill_tokens_per_s"] <= 2 / TOKEN_S
    assert speeds["load_tokens_per_s"]["disk"] > 0 and speeds["load_tokens_per_s"]["remote"] is None


@pytest.mark.long
def test_the_old_sglang_leaves_a_stalled_ssd_too(new_server, folders):
    env = AUTO | faults.environment(folders.disk)
    flags = ["--disable-overlap-schedule"]
    server = new_server(flags=flags, tp=2, version=OLD_SGLANG, folders=folders, env=env)
    check_that_a_stalled_ssd_is_left_and_used_again(server, 4, "tier_error")
