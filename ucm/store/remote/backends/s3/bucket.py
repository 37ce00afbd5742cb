"""The requests to one bucket: their credentials, retries and errors, and the versions it keeps."""

from __future__ import annotations

import base64
import contextlib
import email.utils
import hashlib
import http.client
import io
import os
import random
import re
import ssl
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from ucm.store.remote.backends.base import ObjectError, RemoteError, map_to_the_end
from ucm.store.remote.backends.sweeper import Stored

CONNECTIONS = 64
LISTED_OBJECTS = 1000  # S3's limit for one listing, and for one request to delete
_PAUSES_S = (0.1, 0.2, 0.4, 0.8)
_PASSING = re.compile(r"Throttl|SlowDown|LimitExceeded|RequestTimeout|ConditionalRequestConflict")
_NO_CREDENTIALS = (
    "there are no credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
    "or give this host a role"
)
_ADVICE = {
    "NoSuchBucket": "the bucket {bucket} does not exist: create it",
    "InvalidAccessKeyId": "the store does not know the access key id (AWS_ACCESS_KEY_ID)",
    "SignatureDoesNotMatch": "the secret access key is wrong (AWS_SECRET_ACCESS_KEY)",
    "AccessDenied": "these credentials may not call {operation} in the bucket {bucket}",
}


class S3Error(ObjectError):
    """The store answered, with an error."""

    def __init__(self, message: str, code: str, status: int) -> None:
        super().__init__(f"{message} ({code})")
        self.code = code
        self.may_pass = status in (429, 500, 502, 503, 504) or bool(_PASSING.search(code))


class Found(NamedTuple):
    headers: Any
    body: Any  # of http.client, or of botocore

    @property
    def idle_s(self) -> float:
        return _seconds(self.headers["date"]) - _seconds(self.headers["last-modified"])

    def readinto(self, buffer: memoryview, /) -> int:
        if isinstance(self.body, http.client.HTTPResponse):
            count = self.body.readinto(buffer)
            if count < len(buffer) and self.body.length:
                raise RemoteError("the store closed the connection", retryable=True)
            return count
        data = self.body.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class Body(io.RawIOBase):
    """Lets the client send memory without a copy of it."""

    def __init__(self, memory: memoryview) -> None:
        self._memory, self._at = memory, 0

    def read(self, size: int = -1) -> Any:
        chunk = self._memory[self._at :][: size if size >= 0 else None]
        self._at += len(chunk)
        return chunk

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, len(self._memory))[whence]
        return self._at


