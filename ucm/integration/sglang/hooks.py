"""Every patch of SGLang and every private name of it that ucm uses, in one table.

The same rows are checked against the installed SGLang and then applied, so a version that lacks one
is refused by name. Hooks are given by name too, because this module is read while SGLang is still
importing itself.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator, Sequence
from typing import Any

from ucm.integration import patching
from ucm.integration.patching import Original, Patch, find
from ucm.integration.plugin import LINKER_CLASS, LINKER_MODULE, Refusal
from ucm.integration.sglang import compat

_SRT = "sglang.srt"
_ARGS = f"{_SRT}.server_args:ServerArgs"
_SCHEDULER = f"{_SRT}.managers.scheduler:Scheduler"
_BATCHES = f"{_SRT}.managers.schedule_batch"
_BATCH = f"{_BATCHES}:ScheduleBatch"
_REQ = f"{_BATCHES}:Req"
_ADDER = f"{_SRT}.managers.scheduler_components.prefill_admission:PrefillAdder"
_UPDATER = f"{_SRT}.managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager"
_RECEIVER = f"{_SRT}.managers.scheduler_components.request_receiver:SchedulerRequestReceiver"
_LOADERS = f"{_SRT}.model_loader.loader"
_CAPTURERS = f"{_SRT}.state_capturer.base"
_CACHE = f"{_SRT}.mem_cache"
_TREE = f"{_CACHE}.unified_radix_cache:UnifiedRadixCache"
_CORE = f"{_CACHE}.unified_cache.unified_tree_core_interface:UnifiedTreeCoreInterface"
_LINKERS = f"{_CACHE}.unified_cache.unified_cache_linker"
_WRAPPER = f"{_LINKERS}:UnifiedCacheLinkerWrapper"  # SGLang's object around a linker

# The way from each class to the wrapper. A request takes it from its first argument, the tree.
_WAY = {
    _WRAPPER: "",
    **dict.fromkeys((_TREE, _REQ), "linker."),
    **dict.fromkeys((_SCHEDULER, _BATCH, _ADDER), "tree_cache.linker."),
}


def _always(target: str, parameters: str, function: str) -> Patch:
    """The hook is `function`, which is "module:name" within this package."""
    return Patch(target, parameters, f"{__package__}.{function}")


def _linked(target: str, parameters: str, method: str) -> Patch:
    """The hook is the linker's `method`, as long as the linker is ucm's.

    So the patch can stay in place across detach and re-attach, and beside another linker.
    """
    kind = target.rpartition(".")[0]
    method_of = operator.attrgetter(f"{_WAY[kind]}cache_linker.ucm.{method}")

    def hook(original: Original, *args: Any, **kwargs: Any) -> Any:
        start = args[0] if kind != _REQ else args[1] if args[1:] else kwargs.get("tree_cache")
        try:
            ours = method_of(start)
        except AttributeError:
            return original(*args, **kwargs)
        return ours(original, *args, **kwargs)

    return Patch(target, parameters, hook)


def _weights(target: str) -> Patch:
    """The hook has the name of its target."""
    return _always(target, "self recv_req", f"identity.weight_updates:{target.rpartition('.')[2]}")


# fmt: off

# These go into every process, as soon as SGLang has loaded its arguments module.
ARGUMENTS = (
    _always(f"{_ARGS}.resolve_once", "self", "arguments:resolve_once"),
    _always(f"{_ARGS}.check_server_args", "self", "arguments:check_server_args"),
    Patch(f"{_ARGS}._resolution_finished"),
    Patch(f"{_ARGS}._input_frozen"),
)

# These go in just before SGLang resolves arguments that name ucm.
RESOLUTION = (
    _always(f"{_SRT}.arg_groups.pipeline:_page_size_default", "view", "arguments:choose_page_size"),
    _always(f"{_SRT}.arg_groups.hicache_hook:handle_hicache", "server_args",
            "arguments:allow_stages"),
    Patch(f"{_SRT}.arg_groups.overrides:ResolvedView._server_args"),
)

# These go on the class of the tree's core, once SGLang has chosen one. One of the two is called for
# every node that is stored, or that has been loaded.
CORE = (
    _always(f"{_CORE}.mark_external_linker_offload_pending", "self node_id", "events:offloading"),
    _always(f"{_CORE}.mark_external_cache_stored_path", "self from_node_id until_node_id",
            "events:prefetched"),
)

_EVERY_VERSION = (
    # Start-up
    _always(f"{_SCHEDULER}.init_tp_model_worker", "self", "startup:load_weights"),
    _always(f"{_CACHE}.kv_cache_configurator:_should_elide_dsa_index_k", "is_draft_worker",
            "pools.describe:plan_as_without_linker"),
    _always(f"{_CACHE}.registry:default_radix_cache_factory", "ctx", "startup:make_tree"),
    Patch(f"{_CACHE}.unified_cache.linker_factory:create_unified_cache_linker", ""),
    Patch(f"{_CACHE}.memory_pool:MambaPool._slot_siblings"),

    # Each step
    _linked(f"{_TREE}.check_hicache_events", "self", "step"),
    _linked(f"{_SCHEDULER}.run_batch", "self batch", "steps.run_batch"),
    _linked(f"{_TREE}._all_reduce_attn_groups", "self tensor op", "stage.all_reduce"),
    _always(f"{_TREE}.take_events", "self", "events:take_events"),
    Patch(f"{_LINKERS}:UnifiedCacheLinker.finish_layer_wise_loading", "self counter_index"),

    # A request's match
    _always(f"{_RECEIVER}._pull_raw_reqs", "self", "deletions:pull_requests"),
    _linked(f"{_REQ}.init_next_round_input", "self tree_cache", "admission.next_round"),
    _linked(f"{_WRAPPER}.match", "self key req result", "admission.match"),
    _linked(f"{_WRAPPER}.release_request", "self", "admission.release_request"),
    Patch(f"{_WRAPPER}.has_hit", "self rid"),
    Patch(f"{_WRAPPER}._components"),

    # Offloads
    _linked(f"{_TREE}.checkpoint", "self req up_to", "offers.checkpoint"),
    _linked(f"{_TREE}.insert", "self params", "offers.insert"),
    _linked(f"{_WRAPPER}._offload_node", "self node_id transfers", "offers.offload_node"),
    _linked(f"{_WRAPPER}.commit_completed_offloads", "self successes", "alarms.commit"),
    Patch(f"{_TREE}.evict", "self params"),
    _linked(f"{_SCHEDULER}.flush_cache", "self", "offers.flush_cache"),
    Patch(f"{_TREE}.path_device_indices", "self"),
    Patch(f"{_LINKERS}:UnifiedCacheLinker.offload", "self transfers session_id"),
    Patch(f"{_LINKERS}:_PendingOffload", "lock_node_id lock_params publish_node_ids"),

    # Wishes and salts
    Patch("starlette.routing:Router.__call__", "self scope", "ucm.integration.routes:serve"),
    _always(f"{_SRT}.managers.tokenizer_manager:TokenizerManager._create_tokenized_object",
            "self obj", "wishes:stamp"),
    _always(f"{_SCHEDULER}.get_init_info", "self", "wishes:brief_front_end"),
    _always(f"{_SRT}.managers.data_parallel_controller:DataParallelController.get_init_info",
            "self", "wishes:brief_front_end"),
    _always(f"{_SRT}.managers.multi_tokenizer_mixin:write_to_shared_memory", "obj name",
            "wishes:brief_tokenizers"),
    _always(f"{_REQ}.__init__", "self rid origin_input_text origin_input_ids sampling_params",
            "wishes:make_request"),
    _always(f"{_REQ}.build_rebootstrap_payload", "self", "wishes:ask_prefill_again"),

    # Receipts
    Patch(f"{_REQ}.customized_info"),
    Patch(f"{_SRT}.managers.tokenizer_manager:ReqState.customized_info_accumulated"),
    _always(f"{_SRT}.managers.tokenizer_manager:TokenizerManager.update_request_meta_info",
            "self meta_info state customized_info index", "wishes:hand_out"),

    # Windows and recurrent state
    _linked(f"{_BATCH}._mamba_radix_cache_v2_req_prepare_for_extend", "self req",
            "resume_points.track_state"),
    _linked(f"{_BATCH}._collect_deferred_mamba_cow_and_clear", "self reqs",
            "resume_points.collect_state_copies"),
    Patch(f"{_BATCHES}:_MambaRadixCacheV2TrackEntry", "track_mask track_position track_seqlen"),
    Patch(f"{_CACHE}.common:_req_radix_key", "tree_cache req token_ids max_prefix_len"),
    Patch(f"{_REQ}._compute_max_prefix_len", "self input_len"),

    # Captured rows
    _always(f"{_CAPTURERS}:BaseTopkCapturer.on_forward_end", "self", "captures:forward_ended"),
    _always(f"{_CAPTURERS}:TopkCaptureOutput.finalize", "self", "captures:finalize"),

    # Weights, which can also change while no linker is attached
    _weights(f"{_UPDATER}.update_weights_from_disk"),
    _weights(f"{_UPDATER}.update_weights_from_distributed"),
    _weights(f"{_UPDATER}.update_weights_from_tensor"),
    _weights(f"{_UPDATER}.update_weights_from_ipc"),
    _weights(f"{_UPDATER}.begin_weight_update"),
    _weights(f"{_UPDATER}.end_weight_update"),
    _weights(f"{_UPDATER}.release_memory_occupation"),
    _weights(f"{_UPDATER}.check_weights"),
    _weights(f"{_SCHEDULER}.handle_update_weight_version"),
    _weights(f"{_SCHEDULER}.load_lora_adapter"),
    _weights(f"{_SCHEDULER}.load_lora_adapter_from_tensors"),
    Patch(f"{_SRT}.managers.mm_schedule:embedding_cache"),
    _always(f"{_TREE}.reset", "self", "identity.weight_updates:reset"),
    _always(f"{_TREE}.check_hicache_events", "self", "identity.weight_updates:step"),
)

_SINCE_1_0 = (
    # Holding a request in the queue
    _linked(f"{_WRAPPER}.prefetch", "self req", "admission.enqueue"),
    _linked(f"{_ADDER}.preempt_to_schedule", "self req", "admission.preempt"),
    _linked(f"{_TREE}.check_prefetch_progress", "self request", "admission.may_admit"),
    _linked(f"{_WRAPPER}._tail_hashes", "self key result device_hit_len", "admission.tail_hashes"),
    _linked(f"{_WRAPPER}._sync_restorable_prefix", "self restorable num_pages device_hit_pages",
            "stage.agree_on_hit"),
    _linked(f"{_TREE}._commit_linker_offloads", "self", "end_offloads"),
    _linked(f"{_WRAPPER}._start_prefetch_load", "self request state pages restorable submit",
            "start_prefetch"),

    # Computing its head meanwhile
    _linked(f"{_SCHEDULER}._get_new_batch_prefill_raw",
            "self prefill_delayer_single_pass running_batch", "admission.plan_prefill"),
    _linked(f"{_ADDER}.add_one_req", "self req", "admission.add"),
    Patch(f"{_SRT}.managers.scheduler_components.request_list:move", "items dst at"),
    Patch(f"{_REQ}.reset_for_retract", "self"),
    Patch(f"{_CACHE}.common:release_kv_cache", "req tree_cache checkpoint", is_whole=True),
    *(Patch(f"{_REQ}.{name}") for name in ("inflight_steps", "retracted_stain", "retraction_count",
      "beam_group", "bidir_prefix_len", "skip_radix_cache_insert", "extend_end")),
    *(Patch(f"{_ADDER}.{name}") for name in ("rem_chunk_tokens", "log_hit_tokens",
      "log_device_hit_tokens")),

    # Pipelines
    _linked(f"{_SCHEDULER}._can_chunk_before_verdict", "self req", "admission.can_chunk"),
    Patch(f"{_TREE}._pp_sync", "self data tag"),
    Patch(f"{_WRAPPER}.pp_offload_consensus", "self"),

    # Salts
    _always(f"{_REQ}.bind_multimodal_cache_namespace", "self", "ticket:bind_namespace"),
    Patch(f"{_REQ}._plain_cache_salt", "self"),
    Patch(f"{_REQ}._user_cache_salt"),

    # This inner method runs twice for a request that ends just after a branch point.
    _linked(f"{_TREE}._checkpoint_into_tree", "self req up_to", "offers.checkpoint_into_tree"),
    _weights(f"{_UPDATER}.plugin_weight_update"),
    Patch(f"{_LOADERS}:_checkpoint_files"),
)

_BEFORE_1_0 = (
    _linked(f"{_TREE}.checkpoint_into_tree", "self req up_to", "offers.checkpoint_into_tree"),
    Patch(f"{_SCHEDULER}._engine_paused"),
    _always(f"{_SRT}.managers.tokenizer_manager:TokenizerManager._create_tokenized_object",
            "self obj", "media:mark_request"),
)

# Any other request or method of the updater that sounds like one is a route that ucm would miss.
_SOUNDS_LIKE_A_ROUTE = re.compile(r"(?!_|get|save|send|is_).*weight", re.IGNORECASE)
_REQUESTS_OF_PATCHED_ROUTES = {
    "UpdateWeightFromDiskReqInput", "UpdateWeightsFromDistributedReqInput",
    "UpdateWeightsFromTensorReqInput", "UpdateWeightsFromIPCReqInput", "BeginWeightUpdateReqInput",
    "EndWeightUpdateReqInput", "PluginWeightUpdateReqInput", "CheckWeightsReqInput",
    "UpdateWeightVersionReqInput",
}
_LEAVE_WEIGHTS_ALONE = {
    "init_weights_update_group", "InitWeightsUpdateGroupReqInput",
    "destroy_weights_update_group", "DestroyWeightsUpdateGroupReqInput",
    "flush_cache_after_weight_update", "record_weight_version_after_update",
    "InitWeightsSendGroupForRemoteInstanceReqInput",
}

# fmt: on


def scheduler_rows() -> list[Patch]:
    """The rows that a scheduler needs in the installed SGLang. This imports the scheduler."""
    loaders = [
        name
        for name, owner in _members(_LOADERS).items()
        if isinstance(owner, type) and "_prepare_weights" in vars(owner)
    ]
    hook = "identity.weight_updates:prepare_weights"
    return [
        *_EVERY_VERSION,
        *(_SINCE_1_0 if compat.can_hold_requests() else _BEFORE_1_0),
        *(
            _always(f"{_LOADERS}:{name}._prepare_weights", "self model_name_or_path", hook)
            for name in dict.fromkeys(["DefaultModelLoader", *loaders])
        ),
    ]


def missing() -> list[str]:
    """What the installed SGLang lacks or has changed. Importing it for that takes seconds."""
    rows = [*ARGUMENTS, *RESOLUTION, *CORE, *scheduler_rows()]
    if lacking := patching.missing(rows):
        return lacking
    linker = find(f"{LINKER_MODULE}:{LINKER_CLASS}")
    if linker is None:
        return ["a name that ucm's linker imports"]
    return [
        *(f"a new abstract method {name}" for name in sorted(linker.__abstractmethods__)),
        *(f"an unknown way to change the weights, {name}" for name in _unknown_routes(rows)),
    ]


def install(rows: Sequence[Patch] | None = None, on: type | None = None) -> None:
    """Applies `rows`, by default the scheduler's, or refuses this SGLang. It is idempotent."""
    problem = compat.report(missing() if rows is None else patching.missing(rows)).problem
    if problem is not None:
        raise Refusal(problem)
    patching.install(scheduler_rows() if rows is None else rows, on)


def _unknown_routes(rows: Sequence[Patch]) -> Iterator[str]:
    patched = {row.target.rpartition(".")[2] for row in rows if row.hook is not None}
    known = patched | _REQUESTS_OF_PATCHED_ROUTES | _LEAVE_WEIGHTS_ALONE
    updater = find(_UPDATER)
    requests = [n for n in _members(f"{_SRT}.managers.io_struct") if n.endswith("ReqInput")]
    methods = [name for name in dir(updater) if callable(getattr(updater, name))]
    return (n for n in requests + methods if _SOUNDS_LIKE_A_ROUTE.match(n) and n not in known)


def _members(module: str) -> dict[str, Any]:
    return getattr(find(f"{module}:"), "__dict__", {})
