"""What the releases printed only beside a server: the fields of log lines, and some JSON keys.

`tests.support.logs.parse` checks every line that any test reads. Users parse these lines, so new
fields go at the end.
"""

_RANKS = "dp_rank attn_dp_rank tp_rank"
_MATCH = f"request_id total_tokens hit_hbm_tokens hit_external_tokens {_RANKS}"

FIELDS = {
    "CacheMatch": f"{_MATCH} tenant miss",
    "CacheRematch": f"{_MATCH} sequence_tokens",
    "LookUp": f"request_id remaining_query_pages hit_external_pages page_size lookup_ms {_RANKS}",
    "Load": f"request_id pools {_RANKS}",
    "CacheLoad load_completed": "request_id success tokens host_tokens disk_tokens remote_tokens "
    f"bytes stage_ms load_ms {_RANKS} saved_ms",
    "CacheLoad load_failed": f"request_id reason {_RANKS}",
    "CacheStage": f"request_id wanted_tokens staged_tokens reason {_RANKS}",
    "CacheOffload dropped": f"reason {_RANKS}",
    "CacheAudit mismatch": f"request_id pool pages wrong_pages {_RANKS}",
    "CacheIdentity active": "namespace weights",
    "CacheIdentity suspended": "reason",
    "CacheIdentity private": "ingredient",
    "CacheIdentity uncached": "adapter",
    "CacheNamespace unusable": "namespace host_pages disk_pages differs stored current",
    "CacheConfig": "version sglang namespace pools page_size page_bytes device_tokens host_path "
    "host_size host_percent disk_path disk_size disk_percent disk_write_budget remote_url "
    "copy_path load_mode staging stage_timeout_ms audit_rate on_error copy_gb_per_s ttl_s "
    "keep_share tenant_share",
}

# For each command, the keys at the top, the list among them, and the keys of that list's items.
JSON_KEYS = {
    "demo": (
        "ok problems model device engine",
        "steps",
        "step ttft_ms total_tokens hit_hbm_tokens host_tokens disk_tokens same_output output_ids "
        "text log_lines",
    ),
    "verify": (
        "ok error url model tp_size",
        "replicas",
        "dp_rank ok problem request_id total_tokens hit_external_tokens same_output cold_ttft_ms "
        "device_ttft_ms external_ttft_ms",
    ),
    "warm": ("prompts prompt_tokens", "failed", "line error"),
    "status": (
        "",
        "speeds",
        "served_name dp_rank attn_dp_rank prefill_tokens_per_s load_tokens_per_s",
    ),
}


def assert_released_fields(event):
    released = FIELDS.get(f"{event.tag} {event.kind}".strip(), "").split()
    names = ["sglang" if name == "vllm" else name for name in event.fields]  # the engine's version
    assert names[: len(released)] == released, f"fields changed: {event.message}"


def assert_released_keys(command, result):
    top, listed, inner = JSON_KEYS[command]
    assert set(top.split()) <= result.keys()
    assert set(inner.split()) <= result[listed][0].keys()
