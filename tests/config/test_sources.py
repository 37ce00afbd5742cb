import os
import re
from pathlib import Path

import pydantic
import pytest

from ucm.config import load_settings
from ucm.config.settings import NAMES, variable_of
from ucm.logger import init_logger
from ucm.logger.logger import forget_repeats
from ucm.logger.output import configure_from_environment
from ucm.store.options import StoreOptions
from ucm.units import GIB, MIB

ORIGINAL = """\
ucm_connectors:
  - ucm_connector_name: "UcmPipelineStore"
    ucm_connector_config:
      store_pipeline: "Cache|Posix"
      storage_backends: "/mnt/a:/mnt/b"
      cache_buffer_capacity_gb: 2
      posix_capacity_gb: 0.5
      io_direct: false
      posix_io_engine: aio
use_layerwise: true
"""


def test_precedence_and_the_source_of_each_value(read, tmp_path):
    settings = read(
        {"io_threads": 1},
        "io_threads: 3\nnamespace: file\non_error: bypass\n",
        UCM_IO_THREADS="2",
        UCM_NAMESPACE="variable",
    )
    names = ("io_threads", "namespace", "on_error", "copy_path")
    assert [(getattr(settings, name), settings.sources[name]) for name in names] == [
        (1, "linker_extra_config"),
        ("variable", "environment"),
        ("bypass", f"{tmp_path}/ucm.yaml, line 3"),
        ("auto", "default"),
    ]
    assert tuple(settings.sources) == NAMES


def test_a_blank_value_is_unset_but_auto_and_off_override(read):
    settings = read(
        {"namespace": None},
        "namespace: file\nremote_url: file:///a\nhost_size: 1GiB\n",
        UCM_NAMESPACE="",
        UCM_REMOTE_URL="off",
        UCM_HOST_SIZE="auto",
    )
    assert (settings.namespace, settings.remote_url) == ("file", None)
    assert settings.store_options().host_size_is_default


def test_variables_as_an_env_file_passes_them(read):
    settings = read(UCM_HOST_SIZE='"2 GiB"\r', UCM_DISK_PATH="'/mnt/a b'")
    assert (settings.host_size, settings.disk_path) == (2 * GIB, (Path("/mnt/a b"),))


@pytest.mark.parametrize("key", ["config_file", "UCM_CONFIG_FILE"])
def test_extra_config_names_the_file_and_is_left_unchanged(read, tmp_path, key):
    (tmp_path / "other.yaml").write_text("namespace: other")
    extra = {key: str(tmp_path / "other.yaml")}
    assert read(extra, "namespace: first").namespace == "other"
    assert list(extra) == [key]


def test_the_log_level_falls_back(read):
    assert read(UC_LOGGER_LEVEL="debug").log_level == "debug"
    assert read(UC_LOGGER_LEVEL="trace", UCM_LOG_LEVEL="off").log_level == "off"


@pytest.mark.parametrize(
    ("given", "parts"),
    [
        ({"UCM_HOST_SZIE": "1g"}, ("UCM_HOST_SZIE", "(environment)", "is UCM_HOST_SIZE")),
        ({"UNIFIEDCACHE_CONFIG": "a"}, ("is UNIFIEDCACHE_CONFIG_FILE",)),
        ({"extra": {"disk_pth": "/a"}}, ("disk_pth", "(linker_extra_config)", "is disk_path")),
        ({"extra": {"UCM_DISK_SIZE": 0}}, ("is disk_size",)),
        ({"extra": ["a"]}, ("JSON object",)),
        ({"yaml": "\nhost-size: 1g"}, ("host-size", "ucm.yaml, line 2", "is host_size")),
        ({"yaml": "ucm:\n  host_size: 1g"}, ("top level",)),
        ({"yaml": "ucm_conectors: []"}, ("is ucm_connectors",)),
        ({"yaml": "storage_backends: /a"}, ("disk_path",)),
        ({"yaml": "config_file: /a"}, ("cannot name another",)),
        ({"yaml": ORIGINAL.replace("backends", "backend")}, ("line 5", "is storage_backends")),
        ({"yaml": ORIGINAL.replace("posix_io_engine", "host_size")}, ("line 9", "top level")),
        ({"yaml": ORIGINAL.replace("0.5", "lots")}, ("posix_capacity_gb", "line 7", "GiB")),
        ({"yaml": ORIGINAL + "host_size: 1g"}, ("line 11", "cache_buffer_capacity_gb", "keep one")),
        ({"yaml": ORIGINAL + "disk_szie: 1g"}, ("line 11", "is disk_size")),
        ({"yaml": ORIGINAL + "storage_backends: /a"}, ("line 11", "disk_path")),
        ({"yaml": ORIGINAL.replace("connector_config", "conector_config")}, ("line 3", "is ucm_c")),
        ({"yaml": "chunk_size: 256"}, ("Unknown setting 'chunk_size'",)),
        ({"yaml": "io_threads: no", "UCM_IO_THREADS": "4"}, ("line 1",)),
        ({"UCM_LOG_PATH": "/dev/null/logs"}, ("UCM_LOG_PATH", "not a folder")),
        ({"UCM_TRACE_PATH": "/dev/null/traces"}, ("UCM_TRACE_PATH", "not a folder")),
        ({"UCM_HOST_SIZE": "0"}, ("UCM_HOST_SIZE", "cannot be off", "UCM_TRACE_PATH")),
    ],
)
def test_a_mistake_is_named_with_its_place(refusal, given, parts):
    message = refusal(**given)
    assert [part for part in parts if part not in message] == []


