"""Judges the installed release of an engine. Importing it is light.

A release that is newer than the tested ones starts if it has every name that ucm uses. Its pools
then get the self-check of `coverage`, and its first hits are all rechecked.
"""

from __future__ import annotations

import importlib.metadata
from collections.abc import Sequence
from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

FIRST_RECHECKS = 32  # under an untested release


@dataclass(frozen=True)
class Report:
    """`problem` stops start-up and `warning` does not. Both say what to do."""

    version: str | None
    problem: str | None = None
    warning: str | None = None


@dataclass(frozen=True)
class Releases:
    """`tested` are the first numbers of each tested version, from the oldest on."""

    title: str
    tested: Sequence[tuple[int, ...]]
    in_words: str
    requirement: str

    def installed(self) -> str | None:
        try:
            return importlib.metadata.version(self.title.lower())
        except importlib.metadata.PackageNotFoundError:
            return None

    def is_tested(self) -> bool:
        numbers = _numbers(self.installed() or "")
        return any(numbers[: len(first)] == first for first in self.tested)

    def report(self, missing: Sequence[str] | None = None) -> Report:
        """By the version, and by what the engine is `missing` if it has been probed."""
        version, title = self.installed(), self.title
        way_out = f"ucm supports {self.in_words}. Run `pip install '{self.requirement}'`."
        if version is None:
            return Report(None, f"{title} is not installed: {way_out}")
        # A source checkout without tags calls itself 0.0.0; only its features can tell its age.
        if any(numbers := _numbers(version)) and numbers < self.tested[0]:
            return Report(version, f"{title} {version} is too old: {way_out}")
        if missing:
            lacks = f"lacks or has changed what ucm needs: {', '.join(missing)}."
            return Report(version, f"{title} {version} {lacks} {way_out}")
        if self.is_tested():
            return Report(version)
        outcome = "Start-up checks it for" if missing is None else "It has"
        return Report(
            version,
            warning=f"{title} {version} is untested: ucm is tested with {self.in_words}. "
            f"{outcome} what ucm needs; run `ucm verify` before you rely on it.",
        )


SGLANG = Releases("SGLang", [(0, 5, 23), (1, 0)], "0.5.23 and 1.0.x", "sglang>=0.5.23,<1.1")
VLLM = Releases("vLLM", [(0, 33), (0, 34), (0, 35), (0, 36)], "0.33 to 0.36", "vllm>=0.33,<0.37")


def _numbers(version: str) -> tuple[int, ...]:
    try:
        return Version(version).release
    except InvalidVersion:
        return ()
