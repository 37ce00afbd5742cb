"""The way of a request's wishes and salt from vLLM's front end to its scheduler.

The stamp travels in `trace_headers`, which pooling requests have too. Tracing ignores it.
"""

from __future__ import annotations

import json
from typing import Any

from ucm.cache.base import Wishes
from ucm.integration import routes
from ucm.integration.patching import Original, wrap

_HEADER = "ucm-stamp"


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
    return routes.wishes_of(stamped, request.kv_transfer_params, request.cache_salt)
