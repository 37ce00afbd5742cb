import os
import pty
import subprocess
import sys

import pytest

from tests.support.commands import page_bytes


def holder(folder, number):
    """The file that holds a page, and where in it."""
    for file in filter(lambda path: path.is_file(), folder.rglob("*")):
        if (at := file.read_bytes().find(page_bytes("one", number))) >= 0:
            return file, at
    raise AssertionError(f"page {number} is not in {folder}")


def test_a_sound_store_passes(host):
    assert "No pages are cached" in host.run("check").stdout
    host.fill("one", 40)
    found = host.json("check")
    assert (found["ok"], found["host"]["pages"], found["disk"]["pages"]) == (True, 40, 40)
    assert "Every checksum is right" in host.run("check").stdout


@pytest.mark.parametrize(("tier", "left"), [("host", (39, 40)), ("disk", (40, 39))])
def test_a_changed_byte_fails_until_it_is_repaired(host, tier, left):
    host.fill("one", 40)
    file, at = holder({"host": host.ram, "disk": host.ssd}[tier], 17)
    with open(file, "r+b") as opened:
        opened.seek(at + 5000)
        opened.write(b"!")
    found = host.json("check", status=1)
    assert (found["ok"], found[tier]["bad_pages"], found["dropped_pages"]) == (False, 1, 0)
    assert "--repair" in host.run("check", status=1).stdout
    assert host.pages() == (40, 40)
    assert "Dropped 1 bad page." in host.run("check", "--repair").stdout
    assert host.pages() == left
    assert host.json("check")["ok"]


def test_a_file_cut_short_fails_until_it_is_repaired(host):
    host.fill("one", 10)
    file, at = holder(host.ssd, 5)
    os.truncate(file, at + 100)
    assert not host.json("check", status=1)["ok"]
    host.run("check", "--repair")
    assert host.json("check")["ok"]


@pytest.mark.parametrize("files", ["*.slab", "*.records"])
def test_garbled_files_fail_until_they_are_repaired(host, files):
    host.fill("one", 10)
    for file in host.ssd.rglob(files):
        file.write_bytes(b"?" * file.stat().st_size)
    assert not host.json("check", status=1)["ok"]
    host.run("check", "--repair")
    assert host.json("check")["ok"]


def test_progress_goes_to_a_terminal_and_leaves_stdout_alone(host):
    host.fill("one", 40)
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb") as stderr:
        command = [sys.executable, "-m", "ucm", "check", "--json"]
        out = subprocess.check_output(
            command, env=host.environ() | {"TERM": "xterm"}, stderr=stderr
        )
        os.set_blocking(screen, False)
        assert b"Checking pages" in shown.read(65536)
    assert out.decode() == host.run("check", "--json").stdout
