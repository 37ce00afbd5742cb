"""Start-up, in its order: the weights load, SGLang makes its tree, and that opens the linker.

All ranks of a replica start, bypass or stop together.
"""

from __future__ import annotations

import secrets
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from sglang.srt.arg_groups.overrides import resolved_view
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed.utils import get_pp_indices
from sglang.srt.mem_cache.utils import get_hash_str
from sglang.srt.model_loader.utils import get_resolved_model_impl
from sglang.srt.runtime_context import get_memory, get_parallel, get_serving, process_model_config

from ucm.cache.base import (
    Cache,
    create_tier_in_background,
    no_cache,
    open_cache,
    set_device_memory_aside,
)
from ucm.config import Settings, SettingsError, load_settings
from ucm.integration.patching import Original
from ucm.integration.plugin import refuse_original_ucm
from ucm.integration.sglang import compat, hooks
from ucm.integration.sglang import events as kv_events
from ucm.integration.sglang.captures import Captures, find_captures
from ucm.integration.sglang.identity.identity import Identity
from ucm.integration.sglang.legacy import BlockingVote
from ucm.integration.sglang.length_limit import LengthLimit, length_limit
from ucm.integration.sglang.pools.base import KV, STATE, WINDOW, PoolSet, UnsupportedPool
from ucm.integration.sglang.pools.describe import describe_pools
from ucm.integration.sglang.ranks import Replica, current_ranks
from ucm.integration.sglang.refusals import WITHOUT_UCM, names_ucm, option_problem
from ucm.integration.sglang.reports import HEALTH_CHECK, Reports
from ucm.integration.sglang.votes import AllReduceVote, AloneVote, PipelineVote, Vote
from ucm.integration.versions import FIRST_RECHECKS, SGLANG
from ucm.logger import init_logger
from ucm.store import StoreError
from ucm.telemetry.config_line import EngineFacts
from ucm.telemetry.events import Events
from ucm.telemetry.faults import contained
from ucm.telemetry.metrics import RankMetrics
from ucm.telemetry.trace import open_trace
from ucm.transfer import TransferError

logger = init_logger(__name__)

_has_served = False


@dataclass(frozen=True)
class Opened:
    """Under UCM_ON_ERROR=bypass, `cache` is open on no rank if it failed on any."""

    pools: PoolSet
    identity: Identity
    replica: Replica
    stage: Replica  # the ranks of this tree, which without a pipeline are the whole replica
    cache: Cache
    vote: Vote
    limit: LengthLimit | None
    reports: Reports


def load_weights(original: Original, scheduler: Any) -> None:
    """Around the loading of the weights, after which SGLang sizes its pool."""
    settings = _early_settings()
    if settings is not None:
        if (problem := _model_problem(scheduler.server_args)) is not None:
            _replica_without_tree().stop(problem)
        create_tier_in_background(settings)
    original(scheduler)
    if settings is not None:
        runner = scheduler.tp_worker.model_runner
        set_device_memory_aside(settings, torch.device(runner.device, runner.gpu_id))


@contained("reading the settings early", None)
def _early_settings() -> Settings | None:
    options = get_memory()
    if not names_ucm(options):
        return None
    try:
        return load_settings(
            options.unified_cache_external_linker_config.get("linker_extra_config")
        )
    except SettingsError:
        return None  # The linker reads them again, and then stops all ranks together.


