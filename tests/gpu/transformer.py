"""A Llama-like model in plain torch, with random weights, a paged KV pool and CUDA graphs."""

from dataclasses import dataclass
from functools import partial

import torch
from torch.nn import functional

from ucm.transfer import Buffer, PoolLayout

# Unused slots are read under a mask, so what overwrites a pool must be finite.
POISON = 3.0


@dataclass(frozen=True)
class Shape:
    """By default that of Llama 3.1 8B, whose KV takes 128 KiB a token."""

    layers: int = 32
    heads: int = 32
    kv_heads: int = 8
    head_size: int = 128
    mlp_size: int = 14336
    vocabulary: int = 128256
    page_size: int = 64
    dtype: torch.dtype = torch.bfloat16


class KvPool:
    """`rows` is [layer, K or V, slot, head, head_size]. Page 0 is never handed out."""

    def __init__(self, shape, pages, device):
        self.page_size, self.pages = shape.page_size, pages
        size = (shape.layers, 2, (pages + 1) * shape.page_size, shape.kv_heads, shape.head_size)
        self.rows = torch.full(size, POISON, dtype=shape.dtype, device=device)
        buffers = (
            Buffer.from_token_rows(tensor, layer, shape.page_size, parts=shape.kv_heads)
            for layer, keys_and_values in enumerate(self.rows)
            for tensor in keys_and_values
        )
        self.layout = PoolLayout("kv", buffers, shape.page_size)

    def shuffled_slots(self):
        """Every slot, on the CPU, with the pages in a new order."""
        pages = torch.randperm(self.pages) + 1
        return (pages[:, None] * self.page_size + torch.arange(self.page_size)).flatten()

    def wipe(self):
        self.rows.fill_(POISON)

    def checksums(self, slots):
        """One for each layer, K or V, token and head, on the CPU."""
        slots = slots.to(self.rows.device)
        sums = [layer[:, slots].view(torch.int16).sum(-1, dtype=torch.int32) for layer in self.rows]
        return torch.stack(sums).cpu()


class Transformer:
    """The same tokens in the same batch shape give the same bits, whichever slots they use."""

    def __init__(self, shape, pool):
        self.shape, self.pool = shape, pool
        device, hidden = pool.rows.device, shape.heads * shape.head_size

        def weight(outputs, inputs, gain=1.0):
            empty = torch.empty(outputs, inputs, dtype=shape.dtype, device=device)
            return empty.normal_(std=gain / inputs**0.5)

        self.embedding = weight(shape.vocabulary, hidden, hidden**0.5)
        self.unembedding = weight(shape.vocabulary, hidden)
        self.layers = [
            (
                # The gain makes attention sharp, so that a few wrong tokens change the output.
                weight((shape.heads + 2 * shape.kv_heads) * shape.head_size, hidden, gain=2.0),
                weight(hidden, hidden),
                weight(2 * shape.mlp_size, hidden),
                weight(hidden, shape.mlp_size),
            )
            for _ in range(shape.layers)
        ]
        steps = torch.arange(0, shape.head_size, 2, device=device) / shape.head_size
        self.frequencies = 500_000.0**-steps

    def __call__(self, tokens, slots, first, before_layer=lambda layer: None):
        """The logits after `tokens`, which are [sequences, new tokens] from position `first` on.

        `slots` are [sequences, positions], in whole pages. Nothing here waits for the device.
        """
        shape, (sequences, count) = self.shape, tokens.shape
        positions = torch.arange(first, first + count, device=tokens.device)
        angles = (positions[:, None] * self.frequencies)[:, None]
        cos, sin = angles.cos().to(shape.dtype), angles.sin().to(shape.dtype)
        new_slots = slots[:, first : first + count]
        if first:
            is_future = torch.arange(slots.shape[1], device=tokens.device) > positions[:, None]
        state = self.embedding[tokens]
        for layer, (to_heads, from_heads, up, down) in enumerate(self.layers):
            heads = functional.linear(_normed(state), to_heads)
            heads = heads.view(sequences, count, -1, shape.head_size)
            queries, keys, values = heads.split([shape.heads, shape.kv_heads, shape.kv_heads], 2)
            queries, keys = _rotated(queries, cos, sin), _rotated(keys, cos, sin)
            before_layer(layer)
            key_rows, value_rows = self.pool.rows[layer]
            key_rows[new_slots], value_rows[new_slots] = keys, values
            if first:
                mixed = _paged_attention(queries, key_rows[slots], value_rows[slots], is_future)
            else:
                mixed = _causal_attention(queries, keys, values)
            state = state + functional.linear(mixed.flatten(2), from_heads)
            gate, value = functional.linear(_normed(state), up).chunk(2, -1)
            state = state + functional.linear(functional.silu(gate) * value, down)
        return functional.linear(_normed(state[:, -1]), self.unembedding)


class DecodeStep:
    """One token at `position` for each sequence. On a GPU it is the replay of a CUDA graph."""

    def __init__(self, model, sequences, position):
        device, page_size = model.pool.rows.device, model.shape.page_size
        width = (position // page_size + 1) * page_size
        # The graph reads these two. Until `aim`, it writes to slot 0, which nobody else has.
        self._tokens = torch.zeros((sequences, 1), dtype=torch.int64, device=device)
        self._slots = torch.zeros((sequences, width), dtype=torch.int64, device=device)
        self._compute = partial(model, self._tokens, self._slots, position)
        self._graph = None
        if device.type == "cuda":
            side = torch.cuda.Stream()  # torch asks for a first run away from the default stream.
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                self._compute()
            torch.cuda.synchronize()
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self._logits = self._compute()

    def aim(self, tokens, slots):
        self._tokens.copy_(tokens)
        self._slots.copy_(slots[:, : self._slots.shape[1]])

    def __call__(self):
        """Queues the step. The next one overwrites these logits."""
        if self._graph is None:
            return self._compute()
        self._graph.replay()
        return self._logits


def _normed(state):
    return functional.rms_norm(state, state.shape[-1:], eps=1e-5)


def _rotated(heads, cos, sin):
    low, high = heads.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def _causal_attention(queries, keys, values):
    """All are [sequences, tokens, heads, head_size]. Every fused kernel takes equal head counts."""
    group = queries.shape[2] // keys.shape[2]
    inputs = queries, keys.repeat_interleave(group, 2), values.repeat_interleave(group, 2)
    by_head = (each.transpose(1, 2) for each in inputs)
    return functional.scaled_dot_product_attention(*by_head, is_causal=True).transpose(1, 2)


def _paged_attention(queries, keys, values, is_future):
    """For a few new tokens after many. `is_future` is [new tokens, positions]."""
    sequences, count, heads, size = queries.shape
    grouped = queries.transpose(1, 2).reshape(sequences, keys.shape[2], -1, size)
    scores = (grouped * size**-0.5) @ keys.permute(0, 2, 3, 1)
    scores = scores.view(sequences, heads, count, -1).masked_fill(is_future, -torch.inf)
    weights = scores.softmax(-1).view(*grouped.shape[:3], -1)
    return (weights @ values.transpose(1, 2)).view(sequences, heads, count, size).transpose(1, 2)
