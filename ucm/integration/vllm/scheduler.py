"""The scheduler's side: it fetches and finds each request's prefix, and plans the workers' copies.

Every load is what vLLM calls asynchronous. That is the only kind from whose failure vLLM recovers
under any scheduling, and it needs no call for each layer, so full CUDA graphs stay on.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from vllm.v1.request import RequestStatus

from ucm.cache.base import LEFT_AFTER_RECHECK, Alarm, Cache, Claim, Outcome, Prefix
from ucm.config.settings import RECEIPT
from ucm.integration.vllm import compat, siblings
from ucm.integration.vllm.adapters import NO_ADAPTER, Adapter, Use
from ucm.integration.vllm.events import EventStream
from ucm.integration.vllm.heads import Heads
from ucm.integration.vllm.hosts import Hosts
from ucm.integration.vllm.identity import Identity, NoIdentity
from ucm.integration.vllm.messages import Acks, Load, Plan, Prefills, Table
from ucm.integration.vllm.saves import Saves
from ucm.integration.vllm.tickets import Needs, VllmTicket
from ucm.integration.vllm.wishes import wishes_of
from ucm.store import TierCounts
from ucm.telemetry.events import Events
from ucm.telemetry.faults import contained


class Scheduler:
    """`manager` is vLLM's `KVCacheManager`. Without a cache there are no `tables`."""

    def __init__(
        self,
        manager: Any,
        tables: Sequence[Table],
        workers: int,
        cache: Cache,
        identity: Identity | NoIdentity,
        events: Events,
        deputies: int = 0,
        may_mix: bool = False,
    ) -> None:
        self.cache = cache
        self.hosts = Hosts(deputies, cache, events.page_size)
        self.identity = identity
        self._stream = EventStream(manager, cache, tables, events.page_size)
        self.saves = Saves(manager, tables, workers, cache, identity, self._stream, events)
        self._manager = manager
        self._page_size = events.page_size
        self._hash_size = manager.block_pool.hash_block_size
        self._sole_adapters: dict[int, Adapter | None] = {}  # by the workers' id for them
        self._needs = Needs(manager, tables, events.page_size)
        # Other hosts would have to follow the head, and edges need a second read after the first.
        self.heads = Heads(events.page_size, may_mix and not (deputies or self._needs.edges))
        alignment = manager.kv_cache_config.cache_hit_alignment_tokens or events.page_size
        has_states = any(table.kind == "state" for table in tables)
        self._has_states_within_pages = has_states and alignment < events.page_size
        self._tickets: dict[str, VllmTicket] = {}
        self._running: set[str] = set()
        self._claims: dict[str, Claim] = {}  # They outlive a request that is aborted in mid-load.
        self._loads: list[Load] = []
        self._loading: set[str] = set()  # until the workers have answered
        self._parked: set[str] = set()  # until they run or end
        cache.requests.watch_queue(self._count_requests)

    @property
    def has_copies(self) -> bool:
        return bool(self._loading) or self.saves.are_pending

    @property
    def parked(self) -> set[str]:
        """The requests that hold blocks for a load and do not run, aborted ones included."""
        return self._loading | self._parked

    @contained("a new request", None)
    def arrive(self, request: Any) -> None:
        if not self.saves.are_pending:
            self._heed_alarm()
        tokens, hash_size = self.identity.named_tokens(request), self._hash_size
        ticket = self._tickets[request.request_id] = VllmTicket(
            rid=request.request_id,
            prompt_tokens=request.num_prompt_tokens,
            wishes=wishes_of(request),
            may_expire=False,
            may_mix=self.heads.suit(request),
            request=request,
            adapter=self.identity.adapter_of(request),
            hashes_a_page=self._page_size // hash_size,
            named_hashes=None if tokens is None else tokens // hash_size,
            # vLLM would discard a hit for a request that wants the log-probabilities of its prompt.
            may_load=not request.skip_reading_external_kv,
        )
        self.identity.poll()
        if ticket.adapter is not NO_ADAPTER:
            self._bar_rivals_from_hits(ticket)
        if mark := self.cache.deletion_mark(ticket.wishes):
            request.cache_salt = (request.cache_salt or "") + mark
            request.block_hashes.clear()
            request.update_block_hashes()
        if ticket.wishes.hints:
            self.cache.requests.obey(ticket, self._needs.missing(ticket).windows)
            self.hosts.obey(ticket)
        if _wants_hit(ticket) and self.cache.requests.has_lower_tiers:
            prefix = Prefix(())
            if self.cache.requests.may_read(ticket.keys()):  # vLLM's own lookup takes far longer.
                ticket.device_tokens = compat.device_hit_tokens(self._manager, request)
                prefix = self._needs.missing(ticket)
            self.cache.requests.arrive(ticket, prefix)
            self.hosts.fetch(ticket, prefix)

    @contained("a lookup", 0)
    def match(self, request: Any, device_tokens: int) -> int | None:
        """How many more tokens ucm has, or None to hold the request. vLLM may ask many times."""
        ticket, requests = self._tickets[request.request_id], self.cache.requests
        ticket.device_tokens, ticket.offered_pages = device_tokens, None
        self._running.discard(ticket.rid)
        self.heads.forget(request)
        self.identity.poll()
        prefix = self._needs.missing(ticket)
        if not (_wants_hit(ticket) and prefix.keys):
            return 0
        if requests.has_lower_tiers and not self._is_fetched(ticket, prefix):
            if end := ticket.may_mix and requests.head_end(ticket, device_tokens):
                return self._begin_head(ticket, prefix, end)
            if requests.poll(ticket) is Outcome.PENDING:
                return None
        lengths = self.hosts.possible(ticket, prefix, requests.lookup(ticket, prefix))
        pages = self._with_edges(ticket, lengths) if self._needs.edges else max(lengths, default=0)
        if pages is None or not self._is_on_every_host(ticket, pages):
            return None
        if self._needs.has_windows:
            self._choose_resume_point(ticket, prefix, pages)
        return pages * self._page_size

    def admit(self, request: Any, groups: Sequence[Sequence[Any]], tokens: int) -> None:
        """vLLM has given the request its blocks, and parks it until `tokens` have been loaded."""
        load = Load(request.request_id)
        if tokens:
            self._loads.append(load)  # Whatever happens next, the workers must answer for it.
            self._loading.add(load.rid)
            self._parked.add(load.rid)
        else:
            self._parked.discard(load.rid)
            if request not in self.heads:
                self._running.add(load.rid)
        if request.num_computed_tokens == 0:  # It is not, when vLLM calls again after a load.
            self._admit(request, groups, tokens, load)
        else:
            self._resume(request, groups)

    @contained("admitting a request", None)
    def _resume(self, request: Any, groups: Sequence[Sequence[Any]]) -> None:
        """The load may have been another connector's."""
        ticket = self._tickets[request.request_id]
        pages = request.num_computed_tokens // self._page_size
        ticket.restored_pages = max(ticket.restored_pages, pages)
        if self._needs.has_gap(request, groups):
            ticket.wishes = ticket.wishes._replace(store=False)

    @contained("admitting a request", None)
    def _admit(
        self, request: Any, groups: Sequence[Sequence[Any]], tokens: int, load: Load
    ) -> None:
        ticket, requests, size = self._tickets[load.rid], self.cache.requests, self._page_size
        ticket.restored_pages = (ticket.device_tokens + tokens) // size
        ticket.hit_tokens, first = tokens, ticket.device_tokens // size
        self._stream.expect(ticket, range(first, ticket.restored_pages))
        prefix = self._needs.missing(ticket, ticket.restored_pages)
        is_last = request not in self.heads
        if is_last:
            self._report(ticket)
        claim = requests.claim(ticket, prefix) if tokens else None
        if is_last:
            requests.finish(ticket)
        if claim is None:
            self.hosts.end(load.rid)
        else:
            self._claims[load.rid] = claim
            load.runs = self._needs.runs(request, groups, prefix)
            load.claim, load.adapter = claim.for_workers(), ticket.adapter.use(request.lora_request)
        if ticket.head_end:
            self.heads.count_hit(ticket, tokens)

    def _report(self, ticket: VllmTicket) -> None:
        """The request will not come back to the queue for more."""
        requests, size, tokens = self.cache.requests, self._page_size, ticket.request.num_tokens
        ticket.may_mix = False
        if RECEIPT in ticket.rid and not ticket.is_reported and _wants_hit(ticket):
            ticket.receipt = requests.receipt(ticket, self._needs.whole(ticket))
        on_device = ticket.keys()[: ticket.device_tokens // size]
        requests.report(ticket, ticket.device_tokens, ticket.hit_tokens, tokens, *on_device[-1:])
        kept = ticket.keys()[: ticket.prompt_tokens // size]
        requests.keep(ticket, kept)
        self.hosts.keep(ticket, kept)

    def _begin_head(self, ticket: VllmTicket, prefix: Prefix, end: int) -> int:
        """Returns the hit in RAM that comes before the head."""
        self.heads.allow(ticket.request, end)
        pages = (end - ticket.device_tokens) // self._page_size
        lengths = self.cache.requests.lookup(ticket, prefix)
        return max((each for each in lengths if each < pages), default=0) * self._page_size

    def _took_head(self, ticket: VllmTicket, first: int, tokens: int) -> None:
        request, requests = ticket.request, self.cache.requests
        if first + tokens < request.num_tokens:
            hit_tokens, ticket.hit_tokens = ticket.hit_tokens, 0
            requests.took_head(ticket, first - hit_tokens, hit_tokens, first + tokens)
        else:  # vLLM could not end the chunk sooner, or another connector had the pages.
            self.heads.forget(request)
            self._running.add(ticket.rid)
            self._report(ticket)
            requests.finish(ticket)

    def tiers(self, request: Any) -> TierCounts | None:
        claim = self._claims.get(request.request_id)
        return claim.tiers if claim else None

    def plan(self, output: Any) -> Plan:
        """`output` is vLLM's `SchedulerOutput` for this step."""
        prefills = self._step(output) or ()
        loads, self._loads = self._loads, []
        saves = self.saves.take(bool(output.num_scheduled_tokens))
        orders = self.hosts.take(self._count_requests)
        namespace = self.identity.namespace if loads or saves or orders else None
        scheduled = output.num_scheduled_tokens
        adapters = self._adapters(scheduled)
        plan = Plan(loads, saves, namespace, bool(scheduled), prefills, adapters, orders)
        plan.rechecks = self.cache.requests.take_rechecks()
        self._heed_alarm()
        return plan

    @contained("a recheck", None)
    def _heed_alarm(self) -> None:
        """Call it only when all planned copies have been given their namespace."""
        if (alarm := self.cache.requests.take_alarm()) is Alarm.NONE:
            return
        pool = self._manager.block_pool
        pool.evict_blocks(set(range(pool.num_gpu_blocks)))
        if alarm is Alarm.LEAVE and isinstance(self.identity, Identity):
            for ticket in self._tickets.values():
                if ticket.restored_pages:  # What follows wrong KV is wrong too.
                    ticket.wishes = ticket.wishes._replace(store=False)
            self.cache.leave_namespace()
            self.identity.tracker.leave(LEFT_AFTER_RECHECK)

    def _adapters(self, rids: Iterable[str]) -> list[Use]:
        if not self._sole_adapters:
            return []
        tickets = filter(None, map(self._tickets.get, rids))
        uses = filter(None, (each.adapter.use(each.request.lora_request) for each in tickets))
        return list({(use.number, use.lora.lora_int_id): use for use in uses}.values())

    def _bar_rivals_from_hits(self, ticket: VllmTicket) -> None:
        """Requests for two adapters with one id all get whichever a worker happens to read."""
        lora_id = ticket.request.lora_request.lora_int_id
        if self._sole_adapters.setdefault(lora_id, ticket.adapter) is ticket.adapter:
            return
        rivals = [
            each
            for each in self._tickets.values()
            if each.adapter is not NO_ADAPTER and each.request.lora_request.lora_int_id == lora_id
        ]
        is_sole = all(each.adapter is ticket.adapter for each in rivals)
        self._sole_adapters[lora_id] = ticket.adapter if is_sole else None
        for each in rivals:
            each.may_load &= is_sole

    @contained("planning a step", None)
    def _step(self, output: Any) -> Prefills:
        prefills = []
        if output.num_scheduled_tokens:
            self.cache.requests.count_batch()
        for rid, new_tokens in output.num_scheduled_tokens.items():
            if (ticket := self._tickets.get(rid)) is not None:
                if (computed := ticket.request.num_computed_tokens) < ticket.prompt_tokens:
                    prefills.append((new_tokens, computed))
                    if ticket.request in self.heads:
                        self._took_head(ticket, computed, new_tokens)
                self.saves.after_step(ticket, new_tokens)
        for rid, states in output.kv_connector_block_state.boundary_state_offloads.items():
            if (ticket := self._tickets.get(rid)) is not None:
                self.saves.offer_states(ticket, states)
        self.cache.requests.step()
        return prefills

    @contained("reading the workers' reports", None)
    def acknowledge(self, acks: Acks) -> None:
        self.hosts.hear(acks.answers, acks.steps)
        self.saves.acknowledge(acks.saves)
        self.identity.on_step(acks.adapters)
        self.cache.requests.compared(acks.comparisons)
        self.cache.requests.copied(acks.copy_page_s)
        for prefills, seconds in acks.steps:
            self.cache.requests.prefilled(prefills, seconds)

    @contained("ending a load", None)
    def end_loads(self, ended: Iterable[str], failed: Iterable[str]) -> None:
        for rid in self._loading.intersection(failed):
            if (ticket := self._tickets.get(rid)) is not None:
                ticket.may_load = False  # The same pages would be offered, and fail, for ever.
        for rid in ended:
            self._loading.discard(rid)
            if (claim := self._claims.pop(rid, None)) is not None:
                claim.release()
                self.hosts.end(rid, claim.prefix)

    @contained("ending a request", None)
    def finish(self, request: Any) -> dict[str, Any] | None:
        """Returns the `kv_transfer_params` of the reply."""
        self._running.discard(request.request_id)
        self._parked.discard(request.request_id)
        self.hosts.end(request.request_id)
        self.heads.forget(request)
        if (ticket := self._tickets.pop(request.request_id, None)) is None:
            return None
        self.cache.requests.finish(ticket)
        if request.status != RequestStatus.FINISHED_ERROR:
            self.saves.at_end(ticket)
        handed_over = siblings.wishes_to_hand_over(request, ticket.wishes)
        return handed_over or (ticket.receipt and {RECEIPT: ticket.receipt})

    def _count_requests(self) -> tuple[int, int]:
        return len(self._tickets) - len(self._running), len(self._running)

    def _is_fetched(self, ticket: VllmTicket, prefix: Prefix) -> bool:
        requests = self.cache.requests
        may_look = ticket.head_end or requests.poll(ticket) is not Outcome.PENDING
        if may_look and requests.wants_second_look(ticket, ticket.device_tokens):
            ticket.are_edges_fetched = False
            requests.fetch(ticket, prefix)
        return requests.hurry(ticket) is not Outcome.PENDING

    def _is_on_every_host(self, ticket: VllmTicket, pages: int) -> bool:
        if not (pages and self.hosts.deputies):
            return True
        end = ticket.device_tokens // self._page_size + pages
        return self.hosts.all_have(ticket, self._needs.missing(ticket, end))

    def _choose_resume_point(self, ticket: VllmTicket, prefix: Prefix, hit_pages: int) -> None:
        """vLLM keeps a window or a state at one point that we may choose, and then so do we."""
        request, size, first = ticket.request, self._page_size, prefix.device_tokens
        is_chosen = request.shared_prefix_boundary > first + hit_pages * size
        if (shared := self.cache.requests.stored_pages(prefix.keys)) > hit_pages:
            branch = first + shared * size  # Prompts part here.
            request.shared_prefix_boundary = max(request.shared_prefix_boundary, branch)
        elif self._has_states_within_pages and ticket.wishes.store and not is_chosen:
            # The state that vLLM keeps for the prompt's end is seldom at the end of a page.
            request.shared_prefix_boundary = first + len(prefix.keys) * size

    def _with_edges(self, ticket: VllmTicket, lengths: Sequence[int]) -> int | None:
        """The longest of these hits that has its edges too, or None while those are being read."""
        requests, first = self.cache.requests, ticket.device_tokens // self._page_size
        ends = [first + pages for pages in lengths]
        end = self._needs.longest_with_edges(ticket, ends, requests)
        if ends and end != ends[-1] and requests.has_lower_tiers and not ticket.are_edges_fetched:
            ticket.are_edges_fetched = True
            requests.fetch(ticket, self._needs.missing(ticket, ends[-1]))
            if requests.hurry(ticket) is Outcome.PENDING:
                return None
            end = self._needs.longest_with_edges(ticket, ends, requests)
        if end is None:
            return 0
        is_pinned = end - first in requests.lookup(ticket, self._needs.missing(ticket, end))
        return end - first if is_pinned else 0


def _wants_hit(ticket: VllmTicket) -> bool:
    return ticket.may_load and not siblings.is_prefilled_elsewhere(ticket.request)
