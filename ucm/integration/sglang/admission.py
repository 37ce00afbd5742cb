"""A request's way from SGLang's waiting queue into a batch.

A request is held in the queue until every rank has read its pages into RAM, and others go past it.
Which requests are held decides the shapes of batches and the order of collectives, so it must be
the same on all ranks. It therefore depends only on SGLang's prefix tree, on the order of calls and
on the `Vote`, and never on what this rank's store holds.

SGLang matches a request against its cache several times, for example to rank the queue. Only the
*match for admission*, just before the request joins a batch, is logged and may lead to a load.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from sglang.srt.mem_cache.base_prefix_cache import MatchResult

from ucm.cache.base import Cache, Outcome, Prefix
from ucm.config.settings import RECEIPT
from ucm.integration.patching import Original
from ucm.integration.sglang import legacy
from ucm.integration.sglang.heads import Heads
from ucm.integration.sglang.length_limit import LengthLimit
from ucm.integration.sglang.offers import keys_up_to
from ucm.integration.sglang.pools.base import PoolSet
from ucm.integration.sglang.receipts import attach_receipt
from ucm.integration.sglang.reports import Reports
from ucm.integration.sglang.resume_points import ResumePoints
from ucm.integration.sglang.ticket import SglangTicket, State, ticket_of
from ucm.integration.sglang.votes import Vote, lookup_transfers

_LONGEST_WINDOW_PAGES = 4096


class _ProbedResult(MatchResult):
    """Carries the page keys of a probe through SGLang's match, which then need not hash again."""

    keys: Sequence[str] = ()


