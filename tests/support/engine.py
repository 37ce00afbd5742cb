"""SGLang's real radix tree, pool and requests with ucm's linker, in this process and with no model.

`Engine` makes the calls that SGLang's scheduler makes, one at a time, so that a test can act
between them.
"""

import contextlib
import uuid
from array import array

import torch
from sglang.srt.managers.schedule_batch import Req
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import CacheRequestOutcome, InsertParams
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, ReqToTokenPool
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.registry import TreeCacheBuildContext, create_unified_radix_cache
from sglang.srt.runtime_context import get_context, get_parallel
from sglang.srt.sampling.sampling_params import SamplingParams

from tests.support import models
from tests.support.logs import wait_until
from tests.support.server import Folders
from ucm.integration.sglang import startup
from ucm.integration.sglang.identity import weight_updates
from ucm.integration.sglang.ticket import ticket_of
from ucm.integration.sglang.ucm_direct_linker import UcmDirectLinker

ONE_RANK = {"tp_rank": 0, "dp_rank": None, "attn_tp_rank": 0, "attn_cp_rank": 0, "attn_dp_rank": 0}


class Engine:
    """`tiers` are `Folders`, or the same four settings in a dict; `settings` are any others."""

    def __init__(
        self,
        tiers,
        *,
        tokens=4096,
        page_size=16,
        layers=4,
        heads=4,
        head_dim=16,
        **settings,
    ):
        self.page_size = page_size
        self._stack = contextlib.ExitStack()
        try:
            self._enter_sglang(heads)
            self.pool = MHATokenToKVPool(
                tokens, page_size, torch.bfloat16, heads, head_dim, layers, "cpu", False
            )
            self.allocator = PagedTokenToKVPoolAllocator(
                tokens, page_size, torch.bfloat16, "cpu", self.pool, need_sort=False
            )
            table = ReqToTokenPool(4, 16, "cpu", False)
            self._params = CacheInitParams(False, table, self.allocator, page_size)
            self.tree = create_unified_radix_cache(self._build_context())
            if isinstance(tiers, Folders):
                tiers = {name[4:].lower(): value for name, value in tiers.env.items()}
            self.linker = UcmDirectLinker(
                get_context().server_args,
                self._params,
                components=set(self.tree.components),
                extra_config={name: str(value) for name, value in (tiers | settings).items()},
            )
        except BaseException:
            self._stack.close()
            raise
        self._stack.callback(self.linker.close)
        self.tree.init_cache_linker(self.linker)
        self.pool.register_layer_transfer_counter(self.linker.layer_done_counter)
        self.linker.layer_done_counter.set_consumer(-1)

    def _enter_sglang(self, heads):
        model = models.llama(num_key_value_heads=heads)
        self._stack.enter_context(
            get_context().override_server_args(
                device="cpu", model_path=str(model), page_size=self.page_size
            )
        )
        self._stack.enter_context(get_parallel().override(**ONE_RANK))
        self._stack.callback(_forget_process_state)

    def _build_context(self):
        return TreeCacheBuildContext(
            get_context().server_args,
            self._params,
            False,
            False,
            False,
            False,
            None,
            None,
            1,
            0,
            None,
        )

    def close(self):
        self._stack.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    @property
    def store(self):
        return self.linker.cache.store

    @property
    def pinned_pages(self):
        return self.store.stats()["host"].pinned_pages

    @property
    def buffers(self):
        return [*self.pool.k_buffer, *self.pool.v_buffer]

    def read(self, slots):
        return torch.stack([buffer[slots] for buffer in self.buffers])

    def compute(self, ids, fill=True):
        """Put random KV for whole pages of `ids` in the tree, which offloads it. Returns the KV."""
        slots = self.allocator.alloc(len(ids))
        for buffer in self.buffers if fill else ():
            buffer[slots] = torch.randn_like(buffer[slots])
        self.insert(ids, slots)
        return self.read(slots) if fill else None

    def insert(self, ids, slots, known_tokens=0):
        key = RadixKey(array("q", ids))
        with self.linker.offers.on_behalf_of(ticket_of(self.request(())), 0):
            self.tree.insert(InsertParams(key=key, value=slots, prev_prefix_len=known_tokens))

    def step(self):
        self.tree.check_hicache_events()

    def settle(self):
        """Step until SGLang has seen the end of every offload."""
        self.linker.cache.copies.drain()
        self.step()
        assert not self.tree.linker.pending_offloads

    def flush(self):
        """Empty the device cache and overwrite the pool."""
        self.settle()
        self.tree.reset()
        self.allocator.clear()
        for buffer in self.buffers:
            buffer.fill_(-1)

    def request(self, ids, rid=None):
        """SGLang never matches a prompt's last token, so one is added to `ids`."""
        ids = array("q", [*ids, 1])
        params = SamplingParams(custom_params={"ucm": {"store": True}})
        return Req(rid or uuid.uuid4().hex, "", ids, params, vocab_size=2**31)

    def enqueue(self, ids, rid=None):
        req = self.request(ids, rid)
        self.tree.linker.prefetch(req)
        return req

    def try_match(self, req):
        """The scheduler reaches the request. False if it is held."""
        if not self.tree.check_prefetch_progress(req.cache_request_handle):
            return False
        req.init_next_round_input(self.tree)
        return True

    def match(self, req):
        """Step until the request is matched. Returns its external tokens."""
        wait_until(lambda: self.step() or self.try_match(req), "the end of staging")
        return req.host_hit_length

    def queue_load(self, req):
        """The slots that the matched request's hit goes to."""
        self.tree.linker.load_back(req)
        return self.tree.linker.private_load_indices[req.rid]

    def run_batch(self):
        """Returns the ids of the requests whose load failed."""
        self.linker.layer_done_counter.set_consumer(self.tree.ready_to_load_host_cache())
        return self.tree.linker.finish_loads()

    def restore(self, ids, rid=None):
        """One request from enqueue to the end of its load. Returns the restored KV."""
        req = self.enqueue(ids, rid)
        assert self.match(req) == len(ids)
        slots = self.queue_load(req)
        assert self.run_batch() == []
        return self.read(slots)

    def abort(self, req):
        self.tree.finish(req.cache_request_handle, CacheRequestOutcome.ABORT)


def _forget_process_state():
    """The next engine is a new server, not a re-attach."""
    weight_updates.process.tracker = None
    startup._has_served = False
