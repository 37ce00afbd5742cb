"""`ucm secret`: prints a new secret for a fleet."""

from __future__ import annotations

import click

from ucm.store.secret import new_secret


@click.command("secret")
def command() -> None:
    """Print a new secret, with which a fleet seals its remote tier.

    Give every host the same one, in UCM_SECRET or in the file that UCM_SECRET_FILE names. This
    command stores nothing.
    """
    click.echo(new_secret())
