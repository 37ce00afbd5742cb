"""Carries a request's wishes and salt past an engine's HTTP routes, many of which drop them.

They are read from the body before any route sees it, and wait in a context variable. Where all
requests leave for the scheduler, the integration attaches them as a `Stamp`. Whatever breaks that
chain leaves a request that stores nothing: a body that is not JSON, a route that hands its work to
another thread, or a front end that ucm is not loaded into.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NotRequired, TypedDict

import msgspec
from starlette.routing import Router

from ucm.cache.base import Wishes, read_wishes
from ucm.integration import envelopes
from ucm.integration.patching import Original, wrap
from ucm.integration.replies import Reply
from ucm.logger import init_logger

logger = init_logger(__name__)

_SPELLINGS = ("custom_params", "kv_transfer_params")
_FIELDS = (*_SPELLINGS, "sampling_params", "store", "cache_salt")
# Only the engines' own apps have one of these. A program's app passes wishes on by itself.
_ENGINE_STATE = ("engine_client", "openai_serving_chat")

Receive = Callable[[], Awaitable[dict[str, Any]]]


class Stamp(TypedDict):
    """It is flat, which is all that SGLang sends to a scheduler."""

    store: bool
    keep_s: float
    salt: str | None
    kv_hints: NotRequired[str]  # as JSON


@dataclass
class _Call:
    """One use of a route. `fields` are those of its body that ucm reads, once it has read them."""

    fields: dict[str, Any] | None = None
    kv_hints: str = ""
    header: tuple[str, Callable[[], object]] | None = None
    reply: Reply = field(default_factory=Reply)


_call: ContextVar[_Call] = ContextVar("ucm_call")
_serves_http = False


def install() -> None:
    wrap(Router, "__call__", serve)


def stamp(params: Mapping[str, Any], salt: str | None) -> Stamp:
    """In the front end. `params` holds the wishes that the engine has carried, by spelling."""
    call = _call.get(_Call())
    body = call.fields if _serves_http else {}
    if body is None:
        return Stamp(store=False, keep_s=0.0, salt=salt)
    store, keep_s = _asked(body, params)
    # The body's salt names the tenant even where a route has mixed something into it.
    given = body.get("cache_salt")
    if given and isinstance(given, str):
        salt = given
    stamped = Stamp(store=store and bool(salt or not given), keep_s=keep_s, salt=salt)
    if call.kv_hints and (salt or not given):
        stamped["kv_hints"] = call.kv_hints
    return stamped


def add_header(name: str, value: Callable[[], object]) -> None:
    """In the front end. The response gets this header, with what `value` then returns as JSON."""
    _call.get(_Call()).header = name, value


def note_request(request_id: str) -> None:
    """In the front end. The log then ties this request to the id of the response."""
    _call.get(_Call()).reply.request_ids.append(request_id)


def wishes_of(stamped: object, params: object, salt: str | None, request: object = None) -> Wishes:
    """In the scheduler. `params`, `salt` and `request` are what the engine has carried."""
    kv_hints = getattr(request, "kv_hints", None)
    if isinstance(stamped, Mapping):
        kv_hints = kv_hints or stamped.get("kv_hints")
        params = {"ucm": {name: stamped.get(name) for name in ("store", "keep_s")}}
        salt = str(stamped.get("salt") or "")
    elif not (isinstance(params, Mapping) and "ucm" in params):
        logger.warning_once(
            "Some requests come through a front end that ucm is not loaded into, which may drop an "
            'opt-out. They are stored only if they bring the wish {"ucm": {"store": true}}'
        )
        params = {"ucm": {"store": False}}
    return read_wishes(params, salt, kv_hints, getattr(request, "session_id", None))


def _asked(*sources: Mapping[str, Any]) -> tuple[bool, float]:
    """Any opt-out wins. Only a wish to store overrides OpenAI's own `"store": false`."""
    places = (*sources, *(source.get("sampling_params") for source in sources))
    given = [each.get(name) for each in places if isinstance(each, Mapping) for name in _SPELLINGS]
    spelt = [each if isinstance(each, Mapping) else {"ucm": each} for each in given if each]
    wishes = [read_wishes(each, None) for each in spelt]
    store = all(each.store for each in wishes)
    if store and any(source.get("store") not in (None, True) for source in sources):
        store = any("store" in (each.get("ucm") or ()) for each in spelt)
    return store, max((each.label.keep_s for each in wishes), default=0.0)


async def serve(original: Original, router: Any, scope: Any, receive: Receive, send: Any) -> None:
    """The hook of Starlette's router, which sees a body as every middleware has left it."""
    global _serves_http
    state = getattr(scope.get("app"), "state", None)
    if not any(hasattr(state, name) for name in _ENGINE_STATE):
        return await original(router, scope, receive, send)
    _serves_http, call = True, _Call()
    is_upload = (b"content-type", b"multipart/") in (
        (name, value[:10].lower()) for name, value in scope.get("headers", ())
    )

    async def receive_whole() -> dict[str, Any]:
        chunks = []
        while (message := await receive())["type"] == "http.request":
            chunks.append(message.get("body", b""))
            if not message.get("more_body"):
                return message | {"body": _read(call, b"".join(chunks), scope.get("route"))}
        return message

    def send_with_header(message: dict[str, Any]) -> Any:
        if call.header and message["type"] == "http.response.start":
            header = call.header[0].encode(), msgspec.json.encode(call.header[1]())
            message = message | {"headers": [*message.get("headers", ()), header]}
        if not call.reply.head:
            call.reply.log(message.get("body", b""))
        return send(message)

    token = _call.set(call)
    try:
        await original(router, scope, receive if is_upload else receive_whole, send_with_header)
    finally:
        _call.reset(token)
        call.reply.log()


def _read(call: _Call, body: bytes, route: Any) -> bytes:
    """Returns the body that the route gets. The prompt is passed over, and not parsed twice."""
    try:
        whole: dict[str, Any] = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
        fields = {name: msgspec.json.decode(whole[name]) for name in _FIELDS if name in whole}
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return body
    call.fields = fields
    if "kv_hints" in whole:
        call.kv_hints = envelopes.text_of(whole["kv_hints"])
        if not envelopes.is_harmless(whole):
            del whole["kv_hints"]
            body = msgspec.json.encode(whole)
    body_field = getattr(route, "body_field", None)
    model: Any = body_field and body_field.field_info.annotation
    if not (fields or "kv_hints" in whole) or not hasattr(model, "model_fields"):
        return body
    declared, changed = model.model_fields, dict(whole)
    if model.model_config.get("extra") != "allow":  # Some routes refuse a field that they lack.
        ours = {*fields, "kv_hints"}
        changed = {name: whole[name] for name in whole if name in declared or name not in ours}
    if not _asked(fields)[0]:  # vLLM's /render routes pass their own spelling on to another server.
        for name in filter(declared.__contains__, _SPELLINGS):
            if isinstance(own := fields.get(name) or {}, dict):
                changed[name] = own | {"ucm": {"store": False}}
    return body if changed == whole else msgspec.json.encode(changed)
