"""`ucm warm` against real servers. It is given none of their folders, as on another machine."""

import json
import secrets

import pytest
from click.testing import CliRunner

from tests.support import models
from tests.support.server import Folders
from tests.support.shared_servers import ADMIN_KEY, on
from ucm.cli import warm as command
from ucm.cli.main import cli
from ucm.logger.output import configure_from_environment

DROP_THE_FIRST_OFFLOADS = """
from ucm.cache.offloads import Offloads

def start(self, runs, label, start=Offloads._start, first=[]):
    first.append(label.asked_at)
    return start(self, runs if label.asked_at != first[0] else (), label)

patch(Offloads, "_start", start)
"""


@pytest.fixture
def warm(tmp_path):
    def run(servers, lines, *flags, status=0):
        (tmp_path / "prompts").write_text("\n".join(map(json.dumps, lines)))
        urls = [f"--url={server.url}" for server in servers]
        flags = [*urls, "--api-key", ADMIN_KEY, "--json", *flags, str(tmp_path / "prompts")]
        result = CliRunner().invoke(cli, ["warm", *flags])
        assert result.exit_code == status, (result.output, result.exception)
        return json.loads(result.stdout)

    yield run
    configure_from_environment()


@pytest.fixture
def small():
    with Folders("6MiB", "6MiB") as folders:
        yield folders


def documents(count, tokens=200):
    return [{"prompt": models.prompt(tokens)} for _ in range(count)]


def hits(server, lines):
    server.flush()
    return [server.generate(line["prompt"], 1).external_tokens for line in lines]


@on("old_tp1", "tp1", "vllm_tp1", long=["tp2", "dp2", "vllm_tp2"])
def test_a_prompt_whose_pages_were_dropped_is_sent_again(server, warm):
    getattr(server, "inject_in_workers", server.inject)(DROP_THE_FIRST_OFFLOADS)
    lines = documents(2)
    result = warm([server], lines, "--keep=1h")
    assert (result["prompts"], result["prompt_tokens"]) == (2, 400)
    assert result["servers"][0]["rounds"] >= 3 and "dropped" in server.log.text
    assert hits(server, lines) == [192, 192]


@on("tp1", "vllm_tp1", long=["old_tp1"])
def test_each_route_of_a_batch_file_is_confirmed(server, warm):
    bodies = {
        "chat/completions": {"messages": [{"role": "user", "content": secrets.token_hex(50)}]},
        "completions": {"prompt": [secrets.token_hex(50), secrets.token_hex(50)]},
        "responses": {"input": secrets.token_hex(50), "max_output_tokens": 500},
    }
    lines = [
        {"custom_id": route, "method": "POST", "url": f"/v1/{route}", "body": body}
        for route, body in bodies.items()
    ]
    result = warm([server], [*lines, {"prompt": secrets.token_hex(50), "store": False}], status=1)
    assert result["prompts"] == 4
    assert [(each["line"], "opts out" in each["error"]) for each in result["failed"]] == [(4, True)]


@on("mamba", "vllm_window", long=["sliding_window", "self_draft", "vllm_mamba"])
def test_a_window_or_a_state_is_confirmed_too(server, warm):
    lines = [*documents(1, 256), *documents(1, 257), *documents(1, 300)]
    assert warm([server], lines, "--keep=1h")["prompts"] == 3
    assert all(hit >= 192 for hit in hits(server, lines))


@on("tp1", long=["vllm_tp1"])
def test_it_fails_for_what_the_tiers_cannot_keep_or_hold(small, server, warm, monkeypatch):
    monkeypatch.setattr(command, "PAUSES_S", (0, 0.2))
    server.reopen(folders=small, UCM_KEEP_SHARE="1%")
    (config,) = server.log.wait("CacheConfig")
    tier_tokens = config["disk_size"] // config["page_bytes"] * 16
    lines = documents(1, 400)
    warm([server], lines, "--no-confirm")
    server.flush()
    assert "not kept" in warm([server], lines, "--keep=1h", status=1)["failed"][0]["error"]
    too_many = documents(2 * tier_tokens // 400 + 1, 400)
    assert (
        "of its 400 tokens are stored" in warm([server], too_many, status=1)["failed"][0]["error"]
    )


def test_every_url_is_warmed(tp1, tp2, warm):
    lines = documents(2)
    assert [each["prompts"] for each in warm([tp1, tp2], lines)["servers"]] == [2, 2]
    assert hits(tp1, lines) == hits(tp2, lines) == [192, 192]


@pytest.mark.long
def test_vllm_drops_nothing_when_one_step_fills_half_its_pool(new_vllm, warm):
    server = new_vllm(flags=["--max-num-batched-tokens", "4096"])
    lines = documents(18, 1000)
    warm([server], lines, "--no-confirm")
    server.flush()
    assert "dropped" not in server.log.text
    assert warm([server], lines)["servers"][0]["rounds"] == 1
