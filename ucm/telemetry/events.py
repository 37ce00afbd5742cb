"""The log lines and metrics of requests. docs/observing.md defines every field.

Nothing here may affect a request, and nothing is read for a line that would not be printed.
"""

from __future__ import annotations

import logging
import secrets
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ucm.logger import escape, init_logger, quick_info
from ucm.ranks import Ranks
from ucm.store import TierCounts
from ucm.store.labels import DEFAULT_TENANT, tenant_name
from ucm.telemetry.faults import contained
from ucm.telemetry.metrics import MISS_REASONS as MISS_REASONS
from ucm.telemetry.metrics import RankMetrics

logger = init_logger(__name__)


class Miss(NamedTuple):
    """Why a hit ends where it does. These are fields of a `Match` too."""

    reason: str  # one of MISS_REASONS
    abandoned_tokens: int = 0  # of the stored conversation that the request has left
    lost_ms: float = 0.0  # the prefill time that this costs it


class Match(NamedTuple):
    """How many of a prompt's tokens were found on the device, and how many more in ucm."""

    rid: str
    prompt_tokens: int
    hbm_tokens: int
    external_tokens: int
    tenant: int = DEFAULT_TENANT
    store: bool = True  # as the request wished
    miss: str = "complete"
    abandoned_tokens: int = 0
    lost_ms: float = 0.0
    head_tokens: int = 0  # that were computed while the rest of the hit was read