@contained("checking the model before its weights load", None)
def _model_problem(server_args: Any) -> str | None:
    """Foresees from the model's configuration what `make_tree` and `open_all` would refuse."""
    model = ModelConfig.from_server_args(server_args)
    if model.is_multimodal and get_resolved_model_impl(model).value == "transformers":
        return (
            "SGLang keeps no prefix cache for a multimodal model on its Transformers backend. "
            f"Choose a model that SGLang implements itself, or {WITHOUT_UCM}."
        )
    layers = {KV: model.full_attention_layer_ids, WINDOW: model.swa_attention_layer_ids}
    if (recurrent := mambaish_config(model)) is not None:
        layers[KV] = layers[KV] or recurrent.full_attention_layer_ids
        layers[STATE] = recurrent.mamba2_cache_params.layers
    try:
        length_limit(server_args, {KV, *(kind for kind, ids in layers.items() if ids)})
    except UnsupportedPool as error:
        return str(error)
    stages = get_parallel().pp_size
    spans = [range(*get_pp_indices(model.num_hidden_layers, n, stages)) for n in range(stages)]
    return _uneven_stages(
        [{kind for kind, ids in layers.items() if set(span) & set(ids or ())} for span in spans]
    )


def _replica_without_tree() -> Replica:
    parallel = get_parallel()
    groups = SimpleNamespace(
        attn_tp_cache_group=parallel.attn_tp_group.cpu_group,
        tp_cache_group=None,
        pp_size=parallel.pp_size,
    )
    return Replica(groups, all_stages=True)


def make_tree(original: Original, ctx: Any) -> Any:
    """Stops start-up if SGLang picks another kind of cache, for which it silently has no linker."""
    tree = original(ctx)
    if not names_ucm(get_memory()):
        return tree
    if tree.disable or getattr(tree, "linker", None) is None:
        Replica(ctx.params, all_stages=True).stop(
            f"SGLang keeps no prefix cache that ucm can extend for this model (it chose "
            f"{type(tree).__name__}{', disabled' if tree.disable else ''}). Change the flags "
            f"that its log names, or {WITHOUT_UCM}."
        )
    kv_events.follow(tree)
    return tree


def open_all(
    server_args: Any,
    params: Any,
    components: Any,
    extra_config: Mapping[str, Any] | None,
    forward_stream: Any,
) -> Opened:
    global _has_served
    replica = Replica(params, all_stages=True)
    _check_engine(server_args, replica)
    problem = None
    try:
        settings = load_settings(extra_config)
        captures = find_captures(params.page_size)
        pools = captures.added_to(describe_pools(params, components))
        limit = length_limit(server_args, components)
    except (SettingsError, UnsupportedPool) as error:
        problem = str(error)
    _stop_on_any(problem, replica)
    _stop_on_any(_uneven_stages(replica.gather({pool.source for pool in pools.pools})), replica)
    ingredients = pools.ingredients | (limit.rule.ingredients if limit else {})
    identity = Identity(server_args, params, settings, ingredients)
    ranks = current_ranks()
    metrics = None
    if params.enable_metrics:
        model_name = get_serving().served_model_name
        metrics = RankMetrics(ranks.labels(), ranks.is_designated, model_name=model_name)
    events = Events(ranks, params.page_size, metrics, unreported=(HEALTH_CHECK,))
    try:
        cache = _open_cache(settings, pools, captures, identity, events, forward_stream, params)
    except BaseException:
        identity.close()
        raise
    identity.before_weights_change = cache.leave_namespace
    stage = replica if params.pp_size == 1 else Replica(params)
    stage.share_memory()
    vote = _choose_vote(cache, replica)
    if not SGLANG.is_tested():
        cache.requests.recheck_first(FIRST_RECHECKS)
    cache.start(_engine_facts(server_args, pools))
    if limit is not None and ranks.is_first_on_host:
        logger.warning_once(limit.rule.notice)
    staged = replica.gather({(params.pp_rank, pool.format) for pool in pools.pools})
    formats = [fmt for _, fmt in sorted(set().union(*staged), key=repr)]
    trace = open_trace(settings, ranks, params.page_size, get_serving().served_model_name, formats)
    _has_served = True
    reports = Reports(cache, events, trace)
    return Opened(pools, identity, replica, stage, cache, vote, limit, reports)


