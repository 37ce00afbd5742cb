"""Lists what users' programs can rely on. As a script, it prints what the manual shows of that."""

import json
import re
import tempfile
from pathlib import Path
from unittest import mock

import click

from tests.analysis.sample_logs import LINES, match
from tests.support import commands
from ucm.cli.main import cli
from ucm.config.settings import NAMES, variable_of
from ucm.store import Need
from ucm.telemetry.metrics import METRICS, PREFIX

_CONTEXT = click.Context(cli)
COMMANDS = {name: cli.get_command(_CONTEXT, name) for name in cli.list_commands(_CONTEXT)}
# The keys inside these are data, such as the names of reasons, or vary by machine.
_OPAQUE = (".details", ".sources", ".ingredients", ".misses", ".dropped")


def flags():
    found = [f"ucm {name}" for name in COMMANDS]
    for name, command in {"ucm": cli, **{f"ucm {n}": c for n, c in COMMANDS.items()}}.items():
        for option in filter(lambda each: isinstance(each, click.Option), command.params):
            value = "" if option.is_flag else " VALUE"
            found += [f"{name} {flag}{value}" for flag in (*option.opts, *option.secondary_opts)]
            choices = getattr(option.type, "choices", ())
            variables = [option.envvar] if isinstance(option.envvar, str) else option.envvar or ()
            found += [f"{name} {option.opts[0]} {each}" for each in choices]
            found += [f"{name} {option.opts[0]} ${each}" for each in variables]
    return found


def settings():
    return [f"{name} {variable_of(name)}" for name in NAMES]


def metrics():
    """A label that a metric gains breaks no query, so each one is an entry of its own."""
    return [
        f"{PREFIX}{name} {each}"
        for name, (kind, labels, _) in METRICS.items()
        for each in (kind, *(f"label {label}" for label in labels))
    ]


def json_keys():
    """The keys that the commands print without a server."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as ram, tempfile.TemporaryDirectory() as disk:
        host = commands.Host(Path(ram), Path(disk, "ssd"))
        log, trace, share = (Path(disk, name) for name in ("log", "trace", "share"))
        tenant = match("salted", 100, 0, 0, after=" tenant=default miss=new")
        log.write_text("\n".join([*LINES, tenant]) + "\n")
        trace.write_text('{"input_length": 1000, "hash_ids": [1, 2]}\n' * 2)
        share.mkdir()
        host.variables["UCM_REMOTE_URL"] = share.as_uri()
        if "secret" in NAMES:
            host.variables["UCM_SECRET"] = "none"
        host.fill("old", 1, dtype="float16")
        host.fill("new", 1, dtype="bfloat16")
        geometry = ("--layers=2", "--kv-heads=2", "--head-dim=64")
        slow_checks = ("copy_path", "disk", "memory_lock", "remote", "sglang")
        runs = [
            ["config"],
            ["status"],
            ["check"],
            ["doctor", *(f"--skip={check}" for check in slow_checks)],
            ["report", str(log)],
            ["report", str(log), "--request=warm"],
            ["simulate", str(trace), "--capacity=1GiB", *geometry],
        ]
        if "resize" in COMMANDS:  # 0.1.0 had neither.
            runs += [["resize", "--disk-size=20MiB"], ["clear", "--salt=nobody", "--yes"]]
        found = {key for run in runs for key in key_paths(host.json(*run), run[0])}
        with (
            host.open() as store,
            store.lookup(commands.keys(1), [Need(store.shelf("new", commands.FORMAT))]),
            mock.patch("ucm.cli.clear.PAGES_IN_USE_WAIT_S", 0, create=True),
        ):
            found.update(key_paths(host.json("clear", "--yes"), "clear"))
    return sorted(found)


def key_paths(value, prefix):
    if isinstance(value, list):
        for item in value:
            yield from key_paths(item, prefix)
    elif isinstance(value, dict) and not prefix.endswith(_OPAQUE):
        for key, item in value.items():
            yield f"{prefix}.{key}"
            yield from key_paths(item, f"{prefix}.{key}")


def undocumented(kind, entries, root):
    """The entries that neither the manual in `root` nor a command's help shows."""
    pages = [root / "README.md", *root.glob("docs/*.md")]
    text = " ".join(page.read_text() for page in pages)
    if kind == "flags":
        text += " ".join(each.get_help(_CONTEXT) for each in (cli, *COMMANDS.values()))
    words = set(re.findall(r"\w+", text))
    # A setting's key is documented by the rule that makes it from the variable.
    words |= {name for name in NAMES if variable_of(name) in words}
    words |= {"VALUE", "label", "counter", "gauge", "histogram"}
    return [entry for entry in entries if not set(re.findall(r"\w+", entry)) <= words]


LISTS = {each.__name__: each for each in (flags, settings, metrics, json_keys)}

if __name__ == "__main__":
    lists = {kind: collect() for kind, collect in LISTS.items()}
    for kind, entries in lists.items():
        hidden = undocumented(kind, entries, Path.cwd())
        lists[kind] = [entry for entry in entries if entry not in hidden]
    print(json.dumps(lists, indent=0))
