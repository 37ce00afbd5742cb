"""Brings the prefix of a `kv.fetch` hint into RAM. No request waits for such an *errand*.

Errands run one at a time, on a thread, because an idle engine takes no steps. Each reads a slice at
a time, so that the reads of requests get their turn in between.

What an errand has brought is not pinned. But it is charged to the host's pin budget until a request
has used it or a minute has passed, and errands fill that budget only up to the share of kept pages.
So hints alone, from however many servers, replace at most that share of the RAM tier in a minute.
"""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ucm.cache.context import Context
from ucm.cache.tickets import Prefix, Ticket
from ucm.store import Charge, Label, Need, Outcome, Query, now
from ucm.store.tiers import reason_of
from ucm.telemetry.faults import contained

UNUSED_S = 60.0
_MOST_WAITING = 16
_MOST_SHARE = 0.25  # of the RAM tier, so that half of the budget is always left to requests
_SLICE_BYTES = 256 << 20
_SLICE_TIMEOUT_S = 30.0
_POLL_S = 0.01


class _Errand(NamedTuple):
    rid: str
    label: Label
    names: Sequence[int]
    needs: Sequence[Need]


class Errands:
    def __init__(self, context: Context) -> None:
        self._directory = context.directory
        self._shelves, self._store, self._events = context.shelves, context.store, context.events
        self._share = min(context.settings.keep_share, _MOST_SHARE)
        self._waiting: queue.SimpleQueue[_Errand | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._is_stopping = False
        self._unused: dict[Any, tuple[Charge, float]] = {}  # by the key of the last page

    def submit(self, ticket: Ticket, names: Sequence[int], windows: Mapping[str, int]) -> None:
        if not self._directory:  # Only the rank that announces pages knows them, and reads for all.
            self._events.hinted("fetch", ticket.rid, 0, "unknown")
        elif self._waiting.qsize() >= _MOST_WAITING:
            self._events.hinted("fetch", ticket.rid, 0, "busy")
        elif needs := self._shelves.needs(Prefix((), windows)):
            whole = [need._replace(shelf=need.shelf.whole) for need in needs]
            label = replace(ticket.wishes.label, keep_s=0.0)
            self._waiting.put(_Errand(ticket.rid, label, names, whole))
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name="ucm-errands", daemon=True)
                self._thread.start()

    def note_use(self, keys: Sequence[Any]) -> None:
        if self._unused:
            self._discharge(self._unused.copy().keys() & keys)

    def stop(self) -> None:
        """Ends the errands so far. The next one starts another thread."""
        if self._thread is not None:
            self._is_stopping = True
            self._waiting.put(None)
            self._thread.join()
            self._thread, self._is_stopping, self._waiting = None, False, queue.SimpleQueue()
            self._discharge(list(self._unused))

    def _work(self) -> None:
        while not self._is_stopping:
            errand = None
            with contextlib.suppress(queue.Empty):
                errand = self._waiting.get(timeout=1.0 if self._unused else None)
            self._discharge(key for key, (_, end) in self._unused.copy().items() if end <= now())
            if errand is not None:
                self._run(errand)

    def _discharge(self, keys: Iterable[Any]) -> None:
        for key in keys:
            if unused := self._unused.pop(key, None):
                unused[0].release()

    @contained("a fetch hint", None)
    def _run(self, errand: _Errand) -> None:
        keys, budget = self._directory.keys(errand.names), self._store.pin_budget
        if any(need.shelf.has_strangers(keys, errand.label) for need in errand.needs):
            keys = []
        query, page_bytes = Query(keys, errand.needs, errand.label), self._shelves.page_bytes
        reach = self._store.plan(query)
        room_bytes = self._share * 2 * budget.limit_bytes - budget.used_bytes
        pages = min(reach.remote, int(room_bytes // page_bytes))
        staged, outcome = reach.ram, Outcome.WHOLE
        if not reach.is_in_ram and pages >= max(reach.ram, 1):
            charge = budget.charge(pages * page_bytes, force=True)
            staged, outcome = self._read(query, reach.ram, pages)
            # Pages take room even if they cannot hit for want of a window.
            if charge and (end := self._store.plan(query).ram) > reach.ram:
                charge.size_bytes = (end - reach.ram) * page_bytes
                self._unused[keys[(staged or end) - 1]] = charge, now() + UNUSED_S
        reason = reason_of(outcome)
        if not reason and staged < len(errand.names):
            reason = "busy" if pages <= staged < reach.remote else "unknown"
        self._events.hinted("fetch", errand.rid, staged, reason)

    def _read(self, query: Query, first: int, end: int) -> tuple[int, Outcome]:
        """A window or a state exists at few points, so only the last read asks for one."""
        step = max(_SLICE_BYTES // self._shelves.page_bytes, 1)
        in_full = query.with_needs([need for need in query.needs if need.window is None])
        for upto in range(first + step, end, step):
            if (staged := self._stage(in_full, upto)[0]) < upto:
                end = staged
                break
        return self._stage(query, end)

    def _stage(self, query: Query, upto: int) -> tuple[int, Outcome]:
        with self._store.fetch(query, upto, _SLICE_TIMEOUT_S) as staging:
            while not staging.done():
                staging.wait(_POLL_S)
                if self._is_stopping:
                    staging.stop()
            return staging.staged_pages, staging.outcome
