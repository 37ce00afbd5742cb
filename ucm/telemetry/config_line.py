"""The `[CacheConfig]` line, which gives the settings in effect, and warnings about them."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ucm.config import Settings
from ucm.identity import Namespace
from ucm.logger import escape, init_logger
from ucm.store import TierStats
from ucm.store.remote import parse_url
from ucm.telemetry.faults import contained

logger = init_logger(__name__)

SMALLEST_GOOD_PAGE_SIZE = 16


@dataclass(frozen=True)
class EngineFacts:
    """What only the engine's integration knows. docs/observing.md defines the values."""

    name: str
    version: str | None
    device_tokens: int
    load_mode: str
    staging: str
    page_size_advice: str


@contained("logging", None)
def log_config(
    settings: Settings,
    engine: EngineFacts,
    tiers: Mapping[str, TierStats],
    *,
    namespace: Namespace | None,
    pools: Sequence[str],
    page_size: int,
    page_bytes: int,
    host_pages: int,
    copy_path: str,
    load_bytes_per_s: float,
    replicas_on_host: int = 1,
) -> None:
    """The sizes come from `tiers`, because a store that is in use keeps the cap that it has."""
    host_bytes = tiers["host"].capacity_bytes
    disk_bytes = tiers["disk"].capacity_bytes if "disk" in tiers else 0
    fields = {
        "version": importlib.metadata.version("ucm-linker"),
        engine.name: engine.version,
        "namespace": "pending" if namespace is None else namespace.id,
        "pools": ",".join(pools),
        "page_size": page_size,
        "page_bytes": page_bytes,
        "device_tokens": engine.device_tokens,
        "host_path": settings.host_path,
        "host_size": host_bytes,
        "host_percent": f"{settings.percent_of_medium('host', host_bytes):.3f}",
        "disk_path": ":".join(map(str, settings.disk_path)) if disk_bytes else "off",
        "disk_size": disk_bytes,
        "disk_percent": f"{settings.percent_of_medium('disk', disk_bytes):.3f}",
        "disk_write_budget": settings.disk_write_budget or "off",
        "remote_url": parse_url(settings.remote_url) if settings.remote_url else "off",
        "copy_path": copy_path,
        "load_mode": engine.load_mode,
        "staging": engine.staging,
        "stage_timeout_ms": (
            "auto" if settings.stage_timeout_ms is None else settings.stage_timeout_ms
        ),
        "audit_rate": settings.audit_rate,
        "on_error": settings.on_error,
        "copy_gb_per_s": f"{load_bytes_per_s / 1e9:.2f}",
        "ttl_s": settings.ttl or "off",
        "keep_share": settings.keep_share,
        "tenant_share": settings.tenant_share or "off",
    }
    logger.info("[CacheConfig] %s", " ".join(f"{k}={escape(v)}" for k, v in fields.items()))
    on_device = engine.device_tokens, replicas_on_host
    _warn_if_small("host", "UCM_HOST_SIZE", host_pages * page_size, *on_device)
    if disk_bytes:
        _warn_if_small("SSD", "UCM_DISK_SIZE", disk_bytes // page_bytes * page_size, *on_device)
    if page_size < SMALLEST_GOOD_PAGE_SIZE:
        logger.warning(
            "The page size is %d, and ucm indexes, checksums and reads every page on its own. "
            "Pass %s if the model allows it.",
            *(page_size, engine.page_size_advice),
        )


def _warn_if_small(tier: str, variable: str, tokens: int, pool_tokens: int, replicas: int) -> None:
    """The replicas on a host share its tiers, and each has a device pool of its own."""
    if tokens >= pool_tokens * replicas:
        return
    pools = f"the device pool's {pool_tokens}"
    if replicas > 1:
        pools = f"the {pool_tokens * replicas} in the device pools of {replicas} replicas"
    logger.warning(
        "The %s tier holds %d tokens, fewer than %s, so it adds few hits of its own. Raise %s.",
        *(tier, tokens, pools, variable),
    )
