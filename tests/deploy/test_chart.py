"""What the chart renders. tests/e2e/test_chart.py starts it."""

import functools
import json
import subprocess

import kubernetes_validate
import pytest
import yaml

from tests.support.chart import (
    CHART,
    EXAMPLES,
    MANIFEST,
    RULES,
    Refused,
    as_started,
    example,
    manifest,
    pods_of,
    render,
    tool,
)

ONE_GPU = example("one-gpu")
GIB = 1024
EVERY_OPTION = {
    "nodes": 2,
    "extraResources": {"rdma/hca": 1},
    "ssd": {"paths": ["/nvme0/kv", "/nvme1/kv"], "size": "20TiB"},
    "models": {"claimName": "models"},
    "monitoring": {"podMonitor": True, "rules": True, "labels": {"release": "prometheus"}},
    "envFromSecrets": ["hub"],
    "imagePullSecrets": ["registry"],
    "serviceAccountName": "inference",
    "podAnnotations": {"team": "1"},
    "user": 1000650000,
    "volumes": [{"name": "share", "nfs": {"server": "files", "path": "/kv"}}],
    "volumeMounts": [{"name": "share", "mountPath": "/share"}],
}


@functools.cache
def rendered(name, engine):
    return render(example(name), engine=engine)


def assert_valid(objects, version="1.37"):
    """Custom resources have no schema here, but the pods in them do."""
    native = [each for each in objects if each["apiVersion"] in ("v1", "apps/v1")]
    groups = [each for each in objects if each["kind"] == "LeaderWorkerSet"]
    pods = [{"apiVersion": "v1", "kind": "Pod"} | pod for pod in pods_of(groups).values()]
    for each in [*native, *pods]:
        kubernetes_validate.validate(each, version, strict=True)


def mebibytes(quantity):
    return int(quantity.removesuffix("Mi"))


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_is_valid_and_its_parts_fit(name, engine):
    assert_valid(objects := rendered(name, engine))
    pods = pods_of(objects)
    for service in (each for each in objects if each["kind"] == "Service"):
        wanted = service["spec"]["selector"].items()
        (pod,) = [pod for pod in pods.values() if wanted <= pod["metadata"]["labels"].items()]
        (container,) = pod["spec"]["containers"]
        assert {"startupProbe", "readinessProbe", "livenessProbe"} <= container.keys()
        assert container["ports"][0]["name"] == service["spec"]["ports"][0]["targetPort"]
    for spec in (pod["spec"] for pod in pods.values()):
        containers = [*spec["initContainers"], *spec["containers"]]
        mounted = {mount["name"] for each in containers for mount in each["volumeMounts"]}
        assert mounted == {volume["name"] for volume in spec["volumes"]}


def test_every_option_and_none_are_valid():
    objects = render(example("prefill-decode"), **EVERY_OPTION)
    assert_valid(objects, "1.30")
    by_kind = {each["kind"]: each for each in objects}
    assert by_kind["PrometheusRule"]["spec"] == yaml.safe_load(RULES.read_text())
    assert by_kind["PodMonitor"]["metadata"]["labels"]["release"] == "prometheus"
    prefill = pods_of(objects)["prefill"]["spec"]
    _, env = as_started(prefill["containers"][0], secrets={"hub": {}})
    assert env["UCM_DISK_PATH"] == "/cache/ssd-0:/cache/ssd-1"

    nothing = {"ram": {"reserve": False}, "ssd": {"paths": []}, "models": {"hostPath": ""}}
    assert_valid(objects := render(ONE_GPU, **nothing, nodeSelector=None, tolerations=None))
    (pod,) = pods_of(objects).values()
    assert as_started(pod["spec"]["containers"][0])[1]["UCM_DISK_SIZE"] == "0"


def test_the_plain_manifest_is_valid_and_keeps_the_selector_of_its_release():
    assert_valid([deployment := yaml.safe_load(MANIFEST.read_text())])
    assert deployment["spec"]["selector"] == {"matchLabels": {"app": "sglang"}}


