"""The shared folder, with backends in the place of hosts that know nothing of each other."""

import errno
import multiprocessing
import os
import random
import shutil
import stat
import tempfile
import time
from pathlib import Path

import pytest

from tests.support.remotes.client import SIZE, Client, new_names
from tests.support.stores import eventually
from ucm.store.remote import probe
from ucm.store.remote.backends import Read, RemoteError, Usage, Written, file
from ucm.store.remote.backends.file import share as share_module

KIB, MIB = 1 << 10, 1 << 20


class Host(Client):
    def __init__(self, folder, capacity=1 << 30, anchor=""):
        super().__init__(folder.as_uri(), capacity, anchor=anchor)


def path_of(folder, name):
    return Path(share_module.Share(folder).path(name))


def used_bytes(folder):
    share = share_module.Share(folder)
    names = (name for bucket in range(share_module.BUCKETS) for name in share.names(bucket))
    return sum(info.st_size for info in map(share.stat, names) if info)


def stamp(path, offset_s):
    os.utime(path, (time.time() + offset_s,) * 2)


@pytest.mark.parametrize("size", [1, 4095, 4097, SIZE])
def test_an_object_reaches_another_host_and_is_written_once(tmp_path, size):
    one, other = Host(tmp_path), Host(tmp_path)
    name, absent = new_names(2)
    assert one.put(name, size).stored == 1
    assert other.put(name, size) == Written()
    assert other.backend.has([[name], [absent], [name, absent]]) == [True, False, False]
    assert other.get(name, size) == Read.DONE
    assert other.memory[SIZE:] == bytes(one.memory[:size]) + bytes(SIZE - size)
    assert other.get(absent) == Read.MISSING


@pytest.mark.parametrize("damage", ["short", "long", "link", "pipe"])
def test_what_is_not_an_object_is_spoiled_and_gets_replaced(tmp_path, damage):
    host = Host(tmp_path)
    [name] = host.fill(1)
    path, precious = path_of(tmp_path, name), tmp_path / "precious"
    precious.write_bytes(b"x" * SIZE)
    if damage in ("short", "long"):
        os.truncate(path, SIZE - 1 if damage == "short" else SIZE + 1)
    else:
        path.unlink()
        path.symlink_to(precious) if damage == "link" else os.mkfifo(path)
    assert host.get(name) == Read.SPOILED
    assert host.put(name).stored == 1
    assert host.get(name) == Read.DONE
    assert precious.read_bytes() == b"x" * SIZE


def test_an_object_is_invisible_until_it_is_whole(tmp_path, monkeypatch):
    host = Host(tmp_path)
    [name] = new_names(1)
    seen, write = [], os.write

    def short_write(fd, data):
        seen.append(path_of(tmp_path, name).exists())
        return write(fd, data[: 4 * KIB])

    monkeypatch.setattr(os, "write", short_write)
    host.put(name)
    assert seen == [False] * 4
    assert path_of(tmp_path, name).read_bytes() == host.memory[:SIZE]


def test_a_dead_writers_file_blocks_nobody_and_is_cleared_up(tmp_path):
    host = Host(tmp_path, capacity=MIB)
    old, young = claims = [Path(f"{path_of(tmp_path, name)}.tmp") for name in new_names(2)]
    for claim in claims:
        claim.parent.mkdir(exist_ok=True)
        claim.write_bytes(b"half")
    stamp(old, -3600)
    name = young.name.removesuffix(".kv.tmp")
    assert host.put(name).stored == 1
    assert host.get(name) == Read.DONE
    host.fill(40)
    os.utime(young)
    host.fill(20)
    assert (old.exists(), young.exists()) == (False, True)


