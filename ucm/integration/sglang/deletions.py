"""Makes SGLang's own cache forget a deleted tenant, or all that it held at a failed recheck.

The mark goes into a request's `extra_key`, which is part of every key in the tree. It is added on
the rank that takes the request from the tokenizer, because ranks hear of a deletion at different
times and their trees must stay alike.
"""

from __future__ import annotations

import weakref
from typing import Any

from sglang.srt.runtime_context import get_parallel

from ucm.cache.base import read_wishes
from ucm.integration.patching import Original
from ucm.integration.sglang.wishes import stamp_of

linkers: weakref.WeakSet[Any] = weakref.WeakSet()  # The receiver has no other way to them.


def pull_requests(original: Original, receiver: Any) -> Any:
    messages = original(receiver)
    if messages and get_parallel().pp_rank == 0:  # Later stages get them from the first.
        left = "".join(linker.alarms.mark for linker in linkers)
        for message in messages:
            for req in getattr(message, "batch", None) or [message]:
                stamp, mark = stamp_of(req), left
                if salt := stamp.get("salt") if stamp else getattr(req, "cache_salt", None):
                    wishes = read_wishes(None, str(salt))
                    mark = "".join(it.cache.deletion_mark(wishes) for it in linkers) + left
                if mark and hasattr(req, "extra_key"):
                    req.extra_key = (req.extra_key or "") + mark
                elif stamp:  # A request for embeddings gets its key when its `Req` is made.
                    stamp["extra_key"] = mark or None
    return messages
