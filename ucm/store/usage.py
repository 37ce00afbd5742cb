"""What the local tiers hold, and for whom, as seen from outside. It changes nothing."""

from __future__ import annotations

import contextlib
import heapq
import re
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from pathlib import Path

from ucm.store import _core, drops, namespaces, upgrade
from ucm.store.attachment import has_other_index, open_folders
from ucm.store.folders import LEDGER_PREFIX, PAGE_VERSION, Folder, note_number, private_root
from ucm.store.host import attach_host, existing_folder
from ucm.store.journal import Journal
from ucm.store.labels import tenant_key, tenant_name
from ucm.store.namespaces import NamespaceInfo
from ucm.store.options import StoreError, StoreOptions, os_errors_explained

MAX_LISTED = 100  # clients choose their salts, so there may be as many tenants as pages
OTHERS = "others"


@dataclass(frozen=True)
class TierStatus:
    """`capacity_bytes` is the cap in force, or the configured one for a tier not made yet.

    `waiting_bytes` is a RAM size that was asked for, and applies once all servers have stopped.
    """

    paths: tuple[Path, ...]
    exists: bool
    capacity_bytes: int
    used_bytes: int = 0
    pages: int = 0
    pinned_pages: int = 0
    processes: int = 0
    healthy: bool = True
    waiting_bytes: int | None = None
    dropped: dict[str, int] = field(default_factory=dict, hash=False)  # unwritten pages, by reason


@dataclass(frozen=True)
class TenantUsage:
    """One tenant, or under the name "others" the sums of several. `tenants` says how many."""

    tenant: str
    tenants: int
    host_pages: int
    host_bytes: int
    disk_pages: int
    disk_bytes: int
    host_kept_bytes: int
    disk_kept_bytes: int


@dataclass(frozen=True)
class StoreStatus:
    host: TierStatus
    disk: TierStatus
    namespaces: list[NamespaceInfo]
    other_formats: list[Path]  # stores of other versions, which this one leaves alone
    tenants: list[TenantUsage] = field(default_factory=list)
    remote_dropped: dict[str, int] = field(default_factory=dict)  # this host's unsent pages


def status(options: StoreOptions) -> StoreStatus:
    with os_errors_explained():
        host_folder = existing_folder(options)
        folders = open_folders(options.disk_paths, create=False)
        host, host_usage = _host_status(options, host_folder)
        disk, disk_usage = _disk_status(options, host_folder, folders)
        everywhere = [*filter(None, [host_folder]), *folders]
        found = namespaces.survey(everywhere, host_usage.namespaces, disk_usage.namespaces)
        tenants = _largest_tenants(host_usage, disk_usage, tenant_key(options.secret, everywhere))
        unsent = drops.noted(host_folder, "remote") if host_folder else {}
        return StoreStatus(host, disk, found, _other_formats(options, everywhere), tenants, unsent)


def tier_folders(options: StoreOptions) -> list[Folder]:
    """Those that exist. The RAM tier's comes first."""
    folders = open_folders(options.disk_paths, create=False)
    return [*filter(None, [existing_folder(options)]), *folders]


def tenant_shown_as(options: StoreOptions, name: int) -> int | None:
    """A keyed name cannot be reversed, so this tries each tenant that the host holds or deleted."""
    with os_errors_explained():
        folders = tier_folders(options)
        disk_fds = [folder.fd for folder in folders if folder.version == PAGE_VERSION]
        known = {*_core.Survey(disk_fds).full_usage().tenants}
        known.update(_host_status(options, existing_folder(options))[1].tenants)
        for entries in (Journal(folder).entries for folder in folders):
            deleted = entries.missing_from(entries.remote_only)
            known.update(tenant or 0 for _, tenant in deleted.owners())
    key, text = tenant_key(options.secret, folders), tenant_name(name, b"")
    found = (each for each in known if each == name or tenant_name(each, key) == text)
    return next(found, None)


def other_users_folders(options: StoreOptions) -> list[Path]:
    """The stores that other users have beside this one's."""
    bases = dict.fromkeys((options.host_path, *options.disk_paths))
    found = (path for base in bases for path in base.glob("ucm-*") if path != private_root(base))
    return [path for path in found if re.fullmatch(r"ucm-\d+", path.name)]


def holds_pages_with(options: StoreOptions, ingredient: str, value: str) -> bool:
    """Whether RAM or the SSD holds pages of such a namespace. Tiers that fail hold none."""
    with contextlib.suppress(OSError, StoreError):
        notes = namespaces.read_notes(tier_folders(options)).values()
        ids = {note.id for note in notes if note.ingredients.get(ingredient) == value}
        # The notes outlast the pages, but they spare most callers a survey of the whole SSD.
        return bool(ids) and any(space.id in ids for space in status(options).namespaces)
    return False


