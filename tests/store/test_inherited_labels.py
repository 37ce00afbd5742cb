"""A page that is read from the SSD has the tenant, the keep time and the age that it has there."""

import pytest

from tests.support.remains import files_holding
from tests.support.stores import FORMAT, MIB, chain, in_ram, put
from ucm.store import Label, Need, admin
from ucm.store.erasing import Erasing
from ucm.store.journal import Entries
from ucm.store.labels import NO_LABEL, tenant_of

DAY_S = 86_400
ALICE, BOB = Label(tenant_of("alice")), Label(tenant_of("bob"))
KEYS = chain("a", 8)


def leave_on_ssd(store, label, keys=KEYS):
    shelf = store.shelf("model", FORMAT)
    assert put(shelf, keys, label=label) and store.flush(20)
    admin.clear(store.options, ["host"])
    return shelf


def stage(shelf, label, keys=KEYS):
    """As for a request that is aborted before it loads."""
    with shelf.store.stage(keys, [Need(shelf)], 60, label=label) as staging:
        staging.wait()
        return staging.staged_pages


@pytest.mark.parametrize(("stored", "passed"), [(ALICE, NO_LABEL), (ALICE, BOB), (NO_LABEL, ALICE)])
def test_clearing_the_tenant_takes_it_from_ram(open_store, host, stored, passed):
    shelf = leave_on_ssd(open_store(), stored)
    assert stage(shelf, passed) == 8
    assert admin.clear(shelf.store.options, tenant=ALICE.tenant).host_pages == 8
    assert in_ram(shelf, KEYS) == 0 and not files_holding(shelf, KEYS, host)


@pytest.mark.parametrize(("cleared", "pages"), [(ALICE, 0), (BOB, 8)])
def test_a_running_clear_bars_it_by_its_own_tenant(open_store, cleared, pages):
    shelf = leave_on_ssd(open_store(), ALICE)
    with admin._tiers(shelf.store.options, False) as (_, host, _), Erasing(host, None) as erasing:
        erasing.bar(Entries().with_deletion(None, cleared.tenant).selections())
        assert stage(shelf, BOB) == pages


def test_reading_it_does_not_make_it_younger(open_store, clock):
    shelf = leave_on_ssd(open_store(ttl_s=3 * DAY_S), ALICE)
    clock.advance(2 * DAY_S)
    assert stage(shelf, ALICE) == 8
    clock.advance(DAY_S)
    assert in_ram(shelf, KEYS) == 0


@pytest.mark.parametrize("keep_s", [0, DAY_S])
def test_it_is_kept_if_it_is_kept_on_the_ssd(open_store, keep_s):
    shelf = leave_on_ssd(open_store(), Label(keep_s=keep_s))
    assert stage(shelf, Label(keep_s=DAY_S - keep_s)) == 8
    assert shelf.store.stats()["host"].kept_bytes == (8 * FORMAT.slot_bytes if keep_s else 0)


def test_kept_pages_take_only_their_share_of_ram(open_store):
    keys = chain("long", 100)
    shelf = leave_on_ssd(open_store(host_size=4 * MIB), Label(keep_s=DAY_S), keys)
    assert stage(shelf, NO_LABEL, keys) == 100
    assert 0 < shelf.store.stats()["host"].kept_bytes <= MIB
