"""Every way of switching ucm on, leaving it off, and being refused."""

import json
import re

import pytest

from tests.support import models
from tests.support.hits import HIT, PROMPT, assert_restored, store
from tests.support.server import MODEL_LOADS, OLD_SGLANG, Server, linker_flags

VERSIONS = pytest.mark.parametrize("version", [None, OLD_SGLANG], ids=["new", "old"])
OLD_IF_LONG = pytest.mark.parametrize(
    "version", [None, pytest.param(OLD_SGLANG, marks=pytest.mark.long)], ids=["new", "old"]
)

LAUNCH_SERVER = """
import sys
{before}
from sglang.srt.entrypoints.http_server import launch_server
from sglang.srt.server_args import prepare_server_args

if __name__ == "__main__":
    launch_server(prepare_server_args(sys.argv[1:]))
"""

ENGINE = """
import json, sys, time
import msgspec
import sglang
from sglang.srt.server_args import prepare_server_args

if __name__ == "__main__":
    engine = sglang.Engine(**msgspec.structs.asdict(prepare_server_args(sys.argv[1:])))
    sampling = {"temperature": 0, "max_new_tokens": 8}
    ask = dict(input_ids=list(range(3, 203)), sampling_params=sampling)
    cold = engine.generate(**ask)
    while not engine.flush_cache().success:
        time.sleep(0.02)
    print("REPLIES", json.dumps([cold, engine.generate(**ask)]), flush=True)
    engine.shutdown()
"""

# Resolves SGLang's arguments for each of many flag lists, as a launch does, and starts nothing.
RESOLVE = """
import json, sys
from sglang.srt.arg_groups.overrides import resolved_view
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args

load_plugins()
outcomes = []
for flags in {cases!r}:
    args = prepare_server_args(sys.argv[1:] + flags)
    try:
        args.resolve_once()
        outcomes.append(resolved_view(args).page_size)
    except SystemExit as refusal:
        outcomes.append(str(refusal))
print("OUTCOMES", json.dumps(outcomes), flush=True)
"""


def resolve(new_server, cases, **options):
    script = RESOLVE.format(cases=[case.split() for case in cases])
    server = new_server(script=script, page_size=None, start=False, **options).launch()
    assert server.wait() == 0, server.log.tail()
    return dict(zip(cases, json.loads(server.log.wait_text("OUTCOMES (.*)")[1]), strict=True))


def the_refusal(output):
    (message,) = re.findall("ucm cannot start: (.*)", output)
    return message


@pytest.mark.long  # the demo's test starts one too
def test_the_variable_alone_in_a_new_interpreter(new_server):
    server = new_server(start_by="python", page_size=None)
    (config,) = server.log.events("CacheConfig")
    assert config["page_size"] == 64
    ids, on_device = store(server)
    assert_restored(server, server.generate(ids), on_device, "host")


@OLD_IF_LONG
def test_the_flags_alone(new_server, version):
    server = new_server(switch="flags", extra_config={"host_size": "96MiB"}, version=version)
    (config,) = server.log.events("CacheConfig")
    assert config["host_size"] == 96 << 20
    ids, on_device = store(server)
    assert_restored(server, server.generate(ids), on_device, "host")


@pytest.mark.parametrize("dp", [1, pytest.param(2, marks=pytest.mark.long)])
def test_the_flags_without_the_plugin(new_server, dp):
    server = new_server(switch="absent", flags=linker_flags(), dp=dp)
    ids, on_device = store(server, dp_rank=0)
    assert_restored(server, server.generate(ids, dp_rank=0), on_device, "host")


def test_switch_unset_changes_nothing(new_server):
    report_modules = """
    import sys
    from sglang.srt.managers.scheduler import Scheduler

    def register():
        run = Scheduler.run_event_loop

        def report(scheduler):
            ours = sorted(name for name in sys.modules if name.split(".")[0] == "ucm")
            print("UCM MODULES", *ours, flush=True)
            run(scheduler)

        Scheduler.run_event_loop = report
    """
    env = {"UCM_HOST_SIZE": "not read"}
    server = new_server(switch="off", page_size=None, plugins=[report_modules], env=env)
    info = server.get("/server_info").json()
    assert (info["page_size"], info["enable_unified_cache_external_linker"]) == (1, False)
    ids = models.prompt(PROMPT)
    server.generate(ids)
    server.flush()
    assert server.generate(ids).cached_tokens == 0
    modules = server.log.wait_text("UCM MODULES (.*)")[1]
    switch = {"patching", "plugin", "sglang", "sglang.activation"}
    allowed = {"ucm", "ucm.integration", *(f"ucm.integration.{m}" for m in switch)}
    assert "ucm" in modules.split() and set(modules.split()) <= allowed
    assert "[UC]" not in server.log.text
    assert not [*server.folders.host.iterdir(), *server.folders.disk.iterdir()]


def test_engine(new_server):
    server = new_server(script=ENGINE, start=False).launch()
    cold, restored = json.loads(server.log.wait_text("REPLIES (.*)")[1])
    assert restored["meta_info"]["cached_tokens_details"]["storage"] == HIT
    assert restored["output_ids"] == cold["output_ids"]


