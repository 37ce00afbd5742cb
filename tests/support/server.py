"""A real SGLang server for tests, on loopback and with temporary cache folders."""

import contextlib
import importlib.metadata
import itertools
import json
import os
import random
import shutil
import signal
import socket
import sys
import tempfile
import textwrap
from pathlib import Path

import psutil
import pytest
import requests

from tests.support import models, processes
from tests.support.client import Client
from tests.support.logs import Log, wait_until
from tests.support.models import DEVICE
from ucm.cli import engines
from ucm.cli.engines import launch

OLD_SGLANG = "0.5.23"
PAGE_SIZE = 16
START_TIMEOUT_S = 400
READY = "The server is fired up and ready to roll"
MODEL_LOADS = "Load weight begin"
# A tiny model's prefill can beat a read on a busy machine, and `auto` would then rightly miss.
PATIENT = {"UCM_STAGE_TIMEOUT_MS": 60_000}
PROMPT_STOP = Path(__file__).with_name("prompt_stop.py")


class Folders:
    """A temporary host tier and SSD tier. Give one to several servers to have them share it."""

    def __init__(self, host_size="128MiB", disk_size="256MiB"):
        self.host = Path(tempfile.mkdtemp(prefix="ucm-test-", dir="/dev/shm"))
        self.disk = Path(tempfile.mkdtemp(prefix="ucm-test-"))
        self.env = {
            "UCM_HOST_PATH": str(self.host),
            "UCM_HOST_SIZE": str(host_size),
            "UCM_DISK_PATH": str(self.disk),
            "UCM_DISK_SIZE": str(disk_size),
        }

    def lose_host_tier(self):
        """What a reboot does. No server may be running."""
        shutil.rmtree(self.host)
        self.host.mkdir()

    def remove(self):
        shutil.rmtree(self.host, ignore_errors=True)
        shutil.rmtree(self.disk, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.remove()


class Server(Client):
    """`with Server(...) as server:` starts it and removes every trace afterwards.

    model: a `models.Model` or a path; by default `models.llama()`.
    flags: for SGLang; they win over the ones set here and over the model's.
    env: wins over everything set here; None unsets a variable.
    page_size: None leaves the choice to SGLang and ucm.
    switch: how ucm is switched on: "variable", "flags" (SGLang's own, with `extra_config` as
        `linker_extra_config`), "off" (installed, not asked for) or "absent" (plugin not loaded).
    start_by: "fork" runs `sglang.launch_server` in a fork of the zygote, with forked subprocesses.
        "python" (a new interpreter) and "serve" (`ucm serve`) start it as users do, and take ten
        times as long. Only they see variables that SGLang reads while it is imported.
    version: None for the installed SGLang, or OLD_SGLANG.
    folders: by default its own `Folders`.
    plugins: sources of modules with a `register()`, run as SGLang plugins.
    script: the source of a program to run in place of `sglang.launch_server`, with its arguments.
    """

    engine = processes.SGLANG
    ready_line, loading_line = READY, MODEL_LOADS
    started = 0  # How many launches in this process got as far as loading a model.

    def __init__(
        self,
        model=None,
        flags=(),
        *,
        env=None,
        tp=1,
        dp=1,
        page_size=PAGE_SIZE,
        switch="variable",
        extra_config=None,
        start_by="fork",
        version=None,
        folders=None,
        plugins=(),
        script=None,
    ):
        assert switch in ("variable", "flags", "off", "absent")
        assert start_by in ("fork", "python", "serve")
        self._sglang_path = sglang_path(version) if self.engine is processes.SGLANG else None
        require_gpus(tp * dp)
        self.port = free_port()
        super().__init__(f"http://127.0.0.1:{self.port}")
        self.model = model or models.llama()
        self.flags = [str(flag) for flag in flags]
        self.env = PATIENT | dict(env or {})
        self.tp, self.dp, self.page_size = tp, dp, page_size
        self.switch, self.extra_config = switch, extra_config
        # A process that has asked about CUDA cannot fork ones that use it.
        self.start_by = "python" if start_by == "fork" and DEVICE != "cpu" else start_by
        self.version, self.plugins, self.script = version, list(plugins), script
        self._owns_folders = folders is None
        self.folders = folders or Folders()
        self.work = Path(tempfile.mkdtemp(prefix="ucm-server-"))
        self.log = self._unaudited = Log(self.work / "log")
        self.log.path.touch()
        self.process = self._launch_log = None
        self._seen = set()

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, error_type, *_):
        if error_type:
            print(f"--- end of the server's log ---\n{self.log.tail()}")
        self.close()

    def launch(self):
        """Begin to start. `log` then holds this run only."""
        assert not self.running
        self.log = self._launch_log = self.log.from_now()
        argv, env = self._argv(), self._environment()
        if self.start_by == "fork":
            self.process = processes.Forked(
                argv, env, self.log.path, self._sglang_path, self.engine
            )
        else:
            self.process = processes.start_fresh(argv, env, self.log.path, self.engine)
        return self

    def wait_ready(self):
        self._wait_for_start()
        assert self.running, f"start-up failed, status {self.process.poll()}:\n{self.log.tail()}"
        wait_until(self._answers, lambda: f"the server to listen:\n{self.log.tail()}")
        return self

    def _answers(self):
        """SGLang may report ready before it listens, and handles SIGTERM only after a request."""
        flags = dict(itertools.pairwise(self.flags))
        client = Client(self.url)
        client.headers["Authorization"] = f"Bearer {flags.get('--api-key')}"
        try:
            return client.get("/server_info") is not None
        except requests.ConnectionError:
            return False

    def start(self):
        """Start and wait until ready; again after `stop` or `kill`, on the same folders."""
        return self.launch().wait_ready()

    def start_fails(self):
        """Start, assert that start-up stops with an error, clean up, and return the output."""
        try:
            self.launch()._wait_for_start()
            assert not self.running, f"the server started:\n{self.log.tail()}"
            assert self.process.poll() != 0, f"the server exited with 0:\n{self.log.tail()}"
            return self.log.text
        finally:
            self.close()

    def _wait_for_start(self):
        def decided():
            return not self.running or self.ready_line in self.log.text

        wait_until(decided, lambda: f"start-up:\n{self.log.tail()}", START_TIMEOUT_S)

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    @property
    def pid(self):
        return self.process.pid

    def processes(self):
        """The `psutil.Process` of the server and of each of its descendants."""
        found = []
        if self.running:
            with contextlib.suppress(psutil.NoSuchProcess):
                root = psutil.Process(self.pid)
                found = [root, *root.children(recursive=True)]
        self._seen.update(found)
        return found

    def schedulers(self):
        """The scheduler processes, in the order in which they were started."""
        found = [each for each in self.processes() if each.name().startswith("sglang::sched")]
        return sorted(found, key=lambda each: (each.create_time(), each.pid))

    def wait(self, timeout_s=120):
        """The exit status, once the server or script has ended."""
        wait_until(lambda: not self.running, lambda: f"the end:\n{self.log.tail()}", timeout_s)
        return self.process.poll()

    def stop(self):
        """Stop gracefully, by SIGTERM. Returns the exit status."""
        if self.processes():
            os.kill(self.pid, signal.SIGTERM)
        status = self.wait()
        self.kill()
        return status

    def kill(self):
        """SIGKILL every process of the server, and wait until they are gone."""
        if self.process is None:
            return
        self.processes()
        with contextlib.suppress(ProcessLookupError):
            if self.running or self._group_lives:
                os.killpg(self.pid, signal.SIGKILL)
        for process in self._seen:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.wait()
        wait_until(lambda: not any(map(is_alive, self._seen)), "killed processes to end")
        self._seen.clear()
        if self._launch_log is not None:
            Server.started += self.loading_line in self._launch_log.text
            self._launch_log = None

    @property
    def _group_lives(self):
        # The id of a group is not reused while it has members; a process of that id is a stranger.
        return not psutil.pid_exists(self.pid)

    def audit_log(self):
        """Fails the test for any error since the last audit that it did not expect. See `Log`."""
        unread, self._unaudited = self._unaudited, self._unaudited.from_now()
        unread.audit()

    def close(self):
        self.kill()
        if self.log.path.exists():
            self.audit_log()
        shutil.rmtree(self.work, ignore_errors=True)
        if self._owns_folders:
            self.folders.remove()

    def _argv(self):
        flags = ["--model-path", str(self.model), "--host", "127.0.0.1", "--port", str(self.port)]
        flags += ["--tp-size", str(self.tp), "--dp-size", str(self.dp), "--random-seed", "0"]
        flags += ["--max-total-tokens", "8192", "--max-running-requests", "32"]
        flags += ["--enable-cache-report", "--sleep-on-idle", "--skip-server-warmup"]
        flags += ["--dtype", "float32"] if self._is_float32() else []
        flags += ["--page-size", str(self.page_size)] if self.page_size else []
        flags += linker_flags(self.extra_config) if self.switch == "flags" else []
        flags += [] if DEVICE == "cpu" else ["--mem-fraction-static", "0.5"]
        flags += [*getattr(self.model, "flags", ()), *self.flags]
        if self.start_by == "serve":
            return ["-m", "ucm", "serve", *(["--cpu"] if DEVICE == "cpu" else []), *flags]
        flags = engines.SGLANG.cpu_arguments(flags) if DEVICE == "cpu" else flags
        if self.script is None:
            return ["-m", "sglang.launch_server", *flags]
        (self.work / "script.py").write_text(textwrap.dedent(self.script))
        return [str(self.work / "script.py"), *flags]

    def _is_float32(self):
        """SGLang's default would narrow such a model to 16 bits."""
        config = Path(self.model, "config.json")
        return config.exists() and json.loads(config.read_text()).get("dtype") == "float32"

    def _environment(self):
        site, temporary = self.work / "site", self.work / "tmp"
        shutil.rmtree(site, ignore_errors=True)
        temporary.mkdir(exist_ok=True)
        env = processes.base_environment(self._sglang_path) | self.folders.env
        env["TMPDIR"] = str(temporary)
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(site), env["PYTHONPATH"]]))
        plugins = write_plugins(site, [PROMPT_STOP.read_text(), *self.plugins])
        if self.switch == "absent":
            env["SGLANG_PLUGINS"] = ",".join(plugins)
        if self.switch == "variable" and self.start_by != "serve":
            env["ENABLE_UCM_PATCH"] = "1"
        env = {name: str(value) for name, value in (env | self.env).items() if value is not None}
        if DEVICE == "cpu" and self.start_by != "serve":
            env = engines.SGLANG.cpu_environment(env, site)
        return env


