"""The steps, in the order in which they run.

A step is the module of its name, with a function `cases(run)` that returns a dict from a name to a
function. That function gets a `results.Case`, raises if anything is wrong, and may return a remark.
It raises `results.Skipped` if the machine lacks something, and it must call `case.assert_path`.
"""

from dataclasses import dataclass
from pathlib import Path

_STORE = ("ucm.store._core",)
_SERVER = (*_STORE, "pytest", "psutil", "requests", "transformers")

# Each step, with the modules that it needs besides torch, NumPy and CuPy.
ENGINE_FREE_STEPS = {
    "kernels": (),
    "races": (),
    "bare": _STORE,
    "bandwidth": (),
    "scale": _STORE,
    "sanitizer": (),
}
STEPS = ENGINE_FREE_STEPS | {
    "server": (*_SERVER, "sglang"),
    "vllm": _SERVER,
    "first-token": (*_SERVER, "sglang"),
    "vllm-first-token": _SERVER,
    "mixed": _SERVER,
}


@dataclass(frozen=True)
class Run:
    """What a step is given. `ram` and `ssd` are empty folders that are removed after it."""

    is_rehearsal: bool
    ram: Path
    ssd: Path
    sglang_flags: tuple = ()
    vllm_flags: tuple = ()