def _fill_and_watch(folder, capacity, count, peaks):
    random.seed()
    host, peak = Host(folder, capacity), 0
    for _ in range(count // 20):
        host.fill(20)
        peak = max(peak, used_bytes(folder))
    peaks.put(peak)


def test_four_hosts_write_five_times_the_cap_and_stay_under_it(tmp_path):
    capacity, context = 4 * MIB, multiprocessing.get_context("fork")
    peaks = context.Queue()
    arguments = (tmp_path, capacity, 5 * capacity // SIZE // 4, peaks)
    hosts = [context.Process(target=_fill_and_watch, args=arguments) for _ in range(4)]
    for host in hosts:
        host.start()
    peak = max(peaks.get(timeout=120) for _ in hosts)
    for host in hosts:
        host.join()
    # A count taken while others evict and write can include both the old and the new.
    assert peak <= capacity * 1.1
    assert capacity * 0.7 <= used_bytes(tmp_path) <= capacity


def test_short_lived_writers_keep_a_cap_that_no_sample_covers(tmp_path, monkeypatch):
    monkeypatch.setattr(file, "_SAMPLE_FILES", 128)
    capacity = 8 * MIB
    for _ in range(400):
        Host(tmp_path, capacity).fill(3)
    assert capacity * 0.7 <= used_bytes(tmp_path) <= capacity


def test_tiny_objects_cannot_overfill_the_directories(tmp_path, monkeypatch):
    monkeypatch.setattr(file, "_MAX_FILES", 32)
    Host(tmp_path, capacity=1 << 40).fill(64, size=1)
    assert 16 < len(list(tmp_path.rglob("*.kv"))) <= 32


def test_what_is_read_or_offered_again_outlives_what_is_not(tmp_path):
    host = Host(tmp_path, capacity=MIB)
    read, offered, *unused = names = host.fill(30)
    for name in names:
        stamp(path_of(tmp_path, name), -7200 if name in (read, offered) else -3600)
    host.get(read)
    host.put(offered)
    host.fill(40)
    assert host.backend.has([[read, offered], unused]) == [True, False]


def test_a_clock_that_runs_ahead_makes_nothing_immortal(tmp_path):
    host = Host(tmp_path, capacity=MIB)
    [name] = host.fill(1)
    stamp(path_of(tmp_path, name), 365 * 86400)
    host.fill(130)
    assert host.get(name) == Read.MISSING


def test_a_sweeper_with_a_wrong_clock_spares_files_being_written(tmp_path, monkeypatch):
    host = Host(tmp_path, capacity=MIB)
    claim = Path(f"{path_of(tmp_path, new_names(1)[0])}.tmp")
    claim.parent.mkdir()
    claim.touch()
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 86400)
    host.fill(8)
    assert claim.exists()


def test_eviction_harms_no_other_file(tmp_path):
    host = Host(tmp_path, capacity=256 * KIB)
    root, elsewhere = tmp_path / "ucm-remote-v1", tmp_path / "elsewhere"
    lookalike = f"{new_names(1)[0]}.kv"
    others = [tmp_path / lookalike, elsewhere / lookalike, root / "000" / "notes.kv"]
    others.append(tmp_path / "ucm-remote-v2" / "000" / lookalike)
    for path in others:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(MIB))
        stamp(path, -86400)
    (root / "001").symlink_to(elsewhere)
    names = [name for name in new_names(60) if share_module.bucket_of(name) != 1]
    for name in names:
        host.put(name)
    assert host.get(names[0]) == Read.MISSING
    assert all(path.stat().st_size == MIB for path in others)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_share_refuses_writes_and_still_serves(tmp_path, monkeypatch, code):
    host = Host(tmp_path)
    kept = host.fill(16)

    def refuse(*_):
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", refuse)
        written = host.put(new_names(1)[0])
    assert (written.stored, written.refused, written.reason) == (0, 1, os.strerror(code))
    assert not list(tmp_path.rglob("*.tmp"))
    assert host.get(kept[-1]) == Read.DONE
    assert len(host.fill(1)) == 1
    assert host.backend.has([kept]) == [code != errno.ENOSPC]  # the old made room


def test_an_object_larger_than_the_cap_evicts_nothing(tmp_path):
    host = Host(tmp_path, capacity=SIZE)
    small, large = new_names(2)
    host.put(small, size=1)
    assert "UCM_REMOTE_SIZE is too small" in host.put(large).reason
    assert host.get(small, size=1) == Read.DONE


def test_use_is_exact_when_small_and_estimated_when_large(tmp_path, monkeypatch):
    host = Host(tmp_path)
    host.fill(1000)
    assert host.backend.usage() == Usage(1000 * SIZE, 1 << 30, 1000)
    monkeypatch.setattr(file, "_SAMPLE_FILES", 400)
    assert host.backend.usage().used_bytes == pytest.approx(1000 * SIZE, rel=0.25)


