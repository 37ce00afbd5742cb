"""The hybrid and sparse models that people deploy give the same answer from restored pages."""

import pytest

from tests.support import models
from tests.support.restores import assert_same_answer, displace
from tests.support.shared_servers import ADMIN_KEY

TOKENS, RESTORED = 200, 192

# Leaves the first layer's buffer with this label out of ucm, so a restore finds other data there.
LEAVE_OUT = """
from ucm.integration.sglang.pools import describe

def all_but_one(regions, page_size, assemble=describe.assemble):
    left_out = next(r for r in regions if f"{r.source} {r.label}".startswith(BUFFER))
    return assemble([region for region in regions if region is not left_out], page_size)

undo_patches()
patch(describe, "assemble", all_but_one)
"""

BUFFERS = {
    "delta_net": ["mamba temporal state", "mamba conv state", "kv K"],
    "gpt_oss": ["swa K", "kv V"],
    "gemma3": ["swa K", "kv V"],
    "sparse_attention": ["kv index keys", "kv latent"],
}


@pytest.mark.parametrize(
    ("family", "tp"),
    [
        ("delta_net", 1),
        *(pytest.param(family, 1, marks=pytest.mark.long) for family in list(BUFFERS)[1:]),
        *(pytest.param(family, 2, marks=pytest.mark.long) for family in BUFFERS),
    ],
)
def test_the_answer_is_the_same_from_ram_and_ssd_and_needs_every_buffer(new_server, family, tp):
    # A busy test machine must not turn a hit into a missed deadline.
    options = {"env": {"UCM_STAGE_TIMEOUT_MS": 60_000}, "flags": ["--admin-api-key", ADMIN_KEY]}
    server = new_server(getattr(models, family)(), tp=tp, **options)
    server.headers["Authorization"] = f"Bearer {ADMIN_KEY}"
    ids = models.prompt(TOKENS, seed=1)
    cold = server.generate(ids)
    displace(server)
    assert_same_answer(server, server.generate(ids), cold, host_tokens=RESTORED)
    displace(server)
    server.reopen(lose_host_tier=True)
    assert_same_answer(server, server.generate(ids), cold, disk_tokens=RESTORED)

    for buffer in BUFFERS[family]:
        server.inject(LEAVE_OUT, BUFFER=buffer)
        server.reopen()
        cold = server.generate(ids, cache_salt=buffer)
        displace(server)
        restored = server.generate(ids, cache_salt=buffer)
        assert restored.external_tokens == RESTORED
        assert restored.logprobs != pytest.approx(cold.logprobs, abs=1e-3), buffer
