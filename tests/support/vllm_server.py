"""A real vLLM server that tests use as they do SGLang's, so that most of them run on either."""

import functools
import json
import os
import subprocess
import textwrap
import uuid
from pathlib import Path

import pytest
import requests

from tests.support import processes
from tests.support.client import Reply
from tests.support.logs import wait_until
from tests.support.models import DEVICE, ROOT
from tests.support.server import write_plugins
from tests.support.steering import RESET, SteeredServer
from ucm.cli import engines

VLLM = processes.Engine(
    "vllm",
    os.environ.get("UCM_TEST_VLLM_PYTHON", str(ROOT / ".venv-vllm" / "bin" / "python")),
    engines.VLLM.cpu_environment,
    [
        "vllm.entrypoints.cli.serve",
        "vllm.entrypoints.cli.benchmark.main",
        "vllm.entrypoints.cli.launch",
        "vllm.entrypoints.cli.run_batch",
        "vllm.v1.engine.core",
        "vllm.v1.worker.cpu_worker",
        "vllm.v1.worker.cpu.standalone_model_runner",
        "vllm.model_executor.models.llama",
        "unittest.mock",
    ],
)
# These keep the server quiet, and a request's id in the log predictable.
VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_DISABLE_REQUEST_ID_RANDOMIZATION": "1",
    "HF_HUB_OFFLINE": "1",
}

SLOW_OFFLOADS = """
import time
from ucm.cache.offloads import Offloads

def slowly(*args, run_job=Offloads._run_job):
    time.sleep(0.3)
    run_job(*args)

patch(Offloads, "_run_job", slowly)
"""

DETACH = """
connector.shutdown()
in_workers("connector.shutdown()")
"""

ATTACH = """
arguments = "connector._vllm_config, connector.role, connector._kv_cache_config"
build_again = f"connector.__init__({arguments})"
manager = connector._kv_cache_manager
exec(build_again)
connector.bind_kv_cache_manager(manager)
in_workers(f"{build_again}; connector.register_kv_caches(connector.kept_tensors)")
engine._set_kv_connector_handshake_metadata()
"""


@functools.cache
def installed_vllm():
    """The version that the tests' servers run, or None."""
    source = "from importlib.metadata import version; print(version('vllm'), end='')"
    if not Path(VLLM.python).exists():
        return None
    return subprocess.check_output([VLLM.python, "-c", source], text=True)


def connector_flags(extra_config=None, **fields):
    """vLLM's own flag that selects ucm."""
    config = {
        "kv_connector": "UCMConnector",
        "kv_connector_module_path": "ucm.integration.vllm.ucm_connector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": extra_config or {},
    }
    return ["--kv-transfer-config", json.dumps(config | fields)]


class VllmServer(SteeredServer):
    """Takes `Server`'s options. A model's `flags` are SGLang's, and are left out.

    Async scheduling is on, as on a GPU. `script` runs without arguments.
    """

    engine = VLLM
    plugin = Path(__file__).with_name("vllm_plugin.py")
    ready_line, loading_line = "Application startup complete", "Loading model from scratch"

    def __init__(self, *args, **options):
        if not Path(VLLM.python).exists():
            pytest.skip("vLLM is not installed; `make setup` does that")
        super().__init__(*args, **options)

    def generate(self, ids, new_tokens=8, *, rid=None, timeout_s=120, **fields):
        """As `Client.generate`. `fields`: `cache_salt`, `model`, `kv_transfer_params` and so on."""
        body = {
            "prompt": ids,
            "request_id": rid or f"r{uuid.uuid4().hex[:16]}",
            "max_tokens": new_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "logprobs": 0,
            "return_token_ids": True,
            **fields,
        }
        response = self.post("/v1/completions", body, timeout_s)
        assert response.status_code == 200, f"{response.status_code}: {response.text}"
        answer = response.json()
        logprobs = answer["choices"][0]["logprobs"]["token_logprobs"]
        return reply_of(answer, f"{answer['id']}-0", logprobs)

    def flush(self, timeout_s=60):
        def reset():
            response = self.post("/reset_prefix_cache")
            assert response.status_code == 200, f"{response.text}\n{self.log.tail()}"
            return response.json()["success"]

        wait_until(reset, "an idle server", timeout_s)

    def schedulers(self):
        """The one process that reads the lower tiers."""
        return [each for each in self.processes() if each.name().startswith("VLLM::Engine")]

    def inject_everywhere(self, source, **variables):
        """`inject`, for the scheduler and each worker."""
        self.inject("exec(SOURCE); in_workers(SOURCE)", SOURCE=textwrap.dedent(source), **variables)

    def inject_in_workers(self, source, **variables):
        self.inject("in_workers(SOURCE)", SOURCE=textwrap.dedent(source), **variables)

    def detach(self):
        self.inject(DETACH)

    def attach(self):
        self._was_reopened = True
        self.inject(ATTACH)

    def _reconfigure(self, env, load_options):
        self.inject_everywhere("import os; patch_dict(os.environ, ENV)", ENV=env)

    def _undo(self):
        self.inject_everywhere(RESET)

    def _answers(self):
        try:
            return self.get("/health").ok
        except requests.ConnectionError:
            return False

    def _argv(self):
        if self.script is not None:
            (self.work / "script.py").write_text(textwrap.dedent(self.script))
            return [str(self.work / "script.py")]
        flags = ["--host", "127.0.0.1", "--port", str(self.port), "--served-model-name", "tiny"]
        flags += ["--tensor-parallel-size", str(self.tp), "--data-parallel-size", str(self.dp)]
        flags += ["--max-model-len", "4096", "--max-num-seqs", "32", "--async-scheduling"]
        flags += ["--max-num-batched-tokens", "512", "--num-gpu-blocks-override", "512"]
        flags += ["--enable-prompt-tokens-details", "--disable-uvicorn-access-log"]
        flags += ["--dtype", "float32"] if self._is_float32() else []
        flags += ["--block-size", str(self.page_size)] if self.page_size else []
        flags += connector_flags(self.extra_config) if self.switch == "flags" else []
        flags += self.flags
        flags = engines.VLLM.cpu_arguments(flags) if DEVICE == "cpu" else flags
        return ["-m", engines.vllm.MAIN_MODULE, "serve", str(self.model), *flags]

    def _environment(self):
        site, temporary = self.work / "site", self.work / "tmp"
        temporary.mkdir(exist_ok=True)
        env = processes.base_environment(None) | self.folders.env | VARIABLES
        env["TMPDIR"] = env["VLLM_CACHE_ROOT"] = env["VLLM_RPC_BASE_PATH"] = str(temporary)
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(site), env["PYTHONPATH"]]))
        plugins = write_plugins(site, self.plugins, "vllm.general_plugins")
        if self.switch == "absent":
            env["VLLM_PLUGINS"] = ",".join(plugins)
        if self.switch == "variable":
            env["ENABLE_UCM_PATCH"] = "1"
        env = {name: str(value) for name, value in (env | self.env).items() if value is not None}
        return engines.VLLM.cpu_environment(env, site) if DEVICE == "cpu" else env


def reply_of(answer, rid, logprobs):
    """The JSON of a completion or a chat, as the `Reply` that SGLang's client gives."""
    usage = answer["usage"]
    meta = {
        "prompt_tokens": usage["prompt_tokens"],
        "cached_tokens": (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0),
        "cached_tokens_details": answer["kv_transfer_params"],
    }
    return Reply(rid, answer["choices"][0]["token_ids"], logprobs, meta)
