"""What is cleared or has expired is deleted, and no host brings it back."""

from tests.support.remotes import with_remotes
from tests.support.remotes.hosts import KEYS, before_first, held_pages, publish
from tests.support.stores import FORMAT, chain, eventually, put, restore
from ucm.store import Label, TierCounts, now
from ucm.store.labels import Selection, tenant_of
from ucm.store.remote import admin, keeper

ANN, BOB = Label(tenant_of("ann")), Label(tenant_of("bob"))
HOUR = 3600


def test_clearing_by_tenant_by_namespace_and_all(remote, new_host):
    store, other = new_host(remote), new_host(remote)
    owners = {"ann": ("ns", ANN), "bob": ("ns", BOB), "new": ("v2", BOB), "old": ("ns", Label())}
    names = {}
    for name, (namespace, label) in owners.items():
        shelf = publish(store, chain(name, 5), label=label, namespace=namespace)
        names[name] = remote.names_of(shelf.ids(chain(name, 5)))
    ann, bob, new, old = map(len, names.values())

    assert admin.clear(store.options, Selection(tenant=ANN.tenant)) == (ann, old)
    assert remote.names() == names["bob"] | names["new"] | names["old"]
    assert restore(other.shelf("ns", FORMAT), chain("ann", 5), label=ANN)[0] == TierCounts()
    assert restore(other.shelf("ns", FORMAT), chain("bob", 5), label=BOB)[0] == TierCounts(remote=5)
    assert admin.clear(store.options, Selection(namespace="v2")) == (new, old)
    assert remote.names() == names["bob"] | names["old"]
    assert admin.clear(store.options, Selection(tenant=0)) == (old, 0)
    assert remote.names() == names["bob"]
    assert admin.clear(store.options, Selection()) == (bob, 0)
    assert not remote.names()


@with_remotes("file", "s3", "redis")
def test_neither_a_write_under_way_nor_a_local_hit_undoes_a_clear(remote, new_host, clock):
    store = new_host(remote)
    shelf = publish(store, chain("stored", 5), label=ANN)
    before_first("write", store, lambda: admin.clear(store.options, Selection(tenant=ANN.tenant)))
    publish(store, label=ANN)
    assert not remote.names()

    clock.advance(HOUR)
    for keys in (chain("stored", 5), KEYS):
        assert restore(shelf, keys, label=ANN)[0] == TierCounts(host=len(keys))
    put(shelf, chain("late", 5), label=Label(ANN.tenant, asked_at=now() - 2 * HOUR))
    assert store.flush(60)
    assert not remote.names()

    # What the tenant computes afterwards is stored, and is sent again if it gets lost.
    publish(store, chain("new", 5), label=ANN)
    remote.lose(remote.names())
    clock.advance(HOUR)
    restore(shelf, chain("new", 5), label=ANN)
    assert store.flush(60)
    assert held_pages(shelf, chain("new", 5), ANN) == 5


@with_remotes("redis")
def test_a_clear_outlasts_a_restart_of_the_remote_and_then_of_a_server(remote, new_host):
    store = new_host(remote)
    publish(store, label=ANN)
    admin.clear(store.options, Selection(tenant=ANN.tenant))
    publish(store, chain("before", 1), label=BOB)
    remote.stop(), remote.start()
    ids = publish(store, chain("after", 1), label=BOB).ids(chain("after", 1))
    assert remote.names_of(ids)

    store.close()
    restarted = new_host(remote, beside=store)
    shelf = restarted.shelf("ns", FORMAT)
    assert restore(shelf, KEYS, label=ANN)[0] == TierCounts(host=60)
    assert restarted.flush(60)
    assert not remote.names_of(shelf.ids(KEYS))


def test_old_pages_miss_are_cleared_by_age_and_expire(remote, new_host, monkeypatch, clock):
    monkeypatch.setattr(keeper.Keeper, "_sweep", lambda _: None)
    store, other, old = new_host(remote), new_host(remote, ttl_s=HOUR), chain("old", 5)
    publish(store, old, label=ANN)
    names = remote.names()
    assert admin.clear(store.options, Selection(older_than_s=HOUR)) == (0, 0)
    remote.age(2 * HOUR), clock.advance(2 * HOUR)
    assert restore(other.shelf("ns", FORMAT), old, label=ANN)[0] == TierCounts()
    assert remote.names() == names
    assert admin.clear(store.options, Selection(tenant=BOB.tenant, older_than_s=HOUR)).objects == 0
    assert admin.clear(store.options, Selection(older_than_s=HOUR)).objects > 0
    assert not remote.names()

    monkeypatch.undo()
    shelf = publish(store, chain("before the TTL", 5), label=BOB)
    publish(new_host(remote, ttl_s=HOUR), chain("brief", 5), label=BOB)
    assert [held_pages(shelf, chain(n, 5), BOB) for n in ("before the TTL", "brief")] == [5, 5]
    remote.age(2 * HOUR), clock.advance(2 * HOUR)
    eventually(lambda: not remote.names())


@with_remotes("file")
def test_local_hits_keep_a_page_from_expiring_in_the_remote(remote, new_host, clock):
    store, other, keys = new_host(remote, ttl_s=HOUR), new_host(remote, ttl_s=HOUR), chain("a", 5)
    shelf = publish(store, keys, label=ANN)
    written_bytes = store.stats()["remote"].written_bytes
    for _ in range(4):
        remote.age(HOUR / 2), clock.advance(HOUR / 2)
        assert restore(shelf, keys, label=ANN)[0] == TierCounts(host=5)
        assert store.flush(60)
    assert restore(other.shelf("ns", FORMAT), keys, label=ANN)[0] == TierCounts(remote=5)
    assert store.stats()["remote"].written_bytes == written_bytes
