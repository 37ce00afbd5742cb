"""Names LoRA adapters by the files that the workers have really read.

vLLM's block hashes cover only an adapter's name and path, and a worker knows it only by a number.
It reads the path whenever it lacks that number, which may be long after a request has arrived. By
then the folder or the hub id may hold other files, or another path may have taken the number.

So each worker hashes what it reads. The scheduler sends the key that it expects with every step and
load, and a worker that holds other weights neither stores nor loads. From then on vLLM's own cache
may have both kinds of KV under one name, so that name is uncached until the cache has been emptied.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from vllm.lora import worker_manager
from vllm.lora.utils import get_adapter_absolute_path

from ucm.identity.checkpoint import settings_files, weight_files
from ucm.identity.fingerprint import Evidence, Fingerprint, Item, Unnamed
from ucm.integration.patching import Original, wrap
from ucm.logger import escape, init_logger
from ucm.store.folders import Folder

logger = init_logger(__name__)

# vLLM stops its steps to read an adapter too, and that takes longer than the hash.
HASH_WAIT_S = 60.0
NO_KEY = b""


class Use(NamedTuple):
    """The adapter that the scheduler expects a worker to run. `lora` is a `LoRARequest`."""

    number: int
    key: bytes
    lora: Any


@dataclass(eq=False)
class Adapter:
    """A name and a path. `key` begins each page key of the requests that use it.

    It gets a new `number` with each key, so that late reports on an earlier key are ignored.
    """

    name: str = ""
    key: bytes = NO_KEY
    number: int = 0
    is_named: bool = True

    def use(self, lora: Any) -> Use | None:
        return Use(self.number, self.key, lora) if self.number else None


NO_ADAPTER = Adapter()


class Adapters:
    """The scheduler's side."""

    def __init__(self, memo_folder: Folder | None) -> None:
        self.next_keys: dict[Adapter, bytes] = {}  # They apply once vLLM's cache is empty.
        self._memo_folder = memo_folder
        self._known: dict[tuple[str, str], Adapter] = {}
        self._by_number: dict[int, Adapter] = {}
        self._numbers = itertools.count(1)

    def get(self, lora: Any, key: bytes | None = None) -> Adapter:
        """Without `key`, a new adapter gets that of the files that a worker would read now."""
        name = (lora.lora_name, lora.lora_path)
        if name not in self._known:
            key = _key_at(lora.lora_path, self._memo_folder) if key is None else key
            self._known[name] = self._name(Adapter(lora.lora_name), key)
        return self._known[name]

    def on_load(self, lora: Any, keys: Iterable[bytes]) -> bool:
        """Each worker has been told to load `lora`, and holds one of `keys`. True if it changed."""
        key, *others = set(keys)
        key = NO_KEY if others else key
        adapter = self.get(lora, key)
        if key != adapter.key or adapter in self.next_keys:
            self.next_keys[adapter] = key
        return adapter in self.next_keys

    def on_step(self, ran: Mapping[int, bytes]) -> bool:
        """`ran` has the key that the workers ran for each `Use`. True if one was unexpected."""
        adapters = {self._by_number[n]: key for n, key in ran.items() if n in self._by_number}
        strays = {adapter: key for adapter, key in adapters.items() if key != adapter.key}
        self.next_keys |= strays
        for adapter in strays:
            _leave_uncached(
                adapter,
                "a worker ran other weights than it did before under this name and path. Caching "
                "resumes after /reset_prefix_cache. Load each version from a path of its own",
            )
        return bool(strays)

    def on_flush(self) -> None:
        while self.next_keys:
            self._name(*self.next_keys.popitem())

    def _name(self, adapter: Adapter, key: bytes) -> Adapter:
        self._by_number.pop(adapter.number, None)
        adapter.key, adapter.number, adapter.is_named = key, next(self._numbers), True
        self._by_number[adapter.number] = adapter
        if key == NO_KEY:
            _leave_uncached(adapter, "its files could not be read, or changed while they were")
        return adapter


def _leave_uncached(adapter: Adapter, why: str) -> None:
    if adapter.is_named:
        adapter.is_named = False
        logger.warning("[CacheIdentity] uncached adapter=%s - %s", escape(adapter.name), why)


class HeldAdapters:
    """A worker's side."""

    # For each of vLLM's LoRA managers in this process, the key of what it last read for each id.
    _keys: WeakKeyDictionary[Any, dict[int, bytes]] = WeakKeyDictionary()  # noqa: RUF012
    _memo_folder: Folder | None = None
    _reading: Item = Unnamed()

    def __init__(self, lora_config: Any) -> None:
        # For each number, whether only the expected weights have run under it.
        self.is_pure = {NO_ADAPTER.number: True}
        self._lora_config = lora_config

    @classmethod
    def watch(cls, memo_folder: Folder | None) -> None:
        """Call it before the first adapter is read."""
        cls._memo_folder = memo_folder
        wrap(worker_manager.WorkerLoRAManager, "_load_adapter", cls._read)
        wrap(worker_manager, "get_adapter_absolute_path", cls._resolve)

    def key_of(self, lora: Any) -> bytes | None:
        """None if the worker would have to read the adapter first."""
        for manager, keys in self._keys.items():
            is_ours = manager.lora_config is self._lora_config
            if is_ours and lora.lora_int_id in manager.list_adapters():
                return keys.get(lora.lora_int_id, NO_KEY)
        return None

    def check(self, uses: Iterable[Use]) -> dict[int, bytes]:
        """Call it once vLLM has activated a step's adapters. Returns the key that each runs."""
        ran: dict[int, bytes] = {}
        for use in uses:
            key = self.key_of(use.lora) or NO_KEY
            self.is_pure[use.number] = self.is_pure.get(use.number, True) and key == use.key
            if key != use.key or use.number not in ran:
                ran[use.number] = key
        return ran

    def would_run(self, use: Use) -> bool:
        key = None if use.lora.load_inplace else self.key_of(use.lora)
        return use.key == (_key_at(use.lora.lora_path, self._memo_folder) if key is None else key)

    @classmethod
    def _read(cls, original: Original, manager: Any, lora: Any) -> Any:
        cls._reading = Unnamed("it was sent as tensors")
        model = original(manager, lora)
        cls._keys.setdefault(manager, {})[lora.lora_int_id] = _key(cls._reading)
        return model

    @classmethod
    def _resolve(cls, original: Original, given: str) -> Any:
        """vLLM downloads a hub id here, and then reads the folder."""
        folder = original(given)
        cls._reading = _fingerprint(folder, cls._memo_folder)
        return folder


def _fingerprint(folder: str, memo_folder: Folder | None) -> Item:
    try:
        return Fingerprint(weight_files(Path(folder)) | settings_files(Path(folder)), memo_folder)
    except (OSError, Unnamed) as error:
        return Unnamed(str(error))


def _key(files: Item) -> bytes:
    evidence = Evidence([files])
    evidence.confirm()
    try:
        return evidence.result().encode() if evidence.wait(HASH_WAIT_S) else NO_KEY
    except Unnamed:
        return NO_KEY


def _key_at(given: str, memo_folder: Folder | None) -> bytes:
    try:
        folder = get_adapter_absolute_path(given)
    except Exception:  # The worker will meet the hub's error too, and report it.
        return NO_KEY
    return _key(_fingerprint(folder, memo_folder))
