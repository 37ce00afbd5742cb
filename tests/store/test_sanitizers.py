"""The C++ core under ASan, UBSan, TSan and libFuzzer."""

import os
import platform
import resource
import shutil
import subprocess
from pathlib import Path

import pytest

NATIVE = Path(__file__).with_name("native")
CSRC = Path(__file__).parents[2] / "csrc"
CHECKED = "-fsanitize=address,undefined"


def build(folder, sanitize, compiler="g++", program="stress.cpp"):
    """One translation unit for the store and one for the policy, which halves the build."""
    units = []
    for part in ("store", "policy"):
        skipped = {"bind", "simulate", "hash_avx2"}
        found = sorted((CSRC / part).rglob("*.cpp"))
        sources = [path for path in found if not skipped & {path.stem, path.parent.name}]
        sources += [NATIVE / program] if part == "store" else []
        units.append(folder / f"{part}.cpp")
        units[-1].write_text("".join(f'#include "{source}"\n' for source in sources))
    flags = ["-std=c++20", "-O1", "-g1", "-pthread", "-fno-sanitize-recover=all", f"-I{CSRC}"]
    command = [compiler, sanitize, *flags, *units, CSRC / "store" / "hash_avx2.cpp"]
    subprocess.run([*command, "-o", folder / "program"], check=True)
    return folder / "program"


def run(command, **env):
    # The sanitizers' fixed address ranges clash with the widest address-space randomisation.
    fixed = ["setarch", platform.machine(), "-R"]
    allowed = shutil.which("setarch") and subprocess.run([*fixed, "true"]).returncode == 0
    command = [*(fixed if allowed else []), *map(str, command)]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, errors="replace")
    assert done.returncode == 0, done.stderr[-8000:]
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    "sanitize", [CHECKED, pytest.param("-fsanitize=thread", marks=pytest.mark.long)]
)
def test_threads_under_sanitizers(tmp_path_factory, host, sanitize, long_run):
    program = build(tmp_path_factory.mktemp("stress"), sanitize)
    assert "sound" in run([program, host, 30_000 if long_run else 600])


@pytest.mark.skipif(not shutil.which("clang++"), reason="libFuzzer needs clang")
@pytest.mark.long
def test_fuzzing_the_stored_formats(tmp_path_factory, tmp_path, host, long_run):
    program = build(tmp_path_factory.mktemp("fuzz"), f"{CHECKED},fuzzer", "clang++", "fuzz.cpp")
    runs = 50_000 if long_run else 500
    options = [f"-runs={runs}", "-seed=1", "-max_len=256", "-len_control=0", "-timeout=60"]
    # libFuzzer judges its peak memory, which on Linux can include that of the process that ran it.
    own_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    options += [f"-rss_limit_mb={max(2048, own_mb + 256)}", "-malloc_limit_mb=2048"]
    output = run([program, *options, f"-artifact_prefix={tmp_path}/"], FUZZ_FOLDER=str(host))
    assert f"Done {runs} runs" in output
