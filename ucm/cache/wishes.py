"""Reads what a client asks of the cache for one request, in `{"ucm": {...}}`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ucm.logger import init_logger
from ucm.store import now
from ucm.store.labels import MAX_KEEP_S, Label, tenant_of

logger = init_logger(__name__)

_LMCACHE_OPT_OUT = "lmcache.skip_save"


class Wishes(NamedTuple):
    """With `store` false, the engine's integration must offload nothing that the request adds."""

    store: bool
    label: Label


def read_wishes(params: object, salt: str | None) -> Wishes:
    """Call it when the request arrives. `params` is whatever the client sent, and may be anything.

    Warnings never quote it, since it may hold the client's secrets.
    """
    store, keep_s = _read(params) if isinstance(params, Mapping) else (True, 0.0)
    return Wishes(store, Label(tenant_of(salt), keep_s if store else 0.0, now()))


def _read(params: Mapping[object, object]) -> tuple[bool, float]:
    wishes = params.get("ucm")
    if wishes is None:
        wishes = {}
    if not isinstance(wishes, Mapping):
        return _store_nothing('"ucm" must be an object, such as {"store": false}')
    # A misspelt "store" must not get a confidential prompt stored.
    if any(name not in ("store", "keep_s") for name in wishes):
        return _store_nothing('"ucm" may hold only "store" and "keep_s"')
    store, skip = wishes.get("store", True), params.get(_LMCACHE_OPT_OUT, False)
    if not isinstance(store, bool) or not isinstance(skip, bool):
        return _store_nothing(f'"store" and "{_LMCACHE_OPT_OUT}" must be true or false')
    return store and not skip, _keep_s(wishes.get("keep_s"))


def _keep_s(value: object) -> float:
    if isinstance(value, int | float) and not isinstance(value, bool) and value >= 0:
        return float(min(value, MAX_KEEP_S))
    if value is not None:
        logger.warning_limit(
            'A request\'s "keep_s" is ignored: it must be a number of seconds, such as 86400'
        )
    return 0.0


def _store_nothing(cause: str) -> tuple[bool, float]:
    logger.warning_limit(
        "A request's wish is not understood, so its pages are not stored: %s", cause
    )
    return False, 0.0
