"""What ucm does under a vLLM that it is not tested with. It runs as check_layouts.py does."""

import pytest
import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.request import Request

from tests.integration.vllm import rig
from tests.integration.vllm.check_layouts import (
    LAYOUTS,
    group,
    heads,
    round_trip,
    small_blocks,
    state_groups,
)
from tests.integration.vllm.check_layouts import settings as settings
from tests.integration.vllm.check_options import configured
from tests.integration.vllm.older import LACKS
from ucm.integration import versions
from ucm.integration.plugin import Refusal
from ucm.integration.vllm import compat, identity, probe


@pytest.fixture(autouse=True)
def untested(monkeypatch):
    monkeypatch.setattr(versions.Releases, "installed", lambda _: "0.99.0")


@pytest.fixture
def newest():
    if compat.BEFORE_0_35:
        pytest.skip(f"{LACKS} need of the probe, which describes the newer releases")


def test_the_probe_finds_everything(newest):
    assert probe.missing() == []
    configured()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda patch: patch.delattr(Request, "skip_reading_external_kv"), "Request.skip_reading"),
        (lambda patch: patch.setattr(BlockPool, "touch", lambda self, blocks, why: 0), "touch"),
        (lambda patch: patch.setattr(BlockPool, "touch", lambda self, ids: 0), "BlockPool.touch"),
        (lambda patch: patch.delattr(KVConnectorBase_V1, "on_new_request"), "on_new_request"),
        (
            lambda patch: patch.setattr(KVConnectorBase_V1, "wait_for_save", lambda self, step: 0),
            "KVConnectorBase_V1.wait_for_save",
        ),
        (
            lambda patch: patch.setitem(identity._OPTIONS, "new", ("cache_config", "renamed")),
            "CacheConfig.renamed",
        ),
    ],
    ids=["gone", "one more", "renamed parameter", "unknown hook", "hook's arguments", "option"],
)
def test_a_change_is_refused_by_name_with_the_arguments(change, named, newest, monkeypatch):
    change(monkeypatch)
    with pytest.raises(Refusal, match=rf"0\.99\.0 lacks or has changed what ucm needs: \S*{named}"):
        configured()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_passes_the_self_check(layout, settings):
    assert round_trip([group("kv", heads(2))], settings, layout=layout, tp=2) == 192


@pytest.mark.parametrize(
    ("groups", "options"),
    [
        (small_blocks(), {}),
        (state_groups(enable_prefix_caching=True), {}),
        ([group("kv", heads(block_size=64))], {"kernel_block": 16}),
        ([group("kv", heads(page_size_padded=5120))], {}),
    ],
    ids=["windows", "states", "split blocks", "padded"],
)
def test_hybrids_and_padding_pass_the_self_check(groups, options, settings):
    assert round_trip(groups, settings, **options) == 192


def with_scales(tensors):
    return tensors | {"kv.0.scales": torch.zeros(rig.BLOCKS, 4)}


def overlapping(tensors):
    return tensors | {"kv.1": tensors["kv.0"].as_strided(*shape_of(tensors["kv.0"]), 64)}


def narrowed(tensors):
    return tensors | {"kv.1": tensors["kv.1"][..., :-4]}


def shape_of(tensor):
    return tensor.shape, tensor.stride()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (with_scales, "1024 bytes of kv.0.scales are in no block"),
        (overlapping, "two of its blocks overlap"),
        (narrowed, "kv.1 has 3584 bytes a block, and vLLM has planned 4096"),
    ],
)
def test_the_self_check_refuses_a_layout_that_ucm_misreads(change, reason, settings, monkeypatch):
    allocate = rig.allocate_kv_cache
    monkeypatch.setattr(rig, "allocate_kv_cache", lambda *args: change(allocate(*args)))
    assert reason in rig.Engine([group("kv", heads())], settings).ranks[0].worker.handshake.refusal
