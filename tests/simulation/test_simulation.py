"""Mixes every feature with every fault, on real tiers and in real processes, against a model.

    model.py     what may hit, what must be gone, and what may be pinned
    actions.py   what can happen, with its weight
    rules.py     the comparisons of the fleet with the model
    fleet.py     the servers' processes, their tiers, and the faults of those
    engine.py    what runs inside a server
    pages.py     the keys and bytes of pages

To add a feature, write an `@action` that uses it and tells the model, and a rule for its promise.
A failure lists its steps. `UCM_TEST_SEED=7 pytest tests/simulation` takes the same steps again.
"""

import contextlib
import itertools
import os
import random

import pytest

from tests.simulation import actions, rules
from tests.simulation.fleet import Fleet, Forker
from tests.simulation.model import Model

STRETCHES = 2
STEPS_A_STRETCH = 150
SEEDS = [pytest.param(seed, marks=pytest.mark.long if seed >= 2 else ()) for seed in range(24)]
if chosen := os.environ.get("UCM_TEST_SEED"):
    SEEDS = [int(seed) for seed in chosen.split(",")]


class Run:
    def __init__(self, rng, fleet, clock):
        self.rng, self.fleet, self.clock = rng, fleet, clock
        self.model = Model()
        self.numbers = itertools.count()
        self.history = []

    def note(self, text):
        self.history.append(f"    {text}")

    def check(self, some_rules):
        for rule in some_rules:
            rule(self)

    def take(self, action):
        self.history.append(action.__name__)
        action(self)
        self.check(rules.AFTER_EACH_STEP)


@pytest.fixture(scope="module")
def forker():
    with contextlib.closing(Forker()) as opened:
        yield opened


@pytest.mark.parametrize("seed", SEEDS)
def test_the_promises_hold_whatever_happens(seed, forker, clock, tmp_path):
    """Odd seeds have three hosts and a remote tier."""
    rng = random.Random(seed)
    with Fleet(rng, seed % 2 == 1, forker, tmp_path) as fleet:
        run = Run(rng, fleet, clock)
        try:
            for server in fleet.servers:
                server.start()
            for _ in range(STRETCHES):
                run.take(actions.warm_up)
                for action in rng.choices(
                    *zip(*actions.WEIGHTS.items(), strict=True), k=STEPS_A_STRETCH
                ):
                    run.take(action)
                run.take(actions.come_to_rest)
        except BaseException as error:
            error.add_note("\n".join(["The steps:", *run.history]))
            error.add_note(f"Repeat them with UCM_TEST_SEED={seed}. The logs are in {tmp_path}.")
            raise
