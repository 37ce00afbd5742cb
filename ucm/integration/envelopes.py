"""Keeps the `kv_hints` of an HTTP body from failing its request. ucm/cache/hints.py reads them.

SGLang's /generate refuses a request whose envelope it dislikes. So an engine gets only envelopes of
a plain form, for the sake of whoever else reads them there, and ucm carries its own copy.
"""

from __future__ import annotations

from collections.abc import Mapping

import msgspec
from msgspec import Raw, Struct

from ucm.logger import init_logger

logger = init_logger(__name__)

MOST_BYTES = 1 << 20

_Scalar = str | int | float | bool | None


class _Action(Struct, forbid_unknown_fields=True):
    action_id: str
    action_type: str
    action_version: str
    payload: dict[str, _Scalar | list[_Scalar]] = {}


class _Envelope(Struct, forbid_unknown_fields=True):
    protocol_version: str
    message_id: str
    actions: list[_Action] = []


def text_of(kv_hints: Raw) -> str:
    """Empty for a list, which has an envelope for each prompt: SGLang deals those out itself."""
    if len(kv_hints) > MOST_BYTES:
        logger.warning_limit('A request\'s "kv_hints" are ignored: they are larger than 1 MiB')
        return ""
    text = bytes(kv_hints).decode(errors="replace")
    return "" if text.startswith(("[", "null")) else text


def is_harmless(body: Mapping[str, Raw]) -> bool:
    """Whether SGLang would accept the body's `kv_hints`, and could send them to its scheduler."""
    if len(body["kv_hints"]) > MOST_BYTES:
        return False
    try:
        hints = msgspec.json.decode(body["kv_hints"], type=_Envelope | list[_Envelope | None])
        msgspec.msgpack.encode(hints)
        return not isinstance(hints, list) or len(hints) == _batch_size(body)
    except (msgspec.MsgspecError, ValueError, OverflowError):
        return False


def _batch_size(body: Mapping[str, Raw]) -> int | None:
    """None for one prompt. Raises an error if that is not a list of tokens."""
    for name in ("text", "input_ids"):
        if prompts := msgspec.json.decode(body.get(name, b"null"), type=list[Raw] | None):
            return len(prompts) if bytes(prompts[0])[:1] in (b'"', b"[") else None
    return None
