"""Decides how much of a prefix to compute while it is read. It knows no engine, and no clock.

    ├── device ──┼── head: computed ──▶        gap        ◀── tail: read into RAM ──┤

Every prefix is read. While the GPU has nothing better to do, its request computes the head, a chunk
at a time, and takes the tail as a hit once the two have met. The speeds decide only how long a
chunk is, so that it ends when the tier gets there. A wrong guess costs at most that chunk.

- A prefill delays everything else on the GPU, and a read does not. So a read's worth is multiplied
  by one plus the number of other requests, up to 9 times on a server that only decodes and 33 times
  on one with a queue. Time in that queue is free.
- A request that cannot compute a head is read from the front. It waits while the read is worth it,
  and then takes what has arrived.
- A hit in RAM is refused only if the copy is slower than prefill.

Nothing is kept across a restart. Until a rank has timed a prefill of 256 tokens or a quarter of the
hit, and two reads from a tier, a request may wait up to the settings' fixed deadline.

tests/cache/simulation.py runs the decisions against a simulated GPU and SSD: try a change there
first. The benchmarks `payoff_ssd` and `payoff_remote` try them on real servers.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from typing import NamedTuple

from ucm.cache.rates import GRACE_S, TELLING_TOKENS, PrefillRate, Read, TierRate
from ucm.store import Tier

# An overdue read is given up after PATIENCE times the time that it would save, plus SLACK_S.
PATIENCE, SLACK_S = 1.5, 0.1
# Beside a read that takes less than this share of a prefill's time, a head would gain too little.
# The share doubles while the tier reads for other requests too, which the head might delay.
FAST_SHARE = 1 / 5
# A decoding request counts for less than a waiting one, since it has had its first token. The
# other two numbers limit how many requests count, and so how long one may wait for their sake.
DECODING_WEIGHT, MOST_DECODING, MOST_OTHERS = 0.5, 16, 32
COPY_PROBE_INTERVAL_S = 5.0
_TELLING_COPY_PAGES = 8  # A shorter copy is mostly overhead, and is not timed.
_TYPICAL_PROMPT_TOKENS = 2048


class Crowd(NamedTuple):
    """The server's other requests: those that could be admitted now, and those that run."""

    ready: int = 0
    decoding: int = 0

    @property
    def weight(self) -> float:
        return self.ready + DECODING_WEIGHT * min(self.decoding, MOST_DECODING)


class Wait(NamedTuple):
    """A request that the scheduler has room for. Pages count from the start of the request."""

    reads: Sequence[Read]  # those with a gap, in the order of the prefix
    start: int  # where its hit would end now
    end: int  # and where it will once they have ended
    crowd: Crowd
    now: float


