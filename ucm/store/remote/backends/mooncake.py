"""The `mooncake://` backend: a client of Mooncake Store that contributes no storage itself.

Mooncake does not tell when an object was used. So if the URL gives the master's HTTP port, through
which keys can be listed, each page has one more object that holds the time of its last use.
"""

from __future__ import annotations

import contextlib
import ctypes
import http.client
import importlib.metadata
import itertools
import math
import os
import re
import secrets
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import SplitResult, urlsplit

from packaging.version import Version

from ucm.store import _core
from ucm.store.options import StoreError
from ucm.store.remote.backends.base import (
    BackendOptions,
    Erased,
    Listed,
    Read,
    RemoteError,
    RemoteUrl,
    Usage,
    Written,
    host_and_port,
    port_of,
    require_package,
    url_options,
)
from ucm.store.remote.backends.terms import RecordingBackend
from ucm.store.remote.names import UNKNOWN_OWNER, Owner, Owners, page_of, with_released

KEY_PREFIX = "ucm-v1/"
_USED_PREFIX = "ucm-v1-used/"
_RECORD_PREFIX = "ucm-v1-"
_TIME = struct.Struct("<d")
# Earlier clients open a connection for each object, and run out of ports.
_OLDEST_CLIENT = Version("0.3.13")
# Mooncake's ErrorCode values.
_NO_SPACE = -200  # on a read: in the client's own buffer, which a replica on disk passes through
_BUFFER_TOO_SMALL = -600
_ABSENT = (-703, -704, -707)  # still being written, not found, lease ran out during the read
_TRANSFER_FAILED = -800  # the key's storage node is dead, and the master may not know yet
_UNREADABLE_REPLICA = range(-1199, -1099)  # its file is gone or cannot be read
_ERROR_NAMES = {
    _NO_SPACE: "the master has no storage node with room",
    _TRANSFER_FAILED: "a storage node does not answer",
    -900: "the master does not answer",
}
# After 60 s the client reports a transfer as failed without ending it.
_LONGEST_TRANSFER_S = 50.0
_BUFFER_BYTES = 128 << 20
_CANARY_BYTES = 4096
_SCAN_KEYS = 4096
_STAMP_INTERVAL_S = 1.0
_REREAD_PAUSES_S = (0.0, 0.01)  # a value cannot be read while another host replaces it
_SPINNER_NICENESS = 10
_OPTIONS = ("protocol", "device", "metadata_server", "local_address", "metrics_port", "failover")


@dataclass(frozen=True)
class MooncakeUrl(RemoteUrl):
    """A Mooncake master. It is printed without its options, which may hold a password."""

    host: str
    port: int
    protocol: str = "tcp"
    device: str = ""
    metadata_server: str = field(default="P2PHANDSHAKE", repr=False)
    local_address: str = ""
    metrics_port: int | None = None
    failover: str = ""

    example = "mooncake://HOST:PORT"
    readers = 2  # each transfer spins a core, and two at once hide checksums and round trips
    # Each read begins with a round trip, which the other reader's transfer must outlast.
    batch_bytes = 64 << 20
    objects_per_read = 512
    objects_per_round_trip = 8

    @classmethod
    def parse(cls, url: SplitResult) -> Self:
        if not url.hostname or not port_of(url) or url.path.strip("/") or "@" in url.netloc:
            raise ValueError("give the master's address alone, as in mooncake://10.0.0.1:50051")
        options = url_options(url, _OPTIONS)
        if "failover" in options and not _etcd_members(options["failover"]):
            raise ValueError("give failover as etcd://HOST:PORT, with ; before each further member")
        port = options.pop("metrics_port", None)
        if port is not None and not (port.isdecimal() and 0 < int(port) < 1 << 16):
            raise ValueError(f"metrics_port must be a port number, not {port!r}")
        return cls(url.hostname, port_of(url), metrics_port=int(port) if port else None, **options)

    def open(self, memory: memoryview, options: BackendOptions) -> MooncakeBackend:
        return MooncakeBackend(self, memory, options)

    def require_client(self) -> None:
        otherwise = ", or on a machine without CUDA `pip install mooncake-transfer-engine-non-cuda`"
        require_package(self, "mooncake", "mooncake", otherwise)
        for variant in ("", "-non-cuda", "-cuda13"):
            for found in importlib.metadata.distributions(
                name=f"mooncake-transfer-engine{variant}"
            ):
                if Version(found.version) < _OLDEST_CLIENT:
                    raise StoreError(
                        f"{found.name} {found.version} runs out of ports under load: "
                        f"run `pip install '{found.name}>={_OLDEST_CLIENT}'`"
                    )

    def require_ages(self) -> None:
        if self.metrics_port is None:
            raise StoreError(
                f"to expire pages in {self} or clear them by age, ucm must list its keys: add the "
                "master's HTTP port to UCM_REMOTE_URL on every host, as in ?metrics_port=9003"
            )

    @property
    def master(self) -> str:
        return host_and_port(self.host, self.port)

    def __str__(self) -> str:
        return f"mooncake://{self.master}"


