"""Times the forward passes of prefill steps on the device, without waiting for it.

The host's clock will not do. Both engines launch a step before the one before it has ended, so the
host sees neither when a step begins nor when it ends.
"""

from __future__ import annotations

import time
from collections import deque
from typing import Any, Generic, TypeVar

import torch

from ucm.telemetry.faults import contained

Step = TypeVar("Step")


class _Moment:
    """On a CPU, work is done by the time it is queued. This has the methods of a CUDA event."""

    def __init__(self) -> None:
        self._at = time.monotonic()

    def query(self) -> bool:
        return True

    def elapsed_time(self, later: _Moment) -> float:
        return (later._at - self._at) * 1000


class StepTimer(Generic[Step]):
    """It sees one of a pipeline's `stages`, and takes the others to be as slow.

    `stream` is the one on which the forward passes run, if that is not the caller's current one.
    """

    def __init__(self, device: torch.device, stages: int, stream: Any = None) -> None:
        self._is_cuda = device.type == "cuda"
        self._stages = stages
        self._stream = stream
        self._began: Any = None
        self._running: deque[tuple[Step, Any, Any]] = deque()

    @contained("timing a step", None)
    def begin(self) -> None:
        self._began = self._mark()

    @contained("timing a step", None)
    def end(self, step: Step) -> None:
        self._running.append((step, self._began, self._mark()))

    @contained("timing a step", None)
    def take(self) -> list[tuple[Step, float]]:
        """The steps that the device has finished, each with its seconds."""
        finished = []
        while self._running and self._running[0][2].query():
            step, began, ended = self._running.popleft()
            finished.append((step, began.elapsed_time(ended) / 1000 * self._stages))
        return finished

    def _mark(self) -> Any:
        if not self._is_cuda:
            return _Moment()
        stream = self._stream or torch.cuda.current_stream()
        return stream.record_event(torch.cuda.Event(enable_timing=True))
