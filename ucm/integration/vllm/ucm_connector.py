"""The connector that vLLM drives. One instance is in the scheduler, and one in each worker."""

from __future__ import annotations

import atexit
from collections.abc import Mapping, Sequence
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.core.sched import scheduler as vllm_scheduler
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from ucm.cache.base import no_cache, open_scheduler_side
from ucm.config import Settings
from ucm.identity.namespace import digest, merge_ranks
from ucm.integration.patching import wrap
from ucm.integration.plugin import Refusal, refuse_original_ucm
from ucm.integration.versions import FIRST_RECHECKS, VLLM
from ucm.integration.vllm import engine_calls, heads, refusals, siblings
from ucm.integration.vllm.hosts import this_host
from ucm.integration.vllm.identity import Identity, NoIdentity
from ucm.integration.vllm.messages import Acks, Handshake, Plan, formats_of
from ucm.integration.vllm.metrics import Exporter, Recorder, Stats
from ucm.integration.vllm.pools import page_size
from ucm.integration.vllm.scheduler import Scheduler
from ucm.integration.vllm.wishes import wishes_of
from ucm.integration.vllm.worker import Worker, engine_facts
from ucm.logger import init_logger
from ucm.ranks import Ranks
from ucm.store import StoreError
from ucm.telemetry.events import Events
from ucm.telemetry.faults import contained
from ucm.telemetry.trace import Prompt, TraceWriter, open_trace

logger = init_logger(__name__)


class UCMConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    requires_kv_delivery = False
    supports_transfer_polling = True
    has_unordered_loads = False  # Otherwise each step's output would wait for its draft.

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        refuse_original_ucm()
        self._settings = refusals.checked_settings(vllm_config)
        self._recorder = Recorder(str(vllm_config.model_config.served_model_name), role.name)
        self._has_shaken_hands = False
        self._trace: TraceWriter | None = None
        self.ucm_scheduler: Scheduler | None = None  # None in a worker, and if ucm only traces
        self.ucm_worker = Worker(vllm_config, kv_cache_config, self._settings, self._recorder)

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: Any) -> bool:
        return True

    def shutdown(self) -> None:
        atexit.unregister(self.shutdown)
        scheduler, self.ucm_scheduler = self.ucm_scheduler, None
        if scheduler:
            scheduler.cache.close()
        self.ucm_worker.close()

    def _end_before_the_store(self) -> None:
        """In a script's own process, vLLM ends its engine only after the store has closed."""
        atexit.register(self.shutdown)

    # In the scheduler

    def set_xfer_handshake_metadata_pp_aware(self, metadata: Mapping[Any, Handshake]) -> None:
        if self._has_shaken_hands:
            return  # vLLM repeats this after each sleep.
        self._has_shaken_hands = True
        workers = [metadata[rank] for rank in sorted(metadata)]
        config, manager, settings = self._vllm_config, self._kv_cache_manager, self._settings
        self.ucm_scheduler = open_scheduler(config, manager, settings, workers, self._recorder)
        size = page_size(config, manager.kv_cache_config)
        formats = formats_of(table for worker in workers for table in worker.tables)
        name = str(config.model_config.served_model_name)
        self._trace = open_trace(settings, Ranks(), size, name, formats)
        engine_calls.install()
        wrap(vllm_scheduler.Scheduler, "_handle_failed_recving", siblings.recompute_ours)
        wrap(vllm_scheduler.Scheduler, "schedule", heads.schedule)
        self._end_before_the_store()

    def on_new_request(self, request: Any) -> None:
        if self._trace:
            _trace_arrival(self._trace, request)
        if self.ucm_scheduler:
            self.ucm_scheduler.arrive(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        scheduler = self.ucm_scheduler
        tokens = scheduler.match(request, num_computed_tokens) if scheduler else 0
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if self.ucm_scheduler:
            self.ucm_scheduler.admit(request, blocks.blocks, num_external_tokens)

    def get_external_cache_hit_sources(
        self, request: Any, num_external_tokens: int
    ) -> dict[Any, int]:
        pages = self.ucm_scheduler.tiers(request) if self.ucm_scheduler else None
        if pages is None:
            return super().get_external_cache_hit_sources(request, num_external_tokens)
        size = num_external_tokens // sum(pages)
        sources = (CacheHitSource.HOST, CacheHitSource.DISK, CacheHitSource.EXTERNAL_UNSPECIFIED)
        return {source: count * size for source, count in zip(sources, pages, strict=True) if count}

    def build_connector_meta(self, scheduler_output: Any) -> Plan:
        return self.ucm_scheduler.plan(scheduler_output) if self.ucm_scheduler else Plan()

    def update_connector_output(self, connector_output: Any) -> None:
        if scheduler := self.ucm_scheduler:
            output = connector_output
            scheduler.end_loads(output.finished_recving or (), output.failed_recving)
            if output.kv_connector_worker_meta:
                scheduler.acknowledge(output.kv_connector_worker_meta)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, Any]:
        """Never delays the free: for a request aborted in mid-load, that would stop the engine."""
        if self._trace:
            _trace_end(self._trace, request)
        return False, self.ucm_scheduler.finish(request) if self.ucm_scheduler else None

    request_finished = request_finished_all_groups  # beside a connector that knows only one group

    def has_pending_push_work(self) -> bool:
        if (ours := self.ucm_scheduler) is None:
            return False
        return ours.has_copies or ours.hosts.has_orders or ours.cache.requests.needs_steps()

    def has_pending_block_frees(self) -> bool:
        return self.ucm_scheduler is not None and self.ucm_scheduler.saves.will_free_blocks

    def reset_cache(self) -> bool:
        """Every pause and sleep calls this, and others share the store. `ucm clear` empties it."""
        return True

    # In a worker

    def register_kv_caches(self, kv_caches: Mapping[str, Any]) -> None:
        self.ucm_worker.open(kv_caches)
        self._end_before_the_store()

    def get_handshake_metadata(self) -> Handshake:
        return self.ucm_worker.handshake

    def unregister_kv_caches(self) -> None:
        self.ucm_worker.finish_copies()

    def bind_connector_metadata(self, connector_metadata: Plan) -> None:
        """Loads start here, beside this step's forward pass. `start_load_kv` comes after it."""
        super().bind_connector_metadata(connector_metadata)
        self.ucm_worker.start_loads(connector_metadata)

    def wait_for_save(self) -> None:
        self.ucm_worker.start_saves(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        """A failure names the request: with several cache groups, block ids stop the engine."""
        ended = self.ucm_worker.ended_loads()
        failed = {rid for rid, succeeded in ended.items() if not succeeded}
        return base.KVConnectorTransferResults(finished_recving=set(ended), failed_recving=failed)

    def build_connector_worker_meta(self) -> Acks | None:
        return self.ucm_worker.acks()

    def _do_nothing(self, *_: Any, **__: Any) -> None:
        """A replay of a full CUDA graph skips the calls for each layer, so they must stay idle."""

    start_load_kv = wait_for_layer_load = save_kv_layer = _do_nothing

    # In both, and in the process that serves /metrics

    def get_kv_connector_stats(self) -> Stats | None:
        return self._recorder.take()

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats({"changes": []})  # Only vLLM's log would read it.

    @classmethod
    def build_prom_metrics(cls, *args: Any) -> Exporter:
        return Exporter(*args)


# A `MultiConnector` finds the class of each connector's statistics by this name.
if siblings.CONNECTOR not in KVConnectorFactory._registry:
    KVConnectorFactory.register_connector(siblings.CONNECTOR, __name__, siblings.CONNECTOR)


def open_scheduler(
    config: Any, manager: Any, settings: Settings, workers: Sequence[Handshake], recorder: Recorder
) -> Scheduler | None:
    """Once every worker has reported, or it stops vLLM with one reason. None if ucm only traces."""
    for worker in workers:
        if not isinstance(worker, Handshake):
            raise Refusal("the connector around it hides its workers. Use vLLM's MultiConnector.")
        if worker.refusal:
            raise Refusal(worker.refusal)
    if workers[0].host != this_host(config):
        raise Refusal(
            f"the first worker runs on {workers[0].host} and its scheduler on {this_host(config)}, "
            "so they cannot share a RAM tier. Start vLLM on a host that has some of its GPUs."
        )
    if settings.only_traces:
        return None
    parallel = config.parallel_config
    replicas = getattr(config.device_config, "ucm_replicas", parallel.data_parallel_size_local)
    ranks = Ranks(
        dp_rank=parallel.data_parallel_index,
        is_first_on_host=not parallel.data_parallel_rank_local,
        replicas_on_host=max(1, replicas),
    )
    events = Events(ranks, page_size(config, manager.kv_cache_config), recorder.metrics(ranks))
    try:
        for worker in workers:
            if worker.failure:
                raise StoreError(worker.failure)
        return _open(config, manager, settings, workers, events)
    except StoreError as error:
        if settings.on_error == "stop":
            raise Refusal(f"{error} To serve uncached instead, set UCM_ON_ERROR=bypass.") from None
        logger.error("Serving without ucm's cache, as UCM_ON_ERROR=bypass: %s", error)
        return Scheduler(manager, (), len(workers), no_cache(events), NoIdentity(), events)


def _open(
    config: Any, manager: Any, settings: Settings, workers: Sequence[Handshake], events: Events
) -> Scheduler:
    tables = {table.format.pool: table for worker in workers for table in worker.tables}
    ordered = sorted(tables.values(), key=lambda table: table.window is not None)
    ingredients = merge_ranks([worker.ingredients for worker in workers])
    ingredients["page_size"] = str(events.page_size)
    if len(checkpoints := dict.fromkeys(w.checkpoint for w in workers if w.checkpoint)) > 1:
        ingredients["files_of_hosts"] = digest(list(checkpoints))  # Each host's weights count.
    identity = Identity(config, settings, manager.block_pool, ingredients)
    formats = formats_of(t for w in workers if w.host == workers[0].host for t in w.tables)
    paths = [worker.path for worker in workers]
    cache = open_scheduler_side(settings, formats, lambda: identity.namespace, events, paths)
    if not VLLM.is_tested():
        cache.requests.recheck_first(FIRST_RECHECKS)
    cache.start(engine_facts(config, manager.kv_cache_config))
    deputies = sum(worker.is_deputy for worker in workers)
    # A head needs chunks and a prefix cache. It would also delay replicas that step with this one.
    may_mix = config.scheduler_config.enable_chunked_prefill and manager.enable_caching
    may_mix &= config.parallel_config.data_parallel_size == 1
    return Scheduler(manager, ordered, len(workers), cache, identity, events, deputies, may_mix)


@contained("tracing a request", None)
def _trace_arrival(trace: TraceWriter, request: Any) -> None:
    trace.requested(_prompt_of(request))


@contained("tracing a request", None)
def _trace_end(trace: TraceWriter, request: Any) -> None:
    # The last token was sampled and never run, so it has no KV.
    if request.output_token_ids:
        trace.finished(_prompt_of(request), request.output_token_ids[:-1])


def _prompt_of(request: Any) -> Prompt:
    adapter = request.lora_request and request.lora_request.lora_name
    # All images have the same tokens. Later ones are left out, or a new one would hide all before.
    first_image = [feature.identifier for feature in request.mm_features[:1]]
    wishes = wishes_of(request)
    scope = request.cache_salt, adapter, first_image
    return Prompt(request.prompt_token_ids or (), scope, wishes.store)
