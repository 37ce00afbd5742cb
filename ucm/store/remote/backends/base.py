"""What the remote tier asks of a backend, which is its client for one storage system.

An object is an immutable byte string with a name. A backend reads it into, and writes it from, an
offset in `memory`, a buffer in which ucm seals and opens pages. Backends run in the agent process,
where several threads call them at once and any call may block for ever. docs/python-api.md says how
to add one.
"""

from __future__ import annotations

import base64
import contextlib
import enum
import importlib.util
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, wait
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeVar
from urllib.parse import SplitResult, parse_qsl

from ucm.store.options import StoreError
from ucm.store.remote.names import UNKNOWN_OWNER, Owner, Owners
from ucm.store.tiers import TierError

_T = TypeVar("_T")
_R = TypeVar("_R")


class RemoteError(TierError):
    """A call to the remote failed. The message is logged, so it holds no password.

    A backend sets `retryable` if the fault may pass and the call no longer touches the memory.
    The agent then repeats the call. Any other exception, or a third failure, ends the agent and
    switches the tier off until a probe succeeds.
    """


class ObjectError(RemoteError):
    """One object cannot be read, and the remote is otherwise well."""


class Stream(Protocol):
    def readinto(self, buffer: memoryview, /) -> int:
        """Fills the buffer, unless the object ends first."""


@dataclass(frozen=True)
class BackendOptions:
    capacity_bytes: int  # the cap, for a backend that must enforce one itself
    io_threads: int
    stall_timeout_s: float
    ttl_s: float = math.inf  # an object that is unused for this long counts as absent
    capacity_is_default: bool = True  # the operator did not give the cap
    is_server: bool = False  # not a command, so it may tidy the remote


class RemoteUrl(ABC):
    """The parsed address of one storage system. Its `str` is logged, so it holds no password."""

    example: ClassVar[str]
    readers: ClassVar[int] = 4  # how many reads a rank runs at once
    writers: ClassVar[int] = 1
    batch_bytes: ClassVar[int] = 32 << 20  # the most that one read or write carries
    objects_per_read: ClassVar[int] = 128
    objects_per_round_trip: ClassVar[int] = 1  # how many names `has` checks for the price of one
    # Whether each request is slow or billed. ucm then reads and writes without asking first, and
    # passes all the parts that a host holds of a page in one call, which one rank makes for all.
    is_metered: ClassVar[bool] = False
    # Above 0, ucm packs pages into objects of up to this size, and reads them with `open_range`.
    object_bytes: ClassVar[int] = 0

    @classmethod
    @abstractmethod
    def parse(cls, url: SplitResult) -> Self:
        """Raises ValueError with advice if the URL is misspelt. Does no I/O."""

    @abstractmethod
    def open(self, memory: memoryview, options: BackendOptions) -> Backend:
        """Makes the backend, in the agent process."""

    def require_client(self) -> None:  # noqa: B027
        """Raises StoreError if a package that the backend needs is not installed."""

    def require_ages(self) -> None:  # noqa: B027
        """Raises StoreError if the backend cannot tell, at this URL, when an object was used."""

    def max_write_bytes(self, capacity_bytes: int) -> int:
        """The most that one `write` should carry."""
        return self.batch_bytes


class Read(enum.IntEnum):
    DONE = 0
    MISSING = 1
    SPOILED = 2  # there, but of another size; ucm deletes it
    FAILED = 3  # this host could not read it, which says nothing about the object


@dataclass(frozen=True)
class Written:
    """An object in no count was there already. A full or read-only remote refuses."""

    stored: int = 0
    refused: int = 0
    reason: str = ""
    postponed: int = 0  # not there yet, and worth sending again in a while


@dataclass(frozen=True)
class Usage:
    """What all hosts together keep in the remote. A figure that is unknown is None."""

    used_bytes: int | None = None
    capacity_bytes: int | None = None
    objects: int | None = None
    refusal: str = ""  # why it takes no new objects, and what to set


class Listed(NamedTuple):
    name: str
    idle_s: float  # since its last use; infinite if that is unknown


class Erased(NamedTuple):
    objects: int = 0
    unknown_objects: int = 0  # left alone, because their names do not say whose they are
    cursor: Any = None  # where to go on, or None at the end


