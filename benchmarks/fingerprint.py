"""How long it takes to fingerprint a checkpoint, on a first start and on later ones.

The files are in the page cache, where the model loader puts them anyway. Later starts read no
weights, so their cost depends on the number of files.
"""

from __future__ import annotations

import os
import time
from pathlib import Path

from benchmarks.support.measure import folders, interleave, rates, timed
from benchmarks.support.results import Row, row
from ucm.identity.fingerprint import Fingerprint
from ucm.store.folders import Folder

MIB = 1 << 20
RUNS = 7


def run(long: bool) -> list[Row]:
    return [_first_start(4, (512 if long else 64) * MIB), _second_start(200)]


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


def _first_start(shards: int, shard_bytes: int) -> Row:
    """From the page cache, where the model loader puts the bytes anyway."""
    buffer = bytearray(16 * MIB)

    def read() -> None:
        for path in files.values():
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass

    with folders() as (_, disk):
        files = _write(disk, shards, shard_bytes)
        taken = interleave(
            {"ours": lambda: _time_s(files, None), "read": lambda: timed(read)}, RUNS
        )
    ours, reference = (rates(shards * shard_bytes, each) for each in taken.values())
    return row("First fingerprint, 1 thread", "GB/s", ours, "reading the files", reference)


def _second_start(shards: int) -> Row:
    """A second start reads no weights, so its cost goes by the number of files."""
    with folders() as (_, disk), Folder.root(disk) as memo:
        files = _write(disk, shards, MIB)
        taken = interleave({"ours": lambda: 1000 * _time_s(files, memo)}, RUNS)
    return row(f"Remembered fingerprint of {shards} files", "ms", taken["ours"])
