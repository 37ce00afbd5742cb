"""How the ranks agree that a held request may go: alone, by an all-reduce, or along a pipeline."""

from __future__ import annotations

import itertools
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.mem_cache.unified_cache.components import LinkerTransferPhase

from ucm.cache.base import Cache, Outcome, Prefix
from ucm.integration.patching import Original
from ucm.integration.sglang.ranks import Replica
from ucm.integration.sglang.ticket import SglangTicket, State, ticket_of

_PIPELINE_TAG = int.from_bytes(b"Ucm1", "big")
_SWEEP_S = 1.0


def lookup_transfers(wrapper: Any, keys: Sequence[str]) -> list[Any]:
    """The transfers that SGLang would pass to `lookup` for these pages."""
    return [
        component.build_external_linker_transfer(LinkerTransferPhase.LOOKUP, None, keys)
        for component in wrapper._components
    ]


class Vote:
    """This one holds no request, which is right when RAM is the only tier.

    Every rank of a replica has the same kind, and makes the same calls in the same order.
    """

    holds = False  # whether a request's pages are fetched while it waits in the queue
    counts_any_time = False  # whether `count` may also run while the scheduler builds a batch
    pins_hits = False  # whether the ranks agree on the length of a hit too, and keep it pinned

    def __init__(self, cache: Cache, replica: Replica) -> None:
        self._cache = cache
        self.replica = replica

    def ask(self, wrapper: Any, req: Any, prefix: Prefix) -> bool:
        """Every rank has begun to fetch `prefix`. Returns whether the request must be held."""
        return False

    def count(self, wrapper: Any, held: Sequence[Any]) -> list[bool]:
        """For each held request, whether it may go."""
        return [True] * len(held)

    def hurry(self, ticket: SglangTicket) -> bool:
        """The scheduler has room for a held request. Returns whether it may go without a count."""
        self._cache.requests.hurry(ticket)
        return False

    def withdraw(self, ticket: SglangTicket) -> None:
        """The request no longer waits for its hit, or has been given it."""

    def end_step(self) -> None:
        """Called once a scheduler step, after `count` if any request is held."""

    def is_for_admission(self, req: Any) -> bool:
        """Whether the request's next match is the one for admission."""
        return ticket_of(req).state is State.CLEARED

    def match(self, original: Original, wrapper: Any, key: Any, req: Any, result: Any) -> Any:
        """Around SGLang's external match."""
        return original(wrapper, key, req, result)

    def before_lookup(self, ticket: SglangTicket, prefix: Prefix) -> None:
        """Called before each lookup in RAM."""


class AllReduceVote(Vote):
    """One collective decides for all held requests. SGLang's match then agrees on each length."""

    holds = True
    counts_any_time = True

    def ask(self, wrapper: Any, req: Any, prefix: Prefix) -> bool:
        return True

    def count(self, wrapper: Any, held: Sequence[Any]) -> list[bool]:
        requests, tickets = self._cache.requests, [ticket_of(req) for req in held]
        if reading := [ticket for ticket in tickets if requests.poll(ticket) is Outcome.PENDING]:
            requests.give_way(reading, may_wait=not self.replica.paces_others)
        ours = [requests.poll(ticket) for ticket in tickets]
        agreed = self.replica.minimum(ours)
        for ticket, our_outcome, outcome in zip(tickets, ours, agreed, strict=True):
            if outcome != our_outcome:
                requests.settle(ticket, Outcome(outcome))
        return [outcome != Outcome.PENDING for outcome in agreed]


class AloneVote(AllReduceVote):
    """A single rank need not wait for a count to act on what it knows."""

    def ask(self, wrapper: Any, req: Any, prefix: Prefix) -> bool:
        return self._cache.requests.poll(ticket_of(req)) is Outcome.PENDING

    def hurry(self, ticket: SglangTicket) -> bool:
        return self._cache.requests.hurry(ticket) is not Outcome.PENDING


@dataclass(slots=True)
class _Question:
    """Asks every rank how much of `prefix` it has. `name` is the same on all of them."""

    name: str
    prefix: Prefix
    channel: Any  # SGLang's store of reports, which carries each rank's to the first stage
    outcome: Outcome  # If an earlier question shortened `prefix`, this says why.
    is_answered: bool = False