def unreached_tiers(options: StoreOptions) -> list[str]:
    """The lower tiers that servers of this RAM tier have used, and that `options` do not name."""
    with os_errors_explained():
        if (folder := existing_folder(options)) is None:
            return []
        has_ledger = any(name.startswith(LEDGER_PREFIX) for name in folder.names())
        is_unreached = {
            "disk": has_other_index(folder, open_folders(options.disk_paths, create=False)),
            "remote": has_ledger and not options.remote_url,
        }
        return [name for name in is_unreached if is_unreached[name]]


def fold(tenants: Sequence[TenantUsage], shown: int) -> list[TenantUsage]:
    """Sums up all after the first `shown`, if there are several."""
    if len(tenants) <= shown + 1:
        return list(tenants)
    columns = zip(*(astuple(each)[1:] for each in tenants[shown:]), strict=True)
    return [*tenants[:shown], TenantUsage(OTHERS, *map(sum, columns))]


def _largest_tenants(host: _core.Usage, disk: _core.Usage, key: bytes) -> list[TenantUsage]:
    """The largest first, and all that exceed MAX_LISTED as one."""
    in_ram, on_disk, none = host.tenants, disk.tenants, (0, 0)
    kept = host.kept_by_tenant, disk.kept_by_tenant

    def numbers(tenant: int) -> tuple[int, ...]:
        kept_bytes = (tier.get(tenant, none)[1] for tier in kept)
        return (1, *in_ram.get(tenant, none), *on_disk.get(tenant, none), *kept_bytes)

    everyone = in_ram.keys() | on_disk.keys()
    largest = heapq.nlargest(
        MAX_LISTED, everyone, key=lambda t: (in_ram.get(t, none)[1] + on_disk.get(t, none)[1], t)
    )
    listed = [TenantUsage(tenant_name(tenant, key), *numbers(tenant)) for tenant in largest]
    if rest := everyone.difference(largest):
        listed.append(TenantUsage(OTHERS, *map(sum, zip(*map(numbers, rest), strict=True))))
    return listed


def _host_status(options: StoreOptions, folder: Folder | None) -> tuple[TierStatus, _core.Usage]:
    paths = (private_root(options.host_path),)
    host = attach_host(folder) if folder else None
    if folder is None or host is None:
        return TierStatus(paths, False, options.host_size), _core.Survey([]).full_usage()
    numbers = host.table.numbers()
    shown = [numbers[name] for name in ("capacity_bytes", "used_bytes", "pages", "pinned_pages")]
    capacity, used, pages, pinned = shown
    processes = host.table.owners
    wanted = note_number(folder.read_note(), "waiting_size") if processes else None
    if wanted is None and not options.host_size_is_default:
        wanted = options.host_size
    waiting = None if wanted == capacity else wanted
    dropped = host.table.dropped() | drops.noted(folder, "host")
    tier = TierStatus(paths, True, capacity, used, pages, pinned, processes, True, waiting, dropped)
    return tier, host.table.full_usage()


def _disk_status(
    options: StoreOptions, host_folder: Folder | None, folders: list[Folder]
) -> tuple[TierStatus, _core.Usage]:
    paths = tuple(map(private_root, options.disk_paths))
    fds = [folder.fd for folder in folders]
    usage = _core.Survey(fds).full_usage()
    if not folders:
        return TierStatus(paths, False, options.disk_size if paths else 0), usage
    note = folders[0].read_note()
    pinned, processes, healthy, dropped = 0, 0, True, {}
    with contextlib.suppress(OSError):
        name = str(note.get("index"))
        if host_folder and "/" not in name and _core.Table.in_use(host_folder.fd, name):
            table = _core.DiskTier(host_folder.fd, name, fds, False, guest=True).table
            pinned = table.numbers()["pinned_pages"]
            processes, healthy, dropped = table.owners, table.healthy, table.dropped()
    capacity = note_number(note, "disk_size") or options.disk_size
    pages, used = (sum(counts[i] for counts in usage.namespaces.values()) for i in (0, 1))
    tier = TierStatus(paths, True, capacity, used, pages, pinned, processes, healthy, None, dropped)
    return tier, usage


def _other_formats(options: StoreOptions, ours: list[Folder]) -> list[Path]:
    found = []
    for base in (options.host_path, *options.disk_paths):
        with contextlib.suppress(FileNotFoundError), Folder.root(base, create=False) as root:
            names = (name for name in root.names() if re.fullmatch(r"v\d+(-\d+)?", name))
            found += [root.path / name for name in names]
    current = {folder.path for folder in ours}
    if (old := upgrade.old_folder(options.host_path)) and not upgrade.holds_tier(old):
        current.add(old.path)  # only notes stay behind after an upgrade
    return sorted(set(found) - current)
