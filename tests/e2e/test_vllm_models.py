"""Under vLLM, each kind of model and request gives the same answer from restored pages."""

import pytest

from tests.e2e.test_cpu_platform import assert_like_transformers
from tests.support import models
from tests.support.hits import HIT, PROMPT, leave_on_ssd_only, store
from tests.support.restores import assert_same_answer, displace
from tests.support.shared_servers import on
from tests.support.stores import options_of
from ucm.store import admin


def assert_same_answer_from_ram_and_ssd(server):
    ids, on_device = store(server)
    displace(server)
    assert_same_answer(server, server.generate(ids), on_device, host_tokens=HIT)
    displace(server)
    leave_on_ssd_only(server)
    assert_same_answer(server, server.generate(ids), on_device, disk_tokens=HIT)


@on("vllm_tp1", "vllm_mla", "vllm_window", "vllm_mamba")
def test_the_answer_is_the_same_from_ram_and_from_ssd(server):
    assert_same_answer_from_ram_and_ssd(server)


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "flags"),
    [
        (models.llama, ["--kv-cache-dtype", "fp8_e4m3"]),
        (models.llama, ["--dtype", "bfloat16"]),
        (models.llama, ["--pipeline-parallel-size", "2"]),
        (models.sliding_window, ["--disable-hybrid-kv-cache-manager"]),
    ],
    ids=["fp8", "bfloat16", "pp2", "windows in one group"],
)
def test_variants_of_those_pools(new_vllm, model, flags):
    assert_same_answer_from_ram_and_ssd(new_vllm(model(), flags))


@pytest.mark.long
def test_gated_delta_nets(new_vllm):
    server = new_vllm(models.delta_net())
    ids = models.prompt(150, seed=150)
    assert_like_transformers(server.model, [ids], [server.generate(ids)])
    assert_same_answer_from_ram_and_ssd(server)
    test_a_conversation_resumes_where_it_does_on_the_device(server)
    test_a_shared_system_prompt_hits_as_far_as_it_does_on_the_device(server)


@pytest.mark.long
def test_a_model_with_a_window_in_every_layer(new_vllm):
    server = new_vllm(models.sliding_window(layer_types=["sliding_attention"] * 4))
    ids, on_device = store(server)
    displace(server)
    assert_same_answer(server, server.generate(ids), on_device, host_tokens=HIT)


@pytest.mark.long
@pytest.mark.parametrize("model", [models.llama, models.sliding_window])
def test_pages_hit_without_vllms_own_prefix_cache(new_vllm, model):
    server = new_vllm(model(), ["--no-enable-prefix-caching"])
    ids = models.prompt(PROMPT)
    cold = server.generate(ids)
    displace(server)
    assert_same_answer(server, server.generate(ids), cold, host_tokens=HIT)


@on("vllm_window", "vllm_mamba")
def test_a_conversation_resumes_where_it_does_on_the_device(server):
    def two_turns(salt, between):
        first = models.prompt(PROMPT, seed=1)
        answer = server.generate(first, 45, cache_salt=salt).output_ids
        between()
        return server.generate(first + answer + models.prompt(30, seed=2), cache_salt=salt)

    on_device = two_turns("device", lambda: None)
    restored = two_turns("store", lambda: displace(server))
    assert restored.external_tokens >= on_device.device_tokens >= HIT
    assert_same_answer(server, restored, on_device, host_tokens=restored.external_tokens)


@on("vllm_window", "vllm_mamba")
def test_a_shared_system_prompt_hits_as_far_as_it_does_on_the_device(server):
    def third_reply(salt, between):
        system = models.prompt(600, seed=1)
        for number in (2, 3, 4):
            between()
            reply = server.generate(system + models.prompt(100, seed=number), cache_salt=salt)
        return reply

    on_device = third_reply("device", lambda: None)
    assert on_device.device_tokens > 500
    restored = third_reply("store", server.flush)
    assert_same_answer(server, restored, on_device, host_tokens=on_device.device_tokens)


@on("vllm_tp1", "vllm_window")
def test_a_head_that_the_store_lost_is_stored_again(server):
    ids = models.prompt(PROMPT)
    server.generate(ids)
    server.flush()
    server.generate(ids)
    admin.clear(options_of(server.folders))
    longer = ids + models.prompt(20)
    on_device = server.generate(longer)
    assert on_device.device_tokens == HIT
    displace(server)
    assert_same_answer(server, server.generate(longer), on_device, host_tokens=208)


@on("vllm_tp1")
def test_a_salt_keeps_tenants_apart_and_a_request_may_opt_out(server):
    def cached(**fields):
        server.flush()
        return server.generate(ids, **fields).cached_tokens

    ids = models.prompt(PROMPT)
    for wish in ({"ucm": {"store": False}}, {"lmcache.skip_save": True}, {"ucm": "no"}):
        assert cached(kv_transfer_params=wish) == 0
    assert [cached(), cached(kv_transfer_params={"ucm": {"store": False}})] == [0, HIT]
    assert [cached(cache_salt=salt) for salt in ("first", "second", "first")] == [0, 0, HIT]


@on("vllm_tp1")
def test_an_expired_page_misses_as_expired(server, folders, clock):
    server.reopen(folders=folders, UCM_TTL="1h")
    ids = models.prompt(PROMPT)
    with clock.followed_by(server):
        server.generate(ids, 1)
        server.flush()
        clock.advance(3601)
        (match,) = server.log.wait("CacheMatch", request_id=server.generate(ids, 1).rid)
    assert (match["hit_external_tokens"], match["miss"]) == (0, "expired")
