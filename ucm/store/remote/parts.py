"""The layout in which each part of a page is an object, so that a rank reads only its own."""

from __future__ import annotations

import contextlib
import queue
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ucm.store.remote.backends.base import Backend, Read, Written
from ucm.store.remote.names import Stretch
from ucm.store.remote.seal import HEAD_BYTES, TAG_BYTES, Seal

_ALIGNMENT = 64
OVERHEAD_BYTES = HEAD_BYTES + TAG_BYTES + _ALIGNMENT  # the most that a part grows in a buffer

# The memory of each part of each page in turn, or None where it is to be left out.
Cells = Sequence[memoryview | None]


class Sent(NamedTuple):
    pages: int  # how many of the leading pages `written` is about
    written: Written  # in parts


class Buffers:
    """All the memory that a backend sees. Pages pass through it sealed."""

    def __init__(self, memory: memoryview, size_bytes: int) -> None:
        self.memory = memory
        self.size_bytes = size_bytes
        self._free: queue.LifoQueue[int] = queue.LifoQueue()  # leaves spare ones untouched
        for at in reversed(range(0, len(memory), size_bytes)):
            self._free.put(at)

    @contextlib.contextmanager
    def one(self) -> Iterator[int]:
        at = self._free.get()
        try:
            yield at
        finally:
            self._free.put(at)

    def batches(self, items: Sequence[int], size: int) -> Iterator[tuple[Sequence[int], list[int]]]:
        """As many items as fit into a buffer, each with the offset of `size` bytes there."""
        stride = size + -size % _ALIGNMENT
        count = self.size_bytes // stride
        with self.one() as at:
            for some in (items[first : first + count] for first in range(0, len(items), count)):
                yield some, list(range(at, at + len(some) * stride, stride))


def by_page(names: Sequence[str], parts: range) -> list[Sequence[str]]:
    return [names[at : at + len(parts)] for at in range(0, len(names), len(parts))]


class Parts:
    def __init__(self, backend: Backend, seal: Seal, buffers: Buffers) -> None:
        self._backend = backend
        self._seal = seal
        self._buffers = buffers

    def has(self, stretch: Stretch, before: Sequence[str]) -> list[bool]:
        return self._backend.has(by_page(self.names(stretch), stretch.parts))

    def touch(self, stretch: Stretch, before: Sequence[str]) -> list[bool]:
        there, parts = self._backend.touch(self.names(stretch), _size(stretch)), len(stretch.parts)
        return [all(there[at : at + parts]) for at in range(0, len(there), parts)]

    def read(self, stretch: Stretch, cells: Cells, cleared_until: int) -> dict[int, Read | None]:
        names, size, outcomes = self.names(stretch), _size(stretch), dict[int, Read | None]()
        wanted = {number: cell for number, cell in enumerate(cells) if cell}
        for some, offsets in self._buffers.batches(list(wanted), size):
            found = self._backend.read([names[number] for number in some], offsets, size)
            for number, at, outcome in zip(some, offsets, found, strict=True):
                outcomes[number] = outcome
                if outcome is not Read.DONE:
                    continue
                whole = self._buffers.memory[at : at + size]
                cipher = self._seal.resume(names[number], whole)
                if cipher and cipher.head.birth <= cleared_until:
                    outcomes[number] = None
                elif not (cipher and cipher.open(0, whole[HEAD_BYTES:], wanted[number])):
                    outcomes[number] = Read.SPOILED
        return outcomes

    def write(
        self, stretch: Stretch, cells: Sequence[memoryview], birth: int, cleared_until: int
    ) -> Sent:
        names, size, results = self.names(stretch), _size(stretch), []
        wanted = [n for n, is_there in enumerate(self._backend.touch(names, size)) if not is_there]
        for some, offsets in self._buffers.batches(wanted, size):
            for number, at in zip(some, offsets, strict=True):
                whole = self._buffers.memory[at : at + size]
                self._seal.wrap(names[number], birth, cells[number], whole)
            results.append(self._backend.write([names[number] for number in some], offsets, size))
        total = Written(
            sum(each.stored for each in results),
            sum(each.refused for each in results),
            max((each.reason for each in results), default=""),
            sum(each.postponed for each in results),
        )
        return Sent(len(stretch.ids), total)

    def names(self, stretch: Stretch) -> list[str]:
        return self._seal.names(stretch.owner, stretch.ids, stretch.parts)


def _size(stretch: Stretch) -> int:
    return HEAD_BYTES + stretch.stored_bytes + TAG_BYTES
