"""The chart's volumes and the plain manifest's, in mount and PID namespaces as pods have."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.chart import ROOT, example, manifest, pods_of, render

UNSHARE = ["unshare", "--user", "--map-root-user", "--mount", "--pid", "--fork", "--kill-child"]

# It obeys one line at a time: "put NAME", "get NAME" or "empty ram".
PROGRAM = """
import json, os, sys
from tests.support.stores import FORMAT, chain, put, restore
from ucm.config import load_settings
from ucm.store import Store, admin

with Store(load_settings().store_options(), [FORMAT]) as store:
    shelf = store.shelf("model", FORMAT)
    for line in sys.stdin:
        order, name = line.split()
        if order == "put":
            answer = put(shelf, chain(name, 5)) and store.flush(30)
        elif order == "get":
            answer = restore(shelf, chain(name, 5))[0]
        else:
            answer = admin.clear(store.options, ["host"]).host_pages
        print("answer", json.dumps([os.getpid(), answer]), flush=True)
"""


def start_pod(pod, root, node):
    """`root` stands for the pod's file system, and `node` maps each hostPath to a real folder."""
    (container,) = pod["containers"]
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    script = []
    for mount in container["volumeMounts"]:
        target, volume = root / mount["mountPath"][1:], volumes[mount["name"]]
        target.mkdir(parents=True)
        source = ["--bind", node(volume["hostPath"]["path"])] if "hostPath" in volume else None
        script.append(shlex.join(map(str, ["mount", *(source or ["-t", "tmpfs", "own"]), target])))
    script.append("exec " + shlex.join([sys.executable, "-c", PROGRAM]))
    env = {item["name"]: item["value"] for item in container["env"] if "value" in item}
    env |= {name: f"{root}{env[name]}" for name in ("UCM_HOST_PATH", "UCM_DISK_PATH")}
    env |= {"UCM_HOST_SIZE": "8MiB", "UCM_DISK_SIZE": "32MiB", "HOME": str(root)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [*UNSHARE, "sh", "-ec", "\n".join(script)]
    return subprocess.Popen(command, cwd=ROOT, env=os.environ | env, **pipes)


def ask(pod, order):
    print(order, file=pod.stdin, flush=True)
    line = next(line for line in pod.stdout if line.startswith("answer "))
    pid, answer = json.loads(line.removeprefix("answer "))
    assert pid == 1
    return answer


def test_the_pods_of_a_node_share_both_tiers(tmp_path):
    if subprocess.run([*UNSHARE, "mount", "-t", "tmpfs", "own", tmp_path]).returncode != 0:
        pytest.skip("mount and PID namespaces are not allowed here")
    with tempfile.TemporaryDirectory(prefix="ucm-test-", dir="/dev/shm") as node_ram:

        def node(path):
            folder = Path(node_ram if path.startswith("/dev/shm/") else tmp_path / "node", path[1:])
            folder.mkdir(parents=True, exist_ok=True)
            return folder

        specs = [pods_of(render(example("one-gpu")))["server"]["spec"], manifest()["spec"]] * 2
        pods = [start_pod(spec, tmp_path / f"pod{n}", node) for n, spec in enumerate(specs)]
        try:
            for number, pod in enumerate(pods):
                assert ask(pod, f"put {number}")
            assert [ask(pod, "get 0") for pod in pods] == [[5, 0, 0]] * 4
            pods[0].kill()
            assert ask(pods[1], "empty ram") == 20
            for number, pod in enumerate(pods[1:]):
                assert ask(pod, f"get {number}") == [0, 5, 0]
        finally:
            for pod in pods:
                pod.kill()
                pod.communicate()
