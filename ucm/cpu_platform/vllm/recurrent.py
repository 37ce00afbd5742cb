"""The operators of Mamba-2 layers. States are updated in place, in the blocks of vLLM's pool."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus


def causal_conv1d_update_cpu_vec(
    x: Tensor,
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    blocks: Tensor,
    *_: Any,
) -> Tensor:
    """`x` is [requests, channels]: one more token for each. A state is the latest inputs."""
    blocks = blocks.flatten().long()
    inputs = torch.cat([states[blocks], x[..., None].to(states.dtype)], dim=-1)
    states[blocks] = inputs[..., 1:]
    out = (inputs * weight).sum(dim=-1) + (0 if bias is None else bias)
    return (silu(out) if activation else out).to(x.dtype)


def _advance(state: Tensor, x: Tensor, step: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
    """Feeds one token to `state`, [..., heads, width, size], and returns what is read from it."""
    B, C = (each.float().repeat_interleave(x.shape[-2] // each.shape[-2], -2) for each in (B, C))
    state *= torch.exp(step * A)
    state += step * x[..., None] * B[..., None, :]
    return (state @ C[..., None])[..., 0]


def mamba_chunk_scan_fwd_cpu(
    out: Tensor,
    states: Tensor,
    x: Tensor,
    steps: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    z: None,
    starts: Tensor,
    chunk_states: Tensor | None = None,
    chunk_starts: Tensor | None = None,
) -> None:
    """Since vLLM 0.36, the caller may also ask for the state at the end of each chunk."""
    kept = {}
    if chunk_states is not None and chunk_starts is not None:
        kept = dict(zip(chunk_starts[1:].tolist(), chunk_states, strict=True))
    for state, (start, stop) in zip(states, pairwise(starts.tolist()), strict=True):
        for token in range(start, stop):
            step = steps[token, :, None, None]
            out[token] = _advance(state, x[token], step, A[:, None, None], B[token], C[token])
            if token + 1 in kept:
                kept[token + 1].copy_(state)
    out += D[:, None] * x


def selective_state_update_cpu(
    states: Tensor,
    x: Tensor,
    steps: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    z: None,
    step_bias: Tensor,
    is_softplus: bool,
    sources: Tensor,
    targets: Tensor | None,
    null_block: int,
    out: Tensor,
    *_: Any,
) -> None:
    steps = steps.float() + step_bias
    steps = softplus(steps) if is_softplus else steps
    state = states[sources.flatten().long()].float()
    out.copy_(_advance(state, x, steps[..., None], A, B, C) + D * x)
    states[(sources if targets is None else targets).flatten().long()] = state.to(states.dtype)


OPERATORS = (causal_conv1d_update_cpu_vec, mamba_chunk_scan_fwd_cpu, selective_state_update_cpu)
