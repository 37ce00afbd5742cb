"""Lets SGLang compute the head of a request whose tail is still being read.

SGLang loads a hit only for a request that comes from its queue. So a held request is admitted for
one chunk, and then goes back to the front of the queue in the way of a retracted one. The prefix
tree keeps the chunk, and the next match begins after it. Neither the reply nor SGLang's statistics
count that as a retraction, or the head as a hit.

SGLang has one chunked request at a time, and so one head. The ranks agree on where it ends.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from sglang.srt.mem_cache.common import release_kv_cache

from ucm.cache.base import Cache
from ucm.integration.patching import Original
from ucm.integration.sglang.ranks import Replica
from ucm.integration.sglang.ticket import SglangTicket, ticket_of


class Heads:
    def __init__(self, cache: Cache, replica: Replica) -> None:
        self.chosen: Any = None  # the request that may have a chunk in this pass of the scheduler
        self.running: Any = None  # the one that has, until it is back in the queue
        self.moving: str | None = None  # SGLang says that this id has left, but its read goes on.
        self._cache = cache
        self._replica = replica
        self._are_possible = False
        self._end = self._tokens = self._grid = 0

    def begin_pass(self, scheduler: Any) -> None:
        # Another stage, or a decode server, could not follow a request back into the queue. And a
        # head would delay the replicas that step with this one.
        is_alone = scheduler.disaggregation_mode.value == "null" and not self._replica.paces_others
        self._are_possible = is_alone and scheduler.chunked_prefill_size is not None
        self.chosen = None
        if self.running is not None and self.running is not scheduler.chunked_req:
            self.running = None  # It was aborted or retracted.

    def suit(self, req: Any) -> bool:
        """Whether its prefill can stop at any page, and find that page in the tree again."""
        others = req.multimodal_inputs, req.input_embeds, req.session, req.beam_group
        is_plain = all(each is None for each in others) and req.bidir_prefix_len < 0
        is_new = not (req.retracted_stain or req.skip_radix_cache_insert)
        return self._are_possible and is_plain and is_new

    def choose(self, scheduler: Any, hurried: Iterable[Any]) -> None:
        """A collective. The rank whose read is furthest behind says where the head ends."""
        reqs = [req for req in hurried if ticket_of(req).may_mix]
        if not reqs or scheduler.chunked_req is not None:
            return
        ends, head_end = [0] * len(reqs), self._cache.requests.head_end
        for number, ticket in enumerate(map(ticket_of, reqs)):
            if end := head_end(ticket, ticket.probed_tokens):
                ends[number] = -end
                break
        for req, negated in zip(reqs, self._replica.minimum(ends), strict=True):
            if negated:
                self.chosen, self._end, self._grid = req, -negated, _grid(scheduler)
                return

    def fits(self, req: Any, tree: Any) -> bool:
        """After the chosen request's match: whether anything is left of it after its chunk."""
        start = req.prefix_len + req.host_hit_length
        self._tokens = max((self._end - start) // self._grid, 1) * self._grid + _lag(tree)
        if start + self._tokens >= len(req.full_untruncated_fill_ids):
            self.chosen = None
        return self.chosen is not None

    def add(self, original: Original, adder: Any, req: Any, *args: Any, **named: Any) -> Any:
        """Around SGLang's `add_one_req`, for a request that is chosen or has had a head."""
        ticket, device_tokens, is_head = ticket_of(req), req.prefix_len, req is self.chosen
        if is_head:
            adder.rem_chunk_tokens, self.moving = min(adder.rem_chunk_tokens, self._tokens), req.rid
        try:
            result = original(adder, req, *args, **named)
        finally:
            self.moving = None
        if req not in adder.can_run_list[-1:]:
            return result
        if ticket.head_end and not req.retracted_stain:
            _count_hit(adder, req, ticket, device_tokens)
        if is_head:
            if adder.tree_cache.supports_mamba():  # The tree takes a state only at a branch.
                req.mamba_branching_seqlen = req.extend_end
            self.running, end = req, max(req.extend_end - _lag(adder.tree_cache), req.prefix_len)
            self._cache.requests.took_head(
                ticket, device_tokens, req.prefix_len - device_tokens, end
            )
        return result

    def requeue(self, scheduler: Any) -> Any:
        """Call it once the running request's chunk is in the tree, and no step carries it."""
        from sglang.srt.managers.scheduler_components.request_list import move  # not in 0.5.23

        req, self.running = self.running, None
        self.moving = req.rid
        try:
            release_kv_cache(req, scheduler.tree_cache, checkpoint=False)
        finally:
            self.moving = None
        req.reset_for_retract()
        req.retraction_count -= 1
        req.is_retracted = req.retracted_stain = False
        move([req], scheduler.waiting_queue, at=0)
        return req


def _grid(scheduler: Any) -> int:
    """The tree keeps a recurrent state only at some pages, and deterministic kernels have tiles."""
    components = scheduler.tree_cache.linker._components
    states = [getattr(each, "mamba_checkpoint_grid", 1) for each in components]
    return math.lcm(scheduler.page_size, scheduler.truncation_align_size or 1, *states)


def _lag(tree: Any) -> int:
    """With EAGLE a page's key includes the next token, so the tree lacks a chunk's last page."""
    return int(tree.page_size if tree.tree_core.is_eagle else 0)


def _count_hit(adder: Any, req: Any, ticket: SglangTicket, device_tokens: int) -> None:
    """SGLang would count all that the tree has as a hit, and only the first hit from ucm."""
    own, loaded, _ = ticket.split(device_tokens)
    req.cached_tokens, req.already_computed = own + loaded, device_tokens
    req.cached_tokens_device = own
    req.cached_tokens_storage = loaded + req.prefix_len - device_tokens
    adder.log_hit_tokens -= device_tokens
    adder.log_device_hit_tokens -= device_tokens
