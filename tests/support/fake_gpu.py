"""Stands in for `torch.cuda` and `cupy.cuda`, with CPU tensors as device memory.

Streams run their work as late as CUDA allows: only when something that depends on it is waited
for. So a missing wait always shows. torch's own operations still run at once.
"""

import ctypes
import threading
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from tests.support.host_kernel import host_kernels
from ucm.transfer.device import Device
from ucm.transfer.paths import Paths

TAG_SHIFT = 48
DEVICE_BYTES = 80 << 30


class Stream:
    def __init__(self, gpu):
        self.gpu = gpu
        self.ptr = self.cuda_stream = id(self)
        self.work = []
        self.position = 0
        gpu.streams[self.ptr] = self

    def enqueue(self, function):
        with self.gpu.lock:
            self.work.append(function)

    def run_to(self, end):
        with self.gpu.lock:
            while self.position < end:
                function, self.work[self.position] = self.work[self.position], None
                self.position += 1
                function()
            if self.gpu.counters[0]:
                raise RuntimeError("cudaErrorIllegalAddress")

    def synchronize(self):
        self.gpu.count_wait()
        self.run_to(len(self.work))

    def record_event(self, event=None):
        event = event or Event()
        self.enqueue(lambda: setattr(event, "clock_ms", self.gpu.clock_ms))
        event.stream, event.end = self, len(self.work)
        return event

    def wait_event(self, event):
        stream, end = event.stream, event.end
        self.enqueue(lambda: stream.run_to(end))


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self.timed = enable_timing

    def query(self):
        return self.stream.position >= self.end

    def synchronize(self):
        self.stream.gpu.count_wait()
        self.stream.run_to(self.end)

    def elapsed_time(self, later):
        if not (self.timed and later.timed and self.query() and later.query()):
            raise RuntimeError("both events must have timing enabled and be complete")
        return later.clock_ms - self.clock_ms


class TorchCuda:
    Event = Event

    def __init__(self, gpu):
        self.gpu = gpu
        self.default = Stream(gpu)
        self.local = threading.local()

    def set_device(self, device):
        return

    def get_device_capability(self, device):
        return 9, 0

    def mem_get_info(self, device=None):
        return self.gpu.cupy.runtime.memGetInfo()

    def current_stream(self, device=None):
        return getattr(self.local, "stream", self.default)

    def Stream(self, device=None, priority=0):
        return Stream(self.gpu)

    def ExternalStream(self, stream_ptr, device=None):
        return self.gpu.streams[stream_ptr]

    def synchronize(self, device=None):
        for stream in list(self.gpu.streams.values()):
            stream.synchronize()

    @contextmanager
    def stream(self, stream):
        before, self.local.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self.local.stream = before


class Runtime:
    """Pinned memory. Registered memory has device addresses unlike its host addresses."""

    memcpyDeviceToHost = 2

    def __init__(self, gpu):
        self.gpu = gpu
        self.ranges = []
        self.allocations = {}
        self.device_blocks = {}

    @property
    def registered(self):
        return [(begin, end - begin) for begin, end in self.ranges if end > begin]

    def setDevice(self, device):
        return

    def memGetInfo(self):
        page_tables = sum(size for _, size in self.registered) // 512
        return DEVICE_BYTES - page_tables - sum(self.device_blocks.values()), DEVICE_BYTES

    def malloc(self, size):
        address = max(self.device_blocks, default=0) + 1
        self.device_blocks[address] = size
        return address

    def free(self, ptr):
        del self.device_blocks[ptr]

    def memcpyAsync(self, dst, src, size, kind, stream):
        assert any(0 <= dst - begin <= length - size for begin, length in self.registered)
        self.gpu.streams[stream].enqueue(lambda: ctypes.memmove(dst, src, size))

    def hostRegister(self, ptr, size, flags):
        assert flags & 2, "not mapped"
        if any(begin < ptr + size and ptr < begin + length for begin, length in self.registered):
            raise RuntimeError("cudaErrorHostMemoryAlreadyRegistered")
        self.ranges.append((ptr, ptr + size))

    def hostUnregister(self, ptr):
        (number,) = (i for i, (begin, end) in enumerate(self.ranges) if begin == ptr < end)
        self.ranges[number] = (0, 0)

    def hostAlloc(self, size, flags):
        memory = torch.full((size,), 0xEE, dtype=torch.uint8)
        self.allocations[memory.data_ptr()] = memory
        return memory.data_ptr()

    def freeHost(self, ptr):
        del self.allocations[ptr]

    def pointerGetAttributes(self, ptr):
        for number, (begin, end) in enumerate(self.ranges, 1):
            if begin <= ptr < end:
                return SimpleNamespace(devicePointer=ptr + (number << TAG_SHIFT))
        return SimpleNamespace(devicePointer=ptr if ptr in self.allocations else 0)


