"""What a cache-aware router learns from SGLang's KV events."""

import random

import msgspec
import pytest
import zmq

from tests.support import models
from tests.support.hints import fetch, send
from tests.support.hits import leave_on_ssd_only
from tests.support.logs import wait_until
from tests.support.server import PAGE_SIZE, Folders, free_port
from tests.support.steering import SteeredServer
from tests.support.stores import FORMAT, chain, options_of, put
from ucm.store import Store, StoreOptions, admin

TIERS = {"GPU": "device", "CPU_PINNED": "host", "DISK": "disk"}


class Router:
    """Knows nothing but the events. Like real routers, it finds a block by its tokens."""

    def __init__(self, port):
        self.socket = zmq.Context.instance().socket(zmq.SUB)
        self.socket.subscribe(b"")
        self.socket.bind(f"tcp://127.0.0.1:{port}")
        self.held = {medium: set() for medium in TIERS}
        self.blocks = {}

    def listen(self, quiet_s=0.0):
        while self.socket.poll(quiet_s * 1000):
            for event in msgspec.msgpack.decode(self.socket.recv_multipart()[-1])[1]:
                getattr(self, event["type"])(event)

    def BlockStored(self, event):
        parent, tokens = event["parent_block_hash"], event["token_ids"]
        assert len(tokens) == len(event["block_hashes"]) * event["block_size"]
        for at, block in enumerate(event["block_hashes"]):
            page = tuple(tokens[at * PAGE_SIZE : (at + 1) * PAGE_SIZE])
            known = self.blocks.setdefault((event.get("cache_salt"), parent, page), block)
            assert known == block and block not in self.held[event["medium"]]
            self.held[event["medium"]].add(parent := block)

    def BlockRemoved(self, event):
        self.held[event["medium"]].difference_update(event["block_hashes"])

    def AllBlocksCleared(self, _):
        for held in self.held.values():
            held.clear()

    def predict(self, ids, salt=None):
        """The tokens that the request will find in each tier."""
        self.listen()
        found, block = dict.fromkeys(TIERS.values(), 0), None
        for at in range(0, len(ids) - PAGE_SIZE, PAGE_SIZE):
            block = self.blocks.get((salt, block, tuple(ids[at : at + PAGE_SIZE])))
            tier = next((tier for name, tier in TIERS.items() if block in self.held[name]), None)
            if tier is None:
                break
            found[tier] += PAGE_SIZE
        return found

    def await_prediction(self, ids, salt=None, **tokens):
        wanted = dict.fromkeys(TIERS.values(), 0) | tokens
        wait_until(lambda: self.predict(ids, salt) == wanted, lambda: str(self.predict(ids, salt)))


@pytest.fixture(scope="module")
def publishing():
    port = free_port()
    config = f'{{"publisher": "zmq", "endpoint": "tcp://127.0.0.1:{port}"}}'
    flags = ["--kv-events-config", config, "--max-total-tokens", 1024, "--admin-api-key", "key"]
    # SGLang binds only a wildcard address, and connects to any other. So the router binds.
    router = Router(port)
    with Folders("6MiB", "14MiB") as folders:
        server = SteeredServer(flags=flags, folders=folders, env={"UCM_STAGE_TIMEOUT_MS": 60_000})
        server.headers["Authorization"] = "Bearer key"
        with server:
            # A publisher drops its events until it has accepted the subscription.
            wait_until(
                lambda: server.generate(models.prompt(20), 1) and router.socket.poll(100), "events"
            )
            yield server, router
    router.socket.close(0)


def found(server, reply):
    tokens = {"device": reply.device_tokens, "host": 0, "disk": 0}
    if reply.external_tokens:
        (load,) = server.log.wait("CacheLoad", request_id=reply.rid)
        tokens |= {"host": load["host_tokens"], "disk": load["disk_tokens"]}
    return tokens


def test_a_router_predicts_the_tier_of_every_hit(publishing):
    server, router = publishing
    rng, options = random.Random(1), options_of(server.folders)
    prompts = [(models.prompt(rng.randrange(100, 300)), rng.choice([None, "a"])) for _ in range(48)]
    hits, mistakes = [], []
    for number in range(150):
        ids, salt = rng.choice(prompts[: rng.choice([4, 16, 48])])
        if number % 50 == 49:
            server.flush()
        wait_until(lambda: admin.status(options).host.pinned_pages == 0, "write-behind")
        server.get("/server_info")  # An idle scheduler publishes when something wakes it.
        router.listen(quiet_s=0.01)
        predicted = router.predict(ids, salt)
        actual = found(server, server.generate(ids, 1, cache_salt=salt))
        hits.append(actual)
        if predicted != actual:
            mistakes.append((number, predicted, actual))
    assert all(sum(hit[tier] > 0 for hit in hits) >= 5 for tier in TIERS.values())
    assert admin.status(options).disk.used_bytes > 0.8 * admin.status(options).disk.capacity_bytes
    assert len(mistakes) <= len(hits) // 100, mistakes


def test_pages_that_another_process_evicts_or_clears_are_withdrawn(publishing):
    server, router = publishing
    options, ids = options_of(server.folders), models.prompt(200)
    admin.clear(options)
    server.generate(ids, 1)
    server.flush()
    router.await_prediction(ids, host=192)
    ram_only = StoreOptions(options.host_path, 6 << 20)
    with Store(ram_only, [FORMAT]) as neighbour:
        shelf = neighbour.shelf("another model", FORMAT)
        for number in range(2000):
            put(shelf, chain(number, 10))
            if number % 20 == 0 and router.predict(ids)["host"] == 0:
                break
    router.await_prediction(ids, disk=192)
    admin.clear(options)
    router.await_prediction(ids)


def test_a_router_fetches_what_was_announced_ahead_of_its_request(publishing):
    server, router = publishing
    admin.clear(options_of(server.folders))
    ids, hashes = models.prompt(200), [None]
    server.generate(ids[:100], 1, cache_salt="a")
    server.generate(ids, 1, cache_salt="a")
    server.flush()
    leave_on_ssd_only(server)
    router.await_prediction(ids, "a", disk=192)
    for at in range(0, 192, PAGE_SIZE):
        hashes.append(router.blocks["a", hashes[-1], tuple(ids[at : at + PAGE_SIZE])])
    assert send(server, fetch(hashes[1:]))["tokens"] == 0
    assert send(server, fetch(hashes[1:]), cache_salt="a")["tokens"] == 192
    [load] = server.log.wait("CacheLoad", request_id=server.generate(ids, 1, cache_salt="a").rid)
    assert (load["host_tokens"], load["stage_ms"]) == (192, 0)


@pytest.mark.parametrize("load_mode", ["layer_wise", "prefetch"])
def test_pages_from_before_a_restart_are_announced_at_their_first_hit(publishing, load_mode):
    server, router = publishing
    ids = models.prompt(200)
    server.generate(ids, 1)
    server.reopen(load_options={"load_mode": load_mode})
    router.await_prediction(ids)
    assert server.generate(ids, 1).external_tokens == 192
    server.flush()
    router.await_prediction(ids, host=192)
