"""One command deletes a tenant on every host, whoever is down and whatever the remote forgets."""

import shutil
from functools import partial
from pathlib import Path

import pytest

from tests.support.remains import files_holding
from tests.support.remotes import with_remotes
from tests.support.remotes.hosts import publish
from tests.support.stores import FORMAT, chain, eventually, restore
from ucm.cli.clear import Job
from ucm.store import Label, now
from ucm.store.journal import Entries
from ucm.store.labels import Selection, tenant_of
from ucm.store.remote import admin, hosts, keeper
from ucm.store.remote.deletions import Exchange, share

ANN, BOB = Label(tenant_of("ann")), Label(tenant_of("bob"))
HERS, HIS = chain("hers", 5), chain("his", 5)


@pytest.fixture(autouse=True)
def quick_syncs(monkeypatch):
    monkeypatch.setattr(keeper, "_SYNC_INTERVAL_S", 0.1)


def delete(store, wait_s=None):
    job = Job(store.options, ["host", "disk", "remote"])
    job.delete(Selection(tenant=ANN.tenant))
    if wait_s is not None:
        job.await_hosts(wait_s)
    return job


def fill(store):
    publish(store, HIS, label=BOB)
    return publish(store, HERS, label=Label(ANN.tenant, asked_at=now()))


def hits(store):
    shelf = store.shelf("ns", FORMAT)
    return sum(restore(shelf, HERS, label=ANN)[0]), sum(restore(shelf, HIS, label=BOB)[0])


def await_records(store, count):
    with admin.visit(store.options) as remote:
        eventually(lambda: len(hosts.read_hosts(remote.records)) == count)


@with_remotes("file", "redis")
def test_a_deletion_reaches_a_host_that_runs_and_one_that_was_down(remote, new_host, tmp_path):
    home, other, down = (new_host(remote, ssd=True) for _ in range(3))
    shelf, *_ = map(fill, (home, other, down))
    await_records(home, 3)
    down.close()
    job = delete(home, wait_s=0)
    silent = [Path(host.tiers["host"]["paths"][0]) for host in job.silent_hosts]
    assert job.totals["remote_objects"] and down.options.host_path in silent

    back = new_host(remote, ssd=down.options.disk_paths, beside=down)
    assert hits(back) == (0, 5)
    job.await_hosts(60)
    assert not job.silent_hosts and hits(other) == (0, 5)
    ram = [store.options.host_path for store in (home, other, back)]
    assert not files_holding(shelf, HERS, tmp_path, *ram)

    fill(other)  # She may come back at once.
    assert hits(home) == (5, 5)


def test_a_remote_that_rolls_back_is_told_and_erased_again(folder, new_host, tmp_path):
    store = new_host(folder, ssd=True)
    publish(store, HIS, label=BOB)
    his_names = folder.names()
    fill(store)
    shutil.copytree(folder.path, tmp_path / "snapshot")
    delete(store)
    store.close()
    shutil.rmtree(folder.path), shutil.copytree(tmp_path / "snapshot", folder.path)
    assert folder.names() > his_names

    assert hits(new_host(folder, ssd=store.options.disk_paths)) == (0, 5)  # after a reboot
    eventually(lambda: folder.names() == his_names)
    assert hits(new_host(folder)) == (0, 5)


def test_a_deletion_made_while_the_remote_is_down_spreads_later(folder, new_host):
    home, other = new_host(folder), new_host(folder)
    fill(other)
    away = folder.path.rename(folder.parent / "away")
    assert delete(home).failures
    away.rename(folder.path)
    eventually(lambda: hits(other) == (0, 5))


def test_clearing_only_the_remote_leaves_the_hosts_their_pages(folder, new_host):
    store = new_host(folder)
    fill(store)
    admin.clear(store.options, Selection())
    eventually(lambda: store.journal.entries and not store.journal.entries.pending)
    assert hits(store) == (5, 5) and not folder.names()


def test_hosts_that_write_at_once_lose_no_entry(folder, new_host):
    copies = [Entries().with_deletion(None, tenant) for tenant in (2, 18, 3)]
    with admin.visit(new_host(folder).options) as visit:
        for exchange, ours in [(Exchange(visit.records, ours), ours) for ours in copies]:
            exchange.push(ours)
        for ours in copies:
            share(visit.records, ours)
        assert len(share(visit.records, Entries())) == 3


@pytest.mark.parametrize("history", ["deleted", "lately deleted", "unapplied", "remote cleared"])
def test_pages_of_unknown_age_are_sent_again_only_if_no_old_one_can_be_among_them(
    folder, new_host, clock, monkeypatch, history
):
    with new_host(folder, ssd=True) as store:
        delete(store)
        fill(store)
        if history == "remote cleared":
            admin.clear(store.options, Selection(tenant=ANN.tenant))
    folder.lose(folder.names())
    if history == "unapplied":
        monkeypatch.setattr(hosts.Reporter, "has_applied_all", lambda _: False)
    store = new_host(folder, ssd=store.options.disk_paths)  # Its keeper knows no page.
    clock.advance(3600 if history == "lately deleted" else 2 * 86400)
    with admin.visit(store.options) as remote:
        records = partial(hosts.read_hosts, remote.records)
        eventually(lambda: any(each.applied and each.last_seen > now() - 60 for each in records()))
    assert hits(store) == (5, 5) and store.flush(60)
    assert hits(new_host(folder)) == (5 if history == "deleted" else 0, 5)
