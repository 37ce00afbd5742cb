"""Qualifies this machine's GPU for ucm. docs/gpu-check.md describes the steps.

Each step saves its figures to STEP.json as it goes, and a server's log to STEP.CASE.log. The
summary covers all saved results, until the GPU model, torch or ucm's source changes.

In a rehearsal, ucm's CUDA copier drives the kernels' source, compiled for the CPU, on simulated
streams, and the servers run on the CPU. That cannot try CUDA graphs, the driver or any speed.

Exit status: 0 everything that was asked for passed, 1 something failed, 2 there is no GPU or no
CuPy, 3 something was skipped.
"""

import argparse
import contextlib
import hashlib
import importlib
import importlib.util
import math
import os
import platform
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.gpu.results import FAILED, PASSED, Skipped, StepResults
from tests.gpu.steps import STEPS, Run
from tests.gpu.summary import INCOMPLETE, REHEARSAL, Summary

ROOT = Path(__file__).resolve().parents[2]
STEP_LIMIT_S, STOP_LIMIT_S = 1200, 20
EXIT_STATUS = {PASSED: 0, FAILED: 1, INCOMPLETE: 3}
FORMER_NAMES = {"bytes": "kernels"}  # as the first release documented it


def parse(arguments):
    parser = argparse.ArgumentParser("python -m tests.gpu.check", description=__doc__)
    add = parser.add_argument
    only_help = f"run only this (repeatable); the steps are {', '.join(STEPS)}"
    add("--only", action="append", default=[], metavar="STEP[/CASE]", help=only_help)
    add("--rehearse", action="store_true", help="run the steps small, without a GPU")
    add("--publish", action="store_true", help="run nothing, and put saved results into the docs")
    add("--results", type=Path, metavar="FOLDER", help="where results and logs are kept")
    add("--ssd", type=Path, metavar="FOLDER", help="where the SSD tier goes (default: the results)")
    for flags in ("--sglang-flags", "--vllm-flags"):
        add(flags, type=shlex.split, default=[], metavar="TEXT", help="for every such server")
    add("--minutes", type=float, default=math.inf, help="stop whatever still runs after this long")
    add("--as-step", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    options.only = [FORMER_NAMES.get(choice, choice) for choice in options.only]
    if unknown := {choice.partition("/")[0] for choice in options.only} - set(STEPS):
        parser.error(f"there is no step {min(unknown)}, only {', '.join(STEPS)}")
    default = ROOT / "build" / ("gpu-rehearsal" if options.rehearse else "gpu-check")
    options.results = (options.results or default).resolve()
    options.ssd = (options.ssd or options.results).resolve()
    return options


def missing_requirement():
    import torch

    from ucm.transfer import TransferError
    from ucm.transfer.cuda.gpu import import_cupy

    if not torch.cuda.is_available():
        return f"torch {torch.__version__} sees no CUDA GPU"
    try:
        import_cupy(torch.device("cuda"))
    except TransferError as error:
        return str(error)
    return None


def make_stamp(is_rehearsal):
    """Results count only while this stays the same, so a change to ucm calls for a new run."""
    import torch

    digest = hashlib.sha256()
    for path in sorted([*ROOT.glob("ucm/**/*.py"), *ROOT.glob("csrc/**/*.*")]):
        digest.update(path.read_bytes())
    return {
        "rehearsal": is_rehearsal,
        "gpu": "none" if is_rehearsal else torch.cuda.get_device_name(),
        "host": f"{platform.machine()}, {os.cpu_count()} cores",
        "torch": str(torch.__version__),
        "source": digest.hexdigest()[:12],
    }


def chosen_cases(options, step):
    """The cases of `step` that were named. None are if the whole step was asked for."""
    prefix = f"{step}/"
    named = [choice.removeprefix(prefix) for choice in options.only if choice.startswith(prefix)]
    return [] if step in options.only else named


def be_step(options, step, ram, ssd):
    """What the process of one step does."""
    results = StepResults.read(options.results, step, make_stamp(options.rehearse))
    if missing := [module for module in STEPS[step] if not importlib.util.find_spec(module)]:

        def skip(case):
            raise Skipped(f"{missing[0]} is not installed")

        return results.run({"requirements": skip})
    module = importlib.import_module(f"tests.gpu.steps.{step.replace('-', '_')}")
    flags = tuple(options.sglang_flags), tuple(options.vllm_flags)
    run = Run(options.rehearse, Path(ram), Path(ssd), *flags)
    return results.run(module.cases(run), chosen_cases(options, step))


def run_step(options, step, stamp, limit_s):
    """Each step has a process of its own, so that a hang or a broken CUDA context ends with it."""
    if not chosen_cases(options, step):
        StepResults(options.results, step, stamp).save()
    env = {name: value for name, value in os.environ.items() if not is_setting(name)}
    env["UCM_TEST_DEVICE"] = "cpu" if options.rehearse else "cuda"
    if importlib.util.find_spec("vllm"):  # Otherwise it is looked for in .venv-vllm.
        env.setdefault("UCM_TEST_VLLM_PYTHON", sys.executable)
    with (
        tempfile.TemporaryDirectory(prefix="ucm-gpu-check-", dir="/dev/shm") as ram,
        tempfile.TemporaryDirectory(prefix="ucm-gpu-check-", dir=options.ssd) as ssd,
    ):
        command = [sys.executable, "-m", "tests.gpu.check", "--as-step", step, ram, ssd]
        command += [f"--results={options.results}", *(f"--only={each}" for each in options.only)]
        command += [f"--sglang-flags={shlex.join(options.sglang_flags)}"]
        command += [f"--vllm-flags={shlex.join(options.vllm_flags)}"]
        command += ["--rehearse"] if options.rehearse else []
        problem = run_within_limit(command, env, limit_s)
    if problem:
        StepResults.read(options.results, step, stamp).fail(problem)


def is_setting(name):
    prefixes = ("UCM_", "UNIFIEDCACHE_", "ENABLE_UCM_PATCH")
    return name.startswith(prefixes) and not name.startswith("UCM_TEST_")


def run_within_limit(command, env, limit_s):
    """None if the command ended well and in time, or else what went wrong."""
    process = subprocess.Popen(command, cwd=ROOT, env=env, process_group=0)
    try:
        status = process.wait(limit_s - STOP_LIMIT_S)
        return f"the step's process ended with status {status}" if status else None
    except subprocess.TimeoutExpired:
        return f"the step was stopped at its limit of {limit_s:.0f} s"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(STOP_LIMIT_S)
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def main(arguments=None):
    options = parse(arguments)
    deadline_s = time.monotonic() + options.minutes * 60
    if options.as_step:
        return be_step(options, *options.as_step)
    if options.publish:
        from tests.gpu.publish import publish

        return publish(options.results, ROOT / "docs" / "gpu-check.md")
    if options.rehearse:
        print(REHEARSAL, flush=True)
    elif problem := missing_requirement():
        print(f"Nothing was checked: {problem}. See docs/gpu-check.md.", file=sys.stderr)
        return 2
    stamp = make_stamp(options.rehearse)
    for folder in (options.results, options.ssd):
        folder.mkdir(parents=True, exist_ok=True)
    print(f"Results and logs go to {options.results}", flush=True)
    asked = {choice.partition("/")[0] for choice in options.only} or STEPS
    for step in filter(asked.__contains__, STEPS):
        left_s = deadline_s - time.monotonic()
        if left_s > STOP_LIMIT_S:
            run_step(options, step, stamp, min(STEP_LIMIT_S, left_s))
    summary = Summary([StepResults.read(options.results, step, stamp) for step in STEPS])
    print("", *summary.lines(), sep="\n")
    status = summary.status(options.only)
    if options.only:
        print(f"The steps that were asked for: {status}")
    return EXIT_STATUS[status]


if __name__ == "__main__":
    # SIGTERM must unwind the stack, which stops the servers and removes the tiers.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("gpu-check was stopped"))
    sys.exit(main())
