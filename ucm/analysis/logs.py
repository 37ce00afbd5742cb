"""Finds ucm's request events in logs, whatever else is on or between their lines, and sums them.

Every rank logs a load, so loads are summed by rank, and the totals take one rank of each replica:
the one that logs its matches. That needs no memory of requests, and no order among lines or files.
"""

from __future__ import annotations

import functools
import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ucm.analysis.breaks import Breaks
from ucm.analysis.inputs import CHUNK_BYTES, read_chunks, whole_lines
from ucm.analysis.tallies import Distribution, Hits, Timeline

# Colour codes: raw, and as JSON, journalctl and syslog write them.
_COLOUR = re.compile(rb"(?:\x1b|\\u001[bB]|\\x1[bB]|#033)\[[0-9;]{0,32}[A-Za-z]")
_COLOUR_SIGNS = (b"\x1b", b"\\u001", b"\\x1", b"#033")
# `journalctl -o json` writes a message with control characters as a list of bytes.
_BYTE_LIST = re.compile(rb'"MESSAGE" ?: ?\[([0-9, ]{1,65536})\]')
_EVENT = re.compile(
    rb"\[(CacheMatch|CacheRematch|CacheLoad|CacheStage|CacheAudit|CacheDrop|LookUp|Load)\] "
    rb"(?:(load_completed|load_failed|mismatch) )?"
    rb'((?:[a-z_]{1,40}=[^\s"]{0,4096} ?){0,40})'
)
_TIME = re.compile(rb"\[(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{6})\]\[UC\]\[[A-Z]\] ")
_HEADER_BYTES = len("[2026-12-25 08:51:53.123456][UC][I] ")

TIERS = ("host", "disk", "remote")
SLOWEST_LOADS = 5
_MOST_REASONS = 32
_MOST_TENANTS = 1000
_SECOND_CHARS = len("2026-12-25 08:51:53")

_COUNT, _TIME_MS = r"\d{1,18}", r"\d{1,12}(?:\.\d{1,12})?"
_WORD = r"\w{1,40}"
_RANK_NAMES = ("dp_rank", "attn_dp_rank", "tp_rank")
_RANKS = "(" + " ".join(rf"{name}=\d{{1,5}}" for name in _RANK_NAMES) + ")"
_MATCH_FIELDS = dict.fromkeys(("total_tokens", "hit_hbm_tokens", "hit_external_tokens"), _COUNT)
_DROP_FIELDS = {"tier": _WORD, "reason": _WORD, "pages": _COUNT}
_LOAD_FIELDS = {
    **dict.fromkeys(("tokens", "host_tokens", "disk_tokens", "remote_tokens", "bytes"), _COUNT),
    **dict.fromkeys(("stage_ms", "load_ms"), _TIME_MS),
}


@dataclass(frozen=True)
class Event:
    """`kind` is the word after the tag where there is one, and else the tag."""

    time: str
    kind: str
    fields: dict[str, str]


def read_log(path: str, on_read: Callable[[int], None]) -> Iterator[bytes]:
    """Whole lines, many at a time, without colour."""
    for text in whole_lines(read_chunks(path, on_read), CHUNK_BYTES):
        if b"\\" in text:
            text = text.replace(b"\\/", b"/").replace(b"\\u003d", b"=")
        if b'"MESSAGE"' in text:
            text = _BYTE_LIST.sub(_from_byte_list, text)
        if any(sign[:1] in text and sign in text for sign in _COLOUR_SIGNS):
            text = _COLOUR.sub(b"", text)
        yield text


def time_before(text: bytes, start: int) -> str:
    """The time in the header of the event at `start`, or "" if that is cut off."""
    header = _TIME.match(text, max(start - _HEADER_BYTES, 0), start)
    return header[1].decode() if header else ""


def event_at(text: bytes, start: int) -> Event | None:
    found = _EVENT.match(text, start)
    if found is None:
        return None
    pairs = (pair.partition("=") for pair in printable(found[3]).split())
    # A line in JSON may end in an escaped line feed.
    fields = {name: value.removesuffix("\\n").removesuffix("\\r") for name, _, value in pairs}
    return Event(time_before(text, start), (found[2] or found[1]).decode(), fields)


def printable(text: bytes) -> str:
    """Safe on a terminal, also if the log was not written by ucm."""
    return re.sub(rb"[^ -~]", lambda byte: b"%%%02X" % byte[0][0], text).decode()


def _from_byte_list(found: re.Match[bytes]) -> bytes:
    return bytes(int(number) & 0xFF for number in re.findall(rb"\d{1,3}", found[1]))


