"""Prefill steps are timed on the GPU, so a pause of the scheduler does not show in their rate."""

from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("sglang")

from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import get_context

from tests.support.fake_gpu import FakeGpu
from ucm.integration.sglang.steps import Steps

CHUNKS = [(8192, 8192), (8192, 70_000), (256, 0)]


@pytest.mark.parametrize("overlaps", [True, False])
def test_a_step_takes_as_long_as_the_gpu_worked_on_it(monkeypatch, overlaps):
    gpu, timed = FakeGpu(), []
    for name in ("Event", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, getattr(gpu.api, name))
    stream = gpu.forward_stream if overlaps else gpu.api.current_stream()
    requests = SimpleNamespace(
        prefilled=lambda chunks, seconds, _: timed.append((*chunks, seconds)),
        watch_queue=lambda count: None,
    )
    steps = Steps(SimpleNamespace(requests=requests, is_open=True), None)

    def forward(_scheduler, batch):
        tokens = batch.extend_lens[0]
        stream.enqueue(lambda: setattr(gpu, "clock_ms", gpu.clock_ms + tokens / 8))

    with get_context().override_server_args(disable_overlap_schedule=not overlaps):
        for tokens, before in CHUNKS:
            batch = SimpleNamespace(
                forward_mode=ForwardMode.EXTEND,
                extend_lens=[tokens],
                prefix_lens=[before],
                hicache_consumer_index=-1,
                device="cuda",
            )
            steps.run_batch(forward, gpu, batch)
    steps.report()
    assert timed == [] and gpu.synchronisations == 0
    stream.synchronize()  # All three steps run while the scheduler is away.
    steps.report()
    assert timed == [(chunk, chunk[0] / 8000) for chunk in CHUNKS]
