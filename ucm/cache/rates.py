"""How fast this server computes pages, and how fast a tier delivers them, as it has measured."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ucm.store import Tier

# Once a step of this many tokens has been timed, the rate is trusted for prompts of any length.
TELLING_TOKENS = 256
# Fitting takes some 400 microseconds, so after the first steps it is done only now and then.
_EAGER_STEPS, _STEPS_A_FIT = 16, 32
# Each round of a fit weighs the steps by what the round before expects of them.
_ROUNDS = 3
# A size that no longer occurs fades, but never wholly: nothing newer may tell of such steps.
_HALF_LIFE_STEPS, _OLD_WEIGHT = 512, 0.3
# The fit tries these sets of terms in turn, until no time comes out negative. Term 0 is the time
# for a token, 1 for a pair of tokens and 2 for a step.
_TERMS = ([0, 1, 2], [0, 2], [0, 1], [0])
# Up to this much of any read goes to waking threads and polling, and is not the tier's fault.
_FIXED_S = 0.003
# A read may be this much later than expected, or slower than recomputing: so little is noise.
GRACE_S = 0.01
# The measured rate counts as much as this share of the reads that are running.
_MEASURED_SHARE = 1 / 4


class _Step(NamedTuple):
    tokens: int
    pairs: int
    seconds: float
    number: int


class PrefillRate:
    """A step takes a time of its own, a time for each token, and one for each pair of tokens.

    The pairs stand for attention, in which every token looks at those before it.
    """

    def __init__(self) -> None:
        self.token_s = self.pair_s = self.step_s = 0.0
        # The latest steps of each size, so that many small steps cannot crowd out the large ones.
        self._steps: dict[tuple[int, int], deque[_Step]] = {}
        self._count = self._most_tokens = 0

    def add(self, chunks: Sequence[tuple[int, int]], seconds: float) -> None:
        """For each request of a step, `chunks` has its new tokens and the tokens before them."""
        tokens = sum(new for new, _ in chunks)
        if tokens <= 0 or seconds <= 0:
            return
        pairs = sum(new * (before + new // 2) for new, before in chunks)
        size = tokens.bit_length() // 2, (pairs // tokens).bit_length() // 2
        is_new_size = size not in self._steps
        self._count += 1
        steps = self._steps.setdefault(size, deque(maxlen=5))
        steps.append(_Step(tokens, pairs, seconds, self._count))
        self._most_tokens = max(self._most_tokens, tokens)
        if is_new_size or self._count <= _EAGER_STEPS or self._count % _STEPS_A_FIT == 0:
            self._fit()

    def knows(self, tokens: int) -> bool:
        return self._most_tokens >= max(min(tokens // 4, TELLING_TOKENS), 1)

    def seconds(self, tokens: float, before: float) -> float:
        """What `tokens` more tokens, after `before` others, add to a step."""
        return tokens * (self.token_s + self.pair_s * (before + tokens / 2))

    def _fit(self) -> None:
        """Minimises the relative errors of each size's median step. Old steps count for less.

        An error is relative to the longer of a step's own time and the time expected of it. So no
        step can pull the rate far, whether it compiled kernels or was timed too short.
        """
        tokens, pairs, seconds, numbers = np.array([*map(_median, self._steps.values())]).T
        terms = np.stack([tokens, pairs, np.ones_like(tokens)], axis=1)
        freshness = np.maximum(0.5 ** ((self._count - numbers) / _HALF_LIFE_STEPS), _OLD_WEIGHT)
        least_s = seconds.min()  # Most of a short step is not for its tokens.
        expected = least_s + tokens * np.quantile(
            (seconds - least_s) / tokens, 0.25, method="lower"
        )
        for _ in range(_ROUNDS):
            weights = freshness * seconds / np.maximum(seconds, expected) ** 2
            times = _solve(terms * weights[:, None], seconds * weights)
            expected = terms @ times
        self.token_s, self.pair_s, self.step_s = times.tolist()


def _median(steps: Sequence[_Step]) -> _Step:
    return sorted(steps, key=lambda step: step.seconds / step.tokens)[len(steps) // 2]


def _solve(rows: NDArray[np.float64], seconds: NDArray[np.float64]) -> NDArray[np.float64]:
    """The time for each term, by least squares. None is negative.

    If the rows cannot tell the terms apart, a small penalty on the other two makes the time count
    as time for each token.
    """
    scale = np.sqrt((rows * rows).sum(axis=0)) + 1e-9
    rows = rows / scale
    products, sums = rows.T @ rows + np.diag([0, 1e-3, 1e-3]), rows.T @ seconds
    for terms in _TERMS:
        times = np.zeros(3)
        times[terms] = np.linalg.solve(products[terms][:, terms], sums[terms])
        if times.min() >= 0:
            break
    return times / scale


class Read(Protocol):
    """One request's read from one tier. `ucm.store.Leg` explains the fields."""

    tier: Tier
    key: object
    gap: range
    is_coarse: bool
    left: float
    arrived: float
    started_at: float