class Events:
    """One rank's reports. `metrics` is None unless the engine exports metrics.

    Requests whose ids begin with `unreported`, such as an engine's health checks, are left out.
    """

    def __init__(
        self,
        ranks: Ranks,
        page_size: int,
        metrics: RankMetrics | None = None,
        unreported: tuple[str, ...] = (),
    ) -> None:
        self.ranks = ranks
        self.page_size = page_size
        self.metrics = metrics
        self.tenant_key = secrets.token_bytes(32)  # until a store has a lasting one
        self.count_dropped: Callable[[str, str, int], None] = lambda *_: None  # likewise
        self._unreported = unreported
        self._ranks = " ".join(f"{name}={rank}" for name, rank in ranks.labels().items())

    @property
    def logs_lookups(self) -> bool:
        return logger.isEnabledFor(logging.DEBUG)

    @property
    def reports_matches(self) -> bool:
        """Whether `matched` would log or count anything. If not, skip working out the `Match`."""
        return self.ranks.is_designated and self._reports_requests

    @property
    def _reports_requests(self) -> bool:
        return self.metrics is not None or logger.isEnabledFor(logging.INFO)

    @contained("logging", None)
    def matched(self, match: Match) -> None:
        """Call it once for each request, when the engine first tries to admit it."""
        if match.rid.startswith(self._unreported):
            return
        fields, tenant = self._match_fields(match), tenant_name(match.tenant, self.tenant_key)
        store = "true" if match.store else "false"
        line = f"[CacheMatch] {fields} tenant={tenant} miss={match.miss} store={store}"
        if match.abandoned_tokens:
            line += f" abandoned_tokens={match.abandoned_tokens} lost_ms={match.lost_ms:.3f}"
        if match.head_tokens:
            line += f" head_tokens={match.head_tokens}"
        quick_info(logger, line)
        if self.metrics is not None:
            self.metrics.matched(match.prompt_tokens, match.hbm_tokens, match.external_tokens)
            self.metrics.missed(match.miss)

    @contained("logging", None)
    def rematched(self, match: Match, sequence_tokens: int) -> None:
        if not match.rid.startswith(self._unreported):
            fields = self._match_fields(match)
            logger.debug("[CacheRematch] %s sequence_tokens=%d", fields, sequence_tokens)

    def _match_fields(self, match: Match) -> str:
        return (
            f"request_id={escape(match.rid)} total_tokens={match.prompt_tokens} "
            f"hit_hbm_tokens={match.hbm_tokens} hit_external_tokens={match.external_tokens} "
            f"{self._ranks}"
        )

    @contained("logging", None)
    def looked_up(self, rid: str, pages: int, hit_pages: int, elapsed_ms: float) -> None:
        if not rid.startswith(self._unreported):
            logger.debug(
                "[LookUp] request_id=%s remaining_query_pages=%d hit_external_pages=%d "
                "page_size=%d lookup_ms=%.3f %s",
                *(escape(rid), pages, hit_pages, self.page_size, elapsed_ms, self._ranks),
            )

    @contained("logging", None)
    def load_queued(self, rid: str, pools: Iterable[str]) -> None:
        if logger.isEnabledFor(logging.DEBUG) and not rid.startswith(self._unreported):
            names = ",".join(dict.fromkeys(pools))
            logger.debug("[Load] request_id=%s pools=%s %s", escape(rid), names, self._ranks)

    @contained("logging", None)
    def load_completed(
        self,
        rid: str,
        pages: TierCounts,
        size_bytes: int,
        stage_ms: float,
        load_ms: float,
        saved_ms: float = 0.0,
    ) -> None:
        if not self._reports_requests or rid.startswith(self._unreported):
            return
        size = self.page_size
        host, disk, remote = pages.host * size, pages.disk * size, pages.remote * size
        quick_info(
            logger,
            f"[CacheLoad] load_completed request_id={escape(rid)} success=True "
            f"tokens={host + disk + remote} host_tokens={host} disk_tokens={disk} "
            f"remote_tokens={remote} bytes={size_bytes} stage_ms={stage_ms:.3f} "
            f"load_ms={load_ms:.3f} {self._ranks} saved_ms={saved_ms:.3f}",
        )
        if self.metrics is not None:
            tokens = {"host": host, "disk": disk, "remote": remote}
            self.metrics.loaded(tokens if self.ranks.is_designated else {}, size_bytes, load_ms)
            if self.ranks.is_designated:
                self.metrics.saved(saved_ms)

    @contained("logging", None)
    def load_failed(self, rid: str, reason: str) -> None:
        logger.error(
            "[CacheLoad] load_failed request_id=%s reason=%s %s", escape(rid), reason, self._ranks
        )
        if self.metrics is not None:
            self.metrics.load_failed(reason)

    @contained("logging", None)
    def staged(
        self, rid: str, wanted_pages: int, staged_pages: int, reason: str, elapsed_ms: float
    ) -> None:
        if reason:
            logger.warning_limit(
                "[CacheStage] request_id=%s wanted_tokens=%d staged_tokens=%d reason=%s %s",
                *(escape(rid), wanted_pages * self.page_size, staged_pages * self.page_size),
                *(reason, self._ranks),
            )
        if self.metrics is not None:
            self.metrics.staged(elapsed_ms, reason)

    @contained("logging", None)
    def hinted(self, action: str, rid: str, pages: int, reason: str = "") -> None:
        """`reason` says why a fetch has fewer pages in RAM than it named."""
        if self.ranks.is_designated:
            logger.info(
                "[CacheHint] %s request_id=%s tokens=%d %s%s",
                *(action, escape(rid), pages * self.page_size, self._ranks),
                reason and f" reason={reason}",
            )

    @contained("logging", None)
    def offloaded(self, size_bytes: int) -> None:
        if self.metrics is not None:
            self.metrics.offloaded(size_bytes)

    @contained("logging", None)
    def offload_dropped(self, reason: str, pages: int = 0) -> None:
        """`pages` are those that were lost before the RAM tier could count them."""
        self.count_dropped("host", reason, pages)
        if reason != "suspended":  # [CacheIdentity] has said so, and why
            logger.warning_limit("[CacheOffload] dropped reason=%s %s", reason, self._ranks)
        if self.metrics is not None:
            self.metrics.offload_dropped(reason)

    @contained("logging", None)
    def rechecked(self, rid: str, is_equal: bool, pages: int, distance: float) -> None:
        (logger.info if is_equal else logger.error)(
            "[CacheRecheck] request_id=%s equal=%s pages=%d distance=%.3f %s",
            *(escape(rid), is_equal, pages, distance, self._ranks),
        )
        if self.metrics is not None:
            self.metrics.rechecked(is_equal)

    @contained("logging", None)
    def audited(self, rid: str, pool: str, pages: int, wrong_pages: int) -> None:
        if wrong_pages:
            logger.error(
                "[CacheAudit] mismatch request_id=%s pool=%s pages=%d wrong_pages=%d %s",
                *(escape(rid), pool, pages, wrong_pages, self._ranks),
            )
        if self.metrics is not None:
            self.metrics.audited(pages, wrong_pages)
