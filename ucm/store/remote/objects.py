"""Turns pages into a backend's objects and back. It runs in the agent process."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import secrets
import struct
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from ucm.store.options import TRAILER_BYTES
from ucm.store.remote.backends.base import Backend, Read, RemoteError, RemoteUrl
from ucm.store.remote.names import Owner, Stretch
from ucm.store.remote.packs import Pack, Packs
from ucm.store.remote.parts import Buffers, Parts, Sent, by_page
from ucm.store.remote.seal import HEAD_BYTES, PLAIN_MARK, SEALED_MARK, TAG_BYTES, Seal
from ucm.store.secret import NO_SECRET

_OLD_QUESTION_PAGES = 256
_NAME = re.compile(r"[0-9a-f]{24}([0-9a-f]{8})(?:[0-9a-f]{20})?-([0-9]+)")
_TRAILER = struct.Struct("<QQI4s8x")
_LARGE_BYTES = 32 << 20
_SAMPLE_OBJECT_BYTES = 1 << 20


def is_unsealed(name: str) -> bool:
    found = _NAME.fullmatch(name)
    return found is not None and found[1] != SEALED_MARK


class Objects:
    """Offsets lie in the RAM tier. There is one for each part of each page, or -1 to leave it out.

    With `UCM_SECRET=none` it also finds the objects of 0.1.0 and 0.2, which are bare parts.
    """

    def __init__(
        self, url: RemoteUrl, backend: Backend, seal: Seal, buffers: Buffers, ram: memoryview
    ) -> None:
        self._backend = backend
        self._seal = seal
        self._buffers = buffers
        self._ram = ram
        self._layout: Parts | Packs = Parts(backend, seal, buffers)
        if url.object_bytes:
            self._layout = Packs(backend, seal, buffers, url.object_bytes)
        self._old_askers = ThreadPoolExecutor(url.readers)
        self._large_copy = threading.Lock()  # one at a time, since each is held in memory twice

    def has(self, stretch: Stretch, before: Sequence[str]) -> list[bool]:
        """Whether each page is there. The answer may end early, and is never empty."""
        if not self._seal.is_plain:
            return self._layout.has(stretch, before)
        walks = isinstance(self._layout, Packs) and stretch.is_chained
        old = by_page(stretch.owner.names(stretch.ids, stretch.parts), stretch.parts)
        asking = self._old_askers.submit(self._backend.has, old[:1] if walks else old)
        found = self._layout.has(stretch, before)
        if not walks:
            return list(map(max, found, asking.result()))
        if not found[0] and asking.result()[0]:
            found = self._backend.has(old[:_OLD_QUESTION_PAGES])
        return list(itertools.takewhile(bool, found)) or [False]

    def holds(self, stretch: Stretch, before: Sequence[str]) -> list[bool]:
        """`has` for a writer, to whom the objects of the earlier releases are nothing."""
        return self._layout.has(stretch, before)

    def touch(self, stretch: Stretch, before: Sequence[str]) -> list[bool]:
        return self._layout.touch(stretch, before)

    def read(
        self, stretch: Stretch, offsets: Sequence[int], cleared_until: int
    ) -> dict[int, Read | None]:
        """The outcome for each offset's number. It is None for what was born by `cleared_until`."""
        size = stretch.stored_bytes
        cells = [self._ram[at : at + size] if at >= 0 else None for at in offsets]
        outcomes = self._layout.read(stretch, cells, cleared_until)
        missing = [number for number, outcome in outcomes.items() if outcome is Read.MISSING]
        if not (missing and self._seal.is_plain):
            return outcomes
        if cleared_until >= 0:
            return outcomes | dict.fromkeys(missing)
        names, memory = stretch.owner.names(stretch.ids, stretch.parts), self._buffers.memory
        for some, places in self._buffers.batches(missing, size):
            found = self._backend.read([names[number] for number in some], places, size)
            for number, at, outcome in zip(some, places, found, strict=True):
                outcomes[number] = outcome
                if outcome is Read.DONE:
                    self._ram[offsets[number] : offsets[number] + size] = memory[at : at + size]
        return outcomes

    def write(
        self, stretch: Stretch, offsets: Sequence[int], birth: int, cleared_until: int
    ) -> Sent:
        cells = [self._ram[at : at + stretch.stored_bytes] for at in offsets]
        return self._layout.write(stretch, cells, birth, cleared_until)

    def delete(self, stretch: Stretch) -> None:
        old = stretch.owner.names(stretch.ids, stretch.parts) if self._seal.is_plain else []
        self._backend.delete([*self._layout.names(stretch), *old])

    def seal_copy(self, name: str, size: int) -> bool:
        """Stores an unsealed object's pages again, sealed. False if it is gone or holds none."""
        if size > self._buffers.size_bytes:
            raise RemoteError(f"the object {name} is too large")
        with self._large_copy if size > _LARGE_BYTES else contextlib.nullcontext():
            return self._seal_copy(name, size)

    def _seal_copy(self, name: str, size: int) -> bool:
        with self._buffers.one() as at:
            [outcome] = self._backend.read([name], [at], size)
            data = memoryview(bytes(self._buffers.memory[at : at + size]))
        if outcome is Read.FAILED:
            raise RemoteError(f"this host cannot read the object {name}")
        if outcome is not Read.DONE or not (found := _unsealed(name, data)):
            return False
        stretch, cells, birth = found
        while stretch.ids:
            pages, written = self._layout.write(stretch, cells, birth, -1)
            if written.refused or written.postponed:
                problem = f"it takes no sealed object: {written.reason or 'it is busy'}"
                raise RemoteError(problem, retryable=not written.refused)
            stretch = stretch._replace(ids=stretch.ids[pages:])
            cells = cells[pages * len(stretch.parts) :]
        return True

    def time_transfers(self, size_bytes: int) -> tuple[float, float]:
        """The seconds that it takes to write so many random bytes, and to read them."""
        backend, size = self._backend, _SAMPLE_OBJECT_BYTES
        self._buffers.memory[:size_bytes] = os.urandom(size_bytes)
        offsets = list(range(0, size_bytes, size))
        names = [f"{secrets.token_hex(16)}-0" for _ in offsets]
        try:
            started = time.perf_counter()
            if (written := backend.write(names, offsets, size)).refused:
                raise RemoteError(f"it refuses writes: {written.reason}")
            backend.uncache(names)
            written_at = time.perf_counter()
            if set(backend.read(names, offsets, size)) != {Read.DONE}:
                raise RemoteError("what was just written could not be read back")
            return written_at - started, time.perf_counter() - written_at
        finally:
            backend.delete(names)


