"""The one logger of every ucm module. Standard library only.

    logger = init_logger(__name__)
    logger.warning_once("said once for each distinct text")
    logger.warning_limit("said at most three times a minute from this line")

The environment's log settings apply from import; `configure` replaces them.
"""

from ucm.logger.logger import Logger, Progress, escape, init_logger
from ucm.logger.output import LEVELS, configure, configure_from_environment, quick_info, to_stderr

__all__ = [
    "LEVELS",
    "Logger",
    "Progress",
    "configure",
    "escape",
    "init_logger",
    "quick_info",
    "to_stderr",
]

configure_from_environment()
