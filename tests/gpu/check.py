"""Qualifies this machine's GPU for ucm: `python -m tests.gpu.check`, in a checkout.

Needs torch, NumPy and CuPy, and no network. Where SGLang is installed it goes on to the end-to-end
tests. Exit status: 0 nothing failed, 1 a step failed, 2 there is no GPU or no CuPy.
"""

import argparse
import functools
import importlib.metadata
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
import traceback
from pathlib import Path

import torch

from tests.gpu import bandwidth
from tests.gpu.cases import BAD_INDICES, Tier, check_bad_indices, check_random_layout, plain_pool
from tests.gpu.machine import RealGpu
from tests.gpu.races import RACES, run_race
from ucm.transfer import TransferError
from ucm.transfer.paths import import_cupy

ROOT = Path(__file__).resolve().parents[2]
STEPS = ("bytes", "races", "sanitizer", "bandwidth", "server")
SERVER_TESTS = ("tests/e2e/test_hits.py",)
SANITIZER_LIMIT_S = 180
PATHS = {"cuda": ("cuda", True), "cuda-bounce": ("cuda", False), "torch": ("torch", True)}


class Skipped(Exception):
    """A step needs something that is not installed."""


def check_bytes(machine, cases, paths=PATHS):
    for name, (copy_path, is_tmpfs) in paths.items():
        pool, tier = plain_pool(machine.device), Tier(is_tmpfs=is_tmpfs)
        copier = machine.open([pool.layout], tier.host, 4, copy_path)
        copier.close()
        assert copier.name == name, f"asked for the {name} path and got {copier.name}"
        for seed in range(cases if name == "cuda" else cases // 4):
            opener = functools.partial(machine.open, copy_path=copy_path, copy_blocks=1 + seed % 7)
            try:
                check_random_layout(opener, machine.device, seed, is_tmpfs)
            except Exception as error:
                error.add_note(f"on the {name} path, with layout {seed}")
                raise
    for slots in BAD_INDICES.values():
        check_bad_indices(machine.open, machine.device, slots)
    return f"{cases} random layouts; bad indices refused"


def check_races(machine):
    unprovoked = []
    for name, wait in RACES.items():
        # The first run loads torch's kernels, and that can hide a race by stalling the device.
        for _ in range(2):
            assert run_race(machine, name), f"wrong bytes in {name}"
        if run_race(machine, name, without=wait):
            unprovoked.append(name)
    if unprovoked:
        return f"bytes right, but also without the wait, so unproven: {', '.join(unprovoked)}"
    return f"{len(RACES)} races: right with the wait, wrong without it"


def check_sanitizer():
    folder = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "bin"
    tool = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=folder)
    if not tool:
        raise Skipped("compute-sanitizer is not on PATH; it comes with the CUDA toolkit")
    # torch and CuPy probe the driver with calls that fail by design, so API errors are left out.
    options = ["--tool", "memcheck", "--error-exitcode", "1", "--report-api-errors", "no"]
    command = [tool, *options, sys.executable, "-m", "tests.gpu.check", "--under-sanitizer"]
    # Without torch's caching allocator, each tensor is an allocation with bounds of its own.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    subprocess.run(command, cwd=ROOT, env=environment, timeout=SANITIZER_LIMIT_S, check=True)
    return "memcheck found no error"


def check_bandwidth(machine, scale, output):
    """A missed target is reported, and is no failure: it says nothing about correctness."""
    rows = bandwidth.measure(machine, scale)
    lines, missed = bandwidth.report(rows)
    print("\n".join(lines))
    output.parent.mkdir(exist_ok=True)
    output.write_text(json.dumps({"version": 1, "rows": rows}, indent=1) + "\n")
    return "TARGET MISSED: " + "; ".join(missed) if missed else "all targets met"


def check_server():
    for module in ("sglang", "pytest", "pytest_timeout"):
        if not importlib.util.find_spec(module):
            raise Skipped(f"{module.replace('_', '-')} is not installed")
    if not any(importlib.metadata.distributions(name="ucm-linker")):
        raise Skipped("ucm is not installed: run `pip install -e .`")
    torch.cuda.empty_cache()
    # Two ranks or replicas need two GPUs, and the tests of the older SGLang a second install.
    chosen = "not old" if torch.cuda.device_count() > 1 else "not (old or tp2 or replica)"
    command = [sys.executable, "-m", "pytest", "-q", *SERVER_TESTS, "-k", chosen]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"UCM_TEST_DEVICE": "cuda"}, check=True)
    return "end-to-end tests passed"


def run_steps(steps):
    """Run every step, print a summary, and return the exit status."""
    summary, status = [], 0
    for name, step in steps.items():
        print(f"== {name}", flush=True)
        started_s = time.monotonic()
        try:
            verdict, detail = "passed", step()
        except Skipped as reason:
            verdict, detail = "SKIPPED", str(reason)
        except Exception as error:
            traceback.print_exc()
            verdict, detail, status = "FAILED", f"{type(error).__name__}: {error}", 1
        summary.append(f"{name:<10} {verdict:<8}{time.monotonic() - started_s:5.0f} s  {detail}")
    print("", *summary, sep="\n")
    return status


def missing_requirement():
    if not torch.cuda.is_available():
        return f"torch {torch.__version__} sees no CUDA GPU"
    try:
        import_cupy(torch.device("cuda"))
    except TransferError as error:
        return str(error)
    return None


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m tests.gpu.check", description=__doc__)
    parser.add_argument("--only", action="append", choices=STEPS, help="run this step (repeatable)")
    parser.add_argument("--under-sanitizer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if problem := missing_requirement():
        print(f"Nothing was checked: {problem}. See docs/gpu.md.", file=sys.stderr)
        return 2
    machine = RealGpu()
    if options.under_sanitizer:
        print(check_bytes(machine, 12, {"cuda": PATHS["cuda"]}))
        return 0
    print(f"{torch.cuda.get_device_name(machine.device)}, torch {torch.__version__}")
    steps = {
        "bytes": lambda: check_bytes(machine, 60),
        "races": lambda: check_races(machine),
        "sanitizer": check_sanitizer,
        "bandwidth": lambda: check_bandwidth(machine, bandwidth.Scale(), ROOT / "build/gpu.json"),
        "server": check_server,
    }
    return run_steps({name: steps[name] for name in options.only or STEPS})


if __name__ == "__main__":
    sys.exit(main())
