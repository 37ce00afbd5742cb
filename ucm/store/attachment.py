"""Attaching to the SSD tier's folders.

The index lives in the host folder for as long as anyone is attached; the first process to attach
builds it from the records on SSD. Each folder's note names that index, and every attached process
holds a shared lock on the note. So a process that cannot see the index (another container's
/dev/shm, another set of folders) finds the folders busy, and never writes beside it.
"""

from __future__ import annotations

import contextlib
import os
import re
import secrets
from collections.abc import Sequence
from pathlib import Path

from ucm.store import _core
from ucm.store.folders import (
    INDEX,
    NETWORK_FILE_SYSTEMS,
    NOTE_NAME,
    PAGE_VERSION,
    Folder,
    file_system_type,
    locked,
    note_number,
    tag_as_cache,
    usable_bytes,
)
from ucm.store.geometry import plan_disk, plan_disk_upkeep
from ucm.store.options import ALIGNMENT, PageFormat, StoreError, StoreOptions
from ucm.store.tiers import TierError

_ATTACHED_BYTE = 1
_SHRINKING_AT_START_S = 5.0  # Upkeep does the rest, while the server serves.
_SLAB_FILES = (".slab", ".records", ".labels")
_INDEX_NAME = re.compile(r"disk-[0-9a-f]{16}\.index")


class DiskBusyError(StoreError, TierError):
    """The folders are in use through an index that this process cannot join."""

    def __init__(self, message: str) -> None:
        super().__init__(message, retryable=True)


def open_folders(paths: Sequence[Path], *, create: bool) -> list[Folder]:
    """The distinct folders, in an order that every process agrees on."""
    if len(paths) > _core.MAX_FOLDERS:
        raise StoreError(f"UCM_DISK_PATH has {len(paths)} folders; use {_core.MAX_FOLDERS} at most")
    folders: dict[tuple[int, int], Folder] = {}
    for path in paths:
        if (kind := file_system_type(path)) in NETWORK_FILE_SYSTEMS:
            raise StoreError(
                f"{path} is on a network file system ({kind}), where the SSD tier's locks do not "
                f"hold; use a local disk, and share with UCM_REMOTE_URL=file://{path}"
            )
        with contextlib.suppress(*(() if create else (FileNotFoundError,))):
            folder = Folder.current(path, create=create, version=PAGE_VERSION)
            status = os.fstat(folder.fd)
            folders[status.st_dev, status.st_ino] = folder
        if create:
            tag_as_cache(path)
    return [folders[identity] for identity in sorted(folders)]


