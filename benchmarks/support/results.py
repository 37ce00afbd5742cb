"""A row of a results table, and the files that hold the rows of each benchmark."""

from __future__ import annotations

import json
import math
import os
import platform
import re
import shutil
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
SAVED = ROOT / "build" / "bench"
PUBLISHED = ROOT / "benchmarks" / "results"


class Spread(NamedTuple):
    median: float
    low: float
    high: float


@dataclass(frozen=True)
class Row:
    measure: str
    unit: str
    ours: Spread
    reference_name: str = ""
    reference: Spread | None = None
    ratio: Spread | None = None
    target: float | None = None
    at_most: bool = False

    @property
    def verdict(self) -> str:
        """The median decides. If the target lies inside the interval, another run may differ."""
        assert self.ratio is not None and self.target is not None
        met = [each <= self.target if self.at_most else each >= self.target for each in self.ratio]
        return ("met" if met[0] else "missed") + ("" if len(set(met)) == 1 else ", within noise")


def spread(samples: Sequence[float]) -> Spread:
    """The median and its 95% confidence interval, which for under 9 samples is their range."""
    ordered, count = sorted(samples), len(samples)
    outside, chance = 0, 1 / 2**count
    while (chance := chance + math.comb(count, outside + 1) / 2**count) <= 0.025:
        outside += 1
    figures = statistics.median(ordered), ordered[outside], ordered[-1 - outside]
    return Spread(*(float(f"{figure:.5g}") for figure in figures))


def row(
    measure: str,
    unit: str,
    ours: Sequence[float],
    reference_name: str = "",
    reference: Sequence[float] = (),
    target: float | None = None,
    *,
    at_most: bool = False,
) -> Row:
    """Compares ucm's samples with those of a reference, if there is one.

    Each sample is divided by the reference's sample of the same run, so that a drift in the
    machine's speed cancels. A reference of one sample, such as a fixed limit, serves all runs.
    The ratio must reach `target`, or stay below it if `at_most`, which says that less is better.
    """
    if not reference:
        return Row(measure, unit, spread(ours))
    divisors = list(reference) * len(ours) if len(reference) == 1 else reference
    ratio = spread([mine / theirs for mine, theirs in zip(ours, divisors, strict=True)])
    compared = reference_name, spread(reference), ratio
    return Row(measure, unit, spread(ours), *compared, target, at_most)


@dataclass(frozen=True)
class Result:
    machine: str
    rows: list[Row]


def save(name: str, rows: list[Row], is_part: bool = False) -> None:
    """A part replaces only its own rows of the last run."""
    if is_part and (path := SAVED / f"{name}.json").exists():
        rows = list({(r.measure, r.reference_name): r for r in _read(path).rows + rows}.values())
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"
    lines = ",\n".join(json.dumps(asdict(each), ensure_ascii=False) for each in rows)
    SAVED.mkdir(parents=True, exist_ok=True)
    text = f'{{"machine": {json.dumps(machine)}, "rows": [\n{lines}\n]}}\n'
    (SAVED / f"{name}.json").write_text(text)


def adopt(names: Iterable[str]) -> None:
    """Makes the last run of these benchmarks the published one, for those that have run."""
    PUBLISHED.mkdir(exist_ok=True)
    for name in names:
        if (path := SAVED / f"{name}.json").exists():
            shutil.copy(path, PUBLISHED)


def published() -> dict[str, Result]:
    return {path.stem: _read(path) for path in sorted(PUBLISHED.glob("*.json"))}


def _read(path: Path) -> Result:
    saved = json.loads(path.read_text())
    rows = [
        Row(**{key: Spread(*v) if isinstance(v, list) else v for key, v in fields.items()})
        for fields in saved["rows"]
    ]
    return Result(saved["machine"], rows)
