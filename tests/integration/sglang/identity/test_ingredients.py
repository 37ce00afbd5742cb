"""Change one thing in real server arguments, and see which ingredient says so."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.identity.test_ingredients import service_variables
from tests.support import models
from tests.support.server import OLD_SGLANG, Server

SCRIPT = Path(__file__).with_name("describe_engines.py").read_text()
ROPE = '{"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}'
DYNAMIC = '{"rope_parameters": {"rope_type": "dynamic", "rope_theta": 10000.0, "factor": 2.0}}'
OVERRIDE = "--json-model-override-args"
DRAFT = ["--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path"]
EXACT = ["--enable-deterministic-inference", "--attention-backend", "triton"]

# name: (the case it differs from, its flags or variables, the ingredients that differ)
CASES = {
    "base": ("base", [], ""),
    "copy": ("base", ["--model-path", "{copy}"], ""),
    "tp2": ("base", ["--tp-size", "2"], ""),
    "serving": ("base", ["--served-model-name", "x", "--api-key", "sesame"], ""),
    "batching": ("base", ["--chunked-prefill-size", "64", "--context-length", "999"], ""),
    "safetensors": ("base", ["--load-format", "safetensors"], ""),
    "diagnostics": ("base", {"SGLANG_DEBUG_FP4_INDEXER_OPUS": "1", "SGLANG_LOG_GC": "0"}, ""),
    "service": ("base", service_variables("SGLANG_LLAMA_FP8"), ""),
    "other_old_pages": ("base", {"UCM_OLD_PAGES_ENGINE": "1.0.0"}, ""),
    "weights": ("base", ["--model-path", "{other}"], "weights"),
    "dummy": ("base", ["--load-format", "dummy"], "weights"),
    "dtype": ("base", ["--dtype", "bfloat16"], "dtype kv_dtype"),
    "e4m3": ("base", ["--kv-cache-dtype", "fp8_e4m3"], "kv_dtype"),
    "e5m2": ("e4m3", ["--kv-cache-dtype", "fp8_e5m2"], "kv_dtype"),
    "page_size": ("base", ["--page-size", "32"], "page_size"),
    "rope": ("base", [OVERRIDE, ROPE], "rope"),
    "dynamic": ("base", [OVERRIDE, DYNAMIC], "rope"),
    "dynamic_length": ("dynamic", [OVERRIDE, DYNAMIC, "--context-length", "999"], "rope"),
    "config": ("base", [OVERRIDE, '{"rms_norm_eps": 0.5}'], "config"),
    "quantization": ("base", ["--quantization", "w8a8_int8"], "quantization"),
    "scales": ("base", ["--quantization-param-path", "{scales_a}"], "model_files"),
    "other_scales": ("scales", ["--quantization-param-path", "{scales_b}"], "model_files"),
    "attention": ("base", ["--attention-backend", "triton"], "attention"),
    "state": ("base", ["--mamba-ssm-dtype", "bfloat16"], "environment state"),
    "images": ("base", ["--mm-process-config", '{"image": {"max_pixels": 9}}'], "multimodal"),
    "model_impl": ("base", ["--model-impl", "transformers"], "model_options"),
    "adapter": ("base", ["--lora-paths", "a={lora_a}"], "adapters"),
    "other_adapter": ("adapter", ["--lora-paths", "a={lora_b}"], "adapters"),
    "draft": ("base", [*DRAFT, "{copy}"], "draft speculation"),
    "other_draft": ("draft", [*DRAFT, "{other}"], "draft"),
    "exact": ("attention", EXACT, "deterministic gpu versions"),
    "exact_tp2": ("exact", [*EXACT, "--tp-size", "2"], "deterministic"),
    "tag": ("base", {"UCM_NAMESPACE": "team-a"}, "tag"),
    "variable": ("base", {"SGLANG_FP8_IGNORED_LAYERS": "sesame"}, "environment"),
    "vouched": ("base", {"UCM_WEIGHT_VERSION": "7", "UCM_TRUST_WEIGHT_VERSION": "1"}, "weights"),
}
ON_OLD_SGLANG = ["base", "copy", "weights", "rope", "adapter", "quantization", "draft"]


def describe(names, paths, version=None):
    def fill(flag):
        for name, path in paths.items():
            flag = flag.replace(f"{{{name}}}", str(path))
        return flag

    changes = {name: CASES[name][1] for name in names}
    cases = {
        name: ([], change) if isinstance(change, dict) else ([*map(fill, change)], {})
        for name, change in changes.items()
    }
    env = {"_UCM_CASES": json.dumps(cases)}
    server = Server(script=SCRIPT, switch="off", env=env, version=version)
    try:
        server.launch().wait(400)
        lines = server.log.text.splitlines()
        found = dict(json.loads(line[5:]) for line in lines if line.startswith("CASE "))
        assert list(found) == list(names), f"{set(names) - set(found)}:\n{server.log.text}"
        return found
    finally:
        server.close()


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("ingredients")
    (folder / "a.json").write_text("{}")
    (folder / "b.json").write_text("{ }")
    made = {
        "copy": models.llama().copy_to(folder / "copy"),
        "other": models.llama(seed=1),
        "lora_a": models.lora(),
        "lora_b": models.lora(seed=1),
        "scales_a": folder / "a.json",
        "scales_b": folder / "b.json",
    }
    time.sleep(0.05)  # No loader runs, so the files must be clearly older than the process.
    return made


@pytest.fixture(scope="module")
def namespaces(paths):
    return describe(CASES, paths)


@pytest.mark.parametrize("name", [name for name in CASES if name != "base"])
def test_one_change_shows_in_its_ingredient_only(namespaces, name):
    other, _, expected = CASES[name]
    ours, theirs = namespaces[name], namespaces[other]
    a, b = ours["ingredients"], theirs["ingredients"]
    assert sorted(key for key in a | b if a.get(key) != b.get(key)) == expected.split()
    assert (ours["id"] == theirs["id"]) == (not expected)
    assert (
        ours["model"]
        == theirs["model"]
        == "LlamaForCausalLM-4x" + str(models.llama().config["hidden_size"])
    )
    assert ("private-" in json.dumps(ours)) == (name == "dummy")


def test_ingredients_hold_no_path_and_no_secret(namespaces):
    text = json.dumps(namespaces)
    assert "/" not in text and "sesame" not in text


def test_two_sglang_versions_differ_in_the_engine_only(namespaces, paths):
    old = describe(ON_OLD_SGLANG, paths, OLD_SGLANG)
    for name in ON_OLD_SGLANG:
        assert old[name]["id"] != namespaces[name]["id"]
        engine = {"engine": f"sglang-{OLD_SGLANG}"}
        assert old[name]["ingredients"] == namespaces[name]["ingredients"] | engine


def test_ids_are_equal_across_processes_and_hash_seeds():
    code = """if True:
        from ucm.identity import Namespace, ingredients
        class Part:
            def __init__(self): self.names = frozenset("abcdefgh")
        config = {key: set("uvwxyz") for key in set("klmnop")} | {"part": Part(), "kind": Part}
        made = ingredients.from_config(config)
        print(Namespace.of("", {key: made[key] for key in set(made)}).id)
    """
    ids = {
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | seed)
        for seed in ({"PYTHONHASHSEED": "1"}, {"PYTHONHASHSEED": "2"})
    }
    assert len(ids) == 1