class PipelineVote(Vote):
    """Holds a request until every rank of every stage has pinned the same hit for it.

    Each stage has its own scheduler and tree, and SGLang stops if two build different batches. A
    later stage runs behind the first and waits for its batches, so the first must never wait for
    it. Hence reports travel up in the background, and only decisions travel down in step with the
    batches. Both use the channels on which SGLang agrees on finished offloads.

    1. SGLang matches a request on arrival, on the first stage for all. That gets a miss, since this
       stage cannot see another host's tiers and the SSD has not been read yet.
    2. Every stage holds the request. Each rank fetches its own pages, pins its longest hit, and
       reports the length.
    3. The first stage takes the shortest length once all have reported, or a miss as soon as one
       reports it. Every stage applies that decision in the same step.
    4. A window or a recurrent state is pinned only where a rank's own hit ends. If such a model's
       ranks reported different lengths, they repeat steps 2 and 3 up to the shortest.
    5. Every stage loads exactly that length without a lookup. It copies from the pinned pages, so
       neither eviction nor `ucm clear` can fail it. SGLang combines the stages' verdicts.

    So a miss on the first stage costs no wait. On a busy server a hit waits about as long as one
    batch needs to pass through the pipeline, during which other requests run.
    """

    holds = True
    pins_hits = True

    def __init__(self, cache: Cache, replica: Replica) -> None:
        super().__init__(cache, replica)
        self._numbers = itertools.count()
        self._questions: dict[SglangTicket, _Question] = {}
        self._agreed: dict[SglangTicket, weakref.ref[Any]] = {}  # with the request of each
        self._urgent: SglangTicket | None = None  # the first that the scheduler had room for
        self._next_sweep_at = 0.0

    def ask(self, wrapper: Any, req: Any, prefix: Prefix) -> bool:
        self._put_question(wrapper, ticket_of(req), prefix, Outcome.WHOLE)
        return True

    def count(self, wrapper: Any, held: Sequence[Any]) -> list[bool]:
        tickets = [ticket_of(req) for req in held]
        for ticket in tickets:
            self._answer(ticket, self._questions[ticket])
        time.sleep(0)  # Reading threads and the reports need the GIL, and an idle scheduler spins.
        tallies = _tally(wrapper.cache, [self._questions[ticket] for ticket in tickets])
        return [self._settle(wrapper, req, *row) for req, row in zip(held, tallies, strict=True)]

    def hurry(self, ticket: SglangTicket) -> bool:
        self._urgent = self._urgent or ticket
        return super().hurry(ticket)

    def withdraw(self, ticket: SglangTicket) -> None:
        ticket.epoch = None
        self._agreed.pop(ticket, None)
        self._drop_question(ticket)

    def end_step(self) -> None:
        """Also unpins the hits of requests that SGLang has ended without telling the linker."""
        self._urgent = None
        if self._agreed and (now := time.monotonic()) >= self._next_sweep_at:
            self._next_sweep_at = now + _SWEEP_S
            for ticket, reference in list(self._agreed.items()):
                if (req := reference()) is None or req.finished():
                    del self._agreed[ticket]
                    self._cache.requests.finish(ticket)

    def match(self, original: Original, wrapper: Any, key: Any, req: Any, result: Any) -> Any:
        ticket = ticket_of(req)
        if ticket.epoch == self._cache.requests.epoch and not ticket.is_held:
            return original(wrapper, key, req, result)  # It takes the agreed hit without a lookup.
        wrapper.hit_markers.pop(req.rid, None)
        return result

    def _put_question(
        self, wrapper: Any, ticket: SglangTicket, prefix: Prefix, outcome: Outcome
    ) -> None:
        name = f"ucm {next(self._numbers)}"
        ticket.epoch = self._cache.requests.epoch
        self._questions[ticket] = _Question(name, prefix, wrapper.pp_offload_store, outcome)

    def _drop_question(self, ticket: SglangTicket) -> None:
        if (question := self._questions.pop(ticket, None)) is not None:
            question.channel.pop(question.name)

    def _answer(self, ticket: SglangTicket, question: _Question) -> None:
        requests = self._cache.requests
        if question.is_answered or (outcome := requests.poll(ticket)) is Outcome.PENDING:
            return
        pages = requests.promise(ticket, question.prefix, ticket is self._urgent)
        if pages is not None:
            question.is_answered = True
            # The channel takes one integer, and this one sorts by the length of the hit first.
            question.channel[question.name] = pages * len(Outcome) + min(question.outcome, outcome)

    def _settle(self, wrapper: Any, req: Any, is_complete: int, least: int, most: int) -> bool:
        """Applies the least and the greatest report so far. Returns whether the request may go."""
        pages, code = divmod(least, len(Outcome))
        if pages and not is_complete:
            return False
        ticket, requests, outcome = ticket_of(req), self._cache.requests, Outcome(code)
        prefix = self._questions[ticket].prefix
        self._drop_question(ticket)
        if pages != most // len(Outcome):
            outcome = min(outcome, Outcome.EVICTED)
            if pages and requests.has_windows:
                windows = {pool: min(size, pages) for pool, size in prefix.windows.items()}
                shorter = Prefix(prefix.keys[:pages], windows, prefix.device_tokens)
                requests.fetch(ticket, shorter)
                self._put_question(wrapper, ticket, shorter, outcome)
                return False
        if pages:
            self._agreed[ticket] = weakref.ref(req)
            _freeze_hit(req, prefix.device_tokens, pages * wrapper.cache.page_size)
        else:
            self.withdraw(ticket)
            requests.finish(ticket)
        if outcome is not Outcome.WHOLE:
            requests.settle(ticket, outcome)  # for the log's `miss=`
        return True


def _tally(tree: Any, questions: Sequence[_Question]) -> list[tuple[int, int, int]]:
    """For each question: whether all ranks have reported, the least report, and the greatest."""
    if tree.pp_rank == 0:
        rows = torch.tensor([_summary(each.channel.collect(each.name)) for each in questions])
        tree._all_reduce_attn_groups(rows, torch.distributed.ReduceOp.MIN)
    else:
        rows = torch.empty(len(questions), 3, dtype=torch.int64)
    tree._pp_sync(rows, tag=_PIPELINE_TAG)
    return [(is_complete, least, -negated) for is_complete, least, negated in rows.tolist()]


def _summary(reports: Sequence[int | None]) -> tuple[int, int, int]:
    """Three numbers whose minimum over the ranks summarises all their reports."""
    known = [each for each in reports if each is not None]
    least = min(known, default=torch.iinfo(torch.int64).max)
    return int(len(known) == len(reports)), least, -max(known, default=0)


def _freeze_hit(req: Any, device_tokens: int, hit_tokens: int) -> None:
    """SGLang's Mooncake linker sets these on arrival. Every stage then loads just this hit."""
    req.external_cache_store_start = device_tokens
    req.external_cache_hit_length = device_tokens + hit_tokens
    req.pp_external_boundary_frozen = True
    # The batch that reaches this token tells every stage whether all loads succeeded.
    req.pp_linker_verdict_end = req.external_cache_hit_length
