"""The remote tier of one store."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from ucm.store import _core
from ucm.store.fetch import Query
from ucm.store.folders import PAGES, Folder
from ucm.store.labels import Label
from ucm.store.options import StoreOptions
from ucm.store.pages import Key, Shelf, ShelfOwner
from ucm.store.remote.agent_main import AgentSpec
from ucm.store.remote.backends.base import BackendOptions
from ucm.store.remote.ledger import Ledger
from ucm.store.remote.refresher import Refresher
from ucm.store.remote.supervisor import AgentSupervisor
from ucm.store.remote.traffic import Traffic
from ucm.store.remote.transfer import RemoteTransfer
from ucm.store.remote.upkeep import Upkeep
from ucm.store.remote.uploader import Uploader
from ucm.store.remote.url import parse_url
from ucm.store.tiers import TierStats
from ucm.workers import Workers

_MAX_WAITING_QUESTIONS = 4096
_STOP_TIMEOUT_S = 2.0
_HOST_BYTES_A_MARK = 1 << 20


class RamTier(NamedTuple):
    """The RAM tier, whose pages the agent process maps."""

    store: ShelfOwner
    folder: Folder
    table: _core.Table
    size: int
    chunks: Sequence[tuple[int, int]]
    is_tmpfs: bool


class RemoteTier:
    """Connects in the background, so a remote that is down neither delays nor fails the start.

    Raises StoreError for a bad URL or a missing client package.
    """

    def __init__(self, memory: RamTier, options: StoreOptions) -> None:
        self.url = url = parse_url(options.remote_url or "")
        url.require_client()
        if options.ttl_s:
            url.require_ages()
        self.title = str(url)
        self._store = memory.store
        # Kept open for later agents: by then the path may name another file, or none.
        self._memory_fd = memory.folder.open(PAGES, os.O_RDWR)
        ttl_s, stall_s = options.ttl_s or math.inf, options.stall_timeout_s
        backend = BackendOptions(
            options.remote_size,
            options.io_threads,
            stall_s,
            ttl_s,
            options.remote_size_is_default,
            is_server=True,
        )
        spec = AgentSpec(url, self._memory_fd, memory.size, backend, prefault=memory.is_tmpfs)
        callers = 2 * url.readers + url.writers + 4  # two more askers, the refresher and upkeep
        self.supervisor = AgentSupervisor(
            spec, memory.chunks, callers, options.probe_interval_s, memory.table.share_ownership
        )
        marks = max(memory.size // _HOST_BYTES_A_MARK, 4096)
        self._ledger = Ledger(memory.folder, self.title, marks)
        self._traffic = traffic = Traffic(self.supervisor, self._ledger, url, memory.size)
        # Questions have threads of their own, so that a miss never queues behind data.
        self._askers = Workers("ucm-remote-ask", url.readers + 2)
        self._readers = Workers("ucm-remote-read", url.readers)
        limits = (url.max_write_bytes(options.remote_size), memory.size // 16 // url.writers)
        self._uploader = Uploader(traffic, min(traffic.batch_bytes, *limits))
        self._refresher = Refresher(traffic, self._uploader, options)
        adopt = partial(self._uploader.adopt, memory.store)
        adopt()
        self._upkeep = Upkeep(traffic, options.ttl_s, adopt)

    @property
    def healthy(self) -> bool:
        """Also True until the first attempt to connect has ended."""
        return self.supervisor.health.is_on

    def read(self, query: Query, upto: int, deadline: float) -> RemoteTransfer | None:
        if not self.healthy or self._askers.backlog >= _MAX_WAITING_QUESTIONS:
            return None
        transfer = RemoteTransfer(self._traffic, self._readers, query, deadline)
        self._askers.run(partial(transfer.plan, self._store.local, upto))
        return transfer

    def write(self, shelf: Shelf, keys: Sequence[Key], label: Label) -> None:
        """Of these pages, only the parts that the remote lacks are sent, if still in RAM."""
        self._refresher.stored(shelf, keys, label)

    def note_use(self, shelf: Shelf, pins: _core.Pins, span: slice, label: Label) -> None:
        """Refreshes the pinned pages in `span`, which a request has hit."""
        origins = pins.origins()
        used = bytearray(len(origins))
        used[span] = origins[span]
        self._refresher.used(shelf, pins.pages, bytes(used), label)

    def flush(self, timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        is_queued = self._refresher.flush(timeout_s)
        return self._uploader.flush(max(deadline - time.monotonic(), 0.0)) and is_queued

    def stats(self) -> TierStats:
        """Use and capacity are the whole remote's, up to a minute old, and 0 where unknown."""
        counted, usage = self._traffic.counted, self.supervisor.usage
        return TierStats(
            capacity_bytes=usage.capacity_bytes or 0,
            used_bytes=usage.used_bytes or 0,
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
        for part in (self._upkeep, self._refresher, self._uploader, self._askers, self._readers):
            part.close(deadline)
        self._ledger.close()
        os.close(self._memory_fd)
