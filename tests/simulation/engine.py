"""The inside of a simulated server: an engine without a model, which calls ucm/cache/base.py.

As a program it forks a server for each connection that it is handed, so that only the first pays
for importing torch.
"""

import contextlib
import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections import Counter
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

import torch

from tests.simulation.model import MOST_PAGES
from tests.simulation.pages import HEADS, PAGE_SIZE, PART_BYTES, ROW_WORDS, content, keys_of
from ucm.cache import base
from ucm.cache.base import Announcer, Outcome, PageRun, Pool, Prefix, Ticket, read_wishes
from ucm.config import load_settings
from ucm.identity import Namespace
from ucm.ranks import Ranks
from ucm.store import PageFormat, _core
from ucm.telemetry.events import Events
from ucm.transfer import Buffer, PoolLayout

FORMAT = PageFormat("kv", PART_BYTES, HEADS)
NAMESPACE = Namespace.of("simulated", {"weights": "first"})
_PLACES = 8  # on the device, each for one prompt


def _after(prompt, device, pages=None):
    """What the device lacks of the prompt, or the first `pages` of that."""
    return Prefix(keys_of(prompt.pages)[device:][:pages], {}, device * PAGE_SIZE)


class Rank:
    """The device memory for some of the heads."""

    def __init__(self, heads):
        self.heads = heads
        tokens = _PLACES * MOST_PAGES * PAGE_SIZE
        self.rows = torch.zeros(tokens, len(heads), ROW_WORDS, dtype=torch.int64)
        buffer = Buffer.from_token_rows(self.rows, 0, PAGE_SIZE, parts=len(heads))
        self.pool = Pool(PoolLayout("kv", [buffer], PAGE_SIZE), FORMAT, heads, "kv")
        self.cache = None

    def expected(self, pages):
        return torch.from_numpy(content(pages)[:, self.heads])


class Log(Events):
    """Notes how many pages each fetch hint has left in RAM, or None while it runs.

    It also notes how many pages the latest request has abandoned.
    """

    def __init__(self):
        super().__init__(Ranks(), PAGE_SIZE)
        self.fetched = {}

    def matched(self, match):
        super().matched(match)
        self.abandoned_pages = match.abandoned_tokens // PAGE_SIZE

    def hinted(self, action, rid, pages, reason=""):
        super().hinted(action, rid, pages, reason)
        if action == "fetch":
            self.fetched[rid] = pages


