"""`ucm doctor`: checks this machine and says what to change. No check leaves anything behind."""

from __future__ import annotations

import importlib.metadata
import os
import re
import resource
import subprocess
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import click
from rich.text import Text

from ucm.cli import common
from ucm.cli import doctor_probes as probes
from ucm.cli.engines import ENGINES
from ucm.cli.status import remote_status
from ucm.config import Settings, machine
from ucm.integration import plugin, versions
from ucm.store import admin, folders
from ucm.store.options import StoreError
from ucm.store.upgrade import old_tier_bytes
from ucm.units import GIB, MIB, format_size

IMPORT_TIMEOUT_S = 180.0
DISK_TIMEOUT_S = 30.0
REMOTE_TIMEOUT_S = 15.0
DISK_SAMPLE_BYTES = 512 * MIB
SMALL_SHARED_MEMORY_BYTES = GIB
# Below what a SATA SSD reads.
SLOW_BYTES_PER_S = 400e6

Status = Literal["ok", "off", "warn", "fail"]

# systemd leaves alone the files of root and of system users, whose ids are lower than this.
_FIRST_ORDINARY_USER = 1000
_CAP_IPC_LOCK = 14
_MORE_SHARED_MEMORY = (
    "give the container more (docker run --shm-size; in Kubernetes, an emptyDir with "
    "medium: Memory at /dev/shm)"
)

_STYLES = {"ok": "green", "off": "dim", "warn": "yellow", "fail": "bold red"}


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    summary: str
    advice: str = ""
    details: dict[str, Any] = field(default_factory=dict)


def _speeds(read_bytes_per_s: float, write_bytes_per_s: float) -> str:
    return f"reads {read_bytes_per_s / 1e6:,.0f} MB/s, writes {write_bytes_per_s / 1e6:,.0f} MB/s"


def _installed_engines() -> list[str]:
    return [name for name in ENGINES if any(importlib.metadata.distributions(name=name))]


def check_sglang(_settings: Settings) -> Iterator[Finding]:
    is_off = _installed_engines() == ["vllm"]
    yield _engine_finding(versions.SGLANG, probes.sglang_features, is_off, "fail")


def check_vllm(_settings: Settings) -> Iterator[Finding]:
    installed = _installed_engines()
    # An environment that serves with SGLang may hold a vLLM that it never starts.
    bad: Status = "warn" if "sglang" in installed else "fail"
    yield _engine_finding(versions.VLLM, probes.vllm_features, "vllm" not in installed, bad)


def _engine_finding(
    engine: versions.Releases, probe: Callable[[], dict[str, Any]], is_off: bool, bad: Status
) -> Finding:
    name, title = engine.title.lower(), engine.title
    if is_off:
        return Finding(name, "off", f"{title} is not installed.", details={"version": None})
    report = engine.report()
    if report.warning:  # only an untested version is worth the seconds that importing it takes
        try:
            report = versions.Report(**probes.run(probe, timeout_s=IMPORT_TIMEOUT_S))
        except probes.ProbeError as error:
            problem = f"{title} {report.version} does not import: {error}. Install it again."
            report = versions.Report(report.version, problem)
    status: Status = bad if report.problem else "warn" if report.warning else "ok"
    summary = report.problem or report.warning or f"{title} {report.version} is supported."
    return Finding(name, status, summary, details={"version": report.version})


def _why_not_loaded(name: str) -> Finding | None:
    engine = ENGINES[name]
    entries = importlib.metadata.entry_points(group=engine.plugin_group)
    if not any(entry.module.startswith("ucm.integration.") for entry in entries):
        summary = f"{engine.title} cannot find the plugin: ucm is on the path but not installed."
        return Finding("plugin", "fail", summary, "Run `pip install .` in the ucm checkout.")
    allowed = engine.allowed_plugins(os.environ)
    if allowed is not None and "ucm" not in allowed:
        summary = (
            f"{engine.plugins_variable} lists the plugins that {engine.title} may load, "
            "and leaves ucm out."
        )
        return Finding("plugin", "fail", summary, "Add ucm to that list, or unset it.")
    return None


