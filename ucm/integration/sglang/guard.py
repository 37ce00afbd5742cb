"""Keeps a fault of ours away from SGLang's scheduler, which any exception would kill."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from ucm.logger import init_logger

logger = init_logger(__name__)

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F")


def report_fault(what: str, error: BaseException) -> None:
    logger.error_limit(
        "ucm failed in %s and goes on without it: %r", what, error, exc_info=error, stacklevel=2
    )


def contained(what: str, fallback: F) -> Callable[[Callable[P, R]], Callable[P, R | F]]:
    """Log an exception and return `fallback`. Never around a collective: ranks would part."""

    def decorate(function: Callable[P, R]) -> Callable[P, R | F]:
        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R | F:
            try:
                return function(*args, **kwargs)
            except Exception as error:
                report_fault(what, error)
                return fallback

        return call

    return decorate
