"""The layout and the permissions of a shared folder.

FOLDER/ucm-remote-v1/clock             touched to read the file server's time
FOLDER/ucm-remote-v1/cleared           the note
FOLDER/ucm-remote-v1/records/NAME      a record
FOLDER/ucm-remote-v1/000..3ff/NAME.kv  an object

A file that is being written has .RANDOM.tmp after its name. That of a dead writer gets evicted.
"""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import stat
import threading
import zlib
from pathlib import Path

from ucm.store.remote.backends.base import RemoteError
from ucm.store.remote.names import page_of

SUBFOLDER = "ucm-remote-v1"
BUCKETS = 1024
READING = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_OURS = re.compile(r"[0-9a-f]{32,}-[0-9]+\.kv(\.([0-9a-f]{16}\.)?tmp)?")
_FSTAB = Path("/etc/fstab")


def bucket_of(name: str) -> int:
    """The parts of a page share a bucket, so that they age and leave together."""
    return zlib.crc32(page_of(name).encode()) % BUCKETS


class Share:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.root = f"{folder}/{SUBFOLDER}"
        self._clock = f"{self.root}/clock"
        self._folder_mode = 0o700

    def open(self, last_mount: str, create: bool) -> str:
        """Returns the mount point. The folder itself is never created: it may be unmounted."""
        try:
            info = os.stat(self.folder)
        except FileNotFoundError:
            raise RemoteError(f"{self.folder} does not exist: create it, or mount it") from None
        if not stat.S_ISDIR(info.st_mode):
            raise RemoteError(f"{self.folder} is not a folder")
        mount = self._require_mounted(last_mount)
        # Only a folder with setgid names a group on purpose, and others get nothing. There is no
        # sticky bit, because every host evicts what the others wrote.
        self._folder_mode = 0o2770 if info.st_mode & 0o2020 == 0o2020 else 0o700
        if create:
            with contextlib.suppress(FileExistsError):
                os.mkdir(self.root, self._folder_mode)
        if create or os.path.lexists(self.root):
            self.require_root()
        if create and any([self._narrow(self.root), self._excess(self._clock)]):
            threading.Thread(target=self._narrow_all, daemon=True).start()
        return mount

    def require_root(self) -> None:
        if not stat.S_ISDIR(os.lstat(self.root).st_mode):
            raise RemoteError(f"{self.root} is a link or a file: remove it")
        if not os.access(self.root, os.X_OK):
            raise RemoteError(
                f"user {os.getuid()} may not enter {self.root}: give {self.folder} mode 2770 and a "
                "group that all hosts are in, then remove that subfolder"
            )

    def path(self, name: str) -> str:
        """Takes an object's name, or the file name of one that is being written."""
        return f"{self.root}/{bucket_of(name):03x}/{name}{'' if '.' in name else '.kv'}"

    def stat(self, name: str) -> os.stat_result | None:
        """None unless it is a plain file."""
        with contextlib.suppress(OSError):
            info = os.lstat(self.path(name))
            return info if stat.S_ISREG(info.st_mode) else None
        return None

    def names(self, bucket: int) -> list[str]:
        """Those of ucm's own files, as `path` takes them. Follows no link."""
        try:
            fd = os.open(f"{self.root}/{bucket:03x}", READING | os.O_DIRECTORY)
        except (FileNotFoundError, NotADirectoryError):
            return []
        try:
            return [name.removesuffix(".kv") for name in os.listdir(fd) if _OURS.fullmatch(name)]
        finally:
            os.close(fd)

    def replace(self, path: str, data: memoryview) -> None:
        """No reader sees the file before it is whole."""
        temporary = f"{path}.{secrets.token_hex(8)}.tmp"
        how = (os.O_WRONLY | os.O_CREAT | os.O_EXCL, self._folder_mode & 0o666)
        try:
            fd = os.open(temporary, *how)
        except FileNotFoundError:
            with contextlib.suppress(FileExistsError):
                os.mkdir(os.path.dirname(path), self._folder_mode)
            fd = os.open(temporary, *how)
        try:
            try:
                while data:
                    data = data[os.write(fd, data) :]
            finally:
                os.close(fd)  # NFS reports a full disk here
            os.rename(temporary, path)
        except OSError:
            remove(temporary)
            raise

    def now_s(self) -> float:
        """The time by the clock that stamps the files, which need not be this host's."""
        fd = os.open(self._clock, READING | os.O_CREAT, self._folder_mode & 0o666)
        try:
            os.utime(fd)
            return os.fstat(fd).st_mtime
        finally:
            os.close(fd)

    def _excess(self, path: str, folder: int | None = None) -> int:
        """The permissions that it should not have."""
        with contextlib.suppress(OSError):
            return os.lstat(path, dir_fd=folder).st_mode & 0o077 & ~self._folder_mode
        return 0

    def _narrow(self, path: str, folder: int | None = None) -> bool:
        """Returns whether it had to. Only a file's owner can, and no link is followed."""
        if excess := self._excess(path, folder):
            with contextlib.suppress(OSError):
                fd = os.open(path, READING, dir_fd=folder)
                try:
                    os.chmod(fd, stat.S_IMODE(os.fstat(fd).st_mode) & ~excess)
                finally:
                    os.close(fd)
        return bool(excess)

    def _narrow_all(self) -> None:
        """The clock's turn comes at the end, so a walk that is cut short is made again."""
        for _, folders, files, fd in os.fwalk(self.root, topdown=False):
            for name in folders + files:
                self._narrow(name, fd)

    def _require_mounted(self, last_mount: str) -> str:
        """An empty mount point looks like a folder, and writing there would fill the local disk."""
        folder = self.folder.resolve()
        mount = next(path for path in (folder, *folder.parents) if os.path.ismount(path))
        for expected in map(Path, filter(None, (last_mount, *_listed_mounts()))):
            if folder.is_relative_to(expected) and not mount.is_relative_to(expected):
                raise RemoteError(f"nothing is mounted at {expected}: mount the share")
        return str(mount)


def remove(path: str) -> bool:
    """Hosts that sweep at once pick the same oldest files, so one already gone counts as freed."""
    try:
        os.unlink(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True


def _listed_mounts() -> list[str]:
    """Network shares in fstab: those whose source is `host:/path` or `//host/path`."""
    try:
        rows = [line.split() for line in _FSTAB.read_text(errors="replace").splitlines()]
    except OSError:
        return []
    return [
        row[1].replace("\\040", " ")
        for row in rows
        if len(row) > 2 and not row[0].startswith("#") and re.search(r":/|^//", row[0])
    ]
