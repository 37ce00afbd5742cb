"""What a report says of all requests or of one, before it is laid out as JSON, text or HTML."""

from __future__ import annotations

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from typing import NamedTuple

from ucm.analysis.logs import (
    SLOWEST_LOADS,
    TIERS,
    Event,
    Rank,
    RankTotals,
    Summary,
    event_at,
    starts_of_events,
)
from ucm.analysis.tallies import Distribution, Hits
from ucm.logger import escape

PROBLEMS = ("failed_loads", "shortened_hits", "audit_mismatches")

_MOST_EVENTS = 1000
_TOKEN_FIELDS = ("total_tokens", "hit_hbm_tokens", "hit_external_tokens")

_SENTENCES = {
    "CacheMatch": "Of {total_tokens} prompt tokens, {hit_hbm_tokens} were on the device and "
    "{hit_external_tokens} in ucm.",
    "CacheRematch": "Matched again at {sequence_tokens} tokens: {hit_hbm_tokens} on the device, "
    "{hit_external_tokens} in ucm.",
    "LookUp": "Looked up {remaining_query_pages} pages and found {hit_external_pages}, in "
    "{lookup_ms} ms.",
    "Load": "Queued a load of {pools}.",
    "load_completed": "Loaded {tokens} tokens (host {host_tokens}, disk {disk_tokens}, remote "
    "{remote_tokens}) in {load_ms} ms, after {stage_ms} ms of staging.",
    "load_failed": "The load failed: {reason}.",
    "CacheStage": "Staging brought {staged_tokens} of {wanted_tokens} tokens into RAM: {reason}.",
    "mismatch": "The audit found {wrong_pages} of {pages} pages of {pool} wrong on the device.",
}
# For the logs of 0.1.0, which give no reason.
_MISS_ADVICE = (
    "ucm supplied nothing. Either no further whole page of this prefix had been stored, or it was "
    "evicted, or it lies in another namespace, which 'ucm status' shows."
)

# A reason is worth advice once it ends this share of all hits.
_NOTABLE_SHARE = 0.1


class Figures:
    """The figures of one replica, or of several together. Each request is counted once."""

    def __init__(self, replicas: Iterable[dict[Rank, RankTotals]]) -> None:
        self.hits = Hits()
        self.problems: dict[str, Counter[str]] = {kind: Counter() for kind in PROBLEMS}
        self.misses: Counter[str] = Counter()
        self.loaded_bytes = 0
        counted: list[RankTotals] = []
        for ranks in replicas:
            counted += _counted_ranks(ranks)
            self._add_replica(list(ranks.values()))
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


class Report:
    def __init__(self, summary: Summary) -> None:
        self.timeline = summary.timeline
        self.incomplete_lines = summary.incomplete_lines
        self.tenants = dict(
            sorted(summary.tenants.items(), key=lambda item: (-item[1].hits.total_tokens, item[0]))
        )
        self.ranks = dict(sorted(summary.ranks.items()))
        replicas: defaultdict[tuple[int, int], dict[Rank, RankTotals]] = defaultdict(dict)
        for rank, totals in self.ranks.items():
            replicas[rank.replica][rank] = totals
        self.total = Figures(replicas.values())
        self.replicas = {replica: Figures([ranks]) for replica, ranks in replicas.items()}

    def as_json(self) -> dict[str, object]:
        return {
            **self.total.as_json(),
            "first_time": self.timeline.first or None,
            "last_time": self.timeline.last or None,
            "incomplete_lines": self.incomplete_lines,
            "replicas": [
                {"dp_rank": dp_rank, "attn_dp_rank": attn_dp_rank, **figures.as_json()}
                for (dp_rank, attn_dp_rank), figures in self.replicas.items()
            ],
            "ranks": [
                {**rank._asdict(), "loads": totals.loads, "load_ms": totals.load_ms.figures()}
                for rank, totals in self.ranks.items()
            ],
            "slowest_loads": [load._asdict() for load in self.total.slowest],
            "tenants": [
                {"tenant": name, **_hits_as_json(one.hits), "misses": dict(one.misses)}
                for name, one in self.tenants.items()
            ],
        }


def _hits_as_json(hits: Hits) -> dict[str, object]:
    return {**asdict(hits), "hit_rate": hits.share(hits.hit_hbm_tokens + hits.hit_external_tokens)}


