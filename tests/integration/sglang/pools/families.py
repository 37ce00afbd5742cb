"""Small instances of SGLang's real pool classes, as one rank of a TP group holds them.

Each comes with a list of its tensors, written from SGLang's source and not from ucm's description,
which is what the tests compare.
"""

import inspect
import os
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from unittest import mock

import torch
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateDType, Mamba2StateShape
from sglang.srt.layers.quantization.fp4_kv_cache_quant_method import get_kv_cache_quant_method
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.minimax_m3_nvfp4_pool import MiniMaxM3Nvfp4KVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

from ucm.cache.base import Topology
from ucm.integration.sglang.pools.describe import describe_pools

PAGES = 12
HEADS = 4
FP8, FP4 = torch.float8_e4m3fn, torch.float4_e2m1fn_x2
CPU = {"device": "cpu", "enable_memory_saver": False}
BEFORE_1_0 = "max_context_len" in inspect.signature(memory_pool.ReqToTokenPool).parameters


@dataclass
class Piece:
    """A tensor with `rows` rows a page. `heads` of `all_heads` lie along dimension 1."""

    name: str
    tensor: torch.Tensor
    source: str
    rows: int
    heads: range | None = None
    all_heads: int = 0


@dataclass
class Part:
    """One of SGLang's pools, and its tensors."""

    pool: object
    pieces: list[Piece]

    def renamed(self, prefix, **changes):
        return [replace(p, name=f"{prefix} {p.name}", **changes) for p in self.pieces]


@dataclass
class Model:
    topology: Topology
    kv: Part
    state: Part | None = None
    mtp: list[Part] = field(default_factory=list)
    sidecars: list[Part] = field(default_factory=list)
    draft_states: list[Part] = field(default_factory=list)

    def __post_init__(self):
        self.page_size = self.kv.pool.page_size * self.topology.token_ranks
        self.pieces = self.kv.pieces + (self.state.pieces if self.state else [])
        for number, draft in enumerate(self.mtp + self.sidecars + self.draft_states):
            self.pieces += draft.renamed(f"draft {number}")
        self.sources = {"kv"} | {piece.source for piece in self.pieces}
        names = {"kv": "FULL", "swa": "SWA", "mamba": "MAMBA"}
        self.components = {ComponentType[names[source]] for source in self.sources}
        self.params = CacheInitParams(
            disable=False,
            req_to_token_pool=self.state.pool if self.state else None,
            token_to_kv_pool_allocator=self._allocator(),
            page_size=self.page_size,
            mtp_draft_device_pools=tuple(draft.pool for draft in self.mtp),
            sidecar_draft_device_pools=tuple(draft.pool for draft in self.sidecars),
            mtp_draft_mamba_pools=tuple(state.pool.mamba_pool for state in self.draft_states),
        )

    def _allocator(self):
        pool, size = self.kv.pool, PAGES * self.page_size
        common = (self.page_size, pool.dtype, "cpu", pool, False)
        if hasattr(pool, "swa_kv_pool"):
            allocator = SWATokenToKVPoolAllocator(size, size, *common)
        else:
            allocator = PagedTokenToKVPoolAllocator(size, *common)
        if self.state and not BEFORE_1_0:
            allocator.state = self.state.pool.state
        return allocator

    def describe(self):
        return describe_pools(self.params, self.components, self.topology)


def place(rank=0, size=1, host_ranks=None, heads=HEADS):
    return Topology(rank, size, host_ranks, kv_heads=heads, window_kv_heads=2)


