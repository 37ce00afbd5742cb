"""What a cache of each size would hit, by the store's own eviction code and a model's shape."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ucm.analysis import _replay
from ucm.analysis.charts import Axis, Series, line_chart
from ucm.analysis.inputs import InputError
from ucm.units import GIB

DTYPE_BYTES = {"bf16": 2, "fp16": 2, "fp8": 1, "fp32": 4}

_WAY_OUT = "Give --bytes-per-token, or --layers, --kv-heads and --head-dim."
_LARGEST_CONFIG_BYTES = 16 << 20
_ATTENTION_LAYERS = ("full_attention", "sliding_attention", "chunked_attention")
# Keys of models whose cache is not the same few vectors per token in every layer.
_IRREGULAR_KEYS = ("mamba_", "linear_", "ssm_", "hybrid_", "swa_", "compress_ratios", "state_size")


def attention_bytes(layers: int, kv_heads: int, head_dim: int, dtype: str) -> int:
    return 2 * layers * kv_heads * head_dim * DTYPE_BYTES[dtype]


def config_bytes(path: Path, dtype: str) -> int:
    """One token's KV on all ranks, from a Hugging Face `config.json` or its folder."""
    path = path / "config.json" if path.is_dir() else path
    try:
        with path.open("rb") as file:
            config = json.loads(file.read(_LARGEST_CONFIG_BYTES))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. {_WAY_OUT}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). {_WAY_OUT}") from None
    if not isinstance(config, dict):
        raise InputError(f"{path} is not a model's config.json. {_WAY_OUT}")
    for key in ("text_config", "llm_config", "language_config"):
        if isinstance(config.get(key), dict):
            config = config[key]
    try:
        return _bytes_per_token(config, dtype)
    except ValueError as error:
        raise InputError(f"{path}: {error}. {_WAY_OUT}") from None


def _bytes_per_token(config: dict[str, Any], dtype: str) -> int:
    def number(*keys: str) -> int:
        value = next((config[key] for key in keys if config.get(key) is not None), None)
        if type(value) is not int or value < 1:
            raise ValueError(f"'{keys[0]}' is missing or not a positive whole number")
        return value

    _refuse_irregular(config)
    layers = number("num_hidden_layers", "n_layer", "num_layers")
    if config.get("kv_lora_rank"):
        latent_bytes = (number("kv_lora_rank") + number("qk_rope_head_dim")) * DTYPE_BYTES[dtype]
        # The indexer of sparse attention keeps FP8 keys, with a 4-byte scale for each 128.
        index_dim = number("index_head_dim") if config.get("index_head_dim") else 0
        return layers * (latent_bytes + index_dim + index_dim // 128 * 4)
    heads = ("num_attention_heads", "n_head")
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        kv_heads = 1
    else:
        kv_heads = number("num_key_value_heads", "num_kv_heads", "multi_query_group_num", *heads)
    if config.get("head_dim"):
        head_dim = number("head_dim")
    else:
        head_dim = -(-number("hidden_size", "n_embd") // number(*heads))
    value_dim = number("v_head_dim") if config.get("v_head_dim") else head_dim
    return layers * kv_heads * (head_dim + value_dim) * DTYPE_BYTES[dtype]


def _refuse_irregular(config: dict[str, Any]) -> None:
    signs = [key for key in config if key.startswith(_IRREGULAR_KEYS) and config[key]]
    if isinstance(kinds := config.get("layer_types"), list):
        signs += [str(kind) for kind in kinds if kind not in _ATTENTION_LAYERS]
    if signs:
        raise ValueError(
            f"this model's cache size cannot be worked out from its config ({signs[0]!r})"
        )


@dataclass(frozen=True)
class Point:
    capacity_blocks: int
    capacity_bytes: int | None
    hit_rate: float
    lru_hit_rate: float


def simulate(trace: _replay.Trace, capacity_blocks: int, block_bytes: int | None) -> Point:
    used = min(capacity_blocks, trace.distinct_blocks)
    return Point(
        capacity_blocks,
        capacity_blocks * block_bytes if block_bytes else None,
        trace.hit_rate(trace.hits(used)),
        trace.hit_rate(trace.lru_hits(used)),
    )


def unbounded_hit_rate(trace: _replay.Trace) -> float:
    return trace.hit_rate(trace.unbounded_hits())


def default_capacities(trace: _replay.Trace) -> list[int]:
    """Sizes that double until the whole trace fits."""
    return sorted({-(-max(trace.distinct_blocks, 1) // 2**halvings) for halvings in range(9)})


def plot(points: list[Point], ceiling: float) -> str:
    sizes = [p.capacity_bytes / GIB if p.capacity_bytes else p.capacity_blocks for p in points]
    unit = "GiB" if points[0].capacity_bytes else "blocks"
    return line_chart(
        "Hit rate against cache size",
        Axis.logarithmic(f"Cache size, {unit}", min(sizes), max(sizes)),
        Axis.percent("Prompt blocks served from the cache", ceiling),
        sizes,
        [
            Series("ucm", [point.hit_rate for point in points]),
            Series("LRU", [point.lru_hit_rate for point in points]),
            Series("Unbounded", [ceiling] * len(points), is_guide=True),
        ],
    )
