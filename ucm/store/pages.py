"""Writing and reading pages in RAM.

A `Shelf` stands for one pool's pages in one namespace. A `Reservation` is room for new pages, and a
`Hit` pins the pages of a prefix. Both hand out offsets into the RAM tier, and copy no bytes.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from ucm.store import _core
from ucm.store.folders import PAGE_VERSION
from ucm.store.labels import NO_LABEL, Label
from ucm.store.namespaces import tag_of
from ucm.store.options import PageFormat
from ucm.store.tiers import Tier, TierCounts

Key = str | bytes

_DEPARTURES = ("", "evicted", "expired", "")  # in the order of the native Departure
_DEPARTURE_KEYS = 64


class ShelfOwner(Protocol):
    """What a shelf needs of the `Store` that made it."""

    @property
    def local(self) -> _core.LocalTiers: ...

    def write_behind(
        self, shelf: Shelf, keys: Sequence[Key], parent: Key | None, label: Label
    ) -> None: ...

    def note_use(self, shelf: Shelf, pins: _core.Pins, span: slice, label: Label) -> None: ...


class Gap(NamedTuple):
    """What the local tiers know of the place where a prefix goes on with pages that they lack."""

    is_indexed: bool  # They have the first of those pages after all, or are receiving it.
    departure: str  # as `Shelf.departure` gives it
    # If the pages are new, and exactly one stored prefix goes on otherwise: its length from there.
    abandoned_pages: int


class Shelf:
    """Made by `Store.shelf`. Offsets are `[pages, len(parts)]` bytes into `store.memory`."""

    def __init__(self, store: ShelfOwner, namespace: str, fmt: PageFormat, parts: range) -> None:
        held = range(fmt.first_part, fmt.first_part + fmt.parts)
        if not parts or parts.step != 1 or parts[0] not in held or parts[-1] not in held:
            raise ValueError(f"parts {parts} must be a run within the format's {held}")
        self.store = store
        self.namespace = namespace
        self.format = fmt
        self.parts = parts
        # This name is hashed into every key. If it changed, no stored page could be found.
        name = json.dumps([PAGE_VERSION, namespace, fmt.pool, fmt.part_bytes])
        self.core = _core.Shelf(
            name,
            tag_of(namespace),
            fmt.part_bytes,
            fmt.parts,
            fmt.first_part,
            parts.start - fmt.first_part,
            len(parts),
            fmt.chained,
        )

    def reserve(
        self,
        keys: Sequence[Key],
        parent: Key | None = None,
        wait_s: float = 0.0,
        *,
        origin: Tier = Tier.HOST,
        label: Label = NO_LABEL,
    ) -> Reservation:
        """Claims room in RAM for consecutive pages of a prefix; `parent` is the page before them.

        Waits up to `wait_s` if the room is held by pages on their way to SSD.
        """
        core = self.store.local.reserve(self._labelled(keys, label, parent), int(origin), wait_s)
        return Reservation(self, keys, parent, core, label)

    def keep(self, keys: Sequence[Key], label: Label) -> None:
        """Applies `label.keep_s` to those of the pages that a local tier holds already."""
        self.store.local.relabel(self._labelled(keys, label))

    def unkeep(self, keys: Sequence[Key], label: Label) -> None:
        """Undoes `keep`, but not for pages that are kept for longer or are another tenant's."""
        self.store.local.unkeep(self._labelled(keys, label))

    def has_strangers(self, keys: Sequence[Key], label: Label) -> bool:
        """Whether a local tier holds any of the pages for another tenant than the label's."""
        return self.store.local.has_strangers(self._labelled(keys, label))

    def kept_until(self, keys: Sequence[Key]) -> int:
        """The second of `now()` until which a local tier keeps every one of the pages."""
        return self.store.local.kept_until_s(self._pages(keys))

    def departure(self, keys: Sequence[Key]) -> str:
        """Why the local tiers lack these consecutive pages: "evicted", "expired", or "".

        "" means that they are new or were cleared, or that they left too long ago to be remembered.
        """
        return self.gap(keys[:_DEPARTURE_KEYS], None).departure

    def gap(self, keys: Sequence[Key], parent: Key | None) -> Gap:
        """`keys` are a few consecutive pages, and `parent` is the page before them."""
        is_indexed, departure, pages = self.store.local.gap(self._pages(keys, parent))
        return Gap(is_indexed, _DEPARTURES[departure], pages)

    def locate(self, keys: Sequence[Key]) -> NDArray[np.uint8]:
        """The nearest local `Tier` of each page. Pins nothing, so it is only a hint."""
        return np.frombuffer(self.store.local.locate(self._pages(keys)), np.uint8)

    def pin(self, keys: Sequence[Key]) -> Pins:
        """Pins whichever of the pages are in RAM."""
        return Pins(self.store.local.lookup(self._pages(keys), False), len(keys))

    def ids(self, keys: Sequence[Key]) -> list[str]:
        """What the index calls each page. It is the same on every host."""
        return self._pages(keys).ids()

    def pin_ids(self, ids: Sequence[str]) -> Pins:
        return Pins(self.store.local.lookup(self.core.pages_with_ids(ids), False), len(ids))

    def ancestor_ids(self, page_id: str, most: int) -> list[str]:
        """The pages in RAM that lead up to this one, in the order of the prefix."""
        return self.store.local.ancestor_ids(self.core.pages_with_ids([page_id]), most)

    @property
    def whole(self) -> Shelf:
        """The same pages with the parts of all the ranks on this host."""
        fmt = self.format
        return Shelf(
            self.store, self.namespace, fmt, range(fmt.first_part, fmt.first_part + fmt.parts)
        )

    def checksums_match(
        self, offsets: NDArray[np.int64], payloads: NDArray[np.uint8]
    ) -> NDArray[np.bool_]:
        """Whether each payload has the checksum of the pinned part at its offset."""
        flat = np.ascontiguousarray(offsets, np.int64).reshape(-1)
        rows = np.ascontiguousarray(payloads).reshape(len(flat), self.format.part_bytes)
        matches = self.store.local.payloads_match(flat, rows)
        return np.array(matches, np.bool_).reshape(np.shape(offsets))

    def _labelled(
        self, keys: Sequence[Key], label: Label, parent: Key | None = None
    ) -> _core.Pages:
        pages = self._pages(keys, parent)
        pages.set_label(*label.native())
        return pages

    def _pages(self, keys: Sequence[Key], parent: Key | None = None) -> _core.Pages:
        return self.core.pages(_core.Keys(keys), 0, len(keys), parent)


