"""Chooses the hits whose last page is computed again, and decides what a difference means.

                      a sample differs                 another prompt differs
        SOUND  ----------------------------->  DOUBTED  ---------------------->  UNSOUND
          ^                                      |  |
          +---------  other prompts agree  ------+  +---- a restart begins here too

Only a sound namespace gives hits. While it is doubted, each prompt that would have hit is computed
in full and compared, as a *witness*. The pages of a sample that differed are *suspects*, since any
of them may be the cause. A hit ends before the first suspect, whichever tier it came from, so the
engine computes those pages. The ones that then agree, such as a shared system prompt, hit again.

Under SGLang each rank decides for its own heads. That is enough, because the shortest hit counts.
"""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import Any

import xxhash

from ucm.cache.comparison import Comparison, Recheck
from ucm.cache.context import Context
from ucm.cache.tickets import Prefix, Ticket
from ucm.config.settings import RECHECK_ID
from ucm.logger import init_logger
from ucm.store import Hit, Shelf

logger = init_logger(__name__)

AUTO_TOKENS, AUTO_RATE = 2048, 0.01
LEFT_AFTER_RECHECK = "several stored prompts differ from what this server computes"
WITNESSES = 3  # So many other prompts end a doubt by agreeing,
HEARINGS = 16  # and so do this many of any kind, where few prompts ever hit.
_AFTER_A_DOUBT = 7
_LEAST_PAGE_TOKENS = 16  # The median of fewer tokens is not safe from rounding.
_MOST_LOST_TOKENS = 2048  # A window or a state may have been stored only much further back.
_SPREAD_PAGES, _SUSPECT_PAGES = 8, 64  # the most that one recheck compares, of either kind
_MOST_ASKED = 256
_NOTE_INTERVAL_S = 1.0
_ID_CHARS = 12


class Alarm(IntEnum):
    """What the engine must do. Ranks agree by taking the minimum."""

    LEAVE = 0  # Do as for EVICT, and go on in a private namespace.
    EVICT = 1  # Wrong KV may have been restored, so empty the device's prefix cache.
    NONE = 2


class _Trust(Enum):
    SOUND = auto()
    DOUBTED = auto()
    UNSOUND = auto()


@dataclass(slots=True)
class _Standing:
    """What this process knows of one namespace. The sets of strings hold ids of pages."""

    shelf: Shelf
    owed: int = 0  # Every hit is sampled until this many more than `first_hits` have agreed.
    trust: _Trust = _Trust.SOUND
    doubted_at: float = 0.0  # the mark in the namespace's note that is being answered
    agreed: set[int] = field(default_factory=set)  # the numbers of samples, or of witnesses
    witnesses: set[Any] = field(default_factory=set)  # the last key of each
    suspects: set[str] = field(default_factory=set)
    cleared: set[str] = field(default_factory=set)
    dropped: set[str] = field(default_factory=set)  # suspects that differed too
    note_due_at: float = 0.0

    def ids(self, keys: Sequence[Any]) -> list[str]:
        return [each[:_ID_CHARS] for each in self.shelf.ids(keys)]


