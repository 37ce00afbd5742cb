"""Follows the weights of one scheduler process through updates, and keeps its namespace.

                  fingerprints known on every rank
        pending  ---------------------------------->  active
           ^                                            |
           |  the update is over, and the               |  an update begins,
           |  device cache has been flushed             v  or the weights are dropped
           +-------------------------------------  suspended

Only `active` has a namespace. Every method runs on the scheduler thread, at a point that all ranks
of the replica pass in the same order, so they are always in the same state.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from ucm.identity.fingerprint import Evidence, Item, Unnamed, vouched
from ucm.identity.namespace import Namespace, merge_ranks
from ucm.logger import escape, init_logger

logger = init_logger(__name__)

STARTUP_WAIT_S = 10.0
UPDATE_WAIT_S = 2.0


class Peers(Protocol):
    """The ranks of one replica. Every rank must make the same calls in the same order."""

    def all_true(self, votes: Sequence[bool]) -> Sequence[bool]:
        """For each position, whether every rank voted True."""

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, in rank order."""


class Tracker:
    def __init__(
        self,
        peers: Peers,
        logs: bool,
        model: str,
        fixed: Mapping[str, str],
        evidence: Mapping[str, Evidence],
        trust_versions: bool,
        served_name: str = "",
        update_doubt: str = "",
    ) -> None:
        """A non-empty `update_doubt` makes every update private, and is logged as the reason."""
        self._update_doubt = update_doubt
        self.namespace: Namespace | None = None
        self.pending = False
        # Called before the weights change. It must wait for the offloads in flight.
        self.drain: Callable[[], None] = lambda: None
        self._peers = peers
        self._logs = logs
        self._model = model
        self._served_name = served_name
        self._fixed = dict(fixed)
        self._evidence = dict(evidence)
        self._trust_versions = trust_versions
        self._suspended = False
        self._in_call = False
        self._in_session = False
        self._dropped = False  # The weights are garbage until an update succeeds.
        self._flushed = False  # The device cache holds nothing from before the last change.
        # About the last update, which is one call or one session of calls:
        self._succeeded = False
        self._version: str | None = None
        self._name(STARTUP_WAIT_S)

    @property
    def awaits_flush(self) -> bool:
        return self._suspended and not (self._in_call or self._in_session or self._dropped)

    def agree(self, vote: bool) -> bool:
        return self._peers.all_true([vote])[0]

    def begin_update(self, route: str) -> None:
        """Call it before every attempt: even one that fails may have changed some weights."""
        self._suspend(route)
        self._in_call, self._flushed = True, False
        if not self._in_session:
            self._succeeded, self._version = True, None

    def end_update(
        self, route: str, success: bool, version: str | None, files: Sequence[Item]
    ) -> None:
        """`files` are the fingerprints of what an update from disk has read."""
        self._in_call = False
        if route == "begin_weight_update":
            self._in_session = self._in_session or success
        elif route == "end_weight_update":
            self._in_session = False
        # The ranks vote, because one can fail alone while the first reports success.
        self._succeeded = self.agree(self._succeeded and success)
        self._version = version or self._version
        if self._succeeded and not self._in_session:
            self._dropped = False
        self._evidence["weights"] = Evidence(self._weights_after(files))
        if self._flushed:
            self.on_flush()

    def drop_weights(self, route: str) -> None:
        self._suspend(route)
        self._dropped, self._succeeded = True, False
        self._evidence["weights"] = Evidence(
            [Unnamed("the weights were released and then sent again")]
        )

    def announce_version(self, version: str) -> None:
        """Gives a version to the last update if it had none. The weights do not change."""
        if not (self._trust_versions and self._succeeded) or self._version:
            return
        self._version = version
        self._evidence["weights"] = Evidence([vouched(version)])
        if not self._suspended:
            self.drain()
            self._name(UPDATE_WAIT_S)

    def leave(self, reason: str, *, after_flush: bool = False) -> None:
        """Goes on in a private namespace until the process ends, whatever updates follow."""
        self._evidence["left"] = Evidence([Unnamed(reason)])
        if after_flush:
            self._suspend("left")
        elif not self._suspended:
            self.drain()
            self._name(UPDATE_WAIT_S)

    def on_flush(self) -> None:
        # The engine flushes inside an update only after it has written the weights.
        self._flushed = True
        if self.awaits_flush:
            self._suspended = False
            self._name(UPDATE_WAIT_S)

    def report_awaited_flush(self, route: str = "/flush_cache") -> None:
        self._log(
            logging.WARNING,
            "suspended reason=not_flushed - the GPU cache holds KV from before the update; "
            f"caching resumes after {route}",
        )

    def poll(self, wait_s: float = 0.0) -> None:
        """Sets the namespace once every rank has its fingerprints. Call it only while `pending`."""
        if not self.agree(Evidence(list(self._evidence.values())).wait(wait_s)):
            return
        values = {name: item.value() for name, item in self._evidence.items()}
        mine = {**self._fixed, **{name: value for name, (value, _) in values.items()}}
        doubts = {name: why for name, (_, why) in values.items() if why}
        views = self._peers.gather((mine, doubts))
        agreed = merge_ranks([view for view, _ in views])
        self._evidence = {name: Evidence([agreed[name]]) for name in self._evidence}
        self.namespace = Namespace.of(self._model, agreed, self._served_name)
        self.pending = False
        self._report({name: why for _, doubts in views for name, why in doubts.items()})

    def _weights_after(self, files: Sequence[Item]) -> list[Item]:
        if not self._succeeded:
            return [Unnamed("an update failed, and may have changed some of the weights")]
        if self._update_doubt:
            return [Unnamed(self._update_doubt)]
        if self._trust_versions and self._version:
            return [vouched(self._version)]
        if not files:
            return [Unnamed("the weights were updated without a trusted version")]
        # A checkpoint need not hold every tensor, so what was there before still counts.
        return [self._evidence["weights"], *files]

    def _suspend(self, route: str) -> None:
        self.namespace, self.pending = None, False
        if not self._suspended:
            self._suspended = True
            self._log(logging.WARNING, f"suspended reason={route}")
        self.drain()

    def _name(self, wait_s: float) -> None:
        self.namespace, self.pending = None, True
        self.poll(wait_s)
        if self.pending:
            self._log(logging.INFO, "pending - caching starts once the weights are fingerprinted")

    def _report(self, doubts: Mapping[str, str]) -> None:
        assert self.namespace is not None
        weights = escape(self.namespace.ingredients["weights"])
        self._log(logging.INFO, f"active namespace={self.namespace.id} weights={weights}")
        for name, why in doubts.items():
            way_out = ""
            if name in ("weights", "draft"):
                way_out = " (see UCM_WEIGHT_VERSION and UCM_TRUST_WEIGHT_VERSION)"
            self._log(
                logging.WARNING,
                f"private ingredient={name} - {why}; no other replica or later start "
                f"will hit these pages{way_out}",
            )

    def _log(self, level: int, message: str) -> None:
        if self._logs:
            logger.log(level, "[CacheIdentity] %s", message, stacklevel=2)
