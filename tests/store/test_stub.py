"""The type checker sees the C++ module as it is."""

import subprocess
import sys
from pathlib import Path

STUB = Path(__file__).parents[2] / "ucm/store/_core.pyi"


def test_the_stub_is_what_nanobind_generates(tmp_path):
    command = [sys.executable, "-m", "nanobind.stubgen", "-m", "ucm.store._core"]
    subprocess.run([*command, "-o", tmp_path / STUB.name], check=True)
    assert STUB.read_text() == (tmp_path / STUB.name).read_text(), "run `make stubs`"
