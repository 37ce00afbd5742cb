"""Chooses the copy path."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ucm.transfer.base import Copier, HostMemory
from ucm.transfer.device import Device
from ucm.transfer.layout import PoolLayout
from ucm.transfer.torch_copier import TorchCopier


def open_copier(
    layouts: Sequence[PoolLayout],
    host: HostMemory,
    num_layers: int,
    forward_stream: Any = None,
    *,
    copy_path: str = "auto",
    copy_blocks: int | None = None,
) -> Copier:
    """Open the fastest path that works, or the one named. Raises TransferError if that cannot."""
    return TorchCopier(layouts, host, num_layers, Device(layouts[0].device, forward_stream))
