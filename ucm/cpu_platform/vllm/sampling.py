"""The operators of vLLM's sampler. `rows` gives the request's row of state for each logit row."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def gumbel_sample_cpu(
    logits: Tensor,
    rows: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    divides: bool,
    *_: Any,
) -> Tensor:
    """The noise depends only on a request's seed and position, and so not on its batch."""
    scores = logits.to(torch.float32, copy=True)
    for score, row, position in zip(scores, rows.tolist(), positions.tolist(), strict=True):
        if temperature := float(temperatures[row]):
            noise = np.random.default_rng([int(seeds[row]) % 2**64, position]).gumbel
            score /= temperature if divides else 1.0
            score += torch.from_numpy(noise(size=len(score)))
    return scores.argmax(dim=-1)


def apply_logit_bias_cpu(
    logits: Tensor,
    rows: Tensor,
    positions: Tensor,
    allowed_counts: Tensor,
    allowed: Tensor,
    bias_counts: Tensor,
    biased: Tensor,
    biases: Tensor,
    min_lengths: Tensor,
    stop_counts: Tensor,
    may_stop_if_forced: Tensor,
    stops: Tensor,
    *_: Any,
) -> None:
    """Applies `allowed_token_ids`, `logit_bias` and `min_tokens`."""
    for score, row, position in zip(logits, rows.tolist(), positions.tolist(), strict=True):
        if count := int(allowed_counts[row]):
            score[~torch.isin(torch.arange(len(score)), allowed[row, :count])] = -torch.inf
        count = int(bias_counts[row])
        score[biased[row, :count].long()] += biases[row, :count]
        if position + 1 < min_lengths[row]:
            masked = score.index_fill(0, stops[row, : int(stop_counts[row])].long(), -torch.inf)
            if masked.isfinite().any() or not may_stop_if_forced[row]:
                score.copy_(masked)


def greedy_argmax(logits: Tensor) -> Tensor:
    """This and the next are for the older runner, which vLLM 0.33 uses here."""
    return logits.argmax(dim=-1)


def fused_gumbel_argmax(logits: Tensor, seeds: Tensor) -> Tensor:
    rows = torch.arange(len(logits))
    return gumbel_sample_cpu(logits, rows, torch.ones(len(rows)), seeds, rows * 0, False)


OPERATORS = (gumbel_sample_cpu, apply_logit_bias_cpu, greedy_argmax, fused_gumbel_argmax)
