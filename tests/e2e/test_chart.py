"""Starts what the chart renders for each example and engine, with a tiny model and small tiers."""

import contextlib
import json
import re
import subprocess
from functools import partial
from pathlib import Path

import pytest
import requests

from tests.support import disaggregation, hits, models, processes, vllm_deployments
from tests.support.chart import ROOT, RULES, example, manifest, pods_of, render, tool
from tests.support.logs import wait_until
from tests.support.pods import PODS
from tests.support.remotes import open_remote
from tests.support.remotes.base import wait_for_port
from tests.support.remotes.minio import CLIENT_ENV
from tests.support.server import Folders, free_port, start_all
from tests.support.stores import SECRET, options_of
from ucm.store import admin

pytestmark = pytest.mark.long
each_engine = pytest.mark.parametrize("engine", PODS)

ARGS = {
    "sglang": "--dtype float32 --page-size 16 --max-total-tokens 8192 --max-running-requests 32",
    "vllm": "--dtype float32 --block-size 16 --max-model-len 4096 --num-gpu-blocks-override 512",
}
SMALL = {"gpus": 1, "ram": {"size": "128Mi"}, "ssd": {"size": "256Mi"}}
SECRETS = {"ucm": {"secret": SECRET + "\n"}, "bucket": CLIENT_ENV}


def templates(name, engine, more_args=(), **values):
    model, args = f"/models/{Path(models.llama()).name}", [*ARGS[engine].split(), *more_args]
    return pods_of(render(example(name), engine=engine, model=model, args=args, **SMALL | values))


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def new_pod(engine, cleanup):
    """Each is on a node of its own."""

    def make(template, secrets=SECRETS, **options):
        pod = PODS[engine](template, cleanup.enter_context(Folders()), secrets, **options)
        cleanup.callback(pod.close)
        cleanup.callback(lambda: print(pod.log.tail()))  # Shown only on failure.
        return pod

    return make


def run_beside(cleanup, command, **options):
    process = cleanup.enter_context(subprocess.Popen(command, **options))
    cleanup.callback(process.kill)
    return process


def start_prometheus(cleanup, folder, target):
    """Returns a function that gives a query's samples."""
    every_second = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    job = {"job_name": "pods", "static_configs": [{"targets": [target]}]}
    config = {"global": every_second, "rule_files": [str(RULES)], "scrape_configs": [job]}
    (folder / "prometheus.yml").write_text(json.dumps(config))
    port = free_port()
    flags = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"]
    command = [tool("prometheus"), *flags, f"--web.listen-address=127.0.0.1:{port}"]
    wait_for_port(run_beside(cleanup, command), port)
    wait_until(lambda: requests.get(f"http://127.0.0.1:{port}/-/ready").ok, "Prometheus")

    def query(text):
        answer = requests.get(f"http://127.0.0.1:{port}/api/v1/query", {"query": text})
        return answer.json()["data"]["result"]

    return query


@each_engine
def test_one_gpu_with_the_ram_tiers_pod_and_prometheus(engine, new_pod, cleanup, tmp_path):
    """So low a budget drops pages, and the remote's folder can be taken away."""
    (share := tmp_path / "share").mkdir()
    values = {"remote": {"url": share.as_uri(), "secretName": "ucm"}}
    pods = templates("one-gpu", engine, env={"UCM_DISK_WRITE_BUDGET": "1MiB"}, **values)
    pod = new_pod(pods["server"], start_by="python")
    command, env = pod.localized(*pods["ram-tier"]["spec"]["containers"])
    command = [pod.engine.python, *pod.python_arguments(command)]
    holder = run_beside(cleanup, command, env=processes.base_environment(None) | env)
    wait_until(lambda: admin.status(options_of(pod.folders)).host.exists, "the RAM tier")
    (reserved,) = [path.stat().st_ino for path in pod.folders.host.rglob("pages")]
    pod.start()
    assert [path.stat().st_ino for path in pod.folders.host.rglob("pages")] == [reserved]

    # The server has had no request yet.
    query = start_prometheus(cleanup, tmp_path, f"127.0.0.1:{pod.port}")
    wait_until(lambda: len(query("ucm:tier_healthy == 1")) == 3, "three healthy tiers", 25)
    texts = RULES.read_text() + (ROOT / "deploy/grafana/ucm.json").read_text()
    selectors = set(re.findall(r"ucm:\w+(?:\{reason[^}]*\})?", texts))
    assert len(selectors) > 25 and [each for each in selectors if not query(each)] == []
    assert query("ALERTS") == []
    share.rename(tmp_path / "away")
    wait_until(lambda: query('ALERTS{alertname="UcmTierOff",tier="remote"}'), "the alert", 25)

    ids, on_device = hits.store(pod)
    hits.assert_restored(pod, pod.generate(ids), on_device, "host")
    wait_until(lambda: query('ALERTS{alertname="UcmPagesLeftOut",reason="budget"}'), "the alert")
    assert pod.log.wait("CacheDrop", tier="disk", reason="budget")
    assert holder.poll() is None and pod.stop() == 0


