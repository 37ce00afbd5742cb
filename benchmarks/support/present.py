"""Turns rows into Markdown tables and a chart, and puts those into the docs."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import leather

from benchmarks.support.results import PUBLISHED, ROOT, Result, Row, Spread
from ucm.analysis.charts import COLOURS, GREY, Axis


class Pick(NamedTuple):
    """A row that the manual shows, found by how its measure and its reference begin."""

    benchmark: str
    measure: str
    reference: str
    title: str
    against: str

    def row(self, results: Mapping[str, Result]) -> Row:
        (found,) = (
            row
            for row in results[self.benchmark].rows
            if row.measure.startswith(self.measure)
            and row.reference_name.startswith(self.reference)
        )
        return replace(found, measure=self.title, reference_name=self.against)


_AGENTS = "vllm_peers", "Throughput under vLLM, agents"
_DOCUMENTS = "vllm_peers", "Throughput under vLLM, long documents"
_VLLM_HIT = "vllm_requests", "First token after a RAM hit"
_OWN = "vLLM's offloading"
_GPU_HIT = "A hit in SGLang's own cache"
_PLAIN = "The fastest plain client, plus the cipher"
_LIMIT = "A fixed limit"  # on the time that ucm adds
_EVEN = "First token, idle; a load takes 1 of"
_EVEN_TITLE = "first token from an SSD that is as fast as prefill"
_ALONE = "Loading or computing alone"


def _paces(server: str, peer: str, against: str) -> list[Pick]:
    """The rates of hits against the engine's own offloading, and then the costs."""
    name = server.removesuffix(" TP 1")
    rates = [
        Pick("pace", f"{server}, {hits}: through", peer, f"{name}, no model: {hits}", against)
        for hits in ("RAM hits", "SSD hits")
    ]
    what = f"{name}, no model: scheduler's CPU time for"
    return rates + [
        Pick("pace", f"{server}, {kind}: sched", "No plugin", f"{what} {kind}", "No plugin")
        for kind in ("short new prompts", "device hits")
    ]


_SGLANG_PACES = _paces("SGLang TP 1", "HiCache", "HiCache")
_VLLM_PACES = _paces("vLLM TP 1", "Offloading", _OWN)
# fmt: off
_IN_README = [
    Pick("payoff_ssd", _EVEN, "", f"SGLang: {_EVEN_TITLE}", _ALONE),
    Pick("payoff_vllm", _EVEN, "", f"vLLM: {_EVEN_TITLE}", _ALONE),
    Pick(*_AGENTS, "Offloading", "vLLM: throughput for agents", _OWN),
    Pick(*_DOCUMENTS, "Offloading", "vLLM: throughput for long documents", _OWN),
    Pick(*_VLLM_HIT, "Offloading", "vLLM: first token after a RAM hit", _OWN),
    *_VLLM_PACES[:2],
    *_SGLANG_PACES[:2],
    Pick("lookup", "Lookup of 512 pages on SSD", "HiCacheFast",
         "SGLang: lookup of 512 pages on SSD", "HiCache's fast file store"),
    Pick("scheduler_time", "Scheduler time added to a 32k-token RAM hit", "",
         "SGLang: scheduler time added to a 32k-token RAM hit", _LIMIT),
]
_IN_PERFORMANCE = [
    *_IN_README,
    *_VLLM_PACES[2:],
    *_SGLANG_PACES[2:],
    *_paces("SGLang TP 2", "HiCache", "HiCache"),
    Pick(*_AGENTS, "LMCache", "vLLM: throughput for agents", "LMCache"),
    Pick(*_VLLM_HIT, "A hit", "vLLM: first token after a RAM hit", "A hit in vLLM's own cache"),
    Pick("server_hits", "First token, 2,048-token prefix in RAM", "a hit",
         "SGLang: first token after a RAM hit", _GPU_HIT),
    Pick("server_hits", "First token, 2,048-token prefix on SSD", "a hit",
         "SGLang: first token after an SSD hit", _GPU_HIT),
    Pick("fetch_hint", "First token after a fetch hint, vLLM", "Another",
         "vLLM: first token after a fetch hint", "Another RAM hit"),
    Pick("fetch_hint", "First token after a fetch hint, SGLang", "Another",
         "SGLang: first token after a fetch hint", "Another RAM hit"),
    Pick("routers", "Hit rate", "", "Hit rate of two hosts behind vllm-router", "Round robin"),
    Pick("routers", "First token", "", "First token behind vllm-router", "Round robin"),
    Pick("pool_copy", "RAM to pool, TP 8", "", "RAM to pool, TP 8", "memcpy"),
    Pick("pool_copy", "Pool to RAM with checksums, TP 8", "", "Pool to RAM, TP 8", "memcpy"),
    Pick("ssd_read", "Cold SSD to RAM, TP 8", "fio", "Cold SSD to RAM, TP 8", "fio"),
    Pick("remote", "Redis to RAM, TP 8, sealed", "", "Sealed pages from Redis, TP 8", _PLAIN),
    Pick("remote", "MinIO to RAM, TP 8, sealed", "", "Sealed pages from MinIO, TP 8", _PLAIN),
    Pick("remote_upload", "Uploads", "", "Uploads of one core to S3, tiny pages", "A fixed target"),
    Pick("eviction", "Chat: hit rate at 2,000", "", "Hit rate of a small cache, chat", "LRU"),
]
# fmt: on
_CHART = "targets.svg"
_RESULTS_HEAD = f"""# Results

`make bench ARGS=--publish` writes this page, and [Performance](../../docs/performance.md) says how
to read it. Each heading links to the benchmark, whose docstring gives its method.

![Each result against its target]({_CHART})"""
_BLOCK = re.compile(r"<!-- (?!end )(\w+) -->\n.*?<!-- end -->", re.DOTALL)
_COLOUR_BY_VERDICT = {"met": COLOURS[0], "missed": COLOURS[1]}


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 999.5 else f"{value:.3g}"


