"""Where the memo of fingerprints lives: on the SSD, to outlast a reboot, or else in RAM."""

import os
import stat
from pathlib import Path

from ucm.config import Settings, SettingsError, read_settings
from ucm.integration.sglang.identity.memo import FOLDER_NAME


def memo_folder(settings: Settings) -> Path | None:
    """None if no folder will do. The store says why, when it fails to open the same ones."""
    disks = settings.disk_path if settings.disk_size else ()
    for base in (*disks, settings.host_path):
        try:
            folder = _private(base) / FOLDER_NAME
            folder.mkdir(mode=0o700, exist_ok=True)
        except OSError:
            continue
        if os.access(folder, os.W_OK):
            return folder
    return None


def launch_memo_folder() -> Path | None:
    """The same, before there is a linker to read the settings and to report bad ones."""
    from sglang.srt.runtime_context import get_memory

    config = get_memory().unified_cache_external_linker_config or {}
    try:
        return memo_folder(read_settings(config.get("linker_extra_config")))
    except SettingsError:
        return None


def _private(base: Path) -> Path:
    folder = base / f"ucm-{os.geteuid()}"
    base.mkdir(parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    info = folder.lstat()
    if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.geteuid():
        raise PermissionError(folder)
    return folder
