"""Everything that ucm does differently for SGLang 0.5.23, beside its own rows in `hooks.py`.

                             1.0.x                       0.5.23
a request can be held        yes                         no: the whole scheduler waits for a read
prefetch mode, pipelines     yes                         no
second lookup                when the ranks differ       none: ucm makes one
`release_request` takes      a handle                    a request id
a node's parent              one call                    through its ancestors' hashes
pending offloads             timed and numbered          neither
KV events of stored pages    yes                         no
"""

from __future__ import annotations

import time
from typing import Any

from sglang.srt.mem_cache.unified_cache.unified_cache_linker import _PendingOffload
from sglang.srt.model_loader import loader

from ucm.cache.base import Cache, Outcome, Prefix
from ucm.integration.patching import Original
from ucm.integration.sglang.ranks import Replica
from ucm.integration.sglang.ticket import SglangTicket, State, ticket_of
from ucm.integration.sglang.votes import Vote, lookup_transfers


class BlockingVote(Vote):
    """The scheduler waits for a request's pages, in the lookup of its first match."""

    def __init__(self, cache: Cache, replica: Replica) -> None:
        super().__init__(cache, replica)
        self._has_lower_tiers = any(replica.gather(cache.requests.has_lower_tiers))

    def is_for_admission(self, req: Any) -> bool:
        """0.5.23 does not say which match is, so each counts. A retracted request fetches again."""
        ticket = ticket_of(req)
        if ticket.fetched_attempt != req.retraction_count:
            ticket.fetched_attempt, ticket.state = req.retraction_count, State.CLEARED
        return True

    def match(self, original: Original, wrapper: Any, key: Any, req: Any, result: Any) -> Any:
        wrapper.hit_markers.pop(req.rid, None)  # A miss would leave an earlier hit's marker.
        ticket = ticket_of(req)
        ticket.fetched_pages = 0
        matched = original(wrapper, key, req, result)
        marker = wrapper.hit_markers.get(req.rid)
        if self.replica.is_alone:
            return matched
        is_short = ticket.fetched_pages > (len(marker.tail_hashes) if marker else 0)
        if is_short and self._cache.requests.poll(ticket) is Outcome.WHOLE:
            # Another rank has read less. Only that rank's log has the cause.
            self._cache.requests.settle(ticket, Outcome.IO_ERROR)
        if marker is None or self._pin_windows(wrapper, req.rid, marker.tail_hashes):
            return matched
        del wrapper.hit_markers[req.rid]
        return result

    def before_lookup(self, ticket: SglangTicket, prefix: Prefix) -> None:
        if ticket.state is State.CLEARED:
            ticket.state = State.MATCHED
            if self._has_lower_tiers:
                ticket.fetched_pages = self._cache.requests.fetch_now(ticket, prefix)

    def _pin_windows(self, wrapper: Any, rid: str, keys: list[str]) -> bool:
        """Pins the windows where the ranks agreed to end, which may be short of this rank's hit."""
        if len(wrapper._components) == 1:
            return True
        found = wrapper.cache_linker.lookup(rid, lookup_transfers(wrapper, keys))
        return self.replica.all_true([len(keys) in found])[0]


def request_id(request: Any) -> str:
    return request if isinstance(request, str) else request.rid


def parent_hash(tree: Any, node_id: Any) -> str | None:
    """The hash of the page before a node's first."""
    core = tree.tree_core
    if hasattr(core, "get_parent_node_id"):
        parent = core.get_parent_node_id(node_id)
        return None if parent is None else core.get_last_hash_value(parent)
    ancestors = core.get_prefix_hash_values(node_id)
    return ancestors[-1] if ancestors else None


def add_pending_offload(wrapper: Any, node_id: Any, lock: Any) -> None:
    """Makes SGLang wait for one more offload, which ends by releasing `lock` and marks no node."""
    if hasattr(wrapper, "next_offload_seq"):
        wrapper.pending_offloads.append(_PendingOffload(node_id, lock, [], time.perf_counter()))
        wrapper.next_offload_seq += 1
    else:
        wrapper.pending_offloads.append(_PendingOffload(node_id, lock, []))


def describes_stored_pages(core: Any) -> bool:
    return hasattr(core, "storage_event_metadata")


def is_paused(scheduler: Any) -> bool:
    state = getattr(scheduler, "pause_state", None)
    return scheduler._engine_paused if state is None else state.paused


def checkpoints_read() -> list[str]:
    """The checkpoints that SGLang's loader has read so far. 0.5.23 keeps no such list."""
    return [path for path, _ in getattr(loader, "_checkpoint_files", ())]
