"""A replica that spans hosts, each of which keeps its own ranks' parts in its own tiers.

The scheduler sees only its own host's tiers. On every other host, the first worker of each pipeline
stage is its `Deputy`, and runs a `Requests` there. The two talk in the messages of vLLM's steps, so
ucm opens no port:

    Hosts (scheduler)                                Deputy
    "fetch": my own read has begun       ── Plan ──▶  reads beside it
    "ask":   I have this hit             ── Plan ──▶  reads, and pins what it has of that
    asks again, if one of them has less  ◀─ Acks ───  `Answer`
    "end":   loaded, computed or gone    ── Plan ──▶  unpins

A request that misses in the scheduler's own tiers is never asked about. An answer need not hold
until the load, since each worker looks its pages up again, and a load that fails is recomputed.
"""

from __future__ import annotations

import itertools
import socket
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from vllm.distributed import get_pp_group, get_tp_group

from ucm.cache.base import Cache, Outcome, Prefix, Requests, Ticket
from ucm.integration.vllm.messages import Answer, Order, Orders, Prefills, Verb
from ucm.telemetry.faults import contained

# A deputy learns the speed of a prefill from this many of the latest steps.
_TOLD_STEPS = 32


def this_host(config: Any) -> str:
    """vLLM's nodes may be containers of one name, and Ray's have no number."""
    return f"{socket.gethostname()} (node {config.parallel_config.node_rank})"


class Place(NamedTuple):
    """Where a worker stands. `tp_ranks` are those of its stage on its host (None: all)."""

    spans_hosts: bool = False
    tp_ranks: range | None = None
    is_away: bool = False  # from the scheduler's host
    is_deputy: bool = False
    is_first_on_host: bool = False


def find_place(config: Any) -> Place:
    """Every worker of the replica must call it."""
    parallel = config.parallel_config
    if parallel.nnodes_within_dp == 1 and parallel.distributed_executor_backend in ("uni", "mp"):
        return Place()
    tp, pp = get_tp_group(), get_pp_group()
    stages = _gather(pp, _gather(tp, this_host(config)))
    return place_in(stages, pp.rank_in_group, tp.rank_in_group)


def place_in(stages: Sequence[Sequence[str]], stage: int, rank: int) -> Place:
    """`stages` has the host of each rank of each stage. vLLM numbers a host's ranks in a row."""
    hosts, host = stages[stage], stages[stage][rank]
    first, is_away = hosts.index(host), host != stages[0][0]
    return Place(
        spans_hosts=len(set(itertools.chain(*stages))) > 1,
        tp_ranks=range(first, first + hosts.count(host)),
        is_away=is_away,
        is_deputy=is_away and rank == first,
        is_first_on_host=rank == first and host not in itertools.chain(*stages[:stage]),
    )


def _gather(group: Any, value: Any) -> list[Any]:
    values = [value] * group.world_size
    torch.distributed.all_gather_object(values, value, group.cpu_group)
    return values


@dataclass(slots=True)
class _Question:
    """Whether the deputies have the pages from `first` to `end`, counted from the first."""

    number: int
    first: int
    end: int
    unanswered: int
    most: int  # where the shortest answer so far ends
    outcome: Outcome = Outcome.EVICTED  # why, if that is before `end`


