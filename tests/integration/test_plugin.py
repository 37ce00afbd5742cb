"""The entry point, the import hook and the version check, none of which needs SGLang loaded."""

import os
import subprocess
import sys

import pytest

from ucm.integration import plugin
from ucm.integration.sglang import activation, compat
from ucm.integration.versions import Releases


def modules_after(code, **env):
    code = f"import sys\nbefore = set(sys.modules)\n{code}\nprint(*set(sys.modules) - before)"
    result = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    packages = {name.split(".")[0] for name in result.stdout.split()}
    return packages - sys.stdlib_module_names


def test_the_entry_point_imports_nothing_while_off():
    assert modules_after("import ucm.integration.sglang.activation as a; a.register()") == {"ucm"}


@pytest.mark.parametrize("switch", ["0", "1"])
def test_importing_the_integration_is_light(switch):
    code = (
        "import ucm; finders = len(sys.meta_path); import ucm.integration.sglang\n"
        f"assert len(sys.meta_path) == finders + {switch}"
    )
    assert modules_after(code, ENABLE_UCM_PATCH=switch) == {"ucm"}


def test_the_version_report_imports_neither_sglang_nor_torch():
    loaded = modules_after("from ucm.integration.sglang import compat; compat.report()")
    assert not loaded & {"sglang", "torch"}


@pytest.mark.parametrize(
    ("value", "is_on"), [("1", True), (" True", True), ("on", True), ("0", False), ("", False)]
)
def test_switch_values(monkeypatch, value, is_on):
    monkeypatch.setenv("ENABLE_UCM_PATCH", value)
    assert plugin.is_switched_on() is is_on


def test_a_mistyped_switch_is_refused(monkeypatch):
    monkeypatch.setenv("ENABLE_UCM_PATCH", "ture")
    with pytest.raises(SystemExit, match=r"ENABLE_UCM_PATCH='ture'.*1 or 0"):
        activation.register()


def test_a_plugin_that_fails_to_load_is_not_just_logged(monkeypatch):
    monkeypatch.setenv("ENABLE_UCM_PATCH", "1")
    monkeypatch.setitem(sys.modules, "sglang.srt.server_args", None)
    with pytest.raises(SystemExit, match="ucm cannot start"):
        activation.register()


@pytest.mark.parametrize(
    ("version", "problem", "warning"),
    [
        (None, "not installed", None),
        ("0.4.10.post2", "too old", None),
        ("0.5.22", "too old", None),
        ("0.5.23", None, None),
        ("0.5.23.post1", None, None),
        ("0.5.24", None, "untested"),
        ("1.0.1+cu130", None, None),
        ("1.0.9", None, None),
        ("1.1.0.dev3", None, "untested"),
        ("0.0.0.dev0", None, "untested"),
        ("nightly", None, "untested"),
    ],
)
def test_versions(monkeypatch, version, problem, warning):
    monkeypatch.setattr(Releases, "installed", lambda _: version)
    report = compat.report()
    for text, expected in ((report.problem, problem), (report.warning, warning)):
        assert text is None if expected is None else expected in text
