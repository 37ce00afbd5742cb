"""All that an engine's integration may use of this package.

    arrive ─▶ poll, hurry ─▶ lookup ─▶ claim ─▶ finish         `Requests`, a scheduler's side
    (SSD and remote ─▶ RAM)  (pin)       │
    head_end ─▶ took_head                ▼
                       prepare ─▶ load ─▶ verdict    offload   `Copies`, a worker's side
                          (RAM ─▶ device)        (device ─▶ RAM)

A `Cache` holds both. Every call must come from one thread, the engine's own. Once a cache is open
no call raises: a fault is logged, and costs its request the hit. Nothing here is agreed between
ranks, so each may read, postpone or give up as its own host requires.

The bodies of the two protocols are what happens without a cache: nothing hits or is stored.
"""

from __future__ import annotations

import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from ucm.cache.announce import Announcer, Arrived, Left
from ucm.cache.comparison import Comparison, Recheck
from ucm.cache.context import Context, CurrentNamespace
from ucm.cache.copies import CachedCopies, CopyPath
from ucm.cache.loads import BatchLoad, RequestLoad
from ucm.cache.misses import report_match
from ucm.cache.offloads import Offload
from ucm.cache.payoff import MOST_DECODING
from ucm.cache.pins import Claim
from ucm.cache.pools import WHOLE, Numbers, PageRun, Pool, Split, Topology
from ucm.cache.preparation import create_tier_in_background, set_device_memory_aside
from ucm.cache.receipts import Receipt
from ucm.cache.rechecks import LEFT_AFTER_RECHECK, Alarm
from ucm.cache.requests import CachedRequests
from ucm.cache.tickets import Prefix, Ticket, Wishes, read_wishes
from ucm.config import Settings
from ucm.store import Label, Outcome, PageFormat, Store
from ucm.telemetry.config_line import EngineFacts
from ucm.telemetry.events import Events, Miss
from ucm.transfer import Copier, TransferError, open_copier
from ucm.transfer.base import FailedLoad

__all__ = [
    "LEFT_AFTER_RECHECK",
    "MOST_DECODING",
    "WHOLE",
    "Alarm",
    "Announcer",
    "Arrived",
    "BatchLoad",
    "Cache",
    "Claim",
    "Comparison",
    "Copies",
    "CopyPath",
    "Left",
    "Numbers",
    "Offload",
    "Outcome",
    "PageRun",
    "Pool",
    "Prefix",
    "Receipt",
    "Recheck",
    "RequestLoad",
    "Requests",
    "Split",
    "Ticket",
    "Topology",
    "Wishes",
    "create_tier_in_background",
    "no_cache",
    "open_cache",
    "open_scheduler_side",
    "open_worker_side",
    "read_wishes",
    "set_device_memory_aside",
]


