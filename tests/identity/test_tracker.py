"""The order of events around an update. Real servers drive it in tests/e2e/test_identity*.py."""

from types import SimpleNamespace

import pytest

from ucm.identity import memo, tracker
from ucm.identity.fingerprint import Evidence, Fingerprint
from ucm.identity.namespace import is_private
from ucm.identity.stamps import Stamp
from ucm.store.folders import Folder

TENSOR, DISK = "update_weights_from_tensor", "update_weights_from_disk"
BEGIN, END = "begin_weight_update", "end_weight_update"


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(tracker, "STARTUP_WAIT_S", 0.01)
    monkeypatch.setattr(tracker, "UPDATE_WAIT_S", 0.01)


def new(weights="start", trust=False):
    alone = SimpleNamespace(all_true=list, gather=lambda value: [value])
    return tracker.Tracker(alone, True, "model", {}, {"weights": Evidence([weights])}, trust)


def call(state, route, *, ok=True, version=None, files=(), flush=True):
    state.begin_update(route)
    if flush:
        state.on_flush()
    assert state.namespace is None
    state.end_update(route, ok, version, files)
    return state.namespace and state.namespace.ingredients["weights"]


def test_offloads_are_drained_with_the_namespace_already_gone():
    state, seen = new(), []
    state.drain = lambda: seen.append(state.namespace)
    state.begin_update(TENSOR)
    assert seen == [None]


def test_a_flush_alone_changes_nothing():
    state = new()
    before = state.namespace
    state.on_flush()
    assert state.namespace is before


def test_a_flush_before_the_update_does_not_count():
    state = new()
    state.on_flush()
    assert call(state, TENSOR, flush=False) is None and state.awaits_flush
    state.on_flush()
    assert is_private(state.namespace.ingredients["weights"])


def test_nothing_resumes_inside_a_session():
    state = new(trust=True)
    assert call(state, BEGIN, flush=False) is None
    assert call(state, TENSOR, version="v1") is None
    assert call(state, TENSOR) is None
    state.on_flush()
    assert call(state, END, flush=False) is None
    state.on_flush()
    assert state.namespace.ingredients["weights"] == "version:v1"


def test_a_version_needs_trust_and_holds_for_one_update():
    assert is_private(call(new(), TENSOR, version="v1"))
    state = new(trust=True)
    assert call(state, TENSOR, version="v1") == "version:v1"
    assert is_private(call(state, TENSOR))


def test_one_failure_spoils_its_session_but_not_the_next():
    state = new(trust=True)
    call(state, BEGIN)
    call(state, TENSOR, ok=False)
    call(state, TENSOR, version="v1")
    assert is_private(call(state, END))
    state.announce_version("v1")
    assert is_private(state.namespace.ingredients["weights"])
    assert call(state, TENSOR, version="v2") == "version:v2"


def test_an_announced_version_names_only_an_update_that_had_none():
    state = new(trust=True)
    state.announce_version("early")
    assert state.namespace.ingredients["weights"] == "start"
    call(state, TENSOR)
    state.announce_version("v1")
    state.announce_version("v2")
    assert state.namespace.ingredients["weights"] == "version:v1"


def test_updates_from_disk_are_named_by_their_history():
    same = {call(new(), DISK, files=["next"]) for _ in range(2)}
    assert len(same) == 1 and not is_private(*same)
    assert call(new("other"), DISK, files=["next"]) not in same
    assert call(new(), DISK, files=["start"]) != "start"
    state = new()
    call(state, DISK, ok=False)
    assert is_private(call(state, DISK, files=["next"]))


def test_dropped_weights_stay_suspended_until_an_update_succeeds():
    state = new()
    state.drop_weights("release_memory_occupation")
    state.on_flush()
    assert state.namespace is None
    assert call(state, DISK, ok=False) is None
    assert is_private(call(state, DISK, files=["start"]))


@pytest.mark.parametrize("after_flush", [False, True])
def test_a_namespace_that_was_left_stays_private_through_updates(after_flush):
    state = new(trust=True)
    state.leave("a hit was wrong", after_flush=after_flush)
    assert (state.namespace is None) == after_flush
    state.on_flush()
    left = state.namespace.ingredients["left"]
    assert call(state, TENSOR, version="v1") == "version:v1"
    assert is_private(left) and state.namespace.ingredients["left"] == left


def test_an_update_overtakes_a_slow_fingerprint(tmp_path):
    path, folder = tmp_path / "weights", Folder.root(tmp_path)
    path.write_bytes(b"weights")
    with memo.MemoFile(folder, Stamp.of(path)) as peer:
        peer.claim(0)
        slow = Fingerprint({"w": path}, folder)
        state = new(slow)
        assert state.pending and state.namespace is None
        assert call(state, DISK, files=["next"]) is None and state.pending
    state.poll(60)
    assert state.namespace.ingredients["weights"] == call(new(slow.result()), DISK, files=["next"])
    assert not state.pending
