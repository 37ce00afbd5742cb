"""Turns the block hashes that a router knows back into the keys of pages.

A block hash has only 64 bits, from which no key follows. So a server remembers the keys of the
pages that it announces. Only one thread may add, and any may look up.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Names = NDArray[np.uint64]

MOST_BYTES = 64 << 20
_RUN_BYTES = 400  # what Python needs for a run besides its pages


class _Run(NamedTuple):
    """Consecutive pages. Their keys are joined, since an object for each would double the size."""

    parent: int | None
    names: Names
    joined: Any

    @property
    def size_bytes(self) -> int:
        return _RUN_BYTES + self.names.nbytes + len(self.joined)

    def shared_pages(self, names: Names) -> int:
        pages = min(len(names), len(self.names))
        return int(np.append(names[:pages] != self.names[:pages], True).argmax())

    def keys(self, first: int, end: int) -> list[Any]:
        width = len(self.joined) // len(self.names)
        return [self.joined[at * width : (at + 1) * width] for at in range(first, end)]


class Directory:
    def __init__(self) -> None:
        self._runs: OrderedDict[int, _Run] = OrderedDict()  # by their first name, oldest first
        self._size_bytes = 0

    def __len__(self) -> int:
        return len(self._runs)

    def add(self, parent: int | None, names: Names, keys: Sequence[Any]) -> None:
        """`parent` names the page before the first. The keys are strings or bytes of one length."""
        at = 0
        while at < len(names) and (run := self._runs.get(int(names[at]))):
            self._runs.move_to_end(int(names[at]))
            at += run.shared_pages(names[at:])
            parent = int(names[at - 1])
        if at < len(names):
            run = _Run(parent, names[at:].copy(), keys[0][:0].join(keys[at:]))
            self._runs[int(names[at])] = run
            self._size_bytes += run.size_bytes
        while self._size_bytes > MOST_BYTES:
            self._size_bytes -= self._runs.popitem(last=False)[1].size_bytes

    def keys(self, names: Sequence[int]) -> list[Any]:
        """Of as many of these pages as are known to form a prefix, from its first page on."""
        keys: list[Any] = []
        wanted = np.array(names, np.uint64)
        for at, name in enumerate(names):
            if at > len(keys):
                break
            run = self._runs.get(name)
            if run and run.parent == (names[at - 1] if at else None):
                keys += run.keys(len(keys) - at, run.shared_pages(wanted[at:]))
        return keys
