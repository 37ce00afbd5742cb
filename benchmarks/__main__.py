"""Runs the benchmarks one after another, prints the table and writes build/bench.json."""

from __future__ import annotations

import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click

from benchmarks import present
from benchmarks.measure import BUILD, run_suite

SUITES = ("index", "pool_copy", "ssd", "scheduler_time", "eviction", "startup", "remote", "server")
RESULTS = BUILD / "bench.json"


@click.command(help=__doc__)
@click.argument("suites", nargs=-1, type=click.Choice(SUITES))
@click.option("--quick", is_flag=True, help="Smaller sizes and fewer runs.")
@click.option(
    "--trace",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True),
    help="Mooncake's conversation trace, for the eviction suite.",
)
@click.option("--keep", is_flag=True, help="Keep the results of the suites that are not run.")
@click.option("--docs", type=click.Path(path_type=Path), help="Put the table and chart here.")
def main(suites: tuple[str, ...], quick: bool, trace: str, keep: bool, docs: Path | None) -> None:
    os.environ["BENCHMARK_TRACE"] = trace or ""
    BUILD.mkdir(exist_ok=True)
    results = json.loads(RESULTS.read_text())["suites"] if keep and RESULTS.exists() else {}
    for name in suites or (() if keep else SUITES):
        click.echo(f"Measuring {name}", err=True)
        # A process each, so that no suite inherits another's threads or memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[name] = process.submit(run_suite, name, quick).result()
        report = {"machine": present.machine(), "quick": quick, "suites": results}
        RESULTS.write_text(json.dumps(report, indent=1))
    rows = [row for name in SUITES for row in results.get(name, [])]
    click.echo(present.table(rows))
    if docs:
        present.update_page(docs, rows)


if __name__ == "__main__":
    main()
