"""Chooses the blocks to store, and keeps vLLM from reusing them until every worker has read them.

Blocks are held by a reference on vLLM's pool, not by delaying the end of their request. That also
covers preempted requests, and the blocks that a sliding window leaves behind.

A prompt's pages are stored in the step that fills them. A window or a recurrent state is stored
where vLLM keeps one itself: before the end of a prompt, at the end of a request, where prompts
branch, and at every `--prefix-cache-retention-interval`.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ucm.cache.base import Cache
from ucm.integration.vllm.events import EventStream
from ucm.integration.vllm.identity import Identity, NoIdentity
from ucm.integration.vllm.messages import Run, Save, Table
from ucm.integration.vllm.tickets import VllmTicket
from ucm.telemetry.events import Events
from ucm.telemetry.faults import contained

# Generated tokens are stored this many at a time, and when their request ends.
DECODE_BATCH_TOKENS = 512
# While late copies hold more than this share of the pool, no more are started.
HELD_SHARE = 0.25
# A copy is late after so many more batches have been planned. Even the fastest takes that long to
# be reported, as it begins after its own batch has run, and vLLM plans one batch ahead.
ON_TIME_BATCHES = 3


@dataclass(slots=True)
class _Held:
    blocks: list[Any]
    readers: int
    batch: int


class Saves:
    def __init__(
        self,
        manager: Any,
        tables: Sequence[Table],
        workers: int,
        cache: Cache,
        identity: Identity | NoIdentity,
        stream: EventStream,
        events: Events,
    ) -> None:
        self._manager = manager
        self._pool = manager.block_pool
        self._tables = tables
        self._workers = workers
        self._cache = cache
        self._identity = identity
        self._stream = stream
        self._events = events
        self._page_size = events.page_size
        self._numbers = itertools.count()
        self._held: dict[int, _Held] = {}
        self._held_blocks = self._batches = 0
        self._unsent: list[Save] = []

    @property
    def are_pending(self) -> bool:
        return bool(self._held)

    @property
    def will_free_blocks(self) -> bool:
        return any(held.blocks[-1].ref_cnt == 1 for held in self._held.values())

    def take(self, is_batch: bool = False) -> list[Save]:
        """For the step that is being planned. It `is_batch` if it computes any token."""
        self._batches += is_batch
        unsent, self._unsent = self._unsent, []
        return unsent

    def after_step(self, ticket: VllmTicket, new_tokens: int) -> None:
        """Offers the pages that are full once the step that is being planned has run."""
        offered, size = ticket.offered_pages, self._page_size
        tokens = ticket.request.num_computed_tokens + new_tokens
        # With a draft model, the prompt's last page may get its key only from the answer. Its
        # window is gone a few tokens later.
        owes_prompt = offered is None or offered < ticket.prompt_tokens // size
        if owes_prompt or tokens - (offered or 0) * size > DECODE_BATCH_TOKENS:
            self._catch_up(ticket, tokens)

    @contained("an offload", None)
    def _catch_up(self, ticket: VllmTicket, tokens: int) -> None:
        request = ticket.request
        if ticket.offered_pages is None:
            if request.num_computed_tokens // self._page_size > ticket.restored_pages:
                # Another connector loads during this step, and says only later if that has failed.
                ticket.wishes = ticket.wishes._replace(store=False)
            # The store may have lost pages that the device has kept. They are stored again.
            restored = ticket.keys()[: ticket.restored_pages]
            ticket.offered_pages = self._cache.requests.stored_pages(restored) if restored else 0
        if not self._is_behind:
            self._offer(ticket, tokens, is_last=False)

    @contained("an offload", None)
    def at_end(self, ticket: VllmTicket) -> None:
        request = ticket.request
        tokens = request.num_computed_tokens - request.num_in_flight_tokens
        if ticket.offered_pages is None or tokens <= 0:
            return  # It has not run, or was preempted: its blocks may hold anything.
        self._offer(ticket, tokens, is_last=True)
        pages, groups = tokens // self._page_size, self._manager.get_blocks(request.request_id)
        states = []
        for table in self._tables if pages else ():
            if table.kind == "state":
                # This gives the last state that decoding has passed its hash, if vLLM still has it.
                self._manager.coordinator.single_type_managers[table.group].cache_blocks_on_free(
                    request
                )
                block = table.block(groups.blocks[table.group], pages - 1)
                states.append((table.group, block.block_id, pages * self._page_size))
        self.offer_states(ticket, dict.fromkeys(states))

    @contained("an offload", None)
    def offer_states(self, ticket: VllmTicket, states: Iterable[tuple[int, int, int]]) -> None:
        """Recurrent states exist only where vLLM says: (group, block id, tokens before it)."""
        keys = ticket.keys()
        for group, block_id, tokens in states:
            pages, rest = divmod(tokens, self._page_size)
            if rest or not 0 < pages <= len(keys):
                continue
            # A block that vLLM has reused since it made the offer no longer has this hash.
            digest = ticket.request.block_hashes[pages * ticket.hashes_a_page - 1]
            if (self._pool.blocks[block_id].block_hash or b"").startswith(digest):
                names = [table.format.pool for table in self._tables if table.group == group]
                runs = [Run(name, keys[pages - 1 : pages], [block_id]) for name in names]
                self._hold(ticket, runs, pages)

    def acknowledge(self, acks: Counter[int]) -> None:
        for number, count in acks.items():
            if (held := self._held.get(number)) is not None:  # `release_all` may have come first.
                held.readers -= count
                if held.readers == 0:
                    self._release(number)

    def release_all(self, but: Container[int]) -> None:
        """The workers have finished these saves, although their reports may still be on the way."""
        for number in [number for number in self._held if number not in but]:
            self._release(number)

    def _release(self, number: int) -> None:
        blocks = self._held.pop(number).blocks
        self._held_blocks -= len(blocks)
        self._pool.free_blocks(reversed(blocks))  # so that vLLM evicts a tail first

    @property
    def _is_behind(self) -> bool:
        if self._held_blocks <= (most := HELD_SHARE * self._pool.num_gpu_blocks):
            return False
        on_time = self._batches - ON_TIME_BATCHES
        return sum(len(held.blocks) for held in self._held.values() if held.batch < on_time) > most

    def _may_store(self, ticket: VllmTicket) -> bool:
        return ticket.wishes.store and self._identity.namespace is not None

    def _offer(self, ticket: VllmTicket, tokens: int, is_last: bool) -> None:
        if ticket.offered_pages is None or not self._may_store(ticket):
            return
        # Under async scheduling and speculation, the count runs ahead of the known tokens.
        keys, prompt_pages = ticket.keys(), ticket.prompt_tokens // self._page_size
        pages = range(ticket.offered_pages, min(tokens // self._page_size, len(keys)))
        if not pages and not (is_last and pages.stop > prompt_pages):
            return
        if ticket.wishes.label.keep_s and pages.start < prompt_pages < pages.stop:
            self._offer(ticket, prompt_pages * self._page_size, is_last=False)
            pages = range(prompt_pages, pages.stop)
        request = ticket.request
        ends = [request.num_prompt_tokens - 1, request.shared_prefix_boundary]
        ends = [end // self._page_size for end in ends] + [pages.stop] * is_last
        # A window reaches back into pages that were restored, and the store may have lost those.
        # The last one reaches into pages that were passed over, as the end was not known then.
        reaches_back = is_last or pages.start <= ticket.restored_pages
        groups = self._manager.get_blocks(request.request_id).blocks
        runs = [
            run
            for table in self._tables
            if table.kind != "state"
            for run in _runs(table, groups[table.group], keys, pages, ends, reaches_back)
        ]
        ticket.offered_pages = pages.stop
        self._stream.expect(ticket, pages)
        self._hold(ticket, runs, pages.stop)

    def _hold(self, ticket: VllmTicket, runs: Sequence[Run], end: int) -> None:
        if not runs or not self._may_store(ticket):
            return
        if self._is_behind:
            return self._events.offload_dropped("queue_full", max(len(run.keys) for run in runs))
        ids = dict.fromkeys(block for run in runs for block in run.blocks)
        number, blocks = next(self._numbers), [self._pool.blocks[block] for block in ids]
        self._pool.touch(blocks)
        self._held[number] = _Held(blocks, self._workers, self._batches)
        self._held_blocks += len(blocks)
        label = ticket.label(end * self._page_size)
        self._unsent.append(Save(number, runs, label, ticket.adapter.number))


def _runs(
    table: Table,
    blocks: Sequence[Any],
    keys: list[bytes],
    pages: range,
    ends: Sequence[int],
    reaches_back: bool,
) -> Iterator[Run]:
    """Of a window, only what vLLM caches itself and what lies just before one of `ends`.

    A hit can end anywhere in a chunk, so all of that is stored.
    """
    name, window = table.format.pool, table.window
    if window is None:
        if ids := [table.block(blocks, page).block_id for page in pages]:
            parent = keys[pages.start - 1] if pages.start else None
            yield Run(name, keys[pages.start : pages.stop], ids, parent)
        return
    kept: dict[bytes, int] = {}
    for page in range(max(0, pages.start - window * reaches_back), pages.stop):
        block = table.block(blocks, page)
        is_wanted = block.block_hash is not None or any(0 < end - page <= window for end in ends)
        if (is_wanted or table.kind == "chunk") and not block.is_null:
            kept[keys[page]] = block.block_id
    if kept:
        yield Run(name, list(kept), list(kept.values()))
