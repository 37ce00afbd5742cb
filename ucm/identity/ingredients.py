"""Turns the settings that decide the bytes of a page into text, which can later explain a miss.

The text enters the namespace id, so changing how it is written makes every stored page miss.
"""

import enum
import json
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from ucm.identity.namespace import digest

_READABLE_CHARS = 96
_CONFIG_NOISE = {"_name_or_path", "name_or_path", "_commit_hash", "transformers_version"}
_SCALES_WITH_LENGTH = re.compile(r'"(dynamic|longrope|su|Grok\w*)"')
# One release has a wheel for each kind of device. Any other suffix may stand for other code.
_DEVICE_BUILD = re.compile(r"\+(cpu|cu\d+|rocm\d+)$")
# Kubernetes gives each pod such variables for every Service, which may be named `vllm-llama-fp8`.
_SERVICE_ADDRESS = re.compile(r"_SERVICE_(HOST$|PORT)|_PORT($|_\d+_(TCP|UDP|SCTP))")


def model_label(config: Mapping[str, Any]) -> str:
    """Architecture and size, such as `LlamaForCausalLM-32x4096`. Fine-tunes share one label."""
    text = config.get("text_config") or config
    name = (config.get("architectures") or [config.get("model_type") or "model"])[0]
    layers, width = text.get("num_hidden_layers"), text.get("hidden_size")
    return f"{name}-{layers}x{width}" if layers and width else str(name)


def from_config(config: Mapping[str, Any]) -> dict[str, str]:
    """`config` is the model's Hugging Face configuration with the engine's overrides applied."""
    rope: dict[str, Any] = {}
    rest = _split_rope(config, "", rope)
    # `context_len` is the length that the server allows. Only some kinds of RoPE depend on it.
    length = rest.pop("context_len", None)
    if _SCALES_WITH_LENGTH.search(json.dumps(as_json([rope, config.get("architectures")]))):
        rope["context_length"] = length
    return {"config": digest(as_json(rest)), "rope": spell(rope) or "none"}


def from_engine(name: str, version: str, old_pages_engine: str | None) -> dict[str, str]:
    """Any version of an engine may compute other KV, so each has namespaces of its own.

    ucm 0.1.0 and 0.2 recorded no version of SGLang, and only the operator knows which one it was.
    They called vLLM "0.35", which then had no other version than 0.35.0.
    """
    version = _DEVICE_BUILD.sub("", version)
    if name == "sglang" and version == _DEVICE_BUILD.sub("", old_pages_engine or "off"):
        return {}
    engine = f"{name}-{version}"
    return {"engine": "vllm-0.35" if engine == "vllm-0.35.0" else engine}


def from_environment(counts: Callable[[str], object]) -> dict[str, str]:
    """Lists the variables that count, but gives only a digest of their values, as of secrets."""
    values = {k: v for k, v in os.environ.items() if counts(k) and not _SERVICE_ADDRESS.search(k)}
    names = ",".join(sorted(values))[:_READABLE_CHARS]
    return {"environment": f"{names}#{digest(values)}"} if values else {}


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def chosen(args: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """The arguments that are set. An unset one must count the same as one that does not exist."""
    values = {name: as_json(args.get(name)) for name in names}
    return {
        name: value
        for name, value in values.items()
        if value is not False and value not in (None, "", "auto", "default", {}, [])
    }


def _split_rope(config: Mapping[Any, Any], prefix: str, rope: dict[str, Any]) -> dict[str, Any]:
    """Moves what concerns RoPE into `rope`, and returns the rest."""
    rest = {}
    for key, value in ((str(key), value) for key, value in config.items()):
        # The dtype in effect is an ingredient of its own.
        if key in _CONFIG_NOISE or (not prefix and key in ("dtype", "torch_dtype")):
            continue
        if prefix + key == "rope_parameters" and value:
            rope.update(value)
        elif re.search(r"(^|_)(rope|rotary)(_|$)", key):
            rope[f"config.{prefix}{key}"] = value
        elif isinstance(value, Mapping):
            rest[key] = _split_rope(value, f"{prefix}{key}.", rope)
        else:
            rest[key] = value
    return rest


def spell(values: Mapping[str, Any]) -> str:
    """`name=value,...`, ending in a digest where that is too long or too deep to read."""
    plain = dict(sorted(as_json(values).items()))
    simple = {
        name: value
        for name, value in plain.items()
        if re.fullmatch(r"[\w.+-]+", str(value)) and value is not None
    }
    text = ",".join(f"{name}={value}" for name, value in simple.items())
    if len(simple) == len(plain) and len(text) <= _READABLE_CHARS:
        return text
    return f"{text[:_READABLE_CHARS]}#{digest(plain)}"


def as_json(value: Any) -> Any:
    """Converts to JSON that is the same in every process, free of addresses and hash order."""
    if isinstance(value, enum.Enum):
        return as_json(value.value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(as_json, value), key=json.dumps)
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if hasattr(value, "tolist"):
        return as_json(value.tolist())
    if hasattr(value, "__qualname__"):
        return f"{value.__module__}.{value.__qualname__}"
    return as_json(vars(value)) if getattr(value, "__dict__", None) else str(value)
