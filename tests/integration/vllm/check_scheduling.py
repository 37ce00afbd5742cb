"""Hits under vLLM's real scheduler, for each kind of block table. See simulation.py."""

import os
import threading

import pytest
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import KVCacheGroup
from vllm.v1.request import RequestStatus

from tests.integration.vllm.check_layouts import WINDOW, group, heads
from tests.integration.vllm.simulation import Simulation, Turn, compare_with_own_cache
from tests.support.server import Folders
from ucm.cache.offloads import Offloads
from ucm.integration.vllm import compat
from ucm.integration.vllm.tickets import Needs
from ucm.integration.vllm.worker import Worker

CHUNK, DRAFT = managers.ChunkedLocalAttentionManager, managers.DFlashSlidingWindowManager
FULL = group("full", heads(2))
CHUNKED = [FULL, group("chunk", heads(2), CHUNK, attention_chunk_size=256)]
LENGTHS = [(192, 4), (193, 4), (256, 4), (257, 4), (500, 40), (700, 4), (1000, 90)]


def drafted(block_size=16):
    """A page of the draft is as large as one of the model, as vLLM arranges it."""
    model = group("full", heads(2, block_size=block_size))
    draft = heads(2, head_size=block_size)
    return [model, group("draft", draft, DRAFT, sliding_window=100, num_speculative_tokens=3)]


@pytest.fixture
def folders(monkeypatch):
    with Folders() as made:
        # With a fixed wait, no hit is declined for being slower than this model without weights.
        settings = made.env | {"ENABLE_UCM_PATCH": "1", "UCM_STAGE_TIMEOUT_MS": "60000"}
        # Nor does a busy machine lose pages on their way to the SSD.
        settings |= {"UCM_STALL_TIMEOUT_MS": "60000", "UCM_DRAIN_TIMEOUT_MS": "60000"}
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        yield made


def configured(lookahead=0, **options):
    options = {"async_scheduling": True, "max_num_batched_tokens": 384, "block_size": 16} | options
    options["enforce_eager"] = True
    arguments = EngineArgs(os.environ["LONG_ROPE_MODEL"], max_model_len=2048, **options)
    config = arguments.create_engine_config()
    config.cache_config.kv_cache_layout, config.num_hash_lookahead_tokens = "LBHNC", lookahead
    return config


def simulated(groups, lookahead=0, blocks=4000, hosts=None, **options):
    config = configured(lookahead, **options)
    groups = [KVCacheGroup.from_layers(layers) for layers in groups]
    ranks = len(hosts) if hosts else 2
    return Simulation(config, groups, blocks, lambda _: 2 * ranks, ranks, hosts=hosts)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"async_scheduling": False},
        {"enable_prefix_caching": False},
        {"prefix_cache_retention_interval": None},
    ],
    ids=["default", "sync", "no prefix cache", "dense"],
)
@pytest.mark.parametrize(
    "groups", [CHUNKED, drafted(), drafted(64)], ids=["chunks", "draft", "draft in small blocks"]
)
def test_chunks_and_drafts_hit_where_vllms_own_cache_does(groups, options, folders):
    with simulated(groups, **options) as simulation:
        compare_with_own_cache(simulation, LENGTHS)


@pytest.mark.parametrize(
    ("groups", "branch_hit"), [(CHUNKED, 400), (drafted(), 400)], ids=["chunks", "draft"]
)
def test_chunks_and_drafts_come_back_from_the_ssd(groups, branch_hit, folders):
    with simulated(groups) as simulation:
        text = simulation.text(800)
        branch = text[:410] + simulation.text(400)
        simulation.run(Turn(text, 700))
    folders.lose_host_tier()
    with simulated(groups) as simulation:
        assert simulation.run(Turn(branch, 700, may_store=False)) == [branch_hit]
        simulation.flush()
        assert simulation.run(Turn(text, 700)) == [688]


