"""The command line and the environment of an engine's server."""

import os
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from ucm.cli.engines.client import Client

CPU_PLUGIN = "ucm_cpu"
_CPU_PLATFORMS = Path(__file__).resolve().parents[2] / "cpu_platform"


@dataclass(frozen=True)
class CpuPlatform:
    """What makes an engine run on plain PyTorch operators. The code is in `ucm/cpu_platform`."""

    package: str  # the name under which the server imports it
    entry_points: Mapping[str, str]  # for each group, what follows the package's name
    flags: Mapping[str, str | None]  # None marks a flag without a value
    default_variables: Mapping[str, str]
    forced_variables: Mapping[str, str]


@dataclass(frozen=True)
class Engine:
    name: str  # of its package, and the value of --engine
    title: str
    server: tuple[str, ...]  # the arguments of Python that start its server
    model_flag: tuple[str, ...]  # what goes before the model
    length_flag: str  # limits the tokens that it makes room for
    ready_line: str  # logged once it serves
    demo_variables: Mapping[str, str]
    plugin_group: str
    plugins_variable: str  # lists the plugins that it may load
    empty_list_allows_all: bool
    cpu: CpuPlatform
    client: type[Client]

    def allowed_plugins(self, environment: Mapping[str, str]) -> list[str] | None:
        """None if it may load every plugin."""
        listed = environment.get(self.plugins_variable)
        if listed is None:
            return None
        names = [name.strip() for name in listed.split(",") if name.strip()]
        return None if not names and self.empty_list_allows_all else names

    def allow_plugin(self, environment: Mapping[str, str], name: str) -> dict[str, str]:
        result = dict(environment)
        if self.allowed_plugins(environment) is not None:
            result[self.plugins_variable] += f",{name}"
        return result

    def cpu_arguments(self, arguments: Sequence[str]) -> list[str]:
        """Adds the CPU platform's flags. The user's come later, and an engine takes the last.

        A model that is given without a flag stays first.
        """
        model = [first for first in arguments[:1] if not first.startswith("-")]
        from_file = _keys_in_config_file(arguments)
        ours: list[str] = []
        for name, value in self.cpu.flags.items():
            if name not in from_file:
                ours += [f"--{name}"] if value is None else [f"--{name}", value]
        return [*model, *ours, *arguments[len(model) :]]

    def cpu_environment(self, environment: Mapping[str, str], folder: Path) -> dict[str, str]:
        """`environment` with the CPU platform selected, after installing that into `folder`.

        Our wheel cannot carry its entry points, because an engine activates any platform that is
        installed. SGLang also skips the plugins of a distribution whose platform it does not use.
        """
        package = self.cpu.package
        entry_points = {
            group: f"{CPU_PLUGIN} = {package}{rest}"
            for group, rest in self.cpu.entry_points.items()
        }
        write_distribution(folder, package, entry_points)
        if not (folder / package).is_symlink():
            (folder / package).symlink_to(_CPU_PLATFORMS / self.name)
        result = {**self.cpu.default_variables, **environment, **self.cpu.forced_variables}
        result["PYTHONPATH"] = os.pathsep.join(
            filter(None, [str(folder), result.get("PYTHONPATH")])
        )
        return self.allow_plugin(result, CPU_PLUGIN)


def _keys_in_config_file(arguments: Sequence[str]) -> set[str]:
    """The keys in the engine's `--config` file. A flag of ours would override the user's value."""
    try:
        config = yaml.safe_load(Path(arguments[arguments.index("--config") + 1]).read_bytes())
    except (ValueError, IndexError, OSError, yaml.YAMLError):
        return set()  # There is no file, or the engine will say what is wrong with it.
    return {str(key).replace("_", "-") for key in config} if isinstance(config, dict) else set()


def write_distribution(folder: Path, name: str, entry_points: Mapping[str, str]) -> None:
    """Make `entry_points` (a line for each group) visible to whoever has `folder` on its path."""
    info = folder / f"{name}-0.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 0\n")
    groups = (f"[{group}]\n{line}\n" for group, line in entry_points.items())
    (info / "entry_points.txt").write_text("".join(groups))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
