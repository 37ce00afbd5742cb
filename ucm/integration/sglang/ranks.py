"""Where this scheduler stands among the ranks, and how it agrees with those of its replica."""

from __future__ import annotations

import contextlib
import mmap
import os
import secrets
import signal
import sys
from array import array
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from sglang.srt.runtime_context import get_parallel

from ucm.integration.patching import Original
from ucm.integration.plugin import Refusal
from ucm.integration.sglang._ballot import Ballot
from ucm.ranks import Ranks

_MIN = torch.distributed.ReduceOp.MIN


def current_ranks() -> Ranks:
    parallel = get_parallel()
    on_host, stages_on_host = tp_ranks_on_host(), max(1, parallel.pp_size // parallel.nnodes)
    stage = parallel.pp_rank if parallel.pp_size > 1 else 0
    first_on_host = parallel.tp_rank % on_host == 0
    first_in_stage = parallel.attn_tp_rank == 0 and parallel.attn_cp_rank == 0
    if parallel.attn_dp_size > 1:  # SGLang's dp_rank then repeats attn_dp_rank.
        dp_rank, replicas = 0, max(1, on_host // parallel.attn_tp_size)
    else:
        dp_rank, replicas = parallel.dp_rank or 0, parallel.dp_size
    return Ranks(
        dp_rank=dp_rank,
        attn_dp_rank=parallel.attn_dp_rank or 0,
        tp_rank=stage * parallel.tp_size + parallel.tp_rank,
        is_designated=first_in_stage and stage == 0,
        is_first_in_replica_on_host=first_in_stage or first_on_host,
        is_first_on_host=first_on_host and dp_rank == stage % stages_on_host == 0,
        replicas_on_host=replicas * stages_on_host,
    )


def tp_ranks_on_host() -> int:
    """SGLang spreads the stages of a pipeline over the hosts first, and then each stage's ranks."""
    parallel = get_parallel()
    return max(1, parallel.tp_size // max(1, parallel.nnodes // parallel.pp_size))


class Replica:
    """The ranks that share one radix tree.

    Its methods are collectives on SGLang's own CPU group: every rank must call them in the same
    order, on the scheduler thread. With one rank they cost nothing, and after `share_memory` the
    votes of ranks on one host take microseconds.

    In a pipeline each stage has its own tree. `all_stages` joins them, which is safe only at
    start-up: later on, a stage that waits for the next one never sends it the batch it waits for.
    """

    def __init__(self, params: Any, all_stages: bool = False) -> None:
        groups = [params.attn_tp_cache_group, params.tp_cache_group]
        if all_stages and params.pp_size > 1:
            groups = [get_parallel().world_group.cpu_group]
        shared = [g for g in groups if g is not None and torch.distributed.get_world_size(g) > 1]
        self._group = shared[0] if shared else None
        self._ballot: Ballot | None = None
        self.is_alone = self._group is None
        # Other trees then step in time with this one, and may be busy while this one is idle.
        self.paces_others = params.pp_size > 1 or get_parallel().attn_dp_size > 1

    def share_memory(self) -> None:
        """Lets the ranks vote without the network, if all of them can map one file."""
        if self._group is None:
            return
        rank, ranks = self._group.rank(), self._group.size()
        path = self.gather(f"/dev/shm/ucm-votes-{secrets.token_hex(16)}")[0]
        size_bytes = Ballot.size_bytes(ranks)
        memory = _map(path, size_bytes, os.O_CREAT | os.O_EXCL) if rank == 0 else None
        try:
            if self.gather(memory is not None)[0] and rank > 0:
                memory = _map(path, size_bytes, 0)
            if all(self.gather(memory is not None)) and memory is not None:
                self._ballot = Ballot(memory, rank, ranks)
        finally:
            with contextlib.suppress(OSError):
                os.unlink(path)

    def close(self) -> None:
        self._ballot = None

    def all_reduce(self, original: Original, tree: Any, tensor: torch.Tensor, op: Any) -> None:
        """Around the tree's own votes: on a hit's length, a load's verdict and ended offloads."""
        if self._ballot is None or op is not _MIN or not self._ballot.minimum(tensor.numpy()):
            original(tree, tensor, op)

    def agree_on_hit(
        self, original: Original, wrapper: Any, lengths: list[int], **pages: int
    ) -> tuple[int, int]:
        """Around SGLang's vote for the longest hit that all ranks have, and that any has.

        It votes on each page. Without windows a hit can end anywhere, so one number says as much.
        """
        if len(wrapper._components) > 1 or pages["device_hit_pages"]:
            return original(wrapper, lengths, **pages)
        ours = lengths[-1] if lengths else 0
        least, most = self.minimum([ours, -ours])
        return least, -most

    def all_true(self, votes: Sequence[bool]) -> Sequence[bool]:
        """For each position, whether every rank said True."""
        return [bool(vote) for vote in self.minimum(votes)]

    def minimum(self, votes: Sequence[int]) -> Sequence[int]:
        """For each position, the least that any rank said."""
        if self._group is None:
            return votes
        least = array("i", votes)
        if self._ballot is None or not self._ballot.minimum(least):
            torch.distributed.all_reduce(torch.asarray(least, dtype=torch.int), _MIN, self._group)
        return least

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, in rank order. For start-up: it pickles."""
        if self._group is None:
            return [value]
        values = [None] * torch.distributed.get_world_size(self._group)
        torch.distributed.all_gather_object(values, value, self._group)
        return values

    def stop(self, problem: str) -> NoReturn:
        """Ends start-up with one message, and without hanging the launcher."""
        refusal, parallel, ranks = Refusal(problem), get_parallel(), current_ranks()
        has_siblings = parallel.dp_size > 1
        if self.is_alone and not has_siblings:
            raise refusal
        if ranks.is_first_on_host if parallel.pp_size > 1 else ranks.is_first_in_replica_on_host:
            print(refusal, file=sys.stderr, flush=True)
        self.gather(None)  # The first rank to exit gets the others killed.
        if has_siblings:
            # The DP controller would wait for this replica for ever. SGLang reports a crash alike.
            os.kill(os.getppid(), signal.SIGQUIT)
        raise SystemExit(1)


def _map(path: str, size_bytes: int, flags: int) -> mmap.mmap | None:
    """None on another host, in a container with a /dev/shm of its own, or if that is full."""
    try:
        with open(os.open(path, os.O_RDWR | os.O_NOFOLLOW | flags, 0o600), "rb") as file:
            os.posix_fallocate(file.fileno(), 0, size_bytes)
            return mmap.mmap(file.fileno(), size_bytes)
    except OSError:
        return None
