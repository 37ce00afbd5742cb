"""Finds the kernels' source and compiles it with NVRTC, which needs no GPU."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ucm.transfer.base import TransferError

KERNELS = ("resolve", "scatter", "gather")
# These three mirror kernels.cu.
THREADS = 512
TILE_BYTES = 4096
ENTRY_BYTES = 16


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
    """Compile for compute capability `arch` (90 for 9.0), given the module `cupy.cuda.nvrtc`."""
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
