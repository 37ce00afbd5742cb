"""Votes between real processes, which have a Gloo group and may share memory."""

import contextlib
import multiprocessing
import os
import random
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from ucm.integration.sglang import ranks

RANKS = 3
MIN, MAX = torch.distributed.ReduceOp.MIN, torch.distributed.ReduceOp.MAX


def on_ranks(tmp_path, script, apart=None):
    """What `script(replica, rank)` returns on each rank, with its number of Gloo all-reduces."""

    def run(rank, pipe):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        address = (tmp_path / "ranks").as_uri()
        torch.distributed.init_process_group("gloo", address, world_size=RANKS, rank=rank)
        group = torch.distributed.group.WORLD
        ranks.get_parallel = lambda: SimpleNamespace(attn_dp_size=1)
        params = SimpleNamespace(attn_tp_cache_group=group, tp_cache_group=None, pp_size=1)
        replica = ranks.Replica(params)
        no_room = mock.patch("os.posix_fallocate", side_effect=OSError)
        with no_room if rank == apart else contextlib.nullcontext():
            replica.share_memory()
        mapped = Path("/proc/self/maps").read_text().splitlines()
        assert all(line.endswith("(deleted)") for line in mapped if "ucm-votes" in line)
        torch.distributed.all_reduce = gloo = mock.Mock(wraps=torch.distributed.all_reduce)
        pipe.send((script(replica, rank), gloo.call_count))

    fork, started = multiprocessing.get_context("fork"), []
    try:
        for rank in range(RANKS):
            ours, theirs = fork.Pipe()
            with theirs:
                started.append((fork.Process(target=run, args=(rank, theirs)), ours))
                started[-1][0].start()
        return [pipe.recv() for _, pipe in started]
    finally:
        for process, _ in started:
            process.kill()
            process.join()


def votes_of(rank, turn):
    rng = random.Random(RANKS * turn + rank)
    return [rng.randrange(-9, 9) for _ in range(1 + turn % 5)]


def least(turns):
    return [
        list(map(min, *(votes_of(rank, turn) for rank in range(RANKS)))) for turn in range(turns)
    ]


def test_ranks_on_one_host_need_no_network_until_one_is_late(tmp_path):
    def script(replica, rank):
        agreed = []
        for turn in range(2000):
            while (rank, turn) == (1, 1000) and not (tmp_path / "called off").exists():
                time.sleep(0.01)
            if (rank, turn) == (0, 1000):
                note = (tmp_path / "called off").touch
                torch.distributed.all_reduce.side_effect = lambda *_, n=note: n() or mock.DEFAULT
            agreed.append(list(replica.minimum(votes_of(rank, turn))))
        return agreed

    agreed, gloo_rounds = zip(*on_ranks(tmp_path, script), strict=True)
    assert agreed == (least(2000),) * RANKS
    assert len(set(gloo_rounds)) == 1 and 1 <= gloo_rounds[0] < 1000


@pytest.mark.parametrize("apart", [0, 2])
def test_all_use_the_network_if_one_cannot_share_memory(tmp_path, apart):
    def script(replica, rank):
        return [list(replica.minimum(votes_of(rank, turn))) for turn in range(5)]

    assert on_ranks(tmp_path, script, apart) == [(least(5), 5)] * RANKS


def test_the_trees_votes_have_any_shape_size_and_operation(tmp_path):
    def script(replica, rank):
        def original(tree, tensor, op):
            torch.distributed.all_reduce(tensor, op)

        cases = [((), torch.int, MIN), ((2, 3), torch.int64, MIN), ((9000,), torch.int, MIN)]
        results = []
        for shape, dtype, op in [*cases, ((2,), torch.float, MIN), ((2,), torch.int, MAX)]:
            replica.all_reduce(
                original, None, tensor := torch.full(shape, 5 + rank, dtype=dtype), op
            )
            results.append(set(tensor.flatten().tolist()))
        return results

    for found, gloo_rounds in on_ranks(tmp_path, script):
        assert found == [{5}, {5}, {5}, {5}, {7}] and gloo_rounds >= 3


def test_a_dead_rank_fails_the_vote_of_the_others(tmp_path):
    def script(replica, rank):
        if rank == 1:
            return None
        with pytest.raises(RuntimeError) as failure:
            replica.minimum([1])
        return "gloo" in str(failure.value)

    assert on_ranks(tmp_path, script) == [(True, 1), (None, 0), (True, 1)]
