"""Real servers whose model takes no time, and a client that keeps them busy."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.peers import vllm_connectors
from benchmarks.support.measure import PAGE_SIZE, folders
from tests.support import models
from tests.support.logs import wait_until
from tests.support.server import PATIENT, Server
from tests.support.vllm_server import VllmServer
from ucm.store import StoreOptions, admin
from ucm.units import GIB, KIB

UCM, PATIENT_UCM, PLAIN, PEER = "ucm", "ucm with a timeout", "No plugin", "the engine's own"
TOKEN_BYTES, POOL_TOKENS, CHUNK_TOKENS, LONGEST_TOKENS, MOST_RUNNING = (
    KIB,
    160 << 10,
    8192,
    40960,
    64,
)
RAM_BYTES, DISK_BYTES = GIB, 4 * GIB
_HERE = Path(__file__).parent
_PLUGINS = [(_HERE / "no_forward.py").read_text()]


class Load(NamedTuple):
    prompts: Sequence[list[int]]
    new_tokens: int
    clients: int


class Pace(NamedTuple):
    cpu_ms: float  # of the first scheduler's main thread, for each request
    per_s: float
    hit_share: float  # of the prompts' tokens


def new_prompts(count: int, tokens: int) -> list[list[int]]:
    return np.random.default_rng().integers(3, models.VOCAB_SIZE - 16, (count, tokens)).tolist()


class Hollow:
    """A subclass knows one engine. `cache` is UCM, PATIENT_UCM, PLAIN or PEER."""

    peer_name: str
    route: str

    def __init__(self, cache: str, tp: int, stack: contextlib.ExitStack) -> None:
        self._ram, self._disk = stack.enter_context(folders())
        self._is_ucm = cache in (UCM, PATIENT_UCM)
        options: dict[str, Any] = {"switch": "absent", "flags": [], "plugins": []}
        if cache == PEER:
            options = self._peer(stack)
        elif self._is_ucm:
            env = {"UCM_HOST_PATH": self._ram, "UCM_HOST_SIZE": RAM_BYTES}
            env |= {"UCM_DISK_PATH": self._disk, "UCM_DISK_SIZE": DISK_BYTES}
            env |= dict.fromkeys(PATIENT) if cache == UCM else PATIENT
            options |= {"switch": "variable", "env": env}
        options["plugins"] += _PLUGINS
        shape = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
        model = models.llama(max_position_embeddings=LONGEST_TOKENS, **shape)
        self.server = self._server(model, tp=tp, page_size=PAGE_SIZE, **options)
        stack.callback(self.server.close)

    def serve(self, load: Load) -> Pace:
        bodies = [json.dumps(self._body(ids, load.new_tokens)).encode() for ids in load.prompts]
        unsent = iter(bodies)

        def client(_: int) -> int:
            cached_tokens, headers = 0, {"Content-Type": "application/json"}
            connection = http.client.HTTPConnection("127.0.0.1", self.server.port, timeout=120)
            with contextlib.closing(connection):
                for body in unsent:
                    connection.request("POST", self.route, body, headers)
                    answer = json.load(connection.getresponse())
                    usage = answer.get("usage") or answer["meta_info"]
                    assert usage["completion_tokens"] == load.new_tokens, answer
                    cached_tokens += (usage.get("prompt_tokens_details") or usage).get(
                        "cached_tokens", 0
                    )
            return cached_tokens

        times = Path(f"/proc/{self.server.schedulers()[0].pid}/schedstat")
        before_ns, started_s = int(times.read_text().split()[0]), time.perf_counter()
        with ThreadPoolExecutor(load.clients) as clients:
            cached_tokens = sum(clients.map(client, range(load.clients)))
        elapsed_s = time.perf_counter() - started_s
        self._settle()
        cpu_ms = (int(times.read_text().split()[0]) - before_ns) / 1e6
        hit_share = cached_tokens / sum(map(len, load.prompts))
        return Pace(cpu_ms / len(bodies), len(bodies) / elapsed_s, hit_share)

    def keep_only_the_ssd(self) -> None:
        """Empties the device, the cache's RAM, and the kernel's copy of the files."""
        self._flush()
        if self._is_ucm:
            options = StoreOptions(self._ram, RAM_BYTES, (self._disk,), DISK_BYTES)
            admin.clear(options, ["host"])
        os.sync()
        for path in filter(Path.is_file, self._disk.rglob("*")):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def _settle(self) -> None:
        """Waits for the work that requests leave behind, which would slow the other server."""
        processes = self.server.processes()

        def cpu_s() -> float:
            return sum(sum(process.cpu_times()[:2]) for process in processes)

        def is_idle() -> bool:
            before_s = cpu_s()
            time.sleep(0.1)
            return cpu_s() - before_s < 0.015

        wait_until(is_idle, "the server to rest")

    def _peer(self, stack: contextlib.ExitStack) -> dict[str, Any]:
        raise NotImplementedError

    def _server(self, model: models.Model, flags: list[Any], **options: Any) -> Server:
        raise NotImplementedError

    def _body(self, ids: list[int], new_tokens: int) -> dict[str, Any]:
        raise NotImplementedError

    def _flush(self) -> None:
        raise NotImplementedError


class HollowSglang(Hollow):
    peer_name, route = "HiCache", "/generate"

    def _peer(self, stack):
        flags = ["--enable-hierarchical-cache", "--hicache-storage-backend", "fast_file"]
        flags += ["--hicache-ratio", RAM_BYTES / TOKEN_BYTES / POOL_TOKENS]
        flags += ["--hicache-io-backend", "direct", "--hicache-mem-layout", "page_first_direct"]
        flags += ["--hicache-storage-prefetch-policy", "wait_complete"]
        env = {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": self._disk}
        plugins = [(_HERE.parent / "peers" / "hicache_stand_ins.py").read_text()]
        return {"switch": "absent", "flags": flags, "env": env, "plugins": plugins}

    def _server(self, model, flags, **options):
        flags += ["--max-total-tokens", POOL_TOKENS, "--chunked-prefill-size", CHUNK_TOKENS]
        return Server(model, [*flags, "--max-running-requests", MOST_RUNNING], **options)

    def _body(self, ids, new_tokens):
        sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        return {"input_ids": ids, "sampling_params": sampling}

    def _flush(self):
        self.server.flush()


class _PlainVllmServer(VllmServer):
    """The tests' own plugin would add to each step. Only its care for loopback is kept."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.plugins[0] += "\nregister = keep_to_loopback"


