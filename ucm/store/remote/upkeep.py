"""The remote tier's slow chores. None of them can switch the tier off, however long it takes."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable

from ucm.logger import init_logger
from ucm.store import _core
from ucm.store.remote.backends.base import RemoteError
from ucm.store.remote.ledger import Mark
from ucm.store.remote.names import Owner
from ucm.store.remote.traffic import Traffic

logger = init_logger(__name__)

_INTERVAL_S = 30.0
_POLL_S = 0.25
_SWEEPS_PER_TTL = 8
_MAX_SWEEP_INTERVAL_S = 3600.0
_REST_PER_SWEEP = 10


class Upkeep:
    """Measures the remote's use, erases what has expired, and takes over unsent uploads."""

    def __init__(self, traffic: Traffic, ttl_s: float | None, adopt: Callable[[], None]) -> None:
        self._supervisor = traffic.supervisor
        self._ledger = traffic.ledger
        self._ttl_s = ttl_s or math.inf
        self._adopt = adopt
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._work, name="ucm-remote-upkeep", daemon=True)
        self._thread.start()

    def close(self, deadline: float) -> None:
        self._closed.set()
        self._thread.join(max(deadline - time.monotonic(), 0.0))

    def _work(self) -> None:
        due_at = 0.0
        sweep_due_at = 0.0 if self._ttl_s < math.inf else math.inf
        while not self._closed.is_set():
            if self._supervisor.wait_connected(_POLL_S):
                if time.monotonic() >= due_at:
                    self._adopt()
                    self._ledger.prune()
                    with contextlib.suppress(RemoteError):
                        self._supervisor.usage = self._supervisor.call_at_leisure("usage")
                    due_at = time.monotonic() + _INTERVAL_S
                if _core.now() >= sweep_due_at:
                    sweep_due_at = self._sweep()
            self._closed.wait(_POLL_S)

    def _sweep(self) -> float:
        """One rank of the host lists the whole remote. Returns when the next is due."""
        interval_s = min(max(self._ttl_s / _SWEEPS_PER_TTL, 1.0), _MAX_SWEEP_INTERVAL_S)
        began_at, started, cursor = _core.now(), time.monotonic(), None
        if not self._ledger.claim(["all"], Mark.SWEPT, began_at - interval_s):
            return began_at + interval_s
        try:
            while not self._closed.is_set():
                erased = self._supervisor.call_at_leisure("erase", Owner(), self._ttl_s, cursor)
                self._ledger.stamp(["all"], Mark.SWEPT, at=began_at + time.monotonic() - started)
                if (cursor := erased.cursor) is None:
                    break
        except RemoteError as error:
            if self._supervisor.health.is_on:
                logger.warning_limit("Expired pages remain in the remote tier: %s", error)
        took_s = time.monotonic() - started
        due_at = began_at + took_s + max(interval_s, took_s * _REST_PER_SWEEP)
        self._ledger.stamp(["all"], Mark.SWEPT, at=due_at - interval_s)
        return due_at
