"""A request's pages: their keys, and which of them a hit needs in each pool."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ucm.cache.base import Prefix, Receipt, Requests, Ticket
from ucm.integration.vllm.adapters import Adapter
from ucm.integration.vllm.messages import Run, Table


@dataclass(slots=True, eq=False, kw_only=True)
class VllmTicket(Ticket):
    """`request` is vLLM's. A page's key ends in the last of the block hashes that it spans."""

    request: Any
    adapter: Adapter
    hashes_a_page: int
    named_hashes: int | None  # The later block hashes do not stand for their content.
    may_load: bool

    # While it waits:
    device_tokens: int = 0
    are_edges_fetched: bool = False
    hit_tokens: int = 0  # that ucm loads before its next chunk

    # While it runs:
    restored_pages: int = 0  # from the device and from ucm
    offered_pages: int | None = None  # None until its first step
    receipt: Receipt | None = None

    _keys: list[bytes] = field(default_factory=list)

    def keys(self) -> list[Any]:
        """One for each page whose tokens are all known, up to the first that may not be cached."""
        if not self.adapter.is_named:
            return []
        step, adapter = self.hashes_a_page, self.adapter.key
        if self._keys and not self._keys[0].startswith(adapter):
            self._keys = []  # The adapter got other files while the request waited.
        first = (len(self._keys) + 1) * step - 1
        hashes = self.request.block_hashes[first : self.named_hashes : step]
        self._keys += [adapter + each for each in hashes] if adapter else hashes
        return self._keys

    def earlier_keys(self, pages: int) -> Sequence[Any]:
        return self.keys()[:pages]


class Needs:
    """What a hit needs of each pool. `manager` is vLLM's `KVCacheManager`.

    Most pools are needed whole, or for a fixed window. But chunked attention (Llama 4) reads back
    to the start of the chunk in which the hit ends, and a DFlash or DSpark draft reads only the
    window before the end of the request, however short the hit is. The pages from there to the end
    of the hit are that pool's edge, which may be empty. So a lookup has two steps: the other pools
    say where the hit could end, and then the edges are looked for.

    All pages are counted from the start of the request.
    """

    def __init__(self, manager: Any, tables: Sequence[Table], page_size: int) -> None:
        self._managers = manager.coordinator.single_type_managers
        self._tables = tables
        self._page_size = page_size
        self._windows = {t.format.pool: t.window for t in tables if t.window is not None}
        self.has_windows = bool(self._windows)
        self.edges = [table for table in tables if table.has_edge]

    def missing(self, ticket: VllmTicket, end: int | None = None) -> Prefix:
        """The pages from the device's last to `end`. Without one, all that may hit, but no edge."""
        first = ticket.device_tokens // self._page_size
        last = first if end is None else end
        edges = {t.format.pool: last - self._edge_start(t, ticket, last) for t in self.edges}
        # vLLM must compute the last token, or it would rewrite a shared block or advance a state
        # twice.
        if end is None:
            end = ticket.request.get_max_cache_hit_length() // self._page_size
        return Prefix(ticket.keys()[first:end], self._windows | edges, ticket.device_tokens)

    def whole(self, ticket: VllmTicket) -> Prefix:
        """What the longest hit would need if the device had nothing."""
        cold = replace(ticket, device_tokens=0)
        return self.missing(cold, ticket.request.get_max_cache_hit_length() // self._page_size)

    def longest_with_edges(
        self, ticket: VllmTicket, ends: Sequence[int], requests: Requests
    ) -> int | None:
        """The last of the ascending `ends` whose edges are whole in RAM."""

        def first_gap(table: Table, end: int) -> int:
            start = self._edge_start(table, ticket, end)
            return start + requests.pages_in_ram(table.format.pool, ticket.keys()[start:end])

        limit = None
        for end in reversed(ends):
            if limit is None or end <= limit:
                limit = min(first_gap(table, end) for table in self.edges)
                if limit == end:
                    return end
        return None

    def runs(self, request: Any, groups: Sequence[Sequence[Any]], prefix: Prefix) -> list[Run]:
        """Where to load `prefix`. `groups` are the request's tables of blocks."""
        # vLLM has given a draft the window before the hit's end, which nobody has stored. Left in
        # the request's table, those blocks could enter vLLM's own cache unwritten.
        for table in self.edges:
            if table.kind == "draft":
                manager = self._managers[table.group]
                manager.remove_skipped_blocks(request.request_id, request.num_tokens)
        return [self._run(table, groups[table.group], prefix) for table in self._tables]

    def has_gap(self, request: Any, groups: Sequence[Sequence[Any]]) -> bool:
        """Whether the next token reads a block that the request lacks, and so gets wrong KV.

        vLLM computes the last token of a prompt from a prefill server again, with the blocks of
        the window after it.
        """
        for table in self._tables:
            if table.kind in ("window", "chunk"):
                manager = self._managers[table.group]
                first = manager.get_num_skipped_tokens(request.num_computed_tokens)
                if groups[table.group][first // manager.block_size].is_null:
                    return True
        return False

    def _run(self, table: Table, blocks: Sequence[Any], prefix: Prefix) -> Run:
        first = prefix.device_tokens // self._page_size
        end = first + len(prefix.keys)
        start = max(first, end - prefix.windows.get(table.format.pool, end))
        targets = [table.block(blocks, page) for page in range(start, end)]
        wants_more = start > first and not table.block(blocks, start - 1).is_null
        if wants_more or any(block.is_null for block in targets):
            raise ValueError(f"vLLM wants other blocks of {table.format.pool} than ucm has")
        keys = prefix.keys[start - first :]
        return Run(table.format.pool, keys, [block.block_id for block in targets])

    def _edge_start(self, table: Table, ticket: VllmTicket, end: int) -> int:
        manager = self._managers[table.group]
        reader = ticket.request.num_tokens if table.kind == "draft" else end * self._page_size
        block = manager.get_num_skipped_tokens(reader) // manager.block_size
        page = -(-(block - table.offset) // table.stride)
        return min(max(page, ticket.device_tokens // self._page_size), end)
