"""Starting Python with an engine in it, in a new interpreter or forked from a zygote.

With UCM_TEST_ZYGOTE set to a folder, zygotes live there and serve later test runs too, until they
have been idle for a quarter of an hour. That saves each run the imports while developing.
"""

import atexit
import fcntl
import functools
import hashlib
import json
import os
import select
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tests.support import faults
from tests.support.logs import Log, wait_until
from tests.support.models import DEVICE, ROOT
from ucm.cli import engines

ZYGOTE = Path(__file__).with_name("zygote.py")
KEPT_FOLDER = os.environ.get("UCM_TEST_ZYGOTE")
KEPT_IDLE_S = 900
# These act before or during the imports, so each combination needs a zygote of its own.
AT_START = ("LD_PRELOAD", "LD_LIBRARY_PATH", "PYTHONHASHSEED", "OMP_NUM_THREADS")


class Engine(NamedTuple):
    """`preloaded` are the modules that its zygote imports."""

    name: str
    python: str
    cpu_environment: Callable
    preloaded: list


SGLANG = Engine(
    "sglang",
    sys.executable,
    engines.SGLANG.cpu_environment,
    [
        "sglang.srt.entrypoints.http_server",
        "sglang.srt.models.registry",
        # SGLang imports these while it starts, in every scheduler.
        "sglang.srt.arg_groups.pipeline",
        "sglang.srt.dllm.algorithm",
        "sglang.srt.mem_cache.rust_tree_core.adapter",
        "sglang.srt.mem_cache.unified_cache.linker_factory",
        "torch.utils.cpp_extension",
        "unittest.mock",
    ],
)


def start_fresh(argv, env, log, engine=SGLANG):
    with open(log, "ab") as output:
        return subprocess.Popen(
            [engine.python, *argv],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )


class Forked:
    """Like `start_fresh`'s result, as far as `pid` and `poll` go."""

    def __init__(self, argv, env, log, sglang_path, engine=SGLANG):
        self._socket = _connect(env, sglang_path, engine)
        request = {"argv": argv, "env": env, "log": str(log), "cwd": os.getcwd()}
        self._socket.sendall(json.dumps(request).encode() + b"\n")
        self._lines = self._socket.makefile("rb", buffering=0)
        self.pid = int(self._lines.readline())
        self.returncode = None

    def poll(self):
        if self.returncode is None and select.select([self._socket], [], [], 0)[0]:
            self.returncode = int(self._lines.readline())
            self._lines.close()
            self._socket.close()
        return self.returncode


def _connect(env, sglang_path, engine):
    at_start = {name: env[name] for name in AT_START if name in env}
    if "PYTEST_VERSION" in os.environ:
        # The library is idle until a server names a folder for it, so one zygote serves all tests.
        at_start.setdefault("LD_PRELOAD", faults.library())
    platform = sorted((ROOT / "ucm" / "cpu_platform" / engine.name).glob("*.py"))
    sources = [path.read_text() for path in (ZYGOTE, *platform)]
    recipe = [engine.python, engine.preloaded, sglang_path, sorted(at_start.items()), sources]
    kept = KEPT_FOLDER and env.get("LD_PRELOAD", faults.library()) == faults.library()
    parent = Path(KEPT_FOLDER) if kept else _session_folder()
    folder = parent / hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return _try_connect(folder) or _start_zygote(folder, at_start, sglang_path, kept, engine)


def _try_connect(folder):
    connection = socket.socket(socket.AF_UNIX)
    if connection.connect_ex(str(folder / "socket")) == 0:
        return connection
    connection.close()
    return None


def _start_zygote(folder, at_start, sglang_path, kept, engine):
    for name in ("socket", "log"):
        (folder / name).unlink(missing_ok=True)
    env = {**base_environment(sglang_path), **at_start, "TMPDIR": str(folder)}
    env = engine.cpu_environment(env, folder / "site")
    argv = [str(ZYGOTE), str(folder / "socket"), str(KEPT_IDLE_S if kept else 0), *engine.preloaded]
    zygote = start_fresh(argv, env, folder / "log", engine)
    if not kept:
        atexit.register(zygote.wait)
        atexit.register(zygote.kill)

    def connected():
        assert zygote.poll() is None, f"the imports failed:\n{Log(folder / 'log').tail()}"
        return _try_connect(folder)

    return wait_until(connected, f"the imports of {engine.name}", timeout_s=400)


@functools.cache
def _session_folder():
    folder = tempfile.mkdtemp(prefix="ucm-zygote-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def base_environment(sglang_path):
    """The caller's environment without ucm's settings, tuned for small servers on few cores."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("UCM_")}
    # Compiling SGLang and torch to bytecode anew would triple every start-up.
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    env.pop("ENABLE_UCM_PATCH", None)
    paths = [sglang_path, env.get("PYTHONPATH")]
    env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    # SGLang's versions build different sources under one extension name.
    extensions = env.get("TORCH_EXTENSIONS_DIR") or Path.home() / ".cache" / "torch_extensions"
    env["TORCH_EXTENSIONS_DIR"] = str(Path(extensions, Path(sglang_path or "sglang").name))
    # torch runs the `ninja` on PATH, which lies beside an interpreter that was not activated.
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env.get("PATH", os.defpath)])
    if DEVICE == "cpu":
        env["SGLANG_MAMBA_CONV_DTYPE"] = "float32"  # Like the models; the default would round.
    return env | {
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "GLOO_SOCKET_IFNAME": "lo",
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
    }
