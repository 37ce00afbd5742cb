"""The agent process: maps the host tier and runs the calls, one thread for each connection."""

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

from ucm.store.remote.backends.base import BackendOptions, RemoteError, RemoteUrl
from ucm.store.remote.objects import Objects
from ucm.store.remote.parts import Buffers
from ucm.store.remote.seal import Seal
from ucm.store.tiers import with_retries

_PR_SET_PDEATHSIG = 1
_MADV_POPULATE_READ = 22
_PREFAULT_BYTES = 16 << 20


@dataclass(frozen=True)
class AgentSpec:
    url: RemoteUrl
    options: BackendOptions
    seal: Seal
    buffers: int
    buffer_bytes: int
    ram_fd: int | None = None  # of the RAM tier's pages
    prefault: bool = False


def main() -> NoReturn:
    """The arguments are the connections' file descriptors. The first one brings the spec."""
    # An orphan would keep its dead parent's slots from being used again.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    os.umask(0)  # the file backend chooses every mode itself
    first, *others = (Connection(int(fd)) for fd in sys.argv[1:])
    try:
        callees = _open(first.recv())
    except Exception as error:
        first.send((False, _describe(error)))
        os._exit(1)
    first.send((True, None))
    for connection in others:
        threading.Thread(target=_serve, args=(callees, connection), daemon=True).start()
    _serve(callees, first)


def _open(spec: AgentSpec) -> dict[str, object]:
    """The objects that take calls, by the names of their classes."""
    ram = memoryview(b"" if spec.ram_fd is None else mmap.mmap(spec.ram_fd, 0))
    if spec.prefault:
        threading.Thread(target=_prefault, args=(ram,), daemon=True).start()
    fd = os.memfd_create("ucm-buffers")  # it takes memory only where it is touched
    os.ftruncate(fd, spec.buffers * spec.buffer_bytes)
    buffers = Buffers(memoryview(mmap.mmap(fd, 0)), spec.buffer_bytes)
    backend = spec.url.open(buffers.memory, spec.options)
    return {"Backend": backend, "Objects": Objects(spec.url, backend, spec.seal, buffers, ram)}


def _prefault(memory: memoryview) -> None:
    """A page fault for every 4 KiB read would cost about as much as the transfer."""
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    madvise = ctypes.CDLL(None).madvise  # unlike mmap.madvise, this lets go of the GIL
    for at in range(0, len(memory), _PREFAULT_BYTES):
        size = min(_PREFAULT_BYTES, len(memory) - at)
        madvise(ctypes.c_void_p(address + at), ctypes.c_size_t(size), _MADV_POPULATE_READ)


def _serve(callees: dict[str, object], connection: Connection) -> NoReturn:
    try:
        while True:
            name, arguments, keywords = connection.recv()
            callee, method = name.split(".")
            call = partial(getattr(callees[callee], method), *arguments, **keywords)
            try:
                reply = (True, with_retries(call))
            except Exception as error:
                reply = (False, _describe(error))
            connection.send(reply)
    finally:
        os._exit(0)


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, RemoteError | OSError) else repr(error)
