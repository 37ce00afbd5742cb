"""What ucm does around SGLang's loading of weights, and when a load may overlap a forward pass."""

import sys
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("sglang")

from tests.gpu.cases import Tier, plain_pool
from tests.support import models
from tests.support.engine import Engine
from tests.support.fake_gpu import DEVICE_BYTES, FakeGpu
from tests.support.logs import wait_until
from tests.support.server import Folders
from ucm import logger
from ucm.cache import preparation
from ucm.config import read_settings
from ucm.integration.sglang import startup, ucm_direct_linker
from ucm.integration.sglang.loads import unwaiting_reader
from ucm.transfer.native import NativeLoad

GIB = 1 << 30


@pytest.fixture
def folders():
    with Folders("32MiB", "32MiB") as folders:
        yield folders
    logger.configure_from_environment()


def load_weights(monkeypatch, folders, host_size, original):
    settings = read_settings({"host_path": str(folders.host), "host_size": host_size})
    monkeypatch.setattr(startup, "_early_settings", lambda: settings)
    monkeypatch.setattr(startup, "_model_problem", lambda _args: None)
    worker = SimpleNamespace(model_runner=SimpleNamespace(device="cpu", gpu_id=None))
    startup.load_weights(original, SimpleNamespace(server_args=None, tp_worker=worker))


def test_the_tier_is_created_while_the_weights_load(monkeypatch, folders):
    def load_until_the_tier_exists(_scheduler):
        wait_until(lambda: list(folders.host.glob("*/*/index")), "the RAM tier")

    monkeypatch.setattr(preparation, "SLOW_TO_CREATE_BYTES", 0)
    load_weights(monkeypatch, folders, "32MiB", load_until_the_tier_exists)


def test_the_pool_is_sized_without_the_memory_that_registering_takes(monkeypatch, folders):
    gpu, tier = FakeGpu(), Tier()
    monkeypatch.setattr("ucm.transfer.cuda.gpu.import_cupy", lambda _device: gpu.cupy)
    monkeypatch.setattr(startup, "create_tier_in_background", lambda _settings: None)
    load_weights(monkeypatch, folders, "512GiB", lambda _scheduler: None)
    assert GIB < DEVICE_BYTES - gpu.api.mem_get_info()[0] < 1.1 * GIB
    with closing(gpu.open([plain_pool(gpu.device).layout], tier.host, 4)) as copier:
        assert copier.registration_cost.free_before_bytes == DEVICE_BYTES


@pytest.mark.parametrize(
    "variable", ["SGLANG_OPT_DFLASH_AUX_OVERLAP", "SGLANG_ENABLE_EAGLE_POST_VERIFY_CUDA_GRAPH"]
)
def test_the_features_that_read_kv_without_waiting(monkeypatch, variable):
    drafting = SimpleNamespace(speculative_algorithm="DFLASH")
    assert unwaiting_reader(drafting) is None
    assert "megakernel" in unwaiting_reader(SimpleNamespace(enable_nvidia_megakernel=True))
    monkeypatch.setenv(variable, "1")
    assert unwaiting_reader(drafting) == variable
    assert unwaiting_reader(SimpleNamespace(speculative_algorithm=None)) is None
    monkeypatch.setitem(sys.modules, "sglang.srt.speculative.dmtp_worker", None)
    assert "DMTP" in unwaiting_reader(drafting)


@pytest.mark.parametrize("reader", [None, "--enable-nvidia-megakernel"])
def test_with_such_a_reader_a_load_ends_before_the_forward_pass(monkeypatch, folders, reader):
    monkeypatch.setattr(ucm_direct_linker, "unwaiting_reader", lambda _options: reader)
    with closing(Engine(folders)) as engine:
        ids = models.prompt(160)
        kv = engine.compute(ids)
        engine.flush()
        req = engine.enqueue(ids)
        assert engine.match(req) == 160
        slots = engine.queue_load(req)
        counter, steps = engine.linker.layer_done_counter, []
        counter.has_consumer = True
        finish, wait_layer = NativeLoad.finish, NativeLoad.wait_layer
        monkeypatch.setattr(NativeLoad, "finish", lambda s: steps.append("end") or finish(s))
        monkeypatch.setattr(
            NativeLoad, "wait_layer", lambda s, n: steps.append("forward") or wait_layer(s, n)
        )
        assert engine.run_batch() == [] and torch.equal(engine.read(slots), kv)
        assert steps[0] == ("end" if reader else "forward")
