"""What the cache knows of one request: what it wishes, which pages it lacks, and how it stands."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ucm.cache.wishes import Wishes
from ucm.store import Label, Outcome


@dataclass(slots=True)
class Prefix:
    """The pages of a request that the device lacks. Each key also stands for all pages before it.

    A sliding window or a recurrent state is needed only for the last few pages of a hit. `windows`
    gives that number of pages for each such pool, by the pool's name.
    """

    keys: Sequence[Any]
    windows: Mapping[str, int] = field(default_factory=dict)
    device_tokens: int = 0  # the tokens before the first of these pages


@dataclass(slots=True, eq=False, kw_only=True)
class Ticket:
    """One request, for its whole life. An integration makes it, and may add fields in a subclass.

    An engine may drop a waiting request and tell nobody, so what was fetched for it is unpinned
    after a while. One that always calls `Requests.finish` clears `may_expire`.
    """

    rid: str
    prompt_tokens: int
    wishes: Wishes
    may_expire: bool = True

    # Only ucm/cache writes these.
    outcome: Outcome = field(default=Outcome.WHOLE, init=False)  # of its latest fetch
    stage_ms: float = field(default=0.0, init=False)  # how long that fetch took
    fetched_from: int | None = field(default=None, init=False)  # the page at which it began
    batches_at_arrival: int | None = field(default=None, init=False)  # until its second look
    unfit_pages: int = field(default=0, init=False)  # of a hit that found no room as a promise
    sought: Prefix | None = field(default=None, init=False)  # what `miss=` has to explain
    is_reported: bool = field(default=False, init=False)

    def label(self, tokens: int) -> Label:
        """For pages that end within the first `tokens`. `keep_s` holds only for the prompt."""
        label = self.wishes.label
        return replace(label, keep_s=0.0) if label.keep_s and tokens > self.prompt_tokens else label

    def seek(self, prefix: Prefix) -> None:
        """A later search from the same page covers only the length that the ranks agreed on."""
        if self.sought is None or self.sought.device_tokens != prefix.device_tokens:
            self.sought = prefix
