"""Takes over the RAM tier that release 0.1.0 left, without copying its pages.

The two versions never share an index or a file of pages. The file changes hands by one rename, and
the old index is removed last, so the next attempt finishes an upgrade that was killed.
"""

from __future__ import annotations

from pathlib import Path

from ucm.store import _core, namespaces
from ucm.store.folders import (
    INDEX,
    NEW_INDEX,
    NEW_PAGES,
    PAGE_VERSION,
    PAGES,
    Folder,
    locked,
    note_number,
)

_OLD_OWNER_BYTES = range(1, 65)


def old_folder(base: Path) -> Folder | None:
    try:
        return Folder.current(base, create=False, version=PAGE_VERSION)
    except FileNotFoundError:
        return None


def holds_tier(old: Folder) -> bool:
    return any(map(old.has, (INDEX, PAGES, NEW_PAGES)))


def old_tier_bytes(base: Path) -> int:
    """The shared memory that the first new server will take over."""
    old = old_folder(base)
    return (note_number(old.read_note(), "host_size") or 0) if old and holds_tier(old) else 0


def take_over(base: Path, folder: Folder) -> bool:
    """Moves the old tier into `folder`, which the caller has locked, or frees it if that has one.

    Returns False if old servers are still using it.
    """
    old = old_folder(base)
    if old is None or not holds_tier(old):
        return True
    with old, locked(old):
        if old.has(INDEX) and _is_in_use(old):
            return False
        if old.has(INDEX) and not folder.has(INDEX):
            _move(old, folder)
        old.remove(INDEX, PAGES, NEW_INDEX, NEW_PAGES)
    return True


def _is_in_use(old: Folder) -> bool:
    locks = _core.LockFile(old.fd, INDEX, False)
    return any(map(locks.held_by_others, _OLD_OWNER_BYTES))


def _move(old: Folder, folder: Folder) -> None:
    folder.remove(NEW_INDEX)
    try:
        geometry = _core.upgrade_index(old.fd, INDEX, folder.fd, NEW_INDEX)
    except OSError:  # Shared memory has no room for a second index. The SSD has the pages too.
        geometry = None
    if geometry is None:
        folder.remove(NEW_INDEX)
        return
    namespaces.copy_notes([old], [folder])
    folder.write_note(host_size=geometry.capacity_bytes)
    if old.has(PAGES):
        old.rename(PAGES, PAGES, into=folder)
    folder.rename(NEW_INDEX, INDEX)
