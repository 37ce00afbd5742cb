"""Pipeline parallelism: every stage restores its own layers, and all stages take the same hit."""

import pytest

from tests.support import models
from tests.support.hits import leave_on_ssd_only, pinned_pages
from tests.support.logs import wait_until
from tests.support.restores import TOLERANCE, assert_same_answer, displace
from tests.support.server import MODEL_LOADS, Folders, free_port
from tests.support.shared_servers import ADMIN_KEY
from tests.support.stores import options_of
from ucm.store import admin

TOKENS, RESTORED = 200, 192
FLAGS = ["--pp-size", 2, "--chunked-prefill-size", 192]
# A busy test machine must not turn a hit into a missed deadline.
ENV = {"UCM_STAGE_TIMEOUT_MS": 60_000}

STORE_NOTHING = """
copies = scheduler.tree_cache.linker.cache_linker.cache.copies
if scheduler.tree_cache.pp_rank == STAGE:
    patch(copies, "offload", lambda runs, label, offload=copies.offload: offload([], label))
"""

# The stage's pages are cleared at the last moment, after the stages have agreed on the hit.
CLEAR_BEFORE_LOAD = """
from ucm.config import load_settings
from ucm.store import admin

def clear_and_load(*args, load=scheduler.tree_cache.linker.cache_linker.load):
    admin.clear(load_settings().store_options())
    return load(*args)

patch(scheduler.tree_cache.linker.cache_linker, "load", clear_and_load)
"""

FAIL_LOADS = """
if scheduler.tree_cache.pp_rank == STAGE:
    linker = scheduler.tree_cache.linker.cache_linker
    finish = linker.finish_layer_wise_loading
    patch(linker, "finish_layer_wise_loading", lambda index: finish(index) and False)
"""


def assert_restores_from_ram_and_ssd(server, ranks=2):
    """Returns the prompt and its answer."""
    ids = models.prompt(TOKENS, seed=1)
    cold = server.generate(ids)
    assert cold.cached_tokens == 0
    displace(server)
    reply = server.generate(ids)
    loads = assert_same_answer(server, reply, cold, ranks, host_tokens=RESTORED)
    assert sorted(load["tp_rank"] for load in loads) == list(range(ranks))
    (match,) = server.log.wait("CacheMatch", request_id=reply.rid)
    assert match["hit_external_tokens"] == RESTORED
    displace(server)
    leave_on_ssd_only(server)
    assert_same_answer(server, server.generate(ids), cold, ranks, disk_tokens=RESTORED)
    return ids, cold


def assert_a_stage_that_lacks_pages_shortens_the_hit(server, stage):
    ids = models.prompt(400, seed=10 + stage)
    server.generate(ids[:140], 1)
    server.inject(STORE_NOTHING, STAGE=stage)
    full = server.generate(ids, cache_salt="only one stage stores this")
    server.generate(ids)
    server.inject("undo_patches()")
    displace(server)
    reply = server.generate(ids)
    assert_same_answer(server, reply, full, ranks=2, host_tokens=128)
    assert server.log.wait("CacheMatch", request_id=reply.rid)[0]["miss"] in ("evicted", "new")
    missed = server.generate(ids, cache_salt="only one stage stores this")
    assert (missed.cached_tokens, missed.output_ids) == (0, full.output_ids)


def test_two_stages(new_server):
    server = new_server(flags=FLAGS, env=ENV)
    ids, cold = assert_restores_from_ram_and_ssd(server)
    assert len({line["namespace"] for line in server.log.events("CacheIdentity")}) == 2
    for stage in (0, 1):
        assert_a_stage_that_lacks_pages_shortens_the_hit(server, stage)

    server.inject(FAIL_LOADS, STAGE=1)
    for prompt in (ids, ids + models.prompt(400)):  # The second one has more chunks to come.
        body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": 4}}
        assert server.post("/generate", body).status_code == 503
    server.inject("undo_patches()")
    server.inject(CLEAR_BEFORE_LOAD)
    assert_same_answer(server, server.generate(ids), cold, ranks=2, host_tokens=RESTORED)
    server.flush()
    wait_until(lambda: pinned_pages(server) == 0, "the last pin to go")


