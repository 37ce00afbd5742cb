import sys
import types

import pytest

from ucm.integration.patching import Patch, install, is_wrapped, missing, when_imported, wrap

ENGINE = """
class Core:
    def __init__(self):
        self._steps = 0

    def step(self, batch, tag=None):
        return batch

def double(original, core, batch):
    return 2 * original(core, batch)
"""


@pytest.fixture
def engine(monkeypatch):
    module = types.ModuleType("some_engine")
    exec(ENGINE, vars(module))
    monkeypatch.setitem(sys.modules, "some_engine", module)
    return module


@pytest.mark.parametrize(
    ("target", "parameters", "is_there"),
    [
        ("some_engine:Core.step", "self batch", True),
        ("some_engine:Core.step", "self tag", False),
        ("some_engine:Core.run", "self", False),
        ("some_engine:Core._steps", None, True),
        ("some_engine:Core._batches", None, False),
        ("some_engine:Other.step", None, False),
        ("some_engine:double", "", True),
        ("no_engine:double", "", False),
    ],
)
def test_a_table_names_what_the_engine_lacks(engine, target, parameters, is_there):
    assert missing([Patch(target, parameters)]) == ([] if is_there else [target.split(":")[1]])


def test_a_table_is_installed_once_and_still_passes_its_check(engine):
    table = [
        Patch("some_engine:Core.step", "self batch", "some_engine:double"),
        Patch("some_engine:Core.step", "self batch", lambda original, *args: original(*args) + 1),
        Patch("some_engine:Core._steps"),
    ]
    install(table)
    install(table)
    assert engine.Core().step(5) == 11 and missing(table) == []


def test_wrapping_twice_runs_once_also_under_another_wrapper():
    owner = types.SimpleNamespace(f=lambda x: x)

    def double(original, x):
        return 2 * original(x)

    wrap(owner, "f", double)
    wrap(owner, "f", lambda original, x: original(x) + 1)
    wrap(owner, "f", double)
    assert owner.f(5) == 11 and is_wrapped(owner, "f", double)


def test_when_imported_runs_once_after_the_module(tmp_path, monkeypatch):
    (tmp_path / "awaited_module.py").write_text("READY = True")
    monkeypatch.syspath_prepend(tmp_path)
    finders, seen = list(sys.meta_path), []

    def action():
        seen.append(sys.modules["awaited_module"].READY)

    when_imported("awaited_module", action, only_if=lambda: True)
    assert seen == []
    try:
        __import__("awaited_module")
        assert seen == [True] and sys.meta_path == finders
        when_imported("awaited_module", action, only_if=lambda: True)
        assert seen == [True, True]
    finally:
        sys.modules.pop("awaited_module", None)
