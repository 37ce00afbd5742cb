"""The kinds of server that end-to-end tests share, and how a test asks for one."""

import contextlib

import pytest

from tests.support import faults, models
from tests.support.hits import pinned_pages
from tests.support.logs import Log, wait_until
from tests.support.server import OLD_SGLANG
from tests.support.steering import SteeredServer
from tests.support.stores import options_of
from tests.support.vllm_server import VllmServer
from ucm.store import admin

ADMIN_KEY = "for-tests"  # SGLang detaches a linker only for an administrator.
USUAL = ["--enable-metrics", "--chunked-prefill-size", "512"]
SMALL_CHUNKS = ["--chunked-prefill-size", "192"]
ONE_AT_A_TIME = ["--max-running-requests", "1"]
PRIORITY = ["--enable-priority-scheduling", "--decode-log-interval", "5"]

# Each kind's model and its options for `Server`. Tests run in the order of this table, so two
# kinds that one test uses together must be neighbours in it.
KINDS = {
    "mla": (models.mla, {"flags": SMALL_CHUNKS}),
    "mla_tp2": (models.mla, {"flags": SMALL_CHUNKS, "tp": 2}),
    "window_tp1": (models.sliding_window, {"flags": SMALL_CHUNKS}),
    "sliding_window": (models.sliding_window, {"flags": SMALL_CHUNKS, "tp": 2}),
    "mamba": (models.mamba, {"tp": 2}),
    "self_draft": (models.llama_drafting_for_itself, {}),
    "priority": (models.llama, {"flags": [*ONE_AT_A_TIME, *PRIORITY]}),
    "lpm": (models.llama, {"flags": [*ONE_AT_A_TIME, "--schedule-policy", "lpm"], "tp": 2}),
    "dp2": (models.llama, {"flags": USUAL, "dp": 2}),
    "old_tp1": (models.llama, {"flags": USUAL, "version": OLD_SGLANG}),
    "tp1": (models.llama, {"flags": USUAL}),
    "tp2": (models.llama, {"flags": USUAL, "tp": 2}),
    "vllm_tp1": (models.llama, {}),
    "vllm_tp2": (models.llama, {"tp": 2}),
    "vllm_sync": (models.llama, {"flags": ["--no-async-scheduling"]}),
    "vllm_window": (models.sliding_window, {}),
    "vllm_mamba": (models.mamba, {}),
    "vllm_mla": (models.mla, {"tp": 2}),
    "vllm_mla_tp1": (models.mla, {}),
    "vllm_window_tp2": (models.sliding_window, {"tp": 2}),
}


def on(*kinds, long=()):
    """Runs a test with `server` as each of `kinds`, and with --long as each of `long` too."""
    more = [pytest.param(kind, marks=pytest.mark.long) for kind in long]
    return pytest.mark.parametrize("server", [*kinds, *more], indirect=True)


def kinds_used_by(item):
    """A test names a kind as a fixture or through `on`."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    named = [*item.fixturenames, parameters.get("server")]
    return [kind for kind in KINDS if kind in named]


class SharedServers:
    def __init__(self):
        self._servers = {}

    def close_all_but(self, kinds):
        for kind in self._servers.keys() - kinds:
            self._servers.pop(kind).close()

    @contextlib.contextmanager
    def lend(self, kind):
        """The server of that kind with empty caches, and a `log` that begins now."""
        if kind not in self._servers:
            self._start(kind)
        server = self._servers[kind]
        server.log = server.whole_log.from_now()
        try:
            yield server
            print(f"--- end of {kind}'s log ---\n{server.log.tail()}")  # Shown only on failure.
            server.reset()
            wait_until(lambda: pinned_pages(server) == 0, "the last pin to go", timeout_s=20)
            admin.clear(options_of(server.folders))
            server.audit_log()
        except BaseException:
            self.close_all_but(self._servers.keys() - {kind})
            raise

    def _start(self, kind):
        make_model, options = KINDS[kind]
        make_server = VllmServer if kind.startswith("vllm") else SteeredServer
        server = make_server(make_model(), env={"UCM_LOG_LEVEL": "debug"}, **options)
        if make_server is SteeredServer:
            server.flags += ["--admin-api-key", ADMIN_KEY]
            server.headers["Authorization"] = f"Bearer {ADMIN_KEY}"
        server.env |= faults.environment(server.folders.disk)
        server.whole_log = Log(server.log.path)
        self._servers[kind] = server.__enter__()
