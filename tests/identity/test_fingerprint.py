import fcntl
import os
import random
import shutil
import signal
import subprocess
import sys
import textwrap
import time

import pytest

from ucm.config import read_settings
from ucm.identity import fingerprint, memo, stamps
from ucm.identity.fingerprint import Fingerprint, Unnamed
from ucm.identity.memo import memo_folder
from ucm.identity.stamps import Stamp
from ucm.store.folders import Folder

PIECE = 4096
SIZE = 5 * PIECE + 17


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(memo, "PIECE_BYTES", PIECE)
    monkeypatch.setattr(fingerprint, "_READ_BYTES", 1000)


@pytest.fixture
def folder(tmp_path):
    with Folder.root(tmp_path / "memo") as made:
        yield made


@pytest.fixture
def weights(tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(random.Random(0).randbytes(SIZE))
    return path


def finished(path, folder, **options):
    made = Fingerprint({"w": path}, folder, **options)
    assert made.wait(60)
    return made


def flip(path, offset):
    """Changes one bit, and puts the modification time back."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("offset", [0, 999, 1000, PIECE - 1, PIECE, 3 * PIECE + 5, SIZE - 1])
def test_one_bit_counts_even_with_size_and_mtime_restored(weights, folder, offset):
    before = finished(weights, folder).result()
    flip(weights, offset)
    assert finished(weights, folder).result() != before
    flip(weights, offset)
    assert finished(weights, folder).result() == before


def test_a_copy_or_a_link_has_the_same_fingerprint(weights, folder, tmp_path):
    shutil.copy(weights, tmp_path / "copy")
    (tmp_path / "link").symlink_to(weights)
    expected = finished(weights, None).result()
    assert finished(tmp_path / "copy", folder).result() == expected
    assert finished(tmp_path / "link", folder).result() == expected


def test_swapped_files_and_empty_ones_count(weights, tmp_path):
    empty = tmp_path / "empty"
    empty.touch()
    sets = [{"a": weights}, {"a": weights, "b": empty}, {"a": empty, "b": weights}]
    prints = [Fingerprint(files, None) for files in sets]
    assert all(each.wait(60) for each in prints)
    assert len({each.result() for each in prints}) == 3


def test_a_second_start_reads_nothing(weights, folder):
    first, second = finished(weights, folder), finished(weights, folder)
    assert (first.hashed_bytes, second.hashed_bytes) == (SIZE, 0)
    assert first.result() == second.result()


@pytest.mark.parametrize("damage", ["flip", "truncate", "shift", "foreign"])
def test_a_damaged_memo_is_recomputed(weights, folder, tmp_path, damage):
    expected = finished(weights, folder).result()
    (entry,) = folder.path.iterdir()
    if damage == "flip":
        flip(entry, 30)
    elif damage == "truncate":
        os.truncate(entry, 50)
    elif damage == "shift":
        entry.write_bytes(entry.read_bytes()[24:])
    else:
        (tmp_path / "other").write_bytes(bytes(SIZE))
        finished(tmp_path / "other", folder)
        (other,) = set(folder.path.iterdir()) - {entry}
        entry.write_bytes(other.read_bytes())
    again = finished(weights, folder)
    assert again.result() == expected and again.hashed_bytes > 0
    assert finished(weights, folder).hashed_bytes == 0


def test_a_deleted_memo_folder_costs_only_time(weights, folder):
    folder.path.rmdir()
    assert finished(weights, folder).result() == finished(weights, None).result()


def test_the_memo_is_bounded_and_keeps_what_is_used(weights, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(memo, "MAX_FILES", 3)
    finished(weights, folder)
    for number in range(6):
        (tmp_path / str(number)).write_bytes(b"x")
        finished(tmp_path / str(number), folder)
        assert finished(weights, folder).hashed_bytes == 0
    assert len(folder.names()) == 3


def test_files_with_fixed_times_are_not_remembered(folder):
    with memo.MemoFile(folder, Stamp(7, 2, SIZE, 0, 0)) as entry:
        entry.remember(0, bytes(16))
        assert entry.recall(0) is None
    assert folder.names() == []


@pytest.mark.parametrize("change", ["write", "replace", "relink", "delete"])
def test_a_change_during_loading_leaves_no_name(weights, folder, tmp_path, change):
    link, other = tmp_path / "link", tmp_path / "other"
    link.symlink_to(weights)
    other.write_bytes(bytes(SIZE))
    made = finished(link, folder)
    made.confirm()
    assert made.result()
    if change == "write":
        flip(weights, 0)
    elif change == "replace":
        other.replace(weights)
    elif change == "relink":
        link.unlink()
        link.symlink_to(other)
    else:
        weights.unlink()
    made.confirm()
    with pytest.raises(Unnamed, match="link"):
        made.result()


def test_a_change_before_the_hash_is_done_leaves_no_name_and_no_record(weights, folder):
    stamp = Stamp.of(weights)
    with memo.MemoFile(folder, stamp) as peer:
        assert peer.claim(2)
        made = Fingerprint({"w": weights}, folder)
        made.confirm()
        flip(weights, 2 * PIECE)
    assert made.wait(60)
    with pytest.raises(Unnamed, match="changed"):
        made.result()
    with memo.MemoFile(folder, stamp) as entry:
        assert entry.recall(2) is None


def test_a_write_in_the_same_tick_is_seen_on_a_coarse_file_system(weights, monkeypatch):
    """The engine reads only once a write can no longer hide behind the last one's time."""
    real, second_ns = Stamp.of, 1_000_000_000

    def coarse(file, **options):
        stamp = real(file, **options)
        return stamp._replace(mtime_ns=0, ctime_ns=stamp.ctime_ns // second_ns * second_ns)

    monkeypatch.setattr(Stamp, "of", coarse)
    flip(weights, 0)
    made = Fingerprint({"w": weights}, None)
    flip(weights, 0)
    made.confirm()
    with pytest.raises(Unnamed, match="changed"):
        made.result()


@pytest.mark.parametrize("young", ["file", "link", "folder"])
def test_files_read_before_we_looked_must_be_older_than_the_process(tmp_path, young):
    model, link = tmp_path / "model", tmp_path / "current"
    model.mkdir()
    (model / "w").write_bytes(b"old")
    link.symlink_to(model)
    since_ns = Stamp.of(link, follow_symlinks=False).ctime_ns + 30_000_000
    time.sleep(0.06)
    assert finished(link / "w", None, since_ns=since_ns, folders=[link]).result()
    if young == "file":
        flip(model / "w", 0)
    elif young == "link":
        link.unlink()
        link.symlink_to(model)
    else:
        model.rename(tmp_path / "away").rename(model)
    with pytest.raises(Unnamed, match="after the server started"):
        finished(link / "w", None, since_ns=since_ns, folders=[link]).result()


def test_the_start_of_a_process_is_on_the_files_clock():
    before_ns = time.time_ns()
    code = (
        f"from {stamps.__name__} import *; import time; print(process_start_ns(), time.time_ns())"
    )
    started_ns, later_ns = map(int, subprocess.check_output([sys.executable, "-c", code]).split())
    assert before_ns - 20_000_000 < started_ns < later_ns


WORKER = """
    import sys, time
    from pathlib import Path
    from ucm.identity import fingerprint, memo
    from ucm.store.folders import Folder

    memo.PIECE_BYTES = 4096
    real = fingerprint.Fingerprint._hash

    def slow(self, name, piece):
        if sys.argv[3] == "hang":
            print("holding", flush=True)
            time.sleep(600)
        time.sleep(0.05)
        return real(self, name, piece)

    fingerprint.Fingerprint._hash = slow
    print("ready", flush=True)
    sys.stdin.read()
    made = fingerprint.Fingerprint({"w": Path(sys.argv[1])}, Folder.root(Path(sys.argv[2])))
    made.wait(60)
    print(made.result(), made.hashed_bytes)
"""


@pytest.fixture
def workers(weights, folder):
    started = []

    def start(*modes):
        for mode in modes:
            argv = [sys.executable, "-c", textwrap.dedent(WORKER), weights, folder.path.parent]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            started.append(subprocess.Popen([*argv, mode], text=True, **pipes))
        assert [worker.stdout.readline() for worker in started] == ["ready\n"] * len(modes)
        for worker in started:
            worker.stdin.close()
        return started

    yield start
    for worker in started:
        worker.kill()
        worker.wait()
        worker.stdout.close()


def test_processes_hash_each_byte_once_between_them(workers, weights):
    answers = [worker.stdout.read().split() for worker in workers("run", "run", "run")]
    assert {digest for digest, _ in answers} == {finished(weights, None).result()}
    assert sum(int(count) for _, count in answers) == SIZE


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_stopped_peer_holds_nobody_up(workers, weights, folder, monkeypatch, fate):
    (peer,) = workers("hang")
    assert peer.stdout.readline() == "holding\n"
    monkeypatch.setattr(fingerprint, "PATIENCE_S", 600)
    made = Fingerprint({"w": weights}, folder)
    assert not made.wait(0.3)
    peer.send_signal(fate)
    if fate == signal.SIGSTOP:
        monkeypatch.setattr(fingerprint, "PATIENCE_S", 0.1)
    assert made.wait(60)
    assert made.result() == finished(weights, None).result()


def test_a_file_system_without_locks_still_remembers(weights, folder, monkeypatch):
    def refuse(*_):
        raise OSError(37, "No locks available")

    monkeypatch.setattr(fcntl, "fcntl", refuse)
    assert finished(weights, folder).hashed_bytes == SIZE
    assert finished(weights, folder).hashed_bytes == 0


def test_the_memo_prefers_the_disk_and_follows_no_link(tmp_path):
    disk, host, elsewhere = tmp_path / "disk", tmp_path / "host", tmp_path / "elsewhere"
    given = {"disk_path": str(disk), "disk_size": "64MiB", "host_path": str(host)}
    settings = read_settings(given | {"host_size": "64MiB"})
    private = memo_folder(settings).path.parent
    assert private.parent == disk and private.stat().st_mode & 0o777 == 0o700
    shutil.rmtree(private)
    elsewhere.mkdir()
    private.symlink_to(elsewhere)
    assert memo_folder(settings).path.is_relative_to(host)
    assert not list(elsewhere.iterdir())