class Payoff:
    """One rank's measured rates, and the decisions that follow from them."""

    def __init__(self, page_size: int) -> None:
        self.prefill = PrefillRate()
        self.disk, self.remote = TierRate(), TierRate()
        self.tiers = {Tier.DISK: self.disk, Tier.REMOTE: self.remote}
        self.copy_page_s = 0.0
        self.page_size = page_size
        self._copied_at = -math.inf
        self._busy_until = -math.inf  # with the pages that are computed in place of a read

    def prefilled(
        self, chunks: Sequence[tuple[int, int]], seconds: float, loaded_tokens: int = 0
    ) -> None:
        """A prefill step has ended. See `PrefillRate.add` for `chunks`.

        A step that may have spent much of its time waiting for `loaded_tokens` is left out.
        """
        if loaded_tokens / self.page_size * self.copy_page_s < seconds / 4:
            self.prefill.add(chunks, seconds)

    def copied(self, pages: int, seconds: float) -> None:
        """A copy to the device has ended. Only the fastest counts: others may include GPU waits."""
        if pages >= _TELLING_COPY_PAGES and seconds > 0:
            self.copy_page_s = min(seconds / pages, self.copy_page_s or math.inf)

    def saved_s(self, device_tokens: int, pages: int) -> float:
        """The prefill time of these pages, or 0 while it is not known."""
        tokens = pages * self.page_size
        return self.prefill.seconds(tokens, device_tokens) if self.prefill.knows(tokens) else 0.0

    def tokens_per_s(self) -> tuple[float | None, dict[str, float | None]]:
        """For reports: the rate of prefill, and that of each tier. None is not yet measured."""
        tokens, size = _TYPICAL_PROMPT_TOKENS, self.page_size
        prefill_s = self.prefill.seconds(tokens, 0) if self.prefill.knows(tokens // 8) else 0.0
        page_s = {"host": self.copy_page_s}
        page_s |= {"disk": self.disk.delivered_page_s, "remote": self.remote.delivered_page_s}
        loads = {tier: size / seconds if seconds else None for tier, seconds in page_s.items()}
        return tokens / prefill_s if prefill_s else None, loads

    def copy_pays(self, device_tokens: int, pages: int, now: float) -> bool:
        """Whether to take a hit in RAM. One is taken now and then, to measure the copy again."""
        copy_s = pages * self.copy_page_s - GRACE_S
        if copy_s <= 0 or now - self._copied_at > COPY_PROBE_INTERVAL_S:
            return True
        return not 0 < self.saved_s(device_tokens, pages) < copy_s

    def begin_copy(self, now: float) -> None:
        self._copied_at = now

    def head_end(self, wait: Wait, is_first: bool) -> int:
        """The page up to which the request should compute now, or 0 if it should wait."""
        if not wait.reads:
            return 0
        read, crowd = wait.reads[0], wait.crowd
        gap, tier = read.gap, self.tiers[read.tier]
        wait_s, alone_s, ahead_s = tier.as_at_present(read, wait.now)
        if not self._knows(wait):  # A short head tells how fast the GPU is.
            end = wait.start + math.ceil(TELLING_TOKENS / self.page_size)
            is_due = is_first and wait_s > SLACK_S and not crowd.weight and end < gap.stop
            return end if is_due else 0
        share = FAST_SHARE * min(len(tier.reads), 2) + crowd.weight
        is_fast = alone_s < share * self._prefill_s(gap.start, gap.stop)
        if crowd.ready or is_fast or read.is_coarse:
            return 0 if self.is_worth_waiting(wait) else gap.stop
        spare_s = wait_s - ahead_s - self._backlog_s(wait.now) - self.prefill.step_s
        page_s = alone_s / len(gap)

        def is_read_sooner(page: int) -> bool:
            return self._prefill_s(wait.start, page + 1) > spare_s - (page - gap.start) * page_s

        end = gap.start + bisect.bisect(gap, False, key=is_read_sooner)
        gain_s = spare_s - self._prefill_s(wait.start, end)
        if end < gap.stop:
            gain_s = min(gain_s, (end - gap.start) * page_s)
        return end if end > gap.start and gain_s >= GRACE_S else 0

    def is_worth_a_step(self, first: int, end: int) -> bool:
        """Whether these pages are worth interrupting a prefill for."""
        return self._worth_s(first, end) > self.prefill.step_s + GRACE_S or not self.prefill.token_s

    def computes(self, first: int, end: int, now: float) -> None:
        """The engine will compute these pages, although a tier has them."""
        self._busy_until = now + self._backlog_s(now) + self._prefill_s(first, end)

    def is_worth_waiting(self, wait: Wait) -> bool:
        """Whether any of the reads will end sooner than the GPU could compute up to its end."""
        wait_s = 0.0
        for read in wait.reads if self._knows(wait) else ():
            tier, worth_s = self.tiers[read.tier], self._worth_s(wait.start, read.gap.stop)
            due_s, alone_s, ahead_s = tier.as_measured(read, wait.now)
            wait_s = max(wait_s, due_s)
            # The reads that end during that prefill are of requests that it would delay.
            others = wait.crowd.weight + min(len(tier.reads) - 1, worth_s / max(alone_s, 1e-9))
            if wait_s <= ahead_s + self._backlog_s(wait.now) + _times(worth_s, others) + GRACE_S:
                return True
            if wait.crowd.ready and alone_s < worth_s:
                return True  # Only the tier's queue is long, and the GPU has other work meanwhile.
        return not wait_s

    def is_overdue(self, wait: Wait, waited_s: float, blind_s: float) -> bool:
        """`blind_s` is the longest wait while a rate is still unknown."""
        if not self._knows(wait):
            return waited_s > blind_s
        tiers = [(self.tiers[read.tier], read) for read in wait.reads]
        late_s = max((tier.late_s(read, wait.now) for tier, read in tiers), default=waited_s)
        worth_s = _times(self._worth_s(wait.start, wait.end), wait.crowd.weight)
        is_blind = not all(tier.knows(read) for tier, read in tiers)
        return min(waited_s, late_s) > max(PATIENCE * worth_s + SLACK_S, blind_s * is_blind)

    def _knows(self, wait: Wait) -> bool:
        return self.prefill.knows((wait.end - wait.start) * self.page_size)

    def _backlog_s(self, now: float) -> float:
        """A scheduler runs ahead of its GPU, so a chunk may begin well after it is chosen."""
        return max(self._busy_until - now, 0.0)

    def _prefill_s(self, first: int, end: int) -> float:
        return self.prefill.seconds(max(end - first, 0) * self.page_size, first * self.page_size)

    def _worth_s(self, first: int, end: int) -> float:
        return max(self._prefill_s(first, end) - max(end - first, 0) * self.copy_page_s, 0.0)


def _times(worth_s: float, others: float) -> float:
    """The longest wait that pays, if a prefill would delay `others` too."""
    return worth_s * (1 + min(others, MOST_OTHERS))
