"""Threads that take tasks in order, at next to no cost to the caller."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable

from ucm.logger import init_logger

logger = init_logger(__name__)


class Workers:
    """Unlike an executor's, these threads never delay the exit, and still work during it."""

    def __init__(self, name: str, count: int) -> None:
        self.count = count
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=self._work, name=name, daemon=True) for _ in range(count)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def backlog(self) -> int:
        return self._tasks.qsize()

    def run(self, task: Callable[[], None]) -> None:
        self._tasks.put(task)

    def close(self, deadline: float | None = None) -> None:
        """Waits for the tasks given so far."""
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads:
            thread.join(None if deadline is None else max(deadline - time.monotonic(), 0.0))

    def _work(self) -> None:
        while task := self._tasks.get():
            try:
                task()
            except Exception:
                logger.exception("A task of thread %s failed", threading.current_thread().name)
            del task  # or its pins and the store would live until the next one
