"""Copies pages between KV pools and the host tier. `base.py` states the contract."""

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
