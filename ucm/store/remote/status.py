"""A look at a remote from outside any store, for `ucm status` and `ucm doctor`."""

from __future__ import annotations

import statistics
import time
from dataclasses import dataclass, replace

from ucm.store.options import StoreError, StoreOptions
from ucm.store.remote.agent import Call, visiting_agent
from ucm.store.remote.agent_main import AgentSpec
from ucm.store.remote.backends.base import Backend, BackendOptions, RemoteError
from ucm.store.remote.objects import Objects
from ucm.store.remote.records import Records
from ucm.store.remote.seal import Seal
from ucm.store.remote.url import parse_url
from ucm.store.secret import NO_SECRET

_SAMPLE_BYTES = 32 << 20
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
    url: str,
    *,
    capacity_bytes: int = 1 << 40,
    timeout_s: float = 5.0,
    bandwidth: bool = False,
    server: StoreOptions | None = None,
) -> RemoteStatus:
    """Asks the remote how it is, and gives up after `timeout_s` in all.

    Changes nothing there, unless `bandwidth` is set: that writes, reads and deletes 32 MiB.
    `capacity_bytes` is the cap of a shared folder or a bucket. With a `server`'s options, its
    missing or wrong secret is an `error`. Raises StoreError only for a bad URL or a missing client.
    """
    parsed = parse_url(url)
    parsed.require_client()
    status = RemoteStatus(str(parsed))
    is_default = server.remote_size_is_default if server else True
    options = BackendOptions(capacity_bytes, 16, timeout_s, capacity_is_default=is_default)
    try:
        with visiting_agent(AgentSpec(parsed, options, Seal(NO_SECRET), 1, _SAMPLE_BYTES)) as agent:
            deadline = time.monotonic() + timeout_s

            def call() -> Call:
                return agent.within(max(deadline - time.monotonic(), 0.001))

            call()(Backend.connect, "", bandwidth)
            round_trip_s = statistics.median(_ping_s(call()) for _ in range(_PINGS))
            status = replace(status, reachable=True, round_trip_ms=round_trip_s * 1000)
            usage = vars(call()(Backend.usage))
            status = replace(status, error=usage.pop("refusal"), **usage)
            if server:
                Records(call(), Seal(server.secret)).require_secret()
            if bandwidth:
                call()(Backend.register, [(0, _SAMPLE_BYTES)])
                write_s, read_s = call()(Objects.time_transfers, _SAMPLE_BYTES)
                status = replace(
                    status,
                    write_bytes_per_s=_SAMPLE_BYTES / write_s,
                    read_bytes_per_s=_SAMPLE_BYTES / read_s,
                )
    except (RemoteError, StoreError) as error:
        status = replace(status, error=str(error))
    return status


def _ping_s(call: Call) -> float:
    started = time.perf_counter()
    call(Backend.ping)
    return time.perf_counter() - started
