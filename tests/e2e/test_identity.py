"""Change one thing about a server: it must miss. Change nothing that matters: it must hit."""

import json
import shutil

import pytest

from tests.support import models
from tests.support.logs import wait_until
from tests.support.restores import flip_one_value, hits_twice
from tests.support.stores import options_of
from ucm.store import admin

IDS = models.prompt(100, seed=1)
FULL = 96
ADMIN = "test-admin-key"


@pytest.fixture
def warm(tp1):
    """A store with the pages of IDS, the model that made them, and its answer."""
    answer = tp1.generate(IDS).output_ids
    tp1.flush()
    return tp1.folders, tp1.model, answer


def test_the_same_weights_hit_at_another_path_until_one_value_changes(warm, new_server, tmp_path):
    folders, model, answer = warm
    model = model.copy_to(tmp_path / "model")
    server = new_server(model, folders=folders)
    reply = server.generate(IDS)
    assert (reply.external_tokens, reply.output_ids) == (FULL, answer)
    assert hits_twice(server, IDS, cache_salt="tenant") == (0, FULL)
    assert hits_twice(server, IDS, cache_salt="other tenant") == (0, FULL)
    server.kill()

    flip_one_value(model.path / "model.safetensors")
    assert hits_twice(server.start(), IDS) == (0, FULL)
    assert [event["differs"] for event in server.log.events("CacheNamespace")] == ["weights"]


def test_another_sglang_version_misses_and_start_up_says_why(old_tp1, tp1):
    old_tp1.generate(IDS)
    old_tp1.flush()
    tp1.reopen(folders=old_tp1.folders)
    assert hits_twice(tp1, IDS) == (0, FULL)
    (other,) = tp1.log.wait("CacheNamespace")
    assert (other["differs"], other["stored"]) == ("engine", f"sglang-{old_tp1.version}")


# Without the variable or flags on the command line, ucm is first imported after the model loads.
LATE = """
    import sys
    from sglang.launch_server import run_server
    from sglang.srt.server_args import prepare_server_args

    server_args = prepare_server_args(sys.argv[1:])
    del sys.argv[1:]
    run_server(server_args)
"""


@pytest.mark.long
def test_the_same_weights_hit_if_ucm_is_imported_after_they_load(warm, new_server):
    folders, model, answer = warm
    server = new_server(model, folders=folders, switch="flags", script=LATE)
    reply = server.generate(IDS)
    assert (reply.external_tokens, reply.output_ids) == (FULL, answer)
    assert hits_twice(server, models.prompt(100, seed=2)) == (0, FULL)
    opt_out = {"kv_transfer_params": {"ucm": {"store": False}}}
    assert hits_twice(server, models.prompt(100, seed=3), **opt_out) == (0, 0)


@pytest.mark.long
def test_another_rope_misses(warm, new_server):
    folders, model, _ = warm
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
    server = new_server(model, ["--json-model-override-args", json.dumps(rope)], folders=folders)
    assert hits_twice(server, IDS) == (0, FULL)


