"""A server and an SSD in simulated time, to try `Payoff` at speeds and sizes that no test has.

The server has a GPU's rates. It prefills in batches, which come before decoding, as in SGLang.
The SSD serves its reads in turn.
"""

import random
from dataclasses import dataclass

from ucm.cache.payoff import PROBE_INTERVAL_S, Crowd, Payoff
from ucm.store import Outcome, Reach

PAGE_SIZE, BATCH_TOKENS = 64, 8192
STEP_S, TOKEN_S, PAIR_S = 0.008, 1 / 25_000, 1.2e-9
IDLE_S, BLIND_S = 0.001, 3.0


def prefill_s(tokens, before=0):
    return tokens * (TOKEN_S + PAIR_S * (before + tokens / 2))


@dataclass(eq=False)
class Request:
    rid: str
    reach: Reach
    arrived_at: float
    to_decode: int = 0
    staged: float = 0.0
    reading_until: int = 0
    hurried_at: float | None = None
    first_token_s: float = 0.0


class Simulation:
    """`policy` is "auto", "never" or "always". The SSD takes `ratio` times as long as a prefill."""

    def __init__(self, policy, ratio, pages=128, new_pages=1, decode_steps=0, seed=0):
        self.policy, self.pages, self.ratio = policy, pages, ratio
        self.new_pages, self.decode_steps = new_pages, decode_steps
        self.payoff = Payoff(PAGE_SIZE)
        self.now = 0.0
        self.waiting, self.reading, self.decoding, self.finished = [], [], [], []
        self._random = random.Random(seed)
        self._count, self._probe_at = 0, 0.0
        self._compute([(pages * PAGE_SIZE, 0)])  # the request that stored the pages

    def serve(self, requests, clients):
        """Each client sends its next request when the last one is answered. Returns them all."""
        self.finished, sent = [], 0
        while len(self.finished) < requests:
            while sent < min(requests, len(self.finished) + clients):
                self._enqueue()
                sent += 1
            self._step()
        return self.finished

    def _crowd(self):
        return Crowd(sum(each not in self.reading for each in self.waiting), len(self.decoding))

    def _enqueue(self):
        self._count += 1
        reach = Reach(0, 0, self.pages, self.pages, self.pages + self.new_pages)
        request = Request(str(self._count), reach, self.now, self.decode_steps)
        pages = 0 if self.policy == "never" else self.pages
        if self.policy == "auto" and self.payoff.has_doubts:
            pages = self.payoff.pages_to_read(reach, self._crowd(), self.now)
        self.waiting.append(request)
        if pages:
            self._read(request, pages)
        elif self.policy == "auto":
            self._probe(reach)

    def _read(self, request, pages):
        request.reading_until = pages
        self.reading.append(request)
        read = self.payoff.queued_read(request.reach, request.rid, pages, self.now)
        self.payoff.disk.queue(request.rid, read)

    def _probe(self, reach):
        if self.now >= self._probe_at and not self.reading:
            self._probe_at = self.now + PROBE_INTERVAL_S
            pages = min(self.payoff.probe_pages(self.payoff.disk), self.pages)
            self._read(Request("probe", reach, self.now), pages)

    def _end_read(self, request, at, is_late=False):
        self.reading.remove(request)
        self.payoff.disk.drop(request.rid)
        self.payoff.disk.delivered(int(request.staged), request.arrived_at, at, is_late)

    def _may_admit(self, request):
        if request in self.reading and self.policy == "auto":
            if request.hurried_at is None:
                request.hurried_at = self.now
            waited_s = self.now - request.hurried_at
            crowd = self._crowd()
            verdict = self.payoff.verdict(
                request.rid, request.reach, crowd, waited_s, BLIND_S, self.now
            )
            if verdict is not Outcome.PENDING:
                self._end_read(request, self.now, verdict is Outcome.TIMEOUT)
                self._probe(request.reach)
        return request not in self.reading

    def _step(self):
        batch, chunks = [], []
        for request in self.waiting:
            if sum(new for new, _ in chunks) >= BATCH_TOKENS:
                break
            if self._may_admit(request):
                before = int(request.staged) * PAGE_SIZE
                batch.append(request)
                chunks.append((request.reach.total * PAGE_SIZE - before, before))
        if batch:
            self._compute(chunks)
            for request in batch:
                request.first_token_s = self.now - request.arrived_at
                self.waiting.remove(request)
            self.decoding += batch
        elif self.decoding:
            self._pass(STEP_S + 0.0002 * len(self.decoding))
            for request in self.decoding:
                request.to_decode -= 1
        else:
            self._pass(IDLE_S * max(self.ratio, 1))
        self.finished += [each for each in self.decoding if each.to_decode <= 0]
        self.decoding = [each for each in self.decoding if each.to_decode > 0]

    def _compute(self, chunks):
        seconds = STEP_S + sum(prefill_s(*chunk) for chunk in chunks)
        seconds *= self._random.uniform(0.98, 1.02)
        self._pass(seconds)
        self.payoff.prefilled(chunks, seconds)

    def _pass(self, seconds):
        page_s = self.ratio * prefill_s(self.pages * PAGE_SIZE) / self.pages
        at, self.now = self.now, self.now + seconds
        while self.reading:
            request = self.reading[0]
            ends_at = at + (request.reading_until - request.staged) * page_s
            if ends_at > self.now:
                request.staged += (self.now - at) / page_s
                break
            request.staged, at = request.reading_until, ends_at
            self._end_read(request, at)
