"""The rules for switching a tier off and probing it, on a clock that the test moves."""

from types import SimpleNamespace

import pytest

from ucm.store import tiers
from ucm.store.tiers import Health


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(tiers, "time", clock)
    return clock


def seconds_until_probe(health, clock):
    started = clock.now
    while not health.take_probe():
        clock.now += health.idle_s()
    return clock.now - started


def test_relapses_lengthen_the_pause_up_to_a_limit_and_a_healthy_spell_resets_it(clock):
    health, pauses = Health("The tier", "is on again", 2.0), []
    for healthy_s in [0] * 8 + [2]:
        clock.now += healthy_s
        health.switch_off("a fault")
        pauses.append(seconds_until_probe(health, clock))
        health.switch_on()
    assert pauses == [2, 4, 8, 16, 32, 64, 128, 128, 2]


@pytest.mark.parametrize("warn", [True, False])
def test_an_outage_is_counted_and_logged_once(clock, capsys, warn):
    health = Health("The tier", "is on again", 2.0)
    assert not health.take_probe()
    for _ in range(3):
        health.switch_off("a fault", warn=warn)
    assert [seconds_until_probe(health, clock) for _ in range(2)] == [2, 2]
    health.switch_on()
    health.switch_on()
    output = capsys.readouterr().out
    assert (health.is_on, health.outages) == (True, 1)
    assert output.count("is off: a fault") == output.count("is on again") == int(warn)
