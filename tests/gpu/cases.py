"""Random pools, and what their bytes should be by a reference that shares no code with ucm.

These helpers serve the tests on a CPU and `tests.gpu.check` on a GPU, so they avoid pytest.
"""

import mmap
import random
from dataclasses import dataclass

import numpy as np
import torch

from ucm.transfer import Buffer, MappedTier, Move, PoolLayout

DTYPES = (torch.uint8, torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.int64)
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
KINDS = ("token_rows", "flat_tokens", "fused", "padded", "envelope", "hnd", "vectorized", "state")


class Tier:
    """Shared memory full of noise, in chunks that each begin with a scratch page."""

    def __init__(self, chunk_bytes=1 << 20, chunks=3, is_tmpfs=True):
        self.bytes = np.frombuffer(mmap.mmap(-1, chunk_bytes * chunks), np.uint8)
        self.bytes[:] = np.frombuffer(np.random.default_rng(0).bytes(self.bytes.size), np.uint8)
        starts = [i * chunk_bytes for i in range(chunks)]
        ranges = [(start, chunk_bytes) for start in starts]
        self.host = MappedTier(self.bytes.ctypes.data, self.bytes.size, ranges, is_tmpfs, starts)
        self.free = [start + 4096 for start in starts]
        self.turn = 0

    def take(self, layout, pages, alignment=4096):
        """Offsets for some pages, dealt to the chunks in turn."""
        offsets = np.empty((pages, layout.parts), np.int64)
        for position in np.ndindex(offsets.shape):
            chunk, self.turn = self.turn, (self.turn + 1) % len(self.free)
            offsets[position] = -(-self.free[chunk] // alignment) * alignment
            self.free[chunk] = offsets[position] + layout.part_bytes + 1
            assert self.free[chunk] <= sum(self.host.chunks[chunk]), "the tier is too small"
        return offsets


@dataclass
class Tensor:
    """A pool tensor as SGLang would hold it: `view(allocation)`, over bytes."""

    allocation: torch.Tensor
    view: object
    dtype: torch.dtype
    layer: int
    rows_per_page: int  # 0 where a row is a page
    part_dim: int

    def tensor(self, allocation, dtype):
        return self.view(allocation.view(dtype))

    def buffer(self, parts):
        tensor = self.tensor(self.allocation, self.dtype)
        split = {"parts": parts, "part_dim": self.part_dim}
        if self.rows_per_page:
            return Buffer.from_token_rows(tensor, self.layer, self.rows_per_page, **split)
        return Buffer.from_page_rows(tensor, self.layer, **split)

    def share(self, allocation, page, part, parts):
        """One part of one page, as integers because NaNs do not compare."""
        tensor = self.tensor(allocation, INTEGERS[self.dtype.itemsize])
        rows = self.rows_per_page or 1
        return tensor[page * rows : (page + 1) * rows].chunk(parts, self.part_dim)[part]


class Pool:
    def __init__(self, name, tensors, page_size, parts):
        self.tensors = sorted(tensors, key=lambda tensor: tensor.layer)
        self.layout = PoolLayout(name, [tensor.buffer(parts) for tensor in tensors], page_size)

    def indices(self, pages, dtype=torch.int64):
        size = self.layout.page_size
        slots = [page * size + i for page in pages for i in range(size)]
        return torch.tensor(slots, dtype=dtype, device=self.layout.device)

    def move(self, pages, offsets):
        return Move(self.layout, self.indices(pages), offsets)

    def snapshot(self):
        """Whole allocations on the CPU, so that a stray write beside a tensor shows."""
        return [tensor.allocation.to("cpu", copy=True) for tensor in self.tensors]

    def equals(self, snapshot):
        return all(map(torch.equal, self.snapshot(), snapshot))

    def fill(self, value):
        for tensor in self.tensors:
            tensor.allocation.fill_(value)

    def shares(self, snapshot, page, part):
        for tensor, allocation in zip(self.tensors, snapshot, strict=True):
            yield tensor.share(allocation, page, part, self.layout.parts)

    def stored(self, snapshot, page, part):
        shares = self.shares(snapshot, page, part)
        return np.frombuffer(b"".join(share.numpy().tobytes() for share in shares), np.uint8)

    def expect_offload(self, snapshot, memory, pages, offsets):
        for (row, part), offset in np.ndenumerate(offsets):
            if offset >= 0:
                stored = self.stored(snapshot, pages[row], part)
                memory[offset : offset + stored.size] = stored

    def expect_load(self, snapshot, memory, pages, offsets):
        for (row, part), offset in np.ndenumerate(offsets):
            for share in self.shares(snapshot, pages[row], part) if offset >= 0 else ():
                stored = torch.from_numpy(memory[offset : offset + share.nbytes].copy())
                share.copy_(stored.view(share.dtype).view(share.shape))
                offset += share.nbytes


def noise(size_bytes, device, seed):
    data = np.frombuffer(bytearray(np.random.default_rng(seed).bytes(size_bytes)), np.uint8)
    return torch.from_numpy(data).to(device, copy=True)


def make_tensor(kind, device, *, layer, pages, page_size, heads, dim, dtype, seed, shift=0):
    """`shift` elements of the allocation come before the tensor, which can misalign it."""
    slots = pages * page_size
    shape, cut, by_token, part_dim = {
        "token_rows": ((slots + page_size - 1, heads, dim), lambda t: t, True, 1),
        "flat_tokens": ((slots, heads * dim), lambda t: t, True, 1),
        "fused": ((2, slots, heads, dim), lambda t: t[1], True, 1),
        "padded": ((slots, 2, heads, dim), lambda t: t[:, 1], True, 1),
        "envelope": ((pages, 3, page_size, heads, dim), lambda t: t[:, 1], False, 2),
        "hnd": ((pages, heads, page_size, dim), lambda t: t, False, 1),
        "vectorized": ((pages, heads, dim, page_size, 2), lambda t: t, False, 1),
        "state": ((2, pages, heads * dim, 3), lambda t: t[1], False, 1),
    }[kind]
    allocation = noise((int(np.prod(shape)) + shift + 16) * dtype.itemsize, device, seed)

    def view(flat):
        return cut(flat[shift:-16].view(shape))

    return Tensor(allocation, view, dtype, layer, page_size if by_token else 0, part_dim)


def plain_pool(device, layers=4, pages=6, page_size=4, heads=2, dim=32, seed=0):
    """K and V token rows in bfloat16, with a part for each head."""
    shape = {"pages": pages, "page_size": page_size, "heads": heads, "dim": dim}
    tensors = [
        make_tensor("fused", device, layer=i // 2, dtype=torch.bfloat16, seed=[seed, i], **shape)
        for i in range(2 * layers)
    ]
    return Pool("kv", tensors, page_size, heads)


def random_pool(rng, name, device, layers, pages):
    page_size, parts = rng.choice((1, 2, 16, 33)), rng.choice((1, 1, 2, 3, 8))
    aligned = rng.random() < 0.4
    tensors = [
        make_tensor(
            rng.choice(KINDS),
            device,
            layer=rng.randrange(layers),
            pages=pages,
            page_size=page_size,
            heads=parts * rng.choice((1, 2)),
            dim=rng.choice((16, 64) if aligned else (1, 3, 6, 16, 20, 73)),
            dtype=rng.choice(DTYPES),
            seed=rng.getrandbits(32),
            shift=0 if aligned else rng.choice((0, 0, 1, 2)),
        )
        for _ in range(rng.randint(1, 4))
    ]
    return Pool(name, tensors, page_size, parts)


def random_indices(rng, pool, pages):
    indices = pool.indices(pages, rng.choice((torch.int32, torch.int64)))
    indices = indices.cpu() if rng.random() < 0.3 else indices
    return indices.repeat_interleave(2)[::2] if rng.random() < 0.3 else indices


def check_random_layout(open_copier, device, seed, is_tmpfs=True):
    """Offload, then load into other slots; every byte of the pools and the tier must be right."""
    rng = random.Random(seed)
    layers, pages = rng.choice((1, 2, 5, 19)), 6
    pools = [random_pool(rng, f"pool{i}", device, layers, pages) for i in range(rng.randint(1, 3))]
    largest = sum(pool.layout.parts * (pool.layout.part_bytes + 4096) for pool in pools)
    tier = Tier(-(-largest * 6 // 4096) * 4096 + 4096, rng.randint(1, 3), is_tmpfs)
    runs = []
    for pool in pools:
        sources, targets = rng.sample(range(pages), 5), rng.sample(range(pages), 5)
        offsets = tier.take(pool.layout, 5, rng.choice((4096, 4096, 1)))
        offsets[np.random.default_rng(seed).random(offsets.shape) < 0.15] = -1
        cut = rng.randint(0, 5)
        for run in (slice(cut), slice(cut, 5)):
            runs.append((pool, sources[run], targets[run], offsets[run]))
    rng.shuffle(runs)
    copier = open_copier([pool.layout for pool in pools], tier.host, layers)
    try:
        check_offload(rng, copier, tier, [(p, source, o) for p, source, _, o in runs])
        check_load(rng, copier, tier, [(p, target, o) for p, _, target, o in runs])
    finally:
        copier.close()


def as_moves(rng, runs):
    return [Move(p.layout, random_indices(rng, p, pages), offsets) for p, pages, offsets in runs]


def check_offload(rng, copier, tier, runs):
    before = {pool: pool.snapshot() for pool, _, _ in runs}
    expected = tier.bytes.copy()
    for pool, pages, offsets in runs:
        pool.expect_offload(before[pool], expected, pages, offsets)
    copier.offload(as_moves(rng, runs), copier.fence())
    assert np.array_equal(tier.bytes, expected), "wrong bytes in the tier after an offload"
    assert all(pool.equals(before[pool]) for pool in before), "an offload wrote to a pool"


def check_load(rng, copier, tier, runs):
    for pool, _, _ in runs:
        pool.fill(0xAB)
    expected = {pool: pool.snapshot() for pool, _, _ in runs}
    before = tier.bytes.copy()
    for pool, pages, offsets in runs:
        pool.expect_load(expected[pool], before, pages, offsets)
    moves = as_moves(rng, runs)
    copier.load(moves, copier.fence()).finish_or_raise()
    assert all(pool.equals(expected[pool]) for pool in expected), "wrong bytes after a load"
    assert np.array_equal(tier.bytes, before), "a load wrote to the tier"
    for move, (pool, pages, offsets) in zip(moves, runs, strict=True):
        read = copier.read_back(move)
        for row, part in np.ndindex(offsets.shape):
            assert np.array_equal(read[row, part], pool.stored(expected[pool], pages[row], part))


BAD_INDICES = {
    "beyond the pool": [0, 1, 2, 3, 24, 25, 26, 27],
    "far beyond": [0, 1, 2, 3, *range(1 << 40, (1 << 40) + 4)],
    "negative": [0, 1, 2, 3, -4, -3, -2, -1],
    "unaligned": [0, 1, 2, 3, 6, 7, 8, 9],
    "scattered": [0, 1, 2, 3, 4, 5, 7, 6],
}


def check_bad_indices(open_copier, device, slots):
    """The second page is bad: the load fails, writes to no other page, and the next one works."""
    pool, tier = plain_pool(device), Tier()
    offsets = tier.take(pool.layout, 2)
    copier = open_copier([pool.layout], tier.host, 4)
    try:
        expected = pool.snapshot()
        pool.expect_load(expected, tier.bytes, [0], offsets[:1])
        move = Move(pool.layout, torch.tensor(slots, device=device), offsets)
        load = copier.load([move], copier.fence())
        load.wait_layer(3)
        assert not load.finish() and load.error.reason == "bad_index"
        assert copier.load([pool.move([0], offsets[:1])], copier.fence()).finish()
        assert pool.equals(expected)
    finally:
        copier.close()
