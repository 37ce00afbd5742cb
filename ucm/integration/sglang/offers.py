"""Decides which nodes of SGLang's tree are offloaded, for which request, and acknowledges them.

SGLang offers a node only while it inserts a request whose tokens pass through that node, and splits
a node first if the request shares only its beginning. So an offload belongs to the request that is
entering the tree, and without one nothing is stored. The nodes of a request that opts out stay
unmarked, and are offered again only as part of a later request's own prefix.

SGLang offers each node once. But the store may lose a prefix that the device keeps, and a node
may gain a window or a recurrent state long after it was stored. So a request also offers the prefix
that it found on the device, and the state at each point where it enters the tree. The offload
worker copies only what no local tier has.

What is offered depends on the tree and the request alone, so it is the same on every rank.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

import torch

from ucm.cache.base import Cache, Offload
from ucm.integration.patching import Original
from ucm.integration.sglang import legacy
from ucm.integration.sglang.length_limit import LengthLimit
from ucm.integration.sglang.pools.base import KV, STATE, WINDOW, PoolSet
from ucm.integration.sglang.reports import Reports
from ucm.integration.sglang.ticket import SglangTicket, ticket_of
from ucm.store import Label
from ucm.telemetry.faults import contained

_RECENT_OFFLOADS = 8


class Offer(NamedTuple):
    """It has the fields that ucm reads from SGLang's transfers."""

    name: str
    keys: Sequence[str]
    device_indices: torch.Tensor
    only_if_missing: bool = True


class _Approved(list[Any]):
    """Transfers that may be stored. SGLang hands this list on to the linker as it is."""

    def __init__(self, transfers: Iterable[Any], label: Label, parent: str | None = None) -> None:
        super().__init__(transfers)
        self.label = label
        self.parent = parent  # the key of the page before the first


class _Author(NamedTuple):
    ticket: SglangTicket
    label: Label


