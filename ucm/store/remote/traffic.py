"""What reads and uploads share: the agent, the ledger, batch sizes, counters and suspects."""

from __future__ import annotations

import itertools
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from ucm.store.labels import Label
from ucm.store.namespaces import tag_of
from ucm.store.pages import Shelf
from ucm.store.remote.backends.base import RemoteUrl
from ucm.store.remote.ledger import Ledger
from ucm.store.remote.names import Owner
from ucm.store.remote.supervisor import LONG_CALL_S, AgentSupervisor

_MAX_SUSPECTS = 1 << 16


class Traffic:
    def __init__(
        self, supervisor: AgentSupervisor, ledger: Ledger, url: RemoteUrl, host_bytes: int
    ) -> None:
        self.supervisor = supervisor
        self.ledger = ledger
        self.url = url
        # Large enough to hide a round trip, small enough that a deadline abandons little.
        self.batch_bytes = min(url.batch_bytes, host_bytes // 16)
        self._counters: Counter[str] = Counter()
        self._suspects: dict[str, None] = {}
        self._lock = threading.Lock()

    def call(self, method: str, *arguments: object) -> Any:
        """A metered remote is given so much at once that only its backend can tell a stall."""
        timeout_s = LONG_CALL_S if self.url.is_metered else None
        return self.supervisor.call(method, *arguments, timeout_s=timeout_s)

    def count(self, name: str, amount: int) -> None:
        with self._lock:
            self._counters[name] += amount

    def counted(self, name: str) -> int:
        return self._counters[name]

    def suspect(self, names: Iterable[str]) -> None:
        """Marks objects that lie behind a spoiled one and were therefore not read.

        Their pages are about to be recomputed. Replacing them then, and not skipping them as
        present, heals a damaged prefix in one request.
        """
        with self._lock:
            self._suspects.update(dict.fromkeys(names))
            excess = max(len(self._suspects) - _MAX_SUSPECTS, 0)
            for name in list(itertools.islice(self._suspects, excess)):
                del self._suspects[name]

    def take_suspects(self, names: Sequence[str]) -> list[str]:
        with self._lock:
            found = [name for name in dict.fromkeys(names) if name in self._suspects]
            for name in found:
                del self._suspects[name]
        return found


def batch_pages(shelf: Shelf, batch_bytes: int, batch_objects: int) -> int:
    objects = min(batch_bytes // shelf.format.part_bytes, batch_objects)
    return max(objects // len(shelf.parts), 1)


def owner_of(shelf: Shelf, label: Label) -> Owner:
    return Owner(tag_of(shelf.namespace), label.tenant)
