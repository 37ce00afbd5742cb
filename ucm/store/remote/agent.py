"""A child process that does all remote I/O and all sealing, into and out of the RAM tier.

It is a process because a thread cannot be stopped: a read from a dead NFS server never returns,
and Mooncake's client holds the GIL while it connects and takes over signals. Once the child has
been reaped, nothing can write into the slots that it was given.
"""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, Pipe
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from ucm.logger import init_logger
from ucm.store.remote.agent_main import AgentSpec
from ucm.store.remote.backends.base import RemoteError

logger = init_logger(__name__)

_PROGRAM = "from ucm.store.remote.agent_main import main; main()"
START_TIMEOUT_S = 60.0
# For calls whose work grows with the size of a tier. A server's periodic ping still sees a stall.
LONG_CALL_S = 600.0

P = ParamSpec("P")
R = TypeVar("R")
Method = Callable[Concatenate[Any, P], R]  # of `Backend` or `Objects`


class Call(Protocol):
    def __call__(self, method: Method[P, R], /, *arguments: P.args, **named: P.kwargs) -> R:
        """Runs the method in an agent. Raises RemoteError."""


class Agent:
    """The process dies with the thread that creates it. Up to `callers` calls run at once.

    It keeps `held_fds` open until it has ended, and with them any lock that they carry.
    """

    def __init__(self, spec: AgentSpec, callers: int, held_fds: Sequence[int] = ()) -> None:
        self._spec = spec
        self._stop_reason = ""
        self._free: queue.LifoQueue[Connection] = queue.LifoQueue()  # reuses a warm thread
        pairs = [Pipe() for _ in range(callers)]
        try:
            connection_fds = [theirs.fileno() for _, theirs in pairs]
            self._process = _spawn(connection_fds, held_fds)
        finally:
            for _, theirs in pairs:
                theirs.close()
        for ours, _ in reversed(pairs):  # the process expects its spec on the first
            self._free.put(ours)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def usable(self) -> bool:
        return not self._stop_reason

    def start(self, timeout_s: float) -> None:
        """Waits until the process is ready for calls."""
        try:
            self._exchange(self._spec, timeout_s)
        except RemoteError as error:
            self.kill(str(error))
            raise

    def within(self, timeout_s: float) -> Call:
        """A call that takes longer kills the process, without reaping it."""

        def call(method: Method[P, R], /, *arguments: P.args, **named: P.kwargs) -> R:
            result: R = self._exchange((method.__qualname__, arguments, named), timeout_s)
            return result

        return call

    def kill(self, reason: str) -> None:
        self._stop_reason = self._stop_reason or reason
        self._process.kill()

    def reap(self, timeout_s: float | None = None) -> bool:
        try:
            self._process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            return False
        return True

    def _exchange(self, message: object, timeout_s: float) -> Any:
        connection = self._free.get()
        try:
            if self._stop_reason:
                raise RemoteError(self._stop_reason)
            connection.send(message)
            if not connection.poll(timeout_s):
                raise TimeoutError
            succeeded, result = connection.recv()
        except (OSError, EOFError) as error:
            stalled = isinstance(error, TimeoutError)
            self.kill(f"no answer in {timeout_s:.3g} s" if stalled else "its client process died")
            raise RemoteError(self._stop_reason) from None
        finally:
            self._free.put(connection)
        if not succeeded:
            raise RemoteError(result)
        return result


@contextlib.contextmanager
def visiting_agent(spec: AgentSpec) -> Iterator[Agent]:
    """An agent that belongs to no store. It takes one caller for each buffer."""
    agent = Agent(spec, callers=spec.buffers)
    try:
        agent.start(START_TIMEOUT_S)
        yield agent
    finally:
        agent.kill("finished")
        agent.reap(1.0)


def _spawn(connection_fds: Sequence[int], other_fds: Sequence[int]) -> subprocess.Popen[bytes]:
    environment = {
        "MC_STORE_CLIENT_METRIC": "0",
        **os.environ,
        "OPENBLAS_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path),
    }
    output = None if logger.isEnabledFor(logging.DEBUG) else subprocess.DEVNULL
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _PROGRAM, *map(str, connection_fds)],
        pass_fds=[*connection_fds, *other_fds],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        process_group=0,  # Ctrl-C is for the parent, which drains uploads through us
    )
