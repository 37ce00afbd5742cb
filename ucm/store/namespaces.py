"""Notes on what each namespace stands for, to explain a miss, and on what rechecks have found.

They are `namespaces/TAG.json` in each tier's folder. Pages never depend on them.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import secrets
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import xxhash

from ucm.store.folders import PAGE_VERSION, Folder, locked
from ucm.store.options import StoreError

_SUBFOLDER = "namespaces"
_NOTE_NAME = re.compile(r"[0-9a-f]{8}\.json")
_KEPT_WITHOUT_PAGES = 16
_STORED_FIELDS = ("id", "model", "ingredients", "last_started", "served_name", "doubts")
_MOST_SUSPECTS = 50_000  # They must fit what `Folder.read_json` reads.

Usage = Mapping[int, tuple[int, int]]


class Doubts(NamedTuple):
    """What rechecks have found. `at` is when one last failed, or 0 if others have agreed since."""

    at: float = 0.0
    suspects: Sequence[str] = ()  # the beginnings of the ids of pages, oldest first
    noted_at: float = 0.0


@dataclass(frozen=True)
class NamespaceInfo:
    id: str
    model: str = ""
    ingredients: dict[str, str] = field(default_factory=dict)
    last_started: float = 0.0
    host_pages: int = 0
    host_bytes: int = 0
    disk_pages: int = 0
    disk_bytes: int = 0
    served_name: str = ""  # What clients called the model at the last start.
    doubts: Doubts = field(default_factory=Doubts)

    @property
    def changed_at(self) -> float:
        return max(self.last_started, self.doubts.noted_at)


def tag_of(namespace: str) -> int:
    """What index entries and records carry in place of the name."""
    unnamed = re.fullmatch(r"unnamed-([0-9a-f]{8})", namespace)
    return int(unnamed[1], 16) if unnamed else xxhash.xxh32_intdigest(namespace.encode())


def differences(ours: Mapping[str, str], theirs: Mapping[str, str]) -> list[str]:
    """The names of the ingredients that differ."""
    return sorted(name for name in {*ours, *theirs} if ours.get(name) != theirs.get(name))


def record(
    folder: Folder,
    namespace: str,
    model: str,
    ingredients: Mapping[str, str],
    served_name: str = "",
) -> None:
    note = NamespaceInfo(namespace, model, dict(ingredients), time.time(), served_name=served_name)
    _amend(folder, namespace, lambda old: replace(note, doubts=old.doubts))


def read_note(folder: Folder, namespace: str) -> NamespaceInfo:
    with contextlib.suppress(OSError, StoreError), folder.child(_SUBFOLDER, create=False) as notes:
        if note := _parse(notes.read_json(f"{tag_of(namespace):08x}.json")):
            return note
    return NamespaceInfo(namespace)


def doubt(folder: Folder, namespace: str, suspects: Sequence[str]) -> float:
    """Marks the namespace, and returns the mark."""
    now = time.time()

    def add(note: NamespaceInfo) -> NamespaceInfo:
        ids = list(dict.fromkeys([*note.doubts.suspects, *suspects]))
        return replace(note, doubts=Doubts(now, ids[-_MOST_SUSPECTS:], now))

    _amend(folder, namespace, add)
    return now


def lift_doubt(folder: Folder, namespace: str, mark: float) -> None:
    """A later mark stays, because another rank or server may know more."""

    def lift(note: NamespaceInfo) -> NamespaceInfo:
        lifted = Doubts(0.0, note.doubts.suspects, time.time())
        return replace(note, doubts=lifted) if note.doubts.at <= mark else note

    _amend(folder, namespace, lift)


def _amend(
    folder: Folder, namespace: str, change: Callable[[NamespaceInfo], NamespaceInfo]
) -> None:
    with contextlib.suppress(OSError, StoreError), locked(folder):
        _write(folder, change(read_note(folder, namespace)))


def survey(folders: Iterable[Folder], host: Usage, disk: Usage) -> list[NamespaceInfo]:
    """The namespaces that hold pages, most recently started first."""
    notes = read_notes(folders)
    found = []
    for tag in {*host, *disk}:
        note = notes.get(tag) or NamespaceInfo(f"unnamed-{tag:08x}")
        host_pages, host_bytes = host.get(tag, (0, 0))
        disk_pages, disk_bytes = disk.get(tag, (0, 0))
        note = replace(note, host_pages=host_pages, host_bytes=host_bytes)
        found.append(replace(note, disk_pages=disk_pages, disk_bytes=disk_bytes))
    return sorted(found, key=lambda info: (-info.last_started, info.id))


def copy_notes(sources: Sequence[Folder], targets: Sequence[Folder]) -> None:
    notes = read_notes(sources)
    for target in targets:
        present = read_notes([target])
        for tag, note in notes.items():
            if tag not in present or present[tag].changed_at < note.changed_at:
                _write(target, note)


def prune(folder: Folder, in_use: set[int]) -> None:
    """Bounds the notes of namespaces that hold no page."""
    idle = [(note.last_started, tag) for tag, note in read_notes([folder]).items()]
    idle = sorted(item for item in idle if item[1] not in in_use)
    with contextlib.suppress(OSError, StoreError), folder.child(_SUBFOLDER) as notes:
        notes.remove(*(f"{tag:08x}.json" for _, tag in idle[:-_KEPT_WITHOUT_PAGES]))


def _write(folder: Folder, note: NamespaceInfo) -> None:
    fields = {name: getattr(note, name) for name in _STORED_FIELDS}
    draft = f"{secrets.token_hex(8)}.new"
    with contextlib.suppress(OSError, StoreError), folder.child(_SUBFOLDER) as notes:
        try:
            with open(notes.open(draft, os.O_WRONLY | os.O_CREAT), "w") as file:
                json.dump({"version": PAGE_VERSION, **fields}, file)
            notes.rename(draft, f"{tag_of(note.id):08x}.json")
        finally:
            notes.remove(draft)


def read_notes(folders: Iterable[Folder]) -> dict[int, NamespaceInfo]:
    found: dict[int, NamespaceInfo] = {}
    for folder in folders:
        with (
            contextlib.suppress(OSError, StoreError),
            folder.child(_SUBFOLDER, create=False) as notes,
        ):
            for name in filter(_NOTE_NAME.fullmatch, notes.names()):
                if note := _parse(notes.read_json(name)):
                    found.setdefault(int(name[:8], 16), note)
    return found


def _parse(note: Mapping[str, object]) -> NamespaceInfo | None:
    match note:
        case {
            "version": 1,
            "id": str(name),
            "model": str(model),
            "ingredients": dict(ingredients),
            "last_started": float(started),
        } if name.isprintable() and 0 <= started < 1e11:
            ingredients = {key: str(value) for key, value in ingredients.items()}
            served_name = str(note.get("served_name", ""))  # Notes of 0.1.0 lack it.
            info = NamespaceInfo(name, model, ingredients, started, served_name=served_name)
            match note.get("doubts"):  # Notes of 0.2 lack them.
                case [float(at), list(suspects), float(noted_at)]:
                    return replace(info, doubts=Doubts(at, tuple(map(str, suspects)), noted_at))
            return info
    return None
