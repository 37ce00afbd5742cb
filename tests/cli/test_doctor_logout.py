import os
from pathlib import Path

import pytest

from ucm.cli.doctor import check_logout
from ucm.config import load_settings


@pytest.mark.parametrize(
    ("uid", "folder", "remove_ipc", "linger", "is_warned"),
    [
        (1000, "/dev/shm", "yes", "no", True),
        (1000, "/dev/shm/kv", "yes", "", True),  # loginctl knows no user who is logged out
        (1000, "/dev/shm", "yes", "yes", False),
        (1000, "/dev/shm", "no", "no", False),
        (1000, "/run/kv", "yes", "no", False),
        (999, "/dev/shm", "yes", "no", False),
        (1000, "/dev/shm", None, None, False),  # no systemd
    ],
)
def test_doctor_warns_of_a_logout(
    tmp_path, monkeypatch, uid, folder, remove_ipc, linger, is_warned
):
    settings = load_settings({"disk_size": "0"}).model_copy(update={"host_path": Path(folder)})
    if remove_ipc is not None:
        answers = f'case "$*" in *RemoveIPC*) echo {remove_ipc};; *Linger*) echo {linger};; esac'
        (tmp_path / "loginctl").write_text(f"#!/bin/sh\n{answers}\n")
        (tmp_path / "loginctl").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(os, "getuid", lambda: uid)
    advice = [finding.advice for finding in check_logout(settings) if finding.status == "warn"]
    assert ["loginctl enable-linger" in text for text in advice] == [True] * is_warned
