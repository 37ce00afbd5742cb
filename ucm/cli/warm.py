"""`ucm warm`: has a server compute a file of prompts, so that their pages are stored."""

from __future__ import annotations

import itertools
import json
import os
import tempfile
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import Any

import click

from ucm.analysis.inputs import (
    CHUNK_BYTES,
    BadJson,
    InputError,
    Position,
    display_name,
    read_chunks,
    read_items,
)
from ucm.cli import common
from ucm.cli.common import count
from ucm.cli.engines import Client, Connection, Refused, connect
from ucm.config import values

_EXAMPLE = 'Each line is an object such as {"prompt": "..."} or {"messages": [...]}.'
_SHOWN_REFUSALS = 10
# Lines may be taken from a log of real requests. These fields would cost time or prevent storing.
_IGNORED_FIELDS = (
    *("n", "best_of", "stream", "stream_options", "max_completion_tokens", "min_tokens", "echo"),
    *("logprobs", "top_logprobs", "prompt_logprobs", "rid", "request_id"),
)


@click.command("warm")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, allow_dash=True))
@click.option("--url", required=True, help="The server, such as http://127.0.0.1:30000.")
@click.option(
    "--keep",
    metavar="TIME",
    type=values.duration,
    help="Keep the pages for this long, such as 24h, however much else is stored.",
)
@common.salt_option("The cache_salt of the requests that are to hit these pages.")
@click.option("--api-key", envvar="OPENAI_API_KEY", show_envvar=True, help="The server's key.")
@click.option(
    "--parallel",
    type=click.IntRange(1, 256),
    default=4,
    show_default=True,
    help="How many requests to send at once.",
)
@click.option(
    "--timeout",
    type=click.FloatRange(1, 86400),
    default=600,
    show_default=True,
    help="Seconds to wait for each answer.",
)
@common.json_option
def command(
    file: str,
    url: str,
    keep: int | None,
    salt: str | None,
    api_key: str | None,
    parallel: int,
    timeout: float,
    as_json: bool,
) -> None:
    """Store the prompts of FILE before users ask for them.

    FILE is JSON Lines or one JSON list, and may be compressed; - is standard input. Each line has
    chat `messages` or a `prompt`. Other fields that shape the prompt, such as `tools`,
    `chat_template_kwargs` or an adapter's `model`, are passed on.

    The whole file is checked before anything is sent, and the server generates one token for each
    line. If it refuses a line, the rest is still sent and the exit status is 1. Meanwhile, input
    from a pipe waits in TMPDIR.
    """
    connection = Connection(url, timeout, api_key)
    chunks, chunks_again = _twice(file)
    prompts = sum(1 for _ in _read(file, chunks))
    if not prompts:
        raise InputError(f"{display_name(file)} holds no prompt. {_EXAMPLE}")
    client = connect(connection)
    _require_ucm(client)
    defaults = {"model": client.model}
    forced = {"max_tokens": 1, client.wishes_field: {"ucm": {"keep_s": keep} if keep else {}}}
    if salt is not None:
        forced["cache_salt"] = salt

    def send(prompt: dict[str, Any]) -> int | Refused:
        try:
            return client.prompt_tokens(defaults | prompt | forced)
        except Refused as refusal:
            if refusal.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                raise
            return refusal

    sent, tokens, refused = 0, 0, {}
    with common.progress("Storing prompts") as update, ThreadPoolExecutor(parallel) as pool:
        asked = ((at, pool.submit(send, prompt)) for at, prompt in _read(file, chunks_again))
        try:
            waiting = deque(itertools.islice(asked, 4 * parallel))
            while waiting:
                position, future = waiting.popleft()
                if isinstance(answer := future.result(), Refused):
                    refused[position] = answer.message
                else:
                    tokens += answer
                update(sent := sent + 1, prompts)
                waiting.extend(itertools.islice(asked, 1))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
    _show(sent - len(refused), tokens, refused, as_json)
    click.get_current_context().exit(1 if refused else 0)


def _twice(path: str) -> tuple[Iterator[bytes], Iterator[bytes]]:
    """The content, to be checked and then to be sent. A pipe's waits in a file without a name."""
    if path != "-" and os.path.isfile(path):
        return read_chunks(path), read_chunks(path)
    spool = click.get_current_context().with_resource(tempfile.TemporaryFile())  # noqa: SIM115

    def first() -> Iterator[bytes]:
        for chunk in read_chunks(path):
            spool.write(chunk)
            yield chunk
        spool.seek(0)

    return first(), iter(lambda: spool.read(CHUNK_BYTES), b"")


def _require_ucm(client: Client) -> None:
    try:
        is_on = client.has_ucm()
    except common.Failure:
        return  # A gateway passes on only the OpenAI routes.
    if not is_on:
        raise common.Failure(
            f"ucm is not switched on in {client.connection.url}, so nothing would be stored. "
            "Start the server with ENABLE_UCM_PATCH=1."
        )


def _read(path: str, chunks: Iterator[bytes]) -> Iterator[tuple[Position, dict[str, Any]]]:
    name = display_name(path)
    try:
        for position, item in read_items(chunks, may_be_cut=False):
            try:
                yield position, _request(item)
            except ValueError as error:
                raise InputError(f"{name}, {position}: {error}. {_EXAMPLE}") from None
    except BadJson as error:
        raise InputError(f"{name}, {error}. {_EXAMPLE}") from None


def _request(request: Any) -> dict[str, Any]:
    try:
        json.dumps(request, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ValueError("it is not UTF-8, or holds half a character; save it as UTF-8") from None
    match request:
        case {"messages": [_, *_], "prompt": str() | list()}:
            raise ValueError("it has both 'messages' and a 'prompt'")
        case {"messages": [_, *_]}:
            ignored = (*_IGNORED_FIELDS, "prompt")
        case {"prompt": str() | [_, *_]}:
            ignored = (*_IGNORED_FIELDS, "messages")
        case _:
            raise ValueError("it has no list of 'messages' and no 'prompt'")
    return {k: value for k, value in request.items() if k not in ignored and value is not None}


def _show(prompts: int, tokens: int, refused: dict[Position, str], as_json: bool) -> None:
    if as_json:
        failed = [{"line": position.number, "error": error} for position, error in refused.items()]
        common.print_json({"prompts": prompts, "prompt_tokens": tokens, "failed": failed})
        return
    for position, error in list(refused.items())[:_SHOWN_REFUSALS]:
        click.echo(f"{str(position).capitalize()}: {error}", err=True)
    click.echo(f"Sent {count(prompts, 'prompt')} with {count(tokens, 'token')} to be stored.")
    if refused:
        click.echo(f"The server refused {count(len(refused), 'prompt')}.")