@pytest.mark.long
@pytest.mark.parametrize("family", ["gpt_oss", "sparse_attention", "nemotron"])
def test_other_families(new_server, family):
    server = new_server(getattr(models, family)(), FLAGS, env=ENV)
    assert_restores_from_ram_and_ssd(server)
    assert_a_stage_that_lacks_pages_shortens_the_hit(server, stage=1)


@pytest.mark.long
def test_two_stages_of_two_ranks(new_server):
    assert_restores_from_ram_and_ssd(new_server(flags=FLAGS, env=ENV, tp=2), ranks=4)


@pytest.mark.long
def test_stages_on_two_hosts_with_a_store_each(new_server):
    flags = [*FLAGS, "--nnodes", 2, "--dist-init-addr", f"127.0.0.1:{free_port()}"]
    nodes = [new_server(None, [*flags, "--node-rank", n], env=ENV, start=False) for n in range(2)]
    first, second = (node.launch() for node in nodes)
    first.wait_ready()
    ids = models.prompt(TOKENS, seed=1)
    cold = first.generate(ids)
    displace(first)
    leave_on_ssd_only(second)
    reply = first.generate(ids)
    assert_same_answer(first, reply, cold, ranks=1, host_tokens=RESTORED)
    assert_same_answer(second, reply, cold, ranks=1, disk_tokens=RESTORED)

    displace(first)
    admin.clear(options_of(second.folders))
    missed = first.generate(ids)
    assert (missed.cached_tokens, missed.output_ids) == (0, cold.output_ids)


@pytest.mark.long
def test_a_crowd_that_overfills_the_device_and_ram_gets_the_right_answers(new_server):
    """Prompts share heads, span chunks, lose device hits while they wait, and are retracted."""
    heads = [models.prompt(160, seed) for seed in range(4)]
    prompts = [heads[n % 4] + models.prompt(40 + 25 * n, seed=10 + n) for n in range(16)]
    flags = [*FLAGS, "--max-total-tokens", 1536, "--schedule-conservativeness", 0]
    with Folders(host_size="16MiB") as folders:
        server = new_server(flags=flags, env=ENV, folders=folders)
        expected = [server.generate(ids, 40, cache_salt=str(ids)) for ids in prompts]
        restored_tokens = 0
        for _ in range(4):
            for reply, cold in zip(server.generate_many(prompts, 40), expected, strict=True):
                assert reply.output_ids == cold.output_ids
                assert reply.logprobs == pytest.approx(cold.logprobs, abs=10 * TOLERANCE)
                restored_tokens += reply.external_tokens
        assert restored_tokens > sum(map(len, prompts))
        assert "Retract requests" in server.log.text
        server.flush()
        wait_until(lambda: pinned_pages(server) == 0, "the last pin to go")
        server.close()


@pytest.mark.long
def test_pages_from_before_a_weight_update_do_not_hit(new_server):
    server = new_server(flags=[*FLAGS, "--admin-api-key", ADMIN_KEY], env=ENV)
    server.headers["Authorization"] = f"Bearer {ADMIN_KEY}"
    ids = models.prompt(TOKENS, seed=1)
    before = server.generate(ids)
    server.flush()
    update = server.post("/update_weights_from_disk", {"model_path": str(models.llama(seed=1))})
    assert update.status_code == 200, update.text
    after = server.generate(ids)
    assert after.cached_tokens == 0
    assert after.output_ids != before.output_ids
    displace(server)
    assert_same_answer(server, server.generate(ids), after, ranks=2, host_tokens=RESTORED)
    assert "private ingredient=weights" in server.log.text


@pytest.mark.long
def test_a_stage_with_nothing_but_windows_is_refused(new_server):
    model = models.gpt_oss(layer_types=[*["sliding_attention"] * 3, "full_attention"])
    server = new_server(model, FLAGS, page_size=None, start=False)
    assert "--disable-hybrid-swa-memory" in server.start_fails()


@pytest.mark.long
def test_a_stage_without_a_recurrent_layer_is_refused(new_server):
    log = new_server(models.nemotron(pattern="M***"), FLAGS, start=False).start_fails()
    assert log.count("SGLANG_PP_LAYER_PARTITION") == 1, log[-3000:]
    assert MODEL_LOADS not in log
