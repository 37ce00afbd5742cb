"""Runs this folder's check_*.py in vLLM's environment. They need its classes, but no server."""

import subprocess
from pathlib import Path

import pytest

from tests.support import models, processes
from tests.support.vllm_server import VARIABLES, VLLM
from ucm.cli import engines


@pytest.mark.skipif(not Path(VLLM.python).exists(), reason="`make setup` installs vLLM")
def test_the_checks_that_need_vllms_classes(tmp_path):
    checks = sorted(Path(__file__).parent.glob("check_*.py"))
    env = processes.base_environment(None) | VARIABLES
    env["LONG_ROPE_MODEL"] = str(models.long_rope().path)
    if models.DEVICE == "cpu":
        env = engines.VLLM.cpu_environment(env, tmp_path)
    command = [VLLM.python, "-m", "pytest", "-xq", "--noconftest", "--durations=5", *checks]
    done = subprocess.run(command, cwd=models.ROOT, env=env, capture_output=True, text=True)
    print(done.stdout[-8000:], done.stderr[-8000:])
    assert done.returncode == 0 and "skipped" not in done.stdout
