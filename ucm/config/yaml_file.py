"""Reads a YAML file of settings with PyYAML, keeping each value as the text that was typed.

So `log_level: off`, `namespace: 010` and `weight_version: 1.10` mean what they say.
"""

from __future__ import annotations

import json
import stat
from pathlib import Path
from typing import Any

import yaml

from ucm.config.values import SettingsError, shown
from ucm.units import KIB, format_size

MAX_FILE_BYTES = 256 * KIB
MAX_VALUES = 5000

_NULLS = ("", "~", "null", "Null", "NULL")
_FORM = "Write one 'key: value' to a line, with a space after the colon, and indent with spaces."


class YamlKey(str):
    """A key that knows its file and line, for messages."""

    source = ""


def _refusal(problem: str, at: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=at.start_mark)


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {"<": yaml.SafeLoader.yaml_implicit_resolvers["<"]}  # noqa: RUF012

    def __init__(self, text: str, path: Path) -> None:
        super().__init__(text)
        self._path = path
        self._values = 0
        self._anchored_values: dict[str | None, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Counts an alias as all that it stands for, since a short file can stand for billions."""
        event, before = self.peek_event(), self._values  # type: ignore[no-untyped-call]
        is_alias = isinstance(event, yaml.AliasEvent)
        if is_alias and event.anchor not in self._anchored_values:
            raise _refusal(f"the alias {shown(event.anchor)} has no finished anchor", event)
        self._values += self._anchored_values[event.anchor] if is_alias else 1
        if self._values > MAX_VALUES:
            raise _refusal(f"more than {MAX_VALUES:,} values, counting aliases", event)
        if not is_alias:  # YAML lets an anchor be defined again, and PyYAML does not.
            self.anchors.pop(event.anchor, None)
            self._anchored_values.pop(event.anchor, None)
        node = super().compose_node(parent, index)
        self._anchored_values[event.anchor] = self._values - before
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Refuses a repeated key, of which PyYAML would silently keep the last."""
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _refusal("a key must be a name", key)
            if key.value in lines:
                raise _refusal(f"{shown(key.value)} is already set on line {lines[key.value]}", key)
            lines[key.value] = key.start_mark.line + 1
        return node

    def text(self, node: Any) -> str | None:
        text = self.construct_scalar(node)
        return None if node.style is None and text in _NULLS else text

    def mapping(self, node: Any) -> dict[str, Any]:
        values = self.construct_mapping(node, deep=True)
        lines = {key.value: key.start_mark.line + 1 for key, _ in node.value}
        result: dict[str, Any] = {}
        for name, line in lines.items():
            key = YamlKey(name)
            key.source = f"{self._path}, line {line}"
            result[key] = values.get(name)
        return result


_Loader.add_constructor("tag:yaml.org,2002:map", _Loader.mapping)
for _type in ("str", "int", "float", "bool", "null", "merge"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_type}", _Loader.text)


def read_yaml(path: Path, named_by: str) -> dict[str, Any]:
    """Every key in the result is a `YamlKey`. Raises SettingsError."""
    data = _read_bytes(path, named_by)
    try:
        text = data.decode(json.detect_encoding(data))  # YAML has JSON's rule for encodings.
        loaded = yaml.load_all(text, lambda text: _Loader(text, path))  # type: ignore[arg-type]
        documents = [document for document in loaded if document is not None]
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SettingsError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        problem = f", line {line}: the character {text[error.position]!a} is not allowed in YAML"
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = f", line {line}: {error.problem}"
        if error.context_mark:
            problem += f" ({error.context} from line {error.context_mark.line + 1})"
    except (RecursionError, ValueError, OverflowError):
        problem = " is nested too deeply, or has a \\U escape that names no character"
    else:
        if len(documents) < 2 and all(isinstance(document, dict) for document in documents):
            return documents[0] if documents else {}
        problem = " has a second document after a '---'" if documents[1:] else " has no keys"
    if "\xa0" in text:
        problem += ". It also holds a no-break space, as text from a web page can"
    raise SettingsError(f"{path}{problem}. {_FORM}")


def _read_bytes(path: Path, named_by: str) -> bytes:
    try:
        found = path.stat()
        if not stat.S_ISREG(found.st_mode):
            cause = "it is not a regular file"
        elif found.st_size > MAX_FILE_BYTES:
            cause = f"it is larger than {format_size(MAX_FILE_BYTES)}"
        else:
            return path.read_bytes()
    except OSError as error:
        cause = error.strerror or str(error)
    raise SettingsError(
        f"Cannot read the settings file {path} ({named_by}): {cause}. "
        "Name a YAML file of ucm's settings, or none."
    )