def check_plugin(_settings: Settings) -> Iterator[Finding]:
    try:
        plugin.refuse_original_ucm()
        switched_on = plugin.is_switched_on()
    except plugin.Refusal as refusal:
        yield Finding("plugin", "fail", str(refusal))
        return
    if problems := list(filter(None, map(_why_not_loaded, _installed_engines() or ["sglang"]))):
        yield problems[0]
    elif switched_on:
        yield Finding("plugin", "ok", f"Installed, and switched on by {plugin.SWITCH}.")
    else:
        summary = f"Installed; {plugin.SWITCH}=1 or `ucm serve` switches it on."
        yield Finding("plugin", "ok", summary)


def check_copy_path(settings: Settings) -> Iterator[Finding]:
    wanted = (settings.copy_path, settings.copy_blocks, settings.host_size)
    try:
        found = probes.run(probes.copy_path, *wanted, timeout_s=IMPORT_TIMEOUT_S)
    except probes.ProbeError as error:
        yield Finding("copy_path", "fail", f"No copy path could be opened: {error}.")
        return
    plain = "memory copy" if found["device"] == "cpu" else "pinned copy"
    summary = (
        f"The {found['path']} path on {found['device']} restores the right bytes. It loads "
        f"{_against_contiguous(found, 'load')} of one contiguous {plain}, and offloads "
        f"{_against_contiguous(found, 'offload')}."
    )
    if found["device_memory_bytes"]:
        summary += (
            f" A RAM tier of {format_size(settings.host_size)} will take about "
            f"{found['device_memory_bytes'] // MIB:,} MiB on each GPU."
        )
    if found["problem"]:
        advice = f"The fast path does not work: {found['problem']}."
    elif found["device"] == "cpu":
        advice = (
            "torch sees no GPU. If there should be one, check the driver, CUDA_VISIBLE_DEVICES "
            "and docker's --gpus; if not, serve with `ucm serve --cpu`."
        )
    else:
        advice = ""
    yield Finding("copy_path", "warn" if advice else "ok", summary, advice, found)


def _against_contiguous(found: dict[str, Any], direction: str) -> str:
    speed = found[f"{direction}_bytes_per_s"]
    ratio = speed / found[f"contiguous_{direction}_bytes_per_s"]
    return f"{speed / 1e9:.1f} GB/s, which is {ratio:.2f} times the speed"


def check_shared_memory(settings: Settings) -> Iterator[Finding]:
    path, size = settings.host_path, format_size(settings.host_size)
    space, kind = machine.space_of([path]), folders.file_system_type(path)
    details = asdict(space) | {"file_system": kind, "host_size": settings.host_size}
    room = f"{path} ({kind}, {format_size(space.free_bytes)} free)"

    def finding(status: Status, summary: str, advice: str = "") -> Finding:
        return Finding("shared_memory", status, summary, advice, details)

    if settings.only_traces:
        yield finding("ok", "ucm only traces requests, so it needs no RAM tier.")
        return
    try:
        tier = admin.status(replace(settings.store_options(), disk_paths=())).host
    except StoreError as error:
        yield finding("fail", str(error))
        return
    reserved_bytes = tier.capacity_bytes if tier.exists else old_tier_bytes(path)
    if cause := machine.why_unwritable(path):
        yield finding("fail", f"{cause}.", "Set UCM_HOST_PATH to a writable folder on tmpfs.")
    elif tier.processes and tier.capacity_bytes != settings.host_size:
        summary = f"The RAM tier is in use with a cap of {format_size(reserved_bytes)}, not {size}."
        yield finding("warn", summary, "A new size applies once every server has stopped.")
    elif space.total_bytes and settings.host_size > space.free_bytes + reserved_bytes:
        advice = f"Lower UCM_HOST_SIZE, or {_MORE_SHARED_MEMORY}."
        yield finding("fail", f"A RAM tier of {size} does not fit in {room}.", advice)
    elif kind not in machine.MEMORY_FILE_SYSTEMS:
        summary = f"{room} is not in memory, so a GPU cannot copy from it directly."
        yield finding("warn", summary, "Set UCM_HOST_PATH to a folder on tmpfs, such as /dev/shm.")
    elif 0 < space.total_bytes < SMALL_SHARED_MEMORY_BYTES:
        summary = f"{room} is small: a RAM tier of {size} holds few tokens."
        yield finding("warn", summary, f"To hold more, {_MORE_SHARED_MEMORY}.")
    elif (percent := settings.percent_of_medium("host", settings.host_size)) > 75:
        summary = f"A RAM tier of {size} takes {percent:.0f}% of the memory allowed here."
        yield finding("warn", summary, "Lower UCM_HOST_SIZE, or the engine may run out of memory.")
    else:
        yield finding("ok", f"A RAM tier of {size} ({percent:.1f}% of memory) fits in {room}.")


