"""The way of a request's wishes and salt from SGLang's tokenizer to its scheduler.

The stamp travels in `custom_params`, which requests for embeddings have too.
"""

from __future__ import annotations

from typing import Any

from ucm.cache.base import Wishes
from ucm.config.settings import RECEIPT
from ucm.integration import routes
from ucm.integration.patching import Original
from ucm.integration.sglang.activation import activate

_STAMP = "ucm_stamp"


def stamp(original: Original, manager: Any, request: Any, *args: Any, **named: Any) -> Any:
    tokenized = original(manager, request, *args, **named)
    params, salt = tokenized.sampling_params, getattr(tokenized, "cache_salt", None)
    stamped = routes.stamp({"custom_params": params.custom_params}, salt)
    params.custom_params = {**(params.custom_params or {}), _STAMP: stamped}
    routes.note_request(request.rid)
    if RECEIPT in request.rid:
        told = manager.rid_to_state[request.rid].customized_info_accumulated
        routes.add_header(RECEIPT, lambda: told.get(RECEIPT, [None])[0])
    return tokenized


def hand_out(
    original: Original,
    manager: Any,
    meta_info: Any,
    state: Any,
    customized_info: dict[str, Any],
    index: int,
    *more: Any,
    **named: Any,
) -> None:
    """SGLang would give every other reply of a receipt's batch an empty one, whoever sent it."""
    info = {k: rows for k, rows in customized_info.items() if k != RECEIPT or any(rows[index])}
    original(manager, meta_info, state, info, index, *more, **named)


def stamp_of(message: Any) -> dict[str, Any]:
    """Empty for a message to the scheduler that is no request, or that has no stamp."""
    params = getattr(getattr(message, "sampling_params", None), "custom_params", None)
    return params[_STAMP] if params and isinstance(params.get(_STAMP), dict) else {}


def make_request(original: Original, req: Any, *args: Any, **named: Any) -> None:
    """Restores a salt that the route has dropped, which keeps tenants apart on the GPU too."""
    params = named.get("sampling_params") or args[3]
    stamped = (params.custom_params or {}).get(_STAMP)
    if isinstance(stamped, dict) and not named.get("cache_salt"):
        if stamped.get("salt"):
            named["cache_salt"] = str(stamped["salt"])
        named.setdefault("extra_key", stamped.get("extra_key"))
    original(req, *args, **named)


def wishes_of(req: Any) -> Wishes:
    params = req.sampling_params.custom_params or {}
    # SGLang 1.0 mixes a request's images into `cache_salt`, and keeps the client's own apart.
    salt = getattr(req, "_user_cache_salt", req.cache_salt)
    return routes.wishes_of(params.get(_STAMP), params, salt, req)


def ask_prefill_again(original: Original, req: Any) -> dict[str, Any]:
    """A decode server sends a retracted request back to its prefill server as a new one."""
    body = original(req)
    body["sampling_params"]["custom_params"] = {"ucm": {"store": wishes_of(req).store}}
    return body


class _Activation:
    def __reduce__(self) -> tuple[Any, ...]:
        return activate, ()


def brief_front_end(original: Original, sender: Any) -> dict[str, Any]:
    """Loads ucm into a front end that has not run the plugin, and so would stamp no request.

    That happens when a program names the linker in its arguments, without the switch.
    """
    return original(sender) | {"ucm": _Activation()}


def brief_tokenizers(original: Original, briefing: tuple[Any, ...], name: str) -> Any:
    """Tokenizer workers of 0.5.23 load no plugin, but each unpickles this before it serves."""
    *arguments, scheduler_info = briefing
    return original((*arguments, scheduler_info | {"ucm": _Activation()}), name)
