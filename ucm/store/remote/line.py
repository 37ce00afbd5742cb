"""Messages between a store and its own agent, one exchange at a time."""

from __future__ import annotations

import pickle
import socket
import struct
from typing import Any

_HEADER = struct.Struct("Q")
_TIMEVAL = struct.Struct("ll")


class Line:
    """One system call each way, since each costs a turn at the GIL beside a busy scheduler.

    Raises OSError: BlockingIOError at the timeout, and ConnectionError when the other end is gone.
    """

    def __init__(self, fd: int) -> None:
        self._socket = socket.socket(fileno=fd)
        self._socket.setblocking(True)
        self._timeout_s = 0.0

    def set_timeout(self, timeout_s: float) -> None:
        if timeout_s != self._timeout_s:
            self._timeout_s = timeout_s
            value = _TIMEVAL.pack(*divmod(max(int(timeout_s * 1e6), 1), 1_000_000))
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                self._socket.setsockopt(socket.SOL_SOCKET, option, value)

    def send(self, message: object) -> None:
        body = pickle.dumps(message)
        self._socket.sendall(_HEADER.pack(len(body)) + body, socket.MSG_NOSIGNAL)

    def receive(self) -> Any:
        data = bytearray()
        while len(data) < _HEADER.size or len(data) < _HEADER.size + _HEADER.unpack_from(data)[0]:
            if not (piece := self._socket.recv(1 << 16)):
                raise ConnectionResetError
            data += piece
        return pickle.loads(data[_HEADER.size :])

    def __del__(self) -> None:
        self._socket.close()
