"""Results as a Markdown table and an SVG chart."""

from __future__ import annotations

import html
import math
import os
import platform
import re
import statistics
from pathlib import Path

from benchmarks.measure import Row

_MARKED = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end -->)", re.DOTALL)


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    return f"{model[1] if model else platform.machine()}, {cores} cores, Linux {platform.release()}"


def margin(row: Row) -> float:
    """How many times better than its target a result is."""
    ratio = max(row["ratio"], 1e-9)
    return row["target"] / ratio if row.get("at_most") else ratio / row["target"]


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"


def _samples(samples: list[float]) -> str:
    low, high = _number(min(samples)), _number(max(samples))
    return _number(statistics.median(samples)) + (f" ({low} to {high})" if low != high else "")


def table(rows: list[Row]) -> str:
    lines = ["| Measure | ucm | Against | Its figure | Ratio | Target |", "|---" * 6 + "|"]
    for row in rows:
        target = ""
        if row["target"] is not None:
            sign, verdict = (
                "≤" if row.get("at_most") else "≥",
                "met" if margin(row) >= 1 else "MISSED",
            )
            target = f"{sign} {row['target']:.3g}: {verdict}"
        cells = [f"{row['measure']} ({row['unit']})", _samples(row["ours"]), row["reference_name"]]
        cells += [_samples(row["reference"]), _number(row["ratio"]), target]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def chart(rows: list[Row]) -> str:
    """A bar for each target, on a logarithmic axis: right of the line is better than it asks."""
    rows = [row for row in rows if row["target"] is not None]
    line_x, per_doubling, step = 640, 70, 22
    height = 50 + step * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 980 {height}" '
        'font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="white"/>',
        f'<text x="{line_x}" y="20" text-anchor="middle" font-weight="bold">'
        "Times better than the target (logarithmic)</text>",
    ]
    for index, row in enumerate(rows):
        y, times = 34 + step * index, margin(row)
        length = max(min(math.log2(times), 4), -1) * per_doubling
        parts += [
            f'<text x="560" y="{y + 12}" text-anchor="end">{html.escape(row["measure"])}</text>',
            f'<rect x="{line_x + min(length, 0):.0f}" y="{y}" width="{max(abs(length), 1):.0f}" '
            f'height="16" fill="{"#2a7f62" if times >= 1 else "#c2410c"}"/>',
            f'<text x="{line_x + max(length, 0) + 6:.0f}" y="{y + 12}">{times:.2f}</text>',
        ]
    parts.append(f'<path d="M{line_x} 28V{height - 10}" stroke="#333"/></svg>\n')
    return "\n".join(parts)


def update_page(page: Path, rows: list[Row]) -> None:
    """Replaces the marked part of a Markdown page, and the chart beside it."""
    page.write_text(_MARKED.sub(lambda _: table(rows) + "\n", page.read_text()))
    page.with_suffix(".svg").write_text(chart(rows))
