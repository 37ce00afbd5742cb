"""A request's way from the waiting queue to its batch: held while staged, then matched and logged.

    enqueue ──▶ held ──vote──▶ waiting ──may_admit──▶ match for admission ──▶ load
                 ▲                 │
                 └── second look ──┘   once, if other batches ran meanwhile

Which requests are held decides batch shapes and collectives, so it must be equal on all ranks.
It depends only on the radix tree, the order of calls and votes, never on this rank's store.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from sglang.srt.mem_cache.unified_cache.components import LinkerTransferPhase

from ucm.integration.sglang import compat
from ucm.integration.sglang.backend import Backend, Query, kv_keys
from ucm.integration.sglang.events import Events
from ucm.integration.sglang.guard import contained
from ucm.integration.sglang.ranks import Replica
from ucm.integration.sglang.stagings import Stagings


@dataclass
class _Ticket:
    """Lives on the request, so that it cannot outlive it."""

    batches_at_enqueue: int
    device_tokens: int = -1
    keys: Sequence[str] = ()
    voted: bool = False


class Admission:
    """`stagings` is None when no rank has a tier below RAM: then no request is ever held."""

    def __init__(
        self, backend: Backend | None, stagings: Stagings | None, replica: Replica, events: Events
    ) -> None:
        self._backend = backend
        self._stagings = stagings
        self._replica = replica
        self._events = events
        self._can_hold = compat.can_hold_requests()
        self._waiting: WeakValueDictionary[str, Any] = WeakValueDictionary()
        self._held: dict[str, Any] = {}
        self._probing: _Ticket | None = None
        self._matching: _Ticket | None = None
        self._cleared_rid: str | None = None
        self._blocking_rid: str | None = None
        self._prefetch: Callable[[Any], None] | None = None
        self.batches = 0

    def enqueue(self, wrapper: Any, req: Any, prefetch: Callable[[Any], None]) -> None:
        """`prefetch` is SGLang's own step, which has to wait until the pages are in RAM."""
        self.release(req.rid)
        if self._stagings is not None:
            req._ucm_ticket = _Ticket(self.batches)
            if wrapper.load_mode == "prefetch":
                self._prefetch = prefetch
            else:
                self._waiting[req.rid] = req
            self._look(wrapper, req)
        if req.rid not in self._held:
            prefetch(req)

    def step(self) -> None:
        """Once per scheduler step: one vote for all held requests, and none if there is none."""
        if self._stagings is not None:
            self._stagings.step()
            if self._held:
                self._vote()

    def may_admit(self, wrapper: Any, rid: str, is_ready: Callable[[], bool]) -> bool:
        """Asked when the scheduler has room for the request. It skips those that may not go."""
        if rid not in self._held:
            req = self._waiting.pop(rid, None)
            if req is not None and req._ucm_ticket.batches_at_enqueue != self.batches:
                # Since the first look its pages may have left the device or RAM.
                self._look(wrapper, req)
        # SGLang's prefetch takes device slots, which this pass may have promised to others. So in
        # that mode nothing is let go from here.
        if self._prefetch is None and rid in self._held and not self._held[rid]._ucm_ticket.voted:
            self._vote()
        if rid in self._held:
            assert self._stagings is not None
            if self._prefetch is None or wrapper.cache_linker.prefetch_policy != "best_effort":
                self._stagings.hurry(rid)
                return False
            self.release(rid)
        if not is_ready():
            return False
        self._cleared_rid = rid
        return True

    def may_preempt(self, rid: str) -> bool:
        """SGLang preempts before it asks `may_admit`, and would do so again at every step."""
        if rid not in self._held:
            return True
        assert self._stagings is not None
        self._stagings.hurry(rid)
        return False

    def next_round(self, wrapper: Any, req: Any, match: Callable[[], Any]) -> Any:
        """Around each of a request's prefix matches but those for ranking."""
        if self._can_hold:
            if self._probing is not None or req.rid != self._cleared_rid:
                return match()
            self._cleared_rid = None
        elif getattr(req, "_ucm_staged_attempt", None) != req.retraction_count:
            req._ucm_staged_attempt = req.retraction_count
            self._blocking_rid = req.rid
        try:
            result = match()
        finally:
            self._blocking_rid = None
        if self._stagings is not None and not wrapper.has_hit(req.rid):
            self._stagings.release(req.rid)
        self._events.matched(wrapper, req)
        return result

    def match(self, wrapper: Any, key: Any, req: Any, result: Any, original: Any) -> Any:
        """Around SGLang's external match, which looks pages up and lets the ranks agree."""
        if self._probing is not None:
            self._read_tail(self._probing, wrapper, key, result)
            return result
        wrapper.hit_markers.pop(req.rid, None)  # 0.5.23 keeps an earlier match's after a miss
        self._matching = getattr(req, "_ucm_ticket", None)
        try:
            matched = original(wrapper, key, req, result)
        finally:
            self._matching = None
        if not compat.repeats_lookup(wrapper) and not self._pin_agreed(wrapper, req.rid):
            del wrapper.hit_markers[req.rid]
            return result
        return matched

    def known_hashes(self, device_tokens: int, pages: int) -> Sequence[str] | None:
        """The page hashes of the request being matched, if staging has computed just those."""
        ticket = self._matching
        if ticket is None or (ticket.device_tokens, len(ticket.keys)) != (device_tokens, pages):
            return None
        return ticket.keys

    def before_lookup(self, rid: str, transfers: Sequence[Any]) -> None:
        """Where requests cannot be held, the first lookup for admission stages, and blocks."""
        if rid == self._blocking_rid and self._stagings is not None:
            self._blocking_rid = None
            if (query := self._query(kv_keys(transfers), transfers)) is not None:
                self._stagings.run(rid, query)

    def stage_ms(self, rid: str) -> float:
        return 0.0 if self._stagings is None else self._stagings.elapsed_ms(rid)

    def release(self, rid: str) -> None:
        self._held.pop(rid, None)
        self._waiting.pop(rid, None)
        if self._stagings is not None:
            self._stagings.release(rid)

    def drop_stagings(self) -> None:
        """Held requests go on at the next vote, with whatever RAM has."""
        if self._stagings is not None:
            self._stagings.release_all()

    def _look(self, wrapper: Any, req: Any) -> None:
        """Start staging what the device lacks, and hold the request if any rank may be reading."""
        assert self._stagings is not None
        ticket = req._ucm_ticket
        device_tokens_before = ticket.device_tokens
        self._probe(wrapper, req)
        if not ticket.keys:
            return
        if not self._stagings.covers(req.rid) or ticket.device_tokens < device_tokens_before:
            assert self._backend is not None
            transfers = _lookup_transfers(wrapper, ticket.keys) if self._backend.has_windows else ()
            query = self._query(ticket.keys, transfers)
            if query is not None:
                self._stagings.begin(req.rid, query)
        if not (self._replica.is_alone and self._stagings.is_done(req.rid)):
            ticket.voted = False
            self._held[req.rid] = req

    def _probe(self, wrapper: Any, req: Any) -> None:
        """Let SGLang match the request on the device, and stop it before the external lookup."""
        load_mode, last_node = wrapper.load_mode, req.last_node
        self._probing = req._ucm_ticket
        wrapper.load_mode = "layer_wise"  # in prefetch mode the tree would not call `match`
        try:
            req.init_next_round_input(wrapper.cache, cow_mamba=False)
        finally:
            self._probing = None
            wrapper.load_mode = load_mode
            req.last_node = last_node  # deep in a queue, ranking matches only those without one

    @staticmethod
    def _read_tail(ticket: _Ticket, wrapper: Any, key: Any, result: Any) -> None:
        device_tokens = result.device_prefix_len
        if device_tokens != ticket.device_tokens:
            key, _ = key.maybe_to_bigram_view(wrapper.cache.tree_core.is_eagle)
            has_tail = device_tokens < len(key)
            ticket.keys = wrapper._tail_hashes(key, result, device_tokens) if has_tail else ()
            ticket.device_tokens = device_tokens

    @contained("staging", None)
    def _query(self, keys: Sequence[str], transfers: Sequence[Any]) -> Query | None:
        assert self._backend is not None
        return self._backend.query(keys, transfers)

    def _vote(self) -> None:
        assert self._stagings is not None
        held = list(self._held.values())
        if not all(self._stagings.is_done(req.rid) for req in held):
            time.sleep(0)  # staging threads need the GIL, and an idle scheduler spins
        verdicts = self._replica.all_true([self._stagings.is_done(req.rid) for req in held])
        for req, is_done in zip(held, verdicts, strict=True):
            req._ucm_ticket.voted = True
            if is_done:
                self._let_go(req)

    def _let_go(self, req: Any) -> None:
        del self._held[req.rid]
        req.external_hit_end = None  # what ranking remembers of a lookup made before staging
        if self._prefetch is not None:
            self._prefetch(req)

    def _pin_agreed(self, wrapper: Any, rid: str) -> bool:
        """Pin trailing state at the agreed boundary, which may not be this rank's longest."""
        marker = wrapper.hit_markers.get(rid)
        if marker is None or self._replica.is_alone or len(wrapper._components) == 1:
            return True
        found = wrapper.cache_linker.lookup(rid, _lookup_transfers(wrapper, marker.tail_hashes))
        return self._replica.all_true([len(marker.tail_hashes) in found])[0]


def _lookup_transfers(wrapper: Any, keys: Sequence[str]) -> list[Any]:
    return [
        component.build_external_linker_transfer(LinkerTransferPhase.LOOKUP, None, keys)
        for component in wrapper._components
    ]