class Backend(ABC):
    """Writing, reading and touching an object all count as using it."""

    @abstractmethod
    def connect(self, anchor: str, create: bool) -> str:
        """Returns an anchor, by which the next agent can tell that it meets the same remote.

        It is called again after a failure. Without `create`, it changes nothing in the remote.
        """

    @abstractmethod
    def has(self, groups: Sequence[Sequence[str]]) -> list[bool]:
        """For each group, whether all its objects are there and unexpired."""

    @abstractmethod
    def read(self, names: Sequence[str], offsets: Sequence[int], size: int) -> list[Read]:
        """Fills `size` bytes at each offset, and never more. ucm verifies them."""

    @abstractmethod
    def write(self, names: Sequence[str], offsets: Sequence[int], size: int) -> Written:
        """Stores `size` bytes from each offset. No reader may see half an object."""

    @abstractmethod
    def touch(self, names: Sequence[str], size: int) -> list[bool]:
        """Marks the objects as used, for eviction and for expiry. Says which of them are there."""

    @abstractmethod
    def delete(self, names: Sequence[str]) -> int:
        """Returns how many objects are still there, because this host may not delete them."""

    @abstractmethod
    def scan(self, cursor: Any) -> tuple[list[Listed], Any]:
        """Lists some objects, expired ones too, and says where to go on. None starts and ends."""

    @abstractmethod
    def load_note(self) -> bytes:
        """The note that any host saved last, or nothing. It records what has been cleared."""

    @abstractmethod
    def save_note(self, note: bytes) -> None:
        """Replaces the note, which is small and should be neither evicted nor expired."""

    def load_record(self, name: str) -> bytes:
        """A record is a small named byte string that is never evicted. An absent one is empty.

        By default all records are kept in the note, so two hosts that save at once may lose one.
        """
        return base64.b64decode(self._noted()["records"].get(name, ""))

    def save_record(self, name: str, data: bytes) -> None:
        noted = self._noted()
        noted["records"][name] = base64.b64encode(data).decode()
        self.save_note(json.dumps(noted).encode())

    def delete_record(self, name: str) -> None:
        noted = self._noted()
        noted["records"].pop(name, None)
        self.save_note(json.dumps(noted).encode())

    def record_names(self) -> list[str]:
        return list(self._noted()["records"])

    def _noted(self) -> dict[str, Any]:
        with contextlib.suppress(ValueError, TypeError):
            return {"records": {}} | json.loads(self.load_note())
        return {"records": {}}

    def sizes(self, names: Sequence[str]) -> list[int]:
        """The bytes of each object, or 0 if it is absent."""
        raise RemoteError("its backend cannot tell the size of an object")

    def open_range(
        self, name: str, start: int, size: int
    ) -> contextlib.AbstractContextManager[Stream | None]:
        """Makes one request, which is a use. Yields None if the object is absent or expired."""
        raise RemoteError("its backend cannot read a part of an object")

    def register(self, chunks: Sequence[tuple[int, int]]) -> None:  # noqa: B027
        """Makes these (offset, size) ranges usable for transfers. May take minutes over RDMA."""

    def ping(self) -> None:
        """Makes one round trip."""
        self.load_note()

    def check(self) -> None:
        """Exercises the data path too, so that a sick tier is not switched on too early."""
        self.ping()

    def enrol(self) -> None:  # noqa: B027
        """This server has the fleet's secret, so from now on its cap and TTL count for all."""

    def erase(
        self, owner: Owner | Owners, idle_s: float | None, cursor: Any, needs_ages: bool = False
    ) -> Erased:
        """Deletes some of the objects of `owner` that have been unused for `idle_s`.

        An object of unknown age counts as old, or with `needs_ages` is an error.
        """
        listed, cursor = self.scan(cursor)
        undated = (each.name for each in listed if each.idle_s == math.inf)
        if needs_ages and any(owner.includes(Owner.of(name)) for name in undated):
            raise RemoteError(
                "it cannot tell when some pages were last used: leave out --older-than, or for "
                "Redis give this command the UCM_TTL under which they were stored"
            )
        old = [each.name for each in listed if idle_s is None or each.idle_s >= idle_s]
        doomed = [name for name in old if owner.includes(Owner.of(name))]
        if doomed and (left := self.delete(doomed)):
            raise RemoteError(f"this host may not delete {left} of the objects")
        unknown = (
            0 if owner.includes(UNKNOWN_OWNER) else list(map(Owner.of, old)).count(UNKNOWN_OWNER)
        )
        return Erased(len(doomed), unknown, cursor)

    def uncache(self, names: Sequence[str]) -> None:  # noqa: B027
        """Makes the next read of these objects cross the network."""

    def usage(self) -> Usage:
        return Usage()


def url_options(url: SplitResult, known: Sequence[str]) -> dict[str, str]:
    options = dict(parse_qsl(url.query, keep_blank_values=True))
    for name, value in options.items():
        if name not in known:
            # After an & in a password, the rest of that password reads as an option.
            shown = "" if "@" in url.query else f" {name!r}"
            raise ValueError(f"unknown option{shown}; there are {', '.join(known)}")
        if not value:
            raise ValueError(f"the option {name} needs a value")
    return options


def port_of(url: SplitResult, default: int = 0) -> int:
    """Returns 0 for a bad port. Python's own error would quote it, and it may be a password."""
    try:
        return url.port or default
    except ValueError:
        return 0


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def require_package(url: RemoteUrl, module: str, extra: str, otherwise: str = "") -> None:
    if importlib.util.find_spec(module) is None:
        raise StoreError(
            f"UCM_REMOTE_URL is {url}, but its client is not installed: run "
            f"`pip install '.[{extra}]'` in a clone of ucm{otherwise}"
        )


def map_to_the_end(pool: Executor, call: Callable[[_T], _R], items: Sequence[_T]) -> list[_R]:
    """Returns or raises only when every call has ended, since they touch the caller's slots."""
    if len(items) == 1:
        return [call(items[0])]
    futures = [pool.submit(call, item) for item in items]
    wait(futures)
    return [future.result() for future in futures]