class MooncakeBackend(RecordingBackend):
    """It also finds the objects that 0.1.0 wrote."""

    def __init__(self, url: MooncakeUrl, memory: memoryview, options: BackendOptions) -> None:
        super().__init__(memory, options)
        self._terms.ceiling_bytes = 0  # the master evicts
        # The client fails what exceeds its queue, and a page whose time is not read looks expired.
        os.environ.setdefault("MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER", "65535")
        try:
            from mooncake import store
        except ImportError as error:
            raise RemoteError(
                f"Mooncake's client cannot be loaded ({error}): it needs libibverbs, libnuma and "
                "libcurl, and without CUDA the package mooncake-transfer-engine-non-cuda"
            ) from None
        self._library = store
        self._client: Any = None
        self._url = url
        self._timeout_s = options.stall_timeout_s / 2
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        # A transfer's caller spins until it ends, so it gives way to threads with work to do.
        self._transfers = ThreadPoolExecutor(initializer=os.nice, initargs=(_SPINNER_NICENESS,))
        self._canary = ctypes.create_string_buffer(_CANARY_BYTES)
        self._unscanned: list[str] = []
        self._just_read: deque[str] = deque()

    def connect(self, anchor: str, create: bool) -> str:
        url, reached_from = self._url, self._reach()
        self._client = self._library.MooncakeDistributedStore()
        code = self._client.setup(
            url.local_address or reached_from,
            url.metadata_server,
            0,
            _BUFFER_BYTES,
            url.protocol,
            url.device,
            url.failover or url.master,
        )
        if code:
            raise RemoteError(
                f"Mooncake's client did not start (error {code}): check the URL's protocol, device "
                "and metadata_server, and that the client and the master have the same version"
            )
        if url.protocol == "tcp" or not _uses_only_rdma():
            confine_listeners()
        self._register(ctypes.addressof(self._canary), _CANARY_BYTES)
        self._terms.settle()
        threading.Thread(target=self._stamp_reads, daemon=True).start()
        return ""

    def register(self, chunks: Sequence[tuple[int, int]]) -> None:
        for offset, size in chunks:
            self._register(self._address + offset, size)

    def ping(self) -> None:
        self._exist([_RECORD_PREFIX])

    def check(self) -> None:
        keys = [f"{KEY_PREFIX}canary-{secrets.token_hex(16)}"]
        place = ([ctypes.addressof(self._canary)], [_CANARY_BYTES])
        _require(self._client.batch_put_from(keys, *place))
        _require(self._client.batch_get_into(keys, *place), *_ABSENT)
        self._client.batch_remove(keys, True)

    def has(self, groups: Sequence[Sequence[str]]) -> list[bool]:
        choices = [[with_released(name) for name in group] for group in groups]
        names = [name for group in choices for choice in group for name in choice]
        found = list(itertools.compress(names, self._exist(_keys(names))))
        if (ttl_s := self._terms.ttl_s) < math.inf and self._url.metrics_port:
            found = [each.name for each in self._dated(found) if each.idle_s < ttl_s]
        is_absent = set(found).isdisjoint
        return [not any(map(is_absent, group)) for group in choices]

    def read(self, names: Sequence[str], offsets: Sequence[int], size: int) -> list[Read]:
        codes = self._transfer(self._client.batch_get_into, names, offsets, size)
        older = {i: with_released(names[i])[-1] for i, code in enumerate(codes) if code in _ABSENT}
        if older := {i: name for i, name in older.items() if name != names[i]}:
            place = list(older.values()), [offsets[i] for i in older], size
            for i, code in zip(
                older, self._transfer(self._client.batch_get_into, *place), strict=True
            ):
                codes[i] = code
        missing = (*_ABSENT, _NO_SPACE, *_UNREADABLE_REPLICA)
        _require(codes, _BUFFER_TOO_SMALL, _TRANSFER_FAILED, *missing)
        self._just_read += [name for name, code in zip(names, codes, strict=True) if code > 0]
        known = {size: Read.DONE, _TRANSFER_FAILED: Read.FAILED} | dict.fromkeys(
            missing, Read.MISSING
        )
        return [known.get(code, Read.SPOILED) for code in codes]

    def touch(self, names: Sequence[str], size: int) -> list[bool]:
        """Asking renews an object's lease, which is Mooncake's mark of use. The master evicts."""
        found = self._exist(_keys(names))
        self._stamp(list(itertools.compress(names, found)))
        return found

    def write(self, names: Sequence[str], offsets: Sequence[int], size: int) -> Written:
        """The master gives a key to one writer, and tells the others that they have succeeded.

        That writer may have died, so only the keys that exist afterwards count as stored.
        """
        self._stamp(names)  # first, or a sweep could take the pages for expired
        codes = self._transfer(self._client.batch_put_from, names, offsets, size)
        _require(codes, _NO_SPACE, _TRANSFER_FAILED)
        accepted = [name for name, code in zip(names, codes, strict=True) if code != _NO_SPACE]
        stored, refused = sum(self._exist(_keys(accepted))), len(names) - len(accepted)
        reason = "Mooncake is full, or has no storage node" if refused else ""
        return Written(stored, refused, reason, postponed=len(accepted) - stored)

    def delete(self, names: Sequence[str]) -> int:
        keys = _keys([each for name in names for each in with_released(name)])
        self._client.batch_remove(keys, True)
        self._client.batch_remove(list(set(_used_keys(names))), True)
        return sum(self._exist(keys))

    def scan(self, cursor: bool | None) -> tuple[list[Listed], bool | None]:
        """The master lists all its keys at once."""
        if cursor is None:
            self._unscanned = self._names()
        names = self._unscanned[-_SCAN_KEYS:]
        del self._unscanned[-_SCAN_KEYS:]
        return self._dated(names), True if self._unscanned else None

    def erase(
        self, owner: Owner | Owners, idle_s: float | None, cursor: Any, needs_ages: bool = False
    ) -> Erased:
        if idle_s is not None:
            return super().erase(owner, idle_s, cursor, needs_ages)
        prefixes = (KEY_PREFIX, _USED_PREFIX)
        counts = [self._client.remove_by_regex(f"^{p}{owner.pattern()}.*", True) for p in prefixes]
        _require(counts)
        if owner.includes(UNKNOWN_OWNER):
            return Erased(counts[0])
        if self._url.metrics_port is None:
            return Erased(counts[0], unknown_objects=1)  # there may be some, and we cannot count
        return Erased(counts[0], sum(Owner.of(name) == UNKNOWN_OWNER for name in self._names()))

    def sizes(self, names: Sequence[str]) -> list[int]:
        sizes = [self._client.get_size(key) for key in _keys(names)]
        _require(sizes, *_ABSENT)
        return [max(size, 0) for size in sizes]

    def save_record(self, name: str, data: bytes) -> None:
        super().save_record(name, data)
        self._list_record(name, True)

    def delete_record(self, name: str) -> None:
        _require([self._client.remove(f"{_RECORD_PREFIX}records/{name}", True)], *_ABSENT)
        self._list_record(name, False)

    def record_names(self) -> list[str]:
        return self._load("records").decode(errors="replace").split()

    def usage(self) -> Usage:
        self._terms.refresh()
        try:
            lines = self._ask_master("/metrics") if self._url.metrics_port else []
            values = dict(line.rsplit(" ", 1) for line in lines if line.startswith("master_"))
            wanted = ("allocated_bytes", "total_capacity_bytes", "key_count")
            used, capacity, keys = (int(float(values[f"master_{name}"])) for name in wanted)
            return Usage(used, capacity, keys)
        except (RemoteError, KeyError, ValueError):
            return Usage()

    def _load(self, key: str) -> bytes:
        for pause_s in _REREAD_PAUSES_S:
            time.sleep(pause_s)
            if data := self._client.get(_RECORD_PREFIX + key):
                return data
        self.ping()  # a failure looks like an absent record too
        return b""

    def _save(self, key: str, data: bytes) -> None:
        config = self._library.ReplicateConfig()
        config.with_hard_pin = True
        _require([self._client.upsert(_RECORD_PREFIX + key, data, config)])

    def _list_record(self, name: str, is_there: bool) -> None:
        """The client cannot list keys. Another host may replace the list at the same moment."""
        for _ in range(3):
            if (name in (names := set(self.record_names()))) != is_there:
                self._save("records", f"{' '.join(names ^ {name})} ".encode())
            else:
                return

    def _reach(self) -> str:
        """Returns this host's address. Mooncake itself would retry a closed port for minutes."""
        url, cause = self._url, None
        for address in _etcd_members(url.failover) or [(url.host, url.port)]:
            try:
                with socket.create_connection(address, self._timeout_s) as connection:
                    return connection.getsockname()[0]
            except OSError as error:
                cause = error
        raise RemoteError(f"no master answers at {url.failover or url.master} ({cause})")

    def _ask_master(self, path: str) -> list[str]:
        server = http.client.HTTPConnection(
            self._url.host, self._url.metrics_port, self._timeout_s * 20
        )
        try:
            server.request("GET", path)
            reply = server.getresponse()
            if reply.status != http.HTTPStatus.OK:
                raise RemoteError(f"the master answers {path} with status {reply.status}")
            return reply.read().decode(errors="replace").splitlines()
        except (OSError, http.client.HTTPException) as error:
            raise RemoteError(f"the master's metrics_port does not answer ({error})") from None
        finally:
            server.close()

    def _names(self) -> list[str]:
        """Sorted, so that the parts of a page are together."""
        ours = re.compile(KEY_PREFIX + r"([0-9a-f]{32,}-[0-9]+)")
        return sorted(
            key[1] for key in map(ours.fullmatch, self._ask_master("/get_all_keys")) if key
        )

    def _stamp(self, names: Sequence[str]) -> None:
        if names and self._url.metrics_port:
            keys = list(set(_used_keys(names)))
            self._client.upsert_batch(keys, [_TIME.pack(_core.now())] * len(keys))

    def _stamp_reads(self) -> None:
        """Many at once, since each call is a transfer that would compete with the reads."""
        while True:
            time.sleep(min(self._options.ttl_s / 8, _STAMP_INTERVAL_S))
            self._stamp([self._just_read.popleft() for _ in range(len(self._just_read))])

    def _dated(self, names: Sequence[str]) -> list[Listed]:
        keys = _used_keys(names)
        used_at: dict[str, float] = {}
        for pause_s in _REREAD_PAUSES_S:
            if unread := list(set(keys) - used_at.keys()):
                time.sleep(pause_s)
                values = zip(unread, self._client.get_batch(unread), strict=False)
                used_at |= {k: _TIME.unpack(v)[0] for k, v in values if len(v) == _TIME.size}
        now = _core.now()
        return [
            Listed(n, now - used_at.get(k, -math.inf)) for n, k in zip(names, keys, strict=True)
        ]

    def _register(self, address: int, size: int) -> None:
        if code := self._client.register_buffer(address, size):
            raise RemoteError(f"Mooncake cannot register memory (error {code}): raise `ulimit -l`")

    def _exist(self, keys: Sequence[str]) -> list[bool]:
        codes = self._client.batch_is_exist(keys) if keys else []
        _require(codes, *_ABSENT)
        return [code == 1 for code in codes]

    def _transfer(
        self,
        call: Callable[..., list[int]],
        names: Sequence[str],
        offsets: Sequence[int],
        size: int,
    ) -> list[int]:
        addresses, started = [self._address + offset for offset in offsets], time.monotonic()
        codes = self._transfers.submit(call, _keys(names), addresses, [size] * len(names)).result()
        if _TRANSFER_FAILED in codes and time.monotonic() - started > _LONGEST_TRANSFER_S:
            _require([_TRANSFER_FAILED])
        return codes


