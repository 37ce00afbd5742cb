"""The operators of Qwen3-Next: its gated delta nets and its experts."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu


def attention_core(mixed: Tensor, b: Tensor, a: Tensor, out: Tensor, name: Any) -> None:
    """In place of vLLM's `cpu_gdn_attention_core`, which takes only 16-bit numbers."""
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention as own

    from ucm.cpu_platform.sglang import delta_net  # It needs only torch.

    context = own.get_forward_context()
    if context.attn_metadata is None:  # A run that only measures memory.
        return
    layer = context.no_compile_layers[own._resolve_layer_name(name)]
    batch = context.attn_metadata[layer.prefix]
    starts, count = batch.non_spec_query_start_loc, batch.num_actual_tokens
    blocks = batch.non_spec_state_indices_tensor[: len(starts) - 1].long()
    resumes = batch.has_initial_state if batch.num_prefills else torch.ones_like(blocks).bool()
    inputs, states = layer.kv_cache
    inputs = inputs if own.is_conv_state_dim_first() else inputs.mT
    conv = layer.conv1d.weight.flatten(1), layer.conv1d.bias
    mixed = own.causal_conv1d_torch(mixed[:count].T, *conv, inputs, starts, blocks, resumes).T
    states[blocks[~resumes]] = 0
    q, k, v = layer.rearrange_mixed_qkv(mixed.contiguous())
    g, beta = delta_net.fused_gdn_gating(layer.A_log, a, b, layer.dt_bias)
    pool = {"initial_state": states, "initial_state_indices": blocks, "cu_seqlens": starts}
    out[:count] = delta_net.chunk_gated_delta_rule(q=q, k=k, v=v, g=g, beta=beta, **pool)[0][0]


def prepack_moe_weight(weight: Tensor, out: Tensor, isa: str) -> None:
    out.copy_(weight)


def cpu_fused_moe(
    out: Tensor,
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    shares: Tensor,
    experts: Tensor,
    is_weighted: bool,
    activation: str,
    isa: str,
) -> None:
    """`experts` and `shares` are [tokens, experts of a token]."""
    if activation != "silu" or is_weighted or gate_up_bias is not None or down_bias is not None:
        raise NotImplementedError("ucm's CPU platform has only SiLU experts without a bias")
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in experts[experts >= 0].unique().tolist():
        tokens, places = (experts == expert).nonzero(as_tuple=True)
        gate, up = (x[tokens] @ gate_up[expert].T).chunk(2, dim=-1)
        total[tokens] += shares[tokens, places, None] * ((silu(gate) * up) @ down[expert].T)
    out.copy_(total)


OPERATORS = (prepack_moe_weight, cpu_fused_moe)
