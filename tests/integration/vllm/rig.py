"""Drives ucm's scheduler and workers with vLLM's own block manager and cache tensors.

No model runs: a step paints each block with a pattern that depends on its layer, its place and the
global number of each head. The workers copy through the host build of the CUDA kernels.
"""

import itertools
import math
import time
import zlib
from types import SimpleNamespace
from unittest import mock

import torch
from vllm import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_planning import get_kv_cache_config_from_groups
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.kv_cache_interface import KVCacheGroup, KVCacheLayout, MambaSpec
from vllm.v1.request import Request
from vllm.v1.worker.utils import allocate_kv_cache

from tests.support.fake_gpu import FakeGpu
from ucm.identity import Namespace
from ucm.integration.vllm import ucm_connector, worker
from ucm.integration.vllm.identity import NoIdentity
from ucm.integration.vllm.metrics import Recorder
from ucm.transfer import paths

BLOCKS = 64
POISON = 0x5A
init_none_hash(sha256)
_numbers = itertools.count()


def _config(layout, layers, replicas):
    cache = SimpleNamespace(
        get_resolved_kv_cache_layout=lambda: KVCacheLayout[layout],
        prefix_cache_retention_interval=0,
        kv_cache_size_tokens=0,
    )
    return SimpleNamespace(
        cache_config=cache,
        attention_config=SimpleNamespace(hisparse_config=None),
        compilation_config=SimpleNamespace(static_forward_context=layers),
        device_config=None,
        lora_config=None,
        scheduler_config=SimpleNamespace(enable_chunked_prefill=False),
        model_config=SimpleNamespace(served_model_name="tiny", quantization=None, hf_config=None),
        parallel_config=SimpleNamespace(
            cp_kv_cache_interleave_size=1,
            data_parallel_index=0,
            data_parallel_rank_local=0,
            data_parallel_size=replicas,
            data_parallel_size_local=replicas,
            decode_context_parallel_size=1,
            distributed_executor_backend="mp",
            nnodes_within_dp=1,
            node_rank=0,
        ),
    )


def _identity(config, settings, pool, ingredients):
    identity = NoIdentity()
    identity.namespace = Namespace.of("model", ingredients)
    return identity


class Rank:
    def __init__(self, engine, number, settings, kernel_block):
        self.number, self.gpu = number, FakeGpu()
        sizes = kernel_block and [kernel_block] * len(engine.cache_config.kv_cache_groups)
        layout = engine.config.cache_config.get_resolved_kv_cache_layout()
        self.tensors = allocate_kv_cache(engine.cache_config, torch.device("cpu"), layout, sizes)
        storage = next(iter(self.tensors.values())).untyped_storage()
        self.bytes = torch.empty(0, dtype=torch.uint8).set_(storage)
        self.recorder = Recorder("tiny", "WORKER")
        self.worker = worker.Worker(engine.config, engine.cache_config, settings, self.recorder)
        tp = SimpleNamespace(rank_in_group=number, world_size=engine.tp, is_first_rank=not number)
        pp = SimpleNamespace(rank_in_group=0, world_size=1, is_first_rank=True)
        with (
            mock.patch.multiple(worker, get_tp_group=lambda: tp, get_pp_group=lambda: pp),
            mock.patch.object(paths, "Paths", self._fake_paths),
        ):
            self.worker.open(self.tensors)

    def _fake_paths(self, layouts, host, num_layers, *_):
        return SimpleNamespace(open=lambda _: self.gpu.open(layouts, host, num_layers, "cuda"))


