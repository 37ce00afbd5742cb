"""Time to first token after a long prefix, by where the prefix is found.

A client times the first streamed token after a cached prefix of 94 MB and one uncached token. The
tier of every hit is checked against the response and the log. The raw read is a direct read of as
many bytes from the same disk. Rechecks, which shorten one hit in a hundred, are off.
"""

from __future__ import annotations

import mmap
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from benchmarks.support.measure import PAGE_SIZE, fastest, interleave
from benchmarks.support.results import Row, row
from benchmarks.support.servers import generate, servers, store_options, wait_on_ssd
from tests.support import models
from tests.support.server import Server
from ucm.store import admin

PREFIX_TOKENS = 2048
SUFFIX_TOKENS = 1  # the least that SGLang computes, so the least for a load to hide behind
SETTLE_S = 0.05
RAW_SETTINGS = [(1, 16 << 20), (4, 4 << 20), (8, 2 << 20), (16, 1 << 20)]  # threads, block bytes
TIERS = ("host", "disk", "remote")


class Prefix:
    """A new prompt on a server. Each method puts its pages in one place and times a request."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._ids = models.prompt(PREFIX_TOKENS + SUFFIX_TOKENS)
        self._output_ids: list[int] = []
        self.loaded_bytes = 0

    def recompute_s(self) -> float:
        """Comes first, and leaves the prefix on the device, in RAM and on SSD."""
        self._server.flush()
        admin.clear(store_options(self._server))
        elapsed_s = self._first_token_s(None)
        wait_on_ssd(self._server, PREFIX_TOKENS // PAGE_SIZE)
        return elapsed_s

    def device_s(self) -> float:
        return self._first_token_s("device")

    def ram_s(self) -> float:
        self._server.flush()
        return self._first_token_s("host")

    def ssd_s(self) -> float:
        self._server.flush()
        admin.clear(store_options(self._server), ["host"])
        return self._first_token_s("disk")

    def _first_token_s(self, place: str | None) -> float:
        log = self._server.log.from_now()
        time.sleep(SETTLE_S)
        result = generate(self._server, self._ids, 1)
        reply = result.reply
        tokens = {name: PREFIX_TOKENS * (name == place) for name in ("device", *TIERS)}
        expected = tokens["device"], tokens["host"] + tokens["disk"]
        assert (reply.device_tokens, reply.external_tokens) == expected, (place, reply.details)
        [match] = log.wait("CacheMatch", request_id=reply.rid)
        assert (match["hit_hbm_tokens"], match["hit_external_tokens"]) == expected, match.message
        if place in TIERS:
            [load] = log.wait("CacheLoad", kind="load_completed", request_id=reply.rid)
            assert all(load[f"{tier}_tokens"] == tokens[tier] for tier in TIERS), load.message
            self.loaded_bytes = load["bytes"]
        if place is not None:  # A recompute rounds differently from a hit.
            self._output_ids = self._output_ids or reply.output_ids
            assert reply.output_ids == self._output_ids, "two hits gave different tokens"
        return result.first_token_s


@contextmanager
def raw_reader(path: Path, size_bytes: int) -> Iterator[Callable[[], float]]:
    """Times a cold read of so many random bytes into RAM, with the best of a few settings."""
    with path.open("wb") as file:
        file.write(os.urandom(size_bytes))
        os.fsync(file.fileno())
    memory = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    view = memoryview(memory)

    def read_s(pool: ThreadPoolExecutor, block_bytes: int) -> float:
        def read(at: int) -> int:
            return os.preadv(descriptor, [view[at : at + block_bytes]], at)

        started_s = time.perf_counter()
        assert sum(pool.map(read, range(0, size_bytes, block_bytes))) == size_bytes
        return time.perf_counter() - started_s

    with ExitStack() as stack:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
        stack.callback(os.close, descriptor)
        readers = {
            str(threads): partial(read_s, stack.enter_context(ThreadPoolExecutor(threads)), block)
            for threads, block in RAW_SETTINGS
        }
        yield readers[fastest(interleave(readers, 2))]


def measure(prefixes: int, rounds: int) -> dict[str, list[float]]:
    """Milliseconds, for `rounds` interleaved rounds on each prefix."""
    samples_ms: dict[str, list[float]] = defaultdict(list)
    with (
        servers(2 * PREFIX_TOKENS, "variable", UCM_RECHECK_RATE="0") as [server],
        ExitStack() as stack,
    ):
        raw_s = None
        for _ in range(prefixes):
            prefix = Prefix(server)
            samples_ms["recompute"].append(1000 * prefix.recompute_s())
            if raw_s is None:
                prefix.ram_s()
                path = store_options(server).disk_paths[0] / "raw"
                raw_s = stack.enter_context(raw_reader(path, prefix.loaded_bytes))
            actions = {"device": prefix.device_s, "RAM": prefix.ram_s, "SSD": prefix.ssd_s}
            for name, seconds in interleave(actions | {"raw": raw_s}, rounds).items():
                samples_ms[name] += [1000 * each for each in seconds]
    return samples_ms


def run(long: bool) -> list[Row]:
    ms = measure(*((2, 18) if long else (1, 11)))
    pairs = zip(ms["device"], ms["raw"], strict=True)
    allowed = [1.15 * device + 1.2 * raw for device, raw in pairs]
    ram, ssd = (f"First token, {PREFIX_TOKENS:,}-token prefix {at}" for at in ("in RAM", "on SSD"))
    device = "a hit in SGLang's own cache", ms["device"]
    return [
        row(ram, "ms", ms["RAM"], *device, 1.15, at_most=True),
        row(ssd, "ms", ms["SSD"], *device, at_most=True),
        row(ssd, "ms", ms["SSD"], "1.15 such hits plus 1.2 raw reads", allowed, 1, at_most=True),
        row("First token, the prefix recomputed on one CPU thread", "ms", ms["recompute"]),
    ]
