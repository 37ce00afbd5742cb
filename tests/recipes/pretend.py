"""Makes torch report a host with eight GPUs of one kind, so that an engine plans for them.

Nothing is computed. Kernel packages are replaced by inert modules, and a tensor that is meant for
the GPU is made elsewhere. None of this can be undone, so it needs a process of its own.
"""

import importlib.machinery
import math
import mmap
import sys
from types import ModuleType, SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import torch._dynamo  # These three look for a GPU when imported, and must find none.
import torch._inductor.config
import transformers  # noqa: F401
import triton
from torch.overrides import TorchFunctionMode

GPUS_IN_A_HOST = 8
KERNEL_PACKAGES = (
    *("cudnn", "cutlass", "deep_ep", "deep_gemm", "flash_attn", "flash_mla", "flashinfer"),
    *("fmha_sm100", "humming", "quack", "tilelang", "tokenspeed_mla"),
)
LARGE_BYTES = 1 << 20


class Gpu(NamedTuple):
    capability: tuple[int, int]
    memory_mib: int
    multiprocessors: int


GPUS = {"H200": Gpu((9, 0), 143_771, 132), "B200": Gpu((10, 0), 183_359, 148)}


def pretend(gpu_name, more_kernel_packages=()):
    """Call it before the engine is imported."""
    sys.meta_path.insert(0, _InertPackages((*KERNEL_PACKAGES, *more_kernel_packages)))
    gpu = GPUS[gpu_name]
    properties = SimpleNamespace(
        name=f"NVIDIA {gpu_name}",
        major=gpu.capability[0],
        minor=gpu.capability[1],
        total_memory=gpu.memory_mib << 20,
        multi_processor_count=gpu.multiprocessors,
        max_threads_per_multi_processor=2048,
        shared_memory_per_block_optin=227 << 10,
        shared_memory_per_multiprocessor=228 << 10,
        L2_cache_size=50 << 20,
        warp_size=32,
        is_integrated=False,
        gcnArchName="",
        uuid="pretended",
    )
    nothing = dict.fromkeys(("empty_cache", "synchronize"))
    answer(torch.accelerator, device_count=GPUS_IN_A_HOST, current_device_index=0, **nothing)
    answer(torch.accelerator, set_device_index=None)
    answer(
        torch.cuda,
        is_available=True,
        is_bf16_supported=True,
        is_current_stream_capturing=False,
        device_count=GPUS_IN_A_HOST,
        current_device=0,
        set_device=None,
        current_stream=_Idle(),
        get_device_name=properties.name,
        get_device_capability=gpu.capability,
        get_device_properties=properties,
        mem_get_info=(properties.total_memory // 2, properties.total_memory),
        **nothing,
    )
    torch.cuda.Stream = torch.cuda.Event = _Idle
    answer(triton.runtime.jit.JITFunction, run=None)


def answer(owner, **answers):
    """Replaces each named function of `owner` by one that only returns the given value."""
    for name, value in answers.items():
        setattr(owner, name, lambda *_, _value=value, **__: _value)


class _Idle:
    """A stream or an event."""

    def __init__(self, *_, **__):
        pass

    def __getattr__(self, name):
        return mock.MagicMock(name=name)


class _InertModule(ModuleType):
    __version__ = "99.0.0"
    __file__ = "inert.py"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return vars(self).setdefault(name, mock.MagicMock(name=f"{self.__name__}.{name}"))


class _InertPackages:
    """An import finder and loader for these packages and all their modules."""

    def __init__(self, packages):
        self._prefixes = tuple(f"{package}." for package in packages)

    def find_spec(self, name, path=None, target=None):
        if not f"{name}.".startswith(self._prefixes):
            return None
        return importlib.machinery.ModuleSpec(name, self, origin="inert.py", is_package=True)

    def create_module(self, spec):
        return _InertModule(spec.name)

    def exec_module(self, module):
        pass


class TensorsOn(TorchFunctionMode):
    """Within it, tensors that are meant for a GPU are made on `device`, "cpu" or "meta".

    A large tensor of zeros on the CPU takes no memory until it is written.
    """

    def __init__(self, device):
        super().__init__()
        self._device = device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
        if function is torch.Tensor.pin_memory:
            return args[0]
        if function is torch.Tensor.to:
            args = [self._device if _is_gpu(arg) else arg for arg in args]
        if _is_gpu(kwargs.get("device")):
            kwargs["device"] = self._device
        if function in (torch.zeros, torch.empty):
            plan = function(*args, **kwargs | {"device": "meta"})
            if str(kwargs.get("device")) == "cpu" and plan.nbytes >= LARGE_BYTES:
                return _untouched(plan.shape, plan.dtype)
        return function(*args, **kwargs)


def _is_gpu(device):
    is_named = isinstance(device, str | torch.device) and str(device).startswith("cuda")
    return is_named or type(device) is int


def _untouched(shape, dtype):
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000  # MAP_NORESERVE
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=flags)
    return torch.frombuffer(memory, dtype=torch.uint8).view(dtype).view(shape)
