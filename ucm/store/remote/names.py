"""The names of remote objects, which say whose they are so that they can be cleared unread.

    KEY TAG TENANT-PART    32, 8 and 12 hexadecimal digits with nothing between, and a decimal
    KEY-PART               a page of no known tenant, as 0.1.0 stored all of them

KEY stands for a page, TAG for its namespace, and PART is a part's global number. The releases up to
0.2 wrote the page's id, tag and tenant as they are. `Seal` now disguises all three.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ucm.store.labels import UNKNOWN_TENANT

_KEY_END, _TAG_END, _TENANT_END = 32, 40, 52


class Owner(NamedTuple):
    """A namespace's tag and a tenant. In a selection, None stands for any."""

    tag: int | None = None
    tenant: int | None = None

    @classmethod
    def of(cls, name: str) -> Owner:
        if name.find("-") != _TENANT_END:
            return cls(None, UNKNOWN_TENANT)
        return cls(int(name[_KEY_END:_TAG_END], 16), int(name[_TAG_END:_TENANT_END], 16))

    def names(self, ids: Iterable[str], parts: range) -> list[str]:
        """Each part of each of this owner's pages."""
        digits = "" if self.tenant == UNKNOWN_TENANT else f"{self.tag:08x}{self.tenant:012x}"
        endings = [f"{digits}-{part}" for part in parts]
        return [page + ending for page in ids for ending in endings]

    def wider(self) -> list[Owner]:
        """The selections that include this one."""
        return [Owner(tag, tenant) for tag in (None, self.tag) for tenant in (None, self.tenant)]

    def includes(self, other: Owner) -> bool:
        return self in other.wider()

    def pattern(self) -> str:
        """A regular expression for the start of the names that this selection includes."""
        if self == Owner():
            return ""
        if self == UNKNOWN_OWNER:
            return f"[0-9a-f]{{{_KEY_END}}}(-|$)"
        tag = ".{8}" if self.tag is None else f"{self.tag:08x}"
        tenant = ".{12}" if self.tenant is None else f"{self.tenant:012x}"
        return f"[0-9a-f]{{{_KEY_END}}}{tag}{tenant}"


UNKNOWN_OWNER = Owner(None, UNKNOWN_TENANT)


class Owners(frozenset[Owner]):
    """Several selections, which one listing serves."""

    def includes(self, other: Owner) -> bool:
        return not self.isdisjoint(other.wider())

    def pattern(self) -> str:
        return f"({'|'.join(sorted(owner.pattern() for owner in self))})"


class Stretch(NamedTuple):
    """Some parts of some pages of one shelf. Chained pages follow one another in their prefix."""

    owner: Owner
    ids: Sequence[str]
    parts: range
    stored_bytes: int  # of one part
    is_chained: bool


def page_of(name: str) -> str:
    """What the names of one page's parts have in common."""
    return name.rpartition("-")[0]


def first_parts(part: int) -> Iterator[int]:
    """The parts with which an object that holds this one may begin, if hosts split by halving."""
    yield part
    while part:
        part &= part - 1
        yield part


def with_released(name: str) -> tuple[str, ...]:
    """The name, and then the one that 0.1.0 gave to the same object if that is another."""
    if name.find("-") != _TENANT_END:
        return (name,)
    return name, name[:_KEY_END] + name[_TENANT_END:]
