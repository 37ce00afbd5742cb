"""Opens what a linker needs, so that all ranks of a replica start, bypass or stop together."""

from __future__ import annotations

from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from sglang.srt.arg_groups.overrides import resolved_view
from sglang.srt.mem_cache.utils import get_hash_str

from ucm.config import Settings, SettingsError, load_settings
from ucm.integration.plugin import refuse_original_ucm
from ucm.integration.sglang import compat, patches
from ucm.integration.sglang.backend import Backend
from ucm.integration.sglang.identity import Identity, IdentityError
from ucm.integration.sglang.pools import PoolSet, UnsupportedPool, describe_pools
from ucm.integration.sglang.ranks import Ranks, Replica
from ucm.integration.sglang.refusals import option_problem
from ucm.integration.sglang.stopping import stop_replica
from ucm.logger import init_logger
from ucm.store import StoreError
from ucm.transfer import TransferError

logger = init_logger(__name__)

_has_served = False


@dataclass(frozen=True)
class Opened:
    """`backend` is None on every rank under UCM_ON_ERROR=bypass if any rank could not open it."""

    settings: Settings
    pools: PoolSet
    identity: Identity
    backend: Backend | None
    has_lower_tiers: bool


def open_all(
    server_args: Any,
    params: Any,
    components: Any,
    extra_config: Mapping[str, Any] | None,
    forward_stream: Any,
    ranks: Ranks,
    replica: Replica,
) -> Opened:
    global _has_served
    _check_engine(server_args, ranks, replica)
    problem = None
    try:
        settings = load_settings(extra_config)
        pools = describe_pools(params, components)
    except (SettingsError, UnsupportedPool) as error:
        problem = str(error)
    _stop_on_any(problem, ranks, replica)
    try:
        identity = Identity(server_args, params, settings, pools.ingredients)
    except IdentityError as error:
        problem = str(error)
    _stop_on_any(problem, ranks, replica)
    try:
        backend = _open_backend(settings, pools, identity, forward_stream, ranks, replica)
    except BaseException:
        identity.close()
        raise
    has_lower_tiers = backend is not None and any(replica.gather(backend.has_lower_tiers()))
    _has_served = True
    return Opened(settings, pools, identity, backend, has_lower_tiers)


def _check_engine(server_args: Any, ranks: Ranks, replica: Replica) -> None:
    """The plugin has usually checked all this already, but flags alone can bypass the plugin."""
    refuse_original_ucm()
    report = compat.report(check_features=True)
    _stop_on_any(report.problem or option_problem(resolved_view(server_args)), ranks, replica)
    if report.warning is not None and ranks.is_first_on_host:
        logger.warning_once(report.warning)
    patches.install()
    # SGLang compiles its page hasher on first use, which must not be a request's.
    get_hash_str(array("q", [0]), None, page_size=1)


def _open_backend(
    settings: Settings,
    pools: PoolSet,
    identity: Identity,
    forward_stream: Any,
    ranks: Ranks,
    replica: Replica,
) -> Backend | None:
    backend, problem = None, None
    try:
        backend = Backend(settings, pools, identity, forward_stream)
    except (StoreError, TransferError) as error:
        problem = str(error)
    except Exception as error:
        problem = f"opening the cache failed with {error!r}."
    reports = replica.gather((problem, settings.on_error))
    failures = [report for report in reports if report[0] is not None]
    if not failures:
        return backend
    if backend is not None:
        backend.close()
    for problem, on_error in failures:
        if on_error == "stop":
            _stop(f"{problem} To serve uncached instead, set UCM_ON_ERROR=bypass.", ranks, replica)
    if ranks.is_designated:
        logger.error("Serving without ucm's cache, as UCM_ON_ERROR=bypass: %s", failures[0][0])
    return None


def _stop_on_any(problem: str | None, ranks: Ranks, replica: Replica) -> None:
    for reported in replica.gather(problem):
        if reported is not None:
            _stop(reported, ranks, replica)


def _stop(problem: str, ranks: Ranks, replica: Replica) -> NoReturn:
    if _has_served:
        # SGLang answers a failed re-attach with this message, and goes on serving.
        raise RuntimeError(problem)
    stop_replica(problem, ranks, replica)
