"""Keeps hits pinned in RAM until they are loaded, and limits what waiting requests may pin."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ucm.cache.context import Shelves
from ucm.cache.tickets import Prefix, Ticket
from ucm.store import Charge, Hit, TierCounts

# A replica may hold this many times the room that it leaves. One with a deep queue would otherwise
# take back whatever it frees, and the others on the host could never read ahead.
_HELD_TO_LEFT = 8


class Budget:
    """This replica's part of the half of the RAM tier that the host's waiting requests may pin.

    Without a limit, deep queues would pin the whole tier, so that later requests lose their hits
    and offloads find no room. The store counts it for all processes, in the shared index.
    """

    def __init__(self, shelves: Shelves, replica_id: int) -> None:
        self._shared = shelves.store.pin_budget
        self._shared.group = replica_id
        self._page_bytes = shelves.page_bytes
        self._charges: dict[Ticket, Charge] = {}
        self._held_bytes = 0

    def hold(self, ticket: Ticket, pages: int, force: bool = False) -> bool:
        """Sets what the request holds. False, and nothing changes, if there is no room for more."""
        size_bytes, old = pages * self._page_bytes, self._charges.get(ticket)
        more_bytes = size_bytes - (old.size_bytes if old else 0)
        force = force or more_bytes <= 0
        charge = self._shared.charge(max(more_bytes, 0), force)
        if charge is None:
            return False
        if not force and self._held_bytes and self._held_bytes > _HELD_TO_LEFT * self._left_bytes():
            charge.release()
            return False
        if old is not None:
            charge.size_bytes = size_bytes
            self.release(ticket)
        self._charges[ticket] = charge
        self._held_bytes += size_bytes
        return True

    def release(self, ticket: Ticket) -> None:
        if (charge := self._charges.pop(ticket, None)) is not None:
            self._held_bytes -= charge.size_bytes
            charge.release()

    def _left_bytes(self) -> int:
        return max(self._shared.limit_bytes - self._shared.used_bytes, 0)


@dataclass(slots=True)
class Claim:
    """A hit that the engine has decided to load. Its holder must `release` it, or pass it on."""

    rid: str
    prefix: Prefix
    tiers: TierCounts
    stage_ms: float
    saved_ms: float
    hit: Hit | None = None
    first_page: int = 0  # the page of `hit` at which `prefix` begins

    def for_workers(self) -> Claim:
        """A copy without the pins, which can be pickled. Keep this one until they have loaded."""
        return replace(self, hit=None, first_page=0)

    def release(self) -> None:
        hit, self.hit = self.hit, None
        if hit is not None:
            hit.release()


class Pins:
    """The hit of each request that has been looked up, and has not claimed it.

    An engine does not say when it decides against loading a hit. But it loads only the one that it
    has just looked up, in the same step. So the next lookup or step releases that hit, and no
    number of lookups can leak one. Only a promise stays longer, and it counts against the budget:
    the stages of a pipeline agree on a hit before they admit its request, and none can go back.
    """

    def __init__(self, shelves: Shelves, budget: Budget) -> None:
        self._shelves = shelves
        self._budget = budget
        self._hits: dict[Ticket, tuple[Hit, Prefix]] = {}
        self._latest: Ticket | None = None  # the one whose hit is no promise

    def lookup(self, ticket: Ticket, prefix: Prefix) -> Hit | None:
        """Pins the longest hit in RAM. None while caching is suspended."""
        needs = self._shelves.needs(prefix)
        hit = self._shelves.store.lookup(prefix.keys, needs) if needs else None
        # The old pins are released last, or pages that both lookups find could be evicted between.
        self.release_latest()
        self.release(ticket)
        if hit is not None:
            self._hits[ticket], self._latest = (hit, prefix), ticket
        return hit

    def promise_latest(self) -> None:
        ticket, self._latest = self._latest, None
        if ticket is not None:
            self._budget.hold(ticket, self._hits[ticket][0].pages, force=True)

    def find(self, ticket: Ticket, prefix: Prefix) -> tuple[Hit, int] | None:
        """The request's hit and the page at which `prefix` begins in it, if it has all of that."""
        if ticket not in self._hits or not prefix.keys:
            return None
        (hit, pinned), keys = self._hits[ticket], prefix.keys
        if keys[0] not in pinned.keys:
            return None
        # The device may have gained the first of these pages since they were pinned.
        first = pinned.keys.index(keys[0])
        end = first + len(keys)
        # A window is pinned only where the longest hit ends.
        fits = end == hit.pages or (end < hit.pages and not self._shelves.has_windows)
        # Keys are chained hashes, so two runs with equal ends are equal.
        return (hit, first) if fits and pinned.keys[end - 1] == keys[-1] else None

    def take(self, ticket: Ticket) -> Hit | None:
        """Forgets the request's hit, which the caller must then release."""
        hit, _ = self._hits.pop(ticket, (None, None))
        if ticket is self._latest:
            self._latest = None
        elif hit is not None:
            self._budget.release(ticket)
        return hit

    def release(self, ticket: Ticket) -> None:
        if (hit := self.take(ticket)) is not None:
            hit.release()

    def release_latest(self) -> None:
        if self._latest is not None:
            self.release(self._latest)

    def release_all(self) -> None:
        for ticket in list(self._hits):
            self.release(ticket)
