"""Typed settings from `linker_extra_config`, the environment and a YAML file, in that order."""

from ucm.config.load import load_settings, read_settings
from ucm.config.settings import Settings
from ucm.config.values import SettingsError

__all__ = ["Settings", "SettingsError", "load_settings", "read_settings"]
