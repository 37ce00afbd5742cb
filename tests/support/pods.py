"""Runs a rendered pod as plain processes, with the part of a kubelet that needs no container.

The command, the variables and the probes are the pod's. A mount becomes a temporary folder, a port
a free one, and every address loopback. The engine gets the CPU platform.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import requests

from tests.support import faults, models, processes
from tests.support.chart import as_started
from tests.support.logs import wait_until
from tests.support.server import START_TIMEOUT_S, Server, free_port
from tests.support.vllm_server import VllmServer
from ucm.cli import engines

PORTS = ("8000", "30000", "8998", "5600")
LOOPBACK = {"UCM_TEST_LOOPBACK_ONLY": 1, "UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
LOOPBACK |= {"MC_MIN_RPC_PORT": 22000, "MC_MAX_RPC_PORT": 29000}


class _Pod:
    """`node` is its node's `Folders`. `group` is its index in a replica, and that one's port."""

    def __init__(self, template, node, secrets=None, group=None, start_by="fork"):
        self.spec = template["spec"]
        (self.container,) = self.spec["containers"]
        super().__init__(folders=node, switch="off", start_by=start_by)
        self._secrets, self._given = secrets or {}, {}
        self.ports = {port: str(free_port()) for port in PORTS}
        self.ports |= dict.fromkeys(("8000", "30000"), str(self.port))
        if group:
            self._given = {"LWS_LEADER_ADDRESS": "127.0.0.1", "LWS_WORKER_INDEX": str(group[0])}
            self.ports["29500"] = str(group[1])
        self._volumes = {volume["name"]: self._make(volume) for volume in self.spec["volumes"]}
        self.command, variables = self.localized(self.container)
        # The tests' own switch and tiers are taken away, and SGLang's probe works as in a cluster.
        unset = dict.fromkeys([*node.env, "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION"])
        self.env |= unset | LOOPBACK | {"LD_PRELOAD": faults.library()} | variables

    def _make(self, volume):
        path = volume.get("hostPath", {}).get("path", "")
        if path == "/models":
            return Path(models.llama()).parent
        if path:
            return self.folders.host if path.startswith("/dev/shm/") else self.folders.disk
        folder = Path(tempfile.mkdtemp(dir=self.work))
        if secret := volume.get("secret"):
            for item in secret["items"]:
                (folder / item["path"]).write_text(self._secrets[secret["secretName"]][item["key"]])
        return folder

    def localized(self, container):
        """A container's command and variables, for this machine."""
        mounts = {m["mountPath"]: str(self._volumes[m["name"]]) for m in container["volumeMounts"]}
        paths = f"^({'|'.join(mounts)})(?=/|$)"

        def local(text):
            text = re.sub(paths, lambda found: mounts[found[0]], text)
            text = re.sub(r"(^|[=:])(\d+)$", lambda m: m[1] + self.ports.get(m[2], m[2]), text)
            return text.replace("0.0.0.0", "127.0.0.1")

        command, env = as_started(container, self._given, self._secrets)
        return list(map(local, command)), {name: local(value) for name, value in env.items()}

    def python_arguments(self, command):
        if command[0] in ("python", "python3"):
            return command[1:]
        return [str(self.commands / command[0]), *command[1:]]

    def launch(self):
        for container in self.spec["initContainers"]:
            command, env = self.localized(container)
            if command[0] == "chown":  # Only root could do it.
                assert all(Path(folder).is_dir() for folder in command[2:])
            else:
                command = [self.engine.python, *self.python_arguments(command)]
                env = processes.base_environment(None) | env
                subprocess.run(command, env=env, check=True, stdout=subprocess.DEVNULL)
        return super().launch()

    def passes(self, probe):
        asked = self.container[probe]
        ports = {port["name"]: str(port["containerPort"]) for port in self.container["ports"]}
        url = f"http://127.0.0.1:{self.ports[ports[asked['httpGet']['port']]]}"
        try:
            return requests.get(url + asked["httpGet"]["path"], timeout=asked["timeoutSeconds"]).ok
        except requests.RequestException:
            return False

    def wait_ready(self):
        def has_ended_or_passes(probe):
            return not self.running or self.passes(probe)

        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            if probe in self.container:
                wait_until(lambda p=probe: has_ended_or_passes(p), self.log.tail, START_TIMEOUT_S)
        assert self.running, self.log.tail()
        for process in self.processes():
            for each in process.net_connections("inet"):
                assert each.status != psutil.CONN_LISTEN or re.search(r"127\.|^::1$", each.laddr.ip)
        return self


class SglangPod(_Pod, Server):
    commands = Path(sys.executable).parent

    def _argv(self):
        argv = self.python_arguments(self.command)
        return [*argv[:2], *engines.SGLANG.cpu_arguments(argv[2:])]


class VllmPod(_Pod, VllmServer):
    commands = models.ROOT / ".venv-vllm/bin"  # An older release's environment has none.

    def _argv(self):
        argv = self.python_arguments(self.command)
        return [*argv[:2], *engines.VLLM.cpu_arguments(argv[2:])]


PODS = {"sglang": SglangPod, "vllm": VllmPod}