def _counted_ranks(ranks: dict[Rank, RankTotals]) -> list[RankTotals]:
    """The ranks that log matches. If these logs lack their loads, the rank with most loads."""
    designated = [totals for totals in ranks.values() if totals.hits.requests]
    if any(totals.loads for totals in designated):
        return designated
    return [max(ranks.values(), key=lambda totals: totals.loads)]


class RequestHistory:
    """The events of one request. Its id may be given as the client sent it or as it is logged."""

    def __init__(self, request_id: str, summary: Summary) -> None:
        self.token = escape(request_id)
        self.events: list[Event] = []
        self.omitted_events = 0
        self._summary = summary
        self._spellings = {self.token.encode(), request_id.encode(errors="backslashreplace")}

    def scan(self, text: bytes) -> None:
        for start in sorted(
            at for token in self._spellings for at in starts_of_events(text, token)
        ):
            event = event_at(text, start)
            if event is None or not self._summary.add(event):
                continue
            if len(self.events) < _MOST_EVENTS:
                self.events.append(event)
                self.token = event.fields["request_id"]
            else:
                self.omitted_events += 1

    def in_order(self) -> list[Event]:
        return sorted(self.events, key=lambda event: event.time)

    def notes(self) -> list[str]:
        matches = [event.fields for event in self.events if event.kind == "CacheMatch"]
        notes = []
        if len(matches) > 1:
            notes.append(f"{len(matches):,} requests used this id.")
        elif not matches:
            notes.append("Its [CacheMatch] line is not in these logs.")
        elif reason := matches[0].get("miss"):
            total, *hits = (int(matches[0][name]) for name in _TOKEN_FIELDS)
            notes.append(_explain_miss(reason, total, sum(hits)))
        elif matches[0]["hit_external_tokens"] == "0":
            was_cut = any(event.kind == "CacheStage" for event in self.events)
            notes.append("Its pages were found, but not staged." if was_cut else _MISS_ADVICE)
        if self.omitted_events:
            notes.append(f"{self.omitted_events:,} more events are counted but not listed.")
        return notes

    def as_json(self) -> dict[str, object]:
        return {
            "request_id": self.token,
            "events": [asdict(event) | {"fields": _typed(event)} for event in self.in_order()],
            "omitted_events": self.omitted_events,
            "notes": self.notes(),
        }


def sentence(event: Event) -> str:
    if event.fields.get("success") == "False":
        return "The load did not succeed."
    text = _SENTENCES.get(event.kind, "")
    if "tenant" in event.fields:
        text += " Its tenant is {tenant}."
    if event.fields.get("saved_ms", "0").strip("0."):
        text += " That saved an estimated {saved_ms} ms of prefill."
    return re.sub(r"{(\w+)}", lambda name: event.fields.get(name[1], "?"), text)


def _typed(event: Event) -> dict[str, object]:
    def typed(value: str) -> object:
        if re.fullmatch(r"\d{1,18}(\.\d{1,12})?", value):
            return float(value) if "." in value else int(value)
        return {"True": True, "False": False}.get(value, value)

    # A tenant's digest may happen to be all digits.
    fields = {
        name: text if name == "tenant" else typed(text) for name, text in event.fields.items()
    }
    del fields["request_id"]
    return fields


class _Miss(NamedTuple):
    meaning: str
    advice: str = ""


_MISSES = {
    "complete": _Miss("No whole page was left to find."),
    "new": _Miss("The next page had not been stored."),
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
_NEW_DETAIL = (
    "No earlier request with this salt, adapter and model began with the same tokens, or else its "
    "pages were never stored, were cleared, or left too long ago to be remembered."
)


def miss_meaning(reason: str) -> str:
    return _MISSES.get(reason, _Miss("")).meaning


def _explain_miss(reason: str, prompt_tokens: int, hit_tokens: int) -> str:
    """Why one request's hit ended where it did."""
    if reason == "complete" and hit_tokens == 0:
        return f"Nothing could hit: its {prompt_tokens:,} tokens are not more than one page."
    rest = max(prompt_tokens - hit_tokens, 0)
    head = f"{rest:,} of {prompt_tokens:,} tokens were computed (miss={reason})."
    detail = _NEW_DETAIL if reason == "new" else _MISSES.get(reason, _Miss("")).advice
    return " ".join(filter(None, (head, miss_meaning(reason), detail)))


def miss_advice(misses: Counter[str]) -> list[str]:
    total = misses.total()
    return [
        f"{requests / total:.0%} of requests ended their hit with miss={name}. {reason.advice}"
        for name, requests in misses.most_common()
        if (reason := _MISSES.get(name)) and reason.advice and requests >= _NOTABLE_SHARE * total
    ]
