"""Renders the Helm chart, and reads the result as Kubernetes would."""

import json
import re
import subprocess
from pathlib import Path

import yaml

from tests.support.remotes.base import Unavailable, program

ROOT = Path(__file__).resolve().parents[2]
CHART = ROOT / "deploy/helm/ucm"
MANIFEST = ROOT / "deploy/kubernetes/sglang.yaml"
RULES = CHART / "alerts.yaml"
EXAMPLES = sorted(path.stem for path in CHART.glob("examples/*.yaml"))


class Refused(Exception):
    """Helm's message."""


def tool(name):
    try:
        return program(name, "`make setup` installs it")
    except Unavailable as error:
        error.end_test()


def example(name):
    return CHART / f"examples/{name}.yaml"


def render(file, release="chat", **values):
    """The objects for a file of values, over which `values` win."""
    command = [tool("helm"), "template", release, CHART, "-f", file, "-f", "-"]
    run = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
    if run.returncode:
        raise Refused(run.stderr)
    return list(filter(None, yaml.load_all(run.stdout, yaml.CSafeLoader)))


def pods_of(objects):
    """Each kind of pod's template, by its component."""
    templates = []
    for spec in (each["spec"] for each in objects):
        group = spec.get("leaderWorkerTemplate", {})
        templates += [
            spec.get("template"),
            group.get("leaderTemplate"),
            group.get("workerTemplate"),
        ]
    return {t["metadata"]["labels"]["app.kubernetes.io/component"]: t for t in templates if t}


def manifest():
    """The template of the plain manifest's pods."""
    return yaml.safe_load(MANIFEST.read_text())["spec"]["template"]


def as_started(container, given=(), secrets=None):
    """A container's command and variables. `given` are those that the cluster adds."""
    env = {}

    def expand(text):
        return re.sub(
            r"\$\$|\$\((.*?)\)", lambda m: "$" if m[0] == "$$" else env.get(m[1], m[0]), text
        )

    for source in container.get("envFrom", ()):
        env |= secrets[source["secretRef"]["name"]]
    env |= dict(given)
    for item in container.get("env", ()):
        is_address = item.get("valueFrom") == {"fieldRef": {"fieldPath": "status.podIP"}}
        env[item["name"]] = "127.0.0.1" if is_address else expand(item["value"])
    return list(map(expand, container["command"])), env
