"""Goes on measuring a tier that was too slow to use, so that it is used again when it recovers."""

from __future__ import annotations

import time

from ucm.cache.payoff import PROBE_INTERVAL_S, Payoff
from ucm.cache.readings import Reading
from ucm.cache.shelves import Query
from ucm.store import Reach, Store

_NAME = "\0probe"
_TIMEOUT_S = 5.0


class Probe:
    """Reads a few of the pages that a request is recomputing. Nobody waits for them."""

    def __init__(self, store: Store, payoff: Payoff) -> None:
        self._store = store
        self._payoff = payoff
        self._reading: Reading | None = None
        self._next_at = 0.0

    def offer(self, query: Query, reach: Reach, staged_pages: int) -> None:
        self.poll()
        tier = self._payoff.disk if reach.local > staged_pages else self._payoff.remote
        if self._reading is not None or tier.reads or time.monotonic() < self._next_at:
            return
        # A window is stored in few places, so a short prefix would find none.
        needs = [need for need in query.needs if need.window is None]
        keys = query.keys[: staged_pages + self._payoff.probe_pages(tier)] if needs else query.keys
        staging = self._store.stage(keys, needs or query.needs, _TIMEOUT_S, label=query.label)
        self._reading = Reading(self._payoff, _NAME, staging, query, reach.start, len(keys))

    def poll(self) -> None:
        if self._reading is not None and self._reading.done():
            staging = self._reading.staging
            if staging.wanted_pages > staging.ram_pages:
                ended_at = max((read.ended_at for read in staging.reads), default=time.monotonic())
                self._next_at = ended_at + PROBE_INTERVAL_S
            self.release()

    def release(self) -> None:
        reading, self._reading = self._reading, None
        if reading is not None:
            reading.release()
