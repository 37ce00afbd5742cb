"""Reads a file or standard input as people save it: compressed or not, UTF-8 or UTF-16.

It comes as chunks, as whole lines, or as the items of JSON Lines or of one JSON list. Memory does
not grow with the input's length.
"""

from __future__ import annotations

import codecs
import gzip
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import click
from xopen import xopen

CHUNK_BYTES = 1 << 20

LONGEST_ITEM_BYTES = 64 << 20

_OPENS_LIST_OF_OBJECTS = re.compile(rb"\s*\[\s*(\{|$)")
_SPACE = re.compile(r"\s*")
_TOO_LONG = f"a request is longer than {LONGEST_ITEM_BYTES >> 20} MiB"


class InputError(ValueError):
    """The input cannot be used. The message names the place, the cause and the way out."""


class DamagedArchive(InputError):
    """Raised after all that could be decompressed has been yielded."""


class _Counted(io.RawIOBase):
    """Reports each read. It has no name, so xopen goes by the content and not by a suffix."""

    def __init__(self, file: Any, on_read: Callable[[int], None]) -> None:
        self._file, self._on_read = file, on_read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._on_read(size := self._file.readinto(buffer))
        return size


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
    """Regroups chunks into whole lines. Only a line longer than `longest_bytes` is ever split."""
    rest = bytearray()
    for chunk in chunks:
        # A final carriage return waits, in case a line feed follows.
        end = chunk.rfind(b"\n") + 1 or chunk.rfind(b"\r", 0, -1) + 1
        if end or len(rest) > longest_bytes:
            lines, rest = b"".join((rest, chunk[:end])), bytearray()
            yield lines
        rest += chunk[end:]
    yield bytes(rest)


def _decompressed(path: str, on_read: Callable[[int], None]) -> Iterator[bytes]:
    name = display_name(path)
    with click.open_file(path, "rb") as file:
        stream = io.BufferedReader(_Counted(file, on_read))
        if (head := stream.peek(4)).startswith(b"PK\x03\x04"):
            raise InputError(f"{name} is a zip file. Unpack it, or pipe it in from 'unzip -p'.")
        # xopen's own gzip reader loses the last lines of a file that is still being written.
        is_gzip = head.startswith(b"\x1f\x8b")
        unpacked: Any = gzip.GzipFile(fileobj=stream) if is_gzip else xopen(stream, "rb", threads=0)
        try:
            # `read` would drop what it had gathered when it met the damage.
            yield from iter(lambda: unpacked.read1(CHUNK_BYTES), b"")
        except MemoryError:
            raise
        except Exception as error:  # Each format's library has an error type of its own.
            raise DamagedArchive(f"{name} is cut short or damaged ({error}).") from error


class BadJson(ValueError):
    """The message begins with the line."""


class Position(NamedTuple):
    """A line of JSON Lines, or a request of a list, counted from 1."""

    unit: str
    number: int

    def __str__(self) -> str:
        return f"{self.unit} {self.number}"


def read_items(chunks: Iterable[bytes], *, may_be_cut: bool) -> Iterator[tuple[Position, object]]:
    """`may_be_cut` skips a last line that is unfinished. Bytes outside UTF-8 become surrogates."""
    pieces = filter(None, whole_lines(chunks, LONGEST_ITEM_BYTES))
    first = next(pieces, b"")
    is_list = _OPENS_LIST_OF_OBJECTS.match(first) is not None
    pieces = filter(None, itertools.chain([first], pieces))
    if is_list:
        return _List(codecs.iterdecode(pieces, "utf-8", "surrogateescape")).items()
    return _lines(pieces, may_be_cut)


def _lines(pieces: Iterable[bytes], may_be_cut: bool) -> Iterator[tuple[Position, object]]:
    lines = itertools.chain.from_iterable(piece.splitlines(keepends=True) for piece in pieces)
    for number, line in enumerate(lines, start=1):
        if len(line) > LONGEST_ITEM_BYTES:
            raise BadJson(f"line {number}: {_TOO_LONG}")
        # Files that were joined have a byte order mark at each seam.
        if text := line.removeprefix(codecs.BOM_UTF8).strip():
            try:
                yield Position("line", number), json.loads(text.decode(errors="surrogateescape"))
            except (RecursionError, ValueError) as error:
                if not may_be_cut or line.endswith((b"\n", b"\r")):
                    raise _bad_json(error, number) from None


class _List:
    """A list may be of any length, so only the text from its next item on is held."""

    def __init__(self, texts: Iterator[str]) -> None:
        self._texts = texts
        self._text, self._at, self._first_line = "", 0, 1

    def items(self) -> Iterator[tuple[Position, object]]:
        self._take("[")
        if self._peek() == "]":
            return
        for number in itertools.count(1):
            yield Position("request", number), self._item()
            if self._take(",]") == "]":
                break
        if self._peek():
            raise self._error("Extra data")

    def _item(self) -> object:
        self._peek()
        while True:
            try:
                item, self._at = json.JSONDecoder().raw_decode(self._text, self._at)
                return item
            except (RecursionError, ValueError) as error:
                failure = _bad_json(error, self._first_line)
                # An item that was only cut short fails on the last line that has been read.
                if self._text.find("\n", getattr(error, "pos", 0)) >= 0:
                    raise failure from None
            if len(self._text) - self._at > LONGEST_ITEM_BYTES:
                line = self._first_line + self._text.count("\n", 0, self._at)
                raise BadJson(f"line {line}: {_TOO_LONG}")
            if not self._read_more():
                raise failure

    def _take(self, allowed: str) -> str:
        if not (found := self._peek()) or found not in allowed:
            raise self._error(f"Expecting {allowed[0]!r} delimiter")
        self._at += 1
        return found

    def _peek(self) -> str:
        """Skips white space. Returns the next character, or "" at the end."""
        while True:
            if space := _SPACE.match(self._text, self._at):
                self._at = space.end()
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _read_more(self) -> bool:
        if more := next(self._texts, ""):
            self._first_line += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _error(self, cause: str) -> BadJson:
        return _bad_json(json.JSONDecodeError(cause, self._text, self._at), self._first_line)


def _bad_json(error: Exception, first_line: int) -> BadJson:
    line, cause = first_line, "nested too deeply, or a number is too long"
    if isinstance(error, json.JSONDecodeError):
        line, cause = first_line + error.lineno - 1, f"{error.msg}, column {error.colno}"
    return BadJson(f"line {line}: not valid JSON ({cause})")