class Requests(Protocol):
    """Brings each waiting request's pages into RAM, and pins them there until they are loaded."""

    has_lower_tiers: bool = False  # If not, no request ever has to wait.
    has_windows: bool = False  # whether some pool is a sliding window or a recurrent state
    epoch: int = 0  # It rises whenever all promises are withdrawn.

    # A request's way

    def arrive(self, ticket: Ticket, prefix: Prefix) -> None:
        """The request enters the queue, or does so again. `prefix` is fetched, and may be empty."""
        return None

    def poll(self, ticket: Ticket) -> Outcome:
        """PENDING while the request should be held. Ranks agree by taking the minimum.

        An outcome below PENDING means that a rank has given up. The others then stop too, because
        the shortest hit counts.
        """
        return Outcome.WHOLE

    def hurry(self, ticket: Ticket) -> Outcome:
        """`poll` for a request that the scheduler has room for. Its wait is no longer free."""
        return Outcome.WHOLE

    def head_end(self, ticket: Ticket, device_tokens: int) -> int:
        """The token up to which a hurried request should compute while its tail is read, or 0.

        Admit it, with what RAM has before that token, for one chunk that ends there at the latest.
        Then put it back into the queue, and `fetch` from where the device has it. Ranks agree by
        taking the maximum. After a 0, `poll` again: the read may have been given up.
        """
        return 0

    def took_head(self, ticket: Ticket, device_tokens: int, hit_tokens: int, end: int) -> None:
        """That chunk has been scheduled. It follows the hit, which the request has claimed."""
        return None

    def wants_second_look(self, ticket: Ticket, device_tokens: int | None = None) -> bool:
        """Whether to `fetch` again. Ask when the scheduler has room and the request is not held.

        Batches that ran since it arrived may have pushed its pages off the device or out of RAM.
        That counts only once, so that no request waits for ever, and is alike on all ranks. With
        `device_tokens`, it is also true whenever nothing has been fetched from that far back.
        """
        return False

    def fetch(self, ticket: Ticket, prefix: Prefix) -> None:
        """Starts to bring `prefix` into RAM, unless the request's last fetch has covered it."""
        return None

    def lookup(self, ticket: Ticket, prefix: Prefix) -> list[int]:
        """Every length, in pages, to which the prefix can be restored from RAM.

        The longest stays pinned until the next lookup or step, of any request.
        """
        ticket.seek(prefix)
        return []

    def report(
        self, ticket: Ticket, device_tokens: int, hit_tokens: int, all_tokens: int, key: Any = None
    ) -> None:
        """Logs and counts a match for admission. `all_tokens` includes the output so far.

        `key` is that of the last page that the device has of the request, if it has any.
        """
        return None

    def claim(self, ticket: Ticket, prefix: Prefix) -> Claim | None:
        """Hands over the pins of the whole prefix, and counts that as a use. None if it is gone."""
        return None

    def finish(self, ticket: Ticket) -> None:
        """The request has been admitted or has ended. This unpins all but what it has claimed."""
        return None

    # For ranks that vote

    def settle(self, ticket: Ticket, agreed: Outcome) -> None:
        """Adopts the ranks' outcome for the log, and stops this rank's read, unless PENDING."""
        return None

    def give_way(self, held: Sequence[Ticket], may_wait: bool) -> None:
        """Lets the reading threads have the GIL, which an engine that polls would keep from them.

        If these requests are all the work that it has, it `may_wait` for up to a millisecond.
        """
        return None

    def promise(self, ticket: Ticket, prefix: Prefix, is_urgent: bool) -> int | None:
        """Pins the longest hit until `claim`, `finish` or the next epoch, and returns its pages.

        None means that there is no room yet, so ask again. An urgent request always gets room.
        """
        ticket.seek(prefix)
        return 0

    # For an engine that cannot hold a request, so that its whole scheduler waits

    def fetch_now(self, ticket: Ticket, prefix: Prefix) -> int:
        """Fetches `prefix`, and waits while that pays. Returns the length that it staged."""
        return 0

    # What the store holds

    def may_read(self, keys: Sequence[Any]) -> bool:
        """If not, no fetch of any of these pages would have anything to read."""
        return False

    def stored_pages(self, keys: Sequence[Any]) -> int:
        """For how many pages the local tiers hold full-attention KV, whatever else they lack."""
        return 0

    def pages_in_ram(self, pool: str, keys: Sequence[Any]) -> int:
        """How many of one pool's pages come before the first that RAM lacks. It pins nothing.

        A pool that another host keeps lacks none here.
        """
        return 0

    def receipt(self, ticket: Ticket, prompt: Prefix) -> Receipt | None:
        """For a request with `RECEIPT` in its id. `prompt` begins at its first page."""
        return None

    def obey(self, ticket: Ticket, windows: Mapping[str, int]) -> None:
        """Acts once on the releases and fetches among its hints. `windows` are as in a `Prefix`."""
        return None

    def keep(self, ticket: Ticket, keys: Sequence[Any]) -> None:
        """Applies `keep_s` to the stored pages of the whole prompt, and adds it to its leases."""
        return None

    # Rechecks. A lookup shortens the hit, and an offload compares what the engine computes instead.

    def take_alarm(self) -> Alarm:
        """What rechecks have found since the last call. Hits have stopped already."""
        return Alarm.NONE

    def recheck_first(self, hits: int) -> None:
        """In each namespace, so many hits must agree before only a sample is rechecked."""
        return None

    def take_rechecks(self) -> Sequence[Recheck]:
        """For `Copies.compare` of workers in other processes, before their next offload."""
        return ()

    def compared(self, comparisons: Sequence[Comparison]) -> None:
        """Takes what those workers' `Copies.take_comparisons` has returned."""
        return None

    # What the engine does

    def step(self) -> None:
        """Call it once in each scheduler step, but never between a lookup and its claim."""
        return None

    def needs_steps(self) -> bool:
        """Whether to go on calling `step` without any request. A read then still has pins."""
        return False

    def count_batch(self) -> None:
        """A batch has been scheduled."""
        return None

    def watch_queue(self, count: Callable[[], tuple[int, int]]) -> None:
        """`count` returns the number of queued requests, and of running ones. It must be quick."""
        return None

    def prefilled(
        self, chunks: Sequence[tuple[int, int]], seconds: float, loaded_tokens: int = 0
    ) -> None:
        """A prefill step has ended. A chunk is a request's new tokens and the tokens before."""
        return None

    def copied(self, page_s: float) -> None:
        """Workers in other processes report their `CopyPath.page_s`. Pass the greatest."""
        return None

    def release_all(self) -> None:
        """Unpins all that is not claimed, and begins the next epoch."""
        self.epoch += 1