def check_logout(settings: Settings) -> Iterator[Finding]:
    if not _logout_deletes(settings.host_path):
        yield Finding("logout", "ok", "The RAM tier stays when this user logs out.")
        return
    yield Finding(
        "logout",
        "warn",
        "systemd deletes the RAM tier when this user's last login ends, even while a server uses "
        "it. The next server then reserves a second one, and finds the SSD tier taken.",
        f"Run `loginctl enable-linger {os.getuid()}`, or set RemoveIPC=no in logind.conf.",
    )


def _logout_deletes(folder: Path) -> bool:
    uid = os.getuid()
    if uid < _FIRST_ORDINARY_USER or not folder.resolve().is_relative_to("/dev/shm"):
        return False
    # Given no session, `show-session` shows the settings of the login manager itself.
    removes = _ask_loginctl("show-session", "--property=RemoveIPC") == "yes"
    return removes and _ask_loginctl("show-user", str(uid), "--property=Linger") != "yes"


def _ask_loginctl(*arguments: str) -> str:
    """The answer is empty on a machine without systemd, such as a container."""
    try:
        command = ["loginctl", *arguments, "--value"]
        return subprocess.run(command, capture_output=True, text=True, timeout=10).stdout.strip()
    except (OSError, subprocess.TimeoutExpired):
        return ""


def check_memory_lock(settings: Settings) -> Iterator[Finding]:
    limit_bytes = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit_bytes == resource.RLIM_INFINITY or _has_capability(_CAP_IPC_LOCK):
        yield Finding("memory_lock", "ok", "This process may lock any amount of memory.")
        return
    summary = f"This process may lock {format_size(limit_bytes)}"
    details = {"limit_bytes": limit_bytes}
    if limit_bytes >= settings.host_size:
        yield Finding("memory_lock", "ok", f"{summary}, enough for the RAM tier.", details=details)
        return
    if not re.search(r"[?&]protocol=(?!tcp\b)", settings.remote_url or ""):
        summary += ". Only a remote tier over RDMA needs more; a GPU does not."
        yield Finding("memory_lock", "ok", summary, details=details)
        return
    yield Finding(
        "memory_lock",
        "warn",
        f"{summary}, less than the RAM tier, which RDMA has to lock as a whole.",
        "Run `ulimit -l unlimited`, or start the container with --ulimit memlock=-1.",
        details,
    )


def _has_capability(number: int) -> bool:
    lines = (machine.PROC_SELF / "status").read_text().splitlines()
    masks = [int(line.split()[1], 16) for line in lines if line.startswith("CapEff:")]
    return any(mask >> number & 1 for mask in masks)


def check_disk(settings: Settings) -> Iterator[Finding]:
    if settings.disk_problem:
        yield Finding("disk", "warn", settings.disk_problem)
        return
    if settings.disk_size == 0:
        yield Finding("disk", "off", f"The SSD tier is off ({settings.sources['disk_size']}).")
        return
    try:
        store = admin.status(settings.store_options(to_inspect=True))
    except StoreError as error:
        yield Finding("disk", "fail", str(error))
        return
    free_bytes = machine.space_of(settings.disk_path).free_bytes
    if settings.disk_size > free_bytes + store.disk.used_bytes:
        summary = (
            f"An SSD tier of {format_size(settings.disk_size)} would fill the disk, "
            f"which has {format_size(free_bytes)} free."
        )
        yield Finding("disk", "warn", summary, "Lower UCM_DISK_SIZE, or add a folder.")
    for folder in settings.disk_path:
        yield _measure_disk(folder, settings)


