"""What asking the remote tier adds to the first token of a request that misses.

Two real servers with a tiny model get new prompts. One has no remote tier, and the other reaches it
through a relay that adds 5 ms. A miss asks one question, so a plain client's round trip is left
out. The rest is the cost of handing the question to a thread and a client process, and of polling
for the answer. With S3, signing and sending the request add to that.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.peers import plain_clients
from benchmarks.support.measure import interleave
from benchmarks.support.remotes import Elsewhere, Link, servers
from benchmarks.support.results import Row, row
from tests.support import models
from tests.support.remotes import loopback_library
from tests.support.remotes.minio import CLIENT_ENV
from tests.support.server import Server
from tests.support.steering import SteeredServer
from tests.support.stores import SECRET

LINK_DELAY_S = 0.005
PROMPT_TOKENS = 200
ALLOWED_MS = 2


def first_token_ms(server: Server) -> float:
    ids = models.prompt(PROMPT_TOKENS)
    time.sleep(0.08)  # the uploads of the last request compete for the same cores
    started_s = time.perf_counter()
    reply = server.generate(ids, 1)
    elapsed_s = time.perf_counter() - started_s
    assert reply.cached_tokens == 0
    return elapsed_s * 1e3


def round_trip_ms(client: Callable[..., float]) -> float:
    time.sleep(0.04)
    return client("round_trip_s") * 1e3


def steered() -> SteeredServer:
    # An idle scheduler spins, and would take one of the cores from the server that is measured.
    server = SteeredServer(flags=["--admin-api-key", "bench", "--sleep-on-idle"])
    server.headers["Authorization"] = "Bearer bench"
    return server


def run(long: bool) -> Iterator[Row]:
    with (
        steered() as plain,
        steered() as server,
        servers(512 << 20) as started,
        Elsewhere() as links,  # apart from the clients, since Mooncake connects with the GIL held
        Elsewhere() as peers,
    ):
        for name, remote in started.items():
            link = links.make(Link, remote.port, LINK_DELAY_S)
            url = link("url_for", remote.url, remote.port)
            server.reopen(
                UCM_REMOTE_URL=url, UCM_SECRET=SECRET, LD_PRELOAD=loopback_library(), **CLIENT_ENV
            )
            client = peers.make(plain_clients.CLIENTS[name], url, 4096)
            while not remote.names():  # it has connected
                first_token_ms(server)
            actions = {"on": partial(first_token_ms, server), "off": partial(first_token_ms, plain)}
            ms = interleave(actions | {"trip": partial(round_trip_ms, client)}, 200 if long else 40)
            assert " is off: " not in server.log.text
            trip_ms = statistics.median(ms["trip"])
            added = [on - off - trip_ms for on, off in zip(ms["on"], ms["off"], strict=True)]
            measure = f"First token on a miss in {name}, beyond a round trip of {trip_ms:.1f} ms"
            yield row(measure, "ms", added, "the limit", [ALLOWED_MS], 1, at_most=True)
