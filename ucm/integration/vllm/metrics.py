"""Carries ucm's metrics from the scheduler and the workers to the process that serves /metrics.

vLLM passes them on with the result of each step, so an idle engine needs its pulse.
"""

from __future__ import annotations

import os
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from ucm.integration.vllm.pulse import FIRST_REST_S, LONGEST_REST_S, PULSE
from ucm.ranks import Ranks
from ucm.telemetry.metrics import RankMetrics, prometheus_series

# Reports come from threads of our own, also while no step collects them.
_lock = threading.Lock()
# Only the scheduler measures these. The first worker has its labels, and would overwrite them.
_RATES = ("prefill_tokens_per_second", "load_tokens_per_second")


class Recorder:
    """Notes what is done to each series, until `take`."""

    def __init__(self, model_name: str = "", role: str = "") -> None:
        self._model_name = model_name
        self._unpublished = _RATES if role == "WORKER" else ()
        self._source = f"{role} {os.getpid()}"
        self._changed: dict[_Series, None] = {}

    def metrics(self, ranks: Ranks) -> RankMetrics:
        return RankMetrics(
            ranks.labels(),
            ranks.is_designated,
            model_name=self._model_name,
            series=self._new_series,
        )

    def take(self) -> Stats | None:
        if not self._changed:
            return None
        with _lock:
            changes = [[self._source, *series.take()] for series in self._changed]
            self._changed.clear()
        return Stats({"changes": changes})

    def _new_series(self, name: str, labels: Sequence[object]) -> _Series:
        changed = {} if name in self._unpublished else self._changed
        series = _Series(name, [str(label) for label in labels], changed)
        with _lock:
            changed[series] = None
        return series


class _Series:
    def __init__(self, name: str, labels: list[str], changed: dict[_Series, None]) -> None:
        self._name, self._labels, self._changed = name, labels, changed
        self._method = ""
        self._last_set: float | None = None
        self._values: list[float] = []

    def inc(self, amount: float = 1) -> None:
        with _lock:
            self._note("inc", [sum(self._values) + amount])

    def set(self, value: float) -> None:
        with _lock:
            self._note("set", [value])
        if self._name == "tier_healthy" and value != self._last_set:
            self._last_set = value
            PULSE.quicken()

    def observe(self, value: float) -> None:
        with _lock:
            self._note("observe", [*self._values, value])

    def take(self) -> list[Any]:
        values, self._values = self._values, []
        return [self._name, self._labels, self._method, list(map(float, values))]

    def _note(self, method: str, values: list[float]) -> None:
        self._method, self._values, self._changed[self] = method, values, None


@dataclass
class Stats(KVConnectorStats):
    def aggregate(self, other: Stats) -> Stats:
        self.data["changes"] += other.data["changes"]
        return self

    def is_empty(self) -> bool:
        return not self.data

    def reduce(self) -> dict[str, float]:
        return {}  # vLLM would log this, but ucm has log lines of its own.


class Exporter(KVConnectorPromMetrics):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # For each tier's labels, when each process that has it off last said so.
        self._sick: dict[tuple[str, ...], dict[object, float]] = defaultdict(dict)
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            threading.Thread(target=self._forget_forever, name="ucm-health", daemon=True).start()

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for source, name, labels, method, values in transfer_stats_data["changes"]:
            series = prometheus_series(name, labels)
            if name == "tier_healthy" and values:  # A healthy process must not hide a sick one.
                with _lock:
                    sick = self._sick[tuple(labels)]
                    sick[engine_idx, source] = time.monotonic()
                    if values[0]:
                        del sick[engine_idx, source]
                    series.set(not sick)
            else:
                for value in values:
                    getattr(series, method)(value)

    def forget_older(self, age_s: float) -> None:
        """Of several API servers only one hears each report, and the worst of their values shows.

        So this one may never hear of a recovery. An outage that goes on is reported again.
        """
        with _lock:
            for labels, sick in self._sick.items():
                for source in [each for each in sick if time.monotonic() - sick[each] >= age_s]:
                    del sick[source]
                prometheus_series("tier_healthy", labels).set(not sick)

    def _forget_forever(self) -> None:
        while True:
            time.sleep(FIRST_REST_S)
            self.forget_older(1.5 * LONGEST_REST_S)
