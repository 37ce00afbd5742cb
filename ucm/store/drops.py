"""Accounts for every page that a tier did not get: in the log, the metrics and `ucm status`.

A local tier's index counts the pages that it refused. Those that never reached an index, because
the engine's copy was given up or because they were bound for the remote, are counted in
`dropped-OWNER.json` beside it. Each living process has its own number, so that needs no lock.
"""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections import Counter

from ucm.logger import init_logger
from ucm.store import _core
from ucm.store.folders import Folder, index_inode

logger = init_logger(__name__)

_OF_AN_INDEX = ("no_room", "locked", "declined", "cleared")
REASONS = {
    "host": ("queue_full", "stalled", "error", "suspended", *_OF_AN_INDEX),
    "disk": ("too_slow", "budget", "tier_off", "killed", *_OF_AN_INDEX),
    "remote": ("not_sent",),
}
INTENDED = ("budget", "declined", "cleared", "suspended")  # These need no warning.
TITLES = {"host": "RAM", "disk": "SSD", "remote": "remote"}

_VERSION = 1
_PREFIX = "dropped-"
_LINE_INTERVAL_S = 10.0


class Drops:
    """One process's share, by tier and reason. Any thread may add to it."""

    def __init__(self, folder: Folder, owner: int) -> None:
        self._folder = folder
        self._name = f"{_PREFIX}{owner}.json"
        self._index = index_inode(folder)
        self._noted = _read(folder, self._name)  # by the earlier owners, at first
        self._is_note_due = False
        self._totals: Counter[tuple[str, str]] = Counter()
        self._logged: Counter[tuple[str, str]] = Counter()
        self._next_line_at: dict[tuple[str, str], float] = {}
        self._own_counts: Counter[str] = Counter()
        self._lock = threading.RLock()

    def totals(self) -> dict[tuple[str, str], int]:
        with self._lock:
            return dict(self._totals)

    def add(self, tier: str, reason: str, pages: int) -> None:
        """For pages that no index counts."""
        if pages:
            with self._lock:
                self._totals[tier, reason] += pages
                self._noted[tier, reason] += pages
                self._is_note_due = True

    def collect(self, tier: str, table: _core.Table, is_last: bool = False) -> None:
        """Takes over an index's new counts if this process has a part in them."""
        own = table.numbers()["dropped_writes"]
        with self._lock:
            if own != self._own_counts[tier] or is_last:
                self._own_counts[tier] = 0 if is_last else own
                for reason, pages in table.take_unreported().items():
                    self._totals[tier, reason] += pages

    def collect_unsent(self, total: int) -> None:
        with self._lock:
            self.add("remote", "not_sent", total - self._totals["remote", "not_sent"])

    def report(self, is_last: bool = False) -> None:
        """Only one thread may call it. A line that must wait gets the pages of the wait too."""
        with self._lock:
            unlogged, now = self._totals - self._logged, time.monotonic()
            rows = [[*key, pages] for key, pages in self._noted.items() if self._is_note_due]
            self._is_note_due = False
        if rows:
            self._write_note(rows)
        for (tier, reason), pages in unlogged.items():
            if is_last or now >= self._next_line_at.get((tier, reason), 0.0):
                self._next_line_at[tier, reason] = now + _LINE_INTERVAL_S
                self._logged[tier, reason] += pages
                logger.log(
                    logging.INFO if reason in INTENDED else logging.WARNING,
                    "[CacheDrop] tier=%s reason=%s pages=%d - these pages were not written to "
                    "the %s tier",
                    *(tier, reason, pages, TITLES[tier]),
                )

    def _write_note(self, rows: list[list[object]]) -> None:
        note = {"version": _VERSION, "index": self._index, "dropped": rows}
        try:
            self._folder.write_json(self._name, note)
        except OSError:
            self._is_note_due = True


def noted(folder: Folder, tier: str) -> dict[str, int]:
    """What the host's processes have added for a tier since the RAM tier was made, by reason."""
    counts: Counter[str] = Counter()
    for name in folder.names():
        if name.startswith(_PREFIX) and name.endswith(".json"):
            counts.update({why: n for (of, why), n in _read(folder, name).items() if of == tier})
    return dict(counts)


def _read(folder: Folder, name: str) -> Counter[tuple[str, str]]:
    note = folder.read_json(name)
    if (note.get("version"), note.get("index")) == (_VERSION, index_inode(folder)):
        with contextlib.suppress(KeyError, TypeError, ValueError):
            return Counter({(tier, why): int(pages) for tier, why, pages in note["dropped"]})
    return Counter()
