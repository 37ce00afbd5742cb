"""Merges a host's journal of deletions with the remote's, in both directions.

The remote has a record for each shard, and one with the digests of all shards. Hosts that write at
once may overwrite each other. Whoever then finds its entries missing writes them again.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable

from ucm.store.journal import NAME, SHARDS, Entries, Journal, Owners, now_us
from ucm.store.remote.backends.base import RemoteError
from ucm.store.remote.records import Records


class Exchange:
    """Reads the shards that differ from `ours`. `theirs` is then the remote's whole journal."""

    def __init__(self, records: Records, ours: Entries) -> None:
        self._records = records
        self._digests = remote_digests(records)
        self.is_needless = self._digests == ours.digests
        self.theirs = ours
        if not self.is_needless:
            self.theirs = Entries().merged(*(self._shard(n, ours) for n in range(SHARDS)))

    def _shard(self, number: int, ours: Entries) -> Entries:
        if self._digests[number] == ours.digests[number]:
            return Entries.of_shard(ours.shard(number))
        return Entries.of_shard(self._records.load(f"{NAME}-{number}") or b"")

    def push(self, merged: Entries) -> None:
        for number, digest in enumerate(merged.digests):
            if not digest == self.theirs.digests[number] == self._digests[number]:
                self._records.save(f"{NAME}-{number}", merged.shard(number))
        if merged.digests != self._digests:
            self._records.save(NAME, " ".join(merged.digests).encode())


def remote_digests(records: Records) -> list[str]:
    found = (records.load(NAME) or b"").decode().split()
    return found if len(found) == SHARDS else Entries().digests


def share(records: Records, entries: Entries) -> Entries:
    """For a command. Returns these entries and the remote's, all of which the remote now has."""
    exchange = Exchange(records, entries)
    exchange.push(merged := entries.merged(exchange.theirs))
    return merged


class Deletions:
    """A server's side. Every process learns when it connects, and only the keeper writes."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._owed = Entries()  # the remote lacked them, so it may have their objects too
        self._lock = threading.Lock()

    def learn(self, records: Records) -> Exchange:
        exchange = Exchange(records, ours := self._journal.entries)
        if not exchange.is_needless:
            news = exchange.theirs.missing_from(ours)
            self._journal.merge(exchange.theirs, news.remote_only.applied_at(now_us()))
        return exchange

    def sync(self, records: Records) -> None:
        if (exchange := self.learn(records)).is_needless:
            return
        with contextlib.suppress(RemoteError):  # this host may only be allowed to read
            exchange.push(ours := self._journal.entries)
            with self._lock:
                self._owed = self._owed.merged(ours.missing_from(exchange.theirs))

    def erase_owed(self, erase: Callable[[Owners], object]) -> None:
        """After a remote has rolled back, or was down during a clear. Its objects miss anyway.

        An entry without a tenant may be months old or another fleet's, and would empty the remote.
        """
        owed = self._owed
        if owners := [owner for owner in owed.owners() if owner[1] is not None]:
            erase(owners)
        with self._lock:
            self._owed = self._owed.missing_from(owed)
