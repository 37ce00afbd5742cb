"""What the simulation drives: real server processes, their hosts' tiers, and a remote."""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
from multiprocessing import Pipe
from multiprocessing.reduction import send_handle
from pathlib import Path

import psutil

from tests.simulation.model import TTL_S
from tests.support import faults
from tests.support.remotes import SharedFolder
from tests.support.stores import SECRET, eventually
from ucm.config import load_settings

_ANSWER_TIMEOUT_S = 120


class Forker:
    """The process from which all servers are forked. It has the library of disk faults loaded."""

    def __init__(self):
        self._control, theirs = Pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-m", "tests.simulation.engine", str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"LD_PRELOAD": faults.library(), "OMP_NUM_THREADS": "1"},
        )
        theirs.close()

    def fork(self):
        ours, theirs = Pipe()
        with theirs:
            send_handle(self._control, theirs.fileno(), self._process.pid)
        return ours, psutil.Process(ours.recv())

    def close(self):
        self._control.close()
        self._process.wait()


class EngineProcess:
    """One server. `call` runs a method of its `Engine`, and fails if it has logged an error.

    A patient server prefills so slowly that every read pays. The others give up on slow tiers.
    """

    def __init__(self, name, host, forker, is_split, is_patient):
        self.name, self.host, self.is_split = name, host, is_split
        self._forker = forker
        self._prefill_page_s = 1000.0 if is_patient else 1e-5
        self._process = None

    def __repr__(self):
        return self.name

    def start(self):
        self._connection, self._process = self._forker.fork()
        environment = {"UCM_TEST_CLOCK": os.environ["UCM_TEST_CLOCK"]}
        environment["UCM_TEST_FAULT_DIR"] = str(self.host.ssd)
        self._connection.send((environment, self.host.ssd.with_name(f"{self.name}.log")))
        self.call("open", self.host.settings, self.is_split, self._prefill_page_s)

    def call(self, method, *arguments):
        self._connection.send((method, arguments))
        assert self._connection.poll(_ANSWER_TIMEOUT_S), f"{self} hangs in {method}"
        result, errors = self._connection.recv()
        assert not errors, f"{self} has failed, in or before {method}:\n" + "\n".join(errors)
        return result

    def children(self):
        """The processes that talk to the remote."""
        return self._process.children()

    def kill(self):
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
            eventually(lambda: not process.is_running())
            self._connection.close()


class Faulty:
    """A tier that has at most one fault at a time. `_inject` makes the context for one."""

    fault = None

    def set_fault(self, fault):
        if self.fault is not None:
            self._injected.close()
        self.fault, self._injected = fault, contextlib.ExitStack()
        if fault is not None:
            self._injected.enter_context(self._inject(fault))


class Host(Faulty):
    """Its faults are those of its SSD."""

    FAULTS = ("slow-reads", "slow-writes", "stalled", "stalled-writes", "failing", "full")

    def __init__(self, ram, ssd, settings):
        self.ram, self.ssd, self.servers = ram, ssd, []
        self.settings = {"host_path": str(ram), "disk_path": str(ssd)} | settings
        self.options = load_settings(self.settings).store_options()

    def __repr__(self):
        return self.ssd.name

    def _inject(self, fault):
        return faults.injected(self.ssd, fault)


class Share(Faulty, SharedFolder):
    """The remote tier. A slow share holds up the processes that use it, as a mount would."""

    FAULTS = ("slow", "stalled", "unmounted")

    def __init__(self, servers):
        super().__init__()
        self._servers = servers

    def __repr__(self):
        return "the remote"

    def _inject(self, fault):
        return self._unmounted() if fault == "unmounted" else self._held_up(fault == "slow")

    def snapshot(self):
        files = {}
        for path in self.path.rglob("*"):
            with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                files[path] = path.stat().st_mtime, path.read_bytes()
        return files

    def roll_back(self, snapshot):
        """Every file is as it was in the snapshot. Those that are being written are left alone."""
        for path in self.path.rglob("*"):
            if path not in snapshot and (path.suffix == ".kv" or path.name.startswith("r-")):
                path.unlink(missing_ok=True)
        for path, (used_at, data) in snapshot.items():
            (copy := self.parent / "copy").write_bytes(data)
            os.utime(copy, (used_at, used_at))
            copy.rename(path)

    @contextlib.contextmanager
    def _unmounted(self):
        away = self.path.rename(self.parent / "away")
        yield
        away.rename(self.path)

    @contextlib.contextmanager
    def _held_up(self, runs_at_times):
        clients = [child for server in self._servers for child in server.children()]
        ended = threading.Event()

        def tell_all(method):
            for client in clients:
                with contextlib.suppress(psutil.NoSuchProcess):
                    method(client)

        def hold_up():
            while not ended.wait(0.003):
                tell_all(psutil.Process.suspend)
                ended.wait(0.03 if runs_at_times else None)
                tell_all(psutil.Process.resume)

        thread = threading.Thread(target=hold_up)
        thread.start()
        yield
        ended.set()
        thread.join()


class Fleet(contextlib.ExitStack):
    """Three servers on one host. With a remote, two more hosts have one each.

    `hosts` and `servers` are those that are up. Logs go to `folder`.
    """

    def __init__(self, rng, has_remote, forker, folder):
        super().__init__()
        self.servers, self.hosts, self.down, self.remote = [], [], [], None
        settings = {
            "host_size": "1536KiB",
            "disk_size": rng.choice(["2MiB", "8MiB"]),
            "ttl": f"{TTL_S}s",
            "tenant_share": rng.choice(["off", "40%"]),
            "io_threads": "2",
            "stall_timeout_ms": "1000",
            "probe_interval_ms": "20",
            "drain_timeout_ms": "100",
        }
        if has_remote:
            self.remote = self.enter_context(Share(self.servers))
            settings["remote_url"] = self.remote.url
            (secret := folder / "secret").write_text(SECRET)
            settings |= {"secret": "none"} if rng.random() < 0.5 else {"secret_file": str(secret)}
        for name, count in [("a", 3), ("b", 1), ("c", 1)][: 1 + 2 * has_remote]:
            ram = tempfile.TemporaryDirectory(prefix="ucm-test-", dir="/dev/shm")
            self.hosts.append(host := Host(Path(self.enter_context(ram)), folder / name, settings))
            for number in range(count):
                server = EngineProcess(f"{name}{number}", host, forker, number == 2, number == 0)
                host.servers.append(server)
                self.servers.append(server)
                self.callback(server.kill)
        self.callback(self.mend)

    @property
    def tiers(self):
        return [*self.hosts, *filter(None, [self.remote])]

    def mend(self):
        for tier in self.tiers:
            tier.set_fault(None)

    def settle(self):
        """Ends all faults, and waits until the tiers are on and the background writes are done."""
        self.mend()
        for server in self.servers:
            eventually(lambda server=server: server.call("flush"), 60)