class Engine:
    """`groups` is a list of {layer name: vLLM's layer config}, and `heads` the model's KV heads.

    `dp` is the number of replicas that step together.
    """

    def __init__(
        self,
        groups,
        settings,
        layout="LBNHC",
        tp=1,
        dp=1,
        heads=4,
        kernel_block=None,
        events=False,
        heads_in_0_2=None,
    ):
        backend = SimpleNamespace(get_name=lambda: "any")
        layer = SimpleNamespace(ucm_heads=heads, get_attn_backend=lambda: backend)
        layer.ucm_heads_in_0_2 = heads if heads_in_0_2 is None else heads_in_0_2
        self.tp, self.heads = tp, heads
        self.config = _config(layout, {name: layer for group in groups for name in group}, dp)
        groups = [KVCacheGroup.from_layers(group) for group in groups]
        self.cache_config = get_kv_cache_config_from_groups(self.config, groups, BLOCKS)
        self.page_size = math.lcm(*(group.block_size for group in groups))
        self._hash_size = math.gcd(*(group.block_size for group in groups))
        self.ranks = [Rank(self, number, settings, kernel_block) for number in range(tp)]
        self._settings, self.scheduler = settings, None
        self._has_events, self.recorder = events, Recorder("tiny", "SCHEDULER")

    def __enter__(self):
        self.manager = KVCacheManager(
            kv_cache_config=self.cache_config,
            max_model_len=4096,
            scheduler_block_size=self.page_size,
            hash_block_size=self._hash_size,
            enable_kv_cache_events=self._has_events,
        )
        reports = [rank.worker.handshake for rank in self.ranks]
        with mock.patch.object(ucm_connector, "Identity", _identity):
            self.scheduler = ucm_connector.open_scheduler(
                self.config, self.manager, self._settings, reports, self.recorder
            )
        return self

    def __exit__(self, *_):
        self.scheduler.cache.close()
        for rank in self.ranks:
            rank.worker.close()

    def compute(self, tokens, answer=(), wishes=None):
        """Prefills all whole pages in one step, and then goes on token by token to `answer`'s end.

        The GPU is late: the copies must wait for it.
        """
        request = self._arrive(tokens, wishes)
        count = (len(tokens) - 1) // self.page_size * self.page_size
        assert self.scheduler.match(request, 0) == 0
        self.manager.allocate_slots(request, count)
        self.scheduler.admit(request, self._tables(request), 0)
        self._step(request, count)
        for token in answer:
            count = request.num_tokens - request.num_computed_tokens
            self.manager.allocate_slots(request, count)
            self._step(request, count)
            request.append_output_token_ids(token)
        self._leave(request)

    def _step(self, request, count):
        plan = self._plan({request.request_id: count} if count else {})
        request.num_computed_tokens += count
        for rank in self.ranks if plan.saves else ():
            rank.gpu.forward_stream.enqueue(lambda rank=rank: self._paint(rank, request))
            rank.worker.start_saves(plan)
            rank.worker.cache.copies.drain()
            self.scheduler.saves.acknowledge(rank.worker.ended_saves())

    def saves_after_a_sibling(self, tokens, is_async):
        """The saves of a prompt's last step, if another connector loads all its whole pages."""
        request, loaded = self._arrive(tokens), len(tokens) // self.page_size * self.page_size
        rest = len(tokens) - loaded
        self.scheduler.match(request, 0)
        self.manager.allocate_slots(request, rest, num_external_computed_tokens=loaded)
        self.scheduler.admit(request, self._tables(request), 0)
        request.num_computed_tokens = loaded
        if is_async:  # vLLM asks again once the load has succeeded.
            self.scheduler.admit(request, self._tables(request), 0)
        return self._plan({request.request_id: rest}).saves

    def plan_load(self, *prompts):
        """The plan of a step that admits these prompts' hits and computes nothing."""
        for tokens in prompts:
            self._admit_hit(self._arrive(tokens))
        return self._plan({})

    def _admit_hit(self, request):
        while (count := self.scheduler.match(request, 0)) is None:
            time.sleep(0.001)  # Its pages are being read.
        if count:
            self.manager.allocate_slots(
                request, 0, num_external_computed_tokens=count, delay_cache_blocks=True
            )
            self.scheduler.admit(request, self._tables(request), count)
        return count

    def restore(self, tokens):
        """The tokens restored into poisoned tensors. Asserts that no other byte has changed."""
        request = self._arrive(tokens)
        self.manager.block_pool.free_blocks(self.manager.block_pool.get_new_blocks(7))
        if not (count := self._admit_hit(request)):
            return 0
        plan = self._plan({})
        for rank in self.ranks:
            rank.bytes.fill_(POISON)
            self._paint(rank, request)
            expected = rank.bytes.clone()
            rank.gpu.forward_stream.enqueue(lambda rank=rank: rank.bytes.fill_(POISON))
            rank.worker.start_loads(plan)
            rank.gpu.api.synchronize()
            assert rank.worker.ended_loads() == {request.request_id: True}
            assert torch.equal(rank.bytes, expected)
        self.scheduler.end_loads([request.request_id], [])
        self._leave(request)
        return count

    def _arrive(self, tokens, wishes=None):
        hasher = get_request_block_hasher(self._hash_size, sha256)
        params = SamplingParams(extra_args={"kv_transfer_params": {"ucm": wishes}})
        request = Request(f"r{next(_numbers)}", tokens, params, None, block_hasher=hasher)
        self.scheduler.arrive(request)
        return request

    def _leave(self, request):
        self.scheduler.finish(request)
        self._step(request, 0)
        self.manager.free(request)
        assert self.manager.reset_prefix_cache()

    def _tables(self, request):
        return self.manager.get_blocks(request.request_id).blocks

    def _plan(self, scheduled):
        states = SimpleNamespace(
            boundary_state_offloads=self.manager.take_boundary_state_offloads()
        )
        output = SimpleNamespace(num_scheduled_tokens=scheduled, kv_connector_block_state=states)
        return self.scheduler.plan(output)

    def _paint(self, rank, request):
        groups = self.cache_config.kv_cache_groups
        for group, table in zip(groups, self._tables(request), strict=True):
            for name, spec in group.kv_cache_specs.items():
                blocks = rank.tensors[name].view(torch.uint8).unflatten(0, (BLOCKS, -1))
                for place, block in enumerate(table):
                    for head in range(0 if block.is_null else blocks.shape[2]):
                        target = blocks[block.block_id, :, head]
                        seed = f"{name} {place} {self._head(spec, rank, head)}"
                        generator = torch.Generator().manual_seed(zlib.crc32(seed.encode()))
                        target.copy_(torch.randint(256, target.shape, generator=generator))

    def _head(self, spec, rank, head):
        if isinstance(spec, MambaSpec) or spec.num_heads != spec.num_kv_heads:
            return rank.number, head
        return 0 if spec.max_tp_shards == 1 else rank.number * self.heads // self.tp + head
