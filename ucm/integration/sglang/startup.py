"""Opens what a linker needs, so that all ranks of a replica start, bypass or stop together."""

from __future__ import annotations

from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from sglang.srt.arg_groups.overrides import resolved_view
from sglang.srt.mem_cache.utils import get_hash_str
from sglang.srt.runtime_context import get_parallel, get_serving

from ucm.cache.rank_cache import Bypass, Cache, RankCache
from ucm.config import Settings, SettingsError, load_settings
from ucm.integration.plugin import refuse_original_ucm
from ucm.integration.sglang import compat, patches, tracing
from ucm.integration.sglang.admission.base import Admission
from ucm.integration.sglang.admission.blocking import BlockingAdmission
from ucm.integration.sglang.admission.holding import HoldingAdmission
from ucm.integration.sglang.identity import Identity, IdentityError
from ucm.integration.sglang.length_limit import LengthLimit, length_limit
from ucm.integration.sglang.matches import HEALTH_CHECK
from ucm.integration.sglang.pipeline.admission import PipelineAdmission
from ucm.integration.sglang.pipeline.stages import stage_ingredients, uneven_stages
from ucm.integration.sglang.pools.base import PoolSet, UnsupportedPool
from ucm.integration.sglang.pools.describe import describe_pools
from ucm.integration.sglang.ranks import Replica, current_ranks
from ucm.integration.sglang.refusals import option_problem
from ucm.integration.sglang.slot_state.captures import Captures, find_captures
from ucm.integration.sglang.stopping import stop_replica
from ucm.logger import init_logger
from ucm.store import StoreError
from ucm.telemetry.config_line import EngineFacts
from ucm.telemetry.events import Events
from ucm.telemetry.metrics import RankMetrics
from ucm.telemetry.trace import open_trace
from ucm.transfer import TransferError

logger = init_logger(__name__)

_has_served = False


@dataclass(frozen=True)
class Opened:
    """Under UCM_ON_ERROR=bypass, `cache` is a `Bypass` on every rank if it failed on any."""

    pools: PoolSet
    identity: Identity
    replica: Replica
    cache: Cache
    admission: Admission
    length_limit: LengthLimit | None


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
        captures = find_captures(resolved_view(server_args), params.page_size)
        pools = captures.added_to(describe_pools(params, components))
        limit = length_limit(server_args, components)
    except (SettingsError, UnsupportedPool) as error:
        problem = str(error)
    _stop_on_any(problem, replica)
    _stop_on_any(uneven_stages(pools, replica), replica)
    ingredients = pools.ingredients | stage_ingredients(params)
    ingredients |= limit.rule.ingredients if limit else {}
    try:
        identity = Identity(server_args, params, settings, ingredients)
    except IdentityError as error:
        problem = str(error)
    _stop_on_any(problem, replica)
    ranks = current_ranks()
    metrics = None
    if params.enable_metrics:
        model_name = get_serving().served_model_name
        metrics = RankMetrics(ranks.labels(), ranks.is_designated, model_name=model_name)
    events = Events(ranks, params.page_size, metrics, unreported=(HEALTH_CHECK,))
    try:
        cache = _open_cache(settings, pools, captures, identity, events, forward_stream, replica)
    except BaseException:
        identity.close()
        raise
    identity.before_weights_change = cache.leave_namespace
    admission = _choose_admission(cache, pools, replica, events)
    cache.announce(_engine_facts(server_args, pools))
    if limit is not None and ranks.is_first_on_host:
        logger.warning_once(limit.rule.notice)
    tracing.trace_to(open_trace(settings, ranks, params.page_size, server_args.model_path))
    _has_served = True
    return Opened(pools, identity, replica, cache, admission, limit)


def _check_engine(server_args: Any, replica: Replica) -> None:
    """The plugin has usually checked all this, but SGLang's flags select ucm without the plugin."""
    refuse_original_ucm()
    report = compat.report(check_features=True)
    _stop_on_any(report.problem or option_problem(resolved_view(server_args)), replica)
    if report.warning is not None and current_ranks().is_first_on_host:
        logger.warning_once(report.warning)
    patches.install()
    # SGLang compiles its page hasher on first use, which must not be a request's.
    get_hash_str(array("q", [0]), None, page_size=1)


def _open_cache(
    settings: Settings,
    pools: PoolSet,
    captures: Captures,
    identity: Identity,
    events: Events,
    forward_stream: Any,
    replica: Replica,
) -> Cache:
    cache: Cache = Bypass()
    problem = None
    if settings.only_traces:
        return Bypass("uncacheable")
    try:
        cache = RankCache(
            settings,
            pools.pools,
            pools.num_layers,
            lambda: identity.namespace,
            events,
            forward_stream,
            captures.open_copier,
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
    return Bypass()


def _choose_admission(cache: Cache, pools: PoolSet, replica: Replica, events: Events) -> Admission:
    """Every rank of the replica chooses the same kind."""
    if not compat.can_hold_requests():
        return BlockingAdmission(cache, replica, events)
    if isinstance(cache, RankCache) and get_parallel().pp_size > 1:
        return PipelineAdmission(cache, pools, replica, events)
    if isinstance(cache, RankCache) and any(replica.gather(cache.has_lower_tiers)):
        return HoldingAdmission(cache, pools, replica, events)
    return Admission(cache, replica, events)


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
    stop_replica(problem, replica)
