"""Makes an idle engine take an empty step now and then.

Only a step carries metrics and KV events out of the scheduler and the workers. But after each one
vLLM's workers spin for a second, so the steps thin out for as long as nothing happens.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any

from vllm.v1.engine import EngineCoreRequestType

from ucm.integration.patching import wrap

FIRST_REST_S = 2.0
LONGEST_REST_S = 30.0
_TICK_S = 0.5


class Pulse:
    """A method that takes `original` is a hook."""

    def __init__(self) -> None:
        self._rest_s = FIRST_REST_S
        self._due_at = 0.0
        self._wants_step = False

    def quicken(self) -> None:
        """There is news, and the workers will probably have the same soon."""
        self._rest_s, self._due_at = FIRST_REST_S / 2, 0.0

    def run_loop(
        self, original: Callable[..., None], engine: Any, *more: Any, **named: Any
    ) -> None:
        self._engine, stop = engine, threading.Event()
        wrap(engine.scheduler.connector, "has_pending_push_work", self._has_work)
        wrap(engine.scheduler.connector, "build_connector_meta", self._step)
        threading.Thread(target=self._beat, args=(stop,), name="ucm-pulse", daemon=True).start()
        try:
            original(engine, *more, **named)
        finally:
            stop.set()

    def _beat(self, stop: threading.Event) -> None:
        while not stop.is_set():
            if time.monotonic() >= self._due_at:
                self._wants_step = True
                self._engine.input_queue.put_nowait((EngineCoreRequestType.WAKEUP, None))
            stop.wait(_TICK_S)

    def _has_work(self, original: Callable[[], bool]) -> bool:
        """A paused engine may have given up its memory and its links to the workers."""
        return original() or (self._wants_step and not self._engine.is_scheduler_paused())

    def _step(self, original: Callable[[Any], Any], scheduler_output: Any) -> Any:
        self._rest_s = min(2 * self._rest_s, LONGEST_REST_S) if self._wants_step else FIRST_REST_S
        self._due_at, self._wants_step = time.monotonic() + self._rest_s, False
        return original(scheduler_output)


PULSE = Pulse()  # An engine that has a loop has a process to itself.
