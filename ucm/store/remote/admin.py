"""Clears the remote tier from outside any store, for `ucm clear`."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from ucm.store import _core
from ucm.store.labels import Selection
from ucm.store.namespaces import tag_of
from ucm.store.options import StoreError, StoreOptions
from ucm.store.remote.agent import Agent, visiting_agent
from ucm.store.remote.backends.base import BackendOptions, RemoteError
from ucm.store.remote.clearings import Clearings
from ucm.store.remote.names import Owner
from ucm.store.remote.url import parse_url

_STEP_TIMEOUT_S = 600.0
_NOTE_ATTEMPTS = 5


class RemoteCleared(NamedTuple):
    objects: int
    unknown_objects: int  # left alone, because their namespace and tenant are unknown


def clear(
    options: StoreOptions, selection: Selection, progress: Callable[[int], None] | None = None
) -> RemoteCleared:
    """Deletes the selected objects, and tells all hosts not to upload those pages again.

    `progress` gets the number of objects deleted so far. Raises StoreError if any may remain.
    """
    url = parse_url(options.remote_url or "")
    url.require_client()
    idle_s = selection.older_than_s
    if idle_s is not None:
        url.require_ages()
    tag = None if selection.namespace is None else tag_of(selection.namespace)
    owner, ttl_s = Owner(tag, selection.tenant), options.ttl_s or math.inf
    settings = BackendOptions(
        options.remote_size, options.io_threads, options.stall_timeout_s, ttl_s
    )
    objects = unknown = 0
    try:
        with visiting_agent(url, settings) as agent:
            agent.call("connect", "", True, timeout_s=2 * options.stall_timeout_s)
            started = _core.now()
            # The second pass finds what was being written during the first. The second note covers
            # the pages that a host still saw in the remote after the first note.
            for is_last in (False, True):
                _announce(agent, owner, _core.now() if idle_s is None else started - idle_s)
                cursor, unknown = None, 0
                while True:
                    erased = agent.call(
                        "erase",
                        owner,
                        idle_s,
                        cursor,
                        idle_s is not None,
                        timeout_s=_STEP_TIMEOUT_S,
                    )
                    objects, unknown = objects + erased.objects, unknown + erased.unknown_objects
                    if progress:
                        progress(objects)
                    if (cursor := erased.cursor) is None:
                        break
                if not objects and not is_last:
                    break
    except RemoteError as error:
        raise StoreError(f"the remote tier {url} is not fully cleared: {error}") from None
    return RemoteCleared(objects, unknown)


def _announce(agent: Agent, owner: Owner, at: float) -> None:
    """Reads the note back, because another clear may have replaced it at the same moment."""
    for _ in range(_NOTE_ATTEMPTS):
        clearings = Clearings()
        clearings.learn(agent.call("load_note"))
        if clearings.cleared_at(owner) >= at:
            return
        clearings.add(owner, at)
        agent.call("save_note", clearings.note())
        time.sleep(0.05)
    raise RemoteError("it does not keep the note that tells other hosts of the clear")