class Pins:
    """Pages that stay in RAM until `release`. An offset of -1 marks one that was not there."""

    def __init__(self, pins: _core.Pins, pages: int) -> None:
        self._pins: _core.Pins | None = pins
        self.offsets = pins.offsets(pages)

    def release(self) -> None:
        pins, self._pins = self._pins, None
        if pins:
            pins.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class Reservation:
    """Room in RAM that only its holder may fill. Leaving the `with` block aborts it.

    An offset is -1 where the part exists, is being written by someone else, or found no room;
    `complete` is False in the last case. `is_barred` says that a clear forbids storing the pages,
    and `is_declined` that the tier prefers those that it holds.
    """

    def __init__(
        self,
        shelf: Shelf,
        keys: Sequence[Key],
        parent: Key | None,
        core: _core.Reservation,
        label: Label,
    ) -> None:
        self._label = label
        self._shelf = shelf
        self._keys = keys
        self._parent = parent
        self._core: _core.Reservation | None = core
        self.offsets = core.offsets()
        self.complete = core.complete
        self.is_barred = core.is_barred
        self.is_declined = core.is_declined

    def commit(self) -> None:
        """Checksums the parts, makes them visible, and queues them for the lower tiers."""
        store = self._shelf.store
        store.local.commit(self._open(), False)
        if not self.is_barred:
            store.write_behind(self._shelf, self._keys, self._parent, self._label)
        self.abort()

    def commit_verified(self) -> NDArray[np.bool_]:
        """For parts filled together with their trailers: publishes those whose checksum holds.

        Returns `ready()`. The pages stay pinned until `abort`.
        """
        self._shelf.store.local.commit(self._open(), True)
        return self.ready()

    def ready(self) -> NDArray[np.bool_]:
        """Which parts are whole now, whoever filled them."""
        return self._open().ready() >= 0

    def abort(self) -> None:
        core, self._core = self._core, None
        if core:
            core.abort()

    def _open(self) -> _core.Reservation:
        if self._core is None:
            raise ValueError("the reservation has ended")
        return self._core

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()


