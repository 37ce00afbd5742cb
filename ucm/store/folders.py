"""The private folders that hold a store's files, and the small JSON notes kept in them."""

from __future__ import annotations

import contextlib
import json
import os
import re
import secrets
import stat
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

from ucm.logger import init_logger
from ucm.store import _core
from ucm.store.options import StoreError

logger = init_logger(__name__)

FORMAT_VERSION = 2  # of the RAM tier's folder, which holds the indexes
PAGE_VERSION = 1  # of keys, pages, namespace notes and the SSD tier's folders
INDEX, PAGES = "index", "pages"  # the RAM tier's files
NEW_INDEX, NEW_PAGES = "index.new", "pages.new"
LEDGER_PREFIX = "remote-"  # of the files in which the remote tier keeps its notes
NOTE_NAME = "folder"
NOTE_BYTES = 4096
_NOTE_MAGIC = "ucm-store"
_OCTAL = re.compile(r"\\([0-7]{3})")
_GUARD_BYTE = 0
_LOCK_TIMEOUT_S = 3600.0  # Reserving or resizing a RAM tier takes about a second a GiB.
_LOCK_PATIENCE_S = 30.0

NETWORK_FILE_SYSTEMS = frozenset(
    {
        *("nfs", "nfs4", "cifs", "smb3", "smbfs", "lustre", "gpfs", "ceph", "beegfs", "afs"),
        *("glusterfs", "wekafs", "panfs", "pvfs2", "ocfs2", "gfs2", "9p"),
        *("fuse.glusterfs", "fuse.ceph", "fuse.ceph-fuse", "fuse.sshfs", "fuse.s3fs"),
        *("fuse.gcsfuse", "fuse.juicefs", "fuse.rclone", "fuse.mountpoint-s3", "fuse.hf3fs"),
    }
)


class Mount(NamedTuple):
    root: Path  # what of its file system is mounted
    point: Path
    kind: str
    options: list[str]


def mounts(process: Path = Path("/proc/self")) -> Iterator[Mount]:
    with contextlib.suppress(OSError):
        for line in (process / "mountinfo").read_text(errors="surrogateescape").splitlines():
            mount, _, source = (half.split() for half in line.partition(" - "))
            if len(mount) >= 5 and len(source) >= 2:
                root, point = (_OCTAL.sub(lambda m: chr(int(m[1], 8)), each) for each in mount[3:5])
                yield Mount(Path(root), Path(point), source[0], source[-1].split(","))


def file_system_type(path: Path) -> str:
    """The type of the mount that holds `path`, or would once it exists; "" if unknown."""
    target = Path(os.path.realpath(path))
    kinds = {mount.point: mount.kind for mount in mounts()}  # A later mount hides an earlier one.
    return next((kinds[place] for place in (target, *target.parents) if place in kinds), "")


