"""Running figures whose memory does not grow with the length of a log."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta

PERCENTILES = (50, 90, 99)
EPOCH = datetime(1970, 1, 1)

_EXACT_VALUES = 2048
_MOST_STEPS = 120
# Each divides the next, so that steps merge exactly. Beyond a day they double.
_STEPS_S = (1, 5, 10, 30, 60, 300, 600, 1800, 3600, 10800, 21600, 43200, 86400)


class Distribution:
    """Exact for few distinct values; otherwise each is rounded to three significant digits."""

    def __init__(self, parts: Iterable[Distribution] = ()) -> None:
        self._counts: Counter[float] = Counter()
        self._limit = _EXACT_VALUES
        self._highest = 0.0
        for part in parts:
            self._counts.update(part._counts)
            self._highest = max(self._highest, part._highest)

    def __bool__(self) -> bool:
        return bool(self._counts)

    def add(self, values: list[float]) -> None:
        self._counts.update(values)
        self._highest = max(self._highest, max(values, default=0))
        if len(self._counts) > self._limit:
            exact, self._counts = self._counts, Counter()
            for value, count in exact.items():
                self._counts[float(f"{value:.3g}")] += count
            self._limit = 4 * len(self._counts) + _EXACT_VALUES

    def percentiles(self, percents: Iterable[int]) -> list[float]:
        """By nearest rank."""
        values = sorted(self._counts)
        ranks = list(itertools.accumulate(self._counts[value] for value in values))
        wanted = (-(-ranks[-1] * percent // 100) for percent in percents)
        return [min(values[bisect.bisect_left(ranks, rank)], self._highest) for rank in wanted]

    def figures(self) -> dict[str, float] | None:
        if not self:
            return None
        named = zip(PERCENTILES, self.percentiles(PERCENTILES), strict=True)
        return {f"p{percent}": value for percent, value in named} | {"max": self._highest}


@dataclass
class Hits:
    requests: int = 0
    total_tokens: int = 0
    hit_hbm_tokens: int = 0
    hit_external_tokens: int = 0

    def add(self, other: Hits) -> None:
        self.requests += other.requests
        self.total_tokens += other.total_tokens
        self.hit_hbm_tokens += other.hit_hbm_tokens
        self.hit_external_tokens += other.hit_external_tokens

    @property
    def computed_tokens(self) -> int:
        return max(self.total_tokens - self.hit_hbm_tokens - self.hit_external_tokens, 0)

    def share(self, tokens: int) -> float:
        return tokens / self.total_tokens if self.total_tokens else 0.0


class Timeline:
    """Hits by time, in steps that lengthen with the log. Times may come in any order."""

    def __init__(self) -> None:
        self.step_s = 1
        self.steps: dict[int, Hits] = {}
        self.first = self.last = ""

    def add(self, time: str, hits: Hits) -> None:
        try:
            time_s = (datetime.fromisoformat(time) - EPOCH) // timedelta(seconds=1)
        except ValueError:
            return
        self.first, self.last = min(self.first or time, time), max(self.last, time)
        self._add(time_s, hits)
        while len(self.steps) > _MOST_STEPS:
            self.step_s = next((step for step in _STEPS_S if step > self.step_s), 2 * self.step_s)
            shorter, self.steps = self.steps, {}
            for start_s, step in shorter.items():
                self._add(start_s, step)

    def _add(self, time_s: int, hits: Hits) -> None:
        self.steps.setdefault(time_s - time_s % self.step_s, Hits()).add(hits)
