"""What real servers log and export, and that it agrees with what they answer."""

import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import models
from tests.support.hits import HIT, PROMPT, assert_restored, leave_on_ssd_only, metric, store
from tests.support.logs import unescape, wait_until
from tests.support.shared_servers import on
from tests.support.stores import SECRET
from ucm.store import PageFormat, Store, StoreOptions
from ucm.telemetry.metrics import METRICS, PREFIX

RANKS = r" dp_rank=0 attn_dp_rank=0 tp_rank=[01]"
MS = r"\d+\.\d{3}"


def test_the_lines_of_a_hit_at_tp2(tp2):
    ids, _ = store(tp2)
    tp2.generate(ids, rid="hit")
    tp2.log.wait("CacheLoad", request_id="hit", count=2)
    page_bytes = 16 * 4 * 2 * 2 * tp2.model.config["hidden_size"] // 8
    page_bytes *= 4 if models.DEVICE == "cpu" else 2
    expected = {
        rf"\[LookUp\] request_id=hit remaining_query_pages=12 hit_external_pages=12 page_size=16 "
        rf"lookup_ms={MS}": "DD",
        r"\[CacheMatch\] request_id=hit total_tokens=200 hit_hbm_tokens=0 "
        r"hit_external_tokens=192": "I",
        r"\[Load\] request_id=hit pools=kv": "DD",
        r"\[CacheLoad\] load_completed request_id=hit success=True tokens=192 host_tokens=192 "
        rf"disk_tokens=0 remote_tokens=0 bytes={12 * page_bytes} stage_ms={MS} load_ms={MS}": "II",
    }
    events = tp2.log.events(request_id="hit")
    assert len(events) == 7
    for pattern, levels in expected.items():
        found = [e.level for e in events if re.fullmatch(pattern + RANKS + "( .*)?", e.message)]
        assert "".join(found) == levels, pattern
    said = [event.message.partition("Traceback")[0] for event in tp2.whole_log.events()]
    assert not [message for message in said if "None" in message]


@on("tp1", "old_tp1")
def test_misses_device_hits_and_reused_ids_log_once_each(server):
    ids = models.prompt(1300)  # three chunks
    server.generate(ids, rid="again")
    server.generate(ids, rid="again")
    assert server.get("/health_generate").status_code == 200
    hits = [
        (e["hit_hbm_tokens"], e["hit_external_tokens"]) for e in server.log.events("CacheMatch")
    ]
    assert hits == [(0, 0), (1296, 0)]
    assert "HEALTH_CHECK" not in " ".join(e.message for e in server.log.events())


def test_a_hostile_id_stays_one_field_of_one_line(tp1):
    rid = "a b\n[CacheMatch] hit_external_tokens=9 \x1b[31m%s é"
    tp1.generate(models.prompt(40), rid=rid)
    (match,) = tp1.log.wait("CacheMatch")
    assert (unescape(match["request_id"]), match["hit_external_tokens"]) == (rid, 0)


@pytest.mark.first
@on("tp2", "dp2")
def test_config_is_logged_once_with_the_values_in_effect(server):
    (config,) = server.whole_log.events("CacheConfig", level="I")
    (active, *_) = server.whole_log.events("CacheIdentity", kind="active")
    assert config["namespace"] == active["namespace"]
    assert (config["host_size"], config["disk_size"]) == (128 << 20, 256 << 20)
    assert 0 < config["host_percent"] < 100 and 0 < config["disk_percent"] < 100
    assert config["copy_path"] == ("native" if models.DEVICE == "cpu" else "cuda")
    assert (config["remote_url"], config["stage_timeout_ms"]) == ("off", 60_000)
    assert not [e for e in server.whole_log.events(level="W") if "device pool" in e.message]


def test_config_shows_the_cap_of_a_running_neighbour(tp1, folders):
    with Store(StoreOptions(folders.host, 8 << 20), [PageFormat("neighbour", 64 << 10)]):
        tp1.reopen(folders=folders, UCM_HOST_SIZE="64MiB", UCM_DISK_SIZE=0)
        (config,) = tp1.log.events("CacheConfig")
        assert config["host_size"] == 8 << 20
        assert (config["disk_path"], config["disk_size"]) == ("off", 0)
        too_small = r"host tier holds (\d+) tokens, fewer than the device pool's 8192"
        warning = tp1.log.wait_text(too_small)
        assert 0.5 < int(warning[1]) / ((8 << 20) / config["page_bytes"] * 16) <= 1
        ids, on_device = store(tp1)
        assert_restored(tp1, tp1.generate(ids), on_device, "host")


RETRACT_OFTEN = """
from sglang.srt.managers import scheduler as module

patch(module, "TEST_RETRACT", True)
patch(module, "TEST_RETRACT_INTERVAL", 7)
"""


