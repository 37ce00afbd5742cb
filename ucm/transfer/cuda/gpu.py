"""One GPU as CuPy and torch see it. Every call into CuPy is in this file."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ucm.transfer.base import TransferError, bytes_at
from ucm.transfer.device import Device, is_nvidia

KERNELS = ("resolve", "scatter", "gather")
# These three mirror kernels.cu.
THREADS = 512
TILE_BYTES = 4096
ENTRY_BYTES = 16
# cudaHostRegisterPortable | cudaHostRegisterMapped; cudaHostAlloc's flags have the same values.
_PORTABLE_MAPPED = 1 | 2

# Streams live as long as the process, and are used again after a re-attach: torch's allocator
# keeps blocks that belong to them, and may synchronise with them at any later time.
_streams: dict[tuple[Any, torch.device, str], tuple[Any, Any]] = {}
# So do the compiled kernels, which a second copier would otherwise compile again.
_modules: dict[tuple[Any, torch.device], Any] = {}
# The address of the memory that is set aside on each device, with the runtime that frees it.
_set_aside: dict[torch.device, tuple[Any, int]] = {}


class Gpu(Device):
    """`cuda` is the module `cupy.cuda`."""

    def __init__(
        self,
        device: torch.device,
        forward_stream: Any,
        cuda: Any,
        api: Any = None,
        driver: Any = None,
    ) -> None:
        super().__init__(device, forward_stream, api, driver)
        self.cuda = cuda
        self.select()
        major, minor = self.api.get_device_capability(self.device)
        if (cuda, device) not in _modules:
            module = cuda.Module()
            module.load(compile_kernels(cuda.nvrtc, major * 10 + minor).image)
            _modules[cuda, device] = module
        self._kernels = {name: _modules[cuda, device].get_function(name) for name in KERNELS}

    def select(self) -> None:
        """Make this the calling thread's device. torch and CuPy each have their own runtime."""
        self.api.set_device(self.device)
        self.cuda.runtime.setDevice(self.device.index or 0)

    def stream(self, role: str) -> Any:
        """A stream of our own, wrapped for torch. One from torch's pool could be the engine's."""
        return self._stream_pair(role)[1]

    def _stream_pair(self, role: str) -> tuple[Any, Any]:
        key = (self.cuda, self.device, role)
        if key not in _streams:
            # The engine waits for a load and its verdict, so they should get the next free SM.
            priority = -1 if role in ("load", "verdict") else 0
            try:
                stream = self.cuda.Stream(non_blocking=True, priority=priority)
            except TypeError:  # older CuPy has no priorities
                stream = self.cuda.Stream(non_blocking=True)
            _streams[key] = (stream, self.api.ExternalStream(stream.ptr, self.device))
        return _streams[key]

    def launch(self, kernel: str, blocks: int, arguments: Sequence[int], role: str) -> None:
        words = tuple(map(np.int64, arguments))
        self._kernels[kernel]((blocks,), (THREADS,), words, 0, self._stream_pair(role)[0])

    def device_address(self, host_address: int) -> int:
        """Where kernels see pinned memory, which need not be where the CPU sees it."""
        address = int(self.cuda.runtime.pointerGetAttributes(host_address).devicePointer)
        if not address:
            raise RuntimeError("this GPU cannot map pinned host memory")
        return address

    def free_bytes(self) -> int:
        return int(self.cuda.runtime.memGetInfo()[0])

    def register(self, address: int, size_bytes: int) -> None:
        self.cuda.runtime.hostRegister(address, size_bytes, _PORTABLE_MAPPED)

    def unregister(self, address: int) -> None:
        self.cuda.runtime.hostUnregister(address)

    def allocate_pinned(self, size_bytes: int) -> int:
        return int(self.cuda.runtime.hostAlloc(size_bytes, _PORTABLE_MAPPED))

    def free_pinned(self, address: int) -> None:
        self.cuda.runtime.freeHost(address)


