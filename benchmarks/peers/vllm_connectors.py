"""vLLM with no connector, with ucm and with each peer: one model, and equal RAM and disk.

The model has random weights and 16 KiB of KV for each token. vLLM's own cache holds 2,048 tokens,
in blocks of 32. Each connector gets 64 MiB of RAM and 1 GiB of the same disk, and stores generated
tokens too. All copy on the CPU, so the figures say nothing about copies to a GPU.

vLLM's OffloadingConnector has a file tier without a cap below its RAM. LMCache 0.5.7.post1 runs in
multiprocess mode, since its other mode has no CPU path, with its native file adapter and direct
I/O. vllm_stand_ins.py supplies what the two lack here.
"""

from __future__ import annotations

import contextlib
import json
import socket
import uuid
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.support.measure import folders
from benchmarks.support.results import ROOT
from tests.support import models, processes
from tests.support.logs import Log, wait_until
from tests.support.server import free_port
from tests.support.vllm_server import VLLM, VllmServer
from ucm.units import GIB, MIB

UCM, PLAIN, OFFLOADING, LMCACHE = "ucm", "No connector", "OffloadingConnector", "LMCache"
BLOCK_TOKENS, POOL_TOKENS, TOKEN_BYTES = 32, 2048, 16 << 10
RAM_BYTES, DISK_BYTES = 64 * MIB, GIB
LMCACHE_PACKAGES = ROOT / ".venv-vllm" / "lmcache"
_STAND_INS = Path(__file__).with_name("vllm_stand_ins.py").read_text()
_NO_REPORTS = {"LMCACHE_TRACK_USAGE": "false", "DO_NOT_TRACK": "1"}
# LMCache evicts once a second, and drops what does not fit until then. These leave it more room.
LMCACHE_VARIANTS = {
    "LMCache (early eviction)": {"eviction-trigger-watermark": 0.4, "eviction-ratio": 0.5},
    "LMCache (RAM as a buffer)": {"l2-store-policy": "skip_l1", "eviction-policy": "noop"},
}


def rivals() -> list[str]:
    return [PLAIN, OFFLOADING, *([LMCACHE] if LMCACHE_PACKAGES.is_dir() else [])]


def model() -> models.Model:
    """It has random weights and `TOKEN_BYTES` of KV for each token."""
    return models.llama(hidden_size=256, intermediate_size=512, num_key_value_heads=8, head_dim=64)


@contextlib.contextmanager
def serving(name: str) -> Iterator[VllmServer]:
    with folders() as (ram, disk), _SETUPS[name](ram, disk) as options:
        flags = ["--num-gpu-blocks-override", POOL_TOKENS // BLOCK_TOKENS + 1]
        flags += ["--max-model-len", POOL_TOKENS, "--kv-cache-memory-bytes", 64 * MIB]
        flags += options.pop("flags", [])
        with VllmServer(model(), flags, page_size=BLOCK_TOKENS, **options) as server:
            if name == UCM:
                server.log.wait("CacheIdentity", kind="active")
            server.generate(models.prompt(8), 2)
            yield server


def flush(server: VllmServer, query: str = "") -> None:
    """Empties vLLM's own cache. A peer may give its blocks back only while vLLM takes steps."""

    def is_flushed() -> bool:
        server.generate(models.prompt(2), 1)
        return server.post(f"/reset_prefix_cache{query}").json()["success"]

    wait_until(is_flushed, "vLLM to drop its blocks")


@contextlib.contextmanager
def _ucm(ram: Path, disk: Path) -> Iterator[dict]:
    env = {"UCM_HOST_PATH": ram, "UCM_HOST_SIZE": RAM_BYTES, "UCM_STAGE_TIMEOUT_MS": None}
    yield {"env": env | {"UCM_DISK_PATH": disk, "UCM_DISK_SIZE": DISK_BYTES}}


@contextlib.contextmanager
def _plain(_ram: Path, _disk: Path) -> Iterator[dict]:
    yield {"switch": "off"}


def _peer(connector: str, settings: dict, env: dict, **fields: str) -> dict:
    config = {"kv_connector": connector, "kv_role": "kv_both", **fields}
    config |= {"kv_connector_extra_config": settings, "kv_load_failure_policy": "recompute"}
    flags = ["--kv-transfer-config", json.dumps(config)]
    return {"switch": "off", "flags": flags, "env": env, "plugins": [_STAND_INS]}


@contextlib.contextmanager
def offloading(_ram: Path, disk: Path, ram_bytes: int = RAM_BYTES) -> Iterator[dict]:
    """Its disk tier has no cap, but the workloads stay far below `DISK_BYTES`."""
    engine_id = f"bench-{uuid.uuid4().hex}"
    settings = {
        "spec_name": "TieringOffloadingSpec",
        "cpu_bytes_to_use": ram_bytes,
        "offload_prompt_only": False,
        "secondary_tiers": [{"type": "fs", "root_dir": str(disk)}],
    }
    try:
        yield _peer("OffloadingConnector", settings, {"PEER": "offloading"}, engine_id=engine_id)
    finally:
        for left_by_a_kill in Path("/dev/shm").glob(f"vllm_offload_{engine_id}*"):
            left_by_a_kill.unlink()


@contextlib.contextmanager
def _lmcache(_ram: Path, disk: Path, **variant: object) -> Iterator[dict]:
    """Its multiprocess mode, in which a server of its own holds the cache."""
    port, log = free_port(), disk / "lmcache.log"
    env = _NO_REPORTS | {"PYTHONPATH": str(LMCACHE_PACKAGES), "LMCACHE_LOG_LEVEL": "WARNING"}
    files = {"type": "fs_native", "base_path": str(disk / "chunks"), "use_odirect": True}
    options = {
        "host": "127.0.0.1",
        "port": port,
        "chunk-size": BLOCK_TOKENS,
        "l1-size-gb": RAM_BYTES / GIB,
        "eviction-policy": "LRU",
        "supported-transfer-mode": "auto",
        "l2-adapter": json.dumps(files | {"max_capacity_gb": DISK_BYTES / GIB}),
    } | variant
    argv = ["-m", "lmcache.v1.multiprocess.server", "--no-l1-use-lazy", "--disable-observability"]
    argv += [f"--{name}={value}" for name, value in options.items()]
    process = processes.start_fresh(argv, processes.base_environment(None) | env, log, VLLM)

    def listens() -> bool:
        assert process.poll() is None, f"LMCache's server stopped:\n{Log(log).tail()}"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_until(listens, "LMCache's server", 180)
        settings = {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": port}
        settings["lmcache.mp.save_decode_cache"] = True
        yield _peer("LMCacheMPConnector", settings, env | {"PEER": "lmcache"})
    finally:
        process.kill()
        process.wait()


_SETUPS = {UCM: _ucm, PLAIN: _plain, OFFLOADING: offloading, LMCACHE: _lmcache}
_SETUPS |= {name: partial(_lmcache, **options) for name, options in LMCACHE_VARIANTS.items()}
