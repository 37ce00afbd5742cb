"""A rank's KV tensors, in which a stamp stands for what a model would have computed.

A stamp depends on the layer, on the head's number in the whole model, and on every token up to the
last one in the block. So any block in the wrong place, or stored too early, has the wrong one.
"""

import zlib

import numpy as np
import torch
from vllm.v1.kv_cache_interface import MambaSpec, MLAAttentionSpec
from vllm.v1.worker.utils import allocate_kv_cache

NOTHING = 0  # the digest of a block that holds no token's KV


def heads_of(spec, rank, ranks, model_heads):
    """For each of a rank's heads, a number that only a rank with the same bytes has too."""
    if isinstance(spec, MambaSpec):
        return [0 if spec.tp_replicated else rank]
    if isinstance(spec, MLAAttentionSpec):
        return [0]
    if spec.num_heads == 1 and model_heads < ranks:
        return [rank * model_heads // ranks]
    return [rank * spec.num_heads + head for head in range(spec.num_heads)]


def tokens_of(spec, rank, parallel):
    """Which tokens of a block's span a rank holds, by the rule in vLLM's `ParallelConfig`."""
    ranks = parallel.decode_context_parallel_size if spec.dcp_sharded else 1
    run = parallel.cp_kv_cache_interleave_size
    return [at for at in range(spec.block_size * ranks) if at // run % ranks == rank % ranks]


class StampedCache:
    """A stamp fills its block if `is_whole`, and else only the last bytes of each head.

    `heads` has, for each head of each layer, its number in `heads_of` and the rank's `tokens_of`.
    """

    def __init__(self, cache_config, layout, kernel_blocks, heads, is_whole):
        def untouched(size):
            return torch.empty(size, dtype=torch.int8)

        cpu = torch.device("cpu")
        self.tensors = allocate_kv_cache(cache_config, cpu, layout, kernel_blocks, untouched)
        self._groups = [
            [
                _Layer(name, self.tensors[name], cache_config.num_blocks, heads[name], is_whole)
                for name in group.layer_names
            ]
            for group in cache_config.kv_cache_groups
        ]

    def write(self, group, blocks, digests):
        for layer in self._groups[group] if blocks else ():
            layer.cells[blocks] = layer.stamps(digests)

    def wrong_layers(self, group, blocks, digests):
        return [
            layer.name
            for layer in (self._groups[group] if blocks else ())
            if not np.array_equal(layer.cells[blocks], layer.stamps(digests))
        ]

    def copy(self, source, target):
        for layers in self._groups:
            for layer in layers:
                layer.cells[target] = layer.cells[source]


class _Layer:
    def __init__(self, name, tensor, blocks, heads, is_whole):
        self.name = name
        # [blocks, heads, pieces that the kernel cuts a block into, tokens, bytes]
        cells = tensor.view(torch.uint8).unflatten(0, (blocks, -1)).transpose(1, 2).numpy()
        self.cells = cells if is_whole else cells[:, :, -1:, -1:, -8:]
        seeds = [zlib.crc32(f"{name} {head}".encode()) for head in heads]
        self._seeds = np.array(seeds, np.uint32)

    def stamps(self, digests):
        """Each byte is a hash of the stamp and of its own place."""
        shape = self.cells.shape[2:]
        stamps = np.array(digests, np.uint32)[:, None] ^ self._seeds
        places = np.arange(1, 2 * np.prod(shape), 2, dtype=np.uint32) * np.uint32(2654435761)
        hashes = stamps[..., None] * places >> 24
        return hashes.astype(np.uint8).reshape(*stamps.shape, *shape)
