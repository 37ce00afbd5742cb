"""The GPU check, as far as it goes without a GPU: how it judges, and its whole rehearsal."""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
from contextlib import closing
from functools import partial

import pytest

from tests.gpu import check, offline
from tests.gpu.publish import MARKED, publish
from tests.gpu.results import Outcome, Skipped, StepResults
from tests.gpu.servers import CheckedVllm
from tests.gpu.steps import STEPS, Run, bare, kernels, sanitizer
from tests.gpu.summary import TARGETS, Summary
from tests.support.fake_gpu import FakeGpu

STAMP = {"rehearsal": False, "gpu": "Some GPU", "host": "x86_64", "torch": "2", "source": "a"}
PAGE = "Before\n<!-- results -->\nNone yet.\n<!-- end -->\nAfter\n"
BARE_CHECKOUT = """
import runpy, sys
for name in "pydantic yaml click rich xxhash pytest cupy ucm.transfer._copy ucm.store".split():
    sys.modules[name] = None
runpy.run_module("tests.gpu.check", run_name="__main__")
"""


def figures_on_target():
    """Invented figures, by case, that meet every target by a little."""

    def speed(bytes_per_s):
        return {"bytes_per_s": bytes_per_s, "busy_bytes_per_s": 1, "product_slowdown": 0}

    copies = {to: {"ucm": speed(46e9), "contiguous": speed(50e9)} for to in ("load", "offload")}
    costs = {"open_s": 1, "register_s": 1, "device_bytes": 99}
    tier = {"first_process": costs, "second_process": costs, "tier_bytes": 1 << 35}
    ucm = {"recompute": [1100], "device hit": [20], "ucm from RAM": [100], "ucm from SSD": [700]}
    hicache = {"recompute": [1050], "HiCache from RAM": [101]}
    offloading = {"recompute": [1050], "OffloadingConnector from RAM": [101]}
    mixed = {"1": {"computed": [100], "loaded": [104], "mixed": [64]}}
    figures = {
        "vllm-first-token/ucm": {"8192": ucm, "32768": ucm},
        "vllm-first-token/offloading": {"8192": offloading, "32768": offloading},
        "mixed/sglang": mixed,
        "mixed/vllm": mixed,
        "bare/first-token": {"8192": ucm, "32768": ucm},
        "bare/burst": {"alone_ms": [10], "beside_ms": [10.2]},
        "bandwidth/tp1": copies,
        "bandwidth/tp8": copies,
        "scale/tier": copies | tier | {"reserved_device_bytes": 100},
        "first-token/ucm": {
            "8192": ucm,
            "32768": ucm,
            "decode_tokens_per_s": {"alone": [1000], "load": [980], "offload": [980]},
            "bytes_per_s_beside_decoding": {"load": [4e10], "offload": [4e10]},
        },
        "first-token/hicache-a": {"8192": hicache, "32768": hicache},
        "first-token/hicache-b": {"8192": hicache, "32768": hicache},
    }
    return json.loads(json.dumps(figures))  # Nothing is shared any more.


def saved(folder, figures=None, statuses=None, stamp=STAMP):
    """Save a run in which every case passed, except for `statuses`, and summarise it."""
    figures = {f"{step}/any": {} for step in STEPS} | (figures or figures_on_target())
    steps = {step: StepResults(folder, step, stamp) for step in STEPS}
    for name, of_case in figures.items():
        step, case = name.split("/")
        if not name.endswith("first-token/any"):
            status = (statuses or {}).get(name, "passed")
            steps[step].outcomes[case] = Outcome(status, figures=of_case)
    for results in steps.values():
        results.save()
    return summarise(folder, stamp)


def summarise(folder, stamp=STAMP):
    return Summary([StepResults.read(folder, step, stamp) for step in STEPS])


def outcome_of(folder, function):
    StepResults(folder, "step", STAMP).run({"case": function})
    return StepResults.read(folder, "step").outcomes["case"]


@pytest.mark.parametrize(
    ("status", "verdict"),
    [
        ("passed", "passed"),
        ("SKIPPED", "incomplete"),
        ("not run", "incomplete"),
        ("running", "FAILED"),
        ("FAILED", "FAILED"),
    ],
)
def test_one_case_decides_the_verdict(tmp_path, status, verdict):
    summary = saved(tmp_path, statuses={"races/any": status})
    assert summary.lines()[-1] == f"gpu-check: {verdict}"
    assert (summary.status(["races"]), summary.status(["kernels"])) == (verdict, "passed")


def test_a_missing_step_or_figure_and_results_of_other_code_leave_it_incomplete(tmp_path):
    figures = figures_on_target()
    del figures["first-token/ucm"]["decode_tokens_per_s"]
    assert saved(tmp_path, figures).verdict() == "incomplete"
    assert saved(tmp_path).verdict() == "passed"
    assert saved(tmp_path).status(["kernels", "races/misspelt"]) == "incomplete"
    assert summarise(tmp_path, STAMP | {"source": "b"}).verdict() == "incomplete"
    (tmp_path / "server.json").unlink()
    assert summarise(tmp_path).verdict() == "incomplete"


