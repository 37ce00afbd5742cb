"""The `file://` backend: each object is a file in a folder that hosts share. It takes no locks."""

from __future__ import annotations

import contextlib
import errno
import os
import random
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar
from urllib.parse import SplitResult, unquote

from ucm.store.remote.backends.base import (
    BackendOptions,
    Listed,
    Read,
    RemoteError,
    RemoteUrl,
    Usage,
    Written,
    map_to_the_end,
)
from ucm.store.remote.backends.file.share import BUCKETS, READING, Share, remove
from ucm.store.remote.backends.sweeper import SWEEPS_PER_FILL, Sample, Stored, Sweeper
from ucm.store.remote.backends.terms import RecordingBackend
from ucm.store.remote.names import with_released
from ucm.store.tiers import is_retryable

_T = TypeVar("_T")
_FULL = (errno.ENOSPC, errno.EDQUOT)
_REFUSED = (*_FULL, errno.EROFS, errno.EACCES, errno.EPERM, errno.EFBIG)
_GONE = (errno.ENOENT, errno.ESTALE)
_NOT_A_FILE = (errno.ELOOP, errno.ENXIO)
_BLOCK_BYTES = 4096
_MAX_FILES = BUCKETS << 16
_SAMPLE_FILES = 2048
_SCAN_BUCKETS = 16
_MAX_RECORD_BYTES = 1 << 20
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
        return FileBackend(self, memory, options)

    def max_write_bytes(self, capacity_bytes: int) -> int:
        return capacity_bytes // SWEEPS_PER_FILL

    def __str__(self) -> str:
        return self.folder.as_uri()


