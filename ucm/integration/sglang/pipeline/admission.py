"""Holds a request until every rank of every stage has pinned the same hit for it.

Each stage builds its batches by itself, and SGLang stops if they differ. So which requests are held
and what they hit depend only on the prefix tree, on the order of calls and on the first stage's
decisions, and never on what this rank's store holds.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ucm.cache.rank_cache import RankCache
from ucm.cache.shelves import Prefix
from ucm.cache.stagings import Progress
from ucm.integration.sglang.admission.base import Admission, State, Ticket, lookup_transfers
from ucm.integration.sglang.admission.holding import note_missing_pages, probe_device
from ucm.integration.sglang.pipeline import agreement
from ucm.integration.sglang.pools.base import PoolSet
from ucm.integration.sglang.ranks import Replica
from ucm.telemetry.events import Events


@dataclass(slots=True)
class _Question:
    """Asks every rank how much of `prefix` it has. `name` is the same on all of them."""

    name: str
    req: Any
    prefix: Prefix
    epoch: int
    progress: Progress  # If an earlier question shortened `prefix`, this says why.
    is_answered: bool = False


class PipelineAdmission(Admission):
    def __init__(self, cache: RankCache, pools: PoolSet, replica: Replica, events: Events) -> None:
        super().__init__(cache, replica, events)
        self._stagings, self._promises = cache.stagings, cache.promises
        self._has_windows = cache.shelves.has_windows
        self._pools = pools
        self._tree: Any = None
        self._numbers = itertools.count()
        self._held: dict[str, _Question] = {}  # oldest first
        self._urgent: str | None = None  # the first held request that the scheduler had room for
        self._next_sweep_at = 0.0

    def enqueue(self, wrapper: Any, req: Any, prefetch: Callable[[Any], None]) -> None:
        self._tree = wrapper.cache
        self._issue_ticket(req)
        self._look(req)

    def after_step(self) -> None:
        self._release_dropped()
        urgent, self._urgent = self._urgent, None
        if not self._held:
            return
        for question in list(self._held.values()):
            if question.epoch != self._promises.epoch:
                self._look(question.req)
        questions = list(self._held.values())
        for question in questions:
            self._answer(question, is_urgent=question.req.rid == urgent)
        time.sleep(0)  # Staging threads and the reports need the GIL, and an idle scheduler spins.
        outcomes = agreement.decide(self._tree, [q.name for q in questions]) if questions else []
        for question, outcome in zip(questions, outcomes, strict=True):
            if outcome is not None:
                self._settle(question, outcome)

    def may_preempt(self, rid: str) -> bool:
        if rid in self._held:
            self._hurry(rid)
        return rid not in self._held

    def may_admit(self, wrapper: Any, rid: str, is_ready: Callable[[], bool]) -> bool:
        req = self._requests.get(rid)
        if req is not None and rid not in self._held and self._is_outdated(req):
            self._look(req)
        if rid in self._held:
            self._hurry(rid)
            return False
        return super().may_admit(wrapper, rid, is_ready)

    def match(self, wrapper: Any, key: Any, req: Any, result: Any, original: Any) -> Any:
        ticket: Ticket | None = getattr(req, "_ucm_ticket", None)
        if ticket is not None and ticket.state is State.PROBING:
            note_missing_pages(ticket, wrapper, key, result)
        elif ticket is not None and ticket.promised_in == self._promises.epoch:
            return original(wrapper, key, req, result)  # It takes the agreed hit without a lookup.
        wrapper.hit_markers.pop(req.rid, None)
        return result

    def release(self, rid: str) -> None:
        self._drop_question(rid)
        if (req := self._requests.get(rid)) is not None:
            req._ucm_ticket.promised_in = None
        super().release(rid)

    def _match_for_admission(self, wrapper: Any, req: Any, match: Callable[[], Any]) -> Any:
        result = super()._match_for_admission(wrapper, req, match)
        if not wrapper.has_hit(req.rid):
            self.release(req.rid)
        return result

    def _look(self, req: Any) -> None:
        """Ask the ranks for the pages that the device lacks."""
        self.release(req.rid)
        probe_device(self._tree.linker, req)
        if keys := req._ucm_ticket.keys:
            self._ask(req, keys)

    def _ask(self, req: Any, keys: Sequence[str], progress: Progress = Progress.WHOLE) -> None:
        transfers = lookup_transfers(self._tree.linker, keys) if self._has_windows else ()
        prefix = self._pools.prefix(transfers, keys)
        req._ucm_device_tokens = req._ucm_ticket.device_tokens
        self.describe(req.rid, prefix)
        self._stagings.begin(req.rid, prefix)
        name = f"ucm {next(self._numbers)}"
        self._held[req.rid] = _Question(name, req, prefix, self._promises.epoch, progress)

    def _answer(self, question: _Question, is_urgent: bool) -> None:
        rid = question.req.rid
        if not question.is_answered and self._stagings.is_done(rid):
            pages = self._promises.make(rid, question.prefix, is_urgent)
            if pages is not None:
                question.is_answered = True
                progress = min(question.progress, self._stagings.progress(rid))
                agreement.report(self._tree, question.name, pages, progress)

    def _settle(self, question: _Question, outcome: agreement.Outcome) -> None:
        req, pages, progress = question.req, outcome.pages, outcome.progress
        if not outcome.is_unanimous:
            progress = min(progress, Progress.EVICTED)
        ticket: Ticket = req._ucm_ticket
        self._drop_question(req.rid)
        if pages and self._has_windows and not outcome.is_unanimous:
            # A rank has pinned its window only where its own hit ends.
            self._ask(req, ticket.keys[:pages], progress)
            return
        if pages:
            self._set_boundary(req, pages)
        else:
            self.release(req.rid)
        if progress is not Progress.WHOLE:
            self._stagings.settle(req.rid, progress)  # for the log's `miss=`

    def _set_boundary(self, req: Any, pages: int) -> None:
        """SGLang's Mooncake linker sets these on arrival. Every stage then loads just this hit."""
        ticket: Ticket = req._ucm_ticket
        ticket.promised_in = self._promises.epoch
        req.external_cache_store_start = ticket.device_tokens
        req.external_cache_hit_length = ticket.device_tokens + pages * self._tree.page_size
        req.pp_external_boundary_frozen = True
        # The batch that reaches this token tells every stage whether all loads succeeded.
        req.pp_linker_verdict_end = req.external_cache_hit_length
        req.external_hit_end = None  # SGLang's ranking has cached an earlier match.

    def _is_outdated(self, req: Any) -> bool:
        """Whether the weights or the device have lost what the request counted on."""
        ticket: Ticket = req._ucm_ticket
        if ticket.promised_in not in (None, self._promises.epoch):
            return True
        if not ticket.device_tokens or ticket.batches_at_enqueue in (None, self.batches):
            return False
        ticket.batches_at_enqueue = None  # Only once, so that no request waits for ever.
        device_tokens = ticket.device_tokens
        probe_device(self._tree.linker, req)
        return ticket.device_tokens < device_tokens

    def _hurry(self, rid: str) -> None:
        self._urgent = self._urgent or rid
        self._stagings.hurry(rid)

    def _drop_question(self, rid: str) -> None:
        if (question := self._held.pop(rid, None)) is not None:
            agreement.withdraw(self._tree, question.name)

    def _release_dropped(self) -> None:
        """Unpins the hits of requests that SGLang has ended without telling the linker."""
        if (now := time.monotonic()) >= self._next_sweep_at:
            self._next_sweep_at = now + 1.0
            for rid in self._promises:
                req = self._requests.get(rid)
                if rid not in self._held and (req is None or req.finished()):
                    self._cache.forget(rid)
