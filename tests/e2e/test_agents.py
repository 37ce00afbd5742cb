"""Second turns through OpenAI's and Anthropic's own clients: the log, the report and `explain`."""

import json
import secrets
from dataclasses import dataclass, replace

import anthropic
import openai
import pytest
from click.testing import CliRunner

from tests.support import models
from tests.support.hits import leave_on_ssd_only
from tests.support.logs import wait_until
from tests.support.server import OLD_SGLANG, PAGE_SIZE
from tests.support.shared_servers import on
from tests.support.stores import options_of
from ucm.cli.main import cli
from ucm.store import admin

THINKING, ANSWER = 64, 32  # tokens of a reply
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}


@dataclass(frozen=True)
class Turn:
    """An agent has read a file. With a `reply`, the user has gone on."""

    name: str
    time: str = "09:00"
    tools: tuple = ("read", "write")
    result: str = "line of the file. " * 8
    reply: str = ""

    @property
    def system(self):
        return f"{self.name}. You mend code. It is {self.time}. " + "Be brief. " * 8

    @property
    def rest(self):
        later = [("assistant", self.reply), ("user", "Now the other file, please. " * 3)]
        return [{"role": role, "content": text} for role, text in later if self.reply]


QUESTION = {"role": "user", "content": "What is wrong with a.py?"}
CALL = {"name": "read", "arguments": '{"path": "a.py"}'}


def chat(turn):
    call = {"id": "call_1", "type": "function", "function": CALL}
    messages = [{"role": "system", "content": turn.system}, QUESTION]
    messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
    messages.append({"role": "tool", "tool_call_id": "call_1", "content": turn.result})
    tools = [{"name": name, "description": name, "parameters": SCHEMA} for name in turn.tools]
    tools = [{"type": "function", "function": tool} for tool in tools]
    return {"messages": messages + turn.rest, "tools": tools, "max_tokens": THINKING + ANSWER}


def responses(turn):
    items = [QUESTION, {"type": "function_call", "call_id": "call_1", **CALL}]
    items.append({"type": "function_call_output", "call_id": "call_1", "output": turn.result})
    tools = [
        {"type": "function", "name": name, "description": name, "parameters": SCHEMA}
        for name in turn.tools
    ]
    body = {"instructions": turn.system, "input": items + turn.rest, "tools": tools}
    return body | {"max_output_tokens": THINKING + ANSWER}


def messages(turn):
    call = {"type": "tool_use", "id": "call_1", "name": "read", "input": {"path": "a.py"}}
    result = {"type": "tool_result", "tool_use_id": "call_1", "content": turn.result}
    history = [QUESTION, {"role": "assistant", "content": [call]}]
    history.append({"role": "user", "content": [result]})
    tools = [{"name": name, "description": name, "input_schema": SCHEMA} for name in turn.tools]
    body = {"system": turn.system, "messages": history + turn.rest, "tools": tools}
    return body | {"max_tokens": THINKING + ANSWER}


# What each form of body calls the system prompt, the tool's result and the reply.
NAMES = {
    chat: ("messages[0]", "messages[3]", "messages[4]"),
    responses: ("instructions", "input[2]", "input[3]"),
    messages: ("system", "messages[2]", "messages[3]"),
}


def send(server, form, body):
    """Returns the reply's id and text."""
    model = server.get("/v1/models").json()["data"][0]["id"]
    given = {"model": model, "extra_body": {"temperature": 0}, **body}
    if form is messages:
        with anthropic.Anthropic(base_url=server.url, api_key="none") as client:
            reply = client.messages.create(**given)
        return reply.id, "".join(block.text for block in reply.content)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        if form is responses:
            reply = client.responses.create(**given)
            return reply.id, reply.output_text
        reply = client.chat.completions.create(**given)
        return reply.id, reply.choices[0].message.content


def ucm(*arguments):
    result = CliRunner().invoke(cli, [*map(str, arguments), "--json"], catch_exceptions=False)
    return json.loads(result.stdout) if result.exit_code == 0 else print(result.output)


def match_of(server, reply_id):
    found = wait_until(lambda: ucm("report", server.log.path, "--request", reply_id), reply_id, 10)
    return next(event["fields"] for event in found["events"] if event["kind"] == "CacheMatch")


def pages_in_ram(server):
    return admin.status(options_of(server.folders)).host.pages


@pytest.fixture
def explain(tmp_path):
    def run(server, *bodies):
        paths = [tmp_path / name for name in ("first.json", "second.json")]
        for path, body in zip(paths, bodies, strict=True):
            path.write_text(json.dumps(body))
        return ucm("explain", *paths, "--url", server.url)

    return run


