"""What fingerprinting the checkpoint adds to a first and to a second start.

The difference between two whole start-ups is far below their noise, so the time that the scheduler
thread spends in ucm's identity code is measured directly, and set against the whole.
"""

import json
import os
import re
import sys
import tempfile
import time
from pathlib import Path

from ucm.integration.sglang.identity.fingerprint import Fingerprint
from ucm.store.folders import Folder

MIB = 1 << 20
SECOND_START_TARGET_PERCENT = 2.0

STOPWATCH = """
    import time

    def timed(owner, name):
        original = getattr(owner, name)

        def wrapper(*args, **kwargs):
            start_s = time.perf_counter()
            result = original(*args, **kwargs)
            print(f"IDENTITY_S {time.perf_counter() - start_s}", flush=True)
            return result

        setattr(owner, name, wrapper)

    def register():
        from ucm.integration.sglang.identity import Identity, hooks, sources

        timed(hooks, "launch_memo_folder")
        timed(sources.Sources, "record")
        timed(Identity, "__init__")
"""


def run(quick: bool) -> list[dict]:
    """`quick` uses smaller files and starts no server."""
    rows = _files(shards=4, shard_bytes=(64 if quick else 512) * MIB) + _many_shards()
    return rows if quick else rows + _server()


def _row(measure: str, samples: list[float], unit: str, **more: object) -> dict:
    return {"measure": measure, "unit": unit, "ours": [round(s, 3) for s in samples], **more}


def _write(folder: Path, shards: int, shard_bytes: int) -> dict[str, Path]:
    block = os.urandom(min(shard_bytes, 16 * MIB))
    files = {str(number): folder / f"{number}.safetensors" for number in range(shards)}
    for path in files.values():
        with path.open("wb") as file:
            for _ in range(shard_bytes // len(block)):
                file.write(block)
    time.sleep(0.05)  # Files written this very tick would be waited for.
    return files


def _time_s(files: dict[str, Path], memo: Folder | None) -> float:
    start_s = time.perf_counter()
    fingerprint = Fingerprint(files, memo)
    fingerprint.wait(600)
    fingerprint.confirm()
    fingerprint.result()
    return time.perf_counter() - start_s


def _files(shards: int, shard_bytes: int) -> list[dict]:
    """From the page cache, where the model loader puts the bytes anyway."""
    with tempfile.TemporaryDirectory(prefix="ucm-bench-") as name:
        files = _write(Path(name), shards, shard_bytes)
        rates = [shards * shard_bytes / _time_s(files, None) / 1e9 for _ in range(3)]
    return [_row("fingerprint, first start, one thread", rates, "GB/s")]


def _many_shards(shards: int = 200) -> list[dict]:
    """A second start reads no weights, so its cost goes by the number of files."""
    with tempfile.TemporaryDirectory(prefix="ucm-bench-") as name, Folder.root(Path(name)) as memo:
        files = _write(Path(name), shards, 4096)
        _time_s(files, memo)
        times_ms = [1000 * _time_s(files, memo) for _ in range(5)]
    return [_row(f"fingerprint, second start, {shards} shards", times_ms, "ms")]


def _server() -> list[dict]:
    from tests.support import models
    from tests.support.server import Server

    model = models.llama(hidden_size=1024, intermediate_size=4096, num_hidden_layers=8)
    size_bytes = sum(path.stat().st_size for path in model.path.glob("*.safetensors"))
    server = Server(model, start_by="python", plugins=[STOPWATCH])
    rows = []
    try:
        for start in ("first", "second"):
            start_s = time.perf_counter()
            server.start()
            total_s = time.perf_counter() - start_s
            added_s = sum(map(float, re.findall(r"IDENTITY_S (\S+)", server.log.text)))
            assert added_s > 0 and server.log.events("CacheIdentity", kind="active")
            server.kill()
            more = {"startup_s": round(total_s, 1), "identity_ms": round(1000 * added_s, 1)}
            more["checkpoint_bytes"] = size_bytes
            if start == "second":
                more["at_most"] = SECOND_START_TARGET_PERCENT
            share = 100 * added_s / (total_s - added_s)
            rows.append(_row(f"server, {start} start, added by identity", [share], "%", **more))
    finally:
        server.close()
    return rows


if __name__ == "__main__":
    print(json.dumps(run(quick="--quick" in sys.argv), indent=2))
