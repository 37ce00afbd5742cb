"""Readers of single values. Each takes text or a JSON value, and raises ValueError with advice."""

from __future__ import annotations

import difflib
import os
import re
import reprlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import TypeVar

from ucm.logger import LEVELS
from ucm.store import StoreError
from ucm.store.remote.url import SCHEMES, parse_url, without_passwords
from ucm.store.secret import checked_secret
from ucm.units import KIB, MIB, parse_duration, parse_size

T = TypeVar("T")

_OFF = ("off", "none", "false")
_SWITCH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)
_WHOLE = re.compile(r"[+-]?([0-9][0-9_]{0,24}(\.0)?|[1-9][0-9]{0,2}(,[0-9]{3}){1,6})")
_DECIMAL = re.compile(r"\+?([0-9]{1,24}\.?[0-9]{0,24}|\.[0-9]{1,24})([eE][+-]?[0-9]{1,2})?")
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d\u201e"
_MAX_TEXT_CHARS = 4096
_MAX_MILLISECONDS = 24 * 3600 * 1000


class SettingsError(Exception):
    """A setting is unknown or unusable. The message names it, its source and the way out."""


def nearest(word: str, spellings: Iterable[str], cutoff: float = 0.0) -> str | None:
    """The spelling most like `word`, ignoring case, if it is at least `cutoff` alike."""
    by_lower = {spelling.lower(): spelling for spelling in spellings}
    matches = difflib.get_close_matches(word[:100].lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None


def shown(value: object) -> str:
    """A user's value for a message: quoted, on one line and of bounded length."""
    printer = reprlib.Repr()
    printer.maxstring = 200
    printer.maxlevel = 2
    return printer.repr(without_passwords(str(value)) if isinstance(value, str) else value)


@dataclass(frozen=True)
class Percentage:
    """A size given as a fraction of the memory, or of the file systems."""

    fraction: Fraction

    def of(self, total_bytes: int) -> int:
        return int(total_bytes * self.fraction)


def text(value: object) -> str:
    if not isinstance(value, str | int | float | os.PathLike):
        raise ValueError("expected a single value, not a list or a mapping")
    result = str(value).strip()
    if len(result) > _MAX_TEXT_CHARS:
        raise ValueError(f"expected at most {_MAX_TEXT_CHARS:,} characters")
    if re.search("[\x00-\x1f\x7f\ud800-\udfff]", result):
        raise ValueError(
            "it holds a line break, a control character or bytes that are not UTF-8; remove them"
        )
    if result and result[0] in _CURLY_QUOTES:
        raise ValueError('it is in curly quotes; use straight ones (") or none')
    return result


def switch(value: object) -> bool:
    word = text(value).lower()
    if word not in _SWITCH:
        raise ValueError("expected true or false")
    return _SWITCH[word]


def one_of(*words: str) -> Callable[[object], str]:
    def read(value: object) -> str:
        word = text(value).lower()
        if word in words:
            return word
        guess = nearest(word, words, cutoff=0.5)
        advice = f"; did you mean {guess}?" if guess else ""
        raise ValueError(f"expected {', '.join(words[:-1])} or {words[-1]}{advice}")

    return read


def log_level(value: object) -> str:
    word = one_of(*LEVELS)("off" if value is False else value)
    return {"warn": "warning", "err": "error"}.get(word, word)


def whole(low: int, high: int, unit: str = "") -> Callable[[object], int]:
    def read(value: object) -> int:
        digits = text(value)
        if _WHOLE.fullmatch(digits):
            number = int(re.sub(r"[_,]|\.0$", "", digits))
            if low <= number <= high:
                return number
        raise ValueError(f"expected a whole number{unit} from {low:,} to {high:,}")

    return read


def milliseconds(low: int) -> Callable[[object], int]:
    read = whole(low, _MAX_MILLISECONDS, " of milliseconds")
    return lambda value: read(text(value).removesuffix("ms"))


def or_auto(read: Callable[[object], T]) -> Callable[[object], T | None]:
    return lambda value: None if str(value).strip().lower() == "auto" else read(value)


def version(value: object) -> str:
    result = text(value).removeprefix("v")
    if not re.fullmatch(r"\d+\.\d[\w.+-]*", result):
        raise ValueError("expected a version as `pip show` prints it, such as 1.0.1")
    return result


def or_off(read: Callable[[object], T]) -> Callable[[object], T | None]:
    return lambda value: None if _is_off(value) else read(value)


def _is_off(value: object) -> bool:
    return isinstance(value, str | bool) and str(value).strip().lower() in _OFF


def _fraction(number: str) -> Fraction | None:
    digits = number.removesuffix("%").strip()
    if not _DECIMAL.fullmatch(digits):
        return None
    return Fraction(digits) / (100 if number.endswith("%") else 1)


def rate(value: object) -> float:
    fraction = Fraction(0) if _is_off(value) else _fraction(text(value))
    if fraction is None or fraction > 1:
        raise ValueError("expected a share from 0 to 1, such as 0.01 or 1%")
    return float(fraction)


def tenant_share(value: object) -> float:
    if (share := rate(value)) == 0:
        raise ValueError("0 could mean no limit or no room; write off, or a share such as 25%")
    return share


def duration(value: object) -> int:
    written = text(value)
    if re.search(r"[0-9] *M(?![A-Za-z])", written):
        raise ValueError("M could mean minutes or months; write 30m for minutes, or 30d for days")
    return parse_duration(written)


def size(value: object) -> int:
    """A size in bytes, which may be 0. A small bare number is refused as a forgotten unit."""
    written = text(value)
    size_bytes = parse_size(written)
    if 0 < size_bytes < MIB and written[-1].isdigit():
        raise ValueError(f"a number alone counts bytes; add a unit, as in {written}GiB")
    return size_bytes


def tier_size(value: object) -> int | Percentage:
    if _is_off(value):
        return 0
    written = text(value)
    if not written.endswith("%"):
        return size(written)
    fraction = _fraction(written)
    if fraction is None or fraction > 1:
        raise ValueError("expected a percentage from 0% to 100%, such as 25% or 12.5%")
    return Percentage(fraction) if fraction else 0


def positive_size(value: object) -> int:
    size_bytes = size(value)
    if size_bytes == 0:
        raise ValueError("expected a size above zero, such as 500GiB")
    return size_bytes


def write_budget(value: object) -> int:
    """0 stands for `off`."""
    if _is_off(value):
        return 0
    size_bytes = size(value)
    if size_bytes == 0:
        raise ValueError(
            "0 could mean no limit or no writes; write off for no limit, "
            "or set UCM_DISK_SIZE=0 for no writes"
        )
    return size_bytes


def log_size(value: object) -> int:
    """A number alone counts MiB, as it does in the original UCM."""
    size_bytes = parse_size(text(value), bare_unit_bytes=MIB)
    if size_bytes < KIB:
        raise ValueError("expected at least 1KiB; a number alone counts MiB")
    return size_bytes


def path(value: object) -> Path:
    if isinstance(value, bool):
        raise ValueError("expected a path")
    written = os.path.expanduser(text(value))
    if not written:
        raise ValueError("expected a path")
    if written.startswith("~"):
        raise ValueError("that home folder is not known; write the full path")
    if written.startswith("$") or "${" in written:
        raise ValueError("variables are not expanded here; write the full path")
    if "://" in written:
        raise ValueError("expected a local path; a URL belongs in UCM_REMOTE_URL")
    try:
        os.fsencode(written)
    except UnicodeEncodeError:
        raise ValueError("this locale cannot spell that path; set LANG=C.UTF-8") from None
    return Path(os.path.abspath(written))


def paths(value: object) -> tuple[Path, ...]:
    """A list, or paths joined by `:`."""
    if _is_off(value):
        return ()
    items = [text(item) for item in (value if isinstance(value, list | tuple) else [value])]
    if any("://" in item for item in items):
        raise ValueError("expected local folders; a URL belongs in UCM_REMOTE_URL")
    if any(re.search(r"[,;]\s*[/~]", item) for item in items):
        raise ValueError("join several folders with ':'")
    if any(re.match(r"[A-Za-z]:\\", item) for item in items):
        raise ValueError("that is a Windows path; write it as this machine sees it")
    folders = tuple(path(part) for item in items for part in item.split(":") if part.strip())
    if not folders:
        raise ValueError("it names no folder; set UCM_DISK_SIZE=0 to turn the SSD tier off")
    if len({os.path.realpath(folder) for folder in folders}) < len(folders):
        raise ValueError("it names one folder twice; name each once")
    return folders


def secret(value: object) -> str:
    return checked_secret(text(value))


def remote_url(value: object) -> str:
    url = text(value)
    if url.startswith("/"):
        raise ValueError(f"expected a URL; did you mean file://{url}?")
    try:
        parse_url(url)
    except StoreError as error:
        scheme = url.partition(":")[0].lower()
        guess = nearest(scheme, SCHEMES, cutoff=0.6)
        advice = f"; did you mean {guess}://?" if guess and guess != scheme else ""
        # The store's message starts with the URL, which the caller shows itself.
        raise ValueError(re.split(r"""['"]: """, str(error), maxsplit=1)[-1] + advice) from None
    return url
