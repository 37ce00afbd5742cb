"""What the plugin does in each SGLang process once ucm is selected."""

from __future__ import annotations

import sys

from ucm.integration.plugin import Refusal
from ucm.integration.sglang import arguments, compat

_SCHEDULER = "sglang.srt.managers.scheduler"


def activate() -> None:
    """Idempotent. It loads no part of SGLang that the process has not loaded itself."""
    problem = compat.version_problem(compat.installed_version())
    if problem is not None:
        raise Refusal(problem)
    arguments.install()
    scheduler = sys.modules.get(_SCHEDULER)
    if scheduler is not None and hasattr(scheduler, "run_scheduler_process"):
        # In a scheduler process this is before the model loads, so that its files are
        # fingerprinted meanwhile.
        from ucm.integration.sglang import patches

        patches.install()
