"""A report as sections, each a table of plain text, and as one HTML page made of them.

The page has no script and loads nothing, and all its text is escaped.
"""

from __future__ import annotations

from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import jinja2

from ucm.analysis.charts import COLOURS, GREY, Axis, Series, line_chart
from ucm.analysis.report import Figures, Report, RequestHistory, miss_meaning, sentence
from ucm.analysis.tallies import EPOCH, PERCENTILES, Distribution, Timeline
from ucm.units import format_duration, format_size

TIER_NAMES = {"host": "host RAM", "disk": "SSD", "remote": "remote"}
_MOST_TENANT_ROWS = 20
_TIME_COLUMNS = [*(f">p{percent}" for percent in PERCENTILES), ">max"]

_TEMPLATE = Path(__file__).with_name("page.html")
_SHORTEST_MS = 0.001
_MOST_TIME_TICKS = 5


@dataclass(frozen=True)
class Section:
    title: str
    columns: list[str]  # one that starts with ">" holds numbers
    rows: list[list[str]]


def headline(report: Report) -> str:
    hits, timeline = report.total.hits, report.timeline
    requests = f"{hits.requests:,} request{'' if hits.requests == 1 else 's'}"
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
    sections = [_tiers(total), _misses(total), _tenants(report), _times(total), _problems(total)]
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


def _tenants(report: Report) -> Section:
    rows = []
    for name, tenant in list(report.tenants.items())[:_MOST_TENANT_ROWS]:
        hits = tenant.hits
        shares = (f"{hits.share(n):.1%}" for n in (hits.hit_hbm_tokens, hits.hit_external_tokens))
        counts = f"{hits.requests:,}", f"{hits.total_tokens:,}"
        rows.append([name, *counts, *shares, f"{tenant.misses['evicted']:,}"])
    title = "Hits by tenant"
    if len(rows) < len(report.tenants):
        title += f" (the {len(rows)} with the most tokens)"
    columns = ["Tenant", ">Requests", ">Tokens", ">Device", ">ucm", ">Evicted misses"]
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


def _replicas(report: Report) -> Section:
    rows = []
    for replica, figures in report.replicas.items():
        hits = figures.hits
        tokens = [hits.hit_hbm_tokens, hits.hit_external_tokens, *figures.tier_tokens.values()]
        counts = [f"{n:,}" for n in (*replica, hits.requests, hits.total_tokens)]
        rows.append(counts + [f"{hits.share(n):.1%}" for n in tokens])
    columns = ["DP", "Attn DP", "Requests", "Tokens", "Device", "ucm", "RAM", "SSD", "Remote"]
    return Section("Hits by replica", [f">{name}" for name in columns], rows if rows[1:] else [])


def _ranks(report: Report) -> Section:
    rows = [
        [*map(str, rank), f"{totals.loads:,}", *_milliseconds(totals.load_ms)]
        for rank, totals in report.ranks.items()
        if totals.loads
    ]
    columns = [">DP", ">Attn DP", ">TP", ">Loads", *_TIME_COLUMNS]
    return Section("Load times by rank, in ms", columns, rows if rows[1:] else [])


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
    """For the whole log and for each replica. Only the lines of loads tell the tiers apart."""
    rows = {"All": report.total}
    if len(report.replicas) > 1:
        rows |= {f"DP {dp}, attn DP {attn}": one for (dp, attn), one in report.replicas.items()}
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
    return line_chart("Load times", x, Axis.logarithmic("ms", low, high), percents, series)
