"""Envelopes of `kv_hints`, and the block hashes that a fetch needs."""

import contextlib
import json

import msgspec
import zmq

from tests.support import models
from tests.support.logs import wait_until
from tests.support.vllm_server import VllmServer


def envelope(*actions):
    """Each action is a type and its payload."""
    listed = [
        {"action_id": str(number), "action_type": kind, "action_version": "1.0", "payload": payload}
        for number, (kind, payload) in enumerate(actions)
    ]
    return {"protocol_version": "0.1", "message_id": "m", "actions": listed}


def retain(lease_id, ttl_s=None):
    return "cpu.retain", {"lease_id": lease_id, "ttl_s": ttl_s}


def release(lease_id):
    return "cpu.release", {"lease_id": lease_id}


def fetch(block_hashes):
    return "kv.fetch", {"block_hashes": list(block_hashes)}


def send(server, *actions, **fields):
    """Sends hints with a request of one token, and returns the `[CacheHint]` line of the last."""
    reply = server.generate([5], 1, kv_hints=envelope(*actions), **fields)
    return server.log.wait("CacheHint", count=len(actions), request_id=reply.rid)[-1]


def publishing(server):
    """Gives a server that has not started the flags to publish KV events, on a socket file."""
    server.events = f"ipc://{server.work}/events"
    config = {"publisher": "zmq", "endpoint": server.events}
    if isinstance(server, VllmServer):
        config["enable_kv_cache_events"] = True
    server.flags += ["--kv-events-config", json.dumps(config)]
    return server


@contextlib.contextmanager
def listening(server):
    """Yields a function that gives a stored prompt's block hashes, as a router would know them."""
    blocks, size = {}, server.log.wait("CacheConfig")[0]["page_size"]  # vLLM may raise it.

    def listen():
        while socket.poll(20):
            for event in msgspec.msgpack.decode(socket.recv_multipart()[-1])[1]:
                if event["type"] == "BlockStored" and event["medium"] != "GPU":
                    parent, tokens = event["parent_block_hash"], event["token_ids"]
                    for at, block in enumerate(event["block_hashes"]):
                        blocks[parent, tuple(tokens[at * size : (at + 1) * size])] = parent = block

    def known(ids):
        server.generate([5], 1)  # An idle engine publishes nothing.
        listen()
        chain = [None]
        for at in range(0, len(ids) - size, size):
            chain.append(blocks.get((chain[-1], tuple(ids[at : at + size]))))
        return None not in chain[1:] and chain[1:]

    def is_subscribed():
        """A publisher drops its events until then."""
        server.generate(models.prompt(size + 200), 1)
        return socket.poll(100)

    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        socket.subscribe(b"")
        socket.connect(server.events)
        wait_until(is_subscribed, "the server to accept the subscription")
        yield lambda ids: wait_until(lambda: known(ids), "the prompt's events")
