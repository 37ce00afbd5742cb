"""Turns saved results into the tables and the chart of docs/gpu-check.md."""

import re
import statistics
import sys
from contextlib import suppress

from tests.gpu.results import FAILED, PASSED, StepResults
from tests.gpu.steps import STEPS
from tests.gpu.summary import COPY_CASES, DIRECTIONS, REHEARSAL, TARGETS, Summary
from ucm.analysis.charts import Axis, Series, line_chart

MARKED = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end -->)", re.DOTALL)
CHARTED = ("recompute", "ucm from SSD", "ucm from RAM", "HiCache from RAM")
SOURCES = (*CHARTED, "device hit")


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
    for section in (copies, blocks, tier, bare_first_tokens, first_tokens, decoding):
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


def blocks(summary):
    figures = summary.figures("bandwidth/blocks")
    rows = [[to, count, *speeds(figures[count][to])] for to in DIRECTIONS for count in figures]
    return table(["Direction", "Thread blocks", *SPEEDS], rows)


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


def bare_first_tokens(summary):
    figures = summary.figures("bare/first-token")
    header = ["First token without an engine, ms", *(f"{int(each):,} tokens" for each in figures)]
    rows = [
        [source, *(f"{statistics.median(times[source]):,.1f}" for times in figures.values())]
        for source in CHARTED[:3]
    ]
    return table(header, rows)


def first_token_series(summary, sources):
    series = []
    for source in sources:
        with suppress(LookupError):
            times_ms = [summary.first_token_ms(source, tokens) for tokens in summary.prefixes()]
            series.append(Series(source, times_ms))
    return series


def first_tokens(summary):
    header = ["First token, ms", *(f"{int(tokens):,} tokens" for tokens in summary.prefixes())]
    series = first_token_series(summary, SOURCES)
    return table(header, [[one.name, *(f"{ms:,.1f}" for ms in one.values)] for one in series])


def decoding(summary):
    figures = summary.figures("first-token/ucm")
    rates, copied = figures["decode_tokens_per_s"], figures["bytes_per_s_beside_decoding"]
    rows = [["alone", f"{statistics.median(rates['alone']):,.0f}", ""]]
    for to in DIRECTIONS:
        rate, speed = statistics.median(rates[to]), statistics.median(copied[to])
        rows.append([f"beside {to}s", f"{rate:,.0f}", f"{speed / 1e9:.1f}"])
    return table(["Decoding", "Tokens/s", "GB/s of the copies"], rows)


def chart(summary):
    prefixes = [int(tokens) for tokens in summary.prefixes()]
    series = first_token_series(summary, CHARTED)
    times_ms = [ms for one in series for ms in one.values]
    ticks = [(tokens, f"{tokens:,}") for tokens in prefixes]
    x = Axis("Tokens in the prefix", min(prefixes), max(prefixes), ticks, is_logarithmic=True)
    y = Axis.logarithmic("Milliseconds", min(times_ms), max(times_ms))
    where = "REHEARSAL, no GPU" if summary.is_rehearsal else summary.stamp["gpu"]
    return line_chart(f"Time to the first token ({where})", x, y, prefixes, series)
