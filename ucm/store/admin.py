"""Shows, clears, resizes and checks a store from outside. This is safe while servers use it.

Nothing here creates a tier.
"""

from __future__ import annotations

import contextlib
import tempfile
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ucm.store import _core, upgrade
from ucm.store.attachment import DiskAttachment, open_folders
from ucm.store.erasing import POLL_S, Applier, Erasing, OnProgress, erase_hidden, eraser_of
from ucm.store.folders import Folder, locked, note_number
from ucm.store.geometry import set_disk_cap
from ucm.store.host import attach_host, existing_folder, remove_if_unused
from ucm.store.journal import ANY, Entries, Journal, Rows, now_us
from ucm.store.labels import Selection
from ucm.store.options import StoreError, StoreOptions, os_errors_explained
from ucm.store.usage import StoreStatus as StoreStatus
from ucm.store.usage import TierStatus as TierStatus
from ucm.store.usage import status as status
from ucm.store.usage import tier_folders
from ucm.store.usage import unreached_tiers as unreached_tiers

_CHECK_STEP = 16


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
    progress: OnProgress = lambda done, total: None,
    dry_run: bool = False,
) -> Cleared:
    """Drops the pages that meet every condition given, and erases their bytes. No journal hears.

    A page that is in use stops hitting at once, and is erased if it comes free within `wait_s`.
    Otherwise its server erases it later. A RAM tier that is cleared whole and unused gives its
    memory back.
    """
    selection, freed = Selection(namespace, tenant, older_than_s), None
    chosen, changes_ram = _native(selection), "host" in tiers and not dry_run
    with os_errors_explained():
        old_tier_is_gone = not changes_ram or _take_over_old_tier(options)
        if changes_ram and selection == Selection() and (folder := existing_folder(options)):
            freed = remove_if_unused(folder)
        with _tiers(options, "disk" in tiers) as (_, host, disk):
            if host and "disk" not in tiers:
                _await_write_behind(host, wait_s)
            with Erasing(host, disk, wait_s, progress) as erasing:
                if older_than_s is None and not dry_run:
                    erasing.bar(chosen)
                erasing.hide(dry_run, **dict.fromkeys(tiers, chosen))
                for name in ("host", "disk"):
                    if name in tiers and not dry_run:
                        erasing.erase(name)
    erasing.counts["host_pages"] += freed or 0
    return _cleared(erasing, freed is not None, old_tier_is_gone)


def journal(options: StoreOptions) -> Entries:
    """The deletions that this host knows of."""
    with os_errors_explained():
        return Entries().merged(*(Journal(folder).entries for folder in tier_folders(options)))


def apply(
    options: StoreOptions,
    entries: Entries,
    wait_s: float = 0.2,
    progress: OnProgress = lambda done, total: None,
) -> Cleared:
    """Adds deletions to this host's journal, and clears their pages from both tiers."""
    with os_errors_explained():
        old_tier_is_gone = _take_over_old_tier(options)
        with (
            _tiers(options) as (home, host, disk),
            Erasing(host, disk, wait_s, progress) as erasing,
        ):
            Applier(Journal(home), disk).apply(erasing, entries)
    return _cleared(erasing, False, old_tier_is_gone)


def _cleared(erasing: Erasing, freed: bool, old_tier_is_gone: bool) -> Cleared:
    names = ("host_pages", "disk_pages", "unknown_pages", "in_use_pages")
    host, disk, unknown, in_use = (erasing.counts[name] for name in names)
    return Cleared(host, disk, freed, unknown, in_use, not old_tier_is_gone)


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
        time.sleep(POLL_S)


def resize(
    options: StoreOptions,
    disk_size: int,
    *,
    wait_s: float = 2.0,
    progress: OnProgress = lambda done, total: None,
) -> Resized:
    """Sets the SSD tier's cap for running servers, and for later ones that choose none."""
    with os_errors_explained(), _tiers(options) as (_, _, attachment):
        if attachment is None:
            raise StoreError(
                "there is no SSD tier to resize. Run this with the servers' UCM_DISK_PATH; "
                "the size of a new tier is set by UCM_DISK_SIZE"
            )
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
    with eraser_of(attachment.tier) as eraser:
        for folder in attachment.folders:
            with locked(folder):
                folder.write_note(disk_size=disk_size, resized_to=disk_size)
        eraser.resize(planned)

    def step(budget_s: float) -> int:
        time.sleep(2 * POLL_S)  # Moving pages takes long, so deletions get their turn in between.
        with eraser_of(attachment.tier) as eraser:
            return eraser.shrink(budget_s)

    in_use = erase_hidden(step, wait_s, progress)
    dropped = max(before["pages"] - table.numbers()["pages"], 0)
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
            with _tiers(options) as (_, _, attachment):
                assert attachment is not None
                for checked in with_faults:
                    survey.repair(fds, checked, attachment.tier)
    return results


@contextlib.contextmanager
def _tiers(
    options: StoreOptions, with_disk: bool = True
) -> Iterator[tuple[Folder, _core.HostTier | None, DiskAttachment | None]]:
    """The RAM tier's folder, or a temporary one in its place, and the tiers that exist."""
    with contextlib.ExitStack() as stack:
        home, disk = existing_folder(options), None
        if home is None:
            home = Folder.current(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        if with_disk and (folders := open_folders(options.disk_paths, create=False)):
            disk = DiskAttachment(home, folders, options, ())
            stack.callback(disk.close)
        yield home, attach_host(home), disk


def _native(selection: Selection) -> Rows:
    age_s = selection.older_than_s
    used_before_us = ANY if age_s is None else max(now_us() - int(age_s * 1e6), 0)
    owner = (ANY if each is None else each for each in selection.owner)
    return np.array([[*owner, used_before_us]], np.uint64)
