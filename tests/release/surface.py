"""Lists what users' programs can rely on. To record a release, run it from a built checkout of it:

    PYTHONPATH=. .venv/bin/python PATH/TO/surface.py > VERSION.json

Never rewrite the list of a release.
"""

import json
import tempfile
from pathlib import Path

import click

from tests.analysis.sample_logs import LINES
from tests.support.commands import Host
from ucm.cli.main import cli
from ucm.config.settings import NAMES, variable_of
from ucm.telemetry.metrics import METRICS, PREFIX


def flags():
    context = click.Context(cli)
    commands = {
        f"ucm {name}": cli.get_command(context, name) for name in cli.list_commands(context)
    }
    found = list(commands)
    for name, command in {"ucm": cli, **commands}.items():
        for option in filter(lambda each: isinstance(each, click.Option), command.params):
            value = "" if option.is_flag else " VALUE"
            found += [f"{name} {flag}{value}" for flag in (*option.opts, *option.secondary_opts)]
            choices = getattr(option.type, "choices", ())
            found += [f"{name} {option.opts[0]} {choice}" for choice in choices]
    return found


def settings():
    return [f"{name} {variable_of(name)}" for name in NAMES]


def metrics():
    return [
        f"{PREFIX}{name} {kind} {','.join(labels)}" for name, (kind, labels, _) in METRICS.items()
    ]


def json_keys():
    """The keys that the commands print without a server."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as ram, tempfile.TemporaryDirectory() as disk:
        host = Host(Path(ram), Path(disk, "ssd"))
        host.fill("old", 1, dtype="float16")
        host.fill("new", 1, dtype="bfloat16")
        log, trace, share = (Path(disk, name) for name in ("log", "trace", "share"))
        log.write_text("\n".join(LINES) + "\n")
        trace.write_text('{"input_length": 1000, "hash_ids": [1, 2]}\n' * 2)
        share.mkdir()
        geometry = ("--layers=2", "--kv-heads=2", "--head-dim=64")
        slow_checks = ("--skip=copy_path", "--skip=disk", "--skip=memory_lock", "--skip=sglang")
        results = {
            "config": host.json("config"),
            "status": host.json("status", UCM_REMOTE_URL=share.as_uri()),
            "check": host.json("check"),
            "doctor": host.json("doctor", *slow_checks),
            "report": host.json("report", str(log), "--request=warm"),
            "simulate": host.json("simulate", str(trace), "--capacity=1GiB", *geometry),
            "clear": host.json("clear", "--yes"),
        }
    return sorted({key for name, result in results.items() for key in key_paths(result, name)})


def key_paths(value, prefix):
    if isinstance(value, list):
        for item in value:
            yield from key_paths(item, prefix)
    elif isinstance(value, dict) and not prefix.endswith(".details"):  # Those vary by machine.
        for key, item in value.items():
            yield f"{prefix}.{key}"
            yield from key_paths(item, f"{prefix}.{key}")


LISTS = {each.__name__: each for each in (flags, settings, metrics, json_keys)}

if __name__ == "__main__":
    lists = {name: collect() for name, collect in LISTS.items()}
    print(json.dumps(lists, indent=0))
