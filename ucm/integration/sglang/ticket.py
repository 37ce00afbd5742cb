"""What ucm knows of one of SGLang's requests."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from ucm.cache import base as cache
from ucm.integration.patching import Original
from ucm.integration.sglang import media
from ucm.integration.sglang.wishes import wishes_of
from ucm.telemetry.trace import Prompt

# SGLang 1.0 takes every token id from this one up for the placeholder of an image.
_FIRST_PLACEHOLDER = 1_000_000


class State(Enum):
    """Where a request stands. It begins at WAITING if no request ever has to be held.

    enqueue ─▶ PROBING ─▶ UNVOTED ─▶ HELD ─▶ WAITING ─▶ CLEARED ─▶ MATCHED
                  ▲                             │
                  └───────── second look ───────┘
    """

    PROBING = auto()  # SGLang is finding out for us how much of the prompt the device has.
    UNVOTED = auto()  # It is held, and the ranks have not yet said whether they are reading.
    HELD = auto()  # Some rank is still reading its pages.
    WAITING = auto()  # It may go as soon as the scheduler has room.
    CLEARED = auto()  # The scheduler has room, so its next match is the one for admission.
    MATCHED = auto()  # It joins the batch, or is cleared again at a later step.


@dataclass(slots=True, eq=False, kw_only=True)
class SglangTicket(cache.Ticket):
    """It lives on the request, so that it cannot outlive it."""

    is_named: bool = True  # If its keys do not stand for its content, it neither hits nor stores.

    # Its way into a batch
    state: State = State.WAITING
    probed_tokens: int = -1  # how many the device had at the last probe
    keys: Sequence[str] = ()  # of the pages after those
    device_keys: Callable[[], Sequence[str]] = tuple  # asks the tree for those of the device
    matched_tokens: int | None = None  # how many the device had at the last external match
    prefetch: Callable[[Any], None] | None = None  # SGLang's own, which waits for the pages
    epoch: int | None = None  # in which a pipeline's ranks pin its hit
    fetched_attempt: int | None = None  # its count of retractions when SGLang 0.5.23 waited for it
    fetched_pages: int = 0  # how many pages that brought into RAM

    # Its way into the tree
    loaded_key: str | None = None  # of the last page that ucm has loaded for it
    offered_node: Any = None  # the last node for which it made offers
    offered_pages: int = 0  # how many it has put into the tree
    is_kept: bool = False  # whether `keep_s` has been applied to its prompt
    keeps_state: bool = False  # whether its next prefill saves the state that it starts from
    short_tokens: int | None = None  # where the KV ends that a short RoPE table made

    is_traced: bool = False
    traced_prompt: Prompt | None = None  # until its output has been traced too

    @property
    def is_held(self) -> bool:
        return self.state in (State.UNVOTED, State.HELD)

    def earlier_keys(self, pages: int) -> Sequence[str]:
        keys = self.device_keys()[:pages] if pages else ()
        self.device_keys = lambda: keys  # The node may have left the tree by the next fetch.
        return keys


def ticket_of(req: Any) -> SglangTicket:
    """The first call reads the request's wishes, and counts as its arrival."""
    ticket: SglangTicket | None = getattr(req, "ucm_ticket", None)
    if ticket is None:
        req.ucm_ticket = ticket = SglangTicket(
            rid=req.rid,
            prompt_tokens=len(req.origin_input_ids),
            wishes=wishes_of(req),
        )
        if not media.is_named(req):
            ticket.is_named, ticket.wishes = False, ticket.wishes._replace(store=False)
    return ticket


def bind_namespace(original: Original, req: Any, **options: Any) -> None:
    """Lets a model with more than a million tokens in its vocabulary share prefixes like any other.

    SGLang moves a prompt with a placeholder to a cache namespace of its own. It would then miss
    whatever was stored before that id appeared in it, such as its system prompt.
    """
    original(req, **options)
    # SGLang refuses media for a model with such a vocabulary, so no id can be a placeholder.
    if (req.vocab_size or 0) > _FIRST_PLACEHOLDER and req.multimodal_inputs is None:
        req.cache_salt = req._plain_cache_salt()