class Bucket:
    """`spare_key` is one that this host may write and delete, and that no other uses."""

    def __init__(
        self, name: str, endpoint: str, region: str, spare_key: str, stall_timeout_s: float
    ) -> None:
        import botocore.session

        self.keeps_copies = False  # its old versions cannot be deleted
        self._name, self._endpoint, self._spare_key = name, endpoint or None, spare_key
        self._timeout_s = stall_timeout_s / 3
        self._new_session = botocore.session.get_session
        self._models = self._new_session().get_component("data_loader")
        self._pool = ThreadPoolExecutor(CONNECTIONS)
        self._idle: list[http.client.HTTPConnection] = []
        self._address = ""
        self._may_change = False
        self._is_versioned: bool | None = None
        self._region = region or None
        self._client: Any = None
        with contextlib.suppress(RemoteError):  # `connect` will say why
            self._open()  # the first time, this is too slow for the deadline of a call

    def connect(self, prefix: str, may_change: bool) -> None:
        from botocore.utils import get_environ_proxies

        if self._client is None:
            self._open()
        try:
            reply = self.call("list_objects_v2", Prefix=prefix, MaxKeys=1)
        except RemoteError:
            self._client = None  # only a new session reads a file of credentials again
            raise
        region = reply["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region")
        if region not in (None, self._region, self._client.meta.region_name) and not self._endpoint:
            self._region, self._client = region, None
            return self.connect(prefix, may_change)
        self._may_change = may_change
        self._is_direct = urlsplit(self._address).scheme not in get_environ_proxies(self._address)
        return None

    def call(self, operation: str, **arguments: Any) -> dict[str, Any]:
        """Tries five times. A store that does not answer at all is left to ucm's probes."""
        pauses_s = list(_PAUSES_S)
        while True:
            if isinstance(body := arguments.get("Body"), Body):
                body.seek(0)
            try:
                with self._explained():
                    return getattr(self._client, operation)(Bucket=self._name, **arguments)
            except RemoteError as error:
                may_pass = error.may_pass if isinstance(error, S3Error) else error.retryable
                if not (may_pass and pauses_s):
                    raise
            time.sleep(random.uniform(0, pauses_s.pop(0)))

    @contextlib.contextmanager
    def fetch(self, method: str, key: str, **headers: str) -> Iterator[Found | None]:
        """Makes a GET or a HEAD. Yields None if the object is absent or ends before the `Range`.

        The client takes 2 ms of CPU time for a request, and copies the body twice. So it is asked
        only after a late or unusual answer, for its retries and its errors.
        """
        with self._explained(), self._ask_directly(method, key, headers) as reply:
            if reply and reply.status in (200, 206):
                yield Found(reply.headers, reply)
            elif reply and reply.status in (404, 416) and b"NoSuchBucket" not in reply.read():
                yield None
            elif found := self._ask_client(method, key, headers):
                with found.body:
                    yield found
            else:
                yield None

    def replace(self, operation: str, key: str, **arguments: Any) -> None:
        """Writes an object that may be there, and leaves no older version of it."""
        self.call(operation, Key=key, **arguments)
        if self._has_versions():
            self.keeps_copies = True
            with contextlib.suppress(S3Error):
                older = [each for each in self._versions(key) if not each["IsLatest"]]
                self.keeps_copies = self._delete(older) > 0

    def listing(self, prefix: str, after: str) -> tuple[Sequence[Stored], bool]:
        """The next keys, each with the size of all its versions, and whether more follow."""
        place = {"Prefix": prefix, "MaxKeys": LISTED_OBJECTS}
        if self._has_versions():
            reply = self.call("list_object_versions", **place, KeyMarker=after)
        else:
            reply = self.call("list_objects_v2", **place, StartAfter=after)
        now = _seconds(reply["ResponseMetadata"]["HTTPHeaders"]["date"])
        found: dict[str, Stored] = {}
        for each in _entries(reply):  # a key's newest data comes first
            key, idle_s = each["Key"], now - each["LastModified"].timestamp()
            known = found.get(key, Stored(idle_s, 0, key))
            found[key] = known._replace(size=known.size + each.get("Size", 0))
        return [found[key] for key in sorted(found)], reply["IsTruncated"]

    def delete(self, keys: Sequence[str]) -> int:
        """Deletes every version too. Returns how many of the keys are left."""
        left = 0 if self._is_versioned else self._delete([{"Key": key} for key in keys])
        if self._is_versioned:  # which that attempt may just have shown
            versions = map_to_the_end(self._pool, self._versions, keys)
            left = self._delete([each for some in versions for each in some])
        return left

    def _has_versions(self) -> bool:
        """Only a deletion tells: some stores name versions and keep none, and asking is a right."""
        if self._is_versioned is None and self._may_change:
            try:
                self.call("put_object", Key=self._spare_key, Body=b"")
                self.delete([self._spare_key])
            except S3Error as error:
                if not error.may_pass:
                    self._is_versioned = bool(self._is_versioned)
        return bool(self._is_versioned)

    def _versions(self, key: str) -> Sequence[dict[str, Any]]:
        versions, start = [], {"Prefix": key}
        while True:
            reply = self.call("list_object_versions", **start)
            versions += [each for each in _entries(reply) if each["Key"] == key]
            if not reply["IsTruncated"]:
                return versions
            start |= {name: reply[f"Next{name}"] for name in ("KeyMarker", "VersionIdMarker")}

    def _delete(self, entries: Sequence[Mapping[str, Any]]) -> int:
        left = set()
        objects = [{n: each[n] for n in ("Key", "VersionId") if n in each} for each in entries]
        for at in range(0, len(objects), LISTED_OBJECTS):
            reply = self.call("delete_objects", Delete={"Objects": objects[at:][:LISTED_OBJECTS]})
            left |= {each["Key"] for each in reply.get("Errors", ())}
            is_marked = any(each.get("DeleteMarker") for each in reply.get("Deleted", ()))
            self._is_versioned = self._is_versioned or is_marked
        return len(left)

    def _open(self) -> None:
        from botocore.config import Config
        from botocore.httpsession import get_cert_path

        session = self._new_session()
        session.register_component("data_loader", self._models)
        verify = session.get_config_variable("ca_bundle") or os.getenv("REQUESTS_CA_BUNDLE") or True
        config = Config(
            signature_version="s3v4",
            connect_timeout=self._timeout_s * 1.5,
            max_pool_connections=CONNECTIONS,
            retries={"mode": "standard", "total_max_attempts": 1},
            # ucm verifies every object itself, and many stores reject the newer checksums of S3.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            s3={"payload_signing_enabled": False},
        )
        with self._explained():
            self._credentials = session.get_credentials()
            if self._credentials is None:
                raise RemoteError(_NO_CREDENTIALS)
            self._tls = ssl.create_default_context(cafile=get_cert_path(verify))
            self._client = session.create_client(
                "s3", self._region, verify=verify, endpoint_url=self._endpoint, config=config
            )
        self._client.meta.events.register("before-sign.s3.DeleteObjects", _add_md5)
        self._client.meta.events.register("before-send.s3.ListObjectsV2", self._learn_address)

    def _learn_address(self, request: Any, **_: object) -> None:
        """Direct requests go where the client's do. A presigned URL would name another host."""
        self._address = request.url.partition("?")[0].rstrip("/")

    @contextlib.contextmanager
    def _ask_directly(
        self, method: str, key: str, headers: Mapping[str, str]
    ) -> Iterator[http.client.HTTPResponse | None]:
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest

        request = AWSRequest(method, f"{self._address}/{quote(key)}", headers)
        keys, url = self._credentials.get_frozen_credentials(), urlsplit(request.url)
        S3SigV4Auth(keys, "s3", self._client.meta.region_name).add_auth(request)
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = (
                http.client.HTTPSConnection(url.netloc, timeout=self._timeout_s, context=self._tls)
                if url.scheme == "https"
                else http.client.HTTPConnection(url.netloc, timeout=self._timeout_s)
            )
        reply = None
        try:
            with contextlib.suppress(OSError, http.client.HTTPException):
                if self._is_direct:
                    connection.request(method, url.path, headers=dict(request.headers))
                    reply = connection.getresponse()
            yield reply
        finally:
            if reply is None or reply.length != 0:  # not read to its end
                connection.close()
            else:
                reply.close()
            self._idle.append(connection)

    def _ask_client(self, method: str, key: str, headers: Mapping[str, str]) -> Found | None:
        try:
            reply = self.call(f"{method.lower()}_object", Key=key, **headers)
        except S3Error as error:
            if error.code in ("404", "NoSuchKey", "InvalidRange"):
                return None
            raise
        return Found(reply["ResponseMetadata"]["HTTPHeaders"], reply.get("Body", io.BytesIO()))

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        from botocore.exceptions import BotoCoreError, ClientError, HTTPClientError

        try:
            yield
        except ClientError as error:
            code, message = (error.response["Error"].get(key, "") for key in ("Code", "Message"))
            advice = _ADVICE.get(code, "").format(bucket=self._name, operation=error.operation_name)
            status = error.response["ResponseMetadata"].get("HTTPStatusCode", 0)
            raise S3Error(advice or message, code, status) from None
        except (BotoCoreError, http.client.HTTPException, OSError) as error:
            cut = (HTTPClientError, http.client.HTTPException, ConnectionError, TimeoutError)
            raise RemoteError(str(error), retryable=isinstance(error, cut)) from None


def _add_md5(request: Any, **_: object) -> None:
    """botocore no longer sends it, and older stores delete nothing without it."""
    digest = hashlib.md5(request.body, usedforsecurity=False).digest()
    del request.headers["Content-MD5"]
    request.headers["Content-MD5"] = base64.b64encode(digest).decode()


def _entries(listing: Mapping[str, Any]) -> list[dict[str, Any]]:
    kinds = ("Contents", "Versions", "DeleteMarkers")
    return [each for kind in kinds for each in listing.get(kind, ())]


def _seconds(http_date: str) -> float:
    return email.utils.parsedate_to_datetime(http_date).timestamp()
