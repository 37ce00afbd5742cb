"""As much of Hugging Face's hub as a download of one repository needs, on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

REPOSITORY = "team/adapter"

# A forked server has imported the hub's client already, so variables alone would not redirect it.
PLUGIN = """
import importlib, os, sys

def register():
    import huggingface_hub

    os.environ.update({variables!r})
    importlib.reload(huggingface_hub.constants)
    huggingface_hub.hf_api.api.endpoint = os.environ["HF_ENDPOINT"]
    if vllm := sys.modules.get("vllm.transformers_utils.repo_utils"):
        vllm._hf_api = None
    assert huggingface_hub.HfApi().endpoint == os.environ["HF_ENDPOINT"]
"""


class Hub(ThreadingHTTPServer):
    """Give `plugin` to a server, which then downloads into `cache`."""

    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.head, self._cache = {}, None, Path(cache, "hub")
        variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(cache),
            "HF_HUB_CACHE": str(self._cache),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "NO_PROXY": "127.0.0.1",
        }
        self.plugin = PLUGIN.format(variables=variables)
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def publish(self, folder):
        commit = _sha(str(len(self.commits)).encode())
        self.commits[commit] = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
        self.head = commit

    def fill_cache(self):
        """As on a host that has served the newest commit before."""
        repository = self._cache / f"models--{REPOSITORY.replace('/', '--')}"
        files = {f"snapshots/{self.head}/{n}": data for n, data in self.commits[self.head].items()}
        for name, data in (files | {"refs/main": self.head.encode()}).items():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            (repository / name).write_bytes(data)


def _sha(data):
    return hashlib.sha1(data).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path.removeprefix("/api/models")
        kind, revision, name = [*path.removeprefix(f"/{REPOSITORY}").split("/"), "", "", ""][1:4]
        commit = revision if revision in self.server.commits else self.server.head
        files = self.server.commits[commit]
        if kind in ("", "revision"):
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": REPOSITORY, "sha": commit, "siblings": siblings}).encode()
        elif kind == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": _sha(data)}
                for name, data in files.items()
            ]
            body = json.dumps(tree).encode()
        else:
            body = files.get(name) if kind == "resolve" else None
        self.send_response(404 if body is None else 200)
        if body is None:
            body = b""
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", f'"{_sha(body)}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
