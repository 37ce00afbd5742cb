"""A real vllm-router on loopback, in front of vLLM servers that stand for different hosts."""

import contextlib
import subprocess
import sys
import threading

import requests
import zmq

from tests.support import models
from tests.support.client import Client
from tests.support.hints import publishing
from tests.support.logs import wait_until
from tests.support.server import free_port, start_all
from tests.support.vllm_server import VllmServer


@contextlib.contextmanager
def two_hosts(model=None, **options):
    """Servers with tiers of their own, and the flags of the manual's recipe."""
    with contextlib.ExitStack() as stack:
        servers = [publishing(VllmServer(model, ["--enable-scale-out"], **options)) for _ in "ab"]
        for server in servers:
            stack.callback(server.close)
        start_all(*servers)
        yield servers


@contextlib.contextmanager
def _on_loopback(endpoint):
    """Relays events. The router reads them only over TCP, which vLLM binds to all addresses."""

    def relay():
        with source, sink, contextlib.suppress(zmq.ContextTerminated):
            zmq.proxy(source, sink)

    context = zmq.Context()
    context.linger = 0
    source, sink = context.socket(zmq.XSUB), context.socket(zmq.XPUB)
    source.connect(endpoint)
    port = sink.bind_to_random_port("tcp://127.0.0.1")
    threading.Thread(target=relay, daemon=True).start()
    try:
        yield f"tcp://127.0.0.1:{port}"
    finally:
        context.term()


@contextlib.contextmanager
def vllm_router(servers, policy):
    """Yields a `Client` of the router."""
    port, metrics_port = free_port(), free_port()
    command = [sys.executable, "-m", "vllm_router.launch_router", "--policy", policy]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(metrics_port)]
    command += ["--worker-urls", *(server.url for server in servers)]
    router = Client(f"http://127.0.0.1:{port}")
    log_path = servers[0].work / f"router-{port}.log"

    def is_ready():
        assert process.poll() is None, log_path.read_text()
        with contextlib.suppress(requests.ConnectionError):
            return router.get("/health").ok

    with contextlib.ExitStack() as stack:
        if policy == "kv_aware":
            block_size = str(servers[0].page_size)
            command += ["--kv-event-model", "tiny", "--kv-event-block-size", block_size]
            for server in servers:
                source = stack.enter_context(_on_loopback(server.events))
                command += ["--kv-event-source", f"{server.url}={source}"]
        log = stack.enter_context(log_path.open("w"))
        process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
        stack.callback(process.kill)
        wait_until(is_ready, "the router")
        yield router


def await_subscription(servers, router):
    """Returns once the router has heard each server's events so far, and so can follow them."""

    def finds(server):
        body = {"model": "tiny", "prompt": models.prompt(2 * server.page_size + 1), "max_tokens": 1}
        server.post("/v1/completions", body).raise_for_status()
        usage = router.post("/v1/completions", body).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    for server in servers:
        wait_until(lambda server=server: finds(server) and finds(server), "the router to follow")
