"""A server that a test can break and reconfigure while it runs, so that it needs no restart."""

import json
import textwrap
from pathlib import Path

from tests.support.server import Server

PLUGIN = Path(__file__).with_name("steering_plugin.py")
HELD_OFFLOADS = Path(__file__).with_name("held_offloads.py").read_text()
LINKER = "/unified-cache/external-linker"

RECONFIGURE = """
import os

patch_dict(os.environ, ENV)
patch_dict(scheduler.tree_cache.linker_attachment._build_linker.keywords["config"], LOAD_OPTIONS)
"""

RESET = """
from ucm.logger.logger import forget_repeats

undo_patches()
forget_repeats()
"""


def name_anew(server):
    """Makes SGLang's next `reopen` work out the namespace again, as a restart would."""
    server.inject(
        "from ucm.integration.sglang.identity.weight_updates import process\n"
        "patch(process, 'tracker', None)"
    )


class SteeredServer(Server):
    plugin = PLUGIN

    def __init__(self, *args, plugins=(), **options):
        super().__init__(*args, plugins=[self.plugin.read_text(), *plugins], **options)
        self._orders = self.work / "orders"
        self.env["_UCM_ORDERS"] = self._orders
        self._launch_folders = self.folders
        self._was_reopened = False

    def launch(self):
        self._orders.write_text("")
        return super().launch()

    def inject(self, source, **variables):
        """Flush, and run `source` in every scheduler. An exception there ends the server.

        The source sees `variables`, `scheduler`, and `patch(owner, name, value)`, which replaces
        an attribute until `reset`.
        """
        with self._orders.open("a") as orders:
            orders.write(json.dumps([textwrap.dedent(source), variables], default=str) + "\n")
        self.flush()

    def inject_everywhere(self, source, **variables):
        """`inject`, for every process that has a store."""
        self.inject(source, **variables)

    def detach(self):
        self.flush()
        self._switch("DELETE")

    def attach(self):
        self._was_reopened = True
        self._switch("PUT")

    def _switch(self, method):
        response = self.request(method, LINKER)
        assert response.status_code == 200, response.text

    def reopen(self, *, folders=None, lose_host_tier=False, load_options=None, **env):
        """Close ucm and open it again, with these variables changed. It needs SGLang 1.0.

        folders: other `Folders` to use.
        load_options: entries of SGLang's linker config, such as `load_mode`.
        """
        self.detach()
        if folders:
            self.folders, env = folders, folders.env | env
        if lose_host_tier:
            self.folders.lose_host_tier()
        env = {name: str(value) for name, value in env.items()}
        self._reconfigure(env, load_options or {})
        self.attach()

    def _reconfigure(self, env, load_options):
        self.inject(RECONFIGURE, ENV=env, LOAD_OPTIONS=load_options)

    def _undo(self):
        self.inject(RESET)

    def reset(self):
        """Undo every `inject` and `reopen`, and let rate-limited log lines appear again."""
        if self._was_reopened:
            self.detach()
        self._undo()
        if self._was_reopened:
            self.folders = self._launch_folders
            self.attach()
            self._was_reopened = False

    def close(self):
        self.folders = self._launch_folders
        super().close()
