"""Reads a file of prompts: OpenAI's request bodies, bare or wrapped as in its batch files."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import Any

from ucm.analysis.inputs import BadJson, InputError, Position, read_items

EXAMPLE = (
    'Each line is an object such as {"prompt": "..."} or {"messages": [...]}, '
    "or has one as its 'body'."
)
_PROMPT_FIELDS = ("messages", "prompt", "input")
_ROUTES = ("/chat/completions", "/completions", "/responses")
# Lines may be taken from a log of real requests. These fields would cost time or prevent storing.
_IGNORED_FIELDS = (
    *("n", "best_of", "stream", "stream_options", "background", "echo", "rid", "request_id"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens"),
    *("logprobs", "top_logprobs", "prompt_logprobs", *_PROMPT_FIELDS),
)


def read_prompts(name: str, chunks: Iterable[bytes]) -> Iterator[tuple[Position, dict[str, Any]]]:
    """One request for each prompt. A line whose `prompt` is a list of prompts gives several."""
    try:
        for position, item in read_items(chunks, may_be_cut=False):
            try:
                requests = _requests(item)
            except ValueError as error:
                raise InputError(f"{name}, {position}: {error}. {EXAMPLE}") from None
            yield from ((position, request) for request in requests)
    except BadJson as error:
        raise InputError(f"{name}, {error}. {EXAMPLE}") from None


def _requests(item: Any) -> list[dict[str, Any]]:
    try:
        json.dumps(item, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ValueError("it is not UTF-8, or holds half a character; save it as UTF-8") from None
    body = item if isinstance(item, dict) else {}
    if isinstance(body.get("body"), dict):
        if not str(route := body.get("url") or _ROUTES[0]).rstrip("/ ").endswith(_ROUTES):
            raise ValueError(f"it is for {str(route)[:40]!r}, and not for a chat or a completion")
        body = body["body"]
    given = [name for name in _PROMPT_FIELDS if body.get(name) not in (None, [])]
    if len(given) > 1:
        raise ValueError(f"it has both {given[0]!r} and {given[1]!r}")
    rest = {k: value for k, value in body.items() if k not in _IGNORED_FIELDS and value is not None}
    match [(name, body[name]) for name in given]:
        case [("prompt", [str() | list(), *_] as prompts)]:
            return [rest | {"prompt": prompt} for prompt in prompts]
        case [(name, list() as prompt)] | [("prompt" | "input" as name, str() as prompt)]:
            return [rest | {name: prompt}]
    raise ValueError("it has no list of 'messages', no 'prompt' and no 'input'")
