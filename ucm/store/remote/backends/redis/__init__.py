"""The `redis://` backend, for Redis and Valkey, alone or as a cluster.

    ucm-v1/{PAGE}-PART       an object, whose expiry each use renews: `UCM_TTL`, or else ten years
    ucm-v1-life/{PAGE}-PART  that TTL in ms, from which the time left gives the object's last use
    ucm-v1-index             under a cap, the objects' names, to be sampled among others' keys
    ucm-v1-records           a hash of all records, in use so often that it is not evicted
    ucm-v1-cleared           the note

The braces keep the parts of a page on one node of a cluster.
"""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self
from urllib.parse import SplitResult, unquote

from ucm.store import _core
from ucm.store.remote.backends.base import (
    BackendOptions,
    Listed,
    Read,
    RemoteUrl,
    Usage,
    Written,
    host_and_port,
    port_of,
    require_package,
    url_options,
)
from ucm.store.remote.backends.redis.link import TLS_OPTIONS, Command, Link
from ucm.store.remote.backends.sweeper import SWEEPS_PER_FILL, Sample, Stored, Sweeper
from ucm.store.remote.backends.terms import REREAD_S, RecordingBackend

_OURS = "ucm-v1"
_INDEX_KEY = "ucm-v1-index"
_FOR_EVER_MS = 10 * 365 * 86_400_000
_SCAN_KEYS = 2000
_SAMPLE_KEYS = 1000
# A full server lets a script go on writing once it has made a change that needs no room.
_INSIST = "redis.call('PERSIST', KEYS[1]) return redis.call(ARGV[1], KEYS[1], unpack(ARGV, 2))"
_OR_CAP = "set UCM_REMOTE_SIZE to the part of its memory that ucm may take"


@dataclass(frozen=True)
class RedisUrl(RemoteUrl):
    scheme: str
    host: str
    port: int = 6379
    database: int = 0
    user: str = field(default="", repr=False)
    password: str = field(default="", repr=False)
    tls_files: tuple[tuple[str, str], ...] = ()

    example = "redis://HOST:PORT"
    # The server copies a whole batch into its reply, which counts against its own memory.
    readers = 8
    batch_bytes = 8 << 20
    objects_per_round_trip = 8

    @classmethod
    def parse(cls, url: SplitResult) -> Self:
        database = url.path.strip("/") or "0"
        if "@" in url.path + url.query + url.fragment:
            raise ValueError("in a password, write / as %2F, ? as %3F and # as %23")
        port = port_of(url, cls.port)
        if not (url.hostname and port and database.isdecimal()) or url.fragment:
            raise ValueError(f"write it as {url.scheme}://[USER:PASSWORD@]HOST[:PORT][/DATABASE]")
        if url.username and url.password is None:
            raise ValueError(f"put a colon before the password: {url.scheme}://:PASSWORD@HOST")
        files = tuple(url_options(url, list(TLS_OPTIONS)).items())
        user, password = unquote(url.username or ""), unquote(url.password or "")
        parsed = cls(url.scheme, url.hostname, port, int(database), user, password, files)
        if files and not parsed.has_tls:
            raise ValueError(f"{files[0][0]} is for TLS, which is {url.scheme}s://")
        return parsed

    def open(self, memory: memoryview, options: BackendOptions) -> RedisBackend:
        return RedisBackend(self, memory, options)

    def max_write_bytes(self, capacity_bytes: int) -> int:
        return capacity_bytes // SWEEPS_PER_FILL

    def require_client(self) -> None:
        require_package(self, "redis", "redis")

    @property
    def has_tls(self) -> bool:
        return self.scheme in ("rediss", "valkeys")

    def __str__(self) -> str:
        database = f"/{self.database}" if self.database else ""
        return f"{self.scheme}://{host_and_port(self.host, self.port)}{database}"


