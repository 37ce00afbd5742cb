import json
import os
import pty
import re
import subprocess
import sys

import pytest

from tests.support.commands import FORMAT, Host, keys, page_bytes
from tests.support.remains import files_holding
from tests.support.stores import SECRET, chain, eventually, fill, put, restore
from ucm.store import Label, Need
from ucm.store.labels import tenant_name, tenant_of


def test_without_consent_nothing_is_dropped(host):
    host.fill("one", 5)
    message = host.run("clear", status=2).stderr
    assert "5 pages from host and 5 pages from disk" in message
    assert "--yes" in message
    assert host.pages() == (5, 5)


@pytest.mark.parametrize(("answer", "status", "left"), [(b"n\n", 1, (5, 5)), (b"y\n", 0, (0, 0))])
def test_on_a_terminal_it_asks(host, answer, status, left):
    host.fill("one", 5)
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", buffering=0) as typing, open(terminal, "rb") as stdin:
        typing.write(answer)
        command = [sys.executable, "-m", "ucm", "clear"]
        done = subprocess.run(command, env=host.environ(), stdin=stdin, capture_output=True)
    assert b"Drop 5 pages" in done.stderr
    assert (done.returncode, host.pages()) == (status, left)


@pytest.mark.parametrize(("tier", "left"), [("host", (0, 5)), ("disk", (5, 0))])
def test_one_tier(host, tier, left):
    host.fill("one", 5)
    assert f"Dropped 5 pages from {tier}." in host.run("clear", "--tier", tier, "--yes").stdout
    assert host.pages() == left


def test_with_no_server_the_memory_is_freed_and_other_files_stay(host):
    host.fill("one", 5)
    others = [host.ram / "mine", host.ssd / "mine", host.ssd / f"ucm-{os.geteuid()}/v1/mine"]
    for file in others:
        file.write_text("kept")
    assert host.json("clear", "--yes") == {"host_pages": 5, "disk_pages": 5, "memory_freed": True}
    assert sum(file.stat().st_size for file in host.ram.rglob("*")) < 64 * 1024
    assert [file.read_text() for file in others] == ["kept"] * 3


def test_beside_a_server_a_page_in_use_is_dropped_but_stays_readable_to_its_user(host, monkeypatch):
    monkeypatch.setattr("ucm.cli.clear.PAGES_IN_USE_WAIT_S", 0)
    host.fill("one", 5)
    with host.open() as store:
        shelf = store.shelf("one", FORMAT)
        hit = store.lookup(keys(2), [Need(shelf)])
        out = host.run("clear", "--yes").stdout
        at = hit.offsets(shelf)[1, 0]
        assert store.memory[at : at + FORMAT.part_bytes] == page_bytes("one", 1)
        hit.release()
    assert "Dropped 5 pages from host" in out
    assert "stays reserved" in out and "still using 2 dropped pages" in out


@pytest.mark.parametrize(("name", "left"), [("abcd12", 6), ("abcd3", 5), ("team", 1)])
def test_a_namespace_by_its_id_its_start_or_its_tag(host, name, left):
    host.fill("abcd12", 1)
    host.fill("abcd34", 2, tag="team")
    host.fill("ef5678", 4, tag="team")
    host.run("clear", "--namespace", name, "--yes")
    assert host.pages() == (left, left)


@pytest.mark.parametrize(("name", "cause"), [("abcd", "several"), ("", "No "), ("other", "No ")])
def test_a_name_that_is_not_one_namespace_drops_nothing(host, name, cause):
    host.fill("abcd12", 1)
    host.fill("abcd34", 2)
    message = host.run("clear", "--namespace", name, "--yes", status=2).stderr
    assert cause in message
    assert "abcd34, abcd12" in message
    assert host.pages() == (3, 3)


def test_clearing_no_store_makes_none(host):
    assert host.json("clear", "--yes") == {"host_pages": 0, "disk_pages": 0, "memory_freed": False}
    assert f"There is no disk tier in {host.ssd}" in host.run("clear", "--yes").stdout
    assert not host.ssd.exists()
    assert list(host.ram.iterdir()) == []


