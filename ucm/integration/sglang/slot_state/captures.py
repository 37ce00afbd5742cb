"""Describes the routed experts and the indexer's top-k that SGLang captures, each as a pool."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from sglang.srt.runtime_context import get_parallel, get_resources

from ucm.cache.pools import Pool
from ucm.integration.sglang.pools.base import FIRST_LAYER, KV, PoolSet, UnsupportedPool
from ucm.integration.sglang.slot_state.copier import CopierWithTables
from ucm.integration.sglang.slot_state.table import Table
from ucm.store import PageFormat
from ucm.transfer import Buffer, Copier, PoolLayout, open_copier

# pool: (SGLang's name for the capturer, the flag that turns it on)
_CAPTURERS = {
    "routed_experts": ("experts_capturer", "--enable-return-routed-experts"),
    "indexer_topk": ("indexer_capturer", "--enable-return-indexer-topk"),
}


@dataclass
class Captures:
    """Only the rank that answers requests has `tables`. All ranks have the same `ingredients`."""

    tables: dict[PoolLayout, Table] = field(default_factory=dict)
    ingredients: dict[str, str] = field(default_factory=dict)

    def added_to(self, pools: PoolSet) -> PoolSet:
        added = [
            Pool(layout, PageFormat(layout.name, layout.part_bytes), range(1), KV)
            for layout in self.tables
        ]
        return replace(
            pools, pools=pools.pools + added, ingredients=pools.ingredients | self.ingredients
        )

    def open_copier(self, *args: Any, **options: Any) -> Copier:
        if self.tables:
            return CopierWithTables(self.tables, *args, **options)
        return open_copier(*args, **options)


def find_captures(options: Any, page_size: int) -> Captures:
    """Raises UnsupportedPool where the rows of a prompt are not all in this process's table."""
    captures = Captures()
    for name, (attribute, flag) in _CAPTURERS.items():
        if (capturer := getattr(get_resources(), attribute)) is None:
            continue
        if conflict := _conflict(name, options):
            raise UnsupportedPool(f"{flag} together with {conflict}", "Drop one of the two")
        captures.ingredients[name] = f"{capturer.num_layers} layers of {capturer.topk_size}"
        if get_parallel().attn_tp_rank == 0:
            table = Table.of(capturer.host_cache)
            rows = Buffer.from_token_rows(table.rows, FIRST_LAYER, page_size)
            captures.tables[PoolLayout(name, [rows], page_size)] = table
    return captures


def _conflict(name: str, options: Any) -> str | None:
    if options.pp_size > 1:
        return "--pp-size"
    if options.disaggregation_mode == "decode":
        return "--disaggregation-mode decode"
    if name == "indexer_topk" and options.speculative_algorithm:
        return "--speculative-algorithm"  # The draft model's passes are captured too.
    return None
