"""`ucm demo`: one prompt on a real server, computed and then found in each tier in turn.

The server is the demo's own, with temporary tiers that touch nothing of the user's cache.
"""

import itertools
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import click

from ucm.cli import common, serve
from ucm.cli.common import Failure
from ucm.cli.engines import Answer, Client, Connection, Engine
from ucm.cli.engines.launch import free_port
from ucm.config import Settings, machine, read_settings
from ucm.store import StoreOptions, admin
from ucm.units import GIB

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_NEW_TOKENS = 12
_TITLES = {
    "cold": "Cold request",
    "device": "Hit in the engine's own cache",
    "host": "Hit from RAM",
    "disk": "Hit from SSD",
}

T = TypeVar("T")

_TIER_BYTES = 1 * GIB
_START_TIMEOUT_S = 3600  # It may have a model to download.
_REQUEST_TIMEOUT_S = 600
_STOP_TIMEOUT_S = 30
_SHOWN_LINES = 25
_SETTINGS = ("UCM_", "UC_LOGGER_", "UNIFIEDCACHE_")


@dataclass(frozen=True)
class DemoServer:
    client: Client
    store: StoreOptions
    log_path: Path
    is_running: Callable[[], bool]

    def log_lines(self) -> list[str]:
        return self.log_path.read_text(errors="replace").splitlines()

    def wait_for(self, what: str, probe: Callable[[], T | None], timeout_s: float = 60) -> T:
        """Calls `probe` until it returns a true value, and returns that."""
        deadline_s = time.monotonic() + timeout_s
        while not (result := probe()):
            if not self.is_running():
                raise self.failure(f"The server stopped while the demo waited for {what}.")
            if time.monotonic() > deadline_s:
                raise self.failure(f"Gave up waiting for {what} after {timeout_s:g} s.")
            time.sleep(0.1)
        return result

    def failure(self, message: str) -> Failure:
        tail = "\n".join(f"  {line[:300]}" for line in self.log_lines()[-_SHOWN_LINES:])
        return Failure(f"{message} The end of the server's log:\n{tail}")


@dataclass(frozen=True)
class DemoStep:
    name: str
    answer: Answer
    log_lines: list[str]

    def loaded_tokens(self, tier: str) -> int:
        """What ucm's log says came from `tier`."""
        found = re.search(rf" {tier}_tokens=(\d+)", "\n".join(self.log_lines))
        return int(found[1]) if found else 0


@click.command("demo")
@serve.engine_option
@click.option("--model", default=DEFAULT_MODEL, show_default=True, help="A name or a folder.")
@click.option("--cpu", is_flag=True, help="Use the CPU even if there is a GPU.")
@common.json_option
def command(engine: Engine, model: str, cpu: bool, as_json: bool) -> None:
    """Start an engine with a small model; show a cold request, then hits from RAM and from SSD.

    It uses two temporary tiers of 1 GiB, one on the disk that UCM_DISK_PATH names, and your own
    cache is not touched. The status is 1 unless both hits happen and give the same output as a hit
    in the engine's own cache.
    """
    settings = common.settings()
    serve.require_engine(engine)
    for number in (signal.SIGTERM, signal.SIGHUP):  # Unwind, so that the folders are removed.
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    cpu = cpu or not _has_gpu()
    device = "CPU" if cpu else "GPU"
    click.echo(
        f"Starting {engine.title} with {model} on the {device}. That takes a minute.", err=True
    )
    with _running(model, cpu, settings, engine) as server:
        ok = present(
            server, {"model": model, "device": device.lower(), "engine": engine.name}, as_json
        )
    sys.exit(0 if ok else 1)


def present(server: DemoServer, about: dict[str, str], as_json: bool) -> bool:
    """Run the steps and print them. Returns whether they showed what they should."""
    steps: dict[str, DemoStep] = {}
    for step in _steps(server):
        steps[step.name] = step
        if not as_json:
            _show_step(step)
    problems = _problems(steps)
    if as_json:
        rows = [_as_json(step, steps["device"]) for step in steps.values()]
        common.print_json({"ok": not problems, **about, "steps": rows, "problems": problems})
    else:
        _show_summary(steps, problems)
    return not problems


