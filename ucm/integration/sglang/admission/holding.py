"""Holds a request in SGLang's queue until every rank has staged its pages. Others go past it.

Which requests are held decides the shapes of batches and the order of collectives, so it must be
the same on all ranks. It therefore depends only on SGLang's prefix tree, on the order of calls and
on votes, and never on what this rank's store holds.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ucm.cache.rank_cache import RankCache
from ucm.cache.stagings import Progress
from ucm.integration.sglang.admission.base import Admission, State, Ticket, lookup_transfers
from ucm.integration.sglang.pools.base import PoolSet
from ucm.integration.sglang.ranks import Replica
from ucm.integration.sglang.wishes import wishes_of
from ucm.telemetry.events import Events


class HoldingAdmission(Admission):
    def __init__(self, cache: RankCache, pools: PoolSet, replica: Replica, events: Events) -> None:
        super().__init__(cache, replica, events)
        self._stagings = cache.stagings
        self._has_windows = cache.shelves.has_windows
        self._pools = pools
        self._held: dict[str, Any] = {}  # the requests that are UNVOTED or HELD, oldest first
        self._being_matched: Ticket | None = None

    def enqueue(self, wrapper: Any, req: Any, prefetch: Callable[[Any], None]) -> None:
        self.release(req.rid)
        ticket = self._issue_ticket(req)
        if wrapper.load_mode == "prefetch":
            ticket.prefetch, ticket.batches_at_enqueue = prefetch, None
        self._look(wrapper, req)
        if ticket.state is State.WAITING:
            prefetch(req)

    def step(self) -> None:
        if self._held:
            self._vote()

    def may_preempt(self, rid: str) -> bool:
        # SGLang preempts before it asks `may_admit`, and would do so again at every step.
        if rid not in self._held:
            return True
        self._stagings.hurry(rid)
        return False

    def may_admit(self, wrapper: Any, rid: str, is_ready: Callable[[], bool]) -> bool:
        req = self._requests.get(rid)
        if req is None:
            return is_ready()
        ticket: Ticket = req._ucm_ticket
        if ticket.state is State.WAITING and ticket.batches_at_enqueue is not None:
            others_ran, ticket.batches_at_enqueue = ticket.batches_at_enqueue != self.batches, None
            if others_ran:  # They may have pushed its pages off the device or out of RAM.
                self._look(wrapper, req)
        # Letting a request go in prefetch mode takes device slots, which this pass of the scheduler
        # may have promised to others. So in that mode only `step` votes.
        if ticket.state is State.UNVOTED and ticket.prefetch is None:
            self._vote()
        if rid in self._held:
            if ticket.prefetch is None or wrapper.cache_linker.prefetch_policy != "best_effort":
                self._stagings.hurry(rid)
                # If that has ended its staging, other ranks learn of it at the next step's vote.
                if ticket.prefetch is not None or not self._is_done_alone(rid):
                    return False
                self._let_go(req)
            else:
                self.release(rid)
                self._stagings.settle(rid, Progress.TIMEOUT)
        return super().may_admit(wrapper, rid, is_ready)

    def match(self, wrapper: Any, key: Any, req: Any, result: Any, original: Any) -> Any:
        ticket = getattr(req, "_ucm_ticket", None)
        if ticket is not None and ticket.state is State.PROBING:
            note_missing_pages(ticket, wrapper, key, result)
            return result
        self._being_matched = ticket
        try:
            return original(wrapper, key, req, result)
        finally:
            self._being_matched = None

    def known_hashes(self, device_tokens: int, pages: int) -> Sequence[str] | None:
        ticket = self._being_matched
        if ticket is None or (ticket.device_tokens, len(ticket.keys)) != (device_tokens, pages):
            return None
        return ticket.keys

    def release(self, rid: str) -> None:
        if (req := self._held.pop(rid, None)) is not None:
            req._ucm_ticket.state = State.WAITING
        super().release(rid)

    def _look(self, wrapper: Any, req: Any) -> None:
        """Start staging what the device lacks, and hold the request if any rank may be reading."""
        ticket: Ticket = req._ucm_ticket
        device_tokens_before = ticket.device_tokens
        probe_device(wrapper, req)
        if not ticket.keys:
            return
        if not self._stagings.covers(req.rid) or ticket.device_tokens < device_tokens_before:
            transfers = lookup_transfers(wrapper, ticket.keys) if self._has_windows else ()
            prefix = self._pools.prefix(transfers, ticket.keys)
            prefix.label, prefix.device_tokens = wishes_of(req).label, ticket.device_tokens
            self._stagings.begin(req.rid, prefix)
        if not self._is_done_alone(req.rid):
            ticket.state = State.UNVOTED
            self._held[req.rid] = req

    def _is_done_alone(self, rid: str) -> bool:
        return self._replica.is_alone and self._stagings.is_done(rid)

    def _vote(self) -> None:
        """One collective decides for all held requests."""
        held = list(self._held.values())
        if reading := [rid for rid in self._held if not self._stagings.is_done(rid)]:
            self._stagings.give_way(reading, may_wait=not self._replica.paces_others)
        votes = [self._stagings.progress(req.rid) for req in held]
        for req, ours, agreed in zip(held, votes, self._replica.minimum(votes), strict=True):
            req._ucm_ticket.state = State.HELD
            if agreed != ours and agreed != Progress.READING:
                self._stagings.settle(req.rid, Progress(agreed))
            if agreed != Progress.READING:
                self._let_go(req)

    def _let_go(self, req: Any) -> None:
        ticket: Ticket = self._held.pop(req.rid)._ucm_ticket
        ticket.state = State.WAITING
        req.external_hit_end = None  # SGLang's ranking has cached a lookup from before staging.
        if ticket.prefetch is not None:
            progress = self._stagings.progress(req.rid)
            ticket.prefetch(req)  # This forgets how the staging ended, which `miss=` still needs.
            if progress.miss:
                self._stagings.settle(req.rid, progress)


def probe_device(wrapper: Any, req: Any) -> None:
    """Let SGLang match the request on the device. `match` stops it before the external lookup."""
    load_mode, last_node = wrapper.load_mode, req.last_node
    req._ucm_ticket.state = State.PROBING
    wrapper.load_mode = "layer_wise"  # In prefetch mode the tree would not call `match`.
    try:
        req.init_next_round_input(wrapper.cache, cow_mamba=False)
    finally:
        req._ucm_ticket.state = State.WAITING
        wrapper.load_mode = load_mode
        req.last_node = last_node  # Deep in a queue, ranking matches only requests without one.


def note_missing_pages(ticket: Ticket, wrapper: Any, key: Any, result: Any) -> None:
    device_tokens = result.device_prefix_len
    if device_tokens != ticket.device_tokens:
        key, _ = key.maybe_to_bigram_view(wrapper.cache.tree_core.is_eagle)
        has_tail = device_tokens < len(key)
        ticket.keys = wrapper._tail_hashes(key, result, device_tokens) if has_tail else ()
        ticket.device_tokens = device_tokens