def check_second_turn(server, explain, form, kind, start_in):
    server.flush()  # This also ends the offloads of earlier requests.
    first, earlier_pages = Turn(secrets.token_hex(10)), pages_in_ram(server)
    first_id, reply = send(server, form, form(first))
    before = match_of(server, first_id)
    assert before["miss"] == "new"
    pages = (before["total_tokens"] + len(reply) - 1) // PAGE_SIZE
    wait_until(lambda: pages_in_ram(server) >= earlier_pages + pages, "the reply's pages")
    if start_in != "device":
        server.flush()
    if start_in == "ssd":
        leave_on_ssd_only(server)
    system, result, answer = NAMES[form]
    changes, where = {
        "append": ({}, answer),
        "thinking": ({"reply": reply[THINKING:]}, answer),
        "result": ({"result": "line of the file. [cut]"}, result),
        "tools": ({"tools": ("write", "read")}, "tools[0]"),
        "time": ({"time": "09:01"}, system),
    }[kind]
    second = replace(first, **{"reply": reply} | changes)
    match = match_of(server, send(server, form, form(second))[0])
    parting = explain(server, form(first), form(second))
    hit = match["hit_hbm_tokens"] + match["hit_external_tokens"]
    print(form.__name__, kind, match, parting["notes"])
    assert parting["where"] == where
    assert (parting["lost_tokens"] == 0) == (kind in ("append", "thinking"))
    assert (match["hit_hbm_tokens"] > 0) == (start_in == "device")
    if kind == "append":
        assert match["miss"] == "new" and hit > before["total_tokens"] + THINKING
        return
    assert match["miss"] == "diverged"
    assert (hit + match["abandoned_tokens"]) // PAGE_SIZE in (pages, pages + 1)
    if form is chat:
        assert parting["first_tokens"] == before["total_tokens"]
        assert parting["shared_tokens"] // PAGE_SIZE == hit // PAGE_SIZE


@on("tp1", "vllm_tp1", long=["old_tp1", "tp2", "vllm_tp2"])
def test_an_edit_on_the_device_is_logged_and_explained(server, explain):
    texts = [secrets.token_hex(50) for _ in range(3)]
    first, second = (
        {"messages": [{"role": "user", "content": texts[0] + text}], "max_tokens": 1}
        for text in ("a" + texts[1], "b" + texts[2])
    )
    send(server, messages, first)
    server.flush()
    send(server, chat, first)  # It brings the prompt back to the device.
    match = match_of(server, send(server, messages, second)[0])
    assert match["miss"] == "diverged"
    assert (match["hit_hbm_tokens"], match["abandoned_tokens"]) == (96, 112)
    parting = explain(server, first, second)
    assert (parting["where"], parting["shared_tokens"]) == ("messages[0]", 106)
    assert parting["first_text"] == "a" + texts[1][:39]
    assert not any(text[:20] in server.log.text for text in texts)


@on(long=["sliding_window", "mamba", "vllm_window", "vllm_mamba"])
def test_a_break_is_seen_although_no_window_or_state_was_stored_there(server):
    ids = models.prompt(700)
    server.generate(ids, 1)
    server.flush()
    for prompt, miss in ((ids, "new"), (ids[:330], "diverged")):
        reply = server.generate(prompt + models.prompt(100), 1)
        assert server.log.wait("CacheMatch", request_id=reply.rid)[0]["miss"] == miss


@pytest.mark.long
@pytest.mark.parametrize("engine", ["sglang", "vllm", "old_sglang"])
def test_five_kinds_of_second_turn(request, explain, engine):
    if engine == "vllm":
        flags = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
        env = {"VLLM_DISABLE_REQUEST_ID_RANDOMIZATION": None}
        server = request.getfixturevalue("new_vllm")(models.agent(), flags=flags, env=env)
    else:
        options = {"version": OLD_SGLANG} if engine == "old_sglang" else {}
        start = request.getfixturevalue("new_server")
        server = start(models.agent(), **options)
    for form, start_in in ((chat, "device"), (messages, "ram"), (responses, "ssd")):
        for kind in ("append", "thinking", "result", "tools", "time"):
            check_second_turn(server, explain, form, kind, start_in)
    assert sum(place["requests"] for place in ucm("report", server.log.path)["breaks"]) == 12

    # The client keeps the thinking, and the template drops it once the user has spoken again.
    first, second = chat(Turn("a")), chat(Turn("a", reply="Done."))
    for body in (first, second):
        body["messages"][2] |= {"reasoning_content": "I should read it."}
    parting = explain(server, first, second)
    assert (parting["where"], parting["first_text"][:7]) == ("messages[2]", "<think>")
    assert "chat template renders it differently" in parting["notes"][0]
