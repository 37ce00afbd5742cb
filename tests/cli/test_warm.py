"""`ucm warm`'s files and requests. tests/e2e/test_tenants.py runs it against a real server."""

import gzip
import json
import os
import threading
import tracemalloc
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.server import free_port

CHAT = {"messages": [{"role": "user", "content": "Caf\u00e9"}], "tools": [{"type": "function"}]}
LINES = [CHAT | {"prompt": None, "stream": True}, {"prompt": "a", "messages": []}, {"prompt": ""}]


class Engine(BaseHTTPRequestHandler):
    """Records what it is sent, and refuses an empty prompt. It stands behind a gateway."""

    def do_GET(self):
        models = {"data": [{"id": "m", "owned_by": self.server.engine}]}
        self.answer(200 if self.path == "/v1/models" else 404, models)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.received.append((self.path, body))
        self.answer(400 if body.get("prompt") == "" else 200, {"usage": {"prompt_tokens": 5}})

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), Engine) as server:
        server.received = []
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
    ("content", "cause"),
    [
        (b"\n \n", "holds no prompt"),
        (b'{"prompt": "a"}\n\n{"prompt": "b",}', "line 3: not valid JSON"),
        (b'{"text": "a"}', "line 1: it has no list of 'messages'"),
        (b'["a"]', "line 1: it has no list of 'messages'"),
        (b'{"prompt": "a", "messages": [{}]}', "line 1: it has both"),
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
