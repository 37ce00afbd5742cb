"""A server's output as text and as events. Independent of ucm's own parser, which it checks."""

import re
import time
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from tests.release.output import assert_released_fields

LINE = re.compile(
    r"\[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{6}\]\[UC\]\[(?P<level>[A-Z])\] (?P<message>.*) "
    r"\[(?P<pid>\d+),\d+\]\[[^\]]*\]$"
)
TAG = re.compile(r"\[(\w+)\](?: ([a-z_]+)(?= |$))?")
FIELD = re.compile(r"(?:^| )(\w+)=(\S*)")


@dataclass(frozen=True)
class Event:
    """One ucm line. `event["tokens"]` is a field, as an int, float or bool where it reads so."""

    level: str  # D, I, W, E or C
    tag: str  # "CacheLoad"; empty for a line without one
    kind: str  # "load_completed"; empty for a line without one
    fields: dict
    message: str
    pid: int

    def __getitem__(self, name):
        return self.fields[name]


def parse(text):
    events = []
    for line in filter(None, map(LINE.search, text.split("\n"))):
        message = line["message"]
        tag = TAG.match(message)
        fields = {name: _value(name, value) for name, value in FIELD.findall(message)}
        tag_and_kind = tag.groups("") if tag else ("", "")
        events.append(Event(line["level"], *tag_and_kind, fields, message, int(line["pid"])))
        assert_released_fields(events[-1])
    return events


def _value(name, text):
    if name in ("request_id", "namespace"):
        return text
    if re.fullmatch(r"-?\d+", text):
        return int(text)
    if re.fullmatch(r"-?\d+\.\d+", text):
        return float(text)
    return {"True": True, "False": False}.get(text, text)


def unescape(token):
    """A request's id as the client sent it."""
    return "" if token == "%" else unquote(token, errors="surrogatepass")


def wait_until(probe, what, timeout_s=60):
    """The first true result of `probe()`. `what`, text or a function, names a failure."""
    deadline = time.monotonic() + timeout_s
    while not (result := probe()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout_s} s for {what() if callable(what) else what}")
        time.sleep(0.02)
    return result


class Log:
    """A growing file, from `offset` on."""

    def __init__(self, path, offset=0):
        self.path = Path(path)
        self.offset = offset

    @property
    def text(self):
        with self.path.open("rb") as file:
            file.seek(self.offset)
            return file.read().decode(errors="replace")

    def tail(self, lines=60):
        return "\n".join(line[:400] for line in self.text.splitlines()[-lines:])

    def from_now(self):
        """A view of only what is written after this call."""
        return Log(self.path, self.path.stat().st_size)

    def events(self, tag=None, *, kind=None, level=None, **fields):
        """ucm's lines that match everything given."""
        return [
            event
            for event in parse(self.text)
            if tag in (None, event.tag)
            and kind in (None, event.kind)
            and level in (None, event.level)
            and all(event.fields.get(name) == value for name, value in fields.items())
        ]

    def wait(self, tag=None, *, count=1, timeout_s=60, **filters):
        """All matching events, once there are at least `count`."""

        def enough():
            events = self.events(tag, **filters)
            return events if len(events) >= count else None

        return wait_until(enough, lambda: f"{count} [{tag}] {filters}:\n{self.tail()}", timeout_s)

    def wait_text(self, pattern, timeout_s=60):
        """The match of a regular expression, once there is one."""
        return wait_until(
            lambda: re.search(pattern, self.text), lambda: f"{pattern!r}:\n{self.tail()}", timeout_s
        )
