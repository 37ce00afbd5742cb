"""SGLang servers as the steps need them: pages of 64, CUDA graphs, overlap and no network."""

import re
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.gpu.plugins.copier import MODE_VARIABLE
from tests.support import models
from tests.support.logs import wait_until
from tests.support.server import Server
from ucm.store import StoreOptions, admin

PAGE_SIZE = 64
MAX_BATCH = 8
FLAGS = (
    *("--max-running-requests", MAX_BATCH, "--mem-fraction-static", 0.8),
    # Graphs are captured only for the sizes that a hit and a decode step have here, to start soon.
    *("--cuda-graph-max-bs-decode", MAX_BATCH, "--cuda-graph-max-bs-prefill", PAGE_SIZE),
)


class CheckedServer(Server):
    """Without `tier_bytes` it runs no ucm."""

    def __init__(self, run, model, pool_tokens, flags, tier_bytes=0, env=None, plugins=(), **more):
        self._mode_path = run.ssd / "mode"
        self.set_mode("")
        ram, ssd = (Path(tempfile.mkdtemp(dir=parent)) for parent in (run.ram, run.ssd))
        self._store = StoreOptions(ram, tier_bytes, (ssd,), tier_bytes)
        settings = {
            "UCM_HOST_PATH": ram,
            "UCM_DISK_PATH": ssd,
            "UCM_HOST_SIZE": tier_bytes,
            "UCM_DISK_SIZE": tier_bytes,
            "UCM_STAGE_TIMEOUT_MS": 120_000,  # A slow SSD must give a slow hit, not a recompute.
            "UCM_RECHECK_RATE": 0,  # The steps expect whole hits.
        }
        plugins = ["copier", *plugins] if tier_bytes else plugins
        super().__init__(
            model,
            [*FLAGS, "--max-total-tokens", pool_tokens, *flags, *run.sglang_flags],
            env={**settings, "HF_HUB_OFFLINE": 1, MODE_VARIABLE: self._mode_path, **(env or {})},
            page_size=PAGE_SIZE,
            switch="variable" if tier_bytes else "absent",
            plugins=[plugin_source(name) for name in plugins],
            **more,
        )
        # Two prompts that are larger than the device pool together.
        self._fillers = [models.prompt(pool_tokens // 2 + 2 * PAGE_SIZE) for _ in range(2)]

    def set_mode(self, mode):
        """Tell plugins/copier.py what to do from now on."""
        write_mode(self._mode_path, mode)

    def displace(self):
        """Push all else off the device.

        A flush would also empty HiCache's RAM, and torch's allocator, which the next forward pass
        would have to fill again.
        """
        for ids in self._fillers:
            self.generate(ids, 1)

    def wait_until_written(self):
        wait_until_written(self._store)

    def clear(self, *tiers):
        """Empty the device cache, and these of ucm's tiers."""
        self.flush()
        self.wait_until_written()  # Pages that are being written cannot be cleared.
        admin.clear(self._store, tiers)

    def close(self):
        super().close()
        for folder in (self._store.host_path, *self._store.disk_paths):
            shutil.rmtree(folder)


def wait_until_written(store):
    """Until ucm's SSD tier has all that its RAM tier has, and nothing is being copied."""

    def is_written():
        status = admin.status(store)
        return not status.host.pinned_pages and status.disk.pages >= status.host.pages

    wait_until(is_written, "the SSD tier to catch up", timeout_s=120)


def assert_loaded(log, reply, tier, tokens):
    for load in log.wait("CacheLoad", request_id=reply.rid):
        assert load.fields.get(f"{tier}_tokens") == tokens, load.message


def write_mode(path, mode):
    partial = path.with_suffix(".partial")
    partial.write_text(mode)
    partial.replace(path)


def plugin_source(name):
    return f"""
        import sys
        sys.path.insert(0, {str(models.ROOT)!r})
        from tests.gpu.plugins.{name} import register
    """


@contextmanager
def running(case, server):
    """Starts a server of either engine. Its log is kept beside the results, whatever happens."""
    try:
        server.start()
        if server.switch != "absent":
            case.assert_path(server.log.wait("CacheConfig")[0]["copy_path"])
            server.log.wait("CacheIdentity", kind="active")
        yield server
        errors = [event.message for event in server.log.events() if event.level in "EC"]
        assert not errors, f"ucm logged an error: {errors[0]}"
    finally:
        shutil.copyfile(server.log.path, case.log_path)
        server.close()


@contextmanager
def serving(run, case, *arguments, **options):
    """A started `CheckedServer`."""
    with running(case, CheckedServer(run, *arguments, **options)) as server:
        info = server.get("/server_info").json()
        assert info["page_size"] == PAGE_SIZE, f"SGLang chose pages of {info['page_size']}"
        if not (run.is_rehearsal and info["speculative_algorithm"]):  # It cannot, on a CPU.
            assert not info["disable_overlap_schedule"], "SGLang turned its overlap scheduler off"
        yield server


def ran_in_graphs(log, phase):
    """Whether every "Prefill" or "Decode" batch in SGLang's log, at least one, replayed a graph."""
    log.wait_text(rf"{phase} batch.* graph: ")
    return set(re.findall(rf"{phase} batch.* graph: (True|False)", log.text)) == {"True"}


def assert_decodes_in_graphs(run, log):
    """The CPU platform has no graphs, so a rehearsal must read the opposite in the log."""
    assert ran_in_graphs(log, "Decode") != run.is_rehearsal, "decoding ran without CUDA graphs"
