"""Adds the pages in RAM and on the SSD to the stream of SGLang's `--kv-events-config`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from sglang.srt.disaggregation.kv_events import (
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
    StorageMedium,
)

from ucm.cache.base import Announcer, Arrived, Left
from ucm.integration.patching import Original
from ucm.integration.sglang import hooks, legacy
from ucm.logger import init_logger
from ucm.store import Tier
from ucm.telemetry.faults import contained

logger = init_logger(__name__)

Pages = Sequence[Any]  # SGLang's BlockStored event for each page of a node


class _Feed:
    """The events of one tree. It outlives a linker, since SGLang can attach another."""

    def __init__(self, tree: Any) -> None:
        self._tree = tree
        self._announcer: Announcer[Pages] = Announcer()

    @contained("announcing pages", None)
    def expect(self, last_node_id: Any, anchor_id: Any) -> None:
        """The nodes after the anchor, up to the last, are being stored or have been loaded."""
        self._follow_linker()
        core, path = self._tree.tree_core, [last_node_id]
        while path[-1] not in (anchor_id, None):
            path.append(core.get_parent_node_id(path[-1]))
        for node_id in reversed(path[:-1]):
            by_key = core.storage_event_metadata(node_id)
            pages = list(by_key.values())
            if names := [page.block_hashes[0] for page in pages]:
                self._announcer.expect(list(by_key), names, pages, pages[0].parent_block_hash)

    @contained("announcing pages", None)
    def extend(self, events: list[Any]) -> list[Any]:
        self._follow_linker()
        events = [new for event in events for new in self._follow_device(event)]
        return [*events, *map(_event_of, self._announcer.changes())]

    def _follow_linker(self) -> None:
        linker: Any = getattr(self._tree.linker, "cache_linker", None)
        if linker is not None:
            linker.cache.announce_to(self._announcer)

    def _follow_device(self, event: Any) -> list[Any]:
        if isinstance(event, BlockStored):
            self._announcer.device_stored(event.block_hashes)
        elif isinstance(event, BlockRemoved):
            self._announcer.device_removed(event.block_hashes)
        elif isinstance(event, AllBlocksCleared):
            flushed = self._announcer.device_flushed()
            if flushed is not None:
                gpu = StorageMedium.GPU
                return [BlockRemoved(block_hashes=hashes, medium=gpu) for _, hashes in flushed]
        return [event]


_feeds: dict[int, _Feed] = {}  # by the id of the tree's core, which its feed keeps alive


def follow(tree: Any) -> None:
    """Call it for a new tree with ucm's linker. Only the rank that publishes events takes part."""
    core = tree.tree_core
    if not core.kv_events.enabled:
        return
    if not legacy.describes_stored_pages(core):
        logger.warning("The KV events of this SGLang version cannot include the pages in ucm.")
        return
    hooks.install(hooks.CORE, on=type(core))
    _feeds[id(core)] = _Feed(tree)


def offloading(original: Original, core: Any, node_id: Any) -> None:
    if (feed := _feeds.get(id(core))) is not None:
        feed.expect(node_id, core.get_parent_node_id(node_id))
    original(core, node_id)


def prefetched(original: Original, core: Any, from_node_id: Any, until_node_id: Any) -> None:
    if (feed := _feeds.get(id(core))) is not None:
        feed.expect(from_node_id, until_node_id)
    original(core, from_node_id, until_node_id)


def take_events(original: Original, tree: Any) -> list[Any]:
    events, feed = original(tree), _feeds.get(id(tree.tree_core))
    extended = None if feed is None else feed.extend(events)
    return events if extended is None else extended


def _event_of(change: Arrived[Pages] | Left) -> Any:
    medium = StorageMedium.CPU if change.tier == Tier.HOST else StorageMedium.DISK
    if isinstance(change, Left):
        return BlockRemoved(block_hashes=change.names.view(np.int64).tolist(), medium=medium)
    pages = change.note[change.start : change.end]
    return msgspec.structs.replace(
        pages[0],
        block_hashes=[page.block_hashes[0] for page in pages],
        token_ids=list(itertools.chain.from_iterable(page.token_ids for page in pages)),
        medium=medium,
    )
