"""The journal of deletions: whose pages have been deleted, and when.

The RAM tier, each SSD folder and the remote hold a copy, and copies merge in any order. A tier
applies an entry once, by erasing every page that it then holds of that owner. So no clock decides
about a local page. An object in the remote carries a birth, which `Journal.birth` explains.

A tier cannot spare the pages that it stored before it heard of an entry, however old the entry
seems. Its time may come from a slow clock. It also joins the tenant's salt, on which all hosts must
agree, so no request would find those pages again.
"""

from __future__ import annotations

import bisect
import contextlib
import os
import threading
from functools import cached_property
from typing import IO, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from ucm.logger import init_logger
from ucm.store import _core
from ucm.store.folders import Folder, locked

logger = init_logger(__name__)

NAME = "deletions-v1"  # of the file, and of the remote's records
ANY = (1 << 64) - 1  # in place of a namespace's tag or of a tenant
MAX_ENTRIES = 1 << 17  # Beyond it, the older half becomes one deletion of everything.
SHARDS = 16  # so that one new entry moves only a sixteenth of the journal between hosts

_TAG, _TENANT, _AT, _APPLIED = range(4)
_CHECKSUM_BYTES = 8
_BACKDATING_US = 86400 * 10**6
# An entry for the remote alone has this added to its tag, so that no local page matches it.
_REMOTE_ONLY = 1 << 32
_ANY_IN_REMOTE = 2 * _REMOTE_ONLY

Rows = NDArray[np.uint64]
Owners = list[tuple[int | None, int | None]]  # tags and tenants


def now_us() -> int:
    return int(_core.now() * 1e6)


