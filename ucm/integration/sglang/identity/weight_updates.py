"""Patches the places where SGLang reads or changes weights, which it does not tell a linker."""

import functools
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ucm.config import SettingsError, read_settings
from ucm.identity.fingerprint import Evidence
from ucm.identity.memo import memo_folder
from ucm.identity.tracker import Tracker
from ucm.integration.patching import wrap
from ucm.integration.sglang.identity.sources import Sources
from ucm.store.folders import Folder

Method = Callable[..., Any]

# The request that SGLang sends for each route, and the method that serves it.
_ROUTES = {
    "UpdateWeightFromDiskReqInput": "update_weights_from_disk",
    "UpdateWeightsFromDistributedReqInput": "update_weights_from_distributed",
    "UpdateWeightsFromTensorReqInput": "update_weights_from_tensor",
    "UpdateWeightsFromIPCReqInput": "update_weights_from_ipc",
    "BeginWeightUpdateReqInput": "begin_weight_update",
    "EndWeightUpdateReqInput": "end_weight_update",
    "PluginWeightUpdateReqInput": "plugin_weight_update",
}
_OPTIONAL_REQUESTS = {"PluginWeightUpdateReqInput"}  # Not in 0.5.23.
_SOUNDS_LIKE_A_ROUTE = re.compile(r"(?!_|get|save|send|is_).*weight", re.IGNORECASE)
_LEAVE_WEIGHTS_ALONE = {
    "init_weights_update_group", "InitWeightsUpdateGroupReqInput",
    "destroy_weights_update_group", "DestroyWeightsUpdateGroupReqInput",
    "flush_cache_after_weight_update", "record_weight_version_after_update",
    "InitWeightsSendGroupForRemoteInstanceReqInput",
}  # fmt: skip
_WATCHED_APART = {"check_weights", "CheckWeightsReqInput", "UpdateWeightVersionReqInput"}
_READ_ONLY_CHECKS = ("snapshot", "compare", "checksum", "raw_checksum")


class IdentityError(RuntimeError):
    """This version of SGLang could change its weights without ucm noticing."""


class _Process:
    """State kept for the whole process, because weights can change while no linker is attached."""

    def __init__(self) -> None:
        self.tracker: Tracker | None = None  # Set when the first linker is built.
        self.sources: Sources | None = None  # Set while checkpoints are being loaded.
        self.memo_folder: Folder | None = None


process = _Process()


def install_hooks() -> None:
    """Call it in the scheduler process, best before the model loads. Idempotent."""
    try:
        from sglang.srt.managers import io_struct
        from sglang.srt.managers.scheduler import Scheduler
        from sglang.srt.managers.scheduler_components.weight_updater import (
            SchedulerWeightUpdaterManager as Updater,
        )
        from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
        from sglang.srt.model_loader import loader
    except ImportError as error:
        raise _refusal(f"it lacks a module that ucm watches ({error})") from error

    requests = [name for name in vars(io_struct) if name.endswith("ReqInput")]
    methods = [name for name in dir(Updater) if callable(getattr(Updater, name))]
    _refuse_unknown_routes(requests + methods)
    for request, route in _ROUTES.items():
        if request in requests or request not in _OPTIONAL_REQUESTS or hasattr(Updater, route):
            _wrap(Updater, route, _update_hook(route))
    _wrap(Updater, "release_memory_occupation", _release)
    _wrap(Updater, "check_weights", _check_weights)
    _wrap(Scheduler, "handle_update_weight_version", _announce_version)
    _wrap(Scheduler, "load_lora_adapter", _load_adapter)
    _wrap(Scheduler, "load_lora_adapter_from_tensors", _load_adapter)
    _wrap(UnifiedRadixCache, "reset", _reset)
    _wrap(UnifiedRadixCache, "check_hicache_events", _step)
    _wrap(loader.DefaultModelLoader, "_prepare_weights", _prepare_weights)
    for owner in vars(loader).values():
        if isinstance(owner, type) and "_prepare_weights" in vars(owner):
            _wrap(owner, "_prepare_weights", _prepare_weights)


def _refusal(cause: str) -> IdentityError:
    return IdentityError(
        f"ucm cannot follow weight updates in this SGLang, because {cause}. "
        "Install a supported SGLang or a newer ucm."
    )


def _refuse_unknown_routes(names: Iterable[str]) -> None:
    known = {*_ROUTES, *_ROUTES.values(), *_LEAVE_WEIGHTS_ALONE, *_WATCHED_APART}
    unknown = [name for name in names if _SOUNDS_LIKE_A_ROUTE.match(name) and name not in known]
    if unknown:
        raise _refusal(f"it has a route that ucm does not know: {', '.join(sorted(unknown))}")


def _wrap(owner: type, name: str, hook: Method) -> None:
    if not callable(getattr(owner, name, None)):
        raise _refusal(f"it lacks {owner.__name__}.{name}")
    try:
        wrap(owner, name, hook)
    except RuntimeError as error:
        raise _refusal(str(error)) from error


