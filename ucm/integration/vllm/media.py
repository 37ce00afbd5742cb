"""Finds the first image, video or sound of a request that is not named by its content.

A client may give an item an id, which then enters the block hashes in place of the item's hash. The
scheduler cannot always tell one from the other, since vLLM hashes an id together with any options.
So the front end remembers the hashes that it has computed from content, and sends the position of
the first other item along with the request.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from typing import Any

from ucm.integration.patching import Original, wrap

# Requests of all kinds carry `trace_headers` to the scheduler, and tracing ignores unknown ones.
_HEADER = "ucm-named-tokens"
_ID_PREFIX = "uuid:"  # For front ends that are not Python's, this is all there is to go by.
_REMEMBERED = 1 << 16

_hashed: OrderedDict[str, None] = OrderedDict()
_lock = threading.Lock()


def install() -> None:
    from vllm.renderers.base import BaseRenderer
    from vllm.v1.engine.input_processor import InputProcessor

    wrap(BaseRenderer, "_process_multimodal", _remember_hashes)
    wrap(InputProcessor, "process_inputs", _mark_first_id)


def tokens_before_an_id(request: Any) -> int | None:
    """In the scheduler. None if every item of the request is named by its content."""
    features = request.mm_features
    starts = [f.mm_position.offset for f in features if (f.mm_hash or "").startswith(_ID_PREFIX)]
    if marked := (request.trace_headers or {}).get(_HEADER):
        starts.append(int(marked))
    return min(starts, default=None)


def _remember_hashes(
    original: Original,
    renderer: Any,
    prompt: Any,
    mm_data: Any,
    mm_uuids: Any,
    *more: Any,
    **named: Any,
) -> Any:
    inputs = original(renderer, prompt, mm_data, mm_uuids, *more, **named)
    given = {kind: [ids] if isinstance(ids, str) else ids for kind, ids in (mm_uuids or {}).items()}
    has_ids = any(each is not None for ids in given.values() for each in ids or ())
    with _lock:
        for kind, hashes in inputs.get("mm_hashes", {}).items():
            ids = given.get(kind) or ()
            for place, name in enumerate(hashes):
                # Some models split or regroup their items, and then any of them may have an id.
                if not has_ids or (len(ids) == len(hashes) and ids[place] is None):
                    _hashed[name] = None
                    _hashed.move_to_end(name)
        while len(_hashed) > _REMEMBERED:
            _hashed.popitem(last=False)
    return inputs


def _mark_first_id(original: Original, *args: Any, **named: Any) -> Any:
    request = original(*args, **named)
    starts = [f.mm_position.offset for f in request.mm_features or () if f.mm_hash not in _hashed]
    if starts:
        request.trace_headers = {**(request.trace_headers or {}), _HEADER: str(min(starts))}
    return request
