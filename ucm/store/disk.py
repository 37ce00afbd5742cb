"""The SSD tier of one store: it attaches to the folders, and keeps watch over their health.

Pages do not pass through here: native threads write them after a commit, and `fetch` reads them.
Upkeep that touches the disk runs on the tier's own thread, which may hang along with the disk.
`watch` does no I/O, so another thread can call it to notice that.

Each process switches the tier off and on for itself, but an outage is the host's. The first process
to fail warns, and says that the tier is on again only when the last one has recovered.
"""

from __future__ import annotations

import contextlib
import errno
import os
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future

from ucm.logger import init_logger
from ucm.store import _core, namespaces
from ucm.store.attachment import DiskAttachment, folder_limits, open_folders
from ucm.store.drops import Drops
from ucm.store.erasing import POLL_S, Applier
from ucm.store.folders import share_host_key
from ucm.store.journal import Entries, Journal
from ucm.store.options import PageFormat, StoreError, StoreOptions
from ucm.store.tiers import Health, TierStats, is_retryable
from ucm.units import format_size

logger = init_logger(__name__)

_START_TIMEOUT_S = 60.0
_COUNTERS = (
    "evictions",
    "errors",
    "dropped_writes",
    "read_bytes",
    "written_bytes",
    "ignored_keeps",
)
_ERASING_S = 0.5  # of each round of upkeep


