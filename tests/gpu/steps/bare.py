"""ucm's cache, store and copier under a plain torch model, for a GPU host that has no engine.

    ranks        Eight processes register one RAM tier at once, and each loads another's pages.
    first-token  A prefix is computed, restored from RAM and restored from SSD, with equal logits.
    burst        64 hits load at once beside decoding, with no allocation and no wait.

A prompt is a prefix and TAIL_TOKENS more, which have a forward pass of their own even when the
prefix is computed, so that all three ways give the same bits. The time to the first token runs from
the request's arrival until its logits are on the CPU. The first run of each way is not counted.
"""

import functools
import multiprocessing
import tempfile
import time
import uuid
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from threading import BrokenBarrierError
from unittest import mock

import torch

from tests.gpu.machine import open_machine
from tests.gpu.steps.scale import tier_bytes
from tests.gpu.transformer import DecodeStep, KvPool, Shape, Transformer
from ucm.cache.base import Outcome, PageRun, Pool, Prefix, Ticket, open_cache, read_wishes
from ucm.config import load_settings
from ucm.identity import Namespace
from ucm.ranks import Ranks
from ucm.store import PageFormat, admin
from ucm.telemetry.events import Events
from ucm.transfer.cuda.gpu import Gpu

RANKS, HITS, DECODING, TAIL_TOKENS = 8, 64, 8, 2
PATIENCE_S = 180


@dataclass(frozen=True)
class Sizes:
    shape: Shape
    prefixes: tuple
    hit_tokens: int  # of each hit of the burst; a sequence that decodes beside it has as many
    tier: str
    repeats: int


REAL = Sizes(Shape(), (2048, 8192, 32768), 512, "12GiB", 3)
REHEARSED = Sizes(Shape(2, 4, 2, 16, 64, 256, 4, torch.float32), (16, 64), 4, "16MiB", 1)


def cases(run):
    sizes = REHEARSED if run.is_rehearsal else REAL
    return {
        "ranks": functools.partial(check_ranks, run, sizes),
        "first-token": functools.partial(check_first_tokens, run, sizes),
        "burst": functools.partial(check_burst, run, sizes),
    }


class Rank:
    """What an engine's integration does with the cache, for one pool."""

    def __init__(self, machine, kv, settings, number=0):
        self.machine, self.page_size = machine, kv.page_size
        layout = kv.layout
        page_format = PageFormat("kv", layout.part_bytes, layout.parts)
        self.pool = Pool(layout, page_format, range(layout.parts), "kv")
        namespace = Namespace.of("gpu-check", {"weights": "random"})
        self.cache = open_cache(
            load_settings(settings),
            [self.pool],
            len(kv.rows),
            lambda: namespace,
            Events(Ranks(dp_rank=number), kv.page_size),
            replica_id=number,
            open_copier=self._open_copier,
        )

    def _open_copier(self, layouts, host, num_layers, *_, **__):
        # The tuner would copy for minutes through the host build of the kernels.
        blocks = None if self.machine.device.type == "cuda" else 2
        self.copier = self.machine.open(layouts, host, num_layers, "cuda", blocks)
        return self.copier

    def store(self, keys, slots):
        label = read_wishes(None, None).label
        offload = self.cache.copies.offload([PageRun(self.pool, keys, slots)], label)
        self.cache.copies.drain()
        assert offload.is_stored, "the pages were not stored"

    def prepare(self, keys, slots, tier="host"):
        """Takes a request from its arrival to where it can load. All of it must be in `tier`."""
        requests, prefix = self.cache.requests, Prefix(keys)
        wishes = read_wishes(None, None)
        ticket = Ticket(rid=uuid.uuid4().hex, prompt_tokens=len(slots), wishes=wishes)
        requests.step()
        requests.arrive(ticket, prefix)
        while requests.hurry(ticket) == Outcome.PENDING:
            requests.give_way([ticket], may_wait=True)
        assert len(keys) in requests.lookup(ticket, prefix), f"a miss: {ticket.outcome.name}"
        claim = requests.claim(ticket, prefix)
        request = self.cache.copies.prepare(claim, [PageRun(self.pool, keys, slots)])
        requests.finish(ticket)
        assert getattr(request.tiers, tier) == len(keys), f"{request.tiers} are not all {tier}"
        return request

    def finish(self, batch):
        assert self.cache.copies.verdict(batch), f"a load failed: {batch.copy.error}"
        self.cache.copies.drain()

    def empty_ram(self):
        assert self.cache.store.flush(PATIENCE_S), "the SSD did not catch up"
        admin.clear(self.cache.store.options, ["host"])

    def close(self):
        self.cache.close()


