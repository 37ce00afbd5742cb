"""`ucm warm`: has servers compute a file of prompts, and confirms that their pages are stored.

Each round sends the whole file, and each answer has a receipt for what was stored before it. Only a
round in which nothing was missing proves anything, since storing one prompt may evict another.
"""

from __future__ import annotations

import itertools
import os
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, NamedTuple

import click

from ucm.analysis.inputs import InputError, Position, display_name, read_chunks
from ucm.analysis.prompts import EXAMPLE, read_prompts
from ucm.cache.tickets import read_wishes
from ucm.cli import common
from ucm.cli.common import Failure, count
from ucm.cli.engines import Client, Connection, Refused, connect
from ucm.config import values
from ucm.store.labels import MAX_KEEP_S

PAUSES_S = (0, 0.2, 1, 4)  # before each round, so that the copies of the last one can end
_SHOWN_FAILURES = 10
_NOT_KEPT = "It is stored, but not kept. Kept pages may fill only UCM_KEEP_SHARE of a tier."
_NO_RECEIPT = (
    "The server gave no receipt, so nothing can be confirmed. Give the address of one server that "
    "runs ucm 0.3 or newer, or add --no-confirm."
)

Prompts = Callable[[], Iterator[tuple[Position, dict[str, Any]]]]


class Outcome(NamedTuple):
    """Of one prompt in one round. Without an `error` it is stored."""

    tokens: int
    error: str = ""
    is_final: bool = False  # whether another try would end alike


@dataclass
class Warming:
    """The work on one server. `prompts`, `tokens` and `failed` are those of its latest round."""

    connection: Connection
    keep_s: int | None
    salt: str | None
    confirms: bool
    started_s: float = field(default_factory=time.monotonic)
    rounds: int = 0
    prompts: int = 0
    tokens: int = 0
    failed: list[tuple[Position | None, str]] = field(default_factory=list)

    def run(
        self, read: Prompts, parallel: int, on_answer: Callable[[], None], stop: threading.Event
    ) -> None:
        try:
            client = connect(self.connection)
            _require_ucm(client)
            for pause_s in PAUSES_S:
                if stop.wait(pause_s) or self._is_settled(client, read, parallel, on_answer, stop):
                    return
        except Failure as failure:
            self.prompts, self.tokens, self.failed = 0, 0, [(None, failure.message)]

    def _is_settled(
        self,
        client: Client,
        read: Prompts,
        parallel: int,
        on_answer: Callable[[], None],
        stop: threading.Event,
    ) -> bool:
        """Runs one round. False if another might store more."""
        self.rounds, self.prompts, self.tokens, self.failed = self.rounds + 1, 0, 0, []
        is_settled, pool = True, ThreadPoolExecutor(parallel)
        asked = ((at, pool.submit(self._send, client, prompt)) for at, prompt in read())
        try:
            waiting = deque(itertools.islice(asked, 2 * parallel))
            while waiting and not stop.is_set():
                position, future = waiting.popleft()
                if (outcome := future.result()).error:
                    self.failed.append((position, outcome.error))
                    is_settled &= outcome.is_final or not self.confirms
                else:
                    self.prompts, self.tokens = self.prompts + 1, self.tokens + outcome.tokens
                on_answer()
                waiting.extend(itertools.islice(asked, 1))
        finally:
            pool.shutdown(cancel_futures=True)
        return is_settled

    def _send(self, client: Client, prompt: dict[str, Any]) -> Outcome:
        own = prompt.get(client.wishes_field) or {}
        if read_wishes(own if isinstance(own, dict) else {"ucm": own}, None).store:
            wishes = own.get("ucm") or {}
            wishes = wishes | {"keep_s": self.keep_s} if self.keep_s else wishes
        else:
            wishes = {"store": False}
        salt = {"cache_salt": self.salt} if self.salt else {}
        try:
            tokens, receipt = client.prefill(prompt | salt | {client.wishes_field: {"ucm": wishes}})
        except Refused as refusal:
            if refusal.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                raise
            is_busy = refusal.status == HTTPStatus.TOO_MANY_REQUESTS or refusal.status >= 500
            return Outcome(0, refusal.message, is_final=not is_busy)
        if not self.confirms:
            return Outcome(tokens)
        if receipt is None:
            raise Failure(_NO_RECEIPT)
        return self._judge(tokens, receipt)

    def _judge(self, tokens: int, receipt: dict[str, Any]) -> Outcome:
        if not receipt["is_whole"]:
            if not receipt["store"]:
                return Outcome(0, "It opts out of being stored, or cannot be cached.", True)
            return Outcome(
                0,
                f"Only {receipt['stored_tokens']:,} of its {tokens:,} tokens are stored. The tiers "
                "may be too small for this file. If not, the server's log names the cause.",
            )
        if self.keep_s and receipt["stored_tokens"]:
            owed_s = min(self.keep_s, MAX_KEEP_S) - (time.monotonic() - self.started_s)
            if receipt["kept_s"] <= max(owed_s, 0):
                return Outcome(0, _NOT_KEPT)
        return Outcome(tokens)


