import json
import os
import pty
import subprocess
import sys

import pytest
from click.testing import CliRunner

from tests.support import models
from tests.support.shared_servers import ADMIN_KEY, on
from ucm.cli.main import cli

FLUSHED = "POST /flush_cache"

# A fault in the copy to the device of replica 1, which no checksum of the store can see.
SPOIL = """
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.runtime_context import get_parallel

    def spoil(runner, *args, forward=ModelRunner.forward, **kwargs):
        pool = runner.token_to_kv_pool
        if pool.layer_transfer_counter.consumer_index >= 0 and get_parallel().dp_rank == 1:
            pool.get_key_buffer(1).zero_()
        return forward(runner, *args, **kwargs)

    patch(ModelRunner, "forward", spoil)
"""


@pytest.fixture(autouse=True)
def admin_key_of_the_shared_servers(request, monkeypatch):
    if "new_server" not in request.fixturenames:
        monkeypatch.setenv("SGLANG_ADMIN_API_KEY", ADMIN_KEY)


def verify(url, *arguments, status=0, **env):
    arguments = ["verify", "--url", url, *arguments]
    result = CliRunner().invoke(cli, arguments, env=env, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


@on("tp1", "tp2", "dp2", "old_tp1")
def test_proves_a_hit_on_every_replica(server):
    result = verify(server.url, "--yes", "--json")

    assert (result["ok"], result["error"], result["tp_size"]) == (True, None, server.tp)
    assert [replica["dp_rank"] for replica in result["replicas"]] == list(range(server.dp))
    for replica in result["replicas"]:
        assert (replica["hit_external_tokens"], replica["same_output"]) == (1024, True)
        assert replica["recheck"] == "same"
        loads = server.log.wait("CacheLoad", request_id=replica["request_id"], count=server.tp)
        assert {(load["dp_rank"], load["tokens"]) for load in loads} == {(replica["dp_rank"], 1024)}


def test_sends_nothing_without_consent(tp1):
    assert "Add --yes" in verify(tp1.url, status=2)
    assert "POST /generate" not in tp1.log.text
    assert FLUSHED not in tp1.log.text


def test_asks_on_a_terminal(tp1):
    def answer(text):
        ours, theirs = pty.openpty()
        os.write(ours, text)
        command = [sys.executable, "-m", "ucm", "verify", "--url", f"{tp1.url}/v1/"]
        try:
            return subprocess.run(
                command, stdin=theirs, capture_output=True, text=True, timeout=120
            )
        finally:
            os.close(ours)
            os.close(theirs)

    declined = answer(b"\n")
    assert (declined.returncode, FLUSHED in tp1.log.text) == (1, False)
    assert "Flush the device cache" in declined.stderr
    agreed = answer(b"y\n")
    assert (agreed.returncode, FLUSHED in tp1.log.text) == (0, True)
    assert "Verified" in agreed.stdout


def test_prompt_lengths_that_cannot_work_are_explained(tp1):
    assert "has room for" in verify(tp1.url, "--yes", "--tokens", "100000", status=2)
    assert "raise --tokens" in verify(tp1.url, "--yes", "--tokens", "5", status=1)


@pytest.mark.long
def test_keys_a_short_context_and_incremental_streaming(new_server):
    flags = ["--api-key", "user-key", "--admin-api-key", "admin-key"]
    flags += ["--context-length", "300", "--incremental-streaming-output"]
    url = new_server(flags=flags).url

    assert "--api-key" in verify(url, "--yes", status=1)
    assert "--admin-api-key" in verify(url, "--yes", "--api-key", "user-key", status=1)
    output = verify(url, "--yes", "--api-key", "user-key", SGLANG_ADMIN_API_KEY="admin-key")
    assert "Verified" in output
    assert "-key" not in output


@pytest.mark.long
def test_a_server_without_ucm_is_not_flushed(new_server):
    server = new_server(switch="off")
    assert "ENABLE_UCM_PATCH=1" in verify(server.url, "--yes", status=1)
    assert FLUSHED not in server.log.text


def test_a_server_that_stores_nothing_fails(tp1, tmp_path):
    (tmp_path / f"ucm-{os.getuid()}").symlink_to(tmp_path)
    tp1.reopen(UCM_HOST_PATH=tmp_path, UCM_ON_ERROR="bypass")
    tp1.log.wait_text("UCM_ON_ERROR=bypass")
    assert "Nothing was restored" in verify(tp1.url, "--yes", status=1)


@pytest.mark.parametrize(("rate", "said"), [(0, "output differs"), ("auto", "[CacheRecheck]")])
def test_wrong_kv_on_one_replica_fails(dp2, folders, rate, said):
    dp2.reopen(folders=folders, UCM_RECHECK_RATE=rate)
    dp2.inject(SPOIL)
    dp2.log.expect_errors("equal=False")
    result = verify(dp2.url, "--yes", "--json", "--tokens", "200", status=1)

    assert [replica["ok"] for replica in result["replicas"]] == [True, False]
    assert said in result["replicas"][1]["problem"]
    assert not result["ok"]


def test_a_server_that_is_never_idle_is_explained(tp1):
    body = {
        "input_ids": models.prompt(8),
        "sampling_params": {"max_new_tokens": 4000, "ignore_eos": True},
        "stream": True,
    }
    with tp1.stream("/generate", body):
        output = verify(tp1.url, "--yes", "--tokens", "20", "--timeout", "3", status=1)
        tp1.post("/abort_request", {"abort_all": True})
    assert "never idle" in output
