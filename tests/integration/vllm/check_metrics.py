"""How the health of tiers leaves an idle engine. tests/e2e/test_logs.py tests it with servers."""

import queue
from collections import defaultdict
from types import SimpleNamespace

from prometheus_client import REGISTRY

from ucm.integration.vllm import pulse
from ucm.integration.vllm.metrics import Exporter


def test_a_sick_process_shows_until_it_is_well_or_no_longer_heard():
    exporter = Exporter(SimpleNamespace(kv_transfer_config=None), defaultdict(list), [], {})

    def report(source, value):
        exporter.observe({"changes": [[source, "tier_healthy", ["m", "disk"], "set", [value]]]})
        return REGISTRY.get_sample_value("ucm:tier_healthy", {"model_name": "m", "tier": "disk"})

    assert [report("a", 0), report("b", 1), report("a", 1), report("b", 0)] == [0, 0, 1, 0]
    exporter.forget_older(3600)
    assert report("a", 1) == 0
    exporter.forget_older(0)
    assert report("a", 1) == 1


def test_empty_steps_thin_out_and_spare_a_paused_engine(monkeypatch):
    monkeypatch.setattr(pulse, "time", clock := SimpleNamespace(monotonic=lambda: 0.0))
    beat, pauses = pulse.Pulse(), []
    connector = SimpleNamespace(has_pending_push_work=lambda: False, build_connector_meta=id)
    engine = SimpleNamespace(scheduler=SimpleNamespace(connector=connector))
    engine.input_queue, engine.is_scheduler_paused = queue.Queue(), lambda: bool(pauses)

    def steps_in(seconds):
        """One tick a second, in place of the thread's."""
        for second in seconds:
            clock.monotonic = lambda second=second: second
            beat._beat(SimpleNamespace(is_set=iter([False, True]).__next__, wait=id))
            if connector.has_pending_push_work():
                connector.build_connector_meta(None)
                yield second

    monkeypatch.setattr(pulse.threading.Thread, "start", lambda _: None)
    beat.run_loop(id, engine)
    assert list(steps_in(range(100))) == [0, 4, 12, 28, 58, 88]
    connector.build_connector_meta(None)  # a request's step
    assert list(steps_in(range(100, 110))) == [101, 105]
    beat.quicken()
    assert list(steps_in(range(110, 120))) == [110, 112, 116]
    pauses.append("sleep")
    assert list(steps_in(range(120, 200))) == []
