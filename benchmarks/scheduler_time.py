"""The time that ucm adds to SGLang's scheduler thread, for one long request and for an idle step.

Two ranks, each a process, make the scheduler's calls on SGLang's real radix tree: once with ucm
attached and once without. The difference holds everything that the switch brings, whether the code
is ucm's or SGLang's. The CUDA copy path runs on a stand-in for the driver, which copies nothing.

That counts lookups, INFO logs, page hashing, the ranks' votes, and ucm's work for each launch,
event and layer wait. A vote includes the wait for the other rank, which on two cores may be waiting
for a core. It leaves out the time inside CuPy, torch and the driver and the wait for a load's
verdict, which need a GPU, and the SSD's reads, which other threads do. The pages have 32 layers but
few bytes, since this thread never touches the bytes.
"""

from __future__ import annotations

import contextlib
import io
import multiprocessing
import os
import threading
import time
import uuid
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from sglang.srt.managers.schedule_batch import Req
from sglang.srt.mem_cache import utils as sglang_hashing
from sglang.srt.mem_cache.base_prefix_cache import InsertParams
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.sampling.sampling_params import SamplingParams

from benchmarks.peers import radix_tree
from benchmarks.support.measure import LAYERS, PAGE_SIZE, folders
from benchmarks.support.results import Row, row
from tests.support import fake_gpu, models
from ucm.integration.sglang.ranks import Replica
from ucm.store import admin

TOKENS = 32 * 1024
CHUNK_TOKENS = 8192
RANKS = 2
FORWARD_S = 0.02  # between two steps, for ucm's own threads to do their work
IDLE_STEPS = 5000
REQUEST_LIMIT_MS = 2.0
IDLE_LIMIT_US = 20.0
# The cases in order, for one prompt, and the tiers to clear after each.
CASES = {"miss": [], "RAM hit": ["host"], "SSD hit": ["host", "disk"]}


