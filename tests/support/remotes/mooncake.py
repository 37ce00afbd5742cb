"""A Mooncake cluster."""

import contextlib
import functools
import importlib.util
import os
import pickle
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

CLIENT = """
import pickle, sys
from mooncake.store import MooncakeDistributedStore
client = MooncakeDistributedStore()
assert client.setup("127.0.0.1", "P2PHANDSHAKE", 0, 64 << 20, "tcp", "", sys.argv[1]) == 0
with open(int(sys.argv[2]), "wb", 0) as replies:
    while True:
        method, *arguments = pickle.load(sys.stdin.buffer)
        replies.write(pickle.dumps(getattr(client, method)(*arguments)))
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
        self.processes, self._client = [], None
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

    def get(self, name):
        return self._call("get", f"ucm-v1/{name}")

    def set(self, name, value):
        self.lose([name])
        assert self._call("put", f"ucm-v1/{name}", value) == 0

    def lose(self, names):
        for name in names:
            self._call("remove", f"ucm-v1/{name}", True)

    def _call(self, *message):
        """The client is a process of its own, since it takes over signals."""
        if self._client is None:
            ours, theirs = os.pipe()
            argv = [sys.executable, "-c", CLIENT, self.address, str(theirs)]
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            process = subprocess.Popen(argv, stdin=subprocess.PIPE, pass_fds=[theirs], **quiet)
            os.close(theirs)
            self.cleanup.enter_context(process), self.cleanup.callback(process.kill)
            self._client = process.stdin, self.cleanup.enter_context(os.fdopen(ours, "rb"))
        requests, replies = self._client
        pickle.dump(message, requests), requests.flush()
        return pickle.load(replies)

    def age(self, seconds):
        """The hosts date the objects, so it is their clock that has to move."""

    def _spawn(self, argv, **streams):
        self.processes.append(subprocess.Popen(argv, stderr=subprocess.DEVNULL, **streams))
        return self.processes[-1]
