"""The functions of this folder's check_*.py, each as a test. They need vLLM, but no server.

vLLM has an environment of its own and takes long to import. So the checks are found by reading
their source, and all that were selected run in one pytest of that environment.
"""

import ast
import subprocess
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support import models, processes
from tests.support.vllm_server import VARIABLES, VLLM
from ucm.cli import engines

FOLDER = Path(__file__).parent
CHECKS = [
    f"{path.name}::{node.name}"
    for path in sorted(FOLDER.glob("check_*.py"))
    for node in ast.parse(path.read_text()).body
    if isinstance(node, ast.FunctionDef) and node.name.startswith("test_")
]


@pytest.fixture(scope="module")
def run(request, tmp_path_factory):
    """For each check, the JUnit records of its variants."""
    folder = tmp_path_factory.mktemp("checks")
    ours = [item for item in request.session.items if item.path == request.path]
    env = processes.base_environment(None) | VARIABLES
    env["LONG_ROPE_MODEL"] = str(models.long_rope().path)
    env["VISION_MODEL"] = str(models.vision().path)
    if models.DEVICE == "cpu":
        env = engines.VLLM.cpu_environment(env, folder)
    command = [VLLM.python, "-m", "pytest", "-q", "--noconftest", "-o", "junit_logging=all"]
    command += ["-p", "tests.integration.vllm.older", f"--junitxml={folder / 'results.xml'}"]
    command += [f"{FOLDER}/{item.callspec.params['check']}" for item in ours]
    done = subprocess.run(command, cwd=models.ROOT, env=env, capture_output=True, text=True)
    output = f"{done.stdout[-8000:]}\n{done.stderr[-8000:]}"
    assert done.returncode in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED), output
    variants = defaultdict(list)
    for case in ElementTree.parse(folder / "results.xml").iter("testcase"):
        module, function = case.get("classname").split(".")[-1], case.get("name").split("[")[0]
        variants[f"{module}.py::{function}"].append(case)
    return variants


def is_bad(part):
    """An error that ucm has contained counts too. Only older.py may skip a check."""
    if part.tag == "skipped":
        return not part.get("message").startswith("this vLLM has no")
    faults = [line for line in (part.text or "").split("\n") if "] ucm failed in " in line]
    return part.tag in ("failure", "error") or any("injected" not in line for line in faults)


@pytest.mark.skipif(not Path(VLLM.python).exists(), reason="`make setup` installs vLLM")
@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.replace(".py::test_", ": "))
def test_in_vllms_environment(check, run):
    assert run[check], "it did not run"
    reports = [
        "\n".join([f"--- {case.get('name')} ---", *case.itertext()])
        for case in run[check]
        if any(map(is_bad, case))
    ]
    if reports:
        pytest.fail("\n".join(reports), pytrace=False)
