"""The way of a request's wishes and salt from vLLM's front end to its scheduler.

The stamp travels in `trace_headers`, which pooling requests have too. Tracing ignores it.
"""

from __future__ import annotations

import json
import re
from typing import Any

from ucm.cache.base import Wishes
from ucm.integration import routes
from ucm.integration.patching import Original, wrap

_HEADER = "ucm-stamp"
# vLLM's PrefixLM scheduler puts this before the client's salt, which alone names the tenant.
_PREFIX_LM = re.compile(r"^prefix-lm:[0-9a-f]{64}(:|\Z)")


def install() -> None:
    from vllm.v1.engine.output_processor import OutputProcessor

    routes.install()
    wrap(OutputProcessor, "add_request", _stamp)


def _stamp(original: Original, processor: Any, request: Any, *args: Any, **named: Any) -> None:
    """No request is sent before it has been added here, or its output would be lost."""
    params = getattr(request.sampling_params, "extra_args", None) or {}
    stamped = routes.stamp(params, request.cache_salt)
    request.cache_salt = request.cache_salt or stamped["salt"]
    request.trace_headers = {**(request.trace_headers or {}), _HEADER: json.dumps(stamped)}
    original(processor, request, *args, **named)


def wishes_of(request: Any) -> Wishes:
    header = (request.trace_headers or {}).get(_HEADER)
    stamped = header and json.loads(header)
    salt = _PREFIX_LM.sub("", request.cache_salt or "")
    return routes.wishes_of(stamped, request.kv_transfer_params, salt, request)
