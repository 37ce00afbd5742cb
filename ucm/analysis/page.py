"""A report as one HTML page. It has no script and loads nothing; all text is escaped."""

from __future__ import annotations

from datetime import timedelta
from html import escape

from ucm.analysis.charts import Axis, Series, line_chart, share_chart
from ucm.analysis.report import Figures, Report
from ucm.analysis.tables import TIER_NAMES, Table, headline
from ucm.analysis.tallies import EPOCH, Timeline

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>ucm report</title>
<style>
body { font: 15px/1.5 sans-serif; color: #222; background: #fff; max-width: 860px;
  margin: 2em auto; padding: 0 1em }
h2 { font-size: 17px; margin: 1.6em 0 .4em; overflow-wrap: anywhere }
svg { display: block; margin: 1.5em 0 }
div { overflow-x: auto }
table { border-collapse: collapse; min-width: 60% }
th, td { padding: .25em .8em; border-bottom: 1px solid #e4e4e4; text-align: left;
  vertical-align: top; white-space: pre }
td:last-child:not(.number) { white-space: normal; overflow-wrap: anywhere }
.number { text-align: right; font-variant-numeric: tabular-nums }
</style>
<h1>ucm report</h1>"""
_SHORTEST_MS = 0.001
_MOST_TIME_TICKS = 5


def render(report: Report, tables: list[Table], notes: list[str]) -> str:
    parts = [_HEAD, *(f"<p>{escape(text)}</p>" for text in [headline(report), *notes])]
    if report.total.hits.total_tokens:
        parts.append(_sources(report))
    if len(report.timeline.steps) > 1:
        parts.append(_over_time(report.timeline))
    if report.total.loads > 1:
        parts.append(_load_times(report.total))
    return "\n".join([*parts, *map(_table, tables), "</html>\n"])


def _sources(report: Report) -> str:
    rows = {"All": report.total}
    if len(report.replicas) > 1:
        rows |= {f"DP {dp}, attn DP {attn}": one for (dp, attn), one in report.replicas.items()}
    series = [Series("device", [one.hits.hit_hbm_tokens for one in rows.values()])]
    if all(one.loads or not one.hits.hit_external_tokens for one in rows.values()):
        for tier, name in TIER_NAMES.items():
            series.append(Series(name, [_matched_in(one, tier) for one in rows.values()]))
    else:
        series.append(Series("ucm", [one.hits.hit_external_tokens for one in rows.values()]))
    computed = Series("computed", [one.hits.computed_tokens for one in rows.values()], True)
    return share_chart("Where prompt tokens came from", list(rows), [*series, computed])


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
        Axis(f"Server time, in steps of {timedelta(seconds=step_s)}", first_s, last_s, ticks),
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


def _table(table: Table) -> str:
    styles = [' class="number"' if column.startswith(">") else "" for column in table.columns]

    def row(tag: str, cells: list[str]) -> str:
        pairs = zip(styles, cells, strict=True)
        return "<tr>" + "".join(f"<{tag}{s}>{escape(cell)}</{tag}>" for s, cell in pairs) + "</tr>"

    rows = [row("th", [column.removeprefix(">") for column in table.columns])]
    rows += [row("td", cells) for cells in table.rows]
    return "\n".join([f"<h2>{escape(table.title)}</h2>", "<div><table>", *rows, "</table></div>"])
