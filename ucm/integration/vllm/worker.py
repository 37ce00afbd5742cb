"""A worker's side: it copies what the scheduler has planned, and reports when that has ended.

No call waits for the GPU or for a layer, so vLLM keeps its full CUDA graphs and async scheduling.
"""

from __future__ import annotations

from array import array
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from vllm.distributed import get_pp_group, get_tp_group

from ucm.cache.base import (
    BatchLoad,
    Offload,
    PageRun,
    Pool,
    RequestLoad,
    Topology,
    no_cache,
    open_scheduler_side,
    open_worker_side,
)
from ucm.config import Settings
from ucm.identity import Namespace
from ucm.identity.memo import memo_folder
from ucm.integration.step_timer import StepTimer
from ucm.integration.vllm import refusals
from ucm.integration.vllm.adapters import HeldAdapters
from ucm.integration.vllm.hosts import Deputy, Place, find_place, this_host
from ucm.integration.vllm.identity import checkpoint_here
from ucm.integration.vllm.messages import (
    Acks,
    Handshake,
    Load,
    Plan,
    Prefills,
    Run,
    Save,
    formats_of,
)
from ucm.integration.vllm.metrics import Recorder
from ucm.integration.vllm.pools import (
    Description,
    UnsupportedCache,
    describe_pools,
    model_heads,
    page_size,
)
from ucm.ranks import Ranks
from ucm.store import StoreError, now
from ucm.store.usage import holds_pages_with
from ucm.telemetry.config_line import EngineFacts
from ucm.telemetry.events import Events
from ucm.telemetry.faults import contained
from ucm.transfer import TransferError

# With nothing to compute, a step waits for loads this short, which spares their requests a step.
BRIEF_LOAD_S = 0.05
_CLOCK_READINGS = 64  # The plan that came soonest among so many tells how the two clocks differ.


