"""What NVRTC makes of the kernels. Needs CuPy and its NVRTC, and no GPU."""

import functools
import inspect
import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support import fake_gpu
from ucm.transfer import TransferError
from ucm.transfer.cuda import gpu
from ucm.transfer.layout import BUFFER_ROW_BYTES

cuda = pytest.importorskip("cupy.cuda")

ARCHS = (80, 90, 100)
LOADS_IN_FLIGHT = 8


@functools.cache
def compiled(arch):
    return gpu.compile_kernels(cuda.nvrtc, arch)


def run_tool(name, option, arch, folder):
    """NVIDIA's binary utilities, which come with the Triton that torch installs."""
    triton = find_spec("triton")
    tool = triton and Path(triton.origin).parent / "backends/nvidia/bin" / name
    if not tool or not tool.exists():
        pytest.skip(f"needs Triton's {name}")
    (folder / "kernels.cubin").write_bytes(compiled(arch).image)
    return subprocess.check_output([tool, option, folder / "kernels.cubin"], text=True)


def sections(text, heading):
    pieces = re.split(heading, text)
    return dict(zip(pieces[1::2], pieces[2::2], strict=True))


@pytest.mark.parametrize("arch", ARCHS)
def test_the_kernels_compile_and_take_only_64_bit_words(arch):
    assert compiled(arch).image.startswith(b"\x7fELF")
    entries = sections(compiled(arch).ptx.decode(), r"\.entry (\w+)")
    assert set(entries) == set(gpu.KERNELS)
    for body in entries.values():
        assert set(re.findall(r"\.param \.(\w+)", body)) <= {"u64", "b64"}
        assert re.search(rf"\.maxntid {gpu.THREADS}\b", body)
        assert ".local" not in body


@pytest.mark.parametrize("arch", ARCHS)
def test_eight_loads_of_16_bytes_are_issued_before_the_first_store(arch, tmp_path):
    code = sections(run_tool("nvdisasm", "-c", arch, tmp_path), r"\n\.text\.(\w+):")
    for name in ("scatter", "gather"):
        accesses = re.findall(r"\b(LDG|STG)\.E\.EF\.128", code[name])
        assert accesses == ["LDG"] * LOADS_IN_FLIGHT + ["STG"] * LOADS_IN_FLIGHT
        assert not re.search(r"\b(LDL|STL)\b", code[name])


@pytest.mark.parametrize("arch", ARCHS)
def test_nothing_spills_and_a_block_fits_an_sm(arch, tmp_path):
    usage = sections(run_tool("cuobjdump", "-res-usage", arch, tmp_path), r"Function (\w+):")
    assert set(usage) == set(gpu.KERNELS)
    for line in usage.values():
        assert "STACK:0 " in line and "LOCAL:0 " in line
        assert int(re.search(r"REG:(\d+)", line)[1]) * gpu.THREADS <= 65536


def test_a_gpu_newer_than_the_compiler_gets_ptx():
    image = compiled(990).image
    assert f".target sm_{max(cuda.nvrtc.getSupportedArchs())}".encode() in image
    assert image.endswith(b"\0")


def test_a_gpu_older_than_the_compiler_is_named():
    with pytest.raises(TransferError, match="sm_20"):
        compiled(20)


def compile_with(extra, folder, monkeypatch):
    for name in ("kernels.cu", "buffer.h"):
        text = (gpu.source_folder() / name).read_text()
        (folder / name).write_text(text + extra if name == "kernels.cu" else text)
    monkeypatch.setattr(gpu, "source_folder", lambda: folder)
    return gpu.compile_kernels(cuda.nvrtc, 90)


def test_python_and_the_kernels_agree_on_sizes(tmp_path, monkeypatch):
    checks = f"""using namespace ucm::transfer;
        static_assert(sizeof(Entry) == {gpu.ENTRY_BYTES} && kTileBytes == {gpu.TILE_BYTES});
        static_assert(sizeof(Buffer) == {BUFFER_ROW_BYTES});"""
    assert compile_with(checks, tmp_path, monkeypatch).image


def test_a_compile_error_carries_the_log(tmp_path, monkeypatch):
    with pytest.raises(TransferError, match="no_such_type"):
        compile_with("no_such_type x;", tmp_path, monkeypatch)


def test_the_fake_runtime_has_the_signatures_of_cupy():
    calls = [name for name in vars(fake_gpu.Runtime) if re.fullmatch(r"[a-z]+[A-Z]\w+", name)]
    calls.remove("memcpyDeviceToHost")
    assert cuda.runtime.memcpyDeviceToHost == fake_gpu.Runtime.memcpyDeviceToHost
    assert len(calls) == 8
    for name in (*calls, "malloc", "free"):
        real = re.findall(r"(\w+)[,)]", getattr(cuda.runtime, name).__doc__.splitlines()[0])
        assert list(inspect.signature(getattr(fake_gpu.Runtime, name)).parameters)[1:] == real
    assert hasattr(cuda.runtime.PointerAttributes, "devicePointer")
    assert issubclass(cuda.runtime.CUDARuntimeError, RuntimeError)
