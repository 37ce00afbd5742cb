"""What is done for a `RankCache` ahead of time, before the engine has its KV pools."""

from __future__ import annotations

import threading
import time

import torch

from ucm.config import Settings
from ucm.logger import init_logger
from ucm.store import StoreError
from ucm.store.folders import remembered_host_size
from ucm.store.host import prepare_host
from ucm.telemetry.faults import contained
from ucm.transfer import device_cost_bytes, set_memory_aside
from ucm.units import MIB, format_size

logger = init_logger(__name__)

# A smaller tier is created in a fraction of a second.
SLOW_TO_CREATE_BYTES = 256 * MIB


def create_tier_in_background(settings: Settings) -> None:
    """Call it on every rank before the weights load. A store that opens meanwhile waits for it."""
    if settings.host_size >= SLOW_TO_CREATE_BYTES and not settings.host_size_awaits_engine:
        threading.Thread(target=_create, args=(settings,), name="ucm-create", daemon=True).start()


@contained("creating the RAM tier early", None)
def _create(settings: Settings) -> None:
    started_s = time.monotonic()
    try:
        created = prepare_host(settings.store_options())
    except (OSError, StoreError):
        return  # Opening the store will fail in the same way, and that reports the error.
    if created:
        logger.info(
            "Created the RAM tier of %s in the background, in %.1f s",
            *(format_size(settings.host_size), time.monotonic() - started_s),
        )


@contained("setting GPU memory aside", None)
def set_device_memory_aside(settings: Settings, device: torch.device) -> None:
    """Call it before the engine sizes its pool. Opening a copier on `device` frees the memory."""
    if settings.copy_path == "torch" or settings.only_traces:
        return
    # A tier that another server is using keeps its size, which may be larger than our setting.
    host_size = max(settings.host_size, remembered_host_size(settings.host_path) or 0)
    size_bytes = device_cost_bytes(host_size)
    if set_memory_aside(device, size_bytes):
        logger.info(
            "Set %d MiB of GPU memory aside for a RAM tier of %s",
            *(size_bytes // MIB, format_size(host_size)),
        )
