"""The `file://` backend: each object is a file in a folder that hosts share. It takes no locks."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import secrets
import stat
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar
from urllib.parse import SplitResult, unquote

from ucm.store.remote.backends.base import (
    Backend,
    BackendOptions,
    Listed,
    Read,
    RemoteError,
    RemoteUrl,
    Usage,
    Written,
    map_to_the_end,
)
from ucm.store.remote.backends.file.share import BUCKETS, Share
from ucm.store.remote.backends.file.sweeper import SWEEPS_PER_FILL, Sweeper, remove
from ucm.store.remote.names import with_released
from ucm.store.tiers import is_retryable

_T = TypeVar("_T")
_FULL = (errno.ENOSPC, errno.EDQUOT)
_REFUSED = (*_FULL, errno.EROFS, errno.EACCES, errno.EPERM, errno.EFBIG)
_GONE = (errno.ENOENT, errno.ESTALE)
_NOT_A_FILE = (errno.ELOOP, errno.ENXIO)
_CLAIM_WAIT_S = 0.2
_SCAN_BUCKETS = 16
_MAX_NOTE_BYTES = 1 << 20
_RESTAMP_AFTER_S = 60


@dataclass(frozen=True)
class FileUrl(RemoteUrl):
    folder: Path

    example = "file:///shared/folder"

    @classmethod
    def parse(cls, url: SplitResult) -> Self:
        path = unquote(url.path)
        if url.netloc not in ("", "localhost") or not path.startswith("/") or "\0" in path:
            raise ValueError(f"give the mounted folder after three slashes, as in {cls.example}")
        if url.query or url.fragment:
            raise ValueError(
                "file:// takes no options; write ? as %3F and # as %23 in a folder's name"
            )
        return cls(Path(path))

    def open(self, memory: memoryview, options: BackendOptions) -> FileBackend:
        return FileBackend(self, memory, options.capacity_bytes, options.io_threads, options.ttl_s)

    def max_write_bytes(self, capacity_bytes: int) -> int:
        return capacity_bytes // SWEEPS_PER_FILL

    def __str__(self) -> str:
        return self.folder.as_uri()


class FileBackend(Backend):
    """A file's modification time is its last use. It also finds the files that 0.1.0 wrote."""

    def __init__(
        self,
        url: FileUrl,
        memory: memoryview,
        capacity_bytes: int,
        threads: int,
        ttl_s: float = math.inf,
    ) -> None:
        self._ttl_s = ttl_s
        self._clock_offset_s = 0.0
        self._share = Share(url.folder)
        self._sweeper = Sweeper(self._share, capacity_bytes)
        self._memory = memory
        self._threads = threads
        # Separate pools keep a question from queueing behind data, and a read behind a write.
        self._askers, self._readers, self._writers = (ThreadPoolExecutor(threads) for _ in range(3))
        self._needs_root = True
        self._full = False

    def connect(self, anchor: str, create: bool) -> str:
        self._needs_root = create
        anchor = self._share.open(anchor, create)
        if create:
            self._set_clock()
        return anchor

    def ping(self) -> None:
        os.statvfs(self._share.folder)  # unlike stat, never answered from a client's cache
        if self._needs_root:
            self._share.require_root()

    def has(self, groups: Sequence[Sequence[str]]) -> list[bool]:
        def complete(i: int) -> bool:
            return all(any(map(self._is_live, with_released(name))) for name in groups[i])

        return self._map(self._askers, complete, len(groups))

    def read(self, names: Sequence[str], offsets: Sequence[int], size: int) -> list[Read]:
        return self._map(
            self._readers, lambda i: self._read(names[i], offsets[i], size), len(names)
        )

    def touch(self, names: Sequence[str], size: int) -> list[bool]:
        return self._map(self._writers, lambda i: self._keep(names[i], size), len(names))

    def prepare(self, names: Sequence[str], size: int) -> list[bool]:
        wanted = super().prepare(names, size)
        incoming = [name for name, want in zip(names, wanted, strict=True) if want]
        if incoming and self._sweeper.fits(size):
            if self._full:
                self._full = False
                self._sweeper.give_way(incoming, size)
            self._sweeper.make_room(incoming, size)
        return wanted

    def write(self, names: Sequence[str], offsets: Sequence[int], size: int) -> Written:
        if not self._sweeper.fits(size):
            return Written(0, len(names), f"UCM_REMOTE_SIZE is too small for {size}-byte objects")

        def attempt(i: int) -> bool | OSError:
            try:
                return self._publish(names[i], offsets[i], size)
            except OSError as error:
                if error.errno not in _REFUSED:
                    raise
                self._full |= error.errno in _FULL
                return error

        results = self._map(self._writers, attempt, len(names))
        errors = [result for result in results if isinstance(result, OSError)]
        return Written(results.count(True), len(errors), str(errors[0].strerror) if errors else "")

    def delete(self, names: Sequence[str]) -> int:
        paths = [self._share.path(each) for name in names for each in with_released(name)]
        return self._map(self._writers, lambda i: remove(paths[i]), len(paths)).count(False)

    def scan(self, cursor: int | None) -> tuple[list[Listed], int | None]:
        """Lists the files that are being written too, under their whole file names."""
        if cursor is None:
            self._set_clock()
        end = (cursor or 0) + _SCAN_BUCKETS
        listed = [
            Listed(os.path.basename(entry.path).removesuffix(".kv"), self._idle_s(entry.mtime_s))
            for entry in self._share.entries(range(end - _SCAN_BUCKETS, end))
        ]
        return listed, end if end < BUCKETS else None

    def load_note(self) -> bytes:
        try:
            fd = os.open(self._share.note_path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            with open(fd, "rb") as file:
                return file.read(_MAX_NOTE_BYTES)
        except OSError as error:
            if error.errno in _GONE:
                return b""
            raise RemoteError(str(error), retryable=is_retryable(error)) from error

    def save_note(self, note: bytes) -> None:
        temporary = f"{self._share.note_path}.{secrets.token_hex(8)}.tmp"
        with open(self._share.create_file(temporary), "wb") as file:
            file.write(note)
        os.rename(temporary, self._share.note_path)

    def uncache(self, names: Sequence[str]) -> None:
        for name in names:
            with open(self._share.path(name), "rb") as file:
                os.fsync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def usage(self) -> Usage:
        return self._sweeper.usage()

    def _map(self, pool: ThreadPoolExecutor, call: Callable[[int], _T], count: int) -> list[_T]:
        """Returns or raises only when every call has ended: they touch the caller's slots."""
        try:
            step = max(-(-count // self._threads), 1)
            spans = [range(count)[start : start + step] for start in range(0, count, step)]
            results = map_to_the_end(pool, lambda span: list(map(call, span)), spans)
            return [result for some in results for result in some]
        except OSError as error:
            raise RemoteError(str(error), retryable=is_retryable(error)) from error

    def _set_clock(self) -> None:
        with contextlib.suppress(OSError):  # on a read-only mount, this host's clock must do
            self._clock_offset_s = self._share.now_s() - time.time()

    def _idle_s(self, mtime_s: float) -> float:
        return max(time.time() + self._clock_offset_s - mtime_s, 0.0)

    def _is_live(self, name: str) -> bool:
        try:
            return self._idle_s(os.lstat(self._share.path(name)).st_mtime) < self._ttl_s
        except OSError:
            return False

    def _mark_used(self, file: int | str, info: os.stat_result) -> None:
        """Giving no time makes the file server use its own, and needs no ownership."""
        idle_s = time.time() + self._clock_offset_s - info.st_mtime
        if abs(idle_s) > min(_RESTAMP_AFTER_S, self._ttl_s / 8, self._sweeper.lifetime_s / 8):
            with contextlib.suppress(OSError):
                os.utime(file)

    def _read(self, name: str, offset: int, size: int) -> Read:
        outcomes = (self._read_named(each, offset, size) for each in with_released(name))
        return next((outcome for outcome in outcomes if outcome != Read.MISSING), Read.MISSING)

    def _read_named(self, name: str, offset: int, size: int) -> Read:
        try:
            fd = os.open(self._share.path(name), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                return self._read_file(fd, self._memory[offset : offset + size])
            finally:
                os.close(fd)
        except OSError as error:
            if error.errno in _GONE:
                return Read.MISSING
            self.ping()  # tells one bad file from a bad share
            return Read.SPOILED if error.errno in _NOT_A_FILE else Read.FAILED

    def _read_file(self, fd: int, target: memoryview) -> Read:
        info = os.fstat(fd)
        if not stat.S_ISREG(info.st_mode) or info.st_size != len(target):
            return Read.SPOILED
        if self._idle_s(info.st_mtime) >= self._ttl_s:
            return Read.MISSING
        while target:
            count = os.readv(fd, [target])
            if count == 0:
                return Read.SPOILED
            target = target[count:]
        self._mark_used(fd, info)
        return Read.DONE

    def _keep(self, name: str, size: int) -> bool:
        path = self._share.path(name)
        try:
            info = os.lstat(path)
        except OSError:
            return False
        if not stat.S_ISREG(info.st_mode) or info.st_size != size:
            return False
        self._mark_used(path, info)
        return True

    def _publish(self, name: str, offset: int, size: int) -> bool:
        """Returns False if another writer was first. Checksums make an fsync unnecessary."""
        path = self._share.path(name)
        claim = self._claim(path)
        if claim is None:
            return False
        fd, temporary = claim
        if self._keep(name, size):
            os.close(fd)
            remove(temporary)
            return False
        try:
            try:
                source = self._memory[offset : offset + size]
                while source:
                    source = source[os.write(fd, source) :]
            finally:
                os.close(fd)  # NFS reports a full disk here
            os.rename(temporary, path)
        except OSError as error:
            remove(temporary)
            if error.errno not in _GONE:
                raise
            return False  # swept away by another host
        return True

    def _claim(self, path: str) -> tuple[int, str] | None:
        """The temporary name is the same everywhere, so ranks with equal bytes send them once."""
        temporary = f"{path}.tmp"
        try:
            fd = self._share.create_file(temporary)
        except FileExistsError:
            deadline = time.monotonic() + _CLAIM_WAIT_S
            while os.path.lexists(temporary) and time.monotonic() < deadline:
                time.sleep(0.005)
            if not os.path.lexists(temporary):
                return None
            # Its writer is slow or dead. Its file is left alone, in case it is only slow.
            temporary = f"{path}.{secrets.token_hex(8)}.tmp"
            return self._share.create_file(temporary), temporary
        except FileNotFoundError:
            raise RemoteError(f"{self._share.root} has disappeared") from None
        return fd, temporary
