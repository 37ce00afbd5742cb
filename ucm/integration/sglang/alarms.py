"""Brings the ranks to act together when a recheck has failed on any of them.

That rank has already stopped its hits, and so everyone's. It also reports an offload as not stored,
which SGLang tells all ranks, so they need no vote while nothing fails. The stages of a pipeline
could not act at the same step, so there the hits only stop.

Running requests lock their part of the tree, and on a busy server a popular prefix is never free.
So a server that leaves its namespace gives new requests a mark, as for a deleted tenant, under
which they find no old node. The mark stays unless the tree could be emptied.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sglang.srt.mem_cache.base_prefix_cache import EvictParams

from ucm.cache.base import LEFT_AFTER_RECHECK, Alarm, Cache
from ucm.identity.tracker import Tracker
from ucm.integration.patching import Original
from ucm.integration.sglang.ranks import Replica

# The tree is emptied again when the requests that lock it have likely ended.
_PATIENCE_STEPS = 1000


class Alarms:
    def __init__(self, cache: Cache, replica: Replica, tracker: Tracker) -> None:
        self._cache = cache
        self._replica = replica
        self._tracker = tracker
        self._ours = self._agreed = Alarm.NONE
        self._steps = self._departures = 0
        self.mark = ""

    def is_raised(self) -> bool:
        """Whether this rank has news for the others. Ask whenever an offload has ended."""
        self._ours = min(self._ours, self._cache.requests.take_alarm())
        return self._ours is not Alarm.NONE

    def commit(self, original: Original, wrapper: Any, successes: Sequence[bool]) -> None:
        """Around SGLang's end of offloads, whose `successes` are alike on all ranks."""
        original(wrapper, successes)
        if all(successes):
            return
        ours, self._ours = self._ours, Alarm.NONE
        if wrapper.cache.pp_size == 1:
            self._agreed = Alarm(min(self._agreed, *self._replica.minimum([ours])))

    def step(self, tree: Any) -> None:
        if self._agreed is Alarm.NONE:
            return
        is_locked = bool(tree.full_protected_size())
        if self._agreed is Alarm.LEAVE:
            self.mark = f"|left-{self._departures}" if is_locked else ""
        is_over = self._steps >= _PATIENCE_STEPS or not is_locked
        if is_over or not self._steps:
            tree.evict(EvictParams(num_tokens=tree.full_evictable_size()))
        self._steps += 1
        if is_over:
            if self._agreed is Alarm.LEAVE:
                self._departures += 1
                self._tracker.leave(LEFT_AFTER_RECHECK)
            self._agreed, self._steps = Alarm.NONE, 0
