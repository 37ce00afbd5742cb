"""A test's slow command, started with the session so that it runs on a core that others leave idle.

Mark the test `pytest.mark.ahead.with_args(make_command)`. That function gets a new folder and the
test's parameters. The fixture `ahead` waits for the command to succeed and gives the folder.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path


class Ahead:
    def __init__(self, make_command, parameters, add_cleanup):
        self._folder = Path(tempfile.mkdtemp(prefix="ucm-ahead-"))
        add_cleanup(lambda: shutil.rmtree(self._folder, ignore_errors=True))
        command = ["nice", *make_command(self._folder, **parameters)]
        with open(self._folder / "output", "wb") as output:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,
            )
        add_cleanup(self._stop)

    def wait(self):
        status = self._process.wait()
        assert status == 0, (self._folder / "output").read_text(errors="replace")[-8000:]
        return self._folder

    def _stop(self):
        if self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
