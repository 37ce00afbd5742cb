"""Every name of vLLM that ucm uses, so that an untested release is refused if it lacks one.

tests/integration/vllm/test_probe.py reads this package's source, and fails if it uses a name that
is not here. In the table, `name(a b)` is called with just those arguments, and `name(a b ...)` is
wrapped by a hook that passes any others on.
"""

from __future__ import annotations

import importlib
import inspect
import pkgutil
import re
from collections.abc import Iterator
from pathlib import Path

from ucm.integration import patching
from ucm.integration.patching import Patch

_CONNECTORS = "distributed.kv_transfer.kv_connector"
_MANAGERS = "v1.core.single_type_kv_cache_manager"
_SPECS = "v1.kv_cache_interface"

# These are wrapped while vLLM is still loading its plugins.
_AT_ONCE = {
    "config:VllmConfig": "_resolve_mm_embedding_inputs(self) _verify_kv_transfer_compat(self)",
}
_NAMES = {
    # Start-up
    "engine.arg_utils:EngineArgs": "create_engine_config(self ...) kv_transfer_config "
    "kv_offloading_size",
    "config:VllmConfig": "attention_config aux_output_config cache_config compilation_config "
    "kv_transfer_config load_config lora_config model_config parallel_config speculative_config "
    "device_config ec_transfer_config scheduler_config",
    "config:SchedulerConfig": "enable_chunked_prefill",
    "config:KVTransferConfig": "kv_connector kv_connector_extra_config kv_role is_kv_consumer "
    "engine_id kv_connector_module_path",
    "config:ModelConfig": "attn_type dtype hf_config hf_text_config is_diffusion max_model_len "
    "is_prefix_caching_supported model model_weights multimodal_config original_max_model_len "
    "pooler_config quantization "
    "revision served_model_name trust_remote_code using_transformers_backend(self)",
    "config:CacheConfig": "cache_dtype enable_prefix_caching kv_cache_layout kv_cache_size_tokens "
    "prefix_caching_hash_algo",
    "config:ParallelConfig": "data_parallel_index data_parallel_rank_local data_parallel_size "
    "data_parallel_size_local decode_context_parallel_size distributed_executor_backend "
    "nnodes_within_dp node_rank prefill_context_parallel_size tensor_parallel_size "
    "cp_kv_cache_interleave_size",
    "config:LoadConfig": "download_dir load_format",
    "config:SpeculativeConfig": "draft_load_config draft_model_config",
    "config:MultiModalConfig": "mm_processor_cache_gb",
    "config:AttentionConfig": "hisparse_config",
    "config:AuxOutputConfig": "enabled",
    "config:CompilationConfig": "static_forward_context",
    "platforms.interface:Platform": "get_device_name()",
    # The front end
    "renderers.base:BaseRenderer": "_process_multimodal(self prompt mm_data mm_uuids ...)",
    "v1.engine.input_processor:InputProcessor": "process_inputs(self ...)",
    "v1.engine.output_processor:OutputProcessor": "add_request(self request ...)",
    "v1.engine:EngineCoreRequest": "cache_salt mm_features sampling_params trace_headers",
    "sampling_params:SamplingParams": "extra_args",
    # The workers
    "lora.worker_manager:": "get_adapter_absolute_path(lora_path)",
    "lora.worker_manager:WorkerLoRAManager": "_load_adapter(self lora_request) list_adapters(self)",
    "v1.worker.gpu_worker:Worker": "load_model(self ...) get_model(self) vllm_config",
    "model_executor.model_loader.base_loader:BaseModelLoader": "create_model(self vllm_config ...)",
    "v1.worker.gpu.attn_utils:": "get_kv_cache_layer_configs(vllm_config)",
    "distributed.parallel_state:GroupCoordinator": "cpu_group is_first_rank rank_in_group "
    "world_size",
    "model_executor.layers.attention:Attention": "get_attn_backend(self)",
    "v1.attention.backend:AttentionBackend": "get_name()",
    "model_executor.layers.linear:QKVParallelLinear": "total_num_kv_heads",
    "model_executor.layers.linear:MinimaxM3QKVParallelLinearWithIndexer": "replicate_index_q",
    # The shape of the cache
    f"{_SPECS}:KVCacheConfig": "cache_hit_alignment_tokens kv_cache_groups num_blocks",
    f"{_SPECS}:KVCacheGroup": "block_size host_resident kv_cache_specs manager_cls manager_config "
    "dcp_sharded prefix_cacheable sliding_window_reach",
    f"{_SPECS}:KVCacheLayerConfig": "manager_config spec",
    f"{_SPECS}:ManagerConfig": "manager_cls params",
    f"{_SPECS}:AttentionSpec": "dtype kv_quant_mode max_tp_shards num_heads num_kv_heads "
    "head_size head_size_v num_states real_page_size_bytes state_content_size_bytes",
    f"{_SPECS}:MambaSpec": "dtypes tp_replicated",
    f"{_SPECS}:KVQuantMode": "FP8_PER_TENSOR NONE",
    f"{_MANAGERS}:": "FullAttentionManager SlidingWindowManager",
    f"{_MANAGERS}:ChunkedLocalAttentionManager.Params": "attention_chunk_size",
    f"{_MANAGERS}:MambaManager.Params": "enable_prefix_caching",
    f"{_MANAGERS}:SingleTypeKVCacheManager": "block_size cache_blocks_on_free(self request) "
    "get_num_skipped_tokens(self num_computed_tokens) prefix_cacheable(config) "
    "remove_skipped_blocks(self request_id processed_computed_tokens)",
    # The scheduler
    "v1.engine.core:EngineCore": "add_lora(self lora_request) model_executor scheduler "
    "collective_rpc(self method timeout args kwargs) set_weight_version(self weight_version) "
    "reset_prefix_cache(self reset_running_requests ...) sleep(self level ...) "
    "__init__(self ...) reset_encoder_cache(self)",
    "v1.engine.core:EngineCoreProc": "run_busy_loop(self ...) input_queue "
    "is_scheduler_paused(self)",
    "v1.engine.core:DPEngineCoreProc": "run_busy_loop(self ...)",
    "v1.engine:EngineCoreRequestType": "WAKEUP",
    "v1.executor.abstract:Executor": "collective_rpc(self method)",
    "v1.core.sched.scheduler:Scheduler": "_drain_deferred_frees(self) connector kv_cache_manager "
    "failed_recving_kv_req_ids processed_step_seq requests sched_step_seq "
    "_handle_failed_recving(self failed_req_ids) recompute_kv_load_failures schedule(self ...) "
    "_clip_prefill_chunk_end(self request num_computed_tokens num_new_tokens) collect_stats "
    "_preempt_request(self request timestamp drop_stale_output) running "
    "connector_prefix_cache_stats",
    "v1.metrics.stats:PrefixCacheStats": "record(self num_tokens num_hits preempted "
    "hits_by_source)",
    "v1.metrics.stats:PrefillStats": "set(self num_prompt_tokens num_local_cached_tokens "
    "num_external_cached_tokens)",
    "v1.core.sched.output:SchedulerOutput": "kv_connector_block_state num_scheduled_tokens",
    "v1.core.sched.output:KVConnectorBlockState": "boundary_state_offloads",
    "v1.core.kv_cache_manager:KVCacheManager": "block_pool coordinator free(self request) "
    "enable_caching get_blocks(self request_id) kv_cache_config take_events(self)",
    "v1.core.kv_cache_manager:KVCacheBlocks": "blocks",
    "v1.core.kv_cache_coordinator:KVCacheCoordinator": "single_type_managers "
    "find_longest_cache_hit(self block_hashes max_cache_hit_length num_request_tokens)",
    "v1.core.block_pool:BlockPool": "blocks cached_block_hash_to_block enable_kv_cache_events "
    "free_blocks(self ordered_blocks) get_num_free_blocks(self) hash_block_size kv_event_queue "
    "evict_blocks(self block_ids) "
    "num_gpu_blocks touch(self blocks) get_lookahead_token_ids(self request block_end) "
    "generate_event_extra_keys(self request start end start_mm_idx) "
    "_build_block_stored_event(self request block_hashes parent_block_hash start_token_idx "
    "end_token_idx block_size kv_cache_group_id extra_keys_list lookahead_token_ids)",
    "v1.core.kv_cache_utils:KVCacheBlock": "block_hash block_id is_null ref_cnt",
    # Requests
    "v1.request:Request": "block_hashes cache_salt get_max_cache_hit_length(self) "
    "is_finished(self) kv_transfer_params lora_request mm_features num_computed_tokens "
    "num_in_flight_tokens num_prompt_tokens num_tokens output_token_ids prompt_token_ids "
    "request_id resumable shared_prefix_boundary skip_reading_external_kv status "
    "prefill_stats trace_headers update_block_hashes(self)",
    "v1.request:RequestStatus": "FINISHED_ERROR RUNNING WAITING_FOR_REMOTE_KVS",
    "lora.request:LoRARequest": "load_inplace lora_int_id lora_name lora_path",
    "multimodal.inputs:MultiModalFeatureSpec": "identifier mm_hash mm_position",
    "multimodal.inputs:PlaceholderRange": "offset",
    # What goes to and from a connector
    f"{_CONNECTORS}.v1.base:": "KVConnectorHandshakeMetadata KVConnectorMetadata SupportsHMA "
    "KVConnectorWorkerMetadata",
    f"{_CONNECTORS}.v1.base:KVConnectorBase_V1": "_connector_metadata _kv_cache_manager "
    "_get_connector_metadata(self) _vllm_config has_pending_push_work(self) "
    "build_connector_meta(self scheduler_output)",
    f"{_CONNECTORS}.v1.base:KVConnectorTransferResults": "failed_recving finished_recving",
    f"{_CONNECTORS}.factory:KVConnectorFactory": "_registry "
    "register_connector(name module_path class_name)",
    f"{_CONNECTORS}.v1.multi_connector:MultiConnector": "sub_connectors",
    f"{_CONNECTORS}.v1.metrics:KVConnectorStats": "data",
    "v1.outputs:KVConnectorOutput": "failed_recving finished_recving kv_connector_worker_meta",
    "v1.metrics.cache_hit_source:CacheHitSource": "DISK EXTERNAL_UNSPECIFIED HOST",
    "distributed.kv_events:": "AllBlocksCleared BlockRemoved MEDIUM_CPU MEDIUM_GPU MEDIUM_STORAGE",
    "distributed.kv_events:BlockStored": "block_hashes group_idx medium",
    "envs:": "VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES",
}


