"""Opting out, keeping, shares, expiry and deletion, through a real server's OpenAI routes."""

import json
import secrets

import pytest
from click.testing import CliRunner

from tests.support import faults
from tests.support.hits import metric, pinned_pages
from tests.support.logs import wait_until
from tests.support.server import Folders
from tests.support.shared_servers import ADMIN_KEY, on
from tests.support.stores import options_of
from ucm.cli.main import cli
from ucm.logger.output import configure_from_environment
from ucm.store import admin
from ucm.store.labels import tenant_of

OPT_OUT = {"store": False}


def text(tokens=200):
    """The test models have a token for each byte."""
    return secrets.token_hex(tokens // 2)


def ask(server, prompt, wishes=None, salt=None, chat=False, new_tokens=1):
    """Returns the request's [CacheMatch] line."""
    rid = f"r{secrets.token_hex(8)}"
    body = {"model": "m", "rid": rid, "max_tokens": new_tokens, "temperature": 0}
    body |= {"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}
    body |= {"cache_salt": salt, "custom_params": wishes and {"ucm": wishes}, "ignore_eos": True}
    response = server.post("/v1/chat/completions" if chat else "/v1/completions", body)
    assert response.status_code == 200, response.text
    return server.log.wait("CacheMatch", request_id=rid)[0]


def hit_after_flush(server, prompt, **options):
    """It opts out, so that asking changes nothing."""
    server.flush()
    return ask(server, prompt, OPT_OUT, **options)["hit_external_tokens"]


def settled(server):
    server.flush()
    wait_until(lambda: pinned_pages(server) == 0, "write-behind")
    return admin.status(options_of(server.folders))


@pytest.fixture
def ucm():
    def run(server, *arguments, status=0, **variables):
        result = CliRunner().invoke(cli, arguments, env=server.folders.env | variables)
        assert result.exit_code == status, (result.output, result.exception)
        return result.output

    yield run
    configure_from_environment()  # The commands redirect the log.


@on("mamba", "old_tp1", "tp1", long=["sliding_window", "tp2"])
def test_an_opted_out_prompt_is_never_stored(server):
    short, chunked = text(), text(700)
    for prompt, chat in ((short, True), (chunked, False)) * 2:  # the second time on the device
        ask(server, prompt, OPT_OUT, chat=chat, new_tokens=20)
    ask(server, text(), {"store": "no"})
    ask(server, text(), {"stor": False})
    assert settled(server).host.pages == 0
    assert hit_after_flush(server, short, chat=True) == hit_after_flush(server, chunked) == 0
    assert "wish is not understood" in server.log.text


@on("old_tp1", "tp1")
def test_only_the_beginning_that_another_request_shares_is_stored(server):
    shared, secret, public = text(96), text(), text(100)
    ask(server, shared + secret, OPT_OUT)
    assert ask(server, shared + public)["hit_hbm_tokens"] == 96  # this splits the node
    ask(server, shared + secret, OPT_OUT)
    assert hit_after_flush(server, shared + secret) == 96
    assert hit_after_flush(server, shared + public) == 192
    assert settled(server).host.pages == 12


def test_an_opted_out_request_does_not_store_a_lost_head_again(tp1):
    prompt = text()
    ask(tp1, prompt)
    wait_until(lambda: admin.status(options_of(tp1.folders)).disk.pages == 12, "write-behind")
    admin.clear(options_of(tp1.folders))
    assert ask(tp1, prompt + text(), OPT_OUT)["hit_hbm_tokens"] == 192
    assert settled(tp1).host.pages == 0


@on("tp2", long=["old_tp1"])
def test_a_cleared_tenant_is_in_no_file_and_another_keeps_its_hits(server, ucm):
    folders, salt, hers, his = server.folders, "alice-8f1c0a7e", text(), text()
    names = {ask(server, hers, salt=salt, chat=True)["tenant"]}
    assert settled(server).disk.pages == 12
    samples = {faults.read(path, at + 1000, 64) for path, at, _ in faults.slots(folders.disk)}
    samples -= {bytes(64)}
    names.add(ask(server, his, salt="bob")["tenant"])
    settled(server)
    assert {
        each["tenant"] for each in json.loads(ucm(server, "status", "--json"))["tenants"]
    } == names
    assert f"{tenant_of(salt):012x}" not in server.log.text
    ask(server, hers, salt=salt, chat=True), ask(server, his, salt="bob")  # into the device's cache

    def files_with(wanted):
        files = (path for top in (folders.host, folders.disk) for path in top.rglob("*"))
        contents = {path: path.read_bytes() for path in files if path.is_file()}
        return [path for path, data in contents.items() if any(each in data for each in wanted)]

    assert len(samples) == 12 and len(files_with(list(samples)[:1])) == 2
    assert not files_with([salt.encode()]) and salt not in server.log.text
    said = ucm(server, "clear", "--salt", salt, "--yes")
    assert "12 pages from host and 12 pages from disk" in said
    assert not files_with(samples)
    again = ask(server, hers, OPT_OUT, salt=salt, chat=True)
    assert (again["hit_hbm_tokens"], again["hit_external_tokens"]) == (0, 0)
    assert ask(server, his, salt="bob")["hit_hbm_tokens"] == 192
    assert hit_after_flush(server, his, salt="bob") == 192


def test_an_expired_page_misses_as_expired(tp1, folders, clock):
    tp1.reopen(folders=folders, UCM_TTL="1h")
    prompt = text()
    with clock.followed_by(tp1):
        assert ask(tp1, prompt)["miss"] == "new"
        settled(tp1)
        clock.advance(3601)
        match = ask(tp1, prompt, OPT_OUT)
        assert (match["hit_external_tokens"], match["miss"]) == (0, "expired")
        wait_until(lambda: settled(tp1).disk.pages == 0, "the pages to be erased")


@pytest.fixture
def small():
    with Folders("6MiB", "6MiB") as folders:
        yield folders


def test_a_kept_document_and_a_tenant_within_its_share_survive_a_flood(small, tp1, ucm, tmp_path):
    tp1.reopen(folders=small, UCM_TENANT_SHARE="25%")
    (config,) = tp1.log.wait("CacheConfig")
    tier_tokens = config["disk_size"] // config["page_bytes"] * 16
    warmed, on_device, unkept, within_share = text(), text(100), text(), text()
    file = tmp_path / "documents.jsonl"
    file.write_text(json.dumps({"messages": [{"role": "user", "content": warmed}]}))
    warm = ["warm", "--url", tp1.url, "--api-key", ADMIN_KEY, str(file)]
    assert "1 prompt with 207 tokens" in ucm(tp1, *warm, "--keep", "1h", "--salt", "big")
    ask(tp1, on_device, salt="big")
    assert ask(tp1, on_device, {"keep_s": 3600}, salt="big")["hit_hbm_tokens"] == 96
    ask(tp1, unkept, salt="big")
    ask(tp1, within_share, salt="small")
    for _ in range(5 * tier_tokens // 400 + 1):
        ask(tp1, text(400), salt="big")
    kept_bytes = 18 * config["page_bytes"]
    wait_until(lambda: metric(tp1, "ucm:tier_kept_bytes", tier="disk") == kept_bytes, "a gauge")
    assert hit_after_flush(tp1, unkept, salt="big") < 192
    for is_restarted in (False, True):
        if is_restarted:
            tp1.reopen(folders=small, lose_host_tier=True)
        assert hit_after_flush(tp1, warmed, salt="big", chat=True) == 192
        assert hit_after_flush(tp1, on_device, salt="big") == 96
        assert hit_after_flush(tp1, within_share, salt="small") == 192


def test_warm_names_the_line_that_the_server_refuses_and_goes_on(tp1, ucm, tmp_path):
    prompt, file = text(), tmp_path / "prompts.jsonl"
    lines = [{"messages": [{"role": "nobody"}]}, {"prompt": prompt, "stream": True, "n": 3}]
    file.write_text("\r\n".join(map(json.dumps, lines)), encoding="utf-16")
    said = ucm(tp1, "warm", "--url", f"{tp1.url}/v1", str(file), status=1)
    assert "Line 1: " in said and "1 prompt with 200 tokens" in said
    assert hit_after_flush(tp1, prompt) == 192
