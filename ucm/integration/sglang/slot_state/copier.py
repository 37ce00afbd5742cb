"""A copier that also moves the rows of SGLang's tables in host memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ucm.integration.sglang.slot_state.table import Table, Write
from ucm.transfer import Copier, Copy, Fence, MappedTier, Move, TransferError, open_copier
from ucm.transfer.base import FailedLoad
from ucm.transfer.device import Device, as_transfer_error
from ucm.transfer.layout import ByteArray, PoolLayout


@dataclass(frozen=True, eq=False)
class _Fence(Fence):
    to_come: Mapping[PoolLayout, Sequence[Write]] = field(default_factory=dict)


class CopierWithTables(Copier):
    """Takes the arguments of `open_copier`, and leaves the pools on the device to that copier."""

    def __init__(
        self,
        tables: Mapping[PoolLayout, Table],
        layouts: Sequence[PoolLayout],
        host: MappedTier,
        *args: Any,
        **options: Any,
    ) -> None:
        on_device = [layout for layout in layouts if layout not in tables]
        self._copier = copier = open_copier(on_device, host, *args, **options)
        self.name, self.load_bytes_per_s = copier.name, copier.load_bytes_per_s
        self.registration_cost = copier.registration_cost
        self._tables = tables
        self._host = host.array()
        self._device = Device(on_device[0].device)
        self._stream = self._device.stream("tables")

    def fence(self, indices: Sequence[torch.Tensor] = ()) -> Fence:
        fence = self._copier.fence(indices)
        to_come = {layout: table.writes_to_come() for layout, table in self._tables.items()}
        return _Fence(fence.indices, fence.events, to_come)

    def load(self, moves: Sequence[Move], fence: Fence) -> Copy:
        """The rows are copied at once. Only the scheduler thread may write a table."""
        try:
            with as_transfer_error():
                for move in moves:
                    if move.layout in self._tables:
                        self._restore(move)
        except TransferError as error:
            return FailedLoad(error)
        return self._copier.load(self._on_device(moves), fence)

    def offload(self, moves: Sequence[Move], fence: Fence) -> None:
        assert isinstance(fence, _Fence)
        if on_device := self._on_device(moves):
            self._copier.offload(on_device, fence)
        for move in moves:
            if move.layout in self._tables:
                with as_transfer_error(), self._device.running_on(self._stream):
                    for event in fence.events:
                        event.synchronize()
                    pages = self._read(move, fence.to_come[move.layout])
                for offset, page in zip(move.offsets[:, 0], pages[:, 0], strict=True):
                    if offset >= 0:
                        self._host[offset : offset + len(page)] = page

    def read_back(self, move: Move) -> ByteArray:
        if move.layout in self._tables:
            with as_transfer_error():
                return self._read(move, ())
        return self._copier.read_back(move)

    def close(self) -> None:
        self._copier.close()

    def _on_device(self, moves: Sequence[Move]) -> list[Move]:
        return [move for move in moves if move.layout not in self._tables]

    def _read(self, move: Move, to_come: Sequence[Write]) -> ByteArray:
        rows = self._tables[move.layout].read(move.indices.cpu(), to_come)
        return rows.numpy().view(np.uint8).reshape(-1, 1, move.layout.part_bytes)

    def _restore(self, move: Move) -> None:
        table, size = self._tables[move.layout], move.layout.part_bytes
        pages = np.stack([self._host[offset : offset + size] for offset in move.offsets[:, 0]])
        rows = torch.from_numpy(pages).view(table.rows.dtype).view(-1, *table.rows.shape[1:])
        table.restore(move.indices.cpu(), rows)
