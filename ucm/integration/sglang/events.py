"""The log lines and metrics of requests. docs/logs.md defines every field.

Nothing here may affect a request, and nothing is read for a line that would not be printed.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ucm.integration.sglang.guard import contained
from ucm.logger import escape, init_logger, quick_info

if TYPE_CHECKING:
    from ucm.integration.sglang.ranks import Ranks
    from ucm.metrics import RankMetrics
    from ucm.store import TierCounts

logger = init_logger(__name__)

_HEALTH_CHECK = "HEALTH_CHECK"
_MATCH = "request_id=%s total_tokens=%d hit_hbm_tokens=%d hit_external_tokens=%d %s"


class Events:
    """`metrics` is None unless SGLang exports them."""

    def __init__(self, ranks: Ranks, page_size: int, metrics: RankMetrics | None) -> None:
        self._is_designated = ranks.is_designated
        self._ranks = " ".join(f"{name}={rank}" for name, rank in ranks.labels().items())
        self._page_size = page_size
        self._metrics = metrics

    @property
    def logs_lookups(self) -> bool:
        return logger.isEnabledFor(logging.DEBUG)

    def matched(self, wrapper: Any, req: Any) -> None:
        """After a match for admission, whose outcome SGLang has written into `req`."""
        if not self._is_designated:
            return
        if self._metrics is None and not logger.isEnabledFor(logging.INFO):
            return
        try:
            self._matched(wrapper, req)
        except Exception as error:
            logger.warning_once(
                "[CacheMatch] lines are missing: this SGLang's requests are not as ucm expects "
                "(%s). Requests are not affected.",
                getattr(error, "name", None) or type(error).__name__,
            )

    def _matched(self, wrapper: Any, req: Any) -> None:
        is_rematch = getattr(req, "_ucm_matched", False)
        if (is_rematch and not self.logs_lookups) or req.rid.startswith(_HEALTH_CHECK):
            return
        req._ucm_matched = True
        numbers = (len(req.origin_input_ids), *_hit_tokens(wrapper, req))
        fields = (escape(req.rid), *numbers, self._ranks)
        if is_rematch:
            sequence_tokens = len(req.origin_input_ids) + len(req.output_ids)
            logger.debug(f"[CacheRematch] {_MATCH} sequence_tokens=%d", *fields, sequence_tokens)
            return
        quick_info(logger, f"[CacheMatch] {_MATCH % fields}")
        if self._metrics is not None:
            self._metrics.matched(*numbers)

    @contained("logging", None)
    def looked_up(self, rid: str, pages: int, hit_pages: int, elapsed_ms: float) -> None:
        if not rid.startswith(_HEALTH_CHECK):
            logger.debug(
                "[LookUp] request_id=%s remaining_query_pages=%d hit_external_pages=%d "
                "page_size=%d lookup_ms=%.3f %s",
                *(escape(rid), pages, hit_pages, self._page_size, elapsed_ms, self._ranks),
            )

    @contained("logging", None)
    def load_queued(self, rid: str, transfers: Sequence[Any]) -> None:
        if logger.isEnabledFor(logging.DEBUG) and not rid.startswith(_HEALTH_CHECK):
            pools = ",".join(str(getattr(t.name, "value", t.name)) for t in transfers)
            logger.debug("[Load] request_id=%s pools=%s %s", escape(rid), pools, self._ranks)

    @contained("logging", None)
    def load_completed(
        self, rid: str, pages: TierCounts, size_bytes: int, stage_ms: float, load_ms: float
    ) -> None:
        if self._metrics is None and not logger.isEnabledFor(logging.INFO):
            return
        if rid.startswith(_HEALTH_CHECK):
            return
        size = self._page_size
        host, disk, remote = pages.host * size, pages.disk * size, pages.remote * size
        quick_info(
            logger,
            f"[CacheLoad] load_completed request_id={escape(rid)} success=True "
            f"tokens={host + disk + remote} host_tokens={host} disk_tokens={disk} "
            f"remote_tokens={remote} bytes={size_bytes} stage_ms={stage_ms:.3f} "
            f"load_ms={load_ms:.3f} {self._ranks}",
        )
        if self._metrics is not None:
            tokens = {"host": host, "disk": disk, "remote": remote}
            self._metrics.loaded(tokens if self._is_designated else {}, size_bytes, load_ms)

    @contained("logging", None)
    def load_failed(self, rid: str, reason: str) -> None:
        logger.error(
            "[CacheLoad] load_failed request_id=%s reason=%s %s", escape(rid), reason, self._ranks
        )
        if self._metrics is not None:
            self._metrics.load_failed(reason)

    @contained("logging", None)
    def staged(
        self, rid: str, wanted_pages: int, staged_pages: int, reason: str, elapsed_ms: float
    ) -> None:
        if reason:
            logger.warning_limit(
                "[CacheStage] request_id=%s wanted_tokens=%d staged_tokens=%d reason=%s %s",
                *(escape(rid), wanted_pages * self._page_size, staged_pages * self._page_size),
                *(reason, self._ranks),
            )
        if self._metrics is not None:
            self._metrics.staged(elapsed_ms, reason)

    @contained("logging", None)
    def offloaded(self, size_bytes: int) -> None:
        if self._metrics is not None:
            self._metrics.offloaded(size_bytes)

    @contained("logging", None)
    def offload_dropped(self, reason: str) -> None:
        if reason != "suspended":  # [CacheIdentity] has said so, and why
            logger.warning_limit("[CacheOffload] dropped reason=%s %s", reason, self._ranks)
        if self._metrics is not None:
            self._metrics.offload_dropped(reason)

    @contained("logging", None)
    def audited(self, rid: str, pool: str, pages: int, wrong_pages: int) -> None:
        if wrong_pages:
            logger.error(
                "[CacheAudit] mismatch request_id=%s pool=%s pages=%d wrong_pages=%d %s",
                *(escape(rid), pool, pages, wrong_pages, self._ranks),
            )
        if self._metrics is not None:
            self._metrics.audited(pages, wrong_pages)


def _hit_tokens(wrapper: Any, req: Any) -> tuple[int, int]:
    """Tokens found on the device and in ucm, split as `cached_tokens_details` splits them."""
    if wrapper.has_hit(req.rid):
        return req.prefix_len, req.host_hit_length
    if getattr(wrapper, "load_mode", None) == "prefetch" and req.storage_hit_length:
        # Prefetched pages are on the device by now, unless they have been evicted again.
        start = req.storage_hit_start
        external = max(0, min(req.prefix_len, start + req.storage_hit_length) - start)
        return req.prefix_len - external, external
    return req.prefix_len, 0