class Engine:
    """With `is_split` it has a scheduler's side and a worker's side for each head, as vLLM does.

    Otherwise it has one cache with both sides, as SGLang does.
    """

    def __init__(self, settings, is_split, prefill_page_s):
        self.log, self.announcer = Log(), Announcer()
        self._open(is_split, load_settings(settings), lambda: NAMESPACE, self.log)
        self.scheduler.announce_to(self.announcer)
        self.requests = self.scheduler.requests
        self.requests.prefilled([(MOST_PAGES * PAGE_SIZE, 0)], MOST_PAGES * prefill_page_s)
        self.tickets, self.claims = {}, {}
        self._turn = 0

    def _open(self, is_split, settings, *rest):
        heads = [range(head, head + 1) for head in range(HEADS)] if is_split else [range(HEADS)]
        self.ranks = [Rank(each) for each in heads]
        if is_split:
            for rank in self.ranks:
                rank.cache = base.open_worker_side(settings, [rank.pool], 1, *rest)
            paths = [rank.cache.copies.path for rank in self.ranks]
            self.scheduler = base.open_scheduler_side(settings, [FORMAT], *rest, paths)
        else:
            [rank] = self.ranks
            rank.cache = base.open_cache(settings, [rank.pool], 1, *rest, replica_id=os.getpid())
            self.scheduler = rank.cache
        self.caches = {self.scheduler, *(rank.cache for rank in self.ranks)}

    # A request's way

    def arrive(self, rid, prompt, keep_s, kv_hints=None, may_mix=False):
        wishes = read_wishes({"ucm": {"keep_s": keep_s}}, prompt.salt, kv_hints)
        ticket = Ticket(rid=rid, prompt_tokens=prompt.length * PAGE_SIZE + 1, wishes=wishes)
        self.tickets[rid], ticket.may_mix = ticket, may_mix
        if wishes.hints and wishes.hints.fetches:
            self.log.fetched[rid] = None
        self.requests.obey(ticket, {})
        self.requests.arrive(ticket, Prefix(keys_of(prompt.pages)))

    def receipt(self, prompt):
        wishes = read_wishes(None, prompt.salt)
        ticket = Ticket(rid="r", prompt_tokens=prompt.length * PAGE_SIZE + 1, wishes=wishes)
        return self.requests.receipt(ticket, _after(prompt, 0))

    def fetched(self, rid):
        return self.log.fetched[rid]

    def poll(self, rid):
        return self.requests.poll(self.tickets[rid]).name

    def wait(self, rid, prompt, patience_s, device=0):
        """Holds the request until its fetch has ended, or until another rank would give up."""
        ticket, give_up_at = self.tickets[rid], time.monotonic() + patience_s
        while True:
            if self.requests.hurry(ticket) is not Outcome.PENDING:
                if not self.requests.wants_second_look(ticket):
                    return
                self.requests.fetch(ticket, _after(prompt, device))
            elif time.monotonic() >= give_up_at:
                return self.requests.settle(ticket, Outcome.GIVEN_UP)
            else:
                time.sleep(0.001)

    def mix(self, rid, prompt, chunks, patience_s):
        """Computes a head while the tail is read, and loads that. The request then runs.

        Each of `chunks` is a number of pages, and how many the device loses afterwards. Returns the
        pages that it has loaded, those of them with wrong bytes, and where its last load ends.
        """
        self.arrive(rid, prompt, 0, may_mix=True)
        ticket, requests, device, loaded, wrong = self.tickets[rid], self.requests, 0, [], set()

        def take_hit():
            hit = max(requests.lookup(ticket, _after(prompt, device)), default=0)
            if pages := prompt.pages[device : device + hit]:
                self.claims[rid] = requests.claim(ticket, _after(prompt, device, hit))
                loaded.extend(pages)
                wrong.update(self.load(rid, pages) or ())
            return hit

        for pages, lost in chunks:
            requests.hurry(ticket)
            requests.head_end(ticket, device * PAGE_SIZE)  # It may give the read up.
            hit = take_hit()
            end = min(device + hit + pages, prompt.length)
            requests.took_head(ticket, device * PAGE_SIZE, hit * PAGE_SIZE, end * PAGE_SIZE)
            self._store(ticket, prompt._replace(length=end), device + hit)
            device = max(end - lost, 0)
            requests.fetch(ticket, _after(prompt, device))
        self.wait(rid, prompt, patience_s, device)
        own, early, head = ticket.split(device * PAGE_SIZE)
        assert own == 0 and 0 <= early <= len(loaded) * PAGE_SIZE and head >= 0
        end = device + take_hit()
        requests.finish(ticket)
        return loaded, wrong, end

    def promise(self, rid, prompt):
        prefix = Prefix(keys_of(prompt.pages))
        return self.requests.promise(self.tickets[rid], prefix, is_urgent=False) or 0

    def admit(self, rid, prompt, promised=None):
        """Returns the pages that it has claimed, by the tier that they were found in."""
        ticket, keys, hit = self.tickets[rid], keys_of(prompt.pages), promised
        if hit is None:
            hit = max(self.requests.lookup(ticket, Prefix(keys)), default=0)
        self.requests.report(ticket, 0, hit * PAGE_SIZE, ticket.prompt_tokens)
        assert not self.log.abandoned_pages, f"{prompt} only adds to its conversation"
        claim = self.requests.claim(ticket, Prefix(keys[:hit])) if hit else None
        self.requests.keep(ticket, keys)
        self.announcer.expect(keys, prompt.pages, None)  # A page's number is its block hash.
        self.requests.finish(ticket)
        self.requests.count_batch()
        if claim is not None:
            self.claims[rid] = claim
        return hit, claim and claim.tiers

    def load(self, rid, pages):
        """Returns the pages that have reached the device with wrong bytes. None if it failed."""
        claim, slots, wrong = self.claims.pop(rid), self._slots(pages), set()
        try:
            for rank in self.ranks:
                rank.rows[slots] = 0
                theirs = claim if rank.cache is self.scheduler else claim.for_workers()
                copies = rank.cache.copies
                load = copies.prepare(theirs, [PageRun(rank.pool, keys_of(pages), slots)])
                if load is None or not copies.verdict(batch := copies.load([load])):
                    return None
                batch.copy.finish()
                copies.poll()
                differs = (rank.rows[slots] != rank.expected(pages)).reshape(len(pages), -1)
                wrong |= {page for page, row in zip(pages, differs, strict=True) if row.any()}
            return wrong
        finally:
            claim.release()

    def offload(self, rid, prompt, hit, is_wrong=False):
        """Computes the rest of the prompt and starts to store it. That ends the request."""
        self._store(self.tickets.pop(rid), prompt, hit, is_wrong)

    def _store(self, ticket, prompt, hit, is_wrong=False):
        keys, pages = keys_of(prompt.pages), prompt.pages[hit:]
        slots, parent = self._slots(pages), keys[hit - 1] if hit else None
        rechecks = self.requests.take_rechecks() if len(self.caches) > 1 else ()
        for rank in self.ranks if pages else ():
            rank.cache.copies.compare(rechecks)
            rank.rows[slots] = ~rank.expected(pages) if is_wrong else rank.expected(pages)
            run = PageRun(rank.pool, keys[hit:], slots, parent)
            rank.cache.copies.offload([run], ticket.label(prompt.length * PAGE_SIZE))

    def serve(self, rid, prompt, is_wrong=False):
        """A whole request without its load. Returns its hit, and the alarm that follows it."""
        self.arrive(rid, prompt, 0)
        self.wait(rid, prompt, 0.1)
        hit, _ = self.admit(rid, prompt)
        if claim := self.claims.pop(rid, None):
            claim.release()
        self.offload(rid, prompt, hit, is_wrong)
        self.drain()
        self.step()
        return hit, self.requests.take_alarm().name

    def edit(self, prompt):
        """The device has the prompt, which goes on with a new page. Returns what that abandons."""
        tokens, wishes = prompt.length * PAGE_SIZE, read_wishes(None, prompt.salt)
        ticket = Ticket(rid="edit", prompt_tokens=tokens + PAGE_SIZE + 1, wishes=wishes)
        self.requests.lookup(ticket, Prefix(["an edited page"], {}, tokens))
        self.requests.report(ticket, tokens, 0, ticket.prompt_tokens, keys_of(prompt.pages)[-1])
        self.requests.finish(ticket)
        return self.log.abandoned_pages

    def abort(self, rid):
        self.requests.finish(self.tickets.pop(rid))
        if claim := self.claims.pop(rid, None):
            claim.release()

    def _slots(self, pages):
        self._turn = (self._turn + 1) % _PLACES
        if not self._turn:  # The places come round again, and offloads may still be reading them.
            self.drain()
        return torch.arange(len(pages) * PAGE_SIZE) + self._turn * MOST_PAGES * PAGE_SIZE

    # The server as a whole

    def step(self, times=1):
        for _ in range(times):
            for rank in self.ranks:
                rank.cache.copies.poll()
                self.requests.compared(rank.cache.copies.take_comparisons())
            self.requests.step()
        self.announcer.changes()

    def drain(self):
        for rank in self.ranks:
            rank.cache.copies.drain()

    def flush(self):
        """Whether every tier is on, and has all that was offloaded or that hints asked for."""
        self.drain()
        if None in self.log.fetched.values():
            return False
        stores = [cache.store for cache in self.caches]
        is_on = all(tier.healthy for store in stores for tier in store.stats().values())
        return is_on and all(store.flush(1.0) for store in stores)

    def flush_ssd(self):
        self.drain()
        for cache in self.caches:
            cache.store.local.flush(1.0)

    def ram(self):
        """How many pages of the host's RAM tier are pinned, and how many it has room for."""
        store = self.scheduler.store
        return store.stats()["host"].pinned_pages, store.capacity_pages([FORMAT])

    def kept_pages(self):
        return self.scheduler.store.stats()["host"].kept_bytes // FORMAT.slot_bytes

    def drops(self):
        """For each tier, the pages that its stores have dropped, and those that they report."""
        dropped, reported = Counter(), Counter()
        for store in (cache.store for cache in self.caches):
            dropped.update({tier: each.dropped_writes for tier, each in store.stats().items()})
            for (tier, _), pages in store.drops.totals().items():
                reported[tier] += pages
        return dropped, reported

    def check_integrity(self):
        self.scheduler.store.check_integrity()

    def close(self):
        for rid in list(self.tickets):
            self.abort(rid)
        for cache in self.caches:
            cache.close()


