"""Follows SGLang wherever it reads or changes weights, which it does not tell a linker."""

from functools import partial
from pathlib import Path
from typing import Any

from ucm.config import SettingsError, read_settings
from ucm.identity.fingerprint import Evidence
from ucm.identity.memo import memo_folder
from ucm.identity.tracker import Tracker
from ucm.integration.patching import Original
from ucm.integration.sglang import legacy
from ucm.integration.sglang.identity.sources import Sources
from ucm.store.folders import Folder

_READ_ONLY_CHECKS = ("snapshot", "compare", "checksum", "raw_checksum")


class _Process:
    """State kept for the whole process, because weights can change while no linker is attached."""

    def __init__(self) -> None:
        self.tracker: Tracker | None = None  # Set when the first linker is built.
        self.sources: Sources | None = None  # Set while checkpoints are being loaded.
        self.memo_folder: Folder | None = None


process = _Process()


def _launch_memo_folder() -> Folder | None:
    """The memo folder while the model loads. Bad settings are reported later, by the linker."""
    from sglang.srt.runtime_context import get_memory

    config = get_memory().unified_cache_external_linker_config or {}
    try:
        return memo_folder(read_settings(config.get("linker_extra_config")))
    except SettingsError:
        return None


def prepare_weights(original: Original, loader: Any, *args: Any, **kwargs: Any) -> Any:
    """Starts the fingerprints after a loader has found its files and before it reads them."""
    found = original(loader, *args, **kwargs)
    if process.sources is None and process.tracker is None:
        process.sources = Sources(_launch_memo_folder())
    if process.sources is not None:
        # Loaders return a path, a folder and its files, or just the files.
        items = found if isinstance(found, tuple) else (found,)
        files = next((item for item in items if isinstance(item, list)), [])
        root = Path(files[0]).parent if items[0] is files else Path(items[0])
        given = args[0] if args else kwargs["model_name_or_path"]
        process.sources.record(str(given), root, files, loader.load_config.load_format)
    return found


def _update(route: str, original: Original, updater: Any, recv_req: Any) -> Any:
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


update_weights_from_disk = partial(_update, "update_weights_from_disk")
update_weights_from_distributed = partial(_update, "update_weights_from_distributed")
update_weights_from_tensor = partial(_update, "update_weights_from_tensor")
update_weights_from_ipc = partial(_update, "update_weights_from_ipc")
begin_weight_update = partial(_update, "begin_weight_update")
end_weight_update = partial(_update, "end_weight_update")
plugin_weight_update = partial(_update, "plugin_weight_update")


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
    if tracker.agree(empty and scheduler.is_fully_idle(ignore_waiting=legacy.is_paused(scheduler))):
        scheduler.flush_cache(empty_cache=False)
    if tracker.awaits_flush:
        tracker.report_awaited_flush()


def release_memory_occupation(original: Original, updater: Any, recv_req: Any) -> Any:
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


def check_weights(original: Original, updater: Any, recv_req: Any) -> Any:
    if process.tracker is not None and recv_req.action not in _READ_ONLY_CHECKS:
        process.tracker.drop_weights("check_weights")  # "reset_tensors" writes random values.
    return original(updater, recv_req)


def handle_update_weight_version(original: Original, scheduler: Any, recv_req: Any) -> Any:
    if process.tracker is not None:
        process.tracker.announce_version(recv_req.new_version)
    return original(scheduler, recv_req)


def load_lora_adapter(original: Original, scheduler: Any, recv_req: Any) -> Any:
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


load_lora_adapter_from_tensors = load_lora_adapter


def reset(original: Original, tree: Any) -> None:
    from sglang.srt.managers.mm_schedule import embedding_cache

    original(tree)
    if process.tracker is None:
        return
    if process.tracker.namespace is None and embedding_cache is not None:
        embedding_cache.clear()  # 0.5.23 would keep the image features of the earlier weights.
    process.tracker.on_flush()


def step(original: Original, tree: Any) -> None:
    if process.tracker is not None and process.tracker.pending:
        process.tracker.poll()
    original(tree)
