"""Compares pages that the engine has just computed with the stored ones, on the offload worker.

Two honest computations of one page seldom give the same bytes, because batches, chunks and TP sizes
change the rounding. benchmarks/recheck_tolerance.py measures by how much, and what faults do.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ucm.cache.pools import PageRun
from ucm.store import Shelf, Store
from ucm.telemetry.events import Events
from ucm.telemetry.faults import contained
from ucm.transfer import Copier, Fence, Move

# By the bits of the model's narrowest numbers. Any quantization but fp4 counts as eight.
TOLERANCES = {16: 0.3, 8: 0.48, 4: 0.9}
LEAST_EQUAL_BYTES = 0.05  # the share in the likest buffer, where all buffers are packed
_MOST_OPEN = 256  # A request may end, or find its pages on the device, before it offers them.


class Recheck(NamedTuple):
    """Asks for the pages of `keys` to be compared. It ends when the last of them is offered."""

    number: int
    rid: str
    namespace: str
    keys: Sequence[Any]


@dataclass(slots=True)
class Comparison:
    """What one rank has found for a `Recheck`. It leaves out pages that RAM no longer had."""

    recheck: Recheck
    is_equal: dict[Any, bool] = field(default_factory=dict)  # by key
    distance: float = 0.0


def distances(stored: torch.Tensor, computed: torch.Tensor) -> torch.Tensor:
    """From [..., tokens, vectors, width], the median token's relative error: [..., vectors].

    It is 0 for equal vectors, about 1.4 for unrelated ones, and at most 2. The median passes over
    the few tokens that rounding has sent to another expert.
    """
    pair = torch.stack([stored.float(), computed.float()]).nan_to_num(0.0, 0.0, 0.0)
    length = pair.norm(dim=-1).amax(dim=0).clamp(min=1e-20)
    return ((pair[0] - pair[1]).norm(dim=-1) / length).nan_to_num(2.0).median(dim=-2).values


class Comparer:
    """Takes from `asked` and adds to `answered`, whose other ends belong to the engine's thread."""

    def __init__(
        self, copier: Copier, store: Store, events: Events, quantization: Sequence[object]
    ) -> None:
        self.asked: deque[Recheck] = deque(maxlen=_MOST_OPEN)
        self.answered: deque[Comparison] = deque()
        self._copier = copier
        self._store = store
        self._events = events
        self._bits = 4 if "fp4" in str(quantization).lower() else 8 if any(quantization) else 16
        self._open: deque[Comparison] = deque(maxlen=_MOST_OPEN)

    @contained("a recheck", None)
    def compare(
        self,
        runs: Sequence[PageRun],
        shelves: Mapping[str, Shelf],
        fence: Fence,
        has_lost_slots: Callable[[], bool],
    ) -> None:
        """Call it before `runs` are stored, or a page might be compared with itself."""
        while self.asked:
            self._open.append(Comparison(self.asked.popleft()))
        if not self._open:
            return
        # Pages that were stored before may have been restored, and prove nothing.
        runs = [run for run in runs if not run.only_if_missing]
        if any(shelf.format.chained for shelf in shelves.values()):
            runs = [run for run in runs if run.pool.format.chained]
        else:
            runs = [run for run in runs if any(run.pool.numbers)]  # windows, but no states
        offered = {key for run in runs for key in run.keys[len(run.stored_before()) :]}
        namespace = next(iter(shelves.values())).namespace
        for found in list(self._open):
            recheck = found.recheck
            if recheck.namespace != namespace or offered.isdisjoint(recheck.keys):
                continue
            if has_ended := recheck.keys[-1] in offered:
                self._open.remove(found)
            for event in fence.events:
                event.synchronize()
            for key in offered.intersection(recheck.keys):
                self._compare_page(found, key, runs, shelves)
            if has_lost_slots():  # It has read whatever the engine put there since.
                found.is_equal.clear()
            if has_ended and found.is_equal:
                self.answered.append(found)
                is_equal, pages = all(found.is_equal.values()), len(found.is_equal)
                self._events.rechecked(recheck.rid, is_equal, pages, found.distance)

    def _compare_page(
        self, found: Comparison, key: Any, runs: Sequence[PageRun], shelves: Mapping[str, Shelf]
    ) -> None:
        """The worst head of the worst layer counts. Packed buffers count only if all are packed."""
        errors, equal_shares, bits = [], [], self._bits
        for run in (run for run in runs if key in run.keys):
            for index, pair in enumerate(self._buffers(run, key, shelves[run.pool.name])):
                if numbers := run.pool.numbers and run.pool.numbers[index]:
                    shape = len(run.pool.parts), -1, numbers.vectors, numbers.width
                    stored, computed = (each.view(numbers.dtype).view(shape) for each in pair)
                    bits = min(bits, 8 * numbers.dtype.itemsize)
                    errors.append(float(distances(stored, computed).max()))
                else:
                    equal_shares.append(float((pair[0] == pair[1]).float().mean()))
        if errors:
            found.is_equal[key] = max(errors) <= TOLERANCES[bits]
            found.distance = max(found.distance, *errors)
        elif equal_shares:
            found.is_equal[key] = max(equal_shares) >= LEAST_EQUAL_BYTES
            found.distance = max(found.distance, 1 - max(equal_shares))

    def _buffers(self, run: PageRun, key: Any, shelf: Shelf) -> Iterator[list[torch.Tensor]]:
        """The stored and the computed bytes of each buffer, as [parts, bytes]."""
        layout, size = run.pool.layout, run.pool.layout.part_bytes
        with shelf.pin([key]) as pins:
            if (pins.offsets < 0).any():
                return
            data = bytearray().join(self._store.memory[at : at + size] for at in pins.offsets[0])
        stored = torch.frombuffer(data, dtype=torch.uint8).view(-1, size)
        first = run.keys.index(key) * layout.page_size
        move = Move(layout, run.slots[first : first + layout.page_size], pins.offsets)
        computed = torch.from_numpy(self._copier.read_back(move)[0])
        for start, end in zip(layout.starts, layout.starts[1:], strict=False):
            yield [each[:, start:end].clone() for each in (stored, computed)]
