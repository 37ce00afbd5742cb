"""A server's output as text and as events. Independent of ucm's own parser, which it checks."""

import re
import time
from collections import defaultdict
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


# For each log file, the patterns of the errors that its test expects.
_EXPECTED = defaultdict(list)
# What `Log.audit` has found. tests/conftest.py fails the test with them.
UNEXPECTED_ERRORS = []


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
    """A growing file, from `offset` on.

    An error in it fails the test, unless the test has looked for it (by its tag, kind or level, or
    with `wait_text`), has named it with `expect_errors`, or the message says "injected".
    """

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
        found = [
            event
            for event in parse(self.text)
            if tag in (None, event.tag)
            and kind in (None, event.kind)
            and level in (None, event.level)
            and all(event.fields.get(name) == value for name, value in fields.items())
        ]
        for event in found if tag or kind or level else ():
            if event.level == "E":
                name = f"[{event.tag}] {event.kind}" if event.tag else event.message
                self.expect_errors(re.escape(name))
        return found

    def expect_errors(self, pattern):
        _EXPECTED[self.path].append(pattern)

    def audit(self):
        """Notes the errors that were not expected, and forgets what was."""
        expected = {"injected", *_EXPECTED.pop(self.path, ())}
        lines = filter(None, map(LINE.search, self.text.split("\n")))
        errors = [line["message"] for line in lines if line["level"] in "EC"]
        UNEXPECTED_ERRORS.extend(e for e in errors if not any(re.search(p, e) for p in expected))

    def wait(self, tag=None, *, count=1, timeout_s=60, **filters):
        """All matching events, once there are at least `count`."""

        def enough():
            events = self.events(tag, **filters)
            return events if len(events) >= count else None

        return wait_until(enough, lambda: f"{count} [{tag}] {filters}:\n{self.tail()}", timeout_s)

    def wait_text(self, pattern, timeout_s=60):
        """The match of a regular expression, once there is one."""
        self.expect_errors(pattern)
        return wait_until(
            lambda: re.search(pattern, self.text), lambda: f"{pattern!r}:\n{self.tail()}", timeout_s
        )
