"""The remote tier of one store."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from ucm.logger import init_logger
from ucm.store import _core
from ucm.store.fetch import Query
from ucm.store.folders import PAGES, Folder
from ucm.store.journal import Journal
from ucm.store.labels import Label
from ucm.store.options import PageFormat, StoreOptions
from ucm.store.pages import Key, Shelf, ShelfOwner
from ucm.store.remote.hosts import Reporter
from ucm.store.remote.keeper import Keeper
from ucm.store.remote.link import Link
from ucm.store.remote.reader import RemoteTransfer
from ucm.store.remote.spool import Spool
from ucm.store.remote.uploader import Run
from ucm.store.tiers import Tier, TierStats
from ucm.workers import Workers

logger = init_logger(__name__)

_MAX_WAITING_QUESTIONS = 4096
_MAX_WAITING_NEWS = 1024
_STOP_TIMEOUT_S = 2.0
_RUN_IN_RAM = re.compile(bytes([Tier.HOST]) + b"+")


class RamTier(NamedTuple):
    """The RAM tier, whose pages the agent process maps."""

    store: ShelfOwner
    folder: Folder
    table: _core.Table
    size: int
    is_tmpfs: bool
    journal: Journal
    reporter: Reporter


class RemoteTier:
    """Connects in the background, so a remote that is down does not fail the start.

    Raises StoreError for a bad URL, a missing client package or a missing secret.
    """

    def __init__(self, ram: RamTier, options: StoreOptions, formats: Sequence[PageFormat]) -> None:
        self.link = link = Link(
            options, ram.journal, ram.size, max(fmt.slot_bytes for fmt in formats)
        )
        self.url, self.title = link.url, str(link.url)
        self._store = ram.store
        # Processes share a keeper only if any of them would do its work in the same way.
        alike = repr([options.remote_url, options.remote_size, options.ttl_s, link.buffer_bytes])
        self._spool = Spool(ram.folder, link.seal.digest(alike, 8).hex(), ram.size)
        # Kept open for later agents: by then the path may name another file, or none.
        self._ram_fd = ram.folder.open(PAGES, os.O_RDWR)
        link.connect(self._ram_fd, ram.is_tmpfs, ram.table.share_ownership)
        self.supervisor, self.records = link.supervisor, link.records
        self.keeper = Keeper(ram.store, link, self._spool, ram.reporter, options)
        # Questions have threads of their own, so that a miss never queues behind data.
        self._askers = Workers("ucm-remote-ask", link.url.readers + 2)
        self._readers = Workers("ucm-remote-read", link.url.readers)
        self._teller = Workers("ucm-remote-tell", 1)

    @property
    def healthy(self) -> bool:
        """Also True until the first attempt to connect has ended."""
        return self.supervisor.health.is_on

    def read(self, query: Query, upto: int, deadline: float) -> RemoteTransfer | None:
        is_carried = all(self.link.carries(need.shelf) for need in query.needs)
        if not (self.healthy and is_carried) or self._askers.backlog >= _MAX_WAITING_QUESTIONS:
            return None
        transfer = RemoteTransfer(self.link, self._readers, query, deadline)
        self._askers.run(partial(transfer.start, self._store.local, upto))
        return transfer

    def write(self, shelf: Shelf, keys: Sequence[Key], parent: Key | None, label: Label) -> None:
        """The rank that commits a page's last part is the one that finds it whole."""
        whole, asked_at = shelf.whole, label.asked_at or _core.now()

        def tell(keys: Sequence[Key], parent: Key | None) -> None:
            [before] = [None] if parent is None else whole.ids([parent])
            self.keeper.tell(Run(whole, label.tenant, before, whole.ids(keys)), asked_at)

        for run in _RUN_IN_RAM.finditer(whole.locate(keys).tobytes()):
            some, before = (
                keys[slice(*run.span())],
                keys[run.start() - 1] if run.start() else parent,
            )
            if not self._soon(shelf, partial(tell, some, before)):
                self.link.count("dropped_writes", len(some))

    def note_use(self, shelf: Shelf, pins: _core.Pins, span: slice, label: Label) -> None:
        """Refreshes the pages in `span`, which a request has hit."""
        pages = pins.pages

        def tell() -> None:
            ids = pages.ids()[span]
            ids = ids[-1:] if shelf.format.chained else ids
            self.keeper.tell(Run(shelf, label.tenant, None, ids), None)

        if span.stop > span.start:
            self._soon(shelf, tell)

    def flush(self, timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        with contextlib.suppress(OSError):  # a TimeoutError is one too
            self._teller.submit(lambda: None).result(max(timeout_s, 0.1))
            return self.keeper.flush(deadline)
        return False

    def stats(self) -> TierStats:
        """Use and capacity are the whole remote's, up to a minute old, and 0 where unknown.

        The host's keeper counts the uploads of all its processes.
        """
        counted, (used_bytes, capacity_bytes) = self.link.counted, self._spool.usage
        return TierStats(
            capacity_bytes=capacity_bytes,
            used_bytes=used_bytes,
            healthy=self.healthy,
            errors=counted("errors") + self.supervisor.health.outages,
            dropped_writes=counted("dropped_writes"),
            read_bytes=counted("read_bytes"),
            written_bytes=counted("written_bytes"),
        )

    def close(self, timeout_s: float) -> None:
        timeout_s = min(timeout_s, _STOP_TIMEOUT_S)
        deadline = time.monotonic() + timeout_s
        self.supervisor.close(timeout_s)
        for part in (self.keeper, self._teller, self._askers, self._readers):
            part.close(deadline)
        self._spool.close()
        os.close(self._ram_fd)

    def _soon(self, shelf: Shelf, tell: Callable[[], None]) -> bool:
        def told() -> None:
            try:
                tell()
            except OSError as error:
                logger.warning_limit("Pages cannot be queued for the remote tier: %s", error)

        has_room = self.link.carries(shelf) and self._teller.backlog < _MAX_WAITING_NEWS
        if has_room:
            self._teller.run(told)
        return has_room
