"""Writes the request traces that `ucm simulate FOLDER` reads. docs/formats.md defines the lines.

The scheduler only queues a request. A thread hashes its tokens with a secret key, so that a trace
shows which prompts begin alike and nothing of what they say. The key comes from the fleet's secret,
or else is the folder's own.
"""

from __future__ import annotations

import atexit
import functools
import hashlib
import json
import os
import secrets
import threading
import time
from array import array
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ucm.config import Settings
from ucm.logger import init_logger
from ucm.ranks import Ranks
from ucm.store import PageFormat
from ucm.store.secret import derive
from ucm.telemetry.faults import report_fault
from ucm.units import GIB, MIB

logger = init_logger(__name__)

FILE_BYTES = 64 * MIB
FOLDER_BYTES = 4 * GIB
MOST_FILES = 256
MOST_QUEUED_TOKENS = 16_000_000

_PATTERN = "trace-*.jsonl"
_KEY_FILE = ".key"
_KEY_BYTES = 32
_FORMAT_VERSION = 2
_SMALLEST_BLOCK_TOKENS = 16
_ID_BYTES = 6  # Only the blocks that follow one and the same prefix need different ids.
_BLOCKS_A_TURN = 128  # The scheduler gets the interpreter back after this many.
_INTERVAL_S = 0.25


class Prompt(NamedTuple):
    """A request's tokens, which must not change any more.

    Only prompts of equal `scope`, such as a salt and an adapter, can share KV.
    """

    token_ids: Sequence[int]
    scope: object = None
    is_stored: bool = True


class _Entry(NamedTuple):
    time_s: float
    prompt: Prompt
    output_ids: Sequence[int] | None  # None for a request that has just been matched


