"""`ucm serve` as a parent process, over a stand-in that reports what it was given.

tests/e2e/test_demo.py and test_serve.py run it over the real SGLang.
"""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.logs import wait_until
from tests.support.server import is_alive
from ucm.cli import engines

STAND_IN = """
import json, os, signal, subprocess, sys, tempfile, time
from importlib.metadata import entry_points

def report(number, _):
    print(signal.Signals(number).name, flush=True)
    if "--stubborn" not in sys.argv:
        sys.exit(7)

for number in (signal.SIGTERM, signal.SIGQUIT, signal.SIGINT):
    signal.signal(number, report)
tempfile.mkstemp()
child = subprocess.Popen(["sleep", "60"]) if "--child" in sys.argv else None
print(json.dumps({
    "pids": [os.getpid(), *([child.pid] if child else [])],
    "argv": sys.argv[1:],
    "env": dict(os.environ),
    "platforms": [entry.name for entry in entry_points(group="sglang.srt.platforms")],
}), flush=True)
time.sleep(60)
"""


@pytest.fixture
def serve(tmp_path):
    (tmp_path / "sglang").mkdir()
    (tmp_path / "sglang" / "__init__.py").touch()
    (tmp_path / "sglang" / "launch_server.py").write_text(STAND_IN)
    (tmp_path / "tmp").mkdir()
    started = []

    def start(*arguments, **env):
        process = subprocess.Popen(
            [sys.executable, "-m", "ucm", "serve", *arguments],
            env=os.environ | {"PYTHONPATH": str(tmp_path), "TMPDIR": str(tmp_path / "tmp")} | env,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        started.append(process)
        return process, json.loads(process.stdout.readline())

    yield start
    for process in started:
        with process:
            process.kill()


def test_switches_ucm_on_and_adds_nothing_else(serve):
    arguments = ["--model-path", "m", "--tp=2", "--json-model-override-args", '{"a": 1}', "-x"]
    _, seen = serve(*arguments, ENABLE_UCM_PATCH="0", SGLANG_PLUGINS="theirs")
    assert seen["argv"] == arguments
    assert seen["env"]["ENABLE_UCM_PATCH"] == "1"
    assert seen["env"]["SGLANG_PLUGINS"] == "theirs,ucm"
    assert seen["platforms"] == []


def test_cpu_installs_the_platform_and_the_users_choices_win(serve):
    _, seen = serve("--max-total-tokens", "99", "--cpu", GLOO_SOCKET_IFNAME="eth7")
    assert seen["platforms"] == [seen["env"]["SGLANG_PLATFORM"]]
    assert seen["argv"][:2] == ["--device", "cpu"]
    assert seen["argv"][-2:] == ["--max-total-tokens", "99"]
    assert seen["env"]["GLOO_SOCKET_IFNAME"] == "eth7"


def test_cpu_flags_give_way_to_sglangs_config_file(tmp_path):
    (tmp_path / "server.yaml").write_text("max-total-tokens: 99\n")
    arguments = engines.SGLANG.cpu_arguments(["--config", str(tmp_path / "server.yaml")])
    assert "--max-total-tokens" not in arguments
    assert "--max-total-tokens" in engines.SGLANG.cpu_arguments(
        ["--config", str(tmp_path / "missing")]
    )


@pytest.mark.parametrize(
    ("sent", "received"),
    [("SIGTERM", "SIGTERM"), ("SIGQUIT", "SIGQUIT"), ("SIGINT", "SIGTERM"), ("SIGHUP", "SIGTERM")],
)
def test_a_signal_reaches_the_server_once_and_nothing_is_left(serve, tmp_path, sent, received):
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN and sent == "SIGHUP":
        pytest.skip("running under nohup")
    process, seen = serve("--cpu", "--child")
    processes = [psutil.Process(pid) for pid in seen["pids"]]
    os.killpg(process.pid, signal.Signals[sent])  # To the whole group, as a terminal does.

    assert process.wait(30) == 7
    assert process.stdout.read().split() == [received]
    assert list((tmp_path / "tmp").iterdir()) == []
    wait_until(lambda: not any(map(is_alive, processes)), "the server's processes to end", 10)


def test_a_second_ctrl_c_kills(serve, tmp_path):
    process, _ = serve("--stubborn")
    process.send_signal(signal.SIGINT)
    assert process.stdout.readline() == "SIGTERM\n"
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 128 + signal.SIGKILL
    assert list((tmp_path / "tmp").iterdir()) == []


def test_the_server_does_not_outlive_a_killed_parent(serve):
    process, seen = serve("--stubborn")
    server = psutil.Process(seen["pids"][0])
    process.kill()
    wait_until(lambda: not is_alive(server), "the server to end", 10)


def test_without_arguments_it_asks_for_a_model(host):
    assert "--model-path" in host.run("serve", "--cpu", status=2).output


def test_without_sglang_it_says_what_to_install(host, monkeypatch):
    monkeypatch.setitem(sys.modules, "sglang", None)
    for arguments in (["serve", "--model-path", "m"], ["demo"]):
        assert "pip install '.[sglang]'" in host.run(*arguments, status=2).output
