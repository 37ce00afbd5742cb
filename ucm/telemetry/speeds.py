"""Notes in which running servers leave their measured rates for `ucm status`.

They are `speeds/NAME.json` in the RAM tier's folder, one for each replica.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from ucm.store.folders import Folder
from ucm.store.options import StoreError

_VERSION = 1
_SUBFOLDER = "speeds"
# A note that has not been renewed for this long is a dead server's.
_LIFE_S = 15.0


@dataclass(frozen=True)
class Speeds:
    """`load_tokens_per_s` is by tier, where "host" is the copy to the GPU. None is not measured."""

    served_name: str
    dp_rank: int
    attn_dp_rank: int
    prefill_tokens_per_s: float | None
    load_tokens_per_s: dict[str, float | None]


class SpeedsNote:
    def __init__(self, host_path: Path) -> None:
        self._host_path = host_path
        self._name = f"{secrets.token_hex(8)}.json"
        self._written: Speeds | None = None
        self._written_at = 0.0

    def write(self, speeds: Speeds) -> None:
        now = time.time()
        if speeds == self._written and abs(now - self._written_at) < _LIFE_S / 3:
            return
        with contextlib.suppress(OSError, StoreError), _opened(self._host_path, True) as folder:
            if self._written is None:
                folder.remove(*(name for name in folder.names() if _is_stale(folder, name)))
            self._written, self._written_at = speeds, now
            folder.write_json(self._name, {"version": _VERSION, "speeds": asdict(speeds)})

    def remove(self) -> None:
        with contextlib.suppress(OSError, StoreError), _opened(self._host_path) as folder:
            folder.remove(self._name)


def read_all(host_path: Path) -> list[Speeds]:
    found = []
    with contextlib.suppress(OSError, StoreError), _opened(host_path) as folder:
        for name in folder.names():
            note = folder.read_json(name) if name.endswith(".json") else {}
            if note.get("version") == _VERSION and not _is_stale(folder, name):
                with contextlib.suppress(KeyError, TypeError):
                    found.append(Speeds(**note["speeds"]))
    return sorted(found, key=lambda each: (each.served_name, each.dp_rank, each.attn_dp_rank))


@contextlib.contextmanager
def _opened(host_path: Path, create: bool = False) -> Iterator[Folder]:
    with (
        Folder.current(host_path, create=False) as host,
        host.child(_SUBFOLDER, create=create) as folder,
    ):
        yield folder


def _is_stale(folder: Folder, name: str) -> bool:
    try:
        return time.time() - os.stat(name, dir_fd=folder.fd).st_mtime > _LIFE_S
    except FileNotFoundError:
        return True
