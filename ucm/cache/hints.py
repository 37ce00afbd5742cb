"""Reads `kv_hints`, the envelope of actions that a router or an agent framework adds to a request.

vLLM defines the `cpu.*` actions and SGLang `kv.fetch`, and ucm takes all of them under either
engine. A hint is advice, so what is not understood is passed over. Warnings never quote a hint.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, MsgspecError, Struct

from ucm.logger import init_logger

logger = init_logger(__name__)

MOST_ACTIONS = 64
MOST_RETAINS = 4  # The scheduler goes through the prompt's pages for each.
MOST_FETCHED_PAGES = 16_384
# These two are vLLM's.
USUAL_LEASE_S, LONGEST_LEASE_S = 300.0, 3600.0


@dataclass(slots=True)
class Hints:
    """What one request's envelope asks for. Releases come before retains."""

    retains: dict[str, float] = field(default_factory=dict)  # the seconds of each lease
    releases: list[str] = field(default_factory=list)
    fetches: list[Sequence[int]] = field(default_factory=list)  # block hashes, without a sign
    store: bool = True


class _Envelope(Struct):
    protocol_version: Literal["0.1"]
    actions: Annotated[list[Any], Meta(max_length=MOST_ACTIONS)] = []


class _Action(Struct):
    action_id: str
    action_type: str
    action_version: str
    payload: dict[str, Any] = {}


class _Lease(Struct):
    lease_id: Annotated[str, Meta(min_length=1, max_length=256)]
    ttl_s: Annotated[float, Meta(gt=0)] = USUAL_LEASE_S


class _Fetch(Struct):
    block_hashes: list[int]
    mode: Literal["copy"] = "copy"
    no_retain: bool = False


_FIELDS = (*_Action.__struct_fields__, *_Lease.__struct_fields__, *_Fetch.__struct_fields__)


def read_hints(envelope: object, session_id: object = None) -> Hints | None:
    """`envelope` is JSON text, or an engine's object. `session_id` names a lease by default."""
    if not envelope:
        return None
    try:
        if isinstance(envelope, str):
            envelope = msgspec.json.decode(envelope)
        actions = msgspec.convert(envelope, _Envelope, from_attributes=True).actions
    except (MsgspecError, ValueError, RecursionError):
        logger.warning_limit(
            'A request\'s "kv_hints" are ignored: they must be an object with "protocol_version": '
            '"0.1" and a list of at most %d "actions"',
            MOST_ACTIONS,
        )
        return None
    hints, seen = Hints(), set()
    for each in actions:
        try:
            action = msgspec.convert(each, _Action, from_attributes=True)
            if action.action_version.partition(".")[0] == "1" and action.action_id not in seen:
                seen.add(action.action_id)
                _add(hints, action, session_id)
        except (MsgspecError, ValueError) as error:
            logger.warning_limit(
                'An action in a request\'s "kv_hints" is ignored, since %s is missing or wrong. '
                "docs/routers.md gives the forms",
                next((name for name in _FIELDS if name in str(error)), "its form"),
            )
    return hints


def _add(hints: Hints, action: _Action, session_id: object) -> None:
    payload = {name: value for name, value in action.payload.items() if value is not None}
    match action.action_type:
        case "cpu.retain":
            lease = msgspec.convert({"lease_id": session_id} | payload, _Lease)
            seconds = max(min(lease.ttl_s, LONGEST_LEASE_S), hints.retains.get(lease.lease_id, 0))
            if lease.lease_id in hints.retains or len(hints.retains) < MOST_RETAINS:
                hints.retains[lease.lease_id] = seconds
        case "cpu.invalidate" if payload.get("scope") == "request":
            hints.store = False
        case "cpu.release" | "cpu.invalidate" as kind:
            name = payload.get("lease_id", session_id if kind == "cpu.release" else None)
            lease = msgspec.convert({"lease_id": name}, _Lease)
            hints.retains.pop(lease.lease_id, None)
            hints.releases.append(lease.lease_id)
        case "kv.fetch":
            fetch = msgspec.convert(payload, _Fetch)
            room = MOST_FETCHED_PAGES - sum(map(len, hints.fetches))
            if not fetch.no_retain and (names := fetch.block_hashes[:room]):
                hints.fetches.append([name % 2**64 for name in names])  # SGLang's events sign them.
