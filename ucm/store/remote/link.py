"""One process's way to the remote, which its reads and the host's uploads share."""

from __future__ import annotations

import math
import threading
from collections import Counter
from collections.abc import Callable, Sequence

from ucm.store.journal import Journal
from ucm.store.namespaces import tag_of
from ucm.store.options import ALIGNMENT, StoreOptions
from ucm.store.pages import Shelf
from ucm.store.remote.agent import Call
from ucm.store.remote.agent_main import AgentSpec
from ucm.store.remote.backends.base import BackendOptions
from ucm.store.remote.deletions import Deletions
from ucm.store.remote.names import Owner, Stretch
from ucm.store.remote.packs import MAX_LIST_BYTES
from ucm.store.remote.parts import OVERHEAD_BYTES
from ucm.store.remote.records import Records, WrongSecretError
from ucm.store.remote.seal import Seal
from ucm.store.remote.supervisor import AgentSupervisor
from ucm.store.remote.url import parse_url

_HUGE_PAGE_BYTES = 2 << 20


def backend_options(options: StoreOptions, *, is_server: bool) -> BackendOptions:
    limits = options.remote_size, options.io_threads, options.stall_timeout_s
    ttl_s = options.ttl_s or math.inf
    return BackendOptions(*limits, ttl_s, options.remote_size_is_default, is_server)


def stretch_of(shelf: Shelf, ids: Sequence[str], tenant: int) -> Stretch:
    owner = Owner(tag_of(shelf.namespace), tenant)
    return Stretch(owner, ids, shelf.parts, shelf.format.stored_bytes, shelf.format.chained)


class Link:
    """Raises StoreError for a bad URL, a missing client package or a missing secret."""

    def __init__(
        self, options: StoreOptions, journal: Journal, ram_bytes: int, largest_slot_bytes: int
    ) -> None:
        self.url = url = parse_url(options.remote_url or "")
        url.require_client()
        if options.ttl_s:
            url.require_ages()
        self.seal = Seal(options.secret)
        self.journal, self.deletions = journal, Deletions(journal)
        self._options = options
        self._is_stranger = False
        # Large enough to hide a round trip, small enough that a deadline abandons little.
        self.read_bytes = min(url.batch_bytes, ram_bytes // (4 if url.object_bytes else 16))
        # What is being sent is pinned, and has a sealed copy outside the RAM tier.
        most_bytes = min(url.object_bytes, ram_bytes // 8) or self.read_bytes
        self.write_bytes = min(most_bytes, url.max_write_bytes(options.remote_size))
        self.writers = min(max(ram_bytes // 16 // max(self.write_bytes, 1), 1), url.writers)
        needed_bytes = max(self.read_bytes, self.write_bytes, largest_slot_bytes)
        needed_bytes += MAX_LIST_BYTES + 64 * OVERHEAD_BYTES + needed_bytes // 64
        self.buffer_bytes = needed_bytes + -needed_bytes % _HUGE_PAGE_BYTES
        self._counters: Counter[str] = Counter()
        self._lock = threading.Lock()

    def connect(self, ram_fd: int, prefault: bool, share_ownership: Callable[[], int]) -> None:
        """Returns at once."""
        url, options = self.url, self._options
        buffers = url.readers + self.writers
        backend = backend_options(options, is_server=True)
        spec = AgentSpec(url, backend, self.seal, buffers, self.buffer_bytes, ram_fd, prefault)
        callers = buffers + url.readers + 8  # the askers, and the keeper's threads
        self.supervisor = AgentSupervisor(
            spec, callers, options.probe_interval_s, share_ownership, self._join
        )
        self.records = Records(self.supervisor.at_leisure, self.seal)
        self.supervisor.start()

    def carries(self, shelf: Shelf) -> bool:
        """False only for a format that the store was not opened with."""
        return shelf.format.slot_bytes + MAX_LIST_BYTES + 2 * ALIGNMENT <= self.buffer_bytes

    def count(self, name: str, amount: int) -> None:
        with self._lock:
            self._counters[name] += amount

    def counted(self, name: str) -> int:
        return self._counters[name]

    def _join(self, call: Call) -> None:
        records = Records(call, self.seal)
        try:
            # A stranger keeps probing, and would be the first to find that the remote is empty.
            records.join_fleet(may_claim=not self._is_stranger)
        except WrongSecretError:
            self._is_stranger = True
            raise
        self._is_stranger = False
        self.deletions.learn(records)
