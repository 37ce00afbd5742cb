"""Every model family that runs without a GPU gives the same answer from restored pages."""

import pytest

from tests.support import models
from tests.support.restores import assert_same_answer, displace, reboot
from tests.support.server import OLD_SGLANG
from tests.support.shared_servers import on

TOKENS = 200
# Recurrent state is kept every 64 tokens, and the others in pages of 16.
RESTORED = 192
WINDOWS_ONLY = {"layer_types": ["sliding_attention"] * 4}


def assert_same_answer_from_ram(server):
    """Returns the prompt and the reply to a device hit on it."""
    ids = models.prompt(TOKENS, seed=1)
    server.generate(ids)
    on_device = server.generate(ids)
    assert (on_device.device_tokens, on_device.external_tokens) == (RESTORED, 0)
    displace(server)
    assert_same_answer(server, server.generate(ids), on_device, host_tokens=RESTORED)
    return ids, on_device


@on("mla", "sliding_window", "mamba")
def test_the_answer_is_the_same_from_ram_and_from_ssd(server):
    ids, on_device = assert_same_answer_from_ram(server)
    displace(server)
    # A busy test machine must not turn a hit into a missed deadline.
    server.reopen(lose_host_tier=True, UCM_STAGE_TIMEOUT_MS=60_000)
    assert_same_answer(server, server.generate(ids), on_device, disk_tokens=RESTORED)


@pytest.mark.long
@pytest.mark.parametrize("family", ["mla", "sliding_window", "mamba"])
@pytest.mark.parametrize(("tp", "version"), [(1, None), (2, None), (1, OLD_SGLANG)])
def test_the_answer_is_the_same_after_a_reboot(new_server, family, tp, version):
    server = new_server(getattr(models, family)(), tp=tp, version=version)
    ids, on_device = assert_same_answer_from_ram(server)
    reboot(server)
    assert_same_answer(server, server.generate(ids), on_device, disk_tokens=RESTORED)


@on("mamba", "sliding_window")
def test_state_and_windows_are_loaded_ahead_in_prefetch_mode(server):
    server.reopen(load_options={"load_mode": "prefetch"})
    assert_same_answer_from_ram(server)


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "config", "flags"),
    [
        ("mamba", {"layer_types": ["mamba"] * 4}, []),
        ("sliding_window", WINDOWS_ONLY, ["--disable-hybrid-swa-memory"]),
        ("llama", {}, ["--kv-cache-dtype", "fp8_e4m3"]),
    ],
    ids=["no attention at all", "windows in a plain pool", "fp8"],
)
def test_variants_of_those_pools(new_server, family, config, flags):
    assert_same_answer_from_ram(new_server(getattr(models, family)(**config), flags))


@pytest.mark.long
def test_a_conversation_resumes_from_a_convolution_s_state(new_server):
    server = new_server(models.short_conv(), page_size=None)
    first = models.prompt(40, seed=1)
    ids = first + server.generate(first).output_ids + models.prompt(20, seed=2)
    displace(server)
    restored = server.generate(ids)

    server.flush()
    recomputed = server.generate(ids, cache_salt="nothing stored")
    assert recomputed.cached_tokens == 0
    assert restored.external_tokens >= len(first)
    assert_same_answer(server, restored, recomputed, host_tokens=restored.external_tokens)


@on("sliding_window", "mamba")
def test_a_prompt_that_branches_off_resumes_where_its_state_was_kept(server):
    ids = models.prompt(400, seed=1)
    branch = ids[:300] + models.prompt(50, seed=2)
    for salt in ("device", "store"):
        server.generate(ids[:140], cache_salt=salt)
        server.generate(ids, cache_salt=salt)
    on_device = server.generate(branch, cache_salt="device")
    assert 0 < on_device.device_tokens < 288

    displace(server)
    restored = server.generate(branch, cache_salt="store")
    assert_same_answer(server, restored, on_device, host_tokens=on_device.device_tokens)


LEAVE_OUT = """
from ucm.integration.sglang.pools import describe

def all_but_one(regions, page_size, assemble=describe.assemble):
    left_out = [region for region in regions if region.source == SOURCE][0]
    return assemble([region for region in regions if region is not left_out], page_size)

patch(describe, "assemble", all_but_one)
"""


@pytest.mark.parametrize(
    ("server", "source"),
    [("mla", "kv"), ("sliding_window", "swa"), ("mamba", "mamba")],
    indirect=["server"],
)
def test_the_answer_changes_if_one_buffer_is_left_out(server, source):
    """Shows that the tests above can fail."""
    server.inject(LEAVE_OUT, SOURCE=source)
    server.reopen()
    ids = models.prompt(TOKENS, seed=1)
    cold = server.generate(ids)
    displace(server)
    restored = server.generate(ids)
    assert restored.external_tokens == RESTORED
    assert restored.logprobs != pytest.approx(cold.logprobs, abs=1e-3)


@pytest.mark.long
def test_a_pool_of_windows_only_stops_start_up_with_the_way_out(new_server):
    server = new_server(models.sliding_window(**WINDOWS_ONLY), page_size=None, start=False)
    assert "--disable-hybrid-swa-memory" in server.start_fails()
