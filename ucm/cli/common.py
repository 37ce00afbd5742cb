"""What the subcommands share. Results go to stdout; progress, logs and errors go to stderr."""

from __future__ import annotations

import errno
import getpass
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from ucm.logger import to_stderr

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

    from ucm.config import Settings

F = TypeVar("F", bound=Callable[..., Any])

OUTPUT_FILE = click.Path(dir_okay=False, writable=True, readable=False, path_type=Path)
# Output that is piped or saved is not wrapped, so that a path can be searched for.
_UNWRAPPED_COLUMNS = 10_000
_MAX_SALT_BYTES = 1 << 16


class Failure(click.ClickException):
    """The check or the work failed. Click prints the message and exits with status 1."""


class BadUsage(click.ClickException):
    """The arguments, input or settings are wrong. The exit status is 2."""

    exit_code = 2


def json_option(command: F) -> F:
    """Adds `--json`, passed as `as_json`. With it, log lines go to stderr."""

    def keep_stdout_clean(ctx: click.Context, _option: click.Parameter, as_json: bool) -> bool:
        if as_json:
            ctx.with_resource(to_stderr())
        return as_json

    return click.option(
        "--json", "as_json", is_flag=True, callback=keep_stdout_clean, help="Print only JSON."
    )(command)


def salt_option(meaning: str) -> Callable[[F], F]:
    """Adds `--salt`. An empty one is refused, since it is most often an unset shell variable."""

    def read(salt: str) -> str:
        if salt == "-":
            salt = getpass.getpass("Salt: ") if sys.stdin.isatty() else _only_line()
        if not salt:
            raise ValueError("it is empty")
        return salt

    help_text = f"{meaning} With -, it is read from standard input, and so stays out of `ps`."
    return click.option("--salt", metavar="SALT", type=read, help=help_text)


def _only_line() -> str:
    """A second line is refused, so that nobody takes the first for a list that was cleared."""
    data = sys.stdin.buffer.read(_MAX_SALT_BYTES + 1)
    salt = data.decode("utf-8-sig").rstrip("\r\n")
    if "\n" in salt or len(data) > _MAX_SALT_BYTES:
        raise ValueError("standard input must hold one salt, on one line of at most 64 KiB")
    return salt


def print_json(result: object) -> None:
    """Values that JSON has no type for, such as paths, are printed as text."""
    click.echo(json.dumps(result, indent=2, default=str))


def settings() -> Settings:
    """Loads the settings, and sends log lines to stderr for the rest of the command."""
    from ucm.config import load_settings

    click.get_current_context().with_resource(to_stderr())
    return load_settings()


def console(*, stderr: bool = False) -> Console:
    """A console that reads no markup, since paths and ids may look like it. Style with `Text`."""
    from rich.console import Console

    class PipeAwareConsole(Console):
        def on_broken_pipe(self) -> None:
            self.quiet = True
            raise BrokenPipeError(errno.EPIPE, "Broken pipe")

    on_screen = (sys.stderr if stderr else sys.stdout).isatty()
    width = None if on_screen else _UNWRAPPED_COLUMNS
    return PipeAwareConsole(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def table(*columns: str) -> Table:
    """A plain table that never cuts a cell short. A heading that starts with `>` aligns right."""
    from rich.table import Table

    result = Table(box=None, pad_edge=False, header_style="bold")
    for column in columns:
        right = column.startswith(">")
        result.add_column(
            column.removeprefix(">"), justify="right" if right else "left", overflow="fold"
        )
    return result


def confirm(action: str, consequence: str = "") -> None:
    """Asks whether to do `action`, such as "drop 5 pages". Without a terminal it refuses."""
    if not sys.stdin.isatty():
        raise BadUsage(f"This would {action}. Add --yes to do so.")
    click.confirm(f"{action[0].upper()}{action[1:]}?{consequence}", abort=True, err=True)


def count(number: int, noun: str) -> str:
    """`1 page`, `1,024 pages`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


@contextmanager
def progress(description: str) -> Iterator[Callable[[float, float | None], None]]:
    """Yields `update(done, total)`, with None for an unknown total. Shown only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda _done, _total: None
        return
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape(description), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def refuse_to_overwrite(output: Path | None, inputs: Sequence[str]) -> None:
    """Refuses an output that is also an input or has no folder, before any long work starts."""
    if output is None:
        return
    if not output.parent.is_dir():
        raise BadUsage(f"{output.parent} is not a folder: create it, or write elsewhere.")
    if output.exists() and any(path != "-" and output.samefile(path) for path in inputs):
        raise BadUsage(f"{output} is also an input: write to another file.")


@contextmanager
def read_progress(paths: Sequence[str]) -> Iterator[Callable[[int], None]]:
    """Shows progress through the files. Yields a function to call with each size read."""
    are_files = all(path != "-" and os.path.isfile(path) for path in paths)
    total_bytes = sum(map(os.path.getsize, paths)) if are_files else None
    done_bytes = 0
    with progress("Reading") as update:

        def on_read(size_bytes: int) -> None:
            nonlocal done_bytes
            done_bytes += size_bytes
            update(done_bytes, total_bytes)

        yield on_read
