"""What tells the versions of SGLang apart. Importing it is light."""

from __future__ import annotations

from ucm.integration.patching import find
from ucm.integration.versions import SGLANG

report = SGLANG.report
installed_version = SGLANG.installed


def can_hold_requests() -> bool:
    """What tells SGLang 1.0 from 0.5.23, also in a checkout without a version."""
    module = "sglang.srt.mem_cache.unified_cache.unified_cache_linker"
    return find(f"{module}:UnifiedCacheLinkerWrapper.prefetch") is not None
