import tempfile
from pathlib import Path

import pytest

from tests.support.commands import Host
from ucm.logger.output import configure_from_environment


@pytest.fixture
def host(tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as ram:
        yield Host(Path(ram), tmp_path / "ssd")
    configure_from_environment()
