"""The C++ builds for Grace Hopper and other ARM hosts."""

import shutil
import subprocess
from pathlib import Path

import pytest

COMPILER = "aarch64-linux-gnu-g++"
CSRC = Path(__file__).parents[1] / "csrc"


@pytest.mark.long
@pytest.mark.skipif(not shutil.which(COMPILER), reason="needs Debian's g++-aarch64-linux-gnu")
def test_everything_but_the_python_bindings_compiles_and_links(tmp_path):
    shutil.copy("/usr/include/xxhash.h", tmp_path)
    sources = [
        path
        for path in sorted(CSRC.rglob("*.cpp"))
        if not any(header in path.read_text() for header in ("<nanobind/", '/bind.h"'))
    ]
    flags = ["-std=c++20", "-Wall", "-Wextra", "-Werror", "-pthread", "-fPIC", "-shared"]
    command = [COMPILER, *flags, f"-I{CSRC}", "-isystem", tmp_path, "-Wl,--no-undefined", *sources]
    subprocess.run([*command, "-o", tmp_path / "ucm.so"], check=True)
