"""How many tokens a second one core uploads to a full bucket, with tiny pages of 16 tokens.

Pages are 4 KiB, so this is the fixed cost alone. Prompts of 32k tokens go sealed to MinIO, whose
bucket is at its cap of 32 MiB. The CPU time is that of the rank and its child process together, and
includes storing the pages in RAM.
"""

from __future__ import annotations

import time
from collections.abc import Iterator

import psutil

from benchmarks.support.measure import folders, new_keys
from benchmarks.support.results import Row, row
from tests.support.remotes import Minio
from tests.support.stores import SECRET
from ucm.store import PageFormat, Store, StoreOptions

FORMAT, PAGE_TOKENS, PAGES = PageFormat("kv", 4064), 16, 2048
CAP_BYTES = 32 << 20
WANTED_TOKENS_PER_S = 50_000


def tokens_per_s(store: Store, agent: psutil.Process) -> float:
    def cpu_s() -> float:
        return time.process_time() + sum(agent.cpu_times()[:2])

    keys, written_bytes, before_s = new_keys(PAGES), store.stats()["remote"].written_bytes, cpu_s()
    with store.shelf("bench", FORMAT).reserve(keys) as reservation:
        reservation.commit()
    assert store.flush(60)
    assert store.stats()["remote"].written_bytes - written_bytes == PAGES * FORMAT.part_bytes
    return PAGES * PAGE_TOKENS / (cpu_s() - before_s)


def run(long: bool) -> Iterator[Row]:
    filling = CAP_BYTES // (PAGES * FORMAT.part_bytes)
    with Minio() as server, folders() as (ram, _):
        remote = {"remote_url": server.url, "remote_size": CAP_BYTES, "secret": SECRET}
        with Store(StoreOptions(ram, 256 << 20, **remote), [FORMAT]) as store:
            assert store.remote.supervisor.wait_connected(60)
            agent = psutil.Process(store.remote.supervisor.agent_pid)
            found = [tokens_per_s(store, agent) for _ in range(filling + (15 if long else 5))]
    measure = "Uploads of one core to a full bucket"
    yield row(measure, "tokens/s", found[filling:], "the target", [WANTED_TOKENS_PER_S], 1)
