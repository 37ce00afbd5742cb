"""Where in their prompts requests left a stored conversation, and what that cost."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

MOST_PLACES = 10
_MOST_POSITIONS = 1 << 14  # Hits end on whole pages, so a real log has fewer.
# A position is a place of its own from this share of the cost. The others are ranked in ranges.
_OWN_PLACE_SHARE = 0.05
# Hits that end as `new` at one position are worth a note from so many, and this share of prefill.
_CROWD_REQUESTS, _CROWD_SHARE = 10, 0.25


@dataclass
class _Tally:
    requests: int = 0
    abandoned_tokens: int = 0
    lost_tokens: int = 0  # those abandoned tokens in whose place a request computed others
    timed_tokens: int = 0  # of those, the ones that a server has given a time for
    timed_ms: float = 0.0
    costliest: tuple[int, str] = (0, "")  # a request's lost tokens, and its id

    def add(self, other: _Tally) -> None:
        self.requests += other.requests
        self.abandoned_tokens += other.abandoned_tokens
        self.lost_tokens += other.lost_tokens
        self.timed_tokens += other.timed_tokens
        self.timed_ms += other.timed_ms
        self.costliest = max(self.costliest, other.costliest)


class Place(NamedTuple):
    """The hits of these requests ended after `first_token` to `last_token` tokens."""

    first_token: int
    last_token: int
    requests: int
    abandoned_tokens: int
    lost_tokens: int
    lost_seconds: float | None  # None if the logs give no speed of prefill
    request_id: str  # of the one that lost most


@dataclass
class Breaks:
    _by_position: defaultdict[int, _Tally] = field(default_factory=lambda: defaultdict(_Tally))
    _new_requests: Counter[int] = field(default_factory=Counter)
    _new_tokens: Counter[int] = field(default_factory=Counter)

    def add(self, rid: str, tokens: int, hit: int, abandoned: int, lost_ms: float) -> None:
        """A request with `miss=diverged`. `lost_ms` is 0 until its server has timed a prefill."""
        lost = max(min(abandoned, tokens - hit), 0)
        if hit not in self._by_position and len(self._by_position) >= _MOST_POSITIONS:
            hit = 1 << hit.bit_length() >> 1
        timed = lost if lost_ms else 0
        self._by_position[hit].add(_Tally(1, abandoned, lost, timed, lost_ms, (lost, rid)))

    def add_new(self, tokens: int, hit: int) -> None:
        """A request with `miss=new`."""
        if hit in self._new_requests or len(self._new_requests) < _MOST_POSITIONS:
            self._new_requests[hit] += 1
            self._new_tokens[hit] += tokens - hit

    def places(self, token_ms: float) -> list[Place]:
        """All of them, the costliest first. `token_ms` serves if no break has been timed."""
        whole = _Tally()
        for tally in self._by_position.values():
            whole.add(tally)
        if whole.timed_tokens:
            token_ms = whole.timed_ms / whole.timed_tokens

        def cost(tally: _Tally) -> float:
            return tally.timed_ms + (tally.lost_tokens - tally.timed_tokens) * (token_ms or 1)

        groups: defaultdict[int, list[int]] = defaultdict(list)  # Each range is twice the last.
        for position, tally in sorted(self._by_position.items()):
            stands_alone = cost(tally) >= _OWN_PLACE_SHARE * cost(whole)
            groups[position if stands_alone else ~position.bit_length()].append(position)
        ranked = []
        for positions in groups.values():
            total = _Tally()
            for position in positions:
                total.add(self._by_position[position])
            seconds = round(cost(total) / 1000, 6) if token_ms else None
            counts = total.requests, total.abandoned_tokens, total.lost_tokens
            place = Place(positions[0], positions[-1], *counts, seconds, total.costliest[1])
            ranked.append((-cost(total), place))
        return [place for _, place in sorted(ranked)]

    def crowd_note(self, computed_tokens: int) -> list[str]:
        """A part that differs in every request reads as `new`, as it does after a system prompt."""
        return [
            f"{self._new_requests[position]:,} requests with miss=new ended their hit after "
            f"{position:,} tokens, and make up {tokens / computed_tokens:.0%} of all prefill. That "
            "is to be expected if they begin new conversations. If they are later turns, something "
            "there changes each time, such as a timestamp, and 'ucm explain' shows what."
            for position, tokens in self._new_tokens.most_common(1)
            if self._new_requests[position] >= _CROWD_REQUESTS
            and tokens >= _CROWD_SHARE * computed_tokens > 0
        ]
