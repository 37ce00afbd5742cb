"""The self-check of ucm's pools against an engine's tensors. It reads addresses, never data."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np
import torch

from ucm.transfer.layout import Int64Array


def problem(tensors: Mapping[str, torch.Tensor], views: Iterable[torch.Tensor]) -> str | None:
    """Why `views` do not hold each byte of the named `tensors` exactly once, or None.

    `views` are those of all the buffers that one table of blocks addresses.
    """
    starts, ends = _spans(views)
    if np.any(starts[1:] < ends[:-1]):
        return "two of its blocks overlap"
    before = np.concatenate([[0], np.cumsum(ends - starts)])

    def held_below(addresses: Int64Array) -> Int64Array:
        whole = np.searchsorted(ends, addresses, side="right")
        begun = np.append(starts, np.iinfo(np.int64).max)[whole]
        return before[whole] + np.maximum(addresses - begun, 0)

    for name, tensor in tensors.items():
        first, last = _spans([tensor])
        if left_out := int(np.sum(last - first - held_below(last) + held_below(first))):
            return f"{left_out} bytes of {name} are in no block"
    return None


def _spans(tensors: Iterable[torch.Tensor]) -> tuple[Int64Array, Int64Array]:
    """The first and end addresses of the runs of bytes that the tensors hold, by their first."""
    starts, ends = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    for tensor in filter(torch.numel, tensors):
        firsts, length = np.array([tensor.data_ptr()]), tensor.element_size()
        for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
            step = stride * tensor.element_size()
            if step == length:
                length *= size
            else:
                firsts = np.add.outer(np.arange(size) * step, firsts).ravel()
        starts.append(firsts)
        ends.append(firsts + length)
    order = np.argsort(all_starts := np.concatenate(starts), kind="stable")
    return all_starts[order], np.concatenate(ends)[order]
