"""Keeps a remote under its cap, although the hosts never talk to each other.

A random sample of the objects stands for all, and has its share of the cap. Each time a writer has
added 1/32 of such a share, it takes a sample, and deletes the least recently used objects in it
until 7/8 of the share is left. Nothing is counted in the remote, so no crash leaves a count wrong.
"""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ucm.store.remote.backends.base import RemoteError, Usage
from ucm.store.remote.backends.terms import Terms

SWEEPS_PER_FILL = 32
_KEPT_FRACTION = 7 / 8
_OBJECTS_PER_SWEEP = 64  # the most for which one sample of 1,000 makes room within the cap


class Stored(NamedTuple):
    idle_s: float
    size: int  # the room that it takes
    name: str


class Sample(NamedTuple):
    objects: list[Stored]
    fraction: float  # the chance that any one object had of being among them


class Sweeper:
    def __init__(
        self, terms: Terms, sample: Callable[[], Sample], delete: Callable[[Sequence[str]], int]
    ) -> None:
        self._terms = terms
        self._sample = sample
        self._delete = delete
        self._lock = threading.Lock()
        self._used_bytes = math.inf  # unknown before the first sample
        self._fraction = 1.0
        self._unswept_bytes = math.inf
        self._lifetime_s = math.inf  # about how long an unused object lasts under the cap
        self._is_full = False
        self._failure = ""

    def is_stale(self, idle_s: float, most_s: float) -> bool:
        """Whether a use is worth recording, which it is once an eighth of the life has passed."""
        return idle_s >= min(self._lifetime_s / 8, self._terms.ttl_s / 8, most_s)

    def make_room(self, count: int, size: int) -> str:
        """Returns why these objects must not be written, or nothing."""
        self._terms.refresh()
        if size > self._terms.capacity_bytes * _KEPT_FRACTION:
            return f"UCM_REMOTE_SIZE is too small for {size}-byte objects"
        with self._lock:
            self._unswept_bytes += count * size
            if is_due := self._unswept_bytes > self._period_bytes():
                self._unswept_bytes = 0
        for _ in range(1 + count // _OBJECTS_PER_SWEEP if is_due else 0):
            if not self._sweep(count * size) or self._fraction == 1:
                break
        with self._lock:
            if refusal := self._refusal(count * size):
                return refusal
            self._used_bytes += count * size
            return ""

    def give_way(self) -> None:
        """The storage filled up below the cap, so the next objects take the place of old ones."""
        self._is_full, self._unswept_bytes = True, math.inf

    def usage(self) -> Usage:
        self._terms.refresh()
        objects, fraction = self._measure()
        count, capacity_bytes = round(len(objects) / fraction), self._terms.capacity_bytes
        refusal = self._refusal(self._period_bytes())
        return Usage(round(self._used_bytes), capacity_bytes, count, refusal)

    def _refusal(self, incoming_bytes: float) -> str:
        is_over = self._used_bytes + incoming_bytes > self._terms.capacity_bytes
        return f"its cap cannot be kept: {self._failure}" if is_over and self._failure else ""

    def _period_bytes(self) -> float:
        return self._terms.capacity_bytes * self._fraction / SWEEPS_PER_FILL

    def _measure(self) -> Sample:
        objects, fraction = sample = self._sample()
        used_bytes = sum(each.size for each in objects) / fraction
        if not self._terms.has_cap:  # a default does not shrink what was filled under another cap
            cap_bytes = self._terms.capacity_bytes
            is_over = used_bytes > cap_bytes
            self._terms.adopt(round(used_bytes / _KEPT_FRACTION) if is_over else cap_bytes)
        with self._lock:
            self._used_bytes, self._fraction = used_bytes, fraction
        # S3 gives ages in whole seconds, and an age of 0 tells nothing.
        oldest_s = max((each.idle_s for each in objects if each.idle_s > 0), default=math.inf)
        self._lifetime_s = oldest_s * self._terms.capacity_bytes / max(used_bytes, 1)
        return sample

    def _sweep(self, incoming_bytes: int) -> bool:
        """Returns whether it freed anything."""
        try:
            objects, fraction = self._measure()
            size_bytes = sum(each.size for each in objects)
            share_bytes = size_bytes if self._is_full else self._terms.capacity_bytes * fraction
            excess_bytes = size_bytes + incoming_bytes * fraction - share_bytes * _KEPT_FRACTION
            self._is_full = False
            objects.sort(reverse=True)
            freed = itertools.accumulate((each.size for each in objects), initial=0)
            count = sum(before < excess_bytes for before in freed)
            left = self._delete([each.name for each in objects[:count]]) if count else 0
            self._failure = "this host may not delete old objects" if left else ""
        except RemoteError as error:
            self._failure = str(error)
            return False
        return count > 0 and not left
