"""What the scheduler and the workers tell each other. vLLM pickles all of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1 import base

from ucm.cache.base import Claim, Comparison, CopyPath, Outcome, Prefix, Recheck, Ticket
from ucm.identity import Namespace
from ucm.integration.vllm.adapters import NO_KEY, Use
from ucm.store import Label, PageFormat, now

# For each request that a step prefills: its new tokens, and the tokens before them.
Prefills = Sequence[tuple[int, int]]
# Full attention, a sliding window, a recurrent state, chunked attention, a DFlash draft's window.
Kind = Literal["kv", "window", "state", "chunk", "draft"]
Verb = Literal["fetch", "ask", "keep", "obey", "end"]


@dataclass(frozen=True)
class Table:
    """Where a pool's pages are among the blocks that vLLM has given to a request.

    A page holds `stride` blocks of cache group `group`, and this pool has the one at `offset`.
    Unless the kind is "kv", a hit needs at most its last `window` pages.
    """

    format: PageFormat
    group: int
    kind: Kind
    stride: int
    offset: int
    window: int | None

    @property
    def has_edge(self) -> bool:
        """Whether the pages that a hit needs are not simply its last few. See `Needs`."""
        return self.kind in ("chunk", "draft")

    def block(self, table: Sequence[Any], page: int) -> Any:
        """This pool's block of a page, from the request's table for `group`."""
        return table[page * self.stride + self.offset]


def formats_of(tables: Iterable[Table]) -> list[PageFormat]:
    """The tiers of a hit are counted in the first, which must therefore not be a window."""
    return sorted(dict.fromkeys(table.format for table in tables), key=lambda fmt: not fmt.chained)


@dataclass
class Handshake(base.KVConnectorHandshakeMetadata):
    """One worker's report at start-up. Under UCM_ON_ERROR=bypass, only a refusal stops vLLM."""

    host: str
    tables: Sequence[Table] = ()
    ingredients: Mapping[str, str] = field(default_factory=dict)
    path: CopyPath = field(default_factory=CopyPath)
    refusal: str = ""
    failure: str = ""
    is_deputy: bool = False
    checkpoint: str = ""  # a digest of its host's model files, if the replica spans hosts


class Run(NamedTuple):
    """Consecutive pages of one pool, with one block for each."""

    pool: str
    keys: Sequence[Any]
    blocks: list[int]
    parent: Any = None


@dataclass
class Load:
    """The scheduler keeps the pages pinned. Without a `claim`, the workers report a failure."""

    rid: str
    claim: Claim | None = None
    runs: Sequence[Run] = ()
    adapter: Use | None = None


class Save(NamedTuple):
    """A worker skips it if it has run other weights under the number `adapter`."""

    number: int
    runs: Sequence[Run]
    label: Label
    adapter: int


class Order(NamedTuple):
    """For the deputies of a replica that spans hosts. See `hosts`."""

    verb: Verb
    ticket: Ticket
    prefix: Prefix | None
    number: int = 0  # of a question


class Orders(NamedTuple):
    """The latest prefill `steps`, and the requests that wait and run, show whether a read pays."""

    each: list[Order]
    steps: list[tuple[Prefills, float]]
    queue: tuple[int, int]


class Answer(NamedTuple):
    """How many pages of a question's prefix a deputy has in RAM, and how its fetch ended."""

    rid: str
    number: int
    pages: int
    outcome: Outcome


@dataclass
class Plan(base.KVConnectorMetadata):
    """The copies of one step. `namespace` is left out of a plan that has none."""

    loads: Sequence[Load] = ()
    saves: Sequence[Save] = ()
    namespace: Namespace | None = None
    has_forward: bool = True
    prefills: Prefills = ()
    adapters: Sequence[Use] = ()  # those that the step runs
    orders: Orders | None = None
    rechecks: Sequence[Recheck] = ()
    made_at: float = field(default_factory=now)  # by the scheduler's clock, as its labels are


@dataclass
class Acks(base.KVConnectorWorkerMetadata):
    """For each save's number, how many more workers no longer read its blocks.

    `steps` are prefill steps that have ended, each with its seconds. `copy_page_s` is the time that
    the slowest of these workers now takes to load a page. `adapters` has the key that they
    ran for each `Use`.
    """

    saves: Counter[int]
    steps: list[tuple[Prefills, float]]
    copy_page_s: float
    adapters: dict[int, bytes] = field(default_factory=dict)
    answers: list[Answer] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)

    def aggregate(self, other: Acks) -> Acks:
        slowest_s = max(self.copy_page_s, other.copy_page_s)
        ours, theirs = self.adapters, other.adapters
        ran = theirs | {n: key if theirs.get(n, key) == key else NO_KEY for n, key in ours.items()}
        steps, answers = self.steps + other.steps, self.answers + other.answers
        comparisons = self.comparisons + other.comparisons
        return Acks(self.saves + other.saves, steps, slowest_s, ran, answers, comparisons)
