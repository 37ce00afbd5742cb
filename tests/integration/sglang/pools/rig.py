"""Drives described pools through a real store and a real copier, as the linker does."""

import hashlib
import zlib

import torch
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolName, PoolTransfer

from tests.support.host_kernel import open_host_kernel_copier
from ucm.store import Need, Store, StoreOptions, admin
from ucm.transfer import MappedTier, Move, open_copier

POISON = 0xA5
WINDOW_PAGES = 2
# Which pages of each source's pool hold a prefix, before and after a restore. They all differ, so
# a buffer that follows the wrong source's slots shows.
COMPUTED_AT = {"kv": [3, 1, 5, 9, 11, 7], "swa": [2, 8, 4, 6, 10, 12], "mamba": [6, 7, 1, 2, 3, 4]}
RESTORED_AT = {
    "kv": [12, 2, 8, 4, 6, 10],
    "swa": [7, 3, 9, 1, 5, 11],
    "mamba": [12, 5, 8, 9, 10, 11],
}


def page_keys(count, prompt="prompt"):
    return [hashlib.sha256(f"{prompt} {page}".encode()).hexdigest() for page in range(count)]


def pattern(piece, key):
    """What the model computes for one page of one buffer: it depends on the head, not the rank."""
    shape = [piece.rows, *piece.tensor.shape[1:]]
    if piece.heads is not None:
        shape[1] = piece.all_heads
    shape[-1] *= piece.tensor.element_size()
    generator = torch.Generator().manual_seed(zlib.crc32(f"{piece.name} {key}".encode()))
    page = torch.randint(0, 256, shape, dtype=torch.uint8, generator=generator)
    return page if piece.heads is None else page[:, piece.heads.start : piece.heads.stop]


def as_integers(tensor):
    kinds = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.view(kinds[tensor.element_size()])


def write(tensor, piece, transfer, page_size):
    """Put the pattern of each of `transfer`'s pages into `tensor`, which is shaped as `piece`."""
    for key, slot in zip(transfer.keys, transfer.device_indices[::page_size], strict=True):
        start = int(slot) // page_size * piece.rows
        tensor[start : start + piece.rows] = pattern(piece, key).contiguous().view(tensor.dtype)


def poisoned(tensor):
    size = tensor.numel() * tensor.element_size()
    return torch.full((size,), POISON, dtype=torch.uint8).view(tensor.dtype).view(tensor.shape)


class Host:
    """One machine's tiers, and the ranks that run on it."""

    def __init__(self, memory, disk, host_size=64 << 20):
        self.options = StoreOptions(memory, host_size, (disk,), 128 << 20, io_threads=2)
        self.ranks = []

    def start(self, model, copy_path="native"):
        self.ranks.append(Rank(model, self.options, copy_path))
        return self.ranks[-1]

    def empty_ram(self):
        assert all(rank.store.flush(30) for rank in self.ranks)
        admin.clear(self.options, ["host"], None)

    def stop(self):
        while self.ranks:
            rank = self.ranks.pop()
            rank.copier.close()
            rank.store.close()


class Rank:
    def __init__(self, model, options, copy_path):
        self.model = model
        self.pools = model.describe()
        self.store = store = Store(options, [pool.format for pool in self.pools.pools])
        namespace = hashlib.sha256(repr(self.pools.ingredients).encode()).hexdigest()[:32]
        self.shelves = {p: store.shelf(namespace, p.format, p.parts) for p in self.pools.pools}
        layouts = [pool.layout for pool in self.pools.pools]
        memory = MappedTier(store.address, store.size, store.chunks, store.is_tmpfs)
        if copy_path == "kernel":
            self.copier = open_host_kernel_copier(layouts, memory, self.pools.num_layers)
        else:
            self.copier = open_copier(layouts, memory, self.pools.num_layers, copy_path=copy_path)
            assert self.copier.name == copy_path

    def slots_per_page(self, source):
        return 1 if source == "mamba" else self.model.page_size

    def transfers(self, keys, pages, sources=None):
        """What SGLang's tree hands a linker for a node or a hit that ends with `keys[-1]`."""
        found = []
        for source in sorted(self.model.sources & set(sources or self.model.sources)):
            count = min({"swa": WINDOW_PAGES, "mamba": 1}.get(source, len(keys)), len(keys))
            size = self.slots_per_page(source)
            slots = torch.tensor(pages[source][:count])[:, None] * size + torch.arange(size)
            policy = PoolHitPolicy.ALL_PAGES if source == "kv" else PoolHitPolicy.TRAILING_PAGES
            found.append(
                PoolTransfer(
                    PoolName(source), None, slots.flatten(), keys[-count:], hit_policy=policy
                )
            )
        return found

    def paint(self, transfers, tensors):
        for piece, tensor in zip(self.model.pieces, tensors, strict=True):
            for transfer in transfers:
                if transfer.name == piece.source:
                    write(tensor, piece, transfer, self.slots_per_page(piece.source))

    def offload(self, keys, sources=None):
        """Compute the pages of `keys` and store them. Returns the bytes that left the device."""
        transfers = self.transfers(keys, COMPUTED_AT, sources)
        self.paint(transfers, [as_integers(piece.tensor) for piece in self.model.pieces])
        copied = 0
        for run in self.pools.runs(transfers):
            with self.shelves[run.pool].reserve(run.keys) as reservation:
                assert reservation.complete
                move = Move(run.pool.layout, run.slots, reservation.offsets)
                self.copier.offload([move], self.copier.fence())
                reservation.commit()
            copied += move.size_bytes
        return copied

    def needs(self, keys):
        windows = self.pools.prefix(self.transfers(keys, RESTORED_AT)).windows
        return [Need(shelf, windows.get(pool.name)) for pool, shelf in self.shelves.items()]

    def boundaries(self, keys):
        hit = self.store.lookup(keys, self.needs(keys))
        hit.release()
        return list(hit.boundaries)

    def stage(self, keys):
        staging = self.store.stage(keys, self.needs(keys), 30)
        staging.wait()
        staging.release()

    def restore(self, keys):
        """Poison every buffer, load `keys` into other slots, and name the wrong buffers."""
        tensors = [as_integers(piece.tensor) for piece in self.model.pieces]
        expected = [poisoned(tensor) for tensor in tensors]
        for tensor, poison in zip(tensors, expected, strict=True):
            tensor.copy_(poison)
        transfers = self.transfers(keys, RESTORED_AT)
        self.paint(transfers, expected)

        hit = self.store.lookup(keys, self.needs(keys))
        assert hit.pages == len(keys)
        moves = [
            Move(run.pool.layout, run.slots, hit.offsets(self.shelves[run.pool]))
            for run in self.pools.runs(transfers)
        ]
        load = self.copier.load(moves, self.copier.fence())
        assert load.finish(), load.error
        hit.release()
        compared = zip(self.model.pieces, tensors, expected, strict=True)
        return [piece.name for piece, got, wanted in compared if not torch.equal(got, wanted)]
