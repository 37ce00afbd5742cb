"""Makes the host tier addressable by kernels."""

from __future__ import annotations

from contextlib import ExitStack

import numpy as np

from ucm.transfer.base import HostMemory, Move, TransferError
from ucm.transfer.bounds import Chunks
from ucm.transfer.cuda.gpu import Gpu
from ucm.transfer.layout import Int64Array


class Registration:
    """Registers every chunk or none. Each chunk has its own device address."""

    def __init__(self, gpu: Gpu, host: HostMemory) -> None:
        self._chunks = Chunks(host)
        shifts: list[int] = []
        with ExitStack() as undo:
            for start, end in zip(self._chunks.starts, self._chunks.ends, strict=True):
                address = host.address + int(start)
                try:
                    gpu.register(address, int(end - start))
                    undo.callback(gpu.unregister, address)
                    shifts.append(gpu.device_address(address) - int(start))
                except RuntimeError as error:
                    raise TransferError(
                        f"CUDA cannot register chunk {len(shifts) + 1} of {len(host.chunks)} of "
                        f"the host tier ({error}); lower UCM_HOST_SIZE, or raise the limit on "
                        "locked memory (ulimit -l)",
                        "not_registered",
                    ) from error
            self._undo = undo.pop_all()
        self._shifts = np.array(shifts, dtype=np.int64)

    def addresses(self, move: Move) -> Int64Array:
        """The checked device address of each part of a move, 0 where it is skipped."""
        chunk = self._chunks.locate(move)
        return np.where(chunk < 0, 0, move.offsets + self._shifts[chunk])

    def close(self) -> None:
        self._undo.close()
