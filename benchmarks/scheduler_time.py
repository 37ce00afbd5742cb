"""Scheduler-thread time in ucm's code, for one 32k-token request and for an idle step.

SGLang's real tree and pool are driven as its scheduler drives them, with the pool that one rank of
TP 8 holds and INFO logs. The extra device match that ucm asks of SGLang counts as ours; page
hashing does not, as SGLang does it once with any linker. Nor does waiting for the copy or the SSD,
which overlaps other work, or the ranks' vote, since there is one process. A request that has waited
behind other batches gets a second look, which has a row of its own.

The limit applies to the thread's CPU time. Elapsed time is given too: where cores are few, it also
holds the moments for which the kernel hands this core to the copy thread that was just woken.
"""

from __future__ import annotations

import contextlib
import io
import json
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.measure import HEAD_DIM, HEADS, LAYERS, PAGE_SIZE, Row, folders, row

TOKENS = 32 * 1024
CHUNK_TOKENS = 8192
TP = 8
IDLE_STEPS = 20_000
REQUEST_LIMIT_MS = 2.0
IDLE_LIMIT_US = 20.0

# In order, for one prompt: tokens that hit, whether it waits, and the tiers to clear afterwards.
CASES: dict[str, tuple[int, bool, list[str]]] = {
    "miss": (0, False, []),
    "RAM hit": (TOKENS, False, []),
    "RAM hit after waiting": (TOKENS, True, ["host"]),
    "SSD hit": (TOKENS, False, ["host", "disk"]),
}


class Meter:
    """Adds up (CPU, elapsed) seconds inside the functions it watches; nested calls count once."""

    def __init__(self) -> None:
        self.total_s = np.zeros(2)
        self._is_running = False

    def timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if self._is_running:
                return function(*args, **kwargs)
            self._is_running = True
            cpu_s, wall_s = time.thread_time(), time.perf_counter()
            result = function(*args, **kwargs)
            wall_s, cpu_s = time.perf_counter() - wall_s, time.thread_time() - cpu_s
            self.total_s += cpu_s, wall_s
            self._is_running = False
            return result

        return call

    def watch(self, owner: Any, *names: str) -> None:
        for name in names:
            setattr(owner, name, self.timed(getattr(owner, name)))

    def exclude(self, owner: Any, name: str) -> None:
        method = getattr(owner, name)

        def call(*args: Any) -> Any:
            cpu_s, wall_s = time.thread_time(), time.perf_counter()
            result = method(*args)
            if self._is_running:
                self.total_s -= time.thread_time() - cpu_s, time.perf_counter() - wall_s
            return result

        setattr(owner, name, call)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before_s = self.total_s.copy()
        yield
        self.total_s = before_s


def forward(counter: Any, index: int) -> None:
    counter.set_consumer(index)
    for layer in range(LAYERS):
        counter.wait_until(layer)  # for K
        counter.wait_until(layer)  # and for V


def serve(engine: Any, meter: Meter, ids: list[int], expected_hit: int, waits: bool) -> Any:
    """One request from enqueue to the acks of its offloads. Returns our (CPU, elapsed) ms."""
    meter.total_s = np.zeros(2)
    req = engine.request(ids)
    req.refresh_fill_ids()  # like hashing, done once by whichever match comes first
    engine.tree.linker.prefetch(req)
    with meter.paused():
        while not engine.linker.admission._stagings.is_done(req.rid):
            time.sleep(0.002)
        if waits:
            engine.run_batch()
    assert engine.match(req) == expected_hit
    if expected_hit:
        slots = engine.queue_load(req)
        index = engine.tree.ready_to_load_host_cache()
        counter = engine.linker.layer_done_counter
        counter._loads[index].finish()
        meter.timed(forward)(counter, index)
        assert engine.tree.linker.finish_loads() == []
        engine.insert(ids, slots)
    else:
        slots = engine.allocator.alloc(TOKENS)
        for end in range(CHUNK_TOKENS, TOKENS + 1, CHUNK_TOKENS):
            engine.run_batch()
            engine.insert(ids[:end], slots[:end], known_tokens=end - CHUNK_TOKENS)
            engine.settle()
    engine.settle()
    return meter.total_s * 1e3


def idle_step_us(engine: Any) -> float:
    """The whole of SGLang's patched per-step poll, its own part included."""
    started_s = time.perf_counter()
    for _ in range(IDLE_STEPS):
        engine.tree.check_hicache_events()
    return (time.perf_counter() - started_s) / IDLE_STEPS * 1e6


def measure(engine: Any, runs: int) -> tuple[dict[str, list[Any]], list[float]]:
    from tests.support.models import prompt
    from ucm.store import admin

    idle_us = [idle_step_us(engine) for _ in range(runs)]
    linker, meter = engine.linker, Meter()
    meter.watch(linker, "step", "lookup", "load", "offload", "num_completed_offloads")
    meter.watch(linker, "start_layer_wise_loading", "finish_layer_wise_loading")
    meter.watch(linker, "pop_completed_offload")
    meter.watch(linker.admission, "enqueue", "may_admit")
    meter.watch(linker._events, "matched")
    meter.exclude(engine.tree.linker, "_tail_hashes")
    taken_ms: dict[str, list[Any]] = {case: [] for case in CASES}
    for _ in range(runs + 1):
        ids = prompt(TOKENS)
        for case, (hit_tokens, waits, then_clear) in CASES.items():
            taken_ms[case].append(serve(engine, meter, ids, hit_tokens, waits))
            assert engine.store.flush(120)
            engine.tree.reset()
            engine.allocator.clear()
            if then_clear:
                admin.clear(engine.store.options, then_clear)
    return {case: samples[1:] for case, samples in taken_ms.items()}, idle_us


def run(quick: bool) -> list[Row]:
    from tests.support.engine import Engine

    with (
        folders() as (ram, disk),
        contextlib.redirect_stdout(io.StringIO()),
        Engine(
            {"host_path": ram, "host_size": "768MiB", "disk_path": disk, "disk_size": "1GiB"},
            tokens=TOKENS + PAGE_SIZE,
            page_size=PAGE_SIZE,
            layers=LAYERS,
            heads=HEADS // TP,
            head_dim=HEAD_DIM,
        ) as engine,
    ):
        taken_ms, idle_us = measure(engine, runs=3 if quick else 7)
    rows = []
    for case, samples in taken_ms.items():
        name = f"Scheduler thread, 32k-token request at TP 8, {case}"
        cpu_ms, elapsed_ms = np.array(samples).T.tolist()
        rows.append(row(name, "ms", cpu_ms, "the limit", [REQUEST_LIMIT_MS], 1, at_most=True))
        rows.append(row(f"{name}, elapsed", "ms", elapsed_ms, "its CPU time", cpu_ms, at_most=True))
    name = "Scheduler thread, idle step"
    return [*rows, row(name, "µs", idle_us, "the limit", [IDLE_LIMIT_US], 1, at_most=True)]


if __name__ == "__main__":
    for result in run(quick=False):
        print(json.dumps(result))
