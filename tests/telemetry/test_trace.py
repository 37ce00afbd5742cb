"""Traces as a server writes them and `ucm simulate FOLDER` reads them."""

import json
import threading
from array import array

import pytest
from click.testing import CliRunner

from ucm.cli.main import cli
from ucm.config import read_settings
from ucm.ranks import Ranks
from ucm.store import PageFormat
from ucm.telemetry import trace
from ucm.telemetry.trace import Prompt, TraceWriter

TOKENS = list(range(1000, 1160))  # ten pages of 16


def write(folder, *prompts, page_size=16, model="m"):
    writer = TraceWriter(folder, page_size, model)
    for prompt in prompts:
        writer.requested(prompt)
    writer.close()


def lines(folder):
    found = [json.loads(line) for path in folder.glob("*.jsonl") for line in path.open()]
    return sorted(found, key=lambda line: line["timestamp"])


def simulate(*arguments, status=0):
    flags = ["simulate", *map(str, arguments), "--json", "--capacity-blocks", "1000"]
    result = CliRunner().invoke(cli, flags, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output if status else json.loads(result.stdout)


def test_ids_are_shared_only_by_one_prefix_of_one_scope_under_one_key(tmp_path):
    forked = [*TOKENS[:32], 7, *TOKENS[33:]]
    write(tmp_path / "a", Prompt(TOKENS))
    write(tmp_path / "a", Prompt(array("i", forked)))
    write(tmp_path / "a", Prompt(TOKENS, "secret-salt"))
    write(tmp_path / "a", Prompt(TOKENS), model="another")
    write(tmp_path / "b", Prompt(TOKENS))
    first, *others = (line["hash_ids"] for line in lines(tmp_path / "a") + lines(tmp_path / "b"))
    assert len(first) == 9
    assert [len(set(first) & set(other)) for other in others] == [2, 0, 0, 0]
    assert {name for line in lines(tmp_path / "a") for name in line} == {
        *("ucm_trace", "timestamp", "ids_of", "block_tokens", "input_length", "hash_ids")
    }
    assert (tmp_path / "a" / ".key").stat().st_mode & 0o077 == 0


def trace_host(folder, secret, formats=(), page_size=16):
    settings = read_settings(environ={"UCM_TRACE_PATH": str(folder), "UCM_SECRET": secret})
    writer = trace.open_trace(settings, Ranks(), page_size, "m", formats)
    writer.requested(Prompt(TOKENS))
    writer.close()
    return folder


def test_hosts_share_ids_under_one_secret_and_leave_no_key_behind(tmp_path):
    a, b = (trace_host(tmp_path / name, "s" * 32) for name in "ab")
    result = simulate(a, b, a, next(b.iterdir()))  # What is named twice counts once.
    assert (result["requests"], result["hit_rate"]) == (2, 144 / 320)
    assert [path.suffix for path in a.iterdir()] == [".jsonl"]
    assert "sss" not in next(a.iterdir()).read_text()


@pytest.mark.parametrize("secrets", [("s" * 32, "t" * 32), ("none", "none")])
def test_hosts_that_share_no_secret_are_not_taken_for_a_fleet(tmp_path, secrets):
    a, b = map(trace_host, (tmp_path / "a", tmp_path / "b"), secrets)
    assert not {*lines(a)[0]["hash_ids"]} & {*lines(b)[0]["hash_ids"]}
    assert "same UCM_SECRET" in simulate(a, b, status=2)
    for path in b.glob("*.jsonl"):
        path.rename(a / path.name)
    assert "may share no ids" in CliRunner().invoke(cli, ["simulate", str(a)]).stderr


def test_the_size_of_a_page_is_the_servers_own_unless_another_is_asked_for(tmp_path):
    config = {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 64}
    (tmp_path / "config.json").write_text(json.dumps(config))
    formats = [PageFormat("kv", 4096, parts=2), PageFormat("state", 100, chained=False)]
    folder = trace_host(tmp_path / "a", "none", formats, page_size=8)
    for flags in ([], ["--model", tmp_path]):
        result = simulate(folder, *flags)
        assert result["capacity_bytes"] == 1000 * 2 * 2 * 8192
        assert "server's own" in result["size_basis"] and "not counted" in result["size_basis"]
    result = simulate(folder, "--model", tmp_path, "--kv-dtype", "fp8")
    assert result["bytes_per_token"] == 256 and "assume fp8" in result["size_basis"]


def test_a_trace_of_version_1_still_opens(tmp_path):
    line = '{"ucm_trace":1,"timestamp":1.5,"block_tokens":16,"input_length":40,"hash_ids":[7,8]}\n'
    (tmp_path / "trace-1.jsonl").write_text(line * 2)
    result = simulate(tmp_path, "--layers=1", "--kv-heads=1", "--head-dim=8")
    assert (result["hit_rate"], result["bytes_per_token"]) == (32 / 80, 32)
    assert "assume bf16" in result["size_basis"]
    assert not CliRunner().invoke(cli, ["simulate", str(tmp_path)]).stderr


def test_the_hit_rate_is_in_tokens_and_knows_outputs_and_opt_outs(tmp_path):
    output, private = list(range(40)), list(range(5000, 5100))
    writer = TraceWriter(tmp_path, 16, "m")
    writer.requested(Prompt(TOKENS))
    writer.finished(Prompt(TOKENS), output)
    for _ in range(2):
        writer.requested(Prompt(TOKENS + output + private, is_stored=False))
        writer.finished(Prompt(TOKENS + output + private, is_stored=False), output)
    writer.close()
    result = simulate(tmp_path)
    assert (result["requests"], result["block_tokens"]) == (3, 16)
    for name in ("hit_rate", "lru_hit_rate", "unbounded_hit_rate"):
        assert result[name] == pytest.approx(2 * 192 / (160 + 2 * 300))


def test_replicas_are_merged_by_time_and_a_line_being_written_is_skipped(tmp_path):
    write(tmp_path, Prompt(TOKENS, is_stored=False))
    write(tmp_path, Prompt(TOKENS))
    write(tmp_path, Prompt(TOKENS, is_stored=False))
    by_time = sorted(tmp_path.glob("*.jsonl"), key=lambda p: json.loads(p.read_text())["timestamp"])
    for path, name in zip(by_time, ["b.JSONL", "c.jsonl", "a.jsonl"], strict=True):
        path.rename(tmp_path / name)
    with (tmp_path / "a.jsonl").open("a") as file:
        file.write('{"ucm_trace":1,"times')
    assert simulate(tmp_path)["hit_rate"] == pytest.approx(144 / 480)


def test_a_folder_that_cannot_be_simulated_says_why(tmp_path):
    assert "UCM_TRACE_PATH" in simulate(tmp_path, status=2)
    write(tmp_path, Prompt(TOKENS), page_size=1)
    write(tmp_path, Prompt(TOKENS), page_size=64)
    assert "mixes blocks of 16 and 64" in simulate(tmp_path, status=2)


def test_the_oldest_files_go_also_those_of_earlier_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(trace, "FILE_BYTES", 1000)
    monkeypatch.setattr(trace, "FOLDER_BYTES", 5000)
    (tmp_path / "notes.txt").write_text("not ours")
    for run in range(3):
        write(tmp_path, *[Prompt(TOKENS + [0] * run)] * 40)
    assert 3000 < sum(path.stat().st_size for path in tmp_path.glob("*.jsonl")) < 5500
    assert {line["input_length"] for line in lines(tmp_path)} == {162}
    assert (tmp_path / "notes.txt").exists()


def test_a_stuck_disk_costs_bounded_memory_and_never_holds_the_caller(tmp_path, monkeypatch):
    released, append = threading.Event(), trace._Files.append
    monkeypatch.setattr(trace._Files, "append", lambda *args: released.wait() and append(*args))
    monkeypatch.setattr(trace, "MOST_QUEUED_TOKENS", 1000)
    writer = TraceWriter(tmp_path, 16, "m")
    for _ in range(100):
        writer.requested(Prompt(TOKENS))
    released.set()
    writer.close()
    assert 7 <= len(lines(tmp_path)) <= 8


def test_an_unwritable_folder_gets_a_warning(tmp_path, capsys):
    (tmp_path / "file").touch()
    write(tmp_path / "file" / "traces", Prompt(TOKENS))
    assert "UCM_TRACE_PATH cannot be written" in capsys.readouterr().out
