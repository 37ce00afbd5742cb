"""What a report says of all requests, before it is laid out as JSON, text or HTML."""

from __future__ import annotations

import bisect
import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from typing import NamedTuple

from ucm.analysis.breaks import MOST_PLACES
from ucm.analysis.logs import SLOWEST_LOADS, TIERS, RankTotals, Summary
from ucm.analysis.tallies import Distribution, Hits

PROBLEMS = ("failed_loads", "shortened_hits", "audit_mismatches")

# A reason is worth advice once it ends this share of all hits.
_NOTABLE_SHARE = 0.1


class Figures:
    """The figures of one replica, or of several together. Each request is counted once."""

    def __init__(self, replicas: Iterable[list[RankTotals]]) -> None:
        self.hits = Hits()
        self.problems: dict[str, Counter[str]] = {kind: Counter() for kind in PROBLEMS}
        self.misses: Counter[str] = Counter()
        self.dropped_pages: Counter[tuple[str, str]] = Counter()  # by tier and reason
        self.loaded_bytes = 0
        counted: list[RankTotals] = []
        for ranks in replicas:
            counted += _counted_ranks(ranks)
            self._add_replica(ranks)
        self.loads = sum(rank.loads for rank in counted)
        self.saved_seconds = round(sum(rank.saved_ms for rank in counted) / 1000, 6)
        self.tier_tokens = {t: sum(rank.tier_tokens[t] for rank in counted) for t in TIERS}
        self.load_ms = Distribution(rank.load_ms for rank in counted)
        self.stage_ms = Distribution(rank.stage_ms for rank in counted)
        self.slowest = heapq.nlargest(SLOWEST_LOADS, (s for rank in counted for s in rank.slowest))

    def _add_replica(self, ranks: list[RankTotals]) -> None:
        for rank in ranks:
            self.hits.add(rank.hits)
            self.misses.update(rank.misses)
            self.loaded_bytes += rank.loaded_bytes
        # A problem may strike one rank or all, so a replica has as many as its worst rank.
        for kind, reasons in self.problems.items():
            worst: Counter[str] = Counter()
            for rank in ranks:
                worst |= rank.problems[kind]
            reasons.update(worst)

    def as_json(self) -> dict[str, object]:
        return {
            **_hits_as_json(self.hits),
            "loads": self.loads,
            **{f"{tier}_tokens": tokens for tier, tokens in self.tier_tokens.items()},
            "loaded_bytes": self.loaded_bytes,
            "load_ms": self.load_ms.figures(),
            "stage_ms": self.stage_ms.figures(),
            **{kind: dict(reasons) for kind, reasons in self.problems.items()},
            "saved_seconds": self.saved_seconds,
            "misses": dict(self.misses.most_common()),
        }


class Replica(NamedTuple):
    server: str  # empty if the logs are of one server
    dp_rank: int
    attn_dp_rank: int


class Report:
    def __init__(self, summary: Summary) -> None:
        self.timeline = summary.timeline
        self.incomplete_lines = summary.incomplete_lines
        self.tenants = dict(
            sorted(summary.tenants.items(), key=lambda item: (-item[1].hits.total_tokens, item[0]))
        )
        server_of = _servers_by_source(summary)
        self.ranks = [
            (Replica(server_of[rank.source], rank.dp_rank, rank.attn_dp_rank), rank.tp_rank, totals)
            for rank, totals in summary.ranks.items()
        ]
        self.ranks.sort(key=lambda rank: rank[:2])
        replicas: defaultdict[Replica, list[RankTotals]] = defaultdict(list)
        for replica, _, totals in self.ranks:
            replicas[replica].append(totals)
        self.total = Figures(replicas.values())
        self.replicas = {replica: Figures([ranks]) for replica, ranks in replicas.items()}
        self.servers = {
            server: Figures(ranks for each, ranks in replicas.items() if each.server == server)
            for server in sorted(set(server_of.values()) - {""})
        }
        for source, pages in summary.dropped.items():
            self.total.dropped_pages.update(pages)
            if server := server_of[source]:
                self.servers[server].dropped_pages.update(pages)
        loaded_tokens = sum(self.total.tier_tokens.values()) or 1
        self.places = summary.breaks.places(self.total.saved_seconds * 1000 / loaded_tokens)
        self.notes = _miss_advice(self.total.misses)
        self.notes += summary.breaks.crowd_note(self.total.hits.computed_tokens)

    def as_json(self) -> dict[str, object]:
        return {
            **self.total.as_json(),
            "dropped_pages": _dropped_as_json(self.total),
            "first_time": self.timeline.first or None,
            "last_time": self.timeline.last or None,
            "incomplete_lines": self.incomplete_lines,
            "servers": [
                {"server": name, **one.as_json(), "dropped_pages": _dropped_as_json(one)}
                for name, one in self.servers.items()
            ],
            "replicas": [
                replica._asdict() | one.as_json() for replica, one in self.replicas.items()
            ],
            "ranks": [
                replica._asdict()
                | {"tp_rank": tp_rank, "loads": totals.loads, "load_ms": totals.load_ms.figures()}
                for replica, tp_rank, totals in self.ranks
            ],
            "breaks": [place._asdict() for place in self.places[:MOST_PLACES]],
            "slowest_loads": [load._asdict() for load in self.total.slowest],
            "tenants": [
                {"tenant": name, **_hits_as_json(one.hits), "misses": dict(one.misses)}
                for name, one in self.tenants.items()
            ],
        }