@contextmanager
def serving(run, sizes, case):
    """A model, and a rank with empty tiers."""
    machine, model = open_machine(run.is_rehearsal), build_model(run.is_rehearsal, sizes)
    with (
        tempfile.TemporaryDirectory(dir=run.ram) as ram,
        tempfile.TemporaryDirectory(dir=run.ssd) as ssd,
    ):
        settings = {"host_path": ram, "host_size": sizes.tier, "disk_path": ssd}
        settings |= {"disk_size": sizes.tier, "disk_write_budget": "off"}
        # A slow SSD must give a slow hit, not a miss.
        settings |= {"stage_timeout_ms": str(PATIENCE_S * 1000)}
        with closing(Rank(machine, model.pool, settings)) as rank:
            case.assert_path(rank.copier.name)
            yield model, rank


@functools.cache
def build_model(is_rehearsal, sizes):
    page_size = sizes.shape.page_size
    tokens = max(*sizes.prefixes, (HITS + DECODING) * sizes.hit_tokens) + DECODING * page_size
    pool = KvPool(sizes.shape, tokens // page_size, open_machine(is_rehearsal).device)
    return Transformer(sizes.shape, pool)


def new_keys(pages):
    return [uuid.uuid4().hex for _ in range(pages)]


def new_tokens(model, *size):
    return torch.randint(model.shape.vocabulary, size, device=model.pool.rows.device)


def check_first_tokens(run, sizes, case):
    with serving(run, sizes, case) as (model, rank):
        for length in sizes.prefixes:
            prompt = Prompt(model, rank, length)
            times_ms = {"recompute": prompt.time_ms(sizes.repeats)}
            rank.store(prompt.keys, prompt.slots[0, :length])
            times_ms["ucm from RAM"] = prompt.time_ms(sizes.repeats, "host")
            times_ms["ucm from SSD"] = prompt.time_ms(sizes.repeats, "disk")
            case.save(length, times_ms)
            prompt.assert_needs_its_prefix()
    return "equal logits and KV, computed, from RAM and from SSD"


class Prompt:
    """Each answer starts from a wiped pool, in other slots, and must equal the first."""

    def __init__(self, model, rank, length):
        self.model, self.rank, self.length = model, rank, length
        self.keys = new_keys(length // rank.page_size)
        self.prefix, self.tail = new_tokens(model, 1, length), new_tokens(model, 1, TAIL_TOKENS)
        self.decode = DecodeStep(model, 1, length + TAIL_TOKENS)
        self.expected = None

    def time_ms(self, repeats, tier=None):
        return [self._answer_ms(tier) for _ in range(1 + repeats)][1:]

    def assert_needs_its_prefix(self):
        self._take_new_slots()
        logits = self.model(self.tail, self.slots, self.length).cpu()
        assert not logits.equal(self.expected["first logits"]), "the KV does not matter"

    def _take_new_slots(self):
        pool, machine = self.model.pool, self.rank.machine
        slots = pool.shuffled_slots()[: self.length + pool.page_size]
        self.slots = slots[None].to(machine.device)
        pool.wipe()
        machine.api.synchronize(machine.device)

    def _answer_ms(self, tier):
        if tier == "disk":
            self.rank.empty_ram()
        self._take_new_slots()
        started_s = time.perf_counter()
        logits = self._restore(tier) if tier else self._compute()
        elapsed_ms = (time.perf_counter() - started_s) * 1e3
        self.decode.aim(logits.argmax(-1, keepdim=True), self.slots)
        answer = {"first logits": logits, "second logits": self.decode().cpu()}
        answer["KV"] = self.model.pool.checksums(self.slots[0])
        self.expected = self.expected or answer
        for name, tensor in answer.items():  # A NaN is equal to nothing.
            assert tensor.equal(self.expected[name]), f"other {name} from {tier or 'recomputing'}"
        return elapsed_ms

    def _compute(self):
        self.model(self.prefix, self.slots, 0)
        return self.model(self.tail, self.slots, self.length).cpu()

    def _restore(self, tier):
        request = self.rank.prepare(self.keys, self.slots[0, : self.length], tier)
        batch, machine = self.rank.cache.copies.load([request]), self.rank.machine

        def wait_for(layer):
            batch.copy.wait_layer(layer)
            if machine.device.type == "cpu":  # which computes at once, not in the stream's order
                machine.api.current_stream().synchronize()

        logits = self.model(self.tail, self.slots, self.length, wait_for).cpu()
        self.rank.finish(batch)
        return logits


def check_burst(run, sizes, case):
    """As under vLLM: one load for each hit, with slots on the CPU, and no forward pass waits."""
    with serving(run, sizes, case) as (model, rank):
        pool, machine, length = model.pool, rank.machine, sizes.hit_tokens
        width = length + pool.page_size
        decoding, hits = pool.shuffled_slots().split(
            [DECODING * width, pool.pages * pool.page_size - DECODING * width]
        )
        decoding = decoding.view(DECODING, width).to(machine.device)
        hits = hits[: HITS * length].view(HITS, length)
        keys = [new_keys(length // pool.page_size) for _ in hits]
        decode = DecodeStep(model, DECODING, length)
        model(new_tokens(model, DECODING, length), decoding, 0)
        model(new_tokens(model, HITS, length), hits.to(machine.device), 0)
        for pages, slots in zip(keys, hits, strict=True):
            rank.store(pages, slots)
        assert rank.cache.store.flush(PATIENCE_S), "the SSD did not catch up"
        decode.aim(new_tokens(model, DECODING, 1), decoding)
        expected_kv, expected_logits = pool.checksums(hits), decode().clone()

        def step_ms():
            started_s = time.perf_counter()
            logits = decode()
            machine.api.current_stream(machine.device).synchronize()
            elapsed_ms = (time.perf_counter() - started_s) * 1e3
            assert logits.equal(expected_logits), "decoding gave other logits"
            if run.is_rehearsal:  # A fake stream runs only while something waits for it.
                machine.api.synchronize()
            return elapsed_ms

        figures = {"alone_ms": [], "beside_ms": [], "start_ms": []}
        for _ in range(sizes.repeats):
            hits = hits.roll(1, 0)  # Each hit then lands where another's KV is.
            figures["alone_ms"] += [step_ms() for _ in range(8)]
            requests = [rank.prepare(*hit) for hit in zip(keys, hits, strict=True)]
            started_s = time.perf_counter()
            with refusing_stalls(machine):
                batches = [rank.cache.copies.load([request]) for request in requests]
            figures["start_ms"].append((time.perf_counter() - started_s) * 1e3)
            while not all(batch.copy.done() for batch in batches):
                figures["beside_ms"].append(step_ms())
            for batch in batches:
                rank.finish(batch)
            assert pool.checksums(hits).equal(expected_kv), "the burst restored other KV"
        for name, times_ms in figures.items():
            case.save(name, times_ms)
    return f"{HITS} hits of {length} tokens, beside {len(figures['beside_ms'])} decode steps"


@contextmanager
def refusing_stalls(machine):
    """A pinned allocation or a wait of torch's fails its load. A device allocation fails here."""

    def count():
        if machine.device.type == "cpu":
            return machine.synchronisations
        return torch.cuda.memory_stats()["segment.all.allocated"]

    with ExitStack() as stack:
        refusal = RuntimeError("the burst allocated pinned memory")
        stack.enter_context(mock.patch.object(Gpu, "allocate_pinned", side_effect=refusal))
        if machine.device.type == "cuda":
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        before = count()
        yield
        assert count() == before, "the burst allocated or waited"


def check_ranks(run, sizes, case):
    """On a host with fewer GPUs than ranks, several share one."""
    size_bytes = tier_bytes(run)
    # The fork server imports torch once for all ranks. It never touches CUDA, so they can.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with (
        tempfile.TemporaryDirectory(dir=run.ram) as ram,
        context.Manager() as manager,
        ProcessPoolExecutor(RANKS, context) as processes,
    ):
        settings = {"host_path": ram, "host_size": str(size_bytes), "disk_path": "off"}
        together = manager.Barrier(RANKS, timeout=PATIENCE_S)
        be = functools.partial(be_rank, run.is_rehearsal, sizes.shape, settings, together)
        reports = [processes.submit(be, number) for number in range(RANKS)]
    # A rank that fails breaks the barrier for the others, so its own error has to come first.
    reports.sort(key=lambda report: isinstance(report.exception(), BrokenBarrierError))
    paths, costs = zip(*(report.result() for report in reports), strict=True)
    for path in paths:
        case.assert_path(path)
    case.save("tier_bytes", size_bytes)
    case.save("ranks", costs)
    slowest_s = max(cost["open_s"] for cost in costs)
    return f"{size_bytes / 2**30:.3g} GiB, open in all ranks after {slowest_s:.1f} s"


def be_rank(is_rehearsal, shape, settings, together, number):
    """Returns its copy path, and what it cost to open."""
    try:
        if not is_rehearsal:
            torch.cuda.set_device(number % torch.cuda.device_count())
        machine = open_machine(is_rehearsal)
        kv = KvPool(shape, 8, machine.device)
        slots = kv.shuffled_slots()

        def compute(owner):
            """The keys of a rank's pages. It leaves their KV in the pool."""
            noise = torch.randn(kv.rows[:, :, slots].shape, generator=torch.manual_seed(owner))
            kv.rows[:, :, slots] = noise.to(kv.rows)
            return [f"{owner:016x}{page:016x}" for page in range(kv.pages)]

        together.wait()
        started_s = time.perf_counter()
        with closing(Rank(machine, kv, settings, number)) as rank:
            costs = {"open_s": time.perf_counter() - started_s}
            if cost := rank.copier.registration_cost:
                costs["register_s"] = cost.seconds
            rank.store(compute(number), slots)
            together.wait()
            keys, expected = compute((number + 1) % RANKS), kv.rows.clone()
            kv.wipe()
            rank.finish(rank.cache.copies.load([rank.prepare(keys, slots)]))
            assert kv.rows.equal(expected), "a rank loaded other KV than its neighbour stored"
            return rank.copier.name, costs
    except BaseException:
        together.abort()
        raise
