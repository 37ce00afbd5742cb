"""The file in the RAM tier's folder through which a host's processes reach its keeper.

The keeper is whichever of them holds a lock, which the kernel passes on when that process ends.
The others append lines, and the keeper takes them all at once. The file has a fixed limit.
"""

from __future__ import annotations

import contextlib
import os
import struct
import threading
from collections.abc import Iterator

from ucm.store import _core
from ucm.store.folders import LEDGER_PREFIX, Folder

_KEEPER_BYTE, _BUSY_BYTE, _TURN_BYTE = range(3)
_USAGE = struct.Struct("<QQ")  # the file begins with the remote's use and capacity
_MAX_BYTES = 512 << 10


class Spool:
    """Nothing here waits for another process."""

    def __init__(self, folder: Folder, name: str, ram_bytes: int) -> None:
        self.limit_bytes = min(ram_bytes // 64, _MAX_BYTES)  # half of what the tier keeps for notes
        self._locks = _core.LockFile(folder.fd, LEDGER_PREFIX + name, True)
        self._fd = folder.open(LEDGER_PREFIX + name, os.O_RDWR)
        self._lock = threading.Lock()
        self._is_busy = False
        # The ledgers of 0.2 could grow past the RAM tier's cap.
        folder.remove(*(n for n in folder.names() if n.startswith(LEDGER_PREFIX) and ".db" in n))

    @property
    def usage(self) -> tuple[int, int]:
        return _USAGE.unpack(os.pread(self._fd, _USAGE.size, 0).ljust(_USAGE.size, b"\0"))

    @usage.setter
    def usage(self, figures: tuple[int, int]) -> None:
        os.pwrite(self._fd, _USAGE.pack(*figures), 0)

    @property
    def is_empty(self) -> bool:
        return os.fstat(self._fd).st_size <= _USAGE.size

    @property
    def is_busy(self) -> bool:
        """Whether the keeper has taken lines that it is not done with."""
        return self._is_busy or self._locks.held_by_others(_BUSY_BYTE)

    def elect(self) -> bool:
        return self._locks.try_lock(_KEEPER_BYTE, False)

    def put(self, line: bytes) -> bool:
        with self._turn() as end:
            if end is None or end + len(line) >= self.limit_bytes:
                return False
            os.pwrite(self._fd, b"\n" + line, end)  # a line that was cut short spoils no other
            return True

    def take(self) -> list[bytes]:
        """For the keeper, who is busy from then on until it calls `rest`."""
        if self.is_empty:
            return []
        with self._turn() as end:
            if end is None:
                return []
            self._is_busy = self._locks.try_lock(_BUSY_BYTE, False)
            lines = os.pread(self._fd, end - _USAGE.size, _USAGE.size).split(b"\n")
            os.ftruncate(self._fd, _USAGE.size)
            return lines[1:]

    def rest(self) -> None:
        if self._is_busy:
            self._locks.unlock(_BUSY_BYTE)
            self._is_busy = False

    def close(self) -> None:
        with self._lock:
            self._locks.close()
            fd, self._fd = self._fd, -1
            os.close(fd)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[int | None]:
        """Yields where the lines end, or None if another process is at them."""
        with self._lock:
            if not self._locks.try_lock(_TURN_BYTE, False):
                yield None
                return
            try:
                yield max(os.fstat(self._fd).st_size, _USAGE.size)
            finally:
                self._locks.unlock(_TURN_BYTE)