def launch_memo_folder() -> Folder | None:
    """The memo folder while the model loads. Bad settings are reported later, by the linker."""
    from sglang.srt.runtime_context import get_memory

    config = get_memory().unified_cache_external_linker_config or {}
    try:
        return memo_folder(read_settings(config.get("linker_extra_config")))
    except SettingsError:
        return None


def _prepare_weights(original: Method, loader: Any, *args: Any, **kwargs: Any) -> Any:
    """Starts the fingerprints after a loader has found its files and before it reads them."""
    found = original(loader, *args, **kwargs)
    if process.sources is None and process.tracker is None:
        process.sources = Sources(launch_memo_folder())
    if process.sources is not None:
        # Loaders return a path, a folder and its files, or just the files.
        items = found if isinstance(found, tuple) else (found,)
        files = next((item for item in items if isinstance(item, list)), [])
        root = Path(files[0]).parent if items[0] is files else Path(items[0])
        given = args[0] if args else kwargs["model_name_or_path"]
        process.sources.record(str(given), root, files, loader.load_config.load_format)
    return found


@functools.cache  # One hook per route, so that `wrap` does not install it twice.
def _update_hook(route: str) -> Method:
    return functools.partial(_update, route)


def _update(route: str, original: Method, updater: Any, recv_req: Any) -> Any:
    tracker = process.tracker
    if tracker is None:
        return original(updater, recv_req)
    tracker.begin_update(route)
    _collect_offloads(updater.scheduler)
    sources = Sources(process.memo_folder)
    process.sources = sources if route == "update_weights_from_disk" else None
    try:
        # An exception ends the scheduler, or else leaves the tracker suspended.
        result = original(updater, recv_req)
    finally:
        process.sources = None
    files = sources.loaded()
    Evidence(files).confirm()
    version = getattr(recv_req, "weight_version", None)
    tracker.end_update(route, result.success, version, files)
    _resume_if_empty(tracker, updater.scheduler)
    return result


def _collect_offloads(scheduler: Any) -> None:
    """SGLang refuses a flush or a release until it has seen the end of every offload."""
    if scheduler.tree_cache.linker is not None:
        scheduler.tree_cache.check_hicache_events()


def _resume_if_empty(tracker: Tracker, scheduler: Any) -> None:
    """Resumes caching after an update by flushing the device cache, if that is empty anyway.

    Caching resumes only after a flush, but trainers seldom flush once an update is over.
    """
    if not tracker.awaits_flush:
        return
    tree = scheduler.tree_cache
    empty = tree.evictable_size() + tree.protected_size() == 0
    if tracker.agree(empty and scheduler.is_fully_idle(ignore_waiting=_is_paused(scheduler))):
        scheduler.flush_cache(empty_cache=False)
    if tracker.awaits_flush:
        tracker.report_awaited_flush()


def _is_paused(scheduler: Any) -> bool:
    state = getattr(scheduler, "pause_state", None)
    return state.paused if state is not None else scheduler._engine_paused  # 0.5.23


def _release(original: Method, updater: Any, recv_req: Any) -> Any:
    tracker = process.tracker
    if tracker is None:
        return original(updater, recv_req)
    tracker.drain()  # The pool is unmapped before SGLang resets the linker.
    _collect_offloads(updater.scheduler)
    result = original(updater, recv_req)
    if "weights" in updater.offload_tags and _release_loses_weights():
        tracker.drop_weights("release_memory_occupation")
    return result


def _release_loses_weights() -> bool:
    from sglang.srt.runtime_context import get_exec

    features = get_exec().features
    return features.enable_memory_saver and not features.enable_weights_cpu_backup


def _check_weights(original: Method, updater: Any, recv_req: Any) -> Any:
    if process.tracker is not None and recv_req.action not in _READ_ONLY_CHECKS:
        process.tracker.drop_weights("check_weights")  # "reset_tensors" writes random values.
    return original(updater, recv_req)


def _announce_version(original: Method, scheduler: Any, recv_req: Any) -> Any:
    if process.tracker is not None:
        process.tracker.announce_version(recv_req.new_version)
    return original(scheduler, recv_req)


def _load_adapter(original: Method, scheduler: Any, recv_req: Any) -> Any:
    """Treats loading an adapter as a weight update if the adapter's id could be an old one.

    Page keys include the id. SGLang gives each adapter loaded at run time a random one, which is
    safe. An id derived from the name and path, as at start-up, could stand for changed files.
    """
    from sglang.srt.lora.lora_registry import LoRARef

    tracker = process.tracker
    derived = LoRARef.deterministic_id(recv_req.lora_name, getattr(recv_req, "lora_path", ""))
    if tracker is None or recv_req.lora_id != derived:
        return original(scheduler, recv_req)
    tracker.begin_update("load_lora_adapter")
    result = original(scheduler, recv_req)
    tracker.end_update("load_lora_adapter", result.success, None, [])
    _resume_if_empty(tracker, scheduler)
    return result


def _reset(original: Method, tree: Any) -> None:
    original(tree)
    if process.tracker is not None:
        process.tracker.on_flush()


def _step(original: Method, tree: Any) -> None:
    if process.tracker is not None and process.tracker.pending:
        process.tracker.poll()
    original(tree)
