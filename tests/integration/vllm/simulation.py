"""vLLM's real scheduler and ucm's real connector, with workers that stamp blocks for a model.

It reaches ucm only as vLLM does, and ucm takes its settings from the environment. Whenever a
request starts or resumes, each block that the model would read must have the right stamp.
"""

import itertools
import os
import random
import time
import zlib
from collections import Counter, deque
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import numpy as np
from vllm import SamplingParams
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_planning import get_kv_cache_config_from_groups
from vllm.v1.core.sched import scheduler
from vllm.v1.engine import core
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request

from tests.integration.vllm.stamps import NOTHING, StampedCache, heads_of, tokens_of
from ucm.integration.vllm.hosts import place_in

GIVE_UP_S = 120


@dataclass(eq=False)
class Turn:
    """The prompt is the first tokens of `text`, and the answer those after it."""

    text: list
    prompt_tokens: int
    answer_tokens: int = 2
    may_store: bool = True
    hit_tokens: int | None = None  # from vLLM's own cache and from ucm
    _digests: dict = field(default_factory=dict)

    def digest(self, tokens):
        if not self._digests:
            self._bytes = memoryview(np.array(self.text, np.int32)).cast("B")
        if tokens not in self._digests:
            self._digests[tokens] = zlib.crc32(self._bytes[: 4 * tokens])
        return self._digests[tokens]


