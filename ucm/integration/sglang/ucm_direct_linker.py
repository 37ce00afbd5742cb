"""The linker that SGLang drives. It turns SGLang's calls into those of a `RankCache`.

Every call arrives on the scheduler thread. `load`, `offload` and `cancel_queued_load` must answer
alike on every rank, or the ranks deadlock. So one rank's trouble may show only in the answers that
SGLang combines across ranks: a shorter lookup, a failed batch or an offload that was not stored.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from sglang.srt.arg_groups.overrides import resolved_view
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import UnifiedCacheLinker

from ucm.cache.loads import RequestLoad
from ucm.cache.rank_cache import Bypass, RankCache
from ucm.cache.shelves import Prefix
from ucm.integration.sglang import startup
from ucm.integration.sglang.batches import Batches
from ucm.integration.sglang.counter import LayerCounter
from ucm.integration.sglang.layer_waits import unwaiting_reader
from ucm.integration.sglang.ranks import current_ranks
from ucm.integration.sglang.steps import Steps
from ucm.integration.sglang.wishes import NO_WISHES
from ucm.logger import init_logger

logger = init_logger(__name__)


class UcmDirectLinker(UnifiedCacheLinker):
    is_ucm = True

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
        self._is_closed = False
        self._pools = opened.pools
        self.cache = opened.cache
        self.admission = opened.admission
        self.steps = Steps(self.cache) if isinstance(self.cache, RankCache) else None
        self.length_limit = opened.length_limit

        # SGLang reads these three.
        self.forward_stream = forward_stream
        self.pools = opened.pools.linker_pools
        self.layer_done_counter = LayerCounter(opened.pools.num_layers)
        # SGLang does not pass these three, so `patches.py` sets each before the call that needs it.
        self.offload_parent: str | None = None
        self.offload_wishes = NO_WISHES
        self.prefetch_rid = ""

        opened.pools.bind_counter(self.layer_done_counter)
        reader = unwaiting_reader(resolved_view(server_args))
        if reader is not None and current_ranks().is_first_on_host:
            logger.info(
                "Each load will end before its forward pass starts, because %s can read KV "
                "without waiting for its layer",
                reader,
            )
        self._batches = Batches(self.cache, self.layer_done_counter, layer_wise=reader is None)

    def step(self) -> None:
        """Called once a scheduler step, before admission."""
        self._batches.poll_prefetches()
        if self.steps is not None:
            self.steps.report()
        self.cache.step()
        self.admission.step()

    def lookup(self, rid: str, transfers: Sequence[Any]) -> list[int]:
        prefix = self._prefix(rid, transfers)
        self.admission.before_lookup(rid, prefix)
        return self.cache.lookup(rid, prefix) or []

    def submit_lookup(
        self, rid: str, transfers: Sequence[Any], peer_hint: str | None = None
    ) -> Future[list[int]]:
        """The future is resolved at once, because staging has run in the background already."""
        future: Future[list[int]] = Future()
        future.set_result(self.lookup(rid, transfers))
        return future

    def load(self, rid: str, transfers: Sequence[Any]) -> bool:
        request = self._prepare_load(rid, transfers)
        if request is None and self._opened.replica.is_alone:
            return False
        # The other ranks have queued theirs, so only the batch's verdict can carry a failure.
        self._batches.queue(request or RequestLoad(rid, failure="pages_lost"))
        return True

    def prefetch(self, transfers: Sequence[Any]) -> Future[bool] | None:
        request = self._prepare_load(self.prefetch_rid, transfers)
        return None if request is None else self._batches.prefetch(request)

    def _prefix(self, rid: str, transfers: Sequence[Any]) -> Prefix:
        prefix = self._pools.prefix(transfers)
        self.admission.describe(rid, prefix)
        return prefix

    def _prepare_load(self, rid: str, transfers: Sequence[Any]) -> RequestLoad | None:
        prefix, runs = self._prefix(rid, transfers), self._pools.runs(transfers)
        request = self.cache.prepare_load(rid, prefix, runs) if runs else None
        self.admission.release(rid)
        return request

    def start_layer_wise_loading(self) -> int:
        self.admission.batches += 1
        return self._batches.start()

    def finish_layer_wise_loading(self, counter_index: int) -> bool:
        return self._batches.finish(counter_index)

    def cancel_queued_load(self, rid: str) -> bool:
        return self._batches.cancel(rid)

    def offload(self, transfers: Sequence[Any], session_id: str | None = None) -> bool:
        parent, self.offload_parent = self.offload_parent, None
        if not self.offload_wishes.store:
            return False
        runs = self._pools.runs(transfers, parent)
        for run in runs:
            run.label = self.offload_wishes.label
        return self.cache.offload(runs)

    def num_completed_offloads(self) -> int:
        return self.cache.completed_offloads()

    def pop_completed_offload(self) -> bool:
        return self.cache.pop_offload()

    def drain_offloads(self) -> None:
        """Return when every offload can be acknowledged."""
        self.cache.drain_offloads()

    def reset(self) -> None:
        """Ends all I/O on the device. Stored pages stay, and offloads in flight are completed."""
        self._batches.reset()
        self.cache.reset()

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self.reset()
        self._pools.unbind_counter()
        self._opened.identity.close()
        cache, self.cache = self.cache, Bypass()
        cache.close()
