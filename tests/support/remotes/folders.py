"""Remotes without a server. Stopping one takes its folder away."""

import contextlib
import os
import sqlite3
import sys
import tempfile
import time
import tomllib
import zlib
from pathlib import Path

from tests.support.remotes.base import Remote

EXAMPLE = Path(__file__).parents[3] / "examples" / "sqlite_backend"


class SharedFolder(Remote):
    """A local folder in the place of a share."""

    def prepare(self):
        parent = tempfile.TemporaryDirectory(prefix="ucm-share-", ignore_cleanup_errors=True)
        self.parent = Path(self.cleanup.enter_context(parent))
        self.path = self.parent / "share"
        self.url = self.path.as_uri()

    def start(self):
        self.path.mkdir()

    def stop(self):
        self.path.rename(tempfile.mkdtemp(dir=self.parent))

    def files(self):
        return {path.stem: path for path in self.path.glob("ucm-remote-v1/*/*.kv")}

    def names(self):
        return set(self.files())

    def get(self, name):
        return self._file(name).read_bytes()

    def set(self, name, value):
        self._file(name).parent.mkdir(parents=True, exist_ok=True)
        self._file(name).write_bytes(value)

    def _file(self, name):
        bucket = zlib.crc32(name.partition("-")[0].encode()) % 1024
        return self.path / f"ucm-remote-v1/{bucket:03x}/{name}.kv"

    def lose(self, names):
        for path in map(self.files().get, names):
            path.unlink()

    def age(self, seconds):
        for path in self.files().values():
            with contextlib.suppress(FileNotFoundError):  # It has just expired.
                os.utime(path, (path.stat().st_mtime - seconds,) * 2)


class ExampleDatabase(SharedFolder):
    """The example backend, which is found through the entry point in its pyproject.toml."""

    def prepare(self):
        super().prepare()
        self.url = f"sqlite://{self.path}/pages.db"
        points = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"]
        [(group, entries)] = points.items()
        lines = [f"[{group}]", *(f"{name} = {value}" for name, value in entries.items())]
        installed = self.parent / "ucm_sqlite-1.0.dist-info"
        installed.mkdir()
        (installed / "METADATA").write_text("Name: ucm-sqlite\nVersion: 1.0\n")
        (installed / "entry_points.txt").write_text("\n".join(lines))
        self.import_paths = [str(self.parent), str(EXAMPLE)]
        for path in self.import_paths:
            sys.path.append(path)
            self.cleanup.callback(sys.path.remove, path)

    def names(self):
        if not self._run("SELECT 1 FROM sqlite_master WHERE name = 'pages'"):
            return set()
        return {name for (name,) in self._run("SELECT name FROM pages")}

    def get(self, name):
        return self._run("SELECT data FROM pages WHERE name = ?", name)[0][0]

    def set(self, name, value):
        self._run("REPLACE INTO pages VALUES (?, ?, ?, ?)", name, time.time(), len(value), value)

    def lose(self, names):
        for name in names:
            self._run("DELETE FROM pages WHERE name = ?", name)

    def age(self, seconds):
        self._run("UPDATE pages SET used = used - ?", seconds)

    def _run(self, statement, *values):
        with contextlib.closing(sqlite3.connect(self.path / "pages.db", timeout=60)) as db, db:
            db.execute("PRAGMA synchronous = OFF")
            return db.execute(statement, values).fetchall()
