"""Finds the files of a checkpoint that can change the KV, and turns them into fingerprints.

Counting a file that does not matter can only cause a miss, but overlooking one that does can cause
a wrong answer. So the rules leave out only files that are known not to matter.
"""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ucm.identity import stamps
from ucm.identity.fingerprint import Fingerprint, Item, Unnamed
from ucm.identity.stamps import Stamp
from ucm.store.folders import Folder

_WEIGHTS = re.compile(r".*\.(safetensors|bin|pt|pth|gguf|npz|npy|ckpt|index\.json)")
_TRAINER_STATE = re.compile(r"(optimizer|scheduler|scaler|rng_state|training_args)(_\d+)?\.\w+")
_OTHER_CHECKPOINTS = re.compile(r"\..*|checkpoint-\d+|global_step_?\d+|original|onnx|openvino")
_PICKLED_TWIN = re.compile(r"(pytorch_model|adapter_model).*\.bin(\.index\.json)?")
_SETTINGS = re.compile(r".*config.*\.json|params\.json|.*\.py")
_TEXT_SETTINGS = {"tokenizer_config.json", "generation_config.json"}  # They cannot change KV.
_GGUF_SHARD = re.compile(r"(.*)-\d{5}-of-\d{5}\.gguf")
_MAX_DEPTH = 2


@dataclass(frozen=True)
class Checkpoint:
    """If the engine has read the files already, they must not have changed after `since_ns`."""

    root: Path
    since_ns: int | None = None

    @classmethod
    def find(cls, given: str, revision: str | None, download_dir: str | None) -> "Checkpoint":
        """What this process has loaded from a path or a hub id. Raises OSError or Unnamed."""
        started_ns = stamps.process_start_ns()
        if os.path.exists(given):
            return cls(Path(given), started_ns)
        # The files of a hub commit never change, so they may be newer than the process.
        return cls(hub_snapshot(given, revision, download_dir, started_ns))

    def weights(
        self, memo_folder: Folder | None, loaded: Iterable[str] = (), *, pickled: bool = False
    ) -> Item:
        try:
            files = weight_files(self.root, loaded, pickled=pickled)
        except OSError as error:
            # The full message has the path, and the address of a bucket can hold a secret.
            return Unnamed(f"the checkpoint cannot be listed: {error.strerror}")
        except Unnamed as error:
            return error
        return Fingerprint(files, memo_folder, since_ns=self.since_ns, folders=[self.root])

    def settings(
        self, memo_folder: Folder | None, *, with_config: bool, with_code: bool
    ) -> list[Item]:
        """The files beside the weights. Leave config.json out if an ingredient covers it."""
        try:
            files = settings_files(self.root)
        except OSError:
            return []  # The weights are then private too, unless the user gave a version.
        if not with_config:
            files.pop("config.json", None)
        if not with_code:
            files = {name: path for name, path in files.items() if path.suffix != ".py"}
        return [Fingerprint(files, memo_folder, since_ns=self.since_ns)] if files else []


def weight_files(
    root: Path, loaded: Iterable[str] = (), *, pickled: bool = False
) -> dict[str, Path]:
    """The weights under `root`, by names that do not depend on where it is.

    `loaded` are files that the loader says it reads. `pickled` says that it may prefer
    PyTorch's format to safetensors.
    """
    if root.is_file():
        return _single_file(root)
    files = {str(path.relative_to(root)): path for path in _walk(root, _MAX_DEPTH)}
    if not pickled and any(re.fullmatch(r"(adapter_)?model.*\.safetensors", n) for n in files):
        files = {name: path for name, path in files.items() if not _PICKLED_TWIN.fullmatch(name)}
    files.update({os.path.relpath(path, root): Path(path) for path in loaded})
    if not files:
        raise Unnamed(f"{root} holds no weight files")
    return files


def settings_files(root: Path) -> dict[str, Path]:
    """The other files that an engine may read: quantization and processor settings, and code."""
    if root.is_file():
        return {}
    return {
        path.name: path
        for path in root.iterdir()
        if _SETTINGS.fullmatch(path.name) and path.name not in _TEXT_SETTINGS and path.is_file()
    }


def hub_snapshot(
    repo_id: str, revision: str | None, download_dir: str | None, since_ns: int
) -> Path:
    """The local folder of a Hugging Face id. It never goes online.

    Raises `Unnamed` if the id may have pointed to another commit at any time after `since_ns`.
    """
    from huggingface_hub import constants

    folder_name = "models--" + repo_id.replace("/", "--")
    for cache in filter(None, (download_dir, constants.HF_HUB_CACHE)):
        repo = Path(cache, folder_name)
        ref = repo / "refs" / (revision or "main")
        commit = ref.read_text().strip() if ref.is_file() else revision
        if not commit or not (repo / "snapshots" / commit).is_dir():
            continue
        several = len(os.listdir(repo / "snapshots")) > 1
        if several and ref.is_file() and Stamp.of(ref).may_be_newer_than(since_ns):
            raise Unnamed(f"{repo_id} may have moved to another commit during loading")
        return repo / "snapshots" / commit
    raise Unnamed("the checkpoint has no files on this host")


def _walk(folder: Path, depth: int) -> Iterable[Path]:
    for path in folder.iterdir():
        if path.is_dir():
            if depth and not _OTHER_CHECKPOINTS.fullmatch(path.name) and os.access(path, os.R_OK):
                yield from _walk(path, depth - 1)
        elif _is_weights(path):
            yield path


def _is_weights(path: Path) -> bool:
    name = path.name
    return bool(_WEIGHTS.fullmatch(name)) and not _TRAINER_STATE.fullmatch(name) and path.is_file()


def _single_file(path: Path) -> dict[str, Path]:
    files = [path]
    if path.suffix == ".gguf":
        if shard := _GGUF_SHARD.fullmatch(path.name):
            siblings = {file: _GGUF_SHARD.fullmatch(file.name) for file in path.parent.iterdir()}
            files = sorted(
                file for file, match in siblings.items() if match and match[1] == shard[1]
            )
        files += sorted(path.parent.glob("*mmproj*.gguf"))
    return {str(number): file for number, file in enumerate(files)}
