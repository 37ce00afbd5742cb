"""What a cache-aware router learns from vLLM's KV events."""

import json
from collections import defaultdict

import msgspec
import zmq

from tests.support import models
from tests.support.hints import fetch, send
from tests.support.hits import HIT, PROMPT, leave_on_ssd_only
from tests.support.logs import wait_until
from tests.support.server import free_port
from tests.support.stores import options_of
from ucm.store import admin


class Subscriber:
    """Replays the events. `held` has each medium's blocks, as vLLM's own events describe them."""

    def __init__(self, socket):
        self._socket = socket
        self.held = defaultdict(dict)

    def listen(self):
        while self._socket.poll(20):
            for event in msgspec.msgpack.decode(self._socket.recv_multipart()[-1])[1]:
                getattr(self, event["type"])(event)

    def BlockStored(self, event):
        parent, size = event["parent_block_hash"], event["block_size"]
        for at, block in enumerate(event["block_hashes"]):
            tokens = event["token_ids"][at * size : (at + 1) * size]
            self.held[event["medium"]][block] = parent, tokens, event["extra_keys"][at]
            parent = block

    def BlockRemoved(self, event):
        for block in event["block_hashes"]:
            del self.held[event["medium"]][block]

    def AllBlocksCleared(self, _):
        self.held.clear()


def test_ram_and_ssd_pages_are_announced_as_vllm_announces_its_own(new_vllm):
    def await_pages(**pages):
        def counts():
            server.generate([5], 1)  # vLLM publishes only at the end of a step.
            router.listen()
            return {medium: len(router.held[medium]) for medium in ("GPU", "CPU", "STORAGE")}

        wanted = {"GPU": 0, "CPU": 0, "STORAGE": 0} | pages
        wait_until(lambda: counts() == wanted, lambda: f"{wanted}, not {counts()}")

    def is_subscribed():
        """A publisher drops its events until then."""
        server.flush()
        server.generate([5], 1)
        return socket.poll(100)

    endpoint, pages = f"tcp://127.0.0.1:{free_port()}", HIT // 16
    config = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": endpoint}
    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        socket.subscribe(b"")
        socket.bind(endpoint)  # vLLM connects to an address that is not a wildcard.
        router = Subscriber(socket)
        server = new_vllm(flags=["--kv-events-config", json.dumps(config)])
        wait_until(is_subscribed, "vLLM to accept the subscription")
        ids = models.prompt(PROMPT)
        server.generate(ids[:100], 1, cache_salt="a")
        server.generate(ids, 1, cache_salt="a")
        await_pages(GPU=pages, CPU=pages, STORAGE=pages)
        assert router.held["CPU"] == router.held["STORAGE"] == router.held["GPU"]

        server.flush()
        await_pages(CPU=pages, STORAGE=pages)
        leave_on_ssd_only(server)
        await_pages(STORAGE=pages)

        hint = fetch(router.held["STORAGE"])  # A router may ask for them ahead of their request.
        assert send(server, hint, cache_salt="b")["tokens"] == 0
        assert send(server, hint, cache_salt="a")["tokens"] == HIT
        assert admin.status(options_of(server.folders)).host.pages == pages

        server.reopen()  # Pages from before a restart are announced at their first hit.
        await_pages()
        assert server.generate(ids, 1, cache_salt="a").external_tokens == HIT
        await_pages(GPU=pages, CPU=pages, STORAGE=pages)
        admin.clear(options_of(server.folders))
        await_pages(GPU=pages)
