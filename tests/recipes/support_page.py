"""Reads and writes the two tables of docs/support.md that the recipes are held to."""

import itertools
import re
from pathlib import Path

from tests.recipes.recipe import ENGINES, GPU_NAMES

PAGE = Path(__file__).parents[2] / "docs" / "support.md"
COLUMNS = list(itertools.product(ENGINES, GPU_NAMES))
MODELS_HEADER = ["Model", *(f"{engine}, {gpu}" for engine, gpu in COLUMNS)]
DIFFERENCES_HEADER = ["Engine", "What ucm changes", "Why"]


def cell_of(result):
    return f"starts, {result.detail}" if result.verdict == "starts" else result.verdict


def read_cells():
    """What the page says, by recipe name, engine and GPU."""
    return {
        (name, *column): cell
        for name, *cells in _rows(MODELS_HEADER)
        for column, cell in zip(COLUMNS, cells, strict=True)
        if cell
    }


def write_cells(cells):
    names = sorted({name for name, _, _ in cells}, key=str.lower)
    rows = [[name, *(cells.get((name, *column), "") for column in COLUMNS)] for name in names]
    before, _, after = _split(MODELS_HEADER)
    PAGE.write_text(before + "".join(map(_line, rows)) + after)


def intended_differences(engine):
    rows = _rows(DIFFERENCES_HEADER)
    return [name for row in rows if row[0] == engine for name in re.findall(r"`(.+?)`", row[1])]


def _line(cells):
    return f"| {' | '.join(cells)} |\n"


def _split(header):
    """The page up to a table's first row, its rows, and the rest."""
    pattern = rf"(.*{re.escape(_line(header))}[-|]+\n)((?:\|[^\n]*\n)*)(.*)"
    return re.fullmatch(pattern, PAGE.read_text(), flags=re.DOTALL).groups()


def _rows(header):
    lines = _split(header)[1].splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
