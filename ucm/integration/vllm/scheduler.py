"""The scheduler's side: it stages and finds each request's prefix, and plans the workers' copies.

It decides for all ranks, so its finder looks for every part of every pool. Every load is what vLLM
calls asynchronous, since that is the only kind from whose failure vLLM always recovers.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from vllm.v1.request import RequestStatus

from ucm.cache.finder import Claim, Finder
from ucm.cache.shelves import Prefix
from ucm.cache.wishes import read_wishes
from ucm.integration.vllm.identity import Identity
from ucm.integration.vllm.kv_events import Announcer
from ucm.integration.vllm.messages import Acks, Load, Plan, Prefills, Run, Table
from ucm.integration.vllm.saves import Saves
from ucm.integration.vllm.tails import Tails
from ucm.integration.vllm.tickets import Ticket
from ucm.store import TierCounts
from ucm.telemetry.events import Events, Match
from ucm.telemetry.faults import contained


class Scheduler:
    """`manager` is vLLM's `KVCacheManager`."""

    def __init__(
        self,
        manager: Any,
        tables: Sequence[Table],
        workers: int,
        finder: Finder,
        identity: Identity,
        events: Events,
    ) -> None:
        self.finder = finder
        self.identity = identity
        self.announcer = Announcer(manager, finder.shelves, tables[0].group, events.page_size)
        self.saves = Saves(manager, tables, workers, finder.shelves, self.announcer, events)
        self._manager = manager
        self._tables = tables
        self._events = events
        self._page_size = events.page_size
        self._windows = {t.format.pool: t.window for t in tables if t.window is not None}
        self._tails = Tails(manager, tables, finder.shelves, events.page_size)
        self._tickets: dict[str, Ticket] = {}
        self._running: set[str] = set()
        self._claims: dict[str, Claim] = {}  # They outlive a request that is aborted in mid-load.
        self._loads: list[Load] = []
        self._batches = 0
        finder.stagings.count_requests = self._count_requests

    @contained("a new request", None)
    def arrive(self, request: Any) -> None:
        hashes_a_page = self._page_size // self._manager.block_pool.hash_block_size
        # vLLM would discard a hit for a request that wants the log-probabilities of its prompt.
        may_load = not request.skip_reading_external_kv
        wishes = read_wishes(request.kv_transfer_params, request.cache_salt)
        adapter = self.identity.adapter_of(request)
        prompt_pages = request.num_prompt_tokens // self._page_size
        ticket = Ticket(request, adapter, wishes, hashes_a_page, prompt_pages, may_load)
        self._tickets[request.request_id] = ticket
        self.identity.poll()
        if may_load and self.finder.has_lower_tiers:
            _, ticket.device_tokens, _ = self._manager.coordinator.find_longest_cache_hit(
                request.block_hashes, request.get_max_cache_hit_length(), request.num_tokens
            )
            ticket.batches_at_arrival = self._batches
            self._stage(ticket)

    @contained("a lookup", 0)
    def match(self, request: Any, device_tokens: int) -> int | None:
        """How many more tokens ucm has, or None to hold the request. vLLM may ask many times."""
        ticket = self._tickets[request.request_id]
        ticket.device_tokens, ticket.offered_pages = device_tokens, None
        self._running.discard(request.request_id)
        self.identity.poll()
        prefix = self._missing(ticket)
        if not (ticket.may_load and prefix.keys):
            return 0
        if self.finder.has_lower_tiers and not self._is_staged(ticket):
            return None
        lengths = self.finder.lookup(request.request_id, prefix)
        pages = self._pages_with_tails(ticket, lengths) if self._tails else (lengths or [0])[-1]
        if pages is None:
            return None
        if self._windows and (shared := self.finder.shelves.plain_pages(prefix.keys)) > pages:
            # Prompts branch here. vLLM keeps a window or state at such a point, and so do we.
            branch = device_tokens + shared * self._page_size
            request.shared_prefix_boundary = max(request.shared_prefix_boundary, branch)
        return pages * self._page_size

    def admit(self, request: Any, groups: Sequence[Sequence[Any]], tokens: int) -> None:
        """vLLM has given the request its blocks, and parks it until `tokens` have been loaded."""
        load = Load(request.request_id)
        if tokens:
            self._loads.append(load)  # Whatever happens next, the workers must answer for it.
        else:
            self._running.add(request.request_id)
        if request.num_computed_tokens == 0:  # It is not, when vLLM calls again after a load.
            self._admit(request, groups, tokens, load)

    @contained("admitting a request", None)
    def _admit(
        self, request: Any, groups: Sequence[Sequence[Any]], tokens: int, load: Load
    ) -> None:
        rid, ticket = request.request_id, self._tickets[request.request_id]
        ticket.restored_pages = (ticket.device_tokens + tokens) // self._page_size
        ticket.staged_from = None
        self._report(ticket, tokens)
        on_device = ticket.keys()[: ticket.device_tokens // self._page_size]
        self.announcer.expect(ticket, range(len(on_device), ticket.restored_pages))
        self.finder.keep(on_device[: ticket.prompt_pages], ticket.wishes.label)
        prefix = self._missing(ticket, ticket.restored_pages)
        claim = self.finder.claim(rid, prefix) if tokens else None
        self.finder.forget(rid)
        if claim is not None:
            self._claims[rid] = claim
            self._tails.free_unread_blocks(request)
            load.prefix, load.tiers, load.stage_ms = prefix, claim.tiers, claim.stage_ms
            load.saved_ms = claim.saved_ms
            load.runs = [_run(t, groups[t.group], prefix, len(on_device)) for t in self._tables]

    def tiers(self, request: Any) -> TierCounts | None:
        claim = self._claims.get(request.request_id)
        return claim and claim.tiers

    def plan(self, output: Any) -> Plan:
        """`output` is vLLM's `SchedulerOutput` for this step."""
        self._batches += bool(output.num_scheduled_tokens)
        prefills = self._step(output) or ()
        loads, self._loads = self._loads, []
        saves = self.saves.take()
        namespace = self.identity.namespace if loads or saves else None
        return Plan(loads, saves, namespace, bool(output.num_scheduled_tokens), prefills)

    @contained("planning a step", None)
    def _step(self, output: Any) -> Prefills:
        prefills = []
        for rid, new_tokens in output.num_scheduled_tokens.items():
            if (ticket := self._tickets.get(rid)) is not None:
                request = ticket.request
                if request.num_computed_tokens < request.num_prompt_tokens:
                    prefills.append((new_tokens, request.num_computed_tokens))
                self.saves.after_step(ticket, new_tokens)
        for rid, states in output.kv_connector_block_state.boundary_state_offloads.items():
            if (ticket := self._tickets.get(rid)) is not None:
                self.saves.offer_states(ticket, states)
        self.finder.step()
        return prefills

    @contained("reading the workers' reports", None)
    def acknowledge(self, acks: Acks) -> None:
        self.saves.acknowledge(acks.saves)
        self.finder.payoff.copy_page_s = acks.copy_page_s
        for prefills, seconds in acks.steps:
            self.finder.payoff.prefilled(prefills, seconds)

    @contained("ending a load", None)
    def end_loads(self, ended: Iterable[str], failed: Iterable[str]) -> None:
        for rid in failed:
            if (ticket := self._tickets.get(rid)) is not None:
                ticket.may_load = False  # The same pages would be offered, and fail, for ever.
        for rid in ended:
            if (claim := self._claims.pop(rid, None)) is not None:
                claim.hit.release()

    @contained("ending a request", None)
    def finish(self, request: Any) -> None:
        self.finder.forget(request.request_id)
        self._running.discard(request.request_id)
        ticket = self._tickets.pop(request.request_id, None)
        if ticket is not None and request.status != RequestStatus.FINISHED_ERROR:
            self.saves.at_end(ticket)

    def _count_requests(self) -> tuple[int, int]:
        """It is called for every held request in every step."""
        return len(self._tickets) - len(self._running), len(self._running)

    def _missing(self, ticket: Ticket, end: int | None = None) -> Prefix:
        """The pages up to `end`. Without one, all that may hit, and their tails are left out."""
        first = ticket.device_tokens // self._page_size
        windows = self._windows | self._tails.lengths(ticket, first if end is None else end)
        if end is None:  # vLLM must compute the last token, to sample the next.
            end = ticket.request.get_max_cache_hit_length() // self._page_size
        keys = ticket.keys()[first:end]
        return Prefix(keys, windows, label=ticket.label(end), device_tokens=ticket.device_tokens)

    def _pages_with_tails(self, ticket: Ticket, lengths: Sequence[int]) -> int | None:
        """The longest of these hits that has its tails too, or None while those are being read."""
        rid, first = ticket.request.request_id, ticket.device_tokens // self._page_size
        ends = [first + pages for pages in lengths]
        end = self._tails.longest_in_ram(ticket, ends)
        if ends and end != ends[-1] and self.finder.has_lower_tiers and not ticket.are_tails_staged:
            ticket.are_tails_staged = True
            self.finder.stagings.begin(rid, self._missing(ticket, ends[-1]))
            if not self._is_staged(ticket):
                return None
            end = self._tails.longest_in_ram(ticket, ends)
        if end is None:
            return 0
        is_pinned = end - first in self.finder.lookup(rid, self._missing(ticket, end))
        return end - first if is_pinned else 0

    def _stage(self, ticket: Ticket) -> None:
        ticket.staged_from = ticket.device_tokens // self._page_size
        ticket.are_tails_staged = False
        if (prefix := self._missing(ticket)).keys:
            self.finder.stagings.begin(ticket.request.request_id, prefix)

    def _is_staged(self, ticket: Ticket) -> bool:
        """While the request waited, others may have pushed its pages off the device or RAM."""
        rid, stagings = ticket.request.request_id, self.finder.stagings
        if stagings.is_done(rid):
            first = ticket.device_tokens // self._page_size
            others_ran = ticket.batches_at_arrival not in (None, self._batches)
            ticket.batches_at_arrival = None
            lost_device_pages = ticket.staged_from is None or first < ticket.staged_from
            if lost_device_pages or (others_ran and not stagings.covers(rid)):
                self._stage(ticket)
        stagings.hurry(rid)
        return stagings.is_done(rid)

    def _report(self, ticket: Ticket, tokens: int) -> None:
        request = ticket.request
        found, label = (ticket.device_tokens, tokens), ticket.wishes.label
        match = Match(request.request_id, request.num_prompt_tokens, *found, label.tenant)
        if ticket.is_reported:
            self._events.rematched(match, request.num_tokens)
        else:
            ticket.is_reported = True
            prefix = self._missing(ticket) if ticket.may_load else None
            self._events.matched(match._replace(miss=self.finder.miss(match, prefix)))


def _run(table: Table, blocks: Sequence[Any], prefix: Prefix, first: int) -> Run:
    """`prefix` begins at page `first` of the request, and `blocks` is the request's table."""
    end = first + len(prefix.keys)
    start = max(first, end - prefix.windows.get(table.format.pool, end))
    targets = [table.block(blocks, page) for page in range(start, end)]
    wants_more = start > first and not table.block(blocks, start - 1).is_null
    if wants_more or any(block.is_null for block in targets):
        raise ValueError(f"vLLM wants other blocks of {table.format.pool} than ucm has")
    keys = prefix.keys[start - first :]
    return Run(table.format.pool, keys, [block.block_id for block in targets])
