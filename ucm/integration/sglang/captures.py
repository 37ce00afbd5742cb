"""Stores the routed experts and the indexer's top-k that SGLang captures for each KV slot.

They lie in tables in host memory, outside the KV pool, and a load must restore them too. Each table
becomes one more pool, on the one rank that answers requests.

With overlap scheduling, SGLang writes the rows of a forward pass a step after it has launched it.
In between it may offer those slots to ucm, or free them and have ucm load into them. So a
`SlotTable` remembers the writes that are still to come: a read includes them, and a restore
outlasts them.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from sglang.srt.runtime_context import get_parallel, get_resources

from ucm.cache.base import Pool
from ucm.integration.patching import Original
from ucm.integration.sglang.pools.base import FIRST_LAYER, KV, PoolSet
from ucm.store import PageFormat
from ucm.transfer import Buffer, Copier, Copy, Fence, MappedTier, Move, TransferError, open_copier
from ucm.transfer.base import FailedLoad
from ucm.transfer.device import Device, as_transfer_error
from ucm.transfer.layout import ByteArray, PoolLayout

# Each pool, with SGLang's name for its capturer.
_CAPTURERS = {"routed_experts": "experts_capturer", "indexer_topk": "indexer_capturer"}
# Far more passes than are ever in flight. SGLang never writes the rows of an idle pass.
_MAX_PASSES = 16


class Write(NamedTuple):
    slots: torch.Tensor
    rows: torch.Tensor


@dataclass
class _Pass:
    output: Any
    write: Write  # on the device
    restores: list[Write] = field(default_factory=list)  # these came after the pass


class SlotTable:
    """Only `read` may be called from another thread than the scheduler's."""

    def __init__(self, rows: torch.Tensor) -> None:
        self.rows = rows
        self._passes: deque[_Pass] = deque(maxlen=_MAX_PASSES)

    def writes_to_come(self) -> list[Write]:
        return [write for each in self._passes for write in (each.write, *each.restores)]

    def read(self, slots: torch.Tensor, to_come: Sequence[Write]) -> torch.Tensor:
        """The rows of `slots` as they are after `to_come`, whose forward passes must have ended."""
        rows = self.rows[slots]
        for write in to_come:
            written = write.slots.cpu()
            if len(wanted := torch.isin(written, slots).nonzero().flatten()):
                ordered, places = slots.sort()
                place = places[torch.searchsorted(ordered, written[wanted].to(slots.dtype))]
                rows[place] = write.rows[wanted.to(write.rows.device)].cpu()
        return rows

    @torch.inference_mode()  # SGLang may have made the table in that mode.
    def restore(self, slots: torch.Tensor, rows: torch.Tensor) -> None:
        self.rows[slots] = rows
        if self._passes:
            self._passes[-1].restores.append(Write(slots, rows))

    def expect(self, output: Any) -> None:
        self._passes.append(_Pass(output, Write(output.out_cache_loc, output.topk)))

    def finalize(self, output: Any, write: Callable[[], None]) -> None:
        """Let SGLang `write` the rows of a pass, and keep all other writes in their order."""
        if all(each.output is not output for each in self._passes):
            return write()
        while True:
            oldest = self._passes.popleft()
            if oldest.output is output:
                write()
            for slots, rows in oldest.restores:
                self.rows[slots] = rows
            if oldest.output is output:
                return None


# By the id of their rows. They outlive a linker, as SGLang's do.
_tables: dict[int, SlotTable] = {}


def table_of(host_cache: Any) -> SlotTable:
    return _tables.setdefault(id(host_cache.buffer), SlotTable(host_cache.buffer))


def forward_ended(original: Original, capturer: Any, *args: Any, **kwargs: Any) -> Any:
    output = original(capturer, *args, **kwargs)
    if output is not None and (table := _table_for(output)):
        table.expect(output)
    return output


def finalize(original: Original, output: Any) -> None:
    if table := _table_for(output):
        table.finalize(output, lambda: original(output))
    else:
        original(output)


def _table_for(output: Any) -> SlotTable | None:
    return _tables.get(id(getattr(output.host_cache, "buffer", None)))


@dataclass(frozen=True, eq=False)
class _Fence(Fence):
    to_come: Mapping[PoolLayout, Sequence[Write]] = field(default_factory=dict)


class CopierWithTables(Copier):
    """Takes the arguments of `open_copier`, and leaves the pools on the device to that copier."""

    def __init__(
        self,
        tables: Mapping[PoolLayout, SlotTable],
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


@dataclass
class Captures:
    """Only the rank that answers requests has `tables`. All ranks have the same `ingredients`."""

    tables: dict[PoolLayout, SlotTable] = field(default_factory=dict)
    ingredients: dict[str, str] = field(default_factory=dict)

    def added_to(self, pools: PoolSet) -> PoolSet:
        added = [
            Pool(layout, PageFormat(layout.name, layout.part_bytes), range(1), KV)
            for layout in self.tables
        ]
        return replace(
            pools, pools=pools.pools + added, ingredients=pools.ingredients | self.ingredients
        )

    def open_copier(self, *args: Any, **options: Any) -> Copier:
        if self.tables:
            return CopierWithTables(self.tables, *args, **options)
        return open_copier(*args, **options)


def find_captures(page_size: int) -> Captures:
    captures = Captures()
    for name, attribute in _CAPTURERS.items():
        if (capturer := getattr(get_resources(), attribute)) is None:
            continue
        captures.ingredients[name] = f"{capturer.num_layers} layers of {capturer.topk_size}"
        if get_parallel().attn_tp_rank == 0:
            table = table_of(capturer.host_cache)
            rows = Buffer.from_token_rows(table.rows, FIRST_LAYER, page_size)
            captures.tables[PoolLayout(name, [rows], page_size)] = table
    return captures
