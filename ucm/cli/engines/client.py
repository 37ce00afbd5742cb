"""The calls to an engine's HTTP server that `ucm demo`, `verify` and `warm` make."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from http import HTTPStatus
from typing import Any

import urllib3
from urllib3 import BaseHTTPResponse, exceptions

from ucm.cli.common import BadUsage, Failure
from ucm.config.settings import RECEIPT, RECHECK_ID

_MAX_QUOTED_CHARS = 300
# OpenAI's routes, by the field that holds the prompt.
_ROUTES = {
    "messages": "/v1/chat/completions",
    "prompt": "/v1/completions",
    "input": "/v1/responses",
}


class Refused(Failure):
    """The server answered, with an error."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Answer:
    request_id: str
    text: str
    output_ids: list[int]
    logprobs: list[float]
    prompt_tokens: int
    device_tokens: int
    external_tokens: int
    first_token_ms: float


@dataclass(frozen=True)
class ServerInfo:
    model: str
    tp_size: int | None
    replicas: int
    max_prompt_tokens: int | None


class Connection:
    """HTTP to one server. It uses no proxy and follows no redirect, so keys reach `url` alone."""

    def __init__(
        self, url: str, timeout_s: float, api_key: str | None = None, admin_key: str | None = None
    ) -> None:
        try:
            parts = urllib3.util.parse_url(url.strip() if "://" in url else f"http://{url.strip()}")
        except ValueError:
            parts = urllib3.util.Url()
        if parts.auth is not None:
            raise BadUsage("--url takes no user or password. Give a key with --api-key.")
        if parts.scheme not in ("http", "https") or not parts.host or " " in url.strip():
            raise BadUsage("--url: expected an address like http://127.0.0.1:30000.")
        if not all(key.isascii() and key.isprintable() for key in (api_key, admin_key) if key):
            raise BadUsage("A key holds a line break or another character that HTTP cannot carry.")
        # People paste the address that they give to OpenAI clients, which ends in /v1.
        prefix = (parts.path or "").rstrip("/").removesuffix("/v1")
        self.url = f"{parts.scheme}://{parts.netloc}{prefix}"
        self.timeout_s = timeout_s
        self._api_key, self._admin_key = api_key, admin_key

    @contextmanager
    def request(
        self,
        method: str,
        path: str,
        body: object = None,
        admin: bool = False,
        headers: dict[str, str] | None = None,
    ) -> Iterator[BaseHTTPResponse]:
        """Yields a response with status 200. Any error, also while reading it, is a Failure."""
        key = self._admin_key if admin and self._admin_key else self._api_key
        headers = (headers or {}) | ({"Authorization": f"Bearer {key}"} if key else {})
        where = self.url + path.partition("?")[0]
        try:
            with urllib3.PoolManager(timeout=self.timeout_s, retries=False) as pool:
                response = pool.request(
                    method, self.url + path, json=body, headers=headers, preload_content=False
                )
                with response:
                    if response.status != HTTPStatus.OK:
                        raise Refused(_refusal(where, response, admin), response.status)
                    yield response
        except exceptions.ReadTimeoutError as error:
            raise Failure(f"{where} did not answer in {self.timeout_s:g} s.") from error
        except (OSError, exceptions.HTTPError) as error:
            cause = error.__cause__ or error
            raise Failure(f"Cannot reach {where}: {cause}. Is the server running?") from error
        except (ValueError, LookupError, TypeError) as error:
            raise Failure(
                f"{where} does not answer as an SGLang or vLLM server does. "
                "Give the address of one server, not of a router or gateway."
            ) from error


def _refusal(where: str, response: BaseHTTPResponse, admin: bool) -> str:
    if response.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        option = "--admin-api-key (or --api-key, if it has no admin key)" if admin else "--api-key"
        return f"{where} needs a valid key (HTTP {response.status}). Give the server's {option}."
    said = response.read(_MAX_QUOTED_CHARS).decode(errors="replace").strip()
    return f"{where} answered HTTP {response.status}: {said!r}"


class Client(ABC):
    """What differs between the engines' routes. Every method raises Failure if the server does."""

    wishes_field: str  # where a request carries its wishes for ucm
    id_field: str

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    @cached_property
    def model(self) -> str:
        """The name that requests give."""
        with self.connection.request("GET", "/v1/models") as response:
            return response.json()["data"][0]["id"]

    def prefill(self, request: dict[str, Any]) -> tuple[int, dict[str, Any] | None]:
        """Sends a request of OpenAI's for one token. Returns the prompt's length and its receipt.

        ucm/cache/receipts.py says what a receipt holds.
        """
        route = next(_ROUTES[field] for field in _ROUTES if field in request)
        name = f"{RECEIPT}-{uuid.uuid4().hex}"
        if "input" in request:  # SGLang 0.5.23 takes two tokens off this limit.
            request = request | {"request_id": name, "max_output_tokens": 3}
        else:
            request = request | {self.id_field: name, "max_tokens": 1}
        with self.connection.request("POST", route, {"model": self.model} | request) as response:
            answer = response.json()
            tokens = answer["usage"]["input_tokens" if "input" in request else "prompt_tokens"]
            receipt = json.loads(response.headers.get(RECEIPT, "null"))
            return int(tokens), receipt or (answer.get("kv_transfer_params") or {}).get(RECEIPT)

    @abstractmethod
    def has_ucm(self) -> bool: ...

    @abstractmethod
    def server_info(self) -> ServerInfo: ...

    @abstractmethod
    def require_verifiable(self) -> None:
        """Raises Failure if a flush and a second request cannot show a hit on this server."""

    @abstractmethod
    def flush(self) -> None:
        """Empties the device cache. It waits half the timeout for a moment with no request."""

    @abstractmethod
    def generate(
        self,
        prompt: str | list[int],
        new_tokens: int,
        *,
        dp_rank: int | None = None,
        logprobs: bool = False,
        recheck: bool = False,
    ) -> Answer:
        """Exactly `new_tokens` greedy tokens."""

    def _never_idle(self) -> Failure:
        return Failure(
            f"The server was never idle in {self.connection.timeout_s / 2:g} s, so it did not "
            "flush its device cache. Take it out of the load balancer, or raise --timeout."
        )


def new_request_id(recheck: bool) -> str:
    return f"{RECHECK_ID if recheck else 'ucm-'}{uuid.uuid4().hex[:12]}"


def read_stream(response: BaseHTTPResponse, started_s: float) -> tuple[list[dict[str, Any]], float]:
    """The chunks of a streamed answer, and the milliseconds from `started_s` to the first."""
    chunks, times_s = [], []
    for line in response:
        if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
            times_s.append(time.perf_counter())
            chunk = json.loads(data)
            reason = chunk.get("meta_info", {}).get("finish_reason") or {}
            if "error" in chunk or reason.get("type") == "abort":
                said = str(chunk.get("error", reason))[:_MAX_QUOTED_CHARS]
                raise Refused(f"The server refused a request: {said}", HTTPStatus.BAD_REQUEST)
            chunks.append(chunk)
    return chunks, 1000 * (times_s[0] - started_s)
