"""A cache over plain tensors, driven through `ucm.cache.base` as an engine would drive it."""

import secrets
import uuid

import torch

from tests.support.logs import wait_until
from ucm.cache.base import Numbers, Outcome, PageRun, Pool, Prefix, Ticket, open_cache, read_wishes
from ucm.config import load_settings
from ucm.identity import Namespace
from ucm.ranks import Ranks
from ucm.store import PageFormat, admin
from ucm.telemetry.events import Events
from ucm.transfer import Buffer, PoolLayout

PAGE_SIZE, LAYERS, HEADS = 16, 3, 2
PREFILL_S = 1000.0  # for each page, so that no real read is slower however busy the machine is


def new_keys(pages):
    return [uuid.uuid4().hex for _ in range(pages)]


def new_ticket(keys, salt=None, wishes=None, rid="r", **fields):
    """For a prompt of these pages and one more token."""
    wishes = read_wishes({"ucm": wishes}, salt)
    return Ticket(rid=rid, prompt_tokens=len(keys) * PAGE_SIZE + 1, wishes=wishes, **fields)


class Log(Events):
    """Remembers the last match that was reported."""

    def matched(self, match):
        self.match = match
        super().matched(match)


class Rig:
    def __init__(
        self, host_path, disk_path, replica_id=None, is_packed=False, quantization=(), **settings
    ):
        self.tensors = [torch.zeros(64 * PAGE_SIZE, HEADS, 32) for _ in range(LAYERS)]
        buffers = [
            Buffer.from_token_rows(tensor, layer, PAGE_SIZE, parts=HEADS)
            for layer, tensor in enumerate(self.tensors)
        ]
        layout = PoolLayout("kv", buffers, PAGE_SIZE)
        fmt, numbers = PageFormat("kv", layout.part_bytes, HEADS), [Numbers(torch.float32, 32)]
        self.pool = Pool(layout, fmt, range(HEADS), "kv", () if is_packed else numbers * LAYERS)
        self.namespace = Namespace.of("rig", {"weights": "first"})
        tiers = {"host_path": host_path, "host_size": "16MiB"}
        tiers |= {"disk_path": disk_path, "disk_size": "16MiB"}
        self.settings = load_settings(
            {name: str(each) for name, each in (tiers | settings).items()}
        )
        self.log = Log(Ranks(), PAGE_SIZE)
        self.cache = open_cache(
            self.settings,
            [self.pool],
            LAYERS,
            lambda: self.namespace,
            self.log,
            replica_id=replica_id or secrets.randbits(32),
            quantization=quantization,
        )
        self.requests, self.copies = self.cache.requests, self.cache.copies
        self.host_pages = self.cache.store.capacity_pages([self.pool.format])

    def runs(self, keys, first_page=0):
        slots = torch.arange(len(keys) * PAGE_SIZE) + first_page * PAGE_SIZE
        return [PageRun(self.pool, keys, slots)]

    def read(self, runs):
        return torch.stack([tensor[runs[0].slots] for tensor in self.tensors])

    def compute(self, keys, salt=None):
        """Fills the pool with random KV and starts to offload it. Returns the job and that KV."""
        for tensor in self.tensors:
            tensor.normal_()
        runs = self.runs(keys)
        return self.copies.offload(runs, new_ticket(keys, salt).label(0)), self.read(runs)

    def store(self, keys, salt=None):
        offload, kv = self.compute(keys, salt)
        self.copies.drain()
        assert offload.is_stored and self.cache.store.flush(60)
        return kv

    def empty_ram(self):
        admin.clear(self.cache.store.options, ["host"], None)

    def stored_below_ram(self, pages, salt=None):
        keys = new_keys(pages)
        self.store(keys, salt)
        self.empty_ram()
        return keys

    def stuck(self, keys):
        """Until it is aborted, this keeps any read from bringing these pages, as a stall would."""
        return self.cache.store.shelf(self.namespace.id, self.pool.format).reserve(keys)

    def arrive(self, keys, **fields):
        ticket = new_ticket(keys, **fields)
        self.requests.arrive(ticket, Prefix(keys))
        return ticket

    def wait_for(self, ticket):
        wait_until(lambda: self.requests.poll(ticket) is not Outcome.PENDING, "the fetch")
        return ticket

    def lookup(self, keys):
        return self.requests.lookup(new_ticket(keys), Prefix(keys))

    def admit(self, ticket, keys):
        """The pages that the request hits, and why no more."""
        pages = max(self.requests.lookup(ticket, Prefix(keys)), default=0)
        miss = self.miss(ticket, pages)
        self.requests.finish(ticket)
        return pages, miss

    def miss(self, ticket, pages=0):
        self.requests.report(ticket, 0, pages * PAGE_SIZE, ticket.prompt_tokens)
        return self.log.match.miss

    def serve(self, keys):
        return self.admit(self.wait_for(self.arrive(keys)), keys)

    def start_load(self, keys):
        """Loads into other slots than `compute` used. Returns the batch and those slots' runs."""
        ticket, runs = self.wait_for(self.arrive(keys)), self.runs(keys, first_page=32)
        request = self.copies.prepare(self.requests.claim(ticket, Prefix(keys)), runs)
        self.requests.finish(ticket)
        return self.copies.load([request]), runs

    def load(self, keys):
        batch, runs = self.start_load(keys)
        assert self.copies.verdict(batch)
        self.copies.drain()
        return self.read(runs)

    def time_prefill(self):
        self.requests.prefilled([(12 * PAGE_SIZE, 0)], 12 * PREFILL_S)

    def seem_slow(self, tier):
        """Makes "disk" or "remote" take eight times as long as a prefill."""
        self.time_prefill()
        for started_at in (-2e6, -1e6):
            getattr(self.requests.payoff, tier).delivered(
                1, started_at, started_at + 8 * PREFILL_S, False
            )

    @property
    def pinned_pages(self):
        return self.cache.store.stats()["host"].pinned_pages

    @property
    def charged_pages(self):
        return self.cache.store.pin_budget.used_bytes // self.pool.format.slot_bytes
