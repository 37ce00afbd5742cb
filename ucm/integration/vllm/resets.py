"""Gives back the blocks that are in use only because of ucm, so that vLLM can reset its cache.

A reset needs every block to be free, and a pause or a sleep includes one. Beside running requests,
blocks are held by saves, by requests that are parked for a load, and by vLLM itself: with any
connector that loads, it frees a block only once the steps in flight have ended.

`engine` is vLLM's `EngineCore`, between two of its steps.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.v1.request import RequestStatus

from ucm.integration.vllm.messages import Plan
from ucm.integration.vllm.scheduler import Scheduler
from ucm.integration.vllm.siblings import own_connector, own_scheduler


@contextlib.contextmanager
def blocks_given_back(engine: Any, preempts: bool) -> Iterator[None]:
    """`preempts` says whether the reset takes the blocks of unfinished requests too."""
    vllm, ours = engine.scheduler, own_scheduler(engine.scheduler.connector)
    finish_copies(engine, preempts)
    for request in filter(None, map(vllm.requests.get, ours.parked)):
        if preempts or request.is_finished():
            # This is what a failed load leaves. The request is then matched afresh.
            vllm.kv_cache_manager.free(request)
            request.num_computed_tokens = 0
            if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
                vllm.failed_recving_kv_req_ids.add(request.request_id)
    ended_steps = vllm.processed_step_seq
    if not _another_connector_loads(vllm.connector):
        vllm.processed_step_seq = vllm.sched_step_seq  # Our loads wait for those steps on the GPU.
        vllm._drain_deferred_frees()
    try:
        yield
    finally:
        vllm.processed_step_seq = ended_steps


def finish_copies(engine: Any, preempts: bool = False) -> None:
    """The saves of a step that is only half done cannot start. They go on, unless it `preempts`."""
    scheduler: Scheduler = own_scheduler(engine.scheduler.connector)
    if scheduler.has_copies:
        plan = Plan(saves=scheduler.saves.take(), namespace=scheduler.identity.namespace)
        unstarted = engine.model_executor.collective_rpc(_finish_in_worker, args=(plan, preempts))
        scheduler.saves.release_all(but=set().union(*unstarted))


def _finish_in_worker(_: Any, plan: Plan, preempts: bool) -> list[int]:
    connector = own_connector(get_kv_transfer_group())
    connector.ucm_worker.start_saves(plan)
    connector.ucm_worker.finish_copies()
    step = connector._connector_metadata or Plan()
    if preempts:
        step.saves = ()
    return [save.number for save in step.saves]


def _another_connector_loads(connector: Any) -> bool:
    return any(each.has_unordered_loads for each in getattr(connector, "sub_connectors", ()))
