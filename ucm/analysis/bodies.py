"""Reads a saved request body, and puts it into the form that an engine's `/tokenize` takes.

That route knows only a prompt's text and OpenAI's chat messages. The engines turn Anthropic's
messages and the input of OpenAI's Responses into those too, but offer no route that shows the
result, so this does the same. Each message keeps the name that it has in the file.
"""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ucm.analysis.inputs import LONGEST_ITEM_BYTES, InputError, display_name, read_chunks

Message = dict[str, Any]

# Requests share nothing unless these are equal.
SCOPE = ("model", "lora_path", "cache_salt", "extra_key")
_PROMPTS = ("messages", "input", "prompt", "text", "input_ids")
# These do not shape a prompt, or `/tokenize` would refuse them.
_LEFT_OUT = (
    *(*SCOPE, *_PROMPTS, "system", "instructions", "stream", "stream_options", "n", "metadata"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "custom_params", "kv_hints"),
    *("kv_transfer_params", "sampling_params", "store"),
)
_ONLY_ANTHROPIC = ("tool_use", "tool_result", "thinking", "image")
_TEXT = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_EXAMPLE = 'Save the JSON that the client sends, such as {"messages": [...]} or {"prompt": "..."}.'


@dataclass
class Body:
    scope: dict[str, Any]
    options: dict[str, Any]  # the other fields that may shape the prompt, such as `tools`
    prompt: str | list[int] | None = None  # of a request without messages
    messages: list[Message] = field(default_factory=list)
    names: list[str] = field(default_factory=list)  # of each message, such as `messages[3]`
    is_exact: bool = True  # If not, the server may count its tokens a little differently.

    def drop_system_line(self, start: str) -> None:
        """Leaves out the first line of Anthropic's `system`, if it begins so."""
        if self.names[:1] == ["system"] and self.messages[0]["content"].startswith(start):
            self.messages[0]["content"] = self.messages[0]["content"].partition("\n")[2]


def read_body(path: str) -> Body:
    name, data = display_name(path), bytearray()
    for chunk in read_chunks(path):
        data += chunk
        if len(data) > LONGEST_ITEM_BYTES:
            raise InputError(f"{name} is longer than {LONGEST_ITEM_BYTES >> 20} MiB. {_EXAMPLE}")
    try:
        request = json.loads(data.decode())
        json.dumps(request, ensure_ascii=False).encode()
        return _body(request)
    except UnicodeError:
        cause = "it is not UTF-8, or holds half a character"
    except json.JSONDecodeError as error:
        cause = f"it is not valid JSON ({error.msg}: line {error.lineno}, column {error.colno})"
    except KeyError as error:
        cause = f"a message, a block or a tool has no {error}"
    except (AttributeError, TypeError, RecursionError):
        cause = "a message, a block or a tool is not of the form that the API takes"
    except ValueError as error:
        cause = str(error)
    raise InputError(f"{name} cannot be used: {cause}. {_EXAMPLE}")


def _body(request: Any) -> Body:
    if not isinstance(request, dict):
        raise ValueError("it is not one JSON object")
    request = request.get("body", request)  # a line of one of OpenAI's batch files
    request = {name: value for name, value in request.items() if value is not None}
    options = {name: value for name, value in request.items() if name not in _LEFT_OUT}
    body = Body({name: request.get(name) for name in SCOPE}, options)
    match request:
        case {"previous_response_id": _} | {"conversation": _}:
            raise ValueError("it refers to turns that the server keeps; give them all as 'input'")
        case {"messages": [_, *_] as messages} if not _is_anthropic(request):
            named = [(f"messages[{at}]", _chat(each)) for at, each in enumerate(messages)]
            body.is_exact = [message for _, message in named] == messages
        case {"messages": [_, *_]}:
            named = list(_from_anthropic(request))
            body.options, body.is_exact = _shared_options(request), False
        case {"input": str() | [_, *_]}:
            named = list(_from_responses(request))
            body.options, body.is_exact = _shared_options(request), False
        case {"prompt": prompt} | {"text": prompt} | {"input_ids": prompt}:
            are_ids = isinstance(prompt, list) and all(type(each) is int for each in prompt)
            if not (are_ids or isinstance(prompt, str)):
                raise ValueError("its prompt is neither one text nor one list of token ids")
            body.prompt, named = prompt, []
        case _:
            raise ValueError("it has no list of 'messages', no 'input' and no 'prompt'")
    body.names, body.messages = [name for name, _ in named], [message for _, message in named]
    return body


