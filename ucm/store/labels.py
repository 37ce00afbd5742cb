"""Whose pages are, how long they are to be kept, and which of them a clear is about."""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

from ucm.store import _core
from ucm.store.folders import Folder, host_key
from ucm.store.namespaces import tag_of
from ucm.store.secret import derive

UNKNOWN_TENANT = 0  # of pages that 0.1.0 stored, or a program that gave no label
DEFAULT_TENANT = 1  # of requests without a salt
MAX_KEEP_S = 365 * 86400

_NAMES = {UNKNOWN_TENANT: "unknown", DEFAULT_TENANT: "default"}


def tenant_of(salt: str | None) -> int:
    """A digest of 48 bits, which is the same on every host. Stored pages depend on it."""
    if not salt:
        return DEFAULT_TENANT
    text = salt.encode(errors="surrogatepass")
    digest = hashlib.blake2b(text, digest_size=6, person=b"ucm tenant").digest()
    return max(int.from_bytes(digest), DEFAULT_TENANT + 1)


def tenant_name(tenant: int, key: bytes) -> str:
    """What logs and `ucm status` show. Without `key`, nobody can try salts against it.

    An empty key gives the digest itself, which is what 0.2 showed.
    """
    if key and tenant not in _NAMES:
        return hashlib.blake2b(tenant.to_bytes(8), digest_size=6, key=key).hexdigest()
    return _NAMES.get(tenant) or f"{tenant:012x}"


def tenant_named(name: str) -> int:
    """The inverse of `tenant_name` with an empty key. Raises ValueError."""
    name = name.strip().lower()
    if re.fullmatch("[0-9a-f]{12}", name):
        return int(name, 16)
    for tenant, known in _NAMES.items():
        if name == known:
            return tenant
    raise ValueError("expected default, unknown, or 12 hexadecimal digits as `ucm status` shows")


def tenant_key(secret: str | None, folders: Iterable[Folder]) -> bytes:
    """The fleet's, or else the host's own. It is empty where only older releases have run."""
    return derive(secret, "tenant names") or host_key(folders).encode()


@dataclass(frozen=True, slots=True)
class Label:
    """What a request says about the pages that it stores or hits.

    `asked_at` is the `now()` at which the request arrived, or 0 for now. `keep_s` counts from then,
    and a request that arrived before a clear ended stores nothing that the clear was about.
    """

    tenant: int = UNKNOWN_TENANT
    keep_s: float = 0.0
    asked_at: float = 0.0

    def native(self) -> tuple[int, int, int]:
        """The tenant, the second until which to keep, and the microsecond of arrival."""
        keep_until_s = 0
        if self.keep_s > 0:
            keep_until_s = math.ceil((self.asked_at or _core.now()) + min(self.keep_s, MAX_KEEP_S))
        return self.tenant, keep_until_s, int(self.asked_at * 1e6)


NO_LABEL = Label()


@dataclass(frozen=True)
class Selection:
    """The pages that meet every condition that is given. With none, it is all pages."""

    namespace: str | None = None
    tenant: int | None = None
    older_than_s: float | None = None  # unused for at least this long

    @property
    def owner(self) -> tuple[int | None, int | None]:
        """The namespace's tag and the tenant."""
        return None if self.namespace is None else tag_of(self.namespace), self.tenant
