"""Decode context parallelism under vLLM's real scheduler. A stamp fills each block of each rank."""

import contextlib
import dataclasses

import pytest
from vllm.v1.kv_cache_interface import KVCacheGroup

from tests.integration.vllm.check_layouts import WINDOW, group, heads, latent, state_groups
from tests.integration.vllm.check_scheduling import configured
from tests.integration.vllm.check_scheduling import folders as folders
from tests.integration.vllm.older import LACKS
from tests.integration.vllm.simulation import Simulation, Turn, compare_with_own_cache
from tests.support.server import Folders
from ucm.cache.base import Topology
from ucm.integration.plugin import Refusal
from ucm.integration.vllm import compat

IS_OLD = compat.BEFORE_0_35
MLA = [group("mla", latent(24, block_size=16)) | group("indexer", latent(8, block_size=16))]
ONE_HEAD = [group("full", heads(1))]
ON_EVERY_RANK = dataclasses.replace(heads(2), dcp_sharded=False)
# The groups of each, and the KV heads of the whole model on four ranks.
MODELS = {
    "mla": (MLA, 1),
    "two heads": (ONE_HEAD, 2),
    "a head for each rank": (ONE_HEAD, 4),
    "recurrent": (state_groups(enable_prefix_caching=True), 8),
    "draft": ([group("full", heads(2)), group("draft", ON_EVERY_RANK)], 8),
    "draft's window": (
        [group("full", heads(2)), group("draft", ON_EVERY_RANK, WINDOW, sliding_window=40)],
        8,
    ),
}


def dealt(model, tp, dcp, run=1, hosts=None, **options):
    if IS_OLD:
        pytest.skip(f"{LACKS} context parallelism with ucm")
    config, (groups, model_heads) = configured(**options), MODELS[model]
    config.parallel_config.decode_context_parallel_size = dcp
    config.parallel_config.cp_kv_cache_interleave_size = run
    config.cache_config.kv_cache_layout = "LBNHC"
    groups = [KVCacheGroup.from_layers(layers) for layers in groups]
    return Simulation(config, groups, 600, lambda _: model_heads, tp, is_whole=True, hosts=hosts)


def store(simulation):
    text = simulation.text(400)
    assert simulation.run(Turn(text, 300)) == [0]
    simulation.flush()
    return Turn(text, 300, may_store=False)


@pytest.mark.parametrize(
    ("model", "dcp", "lookahead"),
    [*((model, 2, 0) for model in MODELS), ("mla", 4, 0), ("recurrent", 4, 0), ("recurrent", 2, 1)],
)
def test_every_rank_gets_its_own_tokens_back(model, dcp, lookahead, folders):
    with dealt(model, 4, dcp, lookahead=lookahead) as simulation:
        assert simulation.page_size == 16 * dcp
        assert all(compare_with_own_cache(simulation, [(128, 4), (129, 4), (180, 40)]))
        assert simulation.counts["checked blocks"]


def test_pages_hit_only_where_tokens_are_dealt_alike(folders):
    with dealt("mla", 4, 2) as writer:
        turn = store(writer)
    folders.lose_host_tier()
    for tp, dcp, run, hit in [(2, 2, 1, 288), (4, 2, 16, 0), (4, 4, 1, 0), (4, 1, 1, 0)]:
        with dealt("mla", tp, dcp, run) as reader:
            assert reader.run(Turn(turn.text, 300, may_store=False)) == [hit]


@pytest.mark.parametrize(("model", "parts"), [("mla", 2), ("two heads", 4)])
def test_ranks_with_the_same_tokens_and_heads_store_them_once(model, parts, folders):
    with dealt(model, 4, 2) as simulation:
        tables = simulation.scheduler.connector.ucm_scheduler.saves._tables
        assert [table.format.parts for table in tables] == [parts]


@pytest.mark.parametrize(("tp", "dcp"), [(4, 2), (4, 4), (6, 3)])
def test_tokens_dealt_across_hosts(tp, dcp, folders):
    with contextlib.ExitStack() as stack:
        others = [stack.enter_context(Folders()).env for _ in range(tp // 2 - 1)]
        hosts = [host for host in ({}, *others) for _ in range(2)]
        simulation = stack.enter_context(dealt("mla", tp, dcp, hosts=hosts))
        assert simulation.run(store(simulation)) == [288 if dcp < 4 else 256]


def test_older_releases_are_refused(folders, monkeypatch):
    monkeypatch.setattr(compat, "BEFORE_0_35", True)
    with pytest.raises(Refusal, match=r"0\.35 or newer for --decode-context"):
        dealt("mla", 2, 2)


def test_the_stamps_catch_a_rank_that_gets_its_neighbours_tokens(folders, monkeypatch):
    monkeypatch.setattr(Topology, "by_token", lambda _, split: split)
    with dealt("mla", 2, 2) as simulation:
        turn = store(simulation)
        with pytest.raises(AssertionError, match="wrong KV in mla"):
            simulation.run(turn)
