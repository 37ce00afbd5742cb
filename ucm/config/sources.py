"""The three places that settings come from, each read into a layer.

The variables and the YAML keys of the original UCM are understood too, so that its users can keep
their files.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ucm.config import values
from ucm.config.settings import NAMES, Choices, variable_of
from ucm.config.values import nearest, shown
from ucm.config.yaml_file import YamlKey, read_yaml
from ucm.store.secret import NO_SECRET
from ucm.units import GIB, parse_size

MAX_PROBLEMS_SHOWN = 10
EXTRA_CONFIG = "linker_extra_config"

ENVIRONMENT = "environment"

_VARIABLES = {variable_of(name): name for name in NAMES}
_FALLBACK_VARIABLES = {"UC_LOGGER_LEVEL": "log_level", "UCM_CONFIG_FILE": "config_file"}
# Kubernetes gives every pod such variables for each service named ucm or ucm-something.
_NOT_SETTINGS = re.compile(
    r"UCM_TEST_.*|UCM_(.*_)?(SERVICE_HOST|SERVICE_PORT(_.*)?|PORT(_\d+_(TCP|UDP|SCTP)(_.*)?)?)"
)

# The settings of the original UCM (ModelEngine-Group/unified-cache-management).
_ORIGINAL_VARIABLES = frozenset(
    f"UCM_{name}"
    for name in (
        *("BUILD_CPU_ARCH", "CAPTURE_VLLM_LOG", "CXX11_ABI", "ENABLE_MINDIE", "LOG_TO_FILE"),
        *("LOG_RATE_LIMIT_ENABLE", "LOG_RATE_LIMIT_MAX_LOGS", "LOG_RATE_LIMIT_WINDOW_MS"),
        *("ENGINE_TYPE", "VERSION"),
    )
)
_IGNORED_KEYS = frozenset(
    {
        "enable_event_sync",
        "enable_metrics",
        "enable_record_traces",
        "hit_ratio",
        "hybrid_linear_attention_layerwise",
        "inference_duration_monitor_fake_hit_ratio",
        "load_only_first_rank",
        "load_tokens_threshold",
        "metrics_config",
        "metrics_config_path",
        "persist_token_threshold",
        "ucm_connector_module_path",
        "ucm_connector_name",
        "ucm_ec_connector",
        "ucm_sparse_config",
        "use_consistency_manager",
        "use_inference_duration_monitor",
        "use_layerwise",
        "use_lite",
        "use_request_async_load",
        "wa_dump_block_wise",
    }
)
_SECTIONS = ("ucm_connectors", "ucm_connector_config", "kv_connector_extra_config")
_ORIGINAL_KEYS = _IGNORED_KEYS | set(_SECTIONS)
_CONNECTOR_KEYS = {
    "storage_backends": "disk_path",
    "cache_buffer_capacity_gb": "host_size",
    "posix_capacity_gb": "disk_size",
    "io_direct": "io_direct",
}
# Keys of the original's other stores, which would be taken for misspellings of those above.
_LOOKALIKE_KEYS = ("share_buffer_capacity_gb",)
_KEYS_WITH_EFFECT = (*NAMES, *_SECTIONS, *_CONNECTOR_KEYS)


def _source_of(key: object) -> str:
    """Where a key of a mapping was written: a file and line, or else the engine's JSON flag."""
    return key.source if isinstance(key, YamlKey) else EXTRA_CONFIG


@dataclass(frozen=True)
class Given:
    """A valid value, the name that the user gave it, and where."""

    value: Any
    spelling: str
    source: str


