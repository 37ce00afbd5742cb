"""The fallback: plain torch indexing, which works on any device and needs no pinned memory."""

from __future__ import annotations

import torch

from ucm.transfer.device import batches
from ucm.transfer.threaded import Parts, ThreadedCopier


class TorchCopier(ThreadedCopier):
    name = "torch"

    @torch.inference_mode()  # the pool may have been described in that mode
    def _to_pool(self, parts: Parts, layers: range) -> None:
        layout = parts.move.layout
        pages, numbers = _on_device(parts)
        for position in layout.buffers_in(layers):
            buffer, offsets = layout.buffers[position], parts.offsets + layout.starts[position]
            for batch in batches(len(offsets), buffer.part_bytes):
                data = torch.from_numpy(self._windows(buffer.part_bytes)[offsets[batch]])
                rows = data.to(layout.device).view(-1, buffer.rows, buffer.row_bytes)
                buffer.view[pages[batch], numbers[batch]] = rows

    def _to_host(self, parts: Parts) -> None:
        layout = parts.move.layout
        pages, numbers = _on_device(parts)
        for buffer, start in zip(layout.buffers, layout.starts, strict=False):
            offsets = parts.offsets + start
            for batch in batches(len(offsets), buffer.part_bytes):
                rows = buffer.view[pages[batch], numbers[batch]]
                self._windows(buffer.part_bytes)[offsets[batch]] = rows.flatten(1).cpu().numpy()


def _on_device(parts: Parts) -> tuple[torch.Tensor, torch.Tensor]:
    device = parts.move.layout.device
    return torch.from_numpy(parts.pages).to(device), torch.from_numpy(parts.numbers).to(device)
