"""The `ucm` commands find out by themselves that a server is vLLM."""

import json

import pytest
from click.testing import CliRunner

from tests.support.shared_servers import on
from ucm.cli.main import cli


def ucm(*arguments, status=0):
    result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


@on("vllm_tp1", long=["vllm_tp2"])
def test_verify_proves_a_hit_that_report_finds_by_the_id_of_the_reply(server):
    result = ucm("verify", "--url", server.url, "--yes", "--json")

    (replica,) = result["replicas"]
    assert (result["ok"], result["tp_size"]) == (True, server.tp)
    assert (replica["hit_external_tokens"], replica["same_output"]) == (1024, True)
    server.log.wait("CacheLoad", request_id=f"{replica['request_id']}-0", count=server.tp)
    history = ucm("report", server.log.path, "--request", replica["request_id"])
    assert "Loaded 1024 tokens" in history


def test_verify_sees_wrong_kv(vllm_tp1, folders):
    vllm_tp1.reopen(folders=folders)  # The recheck marks the namespace.
    vllm_tp1.log.expect_errors("equal=False")
    vllm_tp1.inject_in_workers("""
        def spoil(*args, report=connector.get_transfer_results):
            results = report(*args)
            for tensor in connector.kept_tensors.values() if results.finished_recving else ():
                tensor.zero_()
            return results

        patch(connector, "get_transfer_results", spoil)
    """)
    assert "differs" in ucm("verify", "--url", vllm_tp1.url, "--yes", "--tokens", 200, status=1)


@pytest.mark.long
@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"switch": "off"}, "ENABLE_UCM_PATCH=1"),
        ({"env": {"VLLM_SERVER_DEV_MODE": None}}, "VLLM_SERVER_DEV_MODE=1"),
    ],
)
def test_verify_names_what_a_server_lacks(new_vllm, options, advice):
    assert advice in ucm("verify", "--url", new_vllm(**options).url, "--yes", status=1)
