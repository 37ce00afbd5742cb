"""A backend in the test's own process, in the place of one host."""

import math
import os

from ucm.store.remote import parse_url
from ucm.store.remote.backends import BackendOptions

SIZE = 16 << 10


def new_names(count):
    return [f"{os.urandom(16).hex()}-0" for _ in range(count)]


class Client:
    """`cap` is one that the operator gave. Objects are read into the second half of `memory`."""

    def __init__(self, url, cap=None, default_cap=1 << 40, ttl_s=math.inf, stall_s=60, anchor=""):
        self.memory = memoryview(bytearray(os.urandom(SIZE)) + bytes(SIZE))
        options = BackendOptions(cap or default_cap, 4, stall_s, ttl_s, not cap, is_server=True)
        self.backend = parse_url(url).open(self.memory, options)
        self.anchor = self.backend.connect(anchor, True)
        self.backend.enrol()

    def write(self, names, size=SIZE):
        return self.backend.write(names, [0] * len(names), size)

    def put(self, name, size=SIZE):
        return self.write([name], size)

    def fill(self, count, size=SIZE, batch=1):
        """Returns the names that were stored."""
        batches = [new_names(batch) for _ in range(count // batch)]
        return [name for some in batches if self.write(some, size).stored for name in some]

    def get(self, name, size=SIZE):
        return self.backend.read([name], [SIZE], size)[0]
