"""The CUDA copier against streams that run work late, and against a driver that fails."""

import random
import sys
from contextlib import closing
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from tests.gpu.cases import BAD_INDICES, Tier, check_random_layout, plain_pool
from tests.gpu.races import RACES, run_race
from tests.support import fake_gpu
from tests.support.dma_offload import DmaOffload
from ucm.transfer import Move, TransferError, open_copier
from ucm.transfer.base import SCRATCH_BYTES
from ucm.transfer.cuda.copier import layer_groups
from ucm.transfer.cuda.gpu import Gpu, import_cupy
from ucm.transfer.cuda.launcher import Blocks
from ucm.transfer.selfcheck import selfcheck
from ucm.transfer.trial import TimingPool, fewest_blocks, measure_blocks


def fail_call(monkeypatch, owner, name, number):
    """Make the call with this number, counted from 1, raise."""
    real, calls = getattr(owner, name), []

    def call(*arguments):
        calls.append(arguments)
        if len(calls) == number:
            raise RuntimeError("cudaErrorMemoryAllocation")
        return real(*arguments)

    monkeypatch.setattr(owner, name, call)


@pytest.mark.parametrize(("race", "wait"), RACES.items())
def test_a_race_is_won_with_its_wait_and_lost_without(race, wait):
    assert run_race(fake_gpu.FakeGpu(), race)
    assert not run_race(fake_gpu.FakeGpu(), race, without=wait)


@pytest.mark.parametrize(
    "race", ["slow_writer_before_offload", "slow_reader_before_load", "indices_written_late"]
)
@pytest.mark.parametrize("path", ["cuda-bounce", "torch-on-gpu"], indirect=True)
def test_the_slower_paths_wait_for_both_streams_too(gpu, path, race, monkeypatch):
    monkeypatch.setattr("tests.gpu.races.Tier", lambda: Tier(is_tmpfs=path.is_tmpfs))
    gpu.open = path.open
    assert run_race(gpu, race)
    assert not run_race(gpu, race, without=RACES[race])


