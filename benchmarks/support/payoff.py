"""A real server whose SSD or remote tier is slowed to a multiple of the time of recomputing.

The server restores prefixes of 64 pages, or 1,024 tokens, from one lower tier, which a preloaded
library slows.
ucm runs with UCM_STAGE_TIMEOUT_MS=auto, and begins each speed without knowing any rate. It is
compared with the better of two fixed policies on the same server: "never load" has no lower tier,
and "always load" has a deadline of ten minutes.

An idle server gets one request at a time, and ucm is timed from the fourth on. A saturated one gets
twelve at once. ucm can beat both policies, because it computes some pages while it reads others.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import statistics
import struct
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.support.measure import BUILD, folders, timed
from benchmarks.support.results import Row, row
from benchmarks.support.servers import CPU_FLAGS
from tests.support import models
from tests.support.steering import SteeredServer
from tests.support.stores import SECRET
from tests.support.vllm_server import VllmServer
from ucm.store import StoreOptions, admin

PREFIX_TOKENS, PAGE_SIZE, PROMPTS = 1024, 16, 12
SPEEDS = {"1/8": 1 / 8, "1/2": 1 / 2, "1": 1, "2": 2, "8": 8}
TARGETS = {"1/8": 1.05, "1/2": 0.8, "1": 0.65, "2": 0.8, "8": 1.05}
UNTIMED_REQUESTS = 3
TIER_BYTES = 128 << 20
# One server plays every policy. "never" has no lower tier; the others differ in the deadline.
DEADLINES = {"auto": "auto", "always": 600_000, "never": "auto"}

SETTLE = {
    SteeredServer: "scheduler.tree_cache.linker.cache_linker.cache.store.flush(60)",
    VllmServer: "in_workers('connector.ucm_worker.cache.store.flush(60)')",
}
# A real model's prefix takes dozens of a remote's batches. This model's would fit into one.
SMALL_BATCHES = """
from ucm.store.remote.reader import RemoteTransfer
patch(RemoteTransfer, "_batch_pages", lambda *_: 2)
"""


class SlowedServer:
    """It has stored `PROMPTS` prefixes in its one lower tier."""

    def __init__(self, server: SteeredServer, speed: mmap.mmap, ram: Path, tier: dict) -> None:
        self._server, self._speed, self._tier = server, speed, tier
        self._ram = StoreOptions(ram, TIER_BYTES, (), 0)
        self._prompts = [models.prompt(PREFIX_TOKENS + 1) for _ in range(PROMPTS)]
        self._next = 0
        server.inject(SMALL_BATCHES)
        self._reopen("always")
        for ids in self._prompts:
            server.generate(ids, 1)
        page_bytes = server.log.events("CacheConfig")[-1]["page_bytes"]
        self._prefix_bytes = PREFIX_TOKENS // PAGE_SIZE * page_bytes
        server.inject(SETTLE[type(server)])
        self.use("never", 0)
        self.recompute_s = statistics.median(self.first_token_s() for _ in range(5))

    def use(self, policy: str, ratio: float) -> None:
        """Opens ucm anew, so it knows no rate. It then computes new prompts, as any server has."""
        self.set_ratio(0)
        self._reopen(policy)
        for tokens in (PREFIX_TOKENS + 1, 8):
            self._server.generate(models.prompt(tokens), 1)
        self._server.inject(SETTLE[type(self._server)])
        self.set_ratio(ratio)

    def set_ratio(self, ratio: float) -> None:
        bytes_per_s = self._prefix_bytes / (ratio * self.recompute_s) if ratio else 0
        self._speed[:] = struct.pack("qq", int(bytes_per_s), 0)

    def first_token_s(self) -> float:
        self._empty()
        self._next += 1
        started_s = time.perf_counter()
        self.last = self._server.generate(self._prompts[self._next % PROMPTS], 1)
        return time.perf_counter() - started_s

    def requests_per_s(self) -> float:
        """All prompts at once."""
        self._empty()
        return PROMPTS / timed(lambda: self._server.generate_many(self._prompts, 1))

    def _empty(self) -> None:
        """Waits for the reads that the last request gave up, and empties the device and RAM."""
        self._server.flush()
        while (busy_s := struct.unpack("qq", self._speed)[1] / 1e9 - time.monotonic()) > -0.005:
            time.sleep(max(busy_s, 0) + 0.005)
        admin.clear(self._ram, ["host"])

    def _reopen(self, policy: str) -> None:
        tiers = {"UCM_DISK_SIZE": 0, "UCM_REMOTE_URL": "off"}
        tiers |= {} if policy == "never" else self._tier
        self._server.reopen(UCM_STAGE_TIMEOUT_MS=DEADLINES[policy], **tiers)


def _server(engine: str, model: models.Model, env: dict) -> SteeredServer:
    """A CPU runs one step at a time, so neither engine plans ahead."""
    pool_tokens, chunk_tokens = 2 * PROMPTS * PREFIX_TOKENS, 2 * PREFIX_TOKENS
    if engine == "vllm":
        flags = ["--no-async-scheduling", "--num-gpu-blocks-override", pool_tokens // PAGE_SIZE]
        flags += ["--max-num-batched-tokens", chunk_tokens, "--dtype", "float32"]
        return VllmServer(model, flags, env=env, page_size=PAGE_SIZE)
    flags = [*CPU_FLAGS, "--max-total-tokens", pool_tokens]
    flags += ["--chunked-prefill-size", chunk_tokens, "--admin-api-key", "benchmark"]
    server = SteeredServer(model, flags, env=env, page_size=PAGE_SIZE)
    server.headers["Authorization"] = "Bearer benchmark"
    return server


@contextlib.contextmanager
def slowed_server(tier: str, engine: str) -> Iterator[SlowedServer]:
    library, source = BUILD / "throttle.so", Path(__file__).with_name("throttle.cpp")
    model = models.llama(hidden_size=256, intermediate_size=1024, num_key_value_heads=2)
    with folders() as (ram, slow), (slow / "speed").open("w+b") as file:
        compiler = [os.environ.get("CXX", "c++"), "-O2", "-shared", "-fPIC", "-Wall", "-Werror"]
        subprocess.run([*compiler, "-o", library, source], check=True)
        file.truncate(16)
        env = {"LD_PRELOAD": library, "THROTTLED_DIR": slow, "UCM_DISK_PATH": slow / "ssd"}
        env |= {"UCM_HOST_PATH": ram, "UCM_HOST_SIZE": TIER_BYTES, "UCM_DISK_SIZE": 0}
        settings = {"UCM_DISK_SIZE": 4 * TIER_BYTES}
        if tier == "remote":
            (slow / "remote").mkdir()
            settings = {"UCM_REMOTE_URL": (slow / "remote").as_uri(), "UCM_SECRET": SECRET}
        server = _server(engine, model, env)
        with server, mmap.mmap(file.fileno(), 16) as speed:
            yield SlowedServer(server, speed, ram, settings)


def compare(server: SlowedServer, name: str, requests: int, bursts: int) -> list[Row]:
    """A policy that must lose by a factor of two or more is timed once, to keep the run short."""
    ratio = SPEEDS[name]
    first_ms, rates = {}, {}
    for policy in ("never", "auto", "always"):
        loses = ratio >= 2 if policy == "always" else policy == "never" and ratio <= 1 / 2
        server.use(policy, ratio)
        for _ in range(UNTIMED_REQUESTS if policy == "auto" else not loses):
            server.first_token_s()
        first_ms[policy] = [1000 * server.first_token_s() for _ in range(1 if loses else requests)]
        if not (loses and policy == "always" and ratio > 2):
            rates[policy] = [server.requests_per_s() for _ in range(1 if loses else bursts)]
    quickest = min(("never", "always"), key=lambda policy: statistics.median(first_ms[policy]))
    busiest = max(rates.keys() - {"auto"}, key=lambda policy: statistics.median(rates[policy]))
    when = f"a load takes {name} of the time of recomputing"
    idle = f"First token, idle; {when}", "ms", first_ms["auto"]
    busy = f"Throughput, saturated; {when}", "requests/s", rates["auto"]
    return [
        row(*idle, f"{quickest} load", first_ms[quickest], TARGETS[name], at_most=True),
        row(*busy, f"{busiest} load", rates[busiest], 0.97),
    ]


def recovery_s(server: SlowedServer) -> float:
    """From the moment that a tier turns from the slowest speed to the fastest, to a hit of 3/4."""
    server.set_ratio(max(SPEEDS.values()))
    for _ in range(UNTIMED_REQUESTS):
        server.first_token_s()
    assert server.last.external_tokens < PREFIX_TOKENS / 2, "the slow tier is still used"
    server.set_ratio(min(SPEEDS.values()))
    started_s = time.perf_counter()
    while server.last.external_tokens < PREFIX_TOKENS * 3 / 4:
        assert time.perf_counter() - started_s < 60, "the hits have not come back"
        server.first_token_s()
    return time.perf_counter() - started_s


def measure(tier: str, long: bool, engine: str = "sglang") -> list[Row]:
    requests, bursts, recoveries = (15, 5, 3) if long else (7, 2, 1)
    with slowed_server(tier, engine) as server:
        rows = [each for name in SPEEDS for each in compare(server, name, requests, bursts)]
        server.use("auto", 0)
        seconds = [recovery_s(server) for _ in range(recoveries)]
    back = "Hits are back after a slow tier turns fast"
    return [*rows[::2], *rows[1::2], row(back, "s", seconds, "10 s", [10], 1, at_most=True)]
