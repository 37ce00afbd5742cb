"""A look at a remote from outside any store, for `ucm status` and `ucm doctor`."""

from __future__ import annotations

import os
import secrets
import statistics
import time
from dataclasses import dataclass, replace
from typing import Any

from ucm.store.remote.agent import Agent, visiting_agent
from ucm.store.remote.backends.base import BackendOptions, Read, RemoteError
from ucm.store.remote.url import parse_url

_SAMPLE_OBJECT_BYTES = 1 << 20
_SAMPLE_OBJECTS = 32
_PINGS = 5


@dataclass(frozen=True)
class RemoteStatus:
    """None stands for unknown or not measured. `error` can be set on a reachable remote too."""

    url: str
    reachable: bool = False
    error: str = ""
    round_trip_ms: float | None = None
    used_bytes: int | None = None
    capacity_bytes: int | None = None
    objects: int | None = None
    read_bytes_per_s: float | None = None
    write_bytes_per_s: float | None = None


def probe(
    url: str, *, capacity_bytes: int = 1 << 40, timeout_s: float = 5.0, bandwidth: bool = False
) -> RemoteStatus:
    """Asks the remote how it is, and gives up after `timeout_s` in all.

    Changes nothing there, unless `bandwidth` is set: that writes, reads and deletes 32 MiB.
    `capacity_bytes` is the cap of a shared folder or a bucket. Raises StoreError only for a bad
    URL or a missing client package.
    """
    parsed = parse_url(url)
    parsed.require_client()
    status = RemoteStatus(str(parsed))
    sample_bytes = _SAMPLE_OBJECTS * _SAMPLE_OBJECT_BYTES
    options = BackendOptions(capacity_bytes, 16, timeout_s)
    try:
        with visiting_agent(parsed, options, os.urandom(sample_bytes if bandwidth else 1)) as agent:
            session = _Session(agent, timeout_s)
            session.call("connect", "", bandwidth)
            round_trip_s = statistics.median(session.timed("ping")[0] for _ in range(_PINGS))
            status = replace(status, reachable=True, round_trip_ms=round_trip_s * 1000)
            usage = vars(session.call("usage"))
            status = replace(status, error=usage.pop("refusal"), **usage)
            if bandwidth:
                session.call("register", [(0, sample_bytes)])
                write_s, read_s = session.transfer_sample()
                status = replace(
                    status,
                    write_bytes_per_s=sample_bytes / write_s,
                    read_bytes_per_s=sample_bytes / read_s,
                )
    except RemoteError as error:
        status = replace(status, error=str(error))
    return status


class _Session:
    """Calls under one deadline."""

    def __init__(self, agent: Agent, timeout_s: float) -> None:
        self._agent = agent
        self._deadline = time.monotonic() + timeout_s

    def call(self, method: str, *arguments: object) -> Any:
        left_s = max(0.001, self._deadline - time.monotonic())
        return self._agent.call(method, *arguments, timeout_s=left_s)

    def timed(self, method: str, *arguments: object) -> tuple[float, Any]:
        start = time.perf_counter()
        result = self.call(method, *arguments)
        return time.perf_counter() - start, result

    def transfer_sample(self) -> tuple[float, float]:
        """Seconds to write the sample and to read it."""
        names = [f"{secrets.token_hex(16)}-0" for _ in range(_SAMPLE_OBJECTS)]
        offsets = [i * _SAMPLE_OBJECT_BYTES for i in range(_SAMPLE_OBJECTS)]
        try:
            write_s, written = self.timed("write", names, offsets, _SAMPLE_OBJECT_BYTES)
            if written.refused:
                raise RemoteError(f"it refuses writes: {written.reason}")
            write_s += self.timed("uncache", names)[0]
            read_s, outcomes = self.timed("read", names, offsets, _SAMPLE_OBJECT_BYTES)
            if set(outcomes) != {Read.DONE}:
                raise RemoteError("what was just written could not be read back")
            return write_s, read_s
        finally:
            self.call("delete", names)
