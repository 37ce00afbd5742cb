"""The agent process: maps the host tier and runs one backend's calls, a thread per line."""

from __future__ import annotations

import ctypes
import mmap
import os
import signal
import sys
import threading
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import NoReturn

from ucm.store.remote.backend import Backend, RemoteError
from ucm.store.remote.file_backend import FileBackend
from ucm.store.remote.mooncake_backend import MooncakeBackend
from ucm.store.remote.url import FileUrl, RemoteUrl

_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class AgentSpec:
    url: RemoteUrl
    memory_fd: int
    memory_bytes: int
    capacity_bytes: int
    io_threads: int
    stall_timeout_s: float


def main() -> NoReturn:
    """The arguments are the lines' descriptors. The first line brings the spec."""
    # An orphan could write into slots that its dead parent no longer owns.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    os.umask(0)  # the file backend chooses every mode itself
    first, *others = (Connection(int(fd)) for fd in sys.argv[1:])
    try:
        backend = _open_backend(first.recv())
    except Exception as error:
        first.send((False, _describe(error)))
        os._exit(1)
    first.send((True, None))
    for line in others:
        threading.Thread(target=_serve, args=(backend, line), daemon=True).start()
    _serve(backend, first)


def _open_backend(spec: AgentSpec) -> Backend:
    memory = memoryview(mmap.mmap(spec.memory_fd, spec.memory_bytes))
    if isinstance(spec.url, FileUrl):
        return FileBackend(spec.url, memory, spec.capacity_bytes, spec.io_threads)
    return MooncakeBackend(spec.url, memory, spec.stall_timeout_s / 2)


def _serve(backend: Backend, line: Connection) -> NoReturn:
    try:
        while True:
            method, arguments = line.recv()
            try:
                reply = (True, getattr(backend, method)(*arguments))
            except Exception as error:
                reply = (False, _describe(error))
            line.send(reply)
    finally:
        os._exit(0)


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, RemoteError | OSError) else repr(error)
