"""What `ucm explain` reads, and which message it blames. tests/e2e/test_agents.py has servers."""

import json

import pytest
from click.testing import CliRunner

from ucm.analysis.bodies import read_body
from ucm.analysis.parting import find_parting
from ucm.cli.main import cli


def tokenize(body):
    lines = [json.dumps(body.options.get("tools")), str(body.options.get("chat_template_kwargs"))]
    lines += [f"{m['role']}: {m['content']}{m.get('tool_calls', '')}" for m in body.messages]
    return list(map(ord, body.prompt or "\n".join([*lines, "assistant: "])))


@pytest.fixture
def parting(tmp_path):
    def find(*requests, encoding="utf-8"):
        bodies = []
        for request in requests:
            (tmp_path / "body").write_text(json.dumps(request, ensure_ascii=False), encoding)
            bodies.append(read_body(str(tmp_path / "body")))
        return find_parting(*bodies, tokenize, lambda tokens: "".join(map(chr, tokens)))

    return find


def chat(*texts, **fields):
    roles = ("user", "assistant")
    messages = [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]
    return {"messages": messages, **fields}


def image(url):
    return [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": url}}]


def marked(text):
    return [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}]


def calling(name):
    body = chat("a", "b", "c")
    body["messages"][1]["tool_calls"] = [{"function": {"name": name}}]
    return body


@pytest.mark.parametrize(
    ("first", "second", "where", "is_lost"),
    [
        (chat("a", "b", "c"), chat("a", "b", "c", temperature=1), None, False),
        (chat("a", "b", "c"), chat("a", "b", "c", "d", "e"), "messages[3]", False),
        (chat("a", "b", "c"), chat("a", "b and more", "c"), "messages[1]", True),
        (chat("a", "b and more", "c"), chat("a", "b", "c"), "messages[1]", True),
        (chat("a", "b", "c", "d", "e"), chat("a", "d", "e"), "messages[1]", True),
        (chat("a", "b", "c"), chat("a"), "messages[1]", True),
        (chat(marked("a"), "b", "c"), chat("a", "b", marked("x")), "messages[2]", True),
        (chat(image("one"), "b", "c"), chat(image("two"), "b", "c"), "messages[0]", True),
        (calling("read"), calling("write"), "messages[1]", True),
        (
            chat("a", tools=[{"a": 1, "b": 2}]),
            chat("a", tools=[{"b": 2, "a": 1}]),
            "tools[0]",
            True,
        ),
        (chat("a", tools=[{"a": 1}]), chat("x", tools=[{"a": 1}, {"b": 1}]), "tools[1]", True),
        (chat("a"), chat("x", chat_template_kwargs={"a": 1}), "chat_template_kwargs", True),
        (chat("a", cache_salt="one"), chat("a", cache_salt="two"), "cache_salt", True),
        ({"body": chat("a", "b", "c")}, {"body": chat("a", "b", "x")}, "messages[2]", True),
        ({"prompt": "one two"}, {"text": "one three"}, "prompt", True),
    ],
)
def test_the_cause_is_named(parting, first, second, where, is_lost):
    found = parting(first, second)
    assert (found.where, found.lost_tokens > 0) == (where, is_lost)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_text_on_each_side_and_the_lost_tokens(parting, encoding):
    texts = "At the caf\u00e9 today", "At the cafe\u0301 today"
    found = parting(*({"prompt": text} for text in texts), encoding=encoding)
    assert (found.shared_text, found.first_text) == ("At the caf", "\u00e9 today")
    assert (found.shared_tokens, found.lost_tokens) == (10, 7)
    assert "accent" in found.notes[0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"messages": [],}', "not valid JSON (Expecting property name"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b'[{"prompt": "a"}]', "not one JSON object"),
        (b'{"choices": []}', "no list of 'messages'"),
        (b'{"messages": ["hello"]}', "not of the form"),
        (b'{"messages": [{"content": "a"}]}', "has no 'role'"),
        (b'{"prompt": ["a", "b"]}', "neither one text"),
        (b'{"input": "a", "previous_response_id": "resp_1"}', "turns that the server keeps"),
        (b"[" * 100_000, "not of the form"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_body_is_refused_before_the_server_is_asked(tmp_path, content, cause):
    (path := tmp_path / "turn.json").write_bytes(content)
    result = CliRunner().invoke(cli, ["explain", str(path), str(path), "--url", "127.0.0.1:0"])
    assert result.exit_code == 2 and "turn.json cannot be used" in result.output
    assert cause in result.output
