"""What modules log with: a logger that can hold back repeats, progress, and clients' text."""

from __future__ import annotations

import hashlib
import logging
import os
import re
import sys
import time
from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache, partialmethod
from typing import Any, cast
from urllib.parse import quote

ROOT_NAME = "ucm"
LIMIT_LINES = 3
LIMIT_WINDOW_S = 60.0
MAX_REMEMBERED = 1024

PROGRESS_INTERVAL_S = 5.0

# A pipe keeps a write whole only up to 4,096 bytes, and all ranks share one stdout.
MAX_TOKEN_CHARS = 2048

_EMPTY = "%"
_CUT = "%~"
_PUNCTUATION = ":/@+,"
_PLAIN = re.compile(rf"[A-Za-z0-9_.~{_PUNCTUATION}-]{{1,{MAX_TOKEN_CHARS}}}")


@dataclass
class _Window:
    start_s: float
    lines: int = 0
    suppressed: int = 0

    def admit(self) -> int | None:
        """How many lines were held back before this one, or None to hold this one back too."""
        now_s = time.monotonic()
        if now_s - self.start_s >= LIMIT_WINDOW_S:
            self.start_s, self.lines = now_s, 0
        if self.lines >= LIMIT_LINES:
            self.suppressed += 1
            return None
        self.lines += 1
        suppressed, self.suppressed = self.suppressed, 0
        return suppressed


@lru_cache(MAX_REMEMBERED)
def _window(_key: Hashable) -> _Window:
    """What has been logged under a key. The key that was seen least recently is forgotten first.

    There is no lock, since signal handlers log too. At worst, a race lets one more line through.
    """
    return _Window(time.monotonic())


def forget_repeats() -> None:
    """Lets every `*_once` and `*_limit` line be logged again."""
    _window.cache_clear()


os.register_at_fork(after_in_child=forget_repeats)


def _render(msg: object, args: tuple[object, ...]) -> str:
    """Like the standard logger, never raises into the caller over a bad format."""
    try:
        return str(msg) % args if args else str(msg)
    except Exception as error:
        return f"{msg} (its arguments could not be formatted: {type(error).__name__})"


class Logger(logging.Logger):
    """`*_once` logs each distinct text once. `*_limit` logs three lines a minute per call site;
    the first line after a gap ends in `suppressed=N`."""

    def _once(
        self, level: int, msg: object, *args: object, stacklevel: int = 1, **options: Any
    ) -> None:
        if not self.isEnabledFor(level):
            return
        text = _render(msg, args)
        window = _window(hash((self.name, level, text)))
        if not window.lines:
            window.lines = 1
            self.log(level, text, stacklevel=stacklevel + 1, **options)

    def _limit(
        self,
        level: int,
        msg: object,
        *args: object,
        stacklevel: int = 1,
        site: Hashable = None,
        **options: Any,
    ) -> None:
        """Calls with an equal `site` share one limit. By default each calling line has its own."""
        if not self.isEnabledFor(level):
            return
        caller = sys._getframe(1)
        for _ in range(stacklevel - 1):
            caller = caller.f_back or caller
        suppressed = _window(site or (caller.f_code.co_filename, caller.f_lineno)).admit()
        if suppressed is not None:
            text = _render(msg, args) + (f" suppressed={suppressed}" if suppressed else "")
            self.log(level, text, stacklevel=stacklevel + 1, **options)

    debug_once = partialmethod(_once, logging.DEBUG)
    info_once = partialmethod(_once, logging.INFO)
    warning_once = partialmethod(_once, logging.WARNING)
    error_once = partialmethod(_once, logging.ERROR)
    debug_limit = partialmethod(_limit, logging.DEBUG)
    info_limit = partialmethod(_limit, logging.INFO)
    warning_limit = partialmethod(_limit, logging.WARNING)
    error_limit = partialmethod(_limit, logging.ERROR)


def init_logger(name: str) -> Logger:
    """The logger for module `name`, placed under `ucm` if it is not there already."""
    if name != ROOT_NAME and not name.startswith(f"{ROOT_NAME}."):
        name = f"{ROOT_NAME}.{name}"
    logger = logging.getLogger(name)
    # setLoggerClass would change the host program's loggers, and miss any that exist already.
    logger.__class__ = Logger
    return cast(Logger, logger)


class Progress:
    """Logs how far a long step of start-up has come. A step within one interval logs nothing."""

    def __init__(self, logger: Logger, step: str, total_bytes: int) -> None:
        self._logger = logger
        self._step = step
        self._total_bytes = total_bytes
        self._started_s = self._logged_s = time.monotonic()

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._started_s

    def update(self, done_bytes: int) -> None:
        if time.monotonic() - self._logged_s >= PROGRESS_INTERVAL_S:
            self._logged_s = time.monotonic()
            self._logger.info(
                "%s: %.1f of %.1f GiB after %.0f s",
                self._step,
                done_bytes / 2**30,
                self._total_bytes / 2**30,
                self.elapsed_s,
            )


def escape(text: object) -> str:
    """Percent-encodes `text` into printable ASCII with no blank, quote, bracket or `=`.

    The result is never empty. One longer than `MAX_TOKEN_CHARS` is cut and ends in a hash of the
    whole, so different texts still give different tokens.
    """
    plain = str(text)
    if _PLAIN.fullmatch(plain):
        return plain
    token = quote(plain, safe=_PUNCTUATION, errors="surrogatepass") or _EMPTY
    if len(token) <= MAX_TOKEN_CHARS:
        return token
    ending = _CUT + hashlib.blake2b(token.encode(), digest_size=8).hexdigest()
    return token[: MAX_TOKEN_CHARS - len(ending)] + ending
