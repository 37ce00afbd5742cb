"""Connects a staging to `Payoff`: it queues the staging's reads there, and reports their speed."""

from __future__ import annotations

import time

from ucm.cache.payoff import GRACE_S, Payoff
from ucm.cache.shelves import Query
from ucm.store import Reach, Staging, Tier


def locate(query: Query, device_tokens: int, has_remote: bool) -> Reach:
    """Finds the pages' tiers without I/O, assuming that the remote has all that this host lacks."""
    need = min(query.needs, key=lambda need: need.window is not None)
    tiers, total = need.shelf.locate(query.keys).tobytes(), len(query.keys)
    ram = total - len(tiers.lstrip(bytes([Tier.HOST])))
    local = len(tiers.partition(bytes([Tier.ABSENT]))[0])
    return Reach(device_tokens, ram, local, total if has_remote else local, total)


class Reading:
    """`staging` reads the first `pages` of the query. `name` is unique among running readings."""

    def __init__(
        self,
        payoff: Payoff,
        name: str,
        staging: Staging,
        query: Query,
        device_tokens: int,
        pages: int,
    ) -> None:
        self.staging = staging
        ram, local = staging.ram_pages, staging.local_pages
        self.reach = Reach(device_tokens, ram, local, pages, len(query.keys))
        self._payoff = payoff
        self._name = name
        self._keys = query.keys
        self._started_at = time.monotonic()
        self._awaits_answer = True
        self._note_answer()
        if local > ram:
            read = payoff.queued_read(self.reach, self._keys[ram], local - ram, self._started_at)
            payoff.disk.queue(name, read)

    def done(self) -> bool:
        """Once it has returned True, or `stop` has been called, call neither again."""
        if self.staging.done():
            self._end(is_late=self.staging.reason == "timeout")
            return True
        if self._awaits_answer:
            self._note_answer()
        return False

    def stop(self, is_late: bool) -> None:
        self.staging.stop()
        self._end(is_late)

    def release(self) -> None:
        self._payoff.disk.drop(self._name)
        self._payoff.remote.drop(self._name)
        self.staging.release()

    def _note_answer(self) -> None:
        """Queues the remote's read once it has said what it has.

        A miss is answered quickly. So a remote that stays silent is assumed to have every page.
        """
        remote, found = self._payoff.remote, self.staging.found_pages
        if found is None:
            waited_s = time.monotonic() - self._started_at
            if self._name in remote.reads or waited_s < 4 * remote.answer_s + GRACE_S:
                return
        else:
            self._awaits_answer = False
            self.reach = self.reach._replace(remote=found)
        local, pages = self.reach.local, self.reach.remote - self.reach.local
        if pages > 0:
            started_at = self._started_at + remote.answer_s
            read = self._payoff.queued_read(self.reach, self._keys[local], pages, started_at)
            remote.queue(self._name, read)
        else:
            remote.drop(self._name)

    def _end(self, is_late: bool) -> None:
        disk, remote = self._payoff.disk, self._payoff.remote
        queued = {disk: disk.drop(self._name), remote: remote.drop(self._name)}
        for read in self.staging.reads:
            tier = disk if read.tier is Tier.DISK else remote
            if tier is remote:
                if read.answered_at or is_late:
                    tier.answered((read.answered_at or read.ended_at) - read.started_at)
                if not read.pages and (self.staging.found_pages or 0) <= self.reach.local:
                    continue  # The remote had no page or never answered, so there is no rate.
            if (ours := queued[tier]) is None or not ours.is_shared:
                tier.delivered(read.pages, read.started_at, read.ended_at, is_late)
