import bz2
import gzip
import io
import json
import lzma
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from ucm.analysis import inputs
from ucm.cli.main import cli

REQUESTS = [[1, 2, 3, 4], [1, 2, 5], [7], [1, 2, 3, 4]]
OBJECTS = [{"input_length": 512 * len(ids) - 9, "hash_ids": ids} for ids in REQUESTS]
TEXT = "".join(json.dumps(request) + "\n" for request in OBJECTS)
LLAMA = {"num_hidden_layers": 32, "num_attention_heads": 32, "hidden_size": 4096}
DEEPSEEK = {"num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64}


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(flags="", content=TEXT, status=0):
        (tmp_path / "t").write_bytes(content if isinstance(content, bytes) else content.encode())
        result = CliRunner().invoke(cli, ["simulate", "t", *flags.split()], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in flags and not status else result.output

    return run


def test_one_capacity_has_its_rates_at_the_top(simulate):
    result = simulate("--capacity-blocks 2 --json")
    assert result["hit_rate"] == result["lru_hit_rate"] == 3 / 12
    assert result["unbounded_hit_rate"] == 6 / 12


def test_sizes_become_blocks_by_the_geometry(simulate, tmp_path):
    flags = "--layers 32 --kv-heads 8 --head-dim 128 --capacity 1GiB,128MiB --capacity-blocks 3"
    results = simulate(f"{flags} --json")["results"]
    assert [(r["capacity_blocks"], r["capacity_bytes"] >> 20) for r in results] == [
        (2, 128),
        (3, 192),
        (16, 1024),
    ]
    rows = [row.split()[:4] for row in simulate(f"{flags} --plot p.svg").splitlines()]
    assert ["1.0", "16", "50.0%", "50.0%"] in rows
    plot = ElementTree.parse(tmp_path / "p.svg")
    assert "Cache size, GiB" in plot.getroot().itertext()
    assert len(plot.findall(".//{*}circle")) == 2 * 3


@pytest.mark.parametrize("flags", ["", "--capacity-blocks 1", "--capacity-blocks 99999999999999"])
def test_any_range_plots_also_without_a_hit(simulate, tmp_path, flags):
    assert "0.0%" in simulate(f"{flags} --plot p.svg", '{"hash_ids": [1, 2]}')
    assert ElementTree.parse(tmp_path / "p.svg").findall(".//{*}circle")


@pytest.mark.parametrize(
    ("config", "dtype", "expected"),
    [
        (LLAMA, "bf16", 512 << 10),
        (LLAMA | {"num_key_value_heads": 8, "head_dim": None}, "fp8", 64 << 10),
        ({"text_config": LLAMA | {"num_key_value_heads": 8, "head_dim": 64}}, "bf16", 64 << 10),
        (DEEPSEEK, "bf16", 61 * 576 * 2),
        (DEEPSEEK | {"index_head_dim": 128}, "bf16", 61 * (576 * 2 + 132)),
    ],
)
def test_geometry_from_a_config(simulate, tmp_path, config, dtype, expected):
    (tmp_path / "config.json").write_text(json.dumps(config), "utf-8-sig")
    assert simulate(f"--model . --kv-dtype {dtype} --json")["bytes_per_token"] == expected


@pytest.mark.parametrize(
    ("config", "cause"),
    [(LLAMA | {"layer_types": ["linear_attention"]}, "linear_attention"), ({}, "num_hidden")],
)
def test_a_config_that_does_not_tell_the_size_is_refused(simulate, tmp_path, config, cause):
    (tmp_path / "config.json").write_text(json.dumps(config))
    message = simulate("--model config.json", status=2)
    assert cause in message and "--bytes-per-token" in message


SAVED_AS = {
    "gzip": gzip.compress(TEXT.encode()),
    "xz": lzma.compress(TEXT.encode()),
    "bzip2": bz2.compress(TEXT.encode()),
    "bom": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "crlf": TEXT.replace("\n", "\r\n"),
    "cr": TEXT.replace("\n", "\r"),
    "blank lines": "\n \n" + TEXT.replace("\n", "\n\n").rstrip(),
    "array": json.dumps(OBJECTS, indent=2),
    "spellings": TEXT.replace("[1, 2, 5]", '["1", 2.0, -5]').replace("[7]", f"[{2**64 + 1}]"),
}


@pytest.mark.parametrize("chunk_bytes", [9, 1 << 20])
@pytest.mark.parametrize("form", SAVED_AS)
def test_traces_as_people_save_them(simulate, monkeypatch, form, chunk_bytes):
    expected = simulate("--json")
    monkeypatch.setattr(inputs, "CHUNK_BYTES", chunk_bytes)
    assert simulate("--json", SAVED_AS[form]) == expected


def test_standard_input():
    result = CliRunner().invoke(cli, ["simulate", "-", "--json"], input=SAVED_AS["gzip"])
    assert json.loads(result.stdout)["requests"] == 4


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT + '\r\n{"hash_ids": [1,', "t, line 6: not valid JSON"),
        (TEXT + '{"ids": [1]}', "t, line 5: there is no list 'hash_ids'"),
        (TEXT + '{"hash_ids": [1.5]}', "t, line 5: the block id 1.5"),
        (TEXT + "[" * 100_000, "t, line 5: not valid JSON (nested too deeply"),
        (SAVED_AS["gzip"][:-30], "t is cut short"),
        (b"PK\x03\x04....", "unzip -p"),
        ("\n", "holds no request"),
    ],
    ids=range(7),
)
def test_a_bad_trace_is_named_by_line(simulate, content, message):
    assert message in simulate("", content, status=2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--capacity-blocks 2,000", "Commas separate sizes"),
        ("--capacity 1,5GiB", "needs a unit"),
        ("--capacity 1GiB", "needs the model's geometry"),
        ("--capacity 1KiB --bytes-per-token 1000", "holds no block"),
        ("--layers 3", "give all three"),
        ("--layers 3 --bytes-per-token 9", "one way only"),
        ("--plot p.png", "p.svg"),
        ("--plot missing/p.svg", "not a folder"),
    ],
)
def test_bad_flags(simulate, flags, message):
    assert message in simulate(flags, status=2)


