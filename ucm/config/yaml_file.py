"""Reads a YAML file into text values that know their lines, in bounded time and memory.

Scalars stay as they were typed, so that `log_level: off`, `namespace: 010` and
`weight_version: 1.10` mean what they say, and a quoted number is the same as a bare one.
"""

from __future__ import annotations

import json
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from ucm.config.errors import SettingsError, shown
from ucm.units import KIB, format_size

MAX_FILE_BYTES = 256 * KIB
MAX_DEPTH = 16
MAX_VALUES = 5000

_NULLS = ("", "~", "null", "Null", "NULL")
_PLAIN_TAGS = {None, "!"} | {
    f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")
}
_FORM = "expected one 'key: value' to a line, with a space after the colon"


class YamlMapping(dict[str, Any]):
    def __init__(self) -> None:
        super().__init__()
        self.lines: dict[str, int] = {}


class _Refusal(Exception):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")
        self.line = line


def read_yaml(path: Path, named_by: str) -> YamlMapping:
    data = _read_bytes(path, named_by)
    text = ""
    try:
        text = _decode(data)
        return _parse(text)
    except _Refusal as refusal:
        message = f"{path}, {refusal}."
        if "\xa0" in "".join(text.splitlines()[refusal.line - 1 : refusal.line]):
            message += " The line holds a no-break space, as text from a web page can; retype it."
        raise SettingsError(message) from None


def _read_bytes(path: Path, named_by: str) -> bytes:
    try:
        if stat.S_ISREG(os.stat(path).st_mode):
            with open(path, "rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
            if len(data) <= MAX_FILE_BYTES:
                return data
            cause = f"it is larger than {format_size(MAX_FILE_BYTES)}"
        else:
            cause = "it is not a regular file"
    except OSError as error:
        cause = error.strerror or str(error)
    raise SettingsError(
        f"Cannot read the settings file {path} ({named_by}): {cause}. "
        "Name a YAML file of ucm's settings, or none."
    )


def _decode(data: bytes) -> str:
    encoding = json.detect_encoding(data)  # YAML's rule is JSON's: a mark, else the zero bytes
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise _Refusal(line, "this is not UTF-8 text; save the file as UTF-8") from None


def _parse(text: str) -> YamlMapping:
    try:
        return _Builder(yaml.parse(text, Loader=yaml.SafeLoader)).settings()
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        cause = f"the character {text[error.position]!a} is not allowed in YAML; remove it"
        raise _Refusal(line, cause) from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_refusal(error) from None
    except (ValueError, OverflowError):
        raise _Refusal(1, "a \\U escape in this file names no character; remove it") from None


def _syntax_refusal(error: yaml.MarkedYAMLError) -> _Refusal:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    problem = error.problem or "this is not YAML"
    if "'\\t'" in problem:
        return _Refusal(line, "YAML does not allow a tab here; use spaces")
    if "mapping values are not allowed" in problem:
        return _Refusal(line, f"{_FORM}; check this line, the one above and their indentation")
    if error.context_mark and error.context and "could not find expected ':'" in problem:
        return _Refusal(error.context_mark.line + 1, _FORM)
    if error.context_mark and error.context:
        problem += f" ({error.context} from line {error.context_mark.line + 1})"
    return _Refusal(line, f"{problem}; check its quotes, brackets and indentation")


def _line_of(event: Any) -> int:
    return event.start_mark.line + 1


class _Builder:
    """Builds from events, so that it stops reading at the first limit passed."""

    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._values = 0
        self._anchors: dict[str, tuple[object, int]] = {}

    def settings(self) -> YamlMapping:
        found = None
        for event in self._events:
            if not isinstance(event, yaml.NodeEvent):
                continue
            document = self._value(event, depth=0)
            if document is None:
                continue
            if not isinstance(document, YamlMapping):
                raise _Refusal(_line_of(event), _FORM)
            if found is not None:
                raise _Refusal(_line_of(event), "a second document begins; remove the '---'")
            found = document
        return found or YamlMapping()

    def _count(self, values: int, event: Any) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            cause = f"more than {MAX_VALUES:,} values, counting aliases; keep only ucm's settings"
            raise _Refusal(_line_of(event), cause)

    def _value(self, event: Any, depth: int) -> object:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event)
        if depth > MAX_DEPTH:
            cause = f"nested more than {MAX_DEPTH} deep; ucm's settings are 'key: value' lines"
            raise _Refusal(_line_of(event), cause)
        if event.tag not in _PLAIN_TAGS:
            raise _Refusal(_line_of(event), f"the tag {shown(event.tag)} is not read; remove it")
        values_before = self._values
        self._count(1, event)
        value: object
        if isinstance(event, yaml.ScalarEvent):
            value = None if event.style is None and event.value in _NULLS else event.value
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1) for item in self._children()]
        else:
            value = self._mapping(depth + 1)
        if event.anchor is not None:
            self._anchors[event.anchor] = (value, self._values - values_before)
        return value

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _alias(self, event: Any) -> object:
        if event.anchor not in self._anchors:
            cause = f"the alias {shown(event.anchor)} has no finished anchor before it"
            raise _Refusal(_line_of(event), cause)
        value, values = self._anchors[event.anchor]
        self._count(values, event)
        return value

    def _mapping(self, depth: int) -> YamlMapping:
        mapping = YamlMapping()
        for event in self._children():
            key, line = self._value(event, depth), _line_of(event)
            if not isinstance(key, str):
                raise _Refusal(line, _FORM)
            if key in mapping:
                cause = f"{shown(key)} is already set on line {mapping.lines[key]}; keep one"
                raise _Refusal(line, cause)
            mapping[key], mapping.lines[key] = self._value(next(self._events), depth), line
        if "<<" in mapping:
            _merge(mapping)
        return mapping


def _merge(mapping: YamlMapping) -> None:
    merged = mapping.pop("<<")
    for other in merged if isinstance(merged, list) else [merged]:
        if not isinstance(other, YamlMapping):
            raise _Refusal(mapping.lines["<<"], "'<<' takes a mapping or a list of mappings")
        for key in other.keys() - mapping.keys():
            mapping[key], mapping.lines[key] = other[key], other.lines[key]
