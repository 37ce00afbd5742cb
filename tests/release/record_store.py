"""Records the three tiers of a release's store, after the RAM and SSD tiers have had to evict."""

import hashlib
import json
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import ucm.store
from ucm.store import Need, PageFormat, Store, StoreOptions
from ucm.store.folders import private_root

FORMAT = PageFormat("kv", 40, parts=2)
SIZE = 1 << 20
CHAINS = [[f"{chain}/{page}" for page in range(5)] for chain in range(40)]
SALT = "a released salt"
SECRET = "the secret of a released sample's fleet"  # from 0.3 on


def same_boot():
    """A RAM tier is valid only until a reboot."""
    return mock.patch("pathlib.Path.read_bytes", return_value=b"one boot")


def content(key, part):
    return hashlib.shake_128(f"{key}/{part}".encode()).digest(FORMAT.part_bytes)


def open_store(folder, remote=None, **more):
    options = StoreOptions(folder / "ram", SIZE, (folder / "ssd",), SIZE, remote, **more)
    with same_boot():
        return Store(options, [FORMAT])


def _label(chain):
    """The first chain belongs to a tenant and is kept, if the release knows of tenants."""
    if not hasattr(ucm.store, "Label"):
        return {}
    from ucm.store.labels import tenant_of

    kept = ucm.store.Label(tenant_of(SALT), keep_s=60, asked_at=4e9)
    return {"label": kept if chain is CHAINS[0] else ucm.store.Label(tenant_of(None))}


def record(work, target):
    from samples import pack

    sample = work / "sample"
    (sample / "remote").mkdir(parents=True)
    secret = {"secret": SECRET} if hasattr(StoreOptions, "secret") else {}
    with open_store(work, (sample / "remote").as_uri(), **secret) as store:
        shelf = store.shelf("model", FORMAT)
        for keys in CHAINS:
            with shelf.reserve(keys, wait_s=5, **_label(keys)) as reservation:
                for key, offsets in zip(keys, reservation.offsets, strict=True):
                    for part, at in enumerate(offsets):
                        store.memory[at : at + FORMAT.part_bytes] = content(key, part)
                reservation.commit()
            assert store.flush(20)
        pages = {tier: store.stats()[tier].pages for tier in ("host", "disk")}
        with store.lookup(CHAINS[-1], [Need(shelf)]) as hit:
            assert hit.pages == len(CHAINS[-1])
    shutil.copytree(private_root(work / "ram"), sample / "host")
    shutil.copytree(private_root(work / "ssd"), sample / "disk")
    (sample / "pages.json").write_text(json.dumps(pages))
    pack(sample, target)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record(Path(folder), Path(sys.argv[1]))
