"""`ucm config`: the settings in effect, and the source of each."""

from __future__ import annotations

import click
from rich.text import Text

from ucm.cli import common
from ucm.config import Settings
from ucm.config.settings import NAMES, variable_of
from ucm.logger import init_logger
from ucm.store.remote.url import without_passwords
from ucm.store.secret import NO_SECRET
from ucm.units import format_duration, format_size

logger = init_logger(__name__)

_SIZES = ("host_size", "disk_size", "disk_write_budget", "remote_size", "log_max_size")
_AUTO_WHEN_UNSET = ("stage_timeout_ms", "copy_blocks")


@click.command("config")
@common.json_option
def command(as_json: bool) -> None:
    """Show the settings in effect and where each came from.

    A variable such as UCM_HOST_SIZE overrides the YAML file's key, here host_size. A server's
    linker_extra_config overrides both, but this command cannot see it. It creates no files.
    """
    settings = common.settings()
    warnings = list(settings.warnings)
    if problem := settings.memory_problem():
        logger.warning(problem)
        warnings.append(problem)
    values = {name: getattr(settings, name) for name in NAMES}
    if settings.remote_url:
        values["remote_url"] = without_passwords(settings.remote_url)
    if settings.secret not in (None, NO_SECRET):
        values["secret"] = "..."
    if as_json:
        common.print_json(values | {"sources": settings.sources, "warnings": warnings})
    else:
        _print_table(settings, values)


def _print_table(settings: Settings, values: dict[str, object]) -> None:
    table = common.table("Setting", "Value", "Source")
    table.columns[0].no_wrap = True
    for name, value in values.items():
        source = Text(settings.sources[name], style="dim" if name in settings.defaulted else "")
        table.add_row(variable_of(name), _in_words(name, value), source)
    common.console().print(table)


def _in_words(name: str, value: object) -> str:
    if value is None and name in _AUTO_WHEN_UNSET:
        return "auto"
    if value is None or value == () or (name == "disk_size" and value == 0):
        return "off"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int) and name in _SIZES:
        return format_size(value) + (" a day" if name == "disk_write_budget" else "")
    if isinstance(value, int) and name == "ttl":
        return format_duration(value)
    if isinstance(value, float) and name.endswith("_share"):
        return f"{100 * value:g}%"
    if isinstance(value, tuple):
        return "\n".join(map(str, value))
    return str(value) or '""'