def _steps(server: DemoServer) -> Iterator[DemoStep]:
    _warm_up(server)
    prompt = _prompt()
    yield _send(server, "cold", prompt)
    yield _send(server, "device", prompt)
    _flush_device(server)
    yield _send(server, "host", prompt)
    _flush_device(server)
    server.wait_for("the RAM tier to empty", lambda: _empty_ram(server))
    yield _send(server, "disk", prompt)


def _prompt() -> str:
    colours = ["red", "green", "blue", "yellow", "black", "white", "orange", "purple"]
    things = ["umbrella", "bicycle", "violin", "kettle", "lantern", "helmet", "notebook"]
    items = zip(range(1, 101), itertools.cycle(colours), itertools.cycle(things), strict=False)
    stock = [f"Locker {n} holds the {colour} {thing}." for n, colour, thing in items]
    stock.insert(50, "The password of the cellar is marmalade.")
    return "\n".join([*stock, "", "Question: What is the password of the cellar?", "Answer:"])


def _warm_up(server: DemoServer) -> None:
    """Keep one-time costs out of the times, and wait until ucm stores pages.

    ucm stores nothing until it has fingerprinted the weights, which can take longer than start-up.
    """
    numbers = itertools.count()

    def stores_pages() -> bool:
        server.client.generate(f"{next(numbers)}: " + "Warming up. " * 40, 2)
        server.client.flush()
        return admin.status(server.store).host.pages > 0

    server.wait_for("ucm to store a page", stores_pages, timeout_s=300)


def _flush_device(server: DemoServer) -> None:
    """Also waits until the pages are on SSD, since writing them would slow the next request."""

    def all_on_disk() -> bool:
        status = admin.status(server.store)
        return status.disk.pages >= status.host.pages

    server.client.flush()
    server.wait_for("the pages to reach the SSD", all_on_disk)


def _empty_ram(server: DemoServer) -> bool:
    admin.clear(server.store, ["host"])
    return admin.status(server.store).host.pages == 0


def _send(server: DemoServer, name: str, prompt: str) -> DemoStep:
    answer = server.client.generate(prompt, _NEW_TOKENS)
    last = "[CacheLoad]" if answer.external_tokens else "[CacheMatch]"

    def logged() -> list[str] | None:
        # vLLM adds to the id.
        lines = [line for line in server.log_lines() if f"request_id={answer.request_id}" in line]
        return lines if any(last in line for line in lines) else None

    return DemoStep(name, answer, server.wait_for(f"a {last} line", logged))


def _problems(steps: dict[str, DemoStep]) -> list[str]:
    problems = []
    for tier, medium in (("host", "RAM"), ("disk", "SSD")):
        step = steps[tier]
        if not 0 < step.answer.external_tokens == step.loaded_tokens(tier):
            problems.append(
                f"Expected a hit from {medium}, but {step.loaded_tokens(tier):,} tokens came from "
                f"there, of {step.answer.external_tokens:,} restored."
            )
        # A cold request has another batch shape and may round differently, so it is not compared.
        if step.answer.output_ids != steps["device"].answer.output_ids:
            problems.append(f"The output after the hit from {medium} differs.")
    return problems


def _as_json(step: DemoStep, reference: DemoStep) -> dict[str, Any]:
    answer = step.answer
    return {
        "step": step.name,
        "ttft_ms": round(answer.first_token_ms, 3),
        "total_tokens": answer.prompt_tokens,
        "hit_hbm_tokens": answer.device_tokens,
        "host_tokens": step.loaded_tokens("host"),
        "disk_tokens": step.loaded_tokens("disk"),
        "same_output": answer.output_ids == reference.answer.output_ids,
        "output_ids": answer.output_ids,
        "text": answer.text,
        "log_lines": step.log_lines,
    }


def _show_step(step: DemoStep) -> None:
    title = click.style(_TITLES[step.name], bold=True)
    click.echo(f"\n{title}: first token after {step.answer.first_token_ms:,.0f} ms")
    for line in step.log_lines:
        click.echo(f"  {line}")
    click.echo(f"  Output: {step.answer.text!r}")


