"""The commands' part for vLLM that needs no server. tests/e2e/test_vllm_commands.py has more."""

import json
import subprocess
import sys

import pytest


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The arguments and the environment that `ucm serve` gives to a stand-in for vLLM."""
    package = tmp_path / "vllm" / "entrypoints" / "cli"
    package.mkdir(parents=True)
    (tmp_path / "vllm" / "__init__.py").touch()
    report = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
    (package / "main.py").write_text(report)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    command = [sys.executable, "-m", "ucm", "serve", "--engine", "vllm"]
    return lambda *arguments: json.loads(subprocess.check_output([*command, *arguments]))


def test_serve_switches_ucm_on_and_adds_nothing_else(served, monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "theirs")
    arguments = ["m", "-tp", "2", "-cc.cudagraph_mode=FULL"]
    argv, env = served(*arguments)
    assert argv == ["serve", *arguments]
    assert (env["ENABLE_UCM_PATCH"], env["VLLM_PLUGINS"]) == ("1", "theirs,ucm")


def test_the_cpu_flags_follow_the_model_and_yield_to_a_config_file(served, tmp_path):
    (tmp_path / "server.yaml").write_text("block_size: 64")
    argv, _ = served("m", "--cpu", "--config", str(tmp_path / "server.yaml"))
    assert argv[:3] == ["serve", "m", "--enforce-eager"]
    assert "--block-size" not in argv
