"""Paged attention behind vLLM's CPU backends: grouped-query, sliding-window, fp8 and MLA."""

import functools
import importlib
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention


@functools.cache
def adapt_backends() -> None:
    """Lifts the limits that only the compiled kernels have."""
    backend: Any = importlib.import_module("vllm.v1.attention.backends.cpu_attn")
    backend._get_attn_isa = lambda *_, **__: "vec"
    backend.CPUAttentionBackend.supports_kv_cache_dtype = lambda _: True
    sizes = [backend.MultipleOf(16)]
    backend.CPUAttentionBackend.get_supported_kernel_block_sizes = lambda *_, **__: sizes
    mla: Any = importlib.import_module("vllm.v1.attention.backends.mla.cpu_mla")
    mla.MLACommonBackend.supports_head_size = lambda _: True
    mla.CPUMLAImpl.forward_mha = _mla_prefill


def _fp8(kv_cache_dtype: str) -> torch.dtype | None:
    if not kv_cache_dtype.startswith("fp8"):
        return None
    return torch.float8_e5m2 if kv_cache_dtype == "fp8_e5m2" else torch.float8_e4m3fn


def _attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    window: int = 0,
    sinks: Tensor | None = None,
) -> Tensor:
    """All are [heads, tokens, width]. The queries are those of the last tokens."""
    count, seen = query.shape[1], keys.shape[1]
    mask, is_square = None, count == seen and window <= 0 and sinks is None
    if not is_square and (count > 1 or sinks is not None):
        mask = torch.ones(count, seen, dtype=torch.bool).tril(seen - count)
        mask = mask.triu(seen - count - window + 1) if window > 0 else mask
        if sinks is not None:  # A sink is one more token, with a fixed score and no value.
            keys, values = pad(keys, (0, 0, 0, 1)), pad(values, (0, 0, 0, 1))
            mask = pad(mask.float().log(), (0, 1)).repeat(len(query), 1, 1)
            mask[..., -1] = sinks[:, None]
    inputs = (each[None].float() for each in (query, keys, values))
    options = {"is_causal": is_square, "scale": scale, "enable_gqa": True}
    return scaled_dot_product_attention(*inputs, mask, **options)[0]


def get_scheduler_metadata(*_: Any) -> Tensor:
    """The compiled kernel plans its threads with this."""
    return torch.empty(0)


def cpu_attn_reshape_and_cache(
    keys: Tensor,
    values: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    isa: str,
    key_scale: float,
    value_scale: float,
    kv_cache_dtype: str,
) -> None:
    """A cache is [blocks, heads, tokens, width]."""
    is_real = slots >= 0
    blocks, places = slots[is_real] // key_cache.shape[2], slots[is_real] % key_cache.shape[2]
    for new, cache, scale in ((keys, key_cache, key_scale), (values, value_cache, value_scale)):
        new = new[: len(slots)][is_real]
        if fp8 := _fp8(kv_cache_dtype):
            limit = torch.finfo(fp8).max
            new = (new.float() / scale).clamp(-limit, limit).to(fp8).view(cache.dtype)
        cache[blocks, :, places] = new


def cpu_attention_with_kv_cache(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    out: Tensor,
    starts: Tensor,
    lengths: Tensor,
    scale: float,
    is_causal: bool,
    alibi_slopes: Tensor | None,
    window: int,
    tables: Tensor,
    soft_cap: float,
    plan: Tensor,
    sinks: Tensor | None,
    causal_by_request: Tensor | None,
    key_scale: float,
    value_scale: float,
    kv_cache_dtype: str,
) -> None:
    if not is_causal or alibi_slopes is not None or soft_cap:
        raise NotImplementedError(
            "ucm's CPU platform has only causal attention, without ALiBi or a cap"
        )
    size, fp8 = key_cache.shape[2], _fp8(kv_cache_dtype)

    def read(cache: Tensor, cache_scale: float, table: Tensor, first: int, end: int) -> Tensor:
        blocks = cache[table[first // size : -(-end // size)].long()].transpose(0, 1)
        tokens = blocks.flatten(1, 2)[:, first % size :][:, : end - first]
        return tokens.view(fp8).float() * cache_scale if fp8 else tokens

    shares = pairwise(starts.tolist())
    for (start, stop), length, table in zip(shares, lengths.tolist(), tables, strict=False):
        # vLLM has freed the blocks behind the window, so they must not be read.
        first = max(0, length - (stop - start) - window + 1) if window > 0 else 0
        keys = read(key_cache, key_scale, table, first, length)
        values = read(value_cache, value_scale, table, first, length)
        queries = query[start:stop].transpose(0, 1)
        out[start:stop] = _attend(queries, keys, values, scale, window, sinks).transpose(0, 1)


def _latents(cache: Tensor, table: Tensor, length: int) -> Tensor:
    size = cache.shape[-2]
    return cache[table[: -(-length // size)].long()].flatten(0, -2)[:length]


def mla_decode_kvcache(
    out: Tensor, query: Tensor, cache: Tensor, scale: float, tables: Tensor, lengths: Tensor
) -> None:
    for row, length in enumerate(lengths.tolist()):
        latents = _latents(cache, tables[row], length)[None]
        values = latents[..., : out.shape[-1]]
        out[row] = _attend(query[row, :, None], latents, values, scale)[:, 0]


def _mla_prefill(
    layer: Any,
    query: Tensor,
    _: Tensor,
    __: Tensor,
    cache: Tensor,
    batch: Any,
    *___: Any,
    **named: Any,
) -> None:
    """Unlike vLLM's own for a CPU, this one attends to the tokens that were cached before."""
    prefill = batch.prefill
    context = prefill.chunked_context
    for row, (start, stop) in enumerate(pairwise(prefill.query_start_loc.tolist())):
        length = stop - start + (context.context_lens_list[row] if context else 0)
        latents = _latents(cache, prefill.block_table[row], length)
        latents, rotary = latents.split([layer.kv_lora_rank, layer.qk_rope_head_dim], dim=-1)
        expanded = layer.kv_b_proj(latents)[0].view(length, layer.num_heads, -1).transpose(0, 1)
        keys, values = expanded.split([layer.qk_nope_head_dim, layer.v_head_dim], dim=-1)
        keys = torch.cat([keys, rotary.expand(layer.num_heads, -1, -1)], dim=-1)
        result = _attend(query[start:stop].transpose(0, 1), keys, values, layer.scale)
        named["output"][start:stop] = result.transpose(0, 1).flatten(1)


OPERATORS = (
    get_scheduler_metadata,
    cpu_attn_reshape_and_cache,
    cpu_attention_with_kv_cache,
    mla_decode_kvcache,
)
