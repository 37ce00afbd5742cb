"""A plugin for either engine, under which a Llama's layers compute nothing."""

from __future__ import annotations

import importlib.util

import torch


def register() -> None:
    if importlib.util.find_spec("vllm"):
        from vllm.model_executor.models.transformers.base import Base as Layers
    else:
        from sglang.srt.models.llama import LlamaModel as Layers

    def hidden_states(model, input_ids, positions, *_, **__):
        return torch.ones(len(positions), model.config.hidden_size)

    Layers.forward = hidden_states
