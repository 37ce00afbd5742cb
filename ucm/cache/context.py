"""What both sides of one process's cache share: the store, its shelves, the rates and reports."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ucm.cache.directory import Directory
from ucm.cache.payoff import Payoff
from ucm.cache.tickets import Prefix
from ucm.config import Settings
from ucm.identity import Namespace
from ucm.store import Need, PageFormat, Shelf, Store, Tier
from ucm.store.journal import ANY
from ucm.store.labels import DEFAULT_TENANT
from ucm.store.namespaces import tag_of
from ucm.telemetry.config_line import EngineFacts, log_config
from ucm.telemetry.events import Events
from ucm.telemetry.faults import contained
from ucm.telemetry.monitor import Monitor

# Returns None while caching is suspended, and otherwise one object until the weights change.
CurrentNamespace = Callable[[], Namespace | None]


def unbroken_pages(shelf: Shelf, keys: Sequence[str]) -> int:
    """How many pages come before the first that neither RAM nor the SSD has."""
    first_absent = shelf.locate(keys).tobytes().find(Tier.ABSENT)
    return len(keys) if first_absent < 0 else first_absent


class Shelves:
    """`parts` says which parts of each pool's pages this rank holds."""

    def __init__(
        self,
        store: Store,
        parts: Mapping[PageFormat, range],
        namespace: CurrentNamespace,
    ) -> None:
        self.store = store
        self.namespace = namespace
        self.is_closed = False
        self._parts = parts
        # Few pages have a window or a state, so only the other pools count towards a page's size.
        chained = [fmt for fmt in parts if fmt.chained]
        self.has_windows = len(chained) < len(parts)
        self.page_bytes = sum(fmt.slot_bytes for fmt in chained or parts)
        self.host_pages = store.capacity_pages(chained or list(parts))
        self._bound_to: Namespace | None = None
        self._shelves: dict[str, Shelf] = {}

    def by_pool(self) -> Mapping[str, Shelf]:
        """Each pool's shelf by the pool's name. It is empty while caching is suspended."""
        namespace = self.namespace()
        if namespace is None:
            return {}
        if namespace is not self._bound_to:
            self._shelves = {
                fmt.pool: self.store.shelf(namespace.id, fmt, parts)
                for fmt, parts in self._parts.items()
            }
            self._bound_to = namespace
        return self._shelves

    def may_read(self, keys: Sequence[Any]) -> bool:
        """Whether a lower tier may have any of these pages that RAM lacks."""
        for shelf in self.by_pool().values():
            tiers = shelf.locate(keys).tobytes()
            if Tier.DISK in tiers or (self.store.remote and Tier.ABSENT in tiers):
                return True
        return False

    def needs(self, prefix: Prefix) -> list[Need]:
        """What the prefix needs of each pool. It is empty while caching is suspended."""
        return [
            Need(shelf, None if shelf.format.chained else prefix.windows[pool])
            for pool, shelf in self.by_pool().items()
        ]


class Context:
    """What both sides of a cache work with. `parts` are the parts of each pool that they want."""

    def __init__(
        self,
        settings: Settings,
        parts: Mapping[PageFormat, range],
        namespace: CurrentNamespace,
        events: Events,
    ) -> None:
        self.settings = settings
        self.events = events
        self.store = Store(settings.store_options(), list(parts))
        events.tenant_key, events.count_dropped = self.store.tenant_key, self.store.drops.add
        self.shelves = Shelves(self.store, parts, namespace)
        self.directory = Directory()
        self.payoff = Payoff(events.page_size)
        self.copy_path, self.load_bytes_per_s = "", 0.0  # for the log
        self._pools = [fmt.pool for fmt in parts]
        self._monitor = Monitor(self.store, namespace, self.payoff.tokens_per_s, events)

    def start(self, engine: EngineFacts | None) -> None:
        if engine is not None and self.events.ranks.is_first_on_host:
            log_config(
                self.settings,
                engine,
                self.store.stats(),
                namespace=self.shelves.namespace(),
                pools=self._pools,
                page_size=self.events.page_size,
                page_bytes=self.shelves.page_bytes,
                host_pages=self.shelves.host_pages,
                copy_path=self.copy_path,
                load_bytes_per_s=self.load_bytes_per_s,
                replicas_on_host=self.events.ranks.replicas_on_host,
            )
        self._monitor.start()

    @contained("reading the journal of deletions", "")
    def deletion_mark(self, tenant: int) -> str:
        if tenant == DEFAULT_TENANT:
            return ""
        namespace = self.shelves.namespace()
        tag = tag_of(namespace.id) if namespace else ANY
        at_us, _ = self.store.journal.entries.latest(tag, tenant)
        return "" if at_us < 0 else f"|deleted-{at_us}"

    def close(self, stop_copying: Callable[[], bool]) -> None:
        """The store stays mapped if `stop_copying` says that a copy may still write to it."""
        self.shelves.is_closed = True
        self._monitor.close(self.settings.drain_timeout_ms / 1000)
        may_unmap = True
        try:
            may_unmap = stop_copying()
        finally:
            if may_unmap:
                self.store.close()
