"""Reads a sample of loads back from the device and compares them with the store's checksums."""

from __future__ import annotations

import random
from collections.abc import Sequence

import numpy as np

from ucm.store import Shelf
from ucm.telemetry.events import Events
from ucm.telemetry.faults import report_fault
from ucm.transfer import Copier, Move

# Reading back takes device memory outside the engine's budget, so it goes a little at a time.
READ_BACK_BYTES = 64 << 20


class Audit:
    def __init__(self, rate: float, copier: Copier, events: Events) -> None:
        self._rate = rate
        self._copier = copier
        self._events = events
        self._random = random.Random()  # Engines seed the module's generator, and rely on it.

    def samples(self) -> bool:
        return self._rate > 0 and self._random.random() < self._rate

    def check(self, rid: str, moves: Sequence[tuple[Shelf, Move]]) -> bool:
        """False if the device holds other bytes than were stored. The load must have finished."""
        intact = True
        for shelf, move in moves:
            try:
                wrong_pages = self._wrong_pages(shelf, move)
            except Exception as error:
                report_fault("an audit", error)
                continue
            self._events.audited(rid, shelf.format.pool, len(move.offsets), wrong_pages)
            intact &= wrong_pages == 0
        return intact

    def _wrong_pages(self, shelf: Shelf, move: Move) -> int:
        layout = move.layout
        step = max(1, READ_BACK_BYTES // (layout.part_bytes * move.offsets.shape[1]))
        wrong = 0
        for start in range(0, len(move.offsets), step):
            offsets = move.offsets[start : start + step]
            indices = move.indices[start * layout.page_size : (start + step) * layout.page_size]
            payloads = self._copier.read_back(Move(layout, indices, offsets))
            matches = shelf.checksums_match(offsets, payloads).reshape(offsets.shape)
            wrong += int(np.count_nonzero(~matches.all(axis=1)))
        return wrong
