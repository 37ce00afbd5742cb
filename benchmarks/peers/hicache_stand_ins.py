"""An SGLang plugin that lets HiCache copy whole pages on a CPU, in its page_first_direct layout."""

from __future__ import annotations

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

POOL = "sglang.srt.mem_cache.pool_host.mha.MHATokenToKVPoolHost"


def register() -> None:
    HookRegistry.register(f"{POOL}.__init__", _without_pinning, HookType.BEFORE)
    HookRegistry.register(f"{POOL}.load_to_device_per_layer", _load, HookType.REPLACE)
    HookRegistry.register(f"{POOL}.backup_from_device_all_layer", _back_up, HookType.REPLACE)


def _without_pinning(*arguments, **options):
    return arguments, options | {"pin_memory": False}


def _pages(pool, slots):
    return slots.numpy()[:: pool.page_size] // pool.page_size


def _paged(pool, layer):
    """For K and for V: the layer's pages in RAM, and on the device."""
    both = (pool.k_buffer, pool.device_k_buffers), (pool.v_buffer, pool.device_v_buffers)
    for host, device in both:
        yield host.numpy()[:, layer], device[layer].numpy().reshape(-1, *host.shape[2:])


def _load(pool, _device_pool, host_slots, device_slots, layer, *_, **__) -> None:
    sources, targets = _pages(pool, host_slots), _pages(pool, device_slots)
    for host, device in _paged(pool, layer):
        device[targets] = host[sources]


def _back_up(pool, _device_pool, host_slots, device_slots, *_, **__) -> None:
    sources, targets = _pages(pool, device_slots), _pages(pool, host_slots)
    for layer in range(pool.layer_num):
        for host, device in _paged(pool, layer):
            host[targets] = device[sources]
