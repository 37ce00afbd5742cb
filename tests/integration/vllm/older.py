"""A pytest plugin that lets the checks build caches under vLLM 0.33 and 0.34 as under newer ones.

Those releases have a class of spec for each kind of block table, and plan a cache from its bytes.
"""

import dataclasses
from types import SimpleNamespace
from unittest import mock

import pytest
from vllm.config import VllmConfig
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import kv_cache_manager, kv_cache_planning, kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker import utils

from ucm.integration.patching import wrap
from ucm.integration.vllm import compat

LACKS = "this vLLM has no"  # test_checks.py allows a skip whose reason begins so


def layer_config(manager, spec, **params):
    if manager is managers.DFlashSlidingWindowManager:
        return None
    if manager is managers.MambaManager:
        mode = "align" if params.pop("enable_prefix_caching", False) else "none"
        return dataclasses.replace(spec, mamba_cache_mode=mode, **params)
    is_latent = isinstance(spec, specs.MLAAttentionSpec)
    kind = {
        managers.FullAttentionManager: type(spec) if is_latent else specs.FullAttentionSpec,
        managers.SlidingWindowManager: (
            specs.SlidingWindowMLASpec if is_latent else specs.SlidingWindowSpec
        ),
        managers.ChunkedLocalAttentionManager: specs.ChunkedLocalAttentionSpec,
        managers.RSWAManager: specs.RSWASpec,
    }[manager]
    shared = [f.name for f in dataclasses.fields(kind) if f.init and hasattr(spec, f.name)]
    return kind(**{name: getattr(spec, name) for name in shared} | params)


def from_layers(layers):
    first, *others = dict.fromkeys(layers.values())
    if first is None:
        return pytest.skip(f"{LACKS} manager for a DFlash draft")
    spec = specs.UniformTypeKVCacheSpecs(first.block_size, dict(layers)) if others else first
    return specs.KVCacheGroupSpec(list(layers), spec)


def plan_blocks(original, config, groups, blocks):
    with mock.patch.object(kv_cache_planning, "may_override_num_blocks", return_value=blocks):
        return original(config, groups, 0)


def as_the_scheduler_gets_it(original, manager, *, kv_cache_config, **named):
    simplified = kv_cache_utils.generate_scheduler_kv_cache_config([kv_cache_config])
    original(manager, kv_cache_config=simplified, **named)


def with_indices(original, output, *, req_ids, **named):
    named.setdefault("req_id_to_index", {rid: index for index, rid in enumerate(req_ids)})
    original(output, req_ids=req_ids, **named)


if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:
    wrap(ModelRunnerOutput, "__init__", with_indices)

if compat.BEFORE_0_35:
    VllmConfig.num_hash_lookahead_tokens = 0  # In 0.33 it is a property, which a check cannot set.
    managers.DFlashSlidingWindowManager = type("Draft", (managers.SlidingWindowManager,), {})
    managers.SingleTypeKVCacheManager.layer_config = classmethod(layer_config)
    specs.KVCacheGroup = SimpleNamespace(from_layers=from_layers)
    wrap(kv_cache_planning, "get_kv_cache_config_from_groups", plan_blocks)
    wrap(kv_cache_manager.KVCacheManager, "__init__", as_the_scheduler_gets_it)
    wrap(utils, "allocate_kv_cache", lambda original, *args: original(*args[:4]))
