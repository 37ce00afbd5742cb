"""`ucm migrate`: seals the remote tier's plain pages, or changes its secret."""

from __future__ import annotations

import click

from ucm.cli import common
from ucm.cli.common import count
from ucm.store.remote import admin


@click.command("migrate")
@click.option(
    "--new-secret",
    is_flag=True,
    help="If the remote is sealed with another secret, delete all its pages and use this one.",
)
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@common.json_option
def command(new_secret: bool, yes: bool, as_json: bool) -> None:
    """Seal the remote tier's plain pages with the fleet's secret, safely beside running servers.

    Plain pages are those of ucm 0.1.0 and 0.2, and those stored with UCM_SECRET=none. Each is
    deleted once its sealed copy is stored, so you can interrupt this command and run it again.

    It cannot tell who wrote a plain page. If others could write to the remote, run `ucm clear
    --tier remote` instead.
    """
    options = common.settings().store_options(to_inspect=True)
    if not options.remote_url:
        raise common.BadUsage("There is no remote tier. Set UCM_REMOTE_URL as for the servers.")
    if not yes and new_secret:
        common.confirm("delete all the remote's pages, if it is sealed with another secret")
    elif not yes:
        common.confirm("seal the remote's plain pages, which hosts without the secret then miss")
    with common.progress("Sealing") as update:
        done = admin.migrate(options, new_secret, update)
    if as_json:
        common.print_json(done._asdict())
    else:
        dropped = f", and dropped {done.dropped_objects:,}" if done.dropped_objects else ""
        click.echo(f"Sealed {count(done.sealed_objects, 'object')}{dropped}.")
