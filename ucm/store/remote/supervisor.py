"""Keeps one working agent: switches a sick remote off, probes it, and switches it back on."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable

from ucm.store.remote.agent import LONG_CALL_S, START_TIMEOUT_S, Agent, Call, Method, P, R
from ucm.store.remote.agent_main import AgentSpec
from ucm.store.remote.backends.base import Backend, RemoteError
from ucm.store.remote.objects import Objects
from ucm.store.remote.records import WrongSecretError
from ucm.store.tiers import Health

_LEISURE_S = 86400.0
_PROBES_A_METERED_PING = 15


class AgentSupervisor:
    """`health` is on from the start, before the first attempt to connect has ended.

    `callers` is the most threads that will be in `call` at once. `share_ownership` opens a file
    that keeps this process's slots from being reused. Each agent holds one, because an agent that
    is stuck in the kernel can outlive this process and still complete a read. `join` runs at each
    connection, and keeps the tier off if it raises RemoteError.
    """

    def __init__(
        self,
        spec: AgentSpec,
        callers: int,
        probe_interval_s: float,
        share_ownership: Callable[[], int],
        join: Callable[[Call], None],
    ) -> None:
        self.health = Health(f"The remote tier {spec.url}", "is back on", probe_interval_s)
        self._spec = spec
        self._join = join
        self._ram_fd = spec.ram_fd or 0
        self._callers = callers + 1  # this object's own thread calls too
        self._anchor = ""
        self._share_ownership = share_ownership
        self._quiet_s = probe_interval_s * _PROBES_A_METERED_PING if spec.url.is_metered else 0.0
        self._answered_at = 0.0
        self._agent: Agent | None = None
        self._connected: Agent | None = None
        self._serving: Agent | None = None
        self._changed = self.health.changed
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="ucm-remote-watch", daemon=True)

    def start(self) -> None:
        self._thread.start()

    @property
    def agent_pid(self) -> int | None:
        agent = self._serving
        return agent.pid if agent else None

    def wait_connected(self, timeout_s: float | None) -> bool:
        """Waits only for the first attempt. A remote known to be sick is False at once."""
        with self._changed:
            self._changed.wait_for(lambda: self._serving or not self.health.is_on, timeout_s)
            return self._serving is not None

    def call(self, method: Method[P, R], /, *arguments: P.args, **named: P.kwargs) -> R:
        """Nothing touches the slots that it named once this has ended.

        The agent has already retried what was worth it. If the call fails all the same, the agent
        is killed, because a failed transfer may still be running.
        """
        agent = self._serving
        if agent is None:
            raise RemoteError("the remote tier is off")
        # A metered remote is given so much at once that only its backend can tell a stall.
        is_brief = method in (Objects.has, Objects.read) and not self._spec.url.is_metered
        timeout_s = self._spec.options.stall_timeout_s if is_brief else LONG_CALL_S
        try:
            result = agent.within(timeout_s)(method, *arguments, **named)
        except RemoteError as error:
            agent.kill(str(error))
            self._switch_off(agent, error)
            agent.reap()
            raise
        self._answered_at = time.monotonic()
        return result

    def at_leisure(self, method: Method[P, R], /, *arguments: P.args, **named: P.kwargs) -> R:
        """For a call that names no slot. Its failure or slowness says nothing about health."""
        agent = self._serving
        if agent is None:
            raise RemoteError("the remote tier is off")
        return agent.within(_LEISURE_S)(method, *arguments, **named)

    def reconnect(self, error: RemoteError) -> None:
        if agent := self._serving:
            agent.kill(str(error))
            self._switch_off(agent, error)

    def close(self, timeout_s: float) -> None:
        with self._changed:
            self._closed.set()
            self._serving = None
            self.health.switch_off("closed", warn=False)
            if self._agent:
                self._agent.kill("closed")
        self._thread.join(timeout_s)

    def _watch(self) -> None:
        while not self._closed.is_set():
            try:
                if self._serving:
                    self._look_after(self._serving)
                elif self.health.is_on or self.health.take_probe():
                    self._connect()
            except Exception as error:  # Whoever waits for the first attempt must see it end.
                self._switch_off(self._agent, error)
            self._closed.wait(self.health.idle_s())
        del self._share_ownership, self._join  # they keep this process attached to the RAM tier
        if self._agent:
            self._agent.kill("closed")
            self._agent.reap()

    def _look_after(self, agent: Agent) -> None:
        try:
            if not agent.usable or time.monotonic() >= self._answered_at + self._quiet_s:
                agent.within(self._spec.options.stall_timeout_s)(Backend.ping)
                self._answered_at = time.monotonic()
        except RemoteError as error:
            agent.kill(str(error))
            raise

    def _connect(self) -> None:
        """Keeps an agent that merely failed to connect, so a long outage starts no processes."""
        agent = self._agent
        if agent is None or not agent.usable:
            agent = self._replace_agent()
        call, size = agent.within(self._spec.options.stall_timeout_s), self._spec.buffer_bytes
        if self._connected is not agent:
            self._anchor, self._connected = call(Backend.connect, self._anchor, True), agent
        try:
            self._join(call)
            call(Backend.enrol)
            call(Backend.check)
            buffers = [(number * size, size) for number in range(self._spec.buffers)]
            agent.within(LONG_CALL_S)(Backend.register, buffers)
        except WrongSecretError:
            raise  # The agent is sound, and the next probe only asks again.
        except RemoteError as error:
            agent.kill(str(error))
            raise
        with self._changed:
            if not self._closed.is_set():
                self._serving, self._answered_at = agent, time.monotonic()
                self.health.switch_on()

    def _replace_agent(self) -> Agent:
        if self._agent:
            self._agent.reap()  # if the kernel cannot end it, no further agents pile up
        ownership = self._share_ownership()
        try:
            agent = Agent(self._spec, self._callers, [ownership, self._ram_fd])
        finally:
            os.close(ownership)
        with self._changed:
            self._agent = agent
            if self._closed.is_set():
                agent.kill("closed")
        agent.start(START_TIMEOUT_S)
        return agent

    def _switch_off(self, agent: Agent | None, error: Exception) -> None:
        with self._changed:
            if agent is self._agent:
                self._serving = None
                self.health.switch_off(str(error))