@pytest.mark.first
@on("tp2")
def test_logs_metrics_and_replies_agree_at_tp2(server):
    """Cold, device, partial, RAM, SSD, retracted and aborted requests: none is counted twice."""
    on_ssd = models.prompt(PROMPT)
    replies = [server.generate(on_ssd, 1)]
    server.inject(RETRACT_OFTEN)
    leave_on_ssd_only(server)
    prompts = [models.prompt(PROMPT) for _ in range(4)]
    replies += server.generate_many(prompts, 1)
    replies.append(server.generate(prompts[0], 1))
    server.flush()
    replies.append(server.generate(on_ssd, 1))
    replies.append(server.generate(prompts[0][:100] + models.prompt(50), 1))
    replies += (retracted := server.generate_many(prompts, 30))
    with ThreadPoolExecutor() as pool:
        endless = {"max_new_tokens": 7000, "ignore_eos": True}
        body = {"input_ids": models.prompt(40), "rid": "aborted", "sampling_params": endless}
        pool.submit(server.post, "/generate", body)
        server.log.wait("CacheMatch", request_id="aborted")
        server.post("/abort_request", {"rid": "aborted"})
    server.flush()

    for reply in replies:
        (match,) = server.log.events("CacheMatch", request_id=reply.rid)
        assert match["hit_hbm_tokens"] == reply.device_tokens
        assert match["hit_external_tokens"] == reply.external_tokens
    assert sum(reply.meta["num_retractions"] for reply in retracted) > 0
    for reply in retracted:
        rematches = server.log.events("CacheRematch", request_id=reply.rid, level="D", tp_rank=0)
        assert len(rematches) >= reply.meta["num_retractions"]
        assert all(e["sequence_tokens"] >= e["total_tokens"] == PROMPT for e in rematches)
    assert any(e["sequence_tokens"] > PROMPT for e in server.log.events("CacheRematch"))

    matches = server.log.events("CacheMatch")
    assert metric(server, "ucm:requests_total") == len(matches) == len(replies) + 1
    assert metric(server, "ucm:prompt_tokens_total") == sum(e["total_tokens"] for e in matches)
    for field in ("hit_hbm_tokens", "hit_external_tokens"):
        assert metric(server, f"ucm:{field}_total") == sum(e[field] for e in matches) > 0
    first_rank = server.log.events("CacheLoad", tp_rank=0)
    for tier in ("host", "disk"):
        logged = sum(e[f"{tier}_tokens"] for e in first_rank)
        assert metric(server, "ucm:load_tokens_total", tier=tier) == logged > 0
    for rank in (0, 1):
        loads = server.log.events("CacheLoad", tp_rank=rank)
        assert metric(server, "ucm:load_bytes_total", tp_rank=rank) == sum(
            e["bytes"] for e in loads
        )
        assert metric(server, "ucm:load_seconds_count", tp_rank=rank) == len(loads)
        for step in ("load", "stage"):
            logged_s = sum(e[f"{step}_ms"] for e in loads) / 1000
            exported_s = metric(server, f"ucm:{step}_seconds_sum", tp_rank=rank)
            assert exported_s == pytest.approx(logged_s, abs=1e-4) and exported_s > 0

    (config,) = server.whole_log.events("CacheConfig")
    bytes_per_page = 2 * first_rank[0]["bytes"] * 16 // first_rank[0]["tokens"]
    # The pages that were cleared from RAM have come back from the SSD.
    ram_pages = metric(server, "ucm:offload_bytes_total") / bytes_per_page
    wait_until(lambda: metric(server, "ucm:tier_pages", tier="host") == ram_pages, "gauges", 20)
    for tier in ("host", "disk"):  # once for the host, not once for each rank
        assert metric(server, "ucm:tier_capacity_bytes", tier=tier) == config[f"{tier}_size"]
        assert metric(server, "ucm:tier_healthy", tier=tier) == 1
    read_bytes = metric(server, "ucm:tier_read_bytes_total", tier="disk")
    assert HIT // 16 * bytes_per_page <= read_bytes <= HIT // 16 * config["page_bytes"]


@pytest.mark.first
@on("tp1", "vllm_tp1")
def test_every_metric_is_exported_and_the_remote_tier_too(server, tmp_path):
    server.reopen(UCM_REMOTE_URL=f"file://{tmp_path}", UCM_SECRET=SECRET)
    store(server)
    wait_until(lambda: metric(server, "ucm:tier_written_bytes_total", tier="remote"), "uploads", 20)
    assert metric(server, "ucm:tier_healthy", tier="remote") == 1
    exported = set(re.findall(r"# TYPE (ucm:\w+)", server.get("/metrics").text))
    exported -= {name for name in exported if name.endswith("_created")}
    assert exported == {PREFIX + name for name in METRICS}


@on("tp1", "vllm_tp1", long=["vllm_tp2"])
def test_an_idle_server_shows_that_a_tier_goes_off_and_on(server, tmp_path):
    def wait_for(health):
        wait_until(lambda: metric(server, "ucm:tier_healthy", tier="remote") == health, "news", 25)

    (share := tmp_path / "share").mkdir()
    server.reopen(UCM_REMOTE_URL=share.as_uri(), UCM_SECRET=SECRET, UCM_PROBE_INTERVAL_MS=100)
    wait_for(1)
    share.rename(tmp_path / "away")
    wait_for(0)
    (tmp_path / "away").rename(share)
    wait_for(1)
    assert not server.log.events("CacheMatch")


@pytest.mark.long
def test_idle_replicas_that_step_together_report_without_stalling(new_vllm):
    server = new_vllm(models.mla(), dp=2)
    for rank in (0, 1):
        series = re.compile(rf'^ucm:requests_total{{.*,dp_rank="{rank}"', re.MULTILINE)
        wait_until(lambda series=series: series.search(server.get("/metrics").text), "series", 25)
    for _ in range(2):
        time.sleep(3)  # long enough for an empty step
        assert server.generate(models.prompt(PROMPT), timeout_s=60).output_ids
    assert metric(server, "ucm:tier_healthy", tier="host") == 1
