"""The object that SGLang's pools ask before they hand a layer's KV to the forward pass."""

from __future__ import annotations

from ucm.transfer import Copy


class LayerCounter:
    """Makes a forward pass wait for each layer of its load. The index -1 means that it has none.

    SGLang gives a meaning to an attribute named `events`: do not add one.
    """

    def __init__(self, num_layers: int) -> None:
        self.num_layers = num_layers
        self.consumer_index = -1
        # The worker of an embedding model never names a consumer, and so never waits.
        self.has_consumer = False
        self._loads: dict[int, Copy] = {}
        self._next_index = 0

    def add(self, load: Copy) -> int:
        index, self._next_index = self._next_index, self._next_index + 1
        self._loads[index] = load
        return index

    def remove(self, index: int) -> None:
        del self._loads[index]
        if self.consumer_index == index:
            self.consumer_index = -1

    def set_consumer(self, index: int) -> None:
        self.has_consumer = True
        self.consumer_index = index
        # Some buffers are read without asking this counter, so they arrive with layer 0.
        self.wait_until(0)

    def wait_until(self, threshold: int) -> None:
        load = self._loads.get(self.consumer_index)
        if load is not None:
            load.wait_layer(threshold if threshold < self.num_layers else self.num_layers - 1)
