"""A vLLM plugin that supplies what each peer lacks on a CPU, or on this version of vLLM."""

from __future__ import annotations

import ctypes
import os


def register() -> None:
    {"offloading": _copy_without_cuda, "lmcache": _restore_old_names}[os.environ["PEER"]]()


def _copy_without_cuda() -> None:
    """OffloadingConnector has no runtime for a CPU. This one has copied by the time it returns."""
    import numpy as np
    from vllm.platforms import current_platform
    from vllm.v1.kv_offload.cpu.engines.base import CopyBatch, CopyEngine, CopyStream
    from vllm.v1.kv_offload.cpu.platforms.base import DeviceRuntime, RuntimeCapabilities
    from vllm.v1.kv_offload.cpu.platforms.factory import DeviceRuntimeFactory

    memmove = ctypes.PyDLL(None).memmove  # To let go of the GIL would cost more than a copy.
    memmove.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t

    class Stream(CopyStream):
        def submit(self, batch, num_ops):
            columns = batch.dst_ptrs, batch.src_ptrs, batch.sizes
            for move in zip(*(column[:num_ops].tolist() for column in columns), strict=True):
                memmove(*move)

        def done(self):
            return True

        wait_for_compute = make_compute_wait = wait_for = lambda *_: None
        abort = synchronize = elapsed_seconds = lambda _: None

    class Engine(CopyEngine):
        def __init__(self, *, device_to_cpu, **_):
            self.device_to_cpu = device_to_cpu

        def new_stream(self):
            return Stream()

        def new_batch(self, num_ops):
            return CopyBatch(*np.empty((3, num_ops), np.uint64))

    class Runtime(DeviceRuntime):
        capabilities = RuntimeCapabilities(cpu_offload=True, shared_region=True)
        create_copy_engine = Engine

    if current_platform.is_cpu():
        DeviceRuntimeFactory._registry[current_platform._enum] = lambda: Runtime


def _restore_old_names() -> None:
    """vLLM 0.35 has dropped three names that LMCache uses. These suit only full attention."""
    from vllm.v1 import kv_cache_interface as caches
    from vllm.v1.core.sched.output import CachedRequestData

    CachedRequestData.resumed_req_ids = ()  # vLLM now lists a resumed request as a new one.
    caches.KVCacheGroup.kv_cache_spec = property(lambda group: group.distinct_specs[0])
    caches.get_kv_cache_spec_kind = lambda _: caches.KVCacheSpecKind.FULL_ATTENTION
