"""Moves pages between an engine's KV pools and the RAM tier. `base.py` has the contract.

There are four copy paths, and `paths.py` chooses one:

    cuda         Kernels read the tier directly, and the forward pass waits for layers on the GPU.
    cuda-bounce  The same kernels and two pinned buffers, for a tier that CUDA cannot register.
    native       C++ threads, for pools in CPU memory.
    torch        Plain indexing, when none of those works.

On the last three, whoever waits for a layer blocks. On a GPU, `cuda-bounce` and `torch` can be
nearly as slow as recomputing.

The two CUDA paths have not been run on a GPU. tests/transfer compiles their kernels, and runs the
same source on a CPU under simulated streams. That cannot show that the driver accepts the calls,
that loads work with CUDA graphs, or how fast they are. docs/gpu-check.md describes what can.
"""

import pkgutil

from ucm.transfer.base import (
    Copier,
    Copy,
    Fence,
    MappedTier,
    Move,
    TransferError,
    device_cost_bytes,
)
from ucm.transfer.cuda.gpu import set_memory_aside
from ucm.transfer.layout import Buffer, PoolLayout
from ucm.transfer.paths import open_copier

# Inside a checkout, the C++ module may exist only in the installed copy of this package.
__path__ = pkgutil.extend_path(__path__, __name__)

__all__ = [
    "Buffer",
    "Copier",
    "Copy",
    "Fence",
    "MappedTier",
    "Move",
    "PoolLayout",
    "TransferError",
    "device_cost_bytes",
    "open_copier",
    "set_memory_aside",
]