class FileBackend(RecordingBackend):
    """A file's modification time is its last use. It also finds the files that 0.1.0 wrote."""

    def __init__(self, url: FileUrl, memory: memoryview, options: BackendOptions) -> None:
        super().__init__(memory, options)
        self._share = Share(url.folder)
        self._sweeper = Sweeper(self._terms, self._sample, self._remove)
        # Separate pools keep a question from queueing behind data, and a read behind a write.
        self._askers, self._readers, self._writers = (
            ThreadPoolExecutor(options.io_threads) for _ in range(3)
        )
        self._clock_offset_s = 0.0
        self._needs_root = True

    def connect(self, anchor: str, create: bool) -> str:
        self._needs_root = create
        anchor = self._share.open(anchor, create)
        self._set_clock()
        self._terms.settle()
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

    def write(self, names: Sequence[str], offsets: Sequence[int], size: int) -> Written:
        if refusal := self._sweeper.make_room(len(names), self._cost(size)):
            return Written(0, len(names), refusal)

        def attempt(i: int) -> bool | OSError:
            try:
                return self._publish(names[i], offsets[i], size)
            except OSError as error:
                if error.errno not in _REFUSED:
                    raise
                if error.errno in _FULL:
                    self._sweeper.give_way()
                return error

        results = self._map(self._writers, attempt, len(names))
        errors = [result for result in results if isinstance(result, OSError)]
        return Written(results.count(True), len(errors), str(errors[0].strerror) if errors else "")

    def delete(self, names: Sequence[str]) -> int:
        return self._remove([each for name in names for each in with_released(name)])

    def scan(self, cursor: int | None) -> tuple[list[Listed], int | None]:
        """Lists the files that are being written too, under their whole file names."""
        if cursor is None:
            self._set_clock()
        end = (cursor or 0) + _SCAN_BUCKETS
        found = (self._stored(self._share.names(each)) for each in range(end - _SCAN_BUCKETS, end))
        listed = [Listed(each.name, each.idle_s) for some in found for each in some]
        return listed, end if end < BUCKETS else None

    def sizes(self, names: Sequence[str]) -> list[int]:
        return [info.st_size if info else 0 for info in map(self._share.stat, names)]

    def delete_record(self, name: str) -> None:
        if not remove(f"{self._share.root}/records/{name}"):
            raise RemoteError("this host may not delete a record")

    def record_names(self) -> list[str]:
        with _explained(), contextlib.suppress(FileNotFoundError):
            return [name for name in os.listdir(f"{self._share.root}/records") if "." not in name]
        return []

    def uncache(self, names: Sequence[str]) -> None:
        for name in names:
            with open(self._share.path(name), "rb") as file:
                os.fsync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def usage(self) -> Usage:
        return self._sweeper.usage()

    def _load(self, key: str) -> bytes:
        with _explained(), contextlib.suppress(FileNotFoundError):
            fd = os.open(f"{self._share.root}/{key}", READING)
            with open(fd, "rb") as file:
                return file.read(_MAX_RECORD_BYTES)
        return b""

    def _save(self, key: str, data: bytes) -> None:
        with _explained():
            self._share.replace(f"{self._share.root}/{key}", memoryview(data))

    def _map(self, pool: ThreadPoolExecutor, call: Callable[[int], _T], count: int) -> list[_T]:
        """Returns or raises only when every call has ended: they touch the caller's slots."""
        with _explained():
            step = max(-(-count // self._options.io_threads), 1)
            spans = [range(count)[start : start + step] for start in range(0, count, step)]
            results = map_to_the_end(pool, lambda span: list(map(call, span)), spans)
            return [result for some in results for result in some]

    def _sample(self) -> Sample:
        self._set_clock()
        names: list[str] = []
        buckets = random.sample(range(BUCKETS), BUCKETS)
        with _explained():
            while buckets and len(names) < _SAMPLE_FILES:
                names += self._share.names(buckets.pop())
        chosen = random.sample(names, min(len(names), _SAMPLE_FILES))
        fraction = (1 - len(buckets) / BUCKETS) * (len(chosen) / len(names) if names else 1)
        return Sample(self._stored(chosen), fraction)

    def _stored(self, names: Sequence[str]) -> list[Stored]:
        infos = ((name, self._share.stat(name)) for name in names)
        return [Stored(self._idle_s(i), self._cost(i.st_size), name) for name, i in infos if i]

    def _cost(self, size: int) -> int:
        """A tiny file counts as a larger one, which limits the number of files in a bucket."""
        blocks = -(-size // _BLOCK_BYTES)
        return max(blocks * _BLOCK_BYTES, self._terms.capacity_bytes // _MAX_FILES)

    def _remove(self, names: Sequence[str]) -> int:
        paths = list(map(self._share.path, names))
        return self._map(self._writers, lambda i: remove(paths[i]), len(paths)).count(False)

    def _set_clock(self) -> None:
        if self._needs_root:
            with contextlib.suppress(OSError):  # on a read-only mount, this host's clock must do
                self._clock_offset_s = self._share.now_s() - time.time()

    def _idle_s(self, info: os.stat_result) -> float:
        """A time in the future counts like one in the past, or the file would stay for ever."""
        return abs(time.time() + self._clock_offset_s - info.st_mtime)

    def _is_live(self, name: str) -> bool:
        info = self._share.stat(name)
        return info is not None and self._idle_s(info) < self._terms.ttl_s

    def _mark_used(self, file: int | str, info: os.stat_result) -> None:
        """Giving no time makes the file server use its own, and needs no ownership."""
        if self._sweeper.is_stale(self._idle_s(info), _RESTAMP_AFTER_S):
            with contextlib.suppress(OSError):
                os.utime(file)

    def _read(self, name: str, offset: int, size: int) -> Read:
        outcomes = (self._read_named(each, offset, size) for each in with_released(name))
        return next((outcome for outcome in outcomes if outcome != Read.MISSING), Read.MISSING)

    def _read_named(self, name: str, offset: int, size: int) -> Read:
        try:
            fd = os.open(self._share.path(name), READING)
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
        if self._idle_s(info) >= self._terms.ttl_s:
            return Read.MISSING
        while target:
            count = os.readv(fd, [target])
            if count == 0:
                return Read.SPOILED
            target = target[count:]
        self._mark_used(fd, info)
        return Read.DONE

    def _keep(self, name: str, size: int) -> bool:
        info = self._share.stat(name)
        if info is None or info.st_size != size:
            return False
        self._mark_used(self._share.path(name), info)
        return True

    def _publish(self, name: str, offset: int, size: int) -> bool:
        """Returns False if it was there. Checksums make an fsync unnecessary."""
        if self._keep(name, size):
            return False
        try:
            self._share.replace(self._share.path(name), self._memory[offset : offset + size])
        except OSError as error:
            if error.errno not in _GONE:
                raise
            self.ping()
            return False  # swept away by another host
        return True


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RemoteError(str(error), retryable=is_retryable(error)) from error
