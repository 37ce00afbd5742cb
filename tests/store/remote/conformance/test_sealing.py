"""A remote learns nothing of a page, and can pass off nothing as one."""

import pytest

from tests.support.remotes import open_remote, with_remotes
from tests.support.remotes.hosts import KEYS, is_healthy, object_names, publish, publish_in_steps
from tests.support.stores import FORMAT, chain, content, eventually, put, restore
from ucm.store import Label, StoreError, TierCounts
from ucm.store.labels import Selection, tenant_of
from ucm.store.namespaces import tag_of
from ucm.store.remote import admin, probe
from ucm.store.remote.backends import Backend
from ucm.store.remote.records import WrongSecretError
from ucm.store.remote.seal import HEAD_BYTES
from ucm.store.secret import new_secret

ANN = Label(tenant_of("ann"))


@with_remotes("file", "s3", "redis")
def test_neither_names_nor_bytes_give_a_page_away(remote, new_host):
    shelf = publish(new_host(remote), label=ANN)
    names = " ".join(remote.names())
    held = b"".join(map(remote.get, remote.names()))
    assert len(held) > 60 * FORMAT.parts * FORMAT.part_bytes
    assert f"{ANN.tenant:012x}" not in names and f"{tag_of('ns'):08x}" not in names
    for key, page in zip(KEYS, shelf.ids(KEYS), strict=True):
        assert page not in names and bytes.fromhex(page) not in held
        assert content(shelf, key, 0)[:16] not in held


def flip(remote, name, place):
    value = bytearray(remote.get(name))
    value[place] ^= 1
    remote.set(name, bytes(value))


def third_page(store, keys, label=ANN):
    """Stores four pages, and names the object with which the last two begin."""
    return object_names(publish_in_steps(store, keys, 2, label=label), keys[2:], label)[0]


@with_remotes("file", "s3")
def test_a_changed_swapped_or_foreign_object_is_a_miss(remote, new_host):
    writer, reader = new_host(remote), new_host(remote).shelf("ns", FORMAT)
    for place in (0, 4, 6, 7, 8, 24, HEAD_BYTES):  # each field of the head, and what follows
        flip(remote, third_page(writer, keys := chain(place, 4)), place)
        assert restore(reader, keys, label=ANN)[0].remote == 2, place

    with open_remote("s3" if remote.url.startswith("s3") else "file") as elsewhere:

        def from_fleet(secret, keys):
            with new_host(elsewhere, secret=secret) as store:
                return elsewhere.get(third_page(store, keys))

        forgeries = {
            "cut short": lambda keys: remote.get(third_page(writer, keys))[:100],
            "another page": lambda keys: remote.get(third_page(writer, chain("other", 4))),
            "another tenant": lambda keys: remote.get(third_page(new_host(remote), keys, Label(7))),
            "plain": lambda keys: from_fleet("none", keys),
            "another fleet": lambda keys: from_fleet(new_secret(), keys),
        }
        for kind, forge in forgeries.items():
            remote.set(third_page(writer, keys := chain(kind, 4)), forge(keys))
            assert restore(reader, keys, label=ANN)[0].remote == 2, kind
    assert is_healthy(reader.store)


@with_remotes("file")
def test_a_part_with_a_wrong_tag_is_a_miss_although_its_checksum_holds(remote, new_host):
    publish(new_host(remote), KEYS[:1])
    flip(remote, max(remote.names()), -1)
    tiers, staging = restore(new_host(remote).shelf("ns", FORMAT), KEYS[:1])
    assert (tiers, staging.reason) == (TierCounts(), "corrupt")


@pytest.mark.parametrize(
    ("secret", "advice"), [(None, "`ucm secret`.*UCM_SECRET=none"), ("short", "32 characters")]
)
def test_without_a_secret_the_tier_does_not_open(folder, new_host, secret, advice):
    with pytest.raises(StoreError, match=advice):
        new_host(folder, secret=secret)


@with_remotes("file")
def test_a_wrong_secret_is_named_and_deletes_nothing(remote, new_host, capsys):
    with new_host(remote) as store:
        publish(store, label=ANN)
    names, secret = remote.names(), new_secret()
    stranger = new_host(remote, secret=secret)
    shelf = stranger.shelf("ns", FORMAT)
    assert restore(shelf, KEYS, label=ANN)[0] == TierCounts()
    put(shelf, KEYS, label=ANN)
    assert not stranger.flush(60) and not is_healthy(stranger)
    log = capsys.readouterr().out
    assert "sealed with another secret" in log and secret not in log
    assert "another secret" in probe(remote.url, timeout_s=60, server=stranger.options).error
    with pytest.raises(StoreError, match="another secret"):
        admin.clear(stranger.options, Selection())
    with pytest.raises(StoreError, match="another secret"):
        admin.migrate(stranger.options, False, print)
    assert remote.names() == names


@pytest.mark.parametrize("lost", ["fleet", ""], ids=["that record", "all records"])
def test_a_wrong_secret_does_not_take_over_a_remote_that_lost_its_fleet(folder, new_host, lost):
    with new_host(folder) as store:
        publish(store)
    with admin.visit(store.options) as visit:
        visit.records.save("host-a", b"")
        stranger = None if lost else new_host(folder, secret=new_secret())
        assert lost or not stranger.remote.supervisor.wait_connected(None)
        for name in visit.call(Backend.record_names):
            if name.startswith(lost):
                visit.call(Backend.delete_record, name)
        stranger = stranger or new_host(folder, secret=new_secret())
        with pytest.raises(WrongSecretError):
            stranger.remote.link._join(visit.call)  # as its next probe does
    assert restore(new_host(folder).shelf("ns", FORMAT), KEYS)[0] == TierCounts(remote=60)


@with_remotes("file")
def test_changing_the_secret(remote, new_host, clock):
    old = new_host(remote)
    publish(old)
    new = new_host(remote, secret=new_secret())
    assert admin.migrate(new.options, True, print).dropped_objects > 0
    assert not remote.names()
    clock.advance(60)
    eventually(lambda: is_healthy(new) and not is_healthy(old))
    publish(new)
    reader = new_host(remote, secret=new.options.secret)
    assert admin.migrate(new.options, True, print) == (0, 0)
    assert restore(reader.shelf("ns", FORMAT), KEYS)[0] == TierCounts(remote=60)


@with_remotes("file")
def test_records_are_sealed_and_bound_to_their_names(remote, new_host):
    with admin.visit(new_host(remote).options) as visit:
        visit.records.save("host-a", b"what it has applied")
        visit.records.save("host-b", b"")
        assert sorted(visit.records.names("host-")) == ["host-a", "host-b"]
        assert visit.records.load("host-a") == b"what it has applied"
        a, b = sorted(name for name in visit.call(Backend.record_names) if "host-" in name)
        raw = visit.call(Backend.load_record, a)
        assert b"applied" not in raw
        visit.call(Backend.save_record, b, raw)
        assert visit.records.load("host-b") is visit.records.load("host-c") is None
