"""A report as sections, each a table of plain text, and as one HTML page made of them.

The page has no script and loads nothing, and all its text is escaped.
"""

from __future__ import annotations

from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import jinja2

from ucm.analysis.breaks import MOST_PLACES
from ucm.analysis.charts import COLOURS, GREY, Axis, Series, line_chart
from ucm.analysis.history import RequestHistory, sentence
from ucm.analysis.report import Figures, Replica, Report, miss_meaning
from ucm.analysis.tallies import EPOCH, PERCENTILES, Distribution, Timeline
from ucm.units import format_duration, format_size

TIER_NAMES = {"host": "host RAM", "disk": "SSD", "remote": "remote"}
_MOST_TENANT_ROWS = 20
_HIT_COLUMNS = [">Requests", ">Tokens", ">Device", ">ucm", ">RAM", ">SSD", ">Remote"]
_TIME_COLUMNS = [*(f">p{percent}" for percent in PERCENTILES), ">max"]

_TEMPLATE = Path(__file__).with_name("page.html")
_SHORTEST_MS = 0.001
_MOST_TIME_TICKS = 4
_CHART_SIZE = 440, 320  # It fits a phone, and two fit side by side on a desktop.


@dataclass(frozen=True)
class Section:
    title: str
    columns: list[str]  # one that starts with ">" holds numbers
    rows: list[list[str]]


def headline(report: Report) -> str:
    hits, timeline = report.total.hits, report.timeline
    requests = f"{hits.requests:,} request{'' if hits.requests == 1 else 's'}"
    if report.servers:
        requests += f" on {len(report.servers):,} servers"
    span = f" at {timeline.first}" if timeline.first else ""
    if timeline.first != timeline.last:
        span = f" from {timeline.first} to {timeline.last}"
    cached = hits.share(hits.hit_hbm_tokens + hits.hit_external_tokens)
    saved = ""
    if seconds := report.total.saved_seconds:
        saved = f" That saved an estimated {_duration(seconds)} of prefill."
    return (
        f"{requests}{span}. {cached:.1%} of {hits.total_tokens:,} prompt tokens were cached, "
        f"{hits.share(hits.hit_external_tokens):.1%} by ucm.{saved}"
    )


def report_sections(report: Report) -> list[Section]:
    total = report.total
    sections = [_tiers(total), _servers(report), _misses(total), _breaks(report), _tenants(report)]
    sections += [_times(total), _problems(total), _dropped(total)]
    sections += [_replicas(report), _ranks(report), _slowest(total)]
    return [section for section in sections if section.rows]


def history_section(history: RequestHistory) -> Section:
    rows = []
    for event in history.in_order():
        ranks = [event.fields[name] for name in ("dp_rank", "attn_dp_rank", "tp_rank")]
        rows.append([event.time, *ranks, sentence(event)])
    return Section(f"Request {history.token}", ["Time", ">DP", ">Attn DP", ">TP", "Event"], rows)


def _tiers(total: Figures) -> Section:
    hits = total.hits
    sources = {"Device": hits.hit_hbm_tokens, "ucm": hits.hit_external_tokens}
    sources |= {f"  loaded from {TIER_NAMES[tier]}": n for tier, n in total.tier_tokens.items()}
    sources["Computed"] = hits.computed_tokens
    rows = [[name, f"{n:,}", f"{hits.share(n):.1%}"] for name, n in sources.items()]
    return Section("Prompt tokens", ["Source", ">Tokens", ">Share"], rows)


def _misses(total: Figures) -> Section:
    rows = [
        [reason, f"{n:,}", f"{n / total.misses.total():.1%}", miss_meaning(reason)]
        for reason, n in total.misses.most_common()
    ]
    return Section("Why hits ended", ["Reason", ">Requests", ">Share", "Meaning"], rows)


def _servers(report: Report) -> Section:
    rows = [
        [name, *_hit_cells(one), f"{one.misses['diverged']:,}", f"{one.dropped_pages.total():,}"]
        for name, one in [*report.servers.items(), ("All", report.total)]
    ]
    columns = ["Server", *_HIT_COLUMNS, ">Diverged", ">Dropped pages"]
    return Section("Hits by server", columns, rows if report.servers else [])


