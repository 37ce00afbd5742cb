"""`ucm warm`'s files and requests. tests/e2e/test_warm.py runs it against real servers."""

import gzip
import json
import os
import threading
import tracemalloc
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.server import free_port
from ucm.cli import warm
from ucm.config.settings import RECEIPT

CHAT = {"messages": [{"role": "user", "content": "Caf\u00e9"}], "tools": [{"type": "function"}]}
LINES = [CHAT | {"prompt": None, "stream": True}, {"prompt": "a", "messages": []}, {"prompt": ""}]


class Engine(BaseHTTPRequestHandler):
    """Records what it is sent, and refuses an empty prompt. It stands behind a gateway."""

    def do_GET(self):
        models = {"data": [{"id": "m", "owned_by": self.server.engine}]}
        self.answer(200 if self.path == "/v1/models" else 404, models)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert body.pop("rid", None) or body.pop("request_id")
        self.server.received.append((self.path, body))
        answer = {
            "usage": {"prompt_tokens": 5},
            "kv_transfer_params": {RECEIPT: self.server.receipt},
        }
        self.answer(400 if body.get("prompt") == "" else 200, answer)

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), Engine) as server:
        server.received, server.engine = [], "vllm"
        server.receipt = {"store": True, "stored_tokens": 4, "is_whole": True, "kept_s": 86400}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("engine", "field", "content"),
    [
        ("sglang", "custom_params", "\r\n".join(map(json.dumps, LINES))),
        ("vllm", "kv_transfer_params", json.dumps(LINES, indent=2)),
    ],
    ids=["lines to sglang", "a list to vllm"],
)
def test_each_prompt_goes_to_its_route_with_the_wish(
    host, tmp_path, server, engine, field, content
):
    (tmp_path / "prompts").write_text(content)
    server.engine = engine
    flags = [f"--url=127.0.0.1:{server.server_port}", "--keep=24h", "--salt=s", "--parallel=1"]
    result = host.json("warm", *flags, str(tmp_path / "prompts"), status=1)
    assert (result["prompts"], result["prompt_tokens"]) == (2, 10)
    assert [failure["line"] for failure in result["failed"]] == [3]
    added = {"model": "m", "max_tokens": 1, "cache_salt": "s", field: {"ucm": {"keep_s": 86400}}}
    assert server.received[:2] == [
        ("/v1/chat/completions", CHAT | added),
        ("/v1/completions", {"prompt": "a"} | added),
    ]


@pytest.mark.parametrize(
    "own", [{"ucm": {"store": False}}, {"lmcache.skip_save": True}, {"ucm": False}, "no"]
)
def test_whatever_a_server_takes_for_an_opt_out_holds(host, server, own):
    line = json.dumps({"prompt": "a", "kv_transfer_params": own})
    host.run("warm", f"--url=127.0.0.1:{server.server_port}", "--keep=1h", "-", stdin=line)
    assert server.received[0][1]["kv_transfer_params"] == {"ucm": {"store": False}}


@pytest.mark.parametrize(
    ("receipt", "flags", "status", "sent", "said"),
    [
        ({}, [], 0, 1, "holds 1 prompt with 5 tokens."),
        ({}, ["--keep=1h"], 0, 1, "keeps 1 prompt"),
        ({"kept_s": 60}, ["--keep=1h"], 1, 4, "Line 1: It is stored, but not kept"),
        ({"is_whole": False}, [], 1, 4, "Line 1: Only 4 of its 5 tokens are stored"),
        ({"is_whole": False, "store": False}, [], 1, 1, "Line 1: It opts out"),
        (None, [], 1, 1, "no receipt"),
        (None, ["--no-confirm"], 0, 1, "was sent 1 prompt"),
    ],
)
def test_only_a_receipt_counts_as_stored(
    host, server, monkeypatch, receipt, flags, status, sent, said
):
    monkeypatch.setattr(warm, "PAUSES_S", [0] * len(warm.PAUSES_S))
    server.receipt = None if receipt is None else server.receipt | receipt
    url = f"--url=127.0.0.1:{server.server_port}"
    assert said in host.run("warm", url, *flags, "-", stdin='{"prompt": "a"}', status=status).output
    assert len(server.received) == sent


def test_a_server_that_is_down_does_not_keep_the_others_cold(host, server):
    down, up = (f"http://127.0.0.1:{port}" for port in (free_port(), server.server_port))
    urls = [f"--url={url}" for url in (down, up, f"{up}/v1")]
    result = host.json("warm", *urls, "-", stdin='{"prompt": "a"}', status=1)
    assert [(each["url"], each["prompts"]) for each in result["servers"]] == [(down, 0), (up, 1)]
    assert [(each["url"], each["line"]) for each in result["failed"]] == [(down, None)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n \n", "holds no prompt"),
        (b'{"prompt": "a"}\n\n{"prompt": "b",}', "line 3: not valid JSON"),
        (b'{"text": "a"}', "line 1: it has no list of 'messages'"),
        (b'["a"]', "line 1: it has no list of 'messages'"),
        (b'{"prompt": "a", "messages": [{}]}', "line 1: it has both"),
        (
            b'{"url": "/v1/embeddings", "body": {"input": "a"}}',
            "line 1: it is for '/v1/embeddings'",
        ),
        (b'{"custom_id": "a", "response": {"body": {}}}', "line 1: it has no list of 'messages'"),
        (b'{"prompt": "caf\xe9"}', "line 1: it is not UTF-8"),
        (
            rb'[{"prompt": "a"}, {"prompt": "cut \ud83d"}]',
            "request 2: it is not UTF-8, or holds half",
        ),
    ],
)
def test_a_bad_file_is_refused_before_the_server_is_asked(host, tmp_path, content, cause):
    (tmp_path / "prompts").write_bytes(content)
    url = f"127.0.0.1:{free_port()}"
    assert cause in host.run("warm", "--url", url, str(tmp_path / "prompts"), status=2).stderr


@pytest.mark.parametrize("is_pipe", [False, True])
def test_memory_does_not_grow_with_the_file(host, tmp_path, server, is_pipe):
    class Forgetful(list):
        def append(self, request):
            super().append(len(request[1]["prompt"]))

    server.engine, server.received, path = "vllm", Forgetful(), tmp_path / "prompts"
    content = gzip.compress(json.dumps({"prompt": "word " * 80_000}).encode() + b"\n") * 120
    if is_pipe:
        os.mkfifo(path)
        threading.Thread(target=path.write_bytes, args=[content], daemon=True).start()
    else:
        path.write_bytes(content)
    host.run("warm", "--help")  # Imports are not counted.
    tracemalloc.start()
    try:
        result = host.json(
            "warm", f"--url=127.0.0.1:{server.server_port}", "--parallel=1", str(path)
        )
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert result["prompts"] == 120 and server.received == [400_000] * 120
    assert peak_bytes < 16 << 20


def test_a_lack_of_memory_is_not_blamed_on_the_file(host, tmp_path, monkeypatch):
    monkeypatch.setattr(gzip.GzipFile, "read1", lambda *_: bytes(1 << 62))
    (tmp_path / "prompts").write_bytes(gzip.compress(b"{}"))
    said = host.run("warm", "--url=127.0.0.1:1", str(tmp_path / "prompts"), status=1).stderr
    assert "not enough memory" in said
