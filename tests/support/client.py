"""Requests to a running SGLang server."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import requests

from tests.support.logs import wait_until


@dataclass(frozen=True)
class Reply:
    rid: str
    output_ids: list
    logprobs: list
    meta: dict  # SGLang's meta_info

    @property
    def cached_tokens(self):
        return self.meta["cached_tokens"]

    @property
    def details(self):
        """SGLang's `cached_tokens_details`."""
        return self.meta.get("cached_tokens_details") or {}

    @property
    def device_tokens(self):
        return self.details.get("device") or 0

    @property
    def external_tokens(self):
        """SGLang 1.0 counts a linker's hit as `storage`, 0.5.23 as `host`."""
        return (self.details.get("storage") or 0) + (self.details.get("host") or 0)


class Client:
    def __init__(self, url):
        self.url = url
        self.headers = {}  # Sent with every request: the place for an API key.

    def request(self, method, path, body=None, timeout_s=120):
        """The `requests.Response`, whatever its status."""
        with requests.Session() as session:
            session.trust_env = False  # No proxy.
            return session.request(
                method, self.url + path, json=body, headers=self.headers, timeout=timeout_s
            )

    @contextmanager
    def stream(self, path, body):
        """Keeps a streaming request open, from its first line on; yields its other lines."""
        with requests.Session() as session:
            session.trust_env = False
            options = {"json": body, "headers": self.headers, "stream": True, "timeout": 120}
            with session.post(self.url + path, **options) as response:
                lines = response.iter_lines()
                next(lines)
                yield lines

    def get(self, path):
        return self.request("GET", path)

    def post(self, path, body=None, timeout_s=120):
        return self.request("POST", path, body, timeout_s)

    def generate(self, ids, new_tokens=8, *, rid=None, dp_rank=None, timeout_s=120, **fields):
        """Exactly `new_tokens` greedy tokens after `ids` (or text); asserts HTTP 200.

        `fields` join the request: `cache_salt`, `lora_path`, `image_data` and so on.
        """
        rid = rid or f"r{uuid.uuid4().hex[:16]}"
        body = {
            "text" if isinstance(ids, str) else "input_ids": ids,
            "rid": rid,
            "sampling_params": {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True},
            "return_logprob": True,
            "routed_dp_rank": dp_rank,
            **fields,
        }
        response = self.post("/generate", body, timeout_s)
        assert response.status_code == 200, f"{response.status_code}: {response.text}"
        answer = response.json()
        meta = answer["meta_info"]
        logprobs = [entry[0] for entry in meta.get("output_token_logprobs", [])]
        return Reply(rid, answer["output_ids"], logprobs, meta)

    def generate_many(self, prompts, new_tokens=8, **options):
        """`generate` for all `prompts` at once."""
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda ids: self.generate(ids, new_tokens, **options), prompts))

    def flush(self, timeout_s=60):
        """Empty the device cache of every replica, once they are idle."""
        path = f"/flush_cache?timeout={timeout_s}"
        wait_until(lambda: self.post(path).status_code == 200, "an idle server", timeout_s)