def test_the_block_size_is_not_guessed(simulate):
    assert "--block-tokens" in simulate("--bytes-per-token 9", '{"hash_ids": [1]}', status=2)


def test_requests_out_of_order_get_a_warning(simulate):
    content = '{"timestamp": 5, "hash_ids": [1]}\n{"timestamp": 4, "hash_ids": [1]}'
    assert "timestamps go backwards" in simulate("", content)


@pytest.mark.parametrize("head", [b'[{"hash_ids":[', b'{"hash_ids":['])
def test_an_endless_line_is_refused_at_the_limit(head):
    class Endless(io.RawIOBase):
        given = 0

        def readable(self):
            return True

        def readinto(self, buffer):
            assert self.given < 70 << 20
            buffer[:] = (head if self.given == 0 else b"").ljust(len(buffer), b"x")
            self.given += len(buffer)
            return len(buffer)

    result = CliRunner().invoke(cli, ["simulate", "-"], input=io.BufferedReader(Endless()))
    assert result.exit_code == 2
    assert "line 1: a request is longer than 64 MiB" in result.output


@pytest.mark.parametrize("indent", [None, 1])
def test_a_list_may_be_longer_than_the_limit_of_a_request(simulate, monkeypatch, indent):
    monkeypatch.setattr(inputs, "LONGEST_ITEM_BYTES", 150)
    monkeypatch.setattr(inputs, "CHUNK_BYTES", 7)
    assert simulate("--json", json.dumps(OBJECTS * 50, indent=indent))["requests"] == 200


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[\n{"hash_ids": [1]},\n{"hash_ids": [1 2]},\n{}]', "line 3: not valid JSON"),
        ('[\n{"hash_ids": [1]}\n{"hash_ids": [1]}]', "line 3: not valid JSON (Expecting ','"),
        ('[{"hash_ids": [1]}]\nmore', "line 2: not valid JSON (Extra data"),
        ('[{"hash_ids": [1]}, {"hash_', "line 1: not valid JSON"),
        ('{"ucm_trace": 2, "hash_ids": [1]}', "a newer ucm wrote it"),
    ],
)
def test_a_bad_list_is_named_by_line(simulate, monkeypatch, content, message):
    monkeypatch.setattr(inputs, "CHUNK_BYTES", 7)
    assert message in simulate("", content, status=2)


def test_a_trace_that_does_not_fit_into_memory_ends_with_a_message(tmp_path):
    (tmp_path / "trace").write_text(
        "".join(json.dumps({"hash_ids": [first] + [0] * 20_000}) + "\n" for first in range(100))
    )
    program = """if True:
        import resource, psutil, ucm.cli.main, ucm.cli.simulate
        limit = psutil.Process().memory_info().vms + (48 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        ucm.cli.main.main()"""
    command = [sys.executable, "-c", program, "simulate", tmp_path / "trace"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr.partition(".")[0]) == (
        1,
        "Error: There is not enough memory",
    )