def _servers_by_source(summary: Summary) -> dict[str, str]:
    """Only one rank of a replica logs matches, so a log without any is of another log's server.

    It joins the last log before it that has some. A sole server needs no name.
    """
    servers = sorted(
        {rank.source for rank, totals in summary.ranks.items() if totals.hits.requests}
    )
    sources = {rank.source for rank in summary.ranks} | summary.dropped.keys()
    if len(servers) < 2:
        return dict.fromkeys(sources, "")
    return {each: servers[max(bisect.bisect(servers, each) - 1, 0)] for each in sources}


def _dropped_as_json(figures: Figures) -> dict[str, dict[str, int]]:
    tiers: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for (tier, reason), pages in figures.dropped_pages.most_common():
        tiers[tier][reason] = pages
    return tiers


def _hits_as_json(hits: Hits) -> dict[str, object]:
    return {**asdict(hits), "hit_rate": hits.share(hits.hit_hbm_tokens + hits.hit_external_tokens)}


def _counted_ranks(ranks: list[RankTotals]) -> list[RankTotals]:
    """The ranks that log matches. If these logs lack their loads, the rank with most loads."""
    designated = [totals for totals in ranks if totals.hits.requests]
    if any(totals.loads for totals in designated):
        return designated
    return [max(ranks, key=lambda totals: totals.loads)]


class _Miss(NamedTuple):
    meaning: str
    advice: str = ""


_MISSES = {
    "complete": _Miss("No whole page was left to find."),
    "new": _Miss("The next page had not been stored."),
    "diverged": _Miss(
        "The request left a stored conversation before its end.",
        "Give 'ucm explain' such a request and the one before it, to see what changed.",
    ),
    "evicted": _Miss(
        "The next page had been evicted.",
        "A larger tier would help, and 'ucm simulate' shows by how much.",
    ),
    "expired": _Miss("The next page had expired.", "A longer UCM_TTL would help."),
    "slower": _Miss(
        "Loading more would have been slower than computing it.",
        "A faster SSD or network would help, and so would more RAM.",
    ),
    "timeout": _Miss(
        "The next page did not reach RAM in time.",
        "A faster SSD or network would help, and so would a longer UCM_STAGE_TIMEOUT_MS.",
    ),
    "tier_error": _Miss(
        "A tier failed to deliver the next page.", "'ucm status' shows each tier's health."
    ),
    "uncacheable": _Miss("The request is of a kind that cannot use the cache."),
    "recheck": _Miss("The next page was computed again, to compare it with the stored one."),
}
_NEW_AT_START = "No earlier request with this salt, adapter and model had the same first page"
_NEW_AFTER_HIT = "The request adds to an earlier prompt, or goes its own way after a shared start"
_NEVER_STORED = (
    ", or else the pages were never stored, were cleared, or left too long ago to be remembered."
)


def miss_meaning(reason: str) -> str:
    return _MISSES.get(reason, _Miss("")).meaning


def explain_miss(reason: str, prompt_tokens: int, hit_tokens: int) -> str:
    """Why one request's hit ended where it did."""
    if reason == "complete" and hit_tokens == 0:
        return f"Nothing could hit: its {prompt_tokens:,} tokens are not more than one page."
    rest = max(prompt_tokens - hit_tokens, 0)
    head = f"{rest:,} of {prompt_tokens:,} tokens were computed (miss={reason})."
    detail = _MISSES.get(reason, _Miss("")).advice
    if reason == "new":
        detail = (_NEW_AFTER_HIT if hit_tokens else _NEW_AT_START) + _NEVER_STORED
    return " ".join(filter(None, (head, miss_meaning(reason), detail)))


def _miss_advice(misses: Counter[str]) -> list[str]:
    total = misses.total()
    return [
        f"{requests / total:.0%} of requests ended their hit with miss={name}. {reason.advice}"
        for name, requests in misses.most_common()
        if (reason := _MISSES.get(name)) and reason.advice and requests >= _NOTABLE_SHARE * total
    ]
