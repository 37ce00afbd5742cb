"""Takes the steps that need no engine to a GPU host without a network.

Run as a program, this packs them for the Python that runs it. The pack holds ucm, compiled, and its
dependencies, so the host needs only that version of Python with torch, NumPy and CuPy.
"""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.gpu.steps import ENGINE_FREE_STEPS

ROOT = Path(__file__).resolve().parents[2]
NAME, RESULTS = "ucm-gpu-check", "ucm-gpu-results"
MOST_BYTES = 64 << 20
# Of eight minutes, the rest is for starting Python and for writing the archive.
MINUTES = 7.5
MAIN = """\
import sys

from tests.gpu.offline import run

sys.exit(run({packed_for!r}, sys.argv[1:]))
"""


def interpreter():
    return f"Python {sys.version_info.major}.{sys.version_info.minor} on {platform.machine()}"


def pack(folder):
    """Returns the archive's path."""
    with tempfile.TemporaryDirectory() as work:
        top = Path(work) / NAME
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"]
        subprocess.run([*install, "--no-warn-conflicts", "--target", top, ROOT], check=True)
        for path in top.glob("numpy*"):  # The host's torch and CuPy were chosen to fit its own.
            shutil.rmtree(path)
        add_check(top)
        archive = Path(shutil.make_archive(folder / NAME, "gztar", work, NAME))
    if archive.stat().st_size > MOST_BYTES:
        sys.exit(f"{archive} is larger than {MOST_BYTES >> 20} MiB")
    return archive


def add_check(top):
    bytecode = shutil.ignore_patterns("__pycache__")
    for name in ("tests/gpu", "tests/support"):
        shutil.copytree(ROOT / name, top / name, ignore=bytecode)
    # Without this file, any package named `tests` on the host would come first.
    (top / "tests" / "__init__.py").touch()
    (top / "__main__.py").write_text(MAIN.format(packed_for=interpreter()))


def run(packed_for, arguments):
    """Leaves the results, the output and a description of the GPUs in one archive, come what may.

    `arguments` are those of `tests.gpu.check`. Returns its exit status.
    """
    if interpreter() != packed_for:
        return f"This pack is for {packed_for}, not {interpreter()}. Pack it again with that one."
    if not any(argument.startswith("--only") for argument in arguments):
        arguments = [*(f"--only={step}" for step in ENGINE_FREE_STEPS), *arguments]
    with tempfile.TemporaryDirectory(prefix=f"{NAME}-", dir=Path.cwd()) as work:
        results = Path(work) / RESULTS
        results.mkdir()
        command = [sys.executable, "-u", "-m", "tests.gpu.check", f"--minutes={MINUTES}"]
        command += [f"--ssd={work}", *arguments, f"--results={results}"]
        paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        try:
            if shutil.which("nvidia-smi"):
                with (results / "nvidia-smi.txt").open("w") as report:
                    subprocess.run(["nvidia-smi", "-q"], stdout=report, check=False)
            return tee(command, os.environ | {"PYTHONPATH": paths}, results / "output.txt")
        finally:
            print(f"Bring back {shutil.make_archive(Path.cwd() / RESULTS, 'gztar', work, RESULTS)}")


def tee(command, env, path):
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=env, **output) as process, path.open("wb") as kept:
        for line in process.stdout:
            kept.write(line)
            print(line.decode(errors="replace"), end="", flush=True)
    return process.returncode


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tests.gpu.offline", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "dist", help="default: dist")
    packed = pack(parser.parse_args().folder.resolve())
    print(f"Wrote {packed}: {packed.stat().st_size / 2**20:.1f} MiB, for {interpreter()}")
