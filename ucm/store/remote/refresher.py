"""Turns what happens on this host into work for the remote: uploads, and signs of use.

The remote evicts what it takes to be unused, and it sees nothing of the hits in RAM, on SSD or on
the GPU. So each hit refreshes its pages there, and each new page refreshes all the pages before it,
which a prompt that was served from the GPU must have used. What the remote has lost is sent again.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

from ucm.store import _core
from ucm.store.labels import Label
from ucm.store.options import StoreOptions
from ucm.store.pages import Key, Shelf
from ucm.store.remote.backends.base import RemoteError
from ucm.store.remote.ledger import Mark
from ucm.store.remote.names import Owner
from ucm.store.remote.supervisor import LONG_CALL_S
from ucm.store.remote.traffic import Traffic, owner_of
from ucm.store.remote.uploader import Upload, Uploader
from ucm.store.tiers import Tier
from ucm.workers import Workers

# Pages arrive just as their request's first token is sent, which should have the CPU first.
_LINGER_S = 0.02
# A page is refreshed at most once in this time, or once for each 1/32 of the remote that is added.
_INTERVAL_S = 5.0
_METERED_INTERVAL_S = 60.0
_REFRESHES_PER_FILL = 32
_QUESTION_OBJECTS = 1024
_MAX_WAITING = 1024
_RUN_GAP_S = 1.0


class Refresher:
    """Its calls return at once. One thread keeps the ledger, and another waits for the remote."""

    def __init__(self, traffic: Traffic, uploader: Uploader, options: StoreOptions) -> None:
        self._traffic = traffic
        self._ledger = traffic.ledger
        self._uploader = uploader
        # Where the remote's capacity is unknown, it is taken to be no smaller than RAM.
        self._default_bytes = min(options.remote_size, options.host_size)
        if traffic.url.is_metered:
            self._default_bytes = options.remote_size
        interval_s = _METERED_INTERVAL_S if traffic.url.is_metered else _INTERVAL_S
        self._interval_s = min(interval_s, (options.ttl_s or math.inf) / 8)
        self._added_bytes = self._outages = 0
        self._doubted_at = 0.0  # the remote may have lost what it had before then
        self._walked_at: dict[str, float] = {}  # by the last page of each run that just arrived
        self._unfinished = 0
        self._changed = threading.Condition()
        self._intake = Workers("ucm-remote-intake", 1)
        self._touching = Workers("ucm-remote-touch", 1)

    def stored(self, shelf: Shelf, keys: Sequence[Key], label: Label) -> None:
        if keys:
            self._soon(partial(self._on_stored, shelf, list(keys), label, _core.now()))

    def used(self, shelf: Shelf, pages: _core.Pages, origins: bytes, label: Label) -> None:
        """`origins` has the tier in which the hit found each page, and ABSENT for the others."""
        if self._intake.backlog < _MAX_WAITING:
            self._soon(partial(self._on_used, shelf, pages, origins, label))

    def flush(self, timeout_s: float) -> bool:
        """Waits until all that has happened is in the uploader's queue."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._unfinished, timeout_s)

    def close(self, deadline: float) -> None:
        self._intake.close(deadline)
        self._touching.close(deadline)

    def _soon(self, task: Callable[[], None]) -> None:
        due_at = time.monotonic() + _LINGER_S

        def when_due() -> None:
            if (left_s := due_at - time.monotonic()) > 0:
                time.sleep(left_s)
            task()

        self._run(self._intake, when_due)

    def _run(self, workers: Workers, task: Callable[[], None]) -> None:
        def counted() -> None:
            try:
                task()
            finally:
                with self._changed:
                    self._unfinished -= 1
                    self._changed.notify_all()

        with self._changed:
            self._unfinished += 1
        workers.run(counted)

    def _on_stored(self, shelf: Shelf, keys: Sequence[Key], label: Label, now: float) -> None:
        ids, owner, born_at = shelf.ids(keys), owner_of(shelf, label), label.asked_at or now
        if shelf.parts[0] == shelf.format.first_part:  # one rank does this for the host
            self._note_added(len(ids) * shelf.format.slot_bytes)
            self._ledger.stamp(ids, Mark.SEEN)
            self._ledger.stamp(ids, Mark.ALLOWED, at=born_at)
            self._refresh(shelf, self._ancestors_once(shelf, ids), owner, Mark.SEEN)
        self._uploader.offer(Upload(shelf, ids, owner, born_at, now))

    def _on_used(self, shelf: Shelf, pages: _core.Pages, origins: bytes, label: Label) -> None:
        found = [pair for pair in zip(pages.ids(), origins, strict=True) if pair[1]]
        if not found:
            return
        fetched = [page for page, origin in found if origin == Tier.REMOTE]
        self._ledger.stamp(fetched, Mark.SEEN, Mark.HIT)
        self._ledger.stamp(fetched, Mark.ALLOWED, at=label.asked_at)
        owner = owner_of(shelf, label)
        self._refresh(shelf, shelf.ancestor_ids(found[0][0]), owner, Mark.SEEN)
        local = [page for page, origin in found if origin != Tier.REMOTE]
        self._refresh(shelf, local, owner, Mark.HIT)

    def _ancestors_once(self, shelf: Shelf, ids: Sequence[str]) -> list[str]:
        """A long prompt arrives in many batches, of which only one a second needs the walk."""
        now = _core.now()
        since = max(now - _RUN_GAP_S, self._doubted_at)
        self._walked_at = {page: at for page, at in self._walked_at.items() if at > since}
        parent = shelf.ancestor_ids(ids[0], 1)
        walked_at = self._walked_at.pop(parent[0], None) if parent else None
        self._walked_at[ids[-1]] = walked_at or now
        return shelf.ancestor_ids(ids[0]) if parent and not walked_at else []

    def _note_added(self, size_bytes: int) -> None:
        self._added_bytes += size_bytes
        capacity_bytes = self._traffic.supervisor.usage.capacity_bytes or self._default_bytes
        if self._added_bytes * _REFRESHES_PER_FILL >= capacity_bytes:
            self._added_bytes, self._doubted_at = 0, _core.now()

    def _refresh(self, shelf: Shelf, ids: Sequence[str], owner: Owner, mark: Mark) -> None:
        health = self._traffic.supervisor.health
        if not ids or not health.is_on or self._touching.backlog >= _MAX_WAITING:
            return
        if health.outages != self._outages:
            self._outages, self._doubted_at = health.outages, _core.now()
        since = max(_core.now() - self._interval_s, self._doubted_at)
        if stale := self._ledger.claim(ids, mark, since):
            self._ledger.stamp(stale if mark is Mark.HIT else [], Mark.SEEN)
            self._run(self._touching, partial(self._touch, shelf.whole, stale, owner))

    def _touch(self, shelf: Shelf, ids: Sequence[str], owner: Owner) -> None:
        supervisor, parts = self._traffic.supervisor, len(shelf.parts)
        step = max(_QUESTION_OBJECTS // parts, 1)
        with contextlib.suppress(RemoteError):
            supervisor.wait_connected(LONG_CALL_S)
            for some in (ids[at : at + step] for at in range(0, len(ids), step)):
                names, asked_at = owner.names(some, shelf.parts), _core.now()
                size = shelf.format.stored_bytes
                there = supervisor.call("touch", names, size, timeout_s=LONG_CALL_S)
                is_kept = {page: all(there[i * parts :][:parts]) for i, page in enumerate(some)}
                self._ledger.stamp([p for p in some if is_kept[p]], Mark.ALLOWED, at=asked_at)
                if lost := [page for page in some if not is_kept[page]]:
                    self._send_again(shelf, lost, owner)

    def _send_again(self, shelf: Shelf, ids: Sequence[str], owner: Owner) -> None:
        """The remote may lack them because they were cleared, and then they must stay away."""
        self._uploader.read_clearings()
        cleared_at = self._uploader.clearings.cleared_at(owner)
        allowed = self._ledger.marked(ids, Mark.ALLOWED, cleared_at) if cleared_at else set(ids)
        ids = [page for page in ids if page in allowed]
        born_at = math.nextafter(cleared_at, math.inf)
        self._uploader.offer(Upload(shelf, ids, owner, born_at, may_be_there=True))
