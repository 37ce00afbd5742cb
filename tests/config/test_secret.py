"""The fleet's secret is read from one place, and shown nowhere."""

import pytest

from tests.support.commands import Host
from tests.support.stores import SECRET
from ucm.config import SettingsError
from ucm.config.load import read_settings
from ucm.store.secret import derive, new_secret


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_gives_the_same_secret_however_it_was_saved(tmp_path, encoding):
    (file := tmp_path / "secret").write_bytes(f"{SECRET}\r\n".encode(encoding))
    settings = read_settings(environ={"UCM_SECRET_FILE": str(file)})
    options = settings.store_options(to_inspect=True)
    assert options.secret == SECRET
    assert SECRET not in repr(settings) + repr(options)


@pytest.mark.parametrize(
    ("flags", "environ", "advice"),
    [
        ({}, {"UCM_SECRET": SECRET[:31]}, "32 characters or more"),
        ({}, {"UCM_SECRET": f"{SECRET}\n{SECRET}"}, "line break"),
        ({}, {"UCM_SECRET_FILE": SECRET}, "names no file"),
        ({}, {"UCM_SECRET": SECRET, "UCM_SECRET_FILE": __file__}, "Keep one"),
        ({"secret": SECRET}, {}, "process list"),
    ],
)
def test_a_refused_secret_is_not_quoted(flags, environ, advice):
    with pytest.raises(SettingsError, match=advice) as refusal:
        read_settings(flags, environ)
    assert SECRET[:31] not in str(refusal.value)


def test_a_new_secret_is_accepted_and_never_shown(tmp_path):
    host = Host(tmp_path / "ram", tmp_path / "ssd")
    secret = host.run("secret").stdout.strip()
    assert secret != host.run("secret").stdout.strip()
    assert host.json("config", UCM_SECRET=secret)["secret"] == "..."
    assert host.json("config", UCM_SECRET="None")["secret"] == "none"


def test_keys_differ_by_secret_and_by_purpose():
    assert len({derive(SECRET, "a"), derive(SECRET, "b"), derive(new_secret(), "a")}) == 3
    assert derive("none", "a") is derive(None, "a") is None
