"""Remembers which pages each `cpu.retain` hint has kept, so that a `cpu.release` can let them go.

The keeping itself is `keep_s`, and lives in the store. A lease that is forgotten here, or in a
restart, only runs to its end.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ucm.store import Label, now

MOST_LEASES, MOST_PAGES = 1 << 15, 1 << 18
_SKEW_S = (
    2.0  # Each rank dates a request by its own clock, and a page has the latest of their ends.
)


@dataclass(slots=True)
class _Lease:
    ends_at: float = 0.0
    keys: set[Any] = field(default_factory=set)


class Leases:
    """A name means another lease for each tenant."""

    def __init__(self) -> None:
        self._leases: OrderedDict[tuple[int, str], _Lease] = OrderedDict()  # by their last retain
        self._holders: Counter[Any] = Counter()  # Leases share pages, such as a system prompt's.
        self._pages = 0

    def retain(self, name: str, label: Label, keys: Sequence[Any]) -> None:
        if not keys:
            return
        lease = self._leases.setdefault((label.tenant, name), _Lease())
        self._leases.move_to_end((label.tenant, name))
        lease.ends_at = max(lease.ends_at, label.asked_at + label.keep_s)
        added = set(keys) - lease.keys
        lease.keys |= added
        self._holders.update(added)
        self._pages += len(added)
        self._forget_old()

    def release(self, name: str, label: Label) -> tuple[list[Any], Label]:
        """The pages that no other lease holds, and a label with the time that this one gave."""
        if (lease := self._leases.pop((label.tenant, name), None)) is None:
            return [], label
        return self._let_go(lease), replace(label, keep_s=_SKEW_S, asked_at=lease.ends_at)

    def _forget_old(self) -> None:
        """Of those that have ended, only two at a time, since the scheduler waits."""
        for forgotten in range(len(self._leases)):
            has_ended = next(iter(self._leases.values())).ends_at <= now()
            is_full = self._pages > MOST_PAGES or len(self._leases) > MOST_LEASES
            if not (is_full or (has_ended and forgotten < 2)):
                return
            self._let_go(self._leases.popitem(last=False)[1])

    def _let_go(self, lease: _Lease) -> list[Any]:
        self._pages -= len(lease.keys)
        self._holders.subtract(lease.keys)
        free = [key for key in lease.keys if not self._holders[key]]
        for key in free:
            del self._holders[key]
        return free