ALICE, BOB, NOBODY = Label(tenant_of("alice")), Label(tenant_of("bob")), Label()


@pytest.fixture
def shelf(host, tmp_path):
    """A running store with a remote tier, and three pages each of Alice, Bob and nobody known."""
    (tmp_path / "remote").mkdir()
    host.variables |= {"UCM_REMOTE_URL": (tmp_path / "remote").as_uri(), "UCM_SECRET": "none"}
    with host.open() as store:
        shelf = store.shelf("one", FORMAT)
        for label in (ALICE, BOB, NOBODY):
            put(shelf, chain(label.tenant, 3), label=label)
        assert store.flush(30)
        yield shelf


def hits(shelf):
    labels = (ALICE, BOB, NOBODY)
    return [sum(restore(shelf, chain(each.tenant, 3), label=each)[0]) for each in labels]


def test_a_tenant_goes_from_every_tier_and_old_pages_are_named(host, shelf, tmp_path):
    said = host.run("clear", "--salt", "alice", "--yes").stdout
    assert "3 pages from host, 3 pages from disk and 3 objects from remote" in said
    assert "may remain in 6 pages and remote objects" in said and "--tenant unknown" in said
    assert "alice" not in said and "device cache" not in said
    assert files_holding(shelf, chain(ALICE.tenant, 3), host.ram, tmp_path) == []
    assert hits(shelf) == [0, 3, 3]
    assert "may remain" not in host.run("clear", "--tenant", "unknown", "--yes").stdout
    assert hits(shelf) == [0, 3, 0]
    host.run("clear", "--tenant", tenant_name(BOB.tenant, shelf.store.tenant_key), "--yes")
    assert hits(shelf) == [0, 0, 0]


@pytest.mark.parametrize(
    ("tier", "variable", "value"),
    [
        ("disk", "UCM_DISK_PATH", "other"),
        ("disk", "UCM_DISK_SIZE", "0"),
        ("remote", "UCM_REMOTE_URL", None),
    ],
)
def test_a_deletion_fails_if_its_settings_miss_a_tier_of_the_servers(
    host, shelf, tmp_path, monkeypatch, tier, variable, value
):
    monkeypatch.chdir(tmp_path)
    done = host.run("clear", "--salt", "alice", "--yes", "--json", status=1, **{variable: value})
    assert f"a {tier} tier" in done.stderr and variable in done.stderr
    assert json.loads(done.stdout)["left_alone"] == [tier]
    eventually(lambda: hits(shelf) == [0, 3, 3])  # The running server applies it to that tier.
    host.run("clear", "--salt", "alice", "--tier", "host", "--yes", **{variable: value})
    assert f"a {tier} tier" in host.run("clear", "--yes", **{variable: value}).stderr


def test_a_deletion_fails_if_it_finds_no_store_or_sees_another_users(host):
    assert "No store was found" in host.run("clear", "--salt", "alice", "--yes", status=1).stderr
    host.fill("one", 5)
    host.run("clear", "--salt", "alice", "--yes")
    (theirs := host.ssd / f"ucm-{os.geteuid() + 900}").mkdir()
    assert str(theirs) in host.run("clear", "--salt", "alice", "--yes", status=1).stderr
    assert str(theirs) in host.run("clear", "--yes").stderr


def test_the_name_from_an_old_log_still_clears_and_an_unknown_one_fails(host, shelf):
    for _ in range(2):
        assert "--salt" in host.run("clear", "--tenant", "0123456789ab", "--yes", status=1).stderr
        host.run("clear", "--tenant", f"{ALICE.tenant:012x}", "--yes")
    assert hits(shelf) == [0, 3, 3]