def _rows(table: dict[str, str]) -> Iterator[Patch]:
    for owner, members in table.items():
        prefix = f"vllm.{owner}" if owner.endswith(":") else f"vllm.{owner}."
        for member in re.finditer(r"(\w+)(?:\((.*?)( \.\.\.)?\))?", members):
            name, parameters, has_more = member.groups()
            yield Patch(prefix + name, parameters, is_whole=not has_more)


AT_ONCE = list(_rows(_AT_ONCE))
ROWS = [*AT_ONCE, *_rows(_NAMES)]


def missing() -> list[str]:
    """What the installed vLLM lacks or has changed. Importing it for that takes seconds."""
    if lacking := patching.missing(ROWS):
        return lacking
    try:
        for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
            importlib.import_module(f"{__package__}.{module.name}")
    except (ImportError, AttributeError) as error:
        return [f"a name that ucm imports ({error})"]
    return [*_changed_hooks(), *_renamed_options()]


def _changed_hooks() -> Iterator[str]:
    """A method of the connector that vLLM no longer knows would never be called."""
    ours = pkgutil.resolve_name(f"{__package__}.ucm_connector:UCMConnector")
    yield from (f"a new abstract method {name}" for name in sorted(ours.__abstractmethods__))
    for name in (name for name in vars(ours) if not name.startswith("_")):
        base = next((base for base in ours.__bases__ if hasattr(base, name)), None)
        if base is None or not _takes_the_calls_of(getattr(ours, name), getattr(base, name)):
            yield f"KVConnectorBase_V1.{name}"


def _takes_the_calls_of(ours: object, theirs: object) -> bool:
    if not (callable(ours) and callable(theirs)):
        return callable(ours) == callable(theirs)
    try:
        inspect.signature(ours).bind(*inspect.signature(theirs).parameters)
    except TypeError:
        return False
    return True


def _renamed_options() -> list[str]:
    """Such an option would count as unset, and so drop out of the namespace without a word."""
    identity = importlib.import_module(f"{__package__}.identity")
    parts = {"lora_config": "LoRAConfig", "multimodal_config": "MultiModalConfig"}
    options = [
        *identity._OPTIONS.values(),
        ("multimodal_config", " ".join(identity._MEDIA_OPTIONS)),
    ]
    return patching.missing(
        Patch(f"vllm.config:{parts.get(part, part.title().replace('_', ''))}.{name}")
        for part, names in options
        for name in names.split()
    )