def _is_anthropic(request: dict[str, Any]) -> bool:
    contents = (message.get("content") for message in request["messages"])
    blocks = (block for content in contents if isinstance(content, list) for block in content)
    return (
        "system" in request
        or any("input_schema" in tool for tool in request.get("tools", ()))
        or any(block["type"] in _ONLY_ANTHROPIC or "cache_control" in block for block in blocks)
    )


def _chat(message: Message) -> Message:
    content = message.get("content")
    if content is not None and not isinstance(content, str):
        message = message | {"content": [{"type": "text", "text": _text([x])} for x in content]}
    return message | {"role": message["role"]}


def _text(content: Any) -> str:
    """An image or a file becomes its digest. Its own tokens would be alike whatever it showed."""
    if content is None or isinstance(content, str):
        return content or ""

    def of(part: dict[str, Any]) -> str:
        if part["type"] in _TEXT:
            return part["text"]
        plain = json.dumps({**part, "cache_control": None}, sort_keys=True)
        return f"[{part['type']} {hashlib.sha256(plain.encode()).hexdigest()[:8]}]"

    return "\n".join(map(of, content))


def _shared_options(request: dict[str, Any]) -> dict[str, Any]:
    """The fields of Anthropic's messages and of Responses that shape a prompt, as a chat's."""
    tools = []
    for tool in request.get("tools", ()):
        if schema := tool.get("input_schema") or tool.get("parameters"):
            described = {"name": tool["name"], "description": tool.get("description")}
            tools.append({"type": "function", "function": described | {"parameters": schema}})
    effort = (request.get("reasoning") or request.get("output_config") or {}).get("effort")
    options = {"tools": tools, "reasoning_effort": effort}
    options["chat_template_kwargs"] = request.get("chat_template_kwargs")
    return {name: value for name, value in options.items() if value}


def _assistant(text: str, thinking: str, calls: list[tuple[str, str, str]]) -> Message:
    """A call is its id, the tool's name and the arguments."""
    message: Message = {"role": "assistant", "content": text}
    if thinking:
        message["reasoning_content"] = thinking
    if calls:
        message["tool_calls"] = [
            {"id": call, "type": "function", "function": {"name": name, "arguments": arguments}}
            for call, name, arguments in calls
        ]
    return message


def _from_anthropic(request: dict[str, Any]) -> Iterator[tuple[str, Message]]:
    if system := request.get("system"):
        yield "system", {"role": "system", "content": _text(system)}
    for at, message in enumerate(request["messages"]):
        name, blocks = f"messages[{at}]", message["content"]
        if isinstance(blocks, str):
            blocks = [{"type": "text", "text": blocks}]
        thinking, calls, rest = "", [], []
        for block in blocks:
            if block["type"] == "thinking":
                thinking += block["thinking"]
            elif block["type"] == "tool_use":
                calls.append((block["id"], block["name"], json.dumps(block["input"])))
            elif block["type"] == "tool_result":
                result = {"tool_call_id": block["tool_use_id"]}
                yield name, {"role": "tool", "content": _text(block.get("content"))} | result
            else:
                rest.append(block)
        if message["role"] == "assistant":
            yield name, _assistant(_text(rest), thinking, calls)
        elif rest:
            yield name, {"role": message["role"], "content": _text(rest)}


def _from_responses(request: dict[str, Any]) -> Iterator[tuple[str, Message]]:
    """A reply's thinking, text and calls are items of their own there, and one message here."""
    if instructions := request.get("instructions"):
        yield "instructions", {"role": "system", "content": _text(instructions)}
    if isinstance(request["input"], str):
        yield "input", {"role": "user", "content": request["input"]}
        return
    numbered = enumerate(request["input"])
    for is_reply, run in itertools.groupby(numbered, lambda each: _is_of_reply(each[1])):
        items = list(run)
        if is_reply:
            yield f"input[{items[0][0]}]", _reply([item for _, item in items])
        for at, item in () if is_reply else items:
            if "output" in item:
                result = {"content": _text(item["output"]), "tool_call_id": item["call_id"]}
                yield f"input[{at}]", {"role": "tool"} | result
            else:
                yield f"input[{at}]", {"role": item["role"], "content": _text(item["content"])}


def _is_of_reply(item: dict[str, Any]) -> bool:
    return item.get("role") == "assistant" or item.get("type") in ("reasoning", "function_call")


def _reply(items: list[dict[str, Any]]) -> Message:
    text, thinking, calls = "", "", []
    for item in items:
        if item.get("type") == "function_call":
            calls.append((item["call_id"], item["name"], item["arguments"]))
        elif item.get("type") == "reasoning":
            thinking += _text(item.get("content") or item.get("summary"))
        else:
            text += _text(item["content"])
    return _assistant(text, thinking, calls)
