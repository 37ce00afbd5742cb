"""A Mooncake cluster."""

import contextlib
import functools
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import urllib3

from tests.support.remotes.base import Remote, Unavailable, free_port, wait_for_port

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

VANDAL = """
import os, sys
from mooncake.store import MooncakeDistributedStore
client = MooncakeDistributedStore()
assert client.setup("127.0.0.1", "P2PHANDSHAKE", 0, 64 << 20, "tcp", "", sys.argv[1]) == 0
for key in sys.stdin.read().split():
    value = bytearray(client.get(key))
    value[len(value) // 2] ^= 1
    assert client.remove(key, True) == 0
    assert sys.argv[2] == "lose" or client.put(key, bytes(value)) == 0
os._exit(0)
"""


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


class Mooncake(Remote):
    """A master and one storage node. While entered, all new processes listen on loopback only."""

    def __init__(self, size_bytes=128 << 20, flags=()):
        if not have_mooncake():
            raise Unavailable("Mooncake is not installed")
        super().__init__(size_bytes)
        self.port, self.metrics_port, self._flags = free_port(), free_port(), flags
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"mooncake://{self.address}?metrics_port={self.metrics_port}"

    def prepare(self):
        preload = " ".join(filter(None, [os.environ.get("LD_PRELOAD"), loopback_library()]))
        self.cleanup.enter_context(mock.patch.dict(os.environ, LD_PRELOAD=preload))

    def start(self):
        """Starts empty, on the same address every time."""
        self.processes = []
        self.master = self.add_master(self.port, self.metrics_port)
        self.node = self.add_node()

    def add_master(self, port, metrics_port):
        binary = Path(importlib.util.find_spec("mooncake").origin).with_name("mooncake_master")
        flags = ["--rpc_address=127.0.0.1", f"--rpc_port={port}", "--rpc_thread_num=2"]
        flags += ["--metrics_host=127.0.0.1", f"--metrics_port={metrics_port}", *self._flags]
        master = self._spawn([binary, *flags], stdout=subprocess.DEVNULL)
        wait_for_port(master, metrics_port)
        if port == self.port:
            wait_for_port(master, port)
        return master

    def add_node(self):
        argv = [sys.executable, "-c", STORAGE_NODE, self.address, str(self.size_bytes)]
        node = self._spawn(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        answer = next((line for line in node.stdout if line.startswith(b"setup")), None)
        assert answer == b"setup 0\n", answer
        return node

    def keys(self):
        address = f"http://127.0.0.1:{self.metrics_port}/get_all_keys"
        with contextlib.closing(urllib3.request("GET", address)) as reply:
            return reply.data.decode().split()

    def names(self):
        names = {key.removeprefix("ucm-v1/") for key in self.keys() if key.startswith("ucm-v1/")}
        return {name for name in names if not name.startswith("canary")}

    def spoil(self, names, how="spoil"):
        keys = " ".join(f"ucm-v1/{name}" for name in names)
        argv = [sys.executable, "-c", VANDAL, self.address, how]
        subprocess.run(argv, input=keys, text=True, check=True, capture_output=True)

    def lose(self, names):
        self.spoil(names, "lose")

    def age(self, seconds):
        """The hosts date the objects, so it is their clock that has to move."""

    def _spawn(self, argv, **streams):
        self.processes.append(subprocess.Popen(argv, stderr=subprocess.DEVNULL, **streams))
        return self.processes[-1]