@dataclass
class Layer:
    """Problems are collected, so that one attempt to start reports them all."""

    given: dict[str, Given] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)

    def add(self, name: str, value: object, spelling: str, source: str) -> None:
        """A missing or blank value is skipped, so that a weaker source or the default applies."""
        if value is None or (isinstance(value, str) and not value.strip()):
            return
        try:
            valid = getattr(Choices.model_validate({name: value}), name)
        except ValidationError as error:
            self.refuse(value, spelling, source, error.errors()[0]["ctx"]["error"])
            return
        first = self.given.setdefault(name, Given(valid, str(spelling), source))
        if first.value != valid:
            advice = f"{first.spelling} ({first.source}) sets the same thing; keep one"
            self.refuse(value, spelling, source, advice)

    def refuse(self, value: object, spelling: str, source: str, advice: object) -> None:
        what = "refused" if "secret" in spelling.lower() else shown(value)
        problem = f"{spelling} is {what} ({source}): {advice}"
        self.problems.append(problem if problem.endswith("?") else f"{problem}.")


def from_environment(environ: Mapping[str, str]) -> Layer:
    layer = Layer()
    for variable, value in sorted(environ.items()):
        if variable in _VARIABLES:
            layer.add(_VARIABLES[variable], _unquoted(value), variable, ENVIRONMENT)
        elif variable in _ORIGINAL_VARIABLES:
            layer.ignored.append(variable)
        elif value.strip() and _is_unknown(variable):
            layer.problems.append(
                f"Unknown setting {shown(variable)} ({ENVIRONMENT}): the nearest valid spelling "
                f"is {nearest(variable, _VARIABLES)}. Correct it or unset it."
            )
    for variable, name in _FALLBACK_VARIABLES.items():
        if not _unquoted(environ.get(variable_of(name), "")):
            layer.add(name, _unquoted(environ.get(variable, "")), variable, ENVIRONMENT)
    return layer


def _is_unknown(variable: str) -> bool:
    if variable in _FALLBACK_VARIABLES or _NOT_SETTINGS.fullmatch(variable):
        return False
    return variable.startswith(("UCM_", "UNIFIEDCACHE_", "UNIFIED_CACHE_CONFIG"))


def _unquoted(value: str) -> str:
    """`docker run --env-file` passes quotes and carriage returns on as part of the value."""
    value = value.strip()
    quoted = len(value) >= 2 and value[0] == value[-1] and value[0] in "\"'"
    return value[1:-1] if quoted else value


def from_extra_config(extra_config: Mapping[str, Any]) -> Layer:
    if not isinstance(extra_config, Mapping):
        return Layer(problems=[f"{EXTRA_CONFIG} is {shown(extra_config)}: expected a JSON object."])
    rest = dict(extra_config)
    files = {key: rest.pop(key, None) for key in (variable_of("config_file"), "UCM_CONFIG_FILE")}
    layer = _from_mapping(rest)
    if (secret := layer.given.get("secret")) and secret.value != NO_SECRET:
        advice = "an engine's flags show in its log and the process list; use UCM_SECRET_FILE"
        layer.refuse(secret.value, secret.spelling, secret.source, advice)
    for key, file in files.items():
        layer.add("config_file", file, key, EXTRA_CONFIG)
    return layer


def from_file(path: Path, named_by: str) -> Layer:
    layer = _from_mapping(read_yaml(path, named_by))
    if nested := layer.given.pop("config_file", None):
        advice = "one settings file cannot name another; remove this line"
        layer.refuse(str(nested.value), nested.spelling, nested.source, advice)
    return layer


def _from_mapping(mapping: Mapping[str, Any]) -> Layer:
    layer = Layer()
    is_originals = any(key in _ORIGINAL_KEYS for key in mapping)
    for key, value in mapping.items():
        source = _source_of(key)
        if key in NAMES:
            layer.add(key, value, key, source)
        elif key in _ORIGINAL_KEYS:
            _read_original_key(layer, key, value)
        elif is_originals and not _is_mistake(key, value):
            layer.ignored.append(str(key))
        else:
            # Finding a spelling is slow, and a file that is not ours can have thousands of keys.
            advice = _advice(key, value) if len(layer.problems) < MAX_PROBLEMS_SHOWN else ""
            layer.problems.append(f"Unknown setting {shown(key)} ({source}): {advice}")
    return layer


