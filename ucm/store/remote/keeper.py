"""What is done once for a host: uploading, learning of deletions, measuring and sweeping.

Every process has a `Keeper`, and tells it what it stores and hits. Only the elected one works.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

from ucm.logger import init_logger
from ucm.store import _core
from ucm.store.options import PageFormat, StoreOptions
from ucm.store.pages import Shelf, ShelfOwner
from ucm.store.remote.admin import Visit
from ucm.store.remote.backends.base import Backend, RemoteError
from ucm.store.remote.hosts import Reporter
from ucm.store.remote.link import Link
from ucm.store.remote.names import Owner, Owners
from ucm.store.remote.records import WrongSecretError
from ucm.store.remote.spool import Spool
from ucm.store.remote.uploader import Run, Uploader

logger = init_logger(__name__)

# Pages arrive just as their request's first token is sent, which should have the CPU first.
_POLL_S = 0.05
_HURRIED_POLL_S = 0.002
_IDLE_POLL_S = 0.25
_SYNC_INTERVAL_S = 2.0
_SURVEY_INTERVAL_S = 30.0
_SWEEPS_PER_TTL = 8
_MAX_SWEEP_INTERVAL_S = 3600.0
_REST_PER_SWEEP = 10
_HURRY = b"hurry"
_ID_BYTES = 36  # in a line


class Keeper:
    def __init__(
        self, store: ShelfOwner, link: Link, spool: Spool, reporter: Reporter, options: StoreOptions
    ) -> None:
        self.uploader: Uploader | None = None  # once this process has been elected
        self._store = store
        self._link = link
        self._spool = spool
        self._reporter = reporter
        self._options = options
        self._supervisor = link.supervisor
        self._closed = threading.Event()
        self._woken = threading.Event()
        self._sync_now = threading.Event()
        self._threads: list[threading.Thread] = []
        self._rested_at = 0.0  # the next sweep waits until then
        self._start(self._work)
        self.every(_SYNC_INTERVAL_S, self._sync, self._sync_now)
        erase = Visit(self._supervisor.at_leisure, link.seal).erase
        self.every(_SYNC_INTERVAL_S, partial(link.deletions.erase_owed, erase))
        self.every(_SURVEY_INTERVAL_S, self._survey)
        if ttl_s := options.ttl_s:
            self.every(min(max(ttl_s / _SWEEPS_PER_TTL, 1.0), _MAX_SWEEP_INTERVAL_S), self._sweep)

    def every(
        self, interval_s: float, task: Callable[[], None], now: threading.Event | None = None
    ) -> None:
        """Runs `task` on a thread of its own while the tier is on, and also when `now` is set."""
        self._start(partial(self._repeat, interval_s, task, now or threading.Event()))

    def tell(self, run: Run, asked_at: float | None) -> None:
        """Of pages that were stored, or with None that were hit. Waits while the spool is full."""
        for line in self._lines(run, asked_at):
            while not self._spool.put(line) and not self._closed.wait(_HURRIED_POLL_S):
                self._woken.set()

    def flush(self, deadline: float) -> bool:
        """Waits until the host has nothing left to send, but not for a remote that is off."""
        spool, is_told = self._spool, False
        while True:
            if spool.is_empty and not spool.is_busy:
                return True
            is_told = is_told or spool.put(_HURRY)
            self._woken.set()
            is_off = not self._supervisor.health.is_on and is_told and spool.is_empty
            time.sleep(_HURRIED_POLL_S)
            if is_off or time.monotonic() >= deadline:
                return spool.is_empty and not spool.is_busy

    def close(self, deadline: float) -> None:
        """Leaves what is unsent to the next keeper, as far as the spool has room."""
        self._closed.set()
        self._woken.set()
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0.0))
        unsent = self.uploader.close(deadline) if self.uploader else []
        with contextlib.suppress(OSError):
            all(self._spool.put(line) for each in unsent for line in self._lines(*each))

    def _lines(self, run: Run, asked_at: float | None) -> list[bytes]:
        shelf, step = run.shelf, max(self._spool.limit_bytes // 4 // _ID_BYTES, 1)
        about = [shelf.namespace, dataclasses.astuple(shelf.format), run.tenant, asked_at]
        parents: Sequence[str | None] = [run.parent, *run.ids]
        return [
            json.dumps([*about, parents[at], run.ids[at : at + step]]).encode()
            for at in range(0, len(run.ids), step)
        ]

    def _start(self, work: Callable[[], None]) -> None:
        self._threads.append(threading.Thread(target=work, name="ucm-remote-keep", daemon=True))
        self._threads[-1].start()

    def _work(self) -> None:
        while not self._spool.elect():
            if self._pause(_IDLE_POLL_S):
                return
        self.uploader = uploader = Uploader(self._link, self._options, self._reporter)
        while not self._pause(_HURRIED_POLL_S if self._hurries(uploader) else _POLL_S):
            for line in self._spool.take():
                try:
                    self._heed(uploader, line)
                except Exception as error:  # Its writer may have been killed in the middle of it.
                    logger.warning_limit("Pages were not queued for the remote tier: %r", error)
            if uploader.is_sending:
                continue
            if not uploader.has_unconfirmed:
                uploader.is_hurried = False
                self._spool.rest()
            elif uploader.is_hurried:
                self._sync_now.set()

    def _hurries(self, uploader: Uploader) -> bool:
        return uploader.is_hurried and self._supervisor.health.is_on

    def _pause(self, timeout_s: float) -> bool:
        """Returns whether the keeper has been closed."""
        if not self._closed.is_set():
            self._woken.wait(timeout_s)
            self._woken.clear()
        return self._closed.is_set()

    def _heed(self, uploader: Uploader, line: bytes) -> None:
        if line == _HURRY:
            uploader.is_hurried = True
            return
        namespace, fields, tenant, asked_at, parent, ids = json.loads(line)
        fmt = PageFormat(*fields)
        shelf = Shelf(
            self._store, namespace, fmt, range(fmt.first_part, fmt.first_part + fmt.parts)
        )
        if asked_at is None:
            uploader.used(shelf, tenant, ids)
        else:
            uploader.stored(Run(shelf, tenant, parent if fmt.chained else None, ids), asked_at)

    def _repeat(self, interval_s: float, task: Callable[[], None], now: threading.Event) -> None:
        due_at = 0.0
        while not self._closed.is_set():
            is_due = now.is_set() or not due_at - interval_s <= _core.now() < due_at
            now.clear()
            if is_due and self.uploader and self._supervisor.wait_connected(0.0):
                due_at = _core.now() + interval_s
                try:
                    task()
                except WrongSecretError as error:
                    self._supervisor.reconnect(error)
                except RemoteError as error:
                    if self._supervisor.health.is_on:
                        logger.warning_limit("The remote tier's upkeep failed: %s", error)
                    self._closed.wait(_IDLE_POLL_S)
                except Exception:
                    if not self._closed.is_set():
                        logger.exception("The remote tier's upkeep failed")
            (now if self.uploader else self._closed).wait(_IDLE_POLL_S)

    def _sync(self) -> None:
        if self.uploader:
            with self._reporter.reporting(self._link.records), self.uploader.withdrawing():
                self._link.deletions.sync(self._link.records)

    def _survey(self) -> None:
        self._link.records.join_fleet()
        usage = self._supervisor.at_leisure(Backend.usage)
        self._spool.usage = usage.used_bytes or 0, usage.capacity_bytes or 0
        if self.uploader and usage.capacity_bytes:
            self.uploader.capacity_bytes = usage.capacity_bytes

    def _sweep(self) -> None:
        """Lists the whole remote, and erases what has expired."""
        if (started := time.monotonic()) < self._rested_at:
            return
        self._link.records.join_fleet()
        everyone, ttl_s, cursor = Owners([Owner()]), self._options.ttl_s or math.inf, None
        while not self._closed.is_set():
            cursor = self._supervisor.at_leisure(Backend.erase, everyone, ttl_s, cursor).cursor
            if cursor is None:
                break
        if (took_s := time.monotonic() - started) > 1:
            self._rested_at = started + took_s * _REST_PER_SWEEP