def _check_engine(server_args: Any, replica: Replica) -> None:
    """The plugin has usually checked all this, but SGLang's flags select ucm without the plugin."""
    refuse_original_ucm()
    report = compat.report(hooks.missing())
    _stop_on_any(report.problem or option_problem(resolved_view(server_args)), replica)
    if report.warning is not None and current_ranks().is_first_on_host:
        logger.warning_once(report.warning)
    hooks.install()
    # SGLang compiles its page hasher on first use, which must not be a request's.
    get_hash_str(array("q", [0]), None, page_size=1)


def _uneven_stages(kinds: Sequence[set[str]]) -> str | None:
    """Why the pipeline cannot start, if a stage lacks a kind of pool that another has.

    SGLang handles a window differently on a stage that stores none, so the stages would disagree.
    """
    if not (lacking := min(set.union(*kinds) - set.intersection(*kinds), default=None)):
        return None
    return (
        f"one pipeline stage has no layer of the kind {lacking!r}, while another has. Give every "
        "stage a layer of each kind, with a smaller --pp-size or with SGLANG_PP_LAYER_PARTITION."
    )


def _open_cache(
    settings: Settings,
    pools: PoolSet,
    captures: Captures,
    identity: Identity,
    events: Events,
    forward_stream: Any,
    params: Any,
) -> Cache:
    if settings.only_traces:
        return no_cache(events, "uncacheable")
    cache, problem, replica = no_cache(events), None, Replica(params, all_stages=True)
    replica_id = Replica(params).gather(secrets.randbits(32))[0]
    try:
        model = process_model_config()
        cache = open_cache(
            settings,
            pools.pools,
            pools.num_layers,
            lambda: identity.namespace,
            events,
            replica_id=replica_id,
            forward_stream=forward_stream,
            quantization=(model.quantization, getattr(model.hf_config, "quantization_config", "")),
            open_copier=captures.open_copier,
        )
    except (StoreError, TransferError) as error:
        problem = str(error)
    except Exception as error:
        problem = f"opening the cache failed with {error!r}."
    reports = replica.gather((problem, settings.on_error))
    failures = [report for report in reports if report[0] is not None]
    if not failures:
        return cache
    cache.close()
    for problem, on_error in failures:
        if on_error == "stop":
            _stop(f"{problem} To serve uncached instead, set UCM_ON_ERROR=bypass.", replica)
    if events.ranks.is_designated:
        logger.error("Serving without ucm's cache, as UCM_ON_ERROR=bypass: %s", failures[0][0])
    return no_cache(events)


def _choose_vote(cache: Cache, replica: Replica) -> Vote:
    """Every rank of the replica chooses the same kind."""
    if not compat.can_hold_requests():
        return BlockingVote(cache, replica)
    if cache.is_open and get_parallel().pp_size > 1:
        return PipelineVote(cache, replica)
    if any(replica.gather(cache.requests.has_lower_tiers)):
        return (AloneVote if replica.is_alone else AllReduceVote)(cache, replica)
    return Vote(cache, replica)


def _engine_facts(server_args: Any, pools: PoolSet) -> EngineFacts:
    # SGLang assigns the linker's `load_mode` only after the linker has been built.
    config = server_args.unified_cache_external_linker_config or {}
    return EngineFacts(
        name="sglang",
        version=compat.installed_version(),
        device_tokens=pools.device_tokens,
        load_mode=config.get("load_mode") or "layer_wise",
        staging="background" if compat.can_hold_requests() else "blocking",
        page_size_advice="--page-size 64 (page_size=64 in a script)",
    )


def _stop_on_any(problem: str | None, replica: Replica) -> None:
    for reported in replica.gather(problem):
        if reported is not None:
            _stop(reported, replica)


def _stop(problem: str, replica: Replica) -> NoReturn:
    if _has_served:
        # SGLang answers a failed re-attach with this message, and goes on serving.
        raise RuntimeError(problem)
    replica.stop(problem)