class RedisBackend(RecordingBackend):
    """It writes only under a cap that the operator gave, or to a limited server of its own."""

    def __init__(self, url: RedisUrl, memory: memoryview, options: BackendOptions) -> None:
        super().__init__(memory, options)
        self._link = Link(url, options.stall_timeout_s)
        self._sweeper = Sweeper(self._terms, self._sample, self.delete)
        self._database = f"db{url.database}"
        ttl_ms = options.ttl_s * 1000
        self._life_ms = math.ceil(ttl_ms) if ttl_ms < _FOR_EVER_MS // 2 else _FOR_EVER_MS
        self._surveying = threading.Lock()
        self._surveyed_at = -math.inf
        self._cursors: dict[int, int] = {}  # where the survey of each primary goes on
        self._refusal = ""

    def connect(self, anchor: str, create: bool) -> str:
        anchor = self._link.connect(anchor)
        self._settle()
        return anchor

    def ping(self) -> None:
        self._link.run([("EXISTS", _INDEX_KEY)])

    def has(self, groups: Sequence[Sequence[str]]) -> list[bool]:
        if (ttl_s := self._terms.ttl_s) == math.inf:
            counts = self._link.run([("EXISTS", *map(_key, group)) for group in groups])
            return [count == len(group) for count, group in zip(counts, groups, strict=True)]
        idle_s = self._idle_s([name for group in groups for name in group])
        return [all(idle_s.get(name, math.inf) < ttl_s for name in group) for group in groups]

    def read(self, names: Sequence[str], offsets: Sequence[int], size: int) -> list[Read]:
        slots = {
            _key(n): self._memory[at : at + size] for n, at in zip(names, offsets, strict=True)
        }
        outcomes = self._link.read(slots, self._life_ms)
        self._note_life(names, [outcome is Read.DONE for outcome in outcomes])
        return outcomes

    def write(self, names: Sequence[str], offsets: Sequence[int], size: int) -> Written:
        with self._surveying:
            if _core.now() - self._surveyed_at >= REREAD_S:
                self._survey()
        is_capped = self._terms.has_cap
        refusal = self._sweeper.make_room(len(names), _cost(size)) if is_capped else self._refusal
        if refusal:
            return Written(0, len(names), refusal)
        commands: list[Command] = [
            ("SET", _key(name), self._memory[at : at + size], "NX", "PX", self._life_ms)
            for name, at in zip(names, offsets, strict=True)
        ]
        commands += [("SADD", _INDEX_KEY, *names)] if is_capped else []
        replies = self._link.run(commands, may_refuse=True)[: len(names)]
        self._note_life(names, is_stored := [reply is True for reply in replies])
        if there := [name for name, reply in zip(names, replies, strict=True) if reply is None]:
            self.touch(there, size)
        refusals = [reply for reply in replies if isinstance(reply, Exception)]
        return Written(sum(is_stored), len(refusals), str(refusals[0]) if refusals else "")

    def touch(self, names: Sequence[str], size: int) -> list[bool]:
        commands = [("PEXPIRE", _key(name), self._life_ms) for name in names]
        is_there = [reply == 1 for reply in self._link.run(commands, may_refuse=True)]
        self._note_life(names, is_there)
        return is_there

    def delete(self, names: Sequence[str]) -> int:
        commands: list[Command] = [("DEL", _key(name), _key(name, "-life")) for name in names]
        replies = self._link.run([*commands, ("SREM", _INDEX_KEY, *names)], may_refuse=True)
        return sum(isinstance(reply, Exception) for reply in replies[:-1])

    def scan(self, cursor: tuple[int, int] | None) -> tuple[list[Listed], tuple[int, int] | None]:
        node, at = cursor or (0, 0)
        with self._link.explained():
            nodes = self._link.primaries()
            at, keys = nodes[node].scan(at, f"{_OURS}/{{*", _SCAN_KEYS)
        listed = list(itertools.starmap(Listed, self._idle_s(_names(keys)).items()))
        node += not at
        return listed, (node, at) if node < len(nodes) else None

    def sizes(self, names: Sequence[str]) -> list[int]:
        return self._link.run([("STRLEN", _key(name)) for name in names])

    def delete_record(self, name: str) -> None:
        self._link.run([("HDEL", f"{_OURS}-records", name)])

    def record_names(self) -> list[str]:
        return [name.decode() for name in self._link.run([("HKEYS", f"{_OURS}-records")])[0]]

    def usage(self) -> Usage:
        """Without a cap, these are the whole server's figures."""
        with self._surveying:
            usage = self._survey()
        return self._sweeper.usage() if self._terms.has_cap else usage

    def _load(self, key: str) -> bytes:
        place = f"{_OURS}-{key}".split("/")
        return self._link.run([("HGET" if place[1:] else "GET", *place)])[0] or b""

    def _save(self, key: str, data: bytes) -> None:
        key, *field = f"{_OURS}-{key}".split("/")
        verb = "HSET" if field else "SET"
        if isinstance(self._link.run([(verb, key, *field, data)], may_refuse=True)[0], Exception):
            self._link.evaluate(_INSIST, key, verb, *field, data)

    def _settle(self) -> list[dict[str, Any]]:
        infos = self._link.infos()
        limits = (each.get("maxmemory") or each.get("total_system_memory", 0) for each in infos)
        self._terms.ceiling_bytes = sum(limits) or math.inf
        self._terms.settle()
        return infos

    def _survey(self) -> Usage:
        """Finds out whether the server may be filled."""
        infos = self._settle()
        databases = [(name, db) for each in infos for name, db in each.items() if name[:2] == "db"]
        is_shared = self._meets_others() or any(name != self._database for name, _ in databases)
        limits = [each.get("maxmemory", 0) for each in infos]
        if is_shared:
            self._refusal = f"it holds other programs' keys: {_OR_CAP}"
        elif not infos:
            self._refusal = f"this user may not ask for its limit: allow INFO, or {_OR_CAP}"
        else:
            self._refusal = "" if all(limits) else f"it has no limit: set maxmemory, or {_OR_CAP}"
        self._surveyed_at = _core.now()
        usage = Usage(None, sum(limits) or None, None, self._refusal)
        used_bytes = sum(each["used_memory"] for each in infos)
        keys = sum(database["keys"] for _, database in databases)
        return replace(usage, used_bytes=used_bytes, objects=keys) if infos else usage

    def _meets_others(self) -> bool:
        """Looks at the next keys of each primary, and under a cap adds ours to the index."""
        is_shared, is_capped = False, self._terms.has_cap
        with self._link.explained():
            for number, node in enumerate(self._link.primaries()):
                cursor, keys = node.scan(self._cursors.get(number, 0), count=_SCAN_KEYS)
                is_shared |= not all(key.startswith(_OURS.encode()) for key in keys)
                if is_capped or not is_shared:  # or else it looks there until they have gone
                    self._cursors[number] = cursor
                if is_capped and self._options.is_server and (names := _names(keys)):
                    self._link.run([("SADD", _INDEX_KEY, *names)], may_refuse=True)
        return is_shared

    def _sample(self) -> Sample:
        asked = [("SCARD", _INDEX_KEY), ("SRANDMEMBER", _INDEX_KEY, _SAMPLE_KEYS)]
        count, members = self._link.run(asked)
        names = [member.decode() for member in members]
        idle_s = self._idle_s(names)
        sizes = self.sizes(list(idle_s))
        if self._options.is_server and (gone := set(names) - idle_s.keys()):
            self._link.run([("SREM", _INDEX_KEY, *gone)], may_refuse=True)
        objects = list(map(Stored, idle_s.values(), map(_cost, sizes), idle_s))
        return Sample(objects, min(len(names) / count, 1) if names and count else 1)

    def _note_life(self, names: Sequence[str], is_renewed: Sequence[bool]) -> None:
        if (life_ms := self._life_ms) < _FOR_EVER_MS:
            keys = [_key(name, "-life") for name in itertools.compress(names, is_renewed)]
            self._link.run([("SET", key, life_ms, "PX", life_ms) for key in keys], may_refuse=True)

    def _idle_s(self, names: Sequence[str]) -> dict[str, float]:
        """Of those that are there. One whose TTL is not noted is taken to have this host's."""
        asked = [each for n in names for each in (("PTTL", _key(n)), ("GET", _key(n, "-life")))]
        replies, found = self._link.run(asked), {}
        for name, left_ms, noted in zip(names, replies[::2], replies[1::2], strict=True):
            life_ms = int(noted or self._life_ms % _FOR_EVER_MS)
            life_ms = _FOR_EVER_MS if left_ms > _FOR_EVER_MS // 2 else life_ms
            if left_ms != -2:
                found[name] = (life_ms - left_ms) / 1000 if 0 <= left_ms <= life_ms else math.inf
        return found


def _cost(size: int) -> int:
    """A value with its key, in the sizes that the server allocates: four for each doubling."""
    step = 1 << (size + 256).bit_length() - 3
    return -(-(size + 256) // step) * step


def _key(name: str, kind: str = "") -> str:
    return f"{_OURS}{kind}/{{{name.replace('-', '}-')}"


def _names(keys: Sequence[bytes]) -> list[str]:
    start = f"{_OURS}/{{".encode()
    return [key[len(start) :].replace(b"}", b"").decode() for key in keys if key.startswith(start)]
