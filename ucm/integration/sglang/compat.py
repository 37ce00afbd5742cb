"""Which SGLang versions work. Importing it is light."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Sequence
from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from ucm.integration.patching import find

OLDEST = Version("0.5.23")
SUPPORTED = "0.5.23 and 1.0.x"
_INSTALL = "Run `pip install 'sglang>=0.5.23,<1.1'`."


@dataclass(frozen=True)
class SglangReport:
    """`problem` stops start-up and `warning` does not. Both say what to do."""

    version: str | None
    problem: str | None = None
    warning: str | None = None


def report(missing: Sequence[str] | None = None) -> SglangReport:
    """Judge the installed SGLang by its version, and by `hooks.missing()` if that is given."""
    version = installed_version()
    problem = _version_problem(version)
    if problem is None and missing:
        problem = (
            f"SGLang {version} lacks or has changed what ucm needs: {', '.join(missing)}. "
            f"ucm supports {SUPPORTED}. {_INSTALL}"
        )
    if version is None or problem is not None or _is_tested(version):
        return SglangReport(version, problem)
    outcome = (
        "Start-up checks it for what ucm needs" if missing is None else "It has what ucm needs"
    )
    return SglangReport(
        version,
        warning=f"SGLang {version} is untested: ucm is tested with {SUPPORTED}. {outcome}; "
        "run `ucm verify` before you rely on it.",
    )


def installed_version() -> str | None:
    try:
        return importlib.metadata.version("sglang")
    except importlib.metadata.PackageNotFoundError:
        return None


def _version_problem(version: str | None) -> str | None:
    if version is None:
        return f"SGLang is not installed. {_INSTALL}"
    release = _release(version)
    # A source checkout without tags calls itself 0.0.0; only its features can tell its age.
    if any(release) and release < OLDEST.release:
        return f"SGLang {version} is too old: ucm supports {SUPPORTED}. {_INSTALL}"
    return None


def _release(version: str) -> tuple[int, ...]:
    try:
        return Version(version).release
    except InvalidVersion:
        return ()


def _is_tested(version: str) -> bool:
    release = _release(version)
    return release == OLDEST.release or release[:2] == (1, 0)


def can_hold_requests() -> bool:
    """What tells SGLang 1.0 from 0.5.23, also in a checkout without a version."""
    module = "sglang.srt.mem_cache.unified_cache.unified_cache_linker"
    return find(f"{module}:UnifiedCacheLinkerWrapper.prefetch") is not None
