"""Names LoRA adapters by their content. vLLM's block hashes cover only their name and path.

A worker reads an adapter's files whenever it lacks the adapter, and vLLM's own cache keeps the KV
of the old content. So an adapter whose files have changed is not cached until the next start.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ucm.identity.checkpoint import Checkpoint, settings_files, weight_files
from ucm.identity.fingerprint import Fingerprint, Unnamed
from ucm.identity.stamps import Stamp
from ucm.logger import escape, init_logger
from ucm.store.folders import Folder

logger = init_logger(__name__)

# vLLM stops its steps to read a new adapter too, so waiting for the hash costs little more.
HASH_WAIT_S = 1.0


@dataclass(eq=False)
class Adapter:
    """`key` begins each page key of the requests that use it."""

    key: bytes = b""
    is_named: bool = True
    files: Mapping[Path, Stamp] = field(default_factory=dict)


NO_ADAPTER = Adapter()
UNCACHEABLE = Adapter(is_named=False)


def are_unchanged(files: Mapping[Path, Stamp]) -> bool:
    try:
        return all(Stamp.of(path) == stamp for path, stamp in files.items())
    except OSError:
        return False


class Adapters:
    def __init__(self, memo_folder: Folder | None) -> None:
        self._memo_folder = memo_folder
        self._known: dict[tuple[str, str], Adapter] = {}
        self._hashing: dict[Adapter, Fingerprint] = {}
        self._by_id: dict[int, Adapter] = {}

    def get(self, lora: Any) -> Adapter:
        """Call it before a worker can read the files of `lora`, which is a `LoRARequest`."""
        name = (lora.lora_name, lora.lora_path)
        is_new = name not in self._known
        adapter = self._known[name] = self._known.get(name) or Adapter()
        # Workers know an adapter by its id alone, and replace it only if they are told to.
        loaded = self._by_id.setdefault(lora.lora_int_id, adapter)
        if loaded is not adapter:
            loaded.is_named, self._by_id[lora.lora_int_id] = False, adapter
        try:
            if adapter.is_named:
                if loaded is not adapter and not lora.load_inplace:
                    raise Unnamed("its id is that of another adapter")
                self._name(adapter, lora.lora_path, is_new)
        except (OSError, Unnamed) as error:
            adapter.is_named = False
            logger.warning(
                "[CacheIdentity] uncached adapter=%s - %s. To have it cached, load it from a "
                "folder that does not change, under a new name.",
                *(escape(lora.lora_name), error),
            )
        return adapter if adapter.key else UNCACHEABLE

    def _name(self, adapter: Adapter, given: str, is_new: bool) -> None:
        if is_new:
            root = Checkpoint.find(os.path.expanduser(given), None, None).root
            files = weight_files(root) | settings_files(root)
            adapter.files = {path: Stamp.of(path) for path in files.values()}
            self._hashing[adapter] = Fingerprint(files, self._memo_folder)
        if not are_unchanged(adapter.files):
            raise Unnamed("its files have changed since it was first loaded")
        if adapter in self._hashing and self._hashing[adapter].wait(HASH_WAIT_S * is_new):
            adapter.key = self._hashing.pop(adapter).result().encode()