def start_all(*servers):
    """Start several side by side, as the nodes of one deployment must be."""
    for server in servers:
        server.launch()
    for server in servers:
        server.wait_ready()


def linker_flags(extra_config=None):
    """SGLang's own flags that select ucm."""
    config = {
        "linker": "UcmDirectLinker",
        "linker_module_path": "ucm.integration.sglang.ucm_direct_linker",
        "linker_extra_config": extra_config or {},
    }
    return [
        "--enable-unified-cache-external-linker",
        *("--unified-cache-external-linker-backend", "dynamic"),
        *("--unified-cache-external-linker-config", json.dumps(config)),
    ]


def write_plugins(site, sources, group="sglang.srt.plugins"):
    """Install each source as a plugin in `site`, and return their names."""
    names = [f"ucm_test_plugin_{number}" for number in range(len(sources))]
    for name, source in zip(names, sources, strict=True):
        launch.write_distribution(site, name, {group: f"{name} = {name}:register"})
        (site / f"{name}.py").write_text(textwrap.dedent(source))
    return names


def sglang_path(version):
    """What to put on PYTHONPATH to get that SGLang. Skips the test where it is missing."""
    try:
        if version in (None, importlib.metadata.version("sglang")):
            return None
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("SGLang is not installed")
    path = Path(sys.prefix, f"sglang-{version}")
    if not path.is_dir():
        pytest.skip(f"SGLang {version} is not installed in {path}")
    return str(path)


def require_gpus(count):
    if DEVICE != "cpu":
        import torch

        if torch.cuda.device_count() < count:
            pytest.skip(f"needs {count} GPUs")


def free_port():
    """Below SGLang's own picks and the kernel's, so that nothing takes it before it is bound."""
    while True:
        port = random.SystemRandom().randrange(12000, 21000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def is_alive(process):
    try:
        # A killed process turns zombie before its other threads have let go of files and locks.
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.NoSuchProcess:
        return False
