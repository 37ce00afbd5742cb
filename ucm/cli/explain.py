"""`ucm explain`: shows where the prompts of two requests part, by the server's own tokenizer."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

import click

from ucm.analysis.bodies import Body, Message, read_body
from ucm.analysis.parting import Parting, find_parting
from ucm.cli.common import BadUsage, count, json_option, print_json
from ucm.cli.engines import VLLM, Connection, connect

_BODY = click.Path(exists=True, dir_okay=False, allow_dash=True)
_TIMEOUT_S = 120
# Some clients begin `system` with a checksum of each request, which vLLM leaves out.
_DROPPED_BY_VLLM = "x-anthropic-billing-header"


@click.command()
@click.argument("first", metavar="FIRST.json", type=_BODY)
@click.argument("second", metavar="SECOND.json", type=_BODY)
@click.option("--url", required=True, help="The server, such as http://127.0.0.1:30000.")
@click.option("--api-key", envvar="OPENAI_API_KEY", show_envvar=True, help="The server's key.")
@json_option
def command(first: str, second: str, url: str, api_key: str | None, as_json: bool) -> None:
    """Show where the prompts of two requests part, and how many tokens that costs.

    Each file holds the JSON body of one request, the earlier one first: for OpenAI's chat,
    completions or Responses, for Anthropic's messages, or for SGLang's /generate. The server only
    tokenizes them, with its own chat template. It computes and stores nothing.

    \b
    ucm explain turn1.json turn2.json --url http://127.0.0.1:30000
    """
    if first == second == "-":
        raise BadUsage("Only one of the two bodies can come from standard input.")
    connection = Connection(url, _TIMEOUT_S, api_key)
    bodies = read_body(first), read_body(second)
    client = connect(connection)
    if is_vllm := isinstance(client, VLLM.client):
        for body in bodies:
            body.drop_system_line(_DROPPED_BY_VLLM)

    def ask(route: str, fields: dict[str, Any], answer: str) -> Any:
        given = {name: value for name, value in fields.items() if value is not None}
        with connection.request("POST", route, given | {"model": client.model}) as response:
            return response.json()[answer]

    def tokenize(body: Body) -> list[int]:
        if isinstance(body.prompt, list):
            return body.prompt
        messages = list(map(_as_vllm_reads, body.messages)) if is_vllm else body.messages
        prompt = {"messages": messages} if messages else {"prompt": body.prompt}
        return ask("/tokenize", body.options | prompt, "tokens")

    def text(tokens: list[int]) -> str:
        fields = {"tokens": tokens, "skip_special_tokens": False}
        return ask("/detokenize", fields, "prompt" if is_vllm else "text") if tokens else ""

    parting = find_parting(*bodies, tokenize, text)
    if as_json:
        print_json(asdict(parting))
    else:
        click.echo("\n\n".join([*_paragraphs(parting), *parting.notes]))


def _as_vllm_reads(message: Message) -> Message:
    """Its chat route takes the older name for thinking too, but its tokenizer's route does not."""
    thinking = message.get("reasoning_content")
    return (
        message | {"reasoning": thinking} if thinking and not message.get("reasoning") else message
    )


def _paragraphs(found: Parting) -> list[str]:
    """Text is shown as a Python literal, so that white space shows and no terminal obeys it."""
    place = found.where or ""
    if found.role not in (None, place):
        place += f" ({found.role})"
    place, shared = ascii(place)[1:-1], count(found.shared_tokens, "token")
    if found.lost_tokens:
        head = (
            f"The prompts part {f'in {place}, ' if place else ''}after {shared}. The second loses "
            f"{found.lost_tokens:,} of the first's {count(found.first_tokens, 'token')}."
        )
    elif added := found.second_tokens - found.first_tokens:
        head = (
            f"The second prompt begins with all {shared} of the first, so no token is lost. It "
            f"adds {added:,}{f', from {place} on' if place else ''}."
        )
    else:
        return [f"The prompts are the same, with {shared}, so no token is lost."]
    sides = {"Both": found.shared_text, "First": found.first_text, "Second": found.second_text}
    lines = [f"  {side + ':':8}{text!r}" for side, text in sides.items() if text]
    return [head, "\n".join(lines)] if lines else [head]
