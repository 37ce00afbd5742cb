"""Finds where the prompts of two requests part, and which field or message is the cause.

A chat template may reorder, rewrite or leave out anything, so neither the bodies' JSON nor the
prompts' text says which message a token came from. The tokenizer is asked instead: a body is
changed in one place, and its prompt shows where that has an effect.
"""

from __future__ import annotations

import bisect
import itertools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any
from unicodedata import normalize

from ucm.analysis.bodies import SCOPE, Body, Message

_SHOWN_TOKENS = 40
_MARK = "§"


@dataclass
class Parting:
    first_tokens: int
    second_tokens: int
    shared_tokens: int
    lost_tokens: int  # of the first prompt
    where: str | None = None  # such as `messages[3]`. If nothing is lost: what the second adds.
    role: str | None = None  # of that message
    shared_text: str = ""  # just before the place
    first_text: str = ""
    second_text: str = ""
    notes: list[str] = field(default_factory=list)


def find_parting(
    first: Body,
    second: Body,
    tokenize: Callable[[Body], list[int]],
    text: Callable[[list[int]], str],
) -> Parting:
    ours, theirs = tokenize(first), tokenize(second)
    for name in SCOPE:
        if first.scope[name] != second.scope[name]:
            note = f"Requests that differ in {name} share nothing, whatever their prompts are."
            return Parting(len(ours), len(theirs), 0, len(ours), name, notes=[note])

    at = _shared(ours, theirs)
    found = Parting(len(ours), len(theirs), at, len(ours) - at)
    found.shared_text = text(ours[max(at - _SHOWN_TOKENS, 0) : at])
    found.first_text, found.second_text = (text(t[at : at + _SHOWN_TOKENS]) for t in (ours, theirs))
    if ours != theirs and first.messages and second.messages:
        _blame(found, first, second, lambda body: _shared(ours, tokenize(body)))
    elif found.lost_tokens:
        found.where = "prompt"
    shown = found.first_text, found.second_text
    if found.lost_tokens and _shared(*(normalize("NFC", each) for each in shown)) > _shared(*shown):
        found.notes.append("The texts look alike there, but spell an accent in different ways.")
    if not (first.is_exact and second.is_exact):
        found.notes.append(
            "The server's tokenizer takes only OpenAI's chat messages with text, so the bodies "
            "were converted. The server's own counts may differ, and include images and files."
        )
    return found


def _blame(found: Parting, first: Body, second: Body, shared: Callable[[Body], int]) -> None:
    """`shared` says how many tokens a body's prompt has in common with that of `first`."""
    at = found.shared_tokens
    for name in first.options | second.options if found.lost_tokens else ():
        ours, theirs = first.options.get(name), second.options.get(name)
        changed = replace(first, options=first.options | {name: theirs})
        if _differ(ours, theirs) and shared(changed) <= at:
            found.where = name
            return _blame_tool(found, ours or [], theirs or []) if name == "tools" else None

    def with_message(index: int, message: Message) -> Body:
        messages = [*first.messages[:index], message, *first.messages[index + 1 :]]
        return replace(first, messages=messages)

    def content_end(index: int) -> int:
        return shared(with_message(index, _marked(first.messages[index])))

    index = bisect.bisect_right(range(len(first.messages)), at, key=content_end)
    # The message before may end in tool calls, or may just have grown.
    before = index - 1
    if 0 <= before < len(second.messages) and found.lost_tokens:
        theirs = second.messages[before]
        is_kin = theirs["role"] == first.messages[before]["role"]
        if _differ(theirs, first.messages[before]) and (
            not is_kin or shared(with_message(before, theirs)) <= at
        ):
            index = before
    owner = second if index < len(second.messages) else first
    if index >= len(owner.messages):
        return
    found.where, found.role = owner.names[index], owner.messages[index]["role"]
    if index >= len(first.messages):
        found.notes.append(
            "If the second request still logs miss=diverged, the reply that it sends back is not "
            "what the model generated. Most often the client or the template drops the thinking."
        )
    elif owner is second and not _differ(first.messages[index], second.messages[index]):
        found.notes.append(
            "That message is the same in both bodies, so the chat template renders it differently. "
            "Many templates drop the thinking of earlier turns when a user's message follows."
        )


def _shared(ours: Iterable[object], theirs: Iterable[object]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, ours, theirs)))


def _differ(ours: Any, theirs: Any) -> bool:
    """The order of an object's keys counts, as it does in a prompt."""
    return repr(ours) != repr(theirs)


def _marked(message: Message) -> Message:
    content = message.get("content") or ""
    if isinstance(content, list):
        return message | {"content": [*content, {"type": "text", "text": _MARK}]}
    return message | {"content": content + _MARK}


def _blame_tool(found: Parting, ours: list[Any], theirs: list[Any]) -> None:
    index = _shared(map(repr, ours), map(repr, theirs))
    found.where = f"tools[{index}]"
    if ours == theirs:
        found.notes.append("The tools are the same, but their keys come in another order.")
    elif sorted(map(repr, ours)) == sorted(map(repr, theirs)):
        found.notes.append("The tools are the same, but they come in another order.")