def _hit_cells(figures: Figures) -> list[str]:
    hits = figures.hits
    tokens = [hits.hit_hbm_tokens, hits.hit_external_tokens, *figures.tier_tokens.values()]
    return [
        f"{hits.requests:,}",
        f"{hits.total_tokens:,}",
        *(f"{hits.share(n):.1%}" for n in tokens),
    ]


def _breaks(report: Report) -> Section:
    rows = []
    for place in report.places[:MOST_PLACES]:
        ends = dict.fromkeys((place.first_token, place.last_token))
        lost = "unknown" if place.lost_seconds is None else _duration(place.lost_seconds)
        counts = (f"{n:,}" for n in (place.requests, place.lost_tokens))
        rows.append([" to ".join(f"{end:,}" for end in ends), *counts, lost, place.request_id])
    title = "Where prefixes broke, the costliest place first"
    if len(rows) < len(report.places):
        title += f" ({len(rows)} of {len(report.places)})"
    columns = ["After tokens", ">Requests", ">Lost tokens", ">Lost prefill", "Costliest request"]
    return Section(title, columns, rows)


def _tenants(report: Report) -> Section:
    rows = []
    for name, tenant in list(report.tenants.items())[:_MOST_TENANT_ROWS]:
        hits = tenant.hits
        shares = (f"{hits.share(n):.1%}" for n in (hits.hit_hbm_tokens, hits.hit_external_tokens))
        counts = f"{hits.requests:,}", f"{hits.total_tokens:,}"
        misses = (f"{tenant.misses[reason]:,}" for reason in ("diverged", "evicted"))
        rows.append([name, *counts, *shares, *misses])
    title = "Hits by tenant"
    if len(rows) < len(report.tenants):
        title += f" (the {len(rows)} with the most tokens)"
    columns = ["Tenant", ">Requests", ">Tokens", ">Device", ">ucm", ">Diverged", ">Evicted"]
    return Section(title, columns, rows if set(report.tenants) != {"default"} else [])


def _duration(seconds: float) -> str:
    if seconds >= 7200:
        return f"{seconds / 3600:,.1f} hours"
    return f"{seconds / 60:.1f} minutes" if seconds >= 120 else f"{seconds:.3g} seconds"


def _milliseconds(times: Distribution) -> list[str]:
    return [f"{value:,.2f}" for value in (times.figures() or {}).values()]


def _times(total: Figures) -> Section:
    steps = {"Load, RAM to device": total.load_ms, "Staging into RAM": total.stage_ms}
    rows = [[name, *_milliseconds(times)] for name, times in steps.items() if times]
    title = f"Times in ms (loads: {total.loads:,}, {format_size(total.loaded_bytes)} on all ranks)"
    return Section(title, ["Step", *_TIME_COLUMNS], rows)


def _problems(total: Figures) -> Section:
    rows = [
        [kind.replace("_", " ").capitalize(), reason, f"{times:,}"]
        for kind, reasons in total.problems.items()
        for reason, times in reasons.most_common()
    ]
    return Section("Problems", ["Kind", "Reason", ">Times"], rows)


def _dropped(total: Figures) -> Section:
    rows = [
        [TIER_NAMES.get(tier, tier), reason, f"{pages:,}"]
        for (tier, reason), pages in total.dropped_pages.most_common()
    ]
    return Section("Pages that were not stored", ["Tier", "Reason", ">Pages"], rows)


def _replicas(report: Report) -> Section:
    rows = [[*_named(replica), *_hit_cells(one)] for replica, one in report.replicas.items()]
    columns = [*_replica_columns(report), *_HIT_COLUMNS]
    return Section("Hits by replica", columns, rows if rows[len(report.servers) or 1 :] else [])


def _ranks(report: Report) -> Section:
    rows = [
        [*_named(replica), str(tp_rank), f"{totals.loads:,}", *_milliseconds(totals.load_ms)]
        for replica, tp_rank, totals in report.ranks
        if totals.loads
    ]
    columns = [*_replica_columns(report), ">TP", ">Loads", *_TIME_COLUMNS]
    return Section("Load times by rank, in ms", columns, rows if rows[1:] else [])


