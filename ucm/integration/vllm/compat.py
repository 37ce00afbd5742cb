"""Every difference between the releases of vLLM that ucm supports.

The rest of the package is written for the newest. Importing this module gives an older one the
names that it lacks. It replaces none, so vLLM itself behaves as before.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

# In 0.33 and 0.34, a layer's spec holds the parameters of its manager too.
BEFORE_0_35 = not hasattr(specs, "KVCacheGroup")

# Until then, the window of a DFlash draft is a sliding window like any other.
DRAFT_MANAGER = getattr(managers, "DFlashSlidingWindowManager", None)

# The scheduler's method that has the last word on the length of a chunk.
CLIP_CHUNK = "_clip_prefill_chunk_end"
if not hasattr(Scheduler, CLIP_CHUNK):
    CLIP_CHUNK = "_reserve_prefill_lookahead"


def stats_flag(scheduler: Any) -> str:
    """The name of the attribute that says whether the scheduler keeps statistics."""
    return "collect_stats" if hasattr(scheduler, "collect_stats") else "log_stats"


def device_hit_tokens(manager: Any, request: Any) -> int:
    """The request's hit in vLLM's own cache. Unlike vLLM's lookup, this leaves no trace."""
    arguments = request.block_hashes, request.get_max_cache_hit_length(), request.num_tokens
    return manager.coordinator.find_longest_cache_hit(*arguments[: 2 if BEFORE_0_35 else 3])[1]


def layer_caches(config: Any) -> list[tuple[str, Any, Any]]:
    """The name, `ManagerConfig` and `KVCacheSpec` of each layer that has been built."""
    from vllm.v1.worker.gpu import attn_utils

    if BEFORE_0_35:
        found = attn_utils.get_kv_cache_spec(config)
        return [(name, _manager_config(spec), spec) for name, spec in found.items()]
    found = attn_utils.get_kv_cache_layer_configs(config)
    return [(name, layer.manager_config, layer.spec) for name, layer in found.items()]


def _manager_config(spec: Any, role: Any = None) -> Any:
    spec = getattr(spec, "first_spec", spec)
    manager = managers.KVCacheSpecRegistry.get_manager_class(spec, role)
    return SimpleNamespace(manager_cls=manager, params=spec)


def _specs_by_layer(group: Any) -> dict[str, Any]:
    by_layer = getattr(group.kv_cache_spec, "kv_cache_specs", {})
    return {name: by_layer.get(name, group.kv_cache_spec) for name in group.layer_names}


def _add(owner: type, **members: Any) -> None:
    for name, member in members.items():
        if not hasattr(owner, name):
            setattr(owner, name, member)


_add(  # before 0.36
    KVConnectorBase_V1,
    has_unordered_loads=property(lambda connector: connector._kv_transfer_config.is_kv_consumer),
)

if BEFORE_0_35:
    _add(
        specs.KVCacheGroupSpec,
        kv_cache_specs=property(_specs_by_layer),
        manager_config=property(lambda group: _manager_config(group.kv_cache_spec, group.role)),
        manager_cls=property(lambda group: group.manager_config.manager_cls),
        block_size=property(lambda group: group.kv_cache_spec.block_size),
        dcp_sharded=property(lambda group: group.manager_config.params.dcp_sharded),
        prefix_cacheable=property(lambda group: group.kv_cache_spec.prefix_cacheable),
        sliding_window_reach=property(lambda g: g.manager_config.params.num_retained_tokens),
    )
    _add(specs.MambaSpec, enable_prefix_caching=property(lambda s: s.mamba_cache_mode == "align"))
    _add(
        managers.SingleTypeKVCacheManager,
        prefix_cacheable=staticmethod(lambda config: config.params.prefix_cacheable),
        cache_blocks_on_free=lambda manager, request: None,  # It keeps no state for that moment.
    )

if not hasattr(Request, "skip_reading_external_kv"):  # 0.33
    _add(
        Request,
        skip_reading_external_kv=property(lambda request: request.skip_reading_prefix_cache),
        get_max_cache_hit_length=lambda request: request.num_tokens - 1,
    )
    _add(
        BlockPool,
        generate_event_extra_keys=lambda pool, *more: pool._generate_event_extra_keys(*more),
        get_lookahead_token_ids=lambda pool, *more: pool._lookahead_token_ids(*more),
    )