def _show_summary(steps: dict[str, DemoStep], problems: list[str]) -> None:
    table = common.table("Request", ">Cached tokens", ">First token", ">Speed-up", "Output")
    for step in steps.values():
        answer = step.answer
        table.add_row(
            _TITLES[step.name],
            f"{answer.device_tokens + answer.external_tokens:,} of {answer.prompt_tokens:,}",
            f"{answer.first_token_ms:,.0f} ms",
            f"{steps['cold'].answer.first_token_ms / answer.first_token_ms:.1f}x",
            "identical" if answer.output_ids == steps["device"].answer.output_ids else "differs",
        )
    console = common.console()
    console.print()
    console.print(table)
    console.print()
    for line in problems or [
        "ucm restored the prefix from RAM and from SSD, with identical output."
    ]:
        console.print(line)


def _has_gpu() -> bool:
    """Asks torch in another process, so that this one holds no GPU memory."""
    probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode == 0


@contextmanager
def _running(model: str, cpu: bool, settings: Settings, engine: Engine) -> Iterator[DemoServer]:
    with ExitStack() as stack:
        disk = _temporary_folder(stack, _disk_parent(settings))
        has_room = _free_bytes(settings.host_path) > 2 * _TIER_BYTES
        host = _temporary_folder(stack, settings.host_path if has_room else disk)
        environment = {**_environment(host, disk, settings), **engine.demo_variables}
        port, log_path = free_port(), disk / "server.log"
        process = subprocess.Popen(
            [sys.executable, "-m", "ucm", "serve", *_arguments(engine, model, cpu, port)],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=stack.enter_context(log_path.open("wb")),
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=lambda: serve.terminate_with_parent(signal.SIGTERM),
        )
        stack.callback(_stop, process)
        server = DemoServer(
            engine.client(Connection(f"http://127.0.0.1:{port}", _REQUEST_TIMEOUT_S)),
            read_settings(environ=environment).store_options(to_inspect=True),
            log_path,
            lambda: process.poll() is None,
        )
        server.wait_for(
            "its start",
            lambda: (
                any(engine.ready_line in line for line in server.log_lines()) and _listens(port)
            ),
            _START_TIMEOUT_S,
        )
        yield server


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _arguments(engine: Engine, model: str, cpu: bool, port: int) -> list[str]:
    # Few processors have fast 16-bit arithmetic.
    device = ["--cpu", "--dtype", "float32"] if cpu else []
    address = ["--host", "127.0.0.1", "--port", str(port)]
    model_arguments = [*engine.model_flag, model, engine.length_flag, "4096"]
    return ["--engine", engine.name, *model_arguments, *device, *address]


def _environment(host: Path, disk: Path, settings: Settings) -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not name.startswith(_SETTINGS)}
    return kept | {
        "UCM_HOST_PATH": str(host),
        "UCM_HOST_SIZE": str(_TIER_BYTES),
        "UCM_DISK_PATH": str(disk),
        "UCM_DISK_SIZE": str(_TIER_BYTES),
        "UCM_COPY_PATH": settings.copy_path,
        # A slow disk should show in the time, not turn the hit into a miss.
        "UCM_STAGE_TIMEOUT_MS": "60000",
        # A recheck would shorten one hit, which could then round differently from the others.
        "UCM_RECHECK_RATE": "0",
        "PYTHONUNBUFFERED": "1",
    }


def _disk_parent(settings: Settings) -> Path:
    """Where the user's SSD tier would be, or else any folder that is not in memory."""
    for folder in (*settings.disk_path, Path("/var/tmp"), Path(tempfile.gettempdir()), Path.cwd()):
        fit = not machine.is_in_memory(folder) and not machine.why_unwritable(folder)
        if fit and _free_bytes(folder) > 3 * _TIER_BYTES:
            return folder
    raise Failure("The demo needs 3 GiB on a disk. Set UCM_DISK_PATH to a folder with that room.")


def _free_bytes(folder: Path) -> int:
    return shutil.disk_usage(machine.existing_ancestor(folder)).free


def _temporary_folder(stack: ExitStack, near: Path) -> Path:
    parent = machine.existing_ancestor(near)
    return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ucm-demo-", dir=parent)))


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Repeats Ctrl-C, which stops the server without writing its temporary cache to SSD."""
    deadline_s = time.monotonic() + _STOP_TIMEOUT_S
    while process.poll() is None and time.monotonic() < deadline_s:
        process.send_signal(signal.SIGINT)
        time.sleep(0.2)
    process.kill()
    process.wait()
