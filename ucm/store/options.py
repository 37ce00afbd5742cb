"""What a store is opened with."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

ALIGNMENT = 4096
TRAILER_BYTES = 32
MAX_PARTS = 64


class StoreError(Exception):
    """The store cannot be opened or used as asked. The message names the cause and the way out."""


@contextlib.contextmanager
def os_errors_explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"cannot work on the store: {error}") from error


@dataclass(frozen=True)
class StoreOptions:
    """Where the tiers are and how large. Sizes are bytes, for all processes on the host together.

    A `*_is_default` flag says that the user did not choose the value: a default size gives way to
    the one the store remembers, and a default disk folder that cannot be used is not an error.
    """

    host_path: Path
    host_size: int
    disk_paths: tuple[Path, ...] = ()
    disk_size: int = 0
    remote_url: str | None = field(default=None, repr=False)  # it may hold a password
    remote_size: int = 1 << 40
    host_size_is_default: bool = False
    disk_size_is_default: bool = False
    disk_path_is_default: bool = False
    io_direct: bool = True
    io_threads: int = 16
    disk_write_budget: int | None = None
    stall_timeout_s: float = 5.0
    probe_interval_s: float = 2.0
    drain_timeout_s: float = 10.0
    ttl_s: float | None = None  # a page that is unused for this long expires
    keep_share: float = 0.25  # of each local tier, for pages that a request wished to keep
    tenant_share: float | None = None  # of each local tier; tenants above it give way first
    remote_size_is_default: bool = False
    secret: str | None = field(default=None, repr=False)  # the fleet's, or "none" for plain pages
    # If given, it is asked while the RAM tier is created, which stops before memory runs out.
    available_memory: Callable[[], int] | None = field(default=None, repr=False)

    @property
    def rules(self) -> tuple[int, float, float]:
        """The TTL and the two shares, as an index takes them."""
        return math.ceil(self.ttl_s or 0), self.keep_share, self.tenant_share or 1.0


@dataclass(frozen=True)
class PageFormat:
    """The shape of one pool's pages: `parts` equal parts, which ranks write and read separately.

    `first_part` is the global number of the first part, for a host that holds only some of a
    model's heads. `chained` pages are useless without the pages before them, so eviction takes a
    prefix from its tail; trailing state (a sliding window, a recurrent state) is not chained.
    """

    pool: str
    part_bytes: int
    parts: int = 1
    first_part: int = 0
    chained: bool = True

    def __post_init__(self) -> None:
        if not 0 < self.part_bytes < 1 << 31:
            raise ValueError(f"part_bytes must be from 1 to 2 GiB, not {self.part_bytes}")
        if not 0 < self.parts <= MAX_PARTS:
            raise ValueError(f"parts must be from 1 to {MAX_PARTS}, not {self.parts}")
        if not 0 <= self.first_part < 1 << 16:
            raise ValueError(f"first_part must be from 0 to 65,535, not {self.first_part}")

    @property
    def stored_bytes(self) -> int:
        """One part with the trailer that names and checksums it."""
        return self.part_bytes + TRAILER_BYTES

    @property
    def part_stride(self) -> int:
        return -(-self.stored_bytes // ALIGNMENT) * ALIGNMENT

    @property
    def slot_bytes(self) -> int:
        """The room one page takes in a tier."""
        return self.part_stride * self.parts
