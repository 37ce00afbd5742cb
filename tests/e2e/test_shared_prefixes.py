"""Prompts that begin alike hit as far as they would on the device."""

import pytest

from tests.support import models
from tests.support.logs import wait_until
from tests.support.restores import assert_same_answer
from tests.support.server import OLD_SGLANG
from tests.support.shared_servers import on
from tests.support.stores import options_of
from ucm.store import admin

SHARED = 600


def branch_point(server):
    """Recurrent state is kept every 64 tokens, and a window at any page."""
    step = 64 if "mamba_d_state" in server.model.config else server.page_size
    return SHARED // step * step


def chats(count):
    system = models.prompt(SHARED)
    return [[*system, number + 3, *models.prompt(99)] for number in range(count)]


def assert_hits_with_a_cold_answer(server, ids, tokens):
    server.flush()
    restored = server.generate(ids)
    server.flush()
    cold = server.generate(ids, cache_salt="nothing stored")
    assert_same_answer(server, restored, cold, host_tokens=tokens)


def assert_a_branch_on_the_device_is_stored(server):
    *earlier, last = chats(4)
    assert [server.generate(ids).device_tokens for ids in earlier][2] == branch_point(server)
    assert_hits_with_a_cold_answer(server, last, branch_point(server))


def assert_a_branch_is_found_in_the_store(server):
    *earlier, last = chats(3)
    for ids in earlier:
        server.generate(ids)
        server.flush()
    assert_hits_with_a_cold_answer(server, last, branch_point(server))


def assert_a_restored_prefix_stays(server):
    ids = models.prompt(200)
    cold = server.generate(ids)
    server.flush()
    replies = [server.generate(ids) for _ in range(3)]
    hits = [(reply.device_tokens, reply.external_tokens) for reply in replies]
    assert hits == [(0, 192), (192, 0), (192, 0)]
    for reply in replies:
        assert reply.logprobs == pytest.approx(cold.logprobs, abs=1e-3)


@on("mamba", "sliding_window")
def test_a_state_that_a_stored_node_gains_later_is_stored(server):
    assert_a_branch_on_the_device_is_stored(server)


@on("mamba", "sliding_window")
def test_a_branch_point_is_found_when_only_the_store_has_the_system_prompt(server):
    assert_a_branch_is_found_in_the_store(server)


@on("mamba")
def test_a_restored_prefix_with_a_short_tail_stays_on_the_device(server):
    assert_a_restored_prefix_stays(server)


@on("mamba")
def test_a_restored_system_prompt_stays_on_the_device_once_prompts_branch_off_it(server):
    first, second, *later, last = chats(5)
    server.generate(first)
    server.generate(second)
    server.flush()
    assert [server.generate(ids).external_tokens for ids in later] == [576, 576]
    on_device = server.generate(last)
    cold = server.generate(last, cache_salt="nothing stored")
    assert on_device.device_tokens == 576
    assert on_device.logprobs == pytest.approx(cold.logprobs, abs=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("family", ["mamba", "sliding_window"])
@pytest.mark.parametrize("version", [None, OLD_SGLANG])
def test_the_same_on_one_rank_and_on_either_version(new_server, family, version):
    server = new_server(getattr(models, family)(), version=version)
    assert_a_branch_on_the_device_is_stored(server)
    server.flush()
    assert_a_branch_is_found_in_the_store(server)
    assert_a_restored_prefix_stays(server)


@pytest.mark.long
@pytest.mark.parametrize("family", ["mamba", "sliding_window"])
def test_both_kinds_branch_at_576_with_pages_of_64(new_server, family):
    server = new_server(getattr(models, family)(), ["--chunked-prefill-size", "512"], page_size=64)
    assert_a_branch_on_the_device_is_stored(server)
    server.flush()
    assert_a_branch_is_found_in_the_store(server)


@on("tp1", "mamba", long=["sliding_window", "tp2", "old_tp1", "self_draft"])
def test_a_head_that_the_store_lost_is_stored_again_with_the_next_tail(server):
    system = models.prompt(512)
    server.generate([*system, 3])
    drop_everything(server)
    chat = system + models.prompt(70)
    assert server.generate(chat).device_tokens == 512
    assert_hits_with_a_cold_answer(server, system + models.prompt(70), 512)
    server.flush()
    assert server.generate(chat).external_tokens == 576


def drop_everything(server):
    """`ucm clear`, once the server has stored what it was going to."""
    options = options_of(server.folders)

    def is_stored():
        status = admin.status(options)
        return status.disk.pages >= max(status.host.pages, 31) and not status.host.pinned_pages

    wait_until(is_stored, "write-behind")
    admin.clear(options)


@pytest.mark.long
def test_token_ids_from_a_million_up_hit_like_any_others(new_server):
    shape = {"hidden_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = models.llama(vocab_size=1_000_064, tie_word_embeddings=True, **shape)
    server = new_server(model, ["--skip-tokenizer-init"])
    system = models.prompt(200)
    server.generate(system)
    ids = system + list(range(1_000_000, 1_000_050))
    server.flush()
    cold = server.generate(ids, cache_salt="nothing stored")
    assert_same_answer(server, server.generate(ids), cold, host_tokens=192)
    server.flush()
    assert_same_answer(server, server.generate(ids), cold, host_tokens=240)