def folder_limits(folders: Sequence[Folder], cap_bytes: int) -> list[int]:
    """The bytes that each folder may grow to: what it holds, plus its share of the free space."""
    devices = [os.fstat(folder.fd).st_dev for folder in folders]
    # Files are measured before free space, so one that is made in between is not counted twice.
    limits = [slab_bytes(folder) for folder in folders]
    for number, folder in enumerate(folders):
        status = os.fstatvfs(folder.fd)
        margin = min(status.f_blocks * status.f_frsize // 64, 256 << 20)
        free = max(usable_bytes(status, cap_bytes) - margin, 0) if status.f_blocks else 1 << 50
        limits[number] += free // devices.count(devices[number])
    return limits


def slab_bytes(folder: Folder) -> int:
    total = 0
    for name in folder.names():
        if name.endswith(_SLAB_FILES):
            with contextlib.suppress(FileNotFoundError):
                total += -(-os.stat(name, dir_fd=folder.fd).st_size // ALIGNMENT) * ALIGNMENT
    return total


class DiskAttachment:
    """Attaches this process to the folders. Without `formats` it is a guest, and sets no size."""

    def __init__(
        self,
        host_folder: Folder,
        folders: list[Folder],
        options: StoreOptions,
        formats: Sequence[PageFormat],
    ) -> None:
        self.folders = folders
        self._host_folder = host_folder
        self._is_guest = not formats
        self._saved_spending: list[tuple[int, int]] = []
        with contextlib.ExitStack() as locks:
            for folder in folders:
                locks.enter_context(locked(folder))
            self._holds = [_core.LockFile(folder.fd, NOTE_NAME, True) for folder in folders]
            try:
                in_use = any(hold.held_by_others(_ATTACHED_BYTE) for hold in self._holds)
                self.tier = self._join(options, formats) if in_use else self._load(options, formats)
            except BaseException:
                self._let_go()
                raise
            for hold in self._holds:
                hold.try_lock(_ATTACHED_BYTE, True)

    def _join(self, options: StoreOptions, formats: Sequence[PageFormat]) -> _core.DiskTier:
        notes = [folder.read_note() for folder in self.folders]
        name = str(notes[0].get("index"))
        with locked(self._host_folder):
            named = _INDEX_NAME.fullmatch(name) and all(note.get("index") == name for note in notes)
            geometry = _core.Table.peek(self._host_folder.fd, name) if named else None
            if geometry is None or geometry.folders != len(self.folders):
                raise DiskBusyError(
                    f"{self.folders[0].path} is in use by a server with another UCM_HOST_PATH, "
                    "other UCM_DISK_PATH folders or another version of ucm"
                )
            if formats and geometry.capacity_bytes == 0:
                raise DiskBusyError(f"a ucm command is still working in {self.folders[0].path}")
            return self._attach(name, options)

    def _load(self, options: StoreOptions, formats: Sequence[PageFormat]) -> _core.DiskTier:
        notes = [folder.read_note() for folder in self.folders]
        size, resized = options.disk_size, None
        if options.disk_size_is_default:
            resized = note_number(notes[0], "resized_to")
            size = resized or max(size, *(note_number(note, "disk_size") or 0 for note in notes))
        survey = _core.Survey([folder.fd for folder in self.folders])
        if formats:
            host = _core.Table.peek(self._host_folder.fd, INDEX)
            geometry = plan_disk(options, size, len(self.folders), formats, survey.pages, host)
        else:
            geometry = plan_disk_upkeep(len(self.folders), max(survey.slots, survey.pages))
        name = f"disk-{secrets.token_hex(8)}.index"
        for folder in self.folders:
            folder.write_note(
                index=name, **({"disk_size": size, "resized_to": resized} if formats else {})
            )
        with locked(self._host_folder):
            _remove_unused_indexes(self._host_folder)
            _core.Table.create(self._host_folder.fd, name, geometry)
            tier = self._attach(name, options)
        if not tier.restore(survey) and (eraser := tier.eraser()):
            with contextlib.closing(eraser):
                eraser.resize(geometry)
                eraser.shrink(_SHRINKING_AT_START_S)
        with contextlib.suppress(TypeError):  # a damaged note forgets what was spent
            tier.table.spent_by_hour(notes[0].get("spent_by_hour", []))
        return tier

    def _attach(self, name: str, options: StoreOptions) -> _core.DiskTier:
        fds = [folder.fd for folder in self.folders]
        tier = _core.DiskTier(
            self._host_folder.fd, name, fds, options.io_direct, guest=self._is_guest
        )
        tier.table.set_rules(*options.rules)
        return tier

    def sync(self) -> None:
        """Makes what was erased stay erased through a power cut."""
        for folder in self.folders:
            for name in filter(lambda name: name.endswith(_SLAB_FILES), folder.names()):
                with (
                    contextlib.suppress(FileNotFoundError),
                    open(folder.open(name, os.O_RDONLY), "rb") as file,
                ):
                    os.fdatasync(file)
            os.fsync(folder.fd)

    def vanished(self) -> bool:
        return any(hold.deleted() for hold in self._holds)

    def save_spending(self) -> None:
        """Notes the bytes written in each of the last hours, so that a restart keeps the budget."""
        spending = self.tier.table.spent_by_hour([])
        if spending and spending != self._saved_spending:
            for folder in self.folders:
                with locked(folder):
                    folder.write_note(spent_by_hour=spending)
            self._saved_spending = spending

    def close(self) -> None:
        """All writes must have ended, because another index may take the folders over next."""
        with contextlib.suppress(OSError):
            self.save_spending()
        self._let_go()
        del self.tier
        with contextlib.suppress(OSError), locked(self._host_folder):
            _remove_unused_indexes(self._host_folder)

    def _let_go(self) -> None:
        for hold in self._holds:
            hold.close()


def has_other_index(host_folder: Folder, folders: Sequence[Folder]) -> bool:
    """Whether servers of this RAM tier are using SSD folders other than these."""
    ours = {str(folder.read_note().get("index")) for folder in folders}
    others = filter(_INDEX_NAME.fullmatch, set(host_folder.names()) - ours)
    return any(_core.Table.in_use(host_folder.fd, name) for name in others)


def _remove_unused_indexes(host_folder: Folder) -> None:
    for name in host_folder.names():
        if _INDEX_NAME.fullmatch(name) and not _core.Table.in_use(host_folder.fd, name):
            host_folder.remove(name)