@each_engine
def test_remote(engine, new_pod, cleanup):
    remote = cleanup.enter_context(open_remote("s3"))
    template = templates("remote", engine, remote={"url": remote.url})["server"]
    start_all(one := new_pod(template), two := new_pod(template))
    ids, on_device = hits.store(one)
    wait_until(lambda: hits.metric(one, "ucm:tier_written_bytes_total", tier="remote"), "uploads")
    one.stop()
    hits.assert_restored(two, two.generate(ids), on_device, "remote")


@each_engine
def test_prefill_and_decode(engine, new_pod, cleanup):
    remote = cleanup.enter_context(open_remote("redis"))
    roles = {"prefill": {"gpus": 1}, "decode": {"gpus": 1}}
    over_tcp = ["--disaggregation-transfer-backend", "mooncake_tcp"] * (engine == "sglang")
    values = {"disaggregation": roles, "remote": {"url": ""}, "envFromSecrets": ["redis"]}
    secrets = SECRETS | {"redis": {"UCM_REMOTE_URL": remote.url}}  # It has a password.
    pods = templates("prefill-decode", engine, over_tcp, **values)
    prefill, decode = (new_pod(pods[role], secrets) for role in roles)
    start_all(prefill, decode)
    if engine == "sglang":
        port = pods["prefill"]["metadata"]["annotations"]["sglang.ai/bootstrap-port"]
        prefill.flags = ["--disaggregation-bootstrap-port", prefill.ports[port]]
        pair = disaggregation.Pair(prefill, decode)
    else:
        pair = vllm_deployments.Pair.of(prefill, decode)
    cold = pair.generate(ids := models.prompt(hits.PROMPT))
    pair.flush()
    assert pair.generate(ids).output_ids == cold.output_ids
    assert prefill.log.wait("CacheLoad", host_tokens=hits.HIT)
    assert hits.metric(prefill, "ucm:tier_healthy", tier="remote") == 1


@each_engine
def test_two_nodes(engine, new_pod):
    pods, port = templates("two-nodes", engine), free_port()
    first = new_pod(pods["server"], group=(0, port))
    second = new_pod(pods["server-follower"], group=(1, port))
    start_all(first, second)
    ids, on_device = hits.store(first)
    assert first.generate(ids).output_ids == on_device.output_ids
    for rank, pod in enumerate((first, second)):
        assert pod.log.wait("CacheLoad", host_tokens=hits.HIT, tp_rank=rank)
        exporter = pod if engine == "sglang" else first
        wait_until(partial(hits.metric, exporter, "ucm:load_bytes_total", tp_rank=rank), "metrics")


@pytest.mark.parametrize("engine", ["sglang"])
def test_the_plain_manifest(engine, new_pod):
    text = json.dumps(manifest()).replace("MODEL", Path(models.llama()).name)
    template = json.loads(text.replace("512GiB", "128MiB").replace("8TiB", "256MiB"))
    template["spec"]["containers"][0]["command"] += ARGS[engine].split()
    pod = new_pod(template).start()
    ids, on_device = hits.store(pod)
    hits.assert_restored(pod, pod.generate(ids), on_device, "host")
    assert hits.metric(pod, "ucm:tier_healthy", tier="disk") == 1
