"""The layout for a remote that bills each request: a pack holds many consecutive pages.

A pack is named after its first page, and begins with a list of all its pages. It never changes. A
prefix that grows or branches goes on in a pack that begins with its first new page, so every page
is stored once and is shared exactly. A reader follows these lists, and then reads ranges.

So that it need not follow them one by one, some pages always begin a pack. Their ids say which.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

from ucm.store.remote.backends.base import Backend, ObjectError, Read, Written, map_to_the_end
from ucm.store.remote.names import Owner, Stretch, first_parts
from ucm.store.remote.parts import Buffers, Cells, Sent
from ucm.store.remote.seal import HEAD_BYTES, TAG_BYTES, Cipher, Seal

_MAX_PAGES = 512
_ID_BYTES = 16
MAX_LIST_BYTES = HEAD_BYTES + _MAX_PAGES * _ID_BYTES + TAG_BYTES
_QUESTIONS = 64  # at once
_GUESSES = 32
_REMEMBERED_PAGES = 1 << 16


class Cuts:
    """Where the packs of one shelf begin. It is the same on every host of the fleet."""

    def __init__(self, seal: Seal, object_bytes: int, stretch: Stretch) -> None:
        self._seal = seal
        fitting = object_bytes // ((stretch.stored_bytes + TAG_BYTES) * len(stretch.parts))
        self.most_pages = min(max(fitting, 1), _MAX_PAGES) if stretch.is_chained else 1

    def is_cut(self, page: str) -> bool:
        """It depends on the secret, or the sizes of its packs would give a prompt away."""
        return int.from_bytes(self._seal.digest(f"cut {page}", 4)) * self.most_pages < 1 << 32

    def starts(self, ids: Sequence[str], start: int, pages: int) -> Iterator[int]:
        """The later starts, if packs of up to `pages` follow from `start` on."""
        for number in range(start + 1, len(ids)):
            if number - start == pages or self.is_cut(ids[number]):
                yield (start := number)


class Pack(NamedTuple):
    name: str
    cipher: Cipher
    parts: range

    @property
    def cells_at(self) -> int:
        return HEAD_BYTES + self.cipher.head.listed_pages * _ID_BYTES + TAG_BYTES


class Packs:
    def __init__(self, backend: Backend, seal: Seal, buffers: Buffers, object_bytes: int) -> None:
        self._backend = backend
        self._seal = seal
        self._buffers = buffers
        self._object_bytes = object_bytes
        self._askers = ThreadPoolExecutor(_QUESTIONS)
        # The packs in which a page was last found, with its place in each. With none, the page is
        # only known to come last in something, so that a pack may well begin after it.
        self._places: OrderedDict[str, dict[int, tuple[Pack, int]]] = OrderedDict()
        self._lock = threading.Lock()

    def has(self, stretch: Stretch, before: Sequence[str]) -> list[bool]:
        """`before` are the pages that lead up to these. The answer is exact up to the first gap."""
        return self._find(stretch, before, past_gaps=not stretch.is_chained)

    def touch(self, stretch: Stretch, before: Sequence[str]) -> list[bool]:
        """To read a pack's list is to use it."""
        return self._find(stretch, before, past_gaps=True)

    def read(self, stretch: Stretch, cells: Cells, cleared_until: int) -> dict[int, Read | None]:
        outcomes: dict[int, Read | None] = {}
        wanted: dict[Pack, dict[int, tuple[int, memoryview]]] = defaultdict(dict)
        for number, (page, part) in enumerate(itertools.product(stretch.ids, stretch.parts)):
            if cell := cells[number]:
                outcomes[number] = Read.MISSING
                for pack, place in reversed(self._places.get(page, {}).values()):
                    if part in pack.parts:
                        at = place * len(pack.parts) + part - pack.parts.start
                        wanted[pack][at] = number, cell
                        break
        reads = map_to_the_end(
            self._askers, lambda pack: self._read(pack, wanted[pack], cleared_until), list(wanted)
        )
        return outcomes | {number: outcome for some in reads for number, outcome in some.items()}

    def write(
        self, stretch: Stretch, cells: Sequence[memoryview], birth: int, cleared_until: int
    ) -> Sent:
        """A pack that is there already may hold fewer parts, and the pages of another branch."""
        ids, parts = stretch.ids, stretch.parts
        while parts:
            [name] = self._seal.names(stretch.owner, ids[:1], parts[:1])
            pack = Pack(name, self._seal.begin(name, birth, len(ids), len(parts)), parts)
            places = itertools.product(range(len(ids)), range(-len(parts), 0))
            ours = [cells[(page + 1) * len(stretch.parts) + part] for page, part in places]
            written = self._write(pack, ids, ours)
            if written != Written():
                return Sent(len(ids), replace(written, stored=written.stored * len(ours)))
            found, listed = self._look(stretch.owner, ids[0], parts.start)
            if found and found.cipher.head.birth <= cleared_until:
                self._backend.delete([name])
                found = None
            if not found:
                return Sent(len(ids), Written(postponed=1))
            ids, parts = ids[: _common(ids, listed)], range(found.parts.stop, parts.stop)
        return Sent(len(ids), Written())

    def names(self, stretch: Stretch) -> list[str]:
        """Of the packs that these pages were found in, or were written as."""
        found = (place for page in stretch.ids for place in self._places.get(page, {}).values())
        first = self._seal.names(stretch.owner, stretch.ids[:1], stretch.parts[:1])
        return list({*first, *(pack.name for pack, _ in found)})

    def _find(self, stretch: Stretch, before: Sequence[str], past_gaps: bool) -> list[bool]:
        """The hosts of a replica each store their own parts, so it may take several walks."""
        ids, first, part = [*before, *stretch.ids], len(before), stretch.parts.start
        cuts = Cuts(self._seal, self._object_bytes, stretch)
        found = [True] * len(stretch.ids)
        while part < stretch.parts.stop and any(found):
            packs = self._walk(stretch.owner, ids, first, part, cuts, past_gaps)[first:]
            found = [was and pack is not None for was, pack in zip(found, packs, strict=True)]
            part = min((pack.parts.stop for pack in packs if pack), default=part)
        if stretch.is_chained and False in found:  # the request is about to store the others
            gap = first + found.index(False)
            self._remember({page: {} for page in (*ids[:gap][-1:], ids[-1])})
        return found

    def _walk(
        self, owner: Owner, ids: Sequence[str], first: int, part: int, cuts: Cuts, past_gaps: bool
    ) -> list[Pack | None]:
        """The pack that holds `part` of each page. Each round asks its questions at once."""
        packs: list[Pack | None] = [None] * len(ids)
        asked: set[int] = set()
        due = {first, *self._anchors(ids, first, cuts)}
        if has_guessed := past_gaps:
            due.update(cuts.starts(ids, first, cuts.most_pages))
        nearest = 0  # of the packs that begin before the first page
        while due := {n for n in due - asked if nearest <= n < len(ids) and not packs[n]}:
            asked |= due
            questions = list(itertools.product(sorted(due), first_parts(part)))
            answers = map_to_the_end(
                self._askers, lambda each: self._look(owner, ids[each[0]], each[1]), questions
            )
            due = set()
            for (start, _), (pack, listed) in zip(questions, answers, strict=True):
                if not pack or part not in pack.parts:
                    continue
                end = start + _common(ids[start : start + len(listed)], listed)
                packs[start:end] = [pack] * (end - start)
                key = pack.parts.start
                self._remember({ids[n]: {key: (pack, n - start)} for n in range(start, end)})
                nearest = max(nearest, min(end, first))
                due.add(end)
                if end <= first or end - start < len(listed):
                    continue
                previous = packs[start - 1] if start else None
                if previous and previous.cipher.head.listed_pages == len(listed):
                    due.update(itertools.islice(cuts.starts(ids, end, len(listed)), _GUESSES))
                if not has_guessed:
                    due.update(cuts.starts(ids, end, cuts.most_pages))
                    has_guessed = True
        return packs

    def _anchors(self, ids: Sequence[str], first: int, cuts: Cuts) -> list[int]:
        """Where a pack that holds the first page may begin: at the last cut, or after it."""
        cut = next((n for n in range(first, 0, -1) if cuts.is_cut(ids[n])), 0)
        likely = (n for n in range(first - 1, cut, -1) if self._is_last(ids[n - 1]))
        return [cut, *itertools.islice(likely, 2)]

    def _is_last(self, page: str) -> bool:
        places = self._places.get(page)
        return places is not None and all(
            place + 1 == pack.cipher.head.listed_pages for pack, place in places.values()
        )

    def _remember(self, found: dict[str, dict[int, tuple[Pack, int]]]) -> None:
        with self._lock:
            for page, places in found.items():
                earlier = self._places.pop(page, {})
                self._places[page] = {k: v for k, v in earlier.items() if k not in places} | places
            while len(self._places) > _REMEMBERED_PAGES:
                self._places.popitem(last=False)

    def _look(self, owner: Owner, page: str, part: int) -> tuple[Pack | None, list[str]]:
        """The pack that begins with this part of this page, and its pages."""
        [name] = self._seal.names(owner, [page], range(part, part + 1))
        data = memoryview(bytearray(MAX_LIST_BYTES))
        with (
            contextlib.suppress(ObjectError),
            self._backend.open_range(name, 0, len(data)) as stream,
        ):
            if stream is None:
                return None, []
            data = data[: stream.readinto(data)]
            if cipher := self._seal.resume(name, data):
                pack = Pack(name, cipher, range(part, part + cipher.head.parts))
                listed = memoryview(bytearray(cipher.head.listed_pages * _ID_BYTES))
                is_sound = cipher.open(0, data[HEAD_BYTES : pack.cells_at], listed)
                ids = listed.hex(" ", _ID_BYTES).split()
                if is_sound and pack.parts and ids[:1] == [page]:
                    return pack, ids
            self._backend.delete([name])  # or it would keep a sound one out
        return None, []

    def _read(
        self, pack: Pack, wanted: dict[int, tuple[int, memoryview]], cleared_until: int
    ) -> dict[int, Read | None]:
        if pack.cipher.head.birth <= cleared_until:
            return {number: None for number, _ in wanted.values()}
        outcomes: dict[int, Read | None] = {number: Read.FAILED for number, _ in wanted.values()}
        span = range(min(wanted), max(wanted) + 1)
        cell = memoryview(bytearray(len(wanted[span[0]][1]) + TAG_BYTES))
        place = pack.cells_at + span[0] * len(cell), len(span) * len(cell)
        with (
            contextlib.suppress(ObjectError),
            self._backend.open_range(pack.name, *place) as stream,
        ):
            if stream is None:
                return dict.fromkeys(outcomes, Read.MISSING)
            for at in span:
                arrived = cell[: stream.readinto(cell)]
                if at in wanted:
                    number, plain = wanted[at]
                    is_sound = pack.cipher.open(1 + at, arrived, plain)
                    outcomes[number] = Read.DONE if is_sound else Read.SPOILED
        return outcomes

    def _write(self, pack: Pack, ids: Sequence[str], cells: Sequence[memoryview]) -> Written:
        cell_bytes = len(cells[0]) + TAG_BYTES
        size = pack.cells_at + len(cells) * cell_bytes
        with self._buffers.one() as offset:
            whole = self._buffers.memory[offset : offset + self._buffers.size_bytes][:size]
            whole[:HEAD_BYTES] = pack.cipher.head_bytes
            pack.cipher.seal(0, bytes.fromhex("".join(ids)), whole[HEAD_BYTES : pack.cells_at])
            for number, at in enumerate(range(pack.cells_at, size, cell_bytes)):
                pack.cipher.seal(1 + number, cells[number], whole[at : at + cell_bytes])
            return self._backend.write([pack.name], [offset], size)


def _common(ids: Sequence[str], listed: Sequence[str]) -> int:
    equal = (ours == theirs for ours, theirs in zip(ids, listed, strict=False))
    return len(list(itertools.takewhile(bool, equal)))
