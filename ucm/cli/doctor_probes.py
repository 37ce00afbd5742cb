"""The doctor's checks that can crash or hang. Each runs in a process of its own."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import mmap
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

from ucm.units import MIB

BLOCK_BYTES = MIB
_WRITE_LIMIT_S = 2.0


class ProbeError(Exception):
    """Why a probe gave no answer."""


def run(probe: Callable[..., object], *arguments: object, timeout_s: float) -> Any:
    """Calls a function of this module in a new process. Arguments and result travel as JSON."""
    with tempfile.TemporaryFile() as answer, tempfile.TemporaryFile() as noise:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, probe.__name__, json.dumps(arguments)],
            stdin=subprocess.DEVNULL,
            stdout=answer,
            stderr=noise,
        )
        try:
            status = process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            raise ProbeError(f"no answer in {timeout_s:g} s") from None
        finally:
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # a stalled disk outlasts SIGKILL
                process.wait(1)
        if status == 0:
            answer.seek(0)
            return json.load(answer)
        noise.seek(0)
        lines = noise.read().decode(errors="replace").strip().splitlines()
    if status < 0 or not lines:
        raise ProbeError(f"the check crashed (exit status {status})")
    raise ProbeError(lines[-1].rstrip("."))


def sglang_features() -> dict[str, Any]:
    from ucm.integration.sglang import compat, hooks

    return asdict(compat.report(hooks.missing()))


def vllm_features() -> dict[str, Any]:
    from ucm.integration.versions import VLLM
    from ucm.integration.vllm import probe

    return asdict(VLLM.report(probe.missing()))


def copy_path(wanted: str, blocks: int | None, host_size: int = 0) -> dict[str, Any]:
    from ucm.transfer import device_cost_bytes
    from ucm.transfer.selfcheck import selfcheck

    found = selfcheck(wanted, blocks)
    cost_bytes = 0 if found.device == "cpu" else device_cost_bytes(host_size)
    return asdict(found) | {"device_memory_bytes": cost_bytes}


def disk_speed(folder: str, most_bytes: int, threads: int) -> dict[str, Any]:
    """Writes random blocks to a nameless file in `folder`, then reads them past the page cache."""
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        descriptor = file.fileno()
        blocks = [mmap.mmap(-1, BLOCK_BYTES) for _ in range(threads)]
        for block in blocks:
            block.write(os.urandom(BLOCK_BYTES))
        os.posix_fallocate(descriptor, 0, most_bytes)
        direct = _go_direct(descriptor, blocks[0])
        offsets = range(0, most_bytes - BLOCK_BYTES + 1, BLOCK_BYTES)

        def write(thread: int) -> list[int]:
            written = []
            for offset in offsets[thread::threads]:
                os.pwrite(descriptor, blocks[thread], offset)
                written.append(offset)
                if time.perf_counter() - start_s > _WRITE_LIMIT_S:
                    break
            return written

        def read(thread: int) -> int:
            return sum(os.preadv(descriptor, [blocks[thread]], at) for at in written[thread])

        with ThreadPoolExecutor(threads) as pool:
            start_s = time.perf_counter()
            written = list(pool.map(write, range(threads)))
            os.fsync(descriptor)
            write_s = time.perf_counter() - start_s
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            start_s = time.perf_counter()
            size_bytes = sum(pool.map(read, range(threads)))
            read_s = time.perf_counter() - start_s
    return {
        "direct": direct,
        "sample_bytes": size_bytes,
        "read_bytes_per_s": size_bytes / read_s,
        "write_bytes_per_s": size_bytes / write_s,
    }


def _go_direct(descriptor: int, block: mmap.mmap) -> bool:
    """Some file systems refuse the flag, and some only the first write."""
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
        os.pwrite(descriptor, block, 0)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
        return False
    return True


def _answer(name: str, arguments: str) -> None:
    with os.fdopen(os.dup(1), "w") as answer:
        os.dup2(2, 1)  # what libraries print is not the answer
        try:
            json.dump(globals()[name](*json.loads(arguments)), answer)
        except Exception as error:
            sys.exit(" ".join((str(error) or type(error).__name__).split()))


if __name__ == "__main__":
    _answer(*sys.argv[1:])