@pytest.mark.parametrize(
    ("case", "keys", "value", "target"),
    [
        ("bandwidth/tp1", ("load", "ucm", "bytes_per_s"), 44e9, "Load speed"),
        ("bandwidth/tp8", ("offload", "ucm", "bytes_per_s"), 44e9, "Offload speed"),
        ("bare/burst", ("beside_ms",), [10.4], "beside a burst"),
        ("bare/first-token", ("32768", "ucm from RAM"), [111], "without an engine"),
        ("scale/tier", ("first_process", "device_bytes"), 101, "Device memory"),
        ("first-token/ucm", ("decode_tokens_per_s", "offload"), [960], "beside offloads"),
        ("first-token/hicache-b", ("32768", "HiCache from RAM"), [99], "over HiCache's"),
        ("first-token/hicache-a", ("32768", "recompute"), [990], "SGLang: recompute over"),
        ("vllm-first-token/ucm", ("32768", "ucm from RAM"), [102], "over OffloadingConnector's"),
        ("mixed/vllm", ("1", "loaded"), [98], "vLLM: a mixed hit"),
    ],
)
def test_a_missed_target_is_named(tmp_path, case, keys, value, target):
    figures = figures_on_target()
    place = figures[case]
    for key in keys[:-1]:
        place = place[key]
    place[keys[-1]] = value
    lines = saved(tmp_path, figures).lines()
    missed, verdict = (line for line in lines if line.endswith("MISSED"))
    assert target in missed
    assert verdict == f"gpu-check: passed, and 1 of {len(TARGETS)} targets MISSED"


def test_a_case_passes_only_on_the_copy_path_that_it_checked(tmp_path):
    assert outcome_of(tmp_path, lambda case: case.assert_path("cuda")).status == "passed"
    assert outcome_of(tmp_path, lambda case: case.assert_path("torch")).status == "FAILED"
    assert outcome_of(tmp_path, lambda case: None).status == "FAILED"


def test_a_step_that_overruns_is_stopped_and_keeps_what_it_saved(tmp_path):
    def interrupted(case):
        case.save("early", 1)
        raise SystemExit

    with pytest.raises(SystemExit):
        StepResults(tmp_path, "step", STAMP).run({"first": interrupted, "second": None})
    results = StepResults.read(tmp_path, "step")
    results.fail(check.run_within_limit(["sleep", "600"], os.environ, check.STOP_LIMIT_S + 0.1))
    first, second = results.outcomes.values()
    assert (first.status, first.figures, second.status) == ("FAILED", {"early": 1}, "not run")
    assert "stopped at its limit" in first.detail


def test_a_case_can_be_run_again_alone(tmp_path):
    def skip(case):
        raise Skipped("not here")

    def succeed(case):
        case.assert_path("cuda")

    StepResults(tmp_path, "step", STAMP).run({"a": skip, "b": skip})
    results = StepResults.read(tmp_path, "step", STAMP)
    results.run({"a": succeed, "b": succeed}, ["b"])
    assert [each.status for each in results.outcomes.values()] == ["SKIPPED", "passed"]


def test_only_a_gpu_s_results_without_a_failure_reach_the_docs(tmp_path):
    page, folder = tmp_path / "gpu-check.md", tmp_path / "results"
    page.write_text(PAGE)
    folder.mkdir()
    assert publish(folder, page) == 1
    saved(folder, statuses={"server/any": "FAILED"})
    assert publish(folder, page) == 1
    saved(folder, stamp=STAMP | {"rehearsal": True})
    assert publish(folder, page) == 0
    assert "REHEARSAL" in (folder / page.name).read_text()
    StepResults(folder, "kernels", STAMP).save()
    assert publish(folder, page) == 1
    assert page.read_text() == PAGE and not page.with_suffix(".svg").exists()

    saved(folder, statuses={"sanitizer/any": "SKIPPED"})
    assert publish(folder, page) == 0
    text = page.read_text()
    assert text.startswith("Before") and text.endswith("After\n") and "None yet" not in text
    assert "**incomplete**" in text and "| vLLM | ucm from SSD | 700 | 700 |" in text
    assert "Some GPU" in page.with_suffix(".svg").read_text()


def test_a_kernel_that_drops_work_fails(tmp_path):
    gpu = FakeGpu()
    real = gpu.run_kernel

    def drop_last_of_many_entries(name, blocks, threads, words):
        words[-1] -= name == "gather" and words[-1] > 6
        real(name, blocks, threads, words)

    gpu.run_kernel = drop_last_of_many_entries
    outcome = outcome_of(tmp_path, lambda case: kernels.check_layouts(gpu, "cuda", 8, case))
    assert outcome.status == "FAILED" and "wrong bytes" in outcome.detail


