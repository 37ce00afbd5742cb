"""The linker that SGLang drives. Every call arrives on its scheduler thread.

    offload ──▶ offloads.py ──▶ host RAM ──▶ SSD, remote
    lookup, load ◀── leases.py, loads.py ◀── host RAM ◀── stagings.py, admission.py

`load`, `offload` and `cancel_queued_load` must answer alike on every rank, or the ranks deadlock.
So a rank's own trouble shows only in what SGLang reduces: a shorter lookup or a False verdict.
"""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from sglang.srt.mem_cache.unified_cache.unified_cache_linker import UnifiedCacheLinker

from ucm.integration.sglang import startup
from ucm.integration.sglang.admission import Admission
from ucm.integration.sglang.audit import Audit
from ucm.integration.sglang.backend import Backend, kv_keys
from ucm.integration.sglang.counter import LayerCounter
from ucm.integration.sglang.events import Events
from ucm.integration.sglang.guard import contained
from ucm.integration.sglang.leases import Lease
from ucm.integration.sglang.loads import Loads, RequestLoad
from ucm.integration.sglang.offloads import Offloads
from ucm.integration.sglang.ranks import Ranks, Replica
from ucm.integration.sglang.stagings import Stagings
from ucm.integration.sglang.status import Monitor, log_config
from ucm.metrics import RankMetrics

# The share of the host tier that waiting requests may pin.
STAGING_SHARE = 0.5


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
        ranks = self._ranks = Ranks.current()
        replica = self._replica = Replica(params)
        opened = self._opened = startup.open_all(
            server_args, params, components, extra_config, forward_stream, ranks, replica
        )
        metrics = None
        if params.enable_metrics:
            metrics = RankMetrics(ranks.labels(), ranks.is_designated)
        self._events = Events(ranks, params.page_size, metrics)
        self._is_closed = False

        self.forward_stream = forward_stream
        self.pools = opened.pools.linker_pools
        self.layer_done_counter = LayerCounter(opened.pools.num_layers)
        opened.pools.bind_counter(self.layer_done_counter)
        # SGLang's calls lack these two, so patches set them just before.
        self.offload_parent: str | None = None
        self.prefetch_rid = ""

        self.backend = opened.backend
        stagings = None
        if self.backend is not None:
            self._assemble(self.backend, metrics, server_args, params.page_size)
            if opened.has_lower_tiers:
                stagings = self._make_stagings(self.backend, params.page_size)
        self.admission = Admission(self.backend, stagings, replica, self._events)

    def _assemble(
        self, backend: Backend, metrics: RankMetrics | None, server_args: Any, page_size: int
    ) -> None:
        settings = self._opened.settings
        audit = Audit(settings.audit_rate, backend.copier, self._events)
        self._lease = Lease(backend)
        self._loads = Loads(backend, self.layer_done_counter, self._events, audit)
        self._offloads = Offloads(backend, self._events)
        backend.identity.before_weights_change = self._leave_namespace
        if self._ranks.is_first_on_host:
            # SGLang assigns `load_mode` only after this constructor.
            config = server_args.unified_cache_external_linker_config or {}
            log_config(backend, settings, page_size, config.get("load_mode") or "layer_wise")
        self._monitor = Monitor(backend, self._ranks, metrics)

    def _make_stagings(self, backend: Backend, page_size: int) -> Stagings:
        timeout_s = self._opened.settings.stage_timeout_s
        return Stagings(
            backend,
            self._events,
            budget_pages=int(backend.host_pages * STAGING_SHARE / self._ranks.replicas_on_host),
            timeout_s=lambda pages: timeout_s(pages * page_size),
        )

    def step(self) -> None:
        """Once per scheduler step, before admission."""
        if self.backend is not None:
            self._lease.release()
            self._loads.poll_prefetches()
            self.admission.step()

    def lookup(self, rid: str, transfers: Sequence[Any]) -> list[int]:
        return [] if self.backend is None else self._lookup(rid, transfers) or []

    @contained("a lookup", None)
    def _lookup(self, rid: str, transfers: Sequence[Any]) -> list[int]:
        self.admission.before_lookup(rid, transfers)
        if not self._events.logs_lookups:
            return self._lease.lookup(transfers)
        start_s = time.perf_counter()
        boundaries = self._lease.lookup(transfers)
        elapsed_ms = (time.perf_counter() - start_s) * 1000
        self._events.looked_up(rid, len(kv_keys(transfers)), max(boundaries, default=0), elapsed_ms)
        return boundaries

    def submit_lookup(
        self, rid: str, transfers: Sequence[Any], peer_hint: str | None = None
    ) -> Future[list[int]]:
        """Resolved at once: the slow part, staging, has run in the background before this."""
        future: Future[list[int]] = Future()
        future.set_result(self.lookup(rid, transfers))
        return future

    def load(self, rid: str, transfers: Sequence[Any]) -> bool:
        if self.backend is None:
            return False
        request = self._prepare(rid, transfers)
        self.admission.release(rid)
        if request is None and self._replica.is_alone:
            return False
        # The other ranks have queued theirs, so only the batch's verdict can carry a failure.
        self._loads.queue(request or RequestLoad(rid, failure="pages_lost"))
        return True

    def prefetch(self, transfers: Sequence[Any]) -> Future[bool] | None:
        if self.backend is None:
            return None
        request = self._prepare(self.prefetch_rid, transfers)
        self.admission.release(self.prefetch_rid)
        return None if request is None else self._loads.prefetch(request)

    @contained("preparing a load", None)
    def _prepare(self, rid: str, transfers: Sequence[Any]) -> RequestLoad | None:
        hit = self._lease.take(transfers)
        if hit is None:
            return None
        try:
            request = self._loads.prepare(rid, transfers, hit, self.admission.stage_ms(rid))
            if self._ranks.is_first_in_replica_on_host:
                hit.mark_used()
        except BaseException:
            hit.release()
            raise
        self._events.load_queued(rid, transfers)
        return request

    def start_layer_wise_loading(self) -> int:
        self.admission.batches += 1
        return -1 if self.backend is None else self._loads.start()

    def finish_layer_wise_loading(self, counter_index: int) -> bool:
        return self.backend is None or self._loads.finish(counter_index)

    def cancel_queued_load(self, rid: str) -> bool:
        return self.backend is not None and self._loads.cancel(rid)

    def offload(self, transfers: Sequence[Any], session_id: str | None = None) -> bool:
        parent, self.offload_parent = self.offload_parent, None
        if self.backend is None:
            return False
        self._offloads.submit(transfers, parent)
        return True

    def num_completed_offloads(self) -> int:
        return 0 if self.backend is None else self._offloads.num_completed()

    def pop_completed_offload(self) -> bool:
        return self._offloads.pop_completed()

    def drain_offloads(self) -> None:
        """Return when every offload can be acknowledged."""
        if self.backend is not None:
            self._offloads.drain()

    def _leave_namespace(self) -> None:
        self._offloads.drain()
        self._lease.release()
        self.admission.drop_stagings()

    def reset(self) -> None:
        """Ends all I/O on the device. Stored pages stay, and offloads in flight are completed."""
        if self.backend is not None:
            self._loads.reset()
            self._leave_namespace()
            self._offloads.reset()

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self.reset()
        self._opened.pools.unbind_counter()
        self._opened.identity.close()
        if self.backend is not None:
            backend, self.backend = self.backend, None
            self._offloads.close()
            self._monitor.close(self._opened.settings.drain_timeout_ms / 1000)
            backend.close()
