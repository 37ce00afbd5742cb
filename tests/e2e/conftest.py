"""Servers for end-to-end tests.

`tp1`, `tp2`, `dp2` and `old_tp1` start at their first use and serve the whole session. Each test
gets an empty device cache and a log that begins with it; the store keeps what others left, so use
fresh prompts (`models.prompt`). A test that breaks or reconfigures a server takes `new_server`.
"""

from pathlib import Path

import pytest

from tests.support.logs import Log
from tests.support.server import OLD_SGLANG, Folders, Server

SHARED_FLAGS = ["--enable-metrics", "--chunked-prefill-size", "512"]


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.server)


@pytest.fixture(scope="session")
def shared_servers():
    servers = {}
    yield servers
    for server in servers.values():
        server.close()


def _lend(servers, name, **options):
    if name not in servers:
        servers[name] = Server(flags=SHARED_FLAGS, env={"UCM_LOG_LEVEL": "debug"}, **options)
    server = servers[name]
    if not server.running:
        server.kill()
        server.start()
    server.flush()
    whole_run = Log(server.log.path, server.log.offset)
    server.whole_log, server.log = whole_run, whole_run.from_now()
    yield server
    print(f"--- end of {name}'s log ---\n{server.log.tail()}")  # Shown only on failure.
    server.log = whole_run


@pytest.fixture
def tp1(shared_servers):
    yield from _lend(shared_servers, "tp1")


@pytest.fixture
def tp2(shared_servers):
    yield from _lend(shared_servers, "tp2", tp=2)


@pytest.fixture
def dp2(shared_servers):
    yield from _lend(shared_servers, "dp2", dp=2)


@pytest.fixture
def old_tp1(shared_servers):
    yield from _lend(shared_servers, "old_tp1", version=OLD_SGLANG)


@pytest.fixture
def folders():
    """Cache folders for the servers of one test to share."""
    with Folders() as made:
        yield made


@pytest.fixture
def new_server(folders):
    """`new_server(...)` is a started `Server(...)`, removed after the test.

    It depends on `folders` only so that the servers end first; pass them to share them.
    """
    servers = []

    def make(*args, start=True, **options):
        servers.append(Server(*args, **options))
        return servers[-1].start() if start else servers[-1]

    yield make
    for server in servers:
        if server.log.path.exists():
            print(f"--- end of a server's log ---\n{server.log.tail()}")  # Shown only on failure.
        server.close()
