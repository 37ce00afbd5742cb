"""Shows, clears, resizes and checks a store from outside. This is safe while servers use it.

Nothing here creates a tier. A page is erased in two steps: it is hidden in the index at once, and
its slot is zeroed when the last pin has gone. A running server finishes what a command leaves.
"""

from __future__ import annotations

import contextlib
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from ucm.store import _core, namespaces, upgrade
from ucm.store.attachment import DiskAttachment, open_folders
from ucm.store.folders import Folder, locked, note_number
from ucm.store.geometry import set_disk_cap
from ucm.store.host import attach_host, existing_folder, remove_if_unused
from ucm.store.labels import Selection
from ucm.store.options import StoreError, StoreOptions, os_errors_explained
from ucm.store.usage import StoreStatus as StoreStatus
from ucm.store.usage import TierStatus as TierStatus
from ucm.store.usage import status as status
from ucm.store.usage import unreached_tiers as unreached_tiers

_CHECK_STEP = 16
_ERASING_STEP_S = 0.5  # between two chances to report progress or be interrupted
_POLL_S = 0.005
_TURN_TIMEOUT_S = 3600.0

OnProgress = Callable[[int, int], None]  # takes the pages done and the total


@dataclass(frozen=True)
class Cleared:
    host_pages: int
    disk_pages: int
    memory_freed: bool
    unknown_pages: int = 0  # left by a clear for one tenant, because theirs is not known
    in_use_pages: int = 0  # dropped, but not yet erased
    old_host_in_use: bool = False  # servers of 0.1.0 have a RAM tier of their own


@dataclass(frozen=True)
class Resized:
    """`index_limit_bytes` is what the running servers' index can fill, if less than the cap."""

    previous_bytes: int
    capacity_bytes: int
    dropped_pages: int
    in_use_pages: int
    index_limit_bytes: int | None


@dataclass
class TierCheck:
    pages: int = 0
    bad_pages: int = 0
    bytes: int = 0


def clear(
    options: StoreOptions,
    tiers: Collection[str] = ("host", "disk"),
    namespace: str | None = None,
    *,
    tenant: int | None = None,
    older_than_s: float | None = None,
    wait_s: float = 0.2,
    meanwhile: Callable[[], None] = lambda: None,
    progress: OnProgress = lambda done, total: None,
) -> Cleared:
    """Drops the pages that meet every condition given, and erases their bytes.

    A page that is in use stops hitting at once, and is erased if it comes free within `wait_s`.
    Otherwise its server erases it later. `meanwhile` runs last, while servers may not store the
    selected pages. A RAM tier that is cleared whole and unused gives its memory back.
    """
    selection = Selection(namespace, tenant, older_than_s)
    chosen = _native(selection)
    dropped = {"host": 0, "disk": 0}
    unknown = in_use = 0

    def drop(tier: str, eraser: _core.Eraser) -> None:
        nonlocal unknown, in_use
        dropped[tier], spared = eraser.hide(chosen)
        unknown += spared
        in_use += _erase_hidden(eraser, wait_s, progress)

    with os_errors_explained(), contextlib.ExitStack() as stack:
        old_tier_is_gone = "host" not in tiers or _take_over_old_tier(options)
        folder = existing_folder(options)
        freed = False
        if folder and "host" in tiers and selection == Selection():
            pages = remove_if_unused(folder)
            freed, dropped["host"] = pages is not None, pages or 0
        if host := attach_host(folder) if folder else None:
            if "disk" not in tiers:
                _await_write_behind(host, wait_s)
            eraser = stack.enter_context(_eraser_of(host))
            if older_than_s is None:
                eraser.bar(chosen)
            if "host" in tiers:  # RAM goes first, or write-behind could refill the SSD from it
                drop("host", eraser)
        if "disk" in tiers and (folders := open_folders(options.disk_paths, create=False)):
            with _attached(options, folders) as attachment:
                with _eraser_of(attachment.tier) as eraser:
                    drop("disk", eraser)
                del eraser  # it holds the index, which the last to detach removes
                attachment.sync()
        meanwhile()
    return Cleared(dropped["host"], dropped["disk"], freed, unknown, in_use, not old_tier_is_gone)


def _take_over_old_tier(options: StoreOptions) -> bool:
    old = upgrade.old_folder(options.host_path)
    if old is None or not upgrade.holds_tier(old):
        return True
    with Folder.current(options.host_path) as folder, locked(folder):
        return upgrade.take_over(options.host_path, folder)


def _await_write_behind(host: _core.HostTier, wait_s: float) -> None:
    """Pages on their way to a tier that is not being cleared get a moment to arrive."""
    deadline = time.monotonic() + wait_s
    while host.table.numbers()["pinned_pages"] and time.monotonic() < deadline:
        time.sleep(_POLL_S)


