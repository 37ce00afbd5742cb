"""Copies pages between KV pools and the host tier. `base.py` states the contract."""

from ucm.transfer.base import Copier, Fence, HostMemory, Load, Move, TransferError
from ucm.transfer.layout import Buffer, PoolLayout
from ucm.transfer.paths import open_copier

__all__ = [
    "Buffer",
    "Copier",
    "Fence",
    "HostMemory",
    "Load",
    "Move",
    "PoolLayout",
    "TransferError",
    "open_copier",
]
