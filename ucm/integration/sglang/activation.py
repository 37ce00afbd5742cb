"""The entry point that SGLang calls in each of its processes, with ucm switched on or not.

While ucm is off, this module imports no third-party package and changes nothing in SGLang.
"""

from __future__ import annotations

import sys

from ucm.integration.plugin import SWITCH, Refusal, is_selected, refuse_original_ucm

_SCHEDULER = "sglang.srt.managers.scheduler"


def register() -> None:
    if not is_selected():
        return
    refuse_original_ucm()
    try:
        activate()
    except Exception as error:
        raise Refusal(
            f"its SGLang plugin failed to load ({type(error).__name__}: {error}). "
            f"Run `ucm doctor`, or unset {SWITCH} to serve without ucm."
        ) from error


def activate() -> None:
    """Patches the modules of SGLang that this process has loaded. Safe to call again."""
    from ucm.integration.sglang import hooks

    hooks.install(hooks.ARGUMENTS)
    scheduler = sys.modules.get(_SCHEDULER)
    if scheduler is not None and hasattr(scheduler, "run_scheduler_process"):
        # A scheduler gets here before it loads the model, so the weights can be fingerprinted
        # while they load.
        hooks.install()