def _measure_disk(folder: Path, settings: Settings) -> Finding:
    advice = "Set UCM_DISK_PATH to a writable folder on a local NVMe SSD."
    if cause := machine.why_unwritable(folder):
        return Finding("disk", "fail", f"{folder} cannot be used: {cause}.", advice)
    kind = folders.file_system_type(folder)
    spare_bytes = machine.space_of([folder]).free_bytes // 4
    sample_bytes = max(MIB, min(DISK_SAMPLE_BYTES, settings.disk_size, spare_bytes))
    arguments = (str(machine.existing_ancestor(folder)), sample_bytes, settings.io_threads)
    try:
        found = probes.run(probes.disk_speed, *arguments, timeout_s=DISK_TIMEOUT_S)
    except probes.ProbeError as error:
        return Finding("disk", "fail", f"{folder} failed a test write or read: {error}.", advice)
    details = found | {"path": str(folder), "file_system": kind}
    summary = f"{folder} ({kind}) {_speeds(found['read_bytes_per_s'], found['write_bytes_per_s'])}."
    if kind in machine.MEMORY_FILE_SYSTEMS:
        flaw = "It is in memory, and takes that from the engine."
    elif kind in machine.CONTAINER_LAYERS:
        flaw = "It is in the container's own layer, and ends with the container."
    elif found["read_bytes_per_s"] < SLOW_BYTES_PER_S:
        flaw = "At that speed, recomputing a prefix on a GPU can be faster than reading it."
    elif settings.io_direct and not found["direct"]:
        flaw = "It refuses O_DIRECT, so pages also fill the page cache."
    else:
        return Finding("disk", "ok", summary, details=details)
    return Finding("disk", "warn", f"{summary} {flaw}", advice, details)


def check_remote(settings: Settings) -> Iterator[Finding]:
    found = remote_status(settings, REMOTE_TIMEOUT_S, bandwidth=True)
    if found is None:
        yield Finding("remote", "off", "The remote tier is off.")
        return
    details = asdict(found)
    if not found.reachable:
        advice = "Until it can be reached, requests use the local tiers only."
        yield Finding("remote", "fail", f"{found.url}: {found.error}", advice, details)
    elif found.read_bytes_per_s is None or found.write_bytes_per_s is None:
        yield Finding("remote", "warn", f"{found.url} answers, but {found.error}", details=details)
    else:
        speeds = _speeds(found.read_bytes_per_s, found.write_bytes_per_s)
        summary = f"{found.url} answers in {found.round_trip_ms:.2f} ms, {speeds}."
        if found.read_bytes_per_s >= SLOW_BYTES_PER_S:
            yield Finding("remote", "ok", summary, details=details)
        else:
            advice = "A GPU may recompute faster than that; docs/remote.md has an estimate."
            yield Finding("remote", "warn", summary, advice, details)


CHECKS: dict[str, Callable[[Settings], Iterator[Finding]]] = {
    "sglang": check_sglang,
    "vllm": check_vllm,
    "plugin": check_plugin,
    "copy_path": check_copy_path,
    "shared_memory": check_shared_memory,
    "logout": check_logout,
    "memory_lock": check_memory_lock,
    "disk": check_disk,
    "remote": check_remote,
}


@click.command("doctor")
@click.option(
    "--skip",
    multiple=True,
    type=click.Choice(list(CHECKS)),
    metavar="CHECK",
    help=f"Leave a check out; may be repeated. The checks: {', '.join(CHECKS)}.",
)
@common.json_option
def command(skip: tuple[str, ...], as_json: bool) -> None:
    """Check this machine and say what to change.

    Run it as the server's user, with the server's settings. It checks the engine, the GPU copy
    path, shared memory, the memory lock limit, and the speed of the SSD and remote tiers, for
    which it writes and removes a sample. Cached pages are not touched.

    Exit status 1 means that a server would not start or a tier would not work. Warnings give 0.
    """
    settings = common.settings()
    checks = [check for name, check in CHECKS.items() if name not in skip]
    findings: list[Finding] = []
    with common.progress("Checking") as update:
        for done, check in enumerate(checks):
            update(done, len(checks))
            findings += check(settings)
    good = all(finding.status != "fail" for finding in findings)
    if as_json:
        common.print_json({"ok": good, "checks": [asdict(finding) for finding in findings]})
    else:
        _print_findings(findings)
    click.get_current_context().exit(0 if good else 1)


def _print_findings(findings: Sequence[Finding]) -> None:
    table = common.table("Check", "Status", "Finding")
    table.columns[0].no_wrap = table.columns[1].no_wrap = True
    for finding in findings:
        text = Text(finding.summary)
        if finding.advice:
            text.append(f"\n{finding.advice}", style="bold")
        table.add_row(finding.check, Text(finding.status, style=_STYLES[finding.status]), text)
    statuses = [finding.status for finding in findings]
    failures = common.count(statuses.count("fail"), "failure")
    common.console().print(
        table, f"\n{failures}, {common.count(statuses.count('warn'), 'warning')}."
    )