class Worker:
    def __init__(
        self, config: Any, cache_config: Any, settings: Settings, recorder: Recorder
    ) -> None:
        self._config = config
        self._cache_config = cache_config
        self._page_size = page_size(config, cache_config)
        self._settings = settings
        self._recorder = recorder
        self.handshake = Handshake(this_host(config))
        self.cache = no_cache(Events(Ranks(), 1))
        self.adapters = HeldAdapters(config.lora_config)
        self._ran: dict[int, bytes] = {}  # the adapters of this step
        self._place = Place()
        self._deputy: Deputy | None = None
        self._pools: dict[str, Pool] = {}
        self._namespace: Namespace | None = None
        self._loads: dict[str, BatchLoad] = {}
        self._saves: dict[int, Offload | None] = {}  # by number; None if it was skipped
        self._timer: StepTimer[Prefills] | None = None
        self._clock_leads: deque[float] = deque([0.0], _CLOCK_READINGS)  # of the scheduler's
        # Replicas that share experts step together. vLLM tells any others that they are alone.
        self._paces_others = config.parallel_config.data_parallel_size > 1

    def open(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """What goes wrong goes into the handshake, so that the scheduler says it once."""
        if self._settings.only_traces:
            return self._describe_for_trace(tensors)
        report, self._place = self.handshake, find_place(self._config)
        try:
            self._open(tensors)
        except UnsupportedCache as error:
            report.refusal = str(error)
        except (StoreError, TransferError) as error:
            report.failure = str(error)
        except Exception as error:
            report.failure = f"opening the cache failed with {error!r}."

    @contained("describing the pages for the trace", None)
    def _describe_for_trace(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._place = find_place(self._config)
        with suppress(UnsupportedCache):  # The trace then lacks the size of a page.
            self.handshake.tables = self._describe(tensors, as_in_0_2=False).tables

    def _describe(self, tensors: Mapping[str, torch.Tensor], as_in_0_2: bool) -> Description:
        tp, pp = get_tp_group(), get_pp_group()
        stage = f"@{pp.rank_in_group}of{pp.world_size}" if pp.world_size > 1 else ""
        topology = Topology(
            tp.rank_in_group,
            tp.world_size,
            self._place.tp_ranks,
            token_ranks=self._config.parallel_config.decode_context_parallel_size,
            token_run=self._config.parallel_config.cp_kv_cache_interleave_size,
        )
        layers = self._config.compilation_config.static_forward_context
        heads = model_heads(layers, as_in_0_2)
        return describe_pools(self._cache_config, tensors, topology, heads, stage=stage)

    def _open(self, tensors: Mapping[str, torch.Tensor]) -> None:
        tp, pp, report = get_tp_group(), get_pp_group(), self.handshake
        layers = self._config.compilation_config.static_forward_context
        found = self._describe(tensors, as_in_0_2=False)
        released = self._describe(tensors, as_in_0_2=True)
        # It takes more room, but its pages must still hit. Hosts could not agree on that.
        if released.shapes != found.shapes and not self._place.spans_hosts:
            options = self._settings.store_options(to_inspect=True)
            found = released if holds_pages_with(options, "shapes", released.shapes) else found
        self._pools = {pool.name: pool for pool in found.pools}
        backends = {layers[name].get_attn_backend().get_name() for name in tensors.keys() & layers}
        report.tables = found.tables
        report.ingredients = {"backend": ",".join(sorted(backends)), "shapes": found.shapes}
        ranks = Ranks(
            dp_rank=self._config.parallel_config.data_parallel_index,
            tp_rank=pp.rank_in_group * tp.world_size + tp.rank_in_group,
            is_designated=tp.is_first_rank and pp.is_first_rank,
            is_first_in_replica_on_host=False,  # The scheduler is.
            is_first_on_host=False,
        )
        events = Events(ranks, self._page_size, self._recorder.metrics(ranks))
        model = self._config.model_config
        scheme = model.quantization, getattr(model.hf_config, "quantization_config", "")
        pools = sorted(found.pools, key=lambda pool: not pool.format.chained)  # as `formats_of`
        self.cache = open_worker_side(
            self._settings, pools, 1, lambda: self._namespace, events, quantization=scheme
        )
        self.cache.start()
        if self._config.lora_config:
            HeldAdapters.watch(memo_folder(self._settings))
        report.path = self.cache.copies.path
        if ranks.is_designated:
            self._timer = StepTimer(found.pools[0].layout.device, pp.world_size)
        if self._place.is_deputy:
            self._open_deputy(ranks)
        if self._place.is_deputy or (self._place.spans_hosts and ranks.is_designated):
            report.checkpoint = checkpoint_here(self._config, self._settings)

    def _open_deputy(self, ranks: Ranks) -> None:
        report, is_first = self.handshake, self._place.is_first_on_host
        ranks = replace(ranks, is_first_in_replica_on_host=True, is_first_on_host=is_first)
        events = Events(ranks, self._page_size, self._recorder.metrics(ranks))
        cache = open_scheduler_side(
            self._settings.model_copy(update={"recheck_rate": 0}),  # The scheduler chooses those.
            formats_of(report.tables),
            lambda: self._namespace,
            events,
            [report.path],
        )
        self._deputy, report.is_deputy = Deputy(cache), True
        cache.start(engine_facts(self._config, self._cache_config))

    def start_loads(self, plan: Plan) -> None:
        self._adopt_namespace(plan)
        self._ran |= self.adapters.check(plan.adapters)
        if self._deputy and plan.orders:
            self._deputy.receive(plan.orders)
        self.cache.copies.compare(plan.rechecks)
        for load in plan.loads:
            request = self._prepare(load) or RequestLoad(load.rid, failure="pages_lost")
            self._loads[load.rid] = self.cache.copies.load([request])
        if plan.loads and not plan.has_forward and not self._paces_others:
            self._finish_brief_loads()
        if self._timer and plan.prefills:
            self._timer.begin()

    def ended_loads(self) -> dict[str, bool]:
        """Whether each load that has ended since the last call succeeded."""
        ended = [rid for rid, batch in self._loads.items() if batch.copy.done()]
        return {rid: self.cache.copies.verdict(self._loads.pop(rid)) for rid in ended}

    def start_saves(self, plan: Plan) -> None:
        """Call it once the step's forward pass is queued. The copies wait for it on the GPU."""
        if self._timer and plan.prefills:
            self._timer.end(plan.prefills)
        self._adopt_namespace(plan)
        if self._place.is_away:
            self._clock_leads.append(plan.made_at - now())
        for save in plan.saves:
            label, runs = save.label, self._runs_to_save(save)
            # By a clock that is ahead, a request from before a deletion would seem to follow it.
            if (lead_s := max(self._clock_leads)) > 0:
                label = replace(label, asked_at=label.asked_at - lead_s)
            self._saves[save.number] = self.cache.copies.offload(runs, label) if runs else None

    def ended_saves(self) -> Counter[int]:
        self.cache.copies.poll()
        ended = [n for n, save in self._saves.items() if not save or save.is_stored is not None]
        for number in ended:
            del self._saves[number]
        return Counter(ended)

    def acks(self) -> Acks | None:
        saves, steps = self.ended_saves(), (self._timer and self._timer.take()) or []
        ran, self._ran = self._ran, {}
        answers = self._deputy.step() if self._deputy else []
        if not (saves or steps or ran or answers):
            return None
        copies = self.cache.copies
        return Acks(saves, steps, copies.path.page_s, ran, answers, copies.take_comparisons())

    def finish_copies(self) -> None:
        """Then no block is read or written. The next step reports the loads."""
        for batch in self._loads.values():
            batch.copy.finish()
        self.cache.copies.drain()

    def close(self) -> None:
        for batch in self._loads.values():
            batch.copy.finish()
        self.ended_loads()
        if self._deputy:
            self._deputy.cache.close()
        self.cache.close()

    def _finish_brief_loads(self) -> None:
        """Loads share a stream, so a wait for one is a wait for all that came before it."""
        running = [batch for batch in self._loads.values() if not batch.copy.done()]
        size_bytes = sum(batch.size_bytes for batch in running)
        if size_bytes < BRIEF_LOAD_S * self.handshake.path.bytes_per_s:
            for batch in running:
                batch.copy.finish()

    def _adopt_namespace(self, plan: Plan) -> None:
        if (plan.loads or plan.saves or plan.orders) and plan.namespace != self._namespace:
            self._namespace = plan.namespace

    @contained("preparing a load", None)
    def _prepare(self, load: Load) -> RequestLoad | None:
        if load.claim is None or (load.adapter and not self.adapters.would_run(load.adapter)):
            return None
        request = self.cache.copies.prepare(load.claim, self._page_runs(load.runs))
        if request and request.hit and self._place.is_away:  # The claim is of the scheduler's host.
            request.tiers = request.hit.tiers()
        return request

    @contained("an offload", None)
    def _runs_to_save(self, save: Save) -> list[PageRun]:
        return self._page_runs(save.runs) if self.adapters.is_pure.get(save.adapter) else []

    def _page_runs(self, runs: Sequence[Run]) -> list[PageRun]:
        """The runs of this pipeline stage's pools."""
        return [
            PageRun(self._pools[run.pool], run.keys, _tensor(run.blocks), run.parent)
            for run in runs
            if run.blocks and run.pool in self._pools
        ]


def _tensor(blocks: list[int]) -> torch.Tensor:
    """`torch.tensor` takes several times as long, and lets go of the GIL."""
    return torch.frombuffer(array("q", blocks), dtype=torch.int64)


def engine_facts(config: Any, cache_config: Any) -> EngineFacts:
    blocks_tokens = cache_config.num_blocks * page_size(config, cache_config)
    return EngineFacts(
        name="vllm",
        version=refusals.installed_version(),
        device_tokens=config.cache_config.kv_cache_size_tokens or blocks_tokens,
        load_mode="async",
        staging="background",
        page_size_advice="--block-size 16 or more",
    )
