"""Objects under the names of 0.1.0, which say nothing of a tenant."""

import pytest

from tests.support.remotes import open_remote
from tests.support.remotes.hosts import KEYS, object_names, publish
from tests.support.stores import FORMAT, restore
from ucm.store import Label, TierCounts


@pytest.mark.parametrize("kind", ["file", "mooncake"])
def test_they_hit_for_a_request_with_a_tenant_beside_newer_ones(kind, new_host):
    with open_remote(kind) as remote:
        writer, store = new_host(remote), new_host(remote)
        shelf = publish(writer, KEYS[:40])
        assert remote.names() == set(object_names(shelf, KEYS[:40]))
        publish(writer, KEYS[40:], label=Label(7))
        assert restore(store.shelf("ns", FORMAT), KEYS, label=Label(7))[0] == TierCounts(remote=60)
        writer.close(), store.close()
