"""Works on the remote tier from outside any store, for `ucm clear` and `ucm migrate`."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ucm.store.journal import Entries
from ucm.store.labels import Selection
from ucm.store.options import StoreError, StoreOptions
from ucm.store.remote.agent import LONG_CALL_S, Call, visiting_agent
from ucm.store.remote.agent_main import AgentSpec
from ucm.store.remote.backends.base import Backend, Listed, RemoteError
from ucm.store.remote.deletions import Exchange, share
from ucm.store.remote.link import backend_options
from ucm.store.remote.names import Owner, Owners
from ucm.store.remote.objects import Objects, is_unsealed
from ucm.store.remote.records import Records, WrongSecretError
from ucm.store.remote.seal import Seal
from ucm.store.remote.url import parse_url

_MIGRATION_BUFFER_BYTES = 512 << 20

OnProgress = Callable[[int], None]  # takes the number of objects done


class RemoteCleared(NamedTuple):
    objects: int
    unknown_objects: int  # left alone, because their namespace and tenant are unknown


class Migrated(NamedTuple):
    sealed_objects: int
    dropped_objects: int  # spoiled, expired, or sealed with the secret that was replaced


class Visit:
    """Its calls raise RemoteError."""

    def __init__(self, call: Call, seal: Seal) -> None:
        self.call = call
        self.seal = seal
        self.records = Records(call, seal)

    def erase(
        self,
        owners: Iterable[tuple[int | None, int | None]],
        older_than_s: float | None = None,
        dry_run: bool = False,
        progress: OnProgress | None = None,
    ) -> RemoteCleared:
        """Deletes the objects of these tags and tenants, sealed or not, in one listing."""
        plain = [Owner(*owner) for owner in owners]
        chosen = Owners([*plain, *map(self.seal.disguised, plain)])
        if dry_run:
            listed = (each for some in self.listings() for each in some)
            old = (each for each in listed if each.idle_s >= (older_than_s or 0))
            return RemoteCleared(sum(chosen.includes(Owner.of(each.name)) for each in old), 0)
        objects, unknown, cursor = 0, 0, None
        while chosen:
            erased = self.call(
                Backend.erase, chosen, older_than_s, cursor, older_than_s is not None
            )
            objects, unknown = objects + erased.objects, unknown + erased.unknown_objects
            if progress:
                progress(objects)
            if (cursor := erased.cursor) is None:
                break
        return RemoteCleared(objects, unknown)

    def listings(self) -> Iterator[list[Listed]]:
        listed, cursor = self.call(Backend.scan, None)
        yield listed
        while cursor is not None:
            listed, cursor = self.call(Backend.scan, cursor)
            yield listed


@contextlib.contextmanager
def visit(options: StoreOptions, failure: str = "cannot be used") -> Iterator[Visit]:
    """Raises StoreError for a missing or wrong secret, and for any RemoteError in the block."""
    with _connected(options, failure, 1, 1 << 20) as remote:
        remote.records.require_secret()
        yield remote


@contextlib.contextmanager
def _connected(options: StoreOptions, failure: str, buffers: int, size: int) -> Iterator[Visit]:
    url, seal = parse_url(options.remote_url or ""), Seal(options.secret)
    url.require_client()
    spec = AgentSpec(url, backend_options(options, is_server=False), seal, buffers, size)
    try:
        with visiting_agent(spec) as agent:
            agent.within(2 * options.stall_timeout_s)(Backend.connect, "", True)
            yield Visit(agent.within(LONG_CALL_S), seal)
    except RemoteError as error:
        raise StoreError(f"the remote tier {url} {failure}: {error}") from None


def clear(
    options: StoreOptions,
    selection: Selection,
    progress: OnProgress | None = None,
    dry_run: bool = False,
    entries: Entries | None = None,
) -> RemoteCleared:
    """Deletes the selected objects. Raises StoreError if any may remain.

    `entries` is the journal, if this is part of a deletion from every tier. Otherwise the hosts
    keep their pages, and are only told not to upload them again.
    """
    owner, idle_s, objects = selection.owner, selection.older_than_s, 0
    if idle_s is not None:
        parse_url(options.remote_url or "").require_ages()
    with visit(options, "is not fully cleared") as remote:
        if dry_run or idle_s is not None:
            return remote.erase([owner], idle_s, dry_run, progress)
        if entries is None:
            entries = Exchange(remote.records, Entries()).theirs.with_deletion(*owner, True)
        # The second round finds what was being written during the first, and repeats the entry if
        # another host has overwritten it.
        for is_last in (False, True):
            with contextlib.suppress(*() if is_last else (RemoteError,)):  # it may be full
                share(remote.records, entries)
            if objects or not is_last:
                erased = remote.erase([owner], progress=None if is_last else progress)
                objects += erased.objects
    return RemoteCleared(objects, erased.unknown_objects)


def migrate(
    options: StoreOptions, is_new_secret: bool, progress: Callable[[int, int | None], None]
) -> Migrated:
    """Seals every plain object, and deletes it only once its sealed copy is stored.

    With `is_new_secret`, a remote that is sealed with another secret is emptied and taken over.
    """
    url = parse_url(options.remote_url or "")
    if Seal(options.secret).is_plain and not is_new_secret:
        raise StoreError("UCM_SECRET is none, so there is no secret to seal the pages with")
    size, sealed, dropped = _MIGRATION_BUFFER_BYTES, 0, 0
    with (
        ThreadPoolExecutor(url.readers) as pool,
        _connected(options, "is not fully migrated", url.readers, size) as remote,
    ):
        try:
            remote.records.require_secret()
        except WrongSecretError:
            if not is_new_secret:
                raise
            dropped = remote.erase([Owner()], progress=lambda done: progress(done, None)).objects
            remote.records.forget_other_fleets()
        remote.records.claim()
        if remote.seal.is_plain:
            return Migrated(sealed, dropped)
        remote.call(Backend.register, [(number * size, size) for number in range(url.readers)])
        total, copied = remote.call(Backend.usage).objects, list[str]()
        for listed in remote.listings():
            plain = [each for each in listed if is_unsealed(each.name)]
            ttl_s = options.ttl_s or math.inf
            live = [each.name for each in plain if each.idle_s < ttl_s or ttl_s == math.inf]
            sizes = remote.call(Backend.sizes, live) if live else []
            done = sum(pool.map(lambda *each: remote.call(Objects.seal_copy, *each), live, sizes))
            sealed, dropped = sealed + done, dropped + len(plain) - done
            progress(sealed + dropped, total)
            # To delete a name may delete others of the same page, which the next listing holds.
            _delete(remote, copied)
            copied = [each.name for each in plain]
        _delete(remote, copied)
    return Migrated(sealed, dropped)


def _delete(remote: Visit, names: list[str]) -> None:
    if names and (left := remote.call(Backend.delete, names)):
        raise RemoteError(f"this host may not delete {left} of the plain objects")
