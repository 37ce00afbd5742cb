"""The connections to one Redis server or cluster, which follow it when it fails over."""

from __future__ import annotations

import contextlib
import io
import random
import socket
import ssl
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from ucm.store.remote.backends.base import Read, RemoteError

if TYPE_CHECKING:
    from ucm.store.remote.backends.redis import RedisUrl

TLS_OPTIONS = {"ca_file": "ssl_ca_certs", "cert_file": "ssl_certfile", "key_file": "ssl_keyfile"}
Command = tuple[Any, ...]
_Address = tuple[str, int]
_REOPEN_S = 1.0


class Link:
    def __init__(self, url: RedisUrl, stall_timeout_s: float) -> None:
        import redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry

        self._redis = redis
        self._url = url
        self._timeout_s = stall_timeout_s / 4
        self._settings: dict[str, Any] = {
            "username": url.user or None,
            "password": url.password or None,
            "protocol": 2,
            "socket_timeout": None,  # the supervisor ends a call that stalls
            "socket_connect_timeout": self._timeout_s,
            "retry": Retry(NoBackoff(), 1),
        }
        if url.has_tls:
            self._settings |= {"ssl": True} | {TLS_OPTIONS[name]: at for name, at in url.tls_files}
        self._client: Any = None
        self._nodes: list[_Address] = []  # of a cluster
        self._idle: dict[_Address, list[io.BufferedRWPair]] = defaultdict(list)
        self._opened_at = 0.0
        self._reopening = threading.Lock()

    def connect(self, anchor: str) -> str:
        """The anchor lists a cluster's nodes, since the one in the URL may have died."""
        known = (node.rpartition(":") for node in anchor.split())
        self._nodes = [(host, int(port)) for host, _, port in known]
        self._open()
        return " ".join(f"{host}:{port}" for host, port in self._nodes)

    def run(self, commands: Sequence[Command], may_refuse: bool = False) -> list[Any]:
        """Sends all the commands in one round trip. With `may_refuse`, a reply may be an error."""
        with self.explained():
            client, demoted = self._client, self._redis.ReadOnlyError
            replies = _send(client, commands)
            # After a fail-over the URL's name leads to the new primary, but open connections stay.
            if any(isinstance(reply, demoted) for reply in replies):
                with self._reopening:
                    if time.monotonic() - self._opened_at > _REOPEN_S:
                        self._open()
                if client is not self._client:
                    replies = _send(self._client, commands)
            for reply in replies:
                is_refusal = may_refuse and isinstance(reply, self._redis.ResponseError)
                if isinstance(reply, Exception) and not is_refusal:
                    raise reply
            return replies

    def read(self, slots: Mapping[str, memoryview], life_ms: int) -> list[Read]:
        """Reads and renews each key, on our own sockets: the client would copy it three times."""
        by_node: dict[_Address, list[str]] = defaultdict(list)
        outcomes: dict[str, Read] = {}
        with self.explained(), contextlib.ExitStack() as stack:
            for key in slots:
                node = self._client.get_node_from_key(key) if self._nodes else self._url
                by_node[node.host, node.port].append(key)
            streams = [stack.enter_context(self._stream(address)) for address in by_node]
            for stream, keys in zip(streams, by_node.values(), strict=True):
                _request(stream, [("GETEX", key, "PX", life_ms) for key in keys])
            for stream, keys in zip(streams, by_node.values(), strict=True):
                outcomes |= {key: _receive(stream, slots[key]) for key in keys}
        # The client follows a key that has moved, and a plain GET works on a replica too.
        for key in (key for key, outcome in outcomes.items() if outcome is Read.FAILED):
            value, _ = self.run([("GET", key), ("PEXPIRE", key, life_ms)], may_refuse=True)
            if isinstance(value, bytes) and len(value) == len(slots[key]):
                slots[key][:], outcomes[key] = value, Read.DONE
            elif not isinstance(value, Exception):
                outcomes[key] = Read.MISSING if value is None else Read.SPOILED
        return [outcomes[key] for key in slots]

    def evaluate(self, script: str, key: str, *arguments: object) -> None:
        with self.explained():
            self._client.eval(script, 1, key, *arguments)

    def primaries(self) -> list[Any]:
        if not self._nodes:
            return [self._client]
        nodes = sorted(self._client.get_primaries(), key=lambda node: node.name)
        return [self._client.get_redis_connection(node) for node in nodes]

    def infos(self) -> list[dict[str, Any]]:
        """What each primary says of itself, or nothing if this user may not ask."""
        with self.explained(), contextlib.suppress(self._redis.ResponseError):
            return [node.info() for node in self.primaries()]
        return []

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        errors = self._redis.exceptions
        try:
            yield
        except errors.AuthenticationError:
            if not self._url.password:
                advice = f"{self._url.scheme}://:PASSWORD@HOST"
                raise RemoteError(f"the server needs a password: write {advice}") from None
            raise RemoteError("the server refuses the password or the user name") from None
        except (errors.RedisError, errors.RedisClusterException, OSError) as error:
            message = str(error).replace(self._url.password or "\0", "...")
            is_passing = isinstance(error, errors.ConnectionError | ConnectionError)
            raise RemoteError(message, retryable=is_passing) from None

    def _open(self) -> None:
        from redis.cluster import ClusterNode

        url, self._opened_at = self._url, time.monotonic()
        with self.explained():
            client = self._redis.Redis(url.host, url.port, url.database, **self._settings)
            if self._nodes or b"cluster" in client.execute_command("HELLO"):
                known = list({(url.host, url.port), *self._nodes})
                random.shuffle(known)  # a node that is silent then costs only one attempt
                nodes = [ClusterNode(*address) for address in known]
                client = self._redis.RedisCluster(startup_nodes=nodes, **self._settings)
                self._nodes = [(node.host, node.port) for node in client.get_nodes()]
        self._client, self._idle = client, defaultdict(list)

    @contextlib.contextmanager
    def _stream(self, address: _Address) -> Iterator[io.BufferedRWPair]:
        idle = self._idle[address]
        try:
            stream = idle.pop()
        except IndexError:
            stream = self._dial(address)
        try:
            yield stream
        except BaseException:
            idle.clear()  # the server has probably closed those too
            raise
        idle.append(stream)

    def _dial(self, address: _Address) -> io.BufferedRWPair:
        url, files = self._url, dict(self._url.tls_files)
        connection = socket.create_connection(address, self._timeout_s * 2)
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if url.has_tls:
            tls = ssl.create_default_context()
            if "ca_file" in files:
                tls.load_verify_locations(files["ca_file"])
            if "cert_file" in files:
                tls.load_cert_chain(files["cert_file"], files.get("key_file"))
            connection = tls.wrap_socket(connection, server_hostname=address[0])
        with connection:  # it stays open for as long as the stream
            stream = cast(io.BufferedRWPair, connection.makefile("rwb", 512))
        greetings: list[Command] = [("SELECT", url.database)] if url.database else []
        if url.password or url.user:
            greetings.insert(0, ("AUTH", url.user or "default", url.password))
        _request(stream, greetings)
        if any(stream.readline() != b"+OK\r\n" for _ in greetings):
            raise ConnectionError("the server refuses a new connection")
        return stream


def _send(client: Any, commands: Sequence[Command]) -> list[Any]:
    pipeline = client.pipeline(transaction=False)
    for command in commands:
        pipeline.execute_command(*command)
    return pipeline.execute(raise_on_error=False)


def _request(stream: io.BufferedRWPair, commands: Sequence[Command]) -> None:
    lines = []
    for command in commands:
        lines.append(b"*%d\r\n" % len(command))
        lines += (b"$%d\r\n%s\r\n" % (len(w), w) for w in (str(w).encode() for w in command))
    stream.write(b"".join(lines))
    stream.flush()


def _receive(stream: io.BufferedRWPair, slot: memoryview) -> Read:
    line = stream.readline()
    if line.startswith(b"-"):
        return Read.FAILED
    if not (line.startswith(b"$") and line.endswith(b"\n")):
        raise ConnectionError("the server closed the connection")
    size = int(line[1:])
    if size < 0:
        return Read.MISSING
    received = stream.readinto(slot) if size == len(slot) else len(stream.read(size))
    if received != size or stream.read(2) != b"\r\n":
        raise ConnectionError("the server closed the connection")
    return Read.DONE if size == len(slot) else Read.SPOILED