def confine_listeners() -> None:
    """Ties this process's listening sockets to the loopback device.

    Over TCP, Mooncake's client listens on all addresses and serves its registered memory, here the
    whole RAM tier, to anyone who asks. Nobody needs to connect to a client without storage.
    """
    for listener in _listeners():
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
        except OSError as error:
            raise RemoteError(
                f"Mooncake's client would offer the RAM tier to the network, and its ports cannot "
                f"be closed ({error}): that takes Linux 5.7 or the capability CAP_NET_RAW"
            ) from None


def _uses_only_rdma() -> bool:
    """Mooncake falls back to TCP without a word. RDMA has a card open, and no port for data."""
    has_card = any(target.startswith("/dev/infiniband/") for target in _open_files().values())
    return has_card and "MC_FORCE_TCP" not in os.environ and sum(1 for _ in _listeners()) <= 1


def _open_files() -> dict[int, str]:
    files = {}
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            files[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return files


def _listeners() -> Iterator[socket.socket]:
    for fd in (fd for fd, target in _open_files().items() if target.startswith("socket:")):
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(fd)) as sock:
            listens = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
            if listens and sock.family in (socket.AF_INET, socket.AF_INET6):
                yield sock


def _etcd_members(failover: str) -> list[tuple[str, int]]:
    """Empty unless it has the form etcd://HOST:PORT;HOST:PORT."""
    members = [urlsplit(f"//{each}") for each in failover.removeprefix("etcd://").split(";")]
    addresses = [(m.hostname, port_of(m)) for m in members if m.hostname and port_of(m)]
    is_whole = failover.startswith("etcd://") and len(addresses) == len(members)
    return addresses if is_whole and "@" not in failover else []


def _keys(names: Sequence[str]) -> list[str]:
    return [KEY_PREFIX + name for name in names]


def _used_keys(names: Sequence[str]) -> list[str]:
    return [_USED_PREFIX + page_of(name) for name in names]


def _require(codes: Sequence[int], *expected: int) -> None:
    for code in codes:
        if code < 0 and code not in expected:
            raise RemoteError(f"{_ERROR_NAMES.get(code, 'a call failed')} (Mooncake error {code})")
