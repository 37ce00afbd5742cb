"""Sends pages to the remote in the background.

The queue holds page ids, and only the batches being sent are pinned. So a slow remote never takes
room from the RAM tier, and pages queued during an outage are sent after it if they are still in
RAM. The ledger has a copy of the queue, which another process takes over if this one ends.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from ucm.logger import init_logger
from ucm.store import _core
from ucm.store.options import PageFormat
from ucm.store.pages import Shelf, ShelfOwner
from ucm.store.remote.backends.base import RemoteError, Written
from ucm.store.remote.clearings import Clearings
from ucm.store.remote.ledger import Mark
from ucm.store.remote.names import Owner
from ucm.store.remote.supervisor import LONG_CALL_S
from ucm.store.remote.traffic import Traffic, batch_pages

logger = init_logger(__name__)

MAX_QUEUED_PAGES = 1 << 16
_BATCH_OBJECTS = 128
_POLL_S = 0.05
# They add up to more than the 30 s for which Mooncake reserves a key for a writer that has died.
_POSTPONEMENTS_S = (0.1, 0.5, 2.0, 5.0, 10.0, 15.0, 30.0)
_NOTE_INTERVAL_S = 1.0
_METERED_NOTE_INTERVAL_S = 10.0
_RANK_SKEW_S = 1.0


class Upload(NamedTuple):
    shelf: Shelf
    ids: Sequence[str]
    owner: Owner
    born_at: float  # a clearing after this `now()` forbids it
    queued_at: float = 0.0
    may_be_there: bool = False
    is_taken: bool = False  # this rank sends whole pages, and need not agree with others on that
    row: int = 0  # in the ledger
    has_failed: bool = False
    postponements: int = 0

    def dumps(self) -> str:
        shelf = self.shelf
        place = [
            shelf.namespace,
            dataclasses.astuple(shelf.format),
            shelf.parts[0],
            shelf.parts[-1],
        ]
        return json.dumps([*place, self.ids, self.owner, self.born_at])

    @classmethod
    def loads(cls, store: ShelfOwner, row: int, text: str) -> Upload:
        namespace, fmt, first, last, ids, owner, born_at = json.loads(text)
        shelf = Shelf(store, namespace, PageFormat(*fmt), range(first, last + 1))
        return cls(shelf, ids, Owner(*owner), born_at, _core.now(), may_be_there=True, row=row)

    def names(self) -> list[str]:
        return self.owner.names(self.ids, self.shelf.parts)


class Uploader:
    def __init__(self, traffic: Traffic, batch_bytes: int) -> None:
        self.clearings = Clearings()
        self._traffic = traffic
        self._ledger = traffic.ledger
        self._supervisor = traffic.supervisor
        self._is_metered = traffic.url.is_metered
        self._batch_bytes = batch_bytes
        self._queue: deque[Upload] = deque()
        self._postponed: list[tuple[float, Upload]] = []
        self._unsent_pages = 0  # queued, postponed or on the wire
        self._unconfirmed: list[Upload] = []  # sent, perhaps after a clearing that is not known yet
        self._note_due = 0.0
        self._confirming = threading.Lock()
        self._closed = False
        self._changed = threading.Condition()
        self._threads = [
            threading.Thread(target=self._work, name="ucm-remote-upload", daemon=True)
            for _ in range(traffic.url.writers)
        ]
        for thread in self._threads:
            thread.start()

    def offer(self, upload: Upload) -> None:
        """Splits it into batches, which are sent in order."""
        step = batch_pages(self._carrier(upload.shelf), self._batch_bytes, _BATCH_OBJECTS)
        spans = (upload.ids[at : at + step] for at in range(0, len(upload.ids), step))
        batches = [upload._replace(ids=ids) for ids in spans]
        self._enqueue(
            [each._replace(row=self._ledger.add_unsent(each.dumps())) for each in batches]
        )

    def adopt(self, store: ShelfOwner) -> None:
        """Queues what the processes that have ended left unsent."""
        self._enqueue([Upload.loads(store, *left) for left in self._ledger.adopt_unsent()])

    def read_clearings(self) -> None:
        """Learns of new clearings, and takes back what was sent in spite of them."""
        with self._confirming:
            with self._changed:
                sent = list(self._unconfirmed)
                interval_s = _METERED_NOTE_INTERVAL_S if self._is_metered else _NOTE_INTERVAL_S
                self._note_due = time.monotonic() + interval_s
            self.clearings.learn(note := self._traffic.call("load_note"))
            if self.clearings and not note:  # the remote has restarted empty
                with contextlib.suppress(RemoteError):  # this host may only be allowed to read
                    self._supervisor.call_at_leisure("save_note", self.clearings.note())
            if names := [name for each in sent if self._is_cleared(each) for name in each.names()]:
                self._supervisor.call("delete", names, timeout_s=LONG_CALL_S)
            self._ledger.remove_unsent([each.row for each in sent])
            with self._changed:
                del self._unconfirmed[: len(sent)]
                self._changed.notify_all()

    def flush(self, timeout_s: float) -> bool:
        """Does not wait for a remote that is off."""
        deadline = time.monotonic() + timeout_s
        with self._changed:
            while self._unsent_pages or self._unconfirmed:
                if not self._supervisor.health.is_on or time.monotonic() >= deadline:
                    break
                if not self._unsent_pages and not self._confirming.locked():
                    self._note_due = 0.0
                    self._changed.notify_all()
                self._changed.wait(min(_POLL_S, deadline - time.monotonic()))
            return not self._unsent_pages

    def close(self, deadline: float) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0.0))

    def _enqueue(self, batches: Sequence[Upload]) -> None:
        """When the queue is full the oldest go: they are the likeliest to have left RAM."""
        dropped = []
        with self._changed:
            self._queue.extend(batches)
            self._unsent_pages += sum(len(batch.ids) for batch in batches)
            while self._unsent_pages > MAX_QUEUED_PAGES and self._queue:
                dropped.append(self._queue.popleft())
                self._unsent_pages -= len(dropped[-1].ids)
            self._changed.notify_all()
        self._traffic.count("dropped_writes", sum(len(batch.ids) for batch in dropped))
        self._ledger.remove_unsent([batch.row for batch in dropped])

    def _work(self) -> None:
        while True:
            with self._changed:
                while not (self._closed or self._has_work()):
                    is_idle = not (self._unsent_pages or self._unconfirmed)
                    self._changed.wait(None if is_idle else _POLL_S)
                if self._closed:
                    return
                batch = None if self._is_note_due() else self._queue.popleft()
                if batch is None:
                    self._note_due = math.inf  # this thread reads it
            if batch:
                self._attempt(batch)
            else:
                try:
                    self.read_clearings()
                except RemoteError:
                    self._note_due = 0.0

    def _has_work(self) -> bool:
        now = time.monotonic()
        self._queue.extendleft(batch for at, batch in reversed(self._postponed) if at <= now)
        self._postponed = [(at, batch) for at, batch in self._postponed if at > now]
        is_due = self._queue or (self._unconfirmed and self._is_note_due())
        return bool(is_due) and self._supervisor.wait_connected(0.0)

    def _is_note_due(self) -> bool:
        return time.monotonic() >= self._note_due

    def _is_cleared(self, batch: Upload) -> bool:
        return batch.born_at <= self.clearings.cleared_at(batch.owner)

    def _carrier(self, shelf: Shelf) -> Shelf:
        return shelf.whole if self._is_metered else shelf

    def _attempt(self, batch: Upload) -> None:
        pages, pause_s = len(batch.ids), None
        try:
            if self._is_metered and not batch.is_taken:
                batch = self._take(batch)
            if self._send(batch).postponed:
                pause_s = (*_POSTPONEMENTS_S, math.inf)[batch.postponements]
                batch = batch._replace(postponements=batch.postponements + 1)
        except Exception as error:
            if not isinstance(error, RemoteError) and not self._closed:
                logger.exception("An upload to the remote tier failed")
            # A batch is sent again only once, in case it is what makes the remote fail.
            pause_s = math.inf if batch.has_failed else 0.0
            batch = batch._replace(has_failed=True)
        if pause_s == math.inf:
            self._traffic.count("dropped_writes", len(batch.ids))
        with self._changed:
            self._unsent_pages -= pages
            if pause_s is None or pause_s == math.inf:
                self._unconfirmed.append(batch)
            else:
                self._unsent_pages += len(batch.ids)
                again = batch._replace(may_be_there=True)
                self._postponed.append((time.monotonic() + pause_s, again))
            self._changed.notify_all()

    def _take(self, batch: Upload) -> Upload:
        """The pages that are whole and that no other rank sends. The last to commit finds all."""
        with batch.shelf.pin_ids(batch.ids) as own, batch.shelf.whole.pin_ids(batch.ids) as whole:
            self._traffic.count("dropped_writes", int((own.offsets[:, 0] < 0).sum()))
            ready = [page for page, at in zip(batch.ids, whole.offsets, strict=True) if at[0] >= 0]
        since = max(batch.queued_at - _RANK_SKEW_S, self.clearings.cleared_at(batch.owner))
        if not batch.may_be_there:
            ready = self._ledger.claim(ready, Mark.TAKEN, since)
        return batch._replace(shelf=batch.shelf.whole, ids=ready, is_taken=True)

    def _send(self, batch: Upload) -> Written:
        written, names = Written(), batch.names()
        if not names or self._is_cleared(batch):
            return written
        shelf, size = batch.shelf, batch.shelf.format.stored_bytes
        if suspects := self._traffic.take_suspects(names):
            self._traffic.call("delete", suspects)
        wanted = [True] * len(names)
        if batch.may_be_there or not self._is_metered:
            wanted = self._supervisor.call("prepare", names, size, timeout_s=LONG_CALL_S)
        if not any(wanted):
            return written
        with shelf.pin_ids(batch.ids) as pins:
            offsets = pins.offsets.reshape(-1).tolist()
            held = [i for i, offset in enumerate(offsets) if wanted[i] and offset >= 0]
            if held:
                place = [names[i] for i in held], [offsets[i] for i in held]
                written = self._traffic.call("write", *place, size)
        unsent = sum(wanted) - len(held) + written.refused
        self._traffic.count("written_bytes", written.stored * shelf.format.part_bytes)
        self._traffic.count("dropped_writes", -(-unsent // len(shelf.parts)))
        if written.refused:
            logger.warning_limit(
                "The remote tier refuses new pages, and is still read: %s", written.reason
            )
        return written