class Meter:
    """Adds up this thread's time in scheduler steps, and in named kinds of call within them."""

    def __init__(self) -> None:
        self.totals: Counter[str] = Counter()
        self._open: set[str] = set()
        self._thread = threading.get_ident()

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        time.sleep(FORWARD_S)
        torch.distributed.barrier()  # A forward pass, too, leaves the ranks in step.
        with self.timing("all"):
            yield

    @contextlib.contextmanager
    def timing(self, kind: str) -> Iterator[None]:
        self._open.add(kind)
        started_s = time.perf_counter()
        yield
        self.totals[kind] += 1e3 * (time.perf_counter() - started_s)
        self.totals[f"{kind} calls"] += 1
        self._open.remove(kind)

    def watch(self, kind: str, owner: Any, name: str) -> None:
        function = getattr(owner, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            is_ours = threading.get_ident() == self._thread
            if not is_ours or "all" not in self._open or kind in self._open:
                return function(*args, **kwargs)
            with self.timing(kind):
                return function(*args, **kwargs)

        setattr(owner, name, call)


def admit(tree: Any, meter: Meter, req: Any) -> None:
    """Takes the request from its arrival to its match, in as many steps as it is held for."""
    has_arrived = False
    while True:
        with meter.step():
            if tree.linker and not has_arrived:
                tree.linker.prefetch(req)
                has_arrived = True
            if tree.linker:
                tree.check_hicache_events()
            if not tree.linker or tree.check_prefetch_progress(req.cache_request_handle):
                req.init_next_round_input(tree)
                return


def forward(tree: Any, meter: Meter) -> None:
    """Starts a batch's loads, waits for K and V of every layer, and takes the loads' verdict."""
    counter = tree.linker.layer_done_counter
    index = tree.ready_to_load_host_cache()
    with meter.timing("launches"):
        counter.set_consumer(index)
        for layer in range(2 * LAYERS):
            counter.wait_until(layer // 2)
    assert tree.linker.finish_loads() == []


def on_behalf_of(tree: Any, req: Any, tokens: int) -> contextlib.AbstractContextManager[None]:
    """ucm stores only what enters the tree for a request."""
    if not tree.linker:
        return contextlib.nullcontext()
    return tree.linker.cache_linker.offers.on_behalf_of(req.ucm_ticket, tokens)


def serve(tree: Any, meter: Meter, ids: array[int], hits: bool) -> Counter[str]:
    """One request, until its offloads have ended. Without ucm, a hit is a prefill in one chunk."""
    meter.totals = Counter()
    params = SamplingParams(custom_params={"ucm": {"store": True}})
    req = Req(uuid.uuid4().hex, "", ids + array("q", [1]), params)
    admit(tree, meter, req)
    assert req.host_hit_length == (TOKENS if hits and tree.linker else 0)
    chunk_tokens = TOKENS if hits else CHUNK_TOKENS
    for end in range(chunk_tokens, TOKENS + 1, chunk_tokens):
        key = RadixKey(ids[:end])
        with meter.step():
            if req.host_hit_length:
                tree.linker.load_back(req)
                slots = tree.linker.private_load_indices[req.rid]
            elif end == chunk_tokens:
                slots = tree.token_to_kv_pool_allocator.alloc(TOKENS)
            if tree.linker:
                tree.check_hicache_events()
                forward(tree, meter)
            with on_behalf_of(tree, req, end):
                tree.insert(
                    InsertParams(key=key, value=slots[:end], prev_prefix_len=end - chunk_tokens)
                )
    while tree.linker and tree.linker.pending_offloads:
        with meter.step():
            tree.check_hicache_events()
    tree.reset()
    tree.token_to_kv_pool_allocator.clear()
    return meter.totals


def idle_step_us(tree: Any) -> float:
    started_s = time.perf_counter()
    for _ in range(IDLE_STEPS):
        tree.check_hicache_events()
    return (time.perf_counter() - started_s) / IDLE_STEPS * 1e6


def cuda_path_opener(meter: Meter) -> Callable[..., Any]:
    def open_copier(layouts: Any, host: Any, num_layers: int, *_: Any, **__: Any) -> Any:
        gpu = fake_gpu.FakeGpu()
        copier = gpu.open(layouts, host, num_layers, copy_path="cuda")
        gpu.run_kernel = lambda *_: None  # The start-up round trip has passed.
        for name in ("fence", "load", "fence_and_load"):
            meter.watch("launches", copier, name)
        meter.watch("driver", fake_gpu.Stream, "enqueue")
        return copier

    return open_copier


def run_rank(rendezvous: Path, runs: int, rank: int) -> dict[str, list[Any]]:
    torch.set_num_threads(1)
    models.llama(num_key_value_heads=1)  # Within a process group, only rank 0 could save it.
    torch.manual_seed(0)  # The ranks must see the same prompts.
    torch.distributed.init_process_group("gloo", rendezvous.as_uri(), world_size=RANKS, rank=rank)
    meter, samples = Meter(), defaultdict(list)
    meter.watch("votes", Replica, "minimum")
    meter.watch("votes", Replica, "all_reduce")
    meter.watch("hashing", sglang_hashing, "get_native_hash")
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch("ucm.transfer.open_copier", cuda_path_opener(meter)))
        from tests.support import engine as support

        in_group = partial(CacheInitParams, tp_cache_group=torch.distributed.group.WORLD)
        stack.enter_context(mock.patch.object(support, "CacheInitParams", in_group))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        ram, disk = stack.enter_context(folders())
        tiers = {"host_path": ram, "host_size": "128MiB", "disk_path": disk, "disk_size": "128MiB"}
        shape = {"page_size": PAGE_SIZE, "layers": LAYERS, "heads": 1, "head_dim": 4}
        engine = stack.enter_context(
            support.Engine(tiers, tokens=TOKENS + PAGE_SIZE, recheck_rate=1e-9, **shape)
        )
        engine.linker.cache.requests.recheck_first(0)  # Each hit is drawn for, and stays whole.
        plain = radix_tree.new_tree(TOKENS + PAGE_SIZE)
        for _ in range(runs + 1):
            ids = radix_tree.new_prompt(TOKENS)
            samples["idle"].append(idle_step_us(engine.tree))
            for case, then_clear in CASES.items():
                samples[f"{case}, plain"].append(serve(plain, meter, ids, case != "miss"))
                samples[case].append(serve(engine.tree, meter, ids, case != "miss"))
                assert engine.store.flush(120)
                if then_clear:
                    admin.clear(engine.store.options, then_clear)
    return {name: taken[1:] for name, taken in samples.items()}


def run(long: bool) -> Iterator[Row]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    fork = multiprocessing.get_context("fork")
    with folders() as (_, disk), ProcessPoolExecutor(RANKS, fork) as ranks:
        each_rank = partial(run_rank, disk / "ranks", 41 if long else 15)
        samples, *_ = ranks.map(each_rank, range(RANKS))
    for case in CASES:
        pairs = zip(samples[case], samples[f"{case}, plain"], strict=True)
        added = [ours["all"] - plain["all"] for ours, plain in pairs]
        measure = f"Scheduler time added to a 32k-token {case}"
        limit = "a fixed limit", [REQUEST_LIMIT_MS], 1
        yield row(measure, "ms", added, *limit, at_most=True)
    for measure, unit, kind in (
        ("page hashing", "ms", "hashing"),
        ("votes between the ranks", "ms", "votes"),
        ("votes between the ranks", "count", "votes calls"),
        ("launches and layer waits, without the driver", "ms", "launches"),
        ("launches, event records and waits for the driver", "count", "driver calls"),
    ):
        figures = [each[kind] for each in samples["RAM hit"]]
        assert all(figures), f"no {measure} were seen"
        yield row(f"Within the RAM hit: {measure}", unit, figures)
    limit = "a fixed limit", [IDLE_LIMIT_US], 1
    yield row("Scheduler time in an idle step", "µs", samples["idle"], *limit, at_most=True)
