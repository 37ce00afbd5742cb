"""What a slow link adds to reading a prefix of 32k tokens from each remote server.

ucm reads through a relay, with and without a delay of 20 ms on each request. At TP 1 the model has
an eighth of the layers, so that the prefix is 512 MiB. Mooncake's relay delays only its master.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from benchmarks.support.measure import HEADS, PART_BYTES, interleave
from benchmarks.support.remotes import Elsewhere, Host, Link, servers
from benchmarks.support.results import Row, row

DELAY_S = 0.020
PAGES = 512


def run(long: bool) -> Iterator[Row]:
    size_bytes, runs = PAGES * PART_BYTES, 15 if long else 5
    with servers(4 * size_bytes) as started, Elsewhere() as elsewhere:
        for name, server in started.items():
            link = elsewhere.make(Link, server.port)

            def stage_s(host: Host, delay_s: float, link=link) -> float:
                link("delay", delay_s)
                return host.stage_s()

            # Both TP sizes make the same requests of S3.
            for tp in (1,) if name == "MinIO" else (1, 8):
                link("delay", 0.0)
                url, part_bytes = link("url_for", server.url, server.port), PART_BYTES * tp // HEADS
                with Host(url, tp, size_bytes, part_bytes) as host:
                    actions = {delay: partial(stage_s, host, delay) for delay in (DELAY_S, 0.0)}
                    slow, fast = interleave(actions, runs).values()
                added = [(far - near) / DELAY_S for far, near in zip(slow, fast, strict=True)]
                measure = f"Added by a delay of 20 ms, {name}, TP {tp}"
                yield row(measure, "round trips", added, "the limit", [5], 1, at_most=True)