class _Errors(logging.Handler):
    """The cache contains its own faults, so only its log tells of them."""

    def __init__(self):
        super().__init__(logging.ERROR)
        self.found = []
        logging.getLogger("ucm").addHandler(self)
        threading.excepthook = lambda failure: self.add(failure.exc_value)

    def emit(self, record):
        if "-odd equal=False" not in (text := self.format(record)):  # The action expects that.
            self.found.append(text)

    def add(self, error):
        self.found.append("".join(traceback.format_exception(error)))


def _serve(connection):
    """Answers each (method, arguments) with its result and the errors since the last answer."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    connection.send(os.getpid())
    environment, log_path = connection.recv()
    os.environ.update(environment)
    _core.follow_clock(os.environ["UCM_TEST_CLOCK"])
    log = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1), os.dup2(log, 2)
    errors, engine = _Errors(), None
    while True:
        (method, arguments), result = connection.recv(), None
        try:
            if method == "open":
                engine = Engine(*arguments)
            else:
                result = getattr(engine, method)(*arguments)
        except Exception as error:
            errors.add(error)
        found, errors.found = errors.found, []
        connection.send((result, found))


def _fork_servers(control):
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with contextlib.suppress(EOFError):
        while True:
            with Connection(recv_handle(control)) as connection:
                if os.fork() == 0:
                    try:
                        _serve(connection)
                    finally:
                        os._exit(0)


if __name__ == "__main__":
    _fork_servers(Connection(int(sys.argv[1])))