class Simulation:
    """`model_heads(layer)` is the number of KV heads that the whole model has in that layer.

    `hosts` has the variables of each rank's host. By default all ranks are on this one.
    """

    def __init__(
        self,
        config,
        groups,
        blocks,
        model_heads,
        ranks=1,
        kernel_blocks=None,
        is_whole=False,
        hosts=None,
    ):
        self.config, self.groups, self.counts = config, groups, Counter()
        cache = get_kv_cache_config_from_groups(config, groups, blocks)
        config.cache_config.num_gpu_blocks = blocks
        config.cache_config.block_size = min(g.block_size for g in groups if g.prefix_cacheable)
        self.page_size, hash_size = kv_cache_utils.resolve_kv_cache_block_sizes(cache, config)
        cache.hash_block_size = hash_size
        cache.cache_hit_alignment_tokens = core.resolve_cache_hit_alignment_tokens(
            cache, config, self.page_size, hash_size
        )
        kv_cache_utils.init_none_hash(sha256)
        lookahead = config.num_hash_lookahead_tokens
        self._hasher = kv_cache_utils.get_request_block_hasher(hash_size, sha256, lookahead)
        layout = config.cache_config.get_resolved_kv_cache_layout()
        specs = {name: spec for group in groups for name, spec in group.kv_cache_specs.items()}
        self._caches, self._workers = [], []
        for rank in range(ranks):
            heads = {}
            for name, spec in specs.items():
                tokens = tokens_of(spec, rank, config.parallel_config)
                heads[name] = [(n, tokens) for n in heads_of(spec, rank, ranks, model_heads(name))]
            self._caches.append(StampedCache(cache, layout, kernel_blocks, heads, is_whole))
            tensors = self._caches[-1].tensors
            self._workers.append(_worker(config, cache, tensors, rank, hosts or [{}] * ranks))
        # The budget for images would need the model's processor.
        with mock.patch.object(scheduler, "MultiModalBudget", return_value=None):
            self.scheduler = config.scheduler_config.get_scheduler_cls()(
                vllm_config=config,
                kv_cache_config=cache,
                structured_output_manager=mock.MagicMock(should_advance=lambda *_, **__: False),
                block_size=self.page_size,
                hash_block_size=hash_size,
            )
        tables = self.scheduler.kv_cache_manager.coordinator.single_type_managers
        self._spans = [table.block_size for table in tables]  # over all the ranks of a block
        reports = {(0, n): each.get_handshake_metadata() for n, each in enumerate(self._workers)}
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(reports)
        self._aggregator = KVOutputAggregator(ranks)
        self._random, self._numbers = random.Random(0), itertools.count()
        self._turns, self._positions = {}, {}
        self._used_blocks = [set() for _ in groups]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for connector in (*self._workers, self.scheduler.connector):
            connector.shutdown()

    def text(self, tokens):
        return [self._random.randrange(5, 500) for _ in range(tokens)]

    def run(self, *turns, between_steps=lambda: None):
        """Serves them all at once, until ucm has stored what it wants. Returns their hits."""
        for turn in turns:
            rid = f"r{next(self._numbers)}"
            wishes = {"kv_transfer_params": {"ucm": {"store": turn.may_store}}}
            params = SamplingParams(max_tokens=turn.answer_tokens, extra_args=wishes)
            prompt, self._turns[rid] = turn.text[: turn.prompt_tokens], turn
            request = Request(rid, prompt, params, None, block_hasher=self._hasher)
            self.scheduler.add_request(request)
        in_flight, deadline = deque(), time.monotonic() + GIVE_UP_S
        while in_flight or self.scheduler.has_requests():
            assert time.monotonic() < deadline, "the requests do not end"
            if is_busy := self.scheduler.has_requests():
                step = self.scheduler.schedule()
                in_flight.append((step, self._execute(step)))
            if not is_busy or len(in_flight) >= self.config.max_concurrent_batches:
                self.scheduler.update_from_output(*in_flight.popleft())
            between_steps()
        return [turn.hit_tokens for turn in turns]

    def flush(self, preempts=False):
        """Empties vLLM's own cache as its HTTP route does, and wipes the stamps."""
        executor = SimpleNamespace(collective_rpc=self._call_workers)
        engine = SimpleNamespace(scheduler=self.scheduler, model_executor=executor)
        engine.reset_encoder_cache = self.scheduler.reset_encoder_cache
        assert core.EngineCore.reset_prefix_cache(engine, preempts)
        for number, blocks in enumerate(self._used_blocks):
            self._write(number, dict.fromkeys(blocks, NOTHING))
            blocks.clear()

    def _call_workers(self, function, args):
        def call(worker):
            with mock.patch.object(kv_transfer_state, "_KV_CONNECTOR_AGENT", worker):
                return function(None, *args)

        return list(map(call, self._workers))

    def _execute(self, step):
        for rid in step.preempted_req_ids or ():
            self._positions.pop(rid, None)
            self.counts["preemptions"] += 1
        for cache, copy in itertools.product(self._caches, step.kv_cache_block_copies or ()):
            cache.copy(copy.src_block_id, copy.dst_block_id)
        for worker in self._workers:
            worker.handle_preemptions(step.kv_connector_metadata)
            worker.bind_connector_metadata(step.kv_connector_metadata)
        rids = list(step.num_scheduled_tokens)
        sampled = [self._forward(rid, step) for rid in rids]
        self.counts["largest batch"] = max(self.counts["largest batch"], len(rids))
        if not rids:
            time.sleep(0.001)  # The copies need the GIL.
        outputs = [
            ModelRunnerOutput(
                req_ids=rids, sampled_token_ids=sampled, kv_connector_output=_end_step(worker, step)
            )
            for worker in self._workers
        ]
        return self._aggregator.aggregate(outputs)

    def _forward(self, rid, step):
        """Stamps the blocks of a request's new tokens, and returns the tokens that it samples."""
        turn, request = self._turns[rid], self.scheduler.requests[rid]
        tables = self.scheduler.kv_cache_manager.get_block_ids(rid)
        count = step.num_scheduled_tokens[rid]
        if rid not in self._positions:
            start = self._positions[rid] = request.num_computed_tokens - count
            turn.hit_tokens = start if turn.hit_tokens is None else turn.hit_tokens
            turn.known_tokens = request.num_tokens
            self._check(turn, tables, start)
        rejected = self._random.randint(0, len(step.scheduled_spec_decode_tokens.get(rid, ())))
        self.counts["rejected drafts"] += rejected
        start = self._positions[rid]
        end = self._positions[rid] = start + count - rejected
        for number, (group, table) in enumerate(zip(self.groups, tables, strict=True)):
            if group.manager_cls is managers.MambaManager:
                held = self._states(number, rid, start, end)
            else:
                size = self._spans[number]
                columns = range(start // size, -(-end // size))
                held = {column: min(end, (column + 1) * size) for column in columns}
            # Block 0 is vLLM's null block, which nothing is written to.
            self._write(number, {table[c]: turn.digest(n) for c, n in held.items() if table[c]})
        for number, states in (getattr(step, "mamba_prefill_checkpoints", None) or {}).items():
            if rid in states:  # The prefill kernel writes one state from inside its chunk.
                tokens, block = states[rid]
                self._write(number, {block: turn.digest(start + tokens)})
        return turn.text[max(start + 1, turn.known_tokens) : end + 1]

    def _states(self, number, rid, start, end):
        """By column, the tokens before each recurrent state that a step leaves."""
        size = self.groups[number].block_size
        last = (end - 1) // size
        held = {last: end}
        if start >= self._turns[rid].known_tokens and start < last * size:
            held[last - 1] = last * size  # Accepted drafts have crossed into a new block.
        manager = self.scheduler.kv_cache_manager.coordinator.single_type_managers[number]
        tokens, column = getattr(manager, "_checkpoints", {}).get(rid, (0, 0))  # before 0.36
        if start < tokens < end:
            held[column] = tokens
        return held

    def _write(self, number, digests):
        self._used_blocks[number].update(digests)
        for cache in self._caches:
            cache.write(number, list(digests), list(digests.values()))

    def _check(self, turn, tables, hit):
        """Also checks the blocks that the model would not read, since vLLM may cache them."""
        for number, (group, table) in enumerate(zip(self.groups, tables, strict=True)):
            size, first = self._spans[number], _first_read(group, hit, turn.known_tokens)
            is_state = group.manager_cls is managers.MambaManager
            end = -(-hit // size) if is_state else hit // size
            assert all(table[first // size : end]), f"group {number} lacks blocks before {hit}"
            columns = [column for column in range(end) if table[column]]
            blocks = [table[column] for column in columns]
            digests = [turn.digest(min(hit, (column + 1) * size)) for column in columns]
            self._used_blocks[number].update(blocks)
            self.counts["checked blocks"] += len(blocks)
            for rank, cache in enumerate(self._caches):
                wrong = cache.wrong_layers(number, blocks, digests)
                assert not wrong, f"rank {rank} has wrong KV in {wrong[0]}, in a hit of {hit}"


def _first_read(group, hit, request_tokens):
    """The first token whose KV the model reads after a hit."""
    params = group.manager_config.params
    match group.manager_cls:
        case managers.FullAttentionManager:
            return 0
        case managers.SlidingWindowManager:
            return max(0, hit + 1 - params.sliding_window)
        case managers.DFlashSlidingWindowManager:
            return max(0, request_tokens + 1 - params.sliding_window)
        case managers.ChunkedLocalAttentionManager:
            return hit - hit % params.attention_chunk_size
        case managers.MambaManager:
            return max(0, hit - 1)
    raise NotImplementedError(group.manager_cls)


def _worker(config, cache_config, tensors, rank, hosts):
    ranks, names = len(hosts), list(map(str, hosts))
    tp = SimpleNamespace(rank_in_group=rank, world_size=ranks, is_first_rank=rank == 0)
    pp = SimpleNamespace(rank_in_group=0, world_size=1, is_first_rank=True)
    place = place_in([names], 0, rank)
    with (
        mock.patch.multiple(parallel_state, _TP=tp, _PP=pp),
        mock.patch("ucm.integration.vllm.worker.find_place", return_value=place),
        mock.patch.dict(os.environ, hosts[rank]),
    ):
        worker = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache_config)
        worker.register_kv_caches(tensors)
    worker.get_handshake_metadata().host += " away" * place.is_away
    return worker


def _end_step(worker, step):
    worker.start_load_kv(None)
    worker.wait_for_save()
    results = worker.get_transfer_results(step.finished_req_ids)
    assert not results.failed_recving, "a load has failed"
    output = KVConnectorOutput(
        finished_sending=results.finished_sending,
        finished_recving=results.finished_recving,
        kv_connector_worker_meta=worker.build_connector_worker_meta(),
    )
    worker.clear_connector_metadata()
    return output


def compare_with_own_cache(simulation, lengths):
    """Follows up conversations of these (prompt, answer) lengths, all at once, in four ways.

    Each hit in ucm must be as long as the hit in vLLM's own cache, and cover a repeated prompt.
    Returns the hits of the repeated prompts.
    """

    def follow_ups(through_ucm):
        rounds = [[], [], [], [], []]
        for prompt, answer in lengths:
            text = simulation.text(prompt + answer + 100)
            branch = text[: prompt * 2 // 3] + simulation.text(prompt // 3 + 100)
            rounds[0].append(Turn(text, prompt, answer, may_store=through_ucm))
            rounds[1].append(Turn(text, prompt, may_store=False))
            rounds[2].append(Turn(text, prompt + answer + 30, may_store=False))
            rounds[3].append(Turn(branch, prompt, may_store=False))
            rounds[4].append(Turn(text, prompt, may_store=False))
        simulation.flush()
        assert not any(simulation.run(*rounds[0]))
        hits = []
        for turns in rounds[1:]:
            if through_ucm and turns is not rounds[4]:  # That one begins on the device.
                simulation.flush()
            hits += simulation.run(*turns)
        return hits

    own, restored = follow_ups(False), follow_ups(True)
    ways = "the same prompt", "the next turn", "a branch", "the same prompt beside a branch"
    page, held_back = simulation.page_size, max(1, simulation.config.num_hash_lookahead_tokens)
    for number, (prompt, answer) in enumerate(lengths * 4):
        way = ways[number // len(lengths)]
        least = (prompt - held_back) // page * page if "same" in way else 0
        least = max(least, own[number] // page * page)
        assert restored[number] >= least, (
            f"after {prompt} + {answer} tokens, {way} hit {restored[number]}, not {least}"
        )
    return restored[: len(lengths)]
