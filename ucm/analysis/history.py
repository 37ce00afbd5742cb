"""What happened to one request: its events, found by any id that its client was given."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import asdict

from ucm.analysis.logs import Event, Summary, event_at
from ucm.analysis.report import explain_miss
from ucm.logger import escape

_MOST_EVENTS = 1000
_TOKEN_FIELDS = ("total_tokens", "hit_hbm_tokens", "hit_external_tokens")
_LONGEST_HEAD_BYTES = 120  # from the start of an event to the id within its request's name

# vLLM names a request after its reply, whose id begins with a word for the route and may go on with
# the client's own. It adds words and numbers for the parts of a request, and random digits.
_ROUTE = rb"[a-z]+[-_]"
_NAME = rb" request_id=(?:\d{1,6}_)?%s(?:[-_](?:\d{1,6}|[0-9a-f]{8,32}|[a-z]{4,12})){0,8} "
_REPLY = rb"\[CacheReply\] reply_id=%s request_id=([^\s\"]+) "

_SENTENCES = {
    "CacheMatch": "Of {total_tokens} prompt tokens, {hit_hbm_tokens} were on the device and "
    "{hit_external_tokens} in ucm.",
    "CacheRematch": "Matched again at {sequence_tokens} tokens: {hit_hbm_tokens} on the device, "
    "{hit_external_tokens} in ucm.",
    "LookUp": "Looked up {remaining_query_pages} pages and found {hit_external_pages}, in "
    "{lookup_ms} ms.",
    "Load": "Queued a load of {pools}.",
    "load_completed": "Loaded {tokens} tokens (host {host_tokens}, disk {disk_tokens}, remote "
    "{remote_tokens}) in {load_ms} ms, after {stage_ms} ms of staging.",
    "load_failed": "The load failed: {reason}.",
    "CacheStage": "Staging brought {staged_tokens} of {wanted_tokens} tokens into RAM: {reason}.",
    "mismatch": "The audit found {wrong_pages} of {pages} pages of {pool} wrong on the device.",
}
# For the logs of 0.1.0, which give no reason.
_MISS_ADVICE = (
    "ucm supplied nothing. Either no further whole page of this prefix had been stored, or it was "
    "evicted, or it lies in another namespace, which 'ucm status' shows."
)


class RequestHistory:
    """Its id may be given as the client sent or got it, or as it is logged."""

    def __init__(self, request_id: str) -> None:
        self.token = escape(request_id)
        self.aliases: set[bytes] = set()  # requests whose reply had this id, but not their names
        self._seek({self.token.encode(), request_id.encode(errors="backslashreplace")})

    def follow_aliases(self) -> bool:
        """Whether to scan the logs again. A reply's line comes after those of its request."""
        if self.events or not self.aliases:
            return False
        self._seek(self.aliases)
        return True

    def _seek(self, ids: set[bytes]) -> None:
        self._ids, self._is_exact = set(ids), False
        self.summary, self.omitted_events = Summary(), 0
        self.events: list[Event] = []

    def scan(self, text: bytes, source: str) -> None:
        for token in self._ids:
            self.aliases.update(re.findall(_REPLY % re.escape(token), text))
        for start in sorted({at for token in self._ids for at in _starts_of_events(text, token)}):
            if (event := event_at(text, start)) is None:
                continue
            # A request that has the very id is meant, and not those whose names merely hold it.
            is_exact = event.fields.get("request_id", "").encode() in self._ids
            if is_exact and not self._is_exact:
                self._seek(self._ids)
                self._is_exact = True
            if is_exact != self._is_exact or not self.summary.add(event, source):
                continue
            if len(self.events) < _MOST_EVENTS:
                self.events.append(event)
                self.token = event.fields["request_id"]
            else:
                self.omitted_events += 1

    def in_order(self) -> list[Event]:
        return sorted(self.events, key=lambda event: event.time)

    def notes(self) -> list[str]:
        matches = [event.fields for event in self.events if event.kind == "CacheMatch"]
        notes = []
        if len(matches) > 1:
            notes.append(f"{len(matches):,} requests used this id.")
        elif not matches:
            notes.append("Its [CacheMatch] line is not in these logs.")
        elif reason := matches[0].get("miss"):
            total, *hits = (int(matches[0][name]) for name in _TOKEN_FIELDS)
            if (head := matches[0].get("head_tokens", "")).isdecimal():
                hits.append(int(head))
                notes.append(f"{hits[-1]:,} stored tokens were computed while the rest was read.")
            notes.append(explain_miss(reason, total, sum(hits)))
        elif matches[0]["hit_external_tokens"] == "0":
            was_cut = any(event.kind == "CacheStage" for event in self.events)
            notes.append("Its pages were found, but not staged." if was_cut else _MISS_ADVICE)
        if self.omitted_events:
            notes.append(f"{self.omitted_events:,} more events are counted but not listed.")
        return notes

    def as_json(self) -> dict[str, object]:
        return {
            "request_id": self.token,
            "events": [asdict(event) | {"fields": _typed(event)} for event in self.in_order()],
            "omitted_events": self.omitted_events,
            "notes": self.notes(),
        }


def _starts_of_events(text: bytes, token: bytes) -> Iterator[int]:
    sought, words = re.escape(token), 0 if re.match(_ROUTE, token) else 1
    derived = _NAME % (b"(?:%s){%d,2}%s" % (_ROUTE, words, sought))
    name = re.compile(b" request_id=%s |%s" % (sought, derived))
    at = text.find(token) if token else -1
    while at >= 0:
        start = text.rfind(b"[", max(at - _LONGEST_HEAD_BYTES, 0), at)
        field = text.find(b" request_id=", start, at) if start >= 0 else -1
        if field >= 0 and name.match(text, field):
            yield start
        at = text.find(token, at + 1)


def sentence(event: Event) -> str:
    if event.fields.get("success") == "False":
        return "The load did not succeed."
    text = _SENTENCES.get(event.kind, "")
    if "abandoned_tokens" in event.fields:
        text += " It abandoned {abandoned_tokens} stored tokens."
    if event.fields.get("lost_ms", "0").strip("0."):
        text += " That cost an estimated {lost_ms} ms of prefill."
    if "tenant" in event.fields:
        text += " Its tenant is {tenant}."
    if event.fields.get("saved_ms", "0").strip("0."):
        text += " That saved an estimated {saved_ms} ms of prefill."
    return re.sub(r"{(\w+)}", lambda name: event.fields.get(name[1], "?"), text)


def _typed(event: Event) -> dict[str, object]:
    def typed(value: str) -> object:
        if re.fullmatch(r"\d{1,18}(\.\d{1,12})?", value):
            return float(value) if "." in value else int(value)
        return {"True": True, "False": False}.get(value, value)

    # A tenant's digest may happen to be all digits.
    fields = {
        name: text if name == "tenant" else typed(text) for name, text in event.fields.items()
    }
    del fields["request_id"]
    return fields
