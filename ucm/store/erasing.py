"""Erases pages from the local tiers, for a command or because the journal says so.

A page is hidden in its index at once, and its slot is zeroed when the last pin has gone. A running
server finishes what is left. Nothing here waits for the remote.
"""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator

from ucm.store import _core
from ucm.store.attachment import DiskAttachment, slab_bytes
from ucm.store.journal import Entries, Journal, Rows, now_us
from ucm.store.options import StoreError

POLL_S = 0.005
_STEP_S = 0.5  # between two chances to report progress or be interrupted
_TURN_TIMEOUT_S = 3600.0

OnProgress = Callable[[int, int], None]  # takes the pages done and the total


class BusyError(StoreError):
    """Somebody else is erasing in a tier."""


@contextlib.contextmanager
def eraser_of(tier: _core.IndexedTier, may_wait: bool = True) -> Iterator[_core.Eraser]:
    """Waits for its turn behind a server's upkeep or another command."""
    deadline = time.monotonic() + _TURN_TIMEOUT_S
    while (eraser := tier.eraser()) is None:
        if not may_wait or time.monotonic() > deadline:
            raise BusyError("another process has been erasing for an hour; end it if it is stuck")
        time.sleep(POLL_S)
    with contextlib.closing(eraser):
        yield eraser


def erase_hidden(step: Callable[[float], int], wait_s: float, progress: OnProgress) -> int:
    """Steps until nothing has come free for `wait_s`. Returns how many pages are still in use."""
    total = fewest = left = step(0.0)
    give_up_at = time.monotonic() + wait_s
    while left:
        progress(max(total - left, 0), total)
        left = step(_STEP_S)
        if left < fewest:
            fewest, give_up_at = left, time.monotonic() + wait_s
        elif time.monotonic() >= give_up_at:
            break
        else:
            time.sleep(POLL_S)
    return left


class Erasing(contextlib.ExitStack):
    """One turn at erasing in both tiers, of which either may be absent."""

    def __init__(
        self,
        host: _core.HostTier | None,
        disk: DiskAttachment | None,
        wait_s: float = 0.0,
        progress: OnProgress = lambda done, total: None,
        may_wait: bool = True,
    ) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()  # the fields of `admin.Cleared`
        self._disk, self._wait_s, self._progress = disk, wait_s, progress
        self._erasers: dict[str, _core.Eraser] = {}
        # The SSD's turn may be long in coming, and the RAM tier's upkeep must not wait for it.
        with contextlib.ExitStack() as turns:
            for name, tier in (("disk", disk.tier if disk else None), ("host", host)):
                if tier:
                    self._erasers[name] = turns.enter_context(eraser_of(tier, may_wait))
            self.push(turns.pop_all())
        self.callback(self._erasers.clear)  # They hold the index, which the last to detach removes.

    def bar(self, chosen: Rows) -> None:
        """No request that arrives before `hide` has ended may store these pages."""
        for eraser in self._erasers.values():
            eraser.bar(chosen)

    def hide(self, only_counts: bool = False, **chosen: Rows) -> None:
        """Takes the selections of `host` and of `disk`."""
        for name in ("host", "disk"):  # in this order, or write-behind could refill the SSD
            if name in chosen and name in self._erasers:
                hidden, unknown = self._erasers[name].hide(chosen[name], only_counts)
                self.counts.update({f"{name}_pages": hidden, "unknown_pages": unknown})
        for eraser in self._erasers.values():
            eraser.lift_bars()

    def erase(self, name: str) -> bool:
        """Zeroes what is hidden in one tier, and ends the turn there. False if any is in use."""
        if (eraser := self._erasers.get(name)) is None:
            return True
        left = erase_hidden(eraser.erase, self._wait_s, self._progress)
        self.counts["in_use_pages"] += left
        if name == "host":
            eraser.close()
        elif self._disk:
            self._disk.sync()
        return not left


class Applier:
    """Keeps the RAM tier's journal and those of `disk` alike, and applies their new entries."""

    def __init__(self, journal: Journal, disk: DiskAttachment | None = None) -> None:
        self._journal = journal
        self._copies = [Journal(folder) for folder in disk.folders] if disk else []
        # While a journal cannot be written, these spare its tenants' new pages.
        self._hidden_in_ram = self._hidden_on_disk = Entries()
        for copy in self._copies:
            if not copy.entries and not slab_bytes(copy.folder):  # A new folder owes nothing.
                with contextlib.suppress(OSError):
                    done = journal.entries.missing_from(journal.entries.pending)
                    copy.merge(done.merged(*self._on_disk()).applied_at(now_us()))

    @property
    def is_due(self) -> bool:
        entries = self._journal.entries
        if not self._copies:
            return bool(entries.pending)
        return any(each.pending or each.digests != entries.digests for each in self._on_disk())

    def apply(self, erasing: Erasing, *learned: Entries) -> None:
        """Raises OSError, but only after the pages have been hidden."""
        news = [each.applied_at(0) for each in (*learned, *self._on_disk())]
        with contextlib.suppress(OSError):  # Reads from the remote must hear of them first.
            self._journal.merge(*news)
        entries = self._journal.entries.merged(*news)
        unapplied = entries.applied_at(0)
        owed = [each.merged(unapplied, self._hidden_on_disk).pending for each in self._on_disk()]
        on_disk = Entries().merged(*owed)
        # RAM may have got pages from the SSD since it applied an entry by itself.
        in_ram = entries.merged(self._hidden_in_ram).pending.merged(on_disk)
        if in_ram:
            erasing.bar(in_ram.selections())
            erasing.hide(host=in_ram.selections(), disk=on_disk.selections())
        hidden_us = now_us()
        applied = self._hidden_in_ram = self._hidden_on_disk = entries.applied_at(hidden_us)
        erasing.erase("host")
        is_erased = False
        try:
            self._journal.merge(entries.pending.applied_at(hidden_us))
            is_erased = erasing.erase("disk")
        finally:
            # A hidden page comes back from its record after a crash, so its entry stays pending.
            for copy in self._copies:
                copy.merge(applied if is_erased else unapplied)

    def catch_up(
        self, host: _core.HostTier, disk: DiskAttachment | None = None, may_wait: bool = False
    ) -> None:
        """For a server. Without `may_wait` it leaves the work to a process that is erasing now."""
        if self.is_due:
            with contextlib.suppress(BusyError), Erasing(host, disk, may_wait=may_wait) as erasing:
                self.apply(erasing)

    def _on_disk(self) -> list[Entries]:
        return [copy.entries for copy in self._copies]
