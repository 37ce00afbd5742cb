"""What the tiers have in common: their names, their numbers, and how they fail and recover."""

from __future__ import annotations

import errno
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple, TypeVar

from ucm.logger import init_logger
from ucm.store._core import Outcome as Outcome

logger = init_logger(__name__)

T = TypeVar("T")

_RETRY_PAUSES_S = (0.01, 0.05)
_PASSING = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ETIMEDOUT, errno.EAGAIN, errno.EMFILE)
_MAX_BACKOFF = 64


class Tier(IntEnum):
    ABSENT = 0
    HOST = 1
    DISK = 2
    REMOTE = 3


def reason_of(outcome: Outcome) -> str:
    """The `reason=` of a log line, or "" if no page is missing."""
    if outcome is Outcome.WHOLE:
        return ""
    return "slower" if outcome is Outcome.GIVEN_UP else outcome.name.lower()


class TierCounts(NamedTuple):
    """Pages by the tier they were found in."""

    host: int = 0
    disk: int = 0
    remote: int = 0


@dataclass(frozen=True)
class TierStats:
    """The fields up to `healthy` are the whole host's; the counters after it are this process's."""

    capacity_bytes: int = 0
    used_bytes: int = 0
    pages: int = 0
    pinned_pages: int = 0
    healthy: bool = True
    evictions: int = 0
    errors: int = 0
    dropped_writes: int = 0
    read_bytes: int = 0
    written_bytes: int = 0
    ignored_keeps: int = 0  # pages that were not kept as wished, because the share was full
    kept_bytes: int = 0  # the whole host's
    # The pages that any process on the host did not write to this local tier, by reason.
    dropped: Mapping[str, int] = field(default_factory=dict, hash=False)
    lock_timeouts: int = 0  # those of the `errors` in which the index stayed locked


class TierError(Exception):
    """A tier could not do what was asked. `retryable` says that the same call may work later."""

    def __init__(self, message: str, *, retryable: bool = False) -> None:
        super().__init__(message)
        self.retryable = retryable


def is_retryable(error: BaseException) -> bool:
    if isinstance(error, TierError):
        return error.retryable
    return isinstance(error, OSError) and error.errno in _PASSING


def with_retries(call: Callable[[], T]) -> T:
    """Makes up to three attempts. Only a TierError that says so is worth another one."""
    for pause_s in _RETRY_PAUSES_S:
        try:
            return call()
        except TierError as error:
            if not error.retryable:
                raise
        time.sleep(pause_s)
    return call()


class Health:
    """Logs one warning when an outage begins, and the line `recovery` when it ends.

    A tier holds `changed` to alter its own state in the same step, and may wait on it.
    """

    def __init__(self, name: str, recovery: str, probe_interval_s: float) -> None:
        self.is_on = True
        self.outages = 0
        self.changed = threading.Condition()
        self._name = name
        self._recovery = recovery
        self._interval_s = self._pause_s = probe_interval_s
        self._recovered_at = self._probe_at = -float("inf")
        self._warned = False

    def switch_off(self, cause: str, *, warn: bool = True) -> None:
        with self.changed:
            if not self.is_on:
                return
            self.is_on = False
            self._warned |= warn
            self.outages += 1
            # A tier that passes its probe and fails again at once is probed less and less often.
            relapse = time.monotonic() - self._recovered_at < self._interval_s
            longer_s = min(2 * self._pause_s, _MAX_BACKOFF * self._interval_s)
            self._pause_s = longer_s if relapse else self._interval_s
            self._probe_at = time.monotonic() + self._pause_s
            if warn:
                logger.warning(
                    "%s is off: %s. Serving goes on; the tier is probed every %g s "
                    "and comes back by itself",
                    self._name,
                    cause,
                    self._pause_s,
                )
            self.changed.notify_all()

    def switch_on(self, *, ends_outage: bool = True) -> None:
        """An outage goes on while others that share the tier are off. Call again when it ends."""
        with self.changed:
            if not self.is_on:
                self.is_on, self._recovered_at = True, time.monotonic()
            if ends_outage and self._warned:
                self._warned = False
                logger.info("%s %s", self._name, self._recovery)
            self.changed.notify_all()

    def take_probe(self) -> bool:
        """Whether the tier is off and due for a probe. If so, the next one is scheduled."""
        now = time.monotonic()
        if self.is_on or now < self._probe_at:
            return False
        self._probe_at = now + self._pause_s
        return True

    def idle_s(self) -> float:
        """How long the thread that looks after the tier may sleep."""
        due_in_s = self._interval_s if self.is_on else self._probe_at - time.monotonic()
        return min(max(due_in_s, 0.0), self._interval_s)
