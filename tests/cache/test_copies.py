"""Storing and loading with no engine."""

import pickle
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from tests.cache.rig import LAYERS, new_keys, new_ticket
from tests.support.logs import parse, wait_until
from ucm.cache import offloads
from ucm.cache.base import Outcome, PageRun, Prefix, no_cache, open_scheduler_side, open_worker_side
from ucm.identity import Namespace
from ucm.store import admin

ROOT = Path(__file__).resolve().parents[2]


def run_without(packages, source, *arguments):
    """Run a program for which `packages` are not installed."""
    hide = f"import sys; sys.modules.update(dict.fromkeys({packages!r}))\n"
    command = [sys.executable, "-c", hide + source, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "ucm failed" not in done.stdout, done.stdout + done.stderr


def test_a_prefix_comes_back_from_ram(rig):
    keys = new_keys(8)
    kv = rig.store(keys)
    assert rig.lookup([*keys, "new"]) == [1, 2, 3, 4, 5, 6, 7, 8]
    assert torch.equal(rig.load(keys), kv)
    assert rig.pinned_pages == 0


def test_an_offload_from_before_a_clear_ends_as_not_stored_and_is_counted(rig):
    keys = new_keys(8)
    label = new_ticket(keys, "alice").label(0)
    admin.clear(rig.cache.store.options, tenant=label.tenant)
    offload = rig.copies.offload(rig.runs(keys), label)
    rig.copies.drain()
    assert offload.is_stored is False and rig.lookup(keys) == []
    assert rig.cache.store.stats()["host"].dropped == {"cleared": 8}


def test_a_prefix_on_ssd_hits_once_it_is_fetched(rig, capsys):
    keys = new_keys(8)
    kv = rig.store(keys)
    rig.empty_ram()
    assert rig.lookup(keys) == []
    assert torch.equal(rig.load(keys), kv)
    (loaded,) = [line for line in parse(capsys.readouterr().out) if line.tag == "CacheLoad"]
    assert (loaded["host_tokens"], loaded["disk_tokens"]) == (0, 128)
    assert rig.pinned_pages == rig.charged_pages == 0


def test_a_worker_loads_what_a_scheduler_elsewhere_has_claimed(rig):
    keys = new_keys(4)
    kv = rig.store(keys)
    common = (lambda: rig.namespace), rig.log
    worker = open_worker_side(rig.settings, [rig.pool], LAYERS, *common)
    scheduler = open_scheduler_side(rig.settings, [rig.pool.format], *common, [worker.copies.path])
    try:
        claim = scheduler.requests.claim(new_ticket(keys), Prefix(keys))
        sent, runs = pickle.loads(pickle.dumps(claim.for_workers())), rig.runs(keys, 32)
        assert worker.copies.verdict(worker.copies.load([worker.copies.prepare(sent, runs)]))
        worker.copies.drain()
        assert torch.equal(rig.read(runs), kv) and rig.pinned_pages == 4
        claim.release()
        sent.prefix.keys[-1] = "lost"
        assert worker.copies.prepare(sent, runs) is None
        assert rig.pinned_pages == 0
    finally:
        scheduler.close()
        worker.close()


@pytest.mark.parametrize("was_open", [False, True])
def test_without_a_cache_nothing_hits_or_is_stored_and_requests_are_reported(rig, was_open):
    keys = new_keys(4)
    rig.store(keys)
    cache = rig.cache if was_open else no_cache(rig.log)
    cache.close()
    rig.requests, rig.copies = cache.requests, cache.copies
    assert not cache.is_open and rig.compute(keys)[0] is None
    assert rig.requests.hurry(rig.arrive(keys)) is Outcome.WHOLE
    assert rig.serve(keys) == (0, "tier_error")
    assert rig.miss(new_ticket([])) == "complete"
    assert rig.requests.claim(new_ticket(keys), Prefix(keys)) is None


def test_other_weights_miss_and_suspended_caching_stores_nothing(rig):
    keys, first = new_keys(2), rig.namespace
    rig.store(keys)
    rig.namespace = Namespace.of("rig", {"weights": "second"})
    assert rig.lookup(keys) == []
    rig.namespace = None
    assert rig.compute(new_keys(2))[0].is_stored is False and rig.lookup(keys) == []
    rig.namespace = first
    assert rig.lookup(keys) == [1, 2]


def test_a_verdict_does_not_wait_for_the_copy_and_the_pins_outlast_it(rig, monkeypatch):
    keys = new_keys(4)
    rig.store(keys)
    batch, _ = rig.start_load(keys)
    with monkeypatch.context() as still_copying:
        still_copying.setattr(batch.copy, "verdict", lambda: True)
        still_copying.setattr(batch.copy, "done", lambda: False)
        still_copying.setattr(batch.copy, "finish", lambda: pytest.fail("the scheduler waited"))
        assert rig.copies.verdict(batch)
        rig.copies.poll()
        assert rig.pinned_pages == 4
    wait_until(lambda: rig.copies.poll() or rig.pinned_pages == 0, "the pins to be released")


@pytest.mark.parametrize("call", ["poll", "drain"])
def test_a_stalled_offload_is_abandoned_and_stores_nothing(rig, monkeypatch, call):
    resumed, copy = threading.Event(), rig.copies.copier.offload
    monkeypatch.setattr(rig.copies.copier, "offload", lambda *a: resumed.wait(60) and copy(*a))
    stalled = new_keys(4)
    offload, _ = rig.compute(stalled)
    rig.copies.poll()
    assert offload.is_stored is None
    with monkeypatch.context() as impatient:
        impatient.setattr(offloads, "STALL_S", 0.0)
        getattr(rig.copies, call)()
    assert offload.is_stored is False
    for tensor in rig.tensors:
        tensor.fill_(-1)  # The engine reuses the slots, and only then does the copy run.
    resumed.set()
    later = new_keys(4)
    rig.store(later)
    assert (rig.lookup(stalled), rig.lookup(later)) == ([], [1, 2, 3, 4])


def test_with_no_engine_installed_an_offload_in_flight_at_exit_reaches_the_ssd(
    tiers, make_rig, tmp_path
):
    program = """
import atexit, threading, torch
from tests.cache.rig import Rig
rig = Rig(*sys.argv[1:3])
exiting, copy = threading.Event(), rig.copies.copier.offload
atexit.register(exiting.set)
rig.copies.copier.offload = lambda *given: exiting.wait() and copy(*given)
torch.save(rig.compute(list("abcd"))[1], sys.argv[3])
"""
    run_without(["sglang", "vllm"], program, *tiers, tmp_path / "kv")
    rig = make_rig()
    rig.empty_ram()
    assert torch.equal(rig.load(list("abcd")), torch.load(tmp_path / "kv"))


def test_an_offer_of_pages_that_are_still_stored_ends_without_the_worker(rig, monkeypatch):
    rig.store(keys := new_keys(4))
    monkeypatch.setattr(rig.copies.copier, "fence", lambda _: 1 / 0)

    def ends_at_once(keys, **known):
        run = PageRun(rig.pool, keys, rig.runs(keys)[0].slots, **known)
        return rig.copies.offload([run], new_ticket(keys).label(0)).is_stored

    assert ends_at_once(keys, only_if_missing=True) and ends_at_once(keys, loaded=keys[-1])
    assert not ends_at_once(keys) and not ends_at_once(keys, loaded=keys[-2])
    assert not ends_at_once(keys + new_keys(1), only_if_missing=True)


def test_finding_a_prefix_needs_no_torch():
    run_without(["torch"], "from ucm.cache import fetch, pins")
