"""Charts as SVG that needs no script, font or other file. All text is escaped here."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

# Okabe and Ito's colours, which stay distinct for the colour-blind.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7")
GREY = "#999"

_WIDTH, _HEIGHT = 760, 340
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 725, 60, 288
_MOST_DOTS = 60


@dataclass(frozen=True)
class Series:
    name: str
    values: Sequence[float]
    is_guide: bool = False


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: Sequence[tuple[float, str]]
    is_logarithmic: bool = False

    @classmethod
    def percent(cls, title: str, highest: float) -> Axis:
        step = next((s for s in (1, 2, 5, 10) if highest * 100 <= 6 * s), 20)
        top = max(1, math.ceil(min(highest, 1) * 100 / step)) * step
        return cls(title, 0, top / 100, [(at / 100, f"{at}%") for at in range(0, top + 1, step)])

    @classmethod
    def logarithmic(cls, title: str, low: float, high: float) -> Axis:
        first, last = math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 1
        factors = (1, 2, 5) if high / low < 2000 else (1,)
        rounds = [factor * 10.0**power for power in range(first, last + 1) for factor in factors]
        if low == high:
            low, high = low * 0.99, high * 1.01
        low, high = max(r for r in rounds if r <= low), min(r for r in rounds if r >= high)
        ticks = [(r, f"{r:,.10g}") for r in rounds if low <= r <= high]
        return cls(title, low, high, ticks[:: math.ceil(len(ticks) / 12)], is_logarithmic=True)

    def place(self, value: float, start: float, end: float) -> float:
        if self.is_logarithmic:
            share = math.log(value / self.low) / math.log(self.high / self.low)
        else:
            share = (value - self.low) / (self.high - self.low)
        return round(start + min(max(share, 0), 1) * (end - start), 1)


def line_chart(title: str, x: Axis, y: Axis, at: Sequence[float], series: Sequence[Series]) -> str:
    parts = _frame(x, y)
    colours = [GREY if one.is_guide else COLOURS[index] for index, one in enumerate(series)]
    for one, colour in reversed(list(zip(series, colours, strict=True))):
        points = [
            (x.place(position, _LEFT, _RIGHT), y.place(value, _BOTTOM, _TOP))
            for position, value in zip(at, one.values, strict=True)
        ]
        if one.is_guide:
            points = [(_LEFT, points[0][1]), (_RIGHT, points[0][1])]
        elif len(points) <= _MOST_DOTS:
            parts += [f'<circle cx="{a}" cy="{b}" r="3" fill="{colour}"/>' for a, b in points]
        path = " ".join(f"{a},{b}" for a, b in points)
        style = 'stroke-dasharray="6 4"' if one.is_guide else 'stroke-width="2"'
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" {style}/>')
    return _svg(title, _HEIGHT, parts + _legend([one.name for one in series], colours))


def share_chart(title: str, rows: Sequence[str], series: Sequence[Series]) -> str:
    """A bar for each row, split in proportion to its value in each series."""
    colours = [GREY if one.is_guide else COLOURS[index] for index, one in enumerate(series)]
    parts = _legend([one.name for one in series], colours)
    start = 20.0 + 7 * max(map(len, rows))
    for index, row in enumerate(rows):
        left, top = start, _TOP + 30 * index
        parts.append(_text(start - 8, top + 16, row, "end"))
        total = sum(one.values[index] for one in series) or 1
        for one, colour in zip(series, colours, strict=True):
            share = one.values[index] / total
            width = share * (_RIGHT - start)
            parts.append(
                f'<rect x="{left:.1f}" y="{top}" width="{width:.1f}" height="24" fill="{colour}">'
                f"<title>{escape(one.name)}: {share:.1%}</title></rect>"
            )
            if width > 38:
                ink = 'fill="#fff"' if colour == COLOURS[0] else ""
                parts.append(_text(left + width / 2, top + 16, f"{share:.1%}", "middle", ink))
            left += width
    return _svg(title, _TOP + 30 * len(rows) + 6, parts)


def _frame(x: Axis, y: Axis) -> list[str]:
    middle = (_TOP + _BOTTOM) / 2
    parts = [
        _text((_LEFT + _RIGHT) / 2, _HEIGHT - 10, x.title, "middle"),
        _text(18, middle, y.title, "middle", f'transform="rotate(-90 18 {middle})"'),
    ]
    for value, label in x.ticks:
        at = x.place(value, _LEFT, _RIGHT)
        parts.append(f'<path d="M{at} {_TOP}V{_BOTTOM}" stroke="#e4e4e4"/>')
        parts.append(_text(at, _BOTTOM + 18, label, "middle"))
    for value, label in y.ticks:
        at = y.place(value, _BOTTOM, _TOP)
        parts.append(f'<path d="M{_LEFT} {at}H{_RIGHT}" stroke="#e4e4e4"/>')
        parts.append(_text(_LEFT - 8, at + 4, label, "end"))
    return parts


def _legend(names: Sequence[str], colours: Sequence[str]) -> list[str]:
    parts, left = [], 12
    for name, colour in zip(names, colours, strict=True):
        parts.append(f'<rect x="{left}" y="34" width="12" height="12" fill="{colour}"/>')
        parts.append(_text(left + 17, 44, name, "start"))
        left += 36 + 7 * len(name)
    return parts


def _text(x: float, y: float, text: str, anchor: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {style}>{escape(text)}</text>'


def _svg(title: str, height: int, parts: list[str]) -> str:
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" role="img" '
            f'aria-label="{escape(title)}" font-family="sans-serif" font-size="12" fill="#222">',
            '<rect width="100%" height="100%" fill="#fff"/>',
            _text(12, 20, title, "start", 'font-size="15" font-weight="bold"'),
            *parts,
            "</svg>\n",
        ]
    )
