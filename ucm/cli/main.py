"""The `ucm` command: finds subcommands, and turns errors into a message and an exit status."""

from __future__ import annotations

import difflib
import importlib
import io
import os
import signal
import sys
from importlib import metadata
from typing import Any

import click

from ucm.cli.common import BadUsage, Failure

# The summaries are here so that `ucm --help` imports no subcommand.
COMMANDS = {
    "Run": {
        "demo": "Show a cold request, then hits from RAM and from SSD.",
        "serve": "Run SGLang's or vLLM's server with ucm switched on.",
    },
    "Set up": {
        "config": "Show the settings in effect and where each came from.",
        "doctor": "Check this machine and say what to change.",
        "secret": "Print a new secret, with which a fleet seals its remote tier.",
        "simulate": "Replay a request trace to size the tiers.",
    },
    "Observe": {
        "status": "Show how full the tiers are, and with which models.",
        "verify": "Prove on a live server that a hit gives the same output.",
        "report": "Sum up hit rates and load times from server logs.",
        "explain": "Show where the prompts of two requests part.",
    },
    "Maintain": {
        "check": "Verify the checksum of every cached page.",
        "clear": "Drop and erase cached pages, safely beside running servers.",
        "migrate": "Seal the remote tier's plain pages, or change its secret.",
        "resize": "Change the SSD tier's cap, safely beside running servers.",
        "warm": "Store a file of prompts before users ask for them.",
    },
}
_NAMES = [name for section in COMMANDS.values() for name in section]


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_NAMES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _NAMES:
            return importlib.import_module(f"ucm.cli.{cmd_name}").command
        if ctx.resilient_parsing or cmd_name.startswith("-"):
            return None
        guesses = difflib.get_close_matches(cmd_name, _NAMES, n=1)
        advice = f" Did you mean '{guesses[0]}'?" if guesses else ""
        raise click.UsageError(f"No such command {cmd_name!r}.{advice}", ctx)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _NAMES))
        for title, section in COMMANDS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), text) for name, text in section.items()])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            try:
                return super().invoke(ctx)
            finally:
                sys.stdout.flush()
        except BrokenPipeError:
            # A reader such as `head` closed the pipe. Python's flush at exit must not fail too.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(128 + signal.SIGPIPE)
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(128 + signal.SIGINT)
        except Exception as error:
            if (message := _as_message(error)) is None:
                raise
            raise message from error


def _as_message(error: Exception) -> click.ClickException | None:
    """The message for an error that the user can act on, or None for a bug."""
    if _is_a(error, "ucm.config.values", "SettingsError"):
        return BadUsage(str(error))
    if _is_a(error, "ucm.analysis.inputs", "InputError"):
        return BadUsage(str(error))
    if _is_a(error, "ucm.store.options", "StoreError"):
        return Failure(str(error))
    if isinstance(error, OSError):
        named = error.filename is not None and error.strerror
        return Failure(f"{error.filename}: {error.strerror}" if named else str(error))
    if isinstance(error, MemoryError):
        return Failure("There is not enough memory. Give it more, or split the input.")
    if isinstance(error, ImportError):
        return Failure(f"{error}. Install what is missing, or install ucm-linker again.")
    return None


def _is_a(error: Exception, module: str, name: str) -> bool:
    """`isinstance` without importing the class, which could be slow or fail itself."""
    return module in sys.modules and isinstance(error, getattr(sys.modules[module], name))


def _version() -> str:
    try:
        return metadata.version("ucm-linker")
    except metadata.PackageNotFoundError:
        return "(not installed)"


@click.group(
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Run 'ucm COMMAND --help' for a command's options. "
    "Exit status: 0 on success, 1 if a check failed, 2 for bad usage or settings.",
)
@click.version_option(_version(), message="ucm %(version)s")
def cli() -> None:
    """KV-cache offload for SGLang and vLLM: restore prefixes from RAM, SSD or another machine.

    Commands read the same settings as a server: UCM_* variables, and the YAML file that
    UNIFIEDCACHE_CONFIG_FILE names.
    """


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the locale cannot spell
    cli(prog_name="ucm")
