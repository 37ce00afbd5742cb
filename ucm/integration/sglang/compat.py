"""Which SGLang versions work, and every difference between them. Importing it is light.

                             1.0.x                       0.5.23
a request can be held        yes                         no: staging blocks its admission
prefetch mode                yes                         no
second lookup                when the ranks differ       none: ucm makes one
`release_request` takes      a handle                    a request id
a node's parent              one call                    through its ancestors' hashes
"""

from __future__ import annotations

import importlib
import importlib.metadata
import inspect
from dataclasses import dataclass
from typing import Any

from packaging.version import InvalidVersion, Version

OLDEST = Version("0.5.23")
SUPPORTED = "0.5.23 and 1.0.x"
_INSTALL = "Run `pip install 'sglang>=0.5.23,<1.1'`."

_LINKER = "sglang.srt.mem_cache.unified_cache.unified_cache_linker"
_WRAPPER = f"{_LINKER}:UnifiedCacheLinkerWrapper"
_TREE = "sglang.srt.mem_cache.unified_radix_cache:UnifiedRadixCache"
_BATCH = "sglang.srt.managers.schedule_batch:ScheduleBatch"
_ADDER = "sglang.srt.managers.scheduler_components.prefill_admission:PrefillAdder"

# What ucm calls or wraps, with the leading parameters that it relies on.
_NEEDED: dict[str, tuple[str, ...]] = {
    f"{_LINKER}:UnifiedCacheLinker.finish_layer_wise_loading": ("self", "counter_index"),
    f"{_LINKER}:UnifiedCacheLinker.offload": ("self", "transfers", "session_id"),
    f"{_WRAPPER}.match": ("self", "key", "req", "result"),
    f"{_WRAPPER}.has_hit": ("self", "rid"),
    f"{_WRAPPER}.release_request": ("self",),
    f"{_WRAPPER}._tail_hashes": ("self", "key", "result", "device_hit_len"),
    f"{_WRAPPER}._offload_node": ("self", "node_id", "transfers"),
    f"{_WRAPPER}.offload_nodes": ("self", "node_ids"),
    f"{_TREE}.check_hicache_events": ("self",),
    f"{_TREE}.checkpoint": ("self", "req", "up_to"),
    f"{_TREE}.checkpoint_into_tree": ("self", "req"),
    f"{_TREE}.insert": ("self", "params"),
    f"{_TREE}.path_device_indices": ("self",),
    f"{_BATCH}._mamba_radix_cache_v2_req_prepare_for_extend": ("self", "req"),
    f"{_BATCH}._collect_deferred_mamba_cow_and_clear": ("self", "reqs"),
    "sglang.srt.managers.scheduler:Scheduler.run_batch": ("self", "batch"),
    "sglang.srt.managers.schedule_batch:Req.init_next_round_input": ("self", "tree_cache"),
    "sglang.srt.managers.scheduler:Scheduler.flush_cache": ("self",),
    "sglang.srt.managers.scheduler:Scheduler.init_tp_model_worker": ("self",),
    "sglang.srt.mem_cache.registry:default_radix_cache_factory": ("ctx",),
    "sglang.srt.mem_cache.unified_cache.linker_factory:create_unified_cache_linker": (),
}
_NEEDED_TO_HOLD: dict[str, tuple[str, ...]] = {
    f"{_WRAPPER}.prefetch": ("self", "req"),
    f"{_WRAPPER}._lease_agreed_prefix": ("self",),
    f"{_WRAPPER}._start_prefetch_load": ("self", "request"),
    f"{_TREE}.check_prefetch_progress": ("self", "request"),
    "sglang.srt.managers.scheduler:Scheduler._can_chunk_before_verdict": ("self", "req"),
    f"{_TREE}._pp_sync": ("self", "data", "tag"),
    f"{_WRAPPER}.pp_offload_consensus": ("self",),
    f"{_ADDER}.preempt_to_schedule": ("self", "req"),
}


@dataclass(frozen=True)
class SglangReport:
    """`problem` stops start-up and `warning` does not. Both say what to do."""

    version: str | None
    problem: str | None = None
    warning: str | None = None


def report(check_features: bool = False) -> SglangReport:
    """Judge the installed SGLang. Only `check_features` imports it, which takes seconds."""
    version = installed_version()
    problem = version_problem(version)
    if problem is None and check_features and (missing := missing_features()):
        problem = (
            f"SGLang {version} lacks or has changed what ucm needs: {', '.join(missing)}. "
            f"ucm supports {SUPPORTED}. {_INSTALL}"
        )
    if version is None or problem is not None or _is_tested(version):
        return SglangReport(version, problem)
    outcome = "It has what ucm needs" if check_features else "Start-up checks it for what ucm needs"
    return SglangReport(
        version,
        warning=f"SGLang {version} is untested: ucm is tested with {SUPPORTED}. {outcome}; "
        "run `ucm verify` before you rely on it.",
    )


def installed_version() -> str | None:
    try:
        return importlib.metadata.version("sglang")
    except importlib.metadata.PackageNotFoundError:
        return None


def version_problem(version: str | None) -> str | None:
    if version is None:
        return f"SGLang is not installed. {_INSTALL}"
    release = _release(version)
    # A source checkout without tags calls itself 0.0.0; only its features can tell its age.
    if any(release) and release < OLDEST.release:
        return f"SGLang {version} is too old: ucm supports {SUPPORTED}. {_INSTALL}"
    return None


def _release(version: str) -> tuple[int, ...]:
    try:
        return Version(version).release
    except InvalidVersion:
        return ()


def _is_tested(version: str) -> bool:
    release = _release(version)
    return release == OLDEST.release or release[:2] == (1, 0)


def missing_features() -> list[str]:
    needed = _NEEDED | _NEEDED_TO_HOLD if can_hold_requests() else _NEEDED
    missing = [path.split(":")[1] for path, first in needed.items() if not _has(path, first)]
    linker = _find(f"{_LINKER}:UnifiedCacheLinker")
    missing += [
        f"a new abstract method {name}"
        for name in sorted(set(getattr(linker, "__abstractmethods__", ())) - _IMPLEMENTED)
    ]
    return missing


_IMPLEMENTED = {
    *("lookup", "load", "start_layer_wise_loading", "finish_layer_wise_loading"),
    *("cancel_queued_load", "offload", "num_completed_offloads", "pop_completed_offload"),
    *("reset", "close", "prefetch", "submit_lookup"),
}


def _find(path: str) -> Any:
    module, names = path.split(":")
    try:
        found: Any = importlib.import_module(module)
    except ImportError:
        return None
    for name in names.split("."):
        found = getattr(found, name, None)
    return found


def _has(path: str, first: tuple[str, ...]) -> bool:
    function = _find(path)
    return callable(function) and (
        tuple(inspect.signature(function).parameters)[: len(first)] == first
    )


def can_hold_requests() -> bool:
    return _find(f"{_WRAPPER}.prefetch") is not None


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