def test_helm_finds_no_fault():
    subprocess.run([tool("helm"), "lint", "--strict", CHART, "-f", ONE_GPU], check=True)


def test_no_folder_is_made_on_a_nodes_root_disk():
    for pod in (manifest(), *pods_of(rendered("one-gpu", "sglang")).values()):
        for folder in (each["hostPath"] for each in pod["spec"]["volumes"] if "hostPath" in each):
            assert folder["type"] == "Directory" or folder["path"].startswith("/dev/shm/")


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_full_node_of_2_tib_has_room_and_the_ram_tier_is_requested_once(name):
    pods = pods_of(rendered(name, "vllm"))
    (holder,) = pods.pop("ram-tier")["spec"]["containers"]
    tier = GIB * int(as_started(holder)[1]["UCM_HOST_SIZE"].removesuffix("Gi"))
    held = mebibytes(holder["resources"]["requests"]["memory"])
    assert tier < held and 8 * 80 * GIB < tier < 1000 * GIB  # the GPUs' memory, and /dev/shm
    for resources in (pod["spec"]["containers"][0]["resources"] for pod in pods.values()):
        own = mebibytes(resources["requests"]["memory"])
        assert own * 8 // resources["limits"]["nvidia.com/gpu"] + held < 1900 * GIB
        assert mebibytes(resources["limits"]["memory"]) == own + tier


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_a_users_text_stays_text(engine):
    texts = [
        *("$(HOME) $$ $HOME `id` $", "a: b # c", "x\n---\nkind: Secret\n", "{{ .Release.Name }}"),
        *("<no value>", "'\"\\", "010", "off", "1e6", "", " é\u2028\t", '{"a": [1, null]}'),
    ]
    env = {f"TEXT_{number}": text for number, text in enumerate(texts)} | {"NO": "y"}
    odd = "/m: #$(HOME), {x} 'é"
    values = {"model": odd, "args": texts, "env": env, "podAnnotations": env}
    objects = render(ONE_GPU, "no", engine=engine, ssd={"paths": [odd]}, **values)
    assert [each["metadata"]["name"] for each in objects] == ["no", "no-ram-tier", "no"]
    pod = pods_of(objects)["server"]
    command, variables = as_started(pod["spec"]["containers"][0])
    assert odd in command and command[-len(texts) :] == texts
    assert (
        env.items() <= variables.items() and env.items() <= pod["metadata"]["annotations"].items()
    )
    assert {"path": odd, "type": "Directory"} in [v.get("hostPath") for v in pod["spec"]["volumes"]]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"image": ""}, "Set `image`"),
        ({"model": None}, "Set `model`"),
        ({"model": "--help"}, "model"),
        ({"engine": "vLLM"}, "engine.*sglang"),
        ({"replica": 2}, "replica"),
        ({"gpus": 0}, "gpus"),
        ({"args": "--tp 2"}, "args.*array"),
        ({"args": ["--seed", 8]}, "args.1.*string"),
        ({"env": {"UCM_TTL": False}}, "UCM_TTL.*string"),
        ({"env": {"UCM_SECRET": "x" * 32}}, "Set `remote.secretName` instead"),
        ({"ram": {"size": "768G"}}, "ram.size"),
        ({"ssd": {"paths": ["nvme"]}}, "ssd.paths"),
        ({"remote": {"url": "s3://bucket"}}, "needs the fleet's secret"),
        ({"remote": {"url": "redis://:hunter/2@cache", "secretName": "s"}}, "has a user or a pass"),
        ({"nodeSelector": None}, "every node of the cluster"),
        ({"disaggregation": {"prefill": {"gpus": 2}}}, "disaggregation.enabled"),
        ({"release": "8b"}, "must begin with a letter"),
    ],
    ids=json.dumps,
)
def test_a_bad_value_is_refused_by_name(values, message):
    with pytest.raises(Refused, match=message) as refusal:
        render(ONE_GPU, **values)
    assert "hunter" not in str(refusal.value)
