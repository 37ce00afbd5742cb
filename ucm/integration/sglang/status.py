"""What ucm says about itself: the settings in effect, other namespaces, and the tiers' gauges."""

from __future__ import annotations

import importlib.metadata
import threading
from typing import TYPE_CHECKING, Any

from ucm.config import Settings
from ucm.integration.sglang import compat
from ucm.integration.sglang.backend import Backend
from ucm.integration.sglang.guard import contained
from ucm.integration.sglang.ranks import Ranks
from ucm.logger import escape, init_logger
from ucm.store.remote import parse_url

if TYPE_CHECKING:
    from ucm.integration.sglang.identity import Namespace
    from ucm.metrics import RankMetrics

logger = init_logger(__name__)

REFRESH_S = 1.0
MAX_EXPLAINED_NAMESPACES = 3
SMALLEST_GOOD_PAGE_SIZE = 16


@contained("logging", None)
def log_config(backend: Backend, settings: Settings, page_size: int, load_mode: str) -> None:
    """Sizes and paths are read back from the store, which may have kept an earlier cap."""
    stats = backend.store.stats()
    host_bytes = stats["host"].capacity_bytes
    disk_bytes = stats["disk"].capacity_bytes if "disk" in stats else 0
    namespace = backend.identity.namespace
    fields = {
        "version": importlib.metadata.version("ucm-linker"),
        "sglang": compat.installed_version(),
        "namespace": "pending" if namespace is None else namespace.id,
        "pools": ",".join(pool.format.pool for pool in backend.pools.pools),
        "page_size": page_size,
        "page_bytes": backend.page_bytes,
        "device_tokens": backend.pools.device_tokens,
        "host_path": settings.host_path,
        "host_size": host_bytes,
        "host_percent": f"{settings.percent_of_medium('host', host_bytes):.3f}",
        "disk_path": ":".join(map(str, settings.disk_path)) if disk_bytes else "off",
        "disk_size": disk_bytes,
        "disk_percent": f"{settings.percent_of_medium('disk', disk_bytes):.3f}",
        "disk_write_budget": settings.disk_write_budget or "off",
        "remote_url": parse_url(settings.remote_url) if settings.remote_url else "off",
        "copy_path": backend.copier.name,
        "load_mode": load_mode,
        "staging": "background" if compat.can_hold_requests() else "blocking",
        "stage_timeout_ms": (
            "auto" if settings.stage_timeout_ms is None else settings.stage_timeout_ms
        ),
        "audit_rate": settings.audit_rate,
        "on_error": settings.on_error,
    }
    logger.info("[CacheConfig] %s", " ".join(f"{k}={escape(v)}" for k, v in fields.items()))
    _warn_if_small(backend, "host", "UCM_HOST_SIZE", backend.host_pages * page_size)
    if disk_bytes:
        disk_tokens = disk_bytes // backend.page_bytes * page_size
        _warn_if_small(backend, "SSD", "UCM_DISK_SIZE", disk_tokens)
    if page_size < SMALLEST_GOOD_PAGE_SIZE:
        logger.warning(
            "The page size is %d, and ucm indexes, checksums and reads every page on its own. "
            "Pass --page-size 64 (page_size=64 in a script) if the model allows it.",
            page_size,
        )


def _warn_if_small(backend: Backend, tier: str, variable: str, tokens: int) -> None:
    if tokens < backend.pools.device_tokens:
        logger.warning(
            "The %s tier holds %d tokens, fewer than the device pool's %d, so it adds few hits "
            "of its own. Raise %s.",
            *(tier, tokens, backend.pools.device_tokens, variable),
        )


class Monitor:
    """Records each namespace and refreshes the gauges on a thread, as both may touch a disk."""

    def __init__(self, backend: Backend, ranks: Ranks, metrics: RankMetrics | None) -> None:
        self._backend = backend
        self._ranks = ranks
        self._metrics = metrics
        self._described: Namespace | None = None
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None
        self._refresh()
        if metrics is not None or ranks.is_first_in_replica_on_host:
            self._thread = threading.Thread(target=self._run, name="ucm-monitor", daemon=True)
            self._thread.start()

    def close(self, timeout_s: float) -> None:
        self._stop.set()
        if self._thread is not None:
            self._thread.join(timeout_s)

    def _run(self) -> None:
        while not self._stop.wait(REFRESH_S):
            self._refresh()
        self._refresh()

    @contained("reporting the store's state", None)
    def _refresh(self) -> None:
        if self._metrics is not None:
            self._metrics.tiers(self._backend.store.stats())
        namespace = self._backend.identity.namespace
        if namespace is None or namespace is self._described:
            return
        self._described = namespace
        if self._ranks.is_first_in_replica_on_host:
            store = self._backend.store
            others = store.describe(namespace.id, namespace.model, namespace.ingredients)
            if self._ranks.is_first_on_host:
                _explain(namespace, others)


def _explain(namespace: Namespace, others: list[Any]) -> None:
    """Say why this server will not hit the pages that the store holds for the same model."""
    ours = namespace.ingredients

    def differences(other: Any) -> list[str]:
        names = ours.keys() | other.ingredients.keys()
        return sorted(name for name in names if ours.get(name) != other.ingredients.get(name))

    def values(ingredients: dict[str, str], names: list[str]) -> str:
        return ",".join(escape(ingredients.get(name, "off")).replace(",", "%2C") for name in names)

    for other in sorted(others, key=lambda o: len(differences(o)))[:MAX_EXPLAINED_NAMESPACES]:
        names = differences(other)
        logger.info(
            "[CacheNamespace] unusable namespace=%s host_pages=%d disk_pages=%d differs=%s "
            "stored=%s current=%s",
            *(escape(other.id), other.host_pages, other.disk_pages, escape(",".join(names))),
            *(values(other.ingredients, names), values(ours, names)),
        )
