"""The `s3://` backend, for Amazon S3 and the stores that speak its protocol.

Pages are stored in packs. ucm 0.2 stored all the parts that a host had of a page in one object,
under the name of the first. `has` and `read` still find any of the parts there.

An object's last use is its modification time, which copying it onto itself renews.
"""

from __future__ import annotations

import contextlib
import random
import re
import secrets
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self
from urllib.parse import SplitResult, unquote, urlsplit

from ucm.store.remote.backends.base import (
    BackendOptions,
    Listed,
    Read,
    RemoteError,
    RemoteUrl,
    Stream,
    Usage,
    Written,
    map_to_the_end,
    require_package,
    url_options,
)
from ucm.store.remote.backends.s3.bucket import (
    CONNECTIONS,
    LISTED_OBJECTS,
    Body,
    Bucket,
    Found,
    S3Error,
)
from ucm.store.remote.backends.sweeper import SWEEPS_PER_FILL, Sample, Stored, Sweeper
from ucm.store.remote.backends.terms import RecordingBackend
from ucm.store.remote.names import first_parts

_OURS = re.compile(r"[0-9a-f]{32,}-[0-9]+")
_KEY_SPACE = 1 << 48
_RENEW_AFTER_S = 3600  # at the latest; a copy is billed like an upload


@dataclass(frozen=True)
class S3Url(RemoteUrl):
    bucket: str
    prefix: str = ""
    endpoint: str = ""
    region: str = ""

    example = "s3://BUCKET/PREFIX"
    readers = 32  # one connection to S3 carries about 100 MB/s, so a host needs dozens
    writers = 8
    is_metered = True
    object_bytes = 256 << 20

    @classmethod
    def parse(cls, url: SplitResult) -> Self:
        if "@" in url.netloc + url.path + url.query:
            raise ValueError("give credentials in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
        if not re.fullmatch(r"[\w.-]{3,255}", url.netloc, re.ASCII) or url.fragment:
            raise ValueError("name the bucket, as in s3://BUCKET/PREFIX?endpoint=http://HOST:PORT")
        if url.netloc.endswith("--x-s3"):
            raise ValueError("a directory bucket cannot be capped: use a general purpose bucket")
        options = url_options(url, ("endpoint", "region"))
        endpoint = urlsplit(options.get("endpoint", "https://amazon"))
        if endpoint.scheme not in ("http", "https") or not endpoint.hostname:
            raise ValueError("the endpoint must begin with http:// or https://")
        return cls(url.netloc, unquote(url.path).strip("/"), **options)

    def open(self, memory: memoryview, options: BackendOptions) -> S3Backend:
        return S3Backend(self, memory, options)

    def require_client(self) -> None:
        require_package(self, "botocore", "s3")

    def max_write_bytes(self, capacity_bytes: int) -> int:
        return capacity_bytes // SWEEPS_PER_FILL

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.prefix}".rstrip("/")


class _Page(NamedTuple):
    """The parts that a call names of one page, and where each lies in memory."""

    stem: str
    offsets: dict[int, int]


