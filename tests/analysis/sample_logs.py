"""Log lines in the documented format."""

from datetime import datetime, timedelta

START = datetime(2026, 3, 1, 8, 0, 0)


def line(message, *, at_s=0.0, dp=0, tp=0, level="I", after=""):
    time = (START + timedelta(seconds=at_s)).isoformat(" ", "microseconds")
    ranks = f"dp_rank={dp} attn_dp_rank=0 tp_rank={tp}"
    return f"[{time}][UC][{level}] {message} {ranks}{after} [71,71][events.py:65,log]"


def match(rid, total, hbm, external, **where):
    tokens = f"total_tokens={total} hit_hbm_tokens={hbm} hit_external_tokens={external}"
    return line(f"[CacheMatch] request_id={rid} {tokens}", **where)


def load(rid, host=0, disk=0, remote=0, stage_ms=0.0, load_ms=1.0, **where):
    tokens = host + disk + remote
    return line(
        f"[CacheLoad] load_completed request_id={rid} success=True tokens={tokens} "
        f"host_tokens={host} disk_tokens={disk} remote_tokens={remote} bytes={tokens * 100} "
        f"stage_ms={stage_ms:.3f} load_ms={load_ms:.3f}",
        **where,
    )


def shortened(rid, reason, **where):
    message = f"[CacheStage] request_id={rid} wanted_tokens=512 staged_tokens=0 reason={reason}"
    return line(message, level="W", **where)


# Two replicas at TP 2.
LINES = [
    "[2026-03-01 08:00:00 TP0] Prefill batch, #new-seq: 1, #new-token: 1000, #cached-token: 0",
    match("cold", 1000, 0, 0),
    match("warm", 1000, 64, 896, at_s=1),
    load("warm", host=896, load_ms=3, at_s=1.1, tp=1),
    load("warm", host=896, load_ms=2, at_s=1.2),
    'INFO:     127.0.0.1:40000 - "POST /generate HTTP/1.1" 200 OK',
    match("a/b%20c", 2000, 0, 1920, at_s=2, dp=1),
    *(load("a/b%20c", 128, 1024, 768, 40, 8, at_s=2.5, dp=1, tp=tp) for tp in (0, 1)),
    *(shortened("late", "timeout", at_s=3, tp=tp) for tp in (0, 1)),
    match("late", 600, 0, 0, at_s=4),
]
