"""Making, joining, resizing and removing the RAM tier, which all processes on a host share.

It is two files: the index and the pages. The index is renamed into place last and removed first, so
a tier with an index is whole. Nothing here changes a file while another process is attached to it.
"""

from __future__ import annotations

import contextlib
import errno
import mmap
import os
from collections.abc import Sequence
from pathlib import Path

from ucm.logger import Progress, init_logger
from ucm.store import _core
from ucm.store.folders import INDEX, LEDGER_PREFIX, NEW_INDEX, NEW_PAGES, PAGES, Folder, locked
from ucm.store.geometry import (
    USUAL_SLOT_BYTES,
    boot_id,
    disk_index_budget,
    disk_index_room,
    plan_host,
)
from ucm.store.options import PageFormat, StoreError, StoreOptions
from ucm.store.upgrade import take_over
from ucm.units import format_size

logger = init_logger(__name__)

_NODES_WITH_CPUS = Path("/sys/devices/system/node/has_cpu")
# The threads share out one step at a time, and progress is reported between steps. A step has a
# huge page for each of 16 threads, which takes 8 GiB where system pages have 64 KiB.
_STEP_BYTES = max(1 << 30, 16 * mmap.PAGESIZE**2 // 8)


def prepare_host(options: StoreOptions) -> bool:
    """Creates the tier, if there is none, before the formats of its pages are known.

    Reserving the memory is the slow step, and `open_host` keeps that memory when it lays the
    still empty tier out for the real formats. Returns whether it created one. Raises OSError or
    StoreError.
    """
    planned = plan_host(options.host_size, [PageFormat("usual", USUAL_SLOT_BYTES)])
    with Folder.current(options.host_path) as folder, locked(folder):
        take_over(options.host_path, folder)
        if _existing_geometry(folder) or _core.Table.in_use(folder.fd, INDEX):
            return False
        folder.remove(NEW_INDEX, NEW_PAGES)
        _create(folder, options, planned, None)
        return True


def open_host(
    folder: Folder, options: StoreOptions, formats: Sequence[PageFormat]
) -> _core.HostTier:
    with locked(folder):
        if not take_over(options.host_path, folder):
            logger.warning_once(
                "Servers of an older ucm are using their own RAM tier in %s. The next server to "
                "start after they have stopped frees its memory",
                options.host_path,
            )
        folder.remove(NEW_INDEX, NEW_PAGES)
        found = _existing_geometry(folder)
        size = options.host_size
        if found and options.host_size_is_default:
            size = max(size, found.capacity_bytes)
        if found and _core.Table.in_use(folder.fd, INDEX):
            if found.capacity_bytes != size and not options.host_size_is_default:
                logger.warning(
                    "The host tier is in use with a cap of %s, which holds until every process "
                    "has left it; UCM_HOST_SIZE=%s does not apply yet",
                    format_size(found.capacity_bytes),
                    format_size(size),
                )
                folder.write_note(waiting_size=size)
            return _core.HostTier(folder.fd, INDEX, PAGES)
        if folder.read_note().get("waiting_size"):
            folder.write_note(waiting_size=None)
        disk_size = options.disk_size if options.disk_paths else 0
        planned = plan_host(size, formats, disk_size)
        if found and _serves_as_well(found, planned, formats, disk_size):
            host = _core.HostTier(folder.fd, INDEX, PAGES)
            if not _is_empty(host):
                return host
            del host
        return _create(folder, options, planned, found)


def existing_folder(options: StoreOptions) -> Folder | None:
    try:
        return Folder.current(options.host_path, create=False)
    except FileNotFoundError:
        return None


def attach_host(folder: Folder) -> _core.HostTier | None:
    """Joins the tier as it is, if there is one, and as a guest, which cannot pin pages."""
    with locked(folder):
        return (
            _core.HostTier(folder.fd, INDEX, PAGES, guest=True)
            if _existing_geometry(folder)
            else None
        )


def remove_if_unused(folder: Folder) -> int | None:
    """Returns how many pages went with the tier, or None if there is none or it is in use."""
    with locked(folder):
        if _core.Table.in_use(folder.fd, INDEX):
            return None
        pages = None
        if _existing_geometry(folder):
            pages = _core.HostTier(folder.fd, INDEX, PAGES).table.numbers()["pages"]
        ledgers = [name for name in folder.names() if name.startswith(LEDGER_PREFIX)]
        folder.remove(INDEX, PAGES, NEW_INDEX, NEW_PAGES, *ledgers)
        return pages


def _existing_geometry(folder: Folder) -> _core.Geometry | None:
    geometry = _core.Table.peek(folder.fd, INDEX)
    if geometry is None or geometry.folders != 0 or geometry.boot != boot_id():
        return None
    with contextlib.suppress(FileNotFoundError):
        if os.stat(PAGES, dir_fd=folder.fd).st_size == geometry.pages_bytes:
            return geometry
    return None


def _is_empty(host: _core.HostTier) -> bool:
    return host.table.numbers()["pages"] == 0


def _serves_as_well(
    found: _core.Geometry, planned: _core.Geometry, formats: Sequence[PageFormat], disk_size: int
) -> bool:
    """Whether keeping the layout costs under a quarter of the RAM and a tenth of the SSD."""

    def pages(geometry: _core.Geometry, fmt: PageFormat) -> int:
        return min(geometry.slab_bytes // fmt.slot_bytes * geometry.slabs, geometry.entries)

    return (
        found.capacity_bytes == planned.capacity_bytes
        and disk_index_room(found)
        >= 0.9 * disk_index_budget(found.capacity_bytes, disk_size, formats)
        and found.slabs >= min(planned.slabs, 2 * len(formats))
        and all(pages(found, fmt) >= 0.75 * pages(planned, fmt) for fmt in formats)
    )


def _create(
    folder: Folder, options: StoreOptions, planned: _core.Geometry, old: _core.Geometry | None
) -> _core.HostTier:
    if old is None:
        folder.remove(INDEX, PAGES)
    # A file system with no size of its own reports no blocks at all.
    room = folder.free_bytes() + (old.pages_bytes if old else 0)
    if os.fstatvfs(folder.fd).f_blocks and room < planned.pages_bytes + planned.index_bytes:
        raise _no_room(folder, planned, room)
    try:
        host = _build(folder, options, planned, keep_pages=old is not None)
    except OSError as error:
        folder.remove(NEW_INDEX, NEW_PAGES)
        if error.errno not in (errno.ENOSPC, errno.ENOMEM, errno.EDQUOT):
            raise
        if old is None and error.errno == errno.ENOMEM:
            raise StoreError(
                f"memory ran short while a RAM tier of {format_size(planned.capacity_bytes)} was "
                "being reserved; start again, or set a smaller UCM_HOST_SIZE"
            ) from error
        if old is None:
            raise _no_room(folder, planned, room) from error
        host = None
    if host is None:  # no room for both at once; by now nothing maps the old one
        return _create(folder, options, planned, None)
    folder.rename(NEW_PAGES, PAGES)
    folder.rename(NEW_INDEX, INDEX)
    return host


def _build(
    folder: Folder, options: StoreOptions, planned: _core.Geometry, keep_pages: bool
) -> _core.HostTier:
    previous = _core.HostTier(folder.fd, INDEX, PAGES) if keep_pages else None
    reserved_bytes = 0
    folder.remove(INDEX)
    if previous and _is_empty(previous):  # its memory serves as it is
        reserved_bytes, previous = previous.table.geometry.pages_bytes, None
        folder.rename(PAGES, NEW_PAGES)
    elif previous:
        folder.remove(PAGES)
        previous.trim()
    with open(folder.open(NEW_PAGES, os.O_RDWR | os.O_CREAT), "r+b") as pages:
        pages.truncate(planned.pages_bytes)
    _core.Table.create(folder.fd, NEW_INDEX, planned)
    host = _core.HostTier(folder.fd, NEW_INDEX, NEW_PAGES)
    host.interleave(_nodes_with_cpus())
    if previous:
        host.absorb(previous)
        del previous
    _reserve(host, options, reserved_bytes)
    folder.write_note(host_size=planned.capacity_bytes)
    return host


def _nodes_with_cpus() -> list[int]:
    """A node without a CPU is not the host's RAM: on Grace Hopper it is the GPU's own memory."""
    if not _NODES_WITH_CPUS.exists():
        return []
    spans = (text.split("-") for text in _NODES_WITH_CPUS.read_text().strip().split(",") if text)
    return [node for span in spans for node in range(int(span[0]), int(span[-1]) + 1)]


def _reserve(host: _core.HostTier, options: StoreOptions, reserved_bytes: int) -> None:
    """Reserves all but the first `reserved_bytes`, which have memory already. Raises OSError."""
    size_bytes = host.table.geometry.pages_bytes
    progress = Progress(logger, "Creating the RAM tier", size_bytes)
    for begin in range(reserved_bytes, size_bytes, _STEP_BYTES):
        end = min(begin + _STEP_BYTES, size_bytes)
        # Pods that start together have all counted on the same free memory.
        if options.available_memory and options.available_memory() < end - begin + size_bytes // 2:
            raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
        host.reserve_memory(begin, end)
        progress.update(end)


def _no_room(folder: Folder, planned: _core.Geometry, room_bytes: int) -> StoreError:
    return StoreError(
        f"cannot reserve a host tier of {format_size(planned.capacity_bytes)} in {folder.path}, "
        f"which has {format_size(room_bytes)} free; lower UCM_HOST_SIZE, or enlarge shared memory "
        "(Docker: --shm-size; Kubernetes: an emptyDir with medium Memory)"
    )
