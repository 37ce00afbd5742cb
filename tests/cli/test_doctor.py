import re
import resource

import pytest

from tests.support.stores import SECRET
from ucm.cli import doctor as doctor_module
from ucm.cli import doctor_probes
from ucm.cli.doctor import CHECKS
from ucm.config import machine
from ucm.config.machine import Space
from ucm.transfer.selfcheck import SelfCheck
from ucm.units import GIB, MIB


@pytest.fixture
def only(host):
    """The findings of one check."""

    def only(check, **options):
        skipped = [f"--skip={name}" for name in CHECKS if name != check]
        return host.json("doctor", *skipped, **options)["checks"]

    return only


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Makes a distribution look installed, ahead of the real ones."""

    def install(name, version):
        record = tmp_path / "site" / f"{name}-{version}.dist-info"
        record.mkdir(parents=True)
        (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        monkeypatch.syspath_prepend(record.parent)
        monkeypatch.setenv("PYTHONPATH", str(record.parent))
        return record.parent

    return install


def test_a_working_machine_passes_and_nothing_is_left_behind(host, tmp_path):
    (tmp_path / "share").mkdir()
    found = host.json("doctor", UCM_REMOTE_URL=(tmp_path / "share").as_uri(), UCM_SECRET=SECRET)
    checks = {finding["check"]: finding for finding in found["checks"]}
    assert found["ok"]
    assert list(checks) == list(CHECKS)
    copy = checks["copy_path"]["details"]
    assert (copy["path"], copy["problem"]) == ("native" if copy["device"] == "cpu" else "cuda", "")
    ratio = copy["load_bytes_per_s"] / copy["contiguous_load_bytes_per_s"]
    assert f"{ratio:.2f} times the speed of one contiguous" in checks["copy_path"]["summary"]
    assert checks["disk"]["details"]["sample_bytes"] >= MIB
    assert checks["disk"]["details"]["read_bytes_per_s"] > 0
    assert checks["remote"]["details"]["read_bytes_per_s"] > 0
    assert not host.ssd.exists()
    assert list(host.ram.iterdir()) == []


def test_the_gpu_memory_that_the_tier_will_take(only, monkeypatch):
    on_gpu = SelfCheck("H100", "cuda", 45e9, 40e9, "", 50e9, 50e9)
    monkeypatch.setattr("ucm.transfer.selfcheck.selfcheck", lambda *_: on_gpu)
    monkeypatch.setattr(doctor_probes, "run", lambda probe, *given, timeout_s: probe(*given))
    (finding,) = only("copy_path", UCM_HOST_SIZE="512GiB")
    assert "0.90 times the speed of one contiguous pinned copy" in finding["summary"]
    assert "512 GiB will take about 1,088 MiB on each GPU" in finding["summary"]


def test_the_table_says_what_to_change(host):
    skipped = ("--skip=copy_path", "--skip=disk", "--skip=memory_lock")
    out = host.run("doctor", *skipped, status=1, UCM_HOST_SIZE="1PiB").stdout
    assert re.search(r"shared_memory +fail .*Lower UCM_HOST_SIZE", out)
    assert "1 failure, " in out


def test_an_old_sglang(only, installed):
    installed("sglang", "0.5.21")
    (finding,) = only("sglang", status=1)
    assert "0.5.21 is too old" in finding["summary"]
    assert "pip install" in finding["summary"]


@pytest.mark.parametrize(("engine", "status"), [("sglang", 1), ("vllm", 0)])
def test_a_newer_engine_is_checked_for_what_ucm_needs(only, installed, engine, status):
    site = installed(engine, "9.0.0")
    (site / engine).mkdir()
    (site / engine / "__init__.py").write_text("print('noise')")
    (finding,) = only(engine, status=status)
    assert "9.0.0 lacks or has changed" in finding["summary"]


@pytest.mark.parametrize(
    ("version", "status"), [("0.33.0", "ok"), ("0.36.1", "ok"), ("0.32.0", "fail")]
)
def test_an_environment_with_vllm_alone(only, installed, monkeypatch, version, status):
    installed("vllm", version)
    monkeypatch.setattr(doctor_module, "_installed_engines", lambda: ["vllm"])
    assert only("sglang")[0]["status"] == "off"
    assert only("vllm", status=int(status == "fail"))[0]["status"] == status
    assert only("plugin", SGLANG_PLUGINS="other")[0]["status"] == "ok"
    assert "VLLM_PLUGINS" in only("plugin", status=1, VLLM_PLUGINS="other")[0]["summary"]


def test_the_original_ucm(only, installed):
    installed("uc_manager", "0.9.0")
    (finding,) = only("plugin", status=1)
    assert "pip uninstall uc-manager" in finding["summary"]


def test_a_plugin_list_without_ucm(only):
    assert "SGLANG_PLUGINS" in only("plugin", status=1, SGLANG_PLUGINS="other")[0]["summary"]
    assert only("plugin", SGLANG_PLUGINS="other, ucm")[0]["status"] == "ok"


@pytest.mark.parametrize(
    ("torch", "cause"),
    [
        ("raise OSError('no libcuda')", "no libcuda"),
        ("import os; os.kill(os.getpid(), 9)", "crashed"),
    ],
)
def test_a_copy_path_that_breaks_does_not_take_the_doctor_along(only, installed, torch, cause):
    (installed("torch", "2.0") / "torch.py").write_text(torch)
    assert cause in only("copy_path", status=1)[0]["summary"]


def test_a_probe_that_hangs_is_given_up(installed):
    (installed("torch", "2.0") / "torch.py").write_text("import signal; signal.pause()")
    with pytest.raises(doctor_probes.ProbeError, match="no answer"):
        doctor_probes.run(doctor_probes.copy_path, "auto", None, timeout_s=0.2)


@pytest.mark.parametrize(
    ("space", "status", "advice"),
    [
        (Space(8 * GIB, 4 * MIB), "fail", "Lower UCM_HOST_SIZE"),
        (Space(64 * MIB, 64 * MIB), "warn", "--shm-size"),
        (Space(8 * GIB, 8 * GIB), "ok", ""),
    ],
)
def test_shared_memory(only, monkeypatch, space, status, advice):
    monkeypatch.setattr(machine, "space_of", lambda _folders: space)
    (finding,) = only("shared_memory", status=int(status == "fail"))
    assert finding["status"] == status
    assert advice in finding["advice"]


def test_a_tier_that_exists_needs_no_more_room(host, only, monkeypatch):
    monkeypatch.setattr(machine, "space_of", lambda _folders: Space(8 * GIB, MIB))
    with host.open():
        assert only("shared_memory")[0]["status"] == "ok"
        assert "cap of 8 MiB" in only("shared_memory", UCM_HOST_SIZE="9MiB")[0]["summary"]


def test_the_memory_lock_limit(only, monkeypatch):
    monkeypatch.setattr(doctor_module, "_has_capability", lambda _number: False)
    before = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, before[1]))
    try:
        (without_rdma,) = only("memory_lock")
        (finding,) = only("memory_lock", UCM_REMOTE_URL="mooncake://127.0.0.1:1?protocol=rdma")
    finally:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, before)
    assert without_rdma["status"] == "ok"
    assert finding["status"] == "warn"
    assert "memlock=-1" in finding["advice"]


def test_disk_folders(host, only, tmp_path):
    (tmp_path / "file").write_text("")
    paths = {"UCM_DISK_PATH": f"{host.ram}/ssd", "UCM_DISK_SIZE": "1PiB"}
    assert only("disk", UCM_DISK_SIZE="0")[0]["status"] == "off"
    assert only("disk", status=1, UCM_DISK_PATH=f"{tmp_path}/file/ssd")[0]["status"] == "fail"
    no_default = only("disk", UCM_DISK_PATH=None, XDG_CACHE_HOME=f"{tmp_path}/file")
    assert "UCM_DISK_PATH" in no_default[0]["summary"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(doctor_module, "DISK_SAMPLE_BYTES", MIB)
        too_large, in_memory = only("disk", **paths)
    assert "would fill the disk" in too_large["summary"]
    assert "It is in memory" in in_memory["summary"]


def test_a_remote_that_is_not_there(only, tmp_path):
    (finding,) = only("remote", status=1, UCM_REMOTE_URL=(tmp_path / "not-mounted").as_uri())
    assert not finding["details"]["reachable"]
