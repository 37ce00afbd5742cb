"""Deployments of two vLLM servers on loopback, each with cache folders of its own."""

import contextlib
import ipaddress
import json
import uuid
from dataclasses import replace

import psutil

from tests.support.hits import metric, pinned_pages
from tests.support.logs import Log, wait_until
from tests.support.models import DEVICE
from tests.support.server import free_port, start_all
from tests.support.stores import options_of
from tests.support.vllm_server import VllmServer, connector_flags
from ucm.store import admin


class Deployment:
    """`with Deployment(...)` starts the servers and removes them. `lent` is for one test."""

    servers: list
    engines: list  # those that have a scheduler

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        for server in self.engines:
            print(f"--- end of a server's log ---\n{server.log.tail()}")  # Shown only on failure.
        for server in reversed(self.servers):
            server.close()

    def start(self):
        start_all(*self.servers)
        self.assert_on_loopback()
        return self

    def restart(self):
        for server in self.servers:
            server.kill()
        self.start()

    def flush(self):
        for server in self.engines:
            server.flush()

    def computed(self, ids, new_tokens=8):
        """The answer of one engine, without a hit. Nothing of it is stored."""
        wishes = {"ucm": {"store": False}}
        fields = {"cache_salt": uuid.uuid4().hex, "kv_transfer_params": wishes}
        return self.engines[-1].generate(ids, new_tokens, **fields)

    def wait_for_no_pins(self):
        wait_until(lambda: not any(map(pinned_pages, self.servers)), "the last pin to go", 20)

    @contextlib.contextmanager
    def lent(self):
        """With logs that begin now. Afterwards the caches are empty and the faults undone."""
        for server in self.engines:
            server.log = server.log.from_now()
        yield self
        for server in self.engines:
            print(f"--- end of a server's log ---\n{server.log.tail()}")
            server.reset()
            server.audit_log()
        self.wait_for_no_pins()
        for server in self.servers:
            admin.clear(options_of(server.folders))

    def assert_on_loopback(self):
        listeners = [
            ipaddress.ip_address(connection.laddr.ip)
            for server in self.servers
            for process in server.processes()
            for connection in process.net_connections("inet")
            if connection.status in (psutil.CONN_LISTEN, psutil.CONN_NONE) and connection.laddr
        ]
        assert len(listeners) > 2
        for address in listeners:
            assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, listeners


class Pair(Deployment):
    """A prefill server and a decode server, joined by NIXL.

    The prefill server gets ucm from `switch`. The decode server's is named in a `MultiConnector`,
    in first place.
    """

    def __init__(self, model=None, flags=(), env=None, switch="variable", **options):
        def server(config, switch):
            # UCX listens on the addresses of its devices, and NIXL on that of its side channel.
            nixl = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
            nixl["VLLM_NIXL_SIDE_CHANNEL_HOST"] = "127.0.0.1"
            nixl["VLLM_NIXL_SIDE_CHANNEL_PORT"] = free_port()
            all_flags = [*flags, "--kv-transfer-config", json.dumps(config)]
            return VllmServer(model, all_flags, env=nixl | (env or {}), switch=switch, **options)

        nixl = {"kv_connector": "NixlConnector", "kv_buffer_device": DEVICE}
        # Blocks that no decode server fetches are freed after this many seconds.
        nixl["kv_connector_extra_config"] = {"kv_lease_duration": 12}
        consumer = nixl | {"kv_role": "kv_consumer"}
        both = {"connectors": [json.loads(connector_flags()[1]), consumer]}
        multi = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
        self.prefill = server(nixl | {"kv_role": "kv_producer"}, switch)
        if switch == "absent":
            self.decode = server(consumer, switch)
        else:
            self.decode = server(multi | {"kv_connector_extra_config": both}, "off")
        self.servers = self.engines = [self.prefill, self.decode]

    @classmethod
    def of(cls, prefill, decode):
        """Of two servers that run already."""
        pair = cls.__new__(cls)
        pair.prefill, pair.decode = pair.servers = pair.engines = prefill, decode
        return pair

    def hand_over(self, ids, wishes=None, **options):
        """The prefill server's reply. Its `details` are what the decode server needs."""
        params = {"do_remote_decode": True} | ({"ucm": wishes} if wishes else {})
        return self.prefill.generate(ids, 1, kv_transfer_params=params, **options)

    def generate(self, ids, new_tokens=8, wishes=None, **options):
        """What a proxy does. Returns the decode server's answer with the prefill server's hits."""
        prefilled = self.hand_over(ids, wishes, **options)
        options["kv_transfer_params"] = prefilled.details
        answer = self.decode.generate(ids, new_tokens, **options)
        return replace(answer, rid=prefilled.rid, meta=prefilled.meta)

    @property
    def received_bytes(self):
        return metric(self.decode, "vllm:nixl_bytes_transferred_sum")


class Nodes(Deployment):
    """One deployment on two nodes, which write to one log. `head` takes the requests."""

    def __init__(self, model=None, flags=(), **options):
        flags = [*flags, "--nnodes", "2", "--distributed-executor-backend", "mp"]
        flags += ["--master-addr", "127.0.0.1", "--master-port", free_port()]
        if options.get("dp"):
            flags += ["--data-parallel-address", "127.0.0.1"]
            flags += ["--data-parallel-rpc-port", free_port()]
        self.head = VllmServer(model, [*flags, "--node-rank", "0"], **options)
        flags += ["--node-rank", "1", "--headless"]
        self.follower = VllmServer(model, flags, **options)
        self.follower.log, self.follower.loading_line = Log(self.head.log.path), ""
        self.follower.wait_ready = lambda: None  # It has no port, and the head waits for it.
        self.servers, self.engines = [self.head, self.follower], [self.head]
        self.generate = self.head.generate