def _captured(fields: dict[str, str]) -> str:
    return "".join(f"{name}=({pattern}) " for name, pattern in fields.items())


# The two events that make up nearly all of a log, with the later fields that 0.1.0 did not write.
# The last branch takes the rare events, and lines that are cut or have other fields, to the general
# parser.
_SCANNER = re.compile(
    (
        rf"\[Cache(?:Match\] request_id=(\S{{1,4096}}) {_captured(_MATCH_FIELDS)}{_RANKS}"
        rf"((?: [a-z_]{{1,40}}=[\w.]{{1,40}}){{0,8}})"
        rf"|Load\] load_completed request_id=(\S{{1,4096}}) success=True "
        rf"{_captured(_LOAD_FIELDS)}{_RANKS}(?: saved_ms=)?((?<==){_TIME_MS}|)"
        r"|(?:Match|Load|Stage|Audit|Drop)\] )"
    ).encode()
)
_MATCH_GROUPS, _LOAD_GROUPS = tuple(range(1, 7)), tuple(range(7, 17))

Rows = list[tuple[bytes, ...]]


class Rank(NamedTuple):
    source: str  # the log in which it was found, or several that are known to be of one server
    dp_rank: int
    attn_dp_rank: int
    tp_rank: int


class SlowLoad(NamedTuple):
    load_ms: float
    stage_ms: float
    tokens: int
    request_id: str


@dataclass
class RankTotals:
    hits: Hits = field(default_factory=Hits)
    loads: int = 0
    loaded_bytes: int = 0
    saved_ms: float = 0.0
    misses: Counter[str] = field(default_factory=Counter)
    tier_tokens: Counter[str] = field(default_factory=Counter)
    load_ms: Distribution = field(default_factory=Distribution)
    stage_ms: Distribution = field(default_factory=Distribution)  # of loads that were staged
    slowest: list[SlowLoad] = field(default_factory=list)
    problems: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))


@dataclass
class TenantTotals:
    hits: Hits = field(default_factory=Hits)
    misses: Counter[str] = field(default_factory=Counter)


