"""What the processes of one host know about one remote: dated marks on pages, and unsent uploads.

It is an SQLite file in the RAM tier's folder, so it outlives a process and not the pages. It holds
page ids and no content. It only saves work: if it fails, every mark counts as absent.
"""

from __future__ import annotations

import contextlib
import enum
import hashlib
import json
import os
import secrets
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence

from ucm.logger import init_logger
from ucm.store import _core
from ucm.store.folders import LEDGER_PREFIX, Folder

logger = init_logger(__name__)

_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = OFF;
PRAGMA wal_autocheckpoint = 100;
PRAGMA journal_size_limit = 500000;
CREATE TABLE IF NOT EXISTS marks (kind, id, at, PRIMARY KEY (kind, id)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS unsent (row INTEGER PRIMARY KEY AUTOINCREMENT, owner, batch);
"""
_SHORT_LIFE_S = 600


class Mark(enum.IntEnum):
    """Each is the last `now()` at which something was so."""

    ALLOWED = 0  # the page was computed or found in the remote, so no earlier clear forbids it
    SEEN = 1  # it was queued, read or refreshed
    HIT = 2  # it was read, or refreshed because of a hit
    TAKEN = 3  # a rank began to upload it for all
    ABSENT = 4  # a rank tried to read it for all, and the remote lacked it
    SWEPT = 5  # of no page: a rank began to erase what has expired


class Ledger:
    """Each statement takes all its ids at once, since every row would cost a wait for the GIL."""

    def __init__(self, folder: Folder, remote: str, max_pages: int) -> None:
        self._max_pages = max_pages
        self._lock = threading.Lock()
        self._owner = secrets.randbits(31)
        self._owners: _core.LockFile | None = None
        self._db = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        self._db.executescript(_SCHEMA)
        name = f"{LEDGER_PREFIX}{hashlib.sha256(remote.encode()).hexdigest()[:16]}"
        with self._tolerant(), contextlib.closing(_core.LockFile(folder.fd, name, True)) as turn:
            self._owners = _core.LockFile(folder.fd, name, False)
            self._owners.try_lock(self._owner + 1, False)
            deadline = time.monotonic() + 1
            while not turn.try_lock(0, False) and time.monotonic() < deadline:
                time.sleep(0.002)  # SQLite does not wait for another process that is creating it
            with contextlib.suppress(FileExistsError):
                os.close(folder.open(f"{name}.db", os.O_CREAT | os.O_EXCL))  # for its mode
            path = f"/proc/self/fd/{folder.fd}/{name}.db"
            shared = sqlite3.connect(path, 1.0, isolation_level=None, check_same_thread=False)
            shared.executescript(_SCHEMA)
            self._db.close()
            self._db = shared

    def stamp(self, ids: Sequence[str], *marks: Mark, at: float | None = None) -> None:
        if ids:
            with self._tolerant():
                self._stamp(ids, marks, at or _core.now())

    def marked(self, ids: Sequence[str], mark: Mark, since: float) -> set[str]:
        with self._tolerant():
            return self._marked(ids, mark, since)
        return set()

    def claim(self, ids: Sequence[str], mark: Mark, since: float) -> list[str]:
        """Marks and returns the ids that no process has marked since that time."""
        with self._tolerant(), self._transaction():
            marked = self._marked(ids, mark, since)
            ours = [each for each in ids if each not in marked]
            self._stamp(ours, [mark], _core.now())
            return ours
        return list(ids)

    def add_unsent(self, batch: str) -> int:
        with self._tolerant():
            insert = "INSERT INTO unsent (owner, batch) VALUES (?, ?)"
            return self._db.execute(insert, (self._owner, batch)).lastrowid or 0
        return 0

    def remove_unsent(self, rows: Sequence[int]) -> None:
        if rows:
            with self._tolerant():
                delete = "DELETE FROM unsent WHERE row IN (SELECT value FROM json_each(?))"
                self._db.execute(delete, (json.dumps(rows),))

    def adopt_unsent(self) -> list[tuple[int, str]]:
        """Takes over the batches of the processes that have ended, oldest first."""
        with self._tolerant(), self._transaction():
            owners = self._db.execute("SELECT DISTINCT owner FROM unsent").fetchall()
            gone = json.dumps([owner for (owner,) in owners if not self._is_alive(owner)])
            theirs = "owner IN (SELECT value FROM json_each(?))"
            select = f"SELECT row, batch FROM unsent WHERE {theirs} ORDER BY row"
            batches = self._db.execute(select, (gone,)).fetchall()
            self._db.execute(f"UPDATE unsent SET owner = ? WHERE {theirs}", (self._owner, gone))
            return batches
        return []

    def prune(self) -> None:
        with self._tolerant():
            short = "DELETE FROM marks WHERE kind BETWEEN ? AND ? AND at < ?"
            self._db.execute(short, (Mark.SEEN, Mark.ABSENT, _core.now() - _SHORT_LIFE_S))
            self._db.execute(
                "DELETE FROM marks WHERE kind = ?1 AND at <= "
                "(SELECT at FROM marks WHERE kind = ?1 ORDER BY at DESC LIMIT 1 OFFSET ?2)",
                (Mark.ALLOWED, self._max_pages),
            )

    def close(self) -> None:
        with self._lock:
            self._db.close()
            if self._owners:
                self._owners.close()

    def _is_alive(self, owner: int) -> bool:
        return owner == self._owner or bool(self._owners and self._owners.held_by_others(owner + 1))

    def _stamp(self, ids: Sequence[str], marks: Sequence[Mark], at: float) -> None:
        self._db.execute(
            "INSERT INTO marks SELECT k.value, i.value, ? FROM json_each(?) k, json_each(?) i "
            "WHERE true ON CONFLICT (kind, id) DO UPDATE SET at = max(at, excluded.at)",
            (at, json.dumps(marks), json.dumps(ids)),
        )

    def _marked(self, ids: Sequence[str], mark: Mark, since: float) -> set[str]:
        (found,) = self._db.execute(
            "SELECT group_concat(id) FROM marks "
            "WHERE kind = ? AND id IN (SELECT value FROM json_each(?)) AND at > ?",
            (mark, json.dumps(ids), since),
        ).fetchone()
        return set(found.split(",")) if found else set()

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        self._db.execute("BEGIN IMMEDIATE")
        with self._db:
            yield

    @contextlib.contextmanager
    def _tolerant(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except sqlite3.ProgrammingError:  # a thread that outlived `close`
                pass
            except (sqlite3.Error, OSError) as error:
                logger.warning_limit(
                    "The remote tier cannot keep its notes in UCM_HOST_PATH (%s), so ranks may "
                    "repeat each other's requests",
                    error,
                )
