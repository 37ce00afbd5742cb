"""One process's handle on the host's cache."""

from __future__ import annotations

import atexit
import contextlib
import errno
import os
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Self

from ucm.logger import init_logger
from ucm.store import _core, namespaces
from ucm.store.disk import DiskTier
from ucm.store.drops import Drops
from ucm.store.erasing import Applier
from ucm.store.fetch import Plan, Query, Reach, Staging
from ucm.store.folders import PAGES, Folder, file_system_type, index_inode, share_host_key
from ucm.store.host import open_host
from ucm.store.journal import Journal
from ucm.store.labels import NO_LABEL, Label, tenant_key
from ucm.store.namespaces import NamespaceInfo
from ucm.store.options import ALIGNMENT, PageFormat, StoreError, StoreOptions, os_errors_explained
from ucm.store.pages import Hit, Key, Need, Shelf
from ucm.store.remote.hosts import Reporter, Tiers, own_id
from ucm.store.remote.tier import RamTier, RemoteTier
from ucm.store.tiers import TierStats
from ucm.units import format_size

logger = init_logger(__name__)

_WATCH_INTERVAL_S = 0.25
_ERASING_S = 0.25  # of each round of watching
_STOP_TIMEOUT_S = 1.0


class Store:
    """Opens, or joins, the tiers for pages in `formats`. Raises StoreError if it cannot.

    Any thread may use a store and its shelves; a hit, staging or reservation belongs to one thread
    at a time. A forked child must open its own.
    """

    def __init__(self, options: StoreOptions, formats: Sequence[PageFormat]) -> None:
        if not formats:
            raise ValueError("a store needs at least one page format")
        self.options = options
        self.remote: RemoteTier | None = None
        self._disk: DiskTier | None = None
        self._pid = os.getpid()
        self._stop = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="ucm-watch", daemon=True)
        try:
            self._folder = Folder.current(options.host_path)
            self._host = open_host(self._folder, options, formats)
        except OSError as error:
            if error.errno == errno.EUSERS:
                raise StoreError(
                    f"64 processes already use the cache in {options.host_path}, which is the most "
                    "that can share one. Each rank is a process. Stop a server, or give this one "
                    "its own UCM_HOST_PATH and UCM_DISK_PATH"
                ) from error
            raise StoreError(
                f"cannot open the host tier in {options.host_path} ({error}); "
                "UCM_HOST_PATH must be a writable folder in shared memory"
            ) from error
        self._host.table.set_rules(*options.rules)
        self._local: _core.LocalTiers | None = _core.LocalTiers(self._host, options.io_threads)
        self.pin_budget = _core.PinBudget(self._host)
        self.journal = Journal(self._folder)
        self.drops = Drops(self._folder, self._host.table.owner)
        self._map_memory()
        self._own_index_inode = index_inode(self._folder)
        self._watcher.start()
        atexit.register(self.close)
        try:
            for fmt in formats:
                self._require_room(fmt)
            self._open_lower_tiers(formats)
            self.local.is_only_tier = not self.has_lower_tiers
            with os_errors_explained():
                Applier(self.journal).catch_up(self._host, may_wait=True)
            self.tenant_key = tenant_key(options.secret, [self._folder])
        except BaseException:
            self.close()
            raise

    def _map_memory(self) -> None:
        array = self._host.memory()
        self.memory = array.data
        self.address: int = array.ctypes.data
        self.size = len(array)
        self.pages_path = self._folder.path / PAGES
        self.is_tmpfs = file_system_type(self._folder.path) == "tmpfs"
        table = self._host.table
        step = _core.SCRATCH_BYTES + table.geometry.slabs_per_chunk * table.geometry.slab_bytes
        self.chunks = [(at, min(step, self.size - at)) for at in range(0, self.size, step)]
        self.scratch_offsets = [at + table.owner * ALIGNMENT for at, _ in self.chunks]

    def _open_lower_tiers(self, formats: Sequence[PageFormat]) -> None:
        options = self.options
        if options.disk_paths and options.disk_size > 0:
            largest = max(fmt.slot_bytes for fmt in formats)
            if options.disk_size < 2 * largest + (64 << 10):
                logger.warning(
                    "UCM_DISK_SIZE=%s is too small to be of use for pages of %s",
                    format_size(options.disk_size),
                    format_size(largest),
                )
            self._disk = DiskTier(
                self.local, self._host, self.journal, self.drops, options, formats
            )
        with os_errors_explained():
            share_host_key(self._folder, [])
        if options.remote_url:
            reporter = Reporter(own_id(options, [self._folder]), self._receipt)
            ram = self._folder, self._host.table, self.size, self.is_tmpfs
            self.remote = RemoteTier(RamTier(self, *ram, self.journal, reporter), options, formats)
            if any(tier.pages for tier in self.stats().values()):  # They may have been deleted.
                self.remote.supervisor.wait_connected(None)
                if self._disk:
                    self._disk.await_journal()

    def _receipt(self) -> tuple[Tiers, list[str]]:
        """The local tiers, and the journal's digests if both have applied all of it."""
        entries, stats = self.journal.entries, self.stats()
        paths = {"host": [self.options.host_path], "disk": self.options.disk_paths}
        tiers = {
            name: {"paths": list(map(str, paths[name]))}
            | {field: getattr(stats[name], field) for field in ("used_bytes", "capacity_bytes")}
            for name in paths
            if name in stats
        }
        is_applied = not entries.pending and (not self._disk or self._disk.has_applied(entries))
        return tiers, entries.digests if is_applied else []

    @property
    def local(self) -> _core.LocalTiers:
        if self._local is None:
            raise StoreError("the store is closed")
        return self._local

    @property
    def has_lower_tiers(self) -> bool:
        return bool(self._disk or self.remote)

    def shelf(self, namespace: str, format: PageFormat, parts: range | None = None) -> Shelf:
        """`parts` are the global numbers of the parts that the caller holds; by default all."""
        self._require_room(format)
        whole = range(format.first_part, format.first_part + format.parts)
        return Shelf(self, namespace, format, whole if parts is None else parts)

    def lookup(self, keys: Sequence[Key], needs: Sequence[Need]) -> Hit:
        """Pins the longest prefix of `keys` that is in RAM. Does no I/O."""
        return Hit(self.local, _core.Keys(keys), needs, len(keys))

    def plan(self, query: Query) -> Reach:
        """Says how far the tiers reach into the query. It pins nothing and does no I/O."""
        has_remote = self.remote is not None and self.remote.healthy
        return Plan(self.local, query, len(query.keys)).reach(has_remote)

    def fetch(self, query: Query, upto: int, timeout_s: float) -> Staging:
        """Starts bringing the first `upto` pages into RAM, and returns at once."""
        return Staging(self.local, query, upto, timeout_s, self._disk is not None, self.remote)

    def stage(
        self,
        keys: Sequence[Key],
        needs: Sequence[Need],
        timeout_s: float,
        *,
        label: Label = NO_LABEL,
    ) -> Staging:
        """`fetch` of the longest prefix that any tier holds."""
        return self.fetch(Query(list(keys), needs, label), len(keys), timeout_s)

    def write_behind(
        self, shelf: Shelf, keys: Sequence[Key], parent: Key | None, label: Label
    ) -> None:
        """Tells the remote tier of new pages. The native commit has queued them for the SSD."""
        if self.remote:
            self.remote.write(shelf, keys, parent, label)

    def note_use(self, shelf: Shelf, pins: _core.Pins, span: slice, label: Label) -> None:
        """Tells the remote tier of a hit. The local tiers learn of it through their indexes."""
        if self.remote:
            self.remote.note_use(shelf, pins, span, label)

    def describe(
        self, namespace: str, model: str, ingredients: Mapping[str, str], served_name: str = ""
    ) -> list[NamespaceInfo]:
        """Records what a namespace stands for. Returns the model's others that hold pages."""
        namespaces.record(self._folder, namespace, model, ingredients, served_name)
        disk = self._disk.core if self._disk else None
        try:
            host_usage, disk_usage = self._host.table.usage(), disk.table.usage() if disk else {}
        except OSError:
            return []
        namespaces.prune(self._folder, {*host_usage, *disk_usage})
        if self._disk:
            self._disk.notes_changed()
        found = namespaces.survey([self._folder], host_usage, disk_usage)
        return [info for info in found if info.model == model and info.id != namespace]

    def doubts(self, namespace: str) -> namespaces.Doubts:
        return namespaces.read_note(self._folder, namespace).doubts

    def doubt(self, namespace: str, suspects: Sequence[str]) -> float:
        """Notes that a recheck has failed, for later starts too. Returns the mark's time."""
        mark = namespaces.doubt(self._folder, namespace, suspects)
        if self._disk:
            self._disk.notes_changed()
        return mark

    def lift_doubt(self, namespace: str, mark: float) -> None:
        namespaces.lift_doubt(self._folder, namespace, mark)
        if self._disk:
            self._disk.notes_changed()

    def capacity_pages(self, formats: Sequence[PageFormat]) -> int:
        """About how many pages RAM holds if each has a slot in every one of `formats`."""
        geometry = self._host.table.geometry
        slabs_a_page = sum(1 / (geometry.slab_bytes // fmt.slot_bytes) for fmt in formats)
        return min(int(geometry.slabs / slabs_a_page + 1e-6), geometry.entries // len(formats))

    def prefault(self) -> None:
        """Maps the whole host tier now, so that no copy pays for page faults later."""
        self._host.prefault()

    def stats(self) -> dict[str, TierStats]:
        table = self._host.table
        host = TierStats(healthy=True, dropped=table.dropped(), **table.numbers())
        return {"host": host} | {name: tier.stats() for name, tier in self._lower().items()}

    def check_integrity(self) -> None:
        """Raises StoreError if an index contradicts itself. It scans everything: for tests."""
        for tier in (self._host, self._disk and self._disk.core):
            if tier and (problem := tier.table.check_integrity()):
                raise StoreError(f"the index is damaged: {problem}")

    def flush(self, timeout_s: float) -> bool:
        """Waits until what was committed has reached the lower tiers. False at the timeout."""
        return not self._unflushed(timeout_s)

    def close(self) -> None:
        """Drains write-behind for up to `drain_timeout_s` and detaches. The pages stay."""
        if self._local is None or os.getpid() != self._pid:
            return
        atexit.unregister(self.close)
        deadline = time.monotonic() + self.options.drain_timeout_s
        for tier in self._unflushed(self.options.drain_timeout_s):
            if tier.healthy:  # a tier that is off has given its warning
                logger.warning(
                    "Stopping with pages not yet written to %s after %g s; they stay in RAM",
                    tier.title,
                    self.options.drain_timeout_s,
                )
        self._stop.set()
        self._watcher.join()
        # The remote tier goes first, because the pages that it reads are queued for the SSD.
        for tier in reversed(self._lower().values()):
            tier.close(max(deadline - time.monotonic(), _STOP_TIMEOUT_S))
        self._report_drops(is_last=True)
        self._erase()
        self.pin_budget.close()
        self._local = self._disk = self.remote = None
        del self.memory, self._host, self._folder, self.journal, self.drops

    def _lower(self) -> dict[str, DiskTier | RemoteTier]:
        tiers = {"disk": self._disk, "remote": self.remote}
        return {name: tier for name, tier in tiers.items() if tier is not None}

    def _unflushed(self, timeout_s: float) -> list[DiskTier | RemoteTier]:
        """Waits for the lower tiers' queued writes. Returns the tiers that have some left."""
        deadline = time.monotonic() + timeout_s
        tiers = self._lower().values()
        return [tier for tier in tiers if not tier.flush(max(deadline - time.monotonic(), 0.0))]

    def _require_room(self, fmt: PageFormat) -> None:
        slab_bytes = self._host.table.geometry.slab_bytes
        if fmt.slot_bytes > slab_bytes:
            raise StoreError(
                f"pages of {format_size(fmt.slot_bytes)} do not fit the {format_size(slab_bytes)} "
                f"slabs of the host tier that is in use in {self._folder.path}; start this server "
                "first, raise UCM_HOST_SIZE for all, or give it its own UCM_HOST_PATH"
            )

    def _watch(self) -> None:
        lock_timeouts, applier = 0, Applier(self.journal)
        while not self._stop.wait(_WATCH_INTERVAL_S):
            self._host.table.maintain()
            try:
                applier.catch_up(self._host)
            except (OSError, StoreError) as error:
                logger.warning_limit("A deletion could not be recorded as applied: %s", error)
            if self.is_tmpfs and index_inode(self._folder) != self._own_index_inode:
                logger.warning_once(
                    "The RAM tier in %s was deleted. This process keeps its cache, but cannot "
                    "share it with new ones until it is restarted. If a logout did this, run "
                    "`loginctl enable-linger` for the server's user",
                    self._folder.path,
                )
            if self._disk:
                self._disk.watch()
            self._report_drops()
            lock_timeouts = self._report_lock_timeouts(lock_timeouts)
            self._erase()

    def _report_lock_timeouts(self, reported: int) -> int:
        """A lookup that gives up on an index is a miss, and nothing else would say why."""
        tiers = (self._host, self._disk and self._disk.core)
        count = sum(tier.table.numbers()["lock_timeouts"] for tier in tiers if tier)
        if count > reported:
            logger.warning_limit(
                "An index of the cache stayed locked for over 250 ms, and requests miss until it "
                "is free. A process that shares the cache is stopped, or is short of CPU time"
            )
        return count

    def _report_drops(self, is_last: bool = False) -> None:
        self.drops.collect("host", self._host.table)
        if self.remote:
            self.drops.collect_unsent(self.remote.link.counted("dropped_writes"))
        self.drops.report(is_last)

    def _erase(self) -> None:
        with contextlib.suppress(TimeoutError):  # a stopped process has the index locked
            self._host.upkeep(_ERASING_S)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
