"""Makes SGLang keep a window or a recurrent state where later requests are likely to resume.

A model with either can resume only where one was kept. Two such points need ucm's help:

- SGLang keeps one where a prompt branches off the KV on the device. It would never learn that many
  prompts share a beginning which only the store holds.
- A load writes a state into the request's own slot, which the forward pass then overwrites. The
  tree gets a state only if the prefill saves one on its way, which SGLang calls *tracking*. A short
  prefill tracks none. So ucm copies the restored state to the tracking slot before the forward
  pass, and the next request need not load it again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import _MambaRadixCacheV2TrackEntry
from sglang.srt.mem_cache.common import _req_radix_key
from sglang.srt.mem_cache.utils import get_storage_hash_str
from sglang.srt.runtime_context import get_exec

from ucm.cache.base import Cache
from ucm.integration.patching import Original
from ucm.integration.sglang.ticket import ticket_of
from ucm.telemetry.faults import contained


class ResumePoints:
    """It does nothing in a pipeline, whose stages would have to agree too and have no way to."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def place_branch_point(self, wrapper: Any, req: Any) -> None:
        """Call it after a request's match for admission. It is a collective for such models."""
        tree = wrapper.cache
        if len(wrapper._components) == 1 or tree.pp_size > 1 or not self._cache.is_open:
            return
        marker = wrapper.hit_markers.get(req.rid)
        start = req.prefix_len + (req.host_hit_length if marker else 0)
        parent = marker.tail_hashes[-1] if marker else None
        pages = torch.tensor(self._stored_pages(tree, req, start, parent), dtype=torch.int)
        tree._all_reduce_attn_groups(pages, torch.distributed.ReduceOp.MIN)
        end = start + int(pages) * tree.page_size
        for component in wrapper._components:
            kind = component.component_type.name
            if kind == "SWA" and end > max(start, req.swa_branching_seqlen or 0):
                req.swa_branching_seqlen = end
            elif kind == "MAMBA":
                point = end - end % component.mamba_checkpoint_grid
                if point > max(start, req.mamba_branching_seqlen or 0):
                    req.mamba_branching_seqlen = point

    def track_state(self, original: Original, batch: Any, req: Any) -> Any:
        """Around SGLang's choice of the state that a request's prefill tracks."""
        if not _is_worth_keeping(batch.tree_cache.linker, req):
            return original(batch, req)
        kv, position = req.kv, req.kv.mamba_next_track_idx
        kv.mamba_last_track_seqlen, kv.mamba_last_track_idx = req.prefix_len, position
        if not get_exec().mamba.enable_mamba_extra_buffer_lazy:
            table = batch.req_to_token_pool
            kv.mamba_next_track_idx = table.get_mamba_ping_pong_other_idx(position)
        req.mamba_branching_seqlen = req.prefix_len  # SGLang publishes a branch's state at once.
        ticket_of(req).keeps_state = True
        return _MambaRadixCacheV2TrackEntry(
            track_mask=False, track_position=position, track_seqlen=-1
        )

    def collect_state_copies(self, original: Original, batch: Any, reqs: Sequence[Any]) -> None:
        """Adds to the copies of states that SGLang makes just before the batch's forward pass."""
        original(batch, reqs)
        sources, targets = [], []
        for req in reqs:
            if (ticket := ticket_of(req)).keeps_state:
                ticket.keeps_state, kv = False, req.kv
                sources.append(kv.mamba_pool_idx.unsqueeze(0))
                targets.append(
                    kv.mamba_ping_pong_track_buffer[kv.mamba_last_track_idx].unsqueeze(0)
                )
        if not sources:
            return
        if batch.mamba_cow_src_indices is not None:
            sources.append(batch.mamba_cow_src_indices)
            targets.append(batch.mamba_cow_dst_indices)
        batch.mamba_cow_src_indices = torch.cat(sources)
        batch.mamba_cow_dst_indices = torch.cat(targets)

    @contained("looking for a branch point", 0)
    def _stored_pages(self, tree: Any, req: Any, start: int, parent: str | None) -> int:
        """For how many pages after the hit, which ends at `start`, the store has plain KV."""
        ids = req.full_untruncated_fill_ids
        key = _req_radix_key(tree, req, ids, req._compute_max_prefix_len(len(ids)))
        key, _ = key.maybe_to_bigram_view(tree.tree_core.is_eagle)
        if not isinstance(req.last_node, int) or len(key) - start < tree.page_size:
            return 0
        parent = parent or tree.get_last_hash_value(req.last_node)

        def stored(tokens: int) -> int:
            pages = key[start : start + tokens].page_aligned(tree.page_size)
            keys = get_storage_hash_str(pages, parent, tree.page_size)
            return self._cache.requests.stored_pages(keys)

        # Most prompts have no branch point, which their first page shows.
        return stored(tree.page_size) and stored(len(key))


def _is_worth_keeping(wrapper: Any, req: Any) -> bool:
    """Whether this prefill should track the state that it starts from, and not a later one."""
    tree = wrapper.cache
    if req.rid not in wrapper.private_load_indices or req.session is not None or tree.pp_size > 1:
        return False
    state = next(each for each in wrapper._components if each.component_type.name == "MAMBA")
    if req.extend_len < state.mamba_checkpoint_grid:
        return True
    # The device has this prefix's KV from another prompt, so more prompts are likely to follow.
    return bool(req.mamba_branching_seqlen == req.prefix_len > req.extend_len)