def _advice(key: object, value: object) -> str:
    if key in _CONNECTOR_KEYS:
        name = _CONNECTOR_KEYS[str(key)]
        return f"put it under ucm_connectors[0].ucm_connector_config, or use {name}."
    if isinstance(value, Mapping) and any(inner in NAMES for inner in value):
        return "settings are not nested; move the keys under it to the top level."
    bare = str(key).lower().removeprefix("ucm_")
    guess = nearest(str(key), _ORIGINAL_KEYS, cutoff=0.85) or nearest(bare, NAMES)
    return f"the nearest valid spelling is {guess}."


def _read_original_key(layer: Layer, key: str, value: object) -> None:
    """Adds what a key of the original UCM says to `layer`."""
    if key in _IGNORED_KEYS:
        layer.ignored.append(key)
        return
    if key == "ucm_connectors" and isinstance(value, list):
        layer.ignored += [f"ucm_connectors[{index}]" for index in range(1, len(value))]
        value = value[0] if value else None
    if value is None:
        return
    if not isinstance(value, Mapping):
        layer.refuse(value, key, _source_of(key), "expected indented 'key: value' lines under it")
        return
    for inner, inner_value in value.items():
        if key == "ucm_connector_config":
            _read_store_key(layer, str(inner), inner_value, _source_of(inner))
        elif inner in _ORIGINAL_KEYS:
            _read_original_key(layer, inner, inner_value)
        elif _is_mistake(inner, inner_value):
            guess = nearest(str(inner), _KEYS_WITH_EFFECT)
            _refuse_key(layer, inner, _source_of(inner), guess)
        else:
            layer.ignored.append(str(inner))


def _is_mistake(key: object, value: object) -> bool:
    """Whether an unknown key beside the original's looks like one of ours, misspelt or misplaced.

    The original's keys change from release to release, so any other is taken for one of those.
    """
    if isinstance(value, Mapping) and any(inner in NAMES for inner in value):
        return True
    spellings = (str(key), str(key).lower().removeprefix("ucm_"))
    return any(nearest(spelling, _KEYS_WITH_EFFECT, cutoff=0.8) for spelling in spellings)


def _refuse_key(layer: Layer, key: str, source: str, guess: str | None) -> None:
    advice = f"the nearest valid spelling is {guess}"
    if key in _CONNECTOR_KEYS:
        advice = "it belongs under ucm_connector_config"
    elif key in NAMES:
        advice = "it belongs at the top level"
    layer.problems.append(f"Unknown key {shown(key)} ({source}): {advice}.")


def _read_store_key(layer: Layer, key: str, value: object, source: str) -> None:
    """The original's stores have too many keys to list, so only likely typos are refused."""
    if key.endswith("_gb") and key in _CONNECTOR_KEYS:
        _read_capacity(layer, key, value, source)
    elif key in _CONNECTOR_KEYS:
        layer.add(_CONNECTOR_KEYS[key], value, key, source)
    elif key in _LOOKALIKE_KEYS:
        layer.ignored.append(key)
    elif (guess := nearest(key, _CONNECTOR_KEYS, cutoff=0.85)) or key in NAMES:
        _refuse_key(layer, key, source, guess)
    else:
        layer.ignored.append(key)


def _read_capacity(layer: Layer, key: str, value: object, source: str) -> None:
    if value is None:
        return
    try:
        size_bytes = parse_size(values.text(value), bare_unit_bytes=GIB)
    except ValueError:
        layer.refuse(value, key, source, "expected a number of GiB, such as 64 or 0.5")
        return
    if size_bytes == 0:  # In the original, 0 means no limit. Here the default size applies.
        layer.ignored.append(f"{key}=0")
    else:
        layer.add(_CONNECTOR_KEYS[key], f"{size_bytes}B", key, source)
