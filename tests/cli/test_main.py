import os
import re
import signal
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from ucm.cli.main import COMMANDS
from ucm.store import admin

NAMES = [name for section in COMMANDS.values() for name in section]


def test_help_lists_every_command_and_imports_none():
    code = (
        "import atexit, runpy, sys\n"
        "atexit.register(lambda: print(*sys.modules, file=sys.stderr))\n"
        "runpy.run_module('ucm', run_name='__main__')"
    )
    done = subprocess.run([sys.executable, "-c", code, "--help"], capture_output=True, text=True)
    assert done.returncode == 0
    assert re.findall(r"^  ([a-z]+)  ", done.stdout, re.MULTILINE) == NAMES
    assert not {"torch", "sglang", "numpy", "pydantic", "rich"} & set(done.stderr.split())


@pytest.mark.parametrize("name", NAMES)
def test_each_command_has_help_and_a_place_in_the_manual(host, name):
    assert f" {name} [OPTIONS]" in host.run(name, "--help").stdout
    assert f"`ucm {name}" in (Path(__file__).parents[2] / "docs/operating.md").read_text()


def test_version(host):
    assert host.run("--version").stdout == f"ucm {metadata.version('ucm-linker')}\n"


def test_a_misspelt_command_gets_a_guess(host):
    assert "Did you mean 'status'?" in host.run("stats", status=2).stderr


@pytest.mark.parametrize("name", ["config", "status", "clear", "check", "doctor"])
def test_a_bad_setting_is_one_message_and_status_2(host, name):
    result = host.run(name, "--json", status=2, UCM_HOST_SIZE="lots")
    assert result.stdout == ""
    assert result.stderr == (
        "Error: UCM_HOST_SIZE is 'lots' (environment): "
        "expected a size such as 64GiB, 64 GB or 512m.\n"
    )


def test_a_store_that_cannot_be_used_is_one_message_and_status_1(host, tmp_path):
    (host.ram / f"ucm-{os.geteuid()}").symlink_to(tmp_path)
    (message,) = host.run("status", status=1).stderr.splitlines()
    assert "is a link" in message


def test_an_interrupt_is_not_a_traceback(host, monkeypatch):
    monkeypatch.setattr(admin, "check", lambda *_: signal.default_int_handler(signal.SIGINT, None))
    assert host.run("check", status=130).stderr == "Interrupted.\n"


@pytest.mark.parametrize("arguments", [["config"], ["config", "--json"]])
def test_a_closed_pipe_ends_quietly(host, arguments):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        done = subprocess.run(
            [sys.executable, "-m", "ucm", *arguments],
            env=host.environ(),
            stdout=pipe,
            stderr=subprocess.PIPE,
        )
    assert (done.returncode, done.stderr) == (128 + signal.SIGPIPE, b"")


def test_text_that_the_locale_cannot_spell_is_escaped(host, tmp_path):
    (tmp_path / "ucm.yaml").write_bytes("namespace: café".encode())
    variables = {"PYTHONIOENCODING": "ascii", "UNIFIEDCACHE_CONFIG_FILE": f"{tmp_path}/ucm.yaml"}
    out = subprocess.check_output(
        [sys.executable, "-m", "ucm", "config"], env=host.environ() | variables
    )
    assert rb"caf\xe9" in out
