"""Combines the sources of settings, and works out the tiers' sizes and folders on this machine."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ucm.config import machine, sources, values
from ucm.config.settings import NAMES, Choices, Settings
from ucm.config.sources import MAX_PROBLEMS_SHOWN, Given, Layer
from ucm.config.values import Percentage, SettingsError
from ucm.logger import configure, init_logger
from ucm.store import folders
from ucm.units import GIB, MIB, format_size

logger = init_logger(__name__)

# The SSD also holds the pages that are in RAM, so it adds hits only by being larger.
_DISK_TO_RAM = 4
_LEAST_WANTED_DISK_BYTES = 100 * GIB
_MAX_SECRET_FILE_BYTES = 1 << 20


def load_settings(extra_config: Mapping[str, Any] | None = None) -> Settings:
    """Reads the settings, applies the log settings to this process and logs any warning once."""
    settings = read_settings(extra_config)
    configure(settings.log_level, settings.log_path, settings.log_max_files, settings.log_max_size)
    for warning in settings.warnings:
        logger.warning_once(warning)
    return settings


def read_settings(
    extra_config: Mapping[str, Any] | None = None, environ: Mapping[str, str] | None = None
) -> Settings:
    """Reads the settings and changes nothing. Raises SettingsError."""
    environ = os.environ if environ is None else environ
    layers = [sources.from_extra_config(extra_config or {}), sources.from_environment(environ)]
    if (file := _overlaid(layers).get("config_file")) and file.value:
        layers.append(sources.from_file(file.value, f"{file.spelling}, {file.source}"))
    # An overridden bad value is refused too. It would otherwise surface when the override goes.
    _refuse([problem for layer in layers for problem in layer.problems])
    ignored = list(dict.fromkeys(name for layer in layers for name in layer.ignored))
    return _resolved(_overlaid(layers) | _secret(layers), ignored, environ)


def _secret(layers: list[Layer]) -> dict[str, Given]:
    """The secret of the first layer that gives one, itself or in a file."""
    for layer in layers:
        secret, file = layer.given.get("secret"), layer.given.get("secret_file")
        if not (file and file.value):
            if secret:
                return {"secret": secret}
            continue
        named = f"{file.spelling} ({file.source})"
        if secret:
            raise SettingsError(f"{named}: {secret.spelling} is set too. Keep one.")
        try:
            if not file.value.is_file():
                raise ValueError("it names no file")
            with file.value.open("rb") as opened:
                data = opened.read(_MAX_SECRET_FILE_BYTES)
            value = values.secret(data.decode(json.detect_encoding(data), "surrogateescape"))
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise SettingsError(f"{named}: {cause}.") from None
        return {"secret": Given(value, file.spelling, file.spelling)}
    return {}


def _overlaid(layers: list[Layer]) -> dict[str, Given]:
    """Each setting from the first layer that gives it. `auto` and `off` count as given."""
    return {name: given for layer in reversed(layers) for name, given in layer.given.items()}


def _refuse(problems: list[str]) -> None:
    if len(problems) > MAX_PROBLEMS_SHOWN:
        more = len(problems) - MAX_PROBLEMS_SHOWN
        problems = [*problems[:MAX_PROBLEMS_SHOWN], f"And {more:,} more."]
    if problems:
        raise SettingsError("\n".join(problems))


def _resolved(given: dict[str, Given], ignored: list[str], environ: Mapping[str, str]) -> Settings:
    chosen = {name: item for name, item in given.items() if item.value is not None}
    choices = Choices.model_construct(**{name: item.value for name, item in chosen.items()})
    for folder in filter(None, map(chosen.get, ("log_path", "trace_path"))):
        if cause := machine.why_unwritable(folder.value):
            advice = "Name a writable folder, or none."
            raise SettingsError(f"{folder.spelling} ({folder.source}): {cause}. {advice}")

    host = _host_size(chosen.get("host_size"), choices.host_path)
    if (size := chosen.get("host_size")) and host.size_bytes == 0 and not choices.trace_path:
        raise SettingsError(
            f"{size.spelling} ({size.source}): the RAM tier cannot be off, since every hit passes "
            "through it. Give a size, as in 64GiB, or set UCM_TRACE_PATH to only trace requests."
        )
    disk = _disk_tier(chosen.get("disk_size"), chosen.get("disk_path"), environ, host.size_bytes)
    warnings = [disk.warning] if disk.warning else []
    if ignored:
        warnings.append(f"These settings of the original UCM have no effect: {', '.join(ignored)}.")
    found = {"host_size": host.size_bytes, "disk_size": disk.size.size_bytes}
    fields: dict[str, Any] = {**dict(choices), **found, "disk_path": disk.paths}
    if (budget := choices.disk_write_budget) is None:
        budget = machine.space_of(disk.paths).total_bytes
    fields["disk_write_budget"] = budget or None
    said_by = {name: given[name].source if name in given else "default" for name in NAMES}
    return Settings.model_construct(
        **fields,
        sources=said_by | {"host_size": host.source, "disk_size": disk.size.source},
        defaulted=frozenset(NAMES) - chosen.keys(),
        warnings=tuple(warnings),
        disk_problem=disk.warning,
    )


@dataclass(frozen=True)
class _Size:
    size_bytes: int
    source: str


@dataclass(frozen=True)
class _DiskChoice:
    paths: tuple[Path, ...]
    size: _Size
    warning: str | None = None


def _chosen(size: Given, medium_bytes: int) -> _Size:
    if not isinstance(size.value, Percentage):
        return _Size(size.value, size.source)
    percent = f"{float(size.value.fraction) * 100:g}% of {format_size(medium_bytes)}"
    return _Size(size.value.of(medium_bytes), f"{size.source}: {percent}")


def _at_least(default: _Size, remembered_bytes: int | None) -> _Size:
    if remembered_bytes is not None and remembered_bytes > default.size_bytes:
        return _Size(remembered_bytes, "default: remembered by the store")
    return default


def _host_size(size: Given | None, path: Path) -> _Size:
    memory_bytes = machine.memory_limit_bytes()
    if size is not None:
        return _chosen(size, memory_bytes)
    default = _Size(memory_bytes // 4, f"default: a quarter of {format_size(memory_bytes)} memory")
    # Half of /dev/shm is left for NCCL. A tmpfs mounted without a limit reports a size of 0.
    room_bytes = machine.space_of([path]).total_bytes
    if 0 < room_bytes // 2 < default.size_bytes:
        default = _Size(
            room_bytes // 2, f"default: half of a {format_size(room_bytes)} file system"
        )
    remembered_bytes = folders.remembered_host_size(path) or 0
    held_bytes = remembered_bytes if folders.has_host_tier(path) else 0
    # The other half is for all that the engine and its neighbours have yet to allocate.
    available_bytes = machine.available_memory_bytes() + held_bytes
    if (wanted := _at_least(default, remembered_bytes)).size_bytes <= available_bytes // 2:
        return wanted
    # A tier that exists costs no more memory, and keeps its size as free memory comes and goes.
    if 0 < held_bytes < memory_bytes:
        return _Size(held_bytes, "default: remembered by the store")
    half = _Size(max(available_bytes // 2, MIB), "default: half of the available memory")
    return min(default, half, key=lambda each: each.size_bytes)


def _disk_tier(
    size: Given | None, paths: Given | None, environ: Mapping[str, str], host_bytes: int
) -> _DiskChoice:
    if size is not None and size.value == 0:
        return _DiskChoice(paths.value if paths else (), _Size(0, size.source))
    if paths is None:
        return _default_disk_tier(size, environ, host_bytes)
    if not paths.value:
        return _DiskChoice((), _Size(0, f"{paths.source}: {paths.spelling} is off"))
    for folder in paths.value:
        _refuse_network_folder(folder, paths)
    found = _disk_size(size, paths.value, host_bytes)
    problem = (
        f"The SSD tier is off: {paths.value[0]} has no free space, or less than the 15% that ucm "
        "leaves on a root file system. Free some, or set UCM_DISK_PATH to another folder."
    )
    return _DiskChoice(paths.value, found, None if found.size_bytes else problem)


def _refuse_network_folder(folder: Path, paths: Given) -> None:
    kind = folders.file_system_type(folder)
    if kind in folders.NETWORK_FILE_SYSTEMS:
        raise SettingsError(
            f"{paths.spelling} ({paths.source}) names {folder}, which is on a network file system "
            f"({kind}); the SSD tier needs a local disk. To share that folder between hosts, make "
            f"it the remote tier instead: UCM_REMOTE_URL={folder.as_uri()}"
        )


def _disk_size(size: Given | None, paths: tuple[Path, ...], host_bytes: int) -> _Size:
    space = machine.space_of(paths)
    if size is not None:
        return _chosen(size, space.total_bytes)
    if resized_bytes := folders.resized_disk_size(paths):
        return _Size(resized_bytes, "default: set by ucm resize")
    default = _Size(space.free_bytes // 2, f"default: half of {format_size(space.free_bytes)} free")
    if default.size_bytes >= (wanted := max(_DISK_TO_RAM * host_bytes, _LEAST_WANTED_DISK_BYTES)):
        default = _Size(wanted, "default")
    return _at_least(default, folders.remembered_disk_size(paths))


def _default_disk_tier(
    size: Given | None, environ: Mapping[str, str], host_bytes: int
) -> _DiskChoice:
    """A tier that exists stays on wherever it can work, so its pages hit and can be cleared."""
    folder = _default_disk_folder(environ)
    if folder is None:
        cause = "this user has no home folder"
    else:
        found, unfit = _disk_size(size, (folder,), host_bytes), _why_unfit(folder)
        if not (unfit or folders.remembered_disk_size([folder])):
            if machine.is_in_memory(folder):
                unfit = "is in memory (tmpfs)"
            elif size is None and found.size_bytes <= host_bytes:
                unfit = (
                    f"has room for only {format_size(found.size_bytes)}, which would wear the "
                    f"drive and add no hits to a RAM tier of {format_size(host_bytes)}"
                )
        if not unfit:
            return _DiskChoice((folder,), found)
        cause = f"its default folder {folder} {unfit}"
    return _DiskChoice(
        (),
        _Size(0, "default: no usable folder"),
        f"The SSD tier is off: {cause}. Set UCM_DISK_PATH to a folder on a local drive, as in "
        "UCM_DISK_PATH=/nvme/kv, or UCM_DISK_SIZE=0 to run without an SSD tier.",
    )


def _default_disk_folder(environ: Mapping[str, str]) -> Path | None:
    cache = environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(cache):
        cache = os.path.join(environ.get("HOME") or os.path.expanduser("~"), ".cache")
    return Path(cache, "ucm") if os.path.isabs(cache) else None


def _why_unfit(folder: Path) -> str | None:
    kind = folders.file_system_type(folder)
    if kind in machine.CONTAINER_LAYERS:
        return f"is in the container's own layer ({kind})"
    if kind in folders.NETWORK_FILE_SYSTEMS:
        return f"is on a network mount ({kind})"
    if cause := machine.why_unwritable(folder):
        return f"is unwritable ({cause})"
    return None
