"""Finds out how far the remote tier lengthens the prefix that this host holds."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ucm.store.fetch import Plan
from ucm.store.pages import Need
from ucm.store.remote.backends.base import RemoteUrl
from ucm.store.tiers import Tier

# Says whether the remote has each of these pages of a query. It may answer for only the first few.
Ask = Callable[[Need, Sequence[int]], list[bool]]

_GROWTH = 16
_WINDOW_GROWTH = 4
_MAX_QUESTION_OBJECTS = 4096


class RemotePlan(Plan):
    def extend(self, ask: Ask, url: RemoteUrl) -> None:
        """Lengthens the plan with the pages that the remote has. A miss takes one question."""
        end = self._upto
        for need, tiers in self._found:
            if need.window is None:
                end = _follow(ask, url, need, tiers, end)
        if end > self.pages:
            self._find_windows(ask, url, end)
        self.pages = self._longest(end)

    def _find_windows(self, ask: Ask, url: RemoteUrl, limit: int) -> None:
        """Asks from the end of the prefix backwards, until a whole window is found."""
        windows = [(need, tiers) for need, tiers in self._found if need.window is not None]
        widest = max((need.window or 0 for need, _ in windows), default=0)
        most = _MAX_QUESTION_OBJECTS // max(len(need.shelf.parts) for need, _ in self._found)
        step = widest + 1 if url.is_metered else most
        end, floor = limit, max(self.pages + 1 - widest, 0)
        while windows and end > floor and self._longest(limit) <= max(self.pages, end + widest - 2):
            start = max(end - min(step, most), floor)
            for need, tiers in windows:
                if pages := [page for page in range(start, end) if not tiers[page]]:
                    _note(tiers, pages, ask(need, pages))
            end, step = start, step * _WINDOW_GROWTH


def _follow(ask: Ask, url: RemoteUrl, need: Need, tiers: bytearray, end: int) -> int:
    """Returns the first page that no tier has. The questions grow while the prefix goes on."""
    most = _MAX_QUESTION_OBJECTS // (1 if url.object_bytes else len(need.shelf.parts))
    step = most if url.object_bytes else max(url.objects_per_round_trip // len(need.shelf.parts), 1)
    while (gap := tiers.find(Tier.ABSENT, 0, end)) >= 0:
        pages = range(gap, min(gap + step, end))
        _note(tiers, pages, found := ask(need, pages))
        if False in found and not tiers[lacking := gap + found.index(False)]:
            return lacking
        step = most if url.objects_per_round_trip > 1 else min(step * _GROWTH, most)
    return end


def _note(tiers: bytearray, pages: Sequence[int], found: Sequence[bool]) -> None:
    for page, is_there in zip(pages, found, strict=False):
        if is_there and not tiers[page]:
            tiers[page] = Tier.REMOTE