class Need(NamedTuple):
    """A pool of which a prefix needs every page, or only the last `window` before its end."""

    shelf: Shelf
    window: int | None = None

    def start(self, boundary: int) -> int:
        """The first page needed for a prefix of `boundary` pages."""
        return 0 if self.window is None else max(boundary - self.window, 0)


def boundaries(pages: int, present: Iterable[tuple[Need, NDArray[np.bool_]]]) -> NDArray[np.int64]:
    """The prefix lengths, up to `pages`, for which every need is met by the pages present."""
    ends = np.arange(1, pages + 1)
    met = np.ones(pages, np.bool_)
    for need, here in present:
        missing_before = np.concatenate(([0], np.cumsum(~here[:pages])))
        starts = 0 if need.window is None else np.maximum(ends - need.window, 0)
        met &= missing_before[1:] == missing_before[starts]
    return ends[met]


class Hit:
    """The pages of the longest prefix that is whole in RAM, pinned until `release`."""

    def __init__(
        self, local: _core.LocalTiers, keys: _core.Keys, needs: Sequence[Need], upto: int
    ) -> None:
        self._local: _core.LocalTiers | None = local
        self._pins: dict[Shelf, tuple[Need, _core.Pins]] = {}
        pages = upto if needs else 0
        trailing = []
        for need in needs:
            whole = need.window is None
            pins = local.lookup(need.shelf.core.pages(keys, 0, pages, None), whole)
            self._pins[need.shelf] = need, pins
            if whole:
                pages = pins.leading
            else:
                trailing.append((need, np.frombuffer(pins.origins(), np.uint8) != Tier.ABSENT))
        # Without windows every length up to `pages` can be restored; with them, only some.
        self._sparse: list[int] | None = None
        self.unbroken_pages = pages
        if trailing:
            self._sparse = boundaries(pages, trailing).tolist()
            pages = self._sparse[-1] if self._sparse else 0
        self.pages = pages
        if len(needs) > 1 or trailing:
            for need, pins in self._pins.values():
                pins.keep(need.start(pages), pages)

    @property
    def boundaries(self) -> list[int]:
        """Every restorable length in pages, ascending. Windows are pinned for the last only."""
        return list(range(1, self.pages + 1)) if self._sparse is None else self._sparse

    def offsets(self, shelf: Shelf) -> NDArray[np.int64]:
        """Where the shelf's pages, or those of its window, lie in the host tier."""
        if self._local is None:
            raise ValueError("the hit has been released")
        need, pins = self._pins[shelf]
        return pins.offsets(self.pages)[need.start(self.pages) :]

    def tiers(self, pages: int | None = None) -> TierCounts:
        """Counts the first `pages` of the first need's pool by the tier they were found in."""
        pages = self.pages if pages is None else min(pages, self.pages)
        origins = next((pins.origins()[:pages] for _, pins in self._pins.values()), b"")
        disk, remote = origins.count(Tier.DISK), origins.count(Tier.REMOTE)
        return TierCounts(pages - disk - remote, disk, remote)

    def mark_used(self, label: Label = NO_LABEL) -> None:
        """Tells eviction and expiry that a request used the pages. Only one rank should call it."""
        if self._local is not None:
            for shelf, (need, pins) in self._pins.items():
                shelf.store.note_use(shelf, pins, slice(need.start(self.pages), self.pages), label)
                pins.pages.set_label(*label.native())
                self._local.mark_used(pins)

    def release(self) -> None:
        self._local = None
        for _, pins in self._pins.values():
            pins.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
