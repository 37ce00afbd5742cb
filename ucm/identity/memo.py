"""Remembers the digests of file pieces, and shares out the work of computing them.

A *stamp* is the metadata of a file that shows whether its contents may have changed. The memo is a
folder with one small file for each stamp. Record `n` of such a file is for piece `n`:

    | xxh3-128 of the piece (16) | xxh3-64 of the memo file's name, n and that digest (8) |

A record that is torn, foreign or absent fails its check, and the piece is hashed again. Whoever
hashes a piece holds a lock on its record, which the kernel drops if the holder dies. Nothing here
raises: without a memo, each process just hashes everything.
"""

import contextlib
import fcntl
import os
import struct

import xxhash

from ucm.config import Settings
from ucm.identity.stamps import Stamp
from ucm.store import StoreError
from ucm.store.folders import Folder

FOLDER_NAME = "fingerprints-v1"  # The version covers the piece size and the hash, too.
PIECE_BYTES = 256 << 20
MAX_FILES = 2048
_DIGEST_BYTES = 16
_RECORD_BYTES = 24


class MemoFile:
    """The memo of one file. A context manager; leaving it drops every claim."""

    def __init__(self, folder: Folder | None, stamp: Stamp) -> None:
        self._name = xxhash.xxh3_128_hexdigest(" ".join(map(str, stamp)).encode())
        self._fd: int | None = None
        if folder is not None and stamp.is_dated:
            with contextlib.suppress(OSError):
                self._fd = folder.open(self._name, os.O_RDWR | os.O_CREAT)
                os.utime(self._fd)  # `prune` keeps what was used last.

    def __enter__(self) -> "MemoFile":
        return self

    def __exit__(self, *_: object) -> None:
        if self._fd is not None:
            # Closing is not enough: a forked child may share the open file and keep its locks.
            self._lock(fcntl.F_UNLCK, 0, 0)
            os.close(self._fd)

    def recall(self, piece: int) -> bytes | None:
        if self._fd is None:
            return None
        try:
            record = os.pread(self._fd, _RECORD_BYTES, piece * _RECORD_BYTES)
        except OSError:
            return None
        digest = record[:_DIGEST_BYTES]
        return digest if record == self._record(piece, digest) else None

    def claim(self, piece: int) -> bool:
        """False while someone else is hashing the piece."""
        return self._lock(fcntl.F_WRLCK, piece * _RECORD_BYTES, _RECORD_BYTES)

    def remember(self, piece: int, digest: bytes) -> None:
        """Stores the digest and gives up the claim."""
        if self._fd is not None:
            with contextlib.suppress(OSError):
                os.pwrite(self._fd, self._record(piece, digest), piece * _RECORD_BYTES)
        self._lock(fcntl.F_UNLCK, piece * _RECORD_BYTES, _RECORD_BYTES)

    def _record(self, piece: int, digest: bytes) -> bytes:
        return digest + xxhash.xxh3_64_digest(f"{self._name} {piece} ".encode() + digest)

    def _lock(self, kind: int, start: int, length: int) -> bool:
        if self._fd is None:
            return True
        try:
            request = struct.pack("hhqqi4x", kind, os.SEEK_SET, start, length, 0)
            fcntl.fcntl(self._fd, fcntl.F_OFD_SETLK, request)
        except (BlockingIOError, PermissionError):
            return False
        except OSError:
            pass  # On a file system without locks, several ranks may hash the same piece.
        return True


def prune(folder: Folder) -> None:
    """Forgets the files used longest ago. Harmless beside others who read or prune."""
    with contextlib.suppress(OSError):
        names = folder.names()
        if len(names) > MAX_FILES:
            names.sort(key=lambda name: os.stat(name, dir_fd=folder.fd).st_mtime_ns)
            folder.remove(*names[:-MAX_FILES])


def memo_folder(settings: Settings) -> Folder | None:
    """The memo's folder: on the SSD, to outlast a reboot, or else in RAM.

    None if neither is writable. The store reports the cause when it opens the same folders.
    """
    disks = settings.disk_path if settings.disk_size else ()
    for base in (*disks, settings.host_path):
        try:
            with Folder.root(base) as root:
                folder = root.child(FOLDER_NAME)
        except (OSError, StoreError):
            continue
        if os.access(".", os.W_OK, dir_fd=folder.fd):
            return folder
    return None
