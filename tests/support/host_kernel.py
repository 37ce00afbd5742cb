"""The real CUDA copier, over the real kernel source built for the CPU."""

import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

from ucm.transfer.cuda.gpu import source_folder


@functools.cache
def host_kernels():
    """The `launch` function of host_kernel.cpp."""
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "kernels.so"
        flags = [
            "-std=c++20",
            "-O2",
            "-shared",
            "-fPIC",
            "-Wall",
            "-Werror",
            "-Wno-unknown-pragmas",
        ]
        source = Path(__file__).with_suffix(".cpp")
        compiler = os.environ.get("CXX", "c++")
        subprocess.run(
            [compiler, *flags, f"-I{source_folder()}", source, "-o", library], check=True
        )
        launch = ctypes.CDLL(str(library)).launch
    array = [ctypes.c_void_p, ctypes.c_size_t]
    launch.argtypes = [
        ctypes.c_char_p,
        ctypes.c_uint,
        ctypes.c_uint,
        *array,
        *array,
        ctypes.c_void_p,
    ]
    launch.restype = ctypes.c_bool
    return launch


def open_host_kernel_copier(layouts, host, num_layers):
    """A Copier named "cuda" for CPU tensors. Its work runs late: call `finish` before looking."""
    from tests.support.fake_gpu import FakeGpu

    return FakeGpu().open(layouts, host, num_layers, copy_path="cuda")