class Hosts:
    """The scheduler's view of its deputies. Without any, every call returns at once."""

    def __init__(self, deputies: int, cache: Cache, page_size: int) -> None:
        self.deputies = deputies
        self._cache = cache
        self._page_size = page_size
        self._numbers = itertools.count()
        self._known: dict[str, Ticket] = {}  # what the deputies have been told of, until "end"
        self._questions: dict[str, _Question] = {}
        self._unsent: list[Order] = []
        self._steps: deque[tuple[Prefills, float]] = deque(maxlen=_TOLD_STEPS if deputies else 0)

    @property
    def has_orders(self) -> bool:
        return bool(self._unsent)

    def take(self, count_requests: Callable[[], tuple[int, int]]) -> Orders | None:
        if not self._unsent:
            return None
        orders, self._unsent = Orders(self._unsent, list(self._steps), count_requests()), []
        self._steps.clear()
        return orders

    def fetch(self, ticket: Ticket, prefix: Prefix) -> None:
        """The hosts' tiers fill alike, so the others read whenever this one does."""
        if self.deputies and self._cache.requests.poll(ticket) is Outcome.PENDING:
            self._send("fetch", ticket, prefix)

    def possible(self, ticket: Ticket, prefix: Prefix, lengths: list[int]) -> list[int]:
        """Those of this host's hits that no other has ruled out.

        A hit does not grow once it has been asked about, or its request might be held for ever.
        """
        if (question := self._questions.get(ticket.rid)) is None:
            return lengths
        if question.most < question.end:
            self._cache.requests.settle(ticket, question.outcome)
        most = question.most - prefix.device_tokens // self._page_size
        return [pages for pages in lengths if pages <= most]

    def all_have(self, ticket: Ticket, hit: Prefix) -> bool:
        """If not, hold the request. They have not answered yet, or `possible` knows more now."""
        first = hit.device_tokens // self._page_size
        end, question = first + len(hit.keys), self._questions.get(ticket.rid)
        if question is None or question.end != end or question.first > first:
            question = _Question(next(self._numbers), first, end, self.deputies, end)
            self._questions[ticket.rid] = question
            self._send("ask", ticket, hit, question.number)
        return not question.unanswered and question.most == end

    def hear(self, answers: Sequence[Answer], steps: Sequence[tuple[Prefills, float]]) -> None:
        self._steps.extend(steps)
        for answer in answers:
            question = self._questions.get(answer.rid)
            if question is not None and question.number == answer.number:
                question.unanswered -= 1
                question.most = min(question.most, question.first + answer.pages)
                question.outcome = min(question.outcome, answer.outcome)

    def keep(self, ticket: Ticket, keys: Sequence[Any]) -> None:
        if self.deputies and keys and ticket.wishes.label.keep_s:
            self._send("keep", ticket, Prefix(keys))

    def obey(self, ticket: Ticket) -> None:
        if self.deputies:
            self._send("obey", ticket, Prefix(()))

    def end(self, rid: str, loaded: Prefix | None = None) -> None:
        """The request needs no more pins. `loaded` counts as used."""
        if (ticket := self._known.pop(rid, None)) is not None:
            self._questions.pop(rid, None)
            self._unsent.append(Order("end", ticket, loaded))

    def _send(self, verb: Verb, ticket: Ticket, prefix: Prefix, number: int = 0) -> None:
        plain = Ticket(
            rid=ticket.rid,
            prompt_tokens=ticket.prompt_tokens,
            wishes=ticket.wishes,
            may_expire=False,
        )
        self._known[ticket.rid] = plain
        self._unsent.append(Order(verb, plain, prefix, number))


class Deputy:
    """`cache` is a scheduler's side, for the parts that this host holds of this stage."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self._tickets: dict[str, Ticket] = {}
        self._asked: dict[Ticket, tuple[int, Prefix]] = {}
        self._inbox: list[Orders] = []
        self._queue = 0, 0
        cache.requests.watch_queue(lambda: self._queue)

    def receive(self, orders: Orders) -> None:
        self._inbox.append(orders)

    def step(self) -> list[Answer]:
        """Call it once the forward pass is queued. Every question is answered, even on a fault."""
        requests, inbox, self._inbox = self.cache.requests, self._inbox, []
        for orders in inbox:
            self._queue = orders.queue
            for prefills, seconds in orders.steps:
                requests.prefilled(prefills, seconds)
            for order in orders.each:
                self._obey(requests, order)
        answers = []
        for ticket, (number, hit) in list(self._asked.items()):
            if requests.hurry(ticket) is not Outcome.PENDING:
                del self._asked[ticket]
                pages = requests.promise(ticket, hit, is_urgent=False)
                if pages is None:  # There is no room to pin it, and it will probably stay anyway.
                    pages = max(requests.lookup(ticket, hit), default=0)
                answers.append(Answer(ticket.rid, number, pages, ticket.outcome))
        requests.step()
        return answers

    @contained("obeying the scheduler", None)
    def _obey(self, requests: Requests, order: Order) -> None:
        ticket = self._tickets.setdefault(order.ticket.rid, replace(order.ticket))
        match order.verb, order.prefix:
            case "end", loaded:
                del self._tickets[ticket.rid]
                self._asked.pop(ticket, None)
                if loaded and (claim := requests.claim(ticket, loaded)):
                    claim.release()
                requests.finish(ticket)
            case "keep", Prefix(keys):
                requests.keep(ticket, keys)
            case "obey", _:
                requests.obey(ticket, {})
            case verb, Prefix() as prefix:
                if verb == "ask":
                    self._asked[ticket] = order.number, prefix
                requests.fetch(ticket, prefix)