def test_another_page_size_misses_and_start_up_says_why(warm, new_server):
    folders, model, _ = warm
    wait_until(lambda: admin.status(options_of(folders)).disk.pages >= FULL // 16, "write-behind")
    server = new_server(model, folders=folders, tp=2, page_size=32)
    assert hits_twice(server, IDS) == (0, FULL)
    (other,) = server.log.events("CacheNamespace")
    names = other["differs"].split(",")
    assert "page_size" in names and "weights" not in names and other["disk_pages"] >= FULL // 16
    at = names.index("page_size")
    assert [str(other[side]).split(",")[at] for side in ("stored", "current")] == ["16", "32"]


@pytest.mark.long
@pytest.mark.parametrize(
    "pair",
    [
        (["--dtype", "float16"], ["--dtype", "bfloat16"]),
        (["--kv-cache-dtype", "fp8_e4m3"], ["--kv-cache-dtype", "fp8_e5m2"]),
    ],
    ids=["dtype", "kv_dtype"],
)
def test_another_type_of_the_same_size_misses(warm, new_server, pair):
    folders, model, _ = warm
    for flags in pair:
        server = new_server(model, flags, folders=folders)
        assert hits_twice(server, IDS) == (0, FULL)
        server.kill()


def test_changed_adapter_files_miss(new_server, tmp_path):
    def write_adapter(seed):
        shutil.copytree(models.lora(seed), tmp_path / "adapter", dirs_exist_ok=True)

    def reload_adapter():
        assert server.post("/unload_lora_adapter", {"lora_name": "a"}).ok
        body = {"lora_name": "a", "lora_path": str(tmp_path / "adapter")}
        assert server.post("/load_lora_adapter", body).ok

    write_adapter(0)
    flags = [*models.LORA_FLAGS, "--lora-paths", f"a={tmp_path / 'adapter'}"]
    server = new_server(flags=[*flags, "--admin-api-key", ADMIN])
    server.headers["Authorization"] = f"Bearer {ADMIN}"
    assert hits_twice(server, IDS) == hits_twice(server, IDS, lora_path="a") == (0, FULL)

    write_adapter(1)
    reload_adapter()
    assert hits_twice(server, IDS, lora_path="a") == (0, FULL)
    assert hits_twice(server, IDS) == (FULL, FULL)

    # A request for an adapter that was evicted makes SGLang read its files again.
    write_adapter(2)
    assert server.post("/unload_lora_adapter", {"lora_name": "a"}).ok
    assert hits_twice(server, IDS, lora_path="a") == (0, FULL)

    server.kill()
    assert hits_twice(server.start(), IDS, lora_path="a") == (0, FULL)


# The checkpoint is rewritten while it loads, and only the second rank notices.
ONE_RANK_IN_DOUBT = """
    import os, time

    def register():
        from sglang.srt.runtime_context import get_parallel
        from ucm.identity import tracker
        from ucm.identity.fingerprint import Fingerprint, Unnamed

        def compute(self, original=Fingerprint._compute):
            if get_parallel().tp_rank == 0:
                return original(self)
            while not os.path.exists(os.environ["_UCM_GATE"]):
                time.sleep(0.01)
            raise Unnamed("a file changed during loading")

        Fingerprint._compute, tracker.STARTUP_WAIT_S = compute, 0.1
"""


def test_ranks_wait_for_the_slowest_fingerprint_and_share_its_doubt(warm, new_server, tmp_path):
    folders, model, answer = warm
    env = {"_UCM_GATE": tmp_path / "gate"}
    server = new_server(model, folders=folders, tp=2, env=env, plugins=[ONE_RANK_IN_DOUBT])
    server.log.wait_text(r"\[CacheIdentity\] pending")
    assert hits_twice(server, IDS) == (0, 0)

    (tmp_path / "gate").touch()
    while not server.log.events("CacheIdentity", kind="active"):
        server.generate([5], 1)
    assert hits_twice(server, IDS) == (0, FULL)
    assert server.generate(IDS).output_ids == answer
    (warning,) = server.log.events("CacheIdentity", kind="private", level="W")
    assert "changed during loading" in warning.message


REWRITE_WHILE_LOADING = """
    def register():
        from sglang.srt.models.llama import LlamaForCausalLM as Model
        from sglang.srt.runtime_context import get_model

        def load_weights(self, weights, original=Model.load_weights):
            original(self, weights)
            with open(get_model().model_path + "/model.safetensors", "r+b") as file:
                file.seek(-4, 2)
                file.write(bytes(4))

        Model.load_weights = load_weights
"""


@pytest.mark.long
def test_a_checkpoint_that_changes_while_it_loads_is_private(warm, new_server, tmp_path):
    model = models.llama().copy_to(tmp_path / "model")
    server = new_server(model, folders=warm[0], plugins=[REWRITE_WHILE_LOADING])
    assert hits_twice(server, IDS) == (0, FULL)
    (warning,) = server.log.events("CacheIdentity", kind="private", ingredient="weights")
    assert "model.safetensors changed during loading" in warning.message
