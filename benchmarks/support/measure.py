"""The page geometry, interleaved runs and temporary folders.

Unless a benchmark says otherwise, the KV has 32 layers with 8 heads of size 128 in bf16, and a page
holds 64 tokens. That makes 8 MiB a page at TP 1, and 1 MiB for one rank at TP 8. The bytes are
random, and checksums are on.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from benchmarks.support.results import ROOT, Row

LAYERS, HEADS, HEAD_DIM, PAGE_SIZE = 32, 8, 128, 64
PART_BYTES = LAYERS * 2 * PAGE_SIZE * HEAD_DIM * 2
BUILD = ROOT / "build"

Actions = dict[str, Callable[[], float]]


def run_benchmark(name: str, long: bool) -> list[Row]:
    return list(importlib.import_module(f"benchmarks.{name}").run(long))


def is_wanted(words: str) -> bool:
    """Whether `--only` asks for the rows that these words describe."""
    return set(os.environ.get("BENCHMARK_ONLY", "").lower().split()) <= set(words.lower().split())


def timed(action: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    started_s = clock()
    action()
    return clock() - started_s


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


def best_of(actions: Actions, runs: int = 2) -> Actions:
    """The fastest of a peer's settings. It is chosen on runs of its own, which are not reported."""
    best = fastest(interleave(actions, runs))
    return {best: actions[best]}


def rates(size_bytes: int, seconds: list[float]) -> list[float]:
    """In GB/s."""
    return [size_bytes / each / 1e9 for each in seconds]


def new_keys(count: int) -> list[str]:
    """Random keys in the form of SGLang's page hashes."""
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
