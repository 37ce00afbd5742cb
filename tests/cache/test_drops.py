"""Each page that is not stored is in the log, in `ucm status` and in the metrics, and only once."""

import shutil
import threading
from collections import Counter

import pytest

from tests.cache.rig import new_keys
from tests.support.logs import parse, wait_until
from ucm.cache import offloads
from ucm.store import admin, drops
from ucm.store.remote import uploader


def logged(capfd):
    pages = Counter()
    for event in parse(capfd.readouterr().out):
        if event.tag == "CacheDrop":
            assert event.level == ("I" if event["reason"] in drops.INTENDED else "W")
            pages[event["tier"], event["reason"]] += event["pages"]
    return pages


def status(rig):
    return admin.status(rig.settings.store_options())


def fail(*_):
    raise RuntimeError("injected")


@pytest.mark.parametrize("reason", ["queue_full", "stalled", "error", "suspended"])
def test_an_offload_that_is_given_up_counts_its_pages(rig, monkeypatch, capfd, reason):
    resumed, counted = threading.Event(), rig.cache.store.drops
    if reason == "queue_full":
        monkeypatch.setattr(offloads, "MAX_QUEUED_JOBS", 0)
    elif reason == "stalled":
        monkeypatch.setattr(offloads, "STALL_S", 0.0)
        monkeypatch.setattr(rig.copies.copier, "offload", lambda *_: resumed.wait(60))
    elif reason == "error":
        monkeypatch.setattr(rig.copies.copier, "offload", fail)
    else:
        rig.namespace = None
    for pages in range(1, 11):  # more than the lines of a minute
        rig.compute(new_keys(pages))
        rig.copies.drain()
    resumed.set()
    monkeypatch.undo()
    wait_until(lambda: status(rig).host.dropped == {reason: 55}, "the status")
    rig.cache.close()
    assert logged(capfd) == counted.totals() == {("host", reason): 55}


def test_pages_that_are_stored_already_do_not_count(rig, monkeypatch):
    keys = new_keys(7)
    rig.store(keys[:4])
    monkeypatch.setattr(offloads, "MAX_QUEUED_JOBS", 0)
    rig.compute(keys)
    assert rig.cache.store.drops.totals() == {("host", "queue_full"): 3}


def test_the_status_sums_all_servers_for_as_long_as_the_ram_tier_lasts(make_rig, monkeypatch):
    first = make_rig()
    first.store(new_keys(1))  # An empty tier would be made anew.
    first.cache.close()
    monkeypatch.setattr(offloads, "MAX_QUEUED_JOBS", 0)
    for _ in range(2):
        rigs = [make_rig(), make_rig()]
        for rig in rigs:
            rig.compute(new_keys(5))
            rig.cache.close()
    assert status(rig).host.dropped == {"queue_full": 20}
    assert admin.clear(rig.settings.store_options()).memory_freed
    assert status(make_rig()).host.dropped == {}


def test_what_a_tier_refuses_is_reported_by_the_server_that_offered_it(make_rig, capfd):
    bystander, rig = make_rig(), make_rig()
    theirs, ours = bystander.cache.store.drops, rig.cache.store.drops
    shelf = rig.cache.store.shelf("other", rig.pool.format)
    shelf.reserve(new_keys(rig.host_pages + 5)).abort()
    assert status(rig).host.dropped == {"no_room": 5}
    bystander.cache.close()
    rig.cache.close()
    assert logged(capfd) == ours.totals() == {("host", "no_room"): 5} and not theirs.totals()


def test_pages_beyond_the_write_budget_count(make_rig, capfd):
    rig = make_rig(disk_write_budget="1MiB")
    rig.store(new_keys(60))
    (pages,) = status(rig).disk.dropped.values()
    rig.cache.close()
    assert logged(capfd) == {("disk", "budget"): pages}


def test_pages_that_the_remote_never_gets_count(make_rig, remote_url, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(uploader, "MAX_QUEUED_PAGES", 10)
    shutil.rmtree(tmp_path / "remote")
    rig = make_rig(remote_url=remote_url)
    rig.compute(new_keys(30))
    wait_until(lambda: status(rig).remote_dropped == {"not_sent": 20}, "the status")
    rig.cache.close()
    assert logged(capfd) == {("remote", "not_sent"): 20}
