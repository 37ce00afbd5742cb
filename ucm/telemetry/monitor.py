"""Keeps the gauges and rates fresh, and records each namespace that this server uses."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping

from ucm.identity import Namespace
from ucm.logger import escape, init_logger
from ucm.store import NamespaceInfo, Store
from ucm.telemetry.events import Events
from ucm.telemetry.faults import contained
from ucm.telemetry.speeds import Speeds, SpeedsNote

logger = init_logger(__name__)

REFRESH_S = 1.0
MAX_EXPLAINED_NAMESPACES = 3


class Monitor:
    """It works on a thread of its own, because its jobs may touch a disk."""

    def __init__(
        self,
        store: Store,
        namespace: Callable[[], Namespace | None],
        tokens_per_s: Callable[[], tuple[float | None, dict[str, float | None]]],
        events: Events,
    ) -> None:
        self._store = store
        self._namespace = namespace
        self._tokens_per_s = tokens_per_s
        self._note = SpeedsNote(store.options.host_path)
        self._ranks = events.ranks
        self._metrics = events.metrics
        self._described: Namespace | None = None
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="ucm-monitor", daemon=True)

    def start(self) -> None:
        self._refresh()
        if self._metrics is not None or self._ranks.is_first_in_replica_on_host:
            self._thread.start()

    def close(self, timeout_s: float) -> None:
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join(timeout_s)

    def _run(self) -> None:
        while not self._stop.wait(REFRESH_S):
            self._refresh()
        self._refresh()
        self._note.remove()

    @contained("reporting the store's state", None)
    def _refresh(self) -> None:
        namespace, ranks, speeds = self._namespace(), self._ranks, self._tokens_per_s()
        if self._metrics is not None:
            self._metrics.tiers(self._store.stats(), self._store.drops.totals())
            self._metrics.speeds(*speeds)
        if namespace is not None and ranks.is_first_in_replica_on_host:
            name = namespace.served_name or namespace.model
            self._note.write(Speeds(name, ranks.dp_rank, ranks.attn_dp_rank, *speeds))
        if namespace is None or namespace is self._described:
            return
        self._described = namespace
        if self._ranks.is_first_in_replica_on_host:
            others = self._store.describe(
                namespace.id, namespace.model, namespace.ingredients, namespace.served_name
            )
            if self._ranks.is_first_on_host:
                _explain(namespace, others)


def _explain(namespace: Namespace, others: list[NamespaceInfo]) -> None:
    """Say why this server will not hit the pages that the store holds for the same model."""
    ours = namespace.ingredients

    def differences(other: NamespaceInfo) -> list[str]:
        names = ours.keys() | other.ingredients.keys()
        return sorted(name for name in names if ours.get(name) != other.ingredients.get(name))

    def values(ingredients: Mapping[str, str], names: list[str]) -> str:
        return ",".join(escape(ingredients.get(name, "off")).replace(",", "%2C") for name in names)

    for other in sorted(others, key=lambda o: len(differences(o)))[:MAX_EXPLAINED_NAMESPACES]:
        names = differences(other)
        logger.info(
            "[CacheNamespace] unusable namespace=%s host_pages=%d disk_pages=%d differs=%s "
            "stored=%s current=%s",
            *(escape(other.id), other.host_pages, other.disk_pages, escape(",".join(names))),
            *(values(other.ingredients, names), values(ours, names)),
        )
        if names == ["engine"] and "engine" not in other.ingredients:
            version = escape(ours["engine"].removeprefix("sglang-"))
            logger.warning(
                "[CacheNamespace] old_pages namespace=%s - an earlier release of ucm stored them, "
                "and did not record SGLang's version. If SGLang %s computed all of them, restart "
                "with UCM_OLD_PAGES_ENGINE=%s to hit them",
                *(escape(other.id), version, version),
            )