@pytest.mark.long
@VERSIONS
def test_script_that_calls_launch_server(new_server, version):
    server = new_server(script=LAUNCH_SERVER.format(before=""), page_size=None, version=version)
    assert "The page size is 1" in server.log.text  # SGLang had decided before it loaded plugins
    ids = models.prompt(PROMPT)
    cold = server.generate(ids)
    server.flush()
    assert_restored(server, server.generate(ids), cold, "host", PROMPT - 1)


@pytest.mark.long
def test_script_that_imports_the_integration_gets_the_page_size(new_server):
    script = LAUNCH_SERVER.format(before="import ucm.integration.sglang")
    (config,) = new_server(script=script, page_size=None).log.events("CacheConfig")
    assert config["page_size"] == 64


@VERSIONS
def test_default_page_size(new_server, version):
    expected = {
        "": 64,
        "--page-size 1": 1,
        "--page-size 128": 128,
        "--chunked-prefill-size 1000": 8,
        "--chunked-prefill-size -1": 64,
        f"--model-path {models.short_conv()}": 1,
        f"--model-path {models.sliding_window()}": 64,
    }
    assert resolve(new_server, list(expected), version=version) == expected


@VERSIONS
def test_unsupported_options_are_refused_by_name(new_server, version):
    cases = [
        "--pp-size 2 --disaggregation-mode decode",
        "--pp-size 2 --tp-size 2 --attn-dp-size 2",
        "--pp-size 2 --speculative-algorithm NGRAM",
        "--attn-cp-size 2 --tp-size 2",
        "--dcp-size 2 --tp-size 2",
        "--elastic-ep-backend mooncake",
        "--enable-hierarchical-cache",
        "--hicache-storage-backend file",
        "--enable-lmcache",
        "--disable-radix-cache",
        "--dllm-algorithm LowConfidence",
    ]
    other_linker = "--enable-unified-cache-external-linker"
    decoder = "--disaggregation-mode decode"
    outcomes = resolve(new_server, [*cases, other_linker, decoder], version=version)
    assert "--disaggregation-decode-enable-radix-cache" in outcomes[decoder]
    for case in cases:
        assert outcomes[case].startswith(f"ucm cannot start: {case.split()[0]} ")
        assert "Drop the flag" in outcomes[case]
    assert "another linker (mooncake)" in outcomes[other_linker]


def test_prefetch_mode_is_refused_on_the_old_version(new_server):
    case = '--unified-cache-external-linker-config {"load_mode":"prefetch"}'
    assert "needs SGLang 1.0" in resolve(new_server, [case], version=OLD_SGLANG)[case]


def test_bad_setting_stops_before_the_model_loads():
    output = Server(tp=2, env={"UCM_HOST_SIZE": "plenty"}).start_fails()
    assert "UCM_HOST_SIZE" in the_refusal(output)
    assert MODEL_LOADS not in output and "Traceback" not in output


@pytest.mark.parametrize(
    ("name", "version", "words"),
    [
        ("sglang", "0.5.21", ["SGLang 0.5.21 is too old", "pip install"]),
        ("uc_manager_cuda_cu130", "0.9.0", ["original UCM", "pip uninstall uc-manager-cuda-cu130"]),
    ],
)
def test_wrong_environment_stops_before_the_model_loads(tmp_path, name, version, words):
    output = Server(env=installed(tmp_path, name, version)).start_fails()
    assert all(word in the_refusal(output) for word in words)
    assert MODEL_LOADS not in output and "Traceback" not in output


@pytest.mark.long
def test_untested_newer_version_runs_with_one_warning(new_server, tmp_path):
    env = installed(tmp_path, "sglang", "1.7.0") | {"UCM_RECHECK_RATE": "auto"}
    server = new_server(tp=2, env=env)
    assert sum("SGLang 1.7.0 is untested" in e.message for e in server.log.events(level="W")) == 1
    ids, on_device = store(server)
    assert_restored(server, server.generate(ids), on_device, "host")
    long = models.prompt(2100)
    server.generate(long)
    for _ in range(2):  # A tested release has only its first long hit rechecked.
        server.flush()
        server.log.wait("CacheRecheck", request_id=server.generate(long).rid, equal=True)


def test_version_that_lacks_a_feature_is_refused():
    drop_a_method = """
    from sglang.srt.mem_cache.unified_cache.unified_cache_linker import UnifiedCacheLinkerWrapper

    def register():
        del UnifiedCacheLinkerWrapper._tail_hashes
    """
    output = Server(plugins=[drop_a_method]).start_fails()
    assert "UnifiedCacheLinkerWrapper._tail_hashes" in the_refusal(output)
    assert MODEL_LOADS not in output


def test_unknown_pool_gives_one_message_from_two_ranks():
    unknown_pool = """
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool

    def register():
        init = MHATokenToKVPool.__init__

        def disguise(pool, *args, **kwargs):
            init(pool, *args, **kwargs)
            pool.__class__ = type("NovelPool", (MHATokenToKVPool,), {})

        MHATokenToKVPool.__init__ = disguise
    """
    assert "NovelPool" in the_refusal(Server(tp=2, plugins=[unknown_pool]).start_fails())


def installed(folder, name, version):
    """An environment in which a distribution of that name and version is found first."""
    record = folder / f"{name}-{version}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    return {"PYTHONPATH": str(folder)}