class Offers:
    """A method that takes `original` is a hook. `wrapper` is SGLang's object around the linker."""

    def __init__(
        self, cache: Cache, pools: PoolSet, limit: LengthLimit | None, reports: Reports
    ) -> None:
        self._cache = cache
        self._pools = pools
        self._limit = limit
        self._reports = reports
        self._author: _Author | None = None
        self._offloads: deque[Offload] = deque()  # in the order in which SGLang takes their ends

    # A request enters the tree

    @contextmanager
    def on_behalf_of(self, ticket: SglangTicket, tokens: int) -> Iterator[None]:
        """Meanwhile, whatever enters the tree is within the first `tokens` of this request."""
        outer = self._author
        self._author = _Author(ticket, ticket.label(tokens)) if ticket.wishes.store else None
        try:
            yield
        finally:
            self._author = outer

    def checkpoint(self, original: Original, tree: Any, req: Any, *, up_to: int, **kw: Any) -> None:
        original(tree, req, up_to=up_to, **kw)
        ticket = ticket_of(req)
        if ticket.wishes.label.keep_s and up_to >= ticket.prompt_tokens and not ticket.is_kept:
            ticket.is_kept = True
            self._keep_prompt(tree, req.last_node, ticket)
        self._reports.trace_output(req, up_to)

    def checkpoint_into_tree(
        self, original: Original, tree: Any, req: Any, *, up_to: int, **kw: Any
    ) -> None:
        ticket, wrapper, pages = ticket_of(req), tree.linker, up_to // tree.page_size
        # The store may have lost the prefix of the last pages while the request ran.
        has_grown = pages > ticket.offered_pages
        with_prefix = ticket.offered_node is None or (has_grown and req.finished())
        has_windows, ticket.offered_pages = len(wrapper._components) > 1, pages
        with self.on_behalf_of(ticket, up_to):
            if with_prefix or has_windows:
                self._offer_again(wrapper, req, with_prefix)
            original(tree, req, up_to=up_to, **kw)
            if has_windows:
                self._offer_again(wrapper, req, with_prefix=False)

    def insert(self, original: Original, tree: Any, params: Any) -> Any:
        """Under a length limit, only the insert's result tells which nodes may be stored."""
        result = original(tree, params)
        if self._limit is not None and (author := self._author) is not None:
            for node_id in self._limit.nodes_to_store(tree, author.ticket, result):
                transfers = tree.tree_core.build_external_linker_offload_transfers(node_id)
                if transfers is not None:
                    parent = legacy.parent_hash(tree, node_id)
                    tree.linker._offload_node(node_id, _Approved(transfers, author.label, parent))
        return result

    def offload_node(self, original: Original, wrapper: Any, node_id: Any, transfers: Any) -> None:
        if isinstance(transfers, _Approved):
            original(wrapper, node_id, transfers)
        elif self._limit is None and self._author is not None:
            parent = legacy.parent_hash(wrapper.cache, node_id)
            original(wrapper, node_id, _Approved(transfers, self._author.label, parent))

    def _offer_again(self, wrapper: Any, req: Any, with_prefix: bool) -> None:
        ticket, node, tree = ticket_of(req), req.last_node, wrapper.cache
        if self._author is None or (not with_prefix and node == ticket.offered_node):
            return
        ticket.offered_node = node
        # A streaming session has a stand-in for a node, and a decode server leaves the prompt's
        # pages to the prefill server.
        if not isinstance(node, int) or getattr(req, "linker_offload_skip_prefix_len", 0) > 0:
            return
        if _is_on_offer(wrapper, node):
            return
        offers = _offers(wrapper, node, with_prefix)
        is_fit = offers and (self._limit is None or self._limit.is_fit(tree, node))
        if is_fit and self.submit(_Approved(offers, self._author.label)):
            legacy.add_pending_offload(wrapper, node, tree.inc_lock_ref(node).to_dec_params())

    @contained("keeping a prompt", None)
    def _keep_prompt(self, tree: Any, node: Any, ticket: SglangTicket) -> None:
        """Applies `keep_s` to the pages that were stored earlier, which no offload covers."""
        if isinstance(node, int):  # A streaming session has a stand-in.
            pages = ticket.prompt_tokens // tree.page_size
            self._cache.requests.keep(ticket, keys_up_to(tree, node)[:pages])

    # The offloads under way

    def submit(self, transfers: Sequence[Any]) -> bool:
        """True owes SGLang one acknowledgement, even if the offload fails."""
        if not isinstance(transfers, _Approved):
            return False
        runs = self._pools.runs(transfers, transfers.parent)
        if self._author is not None:  # SGLang offers a hit as if it had been computed.
            for run in runs:
                run.loaded = None if run.only_if_missing else self._author.ticket.loaded_key
        offload = self._cache.copies.offload(runs, transfers.label)
        if offload is not None:
            self._offloads.append(offload)
        return offload is not None

    def count_ended(self) -> int:
        """How many offloads have ended, from the oldest up to the first that has not."""
        for count, offload in enumerate(self._offloads):
            if offload.is_stored is None:
                return count
        return len(self._offloads)

    def pop_ended(self) -> bool:
        """Whether the oldest offload stored all its pages."""
        if self._offloads[0].is_stored is None:
            self._cache.copies.drain()
        return bool(self._offloads.popleft().is_stored)

    def are_stored(self, count: int) -> bool:
        return all(offload.is_stored for offload in islice(self._offloads, count))

    def forget_ended(self, count: int | None = None) -> None:
        """Forgets the oldest `count`, or all."""
        for _ in range(len(self._offloads) if count is None else count):
            self._offloads.popleft()

    def flush_cache(self, original: Original, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        """Waits for the offloads first, because SGLang refuses a flush while any is under way."""
        tree = scheduler.tree_cache
        # In a pipeline the stages acknowledge offloads together, so waiting here would not help.
        if tree.linker.pending_offloads and tree.pp_size == 1:
            self._cache.copies.drain()
            tree.check_hicache_events()
        return original(scheduler, *args, **kwargs)


def _is_on_offer(wrapper: Any, node: int) -> bool:
    """Whether an offload of this very prefix is under way, as when a batch shares a system prompt.

    The stages of a pipeline might differ on that.
    """
    if len(wrapper._components) > 1 or wrapper.cache.pp_size > 1:
        return False
    recent = wrapper.pending_offloads[-_RECENT_OFFLOADS:]
    return any(each.lock_node_id == node and not each.publish_node_ids for each in recent)


@contained("reading SGLang's tree", ())
def keys_up_to(tree: Any, node: int) -> Sequence[str]:
    return tree.tree_core.get_prefix_hash_values(node) + tree.tree_core.get_hash_values(node)


@contained("reading SGLang's tree", ())
def _offers(wrapper: Any, node: int, with_prefix: bool) -> list[Offer]:
    tree = wrapper.cache
    if tree.get_last_hash_value(node) is None:
        return []
    offers = []
    for component in wrapper._components:
        kind = component.component_type.name
        if kind != "FULL":
            offers.append((_window if kind == "SWA" else _state)(tree, node, component))
        elif with_prefix:
            offers.append(_prefix(tree, node))
    return [offer for offer in offers if offer and offer.name in wrapper.cache_linker.pools]


def _prefix(tree: Any, node: int) -> Offer | None:
    keys = keys_up_to(tree, node)
    slots = tree.path_device_indices(node)
    return Offer(KV, keys, slots) if len(slots) == len(keys) * tree.page_size else None


def _state(tree: Any, node: int, component: Any) -> Offer | None:
    slot = tree.tree_core.get_component_device_value(node, component.component_type)
    return None if slot is None else Offer(STATE, [tree.get_last_hash_value(node)], slot)


def _window(tree: Any, node: int, component: Any) -> Offer | None:
    """The window that ends with `node` may begin in its ancestors. The node's lock covers them."""
    core, page_size = tree.tree_core, tree.page_size
    wanted = -(-component.sliding_window_size // page_size)
    keys: list[str] = []
    slots: list[torch.Tensor] = []
    for step in reversed(core.collect_path_info([node])[0]):
        value = core.get_component_device_value(step.node_id, component.component_type)
        pages = 0 if value is None else min(len(value) // page_size, wanted - len(keys))
        if pages:
            keys[:0] = core.get_hash_values(step.node_id)[-pages:]
            slots.insert(0, value[-pages * page_size :])
        if pages * page_size < step.path_end - step.path_start:
            break
    return Offer(WINDOW, keys, torch.cat(slots).long()) if keys else None