@click.command("warm")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, allow_dash=True))
@click.option(
    "--url",
    "urls",
    required=True,
    multiple=True,
    help="A server, such as http://127.0.0.1:30000. Repeat it for each host.",
)
@click.option(
    "--keep",
    metavar="TIME",
    type=values.duration,
    help="Keep the pages for this long, such as 24h, however much else is stored.",
)
@common.salt_option("The cache_salt of the requests that are to hit these pages.")
@click.option("--api-key", envvar="OPENAI_API_KEY", show_envvar=True, help="The servers' key.")
@click.option(
    "--parallel",
    type=click.IntRange(1, 256),
    default=4,
    show_default=True,
    help="How many requests to send to each server at once.",
)
@click.option(
    "--timeout",
    type=click.FloatRange(1, 86400),
    default=600,
    show_default=True,
    help="Seconds to wait for each answer.",
)
@click.option("--no-confirm", is_flag=True, help="Send each prompt once, and confirm nothing.")
@common.json_option
def command(
    file: str,
    urls: tuple[str, ...],
    keep: int | None,
    salt: str | None,
    api_key: str | None,
    parallel: int,
    timeout: float,
    no_confirm: bool,
    as_json: bool,
) -> None:
    """Store the prompts of FILE before users ask for them.

    FILE is JSON Lines or one JSON list, and may be compressed; - is standard input. Each line has
    chat `messages`, a `prompt` or an `input`, or is a line of an OpenAI batch file. Other fields
    that shape the prompt, such as `tools`, `chat_template_kwargs` or `model`, are passed on.

    The whole file is checked first. It is then sent up to four times, for one token each, until the
    server confirms that it holds every prompt. If one is refused, not stored or not kept, the exit
    status is 1. Meanwhile, input from a pipe waits in TMPDIR.
    """
    connections = {each.url: each for each in (Connection(url, timeout, api_key) for url in urls)}
    read, prompts = _checked(file)
    servers = [Warming(each, keep, salt, not no_confirm) for each in connections.values()]
    answers, stop = itertools.count(1), threading.Event()
    with common.progress("Storing prompts") as update, ThreadPoolExecutor(len(servers)) as pool:

        def on_answer() -> None:
            rounds = sum(max(each.rounds, 1 + each.confirms) for each in servers)
            update(next(answers), rounds * prompts)

        try:
            list(pool.map(lambda each: each.run(read, parallel, on_answer, stop), servers))
        finally:
            stop.set()
    (_print_json if as_json else _print)(servers)
    click.get_current_context().exit(1 if any(each.failed for each in servers) else 0)


def _checked(path: str) -> tuple[Prompts, int]:
    """A way to read the prompts again, and their number. A pipe's wait in a file with no name."""
    name, chunks = display_name(path), read_chunks(path)
    if path == "-" or not os.path.isfile(path):
        spool = click.get_current_context().with_resource(tempfile.TemporaryFile())  # noqa: SIM115
        chunks, path = _copied(chunks, spool), f"/proc/self/fd/{spool.fileno()}"
    if not (prompts := sum(1 for _ in read_prompts(name, chunks))):
        raise InputError(f"{name} holds no prompt. {EXAMPLE}")
    return lambda: read_prompts(name, read_chunks(path)), prompts


def _copied(chunks: Iterator[bytes], file: Any) -> Iterator[bytes]:
    for chunk in chunks:
        file.write(chunk)
        file.flush()
        yield chunk


def _require_ucm(client: Client) -> None:
    try:
        is_on = client.has_ucm()
    except Failure:
        return  # A gateway passes on only the OpenAI routes.
    if not is_on:
        raise Failure(
            f"ucm is not switched on in {client.connection.url}, so nothing would be stored. "
            "Start the server with ENABLE_UCM_PATCH=1."
        )


def _print_json(servers: list[Warming]) -> None:
    counts = [{"prompts": each.prompts, "prompt_tokens": each.tokens} for each in servers]
    common.print_json(
        {
            **min(counts, key=lambda each: each["prompts"]),
            "failed": [
                {"url": each.connection.url, "line": position and position.number, "error": error}
                for each in servers
                for position, error in each.failed
            ],
            "servers": [
                {"url": each.connection.url, **counted, "rounds": each.rounds}
                for each, counted in zip(servers, counts, strict=True)
            ],
        }
    )


def _print(servers: list[Warming]) -> None:
    for each in servers:
        url = each.connection.url
        for position, error in each.failed[:_SHOWN_FAILURES]:
            click.echo(f"{str(position).capitalize()}: {error}" if position else error, err=True)
        if each.failed and each.failed[0][0] is None:
            click.echo(f"{url} was not warmed.")
            continue
        verb = "was sent" if not each.confirms else "keeps" if each.keep_s else "holds"
        failed = f" {count(len(each.failed), 'prompt')} failed." if each.failed else ""
        amount = f"{count(each.prompts, 'prompt')} with {count(each.tokens, 'token')}"
        click.echo(f"{url} {verb} {amount}.{failed}")
