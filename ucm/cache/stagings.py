"""This rank's reads from the SSD and remote tiers into RAM, for requests that are waiting.

Nothing here is agreed between ranks: each may start, postpone or drop a staging as its own host
requires. It is the engine's integration that makes the ranks wait for each other.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum

from ucm.cache.payoff import Crowd, Payoff
from ucm.cache.probe import Probe
from ucm.cache.readings import Reading, locate
from ucm.cache.shelves import Prefix, Query, Shelves
from ucm.config import Settings
from ucm.store import Outcome, Reach, Tier
from ucm.store import Query as StoreQuery
from ucm.store.labels import NO_LABEL
from ucm.telemetry.events import Events
from ucm.telemetry.faults import contained

# The share of the host tier that waiting requests may pin, over all replicas on the host.
STAGING_SHARE = 0.5
# Staged pages are unpinned after this long, because an engine drops some requests and tells nobody.
TTL_S = 60.0
# Under `auto` a read may go on for as long as its request is queued anyway, up to this.
_LONGEST_READ_S = 600.0
# A read that does not pay still runs if its request is queued anyway, but only this many at once.
_FREE_READS = 2
_POLL_S = 0.001


class Progress(IntEnum):
    """How a request's staging stands. The ranks agree on it by taking the minimum.

    A value below READING means that a rank has given up. The others then stop too, because the
    shortest hit counts. A value above READING means that the staging has ended, and says how.
    """

    GAVE_UP = 0
    TIMEOUT = 1
    READING = 2
    SLOWER = 3
    TIER_ERROR = 4
    EVICTED = 5
    WHOLE = 6

    @property
    def miss(self) -> str:
        """The `miss=` of a hit that ended this way, or "" if staging did not shorten it."""
        return ("slower", "timeout", "slower", "slower", "tier_error", "evicted", "")[self]


_PROGRESS_BY_REASON = {
    "": Progress.WHOLE,
    "slower": Progress.SLOWER,
    "timeout": Progress.TIMEOUT,
    "corrupt": Progress.TIER_ERROR,
    "io_error": Progress.TIER_ERROR,
}


@dataclass(slots=True)
class _Request:
    query: Query
    device_tokens: int
    reading: Reading | None = None
    pinned_pages: int = 0
    hurried_at: float | None = None  # when the scheduler first had room for it
    # Set if reading all its pages would not pay: where they are, and how many are worth reading.
    declined: tuple[Reach, int] | None = None
    progress: Progress = Progress.READING
    expires_at: float | None = None  # set when it has ended


class Stagings:
    """Stages in arrival order while the pins of waiting requests stay within a budget.

    Without the budget a deep queue would pin the whole host tier, so that later requests lose
    their hits and offloads find no room.

    The engine sets `count_requests` to a function that counts its queued and its running requests.
    """

    def __init__(
        self, shelves: Shelves, payoff: Payoff, events: Events, settings: Settings
    ) -> None:
        self.count_requests: Callable[[], tuple[int, int]] = lambda: (0, 0)
        self.is_auto = settings.stage_timeout_ms is None
        self._shelves = shelves
        self._store = shelves.store
        self._payoff = payoff
        self._probe = Probe(shelves.store, payoff)
        self._events = events
        self._settings = settings
        self._budget_pages = int(shelves.host_pages * STAGING_SHARE / events.ranks.replicas_on_host)
        self._requests: dict[str, _Request] = {}
        self._postponed: dict[str, _Request] = {}
        self._running: set[str] = set()
        self._declined_at_step: dict[str, int] = {}
        self._pinned_pages = self._steps = 0
        self._next_sweep_at = 0.0

    @property
    def has_doubts(self) -> bool:
        """Whether a read may be slower than recomputing even on an idle server."""
        return self.is_auto and self._payoff.has_doubts

    @contained("staging", False)
    def covers(self, rid: str) -> bool:
        """Whether staging this request again would gain nothing."""
        reading = self._reading(rid)
        return reading is not None and reading.staging.reason != "no_room"

    @contained("staging", None)
    def begin(self, rid: str, prefix: Prefix) -> None:
        """Start staging in the background. A RAM hit or a miss ends at once and pins nothing."""
        self.release(rid)
        query = self._shelves.query(prefix)
        if query is None:
            return
        request = _Request(query, prefix.device_tokens // self._events.page_size)
        if self.has_doubts:
            self._weigh(request, self._crowd())
        if request.declined or (not self._postponed and self._fits(len(query.keys))):
            self._start(rid, request)
        elif self._may_read(query):
            self._requests[rid] = self._postponed[rid] = request

    @contained("staging", None)
    def pages_that_pay(self, prefix: Prefix) -> int | None:
        """How many pages to read if the whole scheduler waits meanwhile. None means all."""
        if not self.has_doubts or (query := self._shelves.query(prefix)) is None:
            return None
        request = _Request(query, prefix.device_tokens // self._events.page_size)
        self._weigh(request, Crowd())
        return None if request.declined is None else request.declined[1]

    @contained("staging", None)
    def run(self, rid: str, prefix: Prefix, pages: int | None = None) -> None:
        """Stage at most `pages`, and wait for as long as that pays or the deadline allows."""
        self.release(rid)
        if (query := self._shelves.query(prefix)) is None:
            return
        request = _Request(query, prefix.device_tokens // self._events.page_size)
        if pages is not None and pages < (reach := self._locate(request)).remote:
            request.declined = reach, pages
        self._start(rid, request)
        while not self.is_done(rid) and request.reading is not None:
            request.reading.staging.wait(_POLL_S)
            self._judge(rid, request, Crowd())

    @contained("staging", None)
    def give_way(self, rids: Sequence[str], may_wait: bool) -> None:
        """Lets the staging threads have the GIL, which an engine that polls would keep from them.

        If these requests are all the work that it has, it `may_wait` for up to a millisecond.
        """
        queued, running = self.count_requests()
        reading = self._reading(rids[0])
        if may_wait and reading and not running and 0 < queued <= len(rids):
            reading.staging.wait(_POLL_S)
        else:
            time.sleep(0)

    def is_done(self, rid: str) -> bool:
        return self.progress(rid) is not Progress.READING

    @contained("staging", Progress.TIER_ERROR)
    def progress(self, rid: str) -> Progress:
        request = self._requests.get(rid)
        if request is None:
            return Progress.WHOLE
        if rid in self._running and request.reading is not None and request.reading.done():
            self._end(rid, request, request.reading.staging.reason)
        return request.progress

    @contained("staging", None)
    def settle(self, rid: str, agreed: Progress) -> None:
        """Adopts the outcome that the ranks agreed on, and stops this rank's read."""
        request = self._requests.get(rid)
        if request is None:
            self._requests[rid] = request = _Request(Query((), [], NO_LABEL), 0)
            request.expires_at = time.monotonic() + TTL_S
        elif request.progress is Progress.READING:
            self._give_up(rid, request, agreed.miss)
        request.progress = agreed

    @contained("staging", None)
    def hurry(self, rid: str) -> None:
        """The scheduler would admit this request now, so from here on its wait is not free.

        That may end its staging. A postponed one is started, if no other is running.
        """
        request = self._requests.get(rid)
        if request is None or request.progress is not Progress.READING:
            return
        if rid in self._postponed and not self._running:
            self._start(rid, self._postponed.pop(rid))
        if rid in self._requests:
            self._judge(rid, request, self._crowd())

    @contained("staging", 0.0)
    def elapsed_ms(self, rid: str) -> float:
        reading = self._reading(rid)
        return 0.0 if reading is None else reading.staging.elapsed_ms

    def staged_pages(self, rid: str) -> int:
        reading = self._reading(rid)
        return 0 if reading is None else reading.staging.staged_pages

    @contained("staging", None)
    def step(self) -> None:
        self._probe.poll()
        if not self._requests:
            return
        self._steps += 1
        if (now := time.monotonic()) >= self._next_sweep_at:
            self._next_sweep_at = now + 1.0
            for rid, request in list(self._requests.items()):
                if request.expires_at is not None and request.expires_at <= now:
                    self.release(rid)
        while self._postponed:
            rid, request = next(iter(self._postponed.items()))
            if not self._fits(len(request.query.keys)):
                break
            self._start(rid, self._postponed.pop(rid))
        if self._declined_at_step and not self._postponed:
            self._read_for_free()

    @contained("staging", None)
    def release(self, rid: str) -> None:
        request = self._requests.pop(rid, None)
        if request is None:
            return
        self._postponed.pop(rid, None)
        self._declined_at_step.pop(rid, None)
        self._running.discard(rid)
        self._pinned_pages -= request.pinned_pages
        if request.reading is not None:
            request.reading.release()

    def release_all(self) -> None:
        self._probe.release()
        for rid in list(self._requests):
            self.release(rid)

    def _reading(self, rid: str) -> Reading | None:
        request = self._requests.get(rid)
        return None if request is None else request.reading

    def _crowd(self) -> Crowd:
        queued, running = self.count_requests()
        return Crowd(max(queued - len(self._running) - len(self._postponed), 0), running)

    def _timeout_s(self, request: _Request) -> float:
        return self._settings.stage_timeout_s(len(request.query.keys) * self._events.page_size)

    def _fits(self, pages: int) -> bool:
        return not self._pinned_pages or self._pinned_pages + pages <= self._budget_pages

    def _may_read(self, query: Query) -> bool:
        tiers = [need.shelf.locate(query.keys) for need in query.needs]
        if self._store.remote is not None:
            return any((found != Tier.HOST).any() for found in tiers)
        return any((found == Tier.DISK).any() for found in tiers)

    def _locate(self, request: _Request) -> Reach:
        remote = self._store.remote
        return locate(request.query, request.device_tokens, remote is not None and remote.healthy)

    def _weigh(self, request: _Request, crowd: Crowd) -> None:
        reach = self._locate(request)
        pages = self._payoff.pages_to_read(reach, crowd, time.monotonic())
        if pages < reach.remote:
            request.declined = reach, pages

    @contained("staging", None)
    def _start(self, rid: str, request: _Request) -> None:
        self._requests.pop(rid, None)
        query, is_local = request.query, False
        pages = len(query.keys)
        if request.declined:
            reach, pages = request.declined
            is_local = pages < reach.local or not self._payoff.may_ask_remote(reach)
            if not is_local:  # Ask for one more page, to learn whether `miss=` is slower or new.
                pages = reach.total if self._shelves.has_windows else pages + 1
        timeout_s = _LONGEST_READ_S if self.is_auto else self._timeout_s(request)
        if request.hurried_at is not None:
            timeout_s = max(timeout_s - (time.monotonic() - request.hurried_at), 0.0)
        keys = query.keys[:pages] if request.declined else query.keys
        if is_local:
            local = StoreQuery(keys, query.needs, query.label)
            staging = self._store.fetch(local, len(keys), timeout_s, (Tier.DISK,))
        else:
            staging = self._store.stage(keys, query.needs, timeout_s, label=query.label)
        if not request.declined and staging.done() and not staging.elapsed_ms:  # nothing to read
            staging.release()
            return
        request.reading = Reading(self._payoff, rid, staging, query, request.device_tokens, pages)
        request.pinned_pages = pages
        self._requests[rid] = request
        self._running.add(rid)
        self._pinned_pages += pages

    def _judge(self, rid: str, request: _Request, crowd: Crowd) -> None:
        now = time.monotonic()
        if request.hurried_at is None:
            request.hurried_at = now
        waited_s, timeout_s = now - request.hurried_at, self._timeout_s(request)
        reason = ""
        if not self.is_auto:  # A staging that has started keeps its own deadline.
            reason = "timeout" if rid in self._postponed and waited_s >= timeout_s else ""
        elif not self.is_done(rid):
            if request.reading is None:
                pages = len(request.query.keys)
                reach = Reach(request.device_tokens, 0, pages, pages, pages)
            else:
                reach = request.reading.reach
            verdict = self._payoff.verdict(rid, reach, crowd, waited_s, timeout_s, now)
            reason = "" if verdict is Outcome.PENDING else verdict.name.lower()
        if reason:
            self._give_up(rid, request, reason)

    def _give_up(self, rid: str, request: _Request, reason: str) -> None:
        if request.reading is not None:
            request.reading.stop(is_late=reason == "timeout")
            self._end(rid, request, reason, gave_up=True)
            return
        self._postponed.pop(rid, None)
        now = time.monotonic()
        request.progress, request.expires_at = _PROGRESS_BY_REASON[reason], now + TTL_S
        waited_ms = (now - (request.hurried_at or now)) * 1e3
        self._events.staged(rid, len(request.query.keys), 0, reason, waited_ms)

    def _end(self, rid: str, request: _Request, reason: str, gave_up: bool = False) -> None:
        assert request.reading is not None
        staging, reach = request.reading.staging, request.reading.reach
        staged, wanted = staging.staged_pages, staging.wanted_pages
        if staging.found_pages is None:  # The remote has not answered.
            reason = reason or "timeout"
        elif request.declined and reason in ("", "slower"):
            reach, pages = request.declined
            wanted = max(wanted, reach.local)
            has_asked = request.pinned_pages > pages
            reason = "slower" if staged < reach.total and (wanted > pages or not has_asked) else ""
        elif staged >= wanted:
            reason = ""
        self._running.remove(rid)
        self._pinned_pages += staged - request.pinned_pages
        request.pinned_pages, request.expires_at = staged, time.monotonic() + TTL_S
        request.progress = _PROGRESS_BY_REASON.get(reason, Progress.EVICTED)
        if reason == "slower":
            if gave_up or staged <= staging.ram_pages:
                request.progress = Progress.GAVE_UP
            if request.declined:
                self._declined_at_step[rid] = self._steps
            self._probe.offer(request.query, reach, staged)
        shortened = reason if staged < wanted else ""
        self._events.staged(rid, wanted, staged, shortened, staging.elapsed_ms)

    def _read_for_free(self) -> None:
        """Starts a read that did not pay, if its request turns out to wait in the queue anyway."""
        rid, step = next(iter(self._declined_at_step.items()))
        query, device_tokens = self._requests[rid].query, self._requests[rid].device_tokens
        if self._steps < step + 2 or not self._fits(len(query.keys)):
            return
        if sum(not self.is_done(other) for other in list(self._running)) < _FREE_READS:
            self.release(rid)
            self._start(rid, _Request(query, device_tokens))
