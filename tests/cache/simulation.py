"""A server and an SSD in simulated time, to try `Payoff` at speeds and sizes that no test has.

The server has a GPU's rates. It prefills in batches, which come before decoding, as in SGLang, and
plans each batch while the one before it runs. The SSD serves its reads in turn.
"""

import math
import random
from dataclasses import dataclass

from ucm.cache.payoff import Crowd, Payoff, Wait
from ucm.store import Tier

PAGE_SIZE, BATCH_PAGES = 64, 128
STEP_S, TOKEN_S, PAIR_S = 0.008, 1 / 25_000, 1.2e-9
IDLE_S, BLIND_S, PROBE_S, PROBE_INTERVAL_S = 0.001, 3.0, 0.25, 1.0


def prefill_s(tokens, before=0):
    return tokens * (TOKEN_S + PAIR_S * (before + tokens / 2))


@dataclass(eq=False)
class Read:
    """The pages from `first` to `end` have yet to arrive."""

    first: float
    end: float
    started_at: float = 0.0
    key: object = "key"
    tier: Tier = Tier.DISK
    arrived: float = 0.0
    is_coarse: bool = False

    @property
    def gap(self):
        return range(int(self.first), math.ceil(self.end))

    @property
    def left(self):
        return max(self.end - self.first, 0)


@dataclass(eq=False)
class Request:
    arrived_at: float
    to_decode: int
    read: Read | None = None
    position: int = 0
    hit: int = 0  # where it ends
    loaded: int = 0
    hurried_at: float | None = None
    first_token_s: float = 0.0


class Simulation:
    """The SSD takes `ratio` times as long as a prefill.

    `policy` is "mixed", "unmixed" for an engine that computes no heads, "never" or "always".
    """

    def __init__(self, policy, ratio, pages=128, new_pages=1, decode_steps=0, seed=0):
        self.policy, self.pages, self.ratio = policy, pages, ratio
        self.total, self.decode_steps = pages + new_pages, decode_steps
        self.payoff = Payoff(PAGE_SIZE)
        self.now = self.head_pages = 0
        self.waiting, self.decoding, self.finished = [], [], []
        self._random = random.Random(seed)
        self._running = self._probe = None
        self._next_probe_at = 0.0
        for chunk in ((16, 0), (pages * PAGE_SIZE, 0), (4096, 8192)):  # earlier requests
            self.payoff.prefilled([chunk], STEP_S + prefill_s(*chunk))

    def serve(self, requests, clients):
        """Each client sends its next request when the last one is answered. Returns them all."""
        self.finished, sent = [], 0
        while len(self.finished) < requests:
            while sent < min(requests, len(self.finished) + clients):
                self._enqueue()
                sent += 1
            self._step()
        return self.finished

    def _enqueue(self):
        self.waiting.append(request := Request(self.now, self.decode_steps))
        if self.policy != "never":
            request.read, request.hit = Read(0, self.pages, self.now, request), self.pages
            rest = (self.total - self.pages) * PAGE_SIZE, self.pages * PAGE_SIZE
            self.payoff.disk.reads[request.read] = prefill_s(*rest)

    def _is_held(self, request):
        return request.read in self.payoff.disk.reads

    def _end_read(self, read, at, is_late=False):
        del self.payoff.disk.reads[read]
        self.payoff.disk.delivered(read.arrived, read.started_at, at, is_late)
        if read is self._probe:
            self._probe, self._next_probe_at = None, at + PROBE_INTERVAL_S

    def _head_end(self, request):
        """It may also give the read up."""
        payoff, read = self.payoff, request.read
        payoff.disk.survey(self.now)
        crowd = Crowd(sum(not self._is_held(each) for each in self.waiting), len(self.decoding))
        wait = Wait([read], read.gap.start, self.pages, crowd, self.now)
        request.hurried_at = request.hurried_at or self.now
        is_late = payoff.is_overdue(wait, self.now - request.hurried_at, BLIND_S)
        if self.policy == "mixed" and not is_late:
            end = payoff.head_end(wait, not request.position)
            if not end or payoff.is_worth_a_step(end, self.pages):
                return end
        elif not is_late and payoff.is_worth_waiting(wait):
            return 0
        payoff.computes(wait.start, wait.end, self.now)
        request.hit, request.read = wait.start, None
        if len(payoff.disk.reads) == 1 and not is_late and self.now >= self._next_probe_at:
            self._probe = read
        else:
            self._end_read(read, self.now, is_late)
        return 0

    def _plan(self):
        chunks, ended, room = [], [], BATCH_PAGES
        for request in self.waiting:
            is_judged = room and self._is_held(request) and self.policy != "always"
            head_end = is_judged and self._head_end(request)
            if not room or (self._is_held(request) and not head_end):
                continue
            if not head_end and request.hit > request.position:
                request.loaded, request.position = request.hit - request.position, request.hit
            pages = min((head_end or self.total) - request.position, room)
            chunks.append((pages * PAGE_SIZE, request.position * PAGE_SIZE))
            request.position, room = request.position + pages, room - pages
            if head_end:
                self.payoff.computes(request.position - pages, request.position, self.now)
                request.read.first, request.hurried_at = request.position, None
                self.head_pages += pages
            elif request.position == self.total:
                ended.append(request)
        self.waiting = [each for each in self.waiting if each not in ended]
        return chunks, ended

    def _step(self):
        chunks, ended = self._plan()
        running, self._running = self._running, (chunks, ended) if chunks else None
        if running:
            self._compute(*running)
        elif self.decoding and not chunks:
            self._pass(STEP_S + 0.0002 * len(self.decoding))
            for request in self.decoding:
                request.to_decode -= 1
        else:
            self._pass(IDLE_S * (1 if chunks else max(self.ratio, 1)))
        self.finished += [each for each in self.decoding if each.to_decode <= 0]
        self.decoding = [each for each in self.decoding if each.to_decode > 0]
        if self._probe and self.now >= self._probe.started_at + PROBE_S:
            self._end_read(self._probe, self.now, True)

    def _compute(self, chunks, ended):
        seconds = STEP_S + sum(prefill_s(*chunk) for chunk in chunks)
        seconds *= self._random.uniform(0.98, 1.02)
        self._pass(seconds)
        self.payoff.prefilled(chunks, seconds)
        for request in ended:
            request.first_token_s = self.now - request.arrived_at
        self.decoding += ended

    def _pass(self, seconds):
        page_s = self.ratio * prefill_s(self.pages * PAGE_SIZE) / self.pages
        at, self.now = self.now, self.now + seconds
        for read in list(self.payoff.disk.reads):
            pages = min(read.left, (self.now - at) / page_s)
            read.arrived, at = read.arrived + pages, at + pages * page_s
            if self.policy == "mixed":
                read.end -= pages
            else:
                read.first += pages
            if read.left < 1e-6:
                self._end_read(read, at)