def _unsealed(name: str, data: memoryview) -> tuple[Stretch, list[memoryview], int] | None:
    """The pages, parts and birth of an object, from the trailers in which its parts name them."""
    match = _NAME.fullmatch(name)
    if not match or len(data) <= HEAD_BYTES:
        return None
    first, pages, birth, tag_bytes = int(match[2]), 1, 0, 0
    if match[1] != PLAIN_MARK:  # S3 has the host's other parts in the same object
        parts = range(first, _TRAILER.unpack(data[-TRAILER_BYTES:])[2] + 1)
    elif cipher := Seal(NO_SECRET).resume(name, data):
        head, tag_bytes = cipher.head, TAG_BYTES
        parts, pages, birth = range(first, first + head.parts), head.listed_pages or 1, head.birth
        data = data[Pack(name, cipher, parts).cells_at if head.listed_pages else HEAD_BYTES :]
    else:
        return None
    step, rest = divmod(len(data), pages * len(parts)) if parts else (0, 0)
    if rest or step <= TRAILER_BYTES + tag_bytes:
        return None
    cells = [data[at : at + step - tag_bytes] for at in range(0, len(data), step)]
    trailers = [_TRAILER.unpack(cell[-TRAILER_BYTES:]) for cell in cells[:: len(parts)]]
    if any(trailer[2:] != (first, b"UCM\x01") for trailer in trailers):
        return None
    ids = [f"{high:016x}{low:016x}" for low, high, *_ in trailers]
    return Stretch(Owner.of(name), ids, parts, step - tag_bytes, True), cells, birth