def test_a_hit_ends_where_a_chunk_or_a_drafts_window_has_a_gap(folders):
    """The draft has kept only the first prompt's end, so the second computes its own window."""
    with simulated(drafted()) as simulation:
        text = simulation.text(800)
        simulation.run(Turn(text, 700))
        simulation.flush()
        assert simulation.run(Turn(text, 500)) == [(500 - 99) // 16 * 16]


@pytest.mark.parametrize("is_async", [True, False])
def test_a_prompts_last_window_is_stored_although_its_key_comes_with_the_answer(is_async, folders):
    """An MTP draft's KV depends on the next token, so vLLM hashes that one too."""
    window = group("window", heads(2, block_size=4, head_size=256), WINDOW, sliding_window=8)
    groups = [group("full", heads(2, block_size=64)), window]
    with simulated(groups, lookahead=1, async_scheduling=is_async) as simulation:
        text = simulation.text(300)
        simulation.run(Turn(text, 192, answer_tokens=8))
        simulation.flush()
        # Before 0.35, vLLM keeps no window there for its own cache.
        assert simulation.run(Turn(text, 230)) == [128 if compat.BEFORE_0_35 else 192]


@pytest.mark.parametrize("groups", [CHUNKED, drafted()], ids=["chunks", "draft"])
def test_preempted_requests_resume_from_their_stored_pages(groups, folders):
    with simulated(groups, blocks=150) as simulation:
        simulation.run(*(Turn(simulation.text(700), 200, answer_tokens=400) for _ in range(5)))
        assert simulation.counts["preemptions"] and simulation.counts["checked blocks"]


@pytest.mark.parametrize("is_async", [True, False])
@pytest.mark.parametrize("aborts", [False, True])
@pytest.mark.parametrize("groups", [[FULL], CHUNKED], ids=["plain", "chunks"])
def test_a_reset_succeeds_between_any_two_steps(groups, aborts, is_async, folders, monkeypatch):
    """It meets steps and saves in flight, and loads that run or have just ended.

    Once all requests are aborted, a reset must succeed without preempting any.
    """

    def every_third_step(worker, ended_loads=Worker.ended_loads):
        return ended_loads(worker) if step % 3 == 0 else {}

    def reset_once():
        nonlocal step
        if (step := step + 1) == reset_at:
            statuses.update(request.status.name for request in scheduler.requests.values())
            if aborts:
                scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
            simulation.flush(preempts=not aborts)

    step, statuses = 0, set()
    monkeypatch.setattr(Worker, "ended_loads", every_third_step)
    with simulated(groups, async_scheduling=is_async) as simulation:
        scheduler, texts = simulation.scheduler, [simulation.text(200) for _ in range(3)]
        simulation.run(*(Turn([*text, 5], 200, 1) for text in texts))
        for reset_at in range(1, 13):  # noqa: B007
            simulation.flush()
            step, turns = 0, [Turn(text + simulation.text(400), 500, 4) for text in texts]
            hits = simulation.run(*turns, between_steps=reset_once)
            assert aborts or hits == [192] * 3
            assert not scheduler.requests and not scheduler.connector.ucm_scheduler.parked
    assert statuses >= {"RUNNING", "WAITING_FOR_REMOTE_KVS"}


def test_the_stamps_catch_a_pool_that_is_not_restored(folders, monkeypatch):
    runs = Needs.runs
    with simulated(CHUNKED) as simulation:
        text = simulation.text(400)
        simulation.run(Turn(text, 300))
        simulation.flush()
        monkeypatch.setattr(Needs, "runs", lambda *args: runs(*args)[:-1])
        with pytest.raises(AssertionError, match="wrong KV in chunk"):
            simulation.run(Turn(text, 300))


def test_only_late_copies_count_against_the_pool(folders, monkeypatch):
    """Each prompt is a batch, and the first takes over a quarter of the pool. No copy ends."""
    may_copy, run_job = threading.Event(), Offloads._run_job
    monkeypatch.setattr(Offloads, "_run_job", lambda *job: may_copy.wait() and run_job(*job))
    with simulated([FULL], blocks=90, async_scheduling=False, max_num_seqs=1) as simulation:

        def copy_at_the_end():
            if not simulation.scheduler.get_num_unfinished_requests():
                may_copy.set()

        texts = [simulation.text(tokens + 1) for tokens in (384, *[33] * 5)]
        simulation.run(*(Turn(t, len(t) - 1, 1) for t in texts), between_steps=copy_at_the_end)
        simulation.flush()
        assert simulation.run(*(Turn(t, len(t) - 1, 1) for t in texts)) == [368, 32, 32, 32, 0, 0]
