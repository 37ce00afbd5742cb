"""The cap and the TTL are the fleet's, and hold when hosts disagree or the settings change."""

import json

import pytest

from tests.support.remotes import open_remote
from tests.support.remotes.client import SIZE, Client
from tests.support.remotes.hosts import publish
from tests.support.stores import FORMAT, chain, restore
from ucm.store import now
from ucm.store.remote.backends import terms
from ucm.store.secret import new_secret

HOUR = 3600
CAPPED = ["file", "s3", "redis"]
LONG = [pytest.param(kind, marks=pytest.mark.long) for kind in ("s3", "mooncake")]


@pytest.mark.parametrize("kind", CAPPED)
def test_no_host_shrinks_the_cap_until_the_larger_one_has_gone(kind, clock):
    with open_remote(kind) as remote:
        fleet = Client(remote.url, cap=100 * SIZE)
        kept = set(fleet.fill(40, batch=4))
        default = Client(remote.url, default_cap=16 * SIZE)
        smaller = Client(remote.url, cap=16 * SIZE)
        for _ in range(3):
            clock.advance(terms.CAP_HOLDS_S * 0.6)
            fleet.backend.usage()
            kept.update(default.fill(2), smaller.fill(2))
        assert remote.names() == kept and len(kept) == 52

        clock.advance(terms.CAP_HOLDS_S + 1)
        assert len(default.fill(80, batch=4)) == 80
        assert 60 <= len(remote.names()) <= 100
        assert default.backend.usage().capacity_bytes == 100 * SIZE
        smaller.fill(2)
        assert 8 <= len(remote.names()) <= 16
        Client(remote.url, cap=200 * SIZE)
        assert Client(remote.url).backend.usage().capacity_bytes == 200 * SIZE


@pytest.mark.parametrize("kind", ["file", "s3"])
def test_a_default_keeps_what_was_stored_before_any_cap_was_recorded(kind):
    with open_remote(kind) as remote:
        earlier = Client(remote.url)
        earlier.fill(64, batch=16)
        earlier.backend.save_record("terms", b"")
        for _ in range(3):
            assert len(Client(remote.url, default_cap=8 * SIZE).fill(8)) == 8
            assert 60 <= len(remote.names()) <= 74


@pytest.mark.parametrize("text", [b"{", b"[]", b'{"version": 2}', b"\xff", b'{"cap_bytes": NaN}'])
def test_a_damaged_record_is_replaced(folder, text):
    Client(folder.url).backend.save_record("terms", text)
    Client(folder.url, cap=50 * SIZE)
    assert Client(folder.url).backend.usage().capacity_bytes == 50 * SIZE


@pytest.mark.parametrize("kind", ["file", "redis", *LONG])
@pytest.mark.parametrize(("first_s", "then_s"), [(HOUR, None), (30 * HOUR, HOUR)])
def test_a_changed_ttl_expires_old_pages_and_keeps_fresh_ones(
    kind, first_s, then_s, new_host, clock
):
    old, fresh = chain("old", 3), chain("fresh", 3)
    with open_remote(kind) as remote:
        for keys, seconds in [(old, max(first_s - HOUR, HOUR) - 600), (fresh, 1200)]:
            with new_host(remote, ttl_s=first_s) as store:
                publish(store, keys)
            remote.age(seconds), clock.advance(seconds)
        for _ in range(2):  # the second host has only the record to go by
            with new_host(remote, ttl_s=then_s) as store:
                hits = [restore(store.shelf("ns", FORMAT), each)[0].remote for each in (old, fresh)]
            assert hits == [0, 3]


def test_the_settings_of_a_host_with_a_wrong_secret_do_not_count(folder, new_host, clock):
    keys = chain("old", 3)
    with new_host(folder) as store:
        publish(store, keys)
    folder.age(2 * HOUR), clock.advance(2 * HOUR)
    with new_host(folder, secret=new_secret(), ttl_s=HOUR) as stranger:
        assert not stranger.remote.supervisor.wait_connected(None)
    with new_host(folder) as store:
        assert restore(store.shelf("ns", FORMAT), keys)[0].remote == 3


@pytest.mark.parametrize("field", ["ttl_s", "expired_before", "cap_given_at"])
def test_no_record_lengthens_a_ttl_or_outlasts_the_hosts_settings(folder, clock, field):
    client = Client(folder.url)
    [old] = client.fill(1)
    folder.age(2 * HOUR), clock.advance(2 * HOUR)
    record = {"version": 1, **terms._Record(cap_bytes=900 * SIZE)._asdict(), field: 2 * now()}
    client.backend.save_record("terms", json.dumps(record).encode())
    client = Client(folder.url, cap=50 * SIZE, ttl_s=HOUR)
    [fresh] = client.fill(1)
    assert client.backend.has([[old], [fresh]]) == [False, True]
    assert client.backend.usage().capacity_bytes == 50 * SIZE
