"""Sends the host's new pages to the remote, and tells it which pages are in use.

The queue holds page ids, and only what is being sent is pinned. So a slow remote never takes room
from the RAM tier, and pages queued during an outage are sent after it if they are still in RAM. A
page is of no use without those before it. So the queue gives up the ends of prefixes, and whatever
follows a page that was dropped is dropped too.

The remote evicts what it takes to be unused, and sees nothing of the hits in RAM, on SSD or on the
GPU. So a hit or a new page refreshes all the pages before it, unless that was done lately. What the
remote turns out to have lost is sent again.
"""

from __future__ import annotations

import contextlib
import enum
import itertools
import math
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from ucm.logger import init_logger
from ucm.store import _core
from ucm.store.options import StoreOptions
from ucm.store.pages import Shelf
from ucm.store.remote.backends.base import RemoteError, Written
from ucm.store.remote.hosts import Reporter
from ucm.store.remote.link import Link, stretch_of
from ucm.store.remote.names import Stretch
from ucm.store.remote.objects import Objects
from ucm.store.remote.packs import Cuts
from ucm.store.remote.seal import TAG_BYTES
from ucm.workers import Workers

logger = init_logger(__name__)

MAX_QUEUED_PAGES = 1 << 16
_MAX_MARKS = 2 * MAX_QUEUED_PAGES
_MAX_UNCONFIRMED = 1 << 14
_MAX_WAITING_REFRESHES = 256
_BATCH_OBJECTS = 128
_QUESTION_OBJECTS = 1024
_WALK_PAGES = 4096
_POLL_S = 0.05
_LINGER_S = 0.5  # for which a pack that is not full waits for more of its prefix
# They add up to more than the 30 s for which Mooncake reserves a key for a writer that has died.
_POSTPONEMENTS_S = (0.1, 0.5, 2.0, 5.0, 10.0, 15.0, 30.0)
# A page is refreshed again after this time, which shrinks while the remote loses pages sooner, and
# also whenever this host has added 1/32 of what the remote holds.
_LEAST_INTERVAL_S, _FIRST_INTERVAL_S, _MOST_INTERVAL_S = 5.0, 60.0, 600.0
_REFRESHES_PER_FILL = 32
_REFRESHES_PER_TTL = 16


class _State(enum.Enum):
    QUEUED = enum.auto()
    SENT = enum.auto()
    DROPPED = enum.auto()


class _Mark(NamedTuple):
    state: _State = _State.SENT
    refreshed_at: float = 0.0  # the page, and all those before it
    asked_at: float = 0.0  # when it was computed or seen in the remote, or 0 if that is unknown


@dataclass(eq=False)
class Run:
    """Consecutive pages that wait to be sent."""

    shelf: Shelf
    tenant: int
    parent: str | None
    ids: list[str]
    grown_at: float = field(default_factory=time.monotonic)
    due_at: float = 0.0
    setbacks: int = 0
    is_new: bool = False  # The remote is known to lack its first page.


