"""Reads a request trace: one JSON object a line, whose `hash_ids` name the prompt's blocks."""

from __future__ import annotations

import heapq
import itertools
import json
import math
import os
import re
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from ucm.analysis import _replay
from ucm.analysis.inputs import BadJson, InputError, display_name, read_chunks, read_items

_EXAMPLE = 'A trace has one request a line, as in {"hash_ids": [0, 1, 2]}.'
_MOST_TOKENS = 1 << 32
_VERSIONS = (1, 2)


@dataclass
class TraceInput:
    replay: _replay.Trace = field(default_factory=_replay.Trace)
    block_tokens: int | None = None  # as far as the lines show it
    block_bytes: int | None = None  # in a tier, as the latest line that says so has it
    has_windows: bool = False  # whether windows or recurrent states take more room than that
    is_in_time_order: bool = True
    shares_ids: bool = True  # False if some requests could not hit those of another host or time


class _Line(NamedTuple):
    timestamp: float | None
    block_ids: array[int]
    fields: dict[str, Any]
    source: str  # the file or folder that the user named


def files_of(path: str) -> list[str]:
    """A folder stands for its traces, compressed or not."""
    if path == "-" or not os.path.isdir(path):
        return [path]
    files = sorted(
        str(file) for file in Path(path).glob("[!.]*.[jJ][sS][oO][nN][lL]*") if file.is_file()
    )
    if not files:
        raise InputError(
            f"{path} holds no .jsonl file. A server writes them if UCM_TRACE_PATH names the folder."
        )
    return files


def read_trace(*paths: str, on_read: Callable[[int], None] = lambda _size: None) -> TraceInput:
    """All files are merged by time, as if one cache had served them. Each counts once."""
    trace, name = TraceInput(), ", ".join(map(display_name, paths))
    most_blocks, latest = 0, -math.inf
    stated_sizes = set()
    ids_of: dict[str, set[object]] = {}  # by source
    files = {os.path.realpath(file): (file, path) for path in paths for file in files_of(path)}
    streams = [_requests(file, path, on_read) for file, path in files.values()]
    for timestamp, block_ids, fields, source in heapq.merge(*streams, key=_time):
        if _is_captured(fields):
            stated_sizes.add(fields["block_tokens"])
            ids_of.setdefault(source, set()).add(fields.get("ids_of"))
            trace.block_bytes = fields.get("block_bytes", trace.block_bytes)
            trace.has_windows |= bool(fields.get("has_windows"))
            _add_captured(trace.replay, block_ids, fields)
        else:
            trace.replay.add(block_ids)
            if len(block_ids) > most_blocks:
                most_blocks = len(block_ids)
                trace.block_tokens = _block_tokens(fields.get("input_length"), most_blocks)
        if timestamp is not None:
            trace.is_in_time_order &= timestamp >= latest
            latest = timestamp
    if len(stated_sizes) > 1:
        raise InputError(
            f"{name} mixes blocks of {min(stated_sizes)} and {max(stated_sizes)} "
            "tokens. Give each model a UCM_TRACE_PATH of its own."
        )
    trace.block_tokens = min(stated_sizes, default=trace.block_tokens)
    if trace.replay.blocks == 0:
        raise InputError(f"{name} holds no request with a block. {_EXAMPLE}")
    trace.shares_ids = _shares_ids(ids_of)
    return trace


def _time(line: _Line) -> float:
    return line.timestamp or 0


def _shares_ids(ids_of: dict[str, set[object]]) -> bool:
    """Refuses folders that have nothing in common. Version 1 does not tell, and has None."""
    for (one, ours), (other, theirs) in itertools.combinations(ids_of.items(), 2):
        if ours.isdisjoint(theirs) and None not in ours | theirs:
            raise InputError(
                f"{one} and {other} share no ids, so no request of one could hit in the other. "
                "Trace every host with the same UCM_SECRET and the same served model name."
            )
    found = set().union(*ids_of.values())
    return len(found) <= 1 and (None not in found or len(ids_of) == 1)


def _is_captured(fields: dict[str, Any]) -> bool:
    """Whether a server wrote the line under UCM_TRACE_PATH."""
    size, length = fields.get("block_tokens"), fields.get("input_length")
    size_bytes = fields.get("block_bytes", 1)
    if fields.get("ucm_trace") not in _VERSIONS or not isinstance(fields.get("ids_of", ""), str):
        return False
    if not isinstance(size, int) or not isinstance(length, int) or not isinstance(size_bytes, int):
        return False
    return 0 < size < _MOST_TOKENS and 0 <= length < _MOST_TOKENS and 0 < size_bytes < 1 << 48


def _add_captured(replay: _replay.Trace, block_ids: array[int], fields: dict[str, Any]) -> None:
    """The tokens after the last id count as missed, as they do in a server's hit rate."""
    if "output_length" in fields:
        replay.add_output(block_ids)
    else:
        rest = fields["input_length"] / fields["block_tokens"] - len(block_ids)
        replay.add(block_ids, max(rest, 0), fields.get("store") is not False)


def _requests(path: str, source: str, on_read: Callable[[int], None]) -> Iterator[_Line]:
    name, may_be_cut = display_name(path), path != source
    try:
        for position, fields in read_items(read_chunks(path, on_read), may_be_cut=may_be_cut):
            if not isinstance(fields, dict) or not isinstance(fields.get("hash_ids"), list):
                raise InputError(f"{name}, {position}: there is no list 'hash_ids'. {_EXAMPLE}")
            if "ucm_trace" in fields and not _is_captured(fields):
                raise InputError(
                    f"{name}, {position}: it is damaged, or a newer ucm wrote it. 'ucm_trace' must "
                    "be 1 or 2, and its sizes and lengths must be whole numbers such as 64."
                )
            try:
                block_ids = _block_ids(fields["hash_ids"])
            except ValueError as error:
                raise InputError(f"{name}, {position}: {error}") from None
            time = fields.get("timestamp")
            yield _Line(time if isinstance(time, int | float) else None, block_ids, fields, source)
    except BadJson as error:
        raise InputError(f"{name}, {error}. {_EXAMPLE}") from None


def _block_ids(values: list[Any]) -> array[int]:
    try:
        return array("Q", values)
    except (TypeError, OverflowError):
        return array("Q", map(_block_id, values))


def _block_id(value: object) -> int:
    """7, 7.0 and "7" are one block. Other text, and numbers beyond 64 bits, are hashed."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    if not isinstance(value, int | str):
        raise ValueError(
            f"the block id {json.dumps(value)[:40]} is neither a whole number nor a string."
        )
    text = str(value)
    if re.fullmatch(r"0|[1-9][0-9]{0,19}", text) and int(text) < 2**64:
        return int(text)
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))


def _block_tokens(input_length: object, blocks: int) -> int | None:
    """The one power of two, if any, that cuts so many tokens into so many blocks."""
    try:
        tokens = float(str(input_length))
    except ValueError:
        return None
    sizes = [1 << bits for bits in range(17)]
    fitting = [size for size in sizes if (blocks - 1) * size < tokens < (blocks + 1) * size]
    return fitting[0] if len(fitting) == 1 else None
