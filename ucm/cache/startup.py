"""Opens the store for one process of an engine, and reports on it until it is closed."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from ucm.cache.payoff import Payoff
from ucm.cache.shelves import Shelves
from ucm.config import Settings
from ucm.identity import Namespace
from ucm.store import PageFormat, Store
from ucm.telemetry.config_line import EngineFacts, log_config
from ucm.telemetry.events import Events
from ucm.telemetry.monitor import Monitor

# Returns None while caching is suspended, and otherwise one object until the weights change.
CurrentNamespace = Callable[[], Namespace | None]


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
        self.shelves = Shelves(self.store, parts, namespace)
        self.payoff = Payoff(events.page_size, whole_only=self.shelves.has_windows)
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
