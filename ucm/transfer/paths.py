"""Chooses the copy path, and falls back to the next when one does not work."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ucm.logger import init_logger
from ucm.transfer.base import Copier, MappedTier, TransferError
from ucm.transfer.cuda.bounce import BounceCopier
from ucm.transfer.cuda.copier import CudaCopier
from ucm.transfer.cuda.gpu import Gpu, free_memory_set_aside, import_cupy
from ucm.transfer.cuda.launcher import Blocks
from ucm.transfer.device import Chunks, Device, as_transfer_error
from ucm.transfer.layout import PoolLayout
from ucm.transfer.native import NativeCopier
from ucm.transfer.threaded import TorchCopier
from ucm.transfer.trial import Probe, TimingPool, measure_blocks, warm_read_back

logger = init_logger(__name__)

COPY_PATHS = ("auto", "cuda", "native", "torch")
MAX_BLOCKS = 1024


def open_copier(
    layouts: Sequence[PoolLayout],
    host: MappedTier,
    num_layers: int,
    forward_stream: Any = None,
    *,
    copy_path: str = "auto",
    copy_blocks: int | None = None,
) -> Copier:
    """Open a copy path that has passed the start-up round trip, or raise TransferError.

    `auto` takes the fastest, and warns when it has to settle for a slower one. Naming a path rules
    out the fallback to torch. This registers memory and compiles, so call it before serving.
    """
    if copy_path not in COPY_PATHS:
        raise ValueError(f"copy_path must be one of {', '.join(COPY_PATHS)}, not {copy_path!r}")
    if copy_blocks is not None and not 1 <= copy_blocks <= MAX_BLOCKS:
        raise TransferError(f"copy_blocks must be from 1 to {MAX_BLOCKS}, not {copy_blocks}")
    if not layouts:
        raise ValueError("A copier needs at least one pool")
    device = Device(layouts[0].device, forward_stream)
    return Paths(layouts, host, num_layers, device, copy_blocks).open(copy_path)


class Paths:
    """The ways to copy these pools. Each returns a checked copier or raises TransferError."""

    def __init__(
        self,
        layouts: Sequence[PoolLayout],
        host: MappedTier,
        num_layers: int,
        device: Device,
        copy_blocks: int | None,
        cupy: Any = None,
    ) -> None:
        # A caller's mistakes are raised here, since no other path would mend them.
        Chunks(host)
        for layout in layouts:
            if layout.device != device.device or layout.buffers[-1].layer >= num_layers:
                raise ValueError(
                    f"Pool {layout.name} must be on {device.device}, in layers below {num_layers}"
                )
        free_memory_set_aside(device.device)
        self._cupy = cupy
        self._probe = Probe(host, device.device)
        self._timing_pool = TimingPool(device.device)
        self._layouts = [*layouts, self._probe.layout, self._timing_pool.layout]
        self._host = host
        self._num_layers = num_layers
        self._device = device
        self._copy_blocks = copy_blocks

    def open(self, copy_path: str) -> Copier:
        fast = {"cuda": self._cuda, "native": self._native}
        if copy_path in fast:
            try:
                return fast[copy_path]()
            except TransferError as error:
                message = f"copy_path is {copy_path}, but {error}. Mend that, or set it to auto."
                raise TransferError(message, error.reason) from error
        if copy_path == "auto":
            try:
                return self._native() if self._device.api is None else self._cuda()
            except TransferError as error:
                logger.warning("Copying with plain torch, which is much slower: %s", error)
        return self._checked(TorchCopier, self._device)

    def _native(self) -> Copier:
        if self._device.api is not None:
            raise TransferError(f"it copies CPU pools only, and these are on {self._device.device}")
        return self._checked(NativeCopier, self._device)

    def _cuda(self) -> Copier:
        with as_transfer_error():
            device = self._device
            cupy = self._cupy or import_cupy(device.device)
            gpu = Gpu(device.device, device.forward_stream, cupy, device.api, device.driver)
            given = self._copy_blocks
            blocks = Blocks(given, given) if given else measure_blocks(gpu, self._timing_pool)
        logger.debug("Thread blocks: %d to load, %d to offload", blocks.load, blocks.offload)
        problem = "it is not on tmpfs; point UCM_HOST_PATH at a folder in /dev/shm"
        if self._host.is_tmpfs:
            try:
                return self._checked(functools.partial(CudaCopier, blocks=blocks), gpu)
            except TransferError as error:
                if error.reason != "not_registered":
                    raise
                problem = str(error)
        logger.warning("Copying the RAM tier through a pinned buffer, which is slower: %s", problem)
        return self._checked(functools.partial(BounceCopier, blocks=blocks), gpu)

    def _checked(self, make: Callable[..., Copier], device: Device) -> Copier:
        with as_transfer_error():
            copier = make(self._layouts, self._host, self._num_layers, device)
            try:
                self._probe.check(copier)
                copier.load_bytes_per_s = self._timing_pool.load_bytes_per_s(copier, self._host)
                if device.api is not None:
                    warm_read_back(copier, self._layouts)
            except BaseException:
                copier.close()
                raise
        return copier