class Rechecks:
    """Adds to `asked`, and takes from `answered`."""

    def __init__(self, context: Context) -> None:
        self.asked: deque[Recheck] = deque(maxlen=_MOST_ASKED)
        self.answered: deque[Comparison] = deque()
        self.first_hits = 1
        self._shelves, self._page_size = context.shelves, context.events.page_size
        rate = context.settings.recheck_rate
        self._is_on = rate != 0 and self._page_size >= _LEAST_PAGE_TOKENS
        self._rate = AUTO_RATE if rate is None else rate
        self._least_pages = -(-AUTO_TOKENS // self._page_size) if rate is None else 2
        self._standing: _Standing | None = None
        self._alarm = Alarm.NONE
        self._numbers = itertools.count()
        # For each open recheck: all keys of a sample's prompt, or nothing if no hit came before it.
        self._prompts: dict[int, Sequence[Any]] = {}

    def allowed_pages(self, ticket: Ticket, prefix: Prefix, hit: Hit) -> int:
        """How much of the hit the request may take. A recheck is asked for what it may not."""
        if not hit.unbroken_pages or (known := self._current()) is None:
            return hit.pages
        if known.suspects and known.trust is _Trust.SOUND:
            on_device = ticket.earlier_keys(prefix.device_tokens // self._page_size)
            if not known.suspects.isdisjoint(known.ids(on_device)):
                return 0  # These pages may have been computed after a hit on the wrong ones.
        keys = prefix.keys[: hit.pages]
        ids = known.ids(keys) if known.suspects else []
        suspects = [page for page, each in enumerate(ids) if each in known.suspects]
        # A second lookup, for the length that ranks agreed on, must not shorten it again.
        is_first = ticket.sought is None or len(prefix.keys) >= len(ticket.sought.keys)
        if known.trust is _Trust.SOUND and not suspects:
            return self._sample(known, ticket, prefix, hit) if is_first else hit.pages
        hopeful = itertools.takewhile(lambda page: ids[page] not in known.dropped, suspects)
        pages = list(itertools.islice(hopeful, _SUSPECT_PAGES))
        if known.trust is _Trust.DOUBTED:
            pages += _spread(sorted({*range(len(keys))}.difference(suspects))) or suspects[:1]
        if is_first and pages:
            self._ask(known, ticket, [keys[page] for page in sorted({*pages})], ())
        return suspects[0] if known.trust is _Trust.SOUND else 0

    def take_alarm(self) -> Alarm:
        self.judge()
        alarm, self._alarm = self._alarm, Alarm.NONE
        return alarm

    def judge(self) -> None:
        if self.answered:
            self._current()

    def _sample(self, known: _Standing, ticket: Ticket, prefix: Prefix, hit: Hit) -> int:
        is_asked = RECHECK_ID in ticket.rid
        if hit.pages < (2 if is_asked else self._least_pages) or not ticket.wishes.store:
            return hit.pages
        draw = xxhash.xxh32_intdigest(ascii((ticket.rid, prefix.keys[-1])).encode()) / 2**32
        if not (is_asked or draw < self._rate or len(known.agreed) < known.owed + self.first_hits):
            return hit.pages
        if hit.unbroken_pages > hit.pages:  # The engine computes stored pages anyway.
            first, end = hit.pages, hit.pages + 1
        else:
            first, end = max(hit.boundaries[:-1], default=0), hit.pages
            if not is_asked and (
                not first or (end - first - 1) * self._page_size > _MOST_LOST_TOKENS
            ):
                return hit.pages
        self._ask(known, ticket, _spread(prefix.keys[first:end]), prefix.keys)
        return first

    def _ask(
        self, known: _Standing, ticket: Ticket, keys: Sequence[Any], prompt: Sequence[Any]
    ) -> None:
        """Pages are compared when they are offered, which a request that opts out never does."""
        if ticket.wishes.store and keys != ticket.rechecked_keys:
            ticket.rechecked_keys, number = keys, next(self._numbers)
            self._prompts.pop(number - _MOST_ASKED, None)
            self._prompts[number] = prompt
            self.asked.append(Recheck(number, ticket.rid, known.shelf.namespace, keys))

    def _current(self) -> _Standing | None:
        """Takes in what has been answered, and what the host's other servers have noted."""
        shelf = next(iter(self._shelves.by_pool().values()), None)
        if shelf is None or not self._is_on:
            return None
        known, store, now = self._standing, self._shelves.store, time.monotonic()
        if known is None or known.shelf.namespace != shelf.namespace:
            known = self._standing = _Standing(shelf)
            self._alarm = max(self._alarm, Alarm.EVICT)
            if doubted_at := store.doubts(shelf.namespace).at:
                known.trust, known.doubted_at = _Trust.DOUBTED, doubted_at
                logger.warning(
                    "Namespace %s has failed a recheck. It gives no hit until %d prompts that "
                    "would have hit have been computed in full, and agree with it",
                    *(shelf.namespace, WITNESSES),
                )
        if now >= known.note_due_at:
            known.note_due_at = now + _NOTE_INTERVAL_S
            known.suspects |= {*store.doubts(shelf.namespace).suspects} - known.cleared
        while self.answered:
            found = self.answered.popleft()
            prompt = self._prompts.get(found.recheck.number)
            if prompt is not None and found.recheck.namespace == shelf.namespace:
                if prompt:
                    self._judge_sample(known, found, prompt)
                else:
                    self._judge_witness(known, found)
        return known

    def _judge_sample(self, known: _Standing, found: Comparison, prompt: Sequence[Any]) -> None:
        if not all(found.is_equal.values()):
            ids = known.ids(prompt)
            known.suspects.update(ids)
            known.cleared.difference_update(ids)
            if known.trust is _Trust.SOUND:
                known.trust, known.agreed, known.witnesses = _Trust.DOUBTED, set(), set()
            self._raise(known, Alarm.EVICT, ids)
        elif known.trust is _Trust.SOUND and len(known.agreed) < known.owed + self.first_hits:
            known.agreed.add(found.recheck.number)

    def _judge_witness(self, known: _Standing, found: Comparison) -> None:
        """Each of vLLM's workers answers for its own heads, so a page may agree and then differ."""
        is_other = False
        keys = list(found.is_equal)
        for key, page in zip(keys, known.ids(keys), strict=True):
            if page not in known.suspects and page not in known.cleared:
                is_other = True
                if not found.is_equal[key] and known.trust is not _Trust.UNSOUND:
                    known.trust = _Trust.UNSOUND
                    self._raise(known, Alarm.LEAVE)
            elif not found.is_equal[key]:
                known.suspects.add(page)
                known.dropped.add(page)
            elif page not in known.dropped:
                known.suspects.discard(page)
                known.cleared.add(page)
        if known.trust is not _Trust.DOUBTED:
            return
        known.agreed.add(found.recheck.number)
        known.witnesses.update(found.recheck.keys[-1:] if is_other else ())
        if len(known.witnesses) >= WITNESSES or len(known.agreed) >= HEARINGS:
            known.trust, known.agreed, known.owed = _Trust.SOUND, set(), _AFTER_A_DOUBT
            self._shelves.store.lift_doubt(known.shelf.namespace, known.doubted_at)
            logger.warning(
                "Namespace %s gives hits again, because no other prompt differs. The prefix that "
                "failed its recheck stays dropped",
                known.shelf.namespace,
            )

    def _raise(self, known: _Standing, alarm: Alarm, suspects: Sequence[str] = ()) -> None:
        self._alarm = min(self._alarm, alarm)
        known.doubted_at = self._shelves.store.doubt(known.shelf.namespace, suspects)


def _spread(items: Sequence[Any]) -> list[Any]:
    """A few at even steps, with the first and the last."""
    count = min(len(items), _SPREAD_PAGES)
    return [items[step * (len(items) - 1) // max(count - 1, 1)] for step in range(count)]
