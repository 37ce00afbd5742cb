"""Moves the time by which the store judges TTLs, keep times, clears and the write budget."""

import contextlib
import mmap
import os
import tempfile
from unittest import mock

from ucm.store import _core


class Clock:
    """It goes on running from wherever it is set. Timeouts do not follow it.

    Processes that start while it exists follow it. One that is running already can call
    `_core.follow_clock(clock.path)`.
    """

    def __init__(self, file):
        file.truncate(8)
        self.path = file.name
        self._shift_us = memoryview(mmap.mmap(file.fileno(), 8)).cast("q")

    def now(self):
        return _core.now()

    def advance(self, seconds):
        self._shift_us[0] += round(seconds * 1e6)

    def set(self, seconds_since_1970):
        self.advance(seconds_since_1970 - self.now())

    @contextlib.contextmanager
    def followed_by(self, server):
        """For a server that is running already. Give it folders of its own for that time."""
        follow = "from ucm.store import _core; _core.follow_clock(PATH)"
        server.inject_everywhere(follow, PATH=self.path)
        yield
        server.inject_everywhere(follow, PATH=None)


@contextlib.contextmanager
def settable_clock():
    with (
        tempfile.NamedTemporaryFile(prefix="ucm-test-clock-") as file,
        mock.patch.dict(os.environ, UCM_TEST_CLOCK=file.name),
    ):
        clock = Clock(file)
        _core.follow_clock(clock.path)
        try:
            yield clock
        finally:
            _core.follow_clock(None)
