"""Cache files belong to one user, wherever they are put."""

import os
import tempfile
from pathlib import Path

import pytest

from tests.support.stores import FORMAT, chain, in_ram, options, put, restore
from ucm.store import Store, StoreError, admin
from ucm.store.folders import private_root

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs to act as a second user")
NOBODY = 65534


def test_files_are_private_inside_a_world_writable_volume(open_store, host, disk):
    for base in (host, disk):
        private_root(base).mkdir(parents=True)
        for folder in (base, private_root(base)):
            folder.chmod(0o777)
    store, secret = open_store(), "the prompt's hash"
    store.describe("model", "llama", {})
    put(store.shelf("model", FORMAT), [secret])
    store.close()
    for path in (*host.rglob("*"), *disk.rglob("*")):
        assert path.stat().st_mode & 0o077 == 0, path
        assert path.is_dir() or secret.encode() not in path.read_bytes()


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_a_link_in_place_of_the_subfolder_is_refused(open_store, tier, tmp_path, request):
    base, target = request.getfixturevalue(tier), tmp_path / "elsewhere"
    base.mkdir(exist_ok=True)
    target.mkdir()
    private_root(base).symlink_to(target)
    with pytest.raises(StoreError, match="is a link"):
        open_store()
    assert not list(target.iterdir())


@as_root
@pytest.mark.parametrize("tier", ["host", "disk"])
def test_someone_elses_subfolder_is_refused(open_store, tier, request):
    folder = private_root(request.getfixturevalue(tier))
    folder.mkdir(parents=True)
    os.chown(folder, NOBODY, NOBODY)
    with pytest.raises(StoreError, match=f"belongs to user {NOBODY}"):
        open_store()


@as_root
def test_another_user_gets_a_cache_of_their_own(open_store, host):
    with tempfile.TemporaryDirectory() as folder:
        disk, keys = Path(folder), chain("a", 3)
        for base in (host, disk):
            base.chmod(0o1777)
        with open_store(disks=(disk,)) as store:
            put(store.shelf("model", FORMAT), keys)
        if (child := os.fork()) == 0:
            status = 1
            try:
                os.setuid(NOBODY)
                with Store(options(host, disk), [FORMAT]) as theirs:
                    shelf = theirs.shelf("model", FORMAT)
                    assert in_ram(shelf, keys) == 0
                    assert put(shelf, keys) and theirs.flush(20)
                    admin.clear(theirs.options, ["host"])
                    assert restore(shelf, keys)[0] == (0, 3, 0)
                status = 0
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
        assert len(list(disk.iterdir())) == 2


def test_a_network_file_system_is_refused_with_the_way_out(open_store, mocker):
    mocker.patch("ucm.store.attachment.file_system_type", return_value="nfs4")
    with pytest.raises(StoreError, match=r"nfs4.*UCM_REMOTE_URL"):
        open_store()


def test_an_unusable_folder_stops_only_if_the_user_chose_it(open_store, disk, capsys):
    disk.write_text("a file")
    with pytest.raises(StoreError, match="UCM_DISK_PATH"):
        open_store()
    assert not open_store(disk_path_is_default=True).stats()["disk"].healthy
    assert "SSD tier is off" in capsys.readouterr().out
