"""The operators with which vLLM's model runner lays out a batch and books its results.

The runner keeps one row of state for each request. `rows` gives the row of each request in the
batch, and `starts` where its tokens begin among those of the batch.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def _requests(rows: Tensor, starts: Tensor) -> Iterator[tuple[int, slice]]:
    """Each request's row, and its share of the batch's tokens."""
    edges = starts.tolist()
    return zip(rows.tolist(), map(slice, edges, edges[1:]), strict=False)


def _token_rows(rows: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """For each token of the batch, its request's row and its place among that request's."""
    counts = starts[: len(rows) + 1].diff().long()
    first = starts[: len(rows)].repeat_interleave(counts)
    return rows.long().repeat_interleave(counts), torch.arange(len(first)) - first


def init_cpu_memory_env(numa_nodes: list[int]) -> None:
    """The compiled operator binds memory to NUMA nodes. Here it stays unbound."""


def gather_block_table_cpu(tables: Tensor, out: Tensor, rows: Tensor, *_: Any) -> None:
    out[: len(rows)] = tables[rows.long()]


def compute_slot_mapping_cpu(
    tables: Tensor,
    slots: Tensor,
    rows: Tensor,
    starts: Tensor,
    positions: Tensor,
    block_size: int,
    is_enabled: bool,
    padding: int,
) -> None:
    slots.fill_(padding)
    if is_enabled:
        owners, _ = _token_rows(rows, starts)
        positions = positions[: len(owners)]
        blocks = tables[owners, positions // block_size].long()
        slots[: len(owners)] = blocks * block_size + positions % block_size


def compute_slot_mapping_kernel_impl(
    starts: Tensor, positions: Tensor, tables: Tensor, slots: Tensor, block_size: int
) -> None:
    """For the older runner, which vLLM 0.33 uses here. Its rows are in order."""
    rows = torch.arange(len(starts) - 1)
    compute_slot_mapping_cpu(tables, slots, rows, starts, positions, block_size, True, -1)


def prepare_prefill_inputs_cpu(
    input_ids: Tensor,
    next_tokens: Tensor,
    rows: Tensor,
    starts: Tensor,
    token_ids: Tensor,
    prompt_lengths: Tensor,
    computed: Tensor,
) -> None:
    for row, share in _requests(rows, starts):
        left = token_ids[row, int(computed[row]) : int(prompt_lengths[row])]
        count = share.stop - share.start
        if len(left):
            input_ids[share] = left[:count]
        if len(left) > count:
            next_tokens[..., row] = left[count]


def prepare_pos_seq_lens_cpu(
    rows: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    owners, places = _token_rows(rows, starts)
    positions[: len(owners)] = computed[owners] + places
    lengths[: len(rows)] = computed[rows.long()] + starts[: len(rows) + 1].diff()
    lengths[len(rows) :] = 0


def prepare_mrope_positions_cpu(
    positions: Tensor,
    prompt_positions: Tensor,
    shifts: Tensor,
    rows: Tensor,
    starts: Tensor,
    prompt_lengths: Tensor,
    computed: Tensor,
) -> None:
    """An image gives each token a position on several axes, and shifts the tokens after it."""
    axes = len(positions)
    for row, share in _requests(rows, starts):
        plain = torch.arange(share.stop - share.start) + computed[row]
        if computed[row] < prompt_lengths[row]:
            positions[:, share] = prompt_positions[axes * row : axes * (row + 1), plain]
        else:
            positions[:, share] = plain + shifts[row]


def combine_sampled_and_draft_tokens_cpu(
    input_ids: Tensor,
    rows: Tensor,
    last_sampled: Tensor,
    starts: Tensor,
    lengths: Tensor,
    prompt_lengths: Tensor,
    *_: Any,
) -> Tensor:
    """Feeds each decoding request its last token, and returns where the logits are wanted."""
    rows, ends = rows.long(), starts[1 : len(rows) + 1].long() - 1
    decodes = lengths[: len(rows)] > prompt_lengths[rows]
    input_ids[ends[decodes]] = last_sampled[rows[decodes]].flatten().to(input_ids.dtype)
    return ends


def get_prompt_logprobs_token_ids_cpu(
    count: int, starts: Tensor, rows: Tensor, computed: Tensor, token_ids: Tensor
) -> Tensor:
    """The token that follows each token of the batch."""
    owners, places = _token_rows(rows, starts)
    following = (computed[owners] + places + 1).clamp(max=token_ids.shape[1] - 1)
    return torch.nn.functional.pad(token_ids[owners, following].long(), (0, count - len(owners)))


def post_update_cpu(
    rows: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    counts_by_token: Tensor | None,
    sampled: Tensor,
    accepted: Tensor,
    rejected: Tensor,
    starts: Tensor | None,
    token_ids: Tensor,
    lengths: Tensor,
) -> None:
    """Without speculation a request gains one token, or none if it is in mid-prefill."""
    is_live = rows >= 0
    fed = -rejected if starts is None else starts[: len(rows) + 1].diff() - rejected
    computed[rows[is_live].long()] += fed[is_live]
    gains = is_live & (accepted > 0)
    rows, tokens = rows[gains].long(), sampled[gains, 0]
    last_sampled.view(-1)[rows] = tokens.to(last_sampled.dtype)
    token_ids[rows, lengths[rows].long()] = tokens.to(token_ids.dtype)
    lengths[rows] += 1
    if counts_by_token is not None:
        counts_by_token[rows, tokens.long()] += 1


OPERATORS = (
    init_cpu_memory_env,
    gather_block_table_cpu,
    compute_slot_mapping_cpu,
    compute_slot_mapping_kernel_impl,
    prepare_prefill_inputs_cpu,
    prepare_pos_seq_lens_cpu,
    prepare_mrope_positions_cpu,
    combine_sampled_and_draft_tokens_cpu,
    get_prompt_logprobs_token_ids_cpu,
    post_update_cpu,
)
