"""What an operator sees of a remote."""

from tests.support.remotes.hosts import publish
from tests.support.stores import FORMAT, MIB, eventually
from ucm.store.remote import keeper, probe


def test_probe_and_stats_report_use_and_measuring_leaves_no_object(remote, new_host, monkeypatch):
    monkeypatch.setattr(keeper, "_SURVEY_INTERVAL_S", 0.2)
    store = new_host(remote, remote_size=128 * MIB)
    publish(store)
    names, least_bytes = remote.names(), 120 * FORMAT.stored_bytes
    status = probe(remote.url, capacity_bytes=128 * MIB, timeout_s=60, bandwidth=True)
    assert (status.reachable, status.error, status.capacity_bytes) == (True, "", 128 * MIB)
    assert min(status.read_bytes_per_s, status.write_bytes_per_s, status.round_trip_ms) > 0
    # A server may count its own bookkeeping too.
    assert len(names) <= status.objects <= 2 * len(names)
    assert least_bytes <= status.used_bytes < least_bytes + 4 * MIB
    assert remote.names() == names
    eventually(lambda: store.stats()["remote"].used_bytes >= least_bytes)
    assert store.stats()["remote"].capacity_bytes == 128 * MIB
