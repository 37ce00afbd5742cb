"""Reads from each remote server into RAM, against its fastest plain client and against LMCache.

ucm reads and verifies 256 MiB from Mooncake 0.3.13, Redis 7.0 and MinIO over TCP on loopback, and
the server shares the same cores. One rank reads its own heads, except from MinIO at TP 8, where
eight ranks share the pages. The plain clients read the same objects, and LMCache 0.5.6 as many
bytes in its own chunks of 256 tokens. Neither verifies anything.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from benchmarks.peers import lmcache_remote, plain_clients
from benchmarks.support.measure import fastest, interleave, rates
from benchmarks.support.remotes import Elsewhere, Host, servers
from benchmarks.support.results import Row, row
from tests.support.remotes.base import Remote


def compare(
    name: str, server: Remote, peers: Elsewhere, tp: int, size_bytes: int, runs: int
) -> Iterator[Row]:
    client = peers.make(plain_clients.CLIENTS[name], server.url, size_bytes)
    with Host(server.url, tp, size_bytes) as host:
        ways = {way: partial(client, "read_s", way, *host.objects()) for way in client("ways")}
        best = fastest(interleave(ways, 1))
        actions = {"ucm": host.stage_s, best: ways[best]}
        if lmcache_remote.PACKAGES.is_dir():
            lmcache = peers.make(lmcache_remote.LmcacheRemote, name, server.url, tp, size_bytes)
            actions["LMCache's connector"] = partial(lmcache, "read_s")
        if tp == 1:
            actions |= {way: ways[way] for way in ("obstore", "the AWS CRT") if way in ways}
        seconds = interleave(actions, runs)
    ours = rates(size_bytes, seconds.pop("ucm"))
    for peer, taken in seconds.items():
        target = 1 if peer.startswith("LMCache") else 0.85
        yield row(f"{name} to RAM, TP {tp}", "GB/s", ours, peer, rates(size_bytes, taken), target)


def run(long: bool) -> Iterator[Row]:
    size_bytes, runs = (512 << 20, 15) if long else (256 << 20, 5)
    with servers(6 * size_bytes) as started, Elsewhere() as peers:
        for name, server in started.items():
            for tp in (1, 8):
                yield from compare(name, server, peers, tp, size_bytes, runs)