@pytest.mark.parametrize(
    ("tool", "status"),
    [
        (None, "SKIPPED"),
        ("echo Device not supported; exit 1", "SKIPPED"),
        ('[ "$8" = -c ]', "FAILED"),
        ("exit 0", "FAILED"),
        ("echo copy path: cuda", "passed"),
    ],
    ids=["missing", "refuses the GPU", "finds an error", "runs nothing", "finds none"],
)
def test_the_sanitizer_s_verdict(tmp_path, monkeypatch, tool, status):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    if tool is not None:
        (tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\n{tool}\n")
        (tmp_path / "compute-sanitizer").chmod(0o755)
    assert outcome_of(tmp_path, lambda case: sanitizer.check_memory(False, case)).status == status


def test_without_a_gpu_it_says_so_even_in_a_bare_checkout():
    result = subprocess.run(
        [sys.executable, "-c", BARE_CHECKOUT],
        cwd=check.ROOT,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 2
    assert "Nothing was checked" in result.stderr and "no CUDA GPU" in result.stderr


@pytest.mark.long
def test_the_step_without_an_engine_passes_its_rehearsal(tmp_path):
    assert check.main(["--rehearse", "--only=bare", f"--results={tmp_path}"]) == 0
    outcomes = StepResults.read(tmp_path, "bare").outcomes
    assert len(outcomes["ranks"].figures["ranks"]) == 8 and outcomes["burst"].figures["beside_ms"]
    assert set(outcomes["first-token"].figures["64"]) == {
        "recompute",
        "ucm from RAM",
        "ucm from SSD",
    }


@pytest.mark.parametrize("case", [bare.check_first_tokens, bare.check_burst])
def test_that_step_fails_when_a_load_drops_a_part(tmp_path, monkeypatch, case):
    real = FakeGpu.run_kernel

    def drop_last_entry(gpu, name, blocks, threads, words):
        words[-1] -= name == "scatter" and is_open
        real(gpu, name, blocks, threads, words)

    def arm(*arguments):
        nonlocal is_open
        is_open = True
        return prepare(*arguments)

    is_open, prepare = False, bare.Rank.prepare
    monkeypatch.setattr(FakeGpu, "run_kernel", drop_last_entry)
    monkeypatch.setattr(bare.Rank, "prepare", arm)
    with tempfile.TemporaryDirectory(prefix="ucm-test-", dir="/dev/shm") as ram:
        outcome = outcome_of(tmp_path, partial(case, Run(True, ram, tmp_path), bare.REHEARSED))
    assert outcome.status == "FAILED" and " other " in outcome.detail


def test_the_pack_runs_anywhere_and_leaves_one_archive_whatever_the_verdict(tmp_path):
    offline.add_check(tmp_path / "pack")
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert subprocess.run([sys.executable, "pack"], cwd=tmp_path, env=env).returncode == 2
    assert sorted(os.listdir(tmp_path)) == ["pack", "ucm-gpu-results.tar.gz"]
    with tarfile.open(tmp_path / "ucm-gpu-results.tar.gz") as archive:
        assert b"no CUDA GPU" in archive.extractfile("ucm-gpu-results/output.txt").read()
    assert "is for Python 3.0" in offline.run("Python 3.0 on x86_64", [])


def test_steps_that_no_longer_fit_the_time_are_not_begun(tmp_path):
    assert check.main(["--rehearse", "--minutes=0.1", f"--results={tmp_path}"]) == 3
    assert not os.listdir(tmp_path)


def test_on_a_gpu_vllm_sizes_its_own_pool(tmp_path):
    with closing(CheckedVllm(Run(False, tmp_path, tmp_path), "model", [])) as server:
        assert "--num-gpu-blocks-override" not in server._argv()


def test_the_vllm_step_needs_no_sglang():
    source = "import sys; sys.modules['sglang'] = None; import tests.gpu.steps.vllm"
    subprocess.run([sys.executable, "-c", source], cwd=check.ROOT, check=True)
    assert "sglang" not in STEPS["vllm"]


@pytest.mark.long
@pytest.mark.server
def test_the_rehearsal_passes_and_leaves_the_docs_alone(tmp_path, capsys):
    page = check.ROOT / "docs" / "gpu-check.md"
    before, arguments = page.read_text(), ["--rehearse", "--results", str(tmp_path)]
    assert check.main(arguments) == 0
    assert "gpu-check: rehearsal passed" in capsys.readouterr().out
    assert check.main([*arguments, "--publish"]) == 0
    assert page.read_text() == before
    rehearsed = (tmp_path / page.name).read_text()
    assert MARKED.search(rehearsed)[0].count("\n| --- |") == 6, "a table is missing"
    assert "REHEARSAL" in (tmp_path / "gpu-check.svg").read_text()
