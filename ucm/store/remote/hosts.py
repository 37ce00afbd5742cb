"""Each host's record in the remote: what it is, when it was seen, and what it has applied."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.metadata
import json
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from ucm.store import _core
from ucm.store.folders import Folder, host_key
from ucm.store.journal import Entries
from ucm.store.options import StoreOptions
from ucm.store.remote.backends.base import RemoteError
from ucm.store.remote.deletions import share
from ucm.store.remote.records import Records

FORGOTTEN_AFTER_S = 7 * 86400
_PREFIX = "host-v1-"
_REPORT_INTERVAL_S = 30.0
_POLL_S = 0.25

Tiers = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class Host:
    id: str
    name: str
    version: str
    last_seen: float
    tiers: Tiers
    applied: list[str]  # the digests of its journal, or none while it is still applying an entry


def own_id(options: StoreOptions, folders: Sequence[Folder]) -> str:
    """It stays with the SSD tier, which outlasts a reboot and the name of a container."""
    lasting = host_key(folders) if options.disk_paths and options.disk_size else ""
    text = lasting or f"{socket.gethostname()} {options.host_path}"
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


class Reporter:
    """Writes this host's record when it has applied more, and otherwise twice a minute."""

    def __init__(self, host_id: str, describe: Callable[[], tuple[Tiers, list[str]]]) -> None:
        version = importlib.metadata.version("ucm-linker")
        self._host = Host(host_id, socket.gethostname(), version, 0.0, {}, [])
        self._describe = describe

    def has_applied_all(self) -> bool:
        return bool(self._describe()[1])

    @contextlib.contextmanager
    def reporting(self, records: Records) -> Iterator[None]:
        """Around the withdrawal of uploads, which is part of applying a deletion."""
        (tiers, applied), last = self._describe(), self._host
        yield
        if applied != last.applied or abs(_core.now() - last.last_seen) >= _REPORT_INTERVAL_S:
            with contextlib.suppress(RemoteError):  # this host may only be allowed to read
                _save(
                    records,
                    host := replace(last, last_seen=_core.now(), tiers=tiers, applied=applied),
                )
                self._host = host


def read_hosts(records: Records) -> list[Host]:
    """A host that has been away for a week is dropped. It applies the journal if it returns."""
    found = filter(None, map(records.load, records.names(_PREFIX)))
    hosts = [Host(**json.loads(record)) for record in found]
    gone = [host for host in hosts if _core.now() - host.last_seen > FORGOTTEN_AFTER_S]
    with contextlib.suppress(RemoteError):  # this host may only be allowed to read
        for host in gone:
            records.delete(_PREFIX + host.id)
    return sorted((host for host in hosts if host not in gone), key=lambda h: (h.name, h.id))


def confirm(records: Records, host_id: str, entries: Entries) -> None:
    """For a command that has applied these entries, on a host whose servers may be down."""
    if record := records.load(_PREFIX + host_id):
        _save(records, replace(Host(**json.loads(record)), applied=entries.digests))


def await_hosts(records: Records, entries: Entries, own_id: str, timeout_s: float) -> list[Host]:
    """Returns the other hosts that have not applied these entries in that time."""
    deadline, answered, versions = time.monotonic() + timeout_s, {own_id}, [entries.digests]
    while True:
        entries = share(records, entries)  # Later deletions change what the hosts report.
        versions.append(entries.digests)
        hosts = read_hosts(records)
        answered.update(host.id for host in hosts if host.applied in versions)
        silent = [host for host in hosts if host.id not in answered]
        if not silent or time.monotonic() >= deadline:
            return silent
        time.sleep(_POLL_S)


def _save(records: Records, host: Host) -> None:
    records.save(_PREFIX + host.id, json.dumps(asdict(host)).encode())
