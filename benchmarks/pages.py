"""Filling pages with random bytes, and timing their return from a lower tier."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from benchmarks.measure import PART_BYTES, timed
from ucm.store import Need, Shelf, admin


def fill(shelf: Shelf, offsets: NDArray[np.int64]) -> None:
    memory, rng = np.frombuffer(shelf.store.memory, np.uint64), np.random.default_rng()
    for at in offsets.ravel() // 8:
        memory[at : at + PART_BYTES // 8] = rng.bit_generator.random_raw(PART_BYTES // 8)


def stage_s(tier: str, shelf: Shelf, keys: list[str]) -> float:
    """From the call until every page has come from `tier`, and is verified and pinned."""
    store = shelf.store
    admin.clear(store.options, ["host"], shelf.namespace)
    before = store.stats()[tier].read_bytes

    def stage() -> None:
        with store.stage(keys, [Need(shelf)], 600) as staging:
            staging.wait()

    elapsed_s = timed(stage)
    assert store.stats()[tier].read_bytes - before == len(keys) * len(shelf.parts) * PART_BYTES
    return elapsed_s