def heads_of(at, heads):
    """The KV heads of a rank, as SGLang's QKV projection deals them out."""
    if heads >= at.size:
        return range(at.rank * heads // at.size, (at.rank + 1) * heads // at.size)
    head = at.rank // (at.size // heads)
    return range(head, head + 1)


def pieces_of(pool, at=None, heads=0, source="kv"):
    def listed(name, rows, split=False):
        share = (heads_of(at, heads), heads) if split else ()
        tensors = enumerate(getattr(pool, name, None) or ())
        return [Piece(f"{source} {name} {i}", t, source, rows, *share) for i, t in tensors]

    def rows(name):
        tensors = getattr(pool, name, None)
        return pool.page_size if tensors and tensors[0].dim() <= 3 else 1

    by_head = ("k_buffer", "v_buffer", "k_scale_buffer", "v_scale_buffer")
    by_head += ("native_k_scale_buffer", "native_v_scale_buffer")
    pieces = [piece for name in by_head if heads for piece in listed(name, rows(name), True)]
    pieces += listed("kv_buffer", pool.page_size) + listed("index_k_with_scale_buffer", 1)
    pieces += listed("kv_scale_buffer", pool.page_size)
    return [piece for piece in pieces if piece.tensor.numel()]


def mha(at, heads=None, page=4, layers=3, dtype=torch.bfloat16, kind=None, source="kv", **more):
    heads = heads or at.kv_heads
    kind = kind or memory_pool.MHATokenToKVPool
    pool = kind(PAGES * page, page, dtype, len(heads_of(at, heads)), 32, layers, **CPU, **more)
    return Part(pool, pieces_of(pool, at, heads, source))


def mha_in_layout(at, variable, value):
    with (
        mock.patch.dict(os.environ, {variable: value}),
        mock.patch.object(memory_pool, "_use_aiter", value == "vectorized_5d"),
    ):
        part = mha(at, page=8)
    assert part.pool.k_buffer[0].dim() > 3
    return part


def mxfp8(at, page):
    return mha(at, page=page, dtype=torch.float8_e4m3fn, kind=memory_pool.MHATokenToKVPoolMXFP8)


def fp4(at, name, global_scale=1.0):
    """NVFP4 has both layouts of its scales here, as when prefill and decode use two backends."""
    method = get_kv_cache_quant_method(name, num_layers=3, device="cpu", page_size=4)
    method.needs_native_fp4_scales = method.needs_linear_scale_buffer = lambda: name == "nvfp4"
    method.k_scales_float = [global_scale] * 3
    heads = len(heads_of(at, at.kv_heads))
    pool = memory_pool.MHATokenToKVPool(PAGES * 4, 4, FP4, heads, 64, 3, **CPU, quant_method=method)
    pieces = pieces_of(pool, at, at.kv_heads)
    for piece in pieces:
        if piece.tensor.dim() == 2:  # The scales of all heads lie in one row.
            piece.tensor = piece.tensor.unflatten(1, (heads, -1))
    return Part(pool, pieces)


def mla(layers=3, dtype=torch.bfloat16, kind=memory_pool.MLATokenToKVPool):
    pool = kind(PAGES * 4, 4, dtype, 32, 16 if dtype == FP4 else 8, layers, **CPU)
    return Part(pool, pieces_of(pool))


def dsa(layers=3, dtype=torch.bfloat16, kv_cache_dim=40, **more):
    shape = {"kv_lora_rank": 32, "qk_rope_head_dim": 8, "index_head_dim": 128}
    pool = memory_pool.DSATokenToKVPool(
        PAGES * 64, 64, dtype=dtype, layer_num=layers, kv_cache_dim=kv_cache_dim, **shape,
        **CPU, **more,
    )  # fmt: skip
    return Part(pool, pieces_of(pool))


def windowed(at, full=(1, 3), window=(0, 2, 4), window_source="swa"):
    """The window layers have fewer and narrower heads than the others."""
    heads, window_heads = (len(heads_of(at, n)) for n in (at.kv_heads, at.window_kv_heads))
    pool = SWAKVPool(
        PAGES * 4, PAGES * 4, 4, torch.bfloat16, heads, 32, list(window), list(full), "cpu",
        swa_head_num=window_heads, swa_head_dim=16, swa_v_head_dim=8,
    )  # fmt: skip
    if window_source == "kv":
        pool.swa_uses_full_indices = True
    window_part = Part(pool, pieces_of(pool.swa_kv_pool, at, at.window_kv_heads, window_source))
    return Part(pool, pieces_of(pool.full_kv_pool, at, at.kv_heads) + window_part.renamed("window"))


def state(at, layers=(0, 2, 4), temporal=True, **more):
    shape = Mamba2StateShape.create(
        tp_world_size=at.size, intermediate_size=64, n_groups=8, num_heads=8, head_dim=8,
        state_size=4, conv_kernel=4,
    )  # fmt: skip
    if not temporal:
        shape = replace(shape, temporal=(0, 0, 0))
    dtype = Mamba2StateDType(conv=torch.bfloat16, temporal=torch.float32)
    table = memory_pool.HybridReqToTokenPool(
        size=4, mamba_size=PAGES, mamba_spec_state_size=4, mamba_layer_ids=list(layers),
        cache_params=Mamba2CacheParams(shape=shape, layers=list(layers), dtype=dtype),
        enable_mamba_extra_buffer=False, **{"max_context_len" if BEFORE_1_0 else "row_width": 64},
        **CPU, **more,
    )  # fmt: skip
    cache = table.mamba_pool.mamba_cache
    tensors = [*cache.temporal, *cache.conv[0]]
    if table.short_conv_pool.enabled:
        tensors += [*table.short_conv_pool.conv_state, table.ngram_pool.context]
    names = (f"state {i} of rank {at.rank}/{at.size}" for i in range(len(tensors)))
    pieces = [Piece(n, t, "mamba", 1) for n, t in zip(names, tensors, strict=True) if t.numel()]
    return Part(table, pieces)


def transposed_state(at):
    """As SGLang lays the convolution state out for Intel's AMX kernels."""
    with mock.patch.multiple(memory_pool, _is_cpu=True, _cpu_has_amx_support=True):
        part = state(at)
    assert not part.pieces[-1].tensor.is_contiguous()
    return part


def recurrent(at, states, full=(1, 3), page=4, **more):
    pool = memory_pool.HybridLinearKVPool(
        PAGES * page, torch.bfloat16, page, len(heads_of(at, at.kv_heads)), 32, list(full), "cpu",
        states.pool.mamba_pool, **more,
    )  # fmt: skip
    heads = 0 if pool.use_mla else at.kv_heads
    return {"kv": Part(pool, pieces_of(pool.full_kv_pool, at, heads)), "state": states}


def deepseek_v4(ratios, **more):
    from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool

    page, tokens = 256, PAGES * 256
    pool = DeepSeekV4TokenToKVPool(
        max_num_reqs=1, swa_size=tokens, c4_size=tokens // 4, c128_size=tokens // 128,
        c4_state_pool_size=(PAGES + 1) * 8, c128_state_pool_size=0, page_size=page,
        swa_page_size=page, dtype=torch.float8_e4m3fn, c4_state_dtype=torch.float32,
        c128_state_dtype=torch.float32, qk_nope_head_dim=448, qk_rope_head_dim=64,
        indexer_head_dim=128, layer_num=len(ratios), compression_ratios=list(ratios),
        full_size=tokens, start_layer=0, end_layer=len(ratios), **CPU, **more,
    )  # fmt: skip
    found = [(t, "swa", 1) for t in pool.swa_kv_pool.kv_buffer]
    found += [(t, "kv", 1) for sub in pool.kv_pools.values() for t in sub.kv_buffer]
    for ratio, sub in pool.index_pools.items():
        found += [(t, "kv", page // ratio // sub.page_size) for t in sub.index_k_with_scale_buffer]
    for sub in (*pool.compress_state_pools, *pool.indexer_compress_state_pools):
        # The states of the other ratios belong to a request, and are empty at a page boundary.
        if sub is not None and sub.ratio == 4:
            found.append((sub.kv_score_buffer.kv_score, "swa", sub.ring_size))
    return Part(pool, [Piece(f"v4 {i}", *piece) for i, piece in enumerate(found)])


def minimax(at):
    """Layer 0 is dense. The indexer of layer 2 has values too."""
    pool = memory_pool.MiniMaxSparseKVPool(
        size=PAGES * 4, page_size=4, dtype=torch.bfloat16, head_dim=32, idx_head_dim=16,
        head_num=len(heads_of(at, at.kv_heads)), dense_layer_ids=[0], sparse_layer_ids=[1, 2, 3],
        disable_value_sparse_layer_ids=[1, 3], start_layer=0, end_layer=4, **CPU,
    )  # fmt: skip
    both = pool.index_kv_pool
    tensors = [*pool.index_k_pool.k_buffer, *both.k_buffer, *both.v_buffer]
    index = [Piece(f"index {i}", tensor, "kv", 4) for i, tensor in enumerate(tensors)]
    return Part(pool, pieces_of(pool.main_pool, at, at.kv_heads) + index)


def minimax_nvfp4(at):
    pool = MiniMaxM3Nvfp4KVPool(
        size=PAGES * 128, page_size=128, dtype=torch.bfloat16, head_dim=128, idx_head_dim=128,
        head_num=len(heads_of(at, at.kv_heads)), dense_layer_ids=[], sparse_layer_ids=[0, 1],
        disable_value_sparse_layer_ids=[0, 1], start_layer=0, end_layer=2, **CPU,
    )  # fmt: skip
    main, index = pool.main_pool, pool.index_k_pool
    tensors = [*main.k_buffer, *main.v_buffer, *main.k_scale_buffer, *main.v_scale_buffer]
    tensors += [*index.k_buffer, *index.k_scale_buffer]
    return Part(pool, [Piece(f"{i} of rank {at.rank}", t, "kv", 1) for i, t in enumerate(tensors)])


def following_window(part):
    part.pool.follows_target_swa_ids = True
    return part


LATENT = {"use_mla": True, "kv_lora_rank": 32, "qk_rope_head_dim": 8}
SPARSE = {**LATENT, "use_dsa": True, "index_head_dim": 128, "kv_cache_dim": 40, "page": 64}
SIDE_STATES = {
    "short_conv_layer_ids": [2],
    "short_conv_state_shape": (6, 3),
    "ngram_context_len": 3,
}

FAMILIES = {
    "gqa": lambda at: {"kv": mha(at)},
    "narrow values": lambda at: {"kv": mha(at, v_head_dim=24)},
    "pages of one token": lambda at: {"kv": mha(at, page=1)},
    "fp8": lambda at: {"kv": mha(at, dtype=FP8)},
    "mxfp8": lambda at: {"kv": mxfp8(at, page=4)},
    "mxfp8 interleaved": lambda at: {"kv": mxfp8(at, page=128)},
    "nvfp4": lambda at: {"kv": fp4(at, "nvfp4")},
    "fp4 mx": lambda at: {"kv": fp4(at, "fp4_mx_block16")},
    "hnd": lambda at: {"kv": mha_in_layout(at, "SGLANG_USE_HND_KVCACHE", "1")},
    "vectorized": lambda at: {
        "kv": mha_in_layout(at, "SGLANG_AITER_KV_CACHE_LAYOUT", "vectorized_5d")
    },
    "mla": lambda at: {"kv": mla()},
    "mla fp8": lambda at: {"kv": mla(dtype=FP8)},
    "mla fp4": lambda at: {"kv": mla(dtype=FP4, kind=memory_pool.MLATokenToKVPoolFP4)},
    "dsa": lambda at: {"kv": dsa()},
    "dsa fp8 shared index": lambda at: {
        "kv": dsa(dtype=FP8, kv_cache_dim=52, skip_topk_layers=[False, True, False])
    },
    "window": lambda at: {"kv": windowed(at)},
    "mamba gqa": lambda at: recurrent(at, state(at)),
    "mamba mla": lambda at: recurrent(at, state(at), **LATENT),
    "mamba dsa": lambda at: recurrent(at, state(at), **SPARSE),
    "mamba window": lambda at: {"kv": windowed(at), "state": state(at, layers=range(5))},
    "mamba alone": lambda at: recurrent(at, state(at, layers=range(3)), full=()),
    "mamba envelope": lambda at: recurrent(at, state(at, mamba_envelope_layout=True)),
    "mamba transposed": lambda at: recurrent(at, transposed_state(at)),
    "mamba side states": lambda at: recurrent(at, state(at, **SIDE_STATES)),
    "convolution only": lambda at: recurrent(at, state(at, temporal=False)),
    "deepseek v4": lambda at: {"kv": deepseek_v4([0, 4, 128, 4])},
    "deepseek v4 low ratios": lambda at: {"kv": deepseek_v4([2, 2, 1], kv_source_layers=[0, 2])},
    "deepseek v4 mtp": lambda at: {"kv": deepseek_v4([4, 128]), "mtp": [deepseek_v4([0])]},
    "minimax": lambda at: {"kv": minimax(at)},
    "minimax nvfp4": lambda at: {"kv": minimax_nvfp4(at)},
    "gqa eagle": lambda at: {"kv": mha(at), "sidecars": [mha(at, heads=8, layers=1)]},
    "mla mtp": lambda at: {"kv": mla(), "mtp": [mla(layers=1), mla(layers=1)]},
    "mla eagle": lambda at: {"kv": mla(), "sidecars": [mha(at, heads=8, layers=1)]},
    "dsa mtp": lambda at: {"kv": dsa(), "mtp": [dsa(layers=1)]},
    "window mtp": lambda at: {"kv": windowed(at), "mtp": [windowed(at, (), (0,))]},
    "window mtp at full slots": lambda at: {
        "kv": windowed(at),
        "mtp": [windowed(at, (1,), (0,), window_source="kv")],
    },
    "window dflash": lambda at: {
        "kv": windowed(at),
        "sidecars": [following_window(mha(at, layers=1, source="swa"))],
    },
    "mamba mtp": lambda at: {
        **recurrent(at, state(at, speculative_num_draft_tokens=2)),
        "mtp": [recurrent(at, draft := state(at, layers=[1]), full=[0])["kv"]],
        "draft_states": [draft],
    },
}
if not BEFORE_1_0:
    SHARING = dict.fromkeys(("skip_topk_layers", "skip_kv_layers"), (False, True, True))
    FAMILIES["dsa shared kv"] = lambda at: {"kv": dsa(**SHARING)}
    FAMILIES["fp4 e4m3"] = lambda at: {"kv": fp4(at, "fp4_e4m3_block16")}


def build(family, at=None):
    at = at or place()
    return Model(at, **FAMILIES[family](at))


def recording_counter():
    waits = []
    return SimpleNamespace(wait_until=waits.append, waits=waits)