class Copies(Protocol):
    """Copies pages between one rank's pools and RAM. No call waits unless it says so."""

    @property
    def path(self) -> CopyPath:
        return CopyPath()

    def prepare(self, claim: Claim, runs: Sequence[PageRun]) -> RequestLoad | None:
        """What `load` needs to fill `runs`. It takes over the claim. None if the pages are gone."""
        claim.release()
        return None

    def load(self, requests: Sequence[RequestLoad]) -> BatchLoad:
        """Starts one copy for all of them. It waits only if a request is picked for an audit."""
        return BatchLoad(requests, FailedLoad(TransferError("there is no cache")))

    def verdict(self, batch: BatchLoad) -> bool:
        """Whether every request of the batch gets its pages. Call it once for each batch.

        It waits until that is known, which is usually long before the copy ends.
        """
        return False

    def offload(self, runs: Sequence[PageRun], label: Label) -> Offload | None:
        """The engine must keep the slots until the offload has ended. None means no cache."""
        return None

    def compare(self, rechecks: Sequence[Recheck]) -> None:
        """For a scheduler in another process. Later offloads compare these pages."""
        return None

    def take_comparisons(self) -> list[Comparison]:
        """Those that have ended since the last call. Each ends before its last offload does."""
        return []

    def poll(self) -> None:
        """Call it once a step. It unpins what has been loaded, and ends offloads that stall."""
        return None

    def drain(self) -> None:
        """Waits until every offload has ended, and every load that has had its verdict."""
        return None

    def close(self) -> bool:
        """False if a stalled copy may still write to RAM, which must then stay mapped."""
        return True


class _NoRequests(Requests):
    def __init__(self, events: Events, miss: str) -> None:
        self._events = events
        self._miss = miss

    def report(
        self, ticket: Ticket, device_tokens: int, hit_tokens: int, all_tokens: int, key: Any = None
    ) -> None:
        miss = Miss("complete" if ticket.sought is None else self._miss)
        report_match(self._events, ticket, device_tokens, hit_tokens, all_tokens, lambda _: miss)


class _NoCopies(Copies):
    pass