class HollowVllm(Hollow):
    peer_name, route = vllm_connectors.OFFLOADING, "/v1/completions"

    def _peer(self, stack):
        return stack.enter_context(vllm_connectors.offloading(self._ram, self._disk, RAM_BYTES))

    def _server(self, model, flags, **options):
        flags += ["--num-gpu-blocks-override", POOL_TOKENS // PAGE_SIZE]
        flags += ["--max-model-len", LONGEST_TOKENS, "--max-num-batched-tokens", CHUNK_TOKENS]
        return _PlainVllmServer(model, [*flags, "--max-num-seqs", MOST_RUNNING], **options)

    def _body(self, ids, new_tokens):
        return {"prompt": ids, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True}

    def _flush(self):
        vllm_connectors.flush(self.server, "?reset_external=true")
        self.serve(Load(new_prompts(1, 2), 2, 1))  # The peer reads no file until its next step.


@contextlib.contextmanager
def pair(engine: type[Hollow], tp: int, *caches: str) -> Iterator[list[Hollow]]:
    with contextlib.ExitStack() as stack:
        both = [engine(cache, tp, stack) for cache in caches]
        for each in both:
            each.server.launch()
        for each, cache in zip(both, caches, strict=True):
            each.server.wait_ready()
            if cache in (UCM, PATIENT_UCM):
                each.server.log.wait("CacheIdentity", kind="active")
        yield both
        for each, cache in zip(both, caches, strict=True):
            events = each.server.log.events()
            assert bool(events) == (cache in (UCM, PATIENT_UCM)), "ucm runs in the wrong server"
            for event in events:
                assert event.level in "IW", event.message
                if event.level == "W":
                    print(f"ucm has warned: {event.message}")
