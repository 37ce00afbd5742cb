"""Line charts, drawn by leather as SVG that needs no script, font or other file."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from xml.etree import ElementTree

import leather

# Okabe and Ito's colours, which stay distinct for the colour-blind.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7")
GREY = "#999"

_MOST_DOTS = 60

vars(leather.theme).update(
    {f"{text}_font_family": "sans-serif" for text in ("title", "legend", "axis_title", "tick")},
    **{f"{text}_font_size": 12 for text in ("legend", "axis_title", "tick")},
    **{f"{text}_color": "#222" for text in ("title", "legend", "axis_title", "label")},
    background_color="#fff",
    tick_color="#e4e4e4",
    margin=0.04,
    title_font_size=15,
    title_gap=10,
    axis_title_gap=22,
)


@dataclass(frozen=True)
class Series:
    name: str
    values: Sequence[float]
    is_guide: bool = False  # A guide is grey: it is there to compare with.


@dataclass(frozen=True)
class Axis:
    """Also serves leather as a scale, since it has no logarithmic one."""

    title: str
    low: float
    high: float
    ticks: Sequence[tuple[float, str]]
    is_logarithmic: bool = False

    @classmethod
    def percent(cls, title: str, highest: float) -> Axis:
        ticks = [float(tick) for tick in leather.Linear(0, min(highest, 1) * 100).ticks()]
        return cls(title, 0, ticks[-1] / 100, [(tick / 100, f"{tick:g}%") for tick in ticks])

    @classmethod
    def logarithmic(cls, title: str, low: float, high: float) -> Axis:
        factors = (1, 2, 5) if high / low < 2000 else (1,)
        rounds = [factor * 10.0**power for power in range(-12, 32) for factor in factors]
        low, high = (
            max(r for r in rounds if r <= low),
            min(r for r in rounds if r >= high and r > low),
        )
        ticks = [(r, f"{r:,.10g}") for r in rounds if low <= r <= high]
        return cls(title, low, high, ticks[:: math.ceil(len(ticks) / 12)], is_logarithmic=True)

    def contains(self, _value: float) -> bool:
        return True

    def project(self, value: float, start: float, end: float) -> float:
        scale = math.log if self.is_logarithmic else float
        share = (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))
        return round(start + min(max(share, 0), 1) * (end - start), 1)

    def drawn(self) -> leather.Axis:
        labels = dict(self.ticks)
        return leather.Axis(list(labels), lambda value, *_: labels[value], self.title)


class _UnlistedDots(leather.Dots):
    def legend_to_svg(self, *_: object) -> list[object]:
        return []


def line_chart(
    title: str,
    x: Axis,
    y: Axis,
    at: Sequence[float],
    series: Sequence[Series],
    size: tuple[int, int] = (760, 380),
) -> str:
    chart = leather.Chart(title)
    chart.set_x_scale(x)
    chart.set_y_scale(y)
    chart.set_x_axis(x.drawn())
    chart.set_y_axis(y.drawn())
    for one, colour in zip(series, COLOURS, strict=False):
        if one.is_guide:
            level = [(x.low, one.values[0]), (x.high, one.values[0])]
            chart.add_line(level, name=one.name, stroke_color=GREY, width=1, stroke_dasharray="6 4")
        else:
            points = list(zip(at, one.values, strict=True))
            chart.add_line(points, name=one.name, stroke_color=colour)
            radius = 3 if len(points) <= _MOST_DOTS else 1
            chart.add_series(leather.Series(points), _UnlistedDots(colour, radius))
    box = {"xmlns": "http://www.w3.org/2000/svg", "viewBox": f"0 0 {size[0]} {size[1]}"}
    svg = ElementTree.Element("svg", box | {"role": "img", "aria-label": title})
    svg.append(chart.to_svg_group(*size))
    next(svg.iter("text")).set("font-weight", "bold")  # The theme has no weight for the title.
    return ElementTree.tostring(svg, encoding="unicode")
