"""What this machine allows: memory under its cgroups, and room on file systems."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ucm.store import folders

PROC_SELF = Path("/proc/self")
MEMINFO = Path("/proc/meminfo")
MEMORY_FILE_SYSTEMS = frozenset({"tmpfs", "ramfs"})
CONTAINER_LAYERS = frozenset({"overlay", "overlayfs", "aufs", "fuse.fuse-overlayfs"})

# memory.high is a limit too: the kernel cannot reclaim tmpfs pages, so it throttles the group.
_LIMIT_FILES = {"cgroup2": ("memory.max", "memory.high"), "cgroup": ("memory.limit_in_bytes",)}
_USAGE_FILES = {"cgroup2": "memory.current", "cgroup": "memory.usage_in_bytes"}
# The page cache, which the kernel drops before it kills. Files on tmpfs are not part of it.
_RECLAIMABLE = {"cgroup2": "(?:in)?active_file", "cgroup": "total_(?:in)?active_file"}


def physical_memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def memory_limit_bytes() -> int:
    """The least of the machine's memory and the limits of our cgroup and all its ancestors."""
    return min([physical_memory_bytes(), *(limit for limit, _ in _cgroup_limits())])


def available_memory_bytes() -> int:
    """How much more this process could take now, before the machine or a cgroup runs out."""
    free = [kib << 10 for kib in _numbers(MEMINFO, r"MemAvailable:\s*", " kB")]
    left = [limit - used for limit, used in _cgroup_limits()]
    return max(min([physical_memory_bytes(), *free, *left]), 0)


def _cgroup_limits() -> Iterator[tuple[int, int]]:
    """Each limit, and how much of it is in use."""
    groups = _own_groups()
    for root, mount_point, kind, options in folders.mounts(PROC_SELF):
        if kind not in groups or (kind == "cgroup" and "memory" not in options):
            continue
        # A container sees its own group at the mount point, whatever name the host has for it.
        group = groups[kind]
        inside = group.is_relative_to(root) and ".." not in group.parts
        relative = group.relative_to(root) if inside else PurePosixPath()
        for level in (relative, *relative.parents):
            folder = mount_point / level
            stat = folder / "memory.stat"
            limits = [limit for name in _LIMIT_FILES[kind] for limit in _numbers(folder / name)]
            # Version 1 also reports the limits of unmounted ancestors.
            limits += _numbers(stat, "hierarchical_memory_limit ")
            used = sum(_numbers(folder / _USAGE_FILES[kind]))
            used -= sum(_numbers(stat, f"{_RECLAIMABLE[kind]} "))
            yield from ((limit, used) for limit in limits)


def _numbers(path: Path, before: str = "", after: str = "") -> list[int]:
    found = (re.fullmatch(rf"{before}(\d+){after}", line) for line in _lines(path))
    return [int(match[1]) for match in found if match]


def _own_groups() -> dict[str, PurePosixPath]:
    groups = {}
    for line in _lines(PROC_SELF / "cgroup"):
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers:
            groups["cgroup2"] = PurePosixPath(group)
        elif "memory" in controllers.split(","):
            groups["cgroup"] = PurePosixPath(group)
    return groups


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return []


@dataclass(frozen=True)
class Space:
    total_bytes: int
    free_bytes: int  # without the share that ucm leaves free on the root file system


def existing_ancestor(path: Path) -> Path:
    """`path`, or the nearest thing above it that exists: where it would be made."""
    return next(place for place in (path, *path.parents) if os.path.exists(place))


def space_of(paths: Iterable[Path]) -> Space:
    """The total space of the file systems on which `paths` are, or would be made."""
    by_device = {}
    for folder in paths:
        try:
            place = existing_ancestor(folder)
            by_device[place.stat().st_dev] = os.statvfs(place)
        except OSError:
            continue  # the store says what is wrong with a folder when it opens it
    return Space(
        total_bytes=sum(found.f_blocks * found.f_frsize for found in by_device.values()),
        free_bytes=sum(map(folders.usable_bytes, by_device.values())),
    )


def is_in_memory(folder: Path) -> bool:
    return folders.file_system_type(folder) in MEMORY_FILE_SYSTEMS


def why_unwritable(folder: Path) -> str | None:
    """Why no file can be made in `folder`, even after making it. Changes nothing."""
    place = existing_ancestor(folder)
    if not place.is_dir():
        return f"{place} is not a folder"
    if not os.access(place, os.W_OK | os.X_OK):
        return f"{place} is not writable by user {os.getuid()}"
    return None