def usable_bytes(status: os.statvfs_result, cap_bytes: int | None = None) -> int:
    """The free space, less 15% of the root file system: Kubernetes evicts pods when it has less.

    That file system is known by its size, since a container sees it as an overlay and as volumes.
    A tier whose cap is at most 1% of it is exempt, so that a demo works on a nearly full laptop.
    """
    if cap_bytes is not None and cap_bytes * 100 <= status.f_blocks * status.f_frsize:
        return status.f_bavail * status.f_frsize
    root = os.statvfs("/")
    is_root = status.f_blocks * status.f_frsize == root.f_blocks * root.f_frsize
    return (
        max(status.f_bavail - (status.f_blocks * 15 // 100 if is_root else 0), 0) * status.f_frsize
    )


def tag_as_cache(base: Path) -> None:
    """Tells backup programs to leave this user's subfolder of `base` out."""
    with contextlib.suppress(OSError), Folder.root(base) as root:
        if not root.has("CACHEDIR.TAG"):
            with open(root.open("CACHEDIR.TAG", os.O_WRONLY | os.O_CREAT), "wb") as tag:
                tag.write(b"Signature: 8a477f597d28d172789f06886806bc55\n")


def private_root(base: Path) -> Path:
    """This user's subfolder of `base`. Each format version has a folder inside it."""
    return base / f"ucm-{os.geteuid()}"


class Folder:
    """An open folder that only this user can enter.

    Files are reached through `fd`, so renaming a parent in a world-writable volume cannot redirect
    them after the ownership check.
    """

    def __init__(self, path: Path, fd: int) -> None:
        self.path = path
        self.fd = fd
        self.version = FORMAT_VERSION

    @classmethod
    def root(cls, base: Path, *, create: bool = True) -> Self:
        """Opens the private subfolder of `base`. Raises FileNotFoundError only without `create`."""
        if create:
            base.mkdir(parents=True, exist_ok=True)
        with cls(base, os.open(base, os.O_PATH | os.O_DIRECTORY)) as parent:
            return parent.child(private_root(base).name, create=create)

    @classmethod
    def current(cls, base: Path, *, create: bool = True, version: int = FORMAT_VERSION) -> Self:
        """Opens a format's folder under `base`. One that a newer format took is skipped."""
        with cls.root(base, create=create) as root:
            for suffix in ("", *(f"-{n}" for n in range(1, 9))):
                folder = root.child(f"v{version}{suffix}", create=create)
                folder.version = version
                if folder.read_note().get("version", version) == version:
                    return folder
                folder.close()
        raise StoreError(f"{root.path} holds only stores in newer formats; choose another folder")

    def child(self, name: str, *, create: bool = True) -> Self:
        path = self.path / name
        if create:
            with contextlib.suppress(FileExistsError):
                os.mkdir(name, 0o700, dir_fd=self.fd)
        status = os.stat(name, dir_fd=self.fd, follow_symlinks=False)
        if not stat.S_ISDIR(status.st_mode):
            what = "a link" if stat.S_ISLNK(status.st_mode) else "not a folder"
            raise StoreError(f"{path} is {what}; remove it or choose another cache folder")
        _require_own(path, status)
        flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
        folder = type(self)(path, os.open(name, flags, dir_fd=self.fd))
        status = os.fstat(folder.fd)
        _require_own(path, status)
        if status.st_mode & 0o077:  # Kubernetes' fsGroup opens a volume up at every mount
            os.fchmod(folder.fd, 0o700)
        return folder

    def open(self, name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NOFOLLOW, 0o600, dir_fd=self.fd)

    def names(self) -> list[str]:
        return os.listdir(self.fd)

    def has(self, name: str) -> bool:
        return os.access(name, os.F_OK, dir_fd=self.fd)

    def remove(self, *names: str) -> None:
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name, dir_fd=self.fd)

    def rename(self, old: str, new: str, into: Folder | None = None) -> None:
        os.rename(old, new, src_dir_fd=self.fd, dst_dir_fd=(into or self).fd)

    def free_bytes(self) -> int:
        status = os.fstatvfs(self.fd)
        return status.f_bavail * status.f_frsize

    def read_json(self, name: str) -> dict[str, Any]:
        """A small JSON object; empty if the file is missing or damaged."""
        try:
            with open(self.open(name, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                value = json.loads(file.read(1 << 20))
        except (OSError, ValueError, TypeError, RecursionError):
            return {}
        return value if isinstance(value, dict) else {}

    def write_json(self, name: str, value: dict[str, Any]) -> None:
        """Replaces the file whole. Only one process may write to each name."""
        draft = f"{name}.new"
        with open(self.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), "w") as file:
            json.dump(value, file)
        self.rename(draft, name)

    def read_note(self) -> dict[str, Any]:
        """What the store remembers about this folder."""
        note = self.read_json(NOTE_NAME)
        valid = note.get("magic") == _NOTE_MAGIC and type(note.get("version")) is int
        return note if valid and note["version"] >= self.version else {}

    def write_note(self, **fields: Any) -> None:
        """Updates the note in place, because it carries locks and must survive a full disk."""
        header = {"magic": _NOTE_MAGIC, "version": self.version}
        text = json.dumps(header | self.read_note() | fields)
        fd = self.open(NOTE_NAME, os.O_WRONLY | os.O_CREAT)
        try:
            os.pwrite(fd, text.ljust(NOTE_BYTES).encode(), 0)
            os.ftruncate(fd, NOTE_BYTES)
        finally:
            os.close(fd)

    def close(self) -> None:
        if self.fd >= 0:
            fd, self.fd = self.fd, -1
            os.close(fd)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()


def index_inode(folder: Folder) -> int | None:
    """It tells a RAM tier from the next one in the same folder."""
    try:
        return os.stat(INDEX, dir_fd=folder.fd).st_ino
    except OSError:
        return None


@contextlib.contextmanager
def locked(folder: Folder, name: str = "guard") -> Iterator[None]:
    """Keeps other processes out while a tier is made, resized or removed."""
    lock = _core.LockFile(folder.fd, name, True)
    deadline = time.monotonic() + _LOCK_TIMEOUT_S
    try:
        while not lock.try_lock(_GUARD_BYTE, False):
            if time.monotonic() > deadline:
                raise StoreError(
                    f"another process has kept {folder.path} locked for {_LOCK_TIMEOUT_S:.0f} s; "
                    "end it if it is stopped or stuck"
                )
            if time.monotonic() > deadline - _LOCK_TIMEOUT_S + _LOCK_PATIENCE_S:
                logger.info_once("Waiting for another process to finish opening %s", folder.path)
            time.sleep(0.005)
        yield
    finally:
        lock.close()


def _require_own(path: Path, status: os.stat_result) -> None:
    if status.st_uid != os.geteuid():
        raise StoreError(
            f"{path} belongs to user {status.st_uid}, not to this user ({os.geteuid()}); "
            "remove it or choose another cache folder"
        )


def note_number(note: dict[str, Any], field: str) -> int | None:
    value = note.get(field)
    return value if type(value) is int and 0 <= value < 1 << 62 else None


def host_key(folders: Iterable[Folder]) -> str:
    """The random text that a host has made for itself, or "" if these folders have none."""
    keys = (str(folder.read_note().get("host_key")) for folder in folders)
    return next((key for key in keys if re.fullmatch("[0-9a-f]{64}", key)), "")


def share_host_key(host_folder: Folder, disk_folders: list[Folder]) -> None:
    """Gives the key to each folder that has none. The SSD's copy outlasts a reboot."""
    key = host_key(disk_folders) or secrets.token_hex(32)
    for folder in (host_folder, *disk_folders):
        with locked(folder):
            if not (known := host_key([folder])):
                folder.write_note(host_key=key)
            key = known or key


def remembered_host_size(path: Path) -> int | None:
    """The cap that the host tier under `path` was made with."""
    size = _remembered([path], "host_size", FORMAT_VERSION)
    return size or _remembered([path], "host_size", PAGE_VERSION)


def has_host_tier(path: Path) -> bool:
    """Whether a RAM tier of any format is holding its memory. Its note outlives it."""
    with contextlib.suppress(OSError):
        return any(private_root(path).glob(f"v*/{PAGES}"))
    return False


def remembered_disk_size(paths: Iterable[Path]) -> int | None:
    """The cap that the SSD tier in `paths` was last opened with."""
    return _remembered(paths, "disk_size", PAGE_VERSION)


def resized_disk_size(paths: Iterable[Path]) -> int | None:
    """The cap that `ucm resize` set, unless a server has since started with one of its own."""
    return _remembered(paths, "resized_to", PAGE_VERSION)


def _remembered(paths: Iterable[Path], field: str, version: int) -> int | None:
    sizes = []
    for path in paths:
        with (
            contextlib.suppress(OSError, StoreError),
            Folder.current(path, create=False, version=version) as folder,
        ):
            sizes.append(note_number(folder.read_note(), field) or 0)
    return max(sizes, default=0) or None