def test_all_problems_come_in_one_bounded_message(refusal):
    message = refusal({"on_error": "x"}, "".join(f"key{n}: 1\n" for n in range(40)), UCM_X="1")
    lines = message.splitlines()
    assert "on_error" in lines[0]
    assert "UCM_X" in lines[1]
    assert lines[10:] == ["And 32 more."]


def test_variables_of_kubernetes_and_of_tests_are_not_settings(read):
    names = "SERVICE_HOST SERVICE_PORT SERVICE_PORT_HTTP PORT PORT_80_TCP PORT_80_TCP_ADDR"
    variables = {
        f"{service}_{name}": "10" for service in ("UCM", "UCM_LOG") for name in names.split()
    }
    assert read(**variables, UCM_TEST_MODEL="a").warnings == ()


def test_the_originals_file(read):
    settings = read(yaml=ORIGINAL, UCM_LOG_TO_FILE="true")
    assert settings.disk_path == (Path("/mnt/a"), Path("/mnt/b"))
    assert (settings.host_size, settings.disk_size) == (2 * GIB, 512 * MIB)
    assert settings.io_direct is False
    assert settings.warnings == (
        "These settings of the original UCM have no effect: UCM_LOG_TO_FILE, ucm_connector_name, "
        "store_pipeline, posix_io_engine, use_layerwise.",
    )


def test_an_unknown_key_in_the_originals_file_has_no_effect_and_is_named(read):
    file = ORIGINAL.replace("  - ucm", "  - block_size: 128\n    ucm") + "chunk_size: 256"
    settings = read(yaml=file)
    assert settings.host_size == 2 * GIB
    (warning,) = settings.warnings
    assert "no effect: block_size, " in warning and warning.endswith(", chunk_size.")


def test_the_originals_form_for_sglang(read):
    connector = {"ucm_connector_config": {"storage_backends": "/mnt/a"}}
    assert read({"kv_connector_extra_config": connector}).disk_path == (Path("/mnt/a"),)


def test_the_originals_no_cap_does_not_turn_the_tier_off(read):
    settings = read(yaml=ORIGINAL.replace("0.5", "0").replace("/mnt/a:/mnt/b", "~/a"))
    assert settings.disk_size > 0
    assert "posix_capacity_gb=0" in settings.warnings[0]


def test_a_key_of_the_originals_mooncake_store_is_no_typo(read):
    settings = read(yaml=ORIGINAL.replace("posix_io_engine: aio", "share_buffer_capacity_gb: 64"))
    assert settings.host_size == 2 * GIB
    assert "share_buffer_capacity_gb" in settings.warnings[0]


def test_the_store_gets_every_setting(read, tmp_path):
    extra = {"host_size": "2g", "disk_size": "3g", "disk_path": "/a", "disk_write_budget": "4g"}
    extra |= {"remote_url": "file:///b", "remote_size": "5g", "io_direct": False, "io_threads": 6}
    extra |= {"stall_timeout_ms": 700, "probe_interval_ms": 800, "drain_timeout_ms": 900}
    assert read(extra).store_options() == StoreOptions(
        host_path=tmp_path / "shm",
        host_size=2 * GIB,
        disk_paths=(Path("/a"),),
        disk_size=3 * GIB,
        disk_write_budget=4 * GIB,
        remote_url="file:///b",
        remote_size=5 * GIB,
        io_direct=False,
        io_threads=6,
        stall_timeout_s=0.7,
        probe_interval_s=0.8,
        drain_timeout_s=0.9,
    )


def test_the_staging_deadline_grows_with_the_prefix_unless_set(read):
    assert [read().stage_timeout_s(tokens) for tokens in (0, 4096)] == [1.0, 2.0]
    assert read(UCM_STAGE_TIMEOUT_MS="0").stage_timeout_s(4096) == 0


def test_settings_are_frozen(read):
    with pytest.raises(pydantic.ValidationError):
        read().host_size = 1


def test_loading_applies_the_log_settings_and_warns_once(monkeypatch, tmp_path, capsys):
    extra = {"log_level": "warning", "log_path": tmp_path, "disk_size": 0, "use_layerwise": True}
    monkeypatch.setattr(os, "environ", {"UCM_LOG_LEVEL": "off", "UCM_HOST_PATH": str(tmp_path)})
    forget_repeats()
    try:
        load_settings(extra)
        load_settings(extra)
        init_logger("ucm.tests").info("hidden")
    finally:
        monkeypatch.undo()
        configure_from_environment()
    out = capsys.readouterr().out
    assert len(out.splitlines()) == 1
    assert "use_layerwise" in out
    assert next(tmp_path.glob("*.log")).read_text() == out


def test_the_manual_lists_every_setting():
    page = (Path(__file__).parents[2] / "docs/settings.md").read_text()
    listed = re.findall(r"^\| `(U[A-Z_]+)` \|", page, re.MULTILINE)
    assert sorted(listed) == sorted(variable_of(name) for name in NAMES)
