"""Finds all the state that SGLang keeps for a cached prefix: the target's and its drafts'."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from sglang.srt import runtime_context

from ucm.cache.base import Topology
from ucm.integration.sglang.pools.attention import (
    Place,
    attention_regions,
    check_dealt,
    deepseek_v4_regions,
    is_deepseek_v4,
)
from ucm.integration.sglang.pools.base import (
    FIRST_LAYER,
    KV,
    STATE,
    WINDOW,
    PoolSet,
    UnsupportedPool,
    sglang_class,
)
from ucm.integration.sglang.pools.recurrent import state_regions, target_state
from ucm.integration.sglang.pools.region import Region, assemble
from ucm.integration.sglang.ranks import tp_ranks_on_host
from ucm.integration.sglang.refusals import names_ucm

_SOURCE_OF_COMPONENT = {"FULL": KV, "SWA": WINDOW, "MAMBA": STATE}


def plan_as_without_linker(original: Callable[..., bool], **options: Any) -> bool:
    """Wraps SGLang's choice of whether a layer that shares another's buffers gets its own.

    With a linker it does, as SGLang's linkers cannot skip a layer. That costs GLM-5.2 up to 13% of
    its pool, and ucm can skip one.
    """
    memory = runtime_context.get_memory()
    if not names_ucm(memory):
        return original(**options)
    with memory.override(enable_unified_cache_external_linker=False):
        return original(**options)


def describe_pools(
    params: Any, components: Iterable[Any], topology: Topology | None = None
) -> PoolSet:
    """Describe the pools behind SGLang's `CacheInitParams` and its prefix tree's `components`.

    `topology` defaults to this process's. Raises UnsupportedPool rather than leave anything out.
    """
    topology = topology or running_topology()
    components = set(components)
    sources = {_source_of(component) for component in components}
    allocator = params.token_to_kv_pool_allocator
    if sglang_class(allocator) == "PureSWATokenToKVPoolAllocator":
        raise UnsupportedPool(
            f"a window pool with no full-attention layer beside it ({type(allocator).__name__})",
            "Add --disable-hybrid-swa-memory",
        )
    target = allocator.get_kvcache()
    check_dealt(target, topology)
    if is_deepseek_v4(target):
        regions, num_layers = deepseek_v4_regions(target, params, components)
    else:
        regions, num_layers = _target_regions(target, params, sources, topology)
        regions += _draft_regions(params, sources, topology)
    pools, ingredients = assemble(regions, params.page_size)
    if not pools:
        raise UnsupportedPool(f"a {type(target).__name__} that holds no KV")
    if untracked := {pool.source for pool in pools} - sources:
        raise UnsupportedPool(
            f"a {type(target).__name__} whose {min(untracked)!r} state is not in the prefix tree"
        )
    table = params.req_to_token_pool
    table_waits = STATE in sources and hasattr(table, "register_layer_transfer_counter")
    tokens = allocator.size_full if WINDOW in sources else allocator.size
    return PoolSet(pools, num_layers, ingredients, tokens, (table,) if table_waits else ())


def _source_of(component: Any) -> str:
    if component.name not in _SOURCE_OF_COMPONENT:
        raise UnsupportedPool(f"the prefix tree's component {component.name}")
    return _SOURCE_OF_COMPONENT[component.name]


def _target_regions(
    target: Any, params: Any, sources: set[str], topology: Topology
) -> tuple[list[Region], int]:
    """The regions, and a number of transfer layers that covers every layer that may wait."""
    place = Place(topology, params.page_size, model_heads=topology.kv_heads)
    regions = attention_regions(target, place)
    layers = [region.layer for region in regions]
    if STATE in sources:
        state, layer_ids = target_state(params)
        regions += state_regions(state, topology)
        layers += [layer_id - target.start_layer for layer_id in layer_ids]
    return regions, max(layers, default=FIRST_LAYER) + 1


def _draft_regions(params: Any, sources: set[str], topology: Topology) -> Iterator[Region]:
    """Drafts use the target's slots. Most get no layer counter, so they go in the first layer."""
    regions: list[Region] = []
    for draft in _distinct(*params.mtp_draft_device_pools, *params.sidecar_draft_device_pools):
        source = WINDOW if getattr(draft, "follows_target_swa_ids", False) else KV
        regions += attention_regions(draft, Place(topology, params.page_size, source))
    if STATE in sources:
        for state in _distinct(*params.mtp_draft_mamba_pools):
            regions += state_regions(state, topology)
    for region in regions:
        yield replace(region, label=f"draft {region.label}", layer=FIRST_LAYER, dtype=None)


def _distinct(*pools: Any) -> Iterable[Any]:
    return {id(pool): pool for pool in pools}.values()


def running_topology() -> Topology:
    """This scheduler's place among the ranks that share each page."""
    parallel = runtime_context.get_parallel()
    if parallel.attn_cp_size > 1:
        raise UnsupportedPool(
            "context parallelism, under which a rank's share of a page depends on the backend",
            "Drop --attn-cp-size and the flags that imply it",
        )
    # SGLang gives each host an equal run of TP ranks, and each attention group a run of its own.
    per_host = tp_ranks_on_host()
    first = parallel.attn_tp_rank - parallel.tp_rank % per_host
    host_ranks = range(max(first, 0), min(first + per_host, parallel.attn_tp_size))
    shared = _spare_ranks_repeat_a_head()
    model = runtime_context.process_model_config()
    return Topology(
        rank=parallel.attn_tp_rank,
        size=parallel.attn_tp_size,
        host_ranks=host_ranks,
        kv_heads=model.get_total_num_kv_heads() if shared else 0,
        window_kv_heads=model.get_swa_num_kv_heads(1) if shared else 0,
        token_ranks=parallel.attn_dcp_size,
    )


def _spare_ranks_repeat_a_head() -> bool:
    """Whether, with more ranks than KV heads, neighbours hold the very same bytes.

    On a CPU, SGLang pads the model with empty heads instead. A file of KV scales has an entry for
    each rank, so one head may be quantized in two ways.
    """
    return (
        runtime_context.get_device().device != "cpu"
        and runtime_context.get_model().quantization_param_path is None
    )