def resize(
    options: StoreOptions,
    disk_size: int,
    *,
    wait_s: float = 2.0,
    progress: OnProgress = lambda done, total: None,
) -> Resized:
    """Sets the SSD tier's cap for running servers, and for later ones that choose none."""
    with os_errors_explained():
        folders = open_folders(options.disk_paths, create=False)
        if not folders:
            raise StoreError(
                "there is no SSD tier to resize. Run this with the servers' UCM_DISK_PATH; "
                "the size of a new tier is set by UCM_DISK_SIZE"
            )
        with _attached(options, folders) as attachment:
            return _resize(attachment, disk_size, wait_s, progress)


def _resize(
    attachment: DiskAttachment, disk_size: int, wait_s: float, progress: OnProgress
) -> Resized:
    table = attachment.tier.table
    planned, before = table.geometry, table.numbers()
    noted_bytes = note_number(attachment.folders[0].read_note(), "disk_size")
    index_limit = None
    if planned.capacity_bytes and before["pages"]:  # an index that only tools use has no cap
        fillable = planned.entries * before["used_bytes"] // before["pages"]
        index_limit = fillable if fillable < 0.9 * disk_size else None
    set_disk_cap(planned, disk_size)
    with _eraser_of(attachment.tier) as eraser:
        for folder in attachment.folders:
            with locked(folder):
                folder.write_note(disk_size=disk_size, resized_to=disk_size)
        dropped = eraser.resize(planned)
        in_use = _erase_hidden(eraser, wait_s, progress)
    previous = before["capacity_bytes"] or noted_bytes or 0
    return Resized(previous, disk_size, dropped, in_use, index_limit)


def check(
    options: StoreOptions,
    repair: bool = False,
    progress: OnProgress = lambda done, total: None,
) -> dict[str, TierCheck]:
    """Verifies every checksum in both tiers."""
    results = {"host": TierCheck(), "disk": TierCheck()}
    with os_errors_explained():
        folder = existing_folder(options)
        host = attach_host(folder) if folder else None
        folders = open_folders(options.disk_paths, create=False)
        fds = [each.fd for each in folders]
        survey = _core.Survey(fds)
        host_pages = host.table.numbers()["pages"] if host else 0

        def add(tier: str, checked: _core.Checked) -> None:
            results[tier].pages += checked.pages
            results[tier].bad_pages += checked.bad
            results[tier].bytes += checked.bytes
            if checked.pages:
                done = results["host"].pages + results["disk"].pages
                progress(done, max(done, host_pages + survey.pages))

        if host:
            for begin in range(0, host.table.geometry.entries, _CHECK_STEP):
                add("host", host.check(begin, begin + _CHECK_STEP, repair))
        with_faults = []
        for begin in range(0, survey.pages, _CHECK_STEP):
            add("disk", checked := survey.check(fds, begin, begin + _CHECK_STEP))
            with_faults += [checked] if checked.bad else []
        if repair and with_faults:
            with _attached(options, folders) as attachment:
                for checked in with_faults:
                    survey.repair(fds, checked, attachment.tier)
    return results


@contextlib.contextmanager
def _attached(options: StoreOptions, folders: list[Folder]) -> Iterator[DiskAttachment]:
    """Joins the servers' index, or builds one in a temporary folder when there is no host tier."""
    with contextlib.ExitStack() as stack:
        home = existing_folder(options)
        if home is None:
            home = Folder.current(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        yield stack.enter_context(contextlib.closing(DiskAttachment(home, folders, options, ())))


@contextlib.contextmanager
def _eraser_of(tier: _core.HostTier | _core.DiskTier) -> Iterator[_core.Eraser]:
    """Waits for its turn behind a server's upkeep or another command."""
    deadline = time.monotonic() + _TURN_TIMEOUT_S
    while (eraser := tier.eraser()) is None:
        if time.monotonic() > deadline:
            raise StoreError("another process has been erasing for an hour; end it if it is stuck")
        time.sleep(_POLL_S)
    with contextlib.closing(eraser):
        yield eraser


def _native(selection: Selection) -> _core.Selection:
    chosen = _core.Selection()
    if selection.namespace is not None:
        chosen.space = namespaces.tag_of(selection.namespace)
    if selection.tenant is not None:
        chosen.tenant = selection.tenant
    if selection.older_than_s is not None:
        chosen.used_before_us = max(int((_core.now() - selection.older_than_s) * 1e6), 0)
    return chosen


def _erase_hidden(eraser: _core.Eraser, wait_s: float, progress: OnProgress) -> int:
    """Erases until nothing has come free for `wait_s`. Returns how many pages are still in use."""
    total = fewest = left = eraser.erase(0.0)
    give_up_at = time.monotonic() + wait_s
    while left:
        progress(max(total - left, 0), total)
        left = eraser.erase(_ERASING_STEP_S)
        if left < fewest:
            fewest, give_up_at = left, time.monotonic() + wait_s
        elif time.monotonic() >= give_up_at:
            break
        else:
            time.sleep(_POLL_S)
    return left