class Driver(threading.local):
    """The capture mode of each thread: 0 is CUDA's default, and 2 is relaxed."""

    mode = 0

    def cuThreadExchangeStreamCaptureMode(self, mode):
        self.mode, mode[0] = mode[0], self.mode
        return 0


class Cupy:
    def __init__(self, gpu):
        self.gpu = gpu
        self.runtime = Runtime(gpu)
        self.nvrtc = SimpleNamespace(
            NVRTCError=RuntimeError,
            getSupportedArchs=lambda: (90,),
            createProgram=lambda src, name, headers, include_names: 1,
            compileProgram=lambda prog, options: None,
            destroyProgram=lambda prog: None,
            getProgramLog=lambda prog: "the compiler's log",
            getPTX=lambda prog: b"",
            getCUBIN=lambda prog: b"",
        )

    def Stream(self, non_blocking=False, priority=None):
        assert non_blocking, "a blocking stream would wait for the default stream"
        return Stream(self.gpu)

    def Module(self):
        return SimpleNamespace(load=lambda cubin: None, get_function=self.kernel)

    def kernel(self, name):
        def launch(grid, block, args, shared_mem, stream):
            assert all(type(word) is np.int64 for word in args)
            self.gpu.launches.append((name, *grid))
            stream.enqueue(lambda: self.gpu.run_kernel(name, *grid, *block, np.array(args)))

        return launch


class FakeGpu:
    """Also a `Machine` for the checks in tests/gpu."""

    device = torch.device("cpu")
    blocks_that_fill_the_link = 8
    lock = threading.RLock()  # the host build keeps its thread indices in globals

    def __init__(self):
        self.streams = {}
        self.launches = []
        self.synchronisations = 0
        self.clock_ms = 0.0
        # Illegal accesses, legal ones of 16 bytes, and narrower ones.
        self.counters = np.zeros(3, np.int64)
        # Set this to say that another thread is capturing a CUDA graph.
        self.capturing = False
        self.driver = Driver()
        self.api = TorchCuda(self)
        self.cupy = Cupy(self)
        self.forward_stream = Stream(self)

    def open(self, layouts, host, num_layers, copy_path="auto", copy_blocks=2):
        device = Device(self.device, self.forward_stream, self.api, self.driver)
        # The host build of the kernels would take half a second to time itself on the real sample.
        with mock.patch("ucm.transfer.trial.SAMPLE_BYTES", 256 << 10):
            return Paths(layouts, host, num_layers, device, copy_blocks, self.cupy).open(copy_path)

    def count_wait(self):
        self.synchronisations += 1
        if self.capturing and self.driver.mode != 2:
            raise RuntimeError("cudaErrorStreamCaptureUnsupported")

    def queue(self, stream, function, late=False):
        stream.enqueue(function)

    def run_kernel(self, name, blocks, threads, words):
        ranges = np.array(self.cupy.runtime.ranges, np.uint64)
        arrays = (words.ctypes.data, len(words), ranges.ctypes.data, len(ranges))
        totals = ctypes.c_void_p(self.counters.ctypes.data)
        assert host_kernels()(name.encode(), blocks, threads, *arrays, totals), "bad launch"
        self.clock_ms += 1 / min(blocks, self.blocks_that_fill_the_link)
