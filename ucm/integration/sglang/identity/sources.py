"""Turns the checkpoints that SGLang loads into fingerprints."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ucm.identity import stamps
from ucm.identity.checkpoint import Checkpoint
from ucm.identity.fingerprint import Evidence, Fingerprint, Item, Unnamed, vouched
from ucm.store.folders import Folder

# Loaders that read the checkpoint's own files. The others make up weights, receive them, or
# read a converted copy that they do not check against the checkpoint.
_FILE_FORMATS = {
    "auto", "bitsandbytes", "fastsafetensors", "flash_rl", "gguf", "instanttensor", "layered",
    "mistral", "pt", "runai_streamer", "safetensors", "sharded_state",
}  # fmt: skip
_EXTRA_WEIGHTS = ("modelopt_checkpoint_restore_path", "kt_weight_path", "uno_lora_path")
_EXTRA_SETTINGS = (
    "quantization_param_path",
    "decrypted_config_file",
    "decrypted_draft_config_file",
)


def format_name(load_format: object) -> str:
    return str(getattr(load_format, "value", load_format) or "auto").lower()


class Sources:
    """The checkpoints of one start-up or of one update from disk."""

    def __init__(self, memo_folder: Folder | None) -> None:
        self._memo_folder = memo_folder
        # Keyed by the path or hub id that SGLang was given, then by the folder that it found.
        self._loads: dict[str, dict[Path, Item]] = {}

    def record(self, given: str, root: Path, files: Iterable[str], load_format: object) -> None:
        """Call it when a loader has found or downloaded a checkpoint and is about to read it."""
        loads = self._loads.setdefault(given, {})
        if root not in loads:
            loads[root] = self._weights(Checkpoint(root), files, format_name(load_format))

    def loaded(self) -> list[Item]:
        return [item for loads in self._loads.values() for item in loads.values()]

    def at_startup(
        self, args: Mapping[str, Any], read: Iterable[str], version: str | None
    ) -> dict[str, Evidence]:
        """The ingredients that are made of files. Call it once everything is loaded.

        `read` lists checkpoints that SGLang has read. It may include some that `record` did not
        see, because a model can load further checkpoints of its own.
        """
        fallback = vouched(version) if version else None
        refs = args.get("lora_paths") if args.get("enable_lora") is not False else None
        adapters = sorted(map(_name_and_path, refs or ()))
        draft = args.get("speculative_draft_model_path")
        others = {draft, *(path for _, path in adapters)}
        extras = [args[name] for name in _EXTRA_WEIGHTS if args.get(name)]
        secondary = [given for given in (*self._loads, *read) if given not in others]
        weights = [
            item
            for given in dict.fromkeys([args["model_path"], *extras, *secondary])
            for item in self._checkpoint(given, args["revision"], args["load_format"], args)
        ]
        evidence = {"weights": Evidence(weights, fallback)}
        settings = self._settings(args["model_path"], args["revision"], args, with_config=False)
        settings += [self._file(args[name]) for name in _EXTRA_SETTINGS if args.get(name)]
        if settings:
            evidence["model_files"] = Evidence(settings)
        if draft:
            revision = args.get("speculative_draft_model_revision")
            load_format = args.get("speculative_draft_load_format") or args["load_format"]
            items = self._checkpoint(draft, revision, load_format, args)
            evidence["draft"] = Evidence(items + self._settings(draft, revision, args), fallback)
        if adapters:
            evidence["adapters"] = Evidence(
                [item for name, path in adapters for item in self._adapter(name, path, args)]
            )
        for item in evidence.values():
            item.confirm()
        return evidence

    def _adapter(self, name: str, path: str, args: Mapping[str, Any]) -> list[Item]:
        # SGLang uses the path as the name of an unnamed adapter. Page keys already include it.
        label = "adapter:" + ("" if name == path else name)
        items = self._checkpoint(path, None, args["load_format"], args)
        return [label, *items, *self._settings(path, None, args)]

    def _checkpoint(
        self, given: str, revision: str | None, load_format: object, args: Mapping[str, Any]
    ) -> list[Item]:
        name = format_name(load_format)
        if name not in _FILE_FORMATS:
            return [Unnamed(f"--load-format {name} does not read the checkpoint's files")]
        if args.get("weight_cache_mode", "off") != "off":
            return [Unnamed("the weights come from SGLang's weight cache")]
        if given in self._loads:
            return list(self._loads[given].values())
        # No loader told us, so the files have been read already and must predate this process.
        try:
            checkpoint = self._find(given, revision, args)
        except (OSError, Unnamed) as error:
            return [Unnamed(str(error))]
        return [self._weights(checkpoint, (), name)]

    def _find(self, given: str, revision: str | None, args: Mapping[str, Any]) -> Checkpoint:
        if not os.path.exists(given):
            for root in self._loads.get(given, ()):
                return Checkpoint(root)
        return Checkpoint.find(given, revision, args.get("download_dir"))

    def _weights(self, checkpoint: Checkpoint, loaded: Iterable[str], load_format: str) -> Item:
        if load_format not in _FILE_FORMATS:
            return Unnamed(f"the load format {load_format} does not read the checkpoint's files")
        pickled = load_format in ("pt", "bitsandbytes")
        return checkpoint.weights(self._memo_folder, loaded, pickled=pickled)

    def _settings(
        self, given: str, revision: str | None, args: Mapping[str, Any], with_config: bool = True
    ) -> list[Item]:
        with_code = bool(args.get("trust_remote_code"))
        try:
            checkpoint = self._find(given, revision, args)
        except (OSError, Unnamed):
            return []  # The weights are then private too, unless the user gave a version.
        return checkpoint.settings(self._memo_folder, with_config=with_config, with_code=with_code)

    def _file(self, path: str) -> Item:
        return Fingerprint({"": Path(path)}, self._memo_folder, since_ns=stamps.process_start_ns())


def _name_and_path(adapter: Any) -> tuple[str, str]:
    if isinstance(adapter, Mapping):
        return adapter["lora_name"], adapter["lora_path"]
    return adapter.lora_name, adapter.lora_path
