"""The CPU platform computes what transformers does."""

import pytest

from tests.support import models
from tests.support.server import OLD_SGLANG
from tests.support.shared_servers import on

pytestmark = pytest.mark.skipif(models.DEVICE != "cpu", reason="tests the CPU platform")

VERSIONS = [pytest.param(None, id="new"), pytest.param(OLD_SGLANG, marks=pytest.mark.long)]
CHUNKS = ["--chunked-prefill-size", "192"]

# Zeroes one layer's keys before each prefill.
SPOIL = """
    from sglang.srt.model_executor.model_runner import ModelRunner

    def spoil(runner, forward_batch, *args, forward=ModelRunner.forward, **kwargs):
        if forward_batch.forward_mode.is_extend():
            runner.token_to_kv_pool.k_buffer[1].zero_()
        return forward(runner, forward_batch, *args, **kwargs)

    patch(ModelRunner, "forward", spoil)
"""


def mamba():
    """With more groups, SGLang normalises each and transformers all together."""
    return models.mamba(mamba_n_groups=1)


def assert_like_transformers(model, prompts, replies):
    import torch
    from transformers import AutoModelForCausalLM

    reference = AutoModelForCausalLM.from_pretrained(str(model), dtype=torch.float32)
    for ids, reply in zip(prompts, replies, strict=True):
        with torch.no_grad():
            logits = reference(torch.tensor([ids + reply.output_ids]), use_cache=False).logits
        best = logits[0, len(ids) - 1 : -1].log_softmax(-1).max(-1)
        assert reply.output_ids == best.indices.tolist()
        assert reply.logprobs == pytest.approx(best.values.tolist(), abs=1e-3)


@on("mla", "sliding_window")
def test_cold_requests_and_device_hits_match_transformers(server):
    assert_cold_requests_and_device_hits_match(server)


@pytest.mark.long
@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(
    "make", [mamba, models.llama, models.mla, models.mla_with_mtp, models.sliding_window]
)
def test_they_match_without_ucm_too(new_server, make, version):
    server = new_server(make(), CHUNKS, switch="absent", version=version)
    assert_cold_requests_and_device_hits_match(server)


def every_token_picked():
    """Index keys are rounded to FP8, so in a close call transformers would pick other tokens."""
    return models.sparse_attention(index_topk=512)


@pytest.mark.long
@pytest.mark.parametrize(
    "make", [models.delta_net, models.gpt_oss, models.gemma3, every_token_picked]
)
def test_so_do_the_families_that_need_operators_of_ours(new_server, make):
    assert_cold_requests_and_device_hits_match(new_server(make(), CHUNKS, switch="absent"))


def assert_cold_requests_and_device_hits_match(server):
    # 120 tokens cross a point where a recurrent state is kept while decoding.
    prompts = [models.prompt(tokens, seed=tokens) for tokens in (120, 150, 300)]
    cold = server.generate_many(prompts, 12)
    longer = [ids + reply.output_ids + [7] for ids, reply in zip(prompts, cold, strict=True)]
    hits = server.generate_many(longer, 12)

    assert [reply.cached_tokens for reply in cold] == [0, 0, 0]
    assert all(reply.device_tokens >= 64 for reply in hits)
    assert_like_transformers(server.model, prompts + longer, cold + hits)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.long
def test_a_convolution_state_continues_a_conversation(new_server, version):
    server = new_server(models.short_conv(), switch="absent", version=version)
    first = models.prompt(50, seed=1)
    cold = server.generate(first)
    second = first + cold.output_ids + models.prompt(5, seed=2)
    hit = server.generate(second)

    assert hit.device_tokens >= len(first)
    assert_like_transformers(server.model, [first, second], [cold, hit])


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.long
def test_right_drafts_are_accepted(new_server, version):
    server = new_server(models.llama_drafting_for_itself(), switch="absent", version=version)
    prompts = [models.prompt(tokens, seed=tokens) for tokens in (40, 90)]
    replies = server.generate_many(prompts, 31)

    # SGLang hides the prompt's first token from the draft, so it is not always right.
    assert all(reply.meta["spec_verify_ct"] <= 20 for reply in replies)
    assert_like_transformers(server.model, prompts, replies)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.long
def test_an_image_decides_the_output_and_the_hit(new_server, version):
    server = new_server(models.vision(), switch="absent", version=version)
    ids = models.IMAGE_TOKENS + models.prompt(40, seed=1)
    cold, hit, other = (server.generate(ids, image_data=models.image(n)) for n in (1, 1, 2))

    assert (hit.device_tokens, hit.output_ids) == (96, cold.output_ids)
    assert other.cached_tokens == 0
    assert other.output_ids != cold.output_ids


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.long
def test_an_adapter_changes_the_output(new_server, version):
    flags = [*models.LORA_FLAGS, "--lora-paths", f"tuned={models.lora()}"]
    server = new_server(flags=flags, switch="absent", version=version)
    ids = models.prompt(100, seed=1)
    base = server.generate(ids)
    cold, hit = (server.generate(ids, lora_path="tuned") for _ in range(2))

    assert cold.output_ids != base.output_ids
    assert (hit.device_tokens, hit.output_ids) == (96, cold.output_ids)
    assert_like_transformers(server.model, [ids], [base])


@pytest.mark.long
def test_dp_attention_matches_transformers(new_server):
    server = new_server(models.mla(), ["--attn-dp-size", "2"], tp=2, switch="absent")
    prompts = [models.prompt(tokens, seed=tokens) for tokens in (30, 70, 90)]
    assert_like_transformers(server.model, prompts, server.generate_many(prompts))


def test_the_test_model_shows_wrong_kv_in_its_output_ids(tp1):
    tp1.inject(SPOIL)
    for seed in range(5):
        ids = models.prompt(100, seed)
        assert tp1.generate(ids).output_ids != tp1.generate(ids).output_ids
