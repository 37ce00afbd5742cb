"""Turns saved results into the tables and the chart of docs/gpu-check.md."""

import re
import statistics
import sys
from contextlib import suppress

from tests.gpu.results import FAILED, PASSED, StepResults
from tests.gpu.steps import STEPS
from tests.gpu.summary import (
    COPY_CASES,
    DIRECTIONS,
    ENGINES,
    MIXED_WAYS,
    REHEARSAL,
    TARGETS,
    Summary,
    mixed_ratio,
)
from ucm.analysis.charts import Axis, Series, line_chart

MARKED = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end -->)", re.DOTALL)
SOURCES = ("recompute", "ucm from SSD", "ucm from RAM")
CHARTED_ENGINE = "vLLM"


def publish(folder, page):
    """Returns the exit status. A rehearsal's page stays in `folder`, whatever `page` is."""
    steps = [StepResults.read(folder, step) for step in STEPS]
    summary = Summary(steps)
    if problem := refusal(steps, summary):
        print(f"Nothing was published from {folder}: {problem}.", file=sys.stderr)
        return 1
    text = page.read_text()
    if summary.is_rehearsal:
        page = folder / page.name
    sections = [heading(summary), targets(summary)]
    for section in (first_tokens, mixed_hits, copies, decoding, tier):
        with suppress(LookupError):  # Its case has not passed, which the heading says.
            sections.append(section(summary))
    chart_path = page.with_suffix(".svg")
    chart_path.unlink(missing_ok=True)
    with suppress(LookupError):
        chart_path.write_text(chart(summary))
        sections.append(f"![Time to the first token]({chart_path.name})")
    page.write_text(MARKED.sub(lambda _: "\n\n".join(sections) + "\n", text))
    print(f"Wrote {page}")
    return 0


def refusal(steps, summary):
    if not summary.stamp:
        return "it holds no results"
    if any(results.stamp not in (None, summary.stamp) for results in steps):
        return "its steps ran on different machines or source code; run the older ones again"
    return "a step failed" if summary.status() == FAILED else None


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)


def heading(summary):
    stamp = summary.stamp
    where = f"Measured on {stamp['gpu']} ({stamp['host']}) with torch {stamp['torch']}"
    text = f"{REHEARSAL if summary.is_rehearsal else where}. The verdict: **{summary.verdict()}**."
    missing = [f"`{name}`" for name, each in summary.outcomes.items() if each.status != PASSED]
    return text + (f" These were skipped or not run: {', '.join(missing)}." if missing else "")


def targets(summary):
    judged = [(target, *target.judge(summary)) for target in TARGETS]
    rows = [[target.name, value, target.goal, verdict] for target, value, verdict in judged]
    return table(["Measure", "Result", "Target", "Verdict"], rows)


def speeds(figures):
    return [
        f"{figures['bytes_per_s'] / 1e9:.1f}",
        f"{figures['busy_bytes_per_s'] / 1e9:.1f}",
        f"{figures['product_slowdown']:.1%}",
    ]


SPEEDS = ("GB/s", "GB/s beside matrix products", "Slow-down of the products")


def copies(summary):
    rows = []
    for case, label in COPY_CASES.items():
        with suppress(LookupError):
            for direction in DIRECTIONS:
                ways = summary.figures(case)[direction]
                rows += [[label, direction, way, *speeds(each)] for way, each in ways.items()]
    return table(["Case", "Direction", "Way", *SPEEDS], rows)


def tier(summary):
    figures = summary.figures("scale/tier")
    rows = [
        [
            f"The {which} process {verb} it",
            f"{figures[f'{which}_process']['open_s']:.1f}",
            f"{figures[f'{which}_process']['register_s']:.1f}",
            figures[f"{which}_process"]["device_bytes"] >> 20,
        ]
        for which, verb in (("first", "creates"), ("second", "joins"))
    ]
    title = f"A tier of {figures['tier_bytes'] / 2**30:.3g} GiB"
    return table([title, "Seconds", "Seconds to register it", "Device memory, MiB"], rows)


def first_token_series(summary, engine, more_sources=()):
    (step, peer), series = ENGINES[engine], []
    for source in (*SOURCES, f"{peer} from RAM", *more_sources):
        with suppress(LookupError):
            times_ms = [summary.first_token_ms(step, source, at) for at in summary.prefixes(step)]
            series.append(Series(source, times_ms))
    return series


def first_tokens(summary):
    """An engine's prefixes are as long as those of `bare`, except in a rehearsal."""
    bare = summary.figures("bare/first-token")
    rows = [
        [engine, one.name, *one.values]
        for engine in ENGINES
        for one in first_token_series(summary, engine, ["device hit"])
    ]
    rows += [
        ["None", source, *(statistics.median(times[source]) for times in bare.values())]
        for source in SOURCES
    ]
    header = ["Engine", "First token, ms", *(f"{int(each):,} tokens" for each in bare)]
    return table(header, [[*row[:2], *(f"{ms:,.0f}" for ms in row[2:])] for row in rows])


def mixed_hits(summary):
    rows = []
    for engine in ENGINES:
        with suppress(LookupError):
            for speed, times_ms in summary.figures(f"mixed/{engine.lower()}").items():
                cells = (f"{statistics.median(times_ms[way]):,.0f}" for way in MIXED_WAYS)
                rows.append([engine, speed, *cells, f"{mixed_ratio(engine, speed, summary):.2f}"])
    ways = (f"{way.title()}, ms" for way in MIXED_WAYS)
    return table(["Engine", "A load's time over a prefill's", *ways, "Mixed over the better"], rows)


def decoding(summary):
    figures = summary.figures("first-token/ucm")
    rates, copied = figures["decode_tokens_per_s"], figures["bytes_per_s_beside_decoding"]
    rows = [["alone", f"{statistics.median(rates['alone']):,.0f}", ""]]
    for to in DIRECTIONS:
        rate, speed = statistics.median(rates[to]), statistics.median(copied[to])
        rows.append([f"beside {to}s", f"{rate:,.0f}", f"{speed / 1e9:.1f}"])
    return table(["Decoding", "Tokens/s", "GB/s of the copies"], rows)


def chart(summary):
    prefixes = [int(tokens) for tokens in summary.prefixes(ENGINES[CHARTED_ENGINE][0])]
    series = first_token_series(summary, CHARTED_ENGINE)
    times_ms = [ms for one in series for ms in one.values]
    ticks = [(tokens, f"{tokens:,}") for tokens in prefixes]
    x = Axis("Tokens in the prefix", min(prefixes), max(prefixes), ticks, is_logarithmic=True)
    y = Axis.logarithmic("Milliseconds", min(times_ms), max(times_ms))
    where = "REHEARSAL, no GPU" if summary.is_rehearsal else summary.stamp["gpu"]
    return line_chart(
        f"Time to the first token under {CHARTED_ENGINE} ({where})", x, y, prefixes, series
    )