def test_the_fleet_shows_and_waits_for_a_host_that_is_down(host, shelf, tmp_path):
    def applied():
        listed = host.json("status", "--fleet")["hosts"]
        return sorted(each["applied_every_deletion"] for each in listed)

    other = Host(tmp_path / "other-ram", tmp_path / "other-ssd")
    other.variables = host.variables | {"UCM_HOST_PATH": str(other.ram), "UCM_DISK_SIZE": "0"}
    with other.open():
        eventually(lambda: applied() == [True, True])
    delete = ("clear", "--salt", "alice", "--yes", "--wait")
    assert f"{other.ram} has not answered" in host.run(*delete, "1s", status=1).stderr
    assert re.search("other-ram .* behind", host.run("status", "--fleet").stdout)
    with other.open():
        assert host.json(*delete, "60s")["unanswered_hosts"] == []
        eventually(lambda: applied() == [True, True])


def test_a_dry_run_counts_and_changes_nothing(host, shelf):
    said = host.run("clear", "--salt", "alice", "--dry-run").stdout
    assert "Would drop 3 pages from host, 3 pages from disk and 3 objects" in said
    assert host.json("clear", "--dry-run")["disk_pages"] == 9
    assert hits(shelf) == [3, 3, 3] and not shelf.store.journal.entries


@pytest.mark.parametrize(
    ("typed", "status"),
    [(b"alice", 0), (b"\xef\xbb\xbfalice\r\n", 0), (b"alice\nbob\n", 2), (b"", 2)],
)
def test_the_salt_may_come_from_standard_input(host, typed, status):
    with host.open() as store:
        put(store.shelf("one", FORMAT), keys(3), label=ALICE)
    host.run("clear", "--salt", "-", "--yes", stdin=typed, status=status)
    assert host.pages() == ((3, 3) if status else (0, 0))


def test_a_remote_that_is_down_fails_the_command_after_the_local_tiers(host, shelf, tmp_path):
    absent = (tmp_path / "unmounted").as_uri()
    done = host.run(
        "clear", "--salt", "alice", "--yes", status=1, UCM_REMOTE_URL=absent, UCM_SECRET=SECRET
    )
    assert "Dropped 3 pages from host and 3 pages from disk." in done.stdout
    assert "not fully cleared" in done.stderr


def test_what_a_killed_server_was_writing_is_erased_with_no_server_left(host):
    secret = chain("secret", 3)
    with host.open() as store:
        shelf = store.shelf("one", FORMAT)
    if (child := os.fork()) == 0:
        try:
            with host.open() as store:
                own = store.shelf("one", FORMAT)
                with own.reserve(secret, label=ALICE) as writing:
                    fill(own, secret, writing.offsets)
                    os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0 and files_holding(shelf, secret, host.ram)
    assert "still using" not in host.run("clear", "--salt", "alice", "--yes").stdout
    assert files_holding(shelf, secret, host.ram) == []


def test_the_remote_is_emptied_only_when_it_is_named(host, shelf):
    assert "The remote tier was left alone" in host.run("clear", "--yes").stdout
    assert hits(shelf) == [3, 3, 3]
    cleared = host.json("clear", "--tier", "remote", "--yes")
    assert (cleared["remote_objects"], cleared["left_alone"]) == (9, ["host", "disk"])


def test_older_than_drops_only_what_has_been_unused_that_long(clock, host, shelf, tmp_path):
    assert "0 pages from disk and 0 objects" in host.run("clear", "--older-than=1h", "-y").stdout
    clock.advance(7200)
    for path in (tmp_path / "remote").rglob("*.kv"):  # A share goes by its own clock.
        os.utime(path, (path.stat().st_mtime - 7200,) * 2)
    assert "9 pages from disk and 9 objects" in host.run("clear", "--older-than=1h", "-y").stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--salt", ""], "is empty"),
        (["--tenant", "alice"], "12 hexadecimal"),
        (["--salt", "a", "--tenant", "default"], "either"),
        (["--older-than", "24"], "with its unit"),
        (["--older-than", "6M"], "minutes or months"),
        (["--wait", "1s"], "--salt or --tenant"),
        (["--tier", "remote"], "UCM_REMOTE_URL"),
    ],
)
def test_a_doubtful_selection_drops_nothing(host, arguments, cause):
    host.fill("one", 5)
    assert cause in host.run("clear", *arguments, "--yes", status=2).stderr
    assert host.pages() == (5, 5)
