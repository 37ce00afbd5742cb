"""Real SGLang servers with a small real model, and timed requests to them.

The model is SmolLM2-135M-Instruct in float32, on one compute thread and with INFO logs. Expiry,
tenant shares, traces and KV events are on. The overlap scheduler is off, because on a CPU it would
add a forward pass before the first token.
"""

from __future__ import annotations

import contextlib
import json
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import requests
from huggingface_hub import snapshot_download

from benchmarks.support.measure import PAGE_SIZE, folders
from tests.support.client import Reply
from tests.support.logs import wait_until
from tests.support.models import DEVICE
from tests.support.server import Server, start_all
from ucm.store import StoreOptions, admin

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HOST_BYTES, DISK_BYTES = 1 << 30, 2 << 30
# A CPU without AMX or AVX-512 multiplies 16-bit floats slowly, which would hide ucm's share. So
# would the overlap scheduler: a CPU runs the next forward pass before the first token is sent.
CPU_FLAGS = ("--dtype", "float32", "--disable-overlap-schedule")


@dataclass(frozen=True)
class Timed:
    reply: Reply
    first_token_s: float
    total_s: float


@contextlib.contextmanager
def servers(pool_tokens: int, *switches: str, **settings: str) -> Iterator[list[Server]]:
    """Warm servers that differ only in `switch`: "variable" runs ucm, "absent" has no plugin."""
    model = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    flags = ["--max-total-tokens", pool_tokens, *(CPU_FLAGS if DEVICE == "cpu" else ())]
    with folders() as (ram, disk), contextlib.ExitStack() as stack:
        env = {"UCM_HOST_PATH": ram, "UCM_HOST_SIZE": HOST_BYTES}
        env |= {"UCM_DISK_PATH": disk, "UCM_DISK_SIZE": DISK_BYTES, "UCM_STAGE_TIMEOUT_MS": None}
        env |= {"UCM_TTL": "24h", "UCM_TENANT_SHARE": "25%", "UCM_TRACE_PATH": disk / "trace"}
        env |= settings
        started = []
        for switch in switches:
            events = json.dumps({"publisher": "zmq", "endpoint": f"ipc://{ram}/{switch}"})
            own_flags = [*flags, "--kv-events-config", events]
            started.append(Server(model, own_flags, env=env, page_size=PAGE_SIZE, switch=switch))
            stack.callback(started[-1].close)
        start_all(*started)
        for server in started:
            if server.switch != "absent":
                server.log.wait("CacheIdentity", kind="active")
            generate(server, [1] * 8, 2)  # less than a page, so that nothing is stored
        yield started
        for server in started:
            _check_log(server)


def _check_log(server: Server) -> None:
    events = server.log.events()
    assert bool(events) == (server.switch != "absent"), "ucm runs in the wrong server"
    faults = [event.message for event in events if event.level != "I"]
    assert not faults, f"ucm did not run cleanly: {faults}"


def store_options(server: Server) -> StoreOptions:
    ram, disk = Path(server.env["UCM_HOST_PATH"]), Path(server.env["UCM_DISK_PATH"])
    return StoreOptions(ram, HOST_BYTES, (disk,), DISK_BYTES)


def wait_on_ssd(server: Server, pages: int) -> None:
    options = store_options(server)
    wait_until(lambda: admin.status(options).disk.pages == pages, f"{pages} pages on the SSD")


def generate(server: Server, ids: list[int], new_tokens: int) -> Timed:
    """One streamed, greedy request, timed as its client sees it."""
    rid = uuid.uuid4().hex
    sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
    body = {"input_ids": ids, "rid": rid, "sampling_params": sampling, "stream": True}
    with requests.Session() as session:
        session.trust_env = False  # No proxy.
        started_s = time.perf_counter()
        response = session.post(f"{server.url}/generate", json=body, stream=True, timeout=300)
        response.raise_for_status()
        chunks = [
            (time.perf_counter() - started_s, line)
            for line in response.iter_lines(chunk_size=None)
            if line.startswith(b"data: {")
        ]
    answer = json.loads(chunks[-1][1].removeprefix(b"data: "))
    assert len(answer.get("output_ids", ())) == new_tokens, answer
    reply = Reply(rid, answer["output_ids"], [], answer["meta_info"])
    return Timed(reply, first_token_s=chunks[0][0], total_s=chunks[-1][0])
