"""Programs that use every Python name in the manual of 0.2, which has all those of 0.1.0.

They pass each argument by its documented name.
"""

import inspect
import time

import pytest

from ucm.config import load_settings
from ucm.store import (
    Hit,
    Label,
    Need,
    PageFormat,
    Reservation,
    Staging,
    Store,
    StoreError,
    StoreOptions,
    TierStats,
)
from ucm.store.labels import tenant_of
from ucm.store.remote import backends

FORMAT = PageFormat(pool="kv", part_bytes=100, parts=2, first_part=0, chained=True)
KEYS = ["first", b"second", "third"]
BACKEND_METHODS = {
    "connect": "anchor create",
    "has": "groups",
    "read": "names offsets size",
    "write": "names offsets size",
    "touch": "names size",
    "delete": "names",
    "scan": "cursor",
    "load_note": "",
    "save_note": "note",
    "usage": "",
}
URL_METHODS = {"parse": "url", "open": "memory options", "require_client": ""}
URL_OPTIONS = "readers writers batch_bytes objects_per_read objects_per_round_trip is_metered"


def options(folder, ram):
    return StoreOptions(
        host_path=folder / ram,
        host_size=4 << 20,
        disk_paths=(folder / "ssd",),
        disk_size=8 << 20,
        remote_url=None,
        ttl_s=3600,
        keep_share=0.5,
        tenant_share=0.5,
    )


def test_writing_and_reading_pages(tmp_path):
    label = Label(tenant=tenant_of("salt"), keep_s=60, asked_at=time.time())
    store = Store(options=options(tmp_path, "ram"), formats=[FORMAT])
    shelf = store.shelf(namespace="model", format=FORMAT, parts=range(2))
    abandoned = shelf.reserve(keys=["fourth"], parent=KEYS[-1])
    abandoned.abort()
    with shelf.reserve(keys=KEYS, parent=None, wait_s=5, label=label) as reservation:
        assert isinstance(reservation, Reservation)
        assert (reservation.offsets.shape, reservation.offsets.dtype) == ((3, 2), "int64")
        assert reservation.complete and not (reservation.is_declined or reservation.is_barred)
        for number, at in enumerate(reservation.offsets.flat):
            store.memory[at : at + 100] = bytes([number]) * 100
        reservation.commit()
    shelf.keep(keys=KEYS, label=label)
    assert store.flush(timeout_s=20)
    stats = store.stats()
    assert stats.keys() == {"host", "disk"} and isinstance(stats["disk"], TierStats)
    assert not any(stats["disk"].dropped.values())
    store.close()

    with Store(options(tmp_path, "other ram"), [FORMAT]) as store:
        shelf = store.shelf("model", FORMAT)
        needs = [Need(shelf=shelf, window=None)]
        staging = store.stage(keys=[*KEYS, "fourth"], needs=needs, timeout_s=20, label=label)
        staging.wait()
        assert isinstance(staging, Staging) and staging.done()
        assert (staging.wanted_pages, staging.staged_pages, bool(staging.reason)) == (3, 3, False)
        hit = store.lookup(keys=KEYS, needs=needs)
        staging.release()
        assert isinstance(hit, Hit) and (hit.pages, list(hit.boundaries)) == (3, [1, 2, 3])
        assert str(hit.tiers()) == "TierCounts(host=0, disk=3, remote=0)"
        assert [store.memory[at + 99] for at in hit.offsets(shelf=shelf).flat] == list(range(6))
        hit.mark_used(label=label)
        hit.mark_used()
        hit.release()
        assert shelf.departure(keys=["fourth"]) == ""


def test_the_options_come_from_the_settings(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("UCM_HOST_PATH", str(tmp_path / "file"))
    monkeypatch.setenv("UCM_HOST_SIZE", "4MiB")
    monkeypatch.setenv("UCM_DISK_SIZE", "0")
    chosen = load_settings().store_options()
    assert (chosen.host_path, chosen.host_size) == (tmp_path / "file", 4 << 20)
    with pytest.raises(StoreError):
        Store(chosen, [FORMAT])


@pytest.mark.parametrize(
    ("base", "methods"), [(backends.Backend, BACKEND_METHODS), (backends.RemoteUrl, URL_METHODS)]
)
def test_a_backend_need_define_only_what_it_did(base, methods):
    assert base.__abstractmethods__ <= methods.keys() - {"usage", "require_client"}
    for name, arguments in methods.items():
        parameters = inspect.signature(getattr(base, name)).parameters
        assert [each for each in parameters if each != "self"] == arguments.split()


def test_the_values_that_a_backend_uses():
    assert all(hasattr(backends.RemoteUrl, name) for name in URL_OPTIONS.split())
    assert {"DONE", "MISSING", "SPOILED", "FAILED"} <= backends.Read.__members__.keys()
    given = inspect.signature(backends.BackendOptions).parameters
    assert {"capacity_bytes", "ttl_s", "io_threads", "stall_timeout_s"} <= given.keys()
    written = backends.Written(stored=1, refused=2, reason="full", postponed=3)
    assert written == backends.Written(1, 2, "full", 3)
    assert backends.Listed(name="a-0", idle_s=1.0) == backends.Listed("a-0", 1.0)
    assert backends.Usage(used_bytes=1, capacity_bytes=2, objects=3) == backends.Usage(1, 2, 3)
    assert backends.RemoteError("down", retryable=True).retryable
