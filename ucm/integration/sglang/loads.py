"""Starts the loads that SGLang queues, a batch at a time, and lets the forward pass wait."""

from __future__ import annotations

import sys
from concurrent.futures import Future
from typing import Any

from ucm.cache.base import BatchLoad, Cache, RequestLoad

# These replay a CUDA graph that reads KV, on a stream of its own or after the target model.
_DRAFT_VARIABLES = ("SGLANG_OPT_DFLASH_AUX_OVERLAP", "SGLANG_ENABLE_EAGLE_POST_VERIFY_CUDA_GRAPH")
# No flag names DMTP. SGLang imports this module once the draft model's config has asked for it.
_DMTP_WORKER = "sglang.srt.speculative.dmtp_worker"


class LayerCounter:
    """SGLang's pools ask it before they hand a layer's KV to the forward pass.

    `consumer_index` names that pass's batch in `running`, or is -1 if it has no load. SGLang gives
    a meaning to an attribute named `events`: do not add one.
    """

    def __init__(self, num_layers: int) -> None:
        self.num_layers = num_layers
        self.consumer_index = -1
        # The worker of an embedding model never names a consumer, and so never waits.
        self.has_consumer = False
        self.running: dict[int, BatchLoad] = {}

    def set_consumer(self, index: int) -> None:
        self.has_consumer = True
        self.consumer_index = index
        # Some buffers are read without asking this counter, so they arrive with layer 0.
        self.wait_until(0)

    def wait_until(self, threshold: int) -> None:
        batch = self.running.get(self.consumer_index)
        if batch is not None:
            batch.copy.wait_layer(threshold if threshold < self.num_layers else self.num_layers - 1)


class Batches:
    """Unless `layer_wise`, each load ends before its forward pass starts."""

    def __init__(self, cache: Cache, counter: LayerCounter, *, layer_wise: bool) -> None:
        self._layer_wise = layer_wise
        self._cache = cache
        self._counter = counter
        self._next_index = 0
        self._queued: list[RequestLoad] = []
        self._prefetching: dict[Future[bool], BatchLoad] = {}

    def queue(self, request: RequestLoad) -> None:
        self._queued.append(request)

    def cancel(self, rid: str) -> bool:
        cancelled = [request for request in self._queued if request.rid == rid]
        self._queued = [request for request in self._queued if request.rid != rid]
        for request in cancelled:
            request.release()
        return bool(cancelled)

    def start(self) -> int:
        """Returns the batch's index in the layer counter, or -1 if nothing is queued."""
        if not self._queued:
            return -1
        requests, self._queued = self._queued, []
        batch = self._cache.copies.load(requests)
        if not (self._layer_wise and self._counter.has_consumer):
            batch.copy.finish()
        index, self._next_index = self._next_index, self._next_index + 1
        self._counter.running[index] = batch
        return index

    def finish(self, index: int) -> bool:
        batch = self._counter.running.pop(index, None)
        if batch is None:
            return True
        if self._counter.consumer_index == index:
            self._counter.consumer_index = -1
        return self._cache.copies.verdict(batch)

    def prefetch(self, request: RequestLoad) -> Future[bool]:
        """Loads all layers outside any forward pass. `poll_prefetches` resolves the future."""
        future: Future[bool] = Future()
        future.set_running_or_notify_cancel()
        self._prefetching[future] = self._cache.copies.load([request])
        return future

    def poll_prefetches(self, wait: bool = False) -> None:
        if not self._prefetching:
            return
        for future, batch in list(self._prefetching.items()):
            if wait or batch.copy.done():
                batch.copy.finish()
                del self._prefetching[future]
                future.set_result(self._cache.copies.verdict(batch))

    def reset(self) -> None:
        """Drops what is queued, and gives every batch that has started its verdict."""
        for request in self._queued:
            request.release()
        self._queued.clear()
        for index in list(self._counter.running):
            self.finish(index)
        self.poll_prefetches(wait=True)


def unwaiting_reader(options: Any) -> str | None:
    """The SGLang feature in use that can read KV without waiting for its layer, if any."""
    from sglang.srt.environ import envs

    if getattr(options, "enable_nvidia_megakernel", False):
        return "--enable-nvidia-megakernel"
    if not getattr(options, "speculative_algorithm", None):
        return None
    if _DMTP_WORKER in sys.modules:
        return "a DMTP draft model"
    # Other variables can switch these on, so SGLang is asked and not the environment.
    in_use = (
        name for name in _DRAFT_VARIABLES if hasattr(envs, name) and getattr(envs, name).get()
    )
    return next(in_use, None)
