"""Servers as the steps need them: pages of 64, CUDA graphs, overlap and no network."""

import json
import re
import shutil
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import requests

from tests.gpu.plugins.copier import MODE_VARIABLE
from tests.gpu.results import Skipped
from tests.support import models
from tests.support.client import Reply
from tests.support.logs import wait_until
from tests.support.steering import SteeredServer
from tests.support.vllm_server import VLLM, VllmServer, reply_of
from ucm.store import StoreOptions, admin

PAGE_SIZE = 64
MAX_BATCH = 8
FLAGS = (
    *("--max-running-requests", MAX_BATCH, "--mem-fraction-static", 0.8),
    # Graphs are captured only for the sizes that a hit and a decode step have here, to start soon.
    *("--cuda-graph-max-bs-decode", MAX_BATCH, "--cuda-graph-max-bs-prefill", PAGE_SIZE),
)


SAY_DEFAULTS = """
config = engine.vllm_config
print("async:", config.scheduler_config.async_scheduling, flush=True)
print("extensible:", config.cache_config.enable_extensible_kv_cache, flush=True)
"""


class Checked:
    """What the steps do with a server of either engine. Without `tier_bytes` it runs no ucm."""

    def __init__(self, run, model, flags, tier_bytes, env, plugins, ssd=None, **more):
        self._mode_path = run.ssd / "mode"
        self.set_mode("")
        ram, ssd = Path(tempfile.mkdtemp(dir=run.ram)), ssd or Path(tempfile.mkdtemp(dir=run.ssd))
        self._store = StoreOptions(ram, tier_bytes, (ssd,), tier_bytes)
        settings = {
            "UCM_HOST_PATH": ram,
            "UCM_DISK_PATH": ssd,
            "UCM_HOST_SIZE": tier_bytes,
            "UCM_DISK_SIZE": tier_bytes,
            "UCM_DISK_WRITE_BUDGET": "off",
            "UCM_STAGE_TIMEOUT_MS": 120_000,  # A slow SSD must give a slow hit, not a recompute.
            "UCM_RECHECK_RATE": 0,  # The steps expect whole hits.
        }
        super().__init__(
            model,
            flags,
            env={**settings, "HF_HUB_OFFLINE": 1, MODE_VARIABLE: self._mode_path, **(env or {})},
            page_size=PAGE_SIZE,
            switch="variable" if tier_bytes else "absent",
            plugins=[plugin_source(name) for name in plugins],
            **more,
        )

    def set_mode(self, mode):
        """Tell plugins/copier.py what to do from now on."""
        partial = self._mode_path.with_suffix(".partial")
        partial.write_text(mode)
        partial.replace(self._mode_path)

    def wait_until_written(self):
        """Until ucm's SSD tier has all that its RAM tier has, and nothing is being copied."""

        def is_written():
            status = admin.status(self._store)
            return not status.host.pinned_pages and status.disk.pages >= status.host.pages

        wait_until(is_written, "the SSD tier to catch up", timeout_s=120)

    def clear(self, *tiers):
        """Empty the device cache, and these of ucm's tiers."""
        self.flush()
        self.wait_until_written()  # Pages that are being written cannot be cleared.
        admin.clear(self._store, tiers)

    def close(self):
        super().close()
        for folder in (self._store.host_path, *self._store.disk_paths):
            shutil.rmtree(folder)

    def _time_post(self, path, body):
        """The answer and its seconds. Making the JSON is the client's work, and is not timed."""
        text, headers = json.dumps(body), {"Content-Type": "application/json"}
        with requests.Session() as session:
            session.trust_env = False  # No proxy.
            started_s = time.perf_counter()
            response = session.post(self.url + path, text, headers=headers, timeout=120)
            elapsed_s = time.perf_counter() - started_s
        response.raise_for_status()
        return response.json(), elapsed_s