class Entries:
    """A journal's content, which never changes. It has one row for each owner, sorted by tenant.

    A row has a tag, a tenant, the time of the latest deletion, and the time at which this copy's
    tier applied it, or 0. Times are microseconds since 1970.
    """

    def __init__(self, rows: Rows | None = None) -> None:
        self.rows = np.zeros((0, 4), np.uint64) if rows is None else rows

    def __len__(self) -> int:
        return len(self.rows)

    def with_deletion(
        self, tag: int | None, tenant: int | None, is_remote: bool = False
    ) -> Entries:
        """The new entry is later than all others, whatever this host's clock says."""
        at_us = max(now_us(), int(self.rows[:, _AT].max(initial=0)) + 1)
        if is_remote:
            tag = _ANY_IN_REMOTE if tag is None else tag + _REMOTE_ONLY
        row = [_or_any(tag), _or_any(tenant), at_us, 0]
        return self.merged(Entries(np.array([row], np.uint64)))

    def merged(self, *others: Entries) -> Entries:
        """An entry counts as applied if it does so in any of them."""
        rows = np.concatenate([self.rows, *(other.rows for other in others)])
        rows = rows[np.lexsort([rows[:, column] for column in (_APPLIED, _AT, _TAG, _TENANT)])]
        rows = _without_covered(_last_of_each(rows, [_TAG, _TENANT, _AT]))
        rows = _last_of_each(rows, [_TAG, _TENANT])
        if len(rows) <= MAX_ENTRIES:
            return Entries(rows)
        horizon_us = np.sort(rows[:, _AT])[-MAX_ENTRIES // 2 - 1]
        return Entries(rows).merged(Entries(np.array([[ANY, ANY, horizon_us, 0]], np.uint64)))

    def applied_at(self, time_us: int) -> Entries:
        """The same entries, all applied at that time. With 0, they are all pending."""
        rows = self.rows.copy()
        rows[:, _APPLIED] = time_us
        return Entries(rows)

    @cached_property
    def pending(self) -> Entries:
        return Entries(self.rows[self.rows[:, _APPLIED] == 0])

    def missing_from(self, other: Entries) -> Entries:
        return self.applied_at(0).merged(other.applied_at(1)).pending

    @cached_property
    def remote_only(self) -> Entries:
        tags = self.rows[:, _TAG]
        return Entries(self.rows[(tags >= _REMOTE_ONLY) & (tags != ANY)])

    def owners(self) -> Owners:
        return [
            (None if tag >= _ANY_IN_REMOTE else tag % _REMOTE_ONLY, None if who == ANY else who)
            for tag, who in self.rows[:, [_TAG, _TENANT]].tolist()
        ]

    def selections(self) -> Rows:
        """As an eraser takes them."""
        chosen = self.rows[:, :3].copy()
        chosen[:, 2] = ANY
        return chosen

    def latest(self, tag: int, tenant: int, in_remote: bool = False) -> tuple[int, int]:
        """When this owner's pages were last deleted, or -1, and by when that was applied.

        Without `in_remote`, only the deletions of this one tenant from every tier count.
        """
        at_us, applied_us, column = -1, 0, self._tenants
        tags = (tag, ANY, tag + _REMOTE_ONLY, _ANY_IN_REMOTE) if in_remote else (tag, ANY)
        for each in (tenant, ANY) if in_remote else (tenant,):
            index = bisect.bisect_left(column, each)
            while index < len(column) and column[index] == each:
                row = self.rows[index].tolist()
                if row[_TAG] in tags:
                    at_us, applied_us = max(at_us, row[_AT]), max(applied_us, row[_APPLIED] or ANY)
                index += 1
        return at_us, applied_us

    @cached_property
    def _tenants(self) -> memoryview:
        return np.ascontiguousarray(self.rows[:, _TENANT]).data

    def shard(self, number: int) -> bytes:
        """What the remote stores of some of the tenants."""
        return self.rows[self.rows[:, _TENANT] % SHARDS == number, :_APPLIED].tobytes()

    @classmethod
    def of_shard(cls, data: bytes) -> Self:
        rows = np.frombuffer(data, np.uint64, len(data) // 24 * 3).reshape(-1, 3)
        return cls(np.pad(rows, ((0, 0), (0, 1))))

    @cached_property
    def digests(self) -> list[str]:
        """One for each shard. Copies with the same entries have the same digests."""
        return [xxhash.xxh3_64_hexdigest(self.shard(number)) for number in range(SHARDS)]


def _or_any(number: int | None) -> int:
    return ANY if number is None else number


def _last_of_each(rows: Rows, columns: list[int]) -> Rows:
    is_last = np.ones(len(rows), np.bool_)
    is_last[:-1] = (rows[:-1, columns] != rows[1:, columns]).any(axis=1)
    return rows[is_last]


def _without_covered(rows: Rows) -> Rows:
    """Drops what the latest deletion of everything, which sorts last, makes needless."""
    if not len(rows) or (rows[-1, [_TAG, _TENANT]] != ANY).any():
        return rows
    is_covered = rows[:, _AT] <= rows[-1, _AT]
    is_covered[-1] = False
    covered, kept = rows[is_covered], rows[~is_covered]
    # One that only stands for old entries has the time of the last of them. A tier that has applied
    # those keeps its pages. One that has been away for so long that it lacks them loses all.
    if not kept[-1, _APPLIED] and rows[-1, _AT] in covered[:, _AT] and covered[:, _APPLIED].all():
        kept[-1, _APPLIED] = covered[:, _APPLIED].max()
    return kept


class Journal:
    """The copy in one folder. Any thread of any process may use it, and always sees the latest."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._entries = Entries()
        self._file: IO[bytes] | None = None  # kept open, so that no later one gets its inode
        self._inode = -1
        self._reading = threading.Lock()

    @property
    def entries(self) -> Entries:
        with contextlib.suppress(FileNotFoundError):
            if os.stat(NAME, dir_fd=self.folder.fd).st_ino != self._inode:
                self._read()
        return self._entries

    def merge(self, *others: Entries) -> None:
        """When this returns, the entries outlast a power cut. Raises OSError."""
        if not any(others):
            return
        with locked(self.folder, f"{NAME}.lock"):
            known = self.entries
            data = known.merged(*others).rows.tobytes()
            if data == known.rows.tobytes():
                return
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
            with open(self.folder.open(f"{NAME}.new", flags), "wb") as file:
                file.write(data + xxhash.xxh3_64_digest(data))
                file.flush()
                os.fsync(file)
            self.folder.rename(f"{NAME}.new", NAME)
            os.fsync(self.folder.fd)

    def cleared_until(self, tag: int | None, tenant: int | None) -> int:
        """The owner's objects whose birth is at most this have been deleted. It is -1 if none."""
        return self.entries.latest(_or_any(tag), _or_any(tenant), in_remote=True)[0]

    def birth(self, tag: int | None, tenant: int | None, asked_at: float) -> int | None:
        """The birth of an object that is uploaded for a request. None if it must not be.

        It lies just after the deletions that this host has applied, and otherwise a day back. So a
        deletion that this host has yet to hear of covers the object, even if their clocks differ.
        An `asked_at` of 0 stands for a page whose age is not known.
        """
        at_us, applied_us = self.entries.latest(_or_any(tag), _or_any(tenant), in_remote=True)
        if asked_at * 1e6 < applied_us:
            return None
        return max(at_us + 1, int((asked_at or _core.now()) * 1e6) - _BACKDATING_US)

    def assumed_asked_at(self, tag: int | None, tenant: int | None) -> float:
        """For a page of unknown age, on a host whose tiers have applied every entry.

        Such a page is younger than the deletions, which erased the others. It counts as a day old,
        which leaves time for any other SSD of the host. A clear of the remote alone erased no
        local page, so after one its age stays unknown.
        """
        at_us, _ = self.entries.remote_only.latest(_or_any(tag), _or_any(tenant), in_remote=True)
        return _core.now() - _BACKDATING_US / 1e6 if at_us < 0 else 0.0

    def _read(self) -> None:
        with self._reading:
            file = open(self.folder.open(NAME, os.O_RDONLY), "rb")  # noqa: SIM115
            self.close()
            self._file, content = file, file.read()
            data = memoryview(content)[:-_CHECKSUM_BYTES]
            if xxhash.xxh3_64_digest(data) == content[-_CHECKSUM_BYTES:]:
                self._entries = Entries(np.frombuffer(data, np.uint64).reshape(-1, 4))
            else:
                logger.warning_once(
                    "The journal of deletions in %s is damaged, and is restored from other copies",
                    self.folder.path,
                )
            self._inode = os.fstat(file.fileno()).st_ino

    def close(self) -> None:
        if self._file:
            self._file.close()

    __del__ = close
