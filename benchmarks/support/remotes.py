"""The servers and the host of the remote benchmarks, and a process for their peers."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import random
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.support.measure import HEADS, PART_BYTES, folders, new_keys
from tests.support.remotes import Minio, Mooncake, Redis
from tests.support.remotes.base import Remote, Unavailable
from tests.support.remotes.hosts import object_names
from tests.support.remotes.relay import Relay
from tests.support.stores import SECRET
from ucm.store import Label, Need, PageFormat, Store, StoreOptions, admin
from ucm.store.labels import DEFAULT_TENANT
from ucm.store.remote import parse_url
from ucm.store.remote.seal import HEAD_BYTES, TAG_BYTES

SERVERS = {"Mooncake": Mooncake, "Redis": Redis, "MinIO": Minio}
_LABEL = Label(DEFAULT_TENANT)


@contextlib.contextmanager
def servers(size_bytes: int) -> Iterator[dict[str, Remote]]:
    """Those that are installed, or only those named in BENCHMARK_REMOTES."""
    wanted = os.environ.get("BENCHMARK_REMOTES", " ".join(SERVERS)).split()
    with contextlib.ExitStack() as stack:
        started = {}
        for name in wanted:
            try:
                started[name] = stack.enter_context(SERVERS[name](size_bytes))
            except Unavailable as error:
                print(f"{name} is left out: {error}", file=sys.stderr)
        yield started


class Elsewhere:
    """Makes objects in another process. It inherits the environment, so start it after servers."""

    def __enter__(self) -> Elsewhere:
        self._connection, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("spawn").Process(target=_serve, args=[theirs])
        self._process.start()
        theirs.close()
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.join()

    def make(self, kind: type, *arguments: object) -> Callable[..., Any]:
        """Returns a function that takes a method's name and its arguments."""
        number = self._exchange(None, kind, arguments)
        return lambda method, *given: self._exchange(number, method, given)

    def _exchange(self, *message: object) -> Any:
        self._connection.send(message)
        return self._connection.recv()


def _serve(connection: Connection) -> None:
    os.environ |= {"GLOG_minloglevel": "3", "MC_LOG_LEVEL": "ERROR"}
    made = []
    while True:
        number, what, arguments = connection.recv()
        if number is None:
            made.append(what(*arguments))
            connection.send(len(made) - 1)
        else:
            connection.send(getattr(made[number], what)(*arguments))


class Link(Relay):
    """A relay to a server, for `Elsewhere`."""

    def url_for(self, url: str, port: int) -> str:
        return url.replace(f":{port}", f":{self.port}")

    def delay(self, delay_s: float) -> None:
        self.delay_s = delay_s


class Host(contextlib.ExitStack):
    """Stores `size_bytes` of one prefix in the remote, and times reading it back.

    One rank reads its own heads. With S3 the ranks share whole pages, so all of them take part.
    """

    def __init__(
        self, url: str, tp: int, size_bytes: int, part_bytes: int = PART_BYTES, secret: str = SECRET
    ) -> None:
        super().__init__()
        self._is_metered = parse_url(url).is_metered
        ranks, heads = tp if self._is_metered else 1, HEADS // tp
        fmt = PageFormat("kv", part_bytes, ranks * heads)
        self._size_bytes, self._keys = size_bytes, new_keys(size_bytes // (fmt.parts * part_bytes))
        ram, _ = self.enter_context(folders())
        options = StoreOptions(ram, max(2 * size_bytes, 512 << 20), remote_url=url, secret=secret)
        stores = [self.enter_context(Store(options, [fmt])) for _ in range(ranks)]
        self._shelves = [
            store.shelf("bench", fmt, range(rank * heads, (rank + 1) * heads))
            for rank, store in enumerate(stores)
        ]
        for store in stores:
            store.prefault()
            assert store.remote.supervisor.wait_connected(600)
        with stores[0].shelf("bench", fmt).reserve(self._keys, label=_LABEL) as reservation:
            for at in reservation.offsets.ravel():
                stores[0].memory[at : at + part_bytes] = random.randbytes(4096) * (
                    part_bytes // 4096
                )
            reservation.commit()
        assert stores[0].flush(600)

    def objects(self, server: Remote) -> tuple[list[str], int]:
        """Names and a size, for a plain client. In the place of packs it gets one for each page."""
        shelf = self._shelves[0].whole
        if not self._is_metered:
            size = HEAD_BYTES + shelf.format.stored_bytes + TAG_BYTES
            return object_names(shelf, self._keys, _LABEL), size
        names, value = (
            [f"{key}-0" for key in self._keys],
            os.urandom(self._size_bytes // len(self._keys)),
        )
        for name in names:
            server.set(name, value)
        return names, len(value)

    def stage_s(self) -> float:
        """From the call until every page has come from the remote, and is verified and pinned."""
        admin.clear(self._shelves[0].store.options, ["host"], "bench")
        before, started_s = self._read_bytes(), time.perf_counter()
        stagings = [s.store.stage(self._keys, [Need(s)], 600, label=_LABEL) for s in self._shelves]
        for staging in stagings:
            staging.wait()
        elapsed_s = time.perf_counter() - started_s
        for staging in stagings:
            staging.release()
        assert self._read_bytes() - before == self._size_bytes
        return elapsed_s

    def _read_bytes(self) -> int:
        return sum(shelf.store.stats()["remote"].read_bytes for shelf in self._shelves)
