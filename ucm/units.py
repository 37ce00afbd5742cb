"""Sizes as people write and read them. Standard library only, since the logger needs it."""

from __future__ import annotations

import re
from fractions import Fraction

KIB, MIB, GIB, TIB = 1 << 10, 1 << 20, 1 << 30, 1 << 40
MAX_SIZE_BYTES = 1 << 62

_SIZE = re.compile(r"([0-9]{1,24}(?:\.[0-9]{1,24})?|\.[0-9]{1,24})\s*([a-z]*)")
_UNITS = {"b": 1, "byte": 1, "bytes": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgtp", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}


def parse_size(text: str, bare_unit_bytes: int = 1) -> int:
    """Bytes in `64GiB`, `64Gi` or `64g` (powers of 1,024) or `64 GB` (powers of 1,000).

    A number alone counts `bare_unit_bytes`. Raises ValueError, which says what is expected.
    """
    if "," in text:
        raise ValueError("a comma is ambiguous in a size; write it as in 1.5GiB or 1500MiB")
    match = _SIZE.fullmatch(text.strip().lower().replace("_", ""))
    if match is None:
        raise ValueError("expected a size such as 64GiB, 64 GB or 512m")
    number, unit = match.groups()
    if unit and unit not in _UNITS:
        raise ValueError(
            f"'{unit}' is not a unit; use KiB, MiB, GiB or TiB, or KB, MB, GB or TB, as in 64GiB"
        )
    size_bytes = int(Fraction(number) * (_UNITS[unit] if unit else bare_unit_bytes))
    if size_bytes > MAX_SIZE_BYTES:
        raise ValueError("that is more than any file system holds; expected a size such as 64GiB")
    if size_bytes == 0 and Fraction(number) != 0:
        raise ValueError("that is less than one byte; add a unit, as in 0.5GiB")
    return size_bytes


def format_size(size_bytes: float) -> str:
    """`512 B`, `1.5 GiB`, `100 GiB`."""
    value = float(size_bytes)
    for unit in ("B", "KiB", "MiB", "GiB", "TiB", "PiB"):
        if abs(round(value, 1)) < 1024 or unit == "PiB":
            break
        value /= 1024
    return f"{value:,.1f}".removesuffix(".0") + f" {unit}"
