"""A TCP relay on loopback that can delay requests, record HTTP ones, or answer them itself."""

import contextlib
import os
import queue
import re
import select
import socket
import ssl
import threading
import time

_REQUEST = re.compile(rb"(GET|PUT|HEAD|POST|DELETE) (\S+) HTTP/1\.1\r\n")


class Relay:
    """`answer` gets an HTTP request's method and path. It returns a reply, or None to relay."""

    def __init__(self, port, delay_s=0.0, answer=lambda method, path: None):
        self.delay_s, self.answer, self.requests = delay_s, answer, []
        self.watch = lambda request: None  # gets the first bytes of each HTTP request
        self.target_port, self._tls = port, None
        self._server = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.port = self._server.getsockname()[1]
        _in_background(self._accept)

    def in_front_of(self, remote):
        return remote.url.replace(f":{remote.port}", f":{self.port}")

    def serve_tls(self, certificate, key):
        self._tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self._tls.load_cert_chain(certificate, key)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._server:
            self._server.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        while True:
            _in_background(self._serve, self._server.accept()[0])

    def _serve(self, near):
        with near, socket.create_connection(("127.0.0.1", self.target_port)) as far:
            if self._tls:
                return _decrypt(self._tls.wrap_socket(near, server_side=True), far)
            for each in (near, far):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            on_the_way = queue.SimpleQueue()
            threads = [
                _in_background(_deliver, on_the_way, far),
                _in_background(_splice, far, near),
            ]
            with contextlib.suppress(OSError):
                while data := near.recv(1 << 20):
                    if not self._is_answered(data, near):
                        on_the_way.put((time.monotonic() + self.delay_s, data))
            on_the_way.put(None)
            for thread in threads:
                thread.join()

    def _is_answered(self, data, near):
        if request := _REQUEST.match(data):
            self.requests.append((request[1].decode(), request[2].decode()))
            self.watch(data)
            if reply := self.answer(*self.requests[-1]):
                near.sendall(reply)
                return True
        return False


def _decrypt(near, far):
    with near:
        while True:
            source = select.select([near, far], [], [])[0][0]
            if not (data := source.recv(1 << 20)):
                return
            (far if source is near else near).sendall(data)


def _deliver(on_the_way, target):
    for due, data in iter(on_the_way.get, None):
        if (left_s := due - time.monotonic()) > 0:
            time.sleep(left_s)
        target.sendall(data)
    target.shutdown(socket.SHUT_RDWR)


def _splice(source, target):
    """Replies are large, and pass through the kernel without a copy."""
    out, into = os.pipe()
    with open(out, "rb"), open(into, "wb"):
        while count := os.splice(source.fileno(), into, 1 << 20):
            while count:
                count -= os.splice(out, target.fileno(), count)
    target.shutdown(socket.SHUT_RDWR)


def _in_background(function, *arguments):
    def run():
        with contextlib.suppress(OSError):
            function(*arguments)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread
