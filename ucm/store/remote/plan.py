"""Finds out how far the remote tier lengthens the prefix that this host holds."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ucm.store.fetch import Plan
from ucm.store.pages import Key, Shelf
from ucm.store.tiers import Tier

# Takes some pages of several shelves, and says for each page in turn whether the remote has it.
Ask = Callable[[Sequence[tuple[Shelf, Sequence[Key]]]], list[bool]]

_GROWTH = 16
_WINDOW_GROWTH = 4
_MAX_QUESTION_OBJECTS = 4096


class RemotePlan(Plan):
    def extend(self, ask: Ask, first_objects: int) -> None:
        """Lengthens the plan with the pages that the remote tier has.

        The first question names about `first_objects` objects, so a miss costs one round trip.
        Larger questions follow only while the prefix goes on.
        """
        needs = [need for need, _ in self._found]
        objects_a_page = sum(len(need.shelf.parts) for need in needs)
        step = max(first_objects // objects_a_page, 1)
        starts = [max(self.pages + 1 - (need.window or 1), 0) for need in needs]
        while True:
            end = min(self._unbroken() + step, self._upto)
            self._ask(ask, starts, end)
            if end == self._upto or self._unbroken() < end:
                break
            starts = [end] * len(needs)
            most = max(_MAX_QUESTION_OBJECTS // objects_a_page, 1)
            step = most if first_objects > 1 else min(step * _GROWTH, most)
        self.pages = self._longest(end)

    def assume_remote(self) -> None:
        """Takes the remote to have every page that is needed in full and is not on this host."""
        absent, remote = bytes([Tier.ABSENT]), bytes([Tier.REMOTE])
        for need, tiers in self._found:
            if need.window is None:
                tiers[:] = tiers.replace(absent, remote)
        self.pages = self._longest(self._upto)

    def extend_to_window(self, ask: Ask) -> None:
        """Like `extend` for a model with windows, where every page that is asked about is billed.

        A window was stored after the pages before it. So only the first of those is asked about,
        and then windows, from the end of the prompt backwards until a whole one is found.
        """
        local, gap, limit = self.pages, self._unbroken(), self._upto
        windows = [need.window for need, _ in self._found]
        if gap < limit:
            self._ask(ask, [limit if window else gap for window in windows], gap + 1)
            if self._unbroken() == gap:
                limit = gap
        self.assume_remote()
        widest = max(window or 0 for window in windows)
        end, step, floor = limit, widest + 1, max(local + 1 - widest, 0)
        while end > floor and self._longest(limit) <= max(local, end + widest - 2):
            start = max(end - step, floor)
            self._ask(ask, [start] * len(windows), end)
            end, step = start, step * _WINDOW_GROWTH
        self.pages = self._longest(limit)

    def _ask(self, ask: Ask, starts: Sequence[int], end: int) -> None:
        questions: list[tuple[Shelf, Sequence[Key]]] = []
        places: list[tuple[bytearray, int]] = []
        for (need, tiers), start in zip(self._found, starts, strict=True):
            pages = [page for page, tier in enumerate(tiers[start:end], start) if not tier]
            questions.append((need.shelf, [self._query.keys[page] for page in pages]))
            places += [(tiers, page) for page in pages]
        for (tiers, page), found in zip(places, ask(questions) if places else [], strict=True):
            if found:
                tiers[page] = Tier.REMOTE