class Cache:
    """One process's cache. A side that it lacks does nothing, as do both once it is closed."""

    def __init__(self, events: Events, context: Context | None, miss: str = "tier_error") -> None:
        self._context = context
        self._no_requests = _NoRequests(events, miss)
        self.requests: Requests = self._no_requests
        self.copies: Copies = _NoCopies()

    @property
    def is_open(self) -> bool:
        return self._context is not None

    @property
    def store(self) -> Store:
        """For tests and measurements of an open cache."""
        assert self._context is not None
        return self._context.store

    def start(self, engine: EngineFacts | None = None) -> None:
        """Starts the reports. A scheduler passes `engine`, once every rank has opened its cache."""
        if self._context is not None:
            self._context.start(engine)

    def announce_to(self, announcer: Announcer[Any]) -> None:
        """From now on `announcer` follows this cache. It costs nothing to repeat."""
        announcer.follow(self._context)

    def deletion_mark(self, wishes: Wishes) -> str:
        """What to add to a request's salt before the engine hashes it. It is usually empty.

        Each deletion of the tenant changes it, and so the engine's own cache no longer finds the
        old pages, however busy it is. Every host gives the same mark, but only once it has heard of
        the deletion, so one rank must ask for all.
        """
        return self._context.deletion_mark(wishes.label.tenant) if self._context else ""

    def leave_namespace(self) -> None:
        """Ends all copies and drops every pinned hit, as before the weights or pools change."""
        self.copies.drain()
        self.requests.release_all()

    def close(self) -> None:
        self.leave_namespace()
        context, copies = self._context, self.copies
        self._context, self.requests, self.copies = None, self._no_requests, _NoCopies()
        if context is not None:
            context.close(copies.close)


def no_cache(events: Events, miss: str = "tier_error") -> Cache:
    """For serving without a cache. Requests are still reported, with this `miss=`."""
    return Cache(events, None, miss)


def open_cache(
    settings: Settings,
    pools: Sequence[Pool],
    num_layers: int,
    namespace: CurrentNamespace,
    events: Events,
    *,
    replica_id: int,
    forward_stream: object = None,
    quantization: Sequence[object] = (),
    open_copier: Callable[..., Copier] = open_copier,
) -> Cache:
    """Both sides, for a rank that schedules and copies. Raises StoreError or TransferError.

    `replica_id` is a random number of 32 bits that the ranks of one replica, or of one stage of its
    pipeline, share. They pin the same pages, which must count only once. `quantization` has
    the model's method and configuration for that, if any, from which a recheck takes its tolerance.
    """
    context = Context(settings, {pool.format: pool.parts for pool in pools}, namespace, events)
    cache = Cache(events, context)
    cache.copies = copies = CachedCopies(
        context, pools, num_layers, forward_stream, open_copier, quantization
    )
    cache.requests = requests = CachedRequests(context, replica_id, copies.after_offloads)
    rechecks, comparer = requests.rechecks, copies.comparer
    rechecks.asked, rechecks.answered = comparer.asked, comparer.answered
    return cache


def open_scheduler_side(
    settings: Settings,
    formats: Sequence[PageFormat],
    namespace: CurrentNamespace,
    events: Events,
    workers: Sequence[CopyPath],
) -> Cache:
    """Only `requests`, which look for this host's parts of every pool. Raises StoreError.

    A hit's tiers are counted in the first of `formats`, which should therefore not be a window.
    """
    parts = {fmt: range(fmt.first_part, fmt.first_part + fmt.parts) for fmt in formats}
    context = Context(settings, parts, namespace, events)
    slowest = min(workers, key=lambda path: path.bytes_per_s)
    context.copy_path, context.load_bytes_per_s = slowest.name, slowest.bytes_per_s
    cache = Cache(events, context)
    cache.requests = CachedRequests(context, secrets.randbits(32), lambda work: work())
    cache.requests.copied(max(path.page_s for path in workers))
    return cache


def open_worker_side(
    settings: Settings,
    pools: Sequence[Pool],
    num_layers: int,
    namespace: CurrentNamespace,
    events: Events,
    *,
    quantization: Sequence[object] = (),
    open_copier: Callable[..., Copier] = open_copier,
) -> Cache:
    """Only `copies`, for a scheduler in another process. Raises StoreError or TransferError."""
    context = Context(settings, {pool.format: pool.parts for pool in pools}, namespace, events)
    cache = Cache(events, context)
    cache.copies = CachedCopies(context, pools, num_layers, None, open_copier, quantization)
    return cache