def test_measuring_the_use_looks_at_few_files(tmp_path, monkeypatch):
    monkeypatch.setattr(file, "_SAMPLE_FILES", 256)
    host, page, stats = Host(tmp_path), os.urandom(16).hex(), []
    host.write([f"{page}-{part}" for part in range(3000)], 1)
    lstat = os.lstat
    monkeypatch.setattr(os, "lstat", lambda *a, **k: stats.append(a) or lstat(*a, **k))
    assert host.backend.usage().objects >= 3000
    assert len(stats) == 256


def test_a_plain_probe_creates_nothing(folder):
    assert probe(folder.url, timeout_s=30).objects == 0
    assert list(folder.path.iterdir()) == []


def test_a_missing_folder_is_never_created(tmp_path):
    with pytest.raises(RemoteError, match="create it, or mount it"):
        Host(tmp_path / "share")
    assert not os.listdir(tmp_path)


def test_a_link_in_place_of_the_subfolder_is_refused(tmp_path):
    (tmp_path / "ucm-remote-v1").symlink_to(tmp_path)
    with pytest.raises(RemoteError, match="is a link"):
        Host(tmp_path)


def test_a_bare_mount_point_is_not_written_to(tmp_path, monkeypatch):
    folder, fstab = tmp_path / "the share", tmp_path / "fstab"
    folder.mkdir()
    with pytest.raises(RemoteError, match="nothing is mounted"):
        Host(folder, anchor=str(folder))  # it was a mount point last time
    fstab.write_text(f"# shares\nnas:/kv {tmp_path}/the\\040share nfs defaults 0 0\n")
    monkeypatch.setattr(share_module, "_FSTAB", fstab)
    with pytest.raises(RemoteError, match="nothing is mounted"):
        Host(folder)
    assert not os.listdir(folder)


def _as_user(uid, groups, action):
    def run():
        os.setgroups(groups)
        os.setgid(uid)
        os.setuid(uid)
        os.umask(0)
        action()

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join()
    return process.exitcode == 0


@pytest.mark.skipif(os.geteuid() != 0, reason="changes user")
@pytest.mark.parametrize("mode", [0o2775, 0o3777])
def test_the_group_of_a_folder_with_setgid_shares_and_evicts_and_nobody_else(mode):
    folder, group = Path(tempfile.mkdtemp()), 54000
    [name] = new_names(1)

    def read_then_evict():
        host = Host(folder, capacity=256 * KIB)
        assert host.get(name) == Read.DONE
        assert len(host.fill(40)) == 40
        assert host.get(name) == Read.MISSING

    try:
        os.chown(folder, 0, group)
        folder.chmod(mode)
        assert _as_user(54001, [group], lambda: Host(folder, 256 * KIB).put(name))
        assert not _as_user(54003, [], path_of(folder, name).read_bytes)
        assert _as_user(54002, [group], read_then_evict)
    finally:
        shutil.rmtree(folder)


@pytest.mark.parametrize(("mode", "allowed"), [(0o1777, 0o700), (0o775, 0o700), (0o2777, 0o770)])
def test_new_files_give_others_nothing_and_old_ones_are_mended(tmp_path, mode, allowed, request):
    umask = os.umask(0)  # as in the agent
    request.addfinalizer(lambda: os.umask(umask))
    folder, outside = tmp_path / "share", tmp_path / "outside"
    folder.mkdir(), folder.chmod(mode), outside.touch(0o666)

    def paths():
        return [path for path in folder.rglob("*") if not path.is_symlink()]

    def modes():
        return {path.stat().st_mode & 0o777 for path in paths()}

    names = Host(folder).fill(5)
    assert modes() == {allowed, allowed & 0o666}
    for path in paths():
        path.chmod(0o2777 if path.is_dir() else 0o666)
    path_of(folder, names[0]).with_name("link.kv").symlink_to(outside)
    host = Host(folder)
    assert (folder / "ucm-remote-v1").stat().st_mode & 0o777 == allowed
    eventually(lambda: modes() == {allowed, allowed & 0o666})
    assert host.get(names[0]) == Read.DONE
    assert stat.S_IMODE(outside.stat().st_mode) == 0o666


def test_a_host_that_may_not_delete_stops_at_the_cap(tmp_path, monkeypatch):
    host = Host(tmp_path, capacity=32 * SIZE)
    with monkeypatch.context() as patch:
        patch.setattr(file, "remove", lambda path: False)
        assert len(host.fill(40)) == 32
        assert "may not delete" in host.backend.usage().refusal
    assert len(host.fill(8)) >= 7
