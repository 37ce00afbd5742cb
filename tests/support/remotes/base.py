"""What the conformance suite needs of a storage server."""

import contextlib
import os
import random
import shutil
import signal
import socket
import sys
import time

from tests.support.stores import SECRET
from ucm.store.remote.names import UNKNOWN_OWNER
from ucm.store.remote.seal import Seal


class Unavailable(Exception):
    """The server's program is not installed."""

    def end_test(self):
        import pytest

        is_ci = os.environ.get("CI", "").lower() in ("true", "1")
        (pytest.fail if is_ci else pytest.skip)(str(self))


class Remote:
    """Holds `size_bytes` if it evicts by itself. The tests give that cap to ucm as well.

    A subclass sets `url`, and has these methods:
        start()        serves at `url`, also after `stop`
        stop()         kills the server
        names()        the set of the names of ucm's objects
        get(name)      an object's bytes
        set(name, value)   stores an object, in place of any that is there
        lose(names)    deletes these objects, as eviction would
    """

    processes = ()  # those that send the data; with none, the tests stall ucm's agent instead
    port = None  # of a TCP server

    def __init__(self, size_bytes=128 << 20):
        self.size_bytes = size_bytes

    def __enter__(self):
        self.cleanup = contextlib.ExitStack()
        try:
            self.prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        with self.cleanup:
            if self.processes:
                self.stop()

    def prepare(self):
        """Runs once, before the first start. It may add to `self.cleanup`."""

    def stop(self):
        for process in self.processes:
            with process:
                process.kill()
        self.processes = ()

    def age(self, seconds):
        """Makes every object that much older by the server's own clock."""
        import pytest

        pytest.skip(f"{type(self).__name__} has no `age`, which the tests of expiry need")

    def spoil(self, names):
        """Flips one bit in each of these objects."""
        for name in names:
            self.set(name, flipped(self.get(name)))

    def pages(self):
        """What stands for each page with which one of its objects begins."""
        return {name[:32] for name in self.names()}

    def names_of(self, ids):
        """The objects that begin with one of these pages."""
        keys = {name[:32] for name in Seal(SECRET).names(UNKNOWN_OWNER, ids, range(1))}
        return {name for name in self.names() if name[:32] in keys}

    @contextlib.contextmanager
    def stalled(self, *processes):
        processes = processes or self.processes
        for process in processes:
            process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            for process in processes:
                process.send_signal(signal.SIGCONT)


def program(name, advice):
    """`make test` puts the programs that it cannot install from Debian into .venv."""
    ours = [f"{sys.prefix}/{folder}/bin" for folder in ("servers", "tools")]
    path = os.pathsep.join([*ours, os.environ["PATH"]])
    if found := shutil.which(name, path=path):
        return found
    raise Unavailable(f"{name} is not installed; {advice}")


def free_port():
    """Outside the ranges that Mooncake, the kernel and the test servers pick from."""
    while True:
        port = random.SystemRandom().randrange(22000, 29000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def wait_for_port(process, port):
    while True:
        assert process.poll() is None, f"{process.args[0]} has exited"
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.02)


def flipped(value):
    value = bytearray(value)
    value[len(value) // 2] ^= 1
    return bytes(value)
