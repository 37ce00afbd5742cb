"""`ucm check`: verifies the checksum of every cached page."""

from __future__ import annotations

from dataclasses import asdict

import click
from rich.text import Text

from ucm.cli import common
from ucm.store import admin
from ucm.units import format_size


@click.command("check")
@click.option("--repair", is_flag=True, help="Drop the pages that are bad.")
@common.json_option
def command(repair: bool, as_json: bool) -> None:
    """Verify the checksum of every page in RAM and on SSD.

    It needs no server and is safe beside one, but reads the whole SSD tier. Without --repair
    nothing is changed, and the exit status is 1 if a page is bad.
    """
    options = common.settings().store_options(to_inspect=True)
    with common.progress("Checking pages") as update:
        tiers = admin.check(options, repair, update)
    bad_pages = sum(tier.bad_pages for tier in tiers.values())
    good = repair or not bad_pages
    if as_json:
        results = {name: asdict(tier) for name, tier in tiers.items()}
        common.print_json({"ok": good, "dropped_pages": bad_pages if repair else 0} | results)
    else:
        _print_results(tiers, bad_pages, repair)
    click.get_current_context().exit(0 if good else 1)


def _print_results(tiers: dict[str, admin.TierCheck], bad_pages: int, repair: bool) -> None:
    if not any(tier.pages for tier in tiers.values()):
        click.echo("No pages are cached on this host. `ucm status` shows the folders in use.")
        return
    table = common.table("Tier", ">Pages", ">Read", ">Bad")
    for name, tier in tiers.items():
        bad = Text(f"{tier.bad_pages:,}", style="bold red" if tier.bad_pages else "")
        table.add_row(name, f"{tier.pages:,}", format_size(tier.bytes), bad)
    common.console().print(table)
    bad_ones = common.count(bad_pages, "bad page")
    if not bad_pages:
        click.echo("\nEvery checksum is right.")
    elif repair:
        click.echo(f"\nDropped {bad_ones}.")
    else:
        click.echo(f"\nFound {bad_ones}. Run `ucm check --repair` to drop what is bad.")
