"""Options for the whole suite, and its isolation from the user's own settings and cache."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.support.clock import settable_clock
from tests.support.logs import UNEXPECTED_ERRORS
from tests.support.server import Server

SETTINGS = ("UCM_", "UC_LOGGER_", "UNIFIEDCACHE_", "ENABLE_UCM_PATCH")


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the tests marked long")


def pytest_configure(config):
    for name in list(os.environ):
        if name.startswith(SETTINGS) and not name.startswith("UCM_TEST_"):
            del os.environ[name]

    # Downloads and compiled extensions stay where they are; ucm's default folders move.
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(user_cache / "huggingface"))
    os.environ.setdefault("TORCH_EXTENSIONS_DIR", str(user_cache / "torch_extensions"))
    for name, parent in (("XDG_CACHE_HOME", None), ("UCM_HOST_PATH", "/dev/shm")):
        folder = os.environ[name] = tempfile.mkdtemp(prefix="ucm-test-", dir=parent)
        config.add_cleanup(lambda folder=folder: shutil.rmtree(folder, ignore_errors=True))


def pytest_itemcollected(item):
    """With `-n 2`, one worker runs all tests that start servers and the other runs the rest."""
    starts_servers = item.path.parent.name == "e2e" or hasattr(item.module, "Server")
    starts_servers |= item.get_closest_marker("server") is not None
    group = "servers" if starts_servers else item.module.__name__
    item.add_marker(pytest.mark.xdist_group(group))


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--long"):
        long = [item for item in items if item.get_closest_marker("long")]
        config.hook.pytest_deselected(items=long)
        items[:] = [item for item in items if not item.get_closest_marker("long")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A worker can send only valid UTF-8, and some tests log lone surrogates."""
    report = yield
    report.sections = [
        (title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections
    ]
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown():
    """ucm contains its errors, so one can hide behind a test that passes."""
    try:
        yield
    finally:
        errors, UNEXPECTED_ERRORS[:] = UNEXPECTED_ERRORS[:], []
    if errors:
        pytest.fail("\n".join(["ucm logged errors that the test did not expect:", *errors]), False)


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish(session):
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["servers"] = Server.started


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    Server.started += getattr(node, "workeroutput", {}).get("servers", 0)


def pytest_terminal_summary(terminalreporter):
    if Server.started:
        terminalreporter.write_line(f"servers started: {Server.started}")


@pytest.fixture
def clock():
    """The store's time of day, which the test can move for itself and the processes it starts."""
    with settable_clock() as settable:
        yield settable


@pytest.fixture(scope="session")
def long_run(request):
    """Whether `--long` was given, for tests that scale their work by it."""
    return request.config.getoption("--long")
