"""Reads a file or standard input as people save it: compressed or not, UTF-8 or UTF-16."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import itertools
import lzma
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import IO, Any

CHUNK_BYTES = 1 << 20

_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_UNSUPPORTED = {b"\x28\xb5\x2f\xfd": "zstd -dc", b"PK\x03\x04": "unzip -p"}


class InputError(ValueError):
    """The input cannot be used. The message names the place, the cause and the way out."""


class DamagedArchive(InputError):
    """Raised after all that could be decompressed has been yielded."""


class _Rewound(io.RawIOBase):
    """A stream whose first bytes have been looked at, which may be a pipe."""

    def __init__(self, stream: IO[bytes], on_read: Callable[[int], None]) -> None:
        self.head = stream.read(8)
        self._unread = self.head
        self._stream = stream
        self._on_read = on_read

    def read(self, size: int = -1, /) -> bytes:
        if self._unread:
            data, self._unread = self._unread[:size], self._unread[size:]
            data += self._stream.read(size - len(data))
        else:
            data = self._stream.read(size)
        self._on_read(len(data))
        return data


def display_name(path: str) -> str:
    return "standard input" if path == "-" else path


def read_chunks(path: str, on_read: Callable[[int], None] = lambda _size: None) -> Iterator[bytes]:
    """The content as UTF-8 without a byte order mark. `on_read` gets sizes as they are on disk."""
    chunks = _decompressed(path, on_read)
    first = next(chunks, b"")
    if first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        texts = codecs.iterdecode(itertools.chain([first], chunks), "utf-16", "replace")
        yield from (text.encode() for text in texts)
    else:
        yield first.removeprefix(codecs.BOM_UTF8)
        yield from chunks


def whole_lines(chunks: Iterable[bytes], longest_bytes: int) -> Iterator[bytes]:
    """Cuts anew at line ends. Only a line longer than `longest_bytes` is ever split."""
    rest = b""
    for chunk in chunks:
        # A final carriage return waits, in case a line feed follows.
        end = chunk.rfind(b"\n") + 1 or chunk.rfind(b"\r", 0, -1) + 1
        if end or len(rest) > longest_bytes:
            yield rest + chunk[:end]
            rest = b""
        rest += chunk[end:]
    yield rest


def _decompressed(path: str, on_read: Callable[[int], None]) -> Iterator[bytes]:
    name = display_name(path)
    with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
        stream = _Rewound(file, on_read)
        for magic, tool in _UNSUPPORTED.items():
            if stream.head.startswith(magic):
                raise InputError(f"{name}: unpack it first, or pipe it in from '{tool}' as '-'.")
        openers = [opener for m, opener in _DECOMPRESSORS.items() if stream.head.startswith(m)]
        if not openers:
            yield from iter(lambda: stream.read(CHUNK_BYTES), b"")
            return
        with openers[0](stream) as unpacked:
            try:
                # `read` would drop what it had gathered when it met the damage.
                yield from iter(lambda: unpacked.read1(CHUNK_BYTES), b"")
            except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
                raise DamagedArchive(f"{name} is cut short or damaged ({error}).") from error
