"""Chooses where a hit ends, if a pool is needed from a point that differs from hit to hit.

Chunked attention (Llama 4) reads back to the start of the chunk in which the hit ends. A DFlash or
DSpark draft reads only the window before the end of the request, however short the hit is. The
pages from there to the end of the hit are that pool's tail, which may be empty.

So a lookup has two steps: the other pools say where the hit could end, and then the tails are
looked for. All pages are counted from the start of the request.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ucm.cache.shelves import Shelves
from ucm.integration.vllm.messages import Table
from ucm.integration.vllm.tickets import Ticket
from ucm.store import Tier


class Tails:
    """`manager` is vLLM's `KVCacheManager`. It is false if the model has no such pool."""

    def __init__(
        self, manager: Any, tables: Sequence[Table], shelves: Shelves, page_size: int
    ) -> None:
        self._managers = manager.coordinator.single_type_managers
        self._tables = [table for table in tables if table.has_tail]
        self._shelves = shelves
        self._page_size = page_size

    def __bool__(self) -> bool:
        return bool(self._tables)

    def lengths(self, ticket: Ticket, end: int) -> dict[str, int]:
        """By pool, the pages in the tail of a hit of `end` pages."""
        return {table.format.pool: end - self._start(table, ticket, end) for table in self._tables}

    def longest_in_ram(self, ticket: Ticket, ends: Sequence[int]) -> int | None:
        """The last of the ascending `ends` whose tails are whole in RAM."""
        limit = None
        for end in reversed(ends):
            if limit is None or end <= limit:
                limit = min(self._first_gap(table, ticket, end) for table in self._tables)
                if limit == end:
                    return end
        return None

    def free_unread_blocks(self, request: Any) -> None:
        """For a load, vLLM gives a draft the window before the hit's end, which nobody has stored.

        Left in the request's table, those blocks could enter vLLM's own cache unwritten.
        """
        for table in self._tables:
            if table.kind == "draft":
                manager = self._managers[table.group]
                manager.remove_skipped_blocks(request.request_id, request.num_tokens)

    def _start(self, table: Table, ticket: Ticket, end: int) -> int:
        manager = self._managers[table.group]
        reader = ticket.request.num_tokens if table.kind == "draft" else end * self._page_size
        block = manager.get_num_skipped_tokens(reader) // manager.block_size
        page = -(-(block - table.offset) // table.stride)
        return min(max(page, ticket.device_tokens // self._page_size), end)

    def _first_gap(self, table: Table, ticket: Ticket, end: int) -> int:
        start, shelf = self._start(table, ticket, end), self._shelves.by_pool()[table.format.pool]
        gaps = (shelf.locate(ticket.keys()[start:end]) != Tier.HOST).nonzero()[0]
        return start + int(gaps[0]) if len(gaps) else end
