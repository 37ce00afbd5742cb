"""`ucm demo`, which also covers `ucm serve` over the real engines in new interpreters."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.release.output import assert_released_keys
from tests.support import models, processes
from tests.support.shared_servers import ADMIN_KEY
from tests.support.vllm_server import VLLM
from ucm.cli import demo
from ucm.cli.common import Failure
from ucm.cli.demo import DemoServer
from ucm.cli.engines import SGLANG, Connection
from ucm.config import read_settings

# A fault in the copy to the device, which no checksum of the store can see.
SPOIL = """
    from sglang.srt.model_executor.model_runner import ModelRunner

    def spoil(runner, *args, forward=ModelRunner.forward, **kwargs):
        pool = runner.token_to_kv_pool
        if pool.layer_transfer_counter.consumer_index >= 0:
            pool.get_value_buffer(1).mul_(-20)
        return forward(runner, *args, **kwargs)

    patch(ModelRunner, "forward", spoil)
"""


def run_demo(model, folders, tmp_path, engine="sglang"):
    python = VLLM.python if engine == "vllm" else sys.executable
    if not Path(python).exists():
        pytest.skip("vLLM is not installed; `make setup` does that")
    env = processes.base_environment(None) | folders.env | {"TMPDIR": str(tmp_path)}
    command = [python, "-m", "ucm", "demo", "--engine", engine, "--model", str(model), "--json"]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=560)
    assert [*folders.host.iterdir(), *folders.disk.iterdir(), *tmp_path.iterdir()] == []
    return result


def as_demo_server(server):
    store = read_settings(environ=server.folders.env).store_options(to_inspect=True)
    client = SGLANG.client(Connection(server.url, 120, admin_key=ADMIN_KEY))
    return DemoServer(client, store, server.log.path, lambda: server.running)


@pytest.mark.parametrize(
    ("engine", "page"), [("sglang", 64), pytest.param("vllm", 32, marks=pytest.mark.long)]
)
def test_shows_each_tier_and_leaves_nothing(engine, page, folders, tmp_path_factory):
    # vLLM puts its sockets into TMPDIR, and a socket's path may have only 107 bytes.
    result = run_demo(models.llama(), folders, tmp_path_factory.mktemp("t"), engine)
    assert result.returncode == 0, result.stdout + result.stderr

    report = json.loads(result.stdout)
    assert_released_keys("demo", report)
    cold, device, host, disk = report["steps"]
    cached = device["hit_hbm_tokens"]
    assert cached == (cold["total_tokens"] - 1) // page * page
    assert [(s["hit_hbm_tokens"], s["host_tokens"], s["disk_tokens"]) for s in report["steps"]] == [
        (0, 0, 0),
        (cached, 0, 0),
        (0, cached, 0),
        (0, 0, cached),
    ]
    assert device["output_ids"] == host["output_ids"] == disk["output_ids"]
    assert [len(step["log_lines"]) for step in report["steps"]] == [1, 1, 2, 2]
    assert (report["ok"], report["problems"]) == (True, [])


def test_wrong_output_fails_the_demo(tp1, capsys):
    tp1.reopen(UCM_RECHECK_RATE=0)  # as in the demo's own server
    tp1.inject(SPOIL)
    server = as_demo_server(tp1)
    assert not demo.present(server, {}, as_json=False)
    output = capsys.readouterr().out
    assert "[CacheLoad] load_completed" in output
    assert "The output after the hit from RAM differs." in output
    assert "The output after the hit from SSD differs." in output


@pytest.mark.long
def test_the_end_of_the_server_is_reported_with_its_log(new_server):
    server = new_server()
    server.stop()
    with pytest.raises(Failure, match=r"(?s)stopped while the demo waited.*SIGTERM"):
        as_demo_server(server).wait_for("nothing", lambda: None)


@pytest.mark.long
def test_a_folder_without_a_model_fails_with_sglangs_reason(folders, tmp_path, tmp_path_factory):
    result = run_demo(tmp_path_factory.mktemp("empty"), folders, tmp_path)
    assert result.returncode == 1
    assert "The server stopped" in result.stderr
    assert "config.json" in result.stderr