class DiskTier:
    title = "SSD"

    def __init__(
        self,
        local: _core.LocalTiers,
        host: _core.HostTier,
        journal: Journal,
        drops: Drops,
        options: StoreOptions,
        formats: Sequence[PageFormat],
    ) -> None:
        """Raises StoreError if a folder that the user chose can never work."""
        self._local = local
        self._host, self._journal, self._host_folder = host, journal, journal.folder
        self._applier = Applier(journal)
        self._applied: Entries | None = None  # until it has been attached
        self._options = options
        self._formats = formats
        self._attachment: DiskAttachment | None = None
        self.core: _core.DiskTier | None = None
        self._health = Health("The SSD tier", "is on again", options.probe_interval_s)
        self._notes_changed = self._is_short_of_space = False
        self._corrupt_reads = 0
        self._seemed_stalled = False
        self._drops = drops
        self._earlier: Counter[str] = Counter()
        self._stop = threading.Event()
        started: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._run, args=(started,), name="ucm-disk", daemon=True
        )
        self._thread.start()
        try:
            started.result(_START_TIMEOUT_S)
        except TimeoutError:
            self._switch_off(f"it did not open within {_START_TIMEOUT_S:.0f} s")

    @property
    def healthy(self) -> bool:
        return self._health.is_on

    def flush(self, timeout_s: float) -> bool:
        return self._local.flush(timeout_s)

    def watch(self) -> None:
        tier = self.core
        if tier is None:
            return
        tier.table.maintain()
        # A process that was itself paused finds old accesses too, but those end at once.
        seems_stalled = tier.reads_on and tier.oldest_io_s > self._options.stall_timeout_s
        if seems_stalled and self._seemed_stalled:
            tier.switch_off(errno.ETIMEDOUT)
        self._seemed_stalled = seems_stalled
        self._drops.collect("disk", tier.table)
        if not tier.writes_on:
            self._local.drop_queued_writes()
            self._report_error(tier)
        with self._health.changed:
            if self.healthy and tier.table.healthy:
                self._health.switch_on()
        corrupt = tier.table.corrupt_reads
        if corrupt > self._corrupt_reads:
            logger.warning_limit(
                "%d reads from the SSD tier found missing or damaged data; those pages were "
                "dropped and will be recomputed",
                corrupt - self._corrupt_reads,
            )
        self._corrupt_reads = corrupt

    def stats(self) -> TierStats:
        tier = self.core
        numbers = tier.table.numbers() if tier else {"capacity_bytes": self._options.disk_size}
        for name in _COUNTERS:
            numbers[name] = numbers.get(name, 0) + self._earlier[name]
        healthy = bool(tier and tier.writes_on and tier.table.healthy)
        return TierStats(healthy=healthy, dropped=tier.table.dropped() if tier else {}, **numbers)

    def has_applied(self, entries: Entries) -> bool:
        """A default folder that has never worked owes nothing."""
        if self._applied is None:
            return self._options.disk_path_is_default or not entries
        return self._applied.digests == entries.digests

    def await_journal(self) -> None:
        """A tier that is off applies the journal before it comes back."""
        deadline = time.monotonic() + _START_TIMEOUT_S
        while self.healthy and time.monotonic() < deadline:
            if self.has_applied(self._journal.entries) or self._stop.wait(POLL_S):
                return

    def notes_changed(self) -> None:
        self._notes_changed = True

    def close(self, timeout_s: float) -> None:
        self._stop.set()
        self._thread.join(timeout_s)

    def _run(self, started: Future[None]) -> None:
        try:
            self._attach()
        except (OSError, StoreError) as error:
            if not is_retryable(error) and not self._options.disk_path_is_default:
                started.set_exception(self._refusal(error))
                return
            self._switch_off(str(error))
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(None)
        stopping = False
        while not stopping:
            stopping = self._stop.wait(min(self._options.probe_interval_s, 1.0))
            try:
                self._tidy() if stopping else self._tend()
            except (OSError, StoreError) as error:
                logger.debug("The SSD tier's upkeep failed: %s", error)
        if self._attachment:
            self._attachment.tier.stop()
        self._detach()

    def _refusal(self, error: Exception) -> Exception:
        if isinstance(error, StoreError):
            return error
        folders = ":".join(map(str, self._options.disk_paths))
        return StoreError(
            f"cannot use {folders} for the SSD tier ({error}); choose a writable UCM_DISK_PATH, "
            "or set UCM_DISK_SIZE=0 to go without"
        )

    def _attach(self) -> None:
        options = self._options
        folders = open_folders(options.disk_paths, create=True)
        attachment = DiskAttachment(self._host_folder, folders, options, self._formats)
        capacity = attachment.tier.table.capacity_bytes
        if capacity != options.disk_size and not options.disk_size_is_default:
            logger.warning(
                "The SSD tier is in use with a cap of %s, which holds until every process has "
                "left it; UCM_DISK_SIZE=%s does not apply yet. `ucm resize` changes the cap now",
                format_size(capacity),
                format_size(options.disk_size),
            )
        self._fit_free_space(attachment)
        namespaces.copy_notes(folders, [self._host_folder])
        self._applier, self._applied = Applier(self._journal, attachment), Entries()
        self._apply_journal(attachment, may_wait=True)
        with contextlib.suppress(OSError):
            share_host_key(self._host_folder, folders)
        self._attachment, self.core = attachment, attachment.tier
        self._notes_changed = True
        self._local.set_disk(attachment.tier)

    def _detach(self) -> None:
        attachment, self._attachment = self._attachment, None
        if attachment is None:
            return
        self._local.drop_queued_writes()
        while not self._local.flush(1.0):
            pass  # keep the folders while a write is stalled; `close` does not wait for that
        self._local.set_disk(None)
        self._drops.collect("disk", attachment.tier.table, is_last=True)
        numbers = attachment.tier.table.numbers()
        self.core = None
        self._earlier.update({name: numbers[name] for name in _COUNTERS})
        attachment.close()

    def _tend(self) -> None:
        if self._attachment and self._attachment.vanished():
            # The mark stays in the old index, so that the other processes do not warn again.
            with self._health.changed:
                self._attachment.tier.switch_off(errno.ENOENT)
                self._switch_off("its folder was deleted")
            self._detach()
        if self._attachment:
            self._apply_journal(self._attachment)
        if self._health.take_probe():
            self._probe()
        if self._attachment and self.healthy:
            self._fit_free_space(self._attachment)
            self._tidy()
            self._attachment.save_spending()

    def _apply_journal(self, attachment: DiskAttachment, may_wait: bool = False) -> None:
        with contextlib.suppress(OSError):  # Deleted pages are hidden even if the disk is full.
            self._applier.catch_up(self._host, attachment, may_wait)
            entries = self._journal.entries
            if not self._applier.is_due:
                self._applied = entries

    def _tidy(self) -> None:
        self._copy_notes()
        if self._attachment and self.healthy:
            self._attachment.tier.upkeep(_ERASING_S)

    def _probe(self) -> None:
        if self._attachment is None:
            self._attach()
        assert self._attachment is not None
        tier = self._attachment.tier
        if tier.probe() != 0:
            return
        self._fit_free_space(self._attachment)
        with self._health.changed:
            tier.resume()
            self._health.switch_on(ends_outage=tier.table.healthy)

    def _fit_free_space(self, attachment: DiskAttachment) -> None:
        """Stops growth short of filling a file system, which the rest of the host needs too."""
        table = attachment.tier.table
        table.limit_folders(limits := folder_limits(attachment.folders, table.capacity_bytes))
        room_bytes = sum(limits)
        is_short = room_bytes < 0.9 * table.capacity_bytes
        if is_short and not self._is_short_of_space and table.owner == 0:
            logger.warning_limit(
                "The SSD tier's file system has room for only %s of its %s, so the tier stays "
                "that small. It leaves 15%% of a root file system free. Free some space, lower "
                "UCM_DISK_SIZE, or set UCM_DISK_PATH to another drive",
                format_size(room_bytes),
                format_size(table.capacity_bytes),
            )
        self._is_short_of_space = is_short

    def _copy_notes(self) -> None:
        if self._attachment and self._notes_changed:
            self._notes_changed = False
            folders = self._attachment.folders
            namespaces.copy_notes([self._host_folder], folders)
            in_use = set(self._attachment.tier.table.usage())
            for folder in folders:
                namespaces.prune(folder, in_use)

    def _report_error(self, tier: _core.DiskTier) -> None:
        with self._health.changed:
            if tier.last_error == errno.ETIMEDOUT:
                self._switch_off(f"an access has taken over {self._options.stall_timeout_s:g} s")
            elif tier.last_error:
                what = "a write failed" if tier.reads_on else "reads fail"
                self._switch_off(f"{what}: {os.strerror(tier.last_error)}")

    def _switch_off(self, cause: str) -> None:
        tier = self.core
        self._health.switch_off(cause, warn=tier is None or tier.began_outage)
