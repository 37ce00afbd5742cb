"""ucm beside other KV connectors, such as the one that takes KV from a prefill to a decode server.

vLLM runs them all under its `MultiConnector`, which gives each a configuration of its own. ucm
comes last: the first connector with a hit loads it, and a prefill server's may shorten the prompt.

This module does not import vLLM, because `activation` reads it even while ucm is off.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ucm.integration.patching import find
from ucm.integration.plugin import SWITCH, Refusal

if TYPE_CHECKING:
    from ucm.cache.base import Wishes

CONNECTOR = "UCMConnector"
CONNECTOR_MODULE = "ucm.integration.vllm.ucm_connector"
_MULTI = "MultiConnector"
_MULTI_MODULE = "vllm.distributed.kv_transfer.kv_connector.v1.multi_connector"
_OURS = {"kv_connector": CONNECTOR, "kv_role": "kv_both"}

Entry = dict[str, Any]  # one connector's fields of `KVTransferConfig`


def _entries(transfer: Any) -> tuple[Entry | None, list[Entry]]:
    """ucm's entry in a `KVTransferConfig`, and those of the other connectors."""
    if transfer is None or transfer.kv_connector is None:
        return None, []
    if transfer.kv_connector == _MULTI:
        entries = list(transfer.kv_connector_extra_config.get("connectors", ()))
    else:
        entries = [dataclasses.asdict(transfer)]
        del entries[0]["engine_id"]  # It is inherited, and each replica adds its rank to it.
    ours = [entry for entry in entries if entry.get("kv_connector") == CONNECTOR]
    return next(iter(ours), None), [entry for entry in entries if entry not in ours]


def _of(transfer: Any, entries: list[Entry]) -> Any:
    """`transfer` for these connectors. Models read its role, so all else in it stays."""
    if transfer.kv_connector != _MULTI:
        transfer = dataclasses.replace(
            transfer,
            kv_connector=_MULTI,
            kv_connector_module_path=None,
            kv_connector_extra_config={},
        )
    extra = transfer.kv_connector_extra_config | {"connectors": entries}
    return dataclasses.replace(transfer, kv_connector_extra_config=extra)


def names_ucm(transfer: Any) -> bool:
    return _entries(transfer)[0] is not None


def with_ucm(transfer: Any) -> Any:
    """The operator's `KVTransferConfig`, which may be None, with ucm in it. Raises Refusal."""
    from vllm.config import KVTransferConfig

    named, others = _entries(transfer)
    ours = _OURS | (named or {}) | {"kv_connector_module_path": CONNECTOR_MODULE}
    if not others:
        return KVTransferConfig(**ours | {"engine_id": transfer and transfer.engine_id})
    if any(entry.get("kv_connector") == "DecodeBenchConnector" for entry in others):
        raise Refusal(f"DecodeBenchConnector makes up KV, which ucm would store. Unset {SWITCH}.")
    if find(f"{_MULTI_MODULE}:MultiKVConnectorHandshakeMetadata") is None:
        raise Refusal(
            "this vLLM lets only one KV connector hear from the workers at start-up. To run ucm "
            "beside another, install vLLM 0.35 or newer."
        )
    return _of(transfer, [*others, ours])


def without_ucm(transfer: Any) -> Any:
    ours, others = _entries(transfer)
    if ours is None:
        return transfer
    return _of(transfer, others) if others else None


def own_config(config: Any) -> Any:
    """The `VllmConfig` that ucm's connector gets, or None if `config` does not name ucm."""
    ours, others = _entries(config.kv_transfer_config)
    if ours is None or not others:
        return ours and config
    own = copy.copy(config)
    own.kv_transfer_config = type(config.kv_transfer_config)(**ours)
    return own


def own_connector(connector: Any) -> Any:
    """ucm's connector, given the one that vLLM drives. None if ucm is not among them."""
    connectors = getattr(connector, "sub_connectors", [connector])
    return next((each for each in connectors if hasattr(each, "ucm_worker")), None)


def own_scheduler(connector: Any) -> Any:
    return getattr(own_connector(connector), "ucm_scheduler", None)


def is_prefilled_elsewhere(request: Any) -> bool:
    """Whether the whole prompt's KV is about to come from a prefill server."""
    return bool(_handed_over(request).get("do_remote_prefill"))


def hides_media(request: Any) -> bool:
    """A decode server may get only an image's positions, and then no hash covers the image."""
    return bool(_handed_over(request).get("mrope_position_delta")) and not request.mm_features


def wishes_to_hand_over(request: Any, wishes: Wishes) -> dict[str, Any] | None:
    """For a prefill server's reply, with which a proxy replaces what the client has sent."""
    store, keep_s = wishes.store, wishes.label.keep_s
    if _handed_over(request).get("do_remote_decode") and (keep_s or not store):
        return {"ucm": {"store": store, "keep_s": keep_s}}
    return None


def _handed_over(request: Any) -> Mapping[str, Any]:
    params = request.kv_transfer_params
    return params if isinstance(params, Mapping) else {}


def recompute_ours(original: Callable[..., set[str]], scheduler: Any, failed: set[str]) -> set[str]:
    """vLLM's one policy for failed loads, by default an error to the client, is for the others."""
    ours = own_scheduler(scheduler.connector)
    recomputed = {rid for rid in failed if ours and rid in ours.parked}
    policy, scheduler.recompute_kv_load_failures = scheduler.recompute_kv_load_failures, True
    try:
        original(scheduler, recomputed)
    finally:
        scheduler.recompute_kv_load_failures = policy
    return original(scheduler, failed - recomputed)
