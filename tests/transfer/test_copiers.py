"""The contract in base.py, on every path. The CUDA paths run the real kernels built for the CPU."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import torch

from tests.gpu import cases
from ucm.transfer import Move, TransferError, open_copier
from ucm.transfer.device import Device
from ucm.transfer.native import NativeCopier

CPU = torch.device("cpu")


def test_random_layouts_match_the_reference(path, long_run):
    for seed in range(400 if long_run else 40 if path.name in ("cuda", "native") else 10):
        cases.check_random_layout(path.open, CPU, seed, path.is_tmpfs)


@pytest.mark.parametrize(
    ("heads", "dim", "alignment", "workers"),
    [
        (1, 128, 4096, 0),
        (8, 128, 4096, 3),
        (20, 32, 4096, 1),
        (3, 160, 4096, 1),
        (3, 928, 4096, 1),
        (8, 128, 8, 1),
    ],
)
def test_copies_large_enough_for_streaming_stores(heads, dim, alignment, workers):
    pages = (5 << 20) // (4 * 64 * heads * dim * 2) + 1
    pool = cases.plain_pool(CPU, layers=2, pages=pages, page_size=64, heads=heads, dim=dim)
    tier, rng = cases.Tier(5 << 20), random.Random(0)
    offsets = tier.take(pool.layout, pages, alignment)
    offsets[1, 0] = -1
    with closing(NativeCopier([pool.layout], tier.host, 2, Device(CPU), workers)) as copier:
        cases.check_offload(rng, copier, tier, [(pool, rng.sample(range(pages), pages), offsets)])
        cases.check_load(rng, copier, tier, [(pool, rng.sample(range(pages), pages), offsets)])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_indices_may_be_strided_and_change_once_a_load_has_started(copier, pool, dtype):
    offsets = copier.tier.take(pool.layout, 2)
    stored = pool.move([0, 1], offsets)
    copier.offload([stored], copier.fence())
    indices = pool.indices([4, 2]).to(dtype).repeat_interleave(2)[::2]
    load = copier.fence_and_load([Move(pool.layout, indices, offsets)])
    indices.fill_(-1)
    assert load.finish()
    assert np.array_equal(copier.read_back(pool.move([4, 2], offsets)), copier.read_back(stored))


def test_copies_larger_than_one_batch(path, monkeypatch):
    monkeypatch.setattr("ucm.transfer.device.BATCH_BYTES", 600)
    monkeypatch.setattr("ucm.transfer.cuda.bounce.BATCH_BYTES", 600)
    monkeypatch.setattr("ucm.transfer.cuda.launcher._ARENA_CELLS", 2)
    for seed in range(4):
        cases.check_random_layout(path.open, CPU, seed, path.is_tmpfs)


@pytest.mark.parametrize("slots", cases.BAD_INDICES.values(), ids=cases.BAD_INDICES)
@pytest.mark.parametrize("path", ["native", "torch", "cuda"], indirect=True)
def test_bad_indices_fail_the_load_and_harm_nothing(path, slots):
    cases.check_bad_indices(path.open, CPU, slots)


def test_bad_moves_are_refused_before_anything_is_written(copier, pool):
    tier, layout, good = copier.tier, pool.layout, pool.indices([0])
    last = (1 << 20) - layout.part_bytes
    refused = [
        ("bad_offset", Move(layout, good, np.array([[4096, last + 1]]))),  # spans two chunks
        ("bad_offset", Move(layout, good, np.array([[4096, tier.host.size]]))),
        ("bad_offset", Move(layout, good, np.array([[4096, (1 << 63) - 1]]))),
        ("bad_offset", Move(layout, good, np.array([[4096, -2]]))),
        ("bad_shape", Move(layout, good, np.array([[4096]]))),
        ("bad_shape", Move(layout, good, np.array([[4096, 8192]], np.int32))),
        ("bad_shape", Move(layout, good[:3], np.array([[4096, 8192]]))),
        ("bad_shape", Move(layout, good.float(), np.array([[4096, 8192]]))),
        ("bad_pool", Move(cases.plain_pool(CPU).layout, good, np.array([[4096, 8192]]))),
    ]
    first = pool.move([1], np.array([[16384, last]]))
    pool_before, tier_before = pool.snapshot(), tier.bytes.copy()
    for reason, move in refused:
        load = copier.load([first, move], copier.fence())
        load.wait_layer(3)
        assert (load.finish(), load.done(), load.error.reason) == (False, True, reason)
        with pytest.raises(TransferError) as raised:
            copier.offload([first, move], copier.fence())
        assert raised.value.reason == reason
    assert pool.equals(pool_before) and np.array_equal(tier.bytes, tier_before)
    assert copier.load([first], copier.fence()).finish()


def test_an_offload_or_audit_of_bad_indices_raises(copier, pool):
    move = pool.move([6], copier.tier.take(pool.layout, 1))
    for action in (lambda: copier.offload([move], copier.fence()), lambda: copier.read_back(move)):
        with pytest.raises(TransferError, match="not whole pages"):
            action()


def test_an_empty_load_succeeds(copier, pool):
    for moves in ([], [pool.move([], np.empty((0, 2), np.int64))]):
        load = copier.load(moves, copier.fence())
        load.wait_layer(3)
        assert load.finish() and load.finish() and load.done()


def test_each_layer_is_there_after_its_wait(copier, pool, gpu):
    offsets, expected = copier.tier.take(pool.layout, 2), pool.snapshot()
    pool.expect_load(expected, copier.tier.bytes, [3, 1], offsets)
    load = copier.load([pool.move([3, 1], offsets)], copier.fence())
    for layer in range(4):
        load.wait_layer(layer)
        gpu.api.current_stream().synchronize()
        assert all(map(torch.equal, pool.snapshot()[: 2 * layer + 2], expected))
    assert load.finish() and load.elapsed_ms > 0


def test_the_native_wait_does_not_wait_for_later_layers(pool, tier):
    offsets, before = tier.take(pool.layout, 1), pool.snapshot()
    with closing(NativeCopier([pool.layout], tier.host, 4, Device(CPU), workers=0)) as copier:
        load = copier.load([pool.move([2], offsets)], copier.fence())
        load.wait_layer(1)
        assert list(map(torch.equal, pool.snapshot(), before)) == [False] * 4 + [True] * 4
        assert not load.done()


def test_a_native_load_proceeds_with_nobody_waiting(pool, tier):
    offsets, expected = tier.take(pool.layout, 1), pool.snapshot()
    pool.expect_load(expected, tier.bytes, [2], offsets)
    with closing(open_copier([pool.layout], tier.host, 4, copy_path="native")) as copier:
        load = copier.load([pool.move([2], offsets)], copier.fence())
        while not load.done():
            pass
        assert pool.equals(expected)


def test_threads_copy_at_once(copier, pool):
    def shuttle(source, target, offsets):
        for value in range(15):
            for buffer in pool.layout.buffers:
                buffer.view[source] = value + source
            copier.offload([pool.move([source], offsets)], copier.fence())
            assert copier.load([pool.move([target], offsets)], copier.fence()).finish()
            assert (copier.read_back(pool.move([target], offsets)) == value + source).all()

    offsets = [copier.tier.take(pool.layout, 1) for _ in range(3)]
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(shuttle, (0, 1, 2), (3, 4, 5), offsets))


def test_close_finishes_the_loads_in_flight_and_refuses_more(copier, pool):
    offsets, expected = copier.tier.take(pool.layout, 1), pool.snapshot()
    pool.expect_load(expected, copier.tier.bytes, [5], offsets)
    moves = [pool.move([5], offsets)]
    load = copier.load(moves, copier.fence())
    copier.close()
    assert load.done() and pool.equals(expected) and load.finish()
    assert copier.load(moves, copier.fence()).error.reason == "closed"
    with pytest.raises(TransferError, match="closed"):
        copier.offload(moves, copier.fence())


def test_opening_writes_only_to_the_scratch_pages(path, pool):
    tier = cases.Tier(is_tmpfs=path.is_tmpfs)
    pool_before, tier_before = pool.snapshot(), tier.bytes.copy()
    path.open([pool.layout], tier.host, 4).close()
    changed_pages = np.unique(np.flatnonzero(tier.bytes != tier_before) // 4096 * 4096)
    assert list(changed_pages) == tier.host.scratch_offsets
    assert pool.equals(pool_before)
