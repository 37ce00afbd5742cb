"""The linker that SGLang drives. It turns SGLang's calls into those of a `Cache`.

Every call arrives on the scheduler thread. `load`, `offload` and `cancel_queued_load` must answer
alike on every rank, or the ranks deadlock. So one rank's trouble may show only in the answers that
SGLang combines across ranks: a shorter lookup, a failed batch or an offload that was not stored.

What SGLang does not tell a linker arrives through the patches of `hooks.py`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from sglang.srt.arg_groups.overrides import resolved_view
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import UnifiedCacheLinker

from ucm.cache.base import RequestLoad
from ucm.integration.patching import Original
from ucm.integration.sglang import deletions, startup
from ucm.integration.sglang.admission import Admission
from ucm.integration.sglang.alarms import Alarms
from ucm.integration.sglang.loads import Batches, LayerCounter, unwaiting_reader
from ucm.integration.sglang.offers import Offers
from ucm.integration.sglang.ranks import current_ranks
from ucm.integration.sglang.resume_points import ResumePoints
from ucm.integration.sglang.steps import Steps
from ucm.logger import init_logger

logger = init_logger(__name__)


class _Lookup(Future[list[int]]):
    """It is done at once, as the pages are in RAM, but it looks only when its result is taken.

    SGLang takes that a step later, just before the ranks vote and load. So the hit stays pinned
    from the vote to the load, and no rank looks after another has counted the pages as used.
    """

    def __init__(self, look: Callable[[], list[int]]) -> None:
        super().__init__()
        self._look = look
        self.set_result([])

    def result(self, timeout: float | None = None) -> list[int]:
        return self._look()


class UcmDirectLinker(UnifiedCacheLinker):
    def __init__(
        self,
        server_args: Any,
        params: Any,
        *,
        components: Any,
        extra_config: Mapping[str, Any] | None = None,
        forward_stream: Any = None,
    ) -> None:
        opened = self._opened = startup.open_all(
            server_args, params, components, extra_config, forward_stream
        )
        cache, pools, limit, reports = opened.cache, opened.pools, opened.limit, opened.reports
        self._is_closed = False
        self.cache = cache

        # The hooks call these six. By `ucm` they know this linker from any other.
        self.ucm = self
        self.stage = opened.stage
        self.resume_points = ResumePoints(cache)
        self.admission = Admission(cache, pools, opened.vote, limit, self.resume_points, reports)
        self.offers = Offers(cache, pools, limit, reports)
        self.steps = Steps(cache, limit)
        self.alarms = Alarms(cache, opened.replica, opened.identity.tracker)
        deletions.linkers.add(self)

        # SGLang reads these three.
        self.forward_stream = forward_stream
        self.pools = pools.linker_pools
        self.layer_done_counter = LayerCounter(pools.num_layers)

        pools.bind_counter(self.layer_done_counter)
        reader = unwaiting_reader(resolved_view(server_args))
        if reader is not None and current_ranks().is_first_on_host:
            logger.info(
                "Each load will end before its forward pass starts, because %s can read KV "
                "without waiting for its layer",
                reader,
            )
        self._batches = Batches(cache, self.layer_done_counter, layer_wise=reader is None)

    def step(self, original: Original, tree: Any) -> None:
        """Around SGLang's check for finished offloads, once a step and before any admission."""
        self._batches.poll_prefetches()
        self.steps.report()
        self.cache.copies.poll()
        self.cache.requests.step()
        original(tree)
        self.alarms.step(tree)
        self.admission.step(tree.linker)

    def lookup(self, rid: str, transfers: Sequence[Any]) -> list[int]:
        if (sought := self.admission.sought(rid, transfers)) is None:
            return []
        self.admission.vote.before_lookup(*sought)
        return self.cache.requests.lookup(*sought)

    def submit_lookup(
        self, rid: str, transfers: Sequence[Any], peer_hint: str | None = None
    ) -> Future[list[int]]:
        return _Lookup(functools.partial(self.lookup, rid, transfers))

    def load(self, rid: str, transfers: Sequence[Any]) -> bool:
        request = self._prepare_load(rid, transfers)
        if request is None and self._opened.replica.is_alone:
            return False
        # The other ranks have queued theirs, so only the batch's verdict can carry a failure.
        self._batches.queue(request or RequestLoad(rid, failure="pages_lost"))
        return True

    def start_prefetch(
        self,
        original: Original,
        wrapper: Any,
        request: Any,
        state: Any,
        pages: int,
        restorable: Any,
        submit: Any = None,
    ) -> None:
        """SGLang's own call of `prefetch` would not say whose pages they are."""
        submit = functools.partial(self._prefetch, request.rid)
        original(wrapper, request, state, pages, restorable, submit)

    def _prefetch(self, rid: str, transfers: Sequence[Any]) -> Future[bool] | None:
        request = self._prepare_load(rid, transfers)
        return None if request is None else self._batches.prefetch(request)

    def _prepare_load(self, rid: str, transfers: Sequence[Any]) -> RequestLoad | None:
        sought, runs = self.admission.sought(rid, transfers), self._opened.pools.runs(transfers)
        claim = self.cache.requests.claim(*sought) if sought and runs else None
        if sought and claim:
            sought[0].loaded_key = claim.prefix.keys[-1]
        self.admission.release(rid)
        return None if claim is None else self.cache.copies.prepare(claim, runs)

    def start_layer_wise_loading(self) -> int:
        self.cache.requests.count_batch()
        return self._batches.start()

    def finish_layer_wise_loading(self, counter_index: int) -> bool:
        return self._batches.finish(counter_index)

    def cancel_queued_load(self, rid: str) -> bool:
        return self._batches.cancel(rid)

    def offload(self, transfers: Sequence[Any], session_id: str | None = None) -> bool:
        return self.offers.submit(transfers)

    def num_completed_offloads(self) -> int:
        return self.offers.count_ended()

    def end_offloads(self, original: Original, tree: Any) -> None:
        """Around SGLang's two votes on ended offloads. While all is well, one says as much."""
        ended = tree.linker.num_completed_offloads()
        is_well = self.offers.are_stored(ended) and not self.alarms.is_raised()
        count, is_well_everywhere = self.stage.minimum([ended, is_well])
        if not is_well_everywhere:
            original(tree)
        elif count:
            self.offers.forget_ended(count)
            tree.linker.commit_completed_offloads([True] * count)

    def pop_completed_offload(self) -> bool:
        is_stored = self.offers.pop_ended()
        return not self.alarms.is_raised() and is_stored

    def reset(self) -> None:
        """Ends all I/O on the device. Stored pages stay, and offloads in flight are completed."""
        self._batches.reset()
        self.cache.leave_namespace()
        self.offers.forget_ended()

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        deletions.linkers.discard(self)
        self.reset()
        self._opened.pools.unbind_counter()
        self._opened.identity.close()
        self.cache.close()
        self.stage.close()
