"""What all benchmarks share: the geometry, interleaved runs and the shape of a result."""

from __future__ import annotations

import contextlib
import importlib
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

LAYERS, HEADS, HEAD_DIM, PAGE_SIZE = 32, 8, 128, 64
PART_BYTES = LAYERS * 2 * PAGE_SIZE * HEAD_DIM * 2
BUILD = Path(__file__).resolve().parents[1] / "build"

Row = dict[str, Any]


def row(
    measure: str,
    unit: str,
    ours: list[float],
    reference_name: str,
    reference: list[float],
    target: float | None = None,
    *,
    at_most: bool = False,
) -> Row:
    """`ratio` is ours over the reference, by medians. It must reach `target`, or stay below it."""
    return {
        "measure": measure,
        "unit": unit,
        "ours": ours,
        "reference_name": reference_name,
        "reference": reference,
        "ratio": statistics.median(ours) / statistics.median(reference),
        "target": target,
        "at_most": at_most,
    }


def run_suite(name: str, quick: bool) -> list[Row]:
    return importlib.import_module(f"benchmarks.{name}").run(quick)


def timed(action: Callable[[], object]) -> float:
    started_s = time.perf_counter()
    action()
    return time.perf_counter() - started_s


def interleave(actions: Mapping[str, Callable[[], float]], runs: int) -> dict[str, list[float]]:
    """What each action returns in each run, after one to warm up. The first place rotates."""
    samples: dict[str, list[float]] = {name: [] for name in actions}
    names = list(actions)
    for run in range(runs + 1):
        for name in names[run % len(names) :] + names[: run % len(names)]:
            samples[name].append(actions[name]())
    return {name: taken[1:] for name, taken in samples.items()}


def fastest(seconds: Mapping[str, list[float]]) -> str:
    return min(seconds, key=lambda name: statistics.median(seconds[name]))


def new_keys(count: int) -> list[str]:
    """Like SGLang's page hashes."""
    text = os.urandom(32 * count).hex()
    return [text[at : at + 64] for at in range(0, len(text), 64)]


@contextlib.contextmanager
def folders() -> Iterator[tuple[Path, Path]]:
    """Temporary folders in shared memory and on the checkout's disk."""
    BUILD.mkdir(exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix="ucm-bench-", dir="/dev/shm") as ram,
        tempfile.TemporaryDirectory(prefix="bench-", dir=BUILD) as disk,
    ):
        yield Path(ram), Path(disk)
