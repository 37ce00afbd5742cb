"""The RAM tier, SSD tier and remote folder of each release open whole."""

import fcntl
import json
import os
import shutil
import struct

import pytest

from tests.release.record_store import CHAINS, FORMAT, SALT, content, open_store, same_boot
from tests.release.samples import RELEASES, unpack
from tests.support.commands import Host
from tests.support.stores import SECRET
from ucm.logger.output import configure_from_environment
from ucm.store import Label, Need
from ucm.store.folders import private_root
from ucm.store.labels import tenant_of

FOLDERS = {"host": "ram", "disk": "ssd"}


def install(release, tiers, folder):
    sample = unpack(release, "store", folder / "sample")
    for tier in tiers:
        shutil.copytree(sample / tier, private_root(folder / FOLDERS[tier]))
    return sample


@pytest.fixture
def commands(tmp_path):
    host = Host(tmp_path / "ram", tmp_path / "ssd")
    host.variables |= {"UCM_HOST_SIZE": "1MiB", "UCM_DISK_SIZE": "1MiB"}
    yield host
    configure_from_environment()  # The commands redirect the log.


def restored_pages(store, tier):
    """Reads every chain as far as it goes, and compares the bytes."""
    shelf, found = store.shelf("model", FORMAT), 0
    for keys in CHAINS:
        label = Label(tenant_of(SALT if keys is CHAINS[0] else None))
        with store.stage(keys, [Need(shelf)], 20, label=label) as staging:
            staging.wait()
            with store.lookup(keys, [Need(shelf)]) as hit:
                for key, offsets in zip(keys, hit.offsets(shelf), strict=False):
                    for part, at in enumerate(offsets):
                        assert store.memory[at : at + FORMAT.part_bytes] == content(key, part)
                found += getattr(hit.tiers(), tier)
    return found


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("tier", ["host", "disk", "remote"])
def test_every_page_of_a_tier_hits(release, tier, tmp_path):
    sample = install(release, [tier] if tier in FOLDERS else [], tmp_path)
    pages = json.loads((sample / "pages.json").read_text()) | {"remote": sum(map(len, CHAINS))}
    remote = (sample / "remote").as_uri() if tier == "remote" else None
    with open_store(tmp_path, remote, secret="none") as store:
        assert restored_pages(store, tier) == pages[tier]


@pytest.mark.parametrize("release", RELEASES)
def test_every_remote_page_hits_under_a_secret_after_migrating(release, commands, tmp_path):
    folder, pages = install(release, [], tmp_path) / "remote", sum(map(len, CHAINS))
    commands.variables |= {"UCM_REMOTE_URL": folder.as_uri(), "UCM_SECRET": SECRET}
    commands.run("migrate", status=2)
    done = commands.json("migrate", "--yes")
    assert done == {"sealed_objects": pages * FORMAT.parts, "dropped_objects": 0}
    held = b"".join(path.read_bytes() for path in folder.rglob("*.kv"))
    assert not any(content(key, 0) in held for keys in CHAINS for key in keys)
    with open_store(tmp_path, folder.as_uri(), secret=SECRET) as store:
        assert restored_pages(store, "remote") == pages


def test_the_pages_of_0_2_keep_their_tenant_and_stay_kept(commands, tmp_path):
    sample = install("0.2", FOLDERS, tmp_path)
    pages = len(CHAINS[0])
    with same_boot():
        _, salted = commands.json("status")["tenants"]
        remote = (sample / "remote").as_uri()
        cleared = commands.json(
            "clear", "--salt", SALT, "--yes", UCM_REMOTE_URL=remote, UCM_SECRET="none"
        )
    assert (salted["host_pages"], salted["disk_pages"]) == (pages, pages)
    assert salted["host_kept_bytes"] == salted["host_bytes"]
    assert salted["disk_kept_bytes"] == salted["disk_bytes"]
    counts = [cleared[key] for key in ("host_pages", "disk_pages", "remote_objects")]
    assert counts == [pages, pages, pages * FORMAT.parts]


def test_a_clear_tells_of_a_ram_tier_that_0_1_0_is_using(commands, tmp_path):
    install("0.1.0", FOLDERS, tmp_path)
    with open(private_root(tmp_path / "ram") / "v1/index", "r+b") as index, same_boot():
        first_owner = struct.pack("hhqqi", fcntl.F_WRLCK, os.SEEK_SET, 1, 1, 0)
        fcntl.fcntl(index, fcntl.F_OFD_SETLK, first_owner)
        assert commands.json("clear", "--tier=host", "--yes")["old_host_in_use"] is True
