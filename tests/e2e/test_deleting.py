"""One command removes a tenant from two hosts under load, although one of them is down."""

import contextlib
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import faults, models
from tests.support.hits import pinned_pages
from tests.support.logs import wait_until
from tests.support.processes import base_environment
from tests.support.server import Folders
from tests.support.stores import SECRET
from tests.support.vllm_server import VllmServer

SALT = "alice-8f1c0a7e"
HIT_TOKENS = 192


def ucm(env, *arguments, status=0):
    command = [sys.executable, "-m", "ucm", *arguments, "--json"]
    env = base_environment(None) | env
    done = subprocess.run(command, env=env, input=SALT, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


@contextlib.contextmanager
def busy(server):
    """Another tenant's requests run all the while, so the engine would refuse a flush."""
    ended = threading.Event()

    def ask():
        while not ended.is_set():
            server.generate(models.prompt(20), 40, cache_salt="carol")

    with ThreadPoolExecutor(2) as pool:
        clients = [pool.submit(ask) for _ in range(2)]
        try:
            yield
        finally:
            ended.set()
    for client in clients:
        client.result()


def opt_out(server):
    """Or one host would hit what the other has just computed."""
    wish = {"ucm": {"store": False}}
    if isinstance(server, VllmServer):
        return {"kv_transfer_params": wish}
    return {"sampling_params": {"max_new_tokens": 1, "custom_params": wish}}


def remove_a_tenant(up, down, tmp_path):
    (share := tmp_path / "share").mkdir()
    fleet = {"UCM_REMOTE_URL": share.as_uri(), "UCM_SECRET": SECRET}
    hers, his = models.prompt(200), models.prompt(200)
    with Folders("48MiB", "64MiB") as first, Folders("16MiB", "32MiB") as second:
        servers, samples = {up: first, down: second}, set()
        for server, folders in servers.items():
            server.reopen(folders=folders, **fleet)
            server.generate(hers, 1, cache_salt=SALT)
            wait_until(lambda f=folders: ucm(f.env, "status")["disk"]["pages"] == 12, "the SSD")
            slots = faults.slots(folders.disk)
            samples |= {faults.read(path, at + 1000, 64) for path, at, _ in slots} - {bytes(64)}
            server.generate(his, 1, cache_salt="bob")

        def files_with_her_bytes():
            tops = (first.host, first.disk, second.host, second.disk, share)
            found = []
            for path in (path for top in tops for path in top.rglob("*")):
                with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                    data = path.read_bytes()
                    found += [path] * any(sample in data for sample in samples)
            return found

        def applied():
            listed = ucm(first.env | fleet, "status", "--fleet")["hosts"]
            return sorted(host["applied_every_deletion"] for host in listed)

        wait_until(lambda: applied() == [True, True], "both hosts' records")
        assert len(files_with_her_bytes()) >= 4  # RAM and SSD, on both hosts
        down.detach()
        with busy(up):
            clear = ["clear", "--salt", "-", "--yes", "--wait", "1s"]
            said = ucm(first.env | fleet, *clear, status=1)
            assert said["host_pages"] == said["disk_pages"] == 12 and said["remote_objects"]
            assert len(said["unanswered_hosts"]) == 1
            wait_until(lambda: applied() == [False, True], "the first host's receipt")
            down.attach()
            assert not files_with_her_bytes()
            wait_until(lambda: applied() == [True, True], "the second host's receipt")
            for server in servers:
                assert server.generate(his, 1, cache_salt="bob").cached_tokens >= HIT_TOKENS
                assert (
                    server.generate(hers, 1, cache_salt=SALT, **opt_out(server)).cached_tokens == 0
                )
        for server in servers:
            wait_until(lambda server=server: pinned_pages(server) == 0, "the last pin to go")
            server.reset()


def test_under_sglang(tp1, tp2, tmp_path):
    remove_a_tenant(tp2, tp1, tmp_path)


@pytest.mark.long
def test_under_vllm(vllm_tp1, vllm_tp2, tmp_path):
    remove_a_tenant(vllm_tp1, vllm_tp2, tmp_path)
