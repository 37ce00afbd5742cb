"""`ucm serve`: an engine's server with the plugin on."""

import contextlib
import ctypes
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import click

from ucm.cli.engines import ENGINES, Engine

_PR_SET_PDEATHSIG = 1
_FORWARDED = (signal.SIGTERM, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)

engine_option = click.option(
    "--engine",
    type=click.Choice(list(ENGINES)),
    default="sglang",
    show_default=True,
    callback=lambda _context, _option, name: ENGINES[name],
    help="The inference engine.",
)


# As an option, -h would also be found inside vLLM's flags, such as -cc.cudagraph_mode=FULL.
@click.command(
    "serve", context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]}
)
@engine_option
@click.option("--cpu", is_flag=True, help="Run on plain PyTorch operators, without a GPU.")
@click.argument("engine_args", metavar="[ENGINE_ARGS]...", nargs=-1, type=click.UNPROCESSED)
def command(engine: Engine, cpu: bool, engine_args: tuple[str, ...]) -> None:
    """Run SGLang's or vLLM's server with ucm switched on.

    Every other argument goes to the engine, and wins over those that --cpu adds. Ctrl-C stops the
    server gracefully; a second one kills it.

    With --cpu, vLLM's pool has 1 GiB and there is no speculative decoding. SGLang's pool holds
    16,384 tokens, and its ranks share the cores unless you set OMP_NUM_THREADS. LoRA then needs
    --lora-backend torch_native. Speculative decoding must be greedy, needs
    --speculative-eagle-topk 1, and does not work with recurrent models.

    \b
    ucm serve --model-path Qwen/Qwen3-8B --tp 2
    ucm serve --engine vllm Qwen/Qwen3-8B -tp 2
    ucm serve --cpu --model-path HuggingFaceTB/SmolLM2-135M-Instruct
    """
    arguments = list(engine_args)
    if "-h" in arguments:
        click.echo(click.get_current_context().get_help())
        return
    if not arguments:
        example = " ".join(["--engine", engine.name, *engine.model_flag, "MODEL"])
        raise click.UsageError(f"name a model, as in: ucm serve {example}")
    require_engine(engine)
    # An engine leaves its sockets and other files in the temporary folder, so it gets its own.
    with tempfile.TemporaryDirectory(prefix="ucm-", ignore_cleanup_errors=True) as folder:
        environment = engine.allow_plugin(os.environ, "ucm")
        environment.update(ENABLE_UCM_PATCH="1", TMPDIR=folder)
        if cpu:
            environment = engine.cpu_environment(environment, Path(folder, "site"))
            arguments = engine.cpu_arguments(arguments)
        status = _supervise([sys.executable, *engine.server, *arguments], environment)
    sys.exit(status)


def require_engine(engine: Engine) -> None:
    installed = [each for each in ENGINES.values() if importlib.util.find_spec(each.name)]
    if engine not in installed:
        other = "".join(f", or add --engine {each.name} to use {each.title}" for each in installed)
        raise click.UsageError(
            f"{engine.title} is not installed in this environment: in a clone of ucm, run "
            f"`pip install '.[{engine.name}]'`{other}"
        )


def terminate_with_parent(signal_number: int = signal.SIGKILL) -> None:
    """As a `preexec_fn`, makes the child get a signal when its parent dies."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal_number))


def _supervise(command_line: Sequence[str], environment: Mapping[str, str]) -> int:
    """Run the server to its end, passing signals on. Returns its status as a shell would."""
    # A terminal signals a whole process group, and Ctrl-C would end the schedulers before they
    # have drained write-behind. So the server gets a group of its own.
    server = subprocess.Popen(
        command_line, env=environment, process_group=0, preexec_fn=terminate_with_parent
    )

    def kill_group(*_: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, kill_group)
        server.terminate()

    signal.signal(signal.SIGINT, interrupt)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it.
        signal.signal(signal.SIGHUP, lambda *_: server.terminate())
    for number in _FORWARDED:
        signal.signal(number, lambda received, _: server.send_signal(received))
    status = server.wait()
    kill_group()
    return status if status >= 0 else 128 - status
