"""Under decode context parallelism, each rank gets back the rows in which SGLang has its tokens."""

import contextlib
from dataclasses import replace
from unittest import mock

import pytest
import torch
from sglang.srt import runtime_context
from sglang.srt.mem_cache import memory_pool
from sglang.srt.server_args import ServerArgs

from tests.integration.sglang.pools import families
from tests.integration.sglang.pools.families import FAMILIES, PAGES, Model, Part, pieces_of, place
from tests.integration.sglang.pools.rig import page_keys
from ucm.integration.sglang.pools.base import UnsupportedPool
from ucm.integration.sglang.refusals import option_problem

pytestmark = pytest.mark.skipif(families.BEFORE_1_0, reason="ucm refuses it before SGLang 1.0")
layout = pytest.importorskip("sglang.srt.layers.dcp.layout")
KEYS = page_keys(3)


def with_draft_on_every_rank(at):
    """SGLang's MTP layer for sparse attention keeps every token, in pages as long as the tree's."""
    page = 64 * at.token_ranks
    pool = memory_pool.DSATokenToKVPool(
        PAGES * page, page, dtype=torch.bfloat16, layer_num=1, kv_cache_dim=40, kv_lora_rank=32,
        qk_rope_head_dim=8, index_head_dim=128, dcp_replicated=True, **families.CPU,
    )  # fmt: skip
    return {"kv": families.dsa(), "mtp": [Part(pool, pieces_of(pool))]}


BUILDERS = FAMILIES | {"dsa mtp": with_draft_on_every_rank}


@contextlib.contextmanager
def as_rank(at, deals_index):
    context = runtime_context.get_context()
    with (
        context.override_server_args(device="cpu", tp_size=at.size, dcp_size=at.token_ranks),
        runtime_context.get_parallel().override(attn_dcp_rank=at.rank % at.token_ranks),
        mock.patch.object(layout, "_dsa_shards_index_k", deals_index),
    ):
        yield


def name_by_tokens(part, at):
    """Asks SGLang which slots of the tree's page 1 this rank keeps, and in which rows."""
    pool = getattr(part.pool, "full_kv_pool", part.pool)
    ways, page = pool._write_loc_dcp_span, pool.page_size
    slots = torch.arange(page * ways) + page * ways
    rows = pool.owned_write_rows(slots) if ways > 1 else slots
    assert rows[rows >= 0].tolist() == list(range(page, 2 * page))
    mine = f" of slots {slots[rows >= 0].tolist()}"
    index_slots = pool._index_k_rows(slots) if hasattr(pool, "index_key_cache") else ()
    for piece in part.pieces:
        if "index" in piece.name and len(index_slots) == len(slots):
            piece.rows = ways
        else:
            piece.name += mine


def start(host, family, size, ways, ranks=None, deals_index=False):
    started = []
    for rank in ranks or range(size):
        at = replace(place(rank, size, ranks), token_ranks=ways)
        with as_rank(at, deals_index):
            parts = BUILDERS[family](at)
            for part in (parts["kv"], *parts.get("mtp", ())):
                name_by_tokens(part, at)
            started.append(host.start(Model(at, **parts)))
    return started


@pytest.mark.parametrize(("size", "ways"), [(4, 2), (4, 4)])
@pytest.mark.parametrize(
    ("family", "deals_index"),
    [
        *((family, False) for family in ("mla", "mla fp8", "mla mtp", "mamba mla", "dsa mtp")),
        ("dsa fp8 shared index", False),
        ("mamba dsa", True),
    ],
)
def test_every_rank_gets_its_own_tokens_back(host, family, deals_index, size, ways):
    ranks = start(host, family, size, ways, deals_index=deals_index)
    for rank in ranks:
        rank.offload(KEYS)
    assert [rank.restore(KEYS) for rank in ranks] == [[]] * size
    host.empty_ram()
    for rank in ranks:
        rank.stage(KEYS)
        assert rank.restore(KEYS) == []


@pytest.mark.parametrize("family", ["mla", "dsa"])
def test_pages_are_stored_once_and_hit_only_where_tokens_are_dealt_alike(host, family):
    assert [bool(rank.offload(KEYS)) for rank in start(host, family, 4, 2)] == [1, 1, 0, 0]
    assert [rank.restore(KEYS) for rank in start(host, family, 2, 2)] == [[], []]
    for ways in (1, 4):
        assert not any(rank.boundaries(KEYS) for rank in start(host, family, 4, ways))


@pytest.mark.parametrize(("size", "ways"), [(4, 2), (4, 4), (6, 3)])
def test_tokens_dealt_across_hosts(new_host, size, ways):
    for first in range(0, size, 2):
        host = new_host()
        ranks = start(host, "mla", size, ways, range(first, first + 2))
        for rank in ranks:
            rank.offload(KEYS)
        host.empty_ram()
        for rank in ranks:
            rank.stage(KEYS)
            assert rank.restore(KEYS) == []


@pytest.mark.parametrize(
    "family", ["gqa", "mamba gqa", "window", "mla fp4", "mla eagle", "deepseek v4"]
)
def test_pools_whose_rows_depend_on_the_backend_are_refused(family):
    at = replace(place(0, 2), token_ranks=2)
    with as_rank(at, False), pytest.raises(UnsupportedPool, match="Drop --dcp-size"):
        families.build(family, at).describe()


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"kv_cache_dtype": "fp4_e2m1"}, "FP4 KV"),
        ({"speculative_algorithm": "DSPARK"}, "a draft other than"),
        ({"speculative_algorithm": "EAGLE", "speculative_draft_model_path": "x"}, "a draft other"),
        ({"enable_return_routed_experts": True}, "--enable-return-routed-experts"),
    ],
)
def test_options_that_lead_to_such_pools_are_refused_early(options, why):
    plain = {"model_path": "dummy", "tp_size": 2, "dcp_size": 2}
    assert option_problem(ServerArgs(**plain, speculative_algorithm="EAGLE")) is None
    assert why in option_problem(ServerArgs(**plain, **options))
