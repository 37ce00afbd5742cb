"""An example of a remote backend: UCM_REMOTE_URL=sqlite:///folder/pages.db"""

import contextlib
import sqlite3
import time
from dataclasses import dataclass
from urllib.parse import quote, unquote

from ucm.store.remote.backends import Backend, Listed, Read, RemoteError, RemoteUrl, Usage, Written

SCHEMA = """CREATE TABLE IF NOT EXISTS pages (name PRIMARY KEY, used, size, data);
            CREATE TABLE IF NOT EXISTS note (id PRIMARY KEY, data)"""
EVICT = """DELETE FROM pages WHERE name IN (SELECT name FROM (SELECT name,
           sum(size) OVER (ORDER BY used DESC, name) AS total FROM pages) WHERE total > ?)"""


@dataclass(frozen=True)
class SqliteUrl(RemoteUrl):
    path: str
    example = "sqlite:///folder/pages.db"

    @classmethod
    def parse(cls, url):
        if url.netloc or url.query or not url.path.startswith("/"):
            raise ValueError(f"write it as {cls.example}")
        return cls(unquote(url.path))

    def open(self, memory, options):
        return SqliteBackend(self.path, memory, options)

    def __str__(self):
        return f"sqlite://{quote(self.path)}"


class SqliteBackend(Backend):
    def __init__(self, path, memory, options):
        self.path, self.memory, self.options = path, memory, options

    def run(self, statement, *values):
        """Several threads call at once, so each statement gets a connection of its own."""
        try:
            with contextlib.closing(sqlite3.connect(self.path, timeout=60)) as db, db:
                db.executescript("PRAGMA synchronous = OFF; PRAGMA secure_delete = ON")
                return db.execute(statement, values).fetchall()
        except sqlite3.Error as error:
            raise RemoteError(f"{self.path}: {error}") from None

    def connect(self, anchor, create):
        for statement in SCHEMA.split(";"):
            self.run(statement)
        return ""

    def has(self, groups):
        query = "SELECT 1 FROM pages WHERE name = ? AND used > ?"
        oldest = time.time() - self.options.ttl_s
        return [all(self.run(query, name, oldest) for name in group) for group in groups]

    def read(self, names, offsets, size):
        outcomes = []
        for name, offset in zip(names, offsets, strict=True):
            query = "UPDATE pages SET used = ? WHERE name = ? RETURNING data"
            rows = self.run(query, time.time(), name)
            if rows and len(rows[0][0]) == size:
                self.memory[offset : offset + size] = rows[0][0]
                outcomes.append(Read.DONE)
            else:
                outcomes.append(Read.SPOILED if rows else Read.MISSING)
        return outcomes

    def write(self, names, offsets, size):
        query, stored = "INSERT OR IGNORE INTO pages VALUES (?, ?, ?, ?) RETURNING 1", 0
        for name, at in zip(names, offsets, strict=True):
            stored += len(self.run(query, name, time.time(), size, self.memory[at : at + size]))
        self.run(EVICT, self.options.capacity_bytes)
        return Written(stored)

    def touch(self, names, size):
        query = "UPDATE pages SET used = ? WHERE name = ? RETURNING 1"
        return [bool(self.run(query, time.time(), name)) for name in names]

    def delete(self, names):
        for name in names:
            self.run("DELETE FROM pages WHERE name = ?", name)
        return 0

    def scan(self, cursor):
        query = "SELECT name, ? - used FROM pages WHERE name > ? ORDER BY name LIMIT 1000"
        listed = [Listed(*row) for row in self.run(query, time.time(), cursor or "")]
        return listed, listed[-1].name if listed else None

    def sizes(self, names):
        return [
            int(self.run("SELECT total(size) FROM pages WHERE name = ?", n)[0][0]) for n in names
        ]

    def load_note(self):
        return b"".join(data for (data,) in self.run("SELECT data FROM note"))

    def save_note(self, note):
        self.run("REPLACE INTO note VALUES (1, ?)", note)

    def usage(self):
        [(used_bytes, objects)] = self.run("SELECT total(size), count(*) FROM pages")
        return Usage(int(used_bytes), self.options.capacity_bytes, objects)
