"""Runs the named benchmarks, or all of them, and saves their rows in build/bench/NAME.json."""

from __future__ import annotations

import multiprocessing
import os
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click

from benchmarks.support import present, results
from benchmarks.support.measure import run_benchmark

# Importing all the benchmarks would take many seconds.
NAMES = sorted(
    path.stem for path in Path(__file__).parent.glob("*.py") if "\ndef run(" in path.read_text()
)


def measure(name: str, long: bool) -> None:
    started_s = time.monotonic()
    # Each benchmark has a process of its own, so that it inherits no threads or memory.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        rows = process.submit(run_benchmark, name, long).result()
    click.echo(f"\n{name} took {time.monotonic() - started_s:.0f} s.")
    if rows:
        results.save(name, rows, is_part=bool(os.environ["BENCHMARK_ONLY"]))
        click.echo(present.table(rows))


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
@click.option("--long", is_flag=True, help="Use larger sizes and more runs.")
@click.option("--only", default="", help="Words that choose rows of the pace benchmark.")
@click.option(
    "--trace",
    type=click.Path(exists=True, file_okay=False, resolve_path=True),
    help="The folder of the public traces, for the eviction benchmark.",
)
@click.option(
    "--publish",
    is_flag=True,
    help="Measure nothing. Copy the saved rows to benchmarks/results and rewrite the docs.",
)
def main(names: tuple[str, ...], long: bool, only: str, trace: str | None, publish: bool) -> None:
    if publish:
        results.adopt(names or NAMES)
        present.rewrite_docs(results.published())
        return
    os.environ["BENCHMARK_TRACE"] = trace or ""
    os.environ["BENCHMARK_ONLY"] = only
    failed = []
    for name in names or NAMES:
        try:
            measure(name, long)
        except Exception:
            traceback.print_exc()
            failed.append(name)
    if failed:
        raise click.ClickException(f"These benchmarks failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
