"""Real remotes for tests and benchmarks: a Mooncake cluster on loopback, and a shared folder."""

import contextlib
import functools
import importlib.util
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Mooncake's clients have no setting for the address they listen on, so every process that
# loads Mooncake gets this library preloaded.
LOOPBACK_SOURCE = r"""
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

int bind(int fd, __CONST_SOCKADDR_ARG given, socklen_t size) {
  union { struct sockaddr_in v4; struct sockaddr_in6 v6; struct sockaddr_storage any; } address;
  if (size > sizeof address) return syscall(SYS_bind, fd, given.__sockaddr__, size);
  memcpy(&address, given.__sockaddr__, size);
  if (address.any.ss_family == AF_INET && address.v4.sin_addr.s_addr == INADDR_ANY)
    inet_pton(AF_INET, "127.0.0.1", &address.v4.sin_addr);
  if (address.any.ss_family == AF_INET6 && IN6_IS_ADDR_UNSPECIFIED(&address.v6.sin6_addr))
    inet_pton(AF_INET6, "::ffff:127.0.0.1", &address.v6.sin6_addr);
  return syscall(SYS_bind, fd, &address, size);
}
"""

STORAGE_NODE = """
import sys
from mooncake.store import MooncakeDistributedStore
node = MooncakeDistributedStore()
code = node.setup("127.0.0.1", "P2PHANDSHAKE", int(sys.argv[2]), 0, "tcp", "", sys.argv[1])
print("setup", code, flush=True)
sys.stdin.read()
"""

SPOILER = """
import ctypes, os, sys
from mooncake.store import MooncakeDistributedStore
client = MooncakeDistributedStore()
assert client.setup("127.0.0.1", "P2PHANDSHAKE", 0, 64 << 20, "tcp", "", sys.argv[1]) == 0
for key in sys.stdin.read().split():
    value = bytearray(client.get(key))
    value[len(value) // 2] ^= 1
    assert client.remove(key, True) == 0 and client.put(key, bytes(value)) == 0
os._exit(0)
"""


KINDS = ["file", "mooncake"]


def open_remote(kind, size_bytes=128 << 20):
    """For tests: skips where Mooncake is not installed."""
    if kind == "file":
        return SharedFolder()
    if not have_mooncake():
        import pytest

        pytest.skip("Mooncake is not installed")
    return Mooncake(size_bytes)


def have_mooncake():
    return importlib.util.find_spec("mooncake") is not None


@functools.cache
def _loopback_folder():
    folder = tempfile.TemporaryDirectory(prefix="ucm-loopback-")
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", f"{folder.name}/loopback.so"]
    subprocess.run(command, input=LOOPBACK_SOURCE, text=True, check=True)
    return folder


def loopback_library():
    return f"{_loopback_folder().name}/loopback.so"


def _free_port():
    """Outside the ranges that Mooncake, the kernel and the test servers pick from."""
    while True:
        port = random.SystemRandom().randrange(22000, 29000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


class Mooncake:
    """A master and one storage node. While entered, all new processes listen on loopback only."""

    def __init__(self, size_bytes=128 << 20):
        self.size_bytes = size_bytes
        self.port, self.metrics_port = _free_port(), _free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"mooncake://{self.address}?metrics_port={self.metrics_port}"
        self.master = self.node = None

    def __enter__(self):
        self._preload = os.environ.get("LD_PRELOAD")
        os.environ["LD_PRELOAD"] = " ".join(filter(None, [self._preload, loopback_library()]))
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        del os.environ["LD_PRELOAD"]
        if self._preload is not None:
            os.environ["LD_PRELOAD"] = self._preload

    def start(self):
        """Starts empty, on the same address every time."""
        binary = Path(importlib.util.find_spec("mooncake").origin).with_name("mooncake_master")
        flags = ["--rpc_address=127.0.0.1", f"--rpc_port={self.port}", "--rpc_thread_num=2"]
        flags += ["--metrics_host=127.0.0.1", f"--metrics_port={self.metrics_port}"]
        self.master = self._spawn([binary, *flags], stdout=subprocess.DEVNULL)
        self._wait_for_master()
        argv = [sys.executable, "-c", STORAGE_NODE, self.address, str(self.size_bytes)]
        self.node = self._spawn(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        answer = next((line for line in self.node.stdout if line.startswith(b"setup")), None)
        assert answer == b"setup 0\n", answer

    def stop(self):
        for process in filter(None, (self.node, self.master)):
            with process:
                process.kill()
        self.master = self.node = None

    @contextlib.contextmanager
    def stalled(self, *processes):
        processes = processes or (self.master, self.node)
        for process in processes:
            process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            for process in processes:
                process.send_signal(signal.SIGCONT)

    def names(self):
        with socket.create_connection(("127.0.0.1", self.metrics_port)) as connection:
            connection.sendall(b"GET /get_all_keys HTTP/1.1\r\nConnection: close\r\n\r\n")
            with connection.makefile() as reply:
                keys = reply.read().split()
        prefix = "ucm-v1/"
        names = {key.removeprefix(prefix) for key in keys if key.startswith(prefix)}
        return {name for name in names if not name.startswith("canary")}

    def spoil(self, names):
        """Flips one bit in each of these objects."""
        keys = " ".join(f"ucm-v1/{name}" for name in names)
        argv = [sys.executable, "-c", SPOILER, self.address]
        subprocess.run(argv, input=keys, text=True, check=True, capture_output=True)

    def _spawn(self, argv, **streams):
        return subprocess.Popen(argv, stderr=subprocess.DEVNULL, **streams)

    def _wait_for_master(self):
        for port in (self.port, self.metrics_port):
            while True:
                assert self.master.poll() is None, "mooncake_master has exited"
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.02)


class SharedFolder:
    """A local folder in the place of a share. Stopping it takes the folder away."""

    def __enter__(self):
        self._parent = Path(tempfile.mkdtemp(prefix="ucm-share-"))
        self.path = self._parent / "share"
        self.url = self.path.as_uri()
        self.start()
        return self

    def __exit__(self, *_):
        shutil.rmtree(self._parent, ignore_errors=True)

    def start(self):
        self.path.mkdir()

    def stop(self):
        self.path.rename(tempfile.mkdtemp(dir=self._parent))

    def files(self):
        return {path.stem: path for path in self.path.glob("ucm-remote-v1/*/*.kv")}

    def names(self):
        return set(self.files())

    def spoil(self, names):
        files = self.files()
        for name in names:
            value = bytearray(files[name].read_bytes())
            value[len(value) // 2] ^= 1
            files[name].write_bytes(value)
