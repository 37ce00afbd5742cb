"""Adds the pages in RAM and on the SSD to the stream of vLLM's `--kv-events-config`.

Events leave the engine with the result of a step, so an idle engine does not tell what other
processes or the SSD writers have done until its next request.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from vllm import envs
from vllm.distributed import kv_events
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash

from ucm.cache.base import Announcer, Arrived, Cache, Left
from ucm.integration.patching import wrap
from ucm.integration.vllm.messages import Table
from ucm.integration.vllm.tickets import VllmTicket
from ucm.logger import init_logger
from ucm.store import Tier
from ucm.telemetry.faults import contained

logger = init_logger(__name__)

Note = tuple[VllmTicket, int]  # a request, and the first of its pages that is meant


class EventStream:
    """The pages are announced under the cache group of the first of `tables`."""

    def __init__(self, manager: Any, cache: Cache, tables: Sequence[Table], page_size: int) -> None:
        self._pool = manager.block_pool
        self._cache = cache
        self._page_size = page_size
        self._announcer: Announcer[Note] = Announcer()
        self._is_on = bool(tables) and self._pool.enable_kv_cache_events
        if self._is_on and not envs.VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES:
            logger.warning("KV events include the pages in ucm only with 64-bit block hashes.")
            self._is_on = False
        if self._is_on:
            self._group = tables[0].group
            cache.announce_to(self._announcer)
            wrap(manager, "take_events", self._take_events)

    @contained("announcing pages", None)
    def expect(self, ticket: VllmTicket, pages: range) -> None:
        """These pages of the request are being stored or loaded."""
        if self._is_on and pages:
            keys = ticket.keys()[pages.start : pages.stop]
            parent, names = _names(ticket, pages.start, pages.start + len(keys))
            self._announcer.expect(keys, names, (ticket, pages.start), parent)

    def _take_events(self, original: Callable[[], list[Any]]) -> list[Any]:
        if self._cache.is_open:
            self._extend(self._pool.kv_event_queue)
        return original()

    @contained("announcing pages", None)
    def _extend(self, queue: list[Any]) -> None:
        events = [new for event in queue for new in self._follow_device(event)]
        queue[:] = [*events, *map(self._event_of, self._announcer.changes())]

    def _follow_device(self, event: Any) -> list[Any]:
        announcer, gpu = self._announcer, kv_events.MEDIUM_GPU
        if isinstance(event, kv_events.AllBlocksCleared):
            if (flushed := announcer.device_flushed()) is not None:
                return [kv_events.BlockRemoved(hashes, gpu, group) for group, hashes in flushed]
        elif event.medium == gpu:
            is_stored = isinstance(event, kv_events.BlockStored)
            follow = announcer.device_stored if is_stored else announcer.device_removed
            follow(event.block_hashes, event.group_idx)
        return [event]

    def _event_of(self, change: Arrived[Note] | Left) -> Any:
        medium = kv_events.MEDIUM_CPU if change.tier == Tier.HOST else kv_events.MEDIUM_STORAGE
        if isinstance(change, Left):
            return kv_events.BlockRemoved(change.names.tolist(), medium, self._group)
        (ticket, offset), pool, size = change.note, self._pool, self._page_size
        request, first, end = ticket.request, offset + change.start, offset + change.end
        parent, names = _names(ticket, first, end)
        ends = range((first + 1) * size, end * size + 1, size)
        extra_keys = [pool.generate_event_extra_keys(request, at - size, at, 0)[0] for at in ends]
        ahead = [pool.get_lookahead_token_ids(request, at) for at in ends]
        tokens = first * size, end * size
        event = pool._build_block_stored_event(
            request,
            names,
            parent,
            *tokens,
            size,
            self._group,
            extra_keys,
            ahead if any(ahead) else None,
        )
        event.medium = medium
        return event


def _names(ticket: VllmTicket, first: int, end: int) -> tuple[int | None, list[int]]:
    """What events call the page before these, and these: 64 bits of each page's last hash.

    The ticket may have lost its keys by now.
    """
    step = ticket.hashes_a_page
    hashes = ticket.request.block_hashes[max(first, 1) * step - 1 : end * step : step]
    names = list(map(maybe_convert_block_hash, hashes))
    return names.pop(0) if first and names else None, names
