"""ucm's Prometheus metrics. docs/observing.md lists them.

They reach an engine's /metrics through prometheus_client's multi-process folder, which must be set
before that library is imported: so it is imported on first use. Counters of processes with equal
labels add up. A tier's gauges show the newest value from any process, except for its health,
which shows the worst.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ucm.store import Outcome, TierStats, drops
from ucm.store.tiers import reason_of

PREFIX = "ucm:"
TIERS = ("host", "disk", "remote")
MISS_REASONS = (
    *("complete", "new", "diverged", "evicted", "expired"),
    *("slower", "timeout", "tier_error", "uncacheable", "recheck"),
)

_RANK_REASONS = {
    "load_failures_total": (
        *("audit_mismatch", "pages_lost", "batch_failed", "copy_error", "closed"),
        *("bad_index", "bad_offset", "bad_shape", "bad_pool"),
    ),
    "stage_shortened_total": sorted(
        {reason_of(each) for each in Outcome if each not in (Outcome.PENDING, Outcome.WHOLE)}
    ),
    "offloads_dropped_total": ("no_room", "queue_full", "stalled", "error", "suspended"),
}

_REPLICA = ("dp_rank", "attn_dp_rank")
_RANK = (*_REPLICA, "tp_rank")
_TIER = ("tier",)
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)

# name: (type, labels, help). Every series also has the label `model_name`, which comes first.
METRICS: dict[str, tuple[str, tuple[str, ...], str]] = {
    "requests_total": ("counter", _REPLICA, "Requests matched for admission, once each."),
    "prompt_tokens_total": ("counter", _REPLICA, "Their prompt tokens."),
    "hit_hbm_tokens_total": ("counter", _REPLICA, "Prompt tokens found on the device."),
    "hit_external_tokens_total": ("counter", _REPLICA, "Prompt tokens found in ucm."),
    "misses_total": ("counter", (*_REPLICA, "reason"), "Requests, by why their hit ended."),
    "saved_seconds_total": ("counter", _REPLICA, "Estimated prefill time that loads avoided."),
    "prefill_tokens_per_second": ("gauge", _RANK, "The measured rate of prefill; 0 until known."),
    "load_tokens_per_second": ("gauge", (*_RANK, "tier"), "The measured rate of a tier's loads."),
    "load_tokens_total": ("counter", (*_REPLICA, "tier"), "Tokens restored, by their tier."),
    "load_bytes_total": ("counter", _RANK, "Bytes copied from host RAM to the device."),
    "load_seconds": ("histogram", _RANK, "Time to copy a request's batch to the device."),
    "load_failures_total": ("counter", (*_RANK, "reason"), "Requests whose load failed."),
    "stage_seconds": ("histogram", _RANK, "Time to bring a request's pages into host RAM."),
    "stage_shortened_total": ("counter", (*_RANK, "reason"), "Hits that staging shortened."),
    "offload_bytes_total": ("counter", _RANK, "Bytes copied from the device to host RAM."),
    "offloads_dropped_total": ("counter", (*_RANK, "reason"), "Offloads not stored in full."),
    "audit_pages_total": ("counter", _RANK, "Restored pages read back from the device."),
    "audit_mismatches_total": ("counter", _RANK, "Audited pages that differed from the store."),
    "rechecks_total": ("counter", _RANK, "Hits that were computed again and compared."),
    "recheck_mismatches_total": ("counter", _RANK, "Rechecks that found other KV."),
    "tier_capacity_bytes": ("gauge", _TIER, "The tier's cap, for the whole host."),
    "tier_used_bytes": ("gauge", _TIER, "Bytes in use, for the whole host."),
    "tier_pages": ("gauge", _TIER, "Pages held, for the whole host."),
    "tier_pinned_pages": ("gauge", _TIER, "Pages that cannot be evicted now."),
    "tier_healthy": ("gauge", _TIER, "1 while the tier is in use, 0 while it is switched off."),
    "tier_evictions_total": ("counter", _TIER, "Pages that this server evicted."),
    "tier_errors_total": ("counter", _TIER, "Failed reads and writes, and bad checksums."),
    "tier_dropped_writes_total": ("counter", _TIER, "Pages that were not written to the tier."),
    "dropped_pages_total": ("counter", (*_TIER, "reason"), "Pages not stored, by their cause."),
    "tier_kept_bytes": ("gauge", _TIER, "Bytes of pages that requests asked to keep."),
    "tier_ignored_keeps_total": ("counter", _TIER, "Pages not kept, as the share was full."),
    "tier_read_bytes_total": ("counter", _TIER, "Bytes that this server read from the tier."),
    "tier_written_bytes_total": ("counter", _TIER, "Bytes that this server wrote to the tier."),
}
_TIER_GAUGES = ("capacity_bytes", "used_bytes", "pages", "pinned_pages", "healthy", "kept_bytes")
_TIER_COUNTERS = (
    *("evictions", "errors", "dropped_writes", "ignored_keeps"),
    *("read_bytes", "written_bytes"),
)


@functools.cache
def _collectors() -> dict[str, Any]:
    """Once per process: a second registration of a name is an error."""
    from prometheus_client import Counter, Gauge, Histogram

    makers: dict[str, Any] = {
        "counter": Counter,
        "gauge": functools.partial(Gauge, multiprocess_mode="mostrecent"),
        "histogram": functools.partial(Histogram, buckets=_SECONDS),
    }
    makers["tier_healthy"] = functools.partial(Gauge, multiprocess_mode="min")
    return {
        name: makers.get(name, makers[kind])(PREFIX + name, text, ("model_name", *labels))
        for name, (kind, labels, text) in METRICS.items()
    }


def prometheus_series(name: str, labels: Sequence[object]) -> Any:
    return _collectors()[name].labels(*labels)


class RankMetrics:
    """One rank's reports. Only the first rank of a replica counts requests and tokens."""

    def __init__(
        self,
        ranks: Mapping[str, int],
        is_designated: bool,
        *,
        model_name: str = "",
        series: Callable[[str, Sequence[object]], Any] = prometheus_series,
    ) -> None:
        self._new_series = series
        self._model_name = model_name
        self._ranks = ranks
        self._series: dict[tuple[str, ...], Any] = {}
        self._totals: dict[tuple[str, ...], int] = {}
        # A series that starts at zero lets rate() see its first event.
        for name, (_, labels, _) in METRICS.items():
            if labels == _RANK or (is_designated and labels == _REPLICA):
                self._get(name)
            for reason in _RANK_REASONS.get(name, ()):
                self._get(name, reason)
        for tier in TIERS if is_designated else ():
            self._get("load_tokens_total", tier)
        for reason in MISS_REASONS if is_designated else ():
            self._get("misses_total", reason)
        # This stays 0 on a server that serves without its cache, so that the usual alert fires.
        self._get("tier_healthy", "host").set(0)

    def matched(self, prompt_tokens: int, hbm_tokens: int, external_tokens: int) -> None:
        self._get("requests_total").inc()
        self._get("prompt_tokens_total").inc(prompt_tokens)
        self._get("hit_hbm_tokens_total").inc(hbm_tokens)
        self._get("hit_external_tokens_total").inc(external_tokens)

    def missed(self, reason: str) -> None:
        self._get("misses_total", reason).inc()

    def saved(self, saved_ms: float) -> None:
        self._get("saved_seconds_total").inc(saved_ms / 1000)

    def speeds(self, prefill: float | None, loads: Mapping[str, float | None]) -> None:
        """In tokens a second. None is not yet measured."""
        self._get("prefill_tokens_per_second").set(prefill or 0)
        for tier, rate in loads.items():
            self._get("load_tokens_per_second", tier).set(rate or 0)

    def loaded(self, tokens_by_tier: Mapping[str, int], size_bytes: int, elapsed_ms: float) -> None:
        for tier, tokens in tokens_by_tier.items():
            self._get("load_tokens_total", tier).inc(tokens)
        self._get("load_bytes_total").inc(size_bytes)
        self._get("load_seconds").observe(elapsed_ms / 1000)

    def load_failed(self, reason: str) -> None:
        self._get("load_failures_total", reason).inc()

    def staged(self, elapsed_ms: float, reason: str) -> None:
        self._get("stage_seconds").observe(elapsed_ms / 1000)
        if reason:
            self._get("stage_shortened_total", reason).inc()

    def offloaded(self, size_bytes: int) -> None:
        self._get("offload_bytes_total").inc(size_bytes)

    def offload_dropped(self, reason: str) -> None:
        self._get("offloads_dropped_total", reason).inc()

    def audited(self, pages: int, wrong_pages: int) -> None:
        self._get("audit_pages_total").inc(pages)
        self._get("audit_mismatches_total").inc(wrong_pages)

    def rechecked(self, is_equal: bool) -> None:
        self._get("rechecks_total").inc()
        self._get("recheck_mismatches_total").inc(int(not is_equal))

    def tiers(self, stats: Mapping[str, TierStats], dropped: Mapping[tuple[str, str], int]) -> None:
        """Publishes a store's figures, whose counters run from its opening."""
        for tier, tier_stats in stats.items():
            for field in _TIER_GAUGES:
                self._get(f"tier_{field}", tier).set(getattr(tier_stats, field))
            for field in _TIER_COUNTERS:
                self._raise_to(getattr(tier_stats, field), f"tier_{field}_total", tier)
            for reason in drops.REASONS[tier]:
                self._raise_to(dropped.get((tier, reason), 0), "dropped_pages_total", tier, reason)

    def _raise_to(self, total: int, *series: str) -> None:
        if total != self._totals.get(series):
            self._get(*series).inc(max(0, total - self._totals.get(series, 0)))
            self._totals[series] = total

    def _get(self, name: str, *last_labels: str) -> Any:
        series = self._series.get((name, *last_labels))
        if series is None:
            ranks = [self._ranks[label] for label in METRICS[name][1] if label in self._ranks]
            series = self._new_series(name, [self._model_name, *ranks, *last_labels])
            self._series[name, *last_labels] = series
        return series