class Summary:
    def __init__(self) -> None:
        self.ranks: defaultdict[Rank, RankTotals] = defaultdict(RankTotals)
        self.timeline = Timeline()
        self.tenants: defaultdict[str, TenantTotals] = defaultdict(TenantTotals)
        self.breaks = Breaks()
        self.dropped: defaultdict[str, Counter[tuple[str, str]]] = defaultdict(Counter)  # by source
        self.incomplete_lines = 0

    def scan(self, text: bytes, source: str = "") -> None:
        """Takes whole lines. Rows are gathered first, so that they are summed by column."""
        matches: defaultdict[tuple[bytes, bytes, str], Rows] = defaultdict(list)
        loads: defaultdict[bytes, Rows] = defaultdict(list)
        for found in _SCANNER.finditer(text):
            last_group = found.lastindex
            if last_group == _MATCH_GROUPS[-1]:
                row = found.group(*_MATCH_GROUPS)
                second = time_before(text, found.start())[:_SECOND_CHARS]
                matches[row[-2], row[-1], second].append(row)
            elif last_group:
                row = found.group(*_LOAD_GROUPS)
                loads[row[-2]].append(row)
            elif event := event_at(text, found.start()):
                self.add(event, source)
        for (ranks, later_fields, second), rows in matches.items():
            self._add_matches(_rank(source, ranks), second, _later_fields(later_fields), rows)
        for ranks, rows in loads.items():
            self._add_loads(_rank(source, ranks), rows)

    def add(self, event: Event, source: str) -> bool:
        """Returns False, and counts an incomplete line, if the event lacks a field."""
        try:
            self._add(event, source)
        except KeyError:
            # A warning in plain words may carry the same tag. It has no fields, and is not counted.
            self.incomplete_lines += bool(event.fields)
            return False
        return True

    def _add(self, event: Event, source: str) -> None:
        if event.kind == "CacheDrop":
            tier, reason, pages = (each.decode() for each in _values(event, _DROP_FIELDS))
            causes = self.dropped[source]
            is_kept = (tier, reason) in causes or len(causes) < len(TIERS) * _MOST_REASONS
            causes[(tier, reason) if is_kept else ("other", "other")] += int(pages)
            return
        rank = Rank(source, *map(int, _values(event, dict.fromkeys(_RANK_NAMES, r"\d{1,5}"))))
        token = event.fields["request_id"].encode()
        if event.kind == "CacheMatch":
            row = token, *_values(event, _MATCH_FIELDS)
            self._add_matches(rank, event.time[:_SECOND_CHARS], event.fields, [row])
        elif event.kind == "load_completed" and event.fields["success"] == "True":
            saved = _values(event, {"saved_ms": _TIME_MS}) if "saved_ms" in event.fields else (b"",)
            self._add_loads(rank, [(token, *_values(event, _LOAD_FIELDS), *saved)])
        elif event.kind in ("load_completed", "load_failed"):
            self._add_problem(rank, "failed_loads", event)
        elif event.kind == "CacheStage":
            self._add_problem(rank, "shortened_hits", event)
        elif event.kind == "mismatch":
            self._add_problem(rank, "audit_mismatches", event)

    def _add_matches(self, rank: Rank, second: str, fields: dict[str, str], rows: Rows) -> None:
        _, total, on_device, external, *_ = zip(*rows, strict=True)
        hits = Hits(len(rows), *(sum(map(int, column)) for column in (total, on_device, external)))
        self.ranks[rank].hits.add(hits)
        self.timeline.add(second, hits)
        misses = [self.ranks[rank].misses]
        if name := fields.get("tenant"):
            tenant = self.tenants[_bounded(name, self.tenants, _MOST_TENANTS, rest="others")]
            tenant.hits.add(hits)
            misses.append(tenant.misses)
        for reasons in misses if fields.get("miss") else ():
            reasons[_bounded(fields["miss"], reasons, _MOST_REASONS)] += len(rows)
        if fields.get("miss") in ("new", "diverged"):
            self._add_endings(fields, rows)

    def _add_endings(self, fields: dict[str, str], rows: Rows) -> None:
        """A head counts as no hit, but lies before the place where the hit ends."""
        head, abandoned = _number(fields, "head_tokens"), _number(fields, "abandoned_tokens")
        lost_ms = _number(fields, "lost_ms")
        for rid, total, on_device, external, *_ in rows:
            end = int(on_device) + int(external) + int(head)
            if fields["miss"] == "diverged":
                self.breaks.add(printable(rid), int(total), end, int(abandoned), lost_ms)
            else:
                self.breaks.add_new(int(total), end)

    def _add_loads(self, rank: Rank, rows: Rows) -> None:
        ids, tokens, host, disk, remote, sizes, stage_ms, load_ms, *_ = zip(*rows, strict=True)
        totals = self.ranks[rank]
        totals.loads += len(rows)
        totals.saved_ms += sum(float(row[-1] or 0) for row in rows)
        totals.loaded_bytes += sum(map(int, sizes))
        for tier, column in zip(TIERS, (host, disk, remote), strict=True):
            totals.tier_tokens[tier] += sum(map(int, column))
        times_ms = list(map(float, load_ms))
        totals.load_ms.add(times_ms)
        staged = zip(stage_ms, disk, remote, strict=True)
        totals.stage_ms.add([float(ms) for ms, ssd, far in staged if ssd != b"0" or far != b"0"])
        slow = [
            SlowLoad(times_ms[i], float(stage_ms[i]), int(tokens[i]), printable(ids[i]))
            for i in heapq.nlargest(SLOWEST_LOADS, range(len(rows)), key=times_ms.__getitem__)
        ]
        totals.slowest = heapq.nlargest(SLOWEST_LOADS, totals.slowest + slow)

    def _add_problem(self, rank: Rank, kind: str, event: Event) -> None:
        reasons = self.ranks[rank].problems[kind]
        reason = event.fields.get("reason") or event.fields.get("pool") or "unknown"
        reasons[_bounded(reason, reasons, _MOST_REASONS)] += 1
        if re.fullmatch(_COUNT, suppressed := event.fields.get("suppressed", "")):
            reasons["suppressed"] += int(suppressed)


def _bounded(name: str, known: Collection[str], most: int, rest: str = "other") -> str:
    return name[:80] if name[:80] in known or len(known) < most else rest


def _number(fields: dict[str, str], name: str) -> float:
    return float(fields[name]) if name in fields and re.fullmatch(_TIME_MS, fields[name]) else 0.0


def _later_fields(text: bytes) -> dict[str, str]:
    return dict(pair.split("=") for pair in text.decode().split())


@functools.lru_cache(1024)
def _rank(source: str, text: bytes) -> Rank:
    return Rank(source, *map(int, re.findall(rb"\d+", text)))


def _values(event: Event, patterns: dict[str, str]) -> tuple[bytes, ...]:
    for name, pattern in patterns.items():
        if not re.fullmatch(pattern, event.fields[name]):
            raise KeyError(name)
    return tuple(event.fields[name].encode() for name in patterns)
