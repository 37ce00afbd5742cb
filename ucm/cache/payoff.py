"""Decides whether waiting for pages beats computing them. It knows no engine, and reads no clock.

A read is worth the prefill time that it avoids, less the copy to the device. It costs the time
until it ends, which includes the reads that are queued before it.

- Only the part that pays is read. A request can take its pages from RAM and the SSD, and recompute
  those that only a slow remote has. When a read is given up, the pages that have arrived are used.
- Time in the engine's queue is free. Only what is left when the request's turn comes is weighed.
- A prefill delays everything else on the GPU, and a read does not. So a read's worth is multiplied
  by one plus the number of other requests, up to 9 times on a server that only decodes and 33 times
  on one with a queue. A saturated server thus shares the work between the GPU and a slow tier.
- A hit in RAM is refused only if the copy is slower than prefill.

Nothing is kept across a restart. Until a rank has timed two reads from a tier, and a prefill of 256
tokens or a quarter of the hit, it loads, and a request waits up to the settings' fixed deadline.
So a tier that suddenly turns slow costs two overdue reads before it is expected to be.

tests/cache/simulation.py runs the decision against a simulated GPU and SSD: try a change there
first. The benchmarks `payoff_ssd` and `payoff_remote` try it on a real server.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from ucm.cache.rates import PrefillRate, QueuedRead, TierRate
from ucm.store import Outcome, Reach

# A read may be this much slower than recomputing, because so small a difference is noise.
GRACE_S = 0.01
# An overdue read is given up after PATIENCE times the time that it would save, plus SLACK_S.
PATIENCE, SLACK_S = 1.5, 0.1
# A decoding request counts for less than a waiting one, since it has had its first token. The
# other two numbers limit how many requests count, and so how long one may wait for their sake.
DECODING_WEIGHT, MOST_DECODING, MOST_OTHERS = 0.5, 16, 32
# A tier that is too slow to use is timed with a read of about PROBE_S, every PROBE_INTERVAL_S.
PROBE_S, PROBE_INTERVAL_S = 0.25, 1.0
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


class Payoff:
    """One rank's measured rates, and the decisions that follow from them.

    Set `whole_only` if a read that is cut short restores nothing, as with a recurrent state.
    """

    def __init__(self, page_size: int, whole_only: bool = False) -> None:
        self.prefill = PrefillRate()
        self.disk, self.remote = TierRate(), TierRate()
        self.copy_page_s = 0.0
        self._page_size = page_size
        self._whole_only = whole_only
        self._copied_at = -math.inf

    def prefilled(
        self, chunks: Sequence[tuple[int, int]], seconds: float, loaded_tokens: int = 0
    ) -> None:
        """A prefill step has ended. See `PrefillRate.add` for `chunks`.

        A step that may have spent much of its time waiting for `loaded_tokens` is left out.
        """
        if loaded_tokens / self._page_size * self.copy_page_s < seconds / 4:
            self.prefill.add(chunks, seconds)

    def copied(self, pages: int, seconds: float) -> None:
        """A copy to the device has ended. Only the fastest counts: others may include GPU waits."""
        if pages >= _TELLING_COPY_PAGES and seconds > 0:
            self.copy_page_s = min(seconds / pages, self.copy_page_s or math.inf)

    def saved_s(self, device_tokens: int, pages: int) -> float:
        """The prefill time of these pages, or 0 while it is not known."""
        tokens = pages * self._page_size
        return self.prefill.seconds(tokens, device_tokens) if self.prefill.knows(tokens) else 0.0

    def tokens_per_s(self) -> tuple[float | None, dict[str, float | None]]:
        """For reports: the rate of prefill, and that of each tier. None is not yet measured."""
        tokens, size = _TYPICAL_PROMPT_TOKENS, self._page_size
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

    @property
    def has_doubts(self) -> bool:
        """Whether a read could lose to recomputing. If not, `pages_to_read` need not be asked."""
        slowest_s = max(self.disk.page_s, self.remote.page_s) + self.copy_page_s
        is_slow = slowest_s > self.prefill.token_s * self._page_size
        return self.prefill.knows(1) and (is_slow or 2 * self.remote.answer_s > GRACE_S)

    def pages_to_read(self, reach: Reach, crowd: Crowd, now: float) -> int:
        """The length that pays best for a read that starts now: `ram`, `local` or `remote`."""
        if not self.prefill.knows((reach.remote - reach.ram) * self._page_size):
            return reach.remote
        best, best_gain_s, wait_s = reach.ram, -GRACE_S, 0.0
        for tier, first, end in self._legs(reach):
            read_s = max((end - first) * tier.page_s, tier.answer_s)
            wait_s = max(wait_s, max(tier.free_at - now, 0.0) + tier.answer_s + read_s)
            others = crowd.weight + self._due_soon(tier, None, reach, now)
            gain_s = self._worth_s(reach, reach.ram, end, others) + tier.work_s - wait_s
            if gain_s >= best_gain_s or not (tier.page_s or tier.answer_s):
                best, best_gain_s = end, gain_s - GRACE_S
        return best

    def may_ask_remote(self, reach: Reach) -> bool:
        """Whether the remote says what it has so quickly that asking costs next to nothing."""
        worth_s = self._worth_s(reach, reach.ram, reach.remote, 0)
        return self.remote.answer_s <= GRACE_S + worth_s / 20

    def queued_read(self, reach: Reach, first_key: object, pages: int, now: float) -> QueuedRead:
        rest_s = self._prefill_s(reach, reach.remote, reach.total)
        return QueuedRead(first_key, pages, now, rest_s)

    def verdict(
        self,
        ours: Hashable,
        reach: Reach,
        crowd: Crowd,
        waited_s: float,
        blind_s: float,
        now: float,
    ) -> Outcome:
        """Why a request that could run now should stop waiting, or PENDING if it should not.

        `ours` names its reads. `waited_s` is the time since it could first have run, and `blind_s`
        is the longest wait while a rate is still unknown.
        """
        if not self.prefill.knows((reach.remote - reach.ram) * self._page_size):
            return Outcome.TIMEOUT if waited_s > blind_s else Outcome.PENDING
        arrived: float | None = None
        wait_s = patience_s = 0.0
        pays = False
        for tier, first, end in self._legs(reach):
            read = tier.reads.get(ours)
            others = crowd.weight + self._due_soon(tier, ours, reach, now)
            free_s = read.work_ahead_s if read else 0.0
            worth_s = self._worth_s(reach, reach.ram, end, others) + free_s
            patience_s = max(patience_s, PATIENCE * worth_s + SLACK_S)
            if tier.measurements < 2:
                patience_s = max(patience_s, blind_s)
            if read is None:  # The remote has not yet said what it has.
                pays = True
            elif read.due_at > now and tier.page_s:
                if arrived is None:
                    left = min((read.due_at - now) / tier.page_s, end - first)
                    arrived = reach.ram if self._whole_only else end - left
                wait_s = max(wait_s, read.due_at - now)
                pays |= wait_s <= self._worth_s(reach, arrived, end, others) + free_s + GRACE_S
                # The read would pay if the tier had no queue, and the GPU has other work meanwhile.
                alone_s = (end - first) * tier.page_s
                pays |= crowd.ready > 0 and alone_s < self._worth_s(reach, first, end, 0)
        if wait_s:
            return Outcome.PENDING if pays else Outcome.SLOWER
        return Outcome.TIMEOUT if waited_s > patience_s else Outcome.PENDING

    @staticmethod
    def probe_pages(tier: TierRate) -> int:
        """How many pages a probe must read to time the tier's bandwidth, not just its latency."""
        seconds = max(PROBE_S, 16 * tier.answer_s)
        return max(int(seconds / max(tier.page_s, 1e-6)), 1)

    def _legs(self, reach: Reach) -> Iterator[tuple[TierRate, int, int]]:
        if reach.local > reach.ram:
            yield self.disk, reach.ram, reach.local
        if reach.remote > reach.local:
            yield self.remote, reach.local, reach.remote

    def _prefill_s(self, reach: Reach, first: float, end: float) -> float:
        size = self._page_size
        return self.prefill.seconds((end - first) * size, (reach.start + first) * size)

    def _worth_s(self, reach: Reach, first: float, end: float, others: float) -> float:
        """The longest wait that pays for these pages, if their prefill would delay `others` too."""
        saved_s = self._prefill_s(reach, first, end) - (end - first) * self.copy_page_s
        return max(saved_s, 0.0) * (1 + min(others, MOST_OTHERS))

    def _due_soon(self, tier: TierRate, ours: Hashable, reach: Reach, now: float) -> int:
        """How many other reads end soon enough that this request's prefill would delay them."""
        span_s, count = self._prefill_s(reach, reach.ram, reach.remote), 0
        for other, read in tier.reads.items():
            if read.due_at > now + span_s or count >= MOST_OTHERS:
                break
            count += other != ours and read.due_at > now - span_s
        return count
