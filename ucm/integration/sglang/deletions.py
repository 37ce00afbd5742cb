"""Makes SGLang's own cache forget a deleted tenant.

The mark goes into a request's `extra_key`, which is part of every key in the tree. It is added on
the rank that takes the request from the tokenizer, because ranks hear of a deletion at different
times and their trees must stay alike.
"""

from __future__ import annotations

import weakref
from typing import Any

from sglang.srt.runtime_context import get_parallel

from ucm.cache.base import Cache
from ucm.integration.patching import Original

caches: weakref.WeakSet[Cache] = weakref.WeakSet()  # The receiver has no way to the linker.


def pull_requests(original: Original, receiver: Any) -> Any:
    messages = original(receiver)
    if messages and get_parallel().pp_rank == 0:  # Later stages get them from the first.
        for message in messages:
            for req in getattr(message, "batch", None) or [message]:
                salt = getattr(req, "cache_salt", None)
                if mark := "".join(cache.deletion_mark(salt) for cache in caches):
                    req.extra_key = (req.extra_key or "") + mark
    return messages
