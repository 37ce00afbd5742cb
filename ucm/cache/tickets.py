"""What the cache knows of one request: what it wishes, which pages it lacks, and how it stands."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ucm.cache.hints import Hints, read_hints
from ucm.logger import init_logger
from ucm.store import Label, Outcome, now
from ucm.store.labels import MAX_KEEP_S, tenant_of

logger = init_logger(__name__)

_LMCACHE_OPT_OUT = "lmcache.skip_save"


class Wishes(NamedTuple):
    """With `store` false, the engine's integration must offload nothing that the request adds."""

    store: bool
    label: Label
    hints: Hints | None = None


def read_wishes(
    params: object, salt: str | None, kv_hints: object = None, session_id: object = None
) -> Wishes:
    """Reads `{"ucm": {...}}` from what a client sent. Call it when the request arrives.

    `params` may be anything. Warnings never quote it, since it may hold the client's secrets.
    """
    store, keep_s = _read(params) if isinstance(params, Mapping) else (True, 0.0)
    if hints := read_hints(kv_hints, session_id):
        store, keep_s = store and hints.store, max([keep_s, *hints.retains.values()])
    return Wishes(store, Label(tenant_of(salt), keep_s if store else 0.0, now()), hints)


def _read(params: Mapping[object, object]) -> tuple[bool, float]:
    wishes = params.get("ucm")
    if wishes is None:
        wishes = {}
    if not isinstance(wishes, Mapping):
        return _store_nothing('"ucm" must be an object, such as {"store": false}')
    # A misspelt "store" must not get a confidential prompt stored.
    if any(name not in ("store", "keep_s") for name in wishes):
        return _store_nothing('"ucm" may hold only "store" and "keep_s"')
    store, skip = wishes.get("store", True), params.get(_LMCACHE_OPT_OUT, False)
    if not isinstance(store, bool) or not isinstance(skip, bool):
        return _store_nothing(f'"store" and "{_LMCACHE_OPT_OUT}" must be true or false')
    return store and not skip, _keep_s(wishes.get("keep_s"))


def _keep_s(value: object) -> float:
    if isinstance(value, int | float) and not isinstance(value, bool) and value >= 0:
        return float(min(value, MAX_KEEP_S))
    if value is not None:
        logger.warning_limit(
            'A request\'s "keep_s" is ignored: it must be a number of seconds, such as 86400'
        )
    return 0.0


def _store_nothing(cause: str) -> tuple[bool, float]:
    logger.warning_limit(
        "A request's wish is not understood, so its pages are not stored: %s", cause
    )
    return False, 0.0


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
    after a while. One that always calls `Requests.finish` clears `may_expire`. One that can
    compute the request's head while its tail is read sets `may_mix`.
    """

    rid: str
    prompt_tokens: int
    wishes: Wishes
    may_expire: bool = True
    may_mix: bool = False

    # Only ucm/cache writes these.
    outcome: Outcome = field(default=Outcome.WHOLE, init=False)  # of its latest fetch
    stage_ms: float = field(default=0.0, init=False)  # how long that fetch took
    fetched_from: int | None = field(default=None, init=False)  # the page at which it began
    batches_at_arrival: int | None = field(default=None, init=False)  # until its second look
    unfit_pages: int = field(default=0, init=False)  # of a hit that found no room as a promise
    sought: Prefix | None = field(default=None, init=False)  # what `miss=` has to explain
    is_obeyed: bool = field(default=False, init=False)  # whether its hints have been acted on
    is_reported: bool = field(default=False, init=False)
    rechecked_keys: Sequence[Any] = field(default=(), init=False)  # of its latest recheck
    is_cut: bool = field(default=False, init=False)  # whether rechecks have shortened its hit
    # Where the latest chunk of its head begins and ends, and where the device's tokens came from.
    head_start: int = field(default=0, init=False)
    head_end: int = field(default=0, init=False)
    head_tokens: int = field(default=0, init=False)
    loaded_tokens: int = field(default=0, init=False)

    def split(self, device_tokens: int) -> tuple[int, int, int]:
        """How many of these the device had anyway, ucm has loaded, and were computed as a head."""
        lost = max(self.head_end - device_tokens, 0)
        head = max(self.head_tokens - lost, 0)
        loaded = max(self.loaded_tokens + self.head_tokens - lost - head, 0)
        return device_tokens - loaded - head, loaded, head

    def earlier_keys(self, pages: int) -> Sequence[Any]:
        """Those of the device's `pages`, as far as they are known."""
        return ()

    def label(self, tokens: int) -> Label:
        """For pages that end within the first `tokens`. `keep_s` holds only for the prompt."""
        label = self.wishes.label
        return replace(label, keep_s=0.0) if label.keep_s and tokens > self.prompt_tokens else label

    def seek(self, prefix: Prefix) -> None:
        """A later search from the same page covers only the length that the ranks agreed on."""
        if self.sought is None or self.sought.device_tokens != prefix.device_tokens:
            self.sought = prefix