class Forecast(NamedTuple):
    wait_s: float  # how long a read will still take
    alone_s: float  # and would, if none were ahead of it
    work_ahead_s: float = 0.0  # how long their requests will then keep the GPU busy


class TierRate:
    """A lower tier's speed, and when the reads that it has been given will end.

    Of the last two measurements the better one counts. So one hiccup costs no hit, and one fast
    read brings a slow tier back. Until there are two, the tier counts as infinitely fast.
    """

    def __init__(self) -> None:
        self.page_s = 0.0
        self.answer_s = 0.0  # how long the tier takes to say which pages it has
        self.delivered_page_s = 0.0  # for reports: the latest measurement as it was
        # Oldest first, each with the time that the rest of its request's prompt will take.
        self.reads: dict[Read, float] = {}
        self.measurements = 0
        self._last_page_s = self._last_answer_s = 0.0
        self._ended_at = -math.inf
        self._busy_s, self._pages, self._ended_reads = 0.0, 0.0, 0
        self._due_pages: dict[object, float] = {}  # what it must read until each key is whole
        self._work_ahead_s: dict[Read, float] = {}
        self._present_page_s = self._late_s = 0.0

    def answered(self, seconds: float) -> None:
        self.answer_s, self._last_answer_s = min(seconds, self._last_answer_s), seconds

    def delivered(self, pages: float, started_at: float, ended_at: float, is_late: bool) -> None:
        """Reads that overlap share the tier, so they are added up and measured together."""
        if not pages and not is_late:
            return  # It was given up before its turn.
        self._busy_s += max(ended_at - max(started_at, self._ended_at), 0.0)
        self._ended_at = max(self._ended_at, ended_at)
        self._pages += pages
        self._ended_reads += 1
        running = sum(read.key is not None for read in self.reads)
        if is_late or not running or (self._busy_s >= 1.0 and self._ended_reads >= running):
            self._measure(self._pages, self._busy_s)
            self._busy_s, self._pages, self._ended_reads = 0.0, 0.0, 0

    def survey(self, now: float) -> None:
        """Takes in how far `reads` have come. The methods below answer as of then."""
        left: dict[object, float] = {}
        arrived: dict[object, float] = {}
        started_at = now
        for read in self.reads:
            if read.key is not None:
                left[read.key] = max(left.get(read.key, 0.0), read.left)
                arrived[read.key] = max(arrived.get(read.key, 0.0), read.arrived)
                started_at = min(started_at, read.started_at + self.answer_s)
        self._due_pages = dict(zip(left, itertools.accumulate(left.values()), strict=True))
        work_s = itertools.accumulate(self.reads.values(), initial=0.0)
        self._work_ahead_s = dict(zip(self.reads, work_s, strict=False))
        busy_s = self._busy_s + now - max(started_at, self._ended_at)
        pages = self._pages + sum(arrived.values())
        self._late_s = busy_s - pages * self.page_s
        weight = max(_MEASURED_SHARE * (sum(left.values()) + sum(arrived.values())), 1.0)
        seconds = weight * self.page_s + max(busy_s - self.answer_s - GRACE_S, 0.0)
        self._present_page_s = seconds / (weight + pages)

    def as_measured(self, read: Read, now: float) -> Forecast:
        return self._forecast(read, self.page_s, self.answer_s - (now - read.started_at))

    def as_at_present(self, read: Read, now: float) -> Forecast:
        """This soon follows a tier that has changed its speed, and also one that has a hiccup."""
        waited_s = now - read.started_at
        answer_s = max(self.answer_s - waited_s, self.overdue_s(waited_s) / _MEASURED_SHARE)
        return self._forecast(read, self._present_page_s, answer_s)

    def overdue_s(self, waited_s: float) -> float:
        """By how much an answer that has taken this long is late."""
        return waited_s - 2 * self.answer_s - GRACE_S

    def knows(self, read: Read) -> bool:
        """Whether it has twice measured what the read is waiting for."""
        return self.measurements >= 2 or (read.key is None and self.answer_s > 0)

    def late_s(self, read: Read, now: float) -> float:
        """By how much the tier has fallen behind its measured speed."""
        return now - read.started_at if read.key is None else self._late_s

    def _forecast(self, read: Read, page_s: float, answer_s: float) -> Forecast:
        if read.key is None:  # Most prompts are new, so there will be nothing to read.
            return Forecast(max(answer_s, 0.0), max(answer_s, 0.0))
        wait_s = self._due_pages.get(read.key, read.left) * page_s
        return Forecast(wait_s, read.left * page_s, self._work_ahead_s.get(read, 0.0))

    def _measure(self, pages: float, seconds: float) -> None:
        """A short read is mostly latency, so it only bounds the rate. The estimate moves to fit."""
        at_least = max(seconds - _FIXED_S - 2 * self.answer_s, 0.0) / max(pages, 1)
        at_most = seconds / pages if pages else math.inf
        page_s = min(max(self.page_s, at_least), at_most)
        self.page_s, self._last_page_s = min(page_s, self._last_page_s), page_s
        self.delivered_page_s = seconds / max(pages, 1)
        self.measurements += 1