class TraceWriter:
    """One replica's trace. Nothing that goes wrong here reaches a request.

    `formats` are those of all its ranks, as far as they are known.
    """

    def __init__(
        self,
        folder: Path,
        page_size: int,
        model: str,
        formats: Sequence[PageFormat] = (),
        key: bytes | None = None,
    ) -> None:
        self._files = _Files(folder.absolute(), key)
        block_pages = -(-_SMALLEST_BLOCK_TOKENS // page_size)
        self._block_tokens = block_pages * page_size
        self._sizes: dict[str, object] = {"block_tokens": self._block_tokens}
        if page_bytes := sum(fmt.slot_bytes for fmt in formats if fmt.chained):
            self._sizes["block_bytes"] = block_pages * page_bytes
        if not all(fmt.chained for fmt in formats):
            self._sizes["has_windows"] = True
        self._model = model
        self._queue: deque[_Entry] = deque()
        # Each has one writer, so they need no lock.
        self._queued_tokens = self._taken_tokens = 0
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="ucm-trace", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def requested(self, prompt: Prompt) -> None:
        self._enqueue(_Entry(time.time(), prompt, None))

    def finished(self, prompt: Prompt, output_ids: Sequence[int]) -> None:
        """`output_ids` are the generated tokens that have KV. The next turn may hit them."""
        asked = self._asked_blocks(prompt)
        stored = (len(prompt.token_ids) + len(output_ids)) // self._block_tokens
        if prompt.is_stored and stored > asked:
            self._enqueue(_Entry(time.time(), prompt, output_ids))

    def close(self) -> None:
        atexit.unregister(self.close)
        self._closing.set()
        self._thread.join(timeout=5)

    def _asked_blocks(self, prompt: Prompt) -> int:
        """An engine always computes the last token."""
        return max(len(prompt.token_ids) - 1, 0) // self._block_tokens

    def _enqueue(self, entry: _Entry) -> None:
        if self._queued_tokens - self._taken_tokens > MOST_QUEUED_TOKENS:
            logger.warning_limit(
                "The trace is missing requests, because UCM_TRACE_PATH is written too slowly"
            )
            return
        self._queued_tokens += len(entry.prompt.token_ids) + 1
        self._queue.append(entry)

    def _run(self) -> None:
        while not self._closing.wait(_INTERVAL_S):
            self._write_queued()
        self._write_queued()

    def _write_queued(self) -> None:
        while self._queue:
            entry = self._queue.popleft()
            self._taken_tokens += len(entry.prompt.token_ids) + 1
            try:
                self._files.append(self._line(entry))
            except OSError as error:
                logger.warning_limit(
                    "The trace is missing requests, because UCM_TRACE_PATH cannot be written: %s",
                    error,
                )
            except Exception as error:
                report_fault("tracing a request", error)

    def _line(self, entry: _Entry) -> bytes:
        prompt, tokens = entry.prompt, array("q", entry.prompt.token_ids)
        line: dict[str, object] = {
            "ucm_trace": _FORMAT_VERSION,
            "timestamp": round(entry.time_s * 1000, 3),
            "ids_of": self._hash().hexdigest(),
            **self._sizes,
            "input_length": len(tokens),
        }
        blocks = self._asked_blocks(prompt)
        if entry.output_ids is not None:
            tokens.extend(iter(entry.output_ids))
            blocks = len(tokens) // self._block_tokens
            line["output_length"] = len(entry.output_ids)
        if not prompt.is_stored:
            line["store"] = False
        line["hash_ids"] = self._block_ids(tokens, blocks, prompt.scope)
        return json.dumps(line, separators=(",", ":")).encode() + b"\n"

    def _hash(self) -> hashlib.blake2b:
        """What every id begins from. Only traces in which it is the same can share ids."""
        model = ascii(self._model).encode() + b"\n"
        return hashlib.blake2b(model, key=self._files.key(), digest_size=_ID_BYTES)

    def _block_ids(self, tokens: array[int], blocks: int, scope: object) -> list[int]:
        """Each id stands for the whole prefix up to the end of its block."""
        prefix = self._hash()
        prefix.update(ascii(scope).encode() + b"\n")
        view, size, ids = memoryview(tokens), self._block_tokens, []
        for block in range(blocks):
            prefix.update(view[block * size : (block + 1) * size])
            ids.append(int.from_bytes(prefix.digest()))
            if block % _BLOCKS_A_TURN == _BLOCKS_A_TURN - 1:
                time.sleep(0)
        return ids


def open_trace(
    settings: Settings, ranks: Ranks, page_size: int, model: str, formats: Iterable[PageFormat]
) -> TraceWriter | None:
    """None unless this rank is to write one. The writer lives as long as the process.

    `model` is the name that clients use, because hosts may keep its files in different places.
    """
    if settings.trace_path is None or not ranks.is_designated:
        return None
    only = ", and caching nothing, as UCM_HOST_SIZE is 0" if settings.only_traces else ""
    logger.info("Tracing requests to %s%s", settings.trace_path, only)
    key = derive(settings.secret, "trace ids")
    return _shared_writer(settings.trace_path, page_size, model, tuple(formats), key)


_shared_writer = functools.cache(TraceWriter)


class _Files:
    """One writer's files, in a folder that other replicas and later runs may share."""

    def __init__(self, folder: Path, key: bytes | None) -> None:
        self._folder = folder
        self._key = key
        self._path: Path | None = None

    def key(self) -> bytes:
        if not self._key:
            self._folder.mkdir(parents=True, exist_ok=True)
            path = self._folder / _KEY_FILE
            if not path.exists():
                self._create_key(path)
            self._key = hashlib.blake2b(path.read_bytes()).digest()
        return self._key

    def append(self, line: bytes) -> None:
        # A failed write may leave half a line, which must stay the last of its file.
        path, self._path = self._path or self._start_file(), None
        with path.open("ab") as file:
            file.write(line)
            is_full = file.tell() >= FILE_BYTES
        self._path = None if is_full else path

    def _create_key(self, path: Path) -> None:
        """It appears whole, and the first of several writers wins."""
        draft = path.with_name(f"{path.name}.{secrets.token_hex(8)}")
        try:
            draft.touch(0o600)
            draft.write_bytes(secrets.token_bytes(_KEY_BYTES))
            with suppress(FileExistsError):
                os.link(draft, path)
        finally:
            draft.unlink(missing_ok=True)

    def _start_file(self) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._delete_oldest()
        when = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
        return self._folder / _PATTERN.replace("*", f"{when}-{secrets.token_hex(4)}")

    def _delete_oldest(self) -> None:
        files = []
        for path in self._folder.glob(_PATTERN):
            with suppress(FileNotFoundError):  # Another writer is deleting too.
                info = path.stat()
                files.append((info.st_mtime_ns, info.st_size, path))
        kept_files, kept_bytes = 1, FILE_BYTES
        for _, size, path in sorted(files, reverse=True):
            kept_files, kept_bytes = kept_files + 1, kept_bytes + size
            # A full disk leaves empty files, which must not push out the others.
            if size == 0:
                kept_files -= 1
            if size == 0 or kept_files > MOST_FILES or kept_bytes > FOLDER_BYTES:
                path.unlink(missing_ok=True)