class S3Backend(RecordingBackend):
    def __init__(self, url: S3Url, memory: memoryview, options: BackendOptions) -> None:
        super().__init__(memory, options)
        self._url = url
        self._root = f"{url.prefix}/ucm-v1".lstrip("/")
        self._folder = f"{self._root}/"
        spare_key = f"{self._root}-test-{secrets.token_hex(2)}"
        timeout_s = options.stall_timeout_s
        self._bucket = Bucket(url.bucket, url.endpoint, url.region, spare_key, timeout_s)
        self._sweeper = Sweeper(self._terms, self._sample, self._delete)
        self._readers, self._writers, self._askers = (
            ThreadPoolExecutor(CONNECTIONS) for _ in range(3)
        )
        self._renewing: set[str] = set()
        self._width = 1.0  # the fraction of all possible names that one listing covers

    def connect(self, anchor: str, create: bool) -> str:
        self._bucket.connect(self._folder, create)
        self._terms.settle()
        return ""

    def ping(self) -> None:
        try:
            self.load_note()
        except S3Error as error:  # about the whole bucket, so nobody may take it for one object's
            raise RemoteError(str(error)) from None

    def has(self, groups: Sequence[Sequence[str]]) -> list[bool]:
        """Only models with a window are asked about, so the size of a part is not needed."""

        def is_there(group: Sequence[str]) -> bool:
            stem, _, first = group[0].rpartition("-")
            found = (self._head(f"{stem}-{start}") for start in first_parts(int(first)))
            with contextlib.suppress(S3Error):
                return any(head and head.idle_s < self._terms.ttl_s for head in found)
            return False

        return map_to_the_end(self._askers, is_there, groups)

    def read(self, names: Sequence[str], offsets: Sequence[int], size: int) -> list[Read]:
        places = [(stem, int(part)) for stem, _, part in (name.rpartition("-") for name in names)]
        pages = {stem: _Page(stem, {}) for stem, _ in places}
        for (stem, part), offset in zip(places, offsets, strict=True):
            pages[stem].offsets[part] = offset
        found = map_to_the_end(self._readers, partial(self._read_page, size), list(pages.values()))
        by_stem = dict(zip(pages, found, strict=True))
        return [by_stem[stem][part] for stem, part in places]

    def touch(self, names: Sequence[str], size: int) -> list[bool]:
        return list(map(self._is_used, names, map_to_the_end(self._askers, self._head, names)))

    def write(self, names: Sequence[str], offsets: Sequence[int], size: int) -> Written:
        if refusal := self._sweeper.make_room(len(names), size):
            return Written(0, len(names), refusal)
        bodies = (Body(self._memory[at : at + size]) for at in offsets)
        objects = list(zip(names, bodies, strict=True))
        outcomes = map_to_the_end(self._writers, lambda each: self._write(*each), objects)
        errors = [outcome for outcome in outcomes if isinstance(outcome, S3Error)]
        refusals = [str(error) for error in errors if not error.may_pass]
        reason = refusals[0] if refusals else ""
        return Written(outcomes.count(True), len(refusals), reason, len(errors) - len(refusals))

    def delete(self, names: Sequence[str]) -> int:
        """Also deletes any object that begins with an earlier part, and so may hold these."""
        stems = (name.rpartition("-") for name in names)
        starts = {f"{stem}-{start}" for stem, _, part in stems for start in first_parts(int(part))}
        return self._delete(list(starts))

    def scan(self, cursor: str | None) -> tuple[list[Listed], str | None]:
        objects, cursor = self._list(cursor or "")
        return [Listed(each.name, max(each.idle_s, 0.0)) for each in objects], cursor

    @contextlib.contextmanager
    def open_range(self, name: str, start: int, size: int) -> Iterator[Stream | None]:
        with self._fetch("GET", name, Range=f"bytes={start}-{start + size - 1}") as found:
            yield found if self._is_used(name, found) else None

    def sizes(self, names: Sequence[str]) -> list[int]:
        return [
            head.size if head else 0 for head in map_to_the_end(self._askers, self._head, names)
        ]

    def delete_record(self, name: str) -> None:
        if self._bucket.delete([f"{self._root}-records/{name}"]):
            raise RemoteError("this host may not delete a record")

    def record_names(self) -> list[str]:
        prefix, has_more = f"{self._root}-records/", True
        keys: list[str] = []
        while has_more:
            found, has_more = self._bucket.listing(prefix, keys[-1] if keys else "")
            keys += [each.name for each in found]
        return [key.removeprefix(prefix) for key in keys]

    def usage(self) -> Usage:
        return self._sweeper.usage()

    def _load(self, key: str) -> bytes:
        with self._bucket.fetch("GET", f"{self._root}-{key}") as found:
            return found.body.read() if found else b""

    def _save(self, key: str, data: bytes) -> None:
        self._bucket.replace("put_object", f"{self._root}-{key}", Body=data)

    def _read_page(self, size: int, page: _Page) -> dict[int, Read]:
        outcomes: dict[int, Read] = {}
        while wanted := sorted(page.offsets.keys() - outcomes.keys()):
            found = dict.fromkeys(wanted, Read.FAILED)
            with contextlib.suppress(S3Error):
                reads = (self._read_object(page, at, wanted, size) for at in first_parts(wanted[0]))
                found = next(filter(None, reads), dict.fromkeys(wanted, Read.MISSING))
            outcomes |= found
        return outcomes

    def _read_object(
        self, page: _Page, start: int, wanted: Sequence[int], size: int
    ) -> dict[int, Read]:
        """Reads those of the wanted parts that the object beginning with part `start` holds."""
        name = f"{page.stem}-{start}"
        span = f"bytes={(wanted[0] - start) * size}-{(wanted[-1] + 1 - start) * size - 1}"
        with self._fetch("GET", name, Range=span) as found:
            if found is None or not self._is_used(name, found):
                return {}
            if int(found.headers["content-range"].rpartition("/")[2]) % size:
                return dict.fromkeys(wanted, Read.SPOILED)
            parts = range(wanted[0], wanted[0] + int(found.headers["content-length"]) // size)
            for part in parts:
                at = page.offsets.get(part)
                found.readinto(
                    memoryview(bytearray(size)) if at is None else self._memory[at:][:size]
                )
        return {part: Read.DONE for part in parts if part in page.offsets}

    def _write(self, name: str, body: Body) -> bool | S3Error:
        """Whether it was stored or there already, or else the store's answer."""
        try:
            try:
                self._bucket.call("put_object", Key=self._folder + name, Body=body, IfNoneMatch="*")
            except S3Error as error:
                if error.code not in ("PreconditionFailed", "NotImplemented"):
                    raise
                if self._is_used(name, self._head(name)):
                    return False
                self._bucket.replace("put_object", self._folder + name, Body=body)
        except S3Error as error:
            self.ping()
            return error
        return True

    @contextlib.contextmanager
    def _fetch(self, method: str, name: str, **headers: str) -> Iterator[Found | None]:
        """An error is about that object alone, unless the bucket fails the next request too."""
        try:
            with self._bucket.fetch(method, self._folder + name, **headers) as found:
                yield found
        except S3Error:
            self.ping()
            raise

    def _head(self, name: str) -> Stored | None:
        with self._fetch("HEAD", name) as found:
            return found and Stored(found.idle_s, int(found.headers["content-length"]), name)

    def _is_used(self, name: str, found: Found | Stored | None) -> bool:
        """False if it is absent or has expired. Otherwise this is a use of it."""
        if found is None or (idle_s := found.idle_s) >= self._terms.ttl_s:
            return False
        if self._sweeper.is_stale(idle_s, _RENEW_AFTER_S) and name not in self._renewing:
            self._renewing.add(name)
            self._writers.submit(self._renew, name)
        return True

    def _renew(self, name: str) -> None:
        key = self._folder + name
        copy = {"CopySource": {"Bucket": self._url.bucket, "Key": key}}
        with contextlib.suppress(RemoteError):  # it may be gone, or this host may only read
            if not self._bucket.keeps_copies:
                self._bucket.replace("copy_object", key, MetadataDirective="REPLACE", **copy)
        self._renewing.discard(name)

    def _sample(self) -> Sample:
        """Names are evenly spread hashes, so any stretch of them will do."""
        # Starting points beyond either end count for that end, which is else listed too seldom.
        start = min(max(random.uniform(-self._width, 1), 0), 1 - self._width)
        objects, cursor = self._list(f"{int(start * _KEY_SPACE):012x}")
        end = int(objects[-1].name[:12], 16) / _KEY_SPACE if cursor and objects else 1.0
        fraction = max(end - start, 1 / _KEY_SPACE)
        self._width = min(fraction * LISTED_OBJECTS / max(len(objects), 1), 1)
        return Sample(objects, fraction)

    def _list(self, after: str) -> tuple[list[Stored], str | None]:
        keys, has_more = self._bucket.listing(self._folder, self._folder + after if after else "")
        objects = [each._replace(name=each.name[len(self._folder) :]) for each in keys]
        cursor = objects[-1].name if has_more else None
        return [each for each in objects if _OURS.fullmatch(each.name)], cursor

    def _delete(self, names: Sequence[str]) -> int:
        return self._bucket.delete([self._folder + name for name in names])