class Admission:
    """A method that takes `original` is a hook. `wrapper` is SGLang's object around the linker."""

    def __init__(
        self,
        cache: Cache,
        pools: PoolSet,
        vote: Vote,
        limit: LengthLimit | None,
        resume_points: ResumePoints,
        reports: Reports,
    ) -> None:
        self.vote = vote
        self._cache = cache
        self._pools = pools
        self._limit = limit
        self._resume_points = resume_points
        self._reports = reports
        self._requests: WeakValueDictionary[str, Any] = WeakValueDictionary()
        self._held: dict[str, Any] = {}  # oldest first
        self._hurried: dict[str, Any] = {}  # those that the scheduler last had room for
        self._heads = Heads(cache, vote.replica)

    # In the queue

    def enqueue(self, original: Original, wrapper: Any, req: Any) -> None:
        """The request enters the queue, for the first time or after a retraction."""
        self.release(req.rid)
        self._requests[req.rid] = req
        ticket = ticket_of(req)
        ticket.state, ticket.prefetch = State.WAITING, None
        ticket.probed_tokens, ticket.keys = -1, ()
        if self.vote.holds:
            if wrapper.load_mode == "prefetch":
                ticket.prefetch = functools.partial(original, wrapper)
            ticket.may_mix = not (ticket.prefetch or self._limit) and self._heads.suit(req)
            _probe(wrapper, req)
            self._ask(wrapper, req, self._cache.requests.arrive)
        if not ticket.is_held:
            original(wrapper, req)

    def step(self, wrapper: Any) -> None:
        """Called once a scheduler step, before any request is admitted."""
        if self._held:
            for req in [req for req in self._held.values() if self._is_outdated(ticket_of(req))]:
                self._start_over(wrapper, req)
        if self._held:
            self._count(wrapper)
        self.vote.end_step()

    def plan_prefill(self, original: Original, scheduler: Any, *args: Any, **named: Any) -> Any:
        """Around the scheduler's pass over its queue."""
        heads, running_batch = self._heads, args[1] if args[1:] else named["running_batch"]
        heads.begin_pass(scheduler)
        if heads.running is not None:
            if heads.running.inflight_steps:  # SGLang must not admit it again before that ends.
                return None, running_batch
            req = heads.requeue(scheduler)
            running_batch.batch_is_full = False
            _probe(scheduler.tree_cache.linker, req)
            self._ask(scheduler.tree_cache.linker, req, self._cache.requests.fetch)
            self._hurried = {req.rid: req} | self._hurried
        if self._hurried:
            hurried, self._hurried = self._hurried, {}
            heads.choose(scheduler, (req for rid, req in hurried.items() if rid in self._held))
        return original(scheduler, *args, **named)

    def add(self, original: Original, adder: Any, req: Any, *args: Any, **named: Any) -> Any:
        """Around the attempt to add a matched request to the batch."""
        if req is not self._heads.chosen and not ticket_of(req).head_end:
            return original(adder, req, *args, **named)
        result = self._heads.add(original, adder, req, *args, **named)
        if req is self._heads.running:
            self._held.pop(req.rid, None)
        return result

    def preempt(self, original: Original, adder: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
        """SGLang preempts before it asks `may_admit`, and would do so again at every step."""
        if req.rid not in self._held:
            return original(adder, req, *args, **kwargs)
        self.vote.hurry(ticket_of(req))
        return False

    def may_admit(self, original: Original, tree: Any, request: Any) -> bool:
        """The scheduler has room for the request, and skips it if this returns False."""
        if (req := self._requests.get(request.rid)) is None:
            return original(tree, request)
        ticket = ticket_of(req)
        if self.vote.holds and not ticket.is_held and ticket.prefetch is None:
            self._look_again(tree.linker, req)
        if ticket.is_held:
            self._hurry(tree.linker, req)
        if not ticket.is_held and req is self._heads.chosen:
            self._heads.chosen = None  # Its read has ended meanwhile.
        if (ticket.is_held and req is not self._heads.chosen) or not original(tree, request):
            return False
        ticket.state = State.CLEARED
        return True

    def can_chunk(self, original: Original, scheduler: Any, req: Any) -> Any:
        """Only a prefill server can run a request's next chunk while its stages still load."""
        return scheduler.disaggregation_mode.value == "prefill" and original(scheduler, req)

    def release_request(self, original: Original, wrapper: Any, request: Any) -> Any:
        self.release(legacy.request_id(request))
        return original(wrapper, request)

    def release(self, rid: str) -> None:
        """The request has been given its load, will get none, or has ended."""
        if (req := self._requests.get(rid)) is None or rid == self._heads.moving:
            return
        ticket = ticket_of(req)
        if self._held.pop(rid, None) is not None:
            ticket.state = State.WAITING
        self.vote.withdraw(ticket)
        self._cache.requests.finish(ticket)

    # Matching

    def next_round(
        self, original: Original, req: Any, tree_cache: Any, *args: Any, **kw: Any
    ) -> Any:
        """Around each of a request's prefix matches, except those for ranking the queue."""
        self._reports.trace_prompt(req)
        if (ticket := ticket_of(req)).wishes.hints and not ticket.is_obeyed:
            self._cache.requests.obey(ticket, self._windows(tree_cache.linker))
        if not self.vote.is_for_admission(req):
            return original(req, tree_cache, *args, **kw)
        result = original(req, tree_cache, *args, **kw)
        ticket_of(req).state = State.MATCHED
        wrapper = tree_cache.linker
        if req is self._heads.chosen and self._heads.fits(req, tree_cache):
            return result
        self._resume_points.place_branch_point(wrapper, req)
        if RECEIPT in req.rid:
            attach_receipt(self._cache, self._pools, wrapper, req)
        self._reports.matched(wrapper, req)
        if not wrapper.has_hit(req.rid):
            self.release(req.rid)
        return result

    def match(self, original: Original, wrapper: Any, key: Any, req: Any, result: Any) -> Any:
        """Around SGLang's external match, which looks pages up and lets the ranks agree."""
        ticket, device_tokens = ticket_of(req), result.device_prefix_len
        if not ticket.is_named or (self._limit is not None and self._limit.excludes(req)):
            wrapper.hit_markers.pop(req.rid, None)
            return result
        ticket.device_keys = partial(keys_up_to, wrapper.cache, result.last_device_node)
        if ticket.state is State.PROBING:
            wrapper.hit_markers.pop(req.rid, None)
            if device_tokens != ticket.probed_tokens:
                key, _ = key.maybe_to_bigram_view(wrapper.cache.tree_core.is_eagle)
                has_tail = device_tokens < len(key)
                ticket.keys = wrapper._tail_hashes(key, result, device_tokens) if has_tail else ()
                ticket.probed_tokens = device_tokens
            return result
        if self._requests.get(req.rid) is not req:
            self._requests[req.rid] = req
        ticket.matched_tokens = device_tokens
        if device_tokens == ticket.probed_tokens:
            result = _ProbedResult._make(result)
            result.keys = ticket.keys
        return self.vote.match(original, wrapper, key, req, result)

    def tail_hashes(
        self, original: Original, wrapper: Any, key: Any, result: Any, device_hit_len: int
    ) -> Any:
        pages = (len(key) - device_hit_len) // wrapper.cache.page_size
        if isinstance(result, _ProbedResult) and 0 < pages == len(result.keys):
            return result.keys
        return original(wrapper, key, result, device_hit_len)

    def sought(self, rid: str, transfers: Sequence[Any]) -> tuple[SglangTicket, Prefix] | None:
        """Who seeks which pages in a lookup or a load, for which SGLang names only an id."""
        if (req := self._requests.get(rid)) is None:
            return None
        ticket, prefix = ticket_of(req), self._pools.prefix(transfers)
        matched_tokens = ticket.matched_tokens  # In prefetch mode there is no external match.
        prefix.device_tokens = req.prefix_len if matched_tokens is None else matched_tokens
        return ticket, prefix

    def _windows(self, wrapper: Any) -> Mapping[str, int]:
        """How many pages a long prefix needs of each window and state."""
        if not self._cache.requests.has_windows:
            return {}
        return self._pools.prefix(lookup_transfers(wrapper, [""] * _LONGEST_WINDOW_PAGES)).windows

    # Holding

    def _ask(self, wrapper: Any, req: Any, fetch: Callable[[SglangTicket, Prefix], None]) -> None:
        """Fetches what the last probe missed, and holds the request if any rank may be reading."""
        ticket, prefix = ticket_of(req), Prefix(())
        if ticket.keys:
            has_windows = self._cache.requests.has_windows
            transfers = lookup_transfers(wrapper, ticket.keys) if has_windows else ()
            prefix = self._pools.prefix(transfers, ticket.keys)
        prefix.device_tokens = max(ticket.probed_tokens, 0)
        fetch(ticket, prefix)
        if ticket.keys and self.vote.ask(wrapper, req, prefix):
            ticket.state = State.UNVOTED
            self._held[req.rid] = req

    def _look_again(self, wrapper: Any, req: Any) -> None:
        """Batches that ran while it waited may have pushed its pages off the device or from RAM."""
        ticket, requests = ticket_of(req), self._cache.requests
        if self._is_outdated(ticket):
            self._start_over(wrapper, req)
        elif requests.wants_second_look(ticket):
            tokens_before = ticket.probed_tokens
            if tokens_before:  # Otherwise the device had nothing to lose.
                _probe(wrapper, req)
            if not self.vote.pins_hits:
                self._ask(wrapper, req, requests.fetch)
            elif ticket.probed_tokens < tokens_before:
                self._start_over(wrapper, req)

    def _is_outdated(self, ticket: SglangTicket) -> bool:
        """Whether a flush or new weights have withdrawn the pins that it counted on."""
        return ticket.epoch not in (None, self._cache.requests.epoch)

    def _start_over(self, wrapper: Any, req: Any) -> None:
        self.release(req.rid)
        _probe(wrapper, req)
        self._ask(wrapper, req, self._cache.requests.fetch)

    def _hurry(self, wrapper: Any, req: Any) -> None:
        """The scheduler would admit this held request now."""
        ticket = ticket_of(req)
        if ticket.prefetch is None:
            self._hurried[req.rid] = req
            if ticket.state is State.UNVOTED and self.vote.counts_any_time:
                self._count(wrapper)
            if ticket.is_held and self.vote.hurry(ticket):
                self._let_go(req)
        elif wrapper.cache_linker.prefetch_policy == "best_effort":
            self.release(req.rid)
            self._cache.requests.settle(ticket, Outcome.TIMEOUT)
        else:
            # Its prefetch takes device slots, which this pass of the scheduler may have promised
            # to others. So only `step` lets it go.
            self.vote.hurry(ticket)

    def _count(self, wrapper: Any) -> None:
        held = list(self._held.values())
        for req, may_go in zip(held, self.vote.count(wrapper, held), strict=True):
            if may_go:
                self._let_go(req)
            else:
                ticket_of(req).state = State.HELD

    def _let_go(self, req: Any) -> None:
        ticket = ticket_of(self._held.pop(req.rid))
        ticket.state = State.WAITING
        req.external_hit_end = None  # SGLang's ranking has cached a lookup from before the read.
        if ticket.prefetch is not None:
            ticket.prefetch(req)


def _probe(wrapper: Any, req: Any) -> None:
    """Lets SGLang match the request on the device. `match` stops it before the external lookup."""
    ticket, load_mode, last_node = ticket_of(req), wrapper.load_mode, req.last_node
    ticket.state = State.PROBING
    wrapper.load_mode = "layer_wise"  # In prefetch mode the tree would not call `match`.
    try:
        req.init_next_round_input(wrapper.cache, cow_mamba=False)
    finally:
        ticket.state = State.WAITING
        wrapper.load_mode = load_mode
        req.last_node = last_node  # Deep in a queue, ranking matches only requests without one.