def _replica_columns(report: Report) -> list[str]:
    return ["Server", ">DP", ">Attn DP"][not report.servers :]


def _named(replica: Replica) -> list[str]:
    return [str(part) for part in replica if part != ""]


def _slowest(total: Figures) -> Section:
    rows = [
        [f"{load.load_ms:,.2f}", f"{load.stage_ms:,.2f}", f"{load.tokens:,}", load.request_id]
        for load in total.slowest
    ]
    return Section("Slowest loads", [">Load ms", ">Staging ms", ">Tokens", "Request"], rows)


def html_page(report: Report, sections: list[Section], notes: list[str]) -> str:
    shares = _tokens_by_source(report) if report.total.hits.total_tokens else {}
    colours = dict(zip(shares.get("All", ()), COLOURS, strict=False)) | {"computed": GREY}
    charts = [_over_time(report.timeline)] if len(report.timeline.steps) > 1 else []
    if report.total.loads > 1:
        charts.append(_load_times(report.total))
    page = jinja2.Template(_TEMPLATE.read_text("utf-8"), autoescape=True, trim_blocks=True)
    paragraphs = [headline(report), *notes]
    return page.render(
        paragraphs=paragraphs, shares=shares, colours=colours, charts=charts, sections=sections
    )


def _tokens_by_source(report: Report) -> dict[str, dict[str, float]]:
    """For all, and for each server or else replica. Only the lines of loads tell tiers apart."""
    rows = {"All": report.total} | report.servers
    if len(rows) == 1 and len(report.replicas) > 1:
        rows |= {f"DP {dp}, attn DP {attn}": one for (_, dp, attn), one in report.replicas.items()}
    by_tier = all(one.loads or not one.hits.hit_external_tokens for one in rows.values())

    def sources(one: Figures) -> dict[str, float]:
        tiers = {name: _matched_in(one, tier) for tier, name in TIER_NAMES.items()}
        external = tiers if by_tier else {"ucm": one.hits.hit_external_tokens}
        return {"device": one.hits.hit_hbm_tokens, **external, "computed": one.hits.computed_tokens}

    return {name: sources(one) for name, one in rows.items()}


def _matched_in(figures: Figures, tier: str) -> float:
    """The tier's part of the external hits. Loads alone would count a retracted request twice."""
    loaded = sum(figures.tier_tokens.values()) or 1
    return figures.hits.hit_external_tokens * figures.tier_tokens[tier] / loaded


def _over_time(timeline: Timeline) -> str:
    starts_s = sorted(timeline.steps)
    steps = [timeline.steps[start_s] for start_s in starts_s]
    first_s, last_s, step_s = starts_s[0], starts_s[-1], timeline.step_s
    form = "%H:%M:%S" if last_s - first_s < 86400 else "%m-%d %H:%M"
    tick_s = -(-(last_s - first_s) // (step_s * _MOST_TIME_TICKS)) * step_s
    ticks = [
        (at_s, (EPOCH + timedelta(seconds=at_s)).strftime(form))
        for at_s in range(first_s, last_s + 1, tick_s)
    ]
    device = [step.share(step.hit_hbm_tokens) for step in steps]
    external = [step.share(step.hit_external_tokens) for step in steps]
    return line_chart(
        "Hit rate over time",
        Axis(f"Server time, in steps of {format_duration(step_s)}", first_s, last_s, ticks),
        Axis.percent("Prompt tokens", max(device + external)),
        starts_s,
        [Series("device", device), Series("ucm", external)],
        _CHART_SIZE,
    )


def _load_times(total: Figures) -> str:
    percents = range(101)
    named = {"load, RAM to device": total.load_ms, "staging into RAM": total.stage_ms}
    series = [
        Series(name, [max(ms, _SHORTEST_MS) for ms in times.percentiles(percents)])
        for name, times in named.items()
        if times
    ]
    low, high = min(one.values[0] for one in series), max(one.values[-1] for one in series)
    x = Axis("Percentile", 0, 100, [(percent, str(percent)) for percent in percents[::10]])
    y = Axis.logarithmic("ms", low, high)
    return line_chart("Load times", x, y, percents, series, _CHART_SIZE)