class Pinned:
    """Private pinned memory. `array` must not be used after `free`."""

    def __init__(self, gpu: Gpu, size_bytes: int) -> None:
        self._gpu = gpu
        self._address = gpu.allocate_pinned(size_bytes)
        try:
            self.device_address = gpu.device_address(self._address)
        except BaseException:
            self.free()
            raise
        self.array = bytes_at(self._address, size_bytes)

    def free(self) -> None:
        address, self._address = self._address, 0
        if address:
            self._gpu.free_pinned(address)


@dataclass(frozen=True)
class Compiled:
    """`image` is what the driver loads: machine code, or PTX for a GPU newer than NVRTC."""

    image: bytes
    ptx: bytes


def source_folder() -> Path:
    """A checkout's own sources come first, since an installed copy beside them may be stale."""
    here = Path(__file__).resolve().parent
    for folder in (here.parents[2] / "csrc" / "transfer", here / "src"):
        if (folder / "kernels.cu").is_file():
            return folder
    raise TransferError(f"The kernel sources are missing from {here / 'src'}: reinstall ucm-linker")


def compile_kernels(nvrtc: Any, arch: int) -> Compiled:
    """Compile for compute capability `arch` (90 for 9.0), given the module `cupy.cuda.nvrtc`.

    torch installs NVRTC, so this needs neither a CUDA toolkit nor a GPU.
    """
    known = [candidate for candidate in nvrtc.getSupportedArchs() if candidate <= arch]
    if not known:
        raise TransferError(f"This CUDA version no longer compiles for sm_{arch}: use an older one")
    native = arch in known
    target = f"sm_{arch}" if native else f"compute_{max(known)}"
    folder = source_folder()
    source, header = ((folder / name).read_text("utf-8") for name in ("kernels.cu", "buffer.h"))
    program = nvrtc.createProgram(source, "kernels.cu", [header.encode()], [b"buffer.h"])
    try:
        nvrtc.compileProgram(program, (f"-arch={target}", "-std=c++17"))
        ptx = nvrtc.getPTX(program)
        # CuPy drops the last byte of either, taking it for a string's terminator.
        return Compiled((nvrtc.getCUBIN(program) if native else ptx) + b"\0", ptx)
    except nvrtc.NVRTCError as error:
        log = nvrtc.getProgramLog(program)
        raise TransferError(f"The kernels do not compile for {target}: {error}: {log}") from error
    finally:
        nvrtc.destroyProgram(program)


def import_cupy(device: torch.device) -> Any:
    """The module `cupy.cuda`, or a TransferError with the command that installs it."""
    if not is_nvidia(device):
        raise TransferError(f"the pools are on {device}, not on an NVIDIA GPU")
    try:
        import cupy.cuda
    except ImportError as error:
        major = (torch.version.cuda or "13").partition(".")[0]
        extra = "cuda12" if major == "12" else "cuda"
        cause = "is not installed" if error.name in ("cupy", "cupy.cuda") else "does not import"
        raise TransferError(
            f'CuPy {cause}: run `pip install cupy-cuda{major}x`, or `pip install ".[{extra}]"` in '
            "the ucm checkout",
            "no_cupy",
        ) from error
    return cupy.cuda


def set_memory_aside(device: torch.device, size_bytes: int) -> bool:
    """Hold device memory until a copier opens there. False if no tier would be registered with it.

    An engine gives its pool whatever is free once the weights have loaded, and the tier is
    registered only after that. The memory comes from CUDA itself: what goes back to torch's
    allocator might stay there, out of the driver's reach.
    """
    try:
        runtime = import_cupy(device).runtime
    except TransferError:
        return False
    free_memory_set_aside(device)
    runtime.setDevice(device.index or 0)
    _set_aside[device] = (runtime, runtime.malloc(size_bytes))
    return True


def free_memory_set_aside(device: torch.device) -> None:
    if device in _set_aside:
        runtime, address = _set_aside.pop(device)
        runtime.free(address)
