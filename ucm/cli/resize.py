"""`ucm resize`: changes the SSD tier's cap beside running servers."""

from __future__ import annotations

from dataclasses import asdict

import click

from ucm.cli import common
from ucm.cli.common import count
from ucm.config import machine, values
from ucm.store import admin
from ucm.units import MIB, format_size


@click.command("resize")
@click.option(
    "--disk-size",
    required=True,
    metavar="SIZE",
    type=values.tier_size,
    help="The new cap for all SSD folders together, such as 2TiB or 50%.",
)
@common.json_option
def command(disk_size: int | values.Percentage, as_json: bool) -> None:
    """Change the SSD tier's cap, safely beside running servers.

    They go on serving and use the new cap at once, as far as their index has room. A smaller cap
    evicts the ends of prefixes first and kept pages last, and moves the rest into fewer files. If
    you interrupt that, a server finishes it.
    If you set UCM_DISK_SIZE, change that too, or it applies again once all servers have stopped.

    The RAM tier cannot be resized while a server uses it: restart the servers with a new
    UCM_HOST_SIZE.
    """
    settings = common.settings()
    total_bytes = machine.space_of(settings.disk_path).total_bytes
    if isinstance(disk_size, values.Percentage):
        disk_size = disk_size.of(total_bytes)
    if disk_size < MIB:
        raise common.BadUsage(
            "--disk-size must be 1MiB or more. To do without the SSD tier, run `ucm clear --tier "
            "disk` and restart the servers with UCM_DISK_SIZE=0."
        )
    with common.progress("Shrinking the tier") as update:
        done = admin.resize(settings.store_options(to_inspect=True), disk_size, progress=update)
    if 0 < total_bytes < disk_size:
        click.echo(
            f"Warning: the SSD folders' file systems hold only {format_size(total_bytes)} in all, "
            "so the tier will fill them and not reach this cap.",
            err=True,
        )
    if as_json:
        common.print_json(asdict(done))
        return
    click.echo(
        f"The SSD tier's cap is now {format_size(disk_size)}; it was "
        f"{format_size(done.previous_bytes)}. Dropped {count(done.dropped_pages, 'page')}."
    )
    if done.in_use_pages:
        click.echo("Some pages are still being read. Their server deletes their files afterwards.")
    if done.index_limit_bytes is not None:
        click.echo(
            f"The running servers' index can fill about {format_size(done.index_limit_bytes)} of "
            "it. A larger index is made once they have all stopped."
        )
    if "disk_size" not in settings.defaulted and settings.disk_size != disk_size:
        click.echo(
            f"Change UCM_DISK_SIZE too, or {format_size(settings.disk_size)} applies again once "
            "all servers have been restarted."
        )
