"""Starting and stopping vLLM with ucm: the switch, the refusals, and what a later start hits."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import faults, models
from tests.support.hits import HIT, PROMPT, assert_restored, metric, store
from tests.support.restores import flip_one_value, hits_twice
from tests.support.shared_servers import on
from tests.support.stores import SECRET, options_of
from tests.support.vllm_server import SLOW_OFFLOADS, VllmServer, connector_flags
from ucm.cli.engines import launch
from ucm.store import admin

IDS = models.prompt(PROMPT, seed=1)


def refusal_of(server):
    output = server.start_fails()
    assert output.count("ucm cannot start: ") == 1, output[-3000:]
    return re.search("ucm cannot start: (.*)", output)[1]


def test_the_same_weights_hit_after_a_kill_until_one_value_changes(vllm_tp2, new_vllm, tmp_path):
    """The second server has another path, TP size and way to select ucm, and never sees SGLang."""
    no_sglang = "import sys\ndef register(): sys.modules['sglang'] = None"
    ids, on_device = store(vllm_tp2)
    model = vllm_tp2.model.copy_to(tmp_path / "model")
    server = new_vllm(model, folders=vllm_tp2.folders, switch="flags", plugins=[no_sglang])
    assert_restored(server, server.generate(ids), on_device, "host")
    (config,) = server.log.events("CacheConfig")
    assert (config["pools"], config["page_size"], config["load_mode"]) == ("kv", 16, "async")
    ids, on_device = store(server)
    server.kill()
    assert_restored(vllm_tp2, vllm_tp2.generate(ids), on_device, "host")

    flip_one_value(model.path / "model.safetensors")
    assert hits_twice(server.start(), ids) == (0, HIT)
    assert [event["differs"] for event in server.log.events("CacheNamespace")] == ["weights"]


@pytest.mark.parametrize("tp", [1, pytest.param(2, marks=pytest.mark.long)])
def test_a_stop_leaves_every_page_on_the_ssd(tp, vllm_tp1, new_vllm, folders):
    env = faults.environment(folders.disk) | {"UCM_STALL_TIMEOUT_MS": 600_000}
    server = new_vllm(folders=folders, env=env, tp=tp)
    with ThreadPoolExecutor() as pool:
        with faults.injected(folders.disk, "stalled-writes"):
            cold = server.generate(IDS, 1)
            status = pool.submit(server.stop)
            server.log.wait_text("send sigterm to process EngineCore")
            time.sleep(1)  # vLLM would have killed it by now.
        assert status.result() == 0
    folders.lose_host_tier()
    vllm_tp1.reopen(folders=folders)
    assert_restored(vllm_tp1, vllm_tp1.generate(IDS, 1), cold, "disk")


@pytest.mark.parametrize(
    ("differs", "change"),
    [
        ("kv_dtype", "patch(config.cache_config, 'cache_dtype', 'fp8_e5m2')"),
        ("layout", "patch(config.cache_config, 'kv_cache_layout', 'LBNHC')"),
        ("dtype", "patch(config.model_config, 'dtype', torch.bfloat16)"),
        ("hash", "patch_dict(os.environ, {'PYTHONHASHSEED': '7'})"),
        ("tag", "patch_dict(os.environ, {'UCM_NAMESPACE': 'other'})"),
    ],
)
@on("vllm_tp1")
def test_one_changed_setting_misses_and_start_up_says_why(server, differs, change):
    assert hits_twice(server, IDS) == (0, HIT)
    server.inject(f"import os, torch; config = engine.vllm_config; {change}")
    server.reopen()
    assert hits_twice(server, IDS) == (0, HIT)
    assert [event["differs"] for event in server.log.events("CacheNamespace")] == [differs]


@pytest.mark.long
@pytest.mark.parametrize(
    "flags",
    [
        [
            "--hf-overrides",
            json.dumps({"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}),
        ],
        ["--block-size", "32"],
        ["--prefix-caching-hash-algo", "xxhash"],
        ["--kv-cache-dtype", "fp8_e5m2"],
    ],
    ids=lambda flags: flags[0],
)
def test_one_changed_flag_misses(vllm_tp1, new_vllm, flags):
    assert hits_twice(vllm_tp1, IDS) == (0, HIT)
    assert hits_twice(new_vllm(flags=flags, folders=vllm_tp1.folders), IDS) == (0, HIT)


@pytest.mark.long
def test_longrope_hits_only_under_the_table_that_stored(new_vllm, folders):
    for length in (4096, models.ORIGINAL_LENGTH):
        server = new_vllm(models.long_rope(), ["--max-model-len", str(length)], folders=folders)
        assert hits_twice(server, IDS) == (0, HIT)
        server.stop()


def test_nothing_stale_is_stored_or_hit_after_a_weight_update(new_vllm):
    def update(model):
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(model)}}
        assert server.post("/collective_rpc", body).ok

    def namespaces():
        return [event["namespace"] for event in server.log.events("CacheIdentity", kind="active")]

    server = new_vllm(env={"UCM_TRUST_WEIGHT_VERSION": 1})
    server.inject_in_workers(SLOW_OFFLOADS)  # The update meets an offload in flight.
    old = server.generate(IDS)
    update(models.llama(seed=1))
    # Until the reset, vLLM itself serves the old KV. It must not reach the store from there.
    assert server.generate(IDS).device_tokens == HIT
    server.log.wait_text("caching resumes after /reset_prefix_cache")
    server.reset()
    new = server.generate(IDS)
    assert new.cached_tokens == 0 and new.output_ids != old.output_ids
    server.flush()
    assert_restored(server, server.generate(IDS), new, "host")

    # A trainer pauses, which resets, and only then updates. It may name the result.
    assert server.post("/pause?clear_cache=true").ok
    update(models.llama(seed=2))
    assert server.post("/update_weight_version", {"new_version": "step-2"}).ok
    assert server.post("/resume").ok
    assert hits_twice(server, IDS) == (0, HIT)
    assert server.log.events("CacheIdentity", kind="active")[-1]["weights"] == "version:step-2"

    # ucm cannot know what another method of the workers does, or what follows a deep sleep.
    assert server.post("/collective_rpc", {"method": "execute_dummy_batch"}).ok
    server.flush()
    assert hits_twice(server, IDS) == (0, HIT)
    assert server.post("/sleep?level=2").ok and server.post("/wake_up").ok
    assert hits_twice(server, IDS) == (0, 0)
    assert len(set(namespaces())) == len(namespaces()) == 4


@pytest.mark.long
def test_one_replica_hits_what_the_other_stored(new_vllm):
    server = new_vllm(dp=2)
    server.headers["X-data-parallel-rank"] = "0"
    ids, on_device = store(server)
    server.headers["X-data-parallel-rank"] = "1"
    assert_restored(server, server.generate(ids), on_device, "host", dp_rank=1)
    assert len(server.log.events("CacheConfig")) == 1


@pytest.mark.long
def test_spawned_workers_need_no_plugin_and_no_fork(vllm_tp1, new_vllm):
    """A script selects the connector, so ucm is first imported after the weights have loaded."""
    script = f"""
    import json
    from vllm import LLM, SamplingParams

    if __name__ == "__main__":
        llm = LLM(
            "{vllm_tp1.model}", dtype="float32", enforce_eager=True, block_size=16,
            max_model_len=4096, kv_cache_memory_bytes=64 << 20, tensor_parallel_size=2,
            compilation_config={{"custom_ops": ["none"]}},
            kv_transfer_config=json.loads('{connector_flags()[1]}'),
        )
        (reply,) = llm.generate([{IDS}], SamplingParams(temperature=0, max_tokens=8))
        print("REPLY", reply.num_cached_tokens, list(reply.outputs[0].token_ids))
    """
    cold = vllm_tp1.generate(IDS)
    vllm_tp1.flush()
    env = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    run = new_vllm(script=script, switch="off", env=env, folders=vllm_tp1.folders, start=False)
    assert run.launch().wait(timeout_s=400) == 0
    assert f"REPLY {HIT} {cold.output_ids}" in run.log.text


def test_both_engines_share_one_cap_and_no_pages(tp2, vllm_tp1):
    vllm_tp1.reopen(folders=tp2.folders)
    assert hits_twice(tp2, IDS) == hits_twice(vllm_tp1, IDS) == (0, HIT)
    host = admin.status(options_of(tp2.folders)).host
    assert (host.processes, host.pages) == (4, 2 * HIT // 16)


@on("vllm_tp1")
def test_pages_come_back_from_another_host(server, folders, tmp_path):
    remote = {"UCM_REMOTE_URL": f"file://{tmp_path}", "UCM_SECRET": SECRET}
    server.reopen(**remote)
    ids, on_device = store(server)
    server.reopen(folders=folders, **remote)
    assert_restored(server, server.generate(ids), on_device, "remote")


@on("vllm_tp2")
def test_bypass_serves_uncached_if_the_store_cannot_open(server, tmp_path):
    (tmp_path / "file").touch()
    server.reopen(UCM_ON_ERROR="bypass", UCM_HOST_PATH=tmp_path / "file")
    (error,) = server.log.wait(level="E")
    assert "UCM_ON_ERROR=bypass" in error.message
    before = metric(server, "ucm:requests_total", model_name="tiny")
    ids, on_device = store(server)
    reply = server.generate(ids)
    assert (reply.cached_tokens, reply.output_ids) == (0, on_device.output_ids)
    matches = [(e["hit_hbm_tokens"], e["miss"]) for e in server.log.wait("CacheMatch", count=3)]
    assert matches == [(0, "tier_error"), (HIT, "complete"), (0, "tier_error")]
    assert metric(server, "ucm:requests_total", model_name="tiny") == before + 3
    assert metric(server, "ucm:tier_healthy", tier="host") == 0


@pytest.mark.long
def test_a_store_that_cannot_open_stops_all_ranks_with_one_message(tmp_path):
    (tmp_path / "file").touch()
    message = refusal_of(VllmServer(tp=2, env={"UCM_HOST_PATH": tmp_path / "file"}))
    assert str(tmp_path) in message and "UCM_ON_ERROR=bypass" in message


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"env": {"UCM_HOST_SIZE": "lots"}}, "UCM_HOST_SIZE"),
        ({"flags": ["--kv-offloading-size", "1"]}, "--kv-offloading-size replaces"),
        ({"flags": connector_flags(kv_role="kv_producer")}, "kv_both"),
        (
            {
                "flags": [
                    "--runner",
                    "pooling",
                    "--no-async-scheduling",
                    "--max-model-len",
                    "512",
                    "--pooler-config",
                    '{"seq_pooling_type": "MEAN"}',
                ]
            },
            "pools",
        ),
    ],
    ids=["setting", "another connector", "role", "pooling"],
)
def test_what_cannot_work_stops_start_up_before_the_weights_load(options, reason):
    server = VllmServer(**options)
    started = VllmServer.started
    assert re.search(reason, refusal_of(server))
    assert VllmServer.started == started


def calling_itself(version, folder, **options):
    launch.write_distribution(folder, "vllm", {})
    (folder / "vllm-0.dist-info" / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    server = VllmServer(**options)
    server.env["PYTHONPATH"] = f"{folder}:{server.work / 'site'}"
    return server


@pytest.mark.parametrize(
    ("version", "reason"),
    [("0.32.0", "is too old"), ("0.99.0", "lacks or has changed what ucm needs: BlockPool.touch.")],
)
def test_an_unfit_vllm_gives_one_clear_error_before_the_weights_load(version, reason, tmp_path):
    change = "from vllm.v1.core.block_pool import BlockPool\ndef register(): BlockPool.touch = None"
    started = VllmServer.started
    assert f"{version} {reason}" in refusal_of(calling_itself(version, tmp_path, plugins=[change]))
    assert VllmServer.started == started


@pytest.mark.long
def test_an_untested_newer_vllm_runs_with_one_warning(tmp_path):
    env = {"UCM_RECHECK_RATE": "auto"}
    with calling_itself("0.99.0", tmp_path, tp=2, env=env) as server:
        assert server.log.text.count("vLLM 0.99.0 is untested") == 1
        ids, on_device = store(server)
        assert_restored(server, server.generate(ids), on_device, "host")
        long = models.prompt(2100)
        server.generate(long)
        for _ in range(2):  # A tested release has only its first long hit rechecked.
            server.flush()
            server.log.wait("CacheRecheck", request_id=server.generate(long).rid, equal=True)


def test_without_the_switch_nothing_of_ucm_runs(new_vllm):
    server = new_vllm(switch="off")
    assert hits_twice(server, IDS) == (0, 0)
    assert not server.log.events() and not list(server.folders.host.iterdir())
