"""Finds the requests whose images are not named by their content.

SGLang 1.0 always hashes the content. 0.5.23 takes a client's `mm_hashes` instead, or the `hash` of
an item that the client has processed, and its scheduler cannot tell those from its own. So the
tokenizer marks each request whose media have no such id, and the others neither hit nor store.
"""

from collections.abc import Mapping
from typing import Any

from ucm.integration.patching import Original

_MARK = "ucm_hashed_media"

trusts_ids = True  # Set when a linker is built.


def mark_request(original: Original, manager: Any, request: Any, *args: Any, **kw: Any) -> Any:
    tokenized = original(manager, request, *args, **kw)
    if request.contains_mm_input():
        media = [request.image_data, request.video_data, request.audio_data]
        is_hashed = not (getattr(request, "mm_hashes", None) or _has_id(media))
        params = tokenized.sampling_params
        params.custom_params = {**(params.custom_params or {}), _MARK: is_hashed}
    return tokenized


def is_named(req: Any) -> bool:
    if trusts_ids or req.multimodal_inputs is None:
        return True
    # A session also has the images of its earlier requests.
    return req.session is None and (req.sampling_params.custom_params or {}).get(_MARK) is True


def _has_id(media: Any) -> bool:
    if isinstance(media, list | tuple):
        return any(map(_has_id, media))
    return isinstance(media, Mapping) and media.get("hash") is not None
