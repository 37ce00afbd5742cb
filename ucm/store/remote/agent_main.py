"""The agent process: maps the host tier and runs one backend's calls, one thread a connection."""

from __future__ import annotations

import ctypes
import mmap
import os
import signal
import sys
import threading
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import NoReturn

from ucm.store.remote.backends.base import Backend, BackendOptions, RemoteError, RemoteUrl
from ucm.store.tiers import with_retries

_PR_SET_PDEATHSIG = 1
_MADV_POPULATE_READ = 22
_PREFAULT_BYTES = 16 << 20


@dataclass(frozen=True)
class AgentSpec:
    url: RemoteUrl
    memory_fd: int
    memory_bytes: int
    options: BackendOptions
    prefault: bool = False


def main() -> NoReturn:
    """The arguments are the connections' file descriptors. The first one brings the spec."""
    # An orphan would keep its dead parent's slots from being used again.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    os.umask(0)  # the file backend chooses every mode itself
    first, *others = (Connection(int(fd)) for fd in sys.argv[1:])
    try:
        backend = _open_backend(first.recv())
    except Exception as error:
        first.send((False, _describe(error)))
        os._exit(1)
    first.send((True, None))
    for connection in others:
        threading.Thread(target=_serve, args=(backend, connection), daemon=True).start()
    _serve(backend, first)


def _open_backend(spec: AgentSpec) -> Backend:
    memory = memoryview(mmap.mmap(spec.memory_fd, spec.memory_bytes))
    if spec.prefault:
        threading.Thread(target=_prefault, args=(memory,), daemon=True).start()
    return spec.url.open(memory, spec.options)


def _prefault(memory: memoryview) -> None:
    """A page fault for every 4 KiB read would cost about as much as the transfer."""
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    madvise = ctypes.CDLL(None).madvise  # unlike mmap.madvise, this lets go of the GIL
    for at in range(0, len(memory), _PREFAULT_BYTES):
        size = min(_PREFAULT_BYTES, len(memory) - at)
        madvise(ctypes.c_void_p(address + at), ctypes.c_size_t(size), _MADV_POPULATE_READ)


def _serve(backend: Backend, connection: Connection) -> NoReturn:
    try:
        while True:
            method, arguments = connection.recv()
            try:
                reply = (True, with_retries(partial(getattr(backend, method), *arguments)))
            except Exception as error:
                reply = (False, _describe(error))
            connection.send(reply)
    finally:
        os._exit(0)


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, RemoteError | OSError) else repr(error)