def _with_interval(figures: Spread) -> str:
    median, low, high = map(_number, figures)
    return median if low == high else f"{median} ({low} to {high})"


def _markdown(*lines: Sequence[str]) -> str:
    head, *body = (f"| {' | '.join(cells)} |" for cells in lines)
    return "\n".join([head, "|---" * len(lines[0]) + "|", *body])


def _cells(row: Row) -> list[str]:
    measure = f"{row.measure} ({row.unit})"
    if row.reference is None or row.ratio is None:
        return [measure, _with_interval(row.ours), "", "", "", ""]
    sign = "≤" if row.at_most else "≥"
    target = "" if row.target is None else f"{sign} {row.target:.3g}: {row.verdict}"
    figures = [_number(row.ours.median), row.reference_name, _number(row.reference.median)]
    return [measure, *figures, _with_interval(row.ratio), target]


def table(rows: Sequence[Row]) -> str:
    head = ["Measure", "ucm", "Against", "Its figure", "Ratio", "Target"]
    return _markdown(head, *map(_cells, rows))


def summary(rows: Sequence[Row]) -> str:
    """One figure a row, said in a way that shows whether more or less is better."""
    lines = [["Measure", "Against", "ucm"]]
    for row in rows:
        assert row.ratio is not None
        if row.reference_name == _LIMIT:
            lines.append([row.measure, "No plugin", f"Adds {row.ours.median:.0f} {row.unit}"])
        else:
            words = "Takes {:.2f} times as long" if row.at_most else "Runs {:.2f} times as fast"
            lines.append([row.measure, row.reference_name, words.format(row.ratio.median)])
    return _markdown(*lines)


def draw_chart(rows: Sequence[Row], path: Path) -> None:
    """Draws a bar for each target. Bars to the right of 1 are better than their target asks."""
    bars, colours = [], []
    for row in reversed(rows):
        if row.target is not None and row.ratio is not None:
            doublings = math.log2(row.ratio.median / row.target) * (-1 if row.at_most else 1)
            bars.append((doublings, f"{row.measure} / {row.reference_name.partition(' (')[0]}"))
            colours.append(_COLOUR_BY_VERDICT.get(row.verdict, GREY))
    ticks = [(power, f"{2**power:g}") for power in range(-3, 4)]
    axis = Axis("Times better than the target", -3, 3, ticks)
    chart = leather.Chart("Blue meets its target, orange misses it, and grey is within noise")
    chart.set_x_scale(axis)
    chart.set_x_axis(axis.drawn())
    chart.add_bars(bars, fill_color=lambda bar: colours[bar.i])
    chart.to_svg(str(path), 1200, 120 + 24 * len(bars))


def pages(results: Mapping[str, Result]) -> dict[Path, str]:
    """The text of each page that shows results.

    In the manual, they fill the blocks between a `<!-- NAME -->` line and an `<!-- end -->` line.
    """
    machines = " or ".join(sorted({result.machine for result in results.values()}))
    blocks = {
        "summary": summary([pick.row(results) for pick in _IN_README]),
        "main": table([pick.row(results) for pick in _IN_PERFORMANCE]),
        "machine": f"The machine had {machines}.",
    }

    def filled(block: re.Match[str]) -> str:
        return f"<!-- {block[1]} -->\n{blocks[block[1]]}\n<!-- end -->"

    manual = ROOT / "README.md", ROOT / "docs" / "performance.md"
    sections = [f"## [{name}](../{name}.py)\n\n{table(one.rows)}" for name, one in results.items()]
    return {page: _BLOCK.sub(filled, page.read_text()) for page in manual} | {
        PUBLISHED / "README.md": "\n\n".join([_RESULTS_HEAD, *sections]) + "\n"
    }


def rewrite_docs(results: Mapping[str, Result]) -> None:
    for page, text in pages(results).items():
        page.write_text(text)
    draw_chart([row for result in results.values() for row in result.rows], PUBLISHED / _CHART)
