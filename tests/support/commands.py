"""Runs `ucm` in this process, on a real store in temporary folders."""

import json
import os
from contextlib import closing
from pathlib import Path

from click.testing import CliRunner

from ucm.cli.main import cli
from ucm.config import read_settings
from ucm.logger.logger import forget_repeats
from ucm.store import PageFormat, Store

FORMAT = PageFormat("kv", 8000)


def keys(pages):
    return [f"{number + 1:064x}" for number in range(pages)]


def page_bytes(namespace, number):
    return f"<{namespace} {number}>".encode().ljust(FORMAT.part_bytes, b".")


class Host:
    def __init__(self, ram: Path, ssd: Path):
        self.ram, self.ssd = ram, ssd
        self.variables = {name: None for name in os.environ if name.startswith(("UCM_", "UNIF"))}
        self.variables |= {"UCM_HOST_PATH": str(ram), "UCM_HOST_SIZE": "8MiB"}
        self.variables |= {"UCM_DISK_PATH": str(ssd), "UCM_DISK_SIZE": "16MiB"}

    def run(self, *arguments, status=0, stdin=None, **variables):
        forget_repeats()
        result = CliRunner().invoke(
            cli, arguments, stdin, env=self.variables | variables, catch_exceptions=False
        )
        assert result.exit_code == status, result.output
        return result

    def json(self, *arguments, **options):
        return json.loads(self.run(*arguments, "--json", **options).stdout)

    def environ(self):
        """For a command in a process of its own."""
        return {name: value for name, value in (os.environ | self.variables).items() if value}

    def open(self):
        return closing(Store(read_settings(environ=self.environ()).store_options(), [FORMAT]))

    def fill(self, namespace, pages, model="org/model", served_name="", **ingredients):
        with self.open() as store:
            store.describe(namespace, model, ingredients, served_name)
            with store.shelf(namespace, FORMAT).reserve(keys(pages)) as reservation:
                for number, (at,) in enumerate(reservation.offsets):
                    store.memory[at : at + FORMAT.part_bytes] = page_bytes(namespace, number)
                reservation.commit()
            assert store.flush(30)

    def pages(self):
        found = self.json("status")
        return found["host"]["pages"], found["disk"]["pages"]