def test_a_batch_is_queued_without_waiting_in_one_launch_per_group(gpu, tier):
    pool = plain_pool(gpu.device, layers=32)
    moves = [pool.move([page], tier.take(pool.layout, 1)) for page in range(3)]
    with closing(gpu.open([pool.layout], tier.host, 32, copy_blocks=3)) as copier:
        before = pool.snapshot()
        gpu.launches, gpu.synchronisations, gpu.counters[:] = [], 0, 0
        allocations = len(gpu.cupy.runtime.allocations)
        load = copier.load(moves, copier.fence())
        load.wait_layer(0)
        assert gpu.launches == [("resolve", 1)] * 3 + [("scatter", 3)] * 8
        assert gpu.synchronisations == 0 and not load.done()
        assert len(gpu.cupy.runtime.allocations) == allocations
        gpu.api.current_stream().synchronize()
        assert list(map(torch.equal, pool.snapshot(), before)) == [False] * 2 + [True] * 62
        assert load.finish()
        assert list(gpu.counters) == [0, 2 * sum(move.size_bytes for move in moves) // 16, 0]


@pytest.mark.parametrize("indices_on_device", [True, False])
def test_a_burst_of_64_hits_neither_allocates_nor_waits(gpu, tier, monkeypatch, indices_on_device):
    pool = plain_pool(gpu.device, layers=1, pages=64)
    offsets, expected = tier.take(pool.layout, 64), pool.snapshot()
    pool.expect_load(expected, tier.bytes, range(64), offsets)
    moves = [pool.move([page], offsets[page : page + 1]) for page in range(64)]
    with closing(gpu.open([pool.layout], tier.host, 1)) as copier:
        monkeypatch.setattr(copier.gpu, "holds", lambda _: indices_on_device)
        gpu.synchronisations = 0
        with (
            mock.patch.object(gpu.cupy.runtime, "hostAlloc") as pinned_allocation,
            mock.patch("torch.empty") as device_allocation,
        ):
            loads = [copier.fence_and_load([move]) for move in moves]
        assert not pinned_allocation.called and not device_allocation.called
        assert gpu.synchronisations == 0 and not any(load.done() for load in loads)
        assert all(load.finish() for load in loads) and pool.equals(expected)


def test_copies_that_end_in_any_order_share_the_arena_and_give_it_back(gpu, tier, monkeypatch):
    monkeypatch.setattr("ucm.transfer.cuda.launcher._ARENA_CELLS", 64)
    rng, pool = random.Random(0), plain_pool(gpu.device, layers=1, pages=16)
    offsets, in_flight = tier.take(pool.layout, 16), []
    with closing(gpu.open([pool.layout], tier.host, 1)) as copier:
        allocations = len(gpu.cupy.runtime.allocations)
        for _ in range(200):
            pages = rng.sample(range(16), rng.randint(1, 3))
            move, is_good = pool.move(pages, offsets[pages]), rng.random() < 0.7
            move.indices[0] += not is_good
            in_flight.append((copier.fence_and_load([move]), move, is_good))
            while len(in_flight) > rng.randint(0, 4):
                load, move, is_good = in_flight.pop(rng.randrange(len(in_flight)))
                assert load.finish() == is_good
                assert not is_good or np.array_equal(copier.read_back(move), stored(tier, move))
        assert len(gpu.cupy.runtime.allocations) == allocations


def test_indices_on_the_cpu_are_checked_there_and_copy_the_same_bytes(gpu, pool, tier, monkeypatch):
    monkeypatch.setattr(Gpu, "holds", lambda *_: False)
    for seed in range(4):
        check_random_layout(gpu.open, gpu.device, seed)
    with closing(gpu.open([pool.layout], tier.host, 4)) as copier:
        before, offsets = pool.snapshot(), tier.take(pool.layout, 2)
        for slots in BAD_INDICES.values():
            load = copier.fence_and_load([Move(pool.layout, torch.tensor(slots), offsets)])
            assert not load.finish() and load.error.reason == "bad_index"
        assert pool.equals(before)


def test_a_load_does_not_wait_for_forward_work_queued_after_its_fence(gpu, pool, tier):
    with closing(gpu.open([pool.layout], tier.host, 4)) as copier:
        fence, ran = copier.fence(), []
        gpu.forward_stream.enqueue(lambda: ran.append(True))
        assert copier.load([pool.move([1], tier.take(pool.layout, 1))], fence).finish()
        assert not ran


@pytest.mark.parametrize("layers", [1, 2, 7, 8, 9, 32, 61, 126])
def test_layer_groups_cover_the_layers_in_order(layers):
    groups = layer_groups(layers)
    assert [layer for group in groups for layer in group] == list(range(layers))
    assert all(groups) and len(groups) <= 8 and len(groups[0]) == 1


def test_opening_launches_every_kernel_and_access_width(gpu, pool, tier):
    gpu.open([pool.layout], tier.host, 4).close()
    assert {name for name, _ in gpu.launches} == {"resolve", "scatter", "gather"}
    assert gpu.counters[1] and gpu.counters[2]


def test_each_chunk_is_registered_and_close_leaves_nothing(gpu, pool, tier):
    runtime, streams = gpu.cupy.runtime, []
    for _ in range(2):
        copier = gpu.open([pool.layout], tier.host, 4)
        assert runtime.registered == [(tier.host.address + at, n) for at, n in tier.host.chunks]
        copier.close()
        copier.close()
        assert not runtime.registered and not runtime.allocations
        streams.append(len(gpu.streams))
    assert streams[0] == streams[1]


@pytest.mark.parametrize("call", ["hostRegister", "pointerGetAttributes"])
def test_a_failed_registration_is_rolled_back(gpu, pool, tier, monkeypatch, capsys, call):
    fail_call(monkeypatch, gpu.cupy.runtime, call, 3)
    with closing(gpu.open([pool.layout], tier.host, 4)) as copier:
        assert copier.name == "cuda-bounce"
        assert len(gpu.cupy.runtime.ranges) >= 2 and not gpu.cupy.runtime.registered
    output = capsys.readouterr().out
    assert "cannot register chunk 3 of 3" in output
    assert "page tables" in output and "ulimit" not in output


def test_a_tier_outside_tmpfs_is_not_registered(gpu, pool, capsys):
    tier = Tier(is_tmpfs=False)
    gpu.open([pool.layout], tier.host, 4).close()
    assert not gpu.cupy.runtime.ranges and not gpu.cupy.runtime.allocations
    assert "not on tmpfs" in capsys.readouterr().out


def test_a_chunk_mapped_to_other_memory_falls_back_to_torch(gpu, pool, tier, capsys):
    runtime, elsewhere = gpu.cupy.runtime, np.zeros(1 << 20, np.uint8)
    real, second = runtime.pointerGetAttributes, tier.host.address + (1 << 20)
    stale = SimpleNamespace(devicePointer=elsewhere.ctypes.data)
    runtime.pointerGetAttributes = lambda ptr: stale if ptr == second else real(ptr)
    with closing(gpu.open([pool.layout], tier.host, 4)) as copier:
        assert copier.name == "torch"
    assert not runtime.registered and not runtime.allocations
    assert f"to the device gave wrong bytes at offset {1 << 20}" in capsys.readouterr().out


def test_a_gather_that_writes_nothing_is_caught(gpu, pool, tier):
    real = gpu.run_kernel
    gpu.run_kernel = lambda name, *arguments: name == "gather" or real(name, *arguments)
    with pytest.raises(TransferError, match=r"copy_path is cuda, but .* from the device"):
        gpu.open([pool.layout], tier.host, 4, "cuda")


def test_a_compile_failure_falls_back_to_torch(gpu, pool, tier, monkeypatch, capsys):
    fail_call(monkeypatch, gpu.cupy.nvrtc, "compileProgram", 1)
    with closing(gpu.open([pool.layout], tier.host, 4)) as copier:
        assert copier.name == "torch"
    output = capsys.readouterr().out
    assert "[W]" in output and "the compiler's log" in output


@pytest.mark.parametrize(("is_tmpfs", "call"), [(True, 1), (False, 2), (False, 3)])
def test_running_out_of_pinned_memory_leaks_none(gpu, pool, monkeypatch, is_tmpfs, call):
    fail_call(monkeypatch, gpu.cupy.runtime, "hostAlloc", call)
    tier = Tier(is_tmpfs=is_tmpfs)
    with closing(gpu.open([pool.layout], tier.host, 4)) as copier:
        assert copier.name == "torch"
    assert not gpu.cupy.runtime.registered and not gpu.cupy.runtime.allocations


def test_writes_have_stopped_when_a_launch_fails(gpu, pool, tier, monkeypatch):
    with closing(gpu.open([pool.layout], tier.host, 4)) as copier:
        fail_call(monkeypatch, copier.gpu, "launch", 3)
        moves = [pool.move([1], tier.take(pool.layout, 1))]
        load = copier.load(moves, copier.fence())
        assert not load.finish() and load.error.reason == "copy_error"
        at_failure = pool.snapshot()
        gpu.api.synchronize()
        assert pool.equals(at_failure)
        assert copier.load(moves, copier.fence()).finish()


def test_a_device_error_is_a_failed_load(gpu, pool, tier):
    with closing(gpu.open([pool.layout], tier.host, 4)) as copier:
        load = copier.load([pool.move([1], tier.take(pool.layout, 1))], copier.fence())
        gpu.counters[0] = 1
        assert not load.finish() and "IllegalAddress" in str(load.error)


@pytest.mark.parametrize(("filling", "blocks"), [(2, Blocks(2, 2)), (1024, Blocks(8, 4))])
def test_the_launch_shape_is_the_fewest_blocks_that_fill_the_link_up_to_a_limit(
    gpu, pool, tier, monkeypatch, filling, blocks
):
    assert fewest_blocks({2: 2.0, 4: 1.04, 8: 1.0, 16: 1.2}) == 4
    gpu.blocks_that_fill_the_link = filling
    with closing(gpu.open([pool.layout], tier.host, 4, copy_blocks=None)) as copier:
        assert copier.blocks == blocks
    assert not gpu.cupy.runtime.allocations


def test_the_tuner_times_128_mib_with_2_mib_of_device_memory(gpu):
    timed, real = set(), gpu.run_kernel

    def record(name, blocks, threads, words):
        if name == "resolve":
            real(name, blocks, threads, words)
        else:
            timed.add(words[3] * pool.layout.part_bytes)

    pool, gpu.run_kernel = TimingPool(gpu.device), record
    measure_blocks(Gpu(gpu.device, None, gpu.cupy, gpu.api), pool)
    assert timed == {128 << 20}
    assert pool.layout.buffers[0].view.untyped_storage().nbytes() == 2 << 20


def test_the_verdict_waits_for_no_copy_and_no_forward_pass(gpu, pool, tier):
    with closing(gpu.open([pool.layout], tier.host, 4)) as copier:
        before, ran = pool.snapshot(), []
        gpu.forward_stream.enqueue(lambda: ran.append("forward"))
        moves = [pool.move([page], tier.take(pool.layout, 1)) for page in (1, 2)]
        earlier, later = (copier.fence_and_load([move]) for move in moves)
        assert later.verdict() and earlier.verdict()
        assert not ran and not earlier.done() and pool.equals(before)
        assert later.finish() and later.verdict() and not pool.equals(before)


def test_each_stream_waits_once_for_a_group_of_layers(gpu, pool, tier, monkeypatch):
    with closing(gpu.open([pool.layout], tier.host, 4)) as copier:
        load = copier.fence_and_load([pool.move([1], tier.take(pool.layout, 1))])
        for stream in (gpu.forward_stream, gpu.api.current_stream()):
            awaited = []
            monkeypatch.setattr(stream, "wait_event", awaited.append)
            with gpu.api.stream(stream):
                for layer in (0, 0, 1, 0, 3, 2):
                    load.wait_layer(layer)
            assert awaited == [load.events[group] for group in (0, 1, 3)]


def test_after_the_verdict_the_reading_stream_is_behind_the_whole_load(gpu, pool, tier):
    with closing(gpu.open([pool.layout], tier.host, 4)) as copier:
        load = copier.fence_and_load([pool.move([1], tier.take(pool.layout, 1))])
        with gpu.api.stream(gpu.forward_stream):
            load.wait_layer(0)
        assert load.verdict()
        gpu.api.current_stream().synchronize()
        assert not load.done(), "the scheduler's own stream was made to wait"
        gpu.forward_stream.synchronize()
        assert load.done()


@pytest.mark.parametrize("reason", ["bad_index", "copy_error"])
def test_a_bad_verdict_comes_when_nothing_is_copying(gpu, pool, tier, reason):
    with closing(gpu.open([pool.layout], tier.host, 4)) as copier:
        move = pool.move([1, 2], tier.take(pool.layout, 2))
        if reason == "bad_index":
            move.indices[0] += 1
        load = copier.fence_and_load([move])
        gpu.counters[0] = reason == "copy_error"
        assert not load.verdict() and load.done() and load.error.reason == reason


@pytest.mark.parametrize("path", ["cuda", "cuda-bounce", "torch-on-gpu"], indirect=True)
def test_worker_threads_leave_a_graph_capture_alone(gpu, pool, copier):
    moves, fence = [pool.move([1], copier.tier.take(pool.layout, 1))], copier.fence()
    gpu.capturing = True
    copier.offload(moves, fence)
    assert gpu.driver.mode == 0
    if copier.name != "cuda":  # whose loads have no thread
        copier.load(moves, fence).finish_or_raise()
    gpu.capturing = False


@pytest.mark.parametrize("role", ["load", "offload"])
def test_the_bounce_path_queues_a_second_batch_before_it_waits(gpu, pool, monkeypatch, role):
    tier, pages, queued = Tier(is_tmpfs=False), [3, 1, 4, 0], []
    with closing(gpu.open([pool.layout], tier.host, 4)) as copier:
        copier._buffer_bytes = (
            pool.layout.parts * pool.layout.part_bytes // (4 if role == "load" else 1)
        )
        offsets, expected = tier.take(pool.layout, len(pages)), pool.snapshot()
        move, real = pool.move(pages, offsets), gpu.run_kernel
        gpu.launches.clear()
        gpu.run_kernel = lambda *arguments: queued.append(len(gpu.launches)) or real(*arguments)
        if role == "load":
            pool.expect_load(expected, tier.bytes, pages, offsets)
            assert copier.fence_and_load([move]).finish()
        else:
            copier.offload([move], copier.fence())
        assert queued[0] == 4, "two batches, each a `resolve` and a copy"
        assert pool.equals(expected) and np.array_equal(stored(tier, move), copier.read_back(move))


def stored(tier, move):
    return tier.bytes[move.offsets[..., None] + np.arange(move.layout.part_bytes)]


def test_the_offload_by_dma_stores_the_same_bytes(gpu, pool, tier):
    with (
        closing(gpu.open([pool.layout], tier.host, 4)) as copier,
        closing(DmaOffload(copier, [pool.layout], tier.host, buffer_bytes=1)) as dma,
    ):
        move = pool.move([3, 1, 4, 0], tier.take(pool.layout, 4))
        gpu.forward_stream.enqueue(lambda: pool.tensors[0].allocation.fill_(7))
        dma.offload([move], copier.fence())
        assert np.array_equal(stored(tier, move), copier.read_back(move))
        assert (stored(tier, move)[:, :, 0] == 7).all()


def test_registering_reports_its_progress_and_its_cost(gpu, pool, tier, monkeypatch, capsys):
    gpu.open([pool.layout], tier.host, 4).close()
    assert "Registering" not in capsys.readouterr().out
    monkeypatch.setattr("ucm.logger.logger.PROGRESS_INTERVAL_S", 0)
    with closing(gpu.open([pool.layout], tier.host, 4)) as copier:
        registered = sum(size for _, size in tier.host.chunks)
        assert copier.registration_cost.device_bytes == registered // 512
    output = capsys.readouterr().out
    assert output.count("Registering the RAM tier with the GPU") == len(tier.host.chunks)
    assert "Free GPU memory went from 81920 MiB to 81919 MiB" in output


def test_the_speed_is_measured_without_writing_the_pool_or_the_tier(path, pool):
    tier = Tier(is_tmpfs=path.is_tmpfs)
    before, bytes_before = pool.snapshot(), tier.bytes.copy()
    with closing(path.open([pool.layout], tier.host, 4)) as copier:
        assert copier.load_bytes_per_s > 0
    for offset in tier.host.scratch_offsets:
        bytes_before[offset : offset + SCRATCH_BYTES] = tier.bytes[offset : offset + SCRATCH_BYTES]
    assert pool.equals(before) and np.array_equal(tier.bytes, bytes_before)


@pytest.mark.parametrize(("version", "extra"), [("13.0", "cuda"), ("12.9", "cuda12")])
def test_without_cupy_the_warning_gives_the_command(
    gpu, pool, tier, monkeypatch, capsys, version, extra
):
    monkeypatch.setitem(sys.modules, "cupy.cuda", None)
    monkeypatch.setattr(torch.version, "cuda", version)
    monkeypatch.setattr(
        "ucm.transfer.paths.import_cupy", lambda _: import_cupy(torch.device("cuda"))
    )
    gpu.cupy = None
    with closing(gpu.open([pool.layout], tier.host, 4)) as copier:
        assert copier.name == "torch"
    output = capsys.readouterr().out
    assert f"CuPy is not installed: run `pip install cupy-cuda{version[:2]}x`" in output
    assert f'pip install ".[{extra}]"' in output


def test_a_named_path_that_cannot_work_is_refused(gpu, pool, tier):
    with pytest.raises(TransferError, match=r"not on an NVIDIA GPU.*set it to auto"):
        open_copier([pool.layout], tier.host, 4, copy_path="cuda")
    with pytest.raises(TransferError, match="CPU pools only"):
        gpu.open([pool.layout], tier.host, 4, "native")
    with pytest.raises(TransferError, match="copy_blocks must be from 1"):
        open_copier([pool.layout], tier.host, 4, copy_blocks=0)


def test_selfcheck_reports_the_path_and_why_it_is_not_the_fast_one(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("ucm.transfer.selfcheck._PAGES", {"cpu": 2})
    result = selfcheck()
    assert (result.device, result.path, result.problem) == ("cpu", "native", "")
    monkeypatch.setitem(sys.modules, "ucm.transfer._copy", None)
    result = selfcheck()
    assert result.path == "torch" and "pip install ." in result.problem
