"""Applies a `LengthRule` under SGLang, which picks the RoPE table for a whole batch.

A short request that runs beside a long one gets the long table too. SGLang keeps that KV in its
prefix tree, where it looks like any other. So under the rule a node is stored only at the moment
when a request adds it, and only if the short table made it and every node before it is stored.
SGLang's mark "stored" then means "made by the short table".
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from sglang.srt.arg_groups.overrides import resolved_view
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.runtime_context import get_memory

from ucm.identity.length_rule import LengthRule, length_rule
from ucm.integration.sglang.pools.base import UnsupportedPool
from ucm.integration.sglang.ticket import SglangTicket, ticket_of

# These model classes run transformers' RoPE, or a copy of it.
_GROWING_DYNAMIC_ROPE = ("Transformers", "Gemma3For")


class LengthLimit:
    def __init__(self, rule: LengthRule, options: Any) -> None:
        self.rule = rule
        # A decoding request's length may lag by a step, and drafts lie beyond it.
        self._lookahead = 1 + 3 * (options.speculative_num_draft_tokens or 0)
        # A decode server cannot know in which batch the prefill server ran a prompt.
        self._stores = options.disaggregation_mode != "decode"

    def excludes(self, req: Any) -> bool:
        return bool(req.seqlen > self.rule.tokens)

    def before_batch(self, batch: Any) -> None:
        """If the batch may use the long table, note where each request's short-table KV ends."""
        is_prefill = batch.forward_mode.is_extend()
        decoding = set((batch.decoding_reqs or ()) if is_prefill else batch.reqs)
        lengths = (req.seqlen + self._lookahead * (req in decoding) for req in batch.reqs)
        if max(lengths, default=0) <= self.rule.tokens:
            return
        for req in batch.reqs:
            made = len(req.origin_input_ids) if req in decoding else req.prefix_len
            ticket = ticket_of(req)
            ticket.short_tokens = min(made, self._short_tokens(ticket))

    def nodes_to_store(self, tree: Any, ticket: SglangTicket, inserted: Any) -> list[Any]:
        """The nodes that the request's insert has added, as far as the short table made them."""
        if not self._stores or inserted.last_device_node is None:
            return []
        path = _path(tree, inserted.last_device_node)
        new = [node for node in path if node.path_end > inserted.prefix_len]
        if not new or not self.is_fit(tree, new[0].parent_id):
            return []
        return [node.node_id for node in new if node.path_end <= self._short_tokens(ticket)]

    def is_fit(self, tree: Any, node_id: Any) -> bool:
        """Whether the short table made the whole prefix that ends with this node."""
        # SGLang has no transfers for a node that is stored or being stored.
        transfers_of = tree.tree_core.build_external_linker_offload_transfers
        return all(transfers_of(node.node_id) is None for node in _path(tree, node_id))

    def _short_tokens(self, ticket: SglangTicket) -> int:
        return self.rule.tokens if ticket.short_tokens is None else ticket.short_tokens


def _path(tree: Any, node_id: Any) -> Any:
    return tree.tree_core.collect_path_info([node_id])[0]


def length_limit(server_args: Any, components: Collection[Any]) -> LengthLimit | None:
    """None for a model whose KV depends on the prefix alone. Raises UnsupportedPool."""
    model = ModelConfig.from_server_args(server_args)
    config = model.hf_text_config.to_dict()
    rule = length_rule(config, model.context_len, dynamic_is_fixed=False)
    if rule is not None and not _class_name(model).startswith(_GROWING_DYNAMIC_ROPE):
        rule = length_rule(config, model.context_len, dynamic_is_fixed=True)
    if rule is None:
        return None
    what = f"a RoPE that changes with the length of the sequence ({rule.kind})"
    way_out = f"Set --context-length {rule.tokens}"
    # In both cases SGLang can add KV to a node, or mark one as stored, behind this module's back.
    if len(components) > 1:
        raise UnsupportedPool(f"{what} beside sliding windows or recurrent state", way_out)
    if (get_memory().unified_cache_external_linker_config or {}).get("load_mode") == "prefetch":
        raise UnsupportedPool(f"{what} with load_mode=prefetch", "Use the default load mode")
    return LengthLimit(rule, resolved_view(server_args))


def _class_name(model: Any) -> str:
    from sglang.srt.model_loader.utils import get_model_architecture

    return get_model_architecture(model)[0].__name__
