"""A vLLM plugin that lets a test steer the server, as steering_plugin.py does for SGLang.

Orders run in the scheduler's process at the next reset of the prefix cache. Besides `patch` they
see `engine`, `connector` and `in_workers(source)`, whose source sees the worker's `connector`.
Each reply also says how many tokens vLLM itself counted as local and as external hits.
"""

import contextlib
import functools
import json
import os
import socket
import sys
from pathlib import Path
from unittest import mock

patches = contextlib.ExitStack()
orders_done = 0


def register():
    from vllm.distributed.device_communicators import shm_broadcast
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.request import Request

    reset, free = EngineCore.reset_prefix_cache, Scheduler._free_request
    take_stats, create = Request.take_prefill_stats, KVConnectorFactory.create_connector

    @functools.wraps(reset)  # The probe of an untested vLLM reads its parameters.
    def reset_and_obey(engine, *args, **named):
        succeeded = reset(engine, *args, **named)
        if succeeded:
            run_new_orders(engine)
        return succeeded

    def keep_stats(request):
        request.kept_stats = request.prefill_stats or request.kept_stats
        return take_stats(request)

    def free_with_stats(scheduler, request, *args, **named):
        stats = request.prefill_stats or request.kept_stats
        hits = {"device": stats.num_local_cached_tokens, "host": stats.num_external_cached_tokens}
        params, more = free(scheduler, request, *args, **named)
        return hits | (params or {}), more

    def keeping_tensors(*args, **named):
        connector = create(*args, **named)

        def keep(tensors, register=connector.register_kv_caches):
            ours(connector).kept_tensors = tensors
            register(tensors)

        connector.register_kv_caches = keep
        return connector

    # On a busy machine an idle worker can miss its wake-up, and vLLM looks again only after 5 s.
    shm_broadcast.SHM_READER_RECHECK_INTERVAL_MS = 50
    KVConnectorFactory.create_connector = keeping_tensors
    EngineCore.reset_prefix_cache = reset_and_obey
    Request.take_prefill_stats = keep_stats
    Scheduler._free_request = free_with_stats
    keep_to_loopback()


def keep_to_loopback():
    for module in ("torch.distributed.rendezvous", "vllm.distributed.utils"):
        sys.modules[module].TCPStore = store_on_named_host


def store_on_named_host(host_name, port, **options):
    """Left alone, the store at which torch's ranks meet listens on every address."""
    from torch.distributed import TCPStore

    if options.get("is_master") and options.get("master_listen_fd") is None:
        listener = socket.create_server((host_name, port))
        port, options["master_listen_fd"] = listener.getsockname()[1], listener.detach()
    return TCPStore(host_name, port, **options)


def ours(connector):
    """ucm comes last in a `MultiConnector`."""
    return getattr(connector, "sub_connectors", [connector])[-1]


def run(source, variables):
    names = {
        "patch": lambda *target: patches.enter_context(mock.patch.object(*target)),
        "patch_dict": lambda *target: patches.enter_context(mock.patch.dict(*target)),
        "undo_patches": patches.close,
    }
    exec(source, names | variables)


def run_in_worker(worker, source, variables):
    from vllm.distributed.kv_transfer import kv_transfer_state

    connector = ours(kv_transfer_state._KV_CONNECTOR_AGENT)
    run(source, {"worker": worker, "connector": connector} | variables)


def run_new_orders(engine):
    global orders_done
    for line in Path(os.environ["_UCM_ORDERS"]).read_text().split("\n")[:-1][orders_done:]:
        orders_done += 1
        source, variables = json.loads(line)

        def in_workers(source, variables=variables):
            engine.model_executor.collective_rpc(run_in_worker, args=(source, variables))

        names = {"engine": engine, "connector": ours(engine.scheduler.connector)}
        run(source, names | {"in_workers": in_workers} | variables)