class Uploader:
    """Only the host's keeper has one. Its calls return at once, but for `withdrawing`."""

    def __init__(self, link: Link, options: StoreOptions, reporter: Reporter) -> None:
        self.capacity_bytes = min(options.remote_size, options.host_size)  # until the remote says
        self.is_hurried = False
        self._link = link
        self._reporter = reporter
        self._supervisor = link.supervisor
        self._most_interval_s = (options.ttl_s or math.inf) / _REFRESHES_PER_TTL
        self._interval_s = _FIRST_INTERVAL_S
        self._doubted_at = self._adjusted_at = self._dropped_at = 0.0
        self._added_bytes = self._outages = 0
        self._marks: OrderedDict[str, _Mark] = OrderedDict()
        self._queue: deque[Run] = deque()
        self._ends: dict[str, Run] = {}  # the queued runs, by their last pages
        self._queued_pages = self._tasks = 0
        self._unconfirmed: deque[tuple[Stretch, int]] = deque(maxlen=_MAX_UNCONFIRMED)
        self._closed = False
        self._changed = threading.Condition()
        self._refresher = Workers("ucm-remote-refresh", 1)
        self._writers = Workers("ucm-remote-upload", link.writers)
        for _ in range(link.writers):
            self._writers.run(self._work)

    @property
    def is_sending(self) -> bool:
        with self._changed:
            return bool(self._queue or self._tasks)

    @property
    def has_unconfirmed(self) -> bool:
        return bool(self._unconfirmed)

    def stored(self, run: Run, asked_at: float) -> None:
        with self._changed:
            self.used(run.shelf, run.tenant, [run.parent] if run.parent else [])
            parent = self._marks.get(run.parent or "", _Mark(refreshed_at=_core.now()))
            mark = _Mark(_State.QUEUED, parent.refreshed_at, asked_at)
            for is_new, some in _stretches(run, [self._is_new(page, mark) for page in run.ids]):
                if is_new:
                    self._set(some.ids, mark)
                    self._enqueue(some)

    def used(self, shelf: Shelf, tenant: int, ids: Sequence[str]) -> None:
        """`ids` are a window's pages, or the last page of a chain, which stands for all."""
        health = self._supervisor.health
        with self._changed:
            if not health.is_on or self._refresher.backlog >= _MAX_WAITING_REFRESHES:
                return
            now, is_full = (
                _core.now(),
                self._added_bytes * _REFRESHES_PER_FILL >= self.capacity_bytes,
            )
            if is_full or health.outages != self._outages:
                self._outages, self._added_bytes, self._doubted_at = health.outages, 0, now
            since = max(now - min(self._interval_s, self._most_interval_s), self._doubted_at)
            if stale := self._claim_stale(ids, since):
                self._tasks += 1
                self._refresher.run(partial(self._refresh, Run(shelf, tenant, None, stale), since))

    @contextlib.contextmanager
    def withdrawing(self) -> Iterator[None]:
        """Around the learning of new deletions. Takes back what was sent in spite of them."""
        with self._changed:
            sent = list(self._unconfirmed)
        yield
        for stretch, birth in sent:
            if birth <= self._link.journal.cleared_until(*stretch.owner):
                self._supervisor.call(Objects.delete, stretch)
        with self._changed:
            for each in sent:
                if self._unconfirmed and self._unconfirmed[0] is each:
                    self._unconfirmed.popleft()

    def close(self, deadline: float) -> list[tuple[Run, float]]:
        """Returns what is still queued, and when it was asked for."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._writers.close(deadline)
        self._refresher.close(deadline)
        with self._changed:
            return [(run, min(self._asked_at(run.ids))) for run in self._queue]

    # The queue and the marks, under the lock

    def _is_new(self, page: str, new: _Mark) -> bool:
        """Several ranks may tell of one page."""
        mark = self._marks.get(page)
        if mark and mark.state is _State.QUEUED:
            self._marks[page] = mark._replace(asked_at=max(mark.asked_at, new.asked_at))
            return False
        return not mark or mark.state is _State.DROPPED or mark.asked_at != new.asked_at

    def _set(self, ids: Sequence[str], mark: _Mark) -> None:
        for page in ids:
            self._marks[page] = mark
            self._marks.move_to_end(page)
        while len(self._marks) > _MAX_MARKS:
            self._marks.popitem(last=False)

    def _change(self, ids: Sequence[str], state: _State, refreshed_at: float | None = None) -> None:
        for mark, some in itertools.groupby(ids, lambda page: self._marks.get(page, _Mark())):
            self._set(list(some), _Mark(state, refreshed_at or mark.refreshed_at, mark.asked_at))

    def _asked_at(self, ids: Sequence[str]) -> list[float]:
        return [mark.asked_at if (mark := self._marks.get(page)) else 0.0 for page in ids]

    def _claim_stale(self, ids: Sequence[str], since: float) -> list[str]:
        marks = ((page, self._marks.get(page, _Mark())) for page in ids)
        stale = [p for p, m in marks if m.refreshed_at <= since and m.state is not _State.QUEUED]
        self._change(stale, _State.SENT, _core.now())
        return stale

    def _enqueue(self, run: Run, is_first: bool = False) -> None:
        self._queued_pages += len(run.ids)
        earlier = self._ends.get(run.parent or "")
        if earlier and earlier.tenant == run.tenant and not is_first:
            del self._ends[earlier.ids[-1]]
            earlier.ids += run.ids
            earlier.grown_at, run = run.grown_at, earlier
        else:
            self._queue.insert(0 if is_first else len(self._queue), run)
        self._ends[run.ids[-1]] = run
        if self._is_orphan(run):
            self._drop(self._cut(run, 0, len(run.ids)))
        while (excess := self._queued_pages - MAX_QUEUED_PAGES) > 0:
            oldest = self._queue[0]  # it is the likeliest to have left RAM
            self._drop(self._cut(oldest, max(len(oldest.ids) - excess, 0), len(oldest.ids)))
        self._changed.notify_all()

    def _cut(self, run: Run, start: int, end: int) -> list[str]:
        """Takes pages from either end of a queued run."""
        self._ends.pop(run.ids[-1], None)
        taken = run.ids[start:end]
        del run.ids[start:end]
        self._queued_pages -= len(taken)
        if run.ids:
            self._ends[run.ids[-1]] = run
        else:
            self._queue.remove(run)
        return taken

    def _drop(self, ids: Sequence[str]) -> None:
        self._dropped_at = _core.now()
        self._change(ids, _State.DROPPED, self._dropped_at)
        self._link.count("dropped_writes", len(ids))

    def _is_orphan(self, run: Run) -> bool:
        return self._marks.get(run.parent or "", _Mark()).state is _State.DROPPED

    def _take(self) -> Run | None:
        """The head of the oldest run that is due."""
        now, number = time.monotonic(), 0
        while number < len(self._queue):
            run = self._queue[number]
            if self._is_orphan(run):
                self._drop(self._cut(run, 0, len(run.ids)))
                continue
            pages, may_grow = self._batch_pages(run)
            lingers = may_grow and not self.is_hurried and now < run.grown_at + _LINGER_S
            if now >= run.due_at and not lingers:
                pages = len(run.ids) if self._needs_asking(run) else pages
                batch = replace(run, ids=self._cut(run, 0, pages))
                run.parent = batch.ids[-1] if run.shelf.format.chained else None
                return batch
            number += 1
        return None

    def _needs_asking(self, run: Run) -> bool:
        """New packs must begin where those in the remote end, or no reader would find them."""
        return bool(self._link.url.object_bytes) and run.shelf.format.chained and not run.is_new

    def _batch_pages(self, run: Run) -> tuple[int, bool]:
        """How many pages to send together, and whether later ones could join them."""
        link, fmt = self._link, run.shelf.format
        pages = max(link.write_bytes // ((fmt.stored_bytes + TAG_BYTES) * fmt.parts), 1)
        if not link.url.object_bytes:
            return min(pages, max(_BATCH_OBJECTS // fmt.parts, 1)), False
        cuts = Cuts(link.seal, link.url.object_bytes, stretch_of(run.shelf, (), run.tenant))
        pages = min(pages, cuts.most_pages)
        pages = next(cuts.starts(run.ids, 0, pages), pages)
        return pages, len(run.ids) < pages

    # The threads

    def _work(self) -> None:
        while True:
            with self._changed:
                while not self._closed:
                    if batch := self._supervisor.wait_connected(0.0) and self._take():
                        break
                    self._changed.wait(_POLL_S if self._queue else None)
                else:
                    return
                self._tasks += 1
            try:
                sent, written = (self._ask if self._needs_asking(batch) else self._send)(batch)
            except Exception as error:
                if not isinstance(error, RemoteError) and not self._closed:
                    logger.exception("An upload to the remote tier failed")
                # It gets few further attempts, in case it is what makes the remote fail.
                batch.setbacks += len(_POSTPONEMENTS_S) // 2 * bool(batch.setbacks)
                sent, written = 0, Written(postponed=1)
            with self._changed:
                self._tasks -= 1
                self._settle(batch, sent, written)

    def _ask(self, run: Run) -> tuple[int, Written]:
        """Returns how many leading pages the remote has already."""
        stretch = stretch_of(run.shelf, run.ids[:_WALK_PAGES], run.tenant)
        before = run.shelf.ancestor_ids(run.ids[0], _WALK_PAGES)
        found = self._supervisor.call(Objects.holds, stretch, before)
        run.is_new = False in found
        return [*found, False].index(False), Written()

    def _send(self, batch: Run) -> tuple[int, Written]:
        """Deals with as many leading pages as can go together."""
        link, owner = self._link, stretch_of(batch.shelf, (), batch.tenant).owner
        with self._changed:
            times = self._asked_at(batch.ids)
        if not all(times) and self._reporter.has_applied_all():
            assumed = link.journal.assumed_asked_at(*owner)
            times = [at or assumed for at in times]
        births = {at: link.journal.birth(*owner, at) for at in set(times)}
        is_barred, alike = next(itertools.groupby(times, lambda at: births[at] is None))
        times = list(alike)
        if is_barred:
            return len(times), Written()
        with batch.shelf.pin_ids(batch.ids[: len(times)]) as pins:
            held = len(list(itertools.takewhile(bool, pins.offsets[:, 0] >= 0)))
            if not held and not batch.shelf.format.chained:  # It is no reason to drop the others.
                link.count("dropped_writes", 1)
                return 1, Written()
            if not held:
                return 0, Written(refused=1)
            stretch = stretch_of(batch.shelf, batch.ids[:held], batch.tenant)
            birth, offsets = births[min(times)] or 0, pins.offsets[:held].ravel().tolist()
            try:
                cleared_until = link.journal.cleared_until(*owner)
                return self._supervisor.call(Objects.write, stretch, offsets, birth, cleared_until)
            finally:  # a call that fails may have stored it too
                with self._changed:
                    self._unconfirmed.append((stretch, birth))

    def _settle(self, batch: Run, sent: int, written: Written) -> None:
        fmt = batch.shelf.format
        self._link.count("written_bytes", written.stored * fmt.part_bytes)
        self._added_bytes += written.stored * fmt.part_bytes
        if written.reason:
            logger.warning_limit(
                "The remote tier refuses new pages, and is still read: %s", written.reason
            )
        if written.refused:
            return self._drop(batch.ids)
        if written.postponed:
            if batch.setbacks >= len(_POSTPONEMENTS_S):
                return self._drop(batch.ids)
            batch.due_at = time.monotonic() + _POSTPONEMENTS_S[batch.setbacks]
            batch.setbacks += 1
            return self._enqueue(batch, is_first=True)
        self._change(batch.ids[:sent], _State.SENT)
        if rest := batch.ids[sent:]:
            parent = batch.ids[sent - 1] if sent and fmt.chained else batch.parent
            self._enqueue(replace(batch, parent=parent, ids=rest), is_first=True)

    def _refresh(self, run: Run, since: float) -> None:
        try:
            self._supervisor.wait_connected(None)
            before = self._add_ancestors(run, since) if run.shelf.format.chained else []
            parts = 1 if self._link.url.object_bytes else len(run.shelf.parts)
            step, there, asked_at = max(_QUESTION_OBJECTS // parts, 1), list[bool](), _core.now()
            for at in range(0, len(run.ids), step):
                stretch = stretch_of(run.shelf, run.ids[at : at + step], run.tenant)
                there += self._supervisor.call(Objects.touch, stretch, before)
                before = list(stretch.ids) if self._link.url.object_bytes else []
            with self._changed:
                self._note_refreshed(run, there, asked_at)
        except RemoteError:
            pass  # after an outage, every page is due again
        finally:
            with self._changed:
                self._tasks -= 1

    def _add_ancestors(self, run: Run, since: float) -> list[str]:
        """Puts the stale pages before the run into it. Returns some of those before them."""
        while earlier := run.shelf.ancestor_ids(run.ids[0], _WALK_PAGES):
            with self._changed:
                stale = list(itertools.takewhile(partial(self._claims, since), reversed(earlier)))
            run.ids[:0] = reversed(stale)
            if before := earlier[: len(earlier) - len(stale)]:
                run.parent = before[-1]
                return before if self._link.url.object_bytes else []
        return []

    def _claims(self, since: float, page: str) -> bool:
        return bool(self._claim_stale([page], since))

    def _note_refreshed(self, run: Run, there: Sequence[bool], asked_at: float) -> None:
        is_loss = False
        for is_there, some in reversed(list(_stretches(run, there))):
            if is_there:
                self._set(some.ids, _Mark(_State.SENT, asked_at, asked_at))
            else:
                is_loss |= any(self._asked_at(some.ids))
                self._change(some.ids, _State.QUEUED)
                self._enqueue(replace(some, is_new=True), is_first=True)
        is_loss &= asked_at > self._dropped_at + _MOST_INTERVAL_S  # or it may never have had them
        if asked_at >= self._adjusted_at + (_LEAST_INTERVAL_S if is_loss else self._interval_s):
            wanted_s = self._interval_s * (0.5 if is_loss else 2)
            self._interval_s = min(max(wanted_s, _LEAST_INTERVAL_S), _MOST_INTERVAL_S)
            self._adjusted_at = asked_at


def _stretches(run: Run, flags: Sequence[bool]) -> Iterator[tuple[bool, Run]]:
    """Splits the run wherever the flags of its pages change."""
    at = 0
    for flag, alike in itertools.groupby(flags):
        parent = run.ids[at - 1] if at and run.shelf.format.chained else run.parent
        yield flag, Run(run.shelf, run.tenant, parent, run.ids[at : (at := at + len(list(alike)))])