class CheckedSglang(Checked, SteeredServer):
    def __init__(self, run, model, pool_tokens, flags, tier_bytes=0, env=None, plugins=(), **more):
        flags = [*FLAGS, "--max-total-tokens", pool_tokens, *flags, *run.sglang_flags]
        flags += ["--admin-api-key", "gpu-check"]  # `reopen` needs one.
        plugins = ["copier", *plugins] if tier_bytes else plugins
        super().__init__(run, model, flags, tier_bytes, env, plugins, **more)
        self.headers["Authorization"] = "Bearer gpu-check"
        # Two prompts that are larger than the device pool together.
        self._fillers = [models.prompt(pool_tokens // 2 + 2 * PAGE_SIZE) for _ in range(2)]

    def displace(self):
        """Push all else off the device.

        A flush would also empty HiCache's RAM, and torch's allocator, which the next forward pass
        would have to fill again.
        """
        for ids in self._fillers:
            self.generate(ids, 1)

    def time_generation(self, ids, new_tokens):
        sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        return self._time_post("/generate", {"input_ids": ids, "sampling_params": sampling})

    def time_first_token(self, ids):
        answer, elapsed_s = self.time_generation(ids, 1)
        meta = answer["meta_info"]
        return Reply(meta["id"], answer["output_ids"], [], meta), elapsed_s


class CheckedVllm(Checked, VllmServer):
    """On a GPU it leaves the pool's size to vLLM, whose default is then the extensible KV cache.

    That makes the connector after the graphs are captured, on remapped memory.
    """

    def __init__(self, run, model, flags, tier_bytes=0, env=None, plugins=(), **more):
        if not Path(VLLM.python).exists():
            raise Skipped("vLLM is not installed; `make setup` does that")
        self._is_rehearsal = run.is_rehearsal
        plugins = ["vllm_copier", *plugins] if tier_bytes else plugins
        super().__init__(run, model, [*flags, *run.vllm_flags], tier_bytes, env, plugins, **more)

    def displace(self):
        """A peer may give its blocks back only while vLLM takes steps."""

        def is_flushed():
            self.time_first_token(models.prompt(2))
            return self.post("/reset_prefix_cache").json()["success"]

        wait_until(is_flushed, "vLLM to drop its blocks")

    def time_first_token(self, ids):
        body = {"prompt": ids, "max_tokens": 1, "temperature": 0, "return_token_ids": True}
        answer, elapsed_s = self._time_post("/v1/completions", body)
        return reply_of(answer, f"{answer['id']}-0", []), elapsed_s

    def _argv(self):
        argv = super()._argv()
        position = argv.index("--num-gpu-blocks-override")
        return argv if self._is_rehearsal else argv[:position] + argv[position + 2 :]


def assert_loaded(log, reply, tier, tokens):
    for load in log.wait("CacheLoad", request_id=reply.rid):
        assert load.fields.get(f"{tier}_tokens") == tokens, load.message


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
    """A started `CheckedSglang`."""
    with running(case, CheckedSglang(run, *arguments, **options)) as server:
        info = server.get("/server_info").json()
        assert info["page_size"] == PAGE_SIZE, f"SGLang chose pages of {info['page_size']}"
        if not (run.is_rehearsal and info["speculative_algorithm"]):  # It cannot, on a CPU.
            assert not info["disable_overlap_schedule"], "SGLang turned its overlap scheduler off"
        yield server


@contextmanager
def serving_vllm(run, case, *arguments, **options):
    """A started `CheckedVllm`."""
    with running(case, CheckedVllm(run, *arguments, **options)) as server:
        server.inject(SAY_DEFAULTS)
        assert "async: True" in server.log.text, "vLLM turned async scheduling off"
        if server.switch != "absent":
            is_extensible = "extensible: True" in server.log.text
            assert is_extensible != run.is_rehearsal, "vLLM turned its extensible KV cache off"
        yield server


def ran_in_graphs(log, phase):
    """Whether every "Prefill" or "Decode" batch in SGLang's log, at least one, replayed a graph."""
    log.wait_text(rf"{phase} batch.* graph: ")
    return set(re.findall(rf"{phase} batch.* graph: (True|False)", log.text)) == {"True"}


def assert_decodes_in_graphs(run, log):
    """The CPU platform has no graphs, so a rehearsal must read the opposite in the log."""
    assert ran_in_graphs(log, "Decode") != run.is_rehearsal, "decoding ran without CUDA graphs"
