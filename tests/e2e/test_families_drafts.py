"""Speculative decoding: the draft model's KV is restored with the target's."""

import pytest

from tests.support import models
from tests.support.restores import assert_same_answer, displace
from tests.support.server import OLD_SGLANG

TOKENS, RESTORED, NEW_TOKENS = 200, 192, 24

NO_DRAFT_KV = """
from ucm.integration.sglang.pools import describe

patch(describe, "_draft_regions", lambda *_: [])
"""


def cold_and_restored(server):
    ids = models.prompt(TOKENS, seed=1)
    cold = server.generate(ids, NEW_TOKENS)
    displace(server)
    restored = server.generate(ids, NEW_TOKENS)
    assert_same_answer(server, restored, cold, host_tokens=RESTORED)
    return cold.meta["spec_verify_ct"], restored.meta["spec_verify_ct"]


def test_a_hit_needs_as_few_verify_steps_as_a_cold_request(self_draft):
    cold, restored = cold_and_restored(self_draft)
    assert restored == cold


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "version"),
    [
        ("llama_with_eagle", None),
        ("llama_drafting_for_itself", OLD_SGLANG),
    ],
)
def test_so_does_a_hit_with_other_drafts(new_server, family, version):
    cold, restored = cold_and_restored(new_server(getattr(models, family)(), version=version))
    assert restored == cold


@pytest.mark.long
def test_a_draft_whose_heads_are_split_beside_a_target_whose_latent_is_not(new_server):
    server = new_server(models.mla(), models.llama_drafting_for_itself().flags, tp=2)
    assert server.log.wait("CacheConfig")[0]["pools"] == "kv,kv2"
    cold, restored = cold_and_restored(server)
    assert restored == cold


def test_without_the_draft_s_kv_a_hit_needs_more_steps(self_draft):
    """The answer stays right, so only the count of steps can show that the draft's KV is lost."""
    self_draft.inject(NO_DRAFT_KV)
    self_draft.reopen()
    cold, restored = cold_and_restored(self_draft)
    assert restored > cold
